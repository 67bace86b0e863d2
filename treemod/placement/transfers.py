"""Put arrays on devices and read them back, on one host or several."""

import zlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from treemod.core.arrays import is_typed_key
from treemod.core.tracing import is_eager
from treemod.placement.devices import Target, as_sharding

_Checksums = list[tuple[str, int]]  # each with its array's path


def transfer(value: Any, target: Target | None, path: str = "", compare: bool = True) -> Any:
    """One value, as `transfer_all` places it. None is the default device, uncommitted."""
    if target is None or not _has_other_hosts():
        return jax.device_put(value, target)
    return transfer_all([value], [target], [path], compare)[0]


def transfer_all(
    values: Sequence[Any], targets: Sequence[Target], paths: Sequence[str], compare: bool = True
) -> list[Any]:
    """Each value on its target.

    Where hosts share a target, each takes its own parts from its own copy of the value. With
    `compare`, they then exchange a checksum of those copies, so all of them must make this call.
    (`jax.device_put` exchanges the whole values, and refuses keys and committed arrays.)
    """
    if not values or not _has_other_hosts():
        return jax.device_put(list(values), list(targets))
    placed: list[Any] = []
    checksums: dict[Mesh, _Checksums] = {}
    for value, target, path in zip(values, targets, paths, strict=True):
        data, sharding = _data(value), as_sharding(target)
        if _changes_devices(data, sharding):
            require_whole(data, "move", path)
            data = on_host(data)
        if (mesh := shared_mesh(sharding)) and getattr(data, "is_fully_addressable", True):
            if compare:
                checksums.setdefault(mesh, []).append((path, checksum(data)))
            data = _from_own_copy(data, sharding)
        else:
            data = jax.device_put(data, target)
        is_key = is_typed_key(value)
        placed.append(jax.random.wrap_key_data(data, dtype=value.dtype) if is_key else data)
    for mesh, sums in checksums.items():
        _require_same(mesh, sums)
    return placed


def _has_other_hosts() -> bool:
    return jax.process_count() > 1 and is_eager()


def _data(value: Any) -> Any:
    return jax.random.key_data(value) if is_typed_key(value) else value


def shared_mesh(sharding: Sharding) -> Mesh | None:
    """The mesh of a sharding that has devices both on this host and on others."""
    is_shared = not sharding.is_fully_addressable and sharding.addressable_devices
    mesh = getattr(sharding, "mesh", None)
    return mesh if is_shared and isinstance(mesh, Mesh) else None


def _changes_devices(data: Any, target: Sharding) -> bool:
    """Whether an array that hosts share is going to another set of those hosts' devices.

    JAX has no such transfer, so it goes through this host's memory.
    """
    if not isinstance(data, jax.Array) or not shared_mesh(data.sharding):
        return False
    old, new = data.sharding.device_set, target.device_set
    same_hosts = {d.process_index for d in new} <= {d.process_index for d in old}
    return same_hosts and old != new and bool(target.addressable_devices)


def _from_own_copy(data: Any, target: Any) -> jax.Array:
    if jax.typeof(data).weak_type and not getattr(data, "committed", False):
        return _resharded(data, target)  # NumPy has no weak types
    whole = on_host(data)
    return jax.make_array_from_callback(whole.shape, target, whole.__getitem__)


def _resharded(array: Any, target: NamedSharding) -> jax.Array:
    with jax.set_mesh(target.mesh):
        return jax.jit(_identity, out_shardings=target)(array)


def _identity(array: jax.Array) -> jax.Array:
    return array


def checksum(value: Any) -> int:
    whole = on_host(value)
    form = zlib.crc32(f"{whole.dtype}{whole.shape}".encode())
    return zlib.crc32(whole.reshape(-1).view(np.uint8).data, form)


def hosts_agree(mesh: Mesh, number: int) -> bool:
    """Whether every host of a mesh gives the same 32-bit number."""
    split = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    numbers = _from_own_copy(np.full(mesh.size, number, np.uint32), split)
    return bool((on_host(_resharded(numbers, split.update(spec=PartitionSpec()))) == number).all())


def _require_same(mesh: Mesh, sums: _Checksums) -> None:
    if hosts_agree(mesh, checksum(np.array([number for _, number in sums], np.uint32))):
        return
    path = next((path for path, number in sums if not hosts_agree(mesh, number)), "")
    raise ValueError(
        f"Cannot place {_named(path)} on a mesh of several hosts: they hold different values for "
        "it. Use the same seed and the same file on every host. To join each host's own rows into "
        "one batch, use `jax.make_array_from_process_local_data(sharding, rows)`."
    )


def require_whole(value: object, verb: str, path: str) -> None:
    """Refuse an array of which this host lacks a part."""
    if not isinstance(value, jax.Array) or _is_whole_here(value):
        return
    if not value.sharding.addressable_devices:
        fault = f"it is only on other hosts. Let one that holds it {verb} it."
    else:
        fault = (
            "it is split over several hosts. First gather it, on every host: "
            "`model = tm.safe_to(model, jax.NamedSharding(mesh, jax.P()))`. If that would not fit "
            "on a device, save it with Orbax, which takes modules as they are."
        )
    raise ValueError(f"Cannot {verb} {_named(path)}: {fault}")


def _named(path: str) -> str:
    return repr(path) if path else "an array"


def _is_whole_here(array: jax.Array) -> bool:
    if array.is_fully_addressable:
        return True
    parts = array.sharding.devices_indices_map(array.shape)
    here = {str(parts[device]) for device in array.sharding.addressable_devices}
    return here == set(map(str, parts.values()))


def on_host(value: Any) -> np.ndarray[Any, Any]:
    """A value that is whole on this host, in NumPy. A key gives its data."""
    value = _data(value)
    if not isinstance(value, jax.Array):
        return np.asarray(value, order="C")
    if [device.platform for device in value.sharding.device_set] == ["cpu"]:
        return np.asarray(value, order="C")  # a view
    # Avoid `np.asarray(value)`: JAX would cache that host copy for as long as the array lives.
    shards = {str(shard.index): shard for shard in value.addressable_shards}
    if len(shards) == 1:
        return np.asarray(_alias(value.addressable_data(0)), order="C")
    whole = np.empty(value.shape, value.dtype)
    for shard in shards.values():
        whole[shard.index] = _alias(shard.data)
    return whole


def _alias(part: jax.Array) -> jax.Array:
    """Another array on the same buffer, whose host copy is dropped with it."""
    return jax.make_array_from_single_device_arrays(part.shape, part.sharding, [part])
