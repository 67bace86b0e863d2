"""Say how two modules differ in the ways that make `jit` compile again."""

import collections
import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.core

from treemod.core.arrays import is_array
from treemod.core.containers import Container, items_of
from treemod.core.fingerprints import fingerprint, settings_in
from treemod.core.kinds import Initializer
from treemod.core.paths import Role, Site, join, walk
from treemod.core.spec import Stage
from treemod.core.storage import flags_of, static_data
from treemod.core.wording import brief, listing
from treemod.define.values import MAX_DEPTH
from treemod.tracebacks import entry_point

# What to call the flags whose own names would mean little to a user.
_FLAG_NAMES = {
    "stage": "initialized",
    "own_device": "device (named here)",
    "own_dtype": "dtype (named here)",
    "keeps_precision": "dtype (named in the constructor)",
    "mixed_dtype": "mixed_precision",
}


class _SharedChange(NamedTuple):
    """A difference that a whole subtree may share: in a flag, or in nothing but a dtype."""

    group: str  # what it could apply to, as `_group` names that
    flag: str  # empty for a dtype
    one: str
    other: str


class _ChangeLine(NamedTuple):
    """A line, with its place in the first tree and the change that it tells of."""

    line: str
    site: Site
    change: _SharedChange


@entry_point
def diff(a: Any, b: Any) -> list[str]:
    """How two modules differ in structure, settings, shape or dtype, one line for each path.

    Flags such as `training` are compared too, and the values of arrays are not. The list is empty
    exactly when a function that was jitted for one is not traced again for the other.

    A change that all modules beneath a path share is one line, with `**` in its path. So is a cast
    of all the arrays there that have one kind and dtype.

    Examples:
        >>> layer = tm.nn.Linear(3, features_in=4)
        >>> tm.diff(layer.init(0), layer.init(1))
        []
        >>> model = tm.nn.Sequential(layer, tm.nn.Dropout(0.1))
        >>> tm.diff(model, model.eval())
        ['training: True != False', '**.training: True != False (all 2 modules beneath)']
    """
    sites = walk(a, statics=True)
    lines = _folded(sites, list(_differences(sites, walk(b, statics=True))))
    if not lines and jax.tree.structure(a) != jax.tree.structure(b):
        return ["*: a static value was changed in place between making the two"]
    return lines


def _folded(sites: list[Site], found: list[str | _ChangeLine]) -> list[str]:
    """The lines, with one in place of all those for a change that a whole subtree shares."""
    changes: dict[Site, list[_SharedChange]] = collections.defaultdict(list)
    for each in found:
        if isinstance(each, _ChangeLine):
            changes[each.site].append(each.change)
    # Beneath each site, count the members of each group, and how many have each change.
    counts: dict[Site | None, collections.Counter[Any]]
    counts = collections.defaultdict(collections.Counter)
    for site in reversed(sites) if changes else ():
        counts[site.parent].update([_group(site), *changes[site]])
        counts[site.parent].update(counts.get(site, ()))
    # For each site, the line of the outermost subtree at or above it that shares each change.
    shared: dict[Site | None, dict[_SharedChange, str]] = {None: {}}
    for site in sites if changes else ():
        count = counts.get(site, {})
        whole = [
            c for c in count if isinstance(c, _SharedChange) and count[c] == count[c.group] > 1
        ]
        shared[site] = {c: _shared_line(site, c, count[c]) for c in whole} | shared[site.parent]
    lines = (
        each if isinstance(each, str) else shared[each.site.parent].get(each.change, each.line)
        for each in found
    )
    return list(dict.fromkeys(lines))


def _group(site: Site) -> str:
    if site.role is Role.LEAF and is_array(site.value):
        kind = f" {site.kind.__name__}" if site.kind else ""
        return f"{site.value.dtype}{kind} arrays"
    return "modules" if site.role is Role.MODULE else ""


def _shared_line(site: Site, change: _SharedChange, count: int) -> str:
    glob = join(site.path, f"**.{change.flag}" if change.flag else "**")
    return f"{_line(glob, change.one, change.other)} (all {count:,} {change.group} beneath)"


def _differences(a: list[Site], b: list[Site]) -> Iterator[str | _ChangeLine]:
    """Walk both trees together, pairing children by key. Stop descending where the types differ."""
    ours, theirs = _children_by_parent(a), _children_by_parent(b)
    stack: list[tuple[Site | None, Site | None]] = [(ours[None][None], theirs[None][None])]
    while stack:
        left, right = stack.pop()
        if left is None or right is None:
            site = left or right
            assert site is not None
            yield _line(site.path, _text(left), _text(right))
        elif left.role is Role.STATIC and right.role is Role.STATIC:
            yield from _static_differences(left.path, left.value, right.value, {})
        elif left.role is not right.role or _as_jit_sees(left) != _as_jit_sees(right):
            line = _line(left.path, _text(left), _text(right), _namesakes(left.value, right.value))
            cast = _cast(left, right)
            yield _ChangeLine(line, left, cast) if cast else line
        else:
            below = ours.get(left, {}), theirs.get(right, {})
            if left.role is Role.MODULE:
                yield from _flag_differences(left, right)
            if below[0].keys() == below[1].keys():
                yield from _layout_differences(left, right, *map(list, below))
            keys = reversed(below[0] | below[1])
            stack += [(below[0].get(key), below[1].get(key)) for key in keys]


def _line(path: str, one: str, other: str, note: str = "") -> str:
    note = note or ("another object, which is not equal to it" if one == other else "")
    return f"{path or '*'}: {one} != {other}" + (f" ({note})" if note else "")


def _namesakes(*values: Any) -> str:
    """A note for two classes or functions that have one name, or for instances of such classes."""
    one, other = (v if inspect.isclass(v) or inspect.isfunction(v) else type(v) for v in values)
    if one is other or one.__name__ != other.__name__ or one.__name__ == "<lambda>":
        return ""
    if any(hasattr(each, "__wrapped__") for each in (one, other)):  # a decorator copied the name
        return ""
    what = "class" if inspect.isclass(one) else "function"
    first, second = (f"{each.__module__}.{each.__qualname__}" for each in (one, other))
    if first == second:
        return f"the {what} was defined again"
    return f"another {what} of that name: {first} and {second}"


def _cast(left: Site, right: Site) -> _SharedChange | None:
    """The change between two arrays, if they differ only in their dtypes."""
    if not all(site.role is Role.LEAF and is_array(site.value) for site in (left, right)):
        return None
    one, other = str(left.value.dtype), str(right.value.dtype)
    is_cast = one != other and _text(left).removeprefix(one) == _text(right).removeprefix(other)
    return _SharedChange(_group(left), "", one, other) if is_cast else None


def _children_by_parent(sites: list[Site]) -> dict[Site | None, dict[Any, Site]]:
    found: dict[Site | None, dict[Any, Site]] = {}
    for site in sites:
        found.setdefault(site.parent, {})[site.key] = site
    return found


def _layout_differences(left: Site, right: Site, *keys: list[Any]) -> Iterator[str]:
    """How two nodes with the same keys differ: in their order, or in a pytree's static data."""
    if fingerprint(keys[0]) != fingerprint(keys[1]):
        one, other = (listing(map(repr, each)) for each in keys)
        yield f"{left.path or '*'}: order [{one}] != [{other}]"
    elif left.role is Role.BRANCH and not isinstance(left.value, Container):
        one, other = static_data(left.value), static_data(right.value)
        if one != other:
            yield _line(left.path, f"static data {brief(one)}", f"static data {brief(other)}")


def _static_differences(
    path: str, one: Any, other: Any, seen: dict[tuple[int, int], object], depth: int = 0
) -> Iterator[str]:
    """The innermost items in which two settings differ. Each pair of objects is opened once."""
    if one is other or (id(one), id(other)) in seen or fingerprint(one) == fingerprint(other):
        return
    lines: list[str] = []
    ours, theirs = _static_items(one), _static_items(other)
    if type(one) is type(other) and list(ours) == list(theirs) and depth <= MAX_DEPTH:
        if ours:
            seen[id(one), id(other)] = one, other  # held, so that their ids are not reused
        for key in ours:
            with contextlib.suppress(RecursionError):  # a list inside an object may hold itself
                pair = ours[key], theirs[key]
                lines += _static_differences(join(path, key), *pair, seen, depth + 1)
    yield from lines or [_line(path, brief(one), brief(other), _namesakes(one, other))]


def _static_items(value: Any) -> Mapping[Any, Any]:
    return value if isinstance(value, Mapping) else items_of(value) or settings_in(value)


def _flag_differences(left: Site, right: Site) -> Iterator[_ChangeLine]:
    ours, theirs = (flags_of(site.value).compared() for site in (left, right))
    for name, one, other in zip(ours._fields, ours, theirs, strict=True):
        if (one is None) != (other is None) or one != other:  # to NumPy, float64 equals None
            flag, texts = _FLAG_NAMES.get(name, name), (_flag_text(one), _flag_text(other))
            change = _SharedChange(_group(left), flag, *texts)
            yield _ChangeLine(_line(join(left.path, flag), *texts), left, change)


def _flag_text(value: object) -> str:
    if isinstance(value, Stage):
        return ("False", "partly", "True")[value]
    return str(sorted(value) if isinstance(value, frozenset) else value)


def _as_jit_sees(site: Site) -> object:
    """What `jit` sees of one place, apart from what is beneath it."""
    if site.role is not Role.LEAF:
        return type(site.value)
    if type(site.value) is Initializer:
        return site.value
    try:
        return jax.typeof(site.value)
    except TypeError:
        return type(site.value)


def _text(site: Site | None) -> str:
    if site is None or site.role is Role.UNSET:
        return "absent" if site is None else "unset"
    if site.role is not Role.LEAF:
        return brief(site.value)
    seen = _as_jit_sees(site)
    if not isinstance(seen, jax.core.ShapedArray):
        return brief(site.value if is_array(site.value) else seen)
    text = f"{brief(seen)} (weakly typed)" if seen.weak_type else brief(seen)
    mesh = seen.sharding.mesh
    return text if mesh.empty else f"{text} on mesh {dict(mesh.shape)} as {seen.sharding.spec}"
