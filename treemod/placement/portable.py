"""Carry a declared device through pickle, which cannot store devices."""

import warnings
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from treemod.core.paths import Role, rebuild, walk
from treemod.core.pickling import Rebuilt, from_records, to_records
from treemod.core.storage import Node
from treemod.placement.declared import declared_device
from treemod.placement.moving import put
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
        return Rebuilt(on_mesh, NamedSharding, _portable(device.mesh), device.spec)
    if isinstance(device, Plan):
        return Rebuilt(on_mesh, Plan, _portable(device.mesh), device.rules, device.meta)
    if isinstance(device, Mesh):
        devices = [_portable(each) for each in device.devices.flat]
        return Rebuilt(find_mesh, devices, device.axis_sizes, device.axis_names, device.axis_types)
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


def find_mesh(devices: list[Any], shape: Any, names: Any, axis_types: Any) -> Mesh | None:
    return None if None in devices else Mesh(np.reshape(devices, shape), names, axis_types)


def on_mesh(cls: type, mesh: Mesh | None, *args: Any) -> Any:
    return None if mesh is None else cls(mesh, *args)
