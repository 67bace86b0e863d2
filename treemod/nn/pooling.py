"""Pooling over spatial axes, and flattening them."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from treemod.module import Module
from treemod.nn import windows
from treemod.nn.checks import as_array, axis_of
from treemod.nn.precision import narrowed, widened
from treemod.placement.explicit import whole


class _Pool(Module):
    window_shape: Sequence[int]
    strides: windows.Steps = None
    padding: windows.PaddingLike = "VALID"

    def __post_init__(self) -> None:
        self.window_shape = windows.window(self, "window_shape", self.window_shape)
        self.strides, self.padding = self._steps()

    def _steps(self) -> tuple[tuple[int, ...], str | windows.Pairs]:
        rank = len(self.window_shape)
        return (
            windows.steps(self, "strides", self.strides, rank),
            windows.padding_of(self, self.padding, rank, ("SAME", "VALID")),
        )

    def _reduce(self, x: jax.Array, start: Any, combine: Callable[..., Any]) -> jax.Array:
        strides, padding = self._steps()
        ones = (1,) * (x.ndim - len(strides) - 1)
        if not isinstance(padding, str):
            padding = [(0, 0)] * len(ones) + [*padding, (0, 0)]
        size = (*ones, *self.window_shape, 1)
        y = jax.lax.reduce_window(
            x, np.array(start, x.dtype), combine, size, (*ones, *strides, 1), padding
        )
        windows.check_fits(self, x, y, self.window_shape)
        return y


class MaxPool(_Pool):
    """The maximum of each window of an input of shape `(*batch, *spatial, features)`.

    Args:
        window_shape: One size for each spatial axis, such as `(2, 2)`.
        strides: The step between windows. It is 1 by default, as in Flax and unlike PyTorch:
            to halve an image, write `MaxPool((2, 2), strides=2)`.
        padding: `"VALID"`, `"SAME"`, or numbers as in `Conv`. Padding never wins the maximum.
    """

    def __call__(self, x: Any) -> jax.Array:
        x = as_array(self, x, min_rank=len(self.window_shape) + 1)
        if jnp.issubdtype(x.dtype, jnp.integer):
            return self._reduce(x, jnp.iinfo(x.dtype).min, jax.lax.max)
        return self._reduce(x, False if x.dtype == bool else -np.inf, jax.lax.max)


class AvgPool(_Pool):
    """The mean of each window of an input of shape `(*batch, *spatial, features)`.

    Args:
        window_shape: One size for each spatial axis, such as `(2, 2)`.
        strides: The step between windows. It is 1 by default, as in Flax and unlike PyTorch.
        padding: `"VALID"`, `"SAME"`, or numbers as in `Conv`.
        count_include_pad: Whether padding counts as zeros, or is left out of the mean.
    """

    count_include_pad: bool = True

    def __call__(self, x: Any) -> jax.Array:
        rank = len(self.window_shape)
        x = as_array(self, x, min_rank=rank + 1)
        total = self._reduce(widened(x), 0, jax.lax.add)
        if self.count_include_pad:
            return narrowed(total / math.prod(self.window_shape), x)
        inside = jnp.ones((*x.shape[-rank - 1 : -1], 1), total.dtype)
        count = self._reduce(inside, 0, jax.lax.add)
        return narrowed(total / jax.lax.broadcast_to_rank(count, total.ndim), x)


class Flatten(Module):
    """Merges the axes from `start_axis` on into one.

    Args:
        start_axis: The first axis to merge. The default keeps exactly one batch axis. Count from
            the end to allow any number, or none: `Flatten(-3)` for images.
    """

    start_axis: int = 1

    def __post_init__(self) -> None:
        self.start_axis = operator.index(self.start_axis)

    def __call__(self, x: Any) -> jax.Array:
        x = as_array(self, x)
        start = axis_of(self, x, self.start_axis)
        return whole(x, keep=start + 1).reshape(*x.shape[:start], math.prod(x.shape[start:]))
