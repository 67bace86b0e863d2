"""An attention layer's cache: make it, and add a call's keys and values to it.

Keys and values have the axes `(*batch, max_length, heads, depth)`. A slot is one index along
`max_length`. Two more arrays, the records, hold each slot's padding and position. They have the
same axes with a depth of 1, so that whatever shards or reorders the keys works on them too.
"""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from numpy.typing import DTypeLike

from treemod.core.arrays import is_array
from treemod.core.paths import Site, leaf_sites
from treemod.core.storage import fields_of, flags_of
from treemod.core.tracing import trace_state
from treemod.core.wording import brief, listing
from treemod.nn.arithmetic import convert_like, full_beside, zeros_in_place_of
from treemod.nn.checks import USUAL_DTYPES, concrete_values
from treemod.nn.linear import Linear
from treemod.nn.masks import (
    ALWAYS_HIDDEN,
    KeyView,
    context_mask,
    context_padding,
    record_call,
    with_finite_values,
    write_slots,
)
from treemod.nn.quantized import Quantized
from treemod.nn.stacks import write_in_place
from treemod.placement.declared import is_meta_device
from treemod.placement.dtypes import FLOAT32, resolve_dtype
from treemod.placement.explicit import resplit
from treemod.run.runs import is_dry_run
from treemod.run.scope import current_scope, describe, stamping_run

FIELDS = ("cached_key", "cached_value", "cache_index", "cached_padding", "cached_shift")


def _records(layer: Any) -> dict[str, str]:
    """The records that a layer's cache has, with their dtypes."""
    return {"cached_padding": "uint8"} | ({"cached_shift": "int32"} if layer._has_positions else {})


def empty_cache(layer: Any, sizes: Sequence[int], dtype: DTypeLike | None) -> dict[str, Any]:
    """The fields of an empty cache. `sizes` are those of the batch axes, and `max_length`.

    Inside `Scan`, every leaf has a leading axis. If nothing in the layer shows that, the cache is
    made for one copy, and is repeated as it goes into the stack.
    """
    flags, sites = flags_of(layer), [site for site in leaf_sites(layer) if is_array(site.value)]
    if not sites and not layer.initialized:
        raise RuntimeError(
            "This MultiHeadAttention is not initialized. Call `model = model.init(key, inputs)` "
            "before `with_cache`."
        )
    kernels = [site for site in sites if site.field == "kernel" or _is_scales(site)]
    kernels.sort(key=lambda site: not _is_dense(site))
    beside = next((site.value for site in (*kernels, *sites)), None)
    stack: tuple[int, ...] = ()
    if layer.cache_index is not None:
        stack = layer.cache_index.shape
    elif kernels and _is_dense(kernels[0]):
        stack = kernels[0].value.shape[: -2 - len(kernels[0].stacks)]
    if beside is None and is_meta_device(flags.device):
        beside = jax.ShapeDtypeStruct((), FLOAT32)
    dtypes = (dtype, flags.mixed_dtype, *_usual_dtypes(kernels[:1]), flags.dtype, FLOAT32)
    dtype = resolve_dtype(next(each for each in dtypes if each is not None))

    def zeros(name: str, shape: tuple[int, ...], dtype: Any) -> Any:
        if is_array(old := getattr(layer, name)) and old.shape == shape:
            return zeros_in_place_of(old, dtype)
        return full_beside(beside, shape, 0, dtype)

    heads = (*stack, *sizes, layer.num_kv_heads)
    return {
        "cached_key": zeros("cached_key", (*heads, layer.head_dim), dtype),
        "cached_value": zeros("cached_value", (*heads, layer.head_dim), dtype),
        "cache_index": zeros("cache_index", stack, jnp.int32),
    } | {name: zeros(name, (*heads, 1), dtype) for name, dtype in _records(layer).items()}


def missing_records(layer: Any) -> dict[str, Any]:
    """Empty records for a cache that was pickled before there were any."""
    keys, records = layer.cached_key, _records(layer)
    if keys is None or layer.cached_padding is not None:
        return {}
    if not is_array(keys):
        return dict.fromkeys(records, keys)
    return {name: full_beside(keys, (*keys.shape[:-1], 1), 0, records[name]) for name in records}


def _is_dense(site: Site) -> bool:
    return site.owner is not None and isinstance(site.owner.value, Linear | Quantized)


def _is_scales(site: Site) -> bool:
    """The scales of a quantized kernel have its dtype, and as many axes."""
    return (
        site.field == "scales"
        and site.owner is not None
        and isinstance(site.owner.value, Quantized)
    )


def _usual_dtypes(sites: list[Site]) -> list[Any]:
    return [site.value.dtype for site in sites if site.value.dtype in USUAL_DTYPES]


def check_edit(layer: Any, changes: Mapping[str, Any], path: str) -> None:
    """Refuse new keys or values that come without the rest, which would describe the old ones."""
    parts = ("cached_key", "cached_value", *_records(layer))
    left = [name for name in parts if name not in changes]
    if not left or ("cached_key" in left and "cached_value" in left):
        return
    fields = fields_of(layer)
    left = [name for name in left if is_array(fields.get(name))]
    new = [n for n in parts[:2] if is_array(changes.get(n)) and changes[n] is not fields.get(n)]
    if left and new:
        raise ValueError(
            f"Cannot change {listing(map(repr, new))} of {describe(layer, path)} without "
            f"{listing(map(repr, left))}: each row of a cache has its own padding and positions. "
            "To move rows, write `model.map(f, '**.cached_*')`, and to cast, "
            "`model.merge(model.caches().to(dtype))`. If the rest is right as it is, pass it too, "
            f"as in `layer.replace(..., {left[0]}=layer.{left[0]})`."
        )


def _check_parts(layer: Any) -> None:
    """Refuse a cache whose parts have been resized, cast or removed separately."""
    keys = layer.cached_key
    for name in ("cached_value", *_records(layer)):
        part, is_record = getattr(layer, name), name != "cached_value"
        shape = (*keys.shape[:-1], 1) if is_record else keys.shape
        is_cast = is_record and is_array(part) and not jnp.issubdtype(part.dtype, jnp.integer)
        if is_cast or not is_array(part) or part.shape != shape:
            raise ValueError(
                f"{describe(layer)} has a cache whose keys are {brief(keys)}, so its {name!r} "
                f"must be {'integers ' if is_record else ''}of shape {shape}, not {brief(part)}. "
                "Make a cache with `with_cache`, move its rows with `model.map(f, '**.cached_*')`, "
                "and cast it with `model.merge(model.caches().to(dtype))`."
            )


def checked_room(layer: Any, x: jax.Array, context: jax.Array | None) -> int:
    """The `max_length` of a cache, which must suit the call's inputs."""
    _check_parts(layer)
    *batch, room, _, _ = layer.cached_key.shape
    if tuple(batch) != x.shape[:-2]:
        raise ValueError(
            f"{describe(layer)} has a cache for a batch of shape {tuple(batch)}, but got one "
            f"of shape {x.shape[:-2]}. Make another with `with_cache`."
        )
    if not layer.causal and context is not None and context.shape[-2] != room:
        raise ValueError(
            f"{describe(layer)} has a cache for a context of {room} tokens, but got one of "
            f"{context.shape[-2]}. Pad and mask it, or make another cache with `with_cache`."
        )
    return room


def check_view(layer: Any, length: int, view: KeyView) -> None:
    """Refuse a mask or a bias that leaves open how the call sees the tokens in the cache."""
    room = layer.cached_key.shape[-3]
    for name, given in (("mask", view.mask if layer.causal else None), ("bias", view.bias)):
        if given is None or given.shape[-1] == room:
            continue
        if name == "bias" or given.shape[-3:] != (1, 1, length):
            raise ValueError(
                f"{describe(layer)} has a cache for {room} tokens, and this `{name}` must cover "
                f"all of them, but it has the shape {given.shape}. Build it for the keys "
                f"`jnp.arange({room})` and the queries `cache_index + jnp.arange({length})`. For "
                "padding, pass `mask=real[..., None, None, :]`, which covers the call's own tokens."
            )


def check_runs_once(layer: Any, old_index: Any) -> None:
    """Refuse a second update of a layer's cache in one `__call__` of the applied module.

    An update may be reported more than once, with the same index before it or the same one after.
    """
    run, call = stamping_run(layer, copies=False), current_scope().call
    if run is None or call is None or (index := fields_of(layer).get("cache_index")) is old_index:
        return
    if run.trace != trace_state() or is_dry_run(layer):  # JAX may trace one visit many times
        return
    # An `apply` or a transform begins with a call that has no name.
    since = list(itertools.takewhile(lambda each: each.name, call.and_callers()))
    calls = [each for each in call.and_callers() if each in since or run.has(each.module)]
    calls = [each for each in calls if each.name == "__call__"]
    if not calls:
        return
    before, after = calls[-1].notes.setdefault(flags_of(layer).stamp, (old_index, index))
    if before is not old_index and after is not index:
        raise ValueError(
            f"{describe(layer)} ran twice in one `__call__` of {describe(calls[-1].module)}, so "
            "its cache would mix both visits. To share its weights, store a layer for each visit "
            "and tie them: `tm.nn.Tied(model, {'second': 'first'})`. To loop over tokens, use "
            "`tm.scan`, or loop in another method, and name that in `apply(call_method=...)`."
        )


def lengths(layer: Any) -> Any:
    """The number of used slots in each row that are not padding."""
    keys, index = layer.cached_key, layer.cache_index
    if isinstance(keys, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(keys.shape[:-3], index.dtype)
    _check_parts(layer)
    is_token = (_read(layer, "cached_padding") == 0).all((-2, -1))
    slots = jax.lax.broadcast_to_rank(jnp.arange(keys.shape[-3]), is_token.ndim)
    used = jnp.expand_dims(index, range(index.ndim, is_token.ndim))
    return (is_token & (slots < used)).sum(-1, index.dtype)


def padding_in(layer: Any, length: int) -> tuple[jax.Array, jax.Array]:
    """Which of each row's first slots are not padding, and which are padding for every query.

    A slot is neither if a strictly causal mask could be what hid it.
    """
    marks = _read(layer, "cached_padding")[..., :length, :, :].max((-2, -1))
    return marks == 0, marks >= ALWAYS_HIDDEN


def reserve(layer: Any, length: int, view: KeyView) -> tuple[jax.Array, KeyView]:
    """Record a call's padding and positions. Give the slots for its tokens, and what it sees.

    If a traced call does not fit, all its slots are past the end, so that nothing is written.
    """
    index, room = layer.cache_index, layer.cached_key.shape[-3]
    used = concrete_values(index)
    if used is not None and used < 0:
        raise ValueError(
            f"{describe(layer)} has a `cache_index` of {used}, so its cache was rewound past the "
            "start. Rewind by `cache_index` tokens at most, or use `reset_cache`."
        )
    needed = length + (0 if used is None else int(used))
    if not jax.export.is_symbolic_dim(needed - room) and needed > room:
        raise ValueError(
            f"{describe(layer)} has a cache for {room} tokens, but this call needs "
            f"{needed}. Use `with_cache` with a larger `max_length`, or `reset_cache`."
        )
    fits = (index >= 0) & (index <= jnp.asarray(room - length))
    start = jnp.where(fits, index, jnp.asarray(room))
    slots = start + jnp.arange(length)
    shift = _read(layer, "cached_shift") if layer._has_positions else None
    padding, shift, view = record_call(_read(layer, "cached_padding"), shift, start, slots, view)
    layer.cached_padding = padding
    if shift is not None:
        layer.cached_shift = shift
    layer.cache_index = jnp.where(fits, index + jnp.asarray(length), index)
    check_runs_once(layer, index)
    return slots, view


def append(layer: Any, slots: jax.Array, key: jax.Array, value: jax.Array) -> list[jax.Array]:
    """Add keys and values, and give all that the cache then holds."""
    old = _read(layer, "cached_key"), _read(layer, "cached_value")
    keys, values = (
        write_in_place(whole, functools.partial(write_slots, new, slots))
        for whole, new in zip(old, _as_stored(*old, key, value), strict=True)
    )
    layer.cached_key, layer.cached_value = keys, values
    return [convert_like(key, keys), convert_like(value, values)]


def store_context(
    layer: Any, key: jax.Array, value: jax.Array, view: KeyView
) -> tuple[jax.Array, jax.Array, KeyView]:
    """Replace the keys and values. Give them as the cache holds them, and what the call sees."""
    index = layer.cache_index
    keys, values = _as_stored(layer.cached_key, layer.cached_value, key, value)
    layer.cached_key, layer.cached_value = keys, values
    layer.cached_padding = padding = context_padding(_read(layer, "cached_padding"), view)
    layer.cache_index = jnp.asarray(key.shape[-3])
    check_runs_once(layer, index)
    if view.bias is not None:  # adding a low bias to a NaN would not hide it
        view = view._replace(mask=context_mask(padding, view))
    return convert_like(key, keys), convert_like(value, values), view


def stored_context(
    layer: Any, query: jax.Array, view: KeyView
) -> tuple[jax.Array, jax.Array, KeyView]:
    """The stored keys and values, and what the call sees of them."""
    if concrete_values(layer.cache_index) == 0 and not is_dry_run(layer):
        raise ValueError(
            f"{describe(layer)} has a cache for a context, and it is empty. Pass the context in "
            "the first call, `attention(x, context)`, and go on with the model that `apply` gives."
        )
    key, value = (_read(layer, name).astype(query.dtype) for name in ("cached_key", "cached_value"))
    return key, value, view._replace(mask=context_mask(_read(layer, "cached_padding"), view))


def _as_stored(
    keys: jax.Array, values: jax.Array, key: jax.Array, value: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """New keys and values in the cache's dtype, in which they may overflow."""
    key, value = with_finite_values(convert_like(keys, key), convert_like(values, value))
    return jnp.where(jnp.isinf(key), jnp.nan, key), value  # a logit of -inf would hide the token


def _read(layer: Any, name: str) -> jax.Array:
    """A part of the cache, gathered if an `Explicit` mesh axis splits its length."""
    return resplit(getattr(layer, name), -3, None)
