"""The meta device: shapes without memory."""

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import treemod as tm
from treemod import nn

X = np.ones((2, 4), np.float32)


def build(**kwargs):
    return nn.Sequential(nn.Linear(4), nn.BatchNorm(), nn.Dropout(0.5), **kwargs)


def shapes(module):
    return {path: (x.shape, x.dtype) for path, x in module.state_dict().items()}


def test_meta_has_the_real_shapes_and_no_arrays():
    real = build().init(0, X)
    for meta in (build(device="meta").init(0, X), build().to("meta").init(0, X), real.to(" META")):
        assert meta.device == "meta"
        assert shapes(meta) == shapes(real)
        assert {type(leaf) for leaf in jax.tree.leaves(meta)} == {jax.ShapeDtypeStruct}


def test_calls_casts_and_surgery_give_shapes():
    meta = build(device="meta").init(0, X)
    y, after = meta.apply(X)
    assert (type(y), y.shape, shapes(after)) == (jax.ShapeDtypeStruct, (2, 4), shapes(meta))
    half = meta.to("half")
    assert (half.device, half.dtype, half[1].mean.dtype) == ("meta", "float16", "float32")
    changed = meta.at["2"].set(nn.Linear(7)).init(1, X)
    assert changed[2].kernel == jax.ShapeDtypeStruct((4, 7), "float32")
    assert changed.eval()(X).shape == (2, 7)


def test_a_trillion_parameters_take_no_memory():
    width = 100_000
    x = jax.ShapeDtypeStruct((1, width), "float32")
    before = sum(array.nbytes for array in jax.live_arrays())
    layers = (nn.Linear(width, use_bias=False) for _ in range(100))
    model = nn.Sequential(*layers, device="meta").init(0, x)
    summary = model.tabulate(x)
    assert (summary.total_parameters, summary.total_bytes) == (10**12, 4 * 10**12)
    assert "1,000,000,000,000" in summary
    assert sum(array.nbytes for array in jax.live_arrays()) - before < 1000


def test_moving_out_of_meta_names_both_ways_to_get_values():
    meta = build(device="meta").init(0, X)
    for move in (lambda: meta.to("cpu"), lambda: tm.safe_to([meta], "cpu:1", "half")):
        with pytest.raises(ValueError, match=r"'0.kernel' out of meta.*`init`.*`tm.load"):
            move()
    assert build(device="meta").to("cpu:1").init(0, X).device == jax.devices()[1]


def test_meta_remembers_its_sharding_in_any_order(cpu_mesh, tmp_path):
    rules = {"0.kernel": P(None, "data")}
    real = build().init(0, X)
    tm.save(real, tmp_path / "model.safetensors")
    for meta in (
        build(device="meta").shard(cpu_mesh, rules).init(0, X),
        build(device="meta").init(0, X).shard(cpu_mesh, rules),
        build().shard(cpu_mesh, rules).to("meta").init(0, X),
        real.shard(cpu_mesh, rules).to("meta"),
    ):
        assert meta.device == "meta"
        assert meta[0].kernel.sharding.shard_shape((4, 4)) == (4, 1)
        loaded = tm.load(meta, tmp_path / "model.safetensors")
        assert loaded[0].kernel.addressable_shards[0].data.shape == (4, 1)
        assert jax.tree.structure(loaded) == jax.tree.structure(real.shard(cpu_mesh, rules))
