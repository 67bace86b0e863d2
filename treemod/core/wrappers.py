"""The two ways in which a wrapper may store its child's leaves: stacked, or tied."""

from collections.abc import Mapping
from typing import Any, TypeVar

from treemod.core.edits import NOTHING
from treemod.core.paths import Role, Site, rebuild, walk
from treemod.core.vocabulary import Nothing
from treemod.core.wording import nearest

T = TypeVar("T")


class Stacking:
    """A module whose children's leaves have a leading axis of `n`, one entry for each repeat.

    It initializes those children itself.
    """

    __slots__ = ()
    n: int


class Tying:
    """A module whose `module` stores each tied leaf once: `ties` maps alias paths to sources."""

    __slots__ = ()
    module: Any
    ties: Mapping[str, str]


def _tied_sites(sites: list[Site], ties: Mapping[str, str]) -> list[tuple[Site, Site]]:
    places = {s.path: s for s in sites if s.role in (Role.LEAF, Role.HOLE, Role.UNSET)}
    for path in (*ties, *ties.values()):
        if path not in places:
            raise ValueError(
                f"Cannot tie {path!r}: {type(sites[0].value).__name__} has no leaf at that path."
                f"{nearest(path, places)}"
            )
    return [(places[alias], places[source]) for alias, source in ties.items()]


def tied_sites(module: Any, ties: Mapping[str, str]) -> list[tuple[Site, Site]]:
    """The alias and the source of each tie."""
    return _tied_sites(walk(module), ties)


def drop_aliases(module: T, ties: Mapping[str, str]) -> T:
    """Put `Nothing` at each alias, once both it and its source have a known shape."""
    sites = walk(module)
    dropped: dict[Site, Any] = {}
    for alias, source in _tied_sites(sites, ties):
        shapes = [getattr(site.value, "shape", None) for site in (alias, source)]
        if None in shapes:
            continue
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"Cannot tie {alias.path!r}, of shape {shapes[0]}, to {source.path!r}, of shape "
                f"{shapes[1]}. For an output head that shares an embedding, call `embed.attend(x)`."
            )
        dropped[alias] = NOTHING
    return rebuild(sites, dropped)


def fill_aliases(module: T, ties: Mapping[str, str]) -> T:
    """Put each source's leaf at its alias."""
    sites = walk(module)
    pairs = _tied_sites(sites, ties)
    return rebuild(sites, {a: s.value for a, s in pairs if isinstance(a.value, Nothing)})
