"""Compare trees of arrays and keys."""

import jax
import numpy as np


def values(leaf):
    is_key = jax.dtypes.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(leaf) if is_key else leaf)


def assert_same(a, b):
    """The same structure and the same bits."""
    assert jax.tree.structure(a) == jax.tree.structure(b)
    for one, other in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        np.testing.assert_array_equal(values(one), values(other), strict=True)


def assert_close(a, b, tolerance=1e-5):
    for one, other in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        np.testing.assert_allclose(values(one), values(other), rtol=tolerance, atol=tolerance)


def shapes(model):
    return {path: leaf.shape for path, leaf in model.state_dict().items()}


def full_text(raised):
    """An exception's message with its notes."""
    return "\n".join([str(raised.value), *getattr(raised.value, "__notes__", [])])
