"""Dropout."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from treemod.core.kinds import Rng
from treemod.nn.checks import ArrayInput, as_array, axis_of, number_between
from treemod.nn.compiling import compiled
from treemod.nn.layer import Layer
from treemod.run.keys import next_key


class Dropout(Layer):
    """Zeroes each element with probability `rate`, and scales the rest by `1 / (1 - rate)`.

    In training it advances its key, so call it through `apply`. In `eval()` mode, or frozen, it
    does nothing.

    Args:
        rate: The probability of dropping an element.
        broadcast_dims: Axes along which the mask is shared.

    Examples:
        >>> x = jnp.ones(100)
        >>> y, dropout = tm.nn.Dropout(0.5).init(0).apply(x)
        >>> np.unique(y).tolist(), np.unique(dropout.eval()(x)).tolist()
        ([0.0, 2.0], [1.0])
    """

    rate: float
    broadcast_dims: Sequence[int] = ()
    key: jax.Array = Rng.node(init=False)

    def __post_init__(self) -> None:
        self.rate = number_between(self, "rate", self.rate, 0, 1)
        self.broadcast_dims = tuple(self.broadcast_dims)

    def rng_init(self) -> None:
        self.key = next_key()

    def __call__(self, x: ArrayInput) -> jax.Array:
        x = as_array(self, x, min_rank=0)
        if not self.training or self.frozen or self.rate == 0:
            return x
        if self.rate == 1:
            self.key, _ = jax.random.split(self.key)
            return jnp.zeros_like(x)
        shape = list(x.shape)
        for axis in self.broadcast_dims:
            shape[axis_of(self, x, axis)] = 1
        self.key, y = _drop(self.key, x, 1 - self.rate, mask_shape=tuple(shape))
        return y


@compiled
def _drop(
    key: jax.Array, x: jax.Array, keep_rate: float, *, mask_shape: tuple[int, ...]
) -> tuple[jax.Array, jax.Array]:
    """The key for the next call, and the output."""
    later, now = jax.random.split(key)
    kept = jax.random.bernoulli(now, keep_rate, mask_shape)
    return later, jnp.where(kept, x / keep_rate, 0)
