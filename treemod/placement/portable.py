"""Carry a declared device through pickle, which cannot store devices.

Pickles call `restore_module` and the `find_` functions by name, with plain data. So their names,
their arguments and this file's place are a saved format, and must not change.

A device, or a mesh within one host, stands for its like on whichever host opens the pickle. It is
written as the first host's, whose numbers are those of a lone process.
"""

import warnings
from collections.abc import Hashable, Sequence

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from treemod.core.paths import Role, leaf_sites, rebuild, walk
from treemod.core.storage import Node
from treemod.edit.selectors import Selector
from treemod.placement.declared import declared_device
from treemod.placement.devices import Device, device_name
from treemod.placement.moving import put
from treemod.placement.pickling import Rebuilt, Record, from_records, to_records
from treemod.placement.sharding import Plan
from treemod.placement.transfers import require_whole

_Entries = tuple[Hashable, ...]  # a `PartitionSpec` as plain data


def reduce_module(module: Node) -> tuple[object, ...]:
    for site in leaf_sites(module):
        require_whole(site.value, "pickle", site.path)
    made: dict[object, object] = {}  # one object for each device, which pickle then writes once
    return restore_module, (to_records(module, lambda d: made.setdefault(d, _portable(d))),)


def restore_module(records: list[Record]) -> Node:
    """The module, with its arrays back on their declared devices."""
    sites = walk(from_records(list(map(_with_local_device, records))))
    leaves = [s for s in sites if s.role is Role.LEAF and isinstance(s.value, jax.Array)]
    devices = [declared_device(site) for site in leaves]
    # One host may open a pickle alone, so it cannot wait to compare with the others.
    placed = put(leaves, [site.value for site in leaves], devices, compare=False)
    return rebuild(sites, dict(zip(leaves, placed, strict=True)))


def _with_local_device(record: Record) -> Record:
    def local(value: object) -> object:
        return (_found_here([value]) or [None])[0] if isinstance(value, Device) else value

    match record:
        case "value", value, count:
            return "value", local(value), count
        case "module", (*layout, settings), count:
            return "module", (*layout, {name: local(x) for name, x in settings.items()}), count
    return record


def _found_here(devices: Sequence[Device]) -> Sequence[Device] | None:
    """This host's devices in place of another's. None if it would hold no part of an array."""
    devices = _like_on(jax.process_index(), devices)
    if any(device.process_index == jax.process_index() for device in devices):
        return devices
    return _warn_of_absent(device_name(devices[0]))


def _like_on(host: int, devices: Sequence[Device]) -> Sequence[Device]:
    """The devices of `host` with the same indices, if these are of one host and it has them all."""
    home, platform = devices[0].process_index, devices[0].platform
    theirs, ours = (jax.local_devices(each, backend=platform) for each in (home, host))
    like = dict(zip(theirs, ours, strict=False))
    return [like[device] for device in devices] if like.keys() >= set(devices) else devices


def _portable_devices(devices: Sequence[Device]) -> list[Rebuilt]:
    return [Rebuilt(find_device, device.platform, device.id) for device in _like_on(0, devices)]


def _portable(device: object) -> object:
    if isinstance(device, Device):
        return _portable_devices([device])[0]
    if isinstance(device, NamedSharding):
        memory = None if device.memory_kind == "device" else device.memory_kind
        return Rebuilt(find_sharding, _portable(device.mesh), tuple(device.spec), memory)
    if isinstance(device, Plan):
        rules = device.rules and [(selector, tuple(spec)) for selector, spec in device.rules]
        return Rebuilt(find_plan, _portable(device.mesh), rules, device.meta)
    if isinstance(device, Mesh | AbstractMesh):
        devices = _portable_devices(list(device.devices.flat)) if isinstance(device, Mesh) else None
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
    present = [device for device in devices if device is not None]
    found = _found_here(present) if present == devices else None
    return None if found is None else Mesh(np.array(found).reshape(shape), names, axis_types)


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
