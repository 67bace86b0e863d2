"""Say how two modules differ in the ways that make `jit` compile again."""

from collections.abc import Iterator
from typing import Any

import jax

from treemod.core.paths import Role, Site, join, walk
from treemod.core.spec import Stage, fingerprint
from treemod.core.storage import ARRAYS, flags_of
from treemod.core.wording import brief, shape_text

_FLAG_NAMES = {
    "stage": "initialized",
    "own_device": "device (named here)",
    "own_dtype": "dtype (named here)",
    "keeps_precision": "dtype (named in the constructor)",
    "mixed_dtype": "mixed_precision",
}


def diff(a: Any, b: Any) -> list[str]:
    """How two modules differ in structure, static fields, shape or dtype, one line for each path.

    The values of arrays are not compared. An empty list means that a function jitted for one
    is not traced again for the other.
    """
    return list(_differences(a, b))


def _differences(a: Any, b: Any) -> Iterator[str]:
    ours, theirs = (_beneath(walk(tree, statics=True)) for tree in (a, b))
    stack: list[tuple[Site | None, Site | None]] = [(ours[None][None], theirs[None][None])]
    while stack:
        left, right = stack.pop()
        if left is None or right is None:
            site = left or right
            assert site is not None
            yield f"{site.path}: {_text(left)} != {_text(right)}"
            continue
        if _identity(left) != _identity(right):
            texts = _text(left), _text(right)
            note = " (another object, which is not equal to it)" if texts[0] == texts[1] else ""
            yield f"{left.path or '*'}: {texts[0]} != {texts[1]}{note}"
            continue
        if left.role is Role.MODULE:
            yield from _flag_differences(left, right)
        below = ours.get(left, {}), theirs.get(right, {})
        if below[0].keys() == below[1].keys() and list(below[0]) != list(below[1]):
            yield f"{left.path or '*'}: order {list(below[0])} != {list(below[1])}"
        stack += [(below[0].get(key), below[1].get(key)) for key in reversed(below[0] | below[1])]


def _beneath(sites: list[Site]) -> dict[Site | None, dict[Any, Site]]:
    found: dict[Site | None, dict[Any, Site]] = {}
    for site in sites:
        found.setdefault(site.parent, {})[site.key] = site
    return found


def _flag_differences(left: Site, right: Site) -> Iterator[str]:
    ours, theirs = flags_of(left.value), flags_of(right.value)
    for name, one, other in zip(ours._fields, ours, theirs, strict=True):
        if fingerprint(one) != fingerprint(other):
            label = join(left.path, _FLAG_NAMES.get(name, name))
            yield f"{label}: {_flag_text(one)} != {_flag_text(other)}"


def _flag_text(value: Any) -> str:
    if isinstance(value, Stage):
        return ("False", "partly", "True")[value]
    return str(sorted(value) if isinstance(value, frozenset) else value)


def _identity(site: Site) -> Any:
    value = site.value
    if site.role is Role.STATIC:
        return fingerprint(value)
    if site.role is not Role.LEAF:
        return type(value)
    return _text(site) if jax.tree_util.all_leaves([value]) else value


def _text(site: Site | None) -> str:
    if site is None:
        return "absent"
    if site.role is Role.UNSET:
        return "unset"
    if site.role is Role.LEAF and isinstance(site.value, ARRAYS):
        weak = " (weakly typed)" if getattr(site.value, "weak_type", False) else ""
        return shape_text(site.value) + weak
    if site.role is Role.LEAF and jax.tree_util.all_leaves([site.value]):
        return type(site.value).__name__
    return brief(site.value)
