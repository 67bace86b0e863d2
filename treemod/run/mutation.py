"""Notice changes made in place to lists, dicts and other mutable pytrees."""

from collections.abc import Callable
from typing import Any

import jax

from treemod.core.arrays import ARRAY_TYPES
from treemod.core.containers import Container
from treemod.core.paths import leaves_by_path
from treemod.core.storage import Node, parts_of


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
            if jax.tree_util.is_tree_node(type(value)) and _is_mutable(value):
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


def _is_mutable(branch: Any) -> bool:
    if isinstance(branch, Container | tuple):
        return False
    return isinstance(branch, list | dict) or hasattr(branch, "__dict__")


def _contents(branch: Any) -> dict[Any, Any]:
    if isinstance(branch, list):
        return dict(enumerate(branch))
    return dict(branch if isinstance(branch, dict) else vars(branch))


def _ids(contents: dict[Any, Any]) -> list[tuple[Any, int]]:
    return [(key, id(value)) for key, value in contents.items()]


def _fill(branch: Any, contents: dict[Any, Any]) -> None:
    if isinstance(branch, list):
        branch[:] = contents.values()
    else:
        target = branch if isinstance(branch, dict) else vars(branch)
        target.clear()
        target.update(contents)
