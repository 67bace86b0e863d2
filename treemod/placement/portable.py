"""Carry a declared device through pickle, which cannot store devices.

Pickles call `restore_module` and the `find_` functions by name, with plain data. So their names,
their arguments and this file's place are a saved format, and must not change.
"""

import dataclasses
import functools
import warnings
from collections.abc import Hashable, Sequence

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from treemod.checks.values import mark_holders
from treemod.core.paths import Role, leaf_sites, rebuild, walk
from treemod.core.storage import Node, map_flags
from treemod.edit.selectors import Selector
from treemod.placement.declared import Declared, declared_device
from treemod.placement.devices import Device, device_name
from treemod.placement.moving import put
from treemod.placement.pickling import Rebuilt, Record, from_records, to_records
from treemod.placement.sharding import Partitioning
from treemod.placement.transfers import require_whole

_Entries = tuple[Hashable, ...]  # a `PartitionSpec` as plain data


def reduce_module(module: Node) -> tuple[object, ...]:
    if jax.process_count() > 1:
        for site in leaf_sites(module):
            require_whole(site.value, "pickle", site.path)
    made: dict[object, object] = {}  # one object for each device, which pickle then writes once
    return restore_module, (to_records(module, lambda d: made.setdefault(d, _portable(d))),)


def restore_module(records: list[Record]) -> Node:
    """The module, with its arrays back on their declared devices."""
    module = from_records(records)
    mark_holders(module)
    sites = walk(module if jax.process_count() == 1 else _declared_on_this_host(module))
    leaves = [s for s in sites if s.role is Role.LEAF and isinstance(s.value, jax.Array)]
    devices: list[Declared | None] = [declared_device(site) for site in leaves]
    # One host may open a pickle alone, so it cannot wait to compare with the others.
    placed = put(leaves, [site.value for site in leaves], devices, compare=False)
    return rebuild(sites, dict(zip(leaves, placed, strict=True)))


def _declared_on_this_host(module: Node) -> Node:
    """The module, with this host's devices in place of another's, where it could hold nothing."""

    @functools.cache
    def local(declared: Declared | None) -> Declared | None:
        if isinstance(declared, Device):
            devices = _local_devices([declared])
            return None if devices is None else devices[0]
        if not isinstance(declared, Partitioning | NamedSharding) or not isinstance(
            declared.mesh, Mesh
        ):
            return declared
        old = declared.mesh
        if (devices := _local_devices(list(old.devices.flat))) is None:
            return None
        mesh = Mesh(np.array(devices).reshape(old.axis_sizes), old.axis_names, old.axis_types)
        if isinstance(declared, Partitioning):
            return dataclasses.replace(declared, mesh=mesh)
        return declared.update(mesh=mesh)

    def local_shape(leaf: object) -> object:
        if not isinstance(leaf, jax.ShapeDtypeStruct) or leaf.sharding is None:
            return leaf
        return leaf.update(sharding=local(leaf.sharding))

    module = map_flags(lambda flags: flags._replace(device=local(flags.device)), module)
    return jax.tree.map(local_shape, module)


def _local_devices(devices: list[Device]) -> list[Device] | None:
    """`devices` if one is this host's; else this host's with the same indices, if it has them."""
    if any(device.process_index == jax.process_index() for device in devices):
        return devices
    host, platform = devices[0].process_index, devices[0].platform
    theirs, ours = jax.local_devices(host, platform), jax.local_devices(backend=platform)
    twins = dict(zip(theirs, ours, strict=False))
    if absent := [device for device in devices if device not in twins]:
        return _warn_of_absent(device_name(absent[0]))
    return [twins[device] for device in devices]


def _portable(device: object) -> object:
    if isinstance(device, Device):
        return Rebuilt(find_device, device.platform, device.id)
    if isinstance(device, NamedSharding):
        memory = None if device.memory_kind == "device" else device.memory_kind
        return Rebuilt(find_sharding, _portable(device.mesh), tuple(device.spec), memory)
    if isinstance(device, Partitioning):
        rules = device.rules and [(selector, tuple(spec)) for selector, spec in device.rules]
        return Rebuilt(find_plan, _portable(device.mesh), rules, device.meta)
    if isinstance(device, Mesh | AbstractMesh):
        devices = list(map(_portable, device.devices.flat)) if isinstance(device, Mesh) else None
        types = [axis_type.name for axis_type in device.axis_types]
        return Rebuilt(find_mesh, devices, device.axis_sizes, device.axis_names, types)
    return device


def find_device(platform: str, number: int) -> Device | None:
    try:
        return next(device for device in jax.devices(platform) if device.id == number)
    except (RuntimeError, StopIteration):
        return _warn_of_absent(f"{platform}:{number}")


def _warn_of_absent(name: str) -> None:
    # Refusing would leave no way to reach the weights on this machine.
    warnings.warn(
        f"The model was pickled on {name}, which is absent, so it is on the default device. Move "
        "it with `.to(...)`.",
        stacklevel=3,
    )


def find_mesh(
    devices: list[Device | None] | None,
    shape: tuple[int, ...],
    names: tuple[str, ...],
    types: list[str],
) -> Mesh | AbstractMesh | None:
    axis_types = tuple(AxisType[name] for name in types)
    if devices is None:
        return AbstractMesh(shape, names, axis_types)
    return None if None in devices else Mesh(np.array(devices).reshape(shape), names, axis_types)


def find_sharding(
    mesh: Mesh | AbstractMesh | None, spec: _Entries, memory: str | None
) -> NamedSharding | None:
    return None if mesh is None else NamedSharding(mesh, PartitionSpec(*spec), memory_kind=memory)


def find_plan(
    mesh: Mesh | AbstractMesh | None, rules: Sequence[tuple[Selector, _Entries]] | None, meta: bool
) -> Partitioning | None:
    if mesh is None:
        return None
    if rules is None:
        return Partitioning(mesh, None, meta)
    return Partitioning(
        mesh, tuple((selector, PartitionSpec(*spec)) for selector, spec in rules), meta
    )
