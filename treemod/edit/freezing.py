"""Freeze and unfreeze, by leaf.

A selector cannot see what `init` has yet to create. So a module that may still gain children keeps
a `History` of the calls, each new child gets a copy of it, and `init` ends by replaying them all.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

from treemod.core.fields import schema_of
from treemod.core.kinds import Parameter, is_kind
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
from treemod.core.wording import warn
from treemod.edit.leaves import refuse_unmade
from treemod.edit.selectors import Match, Selector, any_of, beneath, match, select, select_any

N = TypeVar("N", bound=Node)

_LEAF_LIKE = (Role.LEAF, Role.HOLE, Role.UNSET)


def set_frozen(tree: N, selectors: Sequence[Selector], frozen: bool) -> N:
    if not selectors:
        whole = {"frozen": frozen, "frozen_leaves": frozenset(), "freeze_history": None}
        return map_flags(lambda flags: flags._replace(**whole), tree)
    sites, selector = walk(tree), any_of(selectors)
    chosen = select(selectors, sites)
    # Refuse a predicate that needs the value of an unset field, since `init` will not ask it again.
    unset = (site for site in sites if site.role is Role.UNSET)
    refuse_unmade([site for site in unset if match(selector, site) is Match.SILENT])
    _warn_if_only_aliases([site for site in sites if site in chosen])
    leaves = _own_leaves(sites)
    flags = _flags_after(sites, leaves, chosen, frozen)
    for site in leaves:
        if _keeps_history(site.value):
            answers = tuple((leaf.local_path, leaf in chosen) for leaf in leaves[site])
            seen = beneath(selector, _classes_above(site))  # pyright: ignore[reportArgumentType]
            call = Freeze(seen, frozen, site.path, answers)
            old = _history(site.value)
            history = old._replace(calls=(*old.calls, call))
            flags[site] = flags.get(site, flags_of(site.value))._replace(freeze_history=history)
    return rebuild(sites, flags=flags)


def _warn_if_only_aliases(chosen: list[Site]) -> None:
    weights = [site for site in chosen if site.role in _LEAF_LIKE and is_kind(site.kind, Parameter)]
    if weights and all(site.source for site in weights):
        warn(
            f"The selected weights are all aliases, such as {weights[0].path!r}, and are frozen "
            f"only if their sources are. Select those too, such as {weights[0].source!r}."
        )


def _own_leaves(sites: list[Site]) -> dict[Site, list[Site]]:
    """Each module, parents first, with the leaves that are not in a child."""
    leaves: dict[Site, list[Site]] = {}
    for site in sites:
        if site.role is Role.MODULE:
            leaves[site] = []
        elif site.role in _LEAF_LIKE and site.owner is not None:
            leaves[site.owner].append(site)
    return leaves


def _flags_after(
    sites: list[Site], modules: dict[Site, list[Site]], chosen: set[Site], frozen: bool
) -> dict[Site, Flags]:
    """The new flags of each module that changes, among these modules with their own leaves."""
    thawing: set[Site | None] = set()  # modules with something unfrozen beneath them
    for site in () if frozen else reversed(sites):
        if site in chosen or site in thawing:
            thawing.add(site.owner)
    flags: dict[Site, Flags] = {}
    for site, leaves in modules.items():
        old = flags_of(site.value)
        whole = frozen if site in chosen else old.frozen and site not in thawing
        own = [] if whole else leaves
        named = [leaf.local_path for leaf in own if (frozen if leaf in chosen else leaf.frozen)]
        if (whole, frozenset(named)) != (old.frozen, old.frozen_leaves):
            flags[site] = old._replace(frozen=whole, frozen_leaves=frozenset(named))
    return flags


def frozen_by_leaf(module: Node) -> Flags:
    """The flags of a frozen module that has been given a part that is not frozen."""
    sites = walk(module)
    own = frozenset(leaf.local_path for leaf in _own_leaves(sites)[sites[0]])
    history = _history(module) if _keeps_history(module) else None
    return flags_of(module)._replace(frozen=False, frozen_leaves=own, freeze_history=history)


def _history(module: Node) -> History:
    """A module's history, or one that starts now."""
    flags = flags_of(module)
    return flags.freeze_history or History(flags.frozen, flags.frozen_leaves, ())


def _keeps_history(module: Node) -> bool:
    return flags_of(module).freeze_history is not None or may_add_children(module)


def _classes_above(site: Site, top: Site | None = None) -> frozenset[type]:
    """The classes of all that holds a site, as far up as `top`."""
    classes: set[type] = set()
    while site is not top and site.parent is not None:
        site = site.parent
        classes.add(type(site.value))
    return frozenset(classes)


def may_add_children(module: Node) -> bool:
    cls = type(module)
    # Built-in layers add none, so theirs is a treedef and a pickle without selectors.
    if not is_unfinished(module) or cls.__module__.startswith("treemod."):
        return False
    schema = schema_of(cls)
    return schema.may_grow or any(schema.kinds[name] is None for name in waiting_fields(module))


def inherited_history(new: Site, maker: Site) -> History | None:
    """The history of a module that `maker` creates in `init`: its own, and then the maker's."""
    flags = flags_of(maker.value)
    # A maker that was frozen whole freezes the new module whole, whatever that was told before.
    if flags.freeze_history is None:
        return None if flags.frozen else flags_of(new.value).freeze_history
    own = History(True, frozenset(), ()) if flags.freeze_history.frozen else _history(new.value)
    step, classes = relative(new.path, maker.path), _classes_above(new, maker)
    calls = [
        Freeze(beneath(call.selector, classes), call.frozen, join(call.path, step))
        for call in flags.freeze_history.calls
    ]
    return own._replace(calls=(*own.calls, *calls))


def with_freezes_replayed(model: N) -> N:
    """The model as if `init` had come before each `freeze` and `unfreeze`."""
    if not any(flags_of(module).freeze_history for module in modules_in(model)):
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
    if (history := flags.freeze_history) is None:
        return flags
    flags = flags._replace(frozen=history.frozen, frozen_leaves=history.frozen_leaves)
    is_needed = may_add_children(module)
    for call in history.calls:
        sites = walk_from(Site(call.path, with_flags(module, flags)))
        root, leaves = sites[0], _own_leaves(sites)[sites[0]]
        chosen, answers = select_any(call.selector, sites), dict(call.answers)
        # A predicate may answer differently now, so a leaf that it saw keeps the old answer.
        for leaf in leaves:
            if leaf.local_path in answers:
                (chosen.add if answers[leaf.local_path] else chosen.discard)(leaf)
            elif leaf.role is Role.UNSET and match(call.selector, leaf) is Match.SILENT:
                is_needed = True
        flags = _flags_after(sites, {root: leaves}, chosen, call.frozen).get(root, flags)
    return flags if is_needed else flags._replace(freeze_history=None)
