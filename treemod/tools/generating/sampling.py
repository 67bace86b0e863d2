"""Choose each row's next token from its logits.

Every setting is an array, so that one program serves for all their values.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_SIGN = np.uint32(1 << 31)


class Sampling(NamedTuple):
    temperature: Any  # 0 takes the likeliest token
    top_k: Any  # the largest int32 keeps all
    top_p: Any  # 1 keeps all
    key: jax.Array


def choose(logits: jax.Array, sampling: Sampling, step: jax.Array) -> jax.Array:
    """A token for each row of float32 logits, which have the axes `(batch, vocabulary)`."""

    def draw() -> jax.Array:
        key = jax.random.fold_in(sampling.key, step)
        return jax.random.categorical(key, kept_logits(logits, sampling))

    return jax.lax.cond(sampling.temperature > 0, draw, lambda: logits.argmax(-1)).astype("int32")


def kept_logits(logits: jax.Array, sampling: Sampling) -> jax.Array:
    """The logits to sample from: at the temperature, and -inf outside `top_k` and then `top_p`."""
    temperature, top_k, top_p, _ = sampling

    def scaled(x: jax.Array) -> jax.Array:
        return (x - x.max(-1, keepdims=True)) / temperature  # so that none overflows to +inf

    def within_k(x: jax.Array) -> jax.Array:
        return jnp.where(x < _threshold(x, jnp.int32(1), top_k), -jnp.inf, x)

    def within_p(x: jax.Array) -> jax.Array:
        shares = jax.nn.softmax(scaled(x))
        lowest = _threshold(x, shares, top_p)
        # Of the tokens that tie for the last place, the lowest ids come first, as in `argmax`.
        is_tied = x == lowest
        ties_before = is_tied.cumsum(-1, "int32") - 1
        before = shares.sum(-1, where=x > lowest, keepdims=True) + ties_before * shares
        return jnp.where((x < lowest) | (is_tied & (before >= top_p)), -jnp.inf, x)

    logits = jax.lax.cond(top_k < logits.shape[-1], within_k, lambda x: x, logits)
    return scaled(jax.lax.cond(top_p < 1, within_p, lambda x: x, logits))


def _threshold(logits: jax.Array, weights: jax.Array, total: jax.Array) -> jax.Array:
    """For each row, the highest logit at and above which the weights add up to `total`.

    It is NaN if there is none. This finds its 32 bits one by one, since a CPU is slow to sort.
    """

    def with_next_bit(index: jax.Array, found: jax.Array) -> jax.Array:
        trial = found | (_SIGN >> jnp.uint32(index))
        reached = jnp.where(logits >= _float_at(trial), weights, 0).sum(-1, keepdims=True)
        return jnp.where(reached >= total, trial, found)

    none = jnp.zeros_like(logits[:, :1], "uint32")
    return _float_at(jax.lax.fori_loop(0, 32, with_next_bit, none))


def _float_at(rank: jax.Array) -> jax.Array:
    """The float32 with this rank among all, in rising order. The ranks at both ends are NaNs."""
    return jax.lax.bitcast_convert_type(jnp.where(rank >= _SIGN, rank ^ _SIGN, ~rank), "float32")
