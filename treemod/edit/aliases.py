"""Store a tied leaf once, and put it at its aliases for a call."""

from collections.abc import Mapping
from typing import Any, TypeVar

from treemod.core.paths import Role, Site, may_come, rebuild, walk
from treemod.core.wording import nearest
from treemod.edit.leaves import NOTHING

T = TypeVar("T")


def tied_sites(sites: list[Site], sources: Mapping[str, str]) -> list[tuple[Site, Site]]:
    """The site of each alias, with that of its source. A layer stands for its leaves."""
    places = {site.path: site for site in sites}
    for alias, source in sources.items():
        for path in (alias, source):
            if path not in places and not may_come(path, places):
                raise ValueError(
                    f"Cannot tie {path!r}: {type(sites[0].value).__name__} has no leaf or layer at "
                    f"that path.{nearest(path, places)}"
                )
        if len({_is_leaf(places[path]) for path in (alias, source) if path in places}) > 1:
            raise ValueError(
                f"Cannot tie {alias!r} to {source!r}: one is a leaf, and the other a layer. Tie "
                "two leaves, or two layers."
            )
    pairs = []
    for alias in sites:
        if (source := alias.source_in(sources)) is None:
            continue
        if source in places and _is_leaf(places[source]):
            pairs.append((alias, places[source]))
        elif not may_come(source, places):
            raise ValueError(
                f"Cannot tie {alias.path!r} to {source!r}, where there is no leaf. Layers that are "
                "tied whole need the same weights. Or tie only the leaves that both have."
            )
    return pairs


def _is_leaf(site: Site) -> bool:
    return site.role in (Role.LEAF, Role.HOLE, Role.UNSET)


def drop_aliases(tree: T, sources: Mapping[str, str] | None = None) -> T:
    """Put `Nothing` at each alias, once both it and its source have a known shape.

    By default the aliases are those that the tree's own modules declare.
    """
    sites = walk(tree)
    if sources is None:
        sources = {a: b for s in sites if s.role is Role.MODULE for a, b in s.facts.sources.items()}
    dropped: dict[Site, Any] = {}
    for alias, source in tied_sites(sites, sources) if sources else ():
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


def fill_aliases(tree: T, sources: Mapping[str, str]) -> T:
    """Put each source's leaf at its alias, once the source has been made."""
    sites = walk(drop_aliases(tree, sources))
    pairs = tied_sites(sites, sources)
    return rebuild(
        sites, {alias: source.value for alias, source in pairs if alias.role is Role.HOLE}
    )


def followed_ties(sources: Mapping[str, str], old: Any, new: Any) -> dict[str, str]:
    """The ties of `old`, for the same leaves in `new`, where wrappers may have come or gone."""
    sites, leaves = walk(old), {site.path: site for site in walk(new) if _is_leaf(site)}
    ties: dict[str, str] = {}
    for alias, source in sources.items():
        tie = {alias: source}
        pairs = [(site, site.source_in(tie)) for site in sites if site.source_in(tie)]
        before = {site.path: site for site in sites}
        moved = [(_moved(a, leaves), _moved(before.get(s or ""), leaves)) for a, s in pairs]
        found = [(a, s) for a, s in moved if a and s]
        if len(found) == len(moved) and any(a.source_in(tie) != s.path for a, s in found):
            tie = {a.path: s.path for a, s in found}
        ties |= tie
    return ties


def _moved(old: Site | None, leaves: Mapping[str, Site]) -> Site | None:
    """The leaf at the same path, or else the same value at a path with more or fewer levels."""
    if old is None or old.path in leaves:
        return old and leaves[old.path]
    found = [
        site
        for site in leaves.values()
        if (site.value is old.value or site.role is old.role is Role.HOLE)
        and site.key == old.key
        and _differ_by_levels(site.path, old.path)
    ]
    return found[0] if len(found) == 1 else None


def _differ_by_levels(one: str, other: str) -> bool:
    short, long = sorted((one.split("."), other.split(".")), key=len)
    cuts = range(len(short))
    return any(short == long[:cut] + long[cut + len(long) - len(short) :] for cut in cuts)
