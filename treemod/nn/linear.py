"""The dense layer."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from treemod import initializers
from treemod.core.kinds import Parameter
from treemod.core.recipe import Initializer
from treemod.module import Module
from treemod.nn.checks import as_array, check_weight, check_width, positive
from treemod.placement.autocast import autocast_input

KERNEL_INIT = initializers.lecun_normal()


class Linear(Module):
    """`x @ kernel + bias`, over the last axis.

    Args:
        features_out: The width of the output.
        features_in: The width of the input; by default `init` infers it.
        use_bias: Whether to add a bias.
        kernel_init: Draws the kernel, of shape `(features_in, features_out)`.
        bias_init: Draws the bias.
        precision: The precision of the product, as in `jax.numpy.matmul`.
    """

    kernel: jax.Array = Parameter.node(init=False)
    bias: jax.Array | None = Parameter.node(init=False)

    def __init__(
        self,
        features_out: int,
        *,
        features_in: int | None = None,
        use_bias: bool = True,
        kernel_init: Callable[..., Any] = KERNEL_INIT,
        bias_init: Callable[..., Any] = initializers.zeros,
        precision: jax.lax.PrecisionLike = None,
        name: str | None = None,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(name=name, device=device, dtype=dtype)
        self.features_out = positive(self, "features_out", features_out)
        self.use_bias = bool(use_bias)
        self.precision = precision
        self.features_in: int | None = None
        self._inits: Any = (kernel_init, bias_init)
        if not use_bias:
            self.bias = None
        if features_in is not None:
            self._build(positive(self, "features_in", features_in))

    def _build(self, features_in: int) -> None:
        kernel_init, bias_init = self._inits
        self.features_in = features_in
        self._inits = None  # so that two builds of a model share one compilation
        self.kernel = Initializer(kernel_init, (features_in, self.features_out))
        if self.use_bias:
            self.bias = Initializer(bias_init, (self.features_out,))

    def __call__(self, x: Any) -> jax.Array:
        x = as_array(self, x)
        if self.features_in is None and self.initializing():
            self._build(x.shape[-1])
        check_width(self, x, self.features_in)
        kernel, bias = self.kernel, self.bias
        check_weight(self, "kernel", kernel, (x.shape[-1], self.features_out))
        y = jnp.matmul(autocast_input(self, x), kernel, precision=self.precision)
        return y if bias is None else y + jax.lax.broadcast_to_rank(bias, y.ndim)
