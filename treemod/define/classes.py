"""Turn a class body into a module class: its fields, its constructor and its pytree node.

`Module.__init_subclass__` calls `define`. The metaclass `NodeMeta` deals with what happens to the
class afterwards, such as an assignment to it or a `@dataclass` decorator.
"""

import abc
import dataclasses
import functools
import inspect
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from treemod.core.fields import (
    COMMON,
    Field,
    Schema,
    default_of,
    has_default,
    read_signature,
    schema_of,
)
from treemod.core.storage import Node, fields_of, modules_in, register
from treemod.define.hidden_modules import hidden_modules
from treemod.define.values import has_arrays
from treemod.tracebacks import entry_point

F = TypeVar("F", bound=Callable[..., None])

_Parameter = inspect.Parameter

# `NodeMeta` extends the metaclass of protocols, an ABCMeta, so that a module can inherit from one.
if TYPE_CHECKING:
    from abc import ABCMeta as _ProtocolMeta
else:
    _ProtocolMeta = type(Protocol)

# While `@dataclass` works on a class, this attribute holds the class and its earlier attributes.
_BEFORE = "_before_dataclass"


@entry_point
def define(cls: Any) -> None:
    """Read a new class's fields, give it a constructor if it has none, and register it with JAX.

    `ClassVar`, `InitVar`, `KW_ONLY`, string annotations and `match` work as in a dataclass. ABCs,
    protocols and weak references work too.
    """
    if "_schema" in vars(cls):
        raise TypeError(f"{cls.__name__}._schema is where treemod keeps its fields. Rename it.")
    cls._schema = schema = Schema(cls)
    _check_members(cls, schema)
    # As in a dataclass, each declaration on the class is replaced by its default, or removed.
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


def _check_members(cls: type, schema: Schema) -> None:
    """Refuse a `cached_property`, and a class attribute that holds a module with arrays."""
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


def _has_written_constructor(cls: type) -> bool:
    """Whether the class has or inherits an `__init__` that was written by hand."""
    for base in cls.__mro__[:-1]:
        is_protocol = Protocol in (base, *base.__bases__)
        if "__init__" in vars(base) and not is_protocol and not _is_plain_dataclass(base):
            return not is_generated(vars(base)["__init__"])
    return False


def _add_dataclass_attributes(cls: Any, schema: Schema) -> None:
    """Make `dataclasses.fields`, `asdict`, `replace` and the `match` statement work on a class.

    They see only annotated fields. `dataclasses.replace` runs the constructor again, so children,
    `name`, `device` and `dtype` start afresh.
    """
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


# The constructor that is generated from a class's annotated fields.


def generate_constructor(cls: type) -> Callable[..., None]:
    """An `__init__` that assigns the annotated fields, and then calls `__post_init__`.

    Type checkers wrongly assume one for a subclass that inherits a hand-written `__init__`.
    """
    # The work is in `_Filler`, because cloudpickle copies the code of `__init__` with its class.
    fill = _Filler(cls)

    def __init__(self: Node, /, *args: Any, **kwargs: Any) -> None:
        fill(self, args, kwargs)

    __init__.__qualname__ = f"{cls.__qualname__}.__init__"
    vars(__init__)["__signature__"] = fill.signature
    return generated(__init__)


def generated(constructor: F) -> F:
    """Mark an `__init__` as generated, so that a subclass gets a new one for its own fields."""
    vars(constructor)["_generated"] = True
    return constructor


def is_generated(constructor: object) -> bool:
    return getattr(constructor, "_generated", False)


def signature_of(schema: Schema) -> inspect.Signature:
    """The signature of the generated constructor.

    It is that of a dataclass, except that a required field may follow an optional one, such as an
    inherited field with a default. It is then keyword-only.
    """
    positional: list[_Parameter] = []
    keyword: list[_Parameter] = []
    for name, field in schema.entries.items():
        if not field.init or not (name in schema.fields or name in schema.init_vars):
            continue
        optional = has_default(schema.written[name])
        after_optional = bool(positional) and positional[-1].default is not _Parameter.empty
        by_keyword = field.kw_only is True or (after_optional and not optional)
        (keyword if by_keyword else positional).append(
            _Parameter(
                name,
                _Parameter.KEYWORD_ONLY if by_keyword else _Parameter.POSITIONAL_OR_KEYWORD,
                default=_shown_default(field) if optional else _Parameter.empty,
                annotation=field.type,
            )
        )
    # A class attribute may give a required field a default. That must not make the arguments after
    # it keyword-only, so the default is shown only if all of those are optional too.
    for i, parameter in reversed(list(enumerate(positional))):
        if parameter.name not in schema.optional:
            break
        positional[i] = parameter.replace(default=_shown_default(schema.entries[parameter.name]))
    keyword = [
        p.replace(default=_shown_default(schema.entries[p.name]))
        if p.name in schema.optional
        else p
        for p in keyword
    ]
    keyword += [
        _Parameter(name, _Parameter.KEYWORD_ONLY, default=None)
        for name in COMMON
        if name not in schema.entries
    ]
    receiver = _Parameter("self", _Parameter.POSITIONAL_ONLY)
    return inspect.Signature([receiver, *positional, *keyword])


def _shown_default(field: Field) -> object:
    return ... if field.default is dataclasses.MISSING else field.default


class _Filler:
    """Assigns a class's fields from its constructor's arguments, then runs `__post_init__`."""

    def __init__(self, cls: type) -> None:
        self.cls = cls
        self.signature = signature_of(schema_of(cls))
        parameters = list(self.signature.parameters.values())[1:]
        self.positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        self.required = {p.name for p in parameters if p.default is p.empty}
        self.allowed = {p.name for p in parameters}

    def __call__(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # A subclass that calls or inherits this constructor may have other defaults.
        schema, optional = schema_of(self.cls), schema_of(type(module)).optional
        given = dict(zip(self.positional, args, strict=False), **kwargs)
        missing = self.required - given.keys()
        # `Signature.bind` is slow, so call it only for its error, when the arguments look wrong.
        if (
            len(given) < len(args) + len(kwargs)
            or not given.keys() <= self.allowed
            or not missing <= optional.keys()
        ):
            try:
                excused = dict.fromkeys(missing & optional.keys())
                self.signature.bind(module, *args, **excused, **kwargs)
            except TypeError as error:
                raise TypeError(_bad_arguments_message(self.cls, self.signature, error)) from None
        entries = schema.entries | optional
        already = fields_of(module)  # set by a subclass's constructor, which has called this one
        for name in COMMON:
            if given.get(name) is not None and name not in schema.entries:
                setattr(module, name, given[name])
        for name in schema.fields:
            if name in given:
                setattr(module, name, given[name])
            elif name not in already and has_default(field := entries[name]):
                setattr(module, name, default_of(field))
        if hasattr(type(module), "__post_init__"):
            extras = (given.get(name, entries[name].default) for name in schema.init_vars)
            module.__post_init__(*extras)


def _bad_arguments_message(cls: type, signature: inspect.Signature, error: TypeError) -> str:
    bare = [p.replace(annotation=_Parameter.empty) for p in signature.parameters.values()]
    message = f"{cls.__name__}{inspect.Signature(bare[1:])}: {error}."
    if "missing" in str(error):
        fields = schema_of(cls).fields
        name = next((name for name in fields if f"'{name}'" in str(error)), None)
        if name in schema_of(cls).kinds:
            message += " If `init` or `__post_init__` sets it, declare it with `.node(init=False)`."
        elif name is not None and hasattr(cls, "__post_init__"):
            message += " If `__post_init__` sets it, declare it `dataclasses.field(init=False)`."
    return message


@functools.cache  # JAX's registry keeps every module class alive anyway
def constructor_arguments(cls: type) -> tuple[str, ...]:
    """The names that a class's constructor takes; `**` stands for any keyword."""
    parameters = read_signature(cls).parameters.values()
    return tuple("**" if p.kind is p.VAR_KEYWORD else p.name for p in parameters)


# Changes to a class after it has been defined.


class NodeMeta(_ProtocolMeta):
    """Applies later assignments to a module class, and undoes `@dataclasses.dataclass` on it.

    `Model.rate = 0.5` changes a field's default for the modules that are built afterwards. A
    declaration such as `tm.static(...)` cannot be assigned to a finished class. A `__post_init__`
    that is assigned later runs as usual. An `__init__` that is assigned later is used by that
    class, and by subclasses that add no fields.

    `@dataclass` would erase the kinds of fields, add `__eq__` and drop `__hash__`. The first
    attribute that it sets is `__dataclass_params__`, and the last is `__abstractmethods__`. So the
    class's attributes are saved at the first and restored at the last, and the decorator's options
    change nothing. For keyword-only fields, use `KW_ONLY`, or `kw_only=True` on the field.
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
            _undo_dataclass(cls)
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


def _is_finished(cls: type) -> bool:
    """False while `define` or `dataclass` is at work on a class."""
    return (
        "_schema" in vars(cls) and "__dataclass_fields__" in vars(cls) and _BEFORE not in vars(cls)
    )


def _is_field(cls: type, name: str) -> bool:
    return _is_finished(cls) and (name in schema_of(cls).fields or name in schema_of(cls).init_vars)


def _apply_change(cls: type, name: str) -> None:
    """Make an attribute that was assigned or deleted take effect in a class and its subclasses."""
    # cloudpickle restores a class one attribute at a time, and `_schema` is one of them.
    if _is_field(cls, name) or (name == "_schema" and _is_finished(cls)):
        _read_defaults(cls)
    if name == "__init__" and _is_finished(cls):
        constructor_arguments.cache_clear()
    if not name.startswith("__") or name == "__init__":
        for subclass in type.__subclasses__(cls):
            if name == "__init__" and _is_finished(subclass):
                _inherit_assigned_constructor(subclass)
            _apply_change(subclass, name)


def _read_defaults(cls: type) -> None:
    """Take each field's default again from the class attribute that Python finds first.

    That may come from a subclass, a mixin listed before the base, a class decorator or an
    assignment. The field keeps its kind, and an argument still wins. A read-only property or a
    mixin's method of the same name is used unless the constructor sets the field, and is refused
    for a field of arrays.
    """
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


def _undo_dataclass(cls: type) -> None:
    """Put back the attributes that `_prepare_for_dataclass` saved."""
    before = vars(cls)[_BEFORE][1]
    for name in vars(cls).keys() - before.keys():
        type.__delattr__(cls, name)
    for name, value in before.items():
        if vars(cls).get(name, dataclasses.MISSING) is not value:
            type.__setattr__(cls, name, value)
    _set_bases_frozen(cls, False)


def _set_bases_frozen(cls: type, frozen: bool) -> None:
    """Make the bases look as frozen as the class, since `dataclass` refuses a mixture."""
    for base in cls.__mro__[1:]:
        if isinstance(base, NodeMeta) and "__dataclass_params__" in vars(base):
            vars(base)["__dataclass_params__"].frozen = frozen
