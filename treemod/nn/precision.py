"""The precision in which layers compute."""

from typing import TypeVar

import jax
import jax.numpy as jnp

from treemod.core.storage import flags_of, with_flags
from treemod.module import Module

M = TypeVar("M", bound=Module)


def as_part_of(layer: Module, part: M) -> M:
    """A child that autocast passes over if the layer was given its own `dtype=`."""
    exempt = flags_of(layer).keeps_precision
    return with_flags(part, flags_of(part)._replace(keeps_precision=exempt))


def widened(x: jax.Array) -> jax.Array:
    """`x` in float32, unless its own dtype is wider."""
    if jnp.issubdtype(x.dtype, jnp.inexact) and x.dtype.itemsize >= 4:
        return x
    return x.astype(jnp.float32)


def narrowed(y: jax.Array, like: jax.Array) -> jax.Array:
    """A result back in the dtype of the input, if that was a floating one."""
    return y.astype(like.dtype) if jnp.issubdtype(like.dtype, jnp.floating) else y
