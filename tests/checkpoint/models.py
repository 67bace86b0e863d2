"""Small models and comparisons that the checkpoint tests share."""

import jax
import jax.numpy as jnp
import numpy as np

import treemod as tm

X = np.linspace(-1, 1, 8, dtype=np.float32).reshape(2, 4)


class Net(tm.Module):
    classes: int = 4
    rate: float = 0.5

    def __post_init__(self):
        self.body = tm.nn.Linear(4, features_in=4)
        self.drop = tm.nn.Dropout(self.rate)
        self.head = tm.nn.Linear(self.classes, features_in=4)

    def __call__(self, x):
        return self.head(self.drop(self.body(x)))


def bits(leaf):
    """All that there is to know of a leaf's value."""
    dtype = str(getattr(leaf, "dtype", type(leaf)))
    if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        leaf = jax.random.key_data(leaf)
    return dtype, np.shape(leaf), np.asarray(leaf).tobytes()


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert [*map(bits, jax.tree.leaves(actual))] == [*map(bits, jax.tree.leaves(expected))]


def shapes(tree):
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), tree)
