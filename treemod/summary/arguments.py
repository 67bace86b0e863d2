"""What a summary keeps of a call's arguments and output: text and shapes, never the objects."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from treemod.core.storage import Node
from treemod.placement.meta import is_traceable, shape_of, split_arrays
from treemod.summary.values import argument_texts, array_bytes


class Described(NamedTuple):
    texts: tuple[str, ...]  # one for each argument
    shapes: tuple[tuple[int, ...], ...]  # one for each array in them
    nbytes: int


def described(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Described:
    arrays = arrays_in((*args, *kwargs.values()))
    if any(isinstance(array, np.ndarray) for array in arrays):  # JAX would narrow its dtype
        found, rebuild = split_arrays((args, kwargs))
        args, kwargs = rebuild(map(_narrowed, found))
        arrays = list(map(_narrowed, arrays))
    return Described(
        argument_texts(args, kwargs),
        tuple(array.shape for array in arrays),
        sum(array_bytes(array.dtype, array.shape) for array in arrays),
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
