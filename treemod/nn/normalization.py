"""Normalization layers, which compute in float32 and return their input's dtype."""

import math
import operator
from collections.abc import Hashable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from numpy.typing import DTypeLike

from treemod import initializers
from treemod.core.arrays import is_tracer
from treemod.core.kinds import BatchStat, Parameter
from treemod.core.storage import flags_of, storage
from treemod.core.wording import brief
from treemod.nn.arithmetic import at_least_float32, compiled, to_input_dtype
from treemod.nn.checks import (
    ArrayInput,
    Axes,
    as_array,
    as_axes,
    axes_of,
    axis_of,
    number_between,
    positive,
)
from treemod.nn.layer import Init, Shapes, Weighted
from treemod.placement.devices import DeviceLike
from treemod.run.runs import is_dry_run
from treemod.run.scope import describe

_Statistics = tuple[jax.Array, jax.Array]  # the mean and the variance


class BatchNorm(Weighted):
    """`(x - mean) / sqrt(var + epsilon) * scale + bias`, with statistics over all other axes.

    In training it uses the batch's statistics and updates the running `mean` and `var`, so call it
    through `apply`. In `eval()` mode, frozen, or with its statistics frozen, it uses the running
    ones. `var` is the biased variance, as in Flax.

    Args:
        features_in: The number of features; by default `init` infers it.
        axis: The axis of the features.
        momentum: The share of the running statistics that each step keeps. PyTorch's `momentum`
            is one minus this.
        epsilon: Added to the variance.
        axis_name: The axis or axes of `jax.vmap` or `jax.shard_map` that the batch is spread over.
        use_scale: Whether to multiply by a learned scale.
        use_bias: Whether to add a learned bias.
        scale_init: Draws the scale.
        bias_init: Draws the bias.

    Examples:
        The running mean moves from 0 towards the batch's mean, 4.

        >>> x = jnp.array([[2.0], [6.0]])
        >>> y, norm = tm.nn.BatchNorm(momentum=0.75).init(0, x).apply(x)
        >>> print(norm.mean)
        [1.]
    """

    autocast = False
    scale: jax.Array | None = Parameter.node(init=False)
    bias: jax.Array | None = Parameter.node(init=False)
    mean: jax.Array = BatchStat.node(init=False)
    var: jax.Array = BatchStat.node(init=False)

    def __init__(
        self,
        features_in: int | None = None,
        *,
        axis: int = -1,
        momentum: float = 0.99,
        epsilon: float = 1e-5,
        axis_name: Hashable | Sequence[Hashable] = None,
        use_scale: bool = True,
        use_bias: bool = True,
        scale_init: Init = initializers.ones,
        bias_init: Init = initializers.zeros,
        name: str | None = None,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name=name, device=device, dtype=dtype)
        self.axis = operator.index(axis)
        self.momentum = number_between(self, "momentum", momentum, 0, 1)
        self.epsilon = number_between(self, "epsilon", epsilon, 0)
        self.axis_name = _as_axis_name(axis_name)
        self.use_scale, self.use_bias = bool(use_scale), bool(use_bias)
        self._declare(
            features_in,
            scale=scale_init,
            bias=bias_init,
            mean=initializers.zeros,
            var=initializers.ones,
        )

    def _shapes(self, features_in: int) -> Shapes:
        return dict.fromkeys(("scale", "bias", "mean", "var"), (features_in,))

    def __call__(self, x: ArrayInput) -> jax.Array:
        x = as_array(self, x)
        axis = axis_of(self, x, self.axis)
        scale, bias, mean, var = self._weights(x, self.axis)
        others = tuple(other for other in range(x.ndim) if other != axis)
        if self.training and not self.frozen and not flags_of(self).frozen_leaves & {"mean", "var"}:
            old, kept = (mean, var), self.momentum
            mean, var = _batch_statistics(x, axes=others, axis_name=self._bound_axis(x, others))
            self.mean, self.var = _moving_averages(old, (mean, var), kept, 1 - kept)
        return _batch_norm(x, mean, var, scale, bias, self.epsilon, axes=others)

    def _bound_axis(self, x: jax.Array, axes: tuple[int, ...]) -> Hashable:
        """The named axis to average over as well, if any. Refuses a batch that is too small."""
        axis_name = _if_bound(self, self.axis_name, ", or in `eval()` mode")
        count = math.prod(x.shape[axis] for axis in axes)
        count *= 1 if axis_name is None else jax.lax.axis_size(axis_name)
        # For `init` and `tabulate`, one example will do.
        if count in (0, 1) and not is_dry_run(self):
            raise ValueError(
                f"{describe(self)} is training, and needs at least 2 values of each feature, but "
                f"got {count} (an input of shape {x.shape}), so its output would not depend on its "
                "input. Use a larger batch, `eval()` to predict, or `axis_name=` under `vmap`."
            )
        return axis_name


class _AxesNorm(Weighted):
    """A norm over the last axis, or over those that it is given."""

    reduction_axes = feature_axes = cast("tuple[int, ...] | None", None)
    axis_name = cast(Hashable, None)
    _optional_settings = ("reduction_axes", "feature_axes", "axis_name")

    def _store_axes(self, reduced: Axes | None, features: Axes | None, axis_name: object) -> None:
        self._store_optional(
            reduction_axes=as_axes(self, "reduction_axes", reduced),
            feature_axes=as_axes(self, "feature_axes", features),
            axis_name=_as_axis_name(axis_name),
        )

    def _weights_and_axes(self, x: jax.Array) -> tuple[list[Any], dict[str, Any]]:
        """The weights, and the arguments that say where they and the statistics go."""
        reduced = axes_of(self, x, self._option("reduction_axes") or (-1,))
        features = axes_of(self, x, self._option("feature_axes") or (-1,))
        axis_name = _if_bound(self, self._option("axis_name"))
        width = math.prod(x.shape[axis] for axis in features)
        if self.features_in not in (None, width):
            raise ValueError(
                f"{describe(self)} expected {self.features_in} features along the axes "
                f"{features}, but got {width} (an input of shape {x.shape})."
            )
        weights = self._weights(cast(jax.Array, jax.ShapeDtypeStruct((width,), x.dtype)))
        return weights, {"reduced": reduced, "features": features, "axis_name": axis_name}


class LayerNorm(_AxesNorm):
    """`(x - mean) / sqrt(var + epsilon) * scale + bias`, with statistics over the last axis.

    Args:
        features_in: The width of the input; by default `init` infers it.
        epsilon: Added to the variance. PyTorch's default is 1e-5.
        reduction_axes: The axis or axes of the statistics; by default the last.
        feature_axes: The axis or axes along which the scale and bias vary; by default the last.
            The weights are vectors: `features_in` is the product of these axes' lengths.
        axis_name: An axis or axes of `jax.vmap` or `jax.shard_map` to take statistics over too.
        use_scale: Whether to multiply by a learned scale.
        use_bias: Whether to add a learned bias.
        scale_init: Draws the scale.
        bias_init: Draws the bias.

    Examples:
        Each row is normalized by itself.

        >>> x = jnp.array([[2.0, 6.0], [30.0, 10.0]])
        >>> y = tm.nn.LayerNorm().init(0, x)(x)
        >>> print(np.asarray(y).round(2))
        [[-1.  1.]
         [ 1. -1.]]
    """

    autocast = False
    scale: jax.Array | None = Parameter.node(init=False)
    bias: jax.Array | None = Parameter.node(init=False)

    def __init__(
        self,
        features_in: int | None = None,
        *,
        epsilon: float = 1e-6,
        reduction_axes: Axes | None = None,
        feature_axes: Axes | None = None,
        axis_name: Hashable | Sequence[Hashable] = None,
        use_scale: bool = True,
        use_bias: bool = True,
        scale_init: Init = initializers.ones,
        bias_init: Init = initializers.zeros,
        name: str | None = None,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name=name, device=device, dtype=dtype)
        self.epsilon = number_between(self, "epsilon", epsilon, 0)
        self.use_scale, self.use_bias = bool(use_scale), bool(use_bias)
        self._declare(features_in, scale=scale_init, bias=bias_init)
        self._store_axes(reduction_axes, feature_axes, axis_name)

    def _shapes(self, features_in: int) -> Shapes:
        return dict.fromkeys(("scale", "bias"), (features_in,))

    def __call__(self, x: ArrayInput) -> jax.Array:
        x = as_array(self, x)
        if "_options" not in storage(self)[1].layout.statics:
            scale, bias = self._weights(x)
            return _layer_norm(x, scale, bias, self.epsilon)
        (scale, bias), axes = self._weights_and_axes(x)
        return _layer_norm(x, scale, bias, self.epsilon, **axes)


class RMSNorm(_AxesNorm):
    """`x / sqrt(mean(x ** 2) + epsilon) * scale`, over the last axis.

    Args:
        features_in: The width of the input; by default `init` infers it.
        epsilon: Added to the mean square.
        reduction_axes: The axis or axes of the statistics; by default the last.
        feature_axes: The axis or axes along which the scale varies; by default the last.
            The weights are vectors: `features_in` is the product of these axes' lengths.
        axis_name: An axis or axes of `jax.vmap` or `jax.shard_map` to take statistics over too.
        use_scale: Whether to multiply by a learned scale.
        scale_init: Draws the scale.

    Examples:
        The root mean square of 1 and 7 is 5. The mean is not subtracted.

        >>> x = jnp.array([1.0, 7.0])
        >>> y = tm.nn.RMSNorm().init(0, x)(x)
        >>> print(np.asarray(y).round(2))
        [0.2 1.4]
    """

    autocast = False
    scale: jax.Array | None = Parameter.node(init=False)

    def __init__(
        self,
        features_in: int | None = None,
        *,
        epsilon: float = 1e-6,
        reduction_axes: Axes | None = None,
        feature_axes: Axes | None = None,
        axis_name: Hashable | Sequence[Hashable] = None,
        use_scale: bool = True,
        scale_init: Init = initializers.ones,
        name: str | None = None,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name=name, device=device, dtype=dtype)
        self.epsilon = number_between(self, "epsilon", epsilon, 0)
        self.use_scale = bool(use_scale)
        self._declare(features_in, scale=scale_init)
        self._store_axes(reduction_axes, feature_axes, axis_name)

    def _shapes(self, features_in: int) -> Shapes:
        return {"scale": (features_in,)}

    def __call__(self, x: ArrayInput) -> jax.Array:
        x = as_array(self, x)
        if "_options" not in storage(self)[1].layout.statics:
            (scale,) = self._weights(x)
            return _rms_norm(x, scale, self.epsilon)
        (scale,), axes = self._weights_and_axes(x)
        return _rms_norm(x, scale, self.epsilon, **axes)


class GroupNorm(Weighted):
    """Normalizes each example over its spatial axes and each group of channels.

    Args:
        num_groups: The number of groups, which must divide the number of channels; by default 32.
        group_size: The number of channels in each group, in place of `num_groups`.
        reduction_axes: The spatial axes and the last. By default all but the first, which suits
            exactly one batch axis. For images with any number, or none, give `(-3, -2, -1)`. It
            must be given if `vmap` maps the input and not the weights.
        axis_name: An axis or axes of `jax.vmap` or `jax.shard_map` to take statistics over too.
        features_in: The number of channels; by default `init` infers it.
        epsilon: Added to the variance. PyTorch's default is 1e-5.
        use_scale: Whether to multiply each channel by a learned scale.
        use_bias: Whether to add a learned bias to each channel.
        scale_init: Draws the scale.
        bias_init: Draws the bias.

    Examples:
        A group is a run of consecutive channels.

        >>> x = jnp.array([[2.0, 6.0, 30.0, 10.0]])
        >>> y = tm.nn.GroupNorm(2).init(0, x)(x)
        >>> print(np.asarray(y).round(2))
        [[-1.  1.  1. -1.]]
    """

    autocast = False
    scale: jax.Array | None = Parameter.node(init=False)
    bias: jax.Array | None = Parameter.node(init=False)

    group_size = cast("int | None", None)
    axis_name = cast(Hashable, None)
    _optional_settings = ("group_size", "axis_name")

    def __init__(
        self,
        num_groups: int | None = None,
        *,
        group_size: int | None = None,
        reduction_axes: Axes | None = None,
        axis_name: Hashable | Sequence[Hashable] = None,
        features_in: int | None = None,
        epsilon: float = 1e-6,
        use_scale: bool = True,
        use_bias: bool = True,
        scale_init: Init = initializers.ones,
        bias_init: Init = initializers.zeros,
        name: str | None = None,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name=name, device=device, dtype=dtype)
        if group_size is None:
            num_groups = positive(self, "num_groups", 32 if num_groups is None else num_groups)
        elif num_groups is not None:
            raise ValueError(
                f"GroupNorm takes `num_groups` or `group_size`, but got both: {brief(num_groups)} "
                f"and {brief(group_size)}. Give None for one of them."
            )
        else:  # `_declare` reads it
            self.group_size = group_size = positive(self, "group_size", group_size)
        self.num_groups = num_groups
        self.reduction_axes = as_axes(self, "reduction_axes", reduction_axes)
        self.epsilon = number_between(self, "epsilon", epsilon, 0)
        self.use_scale, self.use_bias = bool(use_scale), bool(use_bias)
        self._declare(features_in, scale=scale_init, bias=bias_init)
        self._store_optional(group_size=group_size, axis_name=_as_axis_name(axis_name))

    def _shapes(self, features_in: int) -> Shapes:
        count = self.num_groups
        if features_in % (count or self.group_size or 1):
            groups = f"{count} groups" if count else f"groups of {self.group_size}"
            raise ValueError(
                f"{describe(self)} cannot split {features_in} channels into {groups}. "
                f"`{'num_groups' if count else 'group_size'}` must divide the length of the last "
                "axis."
            )
        return dict.fromkeys(("scale", "bias"), (features_in,))

    def __call__(self, x: ArrayInput) -> jax.Array:
        x = as_array(self, x)
        scale, bias = self._weights(x)
        last = x.ndim - 1
        axes = {*range(1, last), last}
        if self.reduction_axes is not None:
            axes = {axis_of(self, x, axis) for axis in self.reduction_axes}
        if last not in axes:
            raise ValueError(
                f"{describe(self)} has `reduction_axes={self.reduction_axes}`, which leaves out "
                f"the channels of an input of shape {x.shape}. Add -1."
            )
        spatial = tuple(sorted(axes - {last}))
        groups = self.num_groups or x.shape[-1] // (self.group_size or 1)
        if "_options" not in storage(self)[1].layout.statics and not is_tracer(x):
            return _group_norm(x, scale, bias, self.epsilon, groups=groups, spatial=spatial)
        # A first axis of length 1 gives the same result as a batch axis and as a spatial one.
        assumes_batch = self.reduction_axes is None and last > 0 and x.shape[0] != 1
        return _group_norm(
            x,
            scale,
            bias,
            self.epsilon,
            groups=groups,
            spatial=spatial,
            axis_name=_if_bound(self, self._option("axis_name")),
            assumes_batch=assumes_batch and not is_dry_run(self),
        )


def _as_axis_name(axis_name: object) -> Hashable:
    return tuple(axis_name) if isinstance(axis_name, list) else axis_name


def _if_bound(layer: Weighted, axis_name: Hashable, other_fix: str = "") -> Hashable:
    """The named axis to average over. `init` and `tabulate` only want shapes, so need none."""
    try:
        if axis_name is not None:
            jax.lax.axis_size(axis_name)
    except NameError:
        if is_dry_run(layer):
            return None
        raise NameError(
            f"{describe(layer)} averages over the axis {axis_name!r}, which is not bound here. "
            f"Call it under `jax.vmap(..., axis_name={axis_name!r})` or `jax.shard_map`"
            f"{other_fix}. Under plain `jax.jit`, a sharded batch needs no `axis_name`."
        ) from None
    return axis_name


@compiled
def _batch_statistics(x: jax.Array, *, axes: tuple[int, ...], axis_name: Hashable) -> _Statistics:
    def average(values: jax.Array) -> jax.Array:
        local = values.mean(axes)
        return local if axis_name is None else jax.lax.pmean(local, axis_name)

    wide = at_least_float32(x)
    mean = average(wide)
    return mean, average(_abs_square(wide - jnp.expand_dims(mean, axes)))


@compiled
def _moving_averages(old: _Statistics, new: _Statistics, kept: float, added: float) -> _Statistics:
    return jax.tree.map(lambda a, b: kept * a + added * jax.lax.stop_gradient(b), old, new)


@compiled
def _batch_norm(
    x: jax.Array,
    mean: jax.Array,
    var: jax.Array,
    scale: jax.Array | None,
    bias: jax.Array | None,
    epsilon: float,
    *,
    axes: tuple[int, ...],
) -> jax.Array:
    mean, var = jnp.expand_dims(mean, axes), jnp.expand_dims(var, axes)
    y = (at_least_float32(x) - mean) * jax.lax.rsqrt(var + epsilon)
    features = [axis for axis in range(x.ndim) if axis not in axes]
    return to_input_dtype(_scale_and_shift(y, scale, bias, features), x)


@compiled
def _layer_norm(
    x: jax.Array,
    scale: jax.Array | None,
    bias: jax.Array | None,
    epsilon: float,
    *,
    reduced: tuple[int, ...] = (-1,),
    features: tuple[int, ...] = (-1,),
    axis_name: Hashable = None,
) -> jax.Array:
    y = _standardize(at_least_float32(x), reduced, epsilon, axis_name)
    return to_input_dtype(_scale_and_shift(y, scale, bias, features), x)


@compiled
def _rms_norm(
    x: jax.Array,
    scale: jax.Array | None,
    epsilon: float,
    *,
    reduced: tuple[int, ...] = (-1,),
    features: tuple[int, ...] = (-1,),
    axis_name: Hashable = None,
) -> jax.Array:
    y = _divide_by_rms(at_least_float32(x), reduced, epsilon, axis_name)
    return to_input_dtype(_scale_and_shift(y, scale, None, features), x)


@compiled
def _group_norm(
    x: jax.Array,
    scale: jax.Array | None,
    bias: jax.Array | None,
    epsilon: float,
    *,
    groups: int,
    spatial: tuple[int, ...],
    axis_name: Hashable = None,
    assumes_batch: bool = False,
) -> jax.Array:
    if assumes_batch:
        epsilon = epsilon + _zero_unless_mapped(x, (scale, bias), axis_name)
    grouped = at_least_float32(x).reshape(*x.shape[:-1], groups, x.shape[-1] // groups)
    y = _standardize(grouped, (*spatial, -1), epsilon, axis_name)
    return to_input_dtype(_scale_and_shift(y.reshape(x.shape), scale, bias), x)


def _zero_unless_mapped(
    x: jax.Array, weights: Sequence[jax.Array | None], axis_name: Hashable
) -> Any:
    """Zero, from an equation that raises if `vmap` maps `x` and none of the weights.

    Such a `vmap` may have taken the batch axis away, or some other axis. The equation stays in the
    jaxpr as long as its result is used, so a `vmap` outside a `jit` meets it too.
    """
    shape, axes = x.shape, tuple(range(-x.ndim, 0))

    @jax.custom_batching.custom_vmap
    def check(*_: Any) -> jax.Array:
        return jnp.zeros((), bool)

    @check.def_vmap
    def _(_size: int, is_mapped: Sequence[bool], *flags: Any) -> tuple[jax.Array, bool]:
        if not any(is_mapped[1:]):
            raise ValueError(
                "GroupNorm is under `vmap`, so it cannot tell whether the first axis of its "
                f"input, of shape {shape}, is a batch. Give it `reduction_axes={axes}` if that is "
                f"one example, or `reduction_axes={axes[1:]}` if it is a batch. For a model that "
                "exists: `model.at[tm.nn.GroupNorm].apply(lambda norm: "
                "norm.replace(reduction_axes=...))`."
            )
        return check(*flags), False  # for the next `vmap` out

    # Booleans are mapped as their arrays are, but have no derivatives. XLA never computes them.
    # A named axis is part of the statistics, so it is not the batch, and the sum unmaps it.
    of_x = x.any() if axis_name is None else jax.lax.psum(x.any(), axis_name)
    return check(of_x, *(weight.any() for weight in weights if weight is not None))


def _abs_square(x: jax.Array) -> jax.Array:
    return jnp.square(jnp.abs(x) if jnp.iscomplexobj(x) else x)


def _mean(x: jax.Array, axes: tuple[int, ...], axis_name: Hashable) -> jax.Array:
    local = x.mean(axes, keepdims=True)
    return local if axis_name is None else jax.lax.pmean(local, axis_name)


def _divide_by_rms(
    x: jax.Array, axes: tuple[int, ...], epsilon: float, axis_name: Hashable
) -> jax.Array:
    return x * jax.lax.rsqrt(_mean(_abs_square(x), axes, axis_name) + epsilon)


def _standardize(
    x: jax.Array, axes: tuple[int, ...], epsilon: float, axis_name: Hashable
) -> jax.Array:
    # Centred first: E[x²] - E[x]² loses every digit when the mean is large.
    return _divide_by_rms(x - _mean(x, axes, axis_name), axes, epsilon, axis_name)


def _scale_and_shift(
    y: jax.Array, scale: jax.Array | None, bias: jax.Array | None, features: Sequence[int] = (-1,)
) -> jax.Array:
    """Scale and shift by vectors, which run over the `features` axes."""
    kept = [axis % y.ndim for axis in features]
    others = [axis for axis in range(y.ndim) if axis not in kept]

    def spread(vector: jax.Array) -> jax.Array:
        return jnp.expand_dims(vector.reshape([y.shape[axis] for axis in kept]), others)

    y = y if scale is None else y * spread(scale)
    return y if bias is None else y + spread(bias)
