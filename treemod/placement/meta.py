"""Work with shapes in place of arrays."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive

from treemod.core.arrays import ARRAYS
from treemod.core.storage import leaves_of
from treemod.placement.devices import Target

_SHAPE = jax.ShapeDtypeStruct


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
    """A tree's arrays, and a function that builds the same tree around others.

    This lets any other object pass by a JAX transform, and keeps the order of plain dicts.
    """
    arrays: list[Any] = []
    plan = _take(tree, arrays)
    return arrays, functools.partial(_built, plan)  # not a closure, so that it has a fingerprint


def _built(plan: tuple[str, Any, Any], arrays: Iterable[Any]) -> Any:
    return _give(plan, iter(arrays))


def _take(value: Any, arrays: list[Any]) -> tuple[str, Any, Any]:
    if is_traceable(value):
        arrays.append(value)
        return "array", None, None
    if type(value) is dict:
        return "dict", list(value), [_take(item, arrays) for item in value.values()]
    parts, treedef = jax.tree.flatten(value, is_leaf=lambda part: type(part) is dict)
    if len(parts) == 1 and parts[0] is value:
        return "other", value, None
    return "tree", treedef, [_take(part, arrays) for part in parts]


def _give(plan: tuple[str, Any, Any], arrays: Iterator[Any]) -> Any:
    form, about, parts = plan
    if parts is None:
        return next(arrays) if form == "array" else about
    filled = [_give(part, arrays) for part in parts]
    return dict(zip(about, filled, strict=True)) if form == "dict" else about.unflatten(filled)


unknown_p = Primitive("treemod_unknown")
unknown_p.def_abstract_eval(lambda *, aval: aval)


def unknown(shape: jax.ShapeDtypeStruct, keep_split: bool) -> jax.Array:
    """A tracer of this shape that has no value, and that a jaxpr shows to have none.

    With `keep_split`, its type is split along `Explicit` axes as the shape is.
    """
    aval = jax.typeof(shape)
    split = {"sharding": aval.sharding} if keep_split and any(aval.sharding.spec) else {}
    return unknown_p.bind(aval=jax.core.ShapedArray(aval.shape, aval.dtype, **split))
