"""The static half of a node, interned so that treedefs compare by identity."""

import dataclasses
import enum
import functools
import threading
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from treemod.core.wording import brief, listing


class Stage(enum.IntEnum):
    """How far `init` has brought one module, whatever the state of its children."""

    NEW = 0
    SEEDED = 1  # rng_init has run, but a field or a child still waits for inputs
    READY = 2


class Tag(NamedTuple):
    """Marks a module of a private copy with its path, which survives JAX's transforms."""

    run: object
    path: str


class Flags(NamedTuple):
    """The static values that every module has."""

    training: bool = True
    stage: Stage = Stage.NEW
    frozen: bool = False
    frozen_leaves: frozenset[str] = frozenset()  # paths within the module; empty if `frozen`
    name: str | None = None
    device: Any = None
    own_device: bool = False  # named for this module, as opposed to inherited from a parent
    dtype: Any = None
    own_dtype: bool = False
    keeps_precision: bool = False  # the constructor named a dtype, so autocast passes it over
    mixed_dtype: Any = None
    tag: Tag | None = None
    # Each selector given to `freeze` (True) or `unfreeze` while `init` could still add children.
    later_freezes: tuple[tuple[Any, bool], ...] = ()


class Layout:
    """A node's keys in order, and the values of those that are static."""

    __slots__ = ("__weakref__", "cls", "dynamic", "index", "keys", "statics")

    def __init__(self, cls: type, keys: tuple[Any, ...], statics: dict[Any, Any]) -> None:
        self.cls = cls
        self.keys = keys
        self.statics = statics
        self.dynamic = tuple(key for key in keys if key not in statics)
        self.index = {key: position for position, key in enumerate(self.dynamic)}

    def values(self, children: tuple[Any, ...]) -> tuple[Any, ...]:
        """The value under each key, static or not."""
        if not self.statics:
            return children
        index, statics = self.index, self.statics
        return tuple([statics[k] if k in statics else children[index[k]] for k in self.keys])

    def parts(self) -> list[str]:
        statics = self.statics
        return [f"{k}={brief(statics[k], 24)}" if k in statics else str(k) for k in self.keys]

    def __repr__(self) -> str:
        return f"<{listing(self.parts())}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return layout_of, (self.cls, self.keys, self.statics)


class Spec:
    """A module's layout and flags: its part of the treedef."""

    __slots__ = ("__weakref__", "flags", "layout")

    def __init__(self, layout: Layout, flags: Flags) -> None:
        self.layout = layout
        self.flags = flags

    def __repr__(self) -> str:
        flags = self.flags
        marks = ["eval"] * (not flags.training)
        marks += ["uninitialized"] * (flags.stage is not Stage.READY)
        marks += ["frozen"] * flags.frozen
        if flags.frozen_leaves:
            marks.append(f"frozen={brief(sorted(flags.frozen_leaves))}")
        for name in ("name", "device", "dtype", "mixed_dtype"):
            if (value := getattr(flags, name)) is not None:
                marks.append(f"{name}={value}")
        return f"<{', '.join([*marks, listing(self.layout.parts(), 6)])}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return spec_of, (self.layout, self.flags)


_interned: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
_interning = threading.RLock()


def layout_of(cls: type, keys: tuple[Any, ...], statics: dict[Any, Any]) -> Layout:
    """The one layout with these contents."""
    typed_keys = fingerprint(keys) if cls is dict else keys
    values = tuple([(key, fingerprint(statics[key])) for key in keys if key in statics])
    key = (cls, typed_keys, values)
    return _interned.get(key) or _intern(key, Layout(cls, keys, statics))


def spec_of(layout: Layout, flags: Flags) -> Spec:
    """The one spec with this layout and these flags."""
    key = (layout, flags)
    return _interned.get(key) or _intern(key, Spec(layout, flags))


def _intern(key: Hashable, value: Any) -> Any:
    with _interning:
        return _interned.setdefault(key, value)


_EXACT = frozenset({int, str, bool, type(None)})


def fingerprint(value: Any) -> Hashable:
    """A key that is equal only for interchangeable values: `1`, `1.0` and `True` differ.

    Raises `TypeError` if the value is unhashable.
    """
    cls = type(value)
    if cls in _EXACT:
        return cls, value
    if isinstance(value, float | complex | np.inexact):
        return cls, repr(value)  # tells 0.0 from -0.0, and lets NaN equal itself
    if isinstance(value, tuple | list):
        return cls, tuple(map(fingerprint, value))
    if isinstance(value, dict):
        return cls, tuple(map(fingerprint, value.items()))
    if isinstance(value, frozenset):
        return cls, frozenset(map(fingerprint, value))
    if cls is slice:  # hashable only since Python 3.12
        return cls, fingerprint((value.start, value.stop, value.step))
    hash(value)
    if cls is functools.partial:
        return cls, _contents([value.func, value.args, value.keywords], otherwise=value)
    if dataclasses.is_dataclass(cls):
        fields = [getattr(value, field.name, None) for field in dataclasses.fields(cls)]
        return cls, value, _contents(fields, otherwise=id(value))
    return cls, value


def _contents(parts: list[Any], otherwise: Hashable) -> Hashable:
    try:
        return fingerprint(parts)
    except (TypeError, RecursionError):
        return otherwise
