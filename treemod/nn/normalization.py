"""Normalization layers, which compute in float32 and return their input's dtype."""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable, Sequence
from typing import Any, cast

import jax
from numpy.typing import DTypeLike

from treemod import initializers
from treemod.core.arrays import is_tracer
from treemod.core.kinds import BatchStat, Parameter
from treemod.core.storage import flags_of, storage
from treemod.core.wording import brief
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
from treemod.nn.layer import Init, Shapes, Weighted, assign_options_once
from treemod.nn.norm_arithmetic import (
    batch_norm,
    batch_statistics,
    group_norm,
    layer_norm,
    moving_averages,
    rms_norm,
)
from treemod.placement.devices import DeviceLike
from treemod.run.runs import is_dry_run
from treemod.run.scope import describe


class BatchNorm(Weighted):
    """`(x - mean) / sqrt(var + epsilon) * scale + bias`, with statistics over all other axes.

    In training it uses the batch's statistics and updates the running `mean` and `var`, so call it
    through `apply`. In `eval()` mode, frozen, or with its statistics frozen, it uses the running
    ones. So `freeze(tm.BatchStat)` fixes the statistics while `scale` and `bias` still train.
    Training on only one value of each feature is an error, where Flax returns `bias`.

    Like the other norms, it computes in float32 and returns its input's dtype. `var` is the biased
    variance, as in Flax. The mean is subtracted before the variance is taken, so unlike Flax's
    `E[x²] - E[x]²`, it is accurate for values with a large mean.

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

        Under `jax.vmap`, name the axis that the batch is spread over.

        >>> norm = tm.nn.BatchNorm(momentum=0, axis_name="batch").init(0, x)
        >>> y, norm = jax.vmap(norm.apply, out_axes=(0, None), axis_name="batch")(x)
        >>> norm.mean.tolist()
        [4.0]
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
            mean, var = batch_statistics(x, axes=others, axis_name=self._bound_axis(x, others))
            self.mean, self.var = moving_averages(old, (mean, var), kept, 1 - kept)
        return batch_norm(x, mean, var, scale, bias, self.epsilon, axes=others)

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

    _is_base = True

    # None on the class marks an option, which a glob of `at` may not match along with others.
    reduction_axes = feature_axes = cast("tuple[int, ...] | None", None)
    axis_name = cast(Hashable, None)
    _added_fields = (
        ("reduction_axes", "_inits"),
        ("feature_axes", "reduction_axes"),
        ("axis_name", "feature_axes"),
    )
    _removed_fields = ("_options",)
    __setattr__ = assign_options_once

    def _store_axes(self, reduced: Axes | None, features: Axes | None, axis_name: object) -> None:
        self.reduction_axes = as_axes(self, "reduction_axes", reduced)
        self.feature_axes = as_axes(self, "feature_axes", features)
        self.axis_name = _as_axis_name(axis_name)

    def _weights_and_axes(self, x: jax.Array) -> tuple[list[Any], dict[str, Any]]:
        """The weights, and the arguments that say where they and the statistics go."""
        reduced = axes_of(self, x, self.reduction_axes or (-1,))
        features = axes_of(self, x, self.feature_axes or (-1,))
        axis_name = _if_bound(self, self.axis_name)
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

    It computes in float32, and returns its input's dtype. It subtracts the mean before it takes the
    variance, as `BatchNorm` does.

    Args:
        features_in: The width of the input; by default `init` infers it.
        epsilon: Added to the variance. PyTorch's default is 1e-5.
        reduction_axes: The axis or axes of the statistics; by default the last.
        feature_axes: The axis or axes along which the scale and bias vary; by default the last.
            The weights are vectors: `features_in` is the product of these axes' lengths. As in
            Flax NNX, only that product is checked.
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
        if _has_default_axes(self):
            scale, bias = self._weights(x)
            return layer_norm(x, scale, bias, self.epsilon)
        (scale, bias), axes = self._weights_and_axes(x)
        return layer_norm(x, scale, bias, self.epsilon, **axes)


class RMSNorm(_AxesNorm):
    """`x / sqrt(mean(x ** 2) + epsilon) * scale`, over the last axis.

    It computes in float32, and returns its input's dtype.

    Args:
        features_in: The width of the input; by default `init` infers it.
        epsilon: Added to the mean square.
        reduction_axes: The axis or axes of the statistics; by default the last.
        feature_axes: The axis or axes along which the scale varies; by default the last.
            The weights are vectors: `features_in` is the product of these axes' lengths. As in
            Flax NNX, only that product is checked.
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
        if _has_default_axes(self):
            (scale,) = self._weights(x)
            return rms_norm(x, scale, self.epsilon)
        (scale,), axes = self._weights_and_axes(x)
        return rms_norm(x, scale, self.epsilon, **axes)


class GroupNorm(Weighted):
    """Normalizes each example over its spatial axes and each group of channels.

    It computes in float32, and returns its input's dtype. It subtracts the mean before it takes the
    variance, as `BatchNorm` does.

    Args:
        num_groups: The number of groups, which must divide the number of channels; by default 32.
        group_size: The number of channels in each group, in place of `num_groups`.
        reduction_axes: The spatial axes and the last. By default all but the first, which suits
            exactly one batch axis. For images with any number, or none, give `(-3, -2, -1)`. It
            must be given if `vmap` maps the input and not the weights, and for JAX's `jet`. Where
            `vmap` maps both, as in an ensemble or a `cond` that differs by row, the default takes
            the first axis for the batch.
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
    _added_fields = (("group_size", "_inits"), ("axis_name", "group_size"))
    _removed_fields = ("_options",)
    __setattr__ = assign_options_once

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
        else:
            group_size = positive(self, "group_size", group_size)
        self.num_groups, self.group_size = num_groups, group_size
        self.reduction_axes = as_axes(self, "reduction_axes", reduction_axes)
        self.epsilon = number_between(self, "epsilon", epsilon, 0)
        self.use_scale, self.use_bias = bool(use_scale), bool(use_bias)
        self._declare(features_in, scale=scale_init, bias=bias_init)
        del self.group_size  # it goes here in the order of fields, as in pickles
        self.group_size = group_size
        self.axis_name = _as_axis_name(axis_name)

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
        if storage(self)[1].layout.statics.get("axis_name") is None and not is_tracer(x):
            return group_norm(x, scale, bias, self.epsilon, groups=groups, spatial=spatial)
        # A first axis of length 1 gives the same result as a batch axis and as a spatial one.
        assumes_batch = self.reduction_axes is None and last > 0 and x.shape[0] != 1
        return group_norm(
            x,
            scale,
            bias,
            self.epsilon,
            groups=groups,
            spatial=spatial,
            axis_name=_if_bound(self, self.axis_name),
            assumes_batch=assumes_batch and not is_dry_run(self),
        )


def _has_default_axes(norm: _AxesNorm) -> bool:
    """Each eager call asks this, so it reads the storage, which is faster than attributes."""
    get = storage(norm)[1].layout.statics.get
    return get("reduction_axes") is get("feature_axes") is get("axis_name") is None


def _as_axis_name(axis_name: object) -> Hashable:
    return tuple(axis_name) if isinstance(axis_name, list) else axis_name


def _if_bound(layer: Weighted, axis_name: Hashable, other_fix: str = "") -> Hashable:
    """The named axis to average over, which must be bound, except in `init` and `tabulate`."""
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
