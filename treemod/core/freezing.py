"""Freeze and unfreeze, by leaf."""

from collections.abc import Sequence
from typing import Any, TypeVar

from treemod.core.edits import refuse_unmade
from treemod.core.paths import Role, Site, rebuild, walk
from treemod.core.selectors import Match, Selector, any_of, match, select
from treemod.core.spec import Flags
from treemod.core.storage import flags_of, map_flags

T = TypeVar("T")

_LEAF_LIKE = (Role.LEAF, Role.HOLE, Role.UNSET)


def set_frozen(tree: T, selectors: Sequence[Selector], frozen: bool) -> T:
    if not selectors:
        return map_flags(lambda f: f._replace(frozen=frozen, frozen_leaves=frozenset()), tree)
    sites = walk(tree)
    chosen = select(selectors, sites)
    # A choice that must wait for a leaf's value cannot be made, and would not be made later.
    anything = any_of(selectors)
    unset = (site for site in sites if site.role is Role.UNSET)
    refuse_unmade([site for site in unset if match(anything, site) is Match.SILENT])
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


def frozen_by_leaf(module: Any) -> Flags:
    """The flags of a frozen module that has been given a part that is not frozen."""
    sites = walk(module)
    own = [site.local_path for site in sites if site.owner is sites[0] and site.role in _LEAF_LIKE]
    return flags_of(module)._replace(frozen=False, frozen_leaves=frozenset(own))
