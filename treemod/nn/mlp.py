"""The multilayer perceptron."""

from collections.abc import Callable, Sequence
from typing import Self

import jax
from numpy.typing import DTypeLike

from treemod import initializers
from treemod.core.storage import fields_of
from treemod.core.wording import brief
from treemod.module import Module
from treemod.nn.checks import ArrayInput, positive
from treemod.nn.linear import KERNEL_INIT, Linear
from treemod.nn.weighted import Init
from treemod.placement.devices import DeviceLike


class MLP(Module):
    """`Linear` layers, in the list `layers`, with an activation after each but the last.

    Args:
        features: The output width of each layer.
        activation: A function, or a module without weights.
        features_in: The width of the input; by default `init` infers it.
        use_bias: Whether the layers add a bias.
        kernel_init: Draws each kernel.
        bias_init: Draws each bias.
        precision: The precision of the products, as in `jax.numpy.matmul`.

    Examples:
        With `features_in`, `init` needs no input.

        >>> mlp = tm.nn.MLP([8, 3], features_in=4).init(0)
        >>> [layer.kernel.shape for layer in mlp.layers]
        [(4, 8), (8, 3)]
    """

    _replaceable = ("activation",)

    def __init__(
        self,
        features: Sequence[int],
        activation: Callable[[jax.Array], jax.Array] = jax.nn.relu,
        *,
        features_in: int | None = None,
        use_bias: bool = True,
        kernel_init: Init = KERNEL_INIT,
        bias_init: Init = initializers.zeros,
        precision: jax.lax.PrecisionLike = None,
        name: str | None = None,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name=name, device=device, dtype=dtype)
        if not isinstance(features, Sequence) or not features:
            raise TypeError(
                "MLP needs the output width of each layer in `features`, such as `[64, 64, 10]`, "
                f"not {brief(features)}."
            )
        _check_activation(activation)
        self.features = tuple(positive(self, "features", width) for width in features)
        self.activation = activation
        # Without `features_in` all are lazy, since an activation such as `glu` changes the width.
        widths = [None] * len(features) if features_in is None else [features_in, *features[:-1]]
        self.layers = [
            Linear(
                width_out,
                features_in=width_in,
                use_bias=use_bias,
                kernel_init=kernel_init,
                bias_init=bias_init,
                precision=precision,
            )
            for width_in, width_out in zip(widths, self.features, strict=True)
        ]

    def _after_replace(self, old: Module, names: frozenset[str]) -> Self:
        # A subclass may store something else there, such as a function's name.
        if "activation" in names and callable(fields_of(old).get("activation")):
            _check_activation(self.activation)
        return self

    def __call__(self, x: ArrayInput) -> jax.Array:
        *hidden, last = self.layers
        for layer in hidden:
            x = self.activation(layer(x))
        return last(x)


def _check_activation(activation: object) -> None:
    if not callable(activation):
        raise TypeError(
            f"MLP needs a function such as `jax.nn.relu` for `activation`, not {brief(activation)}."
        )
