"""The device and dtype that a module declares, and keeping its arrays and inputs there.

A module's flags hold the device and dtype that were given to its constructor, to `to` or to
`shard`, or to those of a module above it. They say where an array belongs even when it is traced or
does not exist yet.
"""

from collections.abc import Hashable, Iterator
from typing import Any, TypeAlias, TypeVar

import jax
import jax.core
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from treemod.core.arrays import ARRAYS, DType
from treemod.core.kinds import Log, Parameter, State, is_kind
from treemod.core.paths import Role, Site, leaf_sites, rebuild, walk
from treemod.core.spec import Flags
from treemod.core.storage import Draft, Node, flags_of, is_module, leaves_of, storage
from treemod.placement.devices import (
    META,
    MOCK,
    Device,
    Location,
    Target,
    default_device,
    device_name,
    location,
    members,
)
from treemod.placement.dtypes import FLOAT32, follows_casts, is_floating
from treemod.placement.explicit import explicit_spec
from treemod.placement.sharding import Partitioning, axis_names, fitted, rules_root
from treemod.placement.transfers import transfer

T = TypeVar("T")

# What a module's flags can name as its device.
Declared: TypeAlias = Location | Partitioning


def device_of(module: Node) -> Location:
    """`Module.device`: where the parameters are, else the other arrays, else the declared device.

    It reads the arrays, so it follows a `jax.device_put` of the model. For a sharded model it is
    the sharding that all parameters have, or else the replicated one on their mesh.
    """
    for sites in _parameters_then_others(module):
        places: list[Location] = [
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
    """`Module.dtype`: that of the first floating array, parameters first, else the declared one."""
    declared = flags_of(module).dtype
    for sites in _parameters_then_others(module):
        for site in sites:
            # Statistics stay float32 through a cast, so skip them if a dtype was declared.
            if is_floating(site.value) and (declared is None or follows_casts(site.kind)):
                return np.dtype(site.value.dtype)
    return FLOAT32 if declared is None else declared


def _parameters_then_others(module: Node) -> Iterator[list[Site]]:
    """The sites of the parameters, and then those of all arrays. Nothing inside a constructor."""
    if type(storage(module)[1]) is not Draft:
        sites = [site for site in leaf_sites(module) if isinstance(site.value, ARRAYS)]
        yield [site for site in sites if is_kind(site.kind, Parameter)]
        yield sites


def is_meta_device(declared: Declared | None) -> bool:
    return declared.meta if isinstance(declared, Partitioning) else declared == META


def destination(declared: Declared | None, site: Site, shape: tuple[int, ...]) -> Target | None:
    """The device or sharding that a declared device gives a leaf. None for `META` or None."""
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
    """The device that the module which holds a site declares."""
    return flags_of(site.owner.value).device if site.owner else None


def inherited(flags: Flags, parent: Flags) -> Flags:
    """A child's flags, with its parent's device and dtype unless it names its own."""
    if parent.device is not None and not flags.own_device:
        flags = flags._replace(device=parent.device)
    if parent.dtype is not None and not flags.own_dtype:
        flags = flags._replace(dtype=parent.dtype)
    return flags


# Hold arrays to their shardings through a step, so that the step compiles once.


def constrain(value: Any, target: Target | None) -> Any:
    """`value` on a device or sharding: moved if it is concrete, and constrained if it is traced.

    A traced value is left as it is if the target is a single device.
    """
    if not isinstance(value, jax.core.Tracer):
        there = target is None or (getattr(value, "committed", False) and value.sharding == target)
        return value if there else transfer(value, target)
    if not isinstance(target, NamedSharding) or jax.sharding.get_abstract_mesh().manual_axes:
        return value  # inside `shard_map`, a value is one device's part
    # Under `jit`, `device_put` is ignored on `Auto` axes.
    if target.mesh.explicit_axes:
        value = jax.sharding.reshard(value, _only_along(target, target.mesh.explicit_axes))
    if target.mesh.auto_axes:
        value = jax.lax.with_sharding_constraint(value, _only_along(target, target.mesh.auto_axes))
    return value


def _only_along(sharding: NamedSharding, axes: tuple[Hashable, ...]) -> NamedSharding:
    """A sharding without its splits along any mesh axes but these."""
    spec = (tuple(n for n in axis_names(entry) if n in axes) or None for entry in sharding.spec)
    return sharding.update(spec=PartitionSpec(*spec))


def sharded_like(new: Any, old: Any) -> Any:
    """The new value of some state, sharded as the old one. A tracer shows only `Explicit` axes."""
    if not isinstance(old, jax.Array):
        return new
    if not isinstance(old, jax.core.Tracer) and not isinstance(new, jax.core.Tracer):
        return constrain(new, old.sharding) if old.committed else new
    if explicit_spec(new) == explicit_spec(old):
        return new
    mesh = jax.typeof(old if any(explicit_spec(old)) else new).sharding.mesh
    return jax.sharding.reshard(new, NamedSharding(mesh, PartitionSpec(*explicit_spec(old))))


def declared_sharding(site: Site) -> NamedSharding | None:
    """The sharding that `shard` or `to` declared for a leaf, if any.

    It is None in a part that was taken out of a sharded model, whose paths no longer fit the rules.
    """
    device = declared_device(site)
    if (
        isinstance(device, Partitioning | NamedSharding)
        and flags_of(rules_root(site).value).own_device
    ):
        return sharding_for(device, site, jax.numpy.shape(site.value))
    return None


def with_state_sharded(module: T) -> T:
    """A module whose traced state is held to its declared sharding.

    On `Auto` axes a tracer does not show its sharding, and the compiler is free to choose another.
    """
    sites = walk(module)
    return rebuild(
        sites,
        {
            site: constrain(site.value, target)
            for site in sites
            if site.role is Role.LEAF
            and is_kind(site.kind, (State, Log))
            and isinstance(site.value, jax.core.Tracer)
            and (target := declared_sharding(site)) is not None
        },
    )


# Notice a module being called on an input that is on another device.
#
# JAX refuses an input that is committed to another device, and `clash_note` adds to that error.
# It silently copies an "unmoved" input, which was never placed. Only `mock_devices` refuses those.


def clash_note(module: Node, inputs: Any) -> str:
    """A sentence, with a leading space, if JAX would refuse these inputs for their device."""
    clash = device_clash(module, inputs, unmoved_counts=False)
    return f" It is on {clash[0]}, but an input is on {clash[1]}." if clash else ""


def has_unmoved(inputs: Any) -> bool:
    return any(map(_is_unmoved, leaves_of(inputs)))


def device_clash(module: Node, inputs: Any, unmoved_counts: bool) -> tuple[str, str] | None:
    """The names of the devices of a module's own arrays and of an input, if they differ.

    With `unmoved_counts`, an unmoved input clashes with a module on a mocked device.
    """
    children, spec = storage(module)
    own = () if type(spec) is Draft else jax.tree.leaves(children, is_leaf=is_module)
    weight = next((leaf for leaf in own if isinstance(leaf, jax.Array)), None)
    if weight is None:
        return None
    traced = isinstance(weight, jax.core.Tracer)
    home = flags_of(module).device if traced else location(weight)
    if home is None:
        return None
    for leaf in leaves_of(inputs):
        if _is_unmoved(leaf):
            clashes = unmoved_counts and _is_mocked(home)
        elif traced or not isinstance(leaf, jax.Array) or (there := location(leaf)) is None:
            clashes = False  # traced weights have no known device, so skip the check
        else:
            both_placed = leaf.committed and (weight.committed or _is_mocked(there))
            clashes = both_placed and _devices(there) != _devices(home)
        if clashes:
            there = location(leaf)
            return device_name(home), "cpu:0 (in NumPy)" if there is None else device_name(there)
    return None


def _is_unmoved(leaf: object) -> bool:
    """Whether a leaf is data that was never placed. Scalars and keys need no moving."""
    if isinstance(leaf, jax.core.Tracer) or not isinstance(leaf, jax.Array | np.ndarray):
        return False
    if isinstance(leaf, jax.Array) and (leaf.committed or _is_mocked(leaf.sharding)):
        return False
    return leaf.ndim > 0 and (leaf.shape, leaf.dtype) != ((2,), np.uint32)


def _devices(place: Declared) -> set[Device | str]:
    return members(place.replicated if isinstance(place, Partitioning) else place)


def _is_mocked(place: Declared) -> bool:
    mock = MOCK.get()
    return mock is not None and not _devices(place).isdisjoint(mock.devices)
