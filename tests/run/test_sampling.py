"""The shared sampler, where the tests of the initializers do not reach."""

import jax
import numpy as np

import treemod as tm
from treemod.run import sampling


def test_it_still_draws_once_jax_is_always_partitionable(monkeypatch):
    key, shape = jax.random.key(7), (5, 3)
    expected = jax.nn.initializers.uniform()(key, shape)
    monkeypatch.delattr(type(jax.config), "jax_threefry_partitionable", raising=False)
    monkeypatch.delattr(jax, "threefry_partitionable", raising=False)
    assert not hasattr(jax.config, "jax_threefry_partitionable")
    assert sampling.can_draw(shape, np.float32)
    np.testing.assert_array_equal(tm.initializers.uniform()(key, shape), expected)
