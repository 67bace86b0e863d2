"""The arithmetic of the normalization layers, on arrays that the layers have checked."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from treemod.nn.arithmetic import at_least_float32, compiled, to_input_dtype

_Statistics = tuple[jax.Array, jax.Array]  # the mean and the variance


@compiled
def batch_statistics(x: jax.Array, *, axes: tuple[int, ...], axis_name: Hashable) -> _Statistics:
    def average(values: jax.Array) -> jax.Array:
        local = values.mean(axes)
        return local if axis_name is None else jax.lax.pmean(local, axis_name)

    wide = at_least_float32(x)
    mean = average(wide)
    return mean, average(_abs_square(wide - jnp.expand_dims(mean, axes)))


@compiled
def moving_averages(old: _Statistics, new: _Statistics, kept: float, added: float) -> _Statistics:
    return jax.tree.map(lambda a, b: kept * a + added * jax.lax.stop_gradient(b), old, new)


@compiled
def batch_norm(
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
def layer_norm(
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
def rms_norm(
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
def group_norm(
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
    # A named axis is part of the statistics and not the batch. After the sum it is not mapped.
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
