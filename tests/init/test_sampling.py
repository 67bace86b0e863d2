"""The shared sampler, where the tests of the initializers do not reach."""

import jax
import numpy as np
import pytest

import treemod as tm
from treemod.init import sampling


def test_it_still_draws_once_jax_is_always_partitionable(monkeypatch):
    key, shape = jax.random.key(7), (5, 3)
    expected = jax.nn.initializers.uniform()(key, shape)
    monkeypatch.delattr(type(jax.config), "jax_threefry_partitionable", raising=False)
    monkeypatch.delattr(jax, "threefry_partitionable", raising=False)
    assert not hasattr(jax.config, "jax_threefry_partitionable")
    assert sampling.can_draw(shape, np.float32)
    np.testing.assert_array_equal(tm.initializers.uniform()(key, shape), expected)


class TestOnAnAccelerator:
    @pytest.fixture(autouse=True)
    def accelerator(self, monkeypatch):
        monkeypatch.setattr(sampling, "_is_on_cpu", lambda: False)

    def test_a_kernel_takes_two_calls_and_stays_on_the_device(self, monkeypatch):
        def layer():
            return tm.nn.Linear(3072, features_in=768, use_bias=False, kernel_init=uniform)

        uniform, results = tm.initializers.uniform(), []
        with monkeypatch.context() as cpu:
            cpu.setattr(sampling, "_is_on_cpu", lambda: True)
            expected = layer().init(0).kernel

        def recorded(f):
            return lambda *args: results.append(f(*args)) or results[-1]

        for name in ("_sample", "_sample_long_row", "cut"):
            monkeypatch.setattr(sampling, name, recorded(getattr(sampling, name)))
        kernel = layer().init(0).kernel
        assert len(results) == 2 and kernel is results[-1]
        np.testing.assert_array_equal(kernel, expected)

    def test_it_is_cast_and_placed_as_on_a_cpu(self, monkeypatch):
        layer = tm.nn.Linear(8, features_in=8, kernel_init=tm.initializers.uniform())
        mesh = jax.make_mesh((4,), ("data",))
        layers = layer.to("cpu:1"), layer.to("bf16"), layer.shard(mesh, {"kernel": jax.P("data")})

        def kernels():
            with jax.set_mesh(mesh):
                under_a_mesh = layer.init(0).kernel
            return [under_a_mesh, *(each.init(0).kernel for each in layers)]

        got = kernels()
        monkeypatch.setattr(sampling, "_is_on_cpu", lambda: True)
        for one, other in zip(got, kernels(), strict=True):
            np.testing.assert_array_equal(one, other, strict=True)
            assert (one.sharding, one.committed) == (other.sharding, other.committed)

    def test_the_program_for_cuda_has_no_loop(self):
        arguments = jax.nn.initializers.truncated_normal, np.zeros(3, "uint32"), np.float32(1)
        traced = sampling._sample_long_row.trace(*arguments)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
        assert f"tensor<1x{sampling.LONG_ROW}xf32>" in text and "while" not in text
