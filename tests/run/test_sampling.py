"""The shared sampler, where the tests of the initializers do not reach."""

import jax
import numpy as np

import treemod as tm
from treemod.run import sampling


def test_it_still_draws_once_jax_is_always_partitionable(monkeypatch):
    expected = jax.nn.initializers.uniform()(jax.random.key(0), (5, 3))
    options = jax.config.values
    options.pop("jax_threefry_partitionable", None)
    monkeypatch.setattr(type(jax.config), "values", options)
    monkeypatch.delattr(type(jax.config), "jax_threefry_partitionable", raising=False)
    monkeypatch.delattr(jax, "threefry_partitionable", raising=False)
    assert sampling.can_draw((5, 3), np.float32)
    np.testing.assert_array_equal(tm.initializers.uniform()(jax.random.key(0), (5, 3)), expected)
