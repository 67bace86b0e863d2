"""A mesh that this machine lacks."""

import pickle

import jax
import numpy as np
import optax
import pytest
from jax.sharding import AbstractMesh, AxisType
from jax.sharding import PartitionSpec as P

import treemod as tm

X = jax.ShapeDtypeStruct((256, 512), "float32")


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit])
def mesh(request):
    return AbstractMesh((256,), ("data",), (request.param,))


def test_a_model_is_tabulated_before_and_after_init(mesh):
    model = tm.nn.Linear(256).shard(mesh)
    held = {f"device {number}": 4 * (2 * 256 + 256) for number in range(256)}
    for each in (model, model.init(0, X), pickle.loads(pickle.dumps(model.init(0, X)))):
        summary = each.tabulate(X)
        assert list(summary.bytes_per_device.items()) == list(held.items())
        assert "3.1 kB on each of device 0 to device 255" in summary


def test_optimizer_state_follows_its_weight(mesh):
    model = tm.nn.Scan(tm.nn.Linear(512), 2).shard(mesh).init(0, X)
    adam = tm.Optimizer(optax.adam(1e-3)).init(model).state[0]
    assert adam.mu["block.kernel"].sharding.shard_shape((2, 512, 512)) == (2, 2, 512)
    assert adam.count.sharding == jax.NamedSharding(mesh, P())


def test_a_real_model_gives_a_meta_one(mesh):
    real = tm.nn.Linear(256).init(0, X)
    assert real.shard(mesh).device == "meta"
    assert np.asarray(real.kernel).any()


def test_loading_needs_devices(mesh, tmp_path):
    real, file = tm.nn.Linear(256).init(0, X), tmp_path / "model.safetensors"
    tm.save(real, file)
    like = real.shard(mesh)
    with pytest.raises(ValueError, match="Linear: its mesh is abstract"):
        tm.load(like, file)
    resharded = like.shard(jax.make_mesh((4,), ("data",)))
    for loaded in (tm.load(resharded, file), tm.load(like, file, device="cpu")):
        assert np.array_equal(loaded.kernel, real.kernel)


def test_to_points_to_shard(mesh):
    with pytest.raises(TypeError, match=r"use `model.shard\(mesh\)`"):
        tm.nn.Linear(1).to(mesh)
