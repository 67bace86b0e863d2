"""What a summary keeps of a call's arguments and output: text and shapes, never the objects."""

import dataclasses
from collections.abc import Iterable, Iterator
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


def described(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Described:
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
    """The arrays in pytrees and plain dataclasses, in order. A module's weights are left out."""

    def visit(value: Any, above: tuple[int, ...]) -> Iterator[Any]:
        if is_traceable(value):
            yield value
        elif id(value) not in above:
            for part in _parts(value):
                yield from visit(part, (*above, id(value)))

    return list(visit(value, ()))


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, tuple | list | dict):
        return value.values() if isinstance(value, dict) else value
    if isinstance(value, Node | type):
        return ()
    if jax.tree_util.is_tree_node(type(value)):
        return jax.tree.leaves(value, is_leaf=lambda part: part is not value)
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return ()
