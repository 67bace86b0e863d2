"""What a module class declares: its fields, their kinds and their defaults."""

import copy
import dataclasses
import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, NoReturn, Protocol, TypeAlias

import jax
import numpy as np

# Python 3.14 evaluates annotations when they are read, and by default raises for a name that is not
# defined yet. These two read a user's annotations and signatures without raising.
if sys.version_info >= (3, 14):
    from annotationlib import Format, get_annotations

    def read_annotations(cls: type) -> dict[str, Any]:
        try:
            return get_annotations(cls)
        except Exception:  # text, since a `ForwardRef` holds its globals and does not pickle
            return get_annotations(cls, format=Format.STRING)

    def read_signature(function: Callable[..., Any]) -> inspect.Signature:
        return inspect.signature(function, annotation_format=Format.FORWARDREF)

else:
    read_annotations: Callable[[type], dict[str, Any]] = inspect.get_annotations
    read_signature: Callable[[Callable[..., Any]], inspect.Signature] = inspect.signature


Field: TypeAlias = dataclasses.Field[Any]

# Constructor arguments of every module. They are kept in its flags, not among its fields.
COMMON = ("name", "device", "dtype")

# This list never grows, so that a new method of Module cannot break a field of the same name.
RESERVED = frozenset(
    """applying apply at autocast_available autocast_context batch_stats caches copy eval filter
    freeze frozen init initialized initializing logs map merge named_modules parameters replace
    rng_init rngs safe_to setup_mixed_precision shard state_dict states tabulate to train
    trainable_parameters training unfreeze use_mixed_precision""".split()  # noqa: SIM905
)

_ABSENT: Any = dataclasses.MISSING
_MARKERS = {"ClassVar": ClassVar, "InitVar": dataclasses.InitVar, "KW_ONLY": dataclasses.KW_ONLY}


class Declaration(NamedTuple):
    """What `tm.node`, `tm.static` or a kind's `node` said of a field."""

    node: bool  # whether JAX sees it
    kind: type | None
    replaceable: bool


class Schema:
    """A class's fields, including those of its bases and mixins. It is the class's `_schema`."""

    # Defaults for a `Schema` from an old pickle, which lacks these two attributes.
    computed: frozenset[str] = frozenset()  # fields that a property or a method overrides
    reannotated: frozenset[str] = frozenset()  # inherited fields that were only annotated again

    def __init__(self, cls: type) -> None:
        inherited: dict[str, Field] = {}
        for base in reversed(cls.__mro__[1:]):
            inherited |= _own_fields(base)
        self.own = _collect(cls, inherited)  # those written in the class's own body
        self.entries = inherited | self.own  # with ClassVar and InitVar, as dataclasses keeps them
        self.written = self.entries  # as declared, before `read_overrides`
        self.reannotated = frozenset(self.own.keys() & inherited.keys() - vars(cls).keys())
        markers = {name: _marker(cls, field.type) for name, field in self.entries.items()}
        self.init_vars = tuple(name for name in markers if markers[name] is dataclasses.InitVar)
        self.fields = {name: self.entries[name] for name in markers if markers[name] is None}
        self.declared = {
            name: _declaration(field.metadata)
            for name, field in self.fields.items()
            if "node" in field.metadata
        }
        # The fields that are declared to hold arrays, each with its kind or None.
        self.kinds = {name: d.kind for name, d in self.declared.items() if d.node}
        self.may_grow = _may_grow(cls)
        for name in (*self.fields, *self.init_vars):
            check_name(cls, name)

    def read_overrides(self, cls: type) -> None:
        """Take each default from the class attribute that Python finds first, if there is one."""
        entries, computed = dict(self.written), set[str]()
        for name, member in _overrides(cls, [*self.fields, *self.init_vars]).items():
            if member is entries[name].default:
                continue
            if not _is_computed(member):
                entries[name] = _as_field(member, entries[name])
            elif name in self.fields:
                field = entries[name] = copy.copy(entries[name])
                field.default = field.default_factory = _ABSENT
                if name in self.kinds:  # refused at construction, so that old pickles still open
                    field.default_factory = functools.partial(_refuse_computed, cls.__name__, name)
                computed.add(name)
        self.entries, self.computed = entries, frozenset(computed)
        self.fields = {name: self.entries[name] for name in self.fields}
        vars(self).pop("optional", None)

    @functools.cached_property
    def optional(self) -> dict[str, Field]:
        """The entries that a constructor need not be given."""
        return {n: f for n, f in self.entries.items() if n in self.computed or has_default(f)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A class pickled by value comes back with copies of `dataclasses.MISSING`.
        vars(self).update({"written": state["entries"]} | state)
        for field in (*self.entries.values(), *self.written.values()):
            for name in ("default", "default_factory"):
                if isinstance(getattr(field, name), type(_ABSENT)):
                    setattr(field, name, _ABSENT)


def schema_of(cls: Any) -> Schema:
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


def has_default(field: Field) -> bool:
    return field.default is not _ABSENT or field.default_factory is not _ABSENT


def default_of(field: Field) -> Any:
    factory: Any = field.default_factory
    return field.default if factory is _ABSENT else factory()


def _declaration(metadata: Mapping[str, Any]) -> Declaration:
    kind = metadata.get("kind")
    kind = None if kind is type(None) else kind
    return Declaration(metadata["node"], kind, metadata.get("replaceable", False))


def _overrides(cls: type, names: list[str]) -> dict[str, Any]:
    """The class attribute for each field, looking no further than the class that declares it."""
    found: dict[str, Any] = {}
    for base in cls.__mro__:
        members = vars(base)
        # The attributes of a protocol, and those of Module itself, never override a field.
        is_module_itself = "_schema" in members and not any(
            hasattr(b, "_schema") for b in base.__bases__
        )
        if Protocol not in base.__bases__ and not is_module_itself:
            found |= {n: members[n] for n in names if n in members and _is_override(members[n])}
        declared = _own_fields(base).keys() - getattr(members.get("_schema"), "reannotated", ())
        names = [name for name in names if name not in found and name not in declared]
    return found


def _is_override(member: Any) -> bool:
    """False for a declaration, and for a slot or a setter, which stores the declared default."""
    if isinstance(member, dataclasses.Field) or getattr(member, "__isabstractmethod__", False):
        return False
    return _is_computed(member) or not inspect.isdatadescriptor(member)


def _is_computed(member: Any) -> bool:
    """Whether a class attribute is a read-only property or a method, as opposed to a value."""
    if inspect.isfunction(member):
        return member.__code__.co_varnames[:1] == ("self",)
    return isinstance(member, classmethod) or (isinstance(member, property) and not member.fset)


def _refuse_computed(class_name: str, name: str) -> NoReturn:
    raise TypeError(
        f"{class_name}.{name} is a property or a method, but a base declares it as a field of "
        "arrays, which would be read in its place. Give it another name."
    )


def _may_grow(cls: type) -> bool:
    """Whether `init` may add arrays to the class's modules in fields that are not declared."""
    methods = [
        (name, inspect.unwrap(member))
        for base in cls.__mro__
        for name, member in vars(base).items()
        if inspect.isfunction(member)
    ]
    overrides_rng_init = sum(name == "rng_init" for name, _ in methods) > 1
    return overrides_rng_init or any(
        name != "initializing"
        and inspect.isfunction(method)
        and _reads_initializing(method.__code__)
        for name, method in methods
    )


def _reads_initializing(code: types.CodeType) -> bool:
    inner = (const for const in code.co_consts if isinstance(const, types.CodeType))
    return "initializing" in code.co_names or any(map(_reads_initializing, inner))


def _marker(cls: type, annotation: object) -> object:
    """`ClassVar`, `InitVar` or `KW_ONLY`, if the annotation is one, in whatever spelling."""
    if isinstance(annotation, str):
        # The name may be an alias, or have been imported for type checkers only.
        name = annotation.partition("[")[0].strip(" '\"").rpartition(".")[2]
        annotation = getattr(sys.modules.get(cls.__module__), name, _MARKERS.get(name))
    if isinstance(annotation, dataclasses.InitVar):
        return dataclasses.InitVar
    head = typing.get_origin(annotation) or annotation
    return head if any(head is marker for marker in _MARKERS.values()) else None


def _own_fields(base: type) -> dict[str, Field]:
    members = vars(base)
    if isinstance(members.get("_schema"), Schema):
        return members["_schema"].own
    if "__dataclass_fields__" in members:
        return members["__dataclass_fields__"]
    declares = any(isinstance(member, dataclasses.Field) for member in members.values())
    return _collect(base, {}) if declares else {}


def _collect(cls: type, inherited: dict[str, Field]) -> dict[str, Field]:
    """The fields written in a class's own body. `dataclasses` reads them from a temporary class."""
    # Leave out properties and slots, or dataclasses would take them for defaults.
    members = {k: v for k, v in vars(cls).items() if not inspect.isdatadescriptor(v)}
    annotations = {
        name: (_marker(cls, written) if isinstance(written, str) else None) or written
        for name, written in read_annotations(cls).items()
    }
    for name, member in members.items():
        if name in annotations:
            continue
        # dataclasses ignores an unannotated `rate = 0.5` in a subclass, so annotate it here.
        if name in inherited:
            annotations[name] = inherited[name].type
        elif isinstance(member, dataclasses.Field):
            annotations[name] = Any
        elif name in COMMON:
            annotations[name] = Any
            members[name] = dataclasses.field(default=member, kw_only=True)
    if not annotations:
        return {}
    body = {
        name: members[name]
        if name in members and _marker(cls, annotation) is ClassVar
        else _as_field(members.get(name, _ABSENT), inherited.get(name))
        for name, annotation in annotations.items()
        if name in members or name in inherited
    }
    namespace = {**body, "__annotations__": annotations, "__module__": __name__, "__doc__": "-"}
    temporary = type(cls.__name__, (), namespace)
    finished: Any = dataclasses.dataclass(temporary, init=False, repr=False, eq=False)
    return finished.__dataclass_fields__


def _as_field(member: Any, base: Field | None) -> Field:
    field: Any
    if isinstance(member, dataclasses.Field):
        field = copy.copy(member)
    elif base is None:
        field = dataclasses.field(default=member)
    else:  # a new default or annotation keeps the inherited declaration
        field = copy.copy(base)
        if member is not _ABSENT:
            field.default, field.default_factory = member, _ABSENT
    default = field.default
    if isinstance(default, jax.Array | np.ndarray) or hasattr(type(default), "_schema"):
        # Copy the default for each instance, so that two instances never share weights.
        field.default, field.default_factory = _ABSENT, functools.partial(copy.deepcopy, default)
    return field
