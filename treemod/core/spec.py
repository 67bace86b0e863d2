"""The static half of a module, which is its part of the treedef.

A `Spec` is a `Layout` (field names and settings) and `Flags` (what every module has, such as its
mode). Equal specs are one object, so `jit` compares the treedefs of two models by identity.
"""

import enum
import threading
import weakref
from collections.abc import Hashable
from typing import Any, Literal, NamedTuple, TypeVar, cast

from treemod.core.arrays import DType
from treemod.core.fields import schema_of
from treemod.core.fingerprints import fingerprint
from treemod.core.wording import brief, listing


class Stage(enum.IntEnum):
    """How far `init` has brought one module, whatever the state of its children."""

    NEW = 0
    SEEDED = 1  # rng_init has run, but a field or a child still waits for inputs
    READY = 2


class Tag(NamedTuple):
    """A module's path, written into its treedef so that it is known inside JAX's transforms too.

    `init`, `tabulate`, `capture` and `intervene` tag a private copy. Plain calls are never tagged,
    or identical blocks would stop sharing one trace of a `jit`.
    """

    run: object  # what the copy was made for
    path: str
    marks: tuple[Hashable, ...] = ()  # one for each `capture` or `intervene` that watches it


class Stamp(NamedTuple):
    """Says which `apply` or `tm.grad` a module came from, so that lost state can be noticed.

    Like a tag, it survives edits and JAX's transforms. Unlike a tag, it does not count when
    treedefs are compared, so `jax.tree.map` can pair a stamped model with any other. The price is
    that `jit` may reuse a trace that was made with other stamps.
    """

    # "apply": the model inside an `apply`. "loss": the model inside a `tm.grad`. "part": like
    # "loss", but with its state filtered out. "copy": a `copy()` of those. "grad": the gradients.
    made_by: Literal["apply", "loss", "part", "copy", "grad"]
    run: object = None
    path: str = ""


class Freeze(NamedTuple):
    """One call of `freeze` or `unfreeze`, as one module beneath it saw it."""

    selector: Any  # an `edit.selectors.Selector`, which `core/` cannot import
    frozen: bool
    path: str  # the module's, from the one whose method was called
    answers: tuple[tuple[str, bool], ...] = ()  # whether it chose each leaf that the module had


class History(NamedTuple):
    """How a module was frozen at first, and the calls since, for `init` to replay on new leaves."""

    frozen: bool
    frozen_leaves: frozenset[str]
    calls: tuple[Freeze, ...]


class Flags(NamedTuple):
    """The static values that every module has."""

    training: bool = True
    stage: Stage = Stage.NEW
    frozen: bool = False
    frozen_leaves: frozenset[str] = frozenset()  # paths within the module; empty if `frozen`
    name: str | None = None
    device: Any = None  # a `placement.declared.Declared`, which `core/` cannot import
    own_device: bool = False  # named for this module, as opposed to inherited from a parent
    dtype: DType | None = None
    own_dtype: bool = False
    keeps_precision: bool = False  # the constructor named a dtype, so autocast skips the module
    mixed_dtype: DType | None = None
    tag: Tag | None = None
    freeze_history: History | None = None  # only while `init` may still create something here
    stamp: Stamp | None = None
    key_seed: bytes | None = None  # the seed of a meta `init`, for the keys that `load` fills in

    def compared(self) -> "Flags":
        """These flags, without those that do not count when treedefs are compared."""
        return self._replace(stamp=None, key_seed=None)


# By key, a hashable record of what each setting held when its module was built.
Fingerprints = dict[Any, Hashable]


class Layout:
    """The keys of a module or a container, in order, and the values of those that are static."""

    is_watched = False  # whether a module with this layout has had anything mutable beneath it

    def __init__(
        self, cls: type, keys: tuple[Any, ...], statics: dict[Any, Any], fingerprints: Fingerprints
    ) -> None:
        self.cls = cls
        self.keys = keys
        self.statics = statics
        self.fingerprints = fingerprints
        self.dynamic = tuple(key for key in keys if key not in statics)  # those that JAX sees
        self.index = {key: position for position, key in enumerate(self.dynamic)}
        # For a module: the positions of the fields declared as nodes, and whether all are set.
        kinds = schema_of(cls).kinds if hasattr(cls, "_schema") else None
        self.declared = tuple(self.index[key] for key in kinds or () if key in self.index)
        self.is_complete = kinds is not None and len(self.declared) == len(kinds)

    def values(self, children: tuple[Any, ...]) -> tuple[Any, ...]:
        """The value under each key, static or not."""
        if not self.statics:
            return children
        index, statics = self.index, self.statics
        return tuple([statics[k] if k in statics else children[index[k]] for k in self.keys])

    def parts(self) -> list[str]:
        """Each key as text, with its value if that is static."""
        statics = self.statics
        return [f"{k}={brief(statics[k], 24)}" if k in statics else str(k) for k in self.keys]

    def __repr__(self) -> str:
        return f"<{listing(self.parts())}>"

    def __reduce__(self) -> tuple[object, ...]:
        return layout_of, (self.cls, self.keys, self.statics)


class Spec:
    """A module's layout and flags: its part of the treedef."""

    __slots__ = ("__weakref__", "flags", "layout")

    def __init__(self, layout: Layout, flags: Flags) -> None:
        self.layout = layout
        self.flags = flags

    def __repr__(self) -> str:
        flags = self.flags
        states = {
            "eval": not flags.training,
            "uninitialized": flags.stage is not Stage.READY,
            "frozen": flags.frozen,
        }
        marks = [state for state, holds in states.items() if holds]
        if flags.frozen_leaves:
            marks.append(f"frozen={brief(sorted(flags.frozen_leaves))}")
        for name in ("name", "device", "dtype", "mixed_dtype"):
            if (value := getattr(flags, name)) is not None:
                marks.append(f"{name}={value}")
        return f"<{', '.join([*marks, listing(self.layout.parts(), 6)])}>"

    def __reduce__(self) -> tuple[object, ...]:
        return spec_of, (self.layout, self.flags._replace(stamp=None))


class _StampedSpec(Spec):
    """A spec with a stamp or a seed, which compares equal to the same spec without them."""

    __slots__ = ("plain",)

    def __init__(self, layout: Layout, flags: Flags) -> None:
        super().__init__(layout, flags)
        self.plain = spec_of(layout, flags.compared())

    def __eq__(self, other: object) -> bool:
        return self.plain is getattr(other, "plain", other)

    def __hash__(self) -> int:
        return hash(self.plain)


_T = TypeVar("_T", Layout, Spec)

_interned: weakref.WeakValueDictionary[Hashable, Layout | Spec] = weakref.WeakValueDictionary()
_interning = threading.RLock()


def layout_of(
    cls: type, keys: tuple[Any, ...], statics: dict[Any, Any], known: Fingerprints | None = None
) -> Layout:
    """The one layout with these contents. Values with a `known` fingerprint are not read again."""
    known = known or {}
    found = {k: known[k] if k in known else fingerprint(statics[k]) for k in keys if k in statics}
    key = (cls, fingerprint(keys) if cls is dict else keys, tuple(found.items()))
    layout = cast("Layout | None", _interned.get(key))
    return layout or _intern(key, Layout(cls, keys, statics, found))


def spec_of(layout: Layout, flags: Flags) -> Spec:
    """The one spec with this layout and these flags. With a stamp or a seed, it is a new one."""
    if flags.stamp is not None or flags.key_seed is not None:
        return _StampedSpec(layout, flags)
    key = (layout, flags)
    return cast("Spec | None", _interned.get(key)) or _intern(key, Spec(layout, flags))


def _intern(key: Hashable, value: _T) -> _T:
    with _interning:
        return cast(_T, _interned.setdefault(key, value))
