"""Carry a declared device through pickle, which cannot store devices.

Pickles call `restore_module` and the `find_` functions by name, with plain data. So their names,
their arguments and this file's place are a saved format, and must not change.
"""

import warnings
from collections.abc import Hashable, Sequence

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from treemod.core.paths import Role, rebuild, walk
from treemod.core.storage import Node
from treemod.edit.selectors import Selector
from treemod.placement.declared import declared_device
from treemod.placement.devices import Device
from treemod.placement.moving import put
from treemod.placement.pickling import Rebuilt, Record, from_records, to_records
from treemod.placement.sharding import Plan

_Entries = tuple[Hashable, ...]  # a `PartitionSpec` as plain data


def reduce_module(module: Node) -> tuple[object, ...]:
    made: dict[object, object] = {}  # one object for each device, which pickle then writes once
    return restore_module, (to_records(module, lambda d: made.setdefault(d, _portable(d))),)


def restore_module(records: list[Record]) -> Node:
    """The module, with its arrays back on their declared devices."""
    sites = walk(from_records(records))
    leaves = [s for s in sites if s.role is Role.LEAF and isinstance(s.value, jax.Array)]
    placed = put(leaves, [s.value for s in leaves], [declared_device(s) for s in leaves])
    return rebuild(sites, dict(zip(leaves, placed, strict=True)))


def _portable(device: object) -> object:
    if isinstance(device, Device):
        return Rebuilt(find_device, device.platform, device.id)
    if isinstance(device, NamedSharding):
        memory = None if device.memory_kind == "device" else device.memory_kind
        return Rebuilt(find_sharding, _portable(device.mesh), tuple(device.spec), memory)
    if isinstance(device, Plan):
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
        # Refusing would leave no way to reach the weights on this machine.
        warnings.warn(
            f"The model was pickled on {platform}:{number}, which is absent, so it is on the "
            "default device. Move it with `.to(...)`.",
            stacklevel=2,
        )
        return None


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
    mesh: Mesh | None, rules: Sequence[tuple[Selector, _Entries]] | None, meta: bool
) -> Plan | None:
    if mesh is None:
        return None
    if rules is None:
        return Plan(mesh, None, meta)
    return Plan(mesh, tuple((selector, PartitionSpec(*spec)) for selector, spec in rules), meta)
