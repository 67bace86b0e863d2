"""Keys that say whether two settings can stand in for each other, and so share a trace.

A setting's own `==` is not enough: `1 == 1.0`, and a config object may have changed since a model
was built from it. So a fingerprint records types and contents. `tm.static` lists the rules.
"""

import collections
import contextlib
import dataclasses
import enum
import functools
import hashlib
import itertools
import sys
import threading
import types
from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from typing import Any

import jax
import jax.core
import numpy as np

from treemod import core


class Opaque:
    """A setting that is never looked into: its own `==` is right, and it hides no weights."""

    __slots__ = ()


# What lies past these limits in one object is compared by its own `==`, or else by identity.
MAX_OBJECT_DEPTH = 32
MAX_OBJECT_PARTS = 50_000
MAX_ARRAY_BYTES = 4 * 2**20

_EXACT = frozenset({int, str, bytes, bool, type(None)})
_INEXACT = (float, complex, np.inexact)
_CONTAINERS = (tuple, list, dict, set, frozenset, collections.deque)
_NEVER_OPENED = (type, enum.Enum, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)
_NEVER_OPENED += (
    Opaque,
    range,
    collections.UserString,
    jax.core.Tracer,
    jax.Array,
    core.Hashable,
)
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_LIBRARIES = sys.stdlib_module_names | {"jax", "jaxlib", "numpy"}

# By the id of a module's own copy of an object: that object, which the copy counts as.
ORIGINALS: dict[int, Any] = {}


def fingerprint(value: Any) -> Hashable:
    """A key that is equal only for interchangeable values: `1`, `1.0` and `True` differ.

    It records what objects hold now, so an object that has changed gets another key.
    """
    cls = type(value)
    return (cls, value) if cls in _EXACT else _key(value, _read)


def check_hashable(value: Any) -> None:
    """Raise `TypeError` unless a value is hashable, or is a list or dict of values that are."""
    _key(value, _hashable)


def _hashable(value: Any) -> Hashable:
    """The value; or its parts, for an immutable pytree with a list or dict inside."""
    try:
        hash(value)
    except TypeError:
        if type(value).__hash__ is None or not jax.tree_util.is_tree_node(type(value)):
            raise
        leaves, treedef = jax.tree.flatten(value)
        hash(value := (treedef, *leaves))
    return value


def _key(value: Any, read: Callable[[Any], Hashable]) -> Hashable:
    cls = type(value)
    if cls in _EXACT:
        return cls, value
    if isinstance(value, _INEXACT):
        return cls, repr(value)  # tells 0.0 from -0.0, and lets NaN equal itself
    if cls is slice:  # hashable only since Python 3.12
        return cls, _key((value.start, value.stop, value.step), read)
    if isinstance(value, tuple | list | dict | frozenset) and not _has_attributes(value):
        items = value.items() if isinstance(value, dict) else value
        keys = map(_key, items, itertools.repeat(read))
        return cls, frozenset(keys) if isinstance(value, frozenset) else tuple(keys)
    return read(value)


def _has_attributes(container: object) -> bool:
    """False for a named tuple, which a module rebuilds from its items."""
    return bool(getattr(container, "__dict__", None)) and not hasattr(container, "_fields")


class _Snapshot:
    """What an object held when it was read."""

    __slots__ = ("contents", "hash", "value")

    def __init__(self, value: object) -> None:
        self.value = value
        self.contents = contents_of(value)
        self.hash = hash(self.contents)

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Snapshot):
            return False
        try:
            # Two distinct objects may have changed since their snapshots, so read them again.
            # Skip private attributes this time, since they are usually caches.
            return self.contents == other.contents and (
                self.value is other.value
                or contents_of(self.value, private=False) == contents_of(other.value, private=False)
            )
        except Exception:  # a user's `__eq__` can fail on arrays or cycles
            return False


def _read(value: Any) -> Hashable:
    return _Snapshot(value) if _is_opened(type(value)) else (type(value), _as_key(value))


class Identity:
    """Compares an unhashable value by identity, and keeps it alive so that its id is not reused."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self.value is other.value


def _as_key(value: Any) -> Hashable:
    try:
        return _hashable(value)
    except Exception:  # a user's `__hash__` can fail in any way
        return Identity(value)


def contents_of(
    root: Any, private: bool = True, opened: dict[int, list[Any]] | None = None
) -> tuple[Hashable, ...]:
    """A flat description of an object and all that it holds, nearest parts first.

    `opened` gets the parts of each object that is compared by nothing else, by its id.
    """
    found: list[Hashable] = []
    queue: list[tuple[Any, tuple[int, ...]]] = [(root, ())]  # each with the ids of those above it
    seen: dict[int, int] = {}  # the places of the objects with no `==`, which are opened once
    opened, whole = {} if opened is None else opened, set[int]()

    def compare_whole(value: Any) -> None:
        found.append(_as_key(value))
        whole.add(id(value))

    for value, above in queue:
        cls = type(value)
        found.append(cls)
        if cls in _EXACT:
            found.append(value)
        elif _is_leaf(cls):
            found.append(_leaf_key(value))
        elif id(value) in above:
            found.append(above.index(id(value)))
        elif id(value) in seen:
            found.append(("at", seen[id(value)]))
        elif len(above) > MAX_OBJECT_DEPTH or not _is_opened(cls):
            compare_whole(value)
        else:
            if not _is_only_its_parts(value):
                compare_whole(value)  # first, since hashing may store the hash
            attributes = settings_in(value)
            if cls.__eq__ is object.__eq__ and cls is not functools.partial:
                seen[id(value)] = len(seen)
                if cls.__weakrefoffset__ and is_plain_object(value):
                    found.append(Identity(ORIGINALS.get(id(value), value)))
            names = sorted((n for n in attributes if private or str(n)[:1] != "_"), key=str)
            parts = [*map(attributes.get, names), *_items(value, bool(attributes))]
            found += tuple(names), len(parts)
            opened[id(value)] = parts
            if _EXACT.issuperset(classes := tuple(map(type, parts))):
                found += classes, tuple(parts)
            elif len(queue) + len(parts) > MAX_OBJECT_PARTS:
                compare_whole(value)
            else:
                queue += zip(parts, itertools.repeat((*above, id(value))))
    for key in whole:
        opened.pop(key, None)
    return tuple(found)


@functools.lru_cache(maxsize=1024)
def _is_leaf(cls: type) -> bool:
    return issubclass(cls, (*_INEXACT, *_LOCKS, np.ndarray, jax.Array))


def _leaf_key(value: Any) -> Hashable:
    if isinstance(value, _INEXACT):
        return repr(value)
    if isinstance(value, _LOCKS):
        return None
    # A tracer, a typed key, a donated array and one on other hosts cannot be read.
    with contextlib.suppress(RuntimeError, TypeError, AttributeError):
        if value.nbytes <= MAX_ARRAY_BYTES and not value.dtype.hasobject:
            digest = hashlib.sha256(np.asarray(value).tobytes()).digest()
            return value.dtype, value.shape, getattr(value, "weak_type", False), digest
    return Identity(value)


@functools.lru_cache(maxsize=1024)
def _is_opened(cls: type) -> bool:
    """Whether to look inside instances. A path, a logger or a mesh is left to its own `==`."""
    is_module = hasattr(cls, "_schema") and hasattr(cls, "_node")
    if issubclass(cls, _NEVER_OPENED) or is_module:
        return False
    holders = (Mapping, Sequence, Set, functools.partial, types.MethodType, types.SimpleNamespace)
    if issubclass(cls, (*holders, slice)) or dataclasses.is_dataclass(cls):
        return True
    home = str(cls.__module__)
    if home in ("builtins", "types", "abc"):  # also the home of a class made by `exec` or `type`
        return getattr(sys.modules[home], cls.__name__, None) is not cls
    return home == "argparse" or home.partition(".")[0] not in _LIBRARIES


def _is_only_its_parts(value: Any) -> bool:
    """Whether a value's own `==` and identity add nothing to the comparison of its parts."""
    if type(value) in (functools.partial, types.MethodType, types.MappingProxyType, slice):
        return True
    return isinstance(value, (*_CONTAINERS, types.SimpleNamespace)) or is_plain_object(value)


def is_plain_object(value: Any) -> bool:
    """Whether an object is no more than its attributes, so that a copy of them can stand for it.

    One that has none, even in its class, is only a marker. One with a `__del__` owns a resource.
    """
    cls = type(value)
    if hasattr(cls, "__del__") or not (attributes_of(value) or _has_class_data(cls)):
        return False
    try:
        object.__new__(cls)
    except TypeError:  # it has a built-in base, whose state is in no attribute
        return False
    return True


def _has_class_data(cls: type) -> bool:
    return any(name[0] != "_" and not hasattr(v, "__get__") for name, v in _members(cls, object))


def _items(value: Any, has_attributes: bool) -> list[Any]:
    """What an object holds outside its attributes."""
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, slice):
        return [value.start, value.stop, value.step]
    if isinstance(value, str | bytes) or (has_attributes and not isinstance(value, _CONTAINERS)):
        return []  # its `==` or its attributes cover its items; iterating could load a data set
    if isinstance(value, Mapping):
        return [*value.keys(), *value.values()]
    if isinstance(value, Set):
        return sorted(value, key=hash)
    return list(value) if isinstance(value, Sequence) else []


def settings_in(value: Any) -> dict[str, Any]:
    """The attributes by which an object is compared: all but those of a `cached_property`."""
    cls = type(value)
    # A read-only container's only attribute is a second copy of its items.
    is_read_only = issubclass(cls, _CONTAINERS) and hasattr(value, "_node")
    if not _is_opened(cls) or cls is types.MethodType or is_read_only:
        return {}
    found = attributes_of(value)
    for name, _ in _members(cls, functools.cached_property):
        found.pop(name, None)
    return found


def attributes_of(value: Any) -> dict[str, Any]:
    """What an object stores in its `__dict__` and slots, read without running its class's code."""
    try:
        found = dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        found = {}
    for name, slot in _members(type(value), types.MemberDescriptorType):
        if "__slots__" in vars(slot.__objclass__):
            with contextlib.suppress(AttributeError):  # an empty slot
                found[name] = slot.__get__(value)
    return found


def set_attribute(target: Any, name: str, value: Any) -> None:
    """Store an attribute where `attributes_of` finds it, without running the class's code."""
    if isinstance(getattr(type(target), name, None), types.MemberDescriptorType):
        object.__setattr__(target, name, value)
    else:
        object.__getattribute__(target, "__dict__")[name] = value


@functools.lru_cache(maxsize=1024)
def _members(cls: type, kind: type) -> list[tuple[str, Any]]:
    """The attributes of a class, inherited ones too, that are instances of `kind`."""
    members = {name: item for base in reversed(cls.__mro__) for name, item in vars(base).items()}
    return [(name, item) for name, item in members.items() if issubclass(type(item), kind)]
