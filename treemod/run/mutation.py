"""Notice changes made in place to lists, dicts and other mutable pytrees.

`self.stats.total += 1` changes a module without assigning any of its attributes. So the methods of
a module that holds something mutable are wrapped: the change is undone when the method returns, and
made again as an assignment, which the module's run can keep or refuse.
"""

import contextvars
import functools
import types
from collections.abc import Callable, Set
from typing import Any

import jax

from treemod.core import MutabilityError
from treemod.core.arrays import ARRAY_TYPES
from treemod.core.fingerprints import attributes_of, set_attribute
from treemod.core.paths import Role, Site, leaves_by_path, walk_from
from treemod.core.storage import Node, fields_of, is_mutable, modules_in, parts_of
from treemod.core.tracing import trace_state
from treemod.define.hidden_modules import USE_FOREIGN, library_of
from treemod.run.scope import describe
from treemod.tracebacks import entry_point

# The trace that a running method began in, and the ids of the modules that it watches.
_WATCHED = contextvars.ContextVar[tuple[object, Set[int]]](
    "treemod_watched", default=(None, frozenset())
)


class MutableParts:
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
    elif isinstance(branch, dict):
        branch.clear()
        branch.update(contents)
    else:
        for name in attributes_of(branch).keys() - contents.keys():
            object.__delattr__(branch, name)
        for name, value in contents.items():
            set_attribute(branch, name, value)


def watched_member(module: Node, name: str, look_up: Callable[[Node, str], Any]) -> Any:
    """A class attribute. A method or a property is watched, unless it is `Module`'s own."""
    cls = type(module)
    base = next(each for each in reversed(cls.__mro__) if "_schema" in vars(each))  # `Module`
    declared = getattr(cls, name, None)
    if name == "__call__" or (declared is not None and declared is getattr(base, name, None)):
        return look_up(module, name)  # `run_call` watches `__call__`
    if getattr(declared, "fget", None) is not None:
        return watching(look_up, is_call=False)(module, name)
    member = look_up(module, name)
    if isinstance(member, types.MethodType) and member.__self__ is module:
        return types.MethodType(watching(member.__func__, is_call=False), module)
    return member


def watching(function: Callable[..., Any], is_call: bool) -> Callable[..., Any]:
    """`function`, as a method in which `self.stats.total += 1` assigns `self.stats`.

    The outermost such method watches every module beneath it. Inside it, a call watches only its
    module's own fields, and any other method nothing more.
    """

    @entry_point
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
            output = function(module, *args, **kwargs)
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
                _assign(owner, field, value)
        return output

    return method


def _watched_field(site: Site) -> MutableParts | None:
    is_field = site.parent is site.owner
    return watched if is_field and (watched := MutableParts(site.value)).branches else None


def _assign(module: Node, field: str, value: Any) -> None:
    try:
        setattr(module, field, value)
    except MutabilityError:
        if not any(map(library_of, MutableParts(value).branches)):
            raise
        raise MutabilityError(
            f"{describe(module)} holds another library's module in {field!r}, which a call changed "
            f"in place, as NNX's `sow` and its transforms do too. {USE_FOREIGN}"
        ) from None
