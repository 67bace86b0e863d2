"""The arithmetic of attention, on arrays of shape `(*batch, length, heads, depth)`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from treemod.nn.compiling import compiled
from treemod.nn.cudnn import fused_attention
from treemod.nn.masks import both, earlier_keys, shown_by
from treemod.nn.precision import at_least_float32, to_input_dtype, widen
from treemod.placement.dtypes import widened
from treemod.placement.explicit import explicit_spec, whole


def usual_frequencies(depth: int, base: float) -> np.ndarray:
    return base ** (-np.arange(depth // 2) / (depth // 2))


@compiled
def rotate_by_position(x: jax.Array, positions: jax.Array, speeds: np.ndarray) -> jax.Array:
    """Turn each pair `(i, i + depth / 2)` by the angle `position * speeds[i]`."""
    wide, half = at_least_float32(x), x.shape[-1] // 2
    turns = jax.lax.broadcast_to_rank(positions.astype(wide.dtype)[..., None, None], x.ndim)
    angles = turns * jax.lax.broadcast_to_rank(speeds.astype(wide.dtype), x.ndim)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = wide[..., :half], wide[..., half:]
    return to_input_dtype(
        jnp.concat([first * cos - second * sin, second * cos + first * sin], axis=-1), x
    )


def attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: jax.Array | None,
    bias: jax.Array | None,
    *,
    causal: bool,
    window: int | None,
    scale: float | None,
    dropout: Callable[[jax.Array], jax.Array] | None,
    fused: bool,
    precision: jax.lax.PrecisionLike,
) -> jax.Array:
    """Each query's weighted mean of the values, or zeros if it may see none.

    `mask` and `bias` have the axes `(*batch, heads, queries, keys)`, any of which may be 1. With
    `causal`, a query sees itself and the `window - 1` keys before it.

    Unless `fused`, the weights are formed here: JAX's function cannot drop them, rounds them to
    float32, takes no `precision`, and asks for 16-bit kernels that CPUs and older GPUs lack.
    """
    shape, dtype = query.shape, jnp.result_type(query, key, value)
    inner = dtype if dtype.itemsize > 1 else widened(dtype)  # 8 bits would round most weights to 0
    query, key, value = (_one_batch_axis(x.astype(inner), shape[:-3]) for x in (query, key, value))
    if len({explicit_spec(x)[2:] for x in (query, key, value)}) > 1 or explicit_spec(key)[3]:
        query, key, value = (whole(x, keep=2) for x in (query, key, value))
    mask, bias = both(mask, shown_by(bias)), None if bias is None else widen(bias)
    mask, bias = (None if x is None else _one_batch_axis(x, shape[:-3]) for x in (mask, bias))
    shown = both(mask, earlier_keys(shape[-3], window) if causal else None)
    if fused:
        y = fused_attention(
            query, key, value, mask, bias, causal=causal, window=window, scale=scale
        )
    else:
        weights = _attention_weights(query, key, shown, bias, scale=scale, precision=precision)
        weights = weights if dropout is None else dropout(weights)
        y = _weighted_mean(weights, value, precision=precision)
    if mask is not None and shown is not None:  # a query that sees no key has the mean of all
        y = jnp.where(shown.any(-1).swapaxes(1, 2)[..., None], y, 0)
    return y.reshape(shape).astype(dtype)


# A dropout layer updates its key, which it cannot do inside `jit`.
attend_without_dropout = compiled(attend)


def _one_batch_axis(x: jax.Array, batch: tuple[int, ...]) -> jax.Array:
    if math.prod(x.shape[:-3]) != 1:
        x = jnp.broadcast_to(x, batch + x.shape[-3:])
    return x.reshape(math.prod(x.shape[:-3]), *x.shape[-3:])


@compiled
def _attention_weights(
    query: jax.Array,
    key: jax.Array,
    mask: jax.Array | None,
    bias: jax.Array | None,
    *,
    scale: float | None,
    precision: jax.lax.PrecisionLike,
) -> jax.Array:
    """The weights, in float32 at least, with the axes `(batch, heads, queries, keys)`."""
    batch, length, heads, depth = query.shape
    grouped = query.reshape(batch, length, key.shape[2], heads // key.shape[2], depth)
    logits = _wide_logits(grouped, key, precision).reshape(batch, heads, length, key.shape[1])
    logits = logits / math.sqrt(depth) if scale is None else logits * scale
    if bias is not None:
        logits += bias.astype(logits.dtype)
    if mask is not None:
        logits = jnp.where(mask, logits, jnp.finfo(logits.dtype).min)
    return jax.nn.softmax(logits)


def _logits(query: jax.Array, key: jax.Array, precision: Any, dtype: Any = None) -> jax.Array:
    """Each key head `h` serves a group `g` of query heads."""
    form = "bqhgd,bkhd->bhgqk"
    return jnp.einsum(form, query, key, precision=precision, preferred_element_type=dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _wide_logits(query: jax.Array, key: jax.Array, precision: Any) -> jax.Array:
    return _logits(query, key, precision, widened(query.dtype))


@_wide_logits.defjvp
def _wide_logits_jvp(precision: Any, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """By itself, JAX would run both products of the backward pass in float32."""
    (query, key), (d_query, d_key) = primals, tangents
    logits = _logits(query, key, precision, widened(query.dtype))
    tangent = _logits(d_query, key, precision) + _logits(query, d_key, precision)
    return logits, tangent.astype(logits.dtype)


@compiled
def _weighted_mean(
    weights: jax.Array, value: jax.Array, *, precision: jax.lax.PrecisionLike
) -> jax.Array:
    (batch, heads, length, _), (_, keys, groups, depth) = weights.shape, value.shape
    grouped = weights.astype(value.dtype).reshape(batch, groups, heads // groups, length, keys)
    y = jnp.einsum("bhgqk,bkhd->bqhgd", grouped, value, precision=precision)
    return y.reshape(batch, length, heads, depth)
