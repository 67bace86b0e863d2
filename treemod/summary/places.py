"""Say where each leaf is, and add up the bytes on each device."""

import collections
import functools
from collections.abc import Container

import jax
from jax.sharding import NamedSharding, Sharding

from treemod.core.paths import Site
from treemod.placement.declared import declared_device, destination, is_meta_device
from treemod.placement.devices import (
    META,
    Device,
    Place,
    default_device,
    device_name,
    location,
    members,
)
from treemod.summary.values import array_bytes


class Places:
    """Looks at each leaf of a model once. Those not `existing` are where `init` would put them."""

    def __init__(self, existing: Container[str] | None) -> None:
        self._existing = existing
        self._default = default_device()
        self._name = functools.cache(device_name)
        self._bytes: collections.Counter[Place] = collections.Counter()
        self.home = self._name(self._default)

    def note(self, site: Site, nbytes: int) -> str:
        """The name of a leaf's place."""
        value = site.value
        place, meta = self._place(site)
        if isinstance(place, Sharding):
            nbytes = array_bytes(value.dtype, place.shard_shape(value.shape))
        self._bytes[place] += nbytes
        return f"{META} {self._name(place)}" if meta and place != META else self._name(place)

    def _place(self, site: Site) -> tuple[Place, bool]:
        value = site.value
        if type(value) is not jax.ShapeDtypeStruct and (place := location(value)) is not None:
            return place, False
        declared = declared_device(site)
        meta = type(value) is jax.ShapeDtypeStruct and (
            self._existing is None or site.path in self._existing or is_meta_device(declared)
        )
        if meta:
            return (value.sharding if isinstance(value.sharding, NamedSharding) else META), True
        return destination(declared, site, getattr(value, "shape", ())) or self._default, False

    def held(self) -> tuple[tuple[str, int], ...]:
        """The bytes that each device holds, or would hold."""
        held: collections.Counter[Device | str] = collections.Counter()
        for place, nbytes in self._bytes.items():
            for device in members(place):
                held[device] += nbytes
        order = sorted(held, key=_place_order)
        with_host = len({device.process_index for device in held if isinstance(device, Device)}) > 1
        return tuple((device_name(device, with_host), held[device]) for device in order)


def _place_order(device: Device | str) -> tuple[str, int, str]:
    """Real devices come first, and "device 9" before "device 10"."""
    return (
        ("~", len(device), device) if isinstance(device, str) else (device.platform, device.id, "")
    )
