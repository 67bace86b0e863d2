"""Turn a class body into a module class: its schema, its checks and its pytree node."""

import abc
import dataclasses
import functools
import inspect
import types
from typing import TYPE_CHECKING, Any, Protocol

from treemod.checks.constructors import (
    constructor_arguments,
    generate_constructor,
    is_generated,
    signature_of,
)
from treemod.checks.hidden_modules import hidden_modules
from treemod.checks.values import has_arrays
from treemod.core.annotations import read_signature
from treemod.core.fields import COMMON, Schema, schema_of
from treemod.core.storage import Node, modules_in, register

# The metaclass of protocols, so that a module can inherit from one. It is an ABCMeta.
if TYPE_CHECKING:
    from abc import ABCMeta as _ProtocolMeta
else:
    _ProtocolMeta = type(Protocol)

_BEFORE = "_before_dataclass"


class NodeMeta(_ProtocolMeta):
    """Applies later assignments to a module class, and ignores `@dataclasses.dataclass` on it.

    The decorator first sets `__dataclass_params__` and last `__abstractmethods__`. Whatever it
    does in between (erase kinds, add `__eq__`, drop `__hash__`) is undone.
    """

    def __new__(mcs, name: str, bases: tuple[type, ...], body: dict[str, Any], **kw: Any) -> Any:
        if _BEFORE in body:  # dataclass(slots=True) makes the class again; return the original
            return body[_BEFORE][0]
        cls: Any = super().__new__(mcs, name, bases, body, **kw)
        if any(isinstance(base, NodeMeta) for base in bases):
            if "_schema" not in vars(cls):
                raise TypeError(
                    f"{name} would not be a pytree: an `__init_subclass__` among its bases does "
                    "not call `super().__init_subclass__(**kwargs)`. Add that call."
                )
            # A field implements an abstract property of the same name.
            cls.__abstractmethods__ -= frozenset(schema_of(cls).fields)
        return cls

    def __setattr__(cls, name: str, value: Any) -> None:
        if name == "__dataclass_params__" and not isinstance(value, types.SimpleNamespace):
            _prepare_for_dataclass(cls, value.frozen)
        if isinstance(value, dataclasses.Field) and _is_field(cls, name):
            raise TypeError(
                f"{cls.__name__}.{name} cannot be declared again once the class exists. Assign a "
                f"plain value to change its default, or declare `{name}` in a subclass."
            )
        super().__setattr__(name, value)
        if name == "__abstractmethods__" and _BEFORE in vars(cls):
            _restore(cls)
        _apply_change(cls, name)

    def __delattr__(cls, name: str) -> None:
        super().__delattr__(name)
        _apply_change(cls, name)

    if not TYPE_CHECKING:
        __instancecheck__ = abc.ABCMeta.__instancecheck__
        __subclasscheck__ = abc.ABCMeta.__subclasscheck__

    @property
    def __signature__(cls) -> inspect.Signature:
        signature = read_signature(cls.__init__)
        return signature.replace(parameters=list(signature.parameters.values())[1:])


def _is_defined(cls: type) -> bool:
    """False while `define` or `dataclass` is at work on a class."""
    return (
        "_schema" in vars(cls) and "__dataclass_fields__" in vars(cls) and _BEFORE not in vars(cls)
    )


def _is_field(cls: type, name: str) -> bool:
    return _is_defined(cls) and (name in schema_of(cls).fields or name in schema_of(cls).init_vars)


def _apply_change(cls: type, name: str) -> None:
    """Make an attribute that was assigned or deleted take effect in a class and its subclasses."""
    # cloudpickle restores a class one attribute at a time, and `_schema` is one of them.
    if _is_field(cls, name) or (name == "_schema" and _is_defined(cls)):
        _read_defaults(cls)
    if name == "__init__" and _is_defined(cls):
        constructor_arguments.cache_clear()
    if not name.startswith("__") or name == "__init__":
        for subclass in type.__subclasses__(cls):
            if name == "__init__" and _is_defined(subclass):
                _inherit_assigned_constructor(subclass)
            _apply_change(subclass, name)


def _read_defaults(cls: type) -> None:
    schema = schema_of(cls)
    schema.read_overrides(cls)
    type.__setattr__(cls, "__dataclass_fields__", schema.entries)
    if is_generated(constructor := vars(cls).get("__init__")):
        vars(constructor)["__signature__"] = signature_of(schema)


def _inherit_assigned_constructor(cls: type) -> None:
    """Drop a generated `__init__` for one assigned to a base, if the class adds no fields to it."""

    def is_untouched(constructor: object) -> bool:
        return is_generated(constructor) and not hasattr(constructor, "__wrapped__")

    def arguments(of: type) -> list[tuple[str, bool, bool]]:
        return [(name, f.init, f.kw_only is True) for name, f in schema_of(of).entries.items()]

    base = next(base for base in cls.__mro__[1:] if "__init__" in vars(base))
    if (
        is_untouched(vars(cls).get("__init__"))
        and not is_untouched(base.__init__)
        and "_schema" in vars(base)
        and arguments(base) == arguments(cls)
    ):
        type.__delattr__(cls, "__init__")


def _prepare_for_dataclass(cls: type, frozen: bool) -> None:
    """Save a class's attributes, and replace its fields with ones that `dataclass` accepts."""
    type.__setattr__(cls, _BEFORE, (cls, dict(vars(cls))))
    names = schema_of(cls).entries
    type.__setattr__(cls, "__annotations__", dict.fromkeys(names, Any))
    for name in names:
        type.__setattr__(cls, name, dataclasses.field(kw_only=True))
    _set_bases_frozen(cls, frozen)


def _restore(cls: type) -> None:
    before = vars(cls)[_BEFORE][1]
    for name in vars(cls).keys() - before.keys():
        type.__delattr__(cls, name)
    for name, value in before.items():
        if vars(cls).get(name, dataclasses.MISSING) is not value:
            type.__setattr__(cls, name, value)
    _set_bases_frozen(cls, False)


def _set_bases_frozen(cls: type, frozen: bool) -> None:
    for base in cls.__mro__[1:]:
        if isinstance(base, NodeMeta) and "__dataclass_params__" in vars(base):
            vars(base)["__dataclass_params__"].frozen = frozen


def define(cls: Any) -> None:
    """Finish a new module class."""
    if "_schema" in vars(cls):
        raise TypeError(f"{cls.__name__}._schema is where treemod keeps its fields. Rename it.")
    cls._schema = schema = Schema(cls)
    _check_members(cls, schema)
    for name, field in schema.own.items():
        member = vars(cls).get(name)
        if name not in vars(cls) or inspect.isdatadescriptor(member):
            continue
        if field.default is dataclasses.MISSING or (name in COMMON and name in schema.fields):
            delattr(cls, name)
        else:
            setattr(cls, name, field.default)
    schema.read_overrides(cls)
    if not _has_written_constructor(cls):
        cls.__init__ = generate_constructor(cls)
        _inherit_assigned_constructor(cls)
    _add_dataclass_attributes(cls, schema)
    _skip_methods_of_dataclass_mixins(cls)
    if cls.__hash__ is None:  # the class defines __eq__
        cls.__hash__ = object.__hash__
    register(cls)


def _add_dataclass_attributes(cls: Any, schema: Schema) -> None:
    off = ("repr", "eq", "order", "unsafe_hash", "frozen", "kw_only", "slots", "weakref_slot")
    settings = types.SimpleNamespace(init=True, match_args=True, **dict.fromkeys(off, False))
    cls.__dataclass_params__ = settings
    cls.__dataclass_fields__ = schema.entries
    if "__match_args__" not in vars(cls):
        parameters = signature_of(schema).parameters.values()
        cls.__match_args__ = tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)


def _is_plain_dataclass(cls: type) -> bool:
    return not isinstance(cls, NodeMeta) and "__dataclass_fields__" in vars(cls)


def _skip_methods_of_dataclass_mixins(cls: type) -> None:
    """Inherit the fields of a dataclass among the bases, but not its equality or assignment."""
    for name in ("__eq__", "__hash__", "__setattr__", "__delattr__"):
        holders = [base for base in cls.__mro__ if name in vars(base)]
        if _is_plain_dataclass(holders[0]):
            holder = next(base for base in holders if not _is_plain_dataclass(base))
            setattr(cls, name, vars(holder)[name])


def _has_written_constructor(cls: type) -> bool:
    for base in cls.__mro__[:-1]:
        is_protocol = Protocol in (base, *base.__bases__)
        if "__init__" in vars(base) and not is_protocol and not _is_plain_dataclass(base):
            return not is_generated(vars(base)["__init__"])
    return False


def _check_members(cls: type, schema: Schema) -> None:
    members = {name: member for base in cls.__mro__[::-1] for name, member in vars(base).items()}
    for name, member in members.items():
        if isinstance(member, functools.cached_property):
            raise TypeError(
                f"{cls.__name__}.{name} is a cached_property. A value cached under `jit` "
                "would be a leaked tracer. Use `@property`, or compute it in the constructor."
            )
        if name in schema.fields or name in schema.init_vars or name.startswith("__"):
            continue
        if isinstance(member, Node | list | tuple | dict):
            held = [module for module in hidden_modules(member) if isinstance(module, Node)]
            if any(map(has_arrays, modules_in(held))):
                raise TypeError(
                    f"{cls.__name__}.{name} holds a module on the class, where its weights would "
                    f"never be trained. Assign `self.{name}` in `__post_init__` or `__init__`."
                )
