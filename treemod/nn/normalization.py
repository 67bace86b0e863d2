"""Normalization layers, which compute in float32 and return their input's dtype."""

import math
import operator
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
from numpy.typing import DTypeLike

from treemod import initializers
from treemod.core.kinds import BatchStat, Parameter
from treemod.core.storage import flags_of
from treemod.nn.checks import ArrayInput, as_array, axis_of, number_between, positive
from treemod.nn.compiling import compiled
from treemod.nn.precision import at_least_float32, to_input_dtype
from treemod.nn.weighted import ABSENT, Init, Shapes, Weighted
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
        self.axis_name = tuple(axis_name) if isinstance(axis_name, list) else axis_name
        self.use_scale, self.use_bias = bool(use_scale), bool(use_bias)
        self._declare(
            features_in,
            scale=scale_init if use_scale else ABSENT,
            bias=bias_init if use_bias else ABSENT,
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
        count = math.prod(x.shape[axis] for axis in axes)
        # `init` and `tabulate` only want shapes: one example will do, outside any named axis.
        shapes_only = is_dry_run(self)
        axis_name = self.axis_name
        try:
            count *= 1 if axis_name is None else jax.lax.axis_size(axis_name)
        except NameError:
            if not shapes_only:
                raise NameError(
                    f"{describe(self)} averages over the axis {axis_name!r}, which is not bound "
                    f"here. Call it under `jax.vmap(..., axis_name={axis_name!r})` or "
                    "`jax.shard_map`, or in `eval()` mode. Under plain `jax.jit`, a sharded batch "
                    "needs no `axis_name`."
                ) from None
            axis_name = None
        if count < 2 and not shapes_only:
            raise ValueError(
                f"{describe(self)} is training, and needs at least 2 values of each feature, but "
                f"got {count} (an input of shape {x.shape}), so its output would not depend on its "
                "input. Use a larger batch, `eval()` to predict, or `axis_name=` under `vmap`."
            )
        return axis_name


class LayerNorm(Weighted):
    """`(x - mean) / sqrt(var + epsilon) * scale + bias`, with statistics over the last axis.

    Args:
        features_in: The width of the input; by default `init` infers it.
        epsilon: Added to the variance. PyTorch's default is 1e-5.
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
        self._declare(
            features_in,
            scale=scale_init if use_scale else ABSENT,
            bias=bias_init if use_bias else ABSENT,
        )

    def _shapes(self, features_in: int) -> Shapes:
        return dict.fromkeys(("scale", "bias"), (features_in,))

    def __call__(self, x: ArrayInput) -> jax.Array:
        x = as_array(self, x)
        scale, bias = self._weights(x)
        return _layer_norm(x, scale, bias, self.epsilon)


class RMSNorm(Weighted):
    """`x / sqrt(mean(x ** 2) + epsilon) * scale`, over the last axis.

    Args:
        features_in: The width of the input; by default `init` infers it.
        epsilon: Added to the mean square.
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
        use_scale: bool = True,
        scale_init: Init = initializers.ones,
        name: str | None = None,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name=name, device=device, dtype=dtype)
        self.epsilon = number_between(self, "epsilon", epsilon, 0)
        self.use_scale = bool(use_scale)
        self._declare(features_in, scale=scale_init if use_scale else ABSENT)

    def _shapes(self, features_in: int) -> Shapes:
        return {"scale": (features_in,)}

    def __call__(self, x: ArrayInput) -> jax.Array:
        x = as_array(self, x)
        (scale,) = self._weights(x)
        return _rms_norm(x, scale, self.epsilon)


class GroupNorm(Weighted):
    """Normalizes each example over its spatial axes and each group of channels.

    Args:
        num_groups: The number of groups, which must divide the number of channels.
        reduction_axes: The spatial axes and the last. By default all but the first, which suits
            exactly one batch axis. For images with any number, or none, give `(-3, -2, -1)`.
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

    def __init__(
        self,
        num_groups: int = 32,
        *,
        reduction_axes: Sequence[int] | None = None,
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
        self.num_groups = positive(self, "num_groups", num_groups)
        self.reduction_axes = (
            None if reduction_axes is None else tuple(map(operator.index, reduction_axes))
        )
        self.epsilon = number_between(self, "epsilon", epsilon, 0)
        self.use_scale, self.use_bias = bool(use_scale), bool(use_bias)
        self._declare(
            features_in,
            scale=scale_init if use_scale else ABSENT,
            bias=bias_init if use_bias else ABSENT,
        )

    def _shapes(self, features_in: int) -> Shapes:
        if features_in % self.num_groups:
            raise ValueError(
                f"{describe(self)} cannot split {features_in} channels into {self.num_groups} "
                "groups. `num_groups` must divide the length of the last axis."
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
        return _group_norm(x, scale, bias, self.epsilon, groups=self.num_groups, spatial=spatial)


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
    return to_input_dtype(_scale_and_shift(y, scale, bias, axes), x)


@compiled
def _layer_norm(
    x: jax.Array, scale: jax.Array | None, bias: jax.Array | None, epsilon: float
) -> jax.Array:
    y = _standardize(at_least_float32(x), (-1,), epsilon)
    return to_input_dtype(_scale_and_shift(y, scale, bias), x)


@compiled
def _rms_norm(x: jax.Array, scale: jax.Array | None, epsilon: float) -> jax.Array:
    y = _divide_by_rms(at_least_float32(x), (-1,), epsilon)
    return to_input_dtype(_scale_and_shift(y, scale, None), x)


@compiled
def _group_norm(
    x: jax.Array,
    scale: jax.Array | None,
    bias: jax.Array | None,
    epsilon: float,
    *,
    groups: int,
    spatial: tuple[int, ...],
) -> jax.Array:
    grouped = at_least_float32(x).reshape(*x.shape[:-1], groups, x.shape[-1] // groups)
    y = _standardize(grouped, (*spatial, -1), epsilon)
    return to_input_dtype(_scale_and_shift(y.reshape(x.shape), scale, bias), x)


def _abs_square(x: jax.Array) -> jax.Array:
    return jnp.square(jnp.abs(x) if jnp.iscomplexobj(x) else x)


def _divide_by_rms(x: jax.Array, axes: tuple[int, ...], epsilon: float) -> jax.Array:
    return x * jax.lax.rsqrt(_abs_square(x).mean(axes, keepdims=True) + epsilon)


def _standardize(x: jax.Array, axes: tuple[int, ...], epsilon: float) -> jax.Array:
    # Centred first: E[x²] - E[x]² loses every digit when the mean is large.
    return _divide_by_rms(x - x.mean(axes, keepdims=True), axes, epsilon)


def _scale_and_shift(
    y: jax.Array, scale: jax.Array | None, bias: jax.Array | None, axes: Sequence[int] = ()
) -> jax.Array:
    """Scale and shift each feature. `axes` are all the other axes; by default all but the last."""
    others = axes or tuple(range(y.ndim - 1))
    y = y if scale is None else y * jnp.expand_dims(scale, others)
    return y if bias is None else y + jnp.expand_dims(bias, others)
