"""Add tokens to an attention layer's cache, and work out which of its slots a call sees.

Keys and values have the axes `(*batch, max_length, heads, depth)`. The record of padding has the
same axes with a depth of 1, so that whatever splits or reorders them suits it too.
"""

import jax
import jax.numpy as jnp

from treemod.module import Module
from treemod.nn.checks import concrete_values
from treemod.nn.compiling import compiled
from treemod.nn.masks import shown_by
from treemod.nn.resharding import convert_like
from treemod.run.scope import describe

# What hid a token as it was added. These bits are saved with the cache.
_BY_MASK, _BY_BIAS, _FOR_GOOD = 1, 2, 4


def check_room(layer: Module, cache: jax.Array, index: jax.Array, new: jax.Array) -> None:
    if cache.shape[:-3] != new.shape[:-3]:
        raise ValueError(
            f"{describe(layer)} has a cache for a batch of shape {cache.shape[:-3]}, but got one "
            f"of shape {new.shape[:-3]}. Make another with `with_cache`."
        )
    used = concrete_values(index)
    needed = new.shape[-3] + (0 if used is None else int(used))
    if needed > cache.shape[-3]:
        raise ValueError(
            f"{describe(layer)} has a cache for {cache.shape[-3]} tokens, but this call needs "
            f"{needed}. Use `with_cache` with a larger `max_length`, or `reset_cache`."
        )


@compiled
def write_slots(cache: jax.Array, new: jax.Array, slots: jax.Array) -> jax.Array:
    # `dynamic_update_slice` would shift an overflowing write back, over earlier tokens.
    return cache.at[..., slots, :, :].set(
        convert_like(cache, new), mode="drop", indices_are_sorted=True, unique_indices=True
    )


@compiled
def cache_mask(
    padding: jax.Array, slots: jax.Array, mask: jax.Array | None, bias: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """The cache's record of padding after a call that fills `slots`, and that call's whole mask.

    A new token is padding if no query of its call sees it. It stays hidden in each later call.
    But the last token may only have been hidden from itself, so it stays hidden until the argument
    that hid it is given again for the whole cache.
    """
    every = jax.lax.broadcast_to_rank(jnp.arange(padding.shape[-3]), padding.ndim - 2)
    marks, remembered = jnp.zeros(every.shape, padding.dtype), _FOR_GOOD
    for bit, shown in ((_BY_MASK, mask), (_BY_BIAS, shown_by(bias))):
        if shown is not None:
            hides_keys = shown.shape[-2] < len(slots)  # one row for several queries
            marked = jnp.where(
                hides_keys | (every < slots.max(initial=0)), marks | _FOR_GOOD, marks | bit
            )
            marks = jnp.where(shown.any((-3, -2)), marks, marked)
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
