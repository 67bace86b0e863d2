"""Sizes, strides and padding of the windows that convolutions and pools slide."""

import numbers
from collections.abc import Sequence

import jax

from treemod.core.wording import brief
from treemod.module import Module
from treemod.nn.checks import positive
from treemod.nn.layer import Settings
from treemod.run.scope import describe

Steps = int | Sequence[int] | None
PaddingLike = str | int | Sequence[int | Sequence[int]]
Pairs = tuple[tuple[int, int], ...]


def as_window(layer: Module, name: str, value: object) -> tuple[int, ...]:
    """A size for each spatial axis. Their number says how many of the input's axes are spatial."""
    if not isinstance(value, tuple | list) or not value:
        size = value if isinstance(value, numbers.Integral) else 3
        raise TypeError(
            f"{type(layer).__name__} needs one size for each spatial axis in `{name}`, not "
            f"{brief(value)}. Write `({size}, {size})` for images, or `({size},)` for sequences."
        )
    return tuple(positive(layer, name, size) for size in value)


def as_steps(layer: Module, name: str, value: object, rank: int) -> tuple[int, ...]:
    """A stride or a dilation for each spatial axis."""
    if not isinstance(value, tuple | list):
        return (1 if value is None else positive(layer, name, value),) * rank
    if len(value) != rank:
        raise ValueError(
            f"{type(layer).__name__} has a {rank}-D window, so `{name}` is one integer or a tuple "
            f"of {rank}, not {brief(value)}."
        )
    return tuple(positive(layer, name, step) for step in value)


def as_padding(layer: Module, value: object, rank: int, modes: tuple[str, ...]) -> str | Pairs:
    """One of `modes`, or a `(before, after)` pair for each spatial axis."""
    if isinstance(value, str) and value.upper() in modes:
        return value.upper()
    entries = value if isinstance(value, tuple | list) else [value] * rank
    pairs = tuple(pair for entry in entries if (pair := _as_pair(entry)))
    if not len(pairs) == len(entries) == rank:
        raise ValueError(
            f"{type(layer).__name__} cannot pad with {brief(value)}. `padding` is one of "
            f"{', '.join(map(repr, modes))}; or an integer; or, for each axis of the {rank}-D "
            "window, an integer or a `(before, after)` pair."
        )
    return pairs


def _as_pair(entry: object) -> tuple[int, int] | None:
    """The padding before and after one axis; None unless `entry` is one or two integers."""
    match entry if isinstance(entry, tuple | list) else (entry, entry):
        case numbers.Integral() as before, numbers.Integral() as after:
            return None if bool in (type(before), type(after)) else (int(before), int(after))
    return None


def collapse_equal_axes(settings: Settings, changed: frozenset[str]) -> Settings:
    """Write each unchanged setting that is alike on all axes as one number, to fit a new window."""
    result = dict(settings)
    for name in {"strides", "input_dilation", "kernel_dilation", "padding"} - changed:
        values = set(jax.tree.leaves(settings.get(name)))
        if len(values) == 1:
            result[name] = values.pop()
    return result


def check_fits(layer: Module, x: jax.Array, y: jax.Array, size: Sequence[int]) -> None:
    """Refuse the empty output that JAX gives when a window is larger than its input."""
    if 0 in y.shape[-len(size) - 1 : -1]:
        raise ValueError(
            f"{describe(layer)} has a window of {tuple(size)}, which does not fit in the spatial "
            f"axes {x.shape[-len(size) - 1 : -1]} of an input of shape {x.shape}. Channels go on "
            "the last axis. Use a larger input, or `padding='SAME'`."
        )
