"""Work out which keys each query of an attention layer sees, and keep the others out.

A mask or a bias has the axes `(*batch, heads, queries, keys)`, any of which may be 1.
"""

import jax
import jax.numpy as jnp

from treemod.nn.compiling import compiled

# What hid a token as it was added to a cache. These bits are saved with the cache.
_BY_MASK, _BY_BIAS = 1, 2


def both(one: jax.Array | None, other: jax.Array | None) -> jax.Array | None:
    """The mask that shows what both show. None shows everything."""
    return other if one is None else one if other is None else one & other


def shown_by(bias: jax.Array | None) -> jax.Array | None:
    """The mask that hides a key whose bias is `-inf` or the lowest float."""
    if bias is None or not jnp.issubdtype(bias.dtype, jnp.floating):
        return None
    # The bound takes in the lowest bfloat16 and float32, also after a cast to a wider dtype.
    return ~(bias <= max(float(jnp.finfo(bias.dtype).min), -1e38))  # a NaN stays in sight


def earlier_keys(length: int) -> jax.Array:
    """The causal mask, for one batch axis."""
    return jnp.tri(length, dtype=bool)[None, None]


@compiled
def with_finite_padding(x: jax.Array, mask: jax.Array | None, bias: jax.Array | None) -> jax.Array:
    """An input with 0 for each NaN or infinity in a token that no query sees.

    The gradient of a kernel would otherwise multiply them by 0, which gives NaN.
    """
    if (shown := both(mask, shown_by(bias))) is None:
        return x
    return jnp.where(shown.any((-3, -2))[..., None] | jnp.isfinite(x), x, 0)


@compiled
def with_finite_values(key: jax.Array, value: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Move each NaN or infinity from a value to its key, so that only queries that see it get NaN.

    A hidden key's logit is replaced, but a hidden value is only multiplied by 0.
    """
    finite = jnp.isfinite(value)
    return jnp.where(finite, key, jnp.nan), jnp.where(finite, value, 0)


@compiled
def cache_mask(
    padding: jax.Array, slots: jax.Array, mask: jax.Array | None, bias: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """The cache's record of padding after a call that fills `slots`, and that call's whole mask.

    A new token is padding if no query of its call sees it. It stays hidden in each later call,
    unless the argument that hid it is given again for the whole cache.
    """
    every = jax.lax.broadcast_to_rank(jnp.arange(padding.shape[-3]), padding.ndim - 2)
    marks, remembered = jnp.zeros(every.shape, padding.dtype), 0
    for bit, shown in ((_BY_MASK, mask), (_BY_BIAS, shown_by(bias))):
        if shown is not None:
            marks = jnp.where(shown.any((-3, -2)), marks, marks | bit)
        if shown is None or shown.shape[-1] == 1:
            remembered |= bit
    every, slots = (
        every[..., None, None, :],
        jax.lax.broadcast_to_rank(slots[:, None], padding.ndim),
    )
    is_new = (every == slots).any((-3, -2))
    padding = jnp.where(is_new[..., None, None], marks[..., None, None], padding)
    is_token = (padding & remembered == 0).all((-2, -1))[..., None, None, :]
    filled = (every <= slots) & is_token
    return padding, filled if mask is None else filled & mask
