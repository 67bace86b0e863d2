"""What the errors of moving, sharding, saving and loading advise, followed to its result.

The advice for several hosts is followed in tests/examples/two_hosts.py.
"""

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import treemod as tm
from treemod import nn
from treemod.testing import mock_devices

X = np.ones((2, 4), np.float32)


@pytest.fixture(scope="module")
def layer():
    return nn.Linear(8).init(0, X)


def part(array):
    return array.sharding.shard_shape(array.shape)


def assert_same(model, expected):
    for leaf, other in zip(jax.tree.leaves(model), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(leaf, other)


def test_a_mesh_goes_to_shard_and_an_absent_device_can_be_mocked(layer, cpu_mesh):
    with pytest.raises(TypeError, match=r"use `model\.shard\(mesh\)`"):
        layer.to(cpu_mesh)
    assert layer.shard(cpu_mesh).device.mesh == cpu_mesh
    with pytest.raises(ValueError, match="mock_devices"):
        layer.to("tpu")
    with mock_devices("tpu"):
        assert_same(layer.to("tpu"), layer)


def test_a_selector_leaves_out_an_array_with_too_few_axes(layer, cpu_mesh):
    with pytest.raises(ValueError, match=r"too few axes.*such as '\*\*\.kernel'"):
        layer.to(NamedSharding(cpu_mesh, P(None, "data")))
    split = layer.shard(cpu_mesh, {"**.kernel": P(None, "data")})
    assert (part(split.kernel), part(split.bias)) == ((4, 2), (8,))
    assert_same(split, layer)


def test_an_axis_that_does_not_divide(cpu_mesh):
    def kernel(rows, columns, rules=None):
        recipe = nn.Linear(columns, features_in=rows, device="meta")
        return part(recipe.shard(cpu_mesh, rules).init(0).kernel)

    with pytest.raises(ValueError, match="Split another axis, pad this one, or leave it"):
        kernel(8, 6, {"kernel": P(None, "data")})
    assert kernel(8, 6, {"kernel": P("data")}) == (2, 6)
    assert kernel(8, 8, {"kernel": P(None, "data")}) == (8, 2)
    assert kernel(8, 6, {"kernel": P()}) == (8, 6)
    with pytest.warns(UserWarning, match="Pad one axis, or pass `rules`"):
        kernel(33, 33)
    assert kernel(33, 36) == (33, 9)
    assert kernel(33, 33, {}) == (33, 33)


def test_a_model_gets_values_before_it_is_saved_and_shapes_before_it_is_loaded(layer, tmp_path):
    recipe, path = nn.Linear(8), tmp_path / "layer"
    meta = recipe.to("meta").init(0, X)
    with pytest.raises(ValueError, match=r"Call `model = model\.init\(key, inputs\)`"):
        tm.save(recipe, path)
    with pytest.raises(ValueError, match="`init` the model on a real device"):
        tm.save(meta, path)
    tm.save(recipe.init(0, X), path)
    with pytest.raises(ValueError, match=r"Use `model\.to\('meta'\)\.init\(0, inputs\)`"):
        tm.load(recipe, path)
    with pytest.raises(ValueError, match=r"`tm\.load\(model, path, device=\.\.\.\)`"):
        meta.to("cpu:1")
    with pytest.raises(ValueError, match="Name a real device"):
        tm.load(meta, path, device="meta")
    loaded = tm.load(meta, path, device="cpu:1")
    assert loaded.device == jax.devices()[1]
    assert_same(loaded, layer)


@pytest.mark.cpu_only
def test_a_move_to_the_same_device_shares_buffers_and_a_copy_does_not(layer, tmp_path):
    step = jax.jit(lambda model: model.map(jax.lax.neg), donate_argnums=0)
    original, path = layer.copy(), tmp_path / "layer"
    step(original.to("cpu:0").copy())
    assert not original.kernel.is_deleted()
    returned = step(taken := original.to("cpu:0"))
    with pytest.raises((RuntimeError, ValueError), match="deleted"):
        original.kernel + 1
    with pytest.raises(ValueError, match="Save what the step returned"):
        tm.save(taken, path)
    tm.save(returned, path)
    np.testing.assert_array_equal(tm.load(layer, path).kernel, -np.asarray(layer.kernel))
