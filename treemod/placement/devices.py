"""Name devices, and find out where an array is."""

import contextvars
import re
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol, TypeAlias, runtime_checkable

import jax
import jax.core
from jax.sharding import Sharding

from treemod.core.arrays import JAX_OPTIONS
from treemod.core.wording import brief

if TYPE_CHECKING:
    # jaxlib has no type stubs for `jax.Device`, so checkers refuse it in an annotation.
    @runtime_checkable
    class Device(Protocol):
        @property
        def id(self) -> int: ...
        @property
        def platform(self) -> str: ...
        @property
        def process_index(self) -> int: ...

else:
    Device = jax.Device

Meta: TypeAlias = Literal["meta"]
META: Meta = "meta"

DeviceLike: TypeAlias = Device | Sharding | str  # what users give, such as "cuda:0"
Target: TypeAlias = Device | Sharding  # what JAX can put an array on
Location: TypeAlias = Target | Meta  # where an array is

_NAME = re.compile(r"(cpu|gpu|cuda|rocm|tpu|mps|meta)(?:\s*:\s*(.*))?")


class Mock(NamedTuple):
    """CPU devices that answer to an accelerator's name."""

    platform: str
    devices: tuple[Device, ...]

    def answers_to(self, platform: str) -> bool:
        return platform == self.platform or {platform, self.platform} == {"gpu", "cuda"}


# Set by `treemod.testing.mock_devices`.
MOCK: contextvars.ContextVar[Mock | None] = contextvars.ContextVar("treemod_mock", default=None)


def is_device_like(value: object) -> bool:
    if isinstance(value, str):
        return _NAME.fullmatch(value.strip().lower()) is not None
    return isinstance(value, Device | Sharding)


def resolve_device(device: DeviceLike) -> Location:
    """The `jax.Device`, the sharding over several, or `META` that `device` stands for.

    "cpu", "gpu", "cuda", "rocm" and "tpu" name this process's first device of that kind, and
    "cuda:1" the one with that index. Case and outer spaces don't matter. Another host's device has
    no such name, so it must be given as a `jax.Device`. The error for an absent device lists those
    present.
    """
    if isinstance(device, Device):
        return device
    if isinstance(device, Sharding):
        return simplest(device)
    if not isinstance(device, str):
        is_mesh = isinstance(device, jax.sharding.Mesh | jax.sharding.AbstractMesh)
        hint = " For a mesh, use `model.shard(mesh)`." if is_mesh else ""
        raise TypeError(
            f"A device is a jax.Device, a sharding or a name such as 'cuda:0', not {brief(device)}."
            f"{hint}"
        )
    named = _NAME.fullmatch(device.strip().lower())
    if named and named[0] == META:
        return META
    index = "0" if named is None or named[2] is None else named[2]
    found = _devices_of(named[1]) if named else []
    if index.isascii() and index.isdigit() and int(index) < len(found):
        return found[int(index)]
    raise ValueError(
        f"There is no device {device!r}. Present: {present_devices()}. To test code written for "
        "other devices, see `treemod.testing.mock_devices`."
    )


def _devices_of(platform: str, host: int | None = None) -> list[Device]:
    """A host's devices of one platform, real or mocked. By default the host is this one."""
    mock = MOCK.get()
    if mock and mock.answers_to(platform):
        return list(mock.devices)
    try:
        return jax.local_devices(host, backend=platform)
    except RuntimeError:
        return []


def present_devices() -> str:
    names = map(device_name, [*jax.local_devices(), *_devices_of("cpu")])
    return ", ".join(dict.fromkeys([*names, META]))


def platform_of(device: Device) -> str:
    """The platform that a device belongs to, or that it is mocking."""
    mock = MOCK.get()
    if mock and device in mock.devices:
        return mock.platform
    if device.platform != "gpu":
        return device.platform
    return "cuda" if device in _devices_of("cuda", device.process_index) else "gpu"


def axes_text(mesh: jax.sharding.Mesh | jax.sharding.AbstractMesh) -> str:
    """The axes of a mesh as text, such as "data=4, model=2"."""
    return ", ".join(f"{name}={size}" for name, size in mesh.shape.items())


def device_name(device: object, with_host: bool = False) -> str:
    """The name that `resolve_device` takes for a device, or a short description of a sharding.

    Another host's device is named as in "cpu:0 of host 1". With `with_host`, this host's are too.
    """
    if isinstance(device, jax.sharding.NamedSharding):
        return f"P({', '.join(map(repr, device.spec))}) on mesh({axes_text(device.mesh)})"
    if not isinstance(device, Device):
        return str(device)
    platform, host = platform_of(device), device.process_index
    siblings = _devices_of(platform, host)
    if device not in siblings:  # a mock may have taken its name
        return f"the real {device}" if MOCK.get() else str(device)
    name = f"{platform}:{siblings.index(device)}"
    return f"{name} of host {host}" if with_host or device not in _devices_of(platform) else name


def default_device() -> Device:
    """Where JAX puts an array that is given no place."""
    chosen = JAX_OPTIONS.jax_default_device
    return chosen if isinstance(chosen, Device) else jax.local_devices(backend=chosen)[0]


def location(array: object) -> Location | None:
    """An array's device, its sharding if it spans several, or `META`. None if it has no place."""
    if isinstance(array, jax.ShapeDtypeStruct):
        return META
    if isinstance(array, jax.core.Tracer) or not isinstance(array, jax.Array):
        return None
    return simplest(array.sharding)


def is_abstract(place: object) -> bool:
    """Whether a sharding, or what `shard` declares, has a mesh with axes but no devices."""
    return isinstance(getattr(place, "mesh", None), jax.sharding.AbstractMesh)


def members(place: Location) -> set[Device | str]:
    """The set of devices at a location. An abstract mesh has none, so it gives made-up names."""
    if isinstance(place, Sharding) and is_abstract(place):
        return {f"device {number}" for number in range(place.num_devices)}
    return set(place.device_set) if isinstance(place, Sharding) else {place}


def simplest(sharding: Sharding) -> Target:
    """The device of a sharding that is just one device's default memory; else the sharding."""
    if isinstance(sharding, jax.sharding.NamedSharding) or sharding.num_devices > 1:
        return sharding
    (device,) = sharding.device_set
    return device if sharding.memory_kind in (None, device.default_memory().kind) else sharding


def as_sharding(device: Target) -> Sharding:
    if isinstance(device, Sharding):
        return device
    # JAX 0.12 deprecates the class in favour of the function.
    make = getattr(jax.sharding, "make_single_device_sharding", None)
    return make(device) if make else jax.sharding.SingleDeviceSharding(device)
