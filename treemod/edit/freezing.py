"""Freeze and unfreeze, by leaf.

A selector cannot see what `init` has yet to create. So a module that may still gain children keeps
a `History` of the calls, each new child gets a copy of it, and `init` ends by replaying them all.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

from treemod.core.fields import schema_of
from treemod.core.paths import Role, Site, join, rebuild, relative, walk, walk_from
from treemod.core.spec import Flags, Freeze, History
from treemod.core.storage import (
    Node,
    flags_of,
    is_unfinished,
    map_flags,
    modules_in,
    waiting_fields,
    with_flags,
)
from treemod.edit.leaves import refuse_unmade
from treemod.edit.selectors import Match, Selector, any_of, match, seen_from, select, select_any

N = TypeVar("N", bound=Node)

_LEAF_LIKE = (Role.LEAF, Role.HOLE, Role.UNSET)


def set_frozen(tree: N, selectors: Sequence[Selector], frozen: bool) -> N:
    if not selectors:
        whole = {"frozen": frozen, "frozen_leaves": frozenset(), "freezes": None}
        return map_flags(lambda flags: flags._replace(**whole), tree)
    sites, selector = walk(tree), any_of(selectors)
    chosen = select(selectors, sites)
    # Refuse a predicate that needs the value of an unset field, since `init` will not ask it again.
    unset = (site for site in sites if site.role is Role.UNSET)
    refuse_unmade([site for site in unset if match(selector, site) is Match.SILENT])
    flags = _flags_after(sites, chosen, frozen)
    for site in sites:
        if site.role is Role.MODULE and (history := _history_to_keep(site.value)) is not None:
            call = Freeze(seen_from(selector, site), frozen, site.path)
            history = history._replace(calls=(*history.calls, call))
            flags[site] = flags.get(site, flags_of(site.value))._replace(freezes=history)
    return rebuild(sites, flags=flags)


def _flags_after(sites: list[Site], chosen: set[Site], frozen: bool) -> dict[Site, Flags]:
    """The new flags of each module that changes."""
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
    return flags


def frozen_by_leaf(module: Node) -> Flags:
    """The flags of a frozen module that has been given a part that is not frozen."""
    sites = walk(module)
    own = [site.local_path for site in sites if site.owner is sites[0] and site.role in _LEAF_LIKE]
    return flags_of(module)._replace(
        frozen=False, frozen_leaves=frozenset(own), freezes=_history_to_keep(module)
    )


def _history(module: Node) -> History:
    flags = flags_of(module)
    return flags.freezes or History(flags.frozen, flags.frozen_leaves, ())


def _history_to_keep(module: Node) -> History | None:
    return _history(module) if flags_of(module).freezes or _may_add_children(module) else None


def _may_add_children(module: Node) -> bool:
    cls = type(module)
    # Built-in layers add none, so theirs is a treedef and a pickle without selectors.
    if not is_unfinished(module) or cls.__module__.startswith("treemod."):
        return False
    schema = schema_of(cls)
    return schema.may_grow or any(schema.kinds[name] is None for name in waiting_fields(module))


def inherited_history(new: Site, maker: Site) -> History | None:
    """The history of a module that `maker` creates in `init`: its own, and then the maker's."""
    above = flags_of(maker.value).freezes
    if above is None:
        return None if flags_of(maker.value).frozen else flags_of(new.value).freezes
    own = History(True, frozenset(), ()) if above.frozen else _history(new.value)
    step = relative(new.path, maker.path)
    calls = [Freeze(seen_from(s, new, maker), to, join(path, step)) for s, to, path in above.calls]
    return own._replace(calls=(*own.calls, *calls))


def with_freezes_replayed(model: N) -> N:
    """The model as if `init` had come before each `freeze` and `unfreeze`."""
    if not any(flags_of(module).freezes for module in modules_in(model)):
        return model
    sites = walk(model)
    flags: dict[Site, Flags] = {}
    partly_frozen: set[Site | None] = set()  # modules with a child that is not frozen whole
    for site in reversed(sites):
        if site.role is Role.MODULE:
            flags[site] = _replayed(site.value)
            if flags[site].frozen and site in partly_frozen:
                flags[site] = frozen_by_leaf(with_flags(site.value, flags[site]))
            if not flags[site].frozen:
                partly_frozen.add(site.owner)
    return rebuild(sites, flags=flags)


def _replayed(module: Any) -> Flags:
    """One module's own flags. It keeps its history only if a later `init` may need that."""
    flags = flags_of(module)
    if (history := flags.freezes) is None:
        return flags
    flags = flags._replace(frozen=history.frozen, frozen_leaves=history.frozen_leaves)
    for selector, frozen, path in history.calls:
        sites = walk_from(Site(path, with_flags(module, flags)))
        flags = _flags_after(sites, select_any(selector, sites), frozen).get(sites[0], flags)
    is_needed = _may_add_children(module) or waiting_fields(module)
    return flags if is_needed else flags._replace(freezes=None)
