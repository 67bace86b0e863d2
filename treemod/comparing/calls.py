"""What is kept of each call in either model, whichever library ran it."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from treemod.core.paths import join
from treemod.core.storage import is_module

LAST = -1  # the axis of the features in PyTorch's dense layers


class Layer(NamedTuple):
    path: str  # as in a list: `layers.3.norm` for a copy in a `Scan`
    names: tuple[str, ...]  # all that it may be matched by
    module: str  # the name of its class
    entries: tuple[str, ...] = ()  # the names of its own weights
    training: bool = False
    is_recurrent: bool = False  # our `GRU` or `LSTM`, or a wrapper of one

    def is_within(self, other: "Layer") -> bool:
        return not other.path or self.path.startswith(f"{other.path}.")


class Call(NamedTuple):
    layer: Layer
    given: np.ndarray | None  # the first array among its arguments
    outputs: dict[str, np.ndarray]
    is_spatial: bool  # a convolution, or another layer that PyTorch has channels first
    axis: int | None = None  # of a PyTorch layer's channels or features, if its type says


class Recording(NamedTuple):
    calls: list[Call]  # in the order in which they returned, so the whole model is last
    hidden: tuple[str, ...] = ()  # the layers that ran where their values could not be read
    is_torch: bool = False
    has_time_first: bool = False  # some layer has `batch_first=False`


def named_arrays(value: Any, is_array: Callable[[Any], bool], name: str = "") -> dict[str, Any]:
    """The arrays in a value, in order, by their keys, fields and positions."""
    if is_array(value):
        return {name: value}
    return {
        inner: array
        for key, part in _parts(value).items()
        for inner, array in named_arrays(part, is_array, join(name, key)).items()
    }


def _parts(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if is_module(value):
        return {}
    if dataclasses.is_dataclass(type(value)):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if jax.tree_util.is_tree_node(type(value)):
        return dict(enumerate(jax.tree.leaves(value, is_leaf=lambda part: part is not value)))
    return {}


def first_array(arguments: Any, is_array: Callable[[Any], bool]) -> Any:
    return next(iter(named_arrays(arguments, is_array).values()), None)
