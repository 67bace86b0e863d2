"""Edits that change only a tree's leaves: filter, map, merge, copy, and drop or fill aliases."""

import collections
import itertools
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from treemod.core import Nothing
from treemod.core.arrays import can_hold, is_array, is_tracer, is_typed_key
from treemod.core.kinds import Initializer, is_kind
from treemod.core.paths import (
    Role,
    Site,
    join,
    leaves_by_path,
    lineage,
    may_come,
    module_sites,
    rebuild,
    swap_children,
    walk,
)
from treemod.core.spec import Flags
from treemod.core.storage import Node, flags_of, make, map_flags, map_modules, set_flags
from treemod.core.wording import brief, listing, nearest
from treemod.define.values import as_jax_array
from treemod.edit.selectors import Selector, select

T = TypeVar("T")

NOTHING = Nothing()


def keep(
    tree: T, selectors: Sequence[Selector] = (), wanted: Callable[[Site], bool] = lambda _: True
) -> T:
    """Put `Nothing` in place of each leaf, unless it is selected and `wanted`."""
    sites, leaf = walk(tree), Role.LEAF
    kept = {site for site in _selected(sites, selectors) if site.role is leaf and wanted(site)}
    return rebuild(sites, {s: NOTHING for s in sites if s.role is leaf and s not in kept})


def keep_kind(tree: T, selectors: Sequence[Selector], kind: type) -> T:
    """Put `Nothing` in place of each leaf, unless it is selected and of this kind."""
    return keep(tree, selectors, lambda site: is_kind(site.kind, kind))


def _selected(sites: list[Site], selectors: Sequence[Selector]) -> list[Site]:
    if not selectors:
        return sites
    chosen = select(selectors, sites)
    return [site for site in sites if site in chosen]


def map_leaves(tree: T, f: Callable[[Any], Any], selectors: Sequence[Selector]) -> T:
    """Put `f(leaf)` in place of each selected leaf, but not of an `Initializer`."""
    sites = walk(tree)
    selected = _selected(sites, selectors)
    leaves = [s for s in selected if s.role is Role.LEAF and type(s.value) is not Initializer]
    if selectors and not leaves:
        refuse_unmade([s for s in selected if s.role in (Role.LEAF, Role.UNSET)])
    return rebuild(sites, {site: f(site.value) for site in leaves}, swap=_swap_checked)


def _swap_checked(site: Site, changes: dict[Any, Any]) -> Any:
    """A parent with new children. A class can refuse them by defining `_check_edit`."""
    if (check := getattr(type(site.value), "_check_edit", None)) is not None:
        check(site.value, changes, site.path)
    return swap_children(site.value, changes)


def refuse_unmade(sites: Sequence[Site]) -> None:
    """Refuse an edit to leaves that don't exist yet, since `init` would not repeat it."""
    if sites:
        paths = listing(repr(site.path) for site in sites)
        raise ValueError(f"`init(key, inputs)` has yet to create {paths}. Call it first.")


def merge(tree: T, others: Sequence[Any]) -> T:
    """`tree`, with each leaf taken from the last of `others` that has its path."""
    sites = walk(tree)
    places = {site.path: site for site in sites if site.role in (Role.LEAF, Role.HOLE)}
    values: dict[Site, Any] = {}
    for other in others:
        if not isinstance(other, Node | Mapping):
            raise TypeError(f"`merge` takes modules, or dicts by path, not {brief(other)}.")
        leaves = leaves_by_path(other)
        _check_paths(sites, places, leaves)
        is_dict = not isinstance(other, Node)  # a module's leaves may be anything, such as labels
        for path, leaf in leaves.items():
            site = places[path]
            if is_dict or is_array(leaf) or type(leaf) is Initializer:
                check_shape(path, values.get(site, site.value), leaf)
            if is_dict:
                _refuse_foreign_array(path, leaf)
                leaf = (
                    as_jax_array(leaf) if type(leaf) is np.ndarray else like_array(site.value, leaf)
                )
            values[site] = leaf
    return rebuild(sites, values, _pass_on_loss_stamps(sites, others), _swap_checked)


def _pass_on_loss_stamps(sites: list[Site], others: Sequence[Any]) -> dict[Site, Flags]:
    """New flags that give the merged modules the stamp of `tm.grad`'s argument, if it is merged.

    In `tm.grad(lambda weights: loss(model.merge(weights)))`, the merged model is the one that is
    being trained. With the stamp, `run/dropped.py` notices if the loss drops its new state.
    """
    flags: dict[Site, Flags] = {}
    for other in others:
        stamp = flags_of(other).stamp if isinstance(other, Node) else None
        if stamp is None or stamp.made_by != "part":
            continue
        for site in sites:
            if site.role is Role.MODULE and (old := flags_of(site.value)).stamp is None:
                flags[site] = old._replace(stamp=stamp._replace(path=join(stamp.path, site.path)))
    return flags


def _check_paths(sites: list[Site], places: dict[str, Site], leaves: dict[str, Any]) -> None:
    unknown = [path for path in leaves if path not in places]
    if not unknown:
        return
    waiting = any(site.role is Role.UNSET and site.path in leaves for site in sites)
    hint = " Call `init(key, inputs)` first." if waiting else nearest(unknown[0], places)
    raise ValueError(
        f"Cannot merge into {type(sites[0].value).__name__}: it has no leaf at "
        f"{listing(map(repr, unknown))}.{hint} To leave paths out, `filter` the other first."
    )


def _refuse_foreign_array(path: str, leaf: Any) -> None:
    """Refuse an array such as PyTorch's, which JAX would take as a leaf and fail on in a call."""
    is_usable = is_array(leaf) or isinstance(leaf, np.generic) or hasattr(leaf, "__jax_array__")
    if hasattr(leaf, "__array__") and not is_usable:
        raise TypeError(
            f"Cannot merge {path!r}: a {type(leaf).__name__} is not a JAX or NumPy array. Convert "
            "it with `numpy.asarray`. For PyTorch's weights, whose layouts differ, use "
            "`tm.load(model, state_dict, **tm.from_torch(model))`."
        )


def _shape(leaf: Any) -> tuple[int, ...] | None:
    if is_array(leaf) or type(leaf) is Initializer:
        return leaf.shape
    return () if isinstance(leaf, numbers.Number) else None


def like_array(old: Any, new: Any) -> Any:
    """`new` with the dtype and device of the array `old`, if it is weakly typed; else as it is.

    A Python number is weakly typed. Stored as it is, it would make a jitted step compile again.
    """
    is_weak = type(new) in (bool, int, float, complex) or getattr(new, "weak_type", False)
    if (
        not is_weak
        or not isinstance(old, jax.Array)
        or old.shape != jnp.shape(new)
        or old.weak_type
    ):
        return new
    if type(new) is jax.ShapeDtypeStruct or not can_hold(old.dtype, jnp.result_type(new)):
        return new
    array = jnp.asarray(new, old.dtype)
    return array if is_tracer(old) or not old.committed else jax.device_put(array, old.sharding)


def check_shape(path: str, old: Any, new: Any) -> None:
    """Refuse to put an array where one of another shape was."""
    shapes = _shape(old), _shape(new)
    if shapes[0] != shapes[1] and None not in shapes and not isinstance(old, numbers.Number):
        raise ValueError(
            f"{path!r} has shape {shapes[0]}, and cannot take a value of shape {shapes[1]}. To "
            "change a layer's size, swap the whole layer: `model.at[layer_path].set(new_layer)`."
        )


def copy(tree: T) -> T:
    """Distinct modules with their own buffers, and the same static values."""
    leaves, treedef = jax.tree.flatten(tree)
    concrete = {}
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, jax.core.Tracer):
            leaves[index] = jnp.copy(leaf)
        elif isinstance(leaf, np.ndarray):
            leaves[index] = leaf.copy()
        elif isinstance(leaf, jax.Array) and not leaf.is_fully_addressable and is_typed_key(leaf):
            data = copy(jax.random.key_data(leaf))  # `device_put` refuses a key that hosts share
            leaves[index] = jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
        elif isinstance(leaf, jax.Array):
            concrete[index] = leaf
    # Left to itself, `device_put` would move a typed key to the default device.
    places = {index: leaf.sharding if leaf.committed else None for index, leaf in concrete.items()}
    for index, leaf in jax.device_put(concrete, places, may_alias=False).items():
        leaves[index] = leaf
    return map_flags(_mark_as_copy, treedef.unflatten(leaves))


def _mark_as_copy(flags: Flags) -> Flags:
    """Say in a stamp that its module is a copy, whose new state the user may drop."""
    return flags._replace(stamp=flags.stamp._replace(made_by="copy")) if flags.stamp else flags


def clone(tree: T) -> T:
    """Distinct modules that share the original's buffers."""
    return map_modules(make, tree)


def clone_with_flags(tree: T, f: Callable[[Flags, str], Flags]) -> T:
    """A clone in which each module has the flags `f(its flags, its path)`."""
    private = clone(tree)
    for site in module_sites(Site("", private)):
        set_flags(site.value, f(flags_of(site.value), site.path))
    return private


# Tied weights.
#
# A tied weight is stored once, at its source. Its other paths are aliases, which hold `Nothing`
# except during a call. `sources` maps the path of each alias to that of its source.


def tied_sites(sites: list[Site], sources: Mapping[str, str]) -> list[tuple[Site, Site]]:
    """Each alias's site, paired with its source's. Tied layers give a pair for each weight."""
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
    """The ties of `old`, with their paths updated for `new`, which is an edit of it.

    A wrapper that is added or removed moves a leaf: LoRA takes `head.kernel` to `head.base.kernel`.
    A tie stays as it was written unless every leaf in it is found again and some have moved.
    """
    before = {site.path: site for site in walk(old)}
    beneath = collections.defaultdict(list)  # the sites at or beneath each alias
    for site in before.values():
        for alias in filter(sources.__contains__, lineage(site.path)):
            beneath[alias].append(site)
    find = _leaf_finder(new, before)
    ties: dict[str, str] = {}
    for alias, source in sources.items():
        tie = {alias: source}
        pairs = [(site, site.source_in(tie)) for site in beneath[alias]]
        moved = [(find(a), find(before.get(s))) for a, s in pairs if s]
        found = [(a, s) for a, s in moved if a and s]
        if len(found) == len(moved) and any(a.source_in(tie) != s.path for a, s in found):
            tie = {a.path: s.path for a, s in found}
        ties |= tie
    return ties


def _leaf_finder(new: Any, before: Mapping[str, Site]) -> Callable[[Site | None], Site | None]:
    """A function that finds a leaf of `before` in `new`.

    That is the leaf at the same path, or else the same value at a path with more or fewer levels.
    """
    leaves = {site.path: site for site in walk(new) if _is_leaf(site)}
    longer = collections.defaultdict(list)  # for each path that is gone, those with more levels
    if gone := {path for path, site in before.items() if _is_leaf(site) and path not in leaves}:
        for path in leaves:
            for short in _shortened(path) & gone:
                longer[short].append(path)

    def find(old: Site | None) -> Site | None:
        if old is None or old.path in leaves:
            return old and leaves[old.path]
        near = [leaves[p] for p in (*longer[old.path], *_shortened(old.path)) if p in leaves]
        found = [
            site
            for site in near
            if (site.value is old.value or site.role is old.role is Role.HOLE)
            and site.key == old.key
        ]
        return found[0] if len(found) == 1 else None

    return find


def _shortened(path: str) -> set[str]:
    """The paths that are left when a run of parts before the last is taken out of this one."""
    parts = path.split(".")
    cuts = itertools.combinations(range(len(parts)), 2)
    return {".".join(parts[:start] + parts[stop:]) for start, stop in cuts}
