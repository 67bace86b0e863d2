"""Check the settings, inputs and weights of layers, with errors that name the layer."""

import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from treemod.core.arrays import JAX_ARRAY_TYPES, is_tracer
from treemod.core.wording import brief
from treemod.define.hidden_modules import wrapping_fix
from treemod.module import Module
from treemod.placement.dtypes import is_floating
from treemod.run.runs import is_dry_run
from treemod.run.scope import describe

# A layer's input. A layer on the meta device also takes a shape without values.
ArrayInput = jax.typing.ArrayLike | jax.ShapeDtypeStruct

Axes = int | Sequence[int]
Steps = int | Sequence[int] | None
PaddingLike = str | int | Sequence[int | Sequence[int]]
Pairs = tuple[tuple[int, int], ...]

# The dtypes that layers compute in.
USUAL_DTYPES = frozenset(map(np.dtype, (jnp.bfloat16, "f2", "f4", "f8", "c8", "c16")))


def positive(layer: Module, name: str, value: Any) -> int:
    """A size argument, as a Python int. One that is symbolic, under `jax.export`, stays so."""
    if jax.export.is_symbolic_dim(value):
        return cast(int, value)
    try:
        size = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        size = None
    if size is None or size < 1:
        raise (TypeError if size is None else ValueError)(
            f"{type(layer).__name__} needs a positive integer for `{name}`, not {brief(value)}."
        )
    return size


def number_between(
    layer: Module, name: str, value: object, low: float, high: float = math.inf
) -> float:
    """A constructor's real argument, as a Python float."""
    number = float(value) if isinstance(value, numbers.Real) and type(value) is not bool else None
    if number is None or not low <= number <= high:
        span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise (TypeError if number is None else ValueError)(
            f"{type(layer).__name__} needs a number {span} for `{name}`, not {brief(value)}."
        )
    return number


def wrapped_module(
    wrapper: Module, module: object, fix: str = "For a function, use `tm.nn.Lambda(f)`."
) -> Module:
    """A wrapper's argument, which must be a module."""
    if not isinstance(module, Module):
        fix = wrapping_fix(module, fix)
        raise TypeError(f"{type(wrapper).__name__} wraps a module, not {brief(module)}. {fix}")
    return module


def as_axes(layer: Module, name: str, value: Axes | None) -> tuple[int, ...] | None:
    """A constructor's argument of one or more axes, as a tuple."""
    if value is None:
        return None
    try:
        axes = tuple(map(operator.index, cast(Any, value if np.iterable(value) else [value])))
    except TypeError:
        axes = ()
    if not axes:
        raise TypeError(
            f"{type(layer).__name__} needs one or more axes for `{name}`, such as -1 or (1, 2), "
            f"not {brief(value)}."
        )
    return axes


def axes_of(layer: Module, x: jax.Array, axes: Sequence[int]) -> tuple[int, ...]:
    """Axes of the input, counted from the front, in order."""
    return tuple(sorted({axis_of(layer, x, axis) for axis in axes}))


def axis_of(layer: Module, x: jax.Array, axis: int) -> int:
    """An axis of the input, counted from the front."""
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(
            f"{describe(layer)} works on axis {axis}, which an input of shape {x.shape} lacks."
        )
    return axis % x.ndim


def as_array(layer: Module, x: Any, min_rank: int = 1) -> jax.Array:
    """A call's input, which must be an array of at least this rank."""
    if type(x) not in JAX_ARRAY_TYPES:
        if not isinstance(x, jax.Array | np.ndarray | np.generic | float | int):
            raise TypeError(f"{describe(layer)} takes an array, not {brief(x)}.")
        x = jnp.asarray(x)
        JAX_ARRAY_TYPES.add(type(x))
    if len(x.shape) < min_rank:
        raise ValueError(
            f"{describe(layer)} expected an input with at least {min_rank} "
            f"{'axis' if min_rank == 1 else 'axes'}, but got shape {x.shape}."
        )
    return x


def check_width(layer: Module, x: jax.Array, expected: int | None, axis: int = -1) -> None:
    if x.shape[axis] != expected:
        raise ValueError(
            f"{describe(layer)} expected {expected} input features, but got {x.shape[axis]} "
            f"(an input of shape {x.shape}). Features go on the last axis; a layer keeps the "
            "width that it was initialized with."
            if axis == -1
            else f"{describe(layer)} expected {expected} features on axis {axis}, but got "
            f"{x.shape[axis]} (an input of shape {x.shape})."
        )


def check_shape(layer: Module, name: str, weight: Any, shape: tuple[int, ...]) -> None:
    if getattr(weight, "shape", None) != shape:  # broadcasting might let it through
        fix = (
            "To change its size, make a new layer. Call a stack of layers under `jax.vmap`; of a "
            "`Scan` or a `Stack`, call the whole or one member, `stack[i]`."
            if hasattr(weight, "shape")
            else "Call the whole model, or `merge` this part back into it."
        )
        raise ValueError(
            f"{describe(layer)} expects {name} of shape {shape}, but has {brief(weight)}. {fix}"
        )


def checked_weight(
    layer: Module, name: str, weight: Any, shape: tuple[int, ...], x: jax.Array | None = None
) -> Any:
    """A weight that is fit to compute with, which a `map` or a `replace` may have changed.

    A float8 weight is cast to the dtype of the input `x`.
    """
    check_shape(layer, name, weight, shape)
    if weight.dtype in USUAL_DTYPES:
        return weight
    if is_float8(weight):
        return weight if x is None else weight.astype(x.dtype if is_floating(x) else np.float32)
    # A subclass with its own call may apply the scales that such weights need.
    if len(shape) == 1 or _overrides_call(layer):
        return weight
    if is_dry_run(layer):  # `init` and `tabulate` only want shapes
        return weight.astype(np.float32)
    raise TypeError(
        f"{describe(layer)} has {brief(weight)} for its {name}, and no scale to read it by. To "
        "store weights in 8 bits, wrap the original layer in `tm.nn.Quantized`. If these "
        f"values are meant, use `model.map(lambda w: w.astype('float32'), '**.{name}')`."
    )


def is_float8(weight: Any) -> bool:
    """Whether a weight has 8 bits that can be read without a scale."""
    return weight.dtype.name.startswith("float8") and jnp.finfo(weight.dtype).nmant > 0


def _overrides_call(layer: Module) -> bool:
    """Whether a layer's `__call__` takes the place of one that its class inherited."""
    owner = next(cls for cls in type(layer).__mro__ if "__call__" in vars(cls))
    return any(issubclass(base, Module) and "__call__" in vars(base) for base in owner.__mro__[1:])


def concrete_values(array: Any) -> np.ndarray | None:
    """An array's values; None if it is traced, or partly on other hosts."""
    if is_tracer(array) or not getattr(array, "is_fully_addressable", True):
        return None
    return np.asarray(array)


# The windows that convolutions and pools slide over their inputs.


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


def collapse_equal_axes(settings: dict[str, object], changed: frozenset[str]) -> dict[str, object]:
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
