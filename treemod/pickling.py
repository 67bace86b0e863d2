"""Pickle a module as a flat, versioned list of plain records, however deep it is.

After the header, each record is `(form, details, count)`, and makes one value from the `count`
values that were made last. Later releases must open what this one wrote, so no form is ever changed
or removed. Pickles also call `restore_module` and the `find_` functions by name, with plain data,
so their names and arguments must not change.

A class whose fields have changed since a release says so in three attributes:

- `_added_fields` pairs each new field with the field before it. It is None in an older pickle.
- `_removed_fields` names the fields to drop from a pickle of format 1.
- `_upgraded()` returns the module with anything else mended, if it lacked a field.
"""

import dataclasses
import functools
import pkgutil
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from treemod.core import Nothing
from treemod.core.arrays import DType
from treemod.core.containers import Container, container_of, items_of, plain_of, plain_type
from treemod.core.fields import schema_of
from treemod.core.kinds import Initializer
from treemod.core.paths import Role, leaf_sites, rebuild, walk
from treemod.core.spec import Flags, Stage, layout_of, spec_of
from treemod.core.storage import Node, fields_of, make, map_flags, storage
from treemod.define.values import mark_holders
from treemod.edit.leaves import NOTHING
from treemod.edit.selectors import Selector
from treemod.placement.declared import Declared, declared_device
from treemod.placement.devices import Device, device_name
from treemod.placement.moving import put
from treemod.placement.sharding import Partitioning
from treemod.placement.transfers import require_whole

VERSION = 2

# Format 1 stored these settings only if they were given, and then listed them in `_options`.
_ONCE_OPTIONAL = frozenset(
    {"axis_name", "reduction_axes", "feature_axes", "group_size", "feature_group_count"}
    | {"window", "scale", "rotary_frequencies", "query_norm", "key_norm", "cross"}
)

# A class or function that one of these exports is stored by its public name. JAX's functions are
# often wrappers that pickle cannot find again by itself, and a layer may move to another file.
_HOMES = (
    *("treemod", "treemod.nn", "treemod.initializers"),
    *("jax.nn", "jax.numpy", "jax.lax", "jax.scipy.special", "jax.nn.initializers"),
    *("jax.numpy.linalg", "jax.numpy.fft", "jax.random", "jax.image", "jax.checkpoint_policies"),
)
_DTYPE_FLAGS = ("dtype", "mixed_dtype")

PickleRecord = tuple[Any, ...]
_Parts = tuple[str, Any, Sequence[Any]]  # a form, its details, and the values that it is made from
_Entries = tuple[Hashable, ...]  # a `PartitionSpec` as plain data


def reduce_module(module: Node) -> tuple[object, ...]:
    """What `Module.__reduce__` returns."""
    if jax.process_count() > 1:
        for site in leaf_sites(module):
            require_whole(site.value, "pickle", site.path)
    made: dict[object, object] = {}  # one object for each device, which pickle then writes once
    return restore_module, (to_records(module, lambda d: made.setdefault(d, _portable(d))),)


def restore_module(records: list[PickleRecord]) -> Node:
    """The module, with its arrays back on their declared devices."""
    module = from_records(records)
    mark_holders(module)
    sites = walk(module if jax.process_count() == 1 else _declared_on_this_host(module))
    leaves = [s for s in sites if s.role is Role.LEAF and isinstance(s.value, jax.Array)]
    devices: list[Declared | None] = [declared_device(site) for site in leaves]
    # One host may open a pickle alone, so it cannot wait to compare with the others.
    placed = put(leaves, [site.value for site in leaves], devices, compare=False)
    return rebuild(sites, dict(zip(leaves, placed, strict=True)))


class Rebuilt:
    """Unpickles as `f(*args)`."""

    def __init__(self, f: Callable[..., object], *args: object) -> None:
        self.reduced = f, args

    def __reduce__(self) -> tuple[object, ...]:
        return self.reduced


def to_records(module: Node, portable_device: Callable[[object], object]) -> list[PickleRecord]:
    """`portable_device` gives something that unpickles as a device, a mesh or a sharding."""
    writer = _Writer(portable_device)
    records: list[PickleRecord] = []
    stack: list[Any] = [module]
    while stack:
        form, details, parts = writer.take_apart(stack.pop())
        records.append((form, details, len(parts)))
        stack += parts
    return [("treemod", VERSION), *reversed(records)]


def from_records(records: list[PickleRecord]) -> Any:
    (_, version), *records = records
    if version > VERSION:
        raise ValueError(
            f"This module was pickled by a later treemod, in format {version}; this one reads "
            f"formats up to {VERSION}. Upgrade it: `pip install --upgrade treemod`."
        )
    arrays = iter(jax.device_put([details for form, details, _ in records if form == "array"]))
    readers = _READERS | {"module": functools.partial(_read_module, version=version)}
    stack: list[Any] = []
    for form, details, count in records:
        start = len(stack) - count
        stack[start:] = [next(arrays) if form == "array" else readers[form](details, stack[start:])]
    return stack.pop()


class _Writer:
    def __init__(self, portable_device: Callable[[object], object]) -> None:
        self.portable_device = portable_device
        self.names = _public_names()

    def take_apart(self, value: Any) -> _Parts:
        if isinstance(value, Node):
            spec = storage(value)[1]
            details = spec.layout.keys, tuple(spec.layout.statics), self._settings(spec.flags)
            return "module", details, [type(value), *fields_of(value).values()]
        if type(value) in (int, float, bool, str, type(None)):
            return "value", value, ()
        if id(value) in self.names:
            return "public", self.names[id(value)][1], ()
        if isinstance(value, Container):
            children, layout = value._node
            details = layout.cls, layout.keys, tuple(layout.statics)
            return "read-only", details, layout.values(children)
        if (items := items_of(value)) is not None and plain_type(value) is type(value):
            return "container", (type(value), tuple(items)), list(items.values())
        if type(value) is Initializer:
            return "initializer", value.shape, [value.f, value.dtype]
        if type(value) is functools.partial:
            return "partial", None, [value.func, value.args, value.keywords]
        if self._needs_opening(value):
            names = tuple(field.name for field in dataclasses.fields(value))
            return "dataclass", (type(value), names), [getattr(value, name) for name in names]
        return *self._leaf(value), ()

    def _leaf(self, value: Any) -> tuple[str, Any]:
        if isinstance(value, Nothing):
            return "nothing", None
        if isinstance(value, jax.Device | Mesh | NamedSharding):
            return "value", self.portable_device(value)
        if isinstance(value, jax.ShapeDtypeStruct):
            on_mesh = isinstance(value.sharding, NamedSharding)
            sharding = self.portable_device(value.sharding) if on_mesh else None
            if isinstance(value.dtype, np.dtype):
                return "shape", (value.shape, value.dtype.name, value.weak_type, sharding)
            return "key shape", (value.shape, _generator_name(value.dtype), sharding)
        if not isinstance(value, jax.Array) or getattr(value, "weak_type", False):
            return "value", value
        if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            return "key", (np.asarray(jax.random.key_data(value)), str(jax.random.key_impl(value)))
        return "array", np.asarray(value)

    def _settings(self, flags: Flags) -> dict[str, Any]:
        """The flags that differ from their defaults."""
        plain = flags._replace(tag=None, stamp=None)._asdict()
        plain |= {name: plain[name].name for name in _DTYPE_FLAGS if plain[name] is not None}
        settings = {
            name: item for name, item in plain.items() if item != Flags._field_defaults[name]
        }
        for name, convert in (
            ("stage", int),
            ("frozen_leaves", sorted),
            ("device", self.portable_device),
        ):
            if name in settings:
                settings[name] = convert(settings[name])
        return settings

    def _needs_opening(self, value: Any) -> bool:
        """Whether a value is a frozen dataclass, such as a config, that holds a JAX function."""
        settings = getattr(type(value), "__dataclass_params__", None)
        if not (settings and settings.frozen and settings.eq):
            return False
        fields = {
            field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)
        }
        only_fields = getattr(value, "__dict__", fields).keys() == fields.keys()
        return only_fields and any(map(self._has_public_name, fields.values()))

    def _has_public_name(self, value: Any) -> bool:
        if type(value) is functools.partial:
            value = value.func, value.args, value.keywords
        inside = (items_of(value) or {}).values()
        named = id(value) in self.names or self._needs_opening(value)
        return named or any(map(self._has_public_name, inside))


@functools.cache
def _public_names() -> dict[int, tuple[object, str]]:
    """Each export and its dotted name, by identity. Of two names, the first listed is used."""
    names: dict[int, tuple[object, str]] = {}
    for home in _HOMES:
        for name, member in vars(pkgutil.resolve_name(home)).items():
            if callable(member) and not name.startswith("_"):
                names.setdefault(id(member), (member, f"{home}.{name}"))
    return names


def _generator_name(key_dtype: DType) -> str:
    names: list[str] = []  # JAX names the generator of a key but not of a dtype, so trace a key
    key = jax.ShapeDtypeStruct((), key_dtype)
    jax.eval_shape(lambda key: names.append(str(jax.random.key_impl(key))), key)
    return names[0]


def added_fields(cls: type) -> dict[str, str]:
    """The fields that a layer has gained since a release, each with the field before it."""
    return dict(getattr(cls, "_added_fields", ()))


def _read_module(details: Any, parts: list[Any], version: int) -> Node:
    (keys, static_keys, settings), (cls, *values) = details, parts
    fields = dict(zip(keys, values, strict=True))
    if version == 1 and (removed := getattr(cls, "_removed_fields", ())):
        _warn_of_taken_names(cls, fields)
        keys = tuple(key for key in keys if key not in removed)
        static_keys = [key for key in static_keys if key not in removed]
    is_older = not added_fields(cls).keys() <= fields.keys()
    for name, before in added_fields(cls).items():
        if name not in fields:
            place = keys.index(before) + 1 if before in keys else len(keys)
            keys, fields[name] = (*keys[:place], name, *keys[place:]), None
            if name not in schema_of(cls).kinds:
                static_keys = [key for key in keys if key == name or key in static_keys]
    layout = layout_of(cls, keys, {key: fields[key] for key in static_keys})
    flags = Flags(**settings)
    flags = flags._replace(
        stage=Stage(flags.stage),
        frozen_leaves=frozenset(flags.frozen_leaves),
        **{name: jnp.dtype(settings[name]) for name in _DTYPE_FLAGS if name in settings},
    )
    module = make(tuple(fields[key] for key in layout.dynamic), spec_of(layout, flags))
    return cls._upgraded(module) if is_older and hasattr(cls, "_upgraded") else module


def _warn_of_taken_names(cls: type, fields: dict[str, Any]) -> None:
    """In format 1, a layer ignored a subclass's own field that had the name of an option."""
    for name in sorted(_ONCE_OPTIONAL.intersection(added_fields(cls))):
        own = fields.get(name, getattr(cls, name))
        if own is not None and name not in fields.get("_options", ()):
            # Refusing would leave no way to reach the weights.
            warnings.warn(
                f"This {cls.__name__} was pickled with a field {name!r} of its own. Its base class "
                "now reads that field as a setting, so its outputs may change. Rename the field in "
                "the class, build a new model, and fill it: `tm.load(new, old.state_dict())`, "
                "with a `rename=` if that field has arrays.",
                stacklevel=2,
            )


def _read_read_only(details: Any, parts: list[Any]) -> Any:
    cls, keys, static_keys = details
    items = dict(zip(keys, parts, strict=True))
    return container_of(cls, items, {key: items[key] for key in static_keys})


def _read_dataclass(details: Any, parts: list[Any]) -> Any:
    cls, names = details
    value = object.__new__(cls)
    for name, item in zip(names, parts, strict=True):
        object.__setattr__(value, name, item)
    return value


def _read_shape(details: Any, _: list[Any]) -> jax.ShapeDtypeStruct:
    shape, dtype, weak_type, sharding = details
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype), weak_type=weak_type, sharding=sharding)


def _read_key_shape(details: Any, _: list[Any]) -> jax.ShapeDtypeStruct:
    shape, generator, sharding = details
    dtype = jax.eval_shape(lambda: jax.random.key(0, impl=generator)).dtype
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


_READERS: dict[str, Callable[[Any, list[Any]], Any]] = {
    "value": lambda value, _: value,
    "nothing": lambda _details, _: NOTHING,
    "public": lambda name, _: pkgutil.resolve_name(name),
    "read-only": _read_read_only,
    "container": lambda details, parts: plain_of(
        details[0], dict(zip(details[1], parts, strict=True))
    ),
    "initializer": lambda shape, parts: Initializer(parts[0], shape, parts[1]),
    "partial": lambda _, parts: functools.partial(parts[0], *parts[1], **parts[2]),
    "dataclass": _read_dataclass,
    "shape": _read_shape,
    "key shape": _read_key_shape,
    "key": lambda details, _: jax.random.wrap_key_data(jnp.asarray(details[0]), impl=details[1]),
}


# Pickle cannot store devices, so it stores their names, and finds them again when it is opened.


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
