"""Work out which keys each query of an attention layer sees, and keep the others out.

A mask or a bias has the axes `(*batch, heads, queries, keys)`, any of which may be 1.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import broadcast_to_rank

from treemod.core.wording import brief
from treemod.module import Module
from treemod.nn.arithmetic import compiled, convert_like, widen
from treemod.nn.checks import ArrayInput, as_array
from treemod.placement.dtypes import widened
from treemod.run.scope import describe


class KeyView(NamedTuple):
    """Which keys a call's queries see, and where they all are.

    Nothing here has an entry for each query and key unless the caller's mask or bias has.
    """

    mask: Any
    bias: Any
    positions: Any = None  # of the queries
    key_positions: Any = None
    # Pairs of numbers for the queries and for the keys. A query sees no key with a higher one.
    ranks: tuple[tuple[jax.Array, jax.Array], ...] = ()


def checked_pairwise(
    layer: Module, name: str, given: ArrayInput | None, full: tuple[int, ...], own_keys: int
) -> jax.Array | None:
    """A mask or a bias, with every axis of `full`. It may cover just the call's own keys."""
    if given is None:
        return None
    array = as_array(layer, given)
    if (array.dtype == bool) != (name == "mask"):
        raise TypeError(
            f"{describe(layer)} got {brief(array)} for `{name}`. `mask` takes booleans, True "
            "where a query may see a key (`mask.astype(bool)`), and `bias` takes numbers to "
            "add to the logits."
        )
    if array.shape[-1] == own_keys:
        full = (*full[:-1], own_keys)
    # With as many examples as queries, this shape could be a row of padding for each example.
    ambiguous = array.shape == (*full[:-3], full[-1]) and array.shape[0] != 1
    if array.shape == full[-2:] and not ambiguous:
        return jax.lax.broadcast_to_rank(array, len(full))
    sizes = zip(array.shape, full, strict=False)
    if array.ndim != len(full) or any(size not in (1, wanted) for size, wanted in sizes):
        raise ValueError(
            f"{describe(layer)} expected a {name} with the axes (*batch, heads, queries, keys), "
            f"of shape {full} or with 1 for any of those, but got {array.shape}. For padding, "
            f"write `{name}[..., None, None, :]`; for one that all examples share, "
            f"`{name}[{', '.join(['None'] * (len(full) - 2))}]`."
        )
    return array


def both(one: jax.Array | None, other: jax.Array | None) -> Any:
    """The mask that shows what both show. None shows everything."""
    return other if one is None else one if other is None else one & other


def shown_by(bias: jax.Array | None, above: float = -1e38) -> Any:
    """The mask that shows a key whose bias is above a bound, and above the lowest float.

    The default bound hides the lowest bfloat16 and float32, also after a cast to a wider dtype.
    """
    if bias is None or not jnp.issubdtype(bias.dtype, jnp.floating):
        return None
    return ~(bias <= max(float(jnp.finfo(bias.dtype).min), above))  # a NaN hides nothing


def shown_by_order(queries: Any, keys: Any, causal: bool, window: int | None) -> Any:
    """The mask that causality and a window make of these indices or positions."""
    is_near = None if window is None else abs(queries - keys) < window
    return both(keys <= queries if causal else None, is_near)


def order_mask(length: int, causal: bool, window: int | None) -> Any:
    """That mask for a whole sequence, with one batch axis."""
    queries, keys = (jax.lax.broadcasted_iota("int32", (1, 1, length, length), n) for n in (2, 3))
    return shown_by_order(queries, keys, causal, window)


def by_pairs(view: KeyView, window: int | None, rank: int) -> KeyView:
    """The view as attention reads it: each array has the axes of a mask, and the bias is wide."""
    queries = keys = None
    if window is not None and view.key_positions is not None:
        queries = broadcast_to_rank(view.positions.astype(int)[..., None, :, None], rank)
        keys = broadcast_to_rank(view.key_positions.astype(int)[..., None, None, :], rank)
    bias = view.bias
    if bias is not None and widened(bias.dtype) != bias.dtype:  # its lowest value must still hide
        bias = jnp.where(shown_by(bias), widen(bias), -jnp.inf)
    return KeyView(view.mask, bias, queries, keys, view.ranks)


def shown_in(view: KeyView, window: int | None) -> Any:
    """The mask of a view from `by_pairs`, or of one block of it."""
    masks = [view.mask, shown_by(view.bias), *(keys <= queries for queries, keys in view.ranks)]
    if view.key_positions is not None:
        masks.append(shown_by_order(view.positions, view.key_positions, False, window))
    return functools.reduce(both, masks)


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


# Work out which slots of a cache a call sees, from the cache's records of padding and positions.
#
# A record has the axes `(*batch, max_length, heads, 1)`. That of padding is 0 for a token that is
# not padding. That of shifts gives each token's position, less the number of its slot.


# The bits in the record of padding, which is a stored format. `_MASK` and `_BIAS` say which
# arguments hid the token while covering the whole cache. `ALWAYS_HIDDEN` is set too, unless a
# strictly causal mask could be what hid it. Older caches have 8 for a mask of the call's own
# tokens, which is read as `ALWAYS_HIDDEN` alone.
_MASK, _BIAS, ALWAYS_HIDDEN = 1, 2, 4

_PADDING_BIAS = -9500  # so -1e4 counts even after rounding, or with a relative bias added


@compiled
def write_slots(new: jax.Array, slots: jax.Array, cache: jax.Array, *copy: jax.Array) -> jax.Array:
    """The cache, or one copy in a stack of them, with `new` in those of the slots that it has."""
    if copy:  # as in NumPy, the axis of two separate indices comes first
        new = jnp.moveaxis(new, -3, 0)
    return cache.at[*copy, ..., slots, :, :].set(
        new, mode="drop", indices_are_sorted=True, unique_indices=True
    )


@compiled
def record_call(
    padding: jax.Array, shift: jax.Array | None, start: jax.Array, slots: jax.Array, given: KeyView
) -> tuple[jax.Array, jax.Array | None, KeyView]:
    """The records after a call that fills `slots` from `start`, and its view of the whole cache."""
    (length,), room = slots.shape, padding.shape[-3]
    every = broadcast_to_rank(jnp.arange(room), padding.ndim - 2)
    own = None if given.mask is None or given.mask.shape[-1] == room else given.mask[..., 0, 0, :]
    view = given if own is None else given._replace(mask=None)
    spanning = _shown(view)

    # Mark the new tokens that the call hides from all its queries.
    marks = jnp.zeros(every.shape, padding.dtype)
    for bit, shown in spanning.items():
        # A row for each query says nothing of how later queries see the last token.
        may_be_strict = (shown.shape[-2] == length) & (every == slots.max(initial=0))
        marked = jnp.where(may_be_strict, marks, marks | ALWAYS_HIDDEN) | bit
        marks = jnp.where(shown.any((-3, -2)), marks, marked)
    if own is not None:
        real = convert_like(own, jnp.ones((*own.shape[:-1], room), bool))
        marks = jnp.where(real.at[..., slots].set(own, mode="drop"), marks, ALWAYS_HIDDEN)
    is_new = (every >= start) & (every < start + jnp.asarray(length))
    padding = jnp.where(is_new[..., None, None], marks[..., None, None], padding)

    # A query sees the slots up to its own that are not padding.
    marks = padding.max((-2, -1))
    hidden_by = marks - (marks & ALWAYS_HIDDEN)
    is_given_again = (hidden_by != 0) & (hidden_by & sum(spanning) == hidden_by)
    keys, queries = every[..., None, None, :], broadcast_to_rank(slots[:, None], padding.ndim)
    seen, ranks = marks == 0, [(queries, keys)]
    if spanning:
        shown = both(spanning.get(_MASK), spanning.get(_BIAS))
        if shown.shape[-2] == 1:  # so that nothing has an entry for each query and key
            is_strict = ~jnp.take(shown, slots, axis=-1, mode="clip").mT
        else:
            is_strict = ~(shown & (keys == queries)).any(-1, keepdims=True)
        needs_strict = is_given_again & (marks < ALWAYS_HIDDEN)
        seen, ranks = seen | needs_strict, [*ranks, (is_strict, needs_strict[..., None, None, :])]
    view = view._replace(mask=both(seen[..., None, None, :], view.mask), ranks=tuple(ranks))
    if shift is None:
        return padding, None, view

    # Unless positions are given, each row goes on from its last token that has one.
    positions = given.positions
    if positions is None:
        has_position = (every < start) & ((marks == 0) | is_given_again)
        last = jnp.where(has_position, every, -1).max(-1, keepdims=True)
        first = last + 1 + jnp.where(every == last, shift.max((-2, -1)), 0).sum(-1, keepdims=True)
        if own is not None:  # a row's first call keeps the positions that it has without a cache
            first -= jnp.where(last < 0, 0, (own.cumsum(-1) == 0).sum(-1, keepdims=True))
        positions = first + broadcast_to_rank(jnp.arange(length), every.ndim)
    shifts = broadcast_to_rank(positions, every.ndim) - broadcast_to_rank(slots, every.ndim)
    shape = (*shift.shape[:-3], length, *shift.shape[-2:])
    shift = write_slots(
        convert_like(shift, jnp.broadcast_to(shifts[..., None, None], shape)), slots, shift
    )
    key_positions = every + shift.max((-2, -1))
    return padding, shift, view._replace(positions=positions, key_positions=key_positions)


@compiled
def context_padding(old: jax.Array, view: KeyView) -> jax.Array:
    """The record of padding for a context that is stored by a call with this view."""
    marks = jnp.zeros_like(old)
    for bit, shown in _shown(view).items():
        marks = jnp.where(shown.any((-3, -2))[..., None, None], marks, marks | bit)
    return marks


@compiled
def context_mask(padding: jax.Array, view: KeyView) -> Any:
    """The whole mask of a call. The argument that hid a token may show it again."""
    marks = padding.max((-2, -1))
    for bit, shown in _shown(view).items():
        if shown.shape[-1] == padding.shape[-3]:
            marks = jnp.where(shown.any((-3, -2)), marks - (marks & bit), marks)
    return both((marks == 0)[..., None, None, :], view.mask)


def _shown(view: KeyView) -> dict[int, jax.Array]:
    """What the mask and the bias each show, by their bits."""
    bias = None if view.bias is None else shown_by(view.bias * 1.0, above=_PADDING_BIAS)
    return {bit: shown for bit, shown in ((_MASK, view.mask), (_BIAS, bias)) if shown is not None}
