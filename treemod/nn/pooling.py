"""Pooling over spatial axes, and flattening them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from treemod.nn.arithmetic import at_least_float32, compiled, to_input_dtype, widen
from treemod.nn.checks import (
    ArrayInput,
    PaddingLike,
    Pairs,
    Steps,
    as_array,
    as_padding,
    as_steps,
    as_window,
    axis_of,
    check_fits,
    collapse_equal_axes,
)
from treemod.nn.layer import Layer, Settings
from treemod.placement.explicit import whole
from treemod.run.scope import describe


class _Window(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    padding: str | Pairs


class _Pool(Layer):
    """The window that both kinds of pool have."""

    _is_base = True

    window_shape: Sequence[int]
    strides: Steps = None
    padding: PaddingLike = "VALID"

    def __post_init__(self) -> None:
        self.window_shape = as_window(self, "window_shape", self.window_shape)
        _, self.strides, self.padding = self._window()

    def _as_arguments(self, settings: Settings, changed: frozenset[str]) -> Settings:
        return collapse_equal_axes(settings, changed)

    def _window(self) -> _Window:
        """The settings for each axis. A subclass may have stored one number for all of them."""
        rank = len(self.window_shape)
        return _Window(
            tuple(self.window_shape),
            as_steps(self, "strides", self.strides, rank),
            as_padding(self, self.padding, rank, ("SAME", "VALID")),
        )

    def _check_no_window_is_empty(self, x: jax.Array, y: jax.Array, window: _Window) -> None:
        if isinstance(window.padding, str):
            return
        axes = zip(window.shape, window.strides, window.padding, strict=True)
        for axis, (size, stride, (before, after)) in enumerate(axes, -len(window.shape) - 1):
            last_start = (y.shape[axis] - 1) * stride - before
            if before >= size or last_start >= x.shape[axis] + min(after, 0):
                raise ValueError(
                    f"{describe(self)} pads axis {axis} of an input of shape {x.shape} by "
                    f"{(before, after)}, so a window of {size} holds only padding and has no "
                    f"value. Pad by at most {size - 1}."
                )


class MaxPool(_Pool):
    """The maximum of each window of an input of shape `(*batch, *spatial, features)`.

    A window that is larger than its input is an error, and so is one that holds only padding.

    Args:
        window_shape: One size for each spatial axis, such as `(2, 2)`.
        strides: The step between windows. It is 1 by default, as in Flax and unlike PyTorch:
            to halve an image, write `MaxPool((2, 2), strides=2)`.
        padding: `"VALID"`, `"SAME"`, or numbers as in `Conv`. Padding never wins the maximum.

    Examples:
        >>> x = jnp.array([[1.0], [3.0], [8.0], [2.0]])
        >>> tm.nn.MaxPool((2,), strides=2)(x).tolist()
        [[3.0], [8.0]]
        >>> tm.nn.MaxPool((2,))(x).tolist()
        [[3.0], [8.0], [8.0]]
    """

    def __call__(self, x: ArrayInput) -> jax.Array:
        x = as_array(self, x, min_rank=len(self.window_shape) + 1)
        window = self._window()
        y = _max_pool(x, window=window)
        check_fits(self, x, y, self.window_shape)
        self._check_no_window_is_empty(x, y, window)
        return y


class AvgPool(_Pool):
    """The mean of each window of an input of shape `(*batch, *spatial, features)`.

    A window that is larger than its input is an error. So is one that holds only padding, unless
    padding counts.

    Args:
        window_shape: One size for each spatial axis, such as `(2, 2)`.
        strides: The step between windows. It is 1 by default, as in Flax and unlike PyTorch.
        padding: `"VALID"`, `"SAME"`, or numbers as in `Conv`.
        count_include_pad: Whether padding counts as zeros, or is left out of the mean.

    Examples:
        >>> x = jnp.array([[2.0], [6.0]])
        >>> tm.nn.AvgPool((2,), padding="SAME")(x).tolist()
        [[4.0], [3.0]]
        >>> tm.nn.AvgPool((2,), padding="SAME", count_include_pad=False)(x).tolist()
        [[4.0], [6.0]]
    """

    count_include_pad: bool = True

    def __call__(self, x: ArrayInput) -> jax.Array:
        x = as_array(self, x, min_rank=len(self.window_shape) + 1)
        window = self._window()
        y = _average_pool(x, window=window, count_include_pad=self.count_include_pad)
        check_fits(self, x, y, self.window_shape)
        if not self.count_include_pad:
            self._check_no_window_is_empty(x, y, window)
        return y


class Flatten(Layer):
    """Merges the axes from `start_axis` on into one.

    Args:
        start_axis: The first axis to merge. The default keeps exactly one batch axis. Count from
            the end to allow any number, or none: `Flatten(-3)` for images.

    Examples:
        >>> x = jnp.ones((4, 4, 3))
        >>> tm.nn.Flatten()(x).shape, tm.nn.Flatten(-3)(x).shape
        ((4, 12), (48,))
    """

    start_axis: int = 1

    def __post_init__(self) -> None:
        self.start_axis = operator.index(self.start_axis)

    def __call__(self, x: ArrayInput) -> jax.Array:
        x = as_array(self, x)
        return _flatten(x, start=axis_of(self, x, self.start_axis))


@compiled
def _max_pool(x: jax.Array, *, window: _Window) -> jax.Array:
    if jnp.issubdtype(x.dtype, jnp.integer):
        return _reduce(x, jnp.iinfo(x.dtype).min, jax.lax.max, window)
    # An element's gradient is a sum over the windows that it wins.
    y = _reduce(widen(x), False if x.dtype == bool else -np.inf, jax.lax.max, window)
    return to_input_dtype(y, x)


@compiled
def _average_pool(x: jax.Array, *, window: _Window, count_include_pad: bool) -> jax.Array:
    total = _reduce(at_least_float32(x), 0, jax.lax.add, window)
    if count_include_pad:
        return to_input_dtype(total / math.prod(window.shape), x)
    inside = jnp.ones((*x.shape[-len(window.shape) - 1 : -1], 1), total.dtype)
    count = _reduce(inside, 0, jax.lax.add, window)
    return to_input_dtype(total / jax.lax.broadcast_to_rank(count, total.ndim), x)


def _reduce(
    x: jax.Array, start: float, combine: Callable[..., jax.Array], window: _Window
) -> jax.Array:
    shape, strides, padding = window
    batch = (1,) * (x.ndim - len(shape) - 1)
    if not isinstance(padding, str):
        padding = [(0, 0)] * len(batch) + [*padding, (0, 0)]
    return jax.lax.reduce_window(
        x, np.array(start, x.dtype), combine, (*batch, *shape, 1), (*batch, *strides, 1), padding
    )


@compiled
def _flatten(x: jax.Array, *, start: int) -> jax.Array:
    return whole(x, keep=start + 1).reshape(*x.shape[:start], math.prod(x.shape[start:]))
