"""Put arrays on devices and read them back, on one host or several.

On one host, a transfer is `jax.device_put`. On several, no weights pass between hosts: each takes
its parts from its own copy of an array. So the copies must be equal, which is checked where it can
be.

| call | who makes it | if hosts hold different values |
|---|---|---|
| `shard`, `to` or `safe_to`, onto a mesh of all hosts | every host | an error, by checksums |
| a sharded `init` or `tm.load` | every host of the mesh | an error on each (see below) |
| a meta or local `init`; `tabulate` | any host, without waiting | nothing is shared |
| `init` under `jit` | every host of the mesh | not noticed |
| unpickling | any host, without waiting | not noticed |
| `tm.save`, pickling, `to("cpu")` | any host that holds every part | it takes its own copy |

`init` compares the hosts' seeds, and `tm.load` their entries for the arrays that they share. A host
holds every part of a replicated model, and of one that is split only within each host.
"""

import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from treemod.core.arrays import is_typed_key
from treemod.core.tracing import is_eager
from treemod.core.wording import listing
from treemod.placement.devices import Device, Target, as_sharding

_HostArray = np.ndarray[Any, Any]


def transfer(value: Any, target: Target | None, path: str = "") -> Any:
    """One value, as `transfer_all` places it. None is the default device, uncommitted."""
    if target is None or not _has_other_hosts():
        return jax.device_put(value, target)
    return transfer_all([value], [target], [path])[0]


def transfer_all(
    values: Sequence[Any], targets: Sequence[Target], paths: Sequence[str], compare: bool = True
) -> list[Any]:
    """Each value on its target. `paths` name the values in errors.

    Where hosts share a target, each takes its own parts from its own copy of the value. With
    `compare`, they then exchange checksums of the values that go to every host, so all must make
    the call. `jax.device_put` would exchange the whole values, and refuses keys and committed
    arrays.
    """
    if not _has_other_hosts():
        return jax.device_put(list(values), list(targets))
    placed: list[Any] = []
    checksums: list[tuple[str, int]] = []
    for value, target, path in zip(values, targets, paths, strict=True):
        data, sharding = _without_key_type(value), as_sharding(target)
        if _goes_through_host(data, sharding):
            require_whole(data, "move", path)
            whole = on_host(data)
            if compare and _is_on_every_host(sharding):
                checksums.append((path, _checksum(whole)))
            data = jax.make_array_from_callback(
                whole.shape, sharding, whole.__getitem__, whole.dtype
            )
        else:
            data = jax.device_put(data, target)
        is_key = is_typed_key(value)
        placed.append(jax.random.wrap_key_data(data, dtype=value.dtype) if is_key else data)
    if checksums:
        _require_same(checksums)
    return placed


def _has_other_hosts() -> bool:
    return jax.process_count() > 1 and is_eager()


def _without_key_type(value: Any) -> Any:
    return jax.random.key_data(value) if is_typed_key(value) else value


def _goes_through_host(data: Any, target: Sharding) -> bool:
    """Whether to cut a value from this host's NumPy copy, and not leave it to `jax.device_put`."""
    if not getattr(data, "committed", False):
        is_shared = bool(target.addressable_devices) and not target.is_fully_addressable
        return is_shared and not jax.typeof(data).weak_type  # NumPy has no weak types
    is_local = data.is_fully_addressable and target.is_fully_addressable
    if is_local or data.sharding.device_set == target.device_set:
        return False
    if not target.addressable_devices:  # if the target's host has a copy, there is nothing to send
        return not data.is_fully_addressable and _is_whole_here(data)
    # On some platforms JAX can send an array between hosts, but only to the same number of devices.
    return _is_whole_here(data) or data.sharding.num_devices != target.num_devices


def _is_on_every_host(sharding: Sharding) -> bool:
    return len({device.process_index for device in sharding.device_set}) == jax.process_count()


def _checksum(array: _HostArray) -> int:
    shape = zlib.crc32(str(array.shape).encode())
    return zlib.crc32(array.reshape(-1).view(np.uint8).data, shape)


def _require_same(checksums: list[tuple[str, int]]) -> None:
    from jax.experimental import multihost_utils  # one host has no need to import it

    paths, numbers = zip(*checksums, strict=True)
    of_each_host = multihost_utils.process_allgather(np.array(numbers, np.uint32))
    for path, column in zip(paths, of_each_host.T, strict=True):
        if len(set(column)) > 1:
            raise ValueError(
                f"Cannot place {_named(path)} on a mesh of several hosts: they hold different "
                "values for it. Use the same seed on every host. To join each host's own rows into "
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


def on_host(value: Any) -> _HostArray:
    """A value that is whole on this host, in NumPy. A key gives its data."""
    value = _without_key_type(value)
    if not isinstance(value, jax.Array):
        return np.asarray(value, order="C")
    if [device.platform for device in value.sharding.device_set] == ["cpu"]:
        return np.asarray(value, order="C")  # a view
    # Avoid `np.asarray(value)`: JAX would cache that host copy for as long as the array lives.
    shards = {str(shard.index): shard for shard in value.addressable_shards}
    if len(shards) == 1:
        return np.asarray(_on_same_buffer(value.addressable_data(0)), order="C")
    whole = np.empty(value.shape, value.dtype)
    for shard in shards.values():
        whole[shard.index] = _on_same_buffer(shard.data)
    return whole


def _on_same_buffer(part: jax.Array) -> jax.Array:
    """Another array on the same buffer, whose host copy is dropped with it."""
    return jax.make_array_from_single_device_arrays(part.shape, part.sharding, [part])


# Check that the hosts that share a mesh fill it from the same seed or the same checkpoint.


def require_same_on_hosts(
    targets: Callable[[], Iterable[tuple[str, Target | None]]],
    sources: Callable[[list[str]], Iterable[object]],
    what: str,
) -> None:
    """Raise on every host if hosts that share leaves would make them from different sources.

    A host waits only for those that it shares a leaf with. With one process, or under a transform,
    neither function is called.

    Args:
        targets: Gives the path and the place of each leaf that is made.
        sources: Gives the arrays that the leaves at some of those paths are made from.
        what: The name of that source, for the error.
    """
    if jax.process_count() == 1 or not is_eager():
        return
    paths: dict[tuple[int, ...], list[str]] = {}  # by the hosts that share them
    for path, target in targets():
        devices = () if target is None else as_sharding(target).device_set
        hosts = tuple(sorted({device.process_index for device in devices}))
        if len(hosts) > 1 and jax.process_index() in hosts:
            paths.setdefault(hosts, []).append(path)
    # Make every exchange, in one order, before raising. Otherwise another host could wait for ever.
    checksums = {h: _exchange(_joint_checksum(sources(sorted(paths[h]))), h) for h in sorted(paths)}
    for hosts, numbers in checksums.items():
        if others := [str(h) for h, n in zip(hosts, numbers, strict=True) if n != numbers[0]]:
            raise ValueError(
                f"The {what} of host {listing(others, 4)} differs from that of host {hosts[0]}, "
                f"but they share the mesh of {listing(map(repr, paths[hosts]), 4)}. Each takes its "
                f"own parts of those arrays, so give every host the same {what}."
            )


def _joint_checksum(arrays: Iterable[object]) -> int:
    total = 0
    for array in map(on_host, arrays):
        total = zlib.crc32(f"{array.dtype}{array.shape}".encode(), total)
        total = zlib.crc32(array.reshape(-1).view(np.uint8).data, total)
    return total


def _exchange(number: int, hosts: tuple[int, ...]) -> list[int]:
    """The number of each of these hosts, given this one's.

    `multihost_utils.process_allgather` is not used, since it would wait for all other hosts too.
    """
    one_of_each: dict[int, Device] = {device.process_index: device for device in jax.devices()}
    mesh = Mesh([one_of_each[host] for host in hosts], ("hosts",))
    with jax.set_mesh(mesh):
        split = NamedSharding(mesh, PartitionSpec("hosts"))
        own = np.array([number], np.uint32)
        numbers = jax.make_array_from_callback((len(hosts),), split, lambda _: own)
        gathered = jax.jit(_identity, out_shardings=NamedSharding(mesh, PartitionSpec()))(numbers)
    return np.asarray(gathered).tolist()


def _identity(x: jax.Array) -> jax.Array:
    return x
