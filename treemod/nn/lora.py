"""Low-rank adaptation of a dense layer, a convolution or an embedding."""

from __future__ import annotations

from typing import Any, Self
from typing import cast as as_type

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
from treemod.init.run import create_fields, with_new_fields
from treemod.module import Module
from treemod.nn.arithmetic import at_least_float32, compiled, read_operand
from treemod.nn.checks import (
    USUAL_DTYPES,
    ArrayInput,
    as_array,
    checked_weight,
    is_float8,
    number_between,
    positive,
)
from treemod.nn.conv import Conv, convolve_as, convolve_points
from treemod.nn.dropout import Dropout
from treemod.nn.embed import Embed, look_up
from treemod.nn.layer import Init, Layer, Shapes, Weighted, with_values
from treemod.nn.linear import Linear
from treemod.nn.parametrized import Parametrized
from treemod.nn.quantized import Quantized, weight_name
from treemod.nn.wrapper import Wrapper, unwrapped
from treemod.placement.autocast import autocast_input, is_exempt
from treemod.placement.devices import DeviceLike, location
from treemod.placement.dtypes import cast, widened
from treemod.placement.explicit import explicit_spec, product, whole
from treemod.placement.meta import is_meta
from treemod.run.runs import edited, is_dry_run, require_initialized, run_for
from treemod.run.scope import describe, within
from treemod.tracebacks import entry_point

A_INIT = initializers.he_uniform()

# How `lora_a` and `lora_b` start, by the kind of layer.
_INITS: dict[type, tuple[Init, Init]] = {
    Linear: (A_INIT, initializers.zeros),
    Conv: (initializers.variance_scaling(1 / 3, "fan_in", "uniform"), initializers.zeros),
    Embed: (initializers.zeros, initializers.normal(1.0)),
}
_WIDTHS = ("features_in", "features_out")


class LoRA(Weighted, Wrapper):
    """A layer with `alpha / rank * lora_a @ lora_b` added to its weight. It starts equal to `base`.

    The sum is not formed: a dense layer gives `base(x) + alpha / rank * x @ lora_a @ lora_b`.

    Freeze a model, wrap the layers to adapt, and `init` what is new:
    `model.freeze().at["**.query"].apply(lambda layer: tm.nn.LoRA(layer, 8)).init(key)`.
    The adapters are float32 even in a 16-bit model, unless this layer is given its own `dtype`.
    The output has the dtype of the base's.

    `replace` can change `alpha`, and refuses other settings. A tie follows a kernel into its
    `LoRA`, and layers that are tied whole share their adapters.

    The glob `"**.key"` matches the random key of each `Dropout` as well as attention's `key`
    projection. So name the parent too, as in `"**.attention.key"`.

    Args:
        base: The layer to adapt: a `Linear`, a `Conv`, an `Embed`, a `Quantized`, or a dense layer
            of your own. It stays frozen or trainable, as it was. Unless one of your own has the
            attributes `features_in` and `features_out`, `init` needs inputs to find them.
        rank: The rank of the update.
        alpha: Scales the update by `alpha / rank`. By default it equals `rank`. It is PEFT's
            `lora_alpha`. `tm.save` does not store it, so give the same value when you load.
            `tm.load` checks it only against a PEFT folder's `adapter_config.json`.
        dropout_rate: The probability of dropping each element of the adapter's input in training,
            as PEFT's `lora_dropout`. The base sees the whole input. Ids cannot be dropped, so in an
            `Embed` it acts only on the input of `attend`. It is the child `adapter_dropout`.
        a_init: Draws `lora_a`, in place of the default below.
        b_init: Draws `lora_b`, in place of the default below.

    Examples:
        >>> base = tm.nn.Linear(3, features_in=4).init(0).freeze()
        >>> adapted = tm.nn.LoRA(base, rank=2).init(1)
        >>> list(adapted.trainable_parameters().state_dict())
        ['lora_a', 'lora_b']

    | base | `lora_a` | `lora_b` |
    |---|---|---|
    | dense | `(in, rank)`, He uniform | `(rank, out)`, zeros |
    | `Conv` | `(*kernel_size, in, rank)`, uniform | `(1, ..., rank, out)`, zeros |
    | `Embed` | `(num_embeddings, rank)`, zeros | `(rank, features)`, standard normal |

    - A `Conv`'s `lora_a` starts within `fan_in ** -0.5` of zero, as in PEFT.
    - In a `Conv` with groups, as in PEFT, `lora_a` reads every channel and only `lora_b` has
      groups. So they must divide `rank`, and the layer cannot be merged.
    - A `Conv` with a mask is refused, as is a subclass of `Conv` or `Embed` with its own call.
    - `attend` uses the adapted table, so a tied head learns too, also for rows that were added.
    - Any other `tm.forward` method of the base runs on `merged()`, which is formed at each call,
      in float32. That is an error while dropout is on.
    """

    lora_a: jax.Array = Parameter.node(init=False)
    lora_b: jax.Array = Parameter.node(init=False)

    # Not named `dropout`, which subclasses use for their own, nor so as to match "**.lora_*".
    adapter_dropout = as_type(Any, None)

    _added_fields = (("adapter_dropout", "alpha"),)
    _has_wide_weights = True  # so `init` makes them float32 even in a 16-bit model
    _replaceable = ("alpha",)
    _wraps = "base"

    def __init__(
        self,
        base: Module,
        rank: int,
        *,
        alpha: float | None = None,
        dropout_rate: float = 0.0,
        a_init: Init | None = None,
        b_init: Init | None = None,
        name: str | None = None,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name=name, device=device, dtype=dtype)
        plain = unwrapped(base)
        is_other = isinstance(plain, Layer) and not isinstance(plain, tuple(_INITS))
        if is_other or isinstance(base, LoRA | Parametrized) or not isinstance(base, Module):
            raise TypeError(
                f"LoRA adapts a Linear, a Conv or an Embed, not {brief(base)}, unless it is a "
                "dense layer of your own. Narrow the selector to those layers, as in "
                "`model.at['**.attention.key']` or `model.at[tm.nn.Linear]`. Take a weight norm "
                "off first, with its `merged()`."
            )
        self.base: Any = base
        self.rank = positive(self, "rank", rank)
        self.alpha = self._checked_alpha(alpha)
        rate = number_between(self, "dropout_rate", dropout_rate, 0, 1)
        self.adapter_dropout = Dropout(rate) if rate else None
        self._check_adaptable(plain)
        features_in, self.features_out = _widths(plain)
        usual_a, usual_b = _INITS[_kind(plain)]
        self._declare(
            self.features_out and features_in,
            lora_a=usual_a if a_init is None else a_init,
            lora_b=usual_b if b_init is None else b_init,
        )

    def _check_adaptable(self, plain: Any) -> None:
        """Refuse a convolution or an embedding whose output the update would not fit."""
        if (kind := _kind(plain)) is Linear:
            return
        if type(plain).__call__ is not kind.__call__:
            raise TypeError(
                f"LoRA cannot tell what a change of weight does to a {type(plain).__name__}, which "
                f"has its own `__call__` in place of {kind.__name__}'s. Write it as a module that "
                f"holds a plain `tm.nn.{kind.__name__}`, and wrap that child."
            )
        if kind is Conv and plain.kernel_multiplier is not None:
            raise ValueError(
                "LoRA cannot adapt a Conv with a mask: the update would read the inputs that the "
                "mask hides. Leave this layer out of the selector, and `unfreeze` it to train it."
            )
        if kind is Conv and self.rank % plain.feature_group_count:
            raise ValueError(
                f"LoRA needs a `rank` that is a multiple of its Conv's {plain.feature_group_count} "
                f"groups, not {self.rank}. Change it, or leave this layer out of the selector."
            )

    def _checked_alpha(self, alpha: float | None) -> float:
        return number_between(self, "alpha", self.rank if alpha is None else alpha, 0)

    def _shapes(self, features_in: int) -> Shapes:
        window, groups = (), 1
        if isinstance(plain := unwrapped(self.base), Conv):
            window, groups = plain.kernel_size, plain.feature_group_count
        return {
            "lora_a": (*window, features_in, self.rank),
            "lora_b": (*(1 for _ in window), self.rank // groups, self.features_out),
        }

    def _after_replace(self, old: Module, names: frozenset[str]) -> Self:
        # `replace` itself refuses the constructor's other arguments, as this layer has a child.
        layer = self
        if "alpha" in names and "alpha" not in schema_of(type(self)).kinds:  # unless it is learned
            layer = with_values(self, {"alpha": self._checked_alpha(self.alpha)})
        return layer._with_widths_of_base(old, names)

    def _with_widths_of_base(self, old: Module, names: frozenset[str]) -> Self:
        plain = unwrapped(self.base)
        if names.isdisjoint(("base", *_WIDTHS)) or not isinstance(plain, tuple(_INITS)):
            return self
        widths: dict[str, Any] = dict(zip(_WIDTHS, _widths(plain), strict=True))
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
        base, scale = self.base, self.alpha / self.rank
        plain, kind = base, Linear
        if type(base) is not Linear:  # these checks would make an eager call a quarter slower
            self._check_adaptable(plain := unwrapped(base))
            kind = _kind(plain)
        if kind is Embed:
            y = base(x)
            # As in `Embed`, autocast comes after the lookup, so that gradients add up in float32.
            rows = look_up(self._factor("lora_a", self.lora_a), as_array(self, x, min_rank=0))
            b = self._factor("lora_b", read_operand(self, "lora_b"), rows)
            return _add_rows(y, autocast_input(self, rows), b, scale)
        x = as_array(self, x)
        y = base(x)
        if kind is Linear and not isinstance(base, Linear):
            self._check_dense(x, y)
        a, b = self._weights(x)
        x = self._adapter_input(x)
        if kind is Conv:
            return _add(y, convolve_points(plain, convolve_as(plain, x, a, None, 1), b), scale)
        return _add_update(y, x, a, b, scale, precision=getattr(plain, "precision", None))

    def _run(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        plain = unwrapped(self.base)
        is_attend = getattr(type(plain), method, None) is Embed.attend
        if is_attend and isinstance(plain, Embed) and type(self).__call__ is LoRA.__call__:
            self._check_adaptable(plain)
            return self._attend(*args, **kwargs)
        return self._run_merged(method, *args, **kwargs)

    def _attend(self, query: ArrayInput) -> jax.Array:
        query = as_array(self, query)
        y = self.base.attend(query)
        a, b = (self._factor(n, read_operand(self, n), query) for n in ("lora_a", "lora_b"))
        return _add_logits(y, self._adapter_input(query), a, b, self.alpha / self.rank)

    def _run_merged(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call a method that may do anything with the weight, and so needs the whole sum."""
        dropout, layer = self.adapter_dropout, self
        if dropout is not None and dropout.training and not dropout.frozen:
            raise ValueError(
                f"{describe(self)} runs its base's `{method}` with the merged weight, so it has no "
                "input of its own to drop. Leave out `dropout_rate`, or use `eval()`."
            )
        if run_for(self).creates:
            if not self.base.initialized:  # have it make its weights
                within(lambda: getattr(self.base, method)(*args, **kwargs), hooks=())
            width, _ = _widths(unwrapped(with_new_fields(self.base)))
            if self._inits and width and self.features_out:
                create_fields(self, lambda: self._build(width))
            layer = with_new_fields(self)
        try:
            merged = layer._merged()
        except TypeError as error:
            error.add_note(f"LoRA needs the merged layer, to call its `{method}`.")
            raise
        return getattr(merged, method)(*args, **kwargs)

    def _factor(self, name: str, weight: Any, x: jax.Array | None = None) -> jax.Array:
        """A checked factor of an embedding's update, whose shape no input tells."""
        return checked_weight(self, name, weight, self._shapes(self.features_in or 0)[name], x)

    def _adapter_input(self, x: jax.Array) -> jax.Array:
        x = autocast_input(self, x)
        if (dropout := self.adapter_dropout) is None:
            return x
        flags = flags_of(self)
        is_trained = not flags.frozen and not {"lora_a", "lora_b"} <= flags.frozen_leaves
        if is_trained and dropout.training and dropout.frozen and not is_dry_run(self):
            raise ValueError(
                f"{describe(self)} would train without its `dropout_rate`, since its Dropout is "
                "frozen. Write `model.unfreeze('**.adapter_dropout')`, or to go without it, "
                "`model.eval('**.adapter_dropout')`."
            )
        return dropout(x)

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
    def merged(self) -> Any:
        """The base with the update added to its weight: the same outputs, at the base's cost.

        The new weight is at least float32, since fewer bits would round much of the update away.
        So a 16-bit model computes in float32 from this layer on, and is saved and exported so,
        until you round it with `to("bf16")`. Layers that share only a weight through a tie cannot
        be merged before `Tied.resolved()`. A `Quantized` base gives a plain layer. The outputs are
        those of `eval()`, without dropout.

        Raises:
            TypeError: If the weight holds integers, the base or a subclass has its own call, or
                the base is a convolution with groups.
        """
        require_initialized(self)
        return self._merged()

    def _merged(self) -> Any:
        base = self.base
        if isinstance(base, Quantized) and type(base).__call__ is Quantized.__call__:
            base = base.dequantized()
        name = weight_name(unwrapped(base))
        # A layer that is tied whole gets its merged weight from its source.
        weights = fields_of(base).get(name), fields_of(self).get("lora_a")
        if not all(isinstance(weight, Nothing) for weight in weights):
            self._check_mergeable(base, name)
            base = base.replace(**{name: self._added_to(getattr(base, name))})
        if flags_of(self).keeps_precision or is_exempt(type(self)):  # autocast skipped the base too
            base = edited(base, with_flags(base, flags_of(base)._replace(keeps_precision=True)))
        return base

    def _check_mergeable(self, base: Module, name: str) -> None:
        self._check_adaptable(base)
        if isinstance(base, Conv) and base.feature_group_count > 1:
            raise TypeError(
                "Cannot merge LoRA into a Conv with groups: the update reads every input channel, "
                "and the kernel only those of one group. Keep the LoRA layer."
            )
        if isinstance(weight := fields_of(base).get(name), Nothing):
            raise TypeError(
                f"Cannot merge LoRA into a base whose {name} is tied to another, or filtered out. "
                "Give each layer its own first, with `model.resolved()`, or keep the LoRA layer."
            )
        shape = (*self.lora_a.shape[:-1], self.lora_b.shape[-1])
        if weight is None or getattr(weight, "shape", None) != shape:
            raise TypeError(
                f"Cannot merge LoRA into its base, a {type(base).__name__}, which has no "
                f"{name} of shape {shape}. Keep the LoRA layer, or unwrap the base first, as in "
                "`layer.replace(base=layer.base.merged())`, or `layer.base.module` for a `Remat`."
            )
        if weight.dtype not in USUAL_DTYPES and not is_float8(weight):
            raise TypeError(
                f"Cannot merge LoRA into its base's {name} of {weight.dtype}, whose values need a "
                "scale. Keep the LoRA layer."
            )
        for layer, known in ((self, LoRA), (base, _kind(base))):
            if type(layer).__call__ is not known.__call__:
                raise TypeError(
                    f"Cannot merge {describe(self)}: {type(layer).__name__} has its own `__call__` "
                    f"in place of {known.__name__}'s, so the outputs could change. Keep the LoRA "
                    "layer. If the weights are only used as in those two classes, merge it by "
                    f"hand: `layer.base.replace({name}=layer.base.{name} + layer.alpha / "
                    "layer.rank * layer.lora_a @ layer.lora_b)`."
                )

    def _added_to(self, weight: jax.Array) -> jax.Array:
        weight = cast(weight, widened(weight.dtype))
        if is_meta(self):
            return weight
        a, b = (whole(at_least_float32(factor)) for factor in (self.lora_a, self.lora_b))
        split = jax.typeof(weight).sharding if any(explicit_spec(weight)) else None
        update = jnp.matmul(a, b, precision="highest", out_sharding=split)
        total = weight + (update * (self.alpha / self.rank)).astype(weight.dtype)
        if location(weight) is not None and location(total) != location(weight):
            total = jax.device_put(total, location(weight))
        return total


def _kind(plain: object) -> type[Linear | Conv | Embed]:
    """The class that decides the form of the adapter. Any other layer counts as dense."""
    return Conv if isinstance(plain, Conv) else Embed if isinstance(plain, Embed) else Linear


def _widths(plain: object) -> list[Any]:
    """The widths of the input and the output, or None. An id counts as a one-hot row.

    They come from the layer's settings, since inside `Scan` its weight has a leading axis.
    """
    names = ("num_embeddings", "features") if isinstance(plain, Embed) else _WIDTHS
    widths = (getattr(plain, name, None) for name in names)
    return [width if isinstance(width, int) else None for width in widths]


@compiled
def _add(y: jax.Array, update: jax.Array, scale: float) -> jax.Array:
    return y + (scale * update).astype(y.dtype)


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
    return _add(y, product(product(x, a, precision), b, precision), scale)


@compiled
def _add_rows(y: jax.Array, rows: jax.Array, b: jax.Array, scale: float) -> jax.Array:
    return _add(y, product(rows, b), scale)


@compiled
def _add_logits(
    y: jax.Array, query: jax.Array, a: jax.Array, b: jax.Array, scale: float
) -> jax.Array:
    return _add_update(y, query, b.T, a.T, scale, precision=None)
