"""Find modules that a static value would hide from training."""

import contextlib
import dataclasses
import functools
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from treemod.core.storage import Node
from treemod.core.vocabulary import Hashable, Tree

_OPAQUE = (int, float, complex, str, bytes, type, types.ModuleType, np.generic, np.ndarray)


def hidden_module(value: Any) -> Any:
    """A module held by a closure, a default, a bound method, a wrapper or an attribute; or None."""
    seen: dict[int, Any] = {}
    stack = [(value, True)]
    while stack:
        value, follow_objects = stack.pop()
        if isinstance(value, Node | Tree):
            return value
        if value is None or isinstance(value, _OPAQUE) or id(value) in seen:
            continue
        seen[id(value)] = value
        stack += ((part, follow_objects) for part in _parts(value))
        # Attributes of other objects are followed one level only: a logger leads everywhere.
        transparent = (
            callable(value) or dataclasses.is_dataclass(value) or isinstance(value, Hashable)
        )
        if transparent or follow_objects:
            stack += ((part, follow_objects and transparent) for part in _attributes(value))
    return None


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list | set | frozenset | deque):
        yield from value
    elif isinstance(value, dict | types.MappingProxyType):
        yield from value.keys()
        yield from value.values()
    elif isinstance(value, types.MethodType):
        yield from (value.__self__, value.__func__)
    elif isinstance(value, types.BuiltinMethodType | types.MethodWrapperType):
        yield value.__self__
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, types.FunctionType):
        yield from (value.__defaults__, value.__kwdefaults__)
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # a variable that is not assigned yet
                yield cell.cell_contents


def _attributes(value: Any) -> Iterator[Any]:
    yield from getattr(value, "__dict__", {}).values()
    slots = getattr(type(value), "__slots__", ())
    for name in [slots] if isinstance(slots, str) else slots:
        if not name.startswith("__"):
            yield getattr(value, name, None)
