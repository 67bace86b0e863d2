"""Selectors: one language for choosing modules and leaves."""

import dataclasses
import enum
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from treemod.core.paths import Role, Site
from treemod.core.storage import Node
from treemod.core.vocabulary import KindMixin
from treemod.core.wording import brief, listing, nearest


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


@dataclasses.dataclass(frozen=True)
class _Combination:
    operator: str
    parts: tuple["Selector", ...]

    def __repr__(self) -> str:
        return f"{self.operator}({', '.join(map(brief, self.parts))})"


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
    return _Combination("any_of", _checked(selectors, "A selection"))


def _checked(selectors: Sequence[Any], user: str) -> tuple[Any, ...]:
    if not selectors:
        raise TypeError(f"{user} needs at least one selector.")
    for selector in selectors:
        if isinstance(selector, Node) or not (
            isinstance(selector, str | _Combination | tuple | list)
            or (
                issubclass(selector, KindMixin | Node)
                if _is_class(selector)
                else callable(selector)
            )
        ):
            raise TypeError(
                f"{brief(selector)} is not a selector. Use a kind (tm.Parameter), a module class "
                "(tm.nn.Linear), a glob ('blocks.*.attn') or a function of tm.FieldInfo."
            )
    return tuple(any_of(s) if isinstance(s, tuple | list) else s for s in selectors)


def _is_class(selector: Any) -> bool:
    return not isinstance(selector, Node) and isinstance(selector, type)


class Match(enum.IntEnum):
    """Ordered so that "any" is the maximum and "all" the minimum."""

    NO = 0
    SILENT = 1  # kinds and predicates say nothing about a module or a container
    BENEATH = 2  # beneath something that was named
    NAMED = 3


def match(selector: Selector, site: Site) -> Match:
    if isinstance(selector, str):
        found = _pattern(selector).match(site.path + "." if site.path else "")
        if found is None:
            return Match.NO
        return Match.NAMED if found.end() >= len(site.path) else Match.BENEATH
    if isinstance(selector, _Combination):
        return _combine(selector, site)
    if isinstance(selector, type) and issubclass(selector, Node):
        if site.role is Role.MODULE and isinstance(site.value, selector):
            return Match.NAMED
        owner = site.owner
        while owner is not None and not isinstance(owner.value, selector):
            owner = owner.owner
        return Match.NO if owner is None else Match.BENEATH
    if site.role in (Role.MODULE, Role.BRANCH, Role.STATIC):
        return Match.SILENT
    kind = site.kind or type(None)
    if isinstance(selector, type):
        return Match.NAMED if issubclass(kind, selector) else Match.NO
    if site.role is not Role.LEAF:
        return Match.SILENT
    assert callable(selector)
    info = FieldInfo(site.path, site.field, kind, site.value, site.owner and site.owner.value)
    return Match.NAMED if selector(info) else Match.NO


def _combine(combination: _Combination, site: Site) -> Match:
    if combination.operator == "all_of":
        best = worst = match(combination.parts[0], site)
        for part in combination.parts[1:]:
            if worst is Match.NO:  # so that an earlier selector can guard a predicate
                break
            found = match(part, site)
            best, worst = max(best, found), min(worst, found)
        return best if worst >= Match.BENEATH else worst
    best = max(match(part, site) for part in combination.parts)
    if combination.operator == "any_of" or best is Match.SILENT:
        return best
    return Match.NAMED if best is Match.NO else Match.NO


@functools.lru_cache(maxsize=256)
def _pattern(glob: str) -> re.Pattern[str]:
    """Matches the start of a path that has a dot after every part, all of it if it can."""
    pieces = [
        r"(?:[^.]*\.)*"
        if part == "**"
        else re.sub(r"(\\\*)+", "[^.]*", re.escape(part)).replace(r"\?", "[^.]") + r"\."
        for part in re.sub(r"(?<![^.])\*\*(\.\*\*)+(?![^.])", "**", glob).split(".")
    ]
    return re.compile("".join(pieces) if glob else "")


def globs_in(selector: Selector) -> Iterator[str]:
    if isinstance(selector, str):
        yield selector
    elif isinstance(selector, _Combination):
        for part in selector.parts:
            yield from globs_in(part)


def unmatched_glob(selector: Selector, sites: Sequence[Site]) -> str | None:
    for glob in globs_in(selector):
        if not any(match(glob, site) for site in sites):
            return glob
    return None


def check_globs(selector: Selector, sites: Sequence[Site]) -> None:
    """Refuse a glob that matches nothing, since it is surely a slip."""
    glob = unmatched_glob(selector, sites)
    if glob is None:
        return
    paths = [site.path for site in sites if site.path]
    deeper = [path for path in paths if _pattern(f"**.{glob}").fullmatch(path + ".")]
    hint = nearest(glob, paths) or nearest(glob.rpartition(".")[2], (str(s.key) for s in sites[1:]))
    if deeper:
        hint = f" A glob starts at the root: '**.{glob}' would match {listing(deeper, 3)}."
    top = listing(path for path in paths if "." not in path) or "nothing"
    raise ValueError(
        f"{glob!r} matches no path in {type(sites[0].value).__name__}.{hint} "
        f"The top level has {top}."
    )


def select(selectors: Sequence[Selector], sites: Sequence[Site]) -> set[Site]:
    """The sites that any selector chooses whole: each itself, and everything beneath it."""
    selector = any_of(selectors)
    check_globs(selector, sites)
    chosen: set[Site] = set()
    partial: set[Site | None] = set()
    for site in reversed(sites):
        found = Match.NO if site in partial else match(selector, site)
        if found >= Match.BENEATH:
            chosen.add(site)
        elif found is Match.NO or site.role is not Role.STATIC:
            partial.add(site.parent)
    return chosen
