"""The usual initializers, as values that pickle and compare equal.

Each draws the same bits as its namesake in `jax.nn.initializers`, without compiling a sampler for
every shape. Each is called as `f(key, shape, dtype)`.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import Literal

import jax

from treemod.init.sampling import Filled, Orthogonal, Scaled, VarianceScaling

__all__ = [
    "constant",
    "glorot_normal",
    "glorot_uniform",
    "he_normal",
    "he_uniform",
    "kaiming_normal",
    "kaiming_uniform",
    "lecun_normal",
    "lecun_uniform",
    "normal",
    "ones",
    "orthogonal",
    "truncated_normal",
    "uniform",
    "variance_scaling",
    "xavier_normal",
    "xavier_uniform",
    "zeros",
]

_Function = Callable[..., jax.Array]
_Axes = int | Sequence[int]
_MODES = ("fan_in", "fan_out", "fan_avg", "fan_geo_avg")
_DISTRIBUTIONS = ("truncated_normal", "normal", "uniform")

zeros: _Function = Filled(0)
"""All zeros. Pass it without calling it."""

ones: _Function = Filled(1)
"""All ones. Pass it without calling it."""


def constant(value: jax.typing.ArrayLike) -> _Function:
    """Every element is `value`, a number or an array that broadcasts to the shape.

    Examples:
        >>> layer = tm.nn.Linear(3, features_in=4, bias_init=tm.initializers.constant(0.5))
        >>> print(layer.init(0).bias)
        [0.5 0.5 0.5]
    """
    if isinstance(value, numbers.Number):
        return Filled(value)  # pyright: ignore[reportArgumentType]
    return jax.nn.initializers.constant(value)


def normal(stddev: float = 0.01) -> _Function:
    """Normal, with mean 0.

    Examples:
        >>> w = tm.initializers.normal(0.02)(jax.random.key(0), (100, 300))
        >>> print(f"{np.std(w):.3f}")
        0.020
    """
    return Scaled("normal", float(stddev))


def uniform(scale: float = 0.01) -> _Function:
    """Uniform in `[0, scale)`.

    Examples:
        It is not centred on zero.

        >>> w = tm.initializers.uniform(0.5)(jax.random.key(0), (100, 300))
        >>> print(f"{w.min():.2f} to {w.max():.2f}")
        0.00 to 0.50
    """
    return Scaled("uniform", float(scale))


def truncated_normal(stddev: float = 0.01, *, lower: float = -2.0, upper: float = 2.0) -> _Function:
    """A standard normal cut to `(lower, upper)`, times `stddev`.

    Examples:
        The cut leaves the standard deviation below `stddev`.

        >>> w = tm.initializers.truncated_normal(0.1)(jax.random.key(0), (100, 300))
        >>> print(f"{w.max():.2f}, {np.std(w):.2f}")
        0.20, 0.09
    """
    bounds = (("lower", float(lower)), ("upper", float(upper)))
    return Scaled("truncated_normal", float(stddev), bounds)


def orthogonal(scale: float = 1.0, column_axis: int = -1) -> _Function:
    """A random matrix with orthonormal rows or columns, times `scale`.

    Examples:
        >>> w = tm.initializers.orthogonal()(jax.random.key(0), (4, 12))
        >>> np.allclose(w @ w.T, np.eye(4), atol=0.01)
        True
    """
    return Orthogonal(float(scale), column_axis)


def variance_scaling(
    scale: float,
    mode: Literal["fan_in", "fan_out", "fan_avg", "fan_geo_avg"],
    distribution: Literal["truncated_normal", "normal", "uniform"],
    in_axis: _Axes = -2,
    out_axis: _Axes = -1,
    batch_axis: _Axes = (),
) -> _Function:
    """Mean 0 and variance `scale / n`, where `n` is the number of units that `mode` names.

    Examples:
        >>> init = tm.initializers.variance_scaling(3.0, "fan_out", "normal")
        >>> print(f"{np.var(init(jax.random.key(0), (100, 300))):.3f}")  # 3 / 300
        0.010
    """
    for value, allowed in ((mode, _MODES), (distribution, _DISTRIBUTIONS)):
        if value not in allowed:
            raise ValueError(f"variance_scaling got {value!r}, and expected one of {allowed}.")
    axes = (a if isinstance(a, int) else tuple(a) for a in (in_axis, out_axis, batch_axis))
    return VarianceScaling(float(scale), mode, distribution, *axes)


def lecun_normal(in_axis: _Axes = -2, out_axis: _Axes = -1, batch_axis: _Axes = ()) -> _Function:
    """Truncated normal with variance `1 / fan_in`: the default for kernels.

    Examples:
        >>> w = tm.initializers.lecun_normal()(jax.random.key(0), (100, 300))
        >>> print(f"{np.var(w):.3f}")  # 1 / 100
        0.010
    """
    return variance_scaling(1.0, "fan_in", "truncated_normal", in_axis, out_axis, batch_axis)


def lecun_uniform(in_axis: _Axes = -2, out_axis: _Axes = -1, batch_axis: _Axes = ()) -> _Function:
    """Uniform with variance `1 / fan_in`.

    Examples:
        >>> w = tm.initializers.lecun_uniform()(jax.random.key(0), (100, 300))
        >>> print(f"{w.max():.3f}")  # sqrt(3 / 100)
        0.173
    """
    return variance_scaling(1.0, "fan_in", "uniform", in_axis, out_axis, batch_axis)


def he_normal(in_axis: _Axes = -2, out_axis: _Axes = -1, batch_axis: _Axes = ()) -> _Function:
    """Truncated normal with variance `2 / fan_in`. Also named `kaiming_normal`.

    Examples:
        >>> w = tm.initializers.he_normal()(jax.random.key(0), (100, 300))
        >>> print(f"{np.var(w):.3f}")  # 2 / 100
        0.020
    """
    return variance_scaling(2.0, "fan_in", "truncated_normal", in_axis, out_axis, batch_axis)


def he_uniform(in_axis: _Axes = -2, out_axis: _Axes = -1, batch_axis: _Axes = ()) -> _Function:
    """Uniform with variance `2 / fan_in`. Also named `kaiming_uniform`.

    Examples:
        >>> w = tm.initializers.he_uniform()(jax.random.key(0), (100, 300))
        >>> print(f"{w.max():.3f}")  # sqrt(6 / 100)
        0.245
    """
    return variance_scaling(2.0, "fan_in", "uniform", in_axis, out_axis, batch_axis)


def glorot_normal(in_axis: _Axes = -2, out_axis: _Axes = -1, batch_axis: _Axes = ()) -> _Function:
    """Truncated normal with variance `2 / (fan_in + fan_out)`. Also named `xavier_normal`.

    Examples:
        >>> w = tm.initializers.glorot_normal()(jax.random.key(0), (100, 300))
        >>> print(f"{np.var(w):.3f}")  # 2 / (100 + 300)
        0.005
    """
    return variance_scaling(1.0, "fan_avg", "truncated_normal", in_axis, out_axis, batch_axis)


def glorot_uniform(in_axis: _Axes = -2, out_axis: _Axes = -1, batch_axis: _Axes = ()) -> _Function:
    """Uniform with variance `2 / (fan_in + fan_out)`. Also named `xavier_uniform`.

    Examples:
        >>> w = tm.initializers.glorot_uniform()(jax.random.key(0), (100, 300))
        >>> print(f"{w.max():.3f}")  # sqrt(6 / (100 + 300))
        0.122
    """
    return variance_scaling(1.0, "fan_avg", "uniform", in_axis, out_axis, batch_axis)


kaiming_normal, kaiming_uniform = he_normal, he_uniform
xavier_normal, xavier_uniform = glorot_normal, glorot_uniform
