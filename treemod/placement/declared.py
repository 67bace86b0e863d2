"""Report a module's device and dtype, and find where its declarations send each leaf."""

from collections.abc import Iterator
from typing import TypeAlias

import jax
import jax.core
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from treemod.core.arrays import ARRAYS, DType
from treemod.core.kinds import Parameter, is_kind
from treemod.core.paths import Site, leaf_sites
from treemod.core.spec import Flags
from treemod.core.storage import Draft, Node, flags_of, storage
from treemod.placement.devices import META, Place, Target, default_device, location
from treemod.placement.dtypes import FLOAT32, follows_casts, is_floating
from treemod.placement.sharding import Partitioning, fitted

# What a module's flags can name as its device.
Declared: TypeAlias = Place | Partitioning


def is_meta_device(declared: Declared | None) -> bool:
    return declared.meta if isinstance(declared, Partitioning) else declared == META


def destination(declared: Declared | None, site: Site, shape: tuple[int, ...]) -> Target | None:
    """The device or sharding for a leaf, under a declared device. None if that names none."""
    if isinstance(declared, Partitioning | NamedSharding):
        return sharding_for(declared, site, shape)
    return None if declared == META else declared


def sharding_for(
    declared: Partitioning | NamedSharding, site: Site, shape: tuple[int, ...]
) -> NamedSharding:
    if isinstance(declared, Partitioning):
        return declared.sharding(site, shape)
    return fitted(declared, site, shape)


def declared_device(site: Site) -> Declared | None:
    return flags_of(site.owner.value).device if site.owner else None


def inherited(flags: Flags, parent: Flags) -> Flags:
    """A child's flags, with its parent's device and dtype unless it names its own."""
    if parent.device is not None and not flags.own_device:
        flags = flags._replace(device=parent.device)
    if parent.dtype is not None and not flags.own_dtype:
        flags = flags._replace(dtype=parent.dtype)
    return flags


def _parameters_then_others(module: Node) -> Iterator[list[Site]]:
    if type(storage(module)[1]) is not Draft:
        sites = [site for site in leaf_sites(module) if isinstance(site.value, ARRAYS)]
        yield [site for site in sites if is_kind(site.kind, Parameter)]
        yield sites


def device_of(module: Node) -> Place:
    for sites in _parameters_then_others(module):
        places: list[Place] = [
            place for site in sites if (place := location(site.value)) is not None
        ]
        if any(isinstance(site.value, jax.core.Tracer) for site in sites):
            break
        if not places:
            continue
        if isinstance(places[0], NamedSharding) and any(p != places[0] for p in places):
            return places[0].update(spec=PartitionSpec())
        return places[0]
    declared: Declared | None = flags_of(module).device
    if is_meta_device(declared):
        return META
    if declared is None:
        return default_device()
    return declared.replicated if isinstance(declared, Partitioning) else declared


def dtype_of(module: Node) -> DType:
    declared = flags_of(module).dtype
    for sites in _parameters_then_others(module):
        for site in sites:
            # Statistics stay float32 through a cast, so skip them if a dtype was declared.
            if is_floating(site.value) and (declared is None or follows_casts(site.kind)):
                return np.dtype(site.value.dtype)
    return FLOAT32 if declared is None else declared
