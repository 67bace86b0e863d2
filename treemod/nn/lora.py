"""Low-rank adaptation of a dense layer."""

from __future__ import annotations

from typing import Any, Self

import jax
import jax.numpy as jnp
from numpy.typing import DTypeLike

from treemod import initializers
from treemod.core import Nothing
from treemod.core.arrays import is_array
from treemod.core.fields import schema_of
from treemod.core.kinds import Parameter
from treemod.core.storage import fields_of, flags_of, with_flags
from treemod.core.wording import brief
from treemod.init.run import create_fields
from treemod.module import Module
from treemod.nn.arithmetic import at_least_float32, compiled
from treemod.nn.checks import (
    USUAL_DTYPES,
    ArrayInput,
    as_array,
    is_float8,
    number_between,
    positive,
)
from treemod.nn.layer import Init, Layer, Shapes, Weighted, with_values
from treemod.nn.linear import Linear
from treemod.nn.parametrized import Parametrized
from treemod.placement.autocast import autocast_input, is_exempt
from treemod.placement.devices import DeviceLike, location
from treemod.placement.dtypes import cast, widened
from treemod.placement.explicit import product
from treemod.placement.meta import is_meta
from treemod.run.runs import require_initialized
from treemod.run.scope import describe
from treemod.tracebacks import entry_point

A_INIT = initializers.he_uniform()

_WIDTHS = ("features_in", "features_out")


class LoRA(Weighted):
    """`base(x) + alpha / rank * x @ lora_a @ lora_b`. It starts equal to `base`.

    Freeze a model, wrap the layers to adapt, and `init` what is new:
    `model.freeze().at["**.query"].apply(lambda layer: tm.nn.LoRA(layer, 8)).init(key)`.
    The adapters are float32 even in a 16-bit model, unless this layer is given its own `dtype`.
    The output has the dtype of the base's.

    `replace` can change `alpha`, and refuses other settings. A tie follows a kernel into its
    `LoRA`, and layers that are tied whole share their adapters.

    The glob `"**.key"` matches the random key of each `Dropout` as well as attention's `key`
    projection. So name the parent too, as in `"**.attention.key"`.

    Args:
        base: The layer to adapt: a `Linear`, or a dense layer of your own, such as a quantized one.
            It stays frozen or trainable, as it was. Unless it has the attributes `features_in` and
            `features_out`, `init` needs inputs to find them.
        rank: The rank of the update.
        alpha: Scales the update by `alpha / rank`. By default it equals `rank`. It is PEFT's
            `lora_alpha`. `tm.save` does not store it, so give the same value when you load.
            `tm.load` checks it only against a PEFT folder's `adapter_config.json`.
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

    _has_wide_weights = True  # so `init` makes them float32 even in a 16-bit model
    _replaceable = ("alpha",)

    def __init__(
        self,
        base: Module,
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
        is_other = isinstance(base, Layer | Parametrized) and not isinstance(base, Linear)
        if is_other or not isinstance(base, Module):
            raise TypeError(
                f"LoRA adapts a Linear, not {brief(base)}, unless it is a dense layer of your own. "
                "Narrow the selector to those layers, as in `model.at['**.attention.key']` or "
                "`model.at[tm.nn.Linear]`. Take a weight norm off first, with its `merged()`."
            )
        self.base: Any = base
        self.rank = positive(self, "rank", rank)
        self.alpha = self._checked_alpha(alpha)
        # The widths come from the base's settings: inside Scan its kernel has a leading axis.
        features_in, self.features_out = (_width(base, name) for name in _WIDTHS)
        self._declare(self.features_out and features_in, lora_a=a_init, lora_b=b_init)

    def _checked_alpha(self, alpha: float | None) -> float:
        return number_between(self, "alpha", self.rank if alpha is None else alpha, 0)

    def _shapes(self, features_in: int) -> Shapes:
        return {"lora_a": (features_in, self.rank), "lora_b": (self.rank, self.features_out)}

    def _after_replace(self, old: Module, names: frozenset[str]) -> Self:
        # `replace` itself refuses the constructor's other arguments, as this layer has a child.
        layer = self
        if "alpha" in names and "alpha" not in schema_of(type(self)).kinds:  # unless it is learned
            layer = with_values(self, {"alpha": self._checked_alpha(self.alpha)})
        return layer._with_widths_of_base(old, names)

    def _with_widths_of_base(self, old: Module, names: frozenset[str]) -> Self:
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
        if not isinstance(self.base, Linear):
            self._check_dense(x, y)
        a, b = self._weights(x)
        scale, precision = self.alpha / self.rank, getattr(self.base, "precision", None)
        return _add_update(y, autocast_input(self, x), a, b, scale, precision=precision)

    def _check_dense(self, x: jax.Array, y: Any) -> None:
        """Check the output of a base that is not a `Linear`, and take its width if unknown."""
        is_dense = is_array(y) and y.ndim == x.ndim and y.shape[:-1] == x.shape[:-1]
        if is_dense and self.features_out is None:
            create_fields(self, lambda: setattr(self, "features_out", y.shape[-1]))
        if not is_dense or y.shape[-1] != self.features_out:
            raise ValueError(
                f"{describe(self)} adds to the output of a dense layer, of shape "
                f"{(*x.shape[:-1], self.features_out or 'features')}, but its base turned "
                f"{brief(x)} into {brief(y)}. Wrap a layer that changes only the last axis."
            )

    @entry_point
    def merged(self) -> Linear:
        """The base with the update added to its kernel: the same outputs, at the base's cost.

        The new kernel is at least float32, since fewer bits would round much of the update away.
        So a 16-bit model computes in float32 from this layer on, and is saved and exported so,
        until you round it with `to("bf16")`. Layers that share only a kernel through a tie cannot
        be merged before `Tied.resolved()`.

        Raises:
            TypeError: If the kernel holds integers, or the base or a subclass has its own call.
        """
        require_initialized(self)
        kernel, merged = fields_of(self.base).get("kernel"), self.base
        # A layer that is tied whole gets its merged kernel from its source.
        if not (isinstance(kernel, Nothing) and isinstance(fields_of(self)["lora_a"], Nothing)):
            self._check_mergeable(kernel)
            merged = merged.replace(kernel=self._merged_kernel())
        if flags_of(self).keeps_precision or is_exempt(type(self)):  # autocast skipped the base too
            merged = with_flags(merged, flags_of(merged)._replace(keeps_precision=True))
        return merged

    def _check_mergeable(self, kernel: Any) -> None:
        if isinstance(kernel, Nothing):
            raise TypeError(
                "Cannot merge LoRA into a kernel that is tied to another, or filtered out. Give "
                "each layer its own first, with `model.resolved()`, or keep the LoRA layer."
            )
        shape = (*self.lora_a.shape[:-1], self.lora_b.shape[-1])
        if getattr(kernel, "shape", None) != shape:
            raise TypeError(
                f"Cannot merge LoRA into its base, a {type(self.base).__name__}, which has no "
                f"kernel of shape {shape}. Keep the LoRA layer, or unwrap the base first, as in "
                "`layer.replace(base=layer.base.merged())`."
            )
        if kernel.dtype not in USUAL_DTYPES and not is_float8(kernel):
            raise TypeError(
                f"Cannot merge LoRA into a kernel of {kernel.dtype}, whose values need a scale. "
                "Keep the LoRA layer."
            )
        for layer, known in ((self, LoRA), (self.base, Linear)):
            if type(layer).__call__ is not known.__call__:
                raise TypeError(
                    f"Cannot merge {describe(self)}: {type(layer).__name__} has its own `__call__` "
                    f"in place of {known.__name__}'s, so the outputs could change. Keep the LoRA "
                    "layer. If the weights are only used as in those two classes, merge it by "
                    "hand: `layer.base.replace(kernel=layer.base.kernel + layer.alpha / layer.rank "
                    "* layer.lora_a @ layer.lora_b)`."
                )

    def _merged_kernel(self) -> jax.Array:
        kernel = cast(self.base.kernel, widened(self.base.kernel.dtype))
        if is_meta(self):
            return kernel
        a, b = at_least_float32(self.lora_a), at_least_float32(self.lora_b)
        update = jnp.matmul(a, b, precision="highest") * (self.alpha / self.rank)
        total = kernel + update.astype(kernel.dtype)
        if location(kernel) is not None and location(total) != location(kernel):
            total = jax.device_put(total, location(kernel))
        return total


def _width(base: Module, name: str) -> Any:
    width = getattr(base, name, None)
    return width if isinstance(width, int) else None


@compiled
def _add_update(
    y: jax.Array,
    x: jax.Array,
    a: jax.Array,
    b: jax.Array,
    scale: float,
    *,
    precision: jax.lax.PrecisionLike,
) -> jax.Array:
    return y + (scale * product(product(x, a, precision), b, precision)).astype(y.dtype)
