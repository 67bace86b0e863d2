"""Edits that keep a tree's structure: filter, merge, map and copy."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from treemod.core.kinds import is_kind
from treemod.core.paths import Role, Site, leaf_sites, rebuild, walk
from treemod.core.recipe import Initializer
from treemod.core.selectors import Selector, select
from treemod.core.storage import ARRAYS, make, map_modules
from treemod.core.vocabulary import Nothing
from treemod.core.wording import listing, nearest

T = TypeVar("T")

NOTHING = Nothing()


def _selected_leaves(sites: list[Site], selectors: Sequence[Selector]) -> list[Site]:
    chosen = select(selectors, sites) if selectors else None
    return [s for s in sites if s.role is Role.LEAF and (chosen is None or s in chosen)]


def keep(
    tree: T, selectors: Sequence[Selector] = (), wanted: Callable[[Site], bool] = lambda _: True
) -> T:
    """Put `Nothing` in place of each leaf, unless it is selected and `wanted`."""
    sites = walk(tree)
    kept = set(filter(wanted, _selected_leaves(sites, selectors)))
    return rebuild(sites, {s: NOTHING for s in sites if s.role is Role.LEAF and s not in kept})


def keep_kind(tree: T, selectors: Sequence[Selector], kind: type) -> T:
    return keep(tree, selectors, lambda site: is_kind(site.kind, kind))


def map_leaves(tree: T, f: Callable[[Any], Any], selectors: Sequence[Selector]) -> T:
    sites = walk(tree)
    leaves = [s for s in _selected_leaves(sites, selectors) if type(s.value) is not Initializer]
    return rebuild(sites, {site: f(site.value) for site in leaves})


def merge(tree: T, others: Sequence[Any]) -> T:
    """`tree`, with each leaf taken from the last of `others` that has its path."""
    sites = walk(tree)
    places = {site.path: site for site in sites if site.role in (Role.LEAF, Role.HOLE)}
    values: dict[Site, Any] = {}
    for other in others:
        leaves = leaf_sites(other)
        if strays := [leaf.path for leaf in leaves if leaf.path not in places]:
            waiting = any(site.role is Role.UNSET and site.path in strays for site in sites)
            hint = " Call `init(key, inputs)` first." if waiting else nearest(strays[0], places)
            raise ValueError(
                f"Cannot merge into {type(tree).__name__}: it has no leaf at "
                f"{listing(map(repr, strays))}.{hint} To leave paths out, `filter` the other first."
            )
        for leaf in leaves:
            site = places[leaf.path]
            check_shape(site.path, values.get(site, site.value), leaf.value)
            values[site] = leaf.value
    return rebuild(sites, values)


def check_shape(path: str, old: Any, new: Any) -> None:
    """Refuse to put an array where one of another shape was."""
    shapes = [v.shape if isinstance(v, (*ARRAYS, Initializer)) else None for v in (old, new)]
    if None not in shapes and shapes[0] != shapes[1]:
        raise ValueError(
            f"{path!r} has shape {shapes[0]}, and cannot take a value of shape {shapes[1]}. To "
            "change a layer's size, swap the whole layer: `model.at[layer_path].set(new_layer)`."
        )


def copy(tree: T) -> T:
    """Distinct modules with their own buffers, and the same static values."""

    def own(leaf: Any) -> Any:
        if isinstance(leaf, jax.core.Tracer):
            return jnp.copy(leaf)
        return jax.device_put(leaf, may_alias=False) if isinstance(leaf, jax.Array) else leaf

    return jax.tree.map(own, tree)


def clone(tree: T) -> T:
    """Distinct modules that share the original's buffers."""
    return map_modules(make, tree)
