"""The arithmetic of attention, on arrays of shape `(*batch, length, heads, depth)`."""

import math
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from treemod.nn.compiling import compiled
from treemod.nn.precision import at_least_float32, to_input_dtype
from treemod.placement.explicit import explicit_spec, whole

Implementation = Literal["xla", "cudnn"]


def rotate_by_position(x: jax.Array, positions: jax.Array, base: float) -> jax.Array:
    """Turn each pair `(i, i + depth / 2)` by the angle `position * base ** (-2i / depth)`."""
    half = x.shape[-1] // 2
    return _rotate(x, positions, base ** (-np.arange(half) / half))


@compiled
def _rotate(x: jax.Array, positions: jax.Array, speeds: jax.typing.ArrayLike) -> jax.Array:
    wide, half = at_least_float32(x), x.shape[-1] // 2
    speeds = jnp.asarray(speeds, wide.dtype)
    turns = jax.lax.broadcast_to_rank(positions.astype(wide.dtype)[..., None, None], x.ndim)
    angles = turns * jax.lax.broadcast_to_rank(speeds, x.ndim)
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
    dropout: Callable[[jax.Array], jax.Array] | None,
    implementation: Implementation | None,
) -> jax.Array:
    """Each query's weighted mean of the values, or zeros if it may see none.

    `mask` and `bias` have the axes `(*batch, heads, queries, keys)`, any of which may be 1.
    """
    shape, dtype = query.shape, jnp.result_type(query, key, value)
    query, key, value = (_one_batch_axis(x.astype(dtype), shape[:-3]) for x in (query, key, value))
    if len({explicit_spec(x)[2:] for x in (query, key, value)}) > 1 or explicit_spec(key)[3]:
        query, key, value = (whole(x, keep=2) for x in (query, key, value))
    mask, bias = (None if x is None else _one_batch_axis(x, shape[:-3]) for x in (mask, bias))
    # JAX's function cannot drop weights, and in float16 it does not compile for a CPU.
    by_hand = dropout is not None or (dtype == jnp.float16 and implementation != "cudnn")
    if causal and (mask is not None or by_hand):
        earlier = jnp.tri(shape[-3], dtype=bool)[None, None]
        mask, causal = earlier if mask is None else mask & earlier, False
    if by_hand:
        weights = _attention_weights(query, key, mask, bias)
        y = _weighted_mean(weights if dropout is None else dropout(weights), value)
    else:
        y = jax.nn.dot_product_attention(
            query, key, value, bias, mask, is_causal=causal, implementation=implementation
        )
    if mask is not None:  # a query that may see no key would get the mean of all values
        y = jnp.where(mask.any(-1).swapaxes(1, 2)[..., None], y, 0)
    return y.reshape(shape)


# A dropout layer updates its key, which it cannot do inside `jit`.
attend_without_dropout = compiled(attend)


def _one_batch_axis(x: jax.Array, batch: tuple[int, ...]) -> jax.Array:
    if math.prod(x.shape[:-3]) != 1:
        x = jnp.broadcast_to(x, batch + x.shape[-3:])
    return x.reshape(math.prod(x.shape[:-3]), *x.shape[-3:])


@compiled
def _attention_weights(
    query: jax.Array, key: jax.Array, mask: jax.Array | None, bias: jax.Array | None
) -> jax.Array:
    key = jnp.repeat(key, query.shape[2] // key.shape[2], axis=2)
    wide = jnp.promote_types(query.dtype, jnp.float32)
    logits = jnp.einsum("bqhd,bkhd->bhqk", query, key, preferred_element_type=wide)
    logits /= math.sqrt(query.shape[-1])
    if bias is not None:
        logits += bias.astype(wide)
    if mask is not None:
        logits = jnp.where(mask, logits, jnp.finfo(wide).min)
    return jax.nn.softmax(logits)


@compiled
def _weighted_mean(weights: jax.Array, value: jax.Array) -> jax.Array:
    value = jnp.repeat(value, weights.shape[1] // value.shape[2], axis=2)
    return jnp.einsum("bhqk,bkhd->bqhd", weights.astype(value.dtype), value)
