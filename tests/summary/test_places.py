"""Devices and shardings show where they tell something."""

import math

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import treemod as tm
from tests.summary.models import cells_of, linear, shape
from treemod.testing import mock_devices

X = shape(2, 4)


@pytest.mark.cpu_only
def test_the_default_device_goes_unmentioned():
    summary = linear().init(0).tabulate()
    assert "cpu" not in summary
    assert summary.bytes_per_device == {"cpu:0": 80}


@pytest.mark.parametrize("device", ["cpu:2", "meta"])
def test_one_other_device_is_in_the_caption(device):
    for model in linear(device=device), linear(device=device).init(0):
        summary = model.tabulate(X)
        assert summary.endswith(f"\nDevice: {device}")
        assert summary.count(device) == 1


def test_several_devices_are_marked_on_leaves():
    with mock_devices("cuda", 2):
        model = tm.nn.Sequential(linear(device="cuda:0"), linear(4, 2, device="cuda:1")).init(0)
        summary = model.tabulate(X, width=math.inf)
    assert cells_of(summary)[2]["params"][0] == "kernel: float32[4, 2] Parameter cuda:1"
    assert "Per device: 80 B on cuda:0, 40 B on cuda:1" in summary


@pytest.mark.parametrize("stage", ["declared", "real", "meta"])
def test_sharding_and_bytes_per_device(stage):
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
    model = linear(device="meta" if stage == "meta" else None).shard(mesh, {"kernel": P("data")})
    summary = (model if stage == "declared" else model.init(0)).tabulate(X, width=math.inf)
    mark = "meta " * (stage == "meta")
    assert cells_of(summary)[0]["params"][0].endswith(f"Parameter {mark}P('data')")
    assert cells_of(summary)[0]["params"][1].endswith(f"Parameter {mark}replicated")
    assert "Sharded over: mesh(data=4)" in summary
    assert "Per device: 32 B on each of cpu:0 to cpu:3" in summary
    assert summary.bytes_per_device == {f"cpu:{n}": 16 + 16 for n in range(4)}
    assert summary.total_bytes == 80
