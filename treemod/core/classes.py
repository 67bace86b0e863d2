"""Turn a class body into a module class: its schema, its constructor and its pytree node."""

import abc
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

from treemod.core.fields import COMMON, Schema, default_of, has_default, schema_of
from treemod.core.storage import is_module, modules_in, register, storage

_Parameter = inspect.Parameter
_BEFORE = "_before_dataclass"


class NodeMeta(abc.ABCMeta):
    """Prepares each module class, and makes `@dataclasses.dataclass` on one change nothing."""

    def __new__(mcs, name: str, bases: tuple[type, ...], body: dict[str, Any], **kwargs: Any):
        if _BEFORE in body:  # dataclass(slots=True) asks for a second class; it gets the first
            return _restore(body[_BEFORE][0])
        return super().__new__(mcs, name, bases, body, **kwargs)

    def __setattr__(cls, name: str, value: Any) -> None:
        # `dataclass` first sets __dataclass_params__ and last __abstractmethods__. Whatever it
        # does in between (erase kinds, add __eq__, drop __hash__) is undone.
        if name == "__dataclass_params__":
            super().__setattr__(_BEFORE, (cls, dict(vars(cls))))
            for field_name, field in schema_of(cls).own.items():
                if field_name in schema_of(cls).fields:
                    super().__setattr__(field_name, dataclasses.field(kw_only=True))
        super().__setattr__(name, value)
        if name == "__abstractmethods__" and _BEFORE in vars(cls):
            _restore(cls)

    @property
    def __signature__(cls) -> inspect.Signature:
        signature = inspect.signature(cls.__init__)
        return signature.replace(parameters=list(signature.parameters.values())[1:])


def _restore(cls: type) -> type:
    before = vars(cls)[_BEFORE][1]
    for name, value in list(vars(cls).items()):
        if name not in before:
            type.__delattr__(cls, name)
    for name, value in before.items():
        if vars(cls).get(name, dataclasses.MISSING) is not value:
            type.__setattr__(cls, name, value)
    return cls


def define(cls: Any) -> None:
    """Finish a new module class."""
    _check_members(cls)
    cls._schema = schema = Schema(cls)
    cls.__dataclass_fields__ = schema.entries
    type.__setattr__(cls, "__dataclass_params__", _PARAMS)
    for name, field in schema.own.items():
        if name in COMMON or field.default is dataclasses.MISSING:
            if name in vars(cls) and name in schema.fields:
                delattr(cls, name)
        else:
            setattr(cls, name, field.default)
    if not _has_written_constructor(cls):
        cls.__init__ = _constructor(cls, schema)
    if cls.__hash__ is None:  # a dataclass mixin came first, or the class defines __eq__
        cls.__hash__ = object.__hash__
        if "__eq__" not in vars(cls):
            cls.__eq__ = object.__eq__
    register(cls)


@dataclasses.dataclass(init=False, repr=False, eq=False)
class _Plain:
    """Lends its dataclass settings, which `dataclasses` and `pprint` read from any dataclass."""


_PARAMS = vars(_Plain)["__dataclass_params__"]


def _check_members(cls: type) -> None:
    annotated = inspect.get_annotations(cls)
    for base in cls.__mro__:
        for name, member in vars(base).items():
            if isinstance(member, functools.cached_property):
                raise TypeError(
                    f"{cls.__name__}.{name} is a cached_property. A value cached under `jit` "
                    "would be a leaked tracer. Use `@property`, or compute it in the constructor."
                )
    for name, member in vars(cls).items():
        is_default = name in annotated and "ClassVar" not in str(annotated[name])
        if is_default or name.startswith("__"):
            continue
        for module in modules_in(member) if is_module(member) or type(member) is list else ():
            if schema_of(type(module)).kinds:
                raise TypeError(
                    f"{cls.__name__}.{name} holds a module on the class, where its weights would "
                    f"never be trained. Assign `self.{name}` in `__post_init__` or `__init__`."
                )


def generated(constructor: Callable[..., None]) -> Callable[..., None]:
    """Mark an `__init__` as one that a subclass's own fields supersede."""
    constructor._generated = True  # pyright: ignore[reportFunctionMemberAccess]
    return constructor


def is_generated(constructor: Any) -> bool:
    return getattr(constructor, "_generated", False)


def _has_written_constructor(cls: type) -> bool:
    for base in cls.__mro__[:-1]:
        members = vars(base)
        if not isinstance(base, NodeMeta) and "__dataclass_fields__" in members:
            continue
        if "__init__" in members:
            return not is_generated(members["__init__"])
    return False


def _signature(schema: Schema) -> inspect.Signature:
    positional: list[_Parameter] = []
    keyword: list[_Parameter] = []
    for name, field in schema.entries.items():
        if not field.init or not (name in schema.fields or name in schema.init_vars):
            continue
        optional = has_default(field)
        default = field.default if field.default is not dataclasses.MISSING else ...
        after_optional = bool(positional) and positional[-1].default is not _Parameter.empty
        by_keyword = field.kw_only is True or (after_optional and not optional)
        (keyword if by_keyword else positional).append(
            _Parameter(
                name,
                _Parameter.KEYWORD_ONLY if by_keyword else _Parameter.POSITIONAL_OR_KEYWORD,
                default=default if optional else _Parameter.empty,
                annotation=field.type,
            )
        )
    keyword += [
        _Parameter(name, _Parameter.KEYWORD_ONLY, default=None)
        for name in COMMON
        if name not in schema.entries
    ]
    return inspect.Signature(
        [_Parameter("self", _Parameter.POSITIONAL_ONLY), *positional, *keyword]
    )


def _constructor(cls: type, schema: Schema) -> Callable[..., None]:
    signature = _signature(schema)
    names = list(dict.fromkeys([*COMMON, *schema.fields]))

    def __init__(self: Any, /, *args: Any, **kwargs: Any) -> None:
        try:
            given = signature.bind(self, *args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(_bad_arguments(cls, signature, error)) from None
        already = storage(self)[1].fields
        for name in names:
            field = schema.fields.get(name)
            if name in given:
                setattr(self, name, given[name])
            elif field is not None and has_default(field) and name not in already:
                setattr(self, name, default_of(field))
        if hasattr(type(self), "__post_init__"):
            self.__post_init__(*(given.get(n, schema.entries[n].default) for n in schema.init_vars))

    __init__.__qualname__ = f"{cls.__qualname__}.__init__"
    __init__.__signature__ = signature  # pyright: ignore[reportFunctionMemberAccess]
    return generated(__init__)


def _bad_arguments(cls: type, signature: inspect.Signature, error: TypeError) -> str:
    bare = [p.replace(annotation=_Parameter.empty) for p in signature.parameters.values()]
    message = f"{cls.__name__}{inspect.Signature(bare[1:])}: {error}."
    if any(f"'{name}'" in str(error) for name in schema_of(cls).kinds if "missing" in str(error)):
        message += " If `init` or `__post_init__` sets it, declare it with `.node(init=False)`."
    return message


def constructor_arguments(cls: type) -> tuple[str, ...]:
    """The names that a class's constructor takes; `**` stands for any keyword."""
    if "_arguments" not in vars(cls):
        parameters = inspect.signature(cls).parameters.values()
        cls._arguments = tuple("**" if p.kind is p.VAR_KEYWORD else p.name for p in parameters)
    return cls._arguments
