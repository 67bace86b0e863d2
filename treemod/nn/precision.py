"""Do products in the dtype of autocast, and sums and statistics in float32.

Whatever repeats a value, such as a broadcast or a lookup, is a sum in the backward pass. In
bfloat16 a sum stops growing after 256 equal terms, so a value is widened before it is repeated.
"""

from typing import Any

import jax
import jax.numpy as jnp

from treemod.core.fields import schema_of
from treemod.core.kinds import Parameter, is_kind
from treemod.module import Module
from treemod.placement.autocast import compute_dtype
from treemod.placement.dtypes import widened
from treemod.run.attributes import read


def read_operand(layer: Module, name: str) -> Any:
    """A field of a layer. Autocast casts a parameter, and does so before it is gathered."""
    dtype = compute_dtype(layer)
    if dtype is None or not is_kind(schema_of(type(layer)).kinds.get(name), Parameter):
        return getattr(layer, name)
    return read(layer, name, dtype)


def at_least_float32(x: jax.Array) -> jax.Array:
    """`x` in float32, unless its own dtype is wider."""
    if jnp.issubdtype(x.dtype, jnp.inexact) and x.dtype.itemsize >= 4:
        return x
    return x.astype(jnp.float32)


def widen(x: jax.Array) -> jax.Array:
    """`x` in float32 if it has a narrower floating dtype. Integers stay as they are."""
    return x.astype(widened(x.dtype))


def to_input_dtype(y: jax.Array, like: jax.Array) -> jax.Array:
    """A result back in the dtype of the input, if that was a floating one."""
    return y.astype(like.dtype) if jnp.issubdtype(like.dtype, jnp.floating) else y


def add_bias(y: jax.Array, bias: jax.Array | None) -> jax.Array:
    if bias is None:
        return y
    total = widen(y) + jax.lax.broadcast_to_rank(widen(bias), y.ndim)
    return total.astype(jnp.result_type(y, bias))
