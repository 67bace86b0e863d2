"""The one way to call a child through a JAX transform."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from treemod.core.fields import schema_of
from treemod.core.kinds import Log, is_kind
from treemod.core.paths import Role, Site, rebuild, swap_children, walk
from treemod.core.storage import Node, fields_of, is_module, modules_in
from treemod.placement.constraints import sharded_like
from treemod.placement.meta import split_arrays
from treemod.run.apply import run_copy
from treemod.run.errors import updated_twice_error
from treemod.run.hooks import Collector
from treemod.run.keys import KeySource, Seed, key_if_any
from treemod.run.mutation import changed_leaves, same_leaves
from treemod.run.runs import Apply, run_for
from treemod.run.scope import as_if_traced, current_scope, path_of, within

# `step(child, key, *args, **kwargs)` calls the child, and gives its output and its effects: a
# pytree of the child's updates and of what the hooks collected.
Step = Callable[..., tuple[Any, Any]]

# `transform(step, child, key)` runs `step` inside a transform, and gives what came out of that.
Transform = Callable[[Step, Any, jax.Array | None], tuple[Any, Any]]


def call_through(
    transform: Transform, child: Node, *, steps: int | None = None, new_trace: bool = True
) -> Any:
    """Call a child inside a transform, as if there were none.

    Its path, the hooks and a key go in. Its state, its logs and what the hooks collected come out.

    Args:
        transform: Hands the child and the key to the transform, and the effects back.
        child: The module, which gets the updates.
        steps: The length of the leading axis that the transform gives the effects, if any.
        new_trace: False for a transform that starts none, so that keys are drawn as outside.
    """
    scope, path = current_scope(), path_of(child)
    applied = _applied_modules(child)
    for module in applied:
        run_for(module).note_call(module)  # only a copy of it will be called
    applying = (new_trace and bool(applied)) or run_for(child).is_applying(child)
    fields_before = {id(module): fields_of(module) for module in applied}
    key = key_if_any() if new_trace else None
    collectors: dict[Any, Callable[[], Collector]] = {
        h: h.through(steps or 1) for h in scope.hooks if isinstance(h, Collector)
    }
    unpackers: list[_Unpacker] = []  # one for each collector, from the latest trace

    def step(child: Any, key: jax.Array | None, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        inner = {collector: inside() for collector, inside in collectors.items()}
        hooks = tuple(inner.get(hook, hook) for hook in scope.hooks)
        keys = (
            None if key is None or not scope.keys else KeySource(Seed(key), "call", scope.keys.root)
        )

        def run() -> tuple[Any, dict[str, Any]]:
            if not applying:
                return child(*args, **kwargs), {}
            output, after = run_copy(child, path, lambda private: private(*args, **kwargs))
            return output, changed_leaves(child, after)  # or a scan would copy every weight

        output, updates = within(run, root=(child, path), keys=keys, hooks=hooks)
        packed = [_pack(collector) for collector in inner.values()]
        unpackers[:] = [unpack for _, unpack in packed]
        return output, (updates, [arrays for arrays, _ in packed])

    enter = functools.partial(transform, step, child, key)
    # `Scan` repeats a step to widen its carry, so even eagerly a step may update only the child.
    output, (updates, collected) = enter() if steps is None else as_if_traced(enter)
    if updates:
        _write_back(child, updates, fields_before)
    for collector, unpack, arrays in zip(collectors, unpackers, collected, strict=True):
        for each in [arrays] if steps is None else unstacked(arrays, steps):
            collector.values += unpack(each)
    return output


def _applied_modules(child: Node) -> list[Node]:
    """The modules at and beneath a child that an `apply` will return.

    The child may not be one of them: `Remat(self.layers[:2])` wraps a new `Sequential`.
    """
    if not current_scope().runs:
        return []
    runs = ((module, run_for(module)) for module in modules_in(child))
    return [module for module, run in runs if isinstance(run, Apply) and not run.is_dry]


def _write_back(child: Node, updates: dict[str, Any], before: dict[int, dict[str, Any]]) -> None:
    sites = walk(child)

    def swap(site: Site, changes: dict[Any, Any]) -> Any:
        if site.role is not Role.MODULE:
            return swap_children(site.value, changes)
        module, run = site.value, run_for(site.value)
        fields, kinds = fields_of(module), schema_of(type(module)).kinds
        for name, value in changes.items():
            if same_leaves(value, fields[name], is_module):
                continue
            if not same_leaves(fields[name], before.get(id(module), fields)[name], is_module):
                raise updated_twice_error(module, name)
            # A module from outside the model skips its logs, as it would without the transform.
            if run.is_applying(module) or not is_kind(kinds.get(name), Log):
                run.commit(module, name, value)
        return site.value

    new = {s: sharded_like(updates[s.path], s.value) for s in sites if s.path in updates}
    rebuild(sites, new, swap=swap)


_Unpacker = Callable[[list[Any]], list[tuple[Any, Any]]]


def _pack(collector: Collector) -> tuple[list[Any], _Unpacker]:
    """A collector's arrays, which a transform can return, and the way back to its values."""
    labels = [label for label, _ in collector.values]
    arrays, rebuild_values = split_arrays([value for _, value in collector.values])
    return arrays, lambda arrays: list(zip(labels, rebuild_values(arrays), strict=True))


def unstacked(arrays: list[Any], steps: int) -> list[list[Any]]:
    parts = [jnp.unstack(array) for array in arrays]
    return [[part[step] for part in parts] for step in range(steps)]
