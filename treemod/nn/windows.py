"""Sizes, strides and padding of the windows that convolutions and pools slide."""

import numbers
from collections.abc import Sequence
from typing import Any

import jax

from treemod.core.wording import brief
from treemod.module import Module
from treemod.nn.checks import positive
from treemod.run.scope import describe

Steps = int | Sequence[int] | None
PaddingLike = str | int | Sequence[int | Sequence[int]]
Pairs = tuple[tuple[int, int], ...]


def window(layer: Module, name: str, value: Any) -> tuple[int, ...]:
    """A size for each spatial axis. Nothing else tells those from batch axes."""
    if not isinstance(value, tuple | list) or not value:
        size = value if isinstance(value, numbers.Integral) else 3
        raise TypeError(
            f"{type(layer).__name__} needs one size for each spatial axis in `{name}`, not "
            f"{brief(value)}. Write `({size}, {size})` for images, or `({size},)` for sequences."
        )
    return tuple(positive(layer, name, size) for size in value)


def steps(layer: Module, name: str, value: Any, rank: int) -> tuple[int, ...]:
    """A stride or a dilation for each spatial axis."""
    if not isinstance(value, tuple | list):
        return (1 if value is None else positive(layer, name, value),) * rank
    if len(value) != rank:
        raise ValueError(
            f"{type(layer).__name__} has a {rank}-D window, so `{name}` is one integer or a tuple "
            f"of {rank}, not {brief(value)}."
        )
    return tuple(positive(layer, name, step) for step in value)


def padding_of(layer: Module, value: Any, rank: int, modes: tuple[str, ...]) -> str | Pairs:
    """One of `modes`, or a `(before, after)` pair for each spatial axis."""
    if isinstance(value, str) and value.upper() in modes:
        return value.upper()
    entries = value if isinstance(value, tuple | list) else [value] * rank
    pairs = [entry if isinstance(entry, tuple | list) else (entry, entry) for entry in entries]
    if len(pairs) != rank or not all(len(p) == 2 and all(map(_is_int, p)) for p in pairs):
        raise ValueError(
            f"{type(layer).__name__} cannot pad with {brief(value)}. `padding` is one of "
            f"{', '.join(map(repr, modes))}; or an integer; or, for each axis of the {rank}-D "
            "window, an integer or a `(before, after)` pair."
        )
    return tuple((int(before), int(after)) for before, after in pairs)


def for_any_rank(settings: dict[str, Any], changed: frozenset[str]) -> dict[str, Any]:
    """Write each unchanged setting that is alike on all axes as one number, to fit a new window."""
    result = dict(settings)
    for name in {"strides", "input_dilation", "kernel_dilation", "padding"} - changed:
        values = set(jax.tree.leaves(settings.get(name)))
        if len(values) == 1:
            result[name] = values.pop()
    return result


def _is_int(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def check_fits(layer: Module, x: jax.Array, y: jax.Array, size: Sequence[int]) -> None:
    """Refuse the empty output that JAX gives when a window is larger than its input."""
    if 0 in y.shape[-len(size) - 1 : -1]:
        raise ValueError(
            f"{describe(layer)} has a window of {tuple(size)}, which does not fit in the spatial "
            f"axes {x.shape[-len(size) - 1 : -1]} of an input of shape {x.shape}. Channels go on "
            "the last axis. Use a larger input, or `padding='SAME'`."
        )
