"""The constructor that a module's annotated fields give it."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from treemod.core.annotations import read_signature
from treemod.core.fields import COMMON, Field, Schema, default_of, has_default, schema_of
from treemod.core.storage import Node, fields_of

F = TypeVar("F", bound=Callable[..., None])

_Parameter = inspect.Parameter


def generated(constructor: F) -> F:
    """Mark an `__init__` as one that a subclass's own fields supersede."""
    vars(constructor)["_generated"] = True
    return constructor


def is_generated(constructor: object) -> bool:
    return getattr(constructor, "_generated", False)


def signature_of(schema: Schema) -> inspect.Signature:
    """As in a dataclass, but a required field that follows an optional one is keyword-only."""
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
    # An override that gives a required field a default never moves the arguments after it.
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


def generate_constructor(cls: type) -> Callable[..., None]:
    fill = _Filler(cls)

    # The work is in `_Filler`, because cloudpickle copies this function's code with its class.
    def __init__(self: Node, /, *args: Any, **kwargs: Any) -> None:
        fill(self, args, kwargs)

    __init__.__qualname__ = f"{cls.__qualname__}.__init__"
    vars(__init__)["__signature__"] = fill.signature
    return generated(__init__)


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
        # `Signature.bind` is slow, so it is only asked to say what is wrong.
        if (
            len(given) < len(args) + len(kwargs)
            or not given.keys() <= self.allowed
            or not missing <= optional.keys()
        ):
            try:
                excused = dict.fromkeys(missing & optional.keys())
                self.signature.bind(module, *args, **excused, **kwargs)
            except TypeError as error:
                raise TypeError(_bad_arguments(self.cls, self.signature, error)) from None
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


def _bad_arguments(cls: type, signature: inspect.Signature, error: TypeError) -> str:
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
