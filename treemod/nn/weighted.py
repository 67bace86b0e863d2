"""The base of layers whose weights depend on the width of their input."""

from collections.abc import Callable
from typing import Any

import jax

from treemod.core.recipe import Initializer
from treemod.core.wording import brief
from treemod.init.run import create_fields
from treemod.module import Module
from treemod.nn.checks import check_weight, check_width, positive

Init = Callable[..., Any]
Shapes = dict[str, tuple[int, ...]]

# In place of an initializer, for a weight that the layer goes without. Not None, or
# `kernel_init=None` would quietly drop the kernel.
ABSENT: Any = object()


class Weighted(Module):
    """Makes its weights once the input's width is known, from `features_in` or the first call."""

    def _shapes(self, features_in: int) -> Shapes:
        """The shape of every weight that the layer can have."""
        raise NotImplementedError

    def _declare(self, features_in: int | None, **inits: Init) -> None:
        """End the constructor with this. A weight whose initializer is ABSENT is left out."""
        for name, init in inits.items():
            if init is ABSENT:
                setattr(self, name, None)
            elif not callable(init):
                raise TypeError(
                    f"{type(self).__name__} needs a function of `(key, shape, dtype)` to draw "
                    f"its {name}, such as `tm.initializers.zeros`, not {brief(init)}."
                )
        self.features_in: int | None = None
        self._inits: Any = tuple(item for item in inits.items() if item[1] is not ABSENT)
        if features_in is not None:
            features_in = positive(self, "features_in", features_in)
            if self._inits:
                self._build(features_in)

    def _build(self, features_in: int) -> None:
        inits, shapes = self._inits, self._shapes(features_in)
        self.features_in = features_in
        self._inits = ()  # so that two builds of a model share one compilation
        for name, init in inits:
            setattr(self, name, Initializer(init, shapes[name]))

    def _weights(self, x: jax.Array, axis: int = -1) -> list[Any]:
        """The weights for this input, in the order of `_shapes`."""
        if self._inits:
            create_fields(self, lambda: self._build(x.shape[axis]))
        if self.features_in is not None:
            check_width(self, x, self.features_in, axis)
        weights = []
        for name, shape in self._shapes(x.shape[axis]).items():
            weights.append(weight := getattr(self, name))
            if weight is not None:
                check_weight(self, name, weight, shape)
        return weights


def add_bias(y: jax.Array, bias: jax.Array | None) -> jax.Array:
    return y if bias is None else y + jax.lax.broadcast_to_rank(bias, y.ndim)
