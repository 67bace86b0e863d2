"""An attention layer's cache: make it, and add a call's keys and values to it."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from numpy.typing import DTypeLike

from treemod.core.arrays import is_array
from treemod.core.paths import Site, leaf_sites
from treemod.core.storage import flags_of
from treemod.core.wording import warn
from treemod.module import Module
from treemod.nn.checks import USUAL_DTYPES, concrete_values
from treemod.nn.linear import Linear
from treemod.nn.resharding import convert_like, full_beside
from treemod.nn.slots import View, context_mask, context_padding, recorded, write_slots
from treemod.placement.declared import is_meta_device
from treemod.placement.dtypes import FLOAT32, resolve_dtype
from treemod.run.copies import written
from treemod.run.runs import is_dry_run
from treemod.run.scope import describe


class KeyValueCache(NamedTuple):
    """The fields of the layer that hold it, under their names there.

    Keys and values have the axes `(*batch, max_length, heads, depth)`. The two records have the
    same axes with a depth of 1, so that whatever splits or reorders the keys suits them too.
    """

    cached_key: Any = None
    cached_value: Any = None
    cache_index: Any = None
    cached_padding: Any = None
    cached_shift: Any = None


def empty_cache(
    layer: Any, sizes: Sequence[int], dtype: DTypeLike | None, has_positions: bool
) -> KeyValueCache:
    """`sizes` are those of the batch axes, and `max_length`.

    Inside `Scan`, every leaf has a leading axis. If nothing in the layer shows that, the cache is
    made for one copy, and is repeated as it goes into the stack.
    """
    flags, sites = flags_of(layer), [site for site in leaf_sites(layer) if is_array(site.value)]
    if not sites and not layer.initialized:
        raise RuntimeError(
            "This MultiHeadAttention is not initialized. Call `model = model.init(key, inputs)` "
            "before `with_cache`."
        )
    kernels = [site for site in sites if site.field == "kernel"]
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
    heads = (*stack, *sizes, layer.num_kv_heads)
    return KeyValueCache(
        full_beside(beside, (*heads, layer.head_dim), 0, dtype),
        full_beside(beside, (*heads, layer.head_dim), 0, dtype),
        full_beside(beside, stack, 0, jnp.int32),
        full_beside(beside, (*heads, 1), 0, jnp.uint8),
        full_beside(beside, (*heads, 1), 0, jnp.int32) if has_positions else None,
    )


def _is_dense(site: Site) -> bool:
    return site.owner is not None and isinstance(site.owner.value, Linear)


def _usual_dtypes(sites: list[Site]) -> list[Any]:
    return [site.value.dtype for site in sites if site.value.dtype in USUAL_DTYPES]


def lengths(layer: Any) -> Any:
    keys, index = layer.cached_key, layer.cache_index
    if isinstance(keys, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(keys.shape[:-3], index.dtype)
    is_token = (_padding(layer) == 0).all((-2, -1))
    slots = jax.lax.broadcast_to_rank(jnp.arange(keys.shape[-3]), is_token.ndim)
    used = jnp.expand_dims(index, range(index.ndim, is_token.ndim))
    return (is_token & (slots < used)).sum(-1, index.dtype)


def reserve(layer: Any, length: int, view: View) -> tuple[jax.Array, View]:
    """Record a call's padding and positions. Give the slots for its tokens, and what it sees."""
    index, room = layer.cache_index, layer.cached_key.shape[-3]
    used = concrete_values(index)
    needed = length + (0 if used is None else int(used))
    if not jax.export.is_symbolic_dim(needed - room) and needed > room:
        raise ValueError(
            f"{describe(layer)} has a cache for {room} tokens, but this call needs "
            f"{needed}. Use `with_cache` with a larger `max_length`, or `reset_cache`."
        )
    is_whole = view.mask is None or view.mask.shape[-1] in (1, room)
    if layer.cached_padding is None and not is_whole:
        raise ValueError(
            f"{describe(layer)} has a cache that cannot remember padding: it was pickled by "
            "version 0.1, or put in by hand. Use `reset_cache`, or mask the whole cache each time."
        )
    slots = index + jnp.arange(length)
    padding, shift, view = recorded(_padding(layer), _shift(layer), index, slots, view)
    _keep_record(layer, "cached_padding", padding)
    _keep_record(layer, "cached_shift", shift)
    layer.cache_index = index + jnp.asarray(length)
    return slots, view


def append(layer: Any, slots: jax.Array, key: jax.Array, value: jax.Array) -> list[jax.Array]:
    """Add keys and values, and give all that the cache then holds."""
    keys, values = (
        written(old, functools.partial(write_slots, convert_like(old, new), slots))
        for old, new in ((layer.cached_key, key), (layer.cached_value, value))
    )
    layer.cached_key, layer.cached_value = keys, values
    return [convert_like(key, keys), convert_like(value, values)]


def store_context(layer: Any, key: jax.Array, value: jax.Array, view: View) -> list[jax.Array]:
    """Replace the keys and values, and give them as the cache holds them."""
    layer.cached_key = keys = convert_like(layer.cached_key, key)
    layer.cached_value = values = convert_like(layer.cached_value, value)
    layer.cache_index = jnp.asarray(key.shape[-3])
    _keep_record(layer, "cached_padding", context_padding(_padding(layer), view))
    return [convert_like(key, keys), convert_like(value, values)]


def stored_context(layer: Any, query: jax.Array, view: View) -> tuple[jax.Array, jax.Array, View]:
    if concrete_values(layer.cache_index) == 0 and not is_dry_run(layer):
        raise ValueError(
            f"{describe(layer)} has a cache for a context, and it is empty. Pass the context in "
            "the first call, `attention(x, context)`, and go on with the model that `apply` gives."
        )
    key, value = (x.astype(query.dtype) for x in (layer.cached_key, layer.cached_value))
    return key, value, view._replace(mask=context_mask(_padding(layer), view))


def _padding(layer: Any) -> jax.Array:
    padding = _record(layer, "cached_padding", jnp.uint8)
    if layer.cached_padding is not None and layer.cached_padding.shape != padding.shape:
        warn(
            f"{describe(layer)} has forgotten its padding, because `cached_key` was resized "
            "without `cached_padding`. Change all of it: `model.map(f, '**.cached_*')`."
        )
    return padding


def _shift(layer: Any) -> jax.Array:
    stored, shift = layer.cached_shift, _record(layer, "cached_shift", jnp.int32)
    if stored is None or stored.shape != shift.shape:
        return shift
    is_float = jnp.issubdtype(stored.dtype, jnp.floating)
    if is_float and shift.shape[-3] > 2 / float(jnp.finfo(stored.dtype).eps):
        warn(
            f"{describe(layer)} may round its positions, because `cached_shift` was cast to "
            f"{stored.dtype}. Cast only the floats, as `with_cache(..., dtype=)` does."
        )
    return shift


def _record(layer: Any, name: str, dtype: jax.typing.DTypeLike) -> jax.Array:
    """A record, or an empty one for keys that were put in by hand or pickled by version 0.1."""
    record, shape = getattr(layer, name), (*layer.cached_key.shape[:-1], 1)
    if record is None or record.shape != shape:
        return jnp.zeros(shape, dtype)
    return record.astype(dtype)


def _keep_record(layer: Module, name: str, new: jax.Array) -> None:
    if (old := getattr(layer, name)) is not None and old.shape == new.shape:
        setattr(layer, name, new.astype(old.dtype))
