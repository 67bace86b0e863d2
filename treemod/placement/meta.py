"""Work with shapes in place of arrays, as the meta device and `init` do."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive

from treemod.core.arrays import ARRAYS
from treemod.core.storage import leaves_of
from treemod.placement.devices import Target

_SHAPE = jax.ShapeDtypeStruct

# A value without its arrays: its form ("array", "dict", "tree" or "other"), then its keys, its
# treedef or the value itself, and then the outlines of its parts.
_Outline: TypeAlias = tuple[str, Any, Any]


def is_meta(*trees: Any) -> bool:
    """Whether any leaf is only a shape."""
    return _SHAPE in map(type, leaves_of(trees))


def shape_of(array: Any, sharding: Target | None = None) -> jax.ShapeDtypeStruct:
    dtype = array.dtype
    if isinstance(array, np.ndarray):
        dtype = jax.dtypes.canonicalize_dtype(dtype)
    return _SHAPE(array.shape, dtype, sharding=sharding)


def is_traceable(value: object) -> bool:
    """Whether a value is an array that JAX computes with; not one of strings, dates or objects."""
    if isinstance(value, np.ndarray):
        dtype = value.dtype
        is_number = dtype.kind not in "mM" and jnp.issubdtype(dtype, np.number)
        return is_number or dtype in (np.bool_, jax.dtypes.float0)
    return isinstance(value, ARRAYS)


def split_arrays(tree: Any) -> tuple[list[Any], Callable[[Iterable[Any]], Any]]:
    """A tree's arrays, and a function that builds the same tree around other arrays.

    Only the arrays then go through a JAX transform. Any other object is kept as it is, and plain
    dicts keep their order.
    """
    arrays: list[Any] = []
    outline = _take_arrays(tree, arrays)
    # Unlike a closure, a `partial` is compared by its contents when it is used in a cache key.
    return arrays, functools.partial(_rebuild, outline)


def _rebuild(outline: _Outline, arrays: Iterable[Any]) -> Any:
    return _put_arrays(outline, iter(arrays))


def _take_arrays(value: Any, arrays: list[Any]) -> _Outline:
    if is_traceable(value):
        arrays.append(value)
        return "array", None, None
    if type(value) is dict:
        return "dict", list(value), [_take_arrays(item, arrays) for item in value.values()]
    parts, treedef = jax.tree.flatten(value, is_leaf=lambda part: type(part) is dict)
    if len(parts) == 1 and parts[0] is value:
        return "other", value, None
    return "tree", treedef, [_take_arrays(part, arrays) for part in parts]


def _put_arrays(outline: _Outline, arrays: Iterator[Any]) -> Any:
    form, details, parts = outline
    if parts is None:
        return next(arrays) if form == "array" else details
    filled = [_put_arrays(part, arrays) for part in parts]
    return dict(zip(details, filled, strict=True)) if form == "dict" else details.unflatten(filled)


unknown_p = Primitive("treemod_unknown")
unknown_p.def_abstract_eval(lambda *, aval: aval)


def unknown(shape: jax.ShapeDtypeStruct, keep_split: bool) -> jax.Array:
    """A tracer of this shape, for an input that is only a shape.

    It is the result of the primitive `unknown_p`, so `init` can tell from a jaxpr whether a weight
    needs its value. With `keep_split`, its type is split along `Explicit` axes as the shape is.
    """
    aval = jax.typeof(shape)
    split = {"sharding": aval.sharding} if keep_split and any(aval.sharding.spec) else {}
    return unknown_p.bind(aval=jax.core.ShapedArray(aval.shape, aval.dtype, **split))
