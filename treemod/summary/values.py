"""Write values, settings and a call's arguments as text that is the same in every process."""

import collections
import dataclasses
import enum
import functools
import math
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any, NamedTuple, cast

import jax
import jax.core
import numpy as np

from treemod.core import Hashable, Nothing
from treemod.core.arrays import CONCRETE_TYPES, DType, is_donated, is_typed_key
from treemod.core.fields import read_signature, schema_of
from treemod.core.kinds import Initializer
from treemod.core.spec import Layout
from treemod.core.storage import Node
from treemod.core.tracing import is_eager
from treemod.core.wording import listing, printable, shape_text
from treemod.placement.meta import is_traceable, shape_of, split_arrays

SHAPED = (jax.core.ShapedArray, jax.ShapeDtypeStruct, jax.core.Tracer, np.ndarray, jax.Array)

_MOST_ITEMS = 16
_LONGEST = 200
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_DTYPE = r"bool|b?float\d\w*|u?int\d+|complex\d+|key<\w+>"
# Strings are matched so that nothing in them is taken for an array. A list has no dtype.
_STRING_OR_SHAPE = re.compile(rf"{_STRING}|(?<![\w\]])({_DTYPE}|)\[([\d, ]*)\]")


def value_text(value: Any) -> str:
    """Write a value on one line: arrays as shapes, functions by name, containers item by item."""
    if isinstance(value, SHAPED):
        return shape_text(value.dtype, value.shape)
    try:
        return printable(_object_text(value))
    except Exception:  # a model may take an object whose repr fails, or that nests too deep
        return printable(f"<{type(value).__name__}>")


def scalar_text(value: Any) -> str:
    """Write the value of an array that is one known number. Anything else gives `""`."""
    is_known = isinstance(value, np.ndarray | np.generic | int | float) or (
        type(value) in CONCRETE_TYPES and not value.is_deleted() and value.is_fully_replicated
    )
    if not is_known or np.ndim(value) or (isinstance(value, jax.Array) and is_typed_key(value)):
        return ""
    if not isinstance(number := np.asarray(value).item(), int | float | complex):
        return ""
    return str(number) if isinstance(number, int) else f"{number:.6g}"


def contents_text(value: Any) -> str:
    """Like `value_text`, but a scalar is written as `int32(3)`, and a donated array says so."""
    arrays, rebuild = split_arrays(value)
    if not any(is_donated(array) or scalar_text(array) for array in arrays):
        return value_text(value)
    return value_text(rebuild(map(_Contents, arrays)))


class _Contents:
    def __init__(self, array: Any) -> None:
        self.array = array

    def __repr__(self) -> str:
        if number := scalar_text(self.array):
            return f"{self.array.dtype}({number})"
        text = value_text(self.array)
        return f"<donated {text}>" if is_donated(self.array) else text


def result_text(module: Node) -> str:
    """Write a metric's value as `compute()=0.75`, if the class asks for that and it is known."""
    if not getattr(type(module), "_shows_result", False) or not is_eager():
        return ""
    try:
        with jax.debug_nans(False):  # an empty metric gives NaN
            text = scalar_text(cast(Any, module).compute())
    except Exception:  # its leaves may be donated, or be only shapes or labels
        return ""
    return text and f"compute()={text}"


@reprlib.recursive_repr()
def _object_text(value: Any) -> str:
    if isinstance(value, Node):
        return f"{type(value).__name__}(...)"
    if isinstance(value, Nothing):
        return "Nothing"
    if isinstance(value, Hashable):
        return value_text(value.value)
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, np.dtype | np.number | np.bool_):
        return str(value)
    if isinstance(value, Initializer):
        return f"Initializer({'' if value.shape is None else value.shape})"
    if isinstance(value, functools.partial):
        return _call_text("partial", (value.func, *value.args), value.keywords)
    if isinstance(value, tuple | list | Mapping | Set):
        return _container_text(value)
    if callable(value) and isinstance(name := getattr(value, "__name__", None), str):
        return name
    if dataclasses.is_dataclass(value):
        shown = (field.name for field in dataclasses.fields(value) if field.repr)
        return _call_text(type(value).__name__, (), {n: getattr(value, n, None) for n in shown})
    if jax.tree_util.is_tree_node(type(value)) and (leaves := jax.tree.leaves(value)):
        return _call_text(type(value).__name__, tuple(leaves), {})
    text = repr(value)
    if not isinstance(value, str):
        text = _ADDRESS.sub("", " ".join(text.split()))
    cut = len(text) > _LONGEST and not isinstance(value, int)
    return f"{text[:_LONGEST]}..." if cut else text


def _container_text(value: Any) -> str:
    if hasattr(value, "_asdict"):
        return _call_text(type(value).__name__, (), value._asdict())
    if isinstance(value, Mapping):
        items = (f"{value_text(key)}: {value_text(item)}" for key, item in value.items())
        return f"{{{listing(items, _MOST_ITEMS)}}}"
    if isinstance(value, Set):
        return f"{{{listing(sorted(map(value_text, value)), _MOST_ITEMS)}}}" if value else "set()"
    inside = listing(map(value_text, value), _MOST_ITEMS)
    if isinstance(value, list):
        return f"[{inside}]"
    return f"({inside},)" if len(value) == 1 else f"({inside})"


def _call_text(name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> str:
    return f"{name}({listing(argument_texts(args, kwargs), _MOST_ITEMS)})"


def argument_texts(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[str, ...]:
    named = (f"{printable(name)}={value_text(value)}" for name, value in kwargs.items())
    return (*map(value_text, args), *named)


def with_arrays_as(write: Callable[[str, str], str], text: str) -> str:
    """Rewrite a value's text, with `write(dtype, sizes)` in place of each `dtype[sizes]`."""
    return _STRING_OR_SHAPE.sub(lambda m: write(m[1], m[2]) if m[1] else m[0], text)


def short_shapes(text: str, usual_dtype: str, rename: Callable[[str], str] = str) -> str:
    """Rewrite a value's text with no spaces in its shapes, and without the usual dtype."""

    def array(dtype: str, sizes: str) -> str:
        return f"{'' if dtype == usual_dtype else rename(dtype)}[{sizes.replace(' ', '')}]"

    return with_arrays_as(array, text)


def count_dtypes(texts: Iterable[str]) -> collections.Counter[str]:
    """Count the dtypes in values' texts, with `""` for each list that looks like a shape."""
    counts = collections.Counter[str]()
    for text, times in collections.Counter(texts).items():
        for found in _STRING_OR_SHAPE.finditer(text):
            if found[1] is not None:
                counts[found[1]] += times
    return counts


def array_bytes(dtype: DType, shape: tuple[int, ...]) -> int:
    return (math.prod(shape) * _bits(dtype) + 7) // 8


@functools.lru_cache(maxsize=64)
def _bits(dtype: DType) -> int:
    if isinstance(dtype, np.dtype) and dtype.kind == "V" and dtype.itemsize == 1:
        return jax.dtypes.itemsize_bits(dtype)  # devices pack int4 and its like
    return 8 * dtype.itemsize


class ShownSettings:
    """Chooses which of a module's settings to show, and caches that for each layout."""

    def __init__(self) -> None:
        self._parameters = functools.cache(lambda cls: read_signature(cls).parameters)
        self.shown = functools.cache(self._shown)
        self.arguments = functools.cache(self._arguments)

    def _shown(self, layout: Layout) -> dict[str, str]:
        """Write the settings, but for private ones and keyword-only ones at their default."""
        parameters = self._parameters(layout.cls)
        shown = {}
        for name, value in layout.statics.items():
            if name.startswith("_") or is_hidden(layout.cls, name):
                continue
            parameter = parameters.get(name)
            if parameter is None and value is None and getattr(layout.cls, name, True) is None:
                continue  # an option of a base class, which is turned off
            is_option = parameter is not None and parameter.kind is parameter.KEYWORD_ONLY
            if not (parameter and is_option and _is_default(value, parameter.default)):
                shown[name] = value_text(value)
        return shown

    def _arguments(self, layout: Layout) -> tuple[str, ...]:
        """Write those that the constructor takes as `name=value`, in its order."""
        shown = self.shown(layout)
        return tuple(f"{n}={shown[n]}" for n in self._parameters(layout.cls) if n in shown)


def _is_default(value: Any, default: Any) -> bool:
    """Whether a setting is at its default, perhaps repeated for each axis as `strides=1` is."""
    per_axis = type(default) is int and type(value) is tuple and len(value) > 0
    return all(value_text(v) == value_text(default) for v in (value if per_axis else (value,)))


def is_hidden(cls: type, name: str) -> bool:
    """Whether a field is declared with `repr=False`."""
    field = schema_of(cls).fields.get(name)
    return field is not None and not field.repr


# What a summary keeps of a call's arguments and output: text and shapes, never the objects.


class Described(NamedTuple):
    texts: tuple[str, ...]  # one for each argument
    shapes: tuple[tuple[int, ...], ...]  # one for each array in them
    nbytes: int
    types: tuple[str, ...]  # each of those arrays as text


def describe(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Described:
    arrays = arrays_in((*args, *kwargs.values()))
    if any(isinstance(array, np.ndarray) for array in arrays):  # JAX would narrow its dtype
        found, rebuild = split_arrays((args, kwargs))
        args, kwargs = rebuild(map(_narrowed, found))
        arrays = list(map(_narrowed, arrays))
    return Described(
        argument_texts(args, kwargs),
        tuple(array.shape for array in arrays),
        sum(array_bytes(array.dtype, array.shape) for array in arrays),
        tuple(shape_text(array.dtype, array.shape) for array in arrays),
    )


def _narrowed(array: Any) -> Any:
    return shape_of(array) if isinstance(array, np.ndarray) else array


def arrays_in(value: Any) -> list[Any]:
    """The arrays in a pytree, in order, and JAX's arrays in its plain dataclasses.

    A module's weights are left out.
    """
    arrays, seen, waiting = [], {}, [(value, False)]
    while waiting:
        value, in_dataclass = waiting.pop()
        if isinstance(value, jax.Array) if in_dataclass else is_traceable(value):
            arrays.append(value)
            continue
        in_dataclass = in_dataclass or _is_plain_dataclass(value)
        if in_dataclass and id(value) in seen:  # unlike pytrees, these may refer to each other
            continue
        seen[id(value)] = value
        waiting += [(part, in_dataclass) for part in _parts(value)][::-1]
    return arrays


def _is_plain_dataclass(value: object) -> bool:
    return dataclasses.is_dataclass(type(value)) and not jax.tree_util.is_tree_node(type(value))


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, tuple | list | dict):
        return value.values() if isinstance(value, dict) else value
    if _is_plain_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if jax.tree_util.is_tree_node(type(value)) and not isinstance(value, Node):
        return jax.tree.leaves(value, is_leaf=lambda part: part is not value)
    return ()
