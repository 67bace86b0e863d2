"""The two products of attention, on arrays with the axes `(batch, heads, length, depth)`.

The query heads that share a head of keys become the rows of one matrix. With an axis of their own,
they make XLA transpose all the scores in the backward pass, which doubles its time.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from treemod.nn.arithmetic import widen
from treemod.placement.dtypes import widened
from treemod.placement.explicit import explicit_spec


def logits_of(query: jax.Array, key: jax.Array, precision: jax.lax.PrecisionLike) -> jax.Array:
    """The product of each query and key, in float32 at least: `(batch, heads, queries, keys)`."""
    return _by_key_head("bh...d,bhkd->bh...k", query, key, precision)


def weighted_sums(
    weights: jax.Array, value: jax.Array, precision: jax.lax.PrecisionLike
) -> jax.Array:
    """Each query's sum of the values with its weights, in float32 at least."""
    return _by_key_head("bh...k,bhkd->bh...d", weights.astype(value.dtype), value, precision)


def _by_key_head(form: str, left: jax.Array, right: jax.Array, precision: Any) -> jax.Array:
    (batch, heads, length, width), count = left.shape, right.shape[1]
    if count == heads:
        return _wide_product(form, left, right, precision)
    grouped = left.reshape(batch, count, heads // count, length, width)
    if _has_few_rows(left) or explicit_spec(left)[2]:  # a split length cannot join the heads
        y = _wide_product(form, grouped, right, precision)
    else:
        y = _wide_product(form, jax.lax.collapse(grouped, 2, 4), right, precision)
        y = y.reshape(*grouped.shape[:-1], y.shape[-1])
    return jax.lax.collapse(y, 1, 3)


def _has_few_rows(x: jax.Array) -> bool:
    """As in decoding, where most of the time goes to reading the cache."""
    return isinstance(rows := x.shape[-2], int) and rows <= 32


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 3))
def _wide_product(form: str, left: jax.Array, right: jax.Array, precision: Any) -> jax.Array:
    """`jnp.einsum`, with a result in float32 at least."""
    wide = widened(left.dtype)
    product = functools.partial(jnp.einsum, form, precision=precision, preferred_element_type=wide)
    if wide == left.dtype or _has_few_rows(left):
        return product(left, right)
    # On a CPU, XLA's kernel for 16-bit operands and a wider result can be slow, or missing.
    return jax.lax.platform_dependent(
        left, right, cpu=lambda *operands: product(*map(widen, operands)), default=product
    )


@functools.partial(_wide_product.defjvp, symbolic_zeros=True)
def _wide_product_jvp(
    form: str, precision: Any, primals: Sequence[Any], tangents: Sequence[Any]
) -> tuple[jax.Array, jax.Array]:
    """By itself, JAX would run both products of the backward pass in float32."""
    (left, right), (d_left, d_right) = primals, tangents
    result = _wide_product(form, left, right, precision)
    terms = [
        jnp.einsum(form, *pair, precision=precision)
        for pair in [(d_left, right), (left, d_right)]
        if SymbolicZero not in map(type, pair)
    ]
    return result, functools.reduce(jnp.add, terms).astype(result.dtype)
