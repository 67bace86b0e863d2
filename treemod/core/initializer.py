"""`Initializer`: what stands in a field until `init` makes its array."""

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from numpy.typing import DTypeLike

from treemod.core.wording import brief

# To a type checker, an Initializer may be assigned wherever its array could be.
if TYPE_CHECKING:
    from typing import Any as _StandIn
else:
    _StandIn = object


class Initializer(_StandIn):
    """A recipe for a field's value, which `init` runs with a key made from the field's path.

    `Initializer(f)` calls `f(key)`. `Initializer(f, shape)` calls `f(key, shape, dtype)`, which
    fits `tm.initializers` and `jax.nn.initializers`; `dtype` defaults to the module's.
    One recipe may be used in many fields, and each gets its own key. Random weights narrower than
    float32 are drawn in float32, and then cast.

    Examples:
        >>> class Scale(tm.Module):
        ...     gain: jax.Array = tm.Parameter.node()
        ...     def __init__(self, features):
        ...         self.gain = tm.Initializer(jax.nn.initializers.ones, (features,))
        >>> Scale(2).initialized
        False
        >>> Scale(2).init(0).gain.tolist()
        [1.0, 1.0]
    """

    __slots__ = ("dtype", "f", "shape")
    f: Callable[..., Any]
    shape: tuple[int, ...] | None
    dtype: Any

    def __init__(
        self,
        f: Callable[..., Any],
        shape: int | Sequence[int] | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        if not callable(f):
            raise TypeError(
                f"Initializer takes a function of a key, not {brief(f)}. Write "
                "`tm.Initializer(lambda key: ...)`, or assign the array itself."
            )
        if shape is None and dtype is not None:
            raise TypeError("Initializer was given a dtype but no shape. Give both, or neither.")
        object.__setattr__(self, "f", f)
        object.__setattr__(self, "shape", None if shape is None else _checked_shape(shape))
        object.__setattr__(self, "dtype", dtype)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("An Initializer cannot be changed; make a new one.")

    def __delattr__(self, name: str) -> None:
        self.__setattr__(name, None)

    def __reduce__(self) -> tuple[object, ...]:
        return Initializer, (self.f, self.shape, self.dtype)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Initializer) and self._identity() == other._identity()

    def _identity(self) -> tuple[object, ...]:
        return self.f, self.shape, self.dtype is None, self.dtype  # NumPy: float64 == None

    def __hash__(self) -> int:
        return hash(self.shape)

    def __repr__(self) -> str:
        shape = "" if self.shape is None else f", {self.shape}"
        return f"Initializer({brief(self.f)}{shape})"


def _checked_shape(shape: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
    except TypeError:
        raise TypeError(f"A shape is a tuple of integers, not {shape!r}.") from None
    if any(size < 0 for size in sizes):
        raise ValueError(f"A shape cannot have a negative size, but got {sizes}.")
    return sizes


# With no leaves, an uninitialized model can be an argument of `jit` or `vmap`.
jax.tree_util.register_static(Initializer)
