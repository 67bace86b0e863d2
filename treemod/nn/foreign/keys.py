"""The random keys of a call: whether it may drop out, and a key for each row and shard."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp

from treemod.core.arrays import is_tracer, is_typed_key
from treemod.edit.stacks import folded
from treemod.key_seq import is_seeded
from treemod.nn.compiling import compiled
from treemod.nn.dropout import key_for_rows, shard_axes_of, varying_axes
from treemod.nn.foreign.adapter import DROPOUT, UNNAMED
from treemod.nn.foreign.dependencies import ARGUMENT, DROPOUT_KEY, KEY, Dependencies
from treemod.nn.foreign.storing import Path
from treemod.run.scope import describe


def _drawn(module: Any, call: Dependencies) -> dict[Path, str | None]:
    """The keys that a call uses, each with its stream. That is None for a key of several."""
    adapter = module._adapter
    streams: dict[Path, str | None] = {DROPOUT_KEY: DROPOUT}
    streams[KEY] = None if adapter.names_streams else UNNAMED
    for place in module._places:
        if place.is_in("streams") and (name := adapter.stream_at(place.address)):
            streams |= dict.fromkeys(place.paths, name)
    return {path: streams[path] for path in call.used if path in streams}


def may_drop_out(module: Any, call: Dependencies, takes_mode: bool) -> bool:
    """Whether a call draws from the stream for dropout, or from a key that may stand for it.

    A key with no name serves for all noise, so only a module that is told its mode may use it.
    """
    streams = _drawn(module, call).values()
    return DROPOUT in streams or (UNNAMED in streams and not takes_mode)


def own_keys(module: Any, call: Dependencies, arrays: list[Any]) -> dict[int, jax.Array]:
    """For each key that a call uses, by its place in `arrays`, that of this row and shard."""
    drawn, is_sharded = _drawn(module, call), jax.sharding.get_abstract_mesh().manual_axes
    if not drawn or not (is_sharded or any(map(is_tracer, arrays))):
        return {}

    def mapped_like(*fields: str) -> jax.Array:
        pairs = zip(call.inputs, arrays, strict=True)
        return _mapped_like([x for path, x in pairs if path[0] in fields and is_tracer(x)])

    data, weights = mapped_like(*ARGUMENT, "cache", "state"), mapped_like("params", "constants")
    seeded = is_seeded()
    if (
        is_sharded
        and not seeded
        and (ARGUMENT not in call.inputs or varying_axes(weights) - varying_axes(data))
    ):
        raise RuntimeError(
            f"{describe(module)} draws random numbers under `shard_map` or `pmap`, and its inputs "
            "do not show which shards need their own. Say which key each gets: `model.apply(x, "
            "rng=jax.random.fold_in(key, jax.lax.axis_index(axes)))`, or `rng=key` for the same."
        )
    axes = shard_axes_of(module, data, seeded)
    keys = {n: arrays[n] for n, path in enumerate(call.inputs) if path in drawn}
    if axes:
        keys = {n: folded(jax.lax.axis_index(axes), key) for n, key in keys.items()}
    if seeded:
        return keys if axes else {}
    either = data | weights
    return {n: key_for_rows(key, either) for n, key in keys.items()}


@compiled
def _mapped_like(arrays: list[jax.Array]) -> jax.Array:
    """A scalar that is mapped, and varies, wherever one of the arrays does. Its value is unused."""
    numbers = (jax.random.key_data(x) if is_typed_key(x) else x for x in arrays)
    return functools.reduce(operator.or_, (x.any() for x in numbers), jnp.zeros((), bool))
