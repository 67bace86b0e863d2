"""Matrices in 8 or 4 bits: pack one, unpack it, and multiply by it."""

from __future__ import annotations

import dataclasses
import functools
import math
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp

from treemod.core.jaxprs import lean_scope
from treemod.nn.arithmetic import compiled, convert_like, has_few_rows, is_on_one_cpu, widen
from treemod.placement.explicit import product, resplit

_BLOCK = 2**21  # as many float32 weights as stay in a CPU's cache


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["codes", "scales"],
    meta_fields=["bits", "axis", "width"],
)
@dataclasses.dataclass(frozen=True)
class Packed:
    """Stands in for the weight of a `Linear` or an `Embed`, during a call of `Quantized`.

    Groups run along `axis`, which is -2 or -1 and has `width` weights. A product sums over it.
    """

    codes: jax.Array
    scales: jax.Array
    bits: int
    axis: int
    width: int

    @property
    def shape(self) -> tuple[int, ...]:
        return with_size(self.codes.shape, self.axis, self.width)

    @property
    def dtype(self) -> Any:
        return self.scales.dtype

    @property
    def output_axis(self) -> int:
        return -1 if self.axis == -2 else -2

    def astype(self, dtype: jax.typing.DTypeLike) -> Packed:
        return dataclasses.replace(self, scales=self.scales.astype(dtype))


def with_size(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    sizes = list(shape)
    sizes[axis] = size
    return tuple(sizes)


def _largest_code(bits: int) -> int:
    return 2 ** (bits - 1) - 1


def _split(x: jax.Array, axis: int, size: int) -> jax.Array:
    """`x` with an axis cut into runs of `size`. The same negative `axis` is then within a run."""
    before, after = x.shape[:axis], x.shape[x.ndim + axis + 1 :]
    return x.reshape(*before, x.shape[axis] // size, size, *after)


def _join(x: jax.Array, axis: int) -> jax.Array:
    return jax.lax.collapse(x, x.ndim + axis - 1, x.ndim + axis + 1)


@compiled
def pack(weight: jax.Array, *, bits: int, axis: int, group_size: int) -> Packed:
    """Round each weight to the nearest step of its group's largest magnitude."""
    width = weight.shape[axis]
    groups = _split(widen(resplit(weight, axis, None)), axis, group_size)
    # The sum is 0, or NaN for a weight that is not finite. A CPU's `max` may pass over a NaN.
    scales = jnp.abs(groups).max(axis, keepdims=True) + (0 * groups).sum(axis, keepdims=True)
    steps = groups / jnp.where(scales > 0, scales, 1) * _largest_code(bits)
    codes = _join(jnp.round(steps).astype(jnp.int8), axis)
    if bits == 4:
        edges = [(0, n) for n in with_size((0,) * codes.ndim, axis, width % 2)]
        pairs = _split(jnp.pad(codes, edges).astype(jnp.uint8), axis, 2)
        low, high = jnp.unstack(pairs, axis=axis)
        codes = (low & 15) | (high << 4)
    return Packed(codes, scales.squeeze(axis).astype(weight.dtype), bits, axis, width)


@compiled
def unpack(packed: Packed) -> jax.Array:
    """The weights, in float32 at least."""
    codes, axis, width = packed.codes, packed.axis, packed.width
    if packed.bits == 4:
        # Each half of a byte is moved to the top, so that the shift back down extends its sign.
        pairs = jnp.expand_dims(codes.astype(jnp.int8), axis)
        shifts = jnp.array([4, 0], jnp.int8).reshape(with_size((1,) * pairs.ndim, axis, 2))
        codes = _join((pairs << shifts) >> 4, axis)
        if width % 2:
            codes = jax.lax.slice_in_dim(resplit(codes, axis, None), 0, width, axis=axis)
    steps = widen(resplit(packed.scales, axis, None)) / _largest_code(packed.bits)
    codes = codes.astype(steps.dtype)
    return codes * convert_like(codes, jnp.repeat(steps, width // steps.shape[axis], axis))


def packed_product(x: jax.Array, packed: Packed, precision: jax.lax.PrecisionLike) -> jax.Array:
    """`x` times the matrix. The backward pass unpacks it again, so no wide copy is saved."""
    multiply = _on_cpu if is_on_one_cpu(x, packed.codes) else _multiply
    with lean_scope():
        y = jax.checkpoint(functools.partial(multiply, precision=precision))(x, packed)
    return y.astype(jnp.result_type(x, packed.dtype))


def _multiply(x: jax.Array, packed: Packed, precision: jax.lax.PrecisionLike) -> jax.Array:
    matrix = unpack(packed).astype(jnp.result_type(x, packed.dtype))
    return product(x, matrix if packed.axis == -2 else matrix.T, precision)


def _on_cpu(x: jax.Array, packed: Packed, precision: jax.lax.PrecisionLike) -> jax.Array:
    """XLA would first unpack every matrix of a model, but it moves nothing out of a condition."""
    x = widen(x)
    packed = packed.astype(jnp.result_type(x, widen(packed.scales)))
    is_large = math.prod(packed.shape) > _BLOCK
    multiply = _in_blocks if is_large and has_few_rows(x) else _multiply
    return jax.lax.cond(
        jnp.isnan(packed.scales[0, 0]),
        lambda x, packed: _zero_outputs(x, packed) + packed.scales[0, 0],
        functools.partial(multiply, precision=precision),
        x,
        packed,
    )


def _zero_outputs(x: jax.Array, packed: Packed) -> jax.Array:
    return jnp.zeros((*x.shape[:-1], packed.shape[packed.output_axis]), packed.dtype)


def _in_blocks(x: jax.Array, packed: Packed, precision: jax.lax.PrecisionLike) -> jax.Array:
    """Unpack the weights of a few outputs at a time, so that they never leave the CPU's cache."""
    axis, count = packed.output_axis, math.ceil(math.prod(packed.shape) / _BLOCK)
    size = math.ceil(packed.shape[axis] / count)

    def add_block(index: jax.Array, y: jax.Array) -> jax.Array:
        start = index * size  # JAX moves the last block back until it fits
        block = jax.tree.map(lambda a: jax.lax.dynamic_slice_in_dim(a, start, size, axis), packed)
        part = sum(_multiply(*each, precision) for each in _halves(x, block))
        return jax.lax.dynamic_update_slice_in_dim(y, part, start, y.ndim - 1)

    with lean_scope(Fraction(packed.shape[axis], size)):
        return jax.lax.fori_loop(0, count, add_block, _zero_outputs(x, packed))


def _halves(x: jax.Array, packed: Packed) -> list[tuple[jax.Array, Packed]]:
    """The even and the odd weights of a 4-bit table apart, as a CPU is slow to interleave them."""
    if packed.bits == 8 or packed.axis == -2 or packed.width // packed.scales.shape[-1] % 2:
        return [(x, packed)]
    codes, scales = packed.codes.astype(jnp.int8), packed.scales * (127 / 7)
    return [
        (x[..., start::2], Packed((codes << shift) >> 4, scales, 8, -1, packed.width // 2))
        for start, shift in enumerate((4, 0))
    ]
