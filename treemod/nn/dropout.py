"""Dropout."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from treemod.core.kinds import Rng
from treemod.module import Module
from treemod.nn.checks import as_array, axis_of, within
from treemod.run.keys import next_key


class Dropout(Module):
    """Zeroes each element with probability `rate`, and scales the rest by `1 / (1 - rate)`.

    In training it advances its key, so call it through `apply`. In `eval()` mode, or frozen, it
    does nothing.

    Args:
        rate: The probability of dropping an element.
        broadcast_dims: Axes along which the mask is shared.
    """

    rate: float
    broadcast_dims: Sequence[int] = ()
    key: jax.Array = Rng.node(init=False)

    def __post_init__(self) -> None:
        self.rate = within(self, "rate", self.rate, 0, 1)
        self.broadcast_dims = tuple(self.broadcast_dims)

    def rng_init(self) -> None:
        self.key = next_key()

    def __call__(self, x: Any) -> jax.Array:
        x = as_array(self, x, min_rank=0)
        if not self.training or self.frozen or self.rate == 0:
            return x
        self.key, key = jax.random.split(self.key)
        if self.rate == 1:
            return jnp.zeros_like(x)
        shape = list(x.shape)
        for axis in self.broadcast_dims:
            shape[axis_of(self, x, axis)] = 1
        kept = jax.random.bernoulli(key, 1 - self.rate, shape)
        return jnp.where(kept, x / (1 - self.rate), 0)
