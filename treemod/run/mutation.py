"""Notice changes made in place to lists, dicts and other mutable pytrees, and to NNX variables."""

import contextvars
import functools
import types
from collections.abc import Callable, Set
from typing import Any

import jax
import numpy as np

from treemod.checks.foreign_modules import USE_FOREIGN, Held, held_variables
from treemod.core.arrays import ARRAY_TYPES, is_tracer, is_typed_key
from treemod.core.fingerprints import attributes_of
from treemod.core.kinds import Log, State, is_kind
from treemod.core.paths import Role, Site, leaves_by_path, walk_from
from treemod.core.storage import Node, fields_of, is_mutable, modules_in, parts_of
from treemod.core.tracing import trace_state
from treemod.core.vocabulary import MutabilityError
from treemod.core.wording import warn
from treemod.run.scope import describe, open_run_of, path_of

# The trace that a running method began in, and the ids of the modules that it watches.
_WATCHED = contextvars.ContextVar[tuple[object, Set[int]]](
    "treemod_watched", default=(None, frozenset())
)


class Watched:
    """The mutable branches of a tree, outside its modules, and what each held when it was seen."""

    def __init__(self, tree: Any) -> None:
        self.branches: list[Any] = []
        waiting = [tree]
        while waiting:
            value = waiting.pop()
            if type(value) in ARRAY_TYPES or isinstance(value, Node):
                continue
            waiting += parts_of(value)
            if is_mutable(value):
                self.branches.append(value)
        self._before = list(map(_contents, self.branches))

    def changed(self) -> list[int]:
        """The positions in `branches` of those that hold something else now."""
        pairs = zip(map(_contents, self.branches), self._before, strict=True)
        return [n for n, (now, before) in enumerate(pairs) if _ids(now) != _ids(before)]

    def undo(self) -> None:
        for branch, contents in zip(self.branches, self._before, strict=True):
            _fill(branch, contents)

    def copy_from(self, position: int, other: Any) -> None:
        """Give a branch the contents of another like it."""
        _fill(self.branches[position], _contents(other))


def same_leaves(one: Any, other: Any, is_leaf: Callable[[Any], bool] | None = None) -> bool:
    """Whether two trees hold the very same objects."""
    ids = [list(map(id, jax.tree.leaves(tree, is_leaf))) for tree in (one, other)]
    return ids[0] == ids[1]


def changed_leaves(before: Any, after: Any) -> dict[str, Any]:
    """By path, each leaf of `after` that is another object than it was."""
    old = leaves_by_path(before)
    return {
        path: new for path, new in leaves_by_path(after).items() if old.get(path, new) is not new
    }


def _contents(branch: Any) -> dict[Any, Any]:
    if isinstance(branch, list):
        return dict(enumerate(branch))
    if isinstance(branch, dict):
        return dict(branch)
    return {
        name: value
        for name, value in attributes_of(branch).items()
        if not isinstance(getattr(type(branch), name, None), functools.cached_property)
    }


def _ids(contents: dict[Any, Any]) -> list[tuple[Any, int]]:
    return [(key, id(value)) for key, value in contents.items()]


def _fill(branch: Any, contents: dict[Any, Any]) -> None:
    if isinstance(branch, list):
        branch[:] = contents.values()
    elif isinstance(branch, dict) or hasattr(branch, "__dict__"):
        target = branch if isinstance(branch, dict) else vars(branch)
        target.clear()
        target.update(contents)
    else:
        for name, value in contents.items():
            object.__setattr__(branch, name, value)


def watched_member(module: Node, name: str, member: Any) -> Any:
    """A class attribute, which is watched if it is one of the user's own methods."""
    is_method = isinstance(member, types.MethodType) and member.__self__ is module
    if not is_method or name == "__call__" or str(member.__module__).startswith("treemod."):
        return member
    return types.MethodType(watching(member.__func__, is_call=False), module)


def watching(function: Callable[..., Any], is_call: bool) -> Callable[..., Any]:
    """A method in which `self.stats.total += 1` counts as an assignment to `self.stats`.

    The outermost one watches every module beneath it, and a call inside that only its own fields.
    """
    checked = _watching_variables(function, is_call)  # another method may load weights on purpose

    @functools.wraps(function)
    def method(module: Node, /, *args: Any, **kwargs: Any) -> Any:
        root, outer = Site("", module), _WATCHED.get()
        root.role = Role.MODULE
        if id(module) not in outer[1] or outer[0] != trace_state():
            sites = walk_from(root)
            now = trace_state(), {id(site.value) for site in sites if site.role is Role.MODULE}
        elif is_call:
            sites, now = [root.child(*field) for field in fields_of(module).items()], outer
        else:
            return function(module, *args, **kwargs)
        watched = [(site, seen) for site in sites if (seen := _watched_field(site))]
        changes = []
        try:
            _WATCHED.set(now)
            output = checked(module, *args, **kwargs)
        finally:
            _WATCHED.set(outer)
            for site, seen in watched:
                if site.owner is not None and seen.changed():
                    value = fields_of(site.owner.value)[site.field]
                    changes.append((site.owner.value, site.field, jax.tree.map(lambda x: x, value)))
                    seen.undo()
        remaining = set(map(id, modules_in(module))) if changes else ()
        for owner, field, value in changes:
            if id(owner) in remaining:  # else a child's own `apply` has taken the change along
                setattr(owner, field, value)
        return output

    return method


def _watched_field(site: Site) -> Watched | None:
    if site.parent is not site.owner or not (watched := Watched(site.value)).branches:
        return None
    return watched if is_kind(site.kind, (State, Log)) or not any(held_variables(site)) else None


def _watching_variables(function: Callable[..., Any], weights: bool) -> Callable[..., Any]:
    """A method that puts back, and reports, what it changes in the NNX variables of its module."""

    @functools.wraps(function)
    def method(module: Node, /, *args: Any, **kwargs: Any) -> Any:
        run = open_run_of(module)
        is_dry = run is not None and run.is_dry
        # `apply` returns its copy, and so keeps a change to anything that was copied.
        keeps_changes = run is not None and not is_dry
        before = [
            (held, held.variable.get_raw_value())
            for held in held_variables(Site(path_of(module), module))
            if (weights or not held.is_weight) and (held.is_in_setting or not keeps_changes)
        ]
        try:
            output = function(module, *args, **kwargs)
        finally:
            changes = [
                (held, old, new)
                for held, old in before
                if (new := held.variable.get_raw_value()) is not old
            ]
            for held, old, _ in changes:
                held.variable.set_raw_value(old)
        if not is_dry:
            _report(module, changes)
        return output

    return method


def _report(module: Node, changes: list[tuple[Held, Any, Any]]) -> None:
    """NNX's own transforms replace every array, so only the values can show a change."""
    for held, old, new in sorted(changes, key=lambda change: change[0].is_weight):
        is_traced = any(map(is_tracer, jax.tree.leaves((old, new))))
        if held.is_weight if is_traced else _have_same_values(old, new):
            continue
        message = (
            f"{describe(module)} tried to change the NNX variable {held.path!r} in place, but a "
            f"model is immutable, so the new value is lost. {USE_FOREIGN} Then "
            "`output, model = model.apply(x)` keeps its state."
        )
        if is_traced or held.is_weight:
            return warn(message)
        raise MutabilityError(message)


def _have_same_values(one: Any, other: Any) -> bool:
    def contents(tree: Any) -> list[bytes]:
        arrays = (jax.random.key_data(x) if is_typed_key(x) else x for x in jax.tree.leaves(tree))
        return [np.asarray(array).tobytes() for array in arrays]

    return contents(one) == contents(other)
