"""Find modules that a static value would hide from training."""

import contextlib
import dataclasses
import dis
import enum
import functools
import logging
import sys
import types
import weakref
from collections import deque
from collections.abc import ItemsView, Iterator, KeysView, ValuesView
from typing import Any

import numpy as np

from treemod.core.storage import Node
from treemod.core.vocabulary import Hashable, Tree


class Opaque:
    """A static value that may refer to modules, since it never calls them."""

    __slots__ = ()


# A logger is among these because it leads to everything.
_OPAQUE = (int, float, str, bytes, types.NoneType, type, types.ModuleType, enum.Enum, Opaque)
_OPAQUE += (complex, np.generic, np.ndarray, np.dtype, logging.Logger)
_COLLECTIONS = (tuple, list, set, frozenset, deque)

# How many ordinary objects to look through. Functions, containers and dataclasses don't count.
_REACH = 3


def hidden_modules(value: Any) -> Iterator[Any]:
    """The modules held by a closure, a default, a bound method, a wrapper or an attribute."""
    seen: dict[int, Any] = {}
    queue = deque([(value, _REACH)])
    while queue:
        value, reach = queue.popleft()
        cls = type(value)
        if issubclass(cls, _OPAQUE) or id(value) in seen or _belongs_to_jax(value):
            continue
        seen[id(value)] = value
        if issubclass(cls, Node) or Tree in cls.__mro__:
            yield value
            continue
        parts = _parts(value)
        if cls not in (tuple, list, dict):
            reach -= not (callable(value) or cls is Hashable or dataclasses.is_dataclass(cls))
            parts += _attributes(value) if reach >= 0 else ()
        queue += [(part, reach) for part in parts if not issubclass(type(part), _OPAQUE)]


def _belongs_to_jax(value: Any) -> bool:
    """Whether a value is one of JAX's own functions, whose many wrappers are slow to search."""
    if type(value) is not types.FunctionType and not type(value).__module__.startswith("jax"):
        return False
    home, name = str(getattr(value, "__module__", "")), str(getattr(value, "__name__", ""))
    return (
        home.startswith("jax.")
        and home in sys.modules
        and vars(sys.modules[home]).get(name) is value
    )


def _parts(value: Any) -> list[Any]:
    if isinstance(value, _COLLECTIONS):
        return list(value)
    if isinstance(value, dict | types.MappingProxyType):
        return [*value.keys(), *value.values()]
    if isinstance(value, types.FunctionType):
        return [value.__defaults__, value.__kwdefaults__, *_variables(value)]
    if isinstance(value, types.MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, types.BuiltinMethodType | types.MethodWrapperType):
        return [value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, weakref.ref):
        return [value()]
    return list(value) if isinstance(value, KeysView | ValuesView | ItemsView) else []


def _variables(function: types.FunctionType) -> Iterator[Any]:
    """A function's closure, and any module that it reads as a global, as it would in a notebook."""
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # a variable that is not assigned yet
            yield cell.cell_contents
    codes = [function.__code__]
    for code in codes:
        codes += [const for const in code.co_consts if isinstance(const, types.CodeType)]
        named = {n for n in code.co_names if issubclass(type(function.__globals__.get(n)), Node)}
        for instruction in dis.get_instructions(code) if named else ():
            if instruction.opname == "LOAD_GLOBAL" and instruction.argval in named:
                yield function.__globals__[instruction.argval]


def _attributes(value: Any) -> list[Any]:
    """What an object stores, read without running any code of its class."""
    found: list[Any] = []
    with contextlib.suppress(AttributeError):
        found += object.__getattribute__(value, "__dict__").values()
    for base in type(value).__mro__:
        for member in vars(base).values() if "__slots__" in vars(base) else ():
            if isinstance(member, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):  # an empty slot
                    found.append(member.__get__(value))
    return found
