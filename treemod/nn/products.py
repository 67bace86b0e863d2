"""A product of 16-bit arrays whose result is kept in float32."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from treemod.placement.dtypes import widened


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 3))
def wide_product(form: str, left: jax.Array, right: jax.Array, precision: Any) -> jax.Array:
    """`jnp.einsum`, in float32 at least."""
    wide = widened(left.dtype)
    return jnp.einsum(form, left, right, precision=precision, preferred_element_type=wide)


@functools.partial(wide_product.defjvp, symbolic_zeros=True)
def _wide_product_jvp(
    form: str, precision: Any, primals: Sequence[Any], tangents: Sequence[Any]
) -> tuple[jax.Array, jax.Array]:
    """By itself, JAX would run both products of the backward pass in float32."""
    (left, right), (d_left, d_right) = primals, tangents
    result = wide_product(form, left, right, precision)
    terms = [
        jnp.einsum(form, *pair, precision=precision)
        for pair in [(d_left, right), (left, d_right)]
        if SymbolicZero not in map(type, pair)
    ]
    return result, functools.reduce(jnp.add, terms).astype(result.dtype)
