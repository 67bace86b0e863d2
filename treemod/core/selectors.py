"""Selectors: one language for choosing modules and leaves."""

import dataclasses
import enum
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeAlias

from treemod.core import globs
from treemod.core.kinds import is_kind
from treemod.core.paths import Role, Site
from treemod.core.storage import Node
from treemod.core.vocabulary import KindMixin, Tree
from treemod.core.wording import brief


@dataclasses.dataclass(frozen=True, eq=False)
class FieldInfo:
    """What a predicate is told about one leaf.

    Attributes:
        path: The leaf's dotted path from the root.
        name: The name of the field that holds it.
        kind: Its kind, or `type(None)` if the field has none.
        value: The leaf.
        module: The module that owns it.
    """

    path: str
    name: str
    kind: type
    value: Any
    module: Any


class _NoValueYet(Exception):
    """A predicate asked for the value of a field that `init` has yet to set."""


class _UnsetInfo(FieldInfo):
    def _unknown(self) -> NoReturn:
        raise _NoValueYet

    value: Any = property(_unknown, lambda _self, _value: None)


@dataclasses.dataclass(frozen=True)
class _Combination:
    operator: str
    parts: tuple["Selector", ...]

    def __repr__(self) -> str:
        return f"{self.operator}({', '.join(map(brief, self.parts))})"

    def __reduce__(self) -> tuple[Any, ...]:
        if self.operator == "any_of":
            return tuple, (self.parts,)
        return all_of if self.operator == "all_of" else not_, self.parts


Selector: TypeAlias = (
    "str | type | Callable[[FieldInfo], Any] | _Combination | tuple[Selector, ...] | list[Selector]"
)


def all_of(*selectors: Selector) -> Selector:
    """Select what every one of `selectors` selects."""
    return _Combination("all_of", _checked(selectors, "all_of"))


def not_(*selectors: Selector) -> Selector:
    """Select what none of `selectors` selects."""
    return _Combination("not_", _checked(selectors, "not_"))


def any_of(selectors: Sequence[Selector]) -> Selector:
    parts = _checked(selectors, "A selection")
    return parts[0] if len(parts) == 1 else _Combination("any_of", parts)


def _checked(selectors: Sequence[Any], user: str) -> tuple[Any, ...]:
    if not selectors:
        raise TypeError(f"{user} needs at least one selector.")
    for selector in selectors:
        known = isinstance(selector, str | _Combination | tuple | list) or callable(selector)
        if isinstance(selector, Node) or not known:
            raise _not_a_selector(selector)
    return tuple(any_of(s) if isinstance(s, tuple | list) else s for s in selectors)


def _not_a_selector(value: Any) -> TypeError:
    return TypeError(
        f"{brief(value)} is not a selector. Use a kind (tm.Parameter), a module class "
        "(tm.nn.Linear), a glob ('blocks.*.attn') or a function of tm.FieldInfo."
    )


class Match(enum.IntEnum):
    """Ordered so that "any" is the maximum and "all" the minimum."""

    NO = 0
    SILENT = 1  # kinds and predicates say nothing about a module or a container
    BENEATH = 2  # beneath something that was named
    NAMED = 3


_NO, _SILENT, _BENEATH, _NAMED = Match
_NOT_LEAF_LIKE = (Role.MODULE, Role.BRANCH, Role.STATIC)

_Matcher: TypeAlias = Callable[[Site], Match]


def match(selector: Selector, site: Site) -> Match:
    return _matcher(selector)(site)


def _matcher(selector: Selector) -> _Matcher:
    if isinstance(selector, str):
        return _by_glob(selector)
    if isinstance(selector, tuple | list):
        return _matcher(any_of(selector))
    if isinstance(selector, _Combination):
        parts = list(map(_matcher, selector.parts))
        if selector.operator == "all_of":
            return _by_all(parts)
        return _by_any(parts) if selector.operator == "any_of" else _by_none(parts)
    if isinstance(selector, type):
        return _by_class(selector) if issubclass(selector, Node | Tree) else _by_kind(selector)
    return _by_predicate(selector)


def _by_glob(glob: str) -> _Matcher:
    pattern = globs.pattern(glob)

    def matcher(site: Site) -> Match:
        found = pattern.match(globs.dotted(site.path))
        return _NO if found is None else _NAMED if found.end() >= len(site.path) else _BENEATH

    return matcher


def _by_class(cls: type) -> _Matcher:
    def matcher(site: Site) -> Match:
        place: Site | None = site
        while place is not None and cls not in type(place.value).__mro__:
            place = place.parent
        return _NO if place is None else _NAMED if place is site else _BENEATH

    return matcher


def _by_kind(kind: type) -> _Matcher:
    def matcher(site: Site) -> Match:
        if site.role in _NOT_LEAF_LIKE:
            return _SILENT
        return _NAMED if issubclass(site.kind or type(None), kind) else _NO

    return matcher


def _by_predicate(predicate: Callable[[FieldInfo], Any]) -> _Matcher:
    def matcher(site: Site) -> Match:
        if site.role in _NOT_LEAF_LIKE or site.role is Role.HOLE:
            return _SILENT
        cls = _UnsetInfo if site.role is Role.UNSET else FieldInfo
        module = site.owner and site.owner.value
        try:
            chosen = predicate(
                cls(site.path, site.field, site.kind or type(None), site.value, module)
            )
        except _NoValueYet:
            return _SILENT
        return _NAMED if chosen else _NO

    return matcher


def _by_any(parts: list[_Matcher]) -> _Matcher:
    return lambda site: max([part(site) for part in parts])


def _by_none(parts: list[_Matcher]) -> _Matcher:
    opposites, any_part = (_NAMED, _SILENT, _NO, _NO), _by_any(parts)
    return lambda site: opposites[any_part(site)]


def _by_all(parts: list[_Matcher]) -> _Matcher:
    def matcher(site: Site) -> Match:
        best, worst = _NO, _NAMED
        for part in parts:
            if (found := part(site)) is _NO:  # stop, so that a selector can guard a later predicate
                return _NO
            best, worst = max(best, found), min(worst, found)
        return best if worst >= _BENEATH else worst

    return matcher


def _atoms(selector: Selector) -> Iterator[Selector]:
    if isinstance(selector, _Combination | tuple | list):
        for part in selector.parts if isinstance(selector, _Combination) else selector:
            yield from _atoms(part)
    else:
        yield selector


def unmatched_glob(selector: Selector, sites: Sequence[Site]) -> str | None:
    written = (atom for atom in _atoms(selector) if isinstance(atom, str))
    return next((glob for glob in written if not globs.matches_any(glob, sites)), None)


def check_globs(selector: Selector, sites: Sequence[Site]) -> None:
    """Refuse a glob that matches nothing, or a class that is no kind, since it is surely a slip."""
    if (glob := unmatched_glob(selector, sites)) is not None:
        raise globs.no_match(glob, sites)
    for atom in _atoms(selector):
        if not isinstance(atom, type) or issubclass(atom, KindMixin | Node | Tree):
            continue
        if not any(is_kind(site.kind, atom) for site in sites):  # treeo lets any class be a kind
            raise _not_a_selector(atom)


def select(selectors: Sequence[Selector], sites: Sequence[Site]) -> set[Site]:
    """The sites that any selector chooses whole: each itself, and everything beneath it."""
    selector = any_of(selectors)
    check_globs(selector, sites)
    return select_any(selector, sites)


def select_any(selector: Selector, sites: Sequence[Site]) -> set[Site]:
    """As `select`, but a glob may match nothing."""
    matcher = _matcher(selector)
    chosen: set[Site] = set()
    partial: set[Site | None] = set()
    for site in reversed(sites):
        found = _NO if site in partial else matcher(site)
        if found >= _BENEATH:
            chosen.add(site)
        elif found is _NO or site.role is not Role.STATIC:
            partial.add(site.parent)
    return chosen
