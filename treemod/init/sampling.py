"""Draw weights of any shape from one compiled sampler, with the bits that JAX would give.

A first `init` is nearly all compile time, since JAX compiles a sampler for each shape. But its
default generator makes element `i` from the key and `i` alone. So JAX's own formulas are run here
on fixed-size rows, through a generator that starts counting at an offset.

On a CPU the rows are joined and cut to shape on the host. Only a shape that a model has many
times gets a compilation of its own, a tiny one, which cuts it on the device. An accelerator draws
one long row in a single call, and cuts every shape from that, so nothing passes through the host.
"""

import abc
import collections
import contextlib
import dataclasses
import functools
import math
import mmap
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import random
from jax.nn import initializers

from treemod.core.fingerprints import Opaque
from treemod.core.jaxprs import as_if_eager
from treemod.core.tracing import is_eager
from treemod.placement.devices import default_device
from treemod.run.keys import Words, threefry, words_of

_ROW = 4096
_BLOCK = 16 * _ROW  # what one call of the sampler can fill
_IN_FLIGHT = 32
_OFTEN = 48  # about this many trips through the host take as long as compiling `cut`

# The length of an accelerator's row. A larger array is worth a compilation of its own there, and
# so is one that is split over devices.
LONG_ROW = 2**22

# Takes a scale and returns a `jax.nn.initializers` function. It must be hashable.
Family = Callable[[Any], Callable[..., jax.Array]]


class ShapeCounts:
    """ShapeCounts the shapes of one `init`, to tell which are worth cutting on the device."""

    _compiled: ClassVar[set[tuple[tuple[int, ...], Any]]] = set()

    def __init__(self) -> None:
        self._seen: collections.Counter[tuple[tuple[int, ...], Any]] = collections.Counter()

    def is_common(self, shape: tuple[int, ...], dtype: Any) -> bool:
        if not 0 < math.prod(shape) <= _BLOCK:
            return False
        self._seen[shape, dtype] += 1
        if self._seen[shape, dtype] > _OFTEN:
            self._compiled.add((shape, dtype))
        return (shape, dtype) in self._compiled


@functools.partial(jax.jit, static_argnums=1)
def cut(values: Any, shape: tuple[int, ...]) -> jax.Array:
    """The first values, as an array of this shape on the default device."""
    return values.reshape(-1)[: math.prod(shape)].reshape(shape)


def can_draw(shape: tuple[int, ...], dtype: Any) -> bool:
    size = math.prod(shape)
    return (
        getattr(jax.config, "jax_threefry_partitionable", True)  # JAX will drop the older counting
        and jnp.issubdtype(dtype, jnp.floating)
        and np.dtype(dtype).itemsize in (2, 4)
        and size < (2**32 - _BLOCK if _is_on_cpu() else LONG_ROW)
    )


def _is_on_cpu() -> bool:
    return default_device().platform == "cpu"


def _draw_rows(
    family: Family, scale: float, key: Words, shape: tuple[int, ...], dtype: Any, on_device: bool
) -> Any:
    """The values of `family(scale)(key, shape, dtype)`, were its fan-in 1.

    They are on the default device if that is an accelerator, or with `on_device`. Else in NumPy.
    """
    size = math.prod(shape)
    if not _is_on_cpu():
        with jax.disable_jit(False):
            counter = np.array([*key, 0], np.uint32)
            return cut(_sample_long_row(family, counter, np.asarray(scale, dtype)), shape)

    def block_from(start: int) -> jax.Array:
        request = np.array([*key, start, min(size - start, _BLOCK)], np.uint32)
        with jax.disable_jit(False):
            return _sample(family, request, np.asarray(scale, dtype))

    if on_device:
        return cut(block_from(0), shape)
    result, starts = aligned_empty((size,), dtype), range(0, size, _BLOCK)
    for first in range(0, len(starts), _IN_FLIGHT):
        # Dispatch is asynchronous, so several blocks keep the cores busy while one is copied.
        blocks = {start: block_from(start) for start in starts[first : first + _IN_FLIGHT]}
        for start, drawn in blocks.items():
            part = result[start : start + _BLOCK]
            part[:] = np.asarray(drawn).reshape(-1)[: part.size]
    return result.reshape(shape)


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> Any:
    """Host memory that JAX's CPU backend adopts without a copy, which takes 64-byte alignment."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size >= 2**22:  # NumPy would ask for huge pages, which a virtual machine is slow to supply
        with contextlib.suppress(OSError):  # if there is no room, NumPy's error says how much
            pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
            return np.frombuffer(pages, dtype).reshape(shape)
    memory = np.empty(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(dtype).reshape(shape)


@functools.partial(jax.jit, static_argnums=0)
def _sample(family: Family, request: jax.Array, scale: jax.Array) -> jax.Array:
    """`request` is the key's two words, the first element wanted, and how many."""

    def fill(index: jax.Array, rows: jax.Array) -> jax.Array:
        counter = jnp.stack([request[0], request[1], request[2] + index * np.uint32(_ROW)])
        values = _row(family, counter, scale, _ROW)
        return jax.lax.dynamic_update_slice(rows, values, (index, np.uint32(0)))

    count = jax.lax.div(request[3] + np.uint32(_ROW - 1), np.uint32(_ROW))
    empty = jnp.zeros((_BLOCK // _ROW, _ROW), scale.dtype)
    return jax.lax.fori_loop(np.uint32(0), count, fill, empty)


@functools.partial(jax.jit, static_argnums=0)
def _sample_long_row(family: Family, counter: jax.Array, scale: jax.Array) -> jax.Array:
    return _row(family, counter, scale, LONG_ROW)


def _row(family: Family, counter: jax.Array, scale: jax.Array, length: int) -> jax.Array:
    """`counter` is the key's two words, and the first element wanted."""

    def sample(counter: jax.Array, scale: jax.Array) -> jax.Array:
        key = jax.random.wrap_key_data(counter, impl=_offset_generator())
        return family(scale)(key, (1, length), scale.dtype)

    return as_if_eager(sample, counter, scale)


@functools.cache
def _offset_generator() -> Any:
    def bits(key: jax.Array, width: int, shape: tuple[int, ...]) -> jax.Array:
        counts = (jax.lax.iota(np.uint32, math.prod(shape)) + key[2]).reshape(shape)
        # On a CPU, JAX's own primitive is a loop over the rounds, and three times slower.
        left, right = threefry((key[0], key[1]), jnp.zeros_like(counts), counts, ~np.uint32(0))
        return (left ^ right).astype(f"uint{width}")

    def unused(*_args: Any) -> NoReturn:
        raise NotImplementedError("The offset generator only makes bits.")

    return random.define_prng_impl(
        key_shape=(3,), seed=unused, split=unused, fold_in=unused, random_bits=bits, name="offset"
    )


Shape = tuple[int, ...]
Axes = int | tuple[int, ...]


class Distribution(Opaque, abc.ABC):
    """An initializer of `tm.initializers`: a function `(key, shape, dtype)` that pickles.

    It gives the same bits as `in_jax()`, the like of it in `jax.nn.initializers`.
    """

    @abc.abstractmethod
    def in_jax(self) -> Callable[..., jax.Array]: ...

    def draw(self, key: Callable[[], Words], shape: Shape, dtype: Any, on_device: bool) -> Any:
        """The array as the sampler gives it, or None if only JAX's function can make it."""
        return None

    def __call__(self, key: Any, shape: Sequence[int], dtype: Any = None) -> jax.Array:
        shape, dtype = tuple(shape), jax.dtypes.canonicalize_dtype(dtype or float)
        if not is_eager():
            return _traced(self, key, shape, dtype)
        words = words_of(key)
        drawn = None if words is None else self.draw(lambda: words, shape, dtype, False)
        return self.in_jax()(key, shape, dtype) if drawn is None else jax.device_put(drawn)


@functools.partial(jax.jit, static_argnums=(0, 2, 3))
def _traced(distribution: Distribution, key: Any, shape: Shape, dtype: Any) -> jax.Array:
    return as_if_eager(lambda key: distribution.in_jax()(key, shape, dtype), key)


@dataclasses.dataclass(frozen=True)
class _JaxFamily:
    """One of JAX's initializers, with its first argument (a scale) left open."""

    name: str
    options: tuple[tuple[str, Any], ...] = ()

    def __call__(self, scale: Any) -> Callable[..., jax.Array]:
        return getattr(initializers, self.name)(scale, **dict(self.options))

    def draw(self, scale: float, key: Words, shape: Shape, dtype: Any, on_device: bool) -> Any:
        if not can_draw(shape, dtype):
            return None
        return _draw_rows(self, scale, key, shape, dtype, on_device)


@dataclasses.dataclass(frozen=True)
class Filled(Distribution):
    value: complex

    def in_jax(self) -> Callable[..., jax.Array]:
        return initializers.constant(self.value)

    def draw(self, key: Callable[[], Words], shape: Shape, dtype: Any, on_device: bool) -> Any:
        if math.prod(shape) > LONG_ROW or not jnp.issubdtype(dtype, jnp.number):
            return None
        values = np.full(shape, self.value, dtype)
        return cut(values, shape) if on_device else values


@dataclasses.dataclass(frozen=True)
class Scaled(Distribution):
    """`normal`, `uniform` or `truncated_normal`, times `scale`."""

    name: str
    scale: float
    options: tuple[tuple[str, float], ...] = ()

    def in_jax(self) -> Callable[..., jax.Array]:
        return _JaxFamily(self.name, self.options)(self.scale)

    def draw(self, key: Callable[[], Words], shape: Shape, dtype: Any, on_device: bool) -> Any:
        return _JaxFamily(self.name, self.options).draw(self.scale, key(), shape, dtype, on_device)


@dataclasses.dataclass(frozen=True)
class VarianceScaling(Distribution):
    scale: float
    mode: str
    distribution: str
    in_axis: Axes = -2
    out_axis: Axes = -1
    batch_axis: Axes = ()

    def in_jax(self) -> Callable[..., jax.Array]:
        return initializers.variance_scaling(*dataclasses.astuple(self))

    def draw(self, key: Callable[[], Words], shape: Shape, dtype: Any, on_device: bool) -> Any:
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
        return _JaxFamily("variance_scaling", options).draw(
            self.scale / fan, key(), shape, dtype, on_device
        )


@dataclasses.dataclass(frozen=True)
class Orthogonal(Distribution):
    scale: float = 1.0
    column_axis: int = -1

    def in_jax(self) -> Callable[..., jax.Array]:
        # JAX has no QR decomposition in 16 bits.
        draw = initializers.orthogonal(self.scale, self.column_axis)
        return lambda key, shape, dtype: draw(key, shape, jnp.promote_types(dtype, "f4")).astype(
            dtype
        )
