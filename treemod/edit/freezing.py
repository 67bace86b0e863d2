"""Freeze and unfreeze, by leaf."""

import functools
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from treemod.core.fields import schema_of
from treemod.core.paths import Role, Site, join, modules_by_path, rebuild, relative, walk, walk_from
from treemod.core.spec import Flags
from treemod.core.storage import (
    Node,
    flags_of,
    is_unfinished,
    map_flags,
    modules_in,
    waiting_fields,
)
from treemod.edit.leaves import refuse_unmade
from treemod.edit.selectors import Match, Selector, any_of, match, select, select_any

N = TypeVar("N", bound=Node)

_LEAF_LIKE = (Role.LEAF, Role.HOLE, Role.UNSET)


def set_frozen(tree: N, selectors: Sequence[Selector], frozen: bool) -> N:
    if not selectors:
        whole = {"frozen": frozen, "frozen_leaves": frozenset(), "later_freezes": ()}
        return map_flags(lambda flags: flags._replace(**whole), tree)
    sites, selector = walk(tree), any_of(selectors)
    chosen = select(selectors, sites)
    # Refuse a predicate that needs the value of an unset field, since `init` will not ask it again.
    unset = (site for site in sites if site.role is Role.UNSET)
    refuse_unmade([site for site in unset if match(selector, site) is Match.SILENT])
    tree = _with_frozen(sites, chosen, frozen)
    if not any(_may_add_children(site.value) for site in sites if site.role is Role.MODULE):
        return tree
    sites = walk(tree)
    later = {
        site: _with_later(
            site, (*flags_of(site.value).later_freezes, (selector, frozen, site.path))
        )
        for site in sites
        if site.role is Role.MODULE and _may_add_children(site.value)
    }
    return rebuild(sites, flags=later)


def _with_later(site: Site, freezes: Iterable[tuple[Selector, bool, str]]) -> Flags:
    return flags_of(site.value)._replace(later_freezes=tuple(freezes))


def _may_add_children(module: Node) -> bool:
    cls = type(module)
    # Built-in layers add none, so theirs is a treedef and a pickle without selectors.
    if not is_unfinished(module) or cls.__module__.startswith("treemod."):
        return False
    schema = schema_of(cls)
    return schema.may_grow or any(schema.kinds[name] is None for name in waiting_fields(module))


def freeze_new_children(before: Node, model: N) -> N:
    """Repeat each earlier `freeze` and `unfreeze` on the modules that `init` has added."""
    if not any(flags_of(module).later_freezes for module in modules_in(model)):
        return model
    existing = modules_by_path(before)
    freezes = {path: flags_of(module).later_freezes for path, module in existing.items()}
    for turn in range(max(map(len, freezes.values()), default=0)):
        for frozen in (True, False):
            sites = walk(model)
            select_from = functools.cache(_chosen_paths)
            chosen: set[Site] = set()
            for site, maker in _new_sites(sites, existing):
                for selector, to, path in freezes[maker.path][turn : turn + 1]:
                    root, start = _selected_from(maker, path)
                    as_then = join(start, relative(site.path, root.path))
                    if to is frozen and as_then in select_from(selector, root, start):
                        chosen.add(site)
            model = _with_frozen(sites, chosen, frozen)
    return _with_freezes_passed_on(walk(model), existing)


def _new_sites(sites: list[Site], existing: Container[str]) -> Iterator[tuple[Site, Site]]:
    """Each new module and each place in one, with the module from before that it is beneath."""
    makers: dict[Site | None, Site] = {}
    for site in sites:
        if site.role is Role.MODULE and site.path in existing:
            continue
        maker = makers.get(site.parent, site.owner if site.role is Role.MODULE else None)
        if maker is not None:
            makers[site] = maker
            yield site, maker


def _selected_from(maker: Site, path: str) -> tuple[Site, str]:
    """The module that `freeze` was called on, when `maker` was at `path` in it, and "".

    If `maker` has been moved out of that module since, then `maker` itself and its old path.
    """
    root = maker
    while relative(maker.path, root.path) != path:
        if root.owner is None:
            return maker, path
        root = root.owner
    return root, ""


def _chosen_paths(selector: Selector, root: Site, start: str) -> set[str]:
    return {site.path for site in select_any(selector, walk_from(Site(start, root.value)))}


def _with_freezes_passed_on(sites: list[Site], existing: Container[str]) -> Any:
    """Only the modules that a later `init` may still add to keep them, new ones too."""
    later: dict[Site, Flags] = {}
    for site in sites:
        if site.role is Role.MODULE and not _may_add_children(site.value):
            later[site] = _with_later(site, ())
    for site, maker in _new_sites(sites, existing):
        if site.role is Role.MODULE and site not in later:
            step, freezes = relative(site.path, maker.path), flags_of(maker.value).later_freezes
            passed = [(selector, to, join(path, step)) for selector, to, path in freezes]
            later[site] = _with_later(site, [*flags_of(site.value).later_freezes, *passed])
    return rebuild(sites, flags=later)


def _with_frozen(sites: list[Site], chosen: set[Site], frozen: bool) -> Any:
    leaves: dict[Site | None, list[Site]] = {}
    thawing: set[Site | None] = set()  # modules with something unfrozen beneath them
    flags: dict[Site, Flags] = {}
    for site in reversed(sites):
        if not frozen and (site in chosen or site in thawing):
            thawing.add(site.owner)
        if site.role in _LEAF_LIKE:
            leaves.setdefault(site.owner, []).append(site)
        elif site.role is Role.MODULE:
            old = flags_of(site.value)
            whole = frozen if site in chosen else old.frozen and site not in thawing
            own = [] if whole else leaves.get(site, [])
            named = [leaf.local_path for leaf in own if (frozen if leaf in chosen else leaf.frozen)]
            if (whole, frozenset(named)) != (old.frozen, old.frozen_leaves):
                flags[site] = old._replace(frozen=whole, frozen_leaves=frozenset(named))
    return rebuild(sites, flags=flags)


def frozen_by_leaf(module: Node) -> Flags:
    """The flags of a frozen module that has been given a part that is not frozen."""
    sites = walk(module)
    own = [site.local_path for site in sites if site.owner is sites[0] and site.role in _LEAF_LIKE]
    return flags_of(module)._replace(frozen=False, frozen_leaves=frozenset(own))
