"""Carry a declared device through pickle, which cannot store devices.

Pickles call `restore_module` and the `find_` functions by name, with plain data. So their names,
their arguments and this file's place are a saved format, and must not change.
"""

import warnings
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from treemod.core.paths import Role, rebuild, walk
from treemod.core.storage import Node
from treemod.placement.declared import declared_device
from treemod.placement.moving import put
from treemod.placement.pickling import Rebuilt, from_records, to_records
from treemod.placement.sharding import Plan


def reduce_module(module: Node) -> tuple[Any, ...]:
    made: dict[Any, Any] = {}  # one object for each device, which pickle then writes once
    return restore_module, (to_records(module, lambda d: made.setdefault(d, _portable(d))),)


def restore_module(records: list[tuple[Any, ...]]) -> Any:
    """The module, with its arrays back on their declared devices."""
    sites = walk(from_records(records))
    leaves = [s for s in sites if s.role is Role.LEAF and isinstance(s.value, jax.Array)]
    placed = put(leaves, [s.value for s in leaves], list(map(declared_device, leaves)))
    return rebuild(sites, dict(zip(leaves, placed, strict=True)))


def _portable(device: Any) -> Any:
    if isinstance(device, jax.Device):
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


def find_device(platform: str, number: int) -> Any:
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


def find_mesh(devices: list[Any] | None, shape: Any, names: Any, types: list[str]) -> Any:
    axis_types = tuple(AxisType[name] for name in types)
    if devices is None:
        return AbstractMesh(shape, names, axis_types)
    return None if None in devices else Mesh(np.reshape(devices, shape), names, axis_types)


def find_sharding(mesh: Any, spec: tuple[Any, ...], memory: str | None) -> NamedSharding | None:
    return None if mesh is None else NamedSharding(mesh, PartitionSpec(*spec), memory_kind=memory)


def find_plan(mesh: Any, rules: Any, meta: bool) -> Plan | None:
    if rules is not None:
        rules = tuple((selector, PartitionSpec(*spec)) for selector, spec in rules)
    return None if mesh is None else Plan(mesh, rules, meta)
