"""Keep what rounding takes off a narrow weight, so that the two add up to its float32 value."""

import functools
from typing import Any

import jax
import jax.numpy as jnp


@jax.jit
def with_remainder(weight: jax.Array, remainder: jax.Array) -> jax.Array:
    """The weight in float32. A remainder that no longer rounds to it is dropped: it was edited."""
    wide = weight.astype(jnp.float32)
    return jnp.where(_rounded(wide + remainder, weight.dtype) == wide, wide + remainder, wide)


@functools.partial(jax.jit, static_argnums=1)
def split_off_remainder(exact: jax.Array, dtype: Any) -> tuple[jax.Array, jax.Array]:
    """The nearest weight of a narrow dtype, and what it lacks."""
    exact = exact.astype(jnp.float32)
    remainder = jax.lax.stop_gradient(exact - _rounded(exact, dtype))
    remainder = jnp.where(jnp.isfinite(remainder), remainder, 0)
    return (exact - remainder).astype(dtype), remainder


def _rounded(x: jax.Array, dtype: Any) -> jax.Array:
    """The nearest values of `dtype`, in float32. XLA may skip a cast there and back."""
    narrow, wide = jnp.finfo(dtype), jnp.finfo(jnp.float32)
    normal = jax.lax.reduce_precision(x, wide.nexp, narrow.nmant)
    if narrow.nexp == wide.nexp:
        return normal
    step = float(narrow.smallest_subnormal)
    return jnp.where(jnp.abs(x) < float(narrow.smallest_normal), jnp.round(x / step) * step, normal)
