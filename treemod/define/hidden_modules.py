"""Find modules that training would miss: those inside settings, and those of other libraries.

JAX does not look inside a setting. So a layer that is held by a closure, a `partial` or a config
object would never get a gradient, and `values.py` refuses the setting.
"""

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

from treemod.core import Hashable, Tree
from treemod.core.fingerprints import Opaque, attributes_of
from treemod.core.storage import Node, fields_of

# Types that are not searched. A logger refers to every other logger and handler in the program.
_NOT_SEARCHED = (int, float, str, bytes, types.NoneType, type, types.ModuleType, enum.Enum)
_NOT_SEARCHED += (Opaque, complex, np.generic, np.ndarray, np.dtype, logging.Logger)
_COLLECTIONS = (tuple, list, set, frozenset, deque)

# How many objects deep to follow attributes. Functions, containers and dataclasses don't count.
_MAX_OBJECTS = 3


def hidden_modules(value: Any) -> Iterator[Node | Tree]:
    """The modules that a value reaches by a closure, default, global, wrapper or attribute."""
    return _find_instances(value, (Node, Tree))


def _find_instances(value: Any, classes: tuple[type, ...]) -> Iterator[Any]:
    """The instances of `classes` that a value refers to, nearest first. They are not entered."""
    wanted = frozenset(classes)
    seen: dict[int, object] = {}  # holds each value, so that its id is not reused
    queue = deque([(value, _MAX_OBJECTS)])
    while queue:
        value, objects_left = queue.popleft()
        cls = type(value)
        if issubclass(cls, _NOT_SEARCHED) or id(value) in seen or _belongs_to_jax(value):
            continue
        seen[id(value)] = value
        if not wanted.isdisjoint(cls.__mro__):
            yield value
            continue
        parts = _referents(value, wanted - {Tree})
        if cls not in (tuple, list, dict):
            if not (callable(value) or cls is Hashable or dataclasses.is_dataclass(cls)):
                objects_left -= 1
            parts += attributes_of(value).values() if objects_left >= 0 else ()
        queue += [
            (part, objects_left) for part in parts if not issubclass(type(part), _NOT_SEARCHED)
        ]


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


def _referents(value: Any, wanted: frozenset[type]) -> list[Any]:
    """What a container, function, method or weak reference refers to, apart from its attributes."""
    if isinstance(value, _COLLECTIONS):
        return list(value)
    if isinstance(value, dict | types.MappingProxyType):
        return [*value.keys(), *value.values()]
    if isinstance(value, types.FunctionType):
        return [value.__defaults__, value.__kwdefaults__, *_variables(value, wanted)]
    if isinstance(value, types.MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, types.BuiltinMethodType | types.MethodWrapperType):
        return [value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, weakref.ref):
        return [value()]
    return list(value) if isinstance(value, KeysView | ValuesView | ItemsView) else []


def _variables(function: types.FunctionType, wanted: frozenset[type]) -> Iterator[Any]:
    """The values in a function's closure, and the globals of a `wanted` class that it reads."""
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # a variable that is not assigned yet
            yield cell.cell_contents
    codes = [function.__code__]
    for code in codes:
        codes += [const for const in code.co_consts if isinstance(const, types.CodeType)]
        classes = {name: type(function.__globals__.get(name)) for name in code.co_names}
        named = {name for name, cls in classes.items() if not wanted.isdisjoint(cls.__mro__)}
        for instruction in dis.get_instructions(code) if named else ():
            if instruction.opname == "LOAD_GLOBAL" and instruction.argval in named:
                yield function.__globals__[instruction.argval]


# Recognize the modules of other libraries, and find the NNX state that a call would change.
#
# No library is imported here. If the user has not imported it, no value can be one of its objects.


# Each library's package, and those of its classes that `tm.nn.Foreign` wraps.
_LIBRARIES = {
    "flax.linen": ["Module"],
    "flax.nnx": ["Module"],
    "equinox": ["Module"],
    "haiku": ["Transformed", "TransformedWithState"],
}

USE_FOREIGN = "Store `tm.nn.Foreign(module)` instead, in a field with no declaration."


def library_of(value: object) -> str | None:
    """The name of the library, such as "equinox", if a value is one of its modules; else None."""
    for package, names in _LIBRARIES.items():
        library = sys.modules.get(package)
        if library and isinstance(value, tuple(getattr(library, name) for name in names)):
            return package
    return None


def wrapping_fix(value: object, otherwise: str) -> str:
    """Advice for an error: to wrap the value if it is another library's module, or `otherwise`."""
    if (library := library_of(value)) is None:
        return otherwise
    return f"It is a module of {library}: wrap it in `tm.nn.Foreign` first."


def unbound_linen_note(module: Node) -> str:
    """A sentence for the error of a failed call, if a field holds an unwrapped Linen module."""
    for name, value in fields_of(module).items():
        if library_of(value) == "flax.linen" and value.scope is None:
            return f" Its field {name!r} is a Linen module: to call it, use `tm.nn.Foreign`."
    return ""


def nnx_state(value: object) -> list[str]:
    """The paths of the NNX variables that a value holds or refers to, other than its weights."""
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return []
    return [
        ".".join(map(str, path)) or type(part).__name__
        for graph in _find_instances(value, (nnx.Pytree, nnx.Variable, Node))
        if not isinstance(graph, Node)
        for path, part in nnx.iter_graph(graph)
        if isinstance(part, nnx.Variable) and not isinstance(part, nnx.Param)
    ]
