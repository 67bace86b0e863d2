"""The dense layer, and the multilayer perceptron."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Self

import jax
from numpy.typing import DTypeLike

from treemod import initializers
from treemod.core.kinds import Parameter
from treemod.core.storage import fields_of, storage
from treemod.core.wording import brief
from treemod.module import Module
from treemod.nn.arithmetic import add_bias, compiled, dense
from treemod.nn.checks import USUAL_DTYPES, ArrayInput, as_array, positive
from treemod.nn.layer import Init, Shapes, Weighted
from treemod.nn.packed import Packed, packed_product
from treemod.placement.autocast import CONTEXT, autocast_input
from treemod.placement.devices import DeviceLike
from treemod.run.attributes import reads_as_stored
from treemod.run.scope import describe

KERNEL_INIT = initializers.lecun_normal()


class Linear(Weighted):
    """`x @ kernel + bias`, over the last axis.

    Args:
        features_out: The width of the output.
        features_in: The width of the input; by default `init` infers it.
        use_bias: Whether to add a bias.
        kernel_init: Draws the kernel, of shape `(features_in, features_out)`.
        bias_init: Draws the bias.
        precision: The precision of the product, as in `jax.numpy.matmul`.

    Examples:
        `init` infers the input's width.

        >>> x = jnp.ones((2, 4))
        >>> layer = tm.nn.Linear(3).init(0, x)
        >>> layer.kernel.shape, layer(x).shape
        ((4, 3), (2, 3))
    """

    kernel: jax.Array = Parameter.node(init=False)
    bias: jax.Array | None = Parameter.node(init=False)

    def __init__(
        self,
        features_out: int,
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
        self.features_out = positive(self, "features_out", features_out)
        self.use_bias = bool(use_bias)
        self.precision = precision
        self._declare(features_in, kernel=kernel_init, bias=bias_init)

    def _shapes(self, features_in: int) -> Shapes:
        return {"kernel": (features_in, self.features_out), "bias": (self.features_out,)}

    def __call__(self, x: ArrayInput) -> jax.Array:
        x = as_array(self, x)
        # The checks in `_weights` would make an eager call a third slower, so the usual case is
        # checked here instead. A subclass may have overridden them, so it takes the long way.
        weights, spec = storage(self)
        is_plain = type(self) is Linear and len(weights) == 2
        if is_plain and CONTEXT.value is None and reads_as_stored(spec):
            (kernel, bias), settings = weights, spec.layout.statics
            shape = settings["features_in"], settings["features_out"]
            if (
                x.shape[-1] == shape[0]
                and getattr(kernel, "shape", None) == shape
                and kernel.dtype in USUAL_DTYPES
                and (
                    bias is None
                    or (getattr(bias, "shape", None) == shape[1:] and bias.dtype in USUAL_DTYPES)
                )
            ):
                return _dense(x, kernel, bias, precision=settings["precision"])
        kernel, bias = self._weights(x)
        if kernel is None:
            raise TypeError(f"{describe(self)} has no kernel. If it is in a Quantized, call that.")
        return _dense(autocast_input(self, x), kernel, bias, precision=self.precision)


@compiled
def _dense(
    x: jax.Array,
    kernel: jax.Array | Packed,
    bias: jax.Array | None,
    *,
    precision: jax.lax.PrecisionLike,
) -> jax.Array:
    if isinstance(kernel, Packed):
        return add_bias(packed_product(x, kernel, precision), bias)
    return dense(x, kernel, bias, precision)


class MLP(Module):
    """`Linear` layers, in the list `layers`, with an activation after each but the last.

    `replace` can change `activation`. Any other setting is refused, since the layers were built
    from it.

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

    _init_adds_layers = False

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
