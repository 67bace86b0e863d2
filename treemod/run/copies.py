"""Loop over the copies in a stack, and update their caches in place.

What a compiled loop stacks is a new array, which for a cache would be a copy of all of it at every
token. So the loop carries each cache whole, and each step writes only to its own slice.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from treemod.core.kinds import Cache, is_kind
from treemod.core.paths import Role, rebuild, walk
from treemod.core.storage import Node
from treemod.core.tracing import is_staged, trace_state
from treemod.edit.leaves import NOTHING
from treemod.placement.explicit import resplit
from treemod.run.loops import loop
from treemod.run.scan import loop_inputs
from treemod.run.transforms import Effects, Step

# `body(x, copy, key, index)` calls one copy.
Body = Callable[[Any, Any, Any, Any], tuple[Any, Effects]]

# `write(array, *leading_index)` gives the array with something written at that index.
Write = Callable[..., jax.Array]


def loop_over_copies(
    body: Body, x: Any, stack: Node, step: Step, key: Any, length: int, unroll: int | bool
) -> tuple[Any, Effects]:
    """The last copy's output, and the effects of all, stacked."""
    sites = walk(stack) if step.applying and is_staged() else []
    caches = [site for site in sites if site.role is Role.LEAF and is_kind(site.kind, Cache)]
    extras = loop_inputs(step, key, length)
    if not caches:
        return loop(lambda x, each: body(x, *each), x, (stack, *extras), length, unroll=unroll)
    changed: set[str] = set()

    def carrying(carry: tuple[Any, dict[str, Any]], each: Any) -> tuple[Any, Effects]:
        (x, wholes), (place, rest, *extras) = carry, each
        sites = walk(rest)
        with _Slices(place) as slices:
            parts = {site: slices.take(wholes[site.path]) for site in sites if site.path in wholes}
            y, effects = body(x, rebuild(sites, parts), *extras)
            paths = [path for path in wholes if path in effects.updates]
            new = {path: slices.put(wholes[path], effects.updates.pop(path)) for path in paths}
        changed.update(new)
        return (y, wholes | new), effects

    wholes = {site.path: resplit(jnp.asarray(site.value), 0, None) for site in caches}
    rest = rebuild(sites, dict.fromkeys(caches, NOTHING))
    each = jnp.arange(length, dtype=jnp.int32), rest, *extras
    (y, wholes), effects = loop(carrying, (x, wholes), each, length, unroll=unroll)
    return y, effects._replace(updates=effects.updates | {path: wholes[path] for path in changed})


def written(array: jax.Array, write: Write) -> jax.Array:
    """`write(array)`. For a slice of a carried cache, the write goes straight to the whole.

    Otherwise XLA would copy the slice out, write to that, and copy it back.
    """
    origin = _ORIGINS.get(id(array))
    if origin is None or origin.slices.trace != trace_state():
        return write(array)
    slices = origin.slices
    whole = write(origin.whole, slices.place)
    part = jax.lax.platform_dependent(whole, slices.place, cpu=_unfused_slice, default=_copy_at)
    return slices.noted(part, whole, origin.first)


def _copy_at(whole: jax.Array, place: jax.Array) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(whole, place, keepdims=False)


def _unfused_slice(whole: jax.Array, place: jax.Array) -> jax.Array:
    """XLA's CPU compiler would fuse the slice into attention's transposition, at half the speed.

    It fuses nothing across a condition. In JAX 0.10, it does across an `optimization_barrier`.
    """
    return jax.lax.cond(place >= 0, _copy_at, lambda x, _: x[0], whole, place)


class _Origin(NamedTuple):
    part: jax.Array  # kept, so that its id stays its own
    whole: jax.Array
    first: jax.Array  # the whole as the step got it
    slices: "_Slices"


_ORIGINS: dict[int, _Origin] = {}  # by the id of each slice, while its step is being traced


class _Slices:
    """The slices of the carried caches in one step of the loop."""

    def __init__(self, place: jax.Array) -> None:
        self.place, self.trace = place, trace_state()
        self.taken: list[int] = []

    def __enter__(self) -> "_Slices":
        return self

    def __exit__(self, *_: object) -> None:
        for key in self.taken:
            del _ORIGINS[key]

    def take(self, whole: jax.Array) -> jax.Array:
        return self.noted(_copy_at(whole, self.place), whole, whole)

    def noted(self, part: jax.Array, whole: jax.Array, first: jax.Array) -> jax.Array:
        _ORIGINS[id(part)] = _Origin(part, whole, first, self)
        self.taken.append(id(part))
        return part

    def put(self, whole: jax.Array, part: jax.Array) -> jax.Array:
        origin = _ORIGINS.get(id(part))
        if origin is not None and origin.first is whole:
            return origin.whole
        return jax.lax.dynamic_update_index_in_dim(whole, part, self.place, 0)
