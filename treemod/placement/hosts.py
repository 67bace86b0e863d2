"""Check that the hosts that share a mesh fill it from the same seed or the same checkpoint."""

import zlib
from collections.abc import Callable, Iterable

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from treemod.core.tracing import is_eager
from treemod.core.wording import listing
from treemod.placement.devices import Device, Target, as_sharding
from treemod.placement.transfers import on_host


def require_same_on_hosts(
    targets: Callable[[], Iterable[tuple[str, Target | None]]],
    sources: Callable[[list[str]], Iterable[object]],
    what: str,
) -> None:
    """Raise on each host that shares leaves with others, if they differ in what those are made of.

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
    # Every host makes all its exchanges, in one order, before any raises. Else one could be left.
    checksums = {
        h: _exchanged(_joint_checksum(sources(sorted(paths[h]))), h) for h in sorted(paths)
    }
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


def _exchanged(number: int, hosts: tuple[int, ...]) -> list[int]:
    """Each host's number. (`multihost_utils.process_allgather` would wait for all other hosts.)"""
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
