"""Low-rank adaptation of a dense layer."""

from typing import Self

import jax
import jax.numpy as jnp
from numpy.typing import DTypeLike

from treemod import initializers
from treemod.core.kinds import Parameter
from treemod.core.wording import brief
from treemod.module import Module
from treemod.nn.checks import ArrayInput, as_array, number_between, positive
from treemod.nn.compiling import compiled
from treemod.nn.layer import with_values
from treemod.nn.linear import Linear
from treemod.nn.precision import at_least_float32
from treemod.nn.weighted import Init, Shapes, Weighted
from treemod.placement.autocast import autocast_input, casting_to
from treemod.placement.devices import DeviceLike, location
from treemod.placement.explicit import product
from treemod.placement.meta import is_meta
from treemod.run.runs import require_initialized

A_INIT = initializers.he_uniform()

_WIDTHS = ("features_in", "features_out")


class LoRA(Weighted):
    """`base(x) + alpha / rank * x @ lora_a @ lora_b`. It starts equal to `base`.

    Freeze a model, wrap the layers to adapt, and `init` what is new:
    `model.freeze().at["**.query"].apply(lambda layer: tm.nn.LoRA(layer, 8)).init(key)`.

    Args:
        base: The layer to adapt. It stays frozen or trainable, as it was.
        rank: The rank of the update.
        alpha: Scales the update by `alpha / rank`. By default it equals `rank`.
        a_init: Draws `lora_a`, of shape `(features_in, rank)`.
        b_init: Draws `lora_b`, of shape `(rank, features_out)`.

    Examples:
        >>> base = tm.nn.Linear(3, features_in=4).init(0).freeze()
        >>> adapted = tm.nn.LoRA(base, rank=2).init(1)
        >>> list(adapted.trainable_parameters().state_dict())
        ['lora_a', 'lora_b']
    """

    lora_a: jax.Array = Parameter.node(init=False)
    lora_b: jax.Array = Parameter.node(init=False)

    def __init__(
        self,
        base: Linear,
        rank: int,
        *,
        alpha: float | None = None,
        a_init: Init = A_INIT,
        b_init: Init = initializers.zeros,
        name: str | None = None,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name=name, device=device, dtype=dtype)
        if not isinstance(base, Linear):
            raise TypeError(
                f"LoRA adapts a Linear, not {brief(base)}. Narrow the selector to those layers, "
                "as in `model.at['**.attention.key']` or `model.at[tm.nn.Linear]`."
            )
        self.base = base
        self.rank = positive(self, "rank", rank)
        self.alpha = number_between(self, "alpha", self.rank if alpha is None else alpha, 0)
        # The widths come from the base's settings: inside Scan its kernel has a leading axis.
        self.features_out = base.features_out
        self._declare(base.features_in, lora_a=a_init, lora_b=b_init)

    def _shapes(self, features_in: int) -> Shapes:
        return {"lora_a": (features_in, self.rank), "lora_b": (self.rank, self.features_out)}

    def _after_replace(self, old: Module, names: frozenset[str]) -> Self:
        # `replace` itself refuses the constructor's other arguments, as this layer has a child.
        if names.isdisjoint(("base", *_WIDTHS)) or not isinstance(self.base, Linear):
            return self
        widths = {name: getattr(self.base, name) for name in _WIDTHS}
        for name in names.intersection(_WIDTHS):
            if widths[name] not in (None, getattr(self, name)):
                raise ValueError(
                    f"Cannot replace LoRA.{name}: it is that of the base, {widths[name]}. Replace "
                    "`base`, or construct a new LoRA."
                )
        if widths["features_in"] is None:  # `init` will infer it
            del widths["features_in"]
        return with_values(self, widths)._with_matching_weights(old, names)

    def __call__(self, x: ArrayInput) -> jax.Array:
        x = as_array(self, x)
        y = self.base(x)
        a, b = self._weights(x)
        return _add_update(y, autocast_input(self, x), a, b, self.alpha / self.rank)

    def merged(self) -> Linear:
        """The base with the update added to its kernel: the same outputs, at the base's cost."""
        require_initialized(self)
        if is_meta(self):
            return self.base
        with casting_to(None):
            kernel, a, b = self.base.kernel, self.lora_a, self.lora_b
        update = jnp.matmul(at_least_float32(a), at_least_float32(b), precision="highest")
        total = (at_least_float32(kernel) + self.alpha / self.rank * update).astype(kernel.dtype)
        if location(kernel) is not None and location(total) != location(kernel):
            total = jax.device_put(total, location(kernel))
        return self.base.replace(kernel=total)


@compiled
def _add_update(y: jax.Array, x: jax.Array, a: jax.Array, b: jax.Array, scale: float) -> jax.Array:
    return y + (scale * product(product(x, a), b)).astype(y.dtype)
