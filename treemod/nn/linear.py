"""The dense layer."""

import jax
from numpy.typing import DTypeLike

from treemod import initializers
from treemod.core.kinds import Parameter
from treemod.core.storage import storage
from treemod.nn.checks import USUAL_DTYPES, ArrayInput, as_array, positive
from treemod.nn.compiling import compiled
from treemod.nn.precision import add_bias
from treemod.nn.weighted import Init, Shapes, Weighted
from treemod.placement.autocast import CONTEXT, autocast_input
from treemod.placement.devices import DeviceLike
from treemod.placement.explicit import product
from treemod.run.attributes import reads_as_stored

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
        # The general checks would make an eager call a third slower, so a layer that plainly
        # passes them skips them. A subclass may have changed them.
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
        return _dense(autocast_input(self, x), kernel, bias, precision=self.precision)


@compiled
def _dense(
    x: jax.Array, kernel: jax.Array, bias: jax.Array | None, *, precision: jax.lax.PrecisionLike
) -> jax.Array:
    return add_bias(product(x, kernel, precision), bias)
