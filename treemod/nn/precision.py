"""Do sums and statistics in float32, whatever the dtype of a layer's input."""

import jax
import jax.numpy as jnp


def at_least_float32(x: jax.Array) -> jax.Array:
    """`x` in float32, unless its own dtype is wider."""
    if jnp.issubdtype(x.dtype, jnp.inexact) and x.dtype.itemsize >= 4:
        return x
    return x.astype(jnp.float32)


def to_input_dtype(y: jax.Array, like: jax.Array) -> jax.Array:
    """A result back in the dtype of the input, if that was a floating one."""
    return y.astype(like.dtype) if jnp.issubdtype(like.dtype, jnp.floating) else y
