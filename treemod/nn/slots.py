"""Work out which slots of a cache a call sees, from the cache's records of padding and positions.

A record has the axes `(*batch, max_length, heads, 1)`. That of padding says what hid each token as
it was added. That of shifts gives each token's position, less the number of its slot.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import broadcast_to_rank

from treemod.nn.compiling import compiled
from treemod.nn.masks import both, shown_by
from treemod.nn.resharding import convert_like

# These bits are saved with the cache.
_BY_MASK, _BY_BIAS, _FOR_GOOD, _BY_OWN_MASK = 1, 2, 4, 8


class View(NamedTuple):
    """Which keys a call's queries see, and where they all are."""

    mask: Any
    bias: Any
    positions: Any = None  # of the queries
    key_positions: Any = None


@compiled
def write_slots(new: jax.Array, slots: jax.Array, cache: jax.Array, *copy: jax.Array) -> jax.Array:
    """The cache, or one copy in a stack of them, with `new` in these slots."""
    if copy:  # as in NumPy, the axis of two separate indices comes first
        new = jnp.moveaxis(new, -3, 0)
    # `dynamic_update_slice` would shift an overflowing write back, over earlier tokens.
    return cache.at[*copy, ..., slots, :, :].set(
        new, mode="drop", indices_are_sorted=True, unique_indices=True
    )


@compiled
def recorded(
    padding: jax.Array, shift: jax.Array, index: jax.Array, slots: jax.Array, given: View
) -> tuple[jax.Array, jax.Array, View]:
    """The records after a call that fills `slots`, and that call's view of the whole cache.

    A new token is padding if no query of its call sees it. It stays hidden in each later call.
    But an argument for the whole cache may have hidden the last token only from itself, so that one
    stays hidden until the argument is given again.

    Positions go on from a row's last token to its next. Padding between them counts only if each
    call covers the whole cache: they then give what one pass over the whole sequence would.
    """
    (length,), room = slots.shape, padding.shape[-3]
    every = broadcast_to_rank(jnp.arange(room), padding.ndim - 2)
    own = given.mask if given.mask is not None and given.mask.shape[-1] == length != room else None
    view = given if own is None else given._replace(mask=_widened(own, slots, room))
    marks = jnp.zeros(every.shape, padding.dtype)
    for bit, shown in _shown(view, _BY_MASK if own is None else _BY_OWN_MASK):
        hides_keys = shown.shape[-2] != length  # one row for several queries
        is_sure = hides_keys | (every < slots.max(initial=0))
        marked = jnp.where(is_sure, marks | _FOR_GOOD, marks) | bit
        marks = jnp.where(shown.any((-3, -2)), marks, marked)
    is_old = every < index
    is_new = ~is_old & (every < index + jnp.asarray(length))
    padding = jnp.where(is_new[..., None, None], marks[..., None, None], padding)
    is_filled = every[..., None, None, :] <= broadcast_to_rank(slots[:, None], padding.ndim)
    view = view._replace(mask=both(is_filled & _not_padding(padding, given), view.mask))

    positions = given.positions
    if positions is None:
        counts = is_old & _lacks(padding, _not_covered(padding, given))
        last = jnp.where(counts, every, -1).max(-1, keepdims=True)
        start = last + 1 + jnp.where(every == last, shift.max((-2, -1)), 0).sum(-1, keepdims=True)
        if own is not None:  # a row's first call keeps the positions that it has without a cache
            start -= jnp.where(last < 0, 0, own.any((-3, -2)).argmax(-1, keepdims=True))
        positions = start + broadcast_to_rank(jnp.arange(length), every.ndim)
    shifts = broadcast_to_rank(positions, every.ndim) - broadcast_to_rank(slots, every.ndim)
    shape = (*shift.shape[:-3], length, *shift.shape[-2:])
    shift = write_slots(
        convert_like(shift, jnp.broadcast_to(shifts[..., None, None], shape)), slots, shift
    )
    key_positions = every + shift.max((-2, -1))
    return padding, shift, view._replace(positions=positions, key_positions=key_positions)


def _widened(mask: jax.Array, slots: jax.Array, room: int) -> jax.Array:
    """A mask for a call's own tokens, as one for the whole cache."""
    whole = jnp.ones((*mask.shape[:-1], room), bool)
    return convert_like(mask, whole).at[..., slots].set(mask, mode="drop")


def open_to_masks(padding: jax.Array) -> jax.Array:
    """The record, but such that a mask or a bias for the whole cache overrules it."""
    return padding - padding // _FOR_GOOD % 2 * _FOR_GOOD  # it may have been cast to floats


@compiled
def context_padding(old: jax.Array, view: View) -> jax.Array:
    """The record of padding for a context that is stored by a call with this view."""
    marks = jnp.zeros_like(old)
    for bit, shown in _shown(view):
        marks = jnp.where(shown.any((-3, -2))[..., None, None], marks, marks | bit)
    return marks


@compiled
def context_mask(padding: jax.Array, view: View) -> Any:
    """The whole mask of a later call."""
    return both(_not_padding(padding, view), view.mask)


def _not_padding(padding: jax.Array, given: View) -> jax.Array:
    return _lacks(padding, _FOR_GOOD | _not_covered(padding, given))[..., None, None, :]


def _not_covered(padding: jax.Array, given: View) -> int:
    """The bits of the arguments that a call does not give for the whole cache."""
    covered = sum(bit for bit, shown in _shown(given) if shown.shape[-1] == padding.shape[-3])
    return _BY_MASK + _BY_BIAS + _BY_OWN_MASK - covered


def _lacks(padding: jax.Array, bits: int) -> jax.Array:
    return (padding & bits == 0).all((-2, -1))


def _shown(view: View, mask_bit: int = _BY_MASK) -> list[tuple[int, jax.Array]]:
    """What the mask and the bias each show, with their bits."""
    pairs = ((mask_bit, view.mask), (_BY_BIAS, shown_by(view.bias)))
    return [(bit, shown) for bit, shown in pairs if shown is not None]
