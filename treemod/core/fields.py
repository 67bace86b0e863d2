"""What a module class declares, worked out once when it is defined."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

# Constructor arguments of every module. They are kept in its flags, not among its fields.
COMMON = ("name", "device", "dtype")

# A fixed list: a method added to Module later must yield to a field of its name.
RESERVED = frozenset(
    """applying apply at autocast_available autocast_context batch_stats caches copy eval filter
    freeze frozen init initialized initializing logs map merge named_modules parameters replace
    rng_init rngs safe_to setup_mixed_precision shard state_dict states tabulate to train
    trainable_parameters training unfreeze use_mixed_precision""".split()  # noqa: SIM905
)


class Declaration(NamedTuple):
    node: bool
    kind: type | None
    replaceable: bool


class Schema:
    """A class's fields, including those of its bases and mixins."""

    def __init__(self, cls: type) -> None:
        bases = [(base, _own_fields(base)) for base in reversed(cls.__mro__[1:])]
        inherited = {name: field for _, fields in bases for name, field in fields.items()}
        self.own = _collect(cls, inherited)
        self.entries = inherited | self.own  # with ClassVar and InitVar, as dataclasses keeps them
        self.init_vars = tuple(n for n, f in self.entries.items() if _is_marked(f, "InitVar"))
        self.fields = {
            name: field
            for name, field in self.entries.items()
            if name not in self.init_vars and not _is_marked(field, "ClassVar")
        }
        self.declared = {
            name: _declaration(field.metadata)
            for name, field in self.fields.items()
            if "node" in field.metadata
        }
        self.kinds = {name: d.kind for name, d in self.declared.items() if d.node}
        # Such a module may gain arrays in `init` without any field saying so.
        self.may_grow = any(
            "initializing" in member.__code__.co_names
            for base in cls.__mro__
            for member in map(inspect.unwrap, filter(inspect.isfunction, vars(base).values()))
            if inspect.isfunction(member) and member.__name__ != "initializing"
        )
        for name in self.fields:
            check_name(cls, name)


def schema_of(cls: type) -> Schema:
    return cls._schema


def check_name(cls: type, name: str) -> None:
    if name in RESERVED:
        raise TypeError(
            f"{cls.__name__} cannot have a field named {name!r}: it would hide `Module.{name}`. "
            f"Give it another name, such as '{name}_'."
        )
    if "." in name or not name:
        raise ValueError(
            f"{cls.__name__} cannot have a field named {name!r}: paths are joined by dots, so a "
            "name must be dot-free and not empty."
        )


def has_default(field: dataclasses.Field[Any]) -> bool:
    missing = dataclasses.MISSING
    return field.default is not missing or field.default_factory is not missing


def default_of(field: dataclasses.Field[Any]) -> Any:
    factory = field.default_factory
    return field.default if factory is dataclasses.MISSING else factory()


def _declaration(metadata: Mapping[str, Any]) -> Declaration:
    kind = metadata.get("kind")
    kind = None if kind is type(None) else kind
    return Declaration(metadata["node"], kind, metadata.get("replaceable", False))


def _is_marked(field: dataclasses.Field[Any], marker: str) -> bool:
    """Whether the annotation, which may be a string, is `ClassVar` or `InitVar`."""
    text = field.type if isinstance(field.type, str) else repr(field.type)
    return text.partition("[")[0].rstrip("'>").rpartition(".")[2] == marker


def _own_fields(base: type) -> dict[str, dataclasses.Field[Any]]:
    members = vars(base)
    if "_schema" in members:
        return members["_schema"].own
    if "__dataclass_fields__" in members:
        return members["__dataclass_fields__"]
    declares = any(isinstance(member, dataclasses.Field) for member in members.values())
    return _collect(base, {}) if declares else {}


def _collect(
    cls: type, inherited: dict[str, dataclasses.Field[Any]]
) -> dict[str, dataclasses.Field[Any]]:
    """The fields written in a class's own body, as `dataclasses` reads them from a stand-in."""
    members = vars(cls)
    annotations = dict(inspect.get_annotations(cls))
    for name, member in members.items():
        # Left to dataclasses, `rate = 0.5` in a subclass would be ignored in favour of the base's.
        overrides = (name in inherited or name in COMMON) and not hasattr(member, "__set__")
        if isinstance(member, dataclasses.Field) or overrides:
            annotations.setdefault(name, inherited[name].type if name in inherited else Any)
    if not annotations:
        return {}
    body = {
        name: _as_field(members.get(name, dataclasses.MISSING), inherited.get(name))
        for name in annotations
        if name in members or name in inherited
    }
    body |= {"__annotations__": annotations, "__module__": cls.__module__, "__doc__": "-"}
    stand_in: Any = type(cls.__name__, (), body)
    return dataclasses.dataclass(stand_in, init=False, repr=False, eq=False).__dataclass_fields__


def _as_field(member: Any, base: dataclasses.Field[Any] | None) -> dataclasses.Field[Any]:
    if isinstance(member, dataclasses.Field):
        field = copy.copy(member)
    elif base is None:
        field = dataclasses.field(default=member)
    else:  # a new default or annotation keeps the inherited declaration
        field = copy.copy(base)
        if member is not dataclasses.MISSING:
            field.default, field.default_factory = member, dataclasses.MISSING
    if isinstance(field.default, jax.Array | np.ndarray):  # dataclasses refuses these as mutable
        field.default_factory = functools.partial(copy.copy, field.default)
        field.default = dataclasses.MISSING
    return field
