"""Initializers as values, each able to make its array without compiling a new sampler."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import initializers

from treemod.core.fingerprints import Opaque
from treemod.core.tracing import is_eager
from treemod.run import sampling
from treemod.run.jaxprs import as_if_eager
from treemod.run.threefry import Words, words_of

Shape = tuple[int, ...]
Axes = int | tuple[int, ...]


class Distribution(Opaque, abc.ABC):
    """A function `(key, shape, dtype)` with the same bits as its `jax.nn.initializers` twin."""

    @abc.abstractmethod
    def twin(self) -> Callable[..., jax.Array]: ...

    def quickly(self, key: Callable[[], Words], shape: Shape, dtype: Any, on_device: bool) -> Any:
        """The array as `sampling.draw` gives it, or None if only JAX's function can make it."""
        return None

    def __call__(self, key: Any, shape: Sequence[int], dtype: Any = None) -> jax.Array:
        shape, dtype = tuple(shape), jax.dtypes.canonicalize_dtype(dtype or float)
        if not is_eager():
            return _traced(self, key, shape, dtype)
        words = words_of(key)
        drawn = None if words is None else self.quickly(lambda: words, shape, dtype, False)
        return self.twin()(key, shape, dtype) if drawn is None else jax.device_put(drawn)


@functools.partial(jax.jit, static_argnums=(0, 2, 3))
def _traced(distribution: Distribution, key: Any, shape: Shape, dtype: Any) -> jax.Array:
    return as_if_eager(lambda key: distribution.twin()(key, shape, dtype), key)


@dataclasses.dataclass(frozen=True)
class _Family:
    """One of JAX's initializers, with its first argument (a scale) left open."""

    name: str
    options: tuple[tuple[str, Any], ...] = ()

    def __call__(self, scale: Any) -> Callable[..., jax.Array]:
        return getattr(initializers, self.name)(scale, **dict(self.options))

    def draw(self, scale: float, key: Words, shape: Shape, dtype: Any, on_device: bool) -> Any:
        if not sampling.can_draw(shape, dtype):
            return None
        return sampling.draw(self, scale, key, shape, dtype, on_device)


@dataclasses.dataclass(frozen=True)
class Constant(Distribution):
    value: complex

    def twin(self) -> Callable[..., jax.Array]:
        return initializers.constant(self.value)

    def quickly(self, key: Callable[[], Words], shape: Shape, dtype: Any, on_device: bool) -> Any:
        if math.prod(shape) > sampling.LONG_ROW or not jnp.issubdtype(dtype, jnp.number):
            return None
        values = np.full(shape, self.value, dtype)
        return sampling.cut(values, shape) if on_device else values


@dataclasses.dataclass(frozen=True)
class Scaled(Distribution):
    """`normal`, `uniform` or `truncated_normal`, times `scale`."""

    name: str
    scale: float
    options: tuple[tuple[str, float], ...] = ()

    def twin(self) -> Callable[..., jax.Array]:
        return _Family(self.name, self.options)(self.scale)

    def quickly(self, key: Callable[[], Words], shape: Shape, dtype: Any, on_device: bool) -> Any:
        return _Family(self.name, self.options).draw(self.scale, key(), shape, dtype, on_device)


@dataclasses.dataclass(frozen=True)
class VarianceScaling(Distribution):
    scale: float
    mode: str
    distribution: str
    in_axis: Axes = -2
    out_axis: Axes = -1
    batch_axis: Axes = ()

    def twin(self) -> Callable[..., jax.Array]:
        return initializers.variance_scaling(*dataclasses.astuple(self))

    def quickly(self, key: Callable[[], Words], shape: Shape, dtype: Any, on_device: bool) -> Any:
        if len(shape) < 2 or 0 in shape:
            return None
        inputs, outputs, batch = (
            shape[axes] if isinstance(axes, int) else math.prod(shape[axis] for axis in axes)
            for axes in (self.in_axis, self.out_axis, self.batch_axis)
        )
        window = math.prod(shape) / (inputs * outputs * batch)
        fan_in, fan_out = inputs * window, outputs * window
        fan = {
            "fan_in": fan_in,
            "fan_out": fan_out,
            "fan_avg": (fan_in + fan_out) / 2,
            "fan_geo_avg": (fan_in * fan_out) ** 0.5,
        }[self.mode]
        options = (("mode", "fan_in"), ("distribution", self.distribution))
        return _Family("variance_scaling", options).draw(
            self.scale / fan, key(), shape, dtype, on_device
        )


@dataclasses.dataclass(frozen=True)
class Orthogonal(Distribution):
    scale: float = 1.0
    column_axis: int = -1

    def twin(self) -> Callable[..., jax.Array]:
        # JAX has no QR decomposition in 16 bits.
        draw = initializers.orthogonal(self.scale, self.column_axis)
        return lambda key, shape, dtype: draw(key, shape, jnp.promote_types(dtype, "f4")).astype(
            dtype
        )
