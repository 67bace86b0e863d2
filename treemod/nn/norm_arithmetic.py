"""The arithmetic of the normalization layers, on arrays that the layers have checked."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from treemod.core.jaxprs import lean_scope
from treemod.nn.arithmetic import (
    at_least_float32,
    compiled,
    is_on_one_cpu,
    tangent_of,
    to_input_dtype,
)

_Statistics = tuple[jax.Array, jax.Array]  # the mean and the variance


@compiled
def batch_statistics(x: jax.Array, *, axes: tuple[int, ...], axis_name: Hashable) -> _Statistics:
    def average(values: jax.Array) -> jax.Array:
        local = values.mean(axes)
        return local if axis_name is None else jax.lax.pmean(local, axis_name)

    def statistics(x: jax.Array) -> _Statistics:
        wide = at_least_float32(x)
        centre, rest = _constant_and_zero(mean := average(wide))
        centred = wide - jnp.expand_dims(centre, axes)
        return mean, average(_real_product(centred, centred)) - _real_product(rest, rest)

    return _recomputed_on_a_cpu(statistics, x) if axis_name is None else statistics(x)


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
    features = [axis for axis in range(x.ndim) if axis not in axes]

    def normalize(x: jax.Array, centre: jax.Array, factor: jax.Array, shift: jax.Array) -> Any:
        centred = at_least_float32(x) - jnp.expand_dims(centre, axes)
        return to_input_dtype(_scale_and_shift(centred, factor, shift, features), x)

    # With one factor and one shift for each feature, the backward pass needs only two sums.
    centre, rest = _constant_and_zero(mean)
    factor = jax.lax.rsqrt(at_least_float32(var) + epsilon)
    factor = factor if scale is None else factor * scale
    shift = -rest * factor if bias is None else bias - rest * factor
    return _recomputed_on_a_cpu(normalize, x, centre, factor, shift)


def _constant_and_zero(mean: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Two terms that add up to the mean: one has its value, and the other its derivatives.

    Centring a batch on the first saves the backward pass a sum over the batch.
    """
    constant = jax.lax.stop_gradient(mean)
    return constant, mean - constant


def _recomputed_on_a_cpu(f: Callable[..., Any], *arrays: Any) -> Any:
    """`f(*arrays)`. A CPU's backward pass computes it again, which is faster than to keep it.

    On a GPU, a checkpoint would stop XLA from fusing that pass with its neighbours.
    """

    def tangent(_: Any, *tangents: jax.Array, inputs: Sequence[jax.Array]) -> Any:
        with lean_scope():
            return tangent_of(jax.checkpoint(f), inputs, tangents)

    result = f(*arrays)
    on_a_cpu = is_on_one_cpu(*jax.tree.leaves(arrays))
    return _with_tangent(tangent, result, *arrays) if on_a_cpu else result


def _with_tangent(rule: Callable[..., Any], result: Any, *inputs: Any) -> Any:
    """`result`, whose tangent is `rule(result, *tangents, inputs=inputs)`. Zeros are symbolic.

    The result is computed outside the `custom_jvp`, since `jet` fails on any operation inside one.
    The rule must not use a named axis: JAX may trace it after the `vmap` that binds the name.
    """

    def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        return primals[0], rule(primals[0], *tangents[1:], inputs=primals[1:])

    identity = jax.custom_jvp(lambda result, *_: result)
    identity.defjvp(jvp, symbolic_zeros=True)
    return identity(result, *inputs)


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
    centre: bool = True,
) -> jax.Array:
    y = _normalize(at_least_float32(x), epsilon, reduced, axis_name, centre, scale, bias, features)
    return to_input_dtype(y, x)


def rms_norm(x: jax.Array, scale: jax.Array | None, epsilon: float, **axes: Any) -> jax.Array:
    return layer_norm(x, scale, None, epsilon, centre=False, **axes)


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
    y = _normalize(grouped, epsilon, (*spatial, -1), axis_name)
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


def _real_product(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a * b`, or for complex numbers, their dot product as pairs of real ones."""
    return a.real * b.real + a.imag * b.imag if jnp.iscomplexobj(a) else a * b


def _mean(x: jax.Array, axes: tuple[int, ...], axis_name: Hashable) -> jax.Array:
    local = x.mean(axes, keepdims=True)
    return local if axis_name is None else jax.lax.pmean(local, axis_name)


def _normalize(
    x: jax.Array,
    epsilon: float,
    axes: tuple[int, ...],
    axis_name: Hashable,
    centre: bool = True,
    scale: jax.Array | None = None,
    bias: jax.Array | None = None,
    features: Sequence[int] = (-1,),
) -> jax.Array:
    """`x`, centred if asked, brought to a mean square of 1, and then scaled and shifted."""

    def centred(x: jax.Array) -> jax.Array:
        return x - _mean(x, axes, axis_name) if centre else x

    def tangent(result: Any, dx: Any, d_epsilon: Any, inputs: Any) -> Any:
        """It reads only the result, so the backward pass does not keep the input as well."""
        y, factor = result
        dy = jnp.zeros_like(y) if type(dx) is SymbolicZero else centred(dx) * factor
        shrink = _real_product(y, dy).mean(axes, keepdims=True)
        if type(d_epsilon) is not SymbolicZero:
            shrink += d_epsilon * factor * factor / 2
        return dy - y * shrink, -factor * shrink

    def finish(y: Any, factor: Any, x: Any, epsilon: float, scale: Any, bias: Any) -> jax.Array:
        y, _ = _with_tangent(tangent, (y, factor), x, epsilon)
        return _scale_and_shift(y, scale, bias, features)

    y = centred(x)  # first: E[x²] - E[x]² loses every digit when the mean is large
    factor = jax.lax.rsqrt(_mean(_real_product(y, y), axes, axis_name) + epsilon)
    if axis_name is not None:
        return _scale_and_shift(y * factor, scale, bias, features)
    # Or a CPU would keep the factor and the scale, each broadcast to the size of `x`.
    return _recomputed_on_a_cpu(finish, y * factor, factor, x, epsilon, scale, bias)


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
