"""Freeze and unfreeze, by leaf."""

from collections.abc import Container, Sequence
from typing import Any, TypeVar

from treemod.core.fields import schema_of
from treemod.core.paths import Role, Site, join, modules_by_path, rebuild, walk
from treemod.core.spec import Flags
from treemod.core.storage import (
    Node,
    flags_of,
    is_unfinished,
    map_flags,
    modules_in,
    set_flags,
    waiting_fields,
    with_flags,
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
    if any(_may_add_children(site.value) for site in sites if site.role is Role.MODULE):
        flags = flags_of(tree)
        set_flags(tree, flags._replace(later_freezes=(*flags.later_freezes, (selector, frozen))))
    return tree


def _may_add_children(module: Node) -> bool:
    cls = type(module)
    if not is_unfinished(module) or cls.__module__.startswith("treemod."):
        return False
    schema = schema_of(cls)
    return schema.may_grow or any(schema.kinds[name] is None for name in waiting_fields(module))


def freeze_new_children(before: Node, model: N) -> N:
    """Repeat each earlier `freeze` and `unfreeze` on the modules that `init` has added."""
    if not any(flags_of(module).later_freezes for module in modules_in(model)):
        return model
    existing = modules_by_path(before)
    for path, module in reversed(modules_by_path(model).items()):  # children were frozen first
        if flags_of(module).later_freezes:
            sites = walk(model)
            site = next(site for site in sites if site.path == path)
            model = rebuild(sites, {site: _refrozen(site, existing)})
    return model


def _refrozen(start: Site, existing: Container[str]) -> Node:
    module = start.value
    for selector, frozen in flags_of(module).later_freezes:
        sites = walk(module)
        owners = {s: s if s.role is Role.MODULE else s.owner for s in select_any(selector, sites)}
        new = {
            s
            for s, owner in owners.items()
            if owner and join(start.path, owner.path) not in existing
        }
        module = _with_frozen(sites, new, frozen)
    if any(map(_may_add_children, modules_in(module))):
        return module
    return with_flags(module, flags_of(module)._replace(later_freezes=()))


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
