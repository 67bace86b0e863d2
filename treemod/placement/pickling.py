"""The pickled form of a module: a flat, versioned list of plain records, however deep it is.

Later releases must open what this one wrote, so records are only ever added to. After the header,
each record is `(form, details, count)`, and makes one value from the `count` values made last.
"""

import dataclasses
import functools
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from treemod.core.arrays import DType
from treemod.core.containers import Container, container_of, items_of, plain_of, plain_type
from treemod.core.fields import schema_of
from treemod.core.initializer import Initializer
from treemod.core.spec import Flags, Stage, layout_of, spec_of
from treemod.core.storage import Node, fields_of, make, storage
from treemod.core.vocabulary import Nothing
from treemod.edit.leaves import NOTHING

VERSION = 1

# What these export is stored by its public name. JAX's functions are often wrappers that pickle
# cannot find again by itself, and a layer may move to another file.
_HOMES = (
    *("treemod", "treemod.nn", "treemod.initializers"),
    *("jax.nn", "jax.numpy", "jax.lax", "jax.scipy.special", "jax.nn.initializers"),
    *("jax.numpy.linalg", "jax.numpy.fft", "jax.random", "jax.image", "jax.checkpoint_policies"),
)
_DTYPE_FLAGS = ("dtype", "mixed_dtype")

Record = tuple[Any, ...]
_Parts = tuple[str, Any, Sequence[Any]]  # a form, its details, and the values that it is made from


class Rebuilt:
    """Unpickles as `f(*args)`."""

    def __init__(self, f: Callable[..., object], *args: object) -> None:
        self.reduced = f, args

    def __reduce__(self) -> tuple[object, ...]:
        return self.reduced


def to_records(module: Node, portable_device: Callable[[object], object]) -> list[Record]:
    """`portable_device` gives something that unpickles as a device, a mesh or a sharding."""
    writer = _Writer(portable_device)
    records: list[Record] = []
    stack: list[Any] = [module]
    while stack:
        form, details, parts = writer.take_apart(stack.pop())
        records.append((form, details, len(parts)))
        stack += parts
    return [("treemod", VERSION), *reversed(records)]


def from_records(records: list[Record]) -> Any:
    (_, version), *records = records
    if version > VERSION:
        raise ValueError(
            f"This module was pickled by a later treemod, in format {version}; this one reads "
            f"formats up to {VERSION}. Upgrade it: `pip install --upgrade treemod`."
        )
    arrays = iter(jax.device_put([details for form, details, _ in records if form == "array"]))
    stack: list[Any] = []
    for form, details, count in records:
        start = len(stack) - count
        stack[start:] = [
            next(arrays) if form == "array" else _READERS[form](details, stack[start:])
        ]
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


def _read_module(details: Any, parts: list[Any]) -> Node:
    (keys, static_keys, settings), (cls, *values) = details, parts
    fields = dict(zip(keys, values, strict=True))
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
    is_older = len(keys) > len(values)
    return cls._upgraded(module) if is_older and hasattr(cls, "_upgraded") else module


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
    "module": _read_module,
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
