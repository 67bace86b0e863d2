"""Weight normalization and spectral normalization."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from treemod.core.kinds import BatchStat, Initializer, Parameter, is_kind
from treemod.core.paths import Role, Site
from treemod.core.storage import fields_of, flags_of
from treemod.core.wording import brief, listing
from treemod.init.run import create_fields, with_new_fields
from treemod.module import Module
from treemod.nn.arithmetic import compiled, widen
from treemod.nn.checks import Axes, as_axes, axes_of, checked_weight, number_between, positive
from treemod.nn.layer import Layer, with_values
from treemod.nn.parametrized import Parametrized, function_field, weight_sites
from treemod.placement.declared import is_meta_device
from treemod.placement.devices import META, DeviceLike
from treemod.placement.dtypes import is_floating
from treemod.placement.explicit import whole
from treemod.run.errors import not_initialized_error
from treemod.run.runs import run_for
from treemod.run.scope import describe

_KERNEL_NAMES = frozenset({"kernel", "recurrent_kernel", "embedding"})
_FIRST_STEPS = 15  # of power iteration, in `init`
_LANCZOS_STEPS = 32


class _Normalized(Parametrized):
    """A `Parametrized` that gives each kernel a function of one class, with the same settings.

    Unless the weights were named, it also does so for the kernels that `init` makes.
    """

    _replaceable: ClassVar[tuple[str, ...]]

    def __init__(
        self,
        layer: Module,
        weights: str | Sequence[str] | None,
        settings: dict[str, Any],
        *,
        name: str | None,
        device: DeviceLike | None,
        dtype: DTypeLike | None,
    ) -> None:
        sites = weight_sites(self, layer)
        paths = _kernels(sites.values()) if weights is None else _given_paths(self, weights)
        functions = {path: self._function(settings, dtype) for path in paths}
        flags = flags_of(layer)
        if device is None and flags.own_device and is_meta_device(flags.device):
            device = META  # the functions' arrays are computed from the layer's
        super().__init__(layer, name=name, device=device, dtype=dtype, **functions)
        self._takes_every_kernel = weights is None
        for setting, value in settings.items():
            setattr(self, setting, value)

    @staticmethod
    def _function(settings: dict[str, Any], dtype: DTypeLike | None) -> Module:
        raise NotImplementedError

    def _after_replace(self, old: Module, names: frozenset[str]) -> Self:
        new = {name: getattr(self, name) for name in names.intersection(self._replaceable)}
        fields = map(function_field, self._paths) if new else ()
        layer = super()._after_replace(old, names)
        return with_values(layer, {name: getattr(self, name).replace(**new) for name in fields})

    def _check_has_weights(self) -> None:
        if not self._paths and self.layer.initialized:
            raise self._no_kernel_error()

    def _add_new_weights(self) -> None:
        if not self._takes_every_kernel:
            return
        sites = weight_sites(self, with_new_fields(self.layer))
        if paths := self._new_kernels(sites.values()):
            settings = {name: getattr(self, name) for name in self._replaceable}
            dtype = self.dtype if flags_of(self).keeps_precision else None
            functions = {path: self._function(settings, dtype) for path in paths}
            create_fields(self, lambda: self._add(functions, sites))

    def _new_kernels(self, sites: Iterable[Site]) -> list[str]:
        known = set(self._paths)
        return [path for path in _kernels(sites) if path not in known]

    def _find_weights(self, may_wait: bool = False) -> tuple[list[Site], list[Site]]:
        if not self._paths:
            if run_for(self).creates or self.layer.initialized:
                raise self._no_kernel_error()
            raise not_initialized_error(self.layer)
        sites, weights = super()._find_weights(may_wait)
        if self._takes_every_kernel and (added := list(map(repr, self._new_kernels(sites)))):
            cls = f"tm.nn.{type(self).__name__}"
            raise ValueError(
                f"{describe(self)} does not normalize {listing(added, 4)}, which its layer gained "
                f"after `init`. Put `{cls}(old.layer)`, with the same settings, in the place of "
                "this wrapper; after `init`, `merge` the old model into the new, to keep what it "
                f"has learned. To leave a kernel out, name the others: `{cls}(old.layer, "
                f"{list(self._paths)})`."
            )
        return sites, weights

    def _no_kernel_error(self) -> ValueError:
        sites = weight_sites(self, with_new_fields(self.layer))
        own = [site.path for site in _parameters(sites.values())]
        return ValueError(
            f"{describe(self)} finds no kernel or embedding in {type(self.layer).__name__}, whose "
            f"parameters are: {listing(own) or 'none'}. Name the ones to normalize, as in "
            f"`tm.nn.{type(self).__name__}(layer, {next(iter(own), 'dense.kernel')!r})`."
        )

    def _read(self, site: Site) -> jax.Array:
        """The weight as it is stored. A norm can work on a sharded one, so it is not gathered."""
        return checked_weight(self, site.field, site.value, site.value.shape)


class WeightNorm(_Normalized):
    """Calls `layer` with `scale * kernel / norm(kernel)`, with a learned scale for each feature.

    The scale is the leaf `kernel_fn.scale`. As in PyTorch, it starts as the norm, so a layer that
    is wrapped computes what it did before; Flax's starts at ones. A new scale is trainable even if
    the layer is frozen. It is float32 even in a 16-bit model, unless this layer is given its own
    `dtype`. A plain call works in training, and `merged()` gives the plain layer.

    The norm is computed in float32 from the stored weight, and autocast casts the result. A
    convolution's `mask` comes after the norm, which counts the masked weights too.

    Args:
        layer: Any module.
        weights: The path or paths of the weights in `layer`. By default, every parameter named
            `kernel`, `recurrent_kernel` or `embedding`, including those that `init` makes. A kernel
            that surgery adds after `init` is an error, until you wrap the layer anew.
        feature_axes: The axis or axes of a weight along which the scale varies. The norm is over
            the others. None gives one scale for the whole weight. The default is the output
            features; for a `ConvTranspose` with `transpose_kernel`, give -2.
        epsilon: Added to the squared norm.

    Examples:
        >>> layer = tm.nn.Linear(3, features_in=4).init(0)
        >>> normed = tm.nn.WeightNorm(layer).init(1)
        >>> list(normed.state_dict())
        ['layer.kernel', 'layer.bias', 'kernel_fn.scale']
        >>> np.allclose(normed.merged().kernel, layer.kernel)
        True
    """

    _init_adds_layers = False

    _replaceable = ("feature_axes", "epsilon")

    def __init__(
        self,
        layer: Module,
        weights: str | Sequence[str] | None = None,
        *,
        feature_axes: Axes | None = -1,
        epsilon: float = 1e-12,
        name: str | None = None,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        settings = {"feature_axes": feature_axes, "epsilon": epsilon}
        super().__init__(layer, weights, settings, name=name, device=device, dtype=dtype)

    @staticmethod
    def _function(settings: dict[str, Any], dtype: DTypeLike | None) -> Module:
        return LearnedNorm(**settings, dtype=dtype)


class SpectralNorm(_Normalized):
    """Calls `layer` with each kernel divided by its largest singular value.

    A kernel counts as a matrix with one column for each entry of its last axis. In training, each
    call refines an estimate of the singular vector, the statistic `kernel_fn.u`, by power
    iteration, so call it through `apply`. `init` takes the first 15 steps.

    In `eval()` mode, or with `u` frozen, each call finds the norm of the kernel as it is now,
    whatever `u` holds. So it is right after averaging or loading too, but takes up to 32 steps:
    serve `merged()`, which does that only once. As in `WeightNorm`, the norm is computed in float32
    from the stored weight, and before a convolution's `mask`.

    Flax's differs: its `u` starts random, its evaluation takes one step from the stored `u`, and it
    takes every parameter with two or more axes.

    Args:
        layer: Any module.
        weights: The path or paths of the weights in `layer`, as in `WeightNorm`.
        n_steps: The number of steps of power iteration in each call.

    Examples:
        >>> x = jnp.ones(2)
        >>> layer = tm.nn.Linear(2).init(0, x).replace(kernel=jnp.diag(jnp.array([4.0, 1.0])))
        >>> y, normed = tm.nn.SpectralNorm(layer).init(1).apply(x)
        >>> print(np.asarray(y).round(2))
        [1.   0.25]
    """

    _init_adds_layers = False

    _replaceable = ("n_steps",)
    _removed_fields = ("epsilon",)

    def __init__(
        self,
        layer: Module,
        weights: str | Sequence[str] | None = None,
        *,
        n_steps: int = 1,
        name: str | None = None,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        settings = {"n_steps": n_steps}
        super().__init__(layer, weights, settings, name=name, device=device, dtype=dtype)

    @staticmethod
    def _function(settings: dict[str, Any], dtype: DTypeLike | None) -> Module:
        return PowerIteration(**settings)


def _given_paths(norm: Module, weights: str | Sequence[str]) -> Sequence[str]:
    paths = [weights] if isinstance(weights, str) else weights
    if not (isinstance(paths, Sequence) and paths and all(isinstance(p, str) for p in paths)):
        raise TypeError(
            f"{type(norm).__name__} needs a path or a list of paths for `weights`, such as "
            f"'kernel', not {brief(weights)}."
        )
    return paths


def _parameters(sites: Iterable[Site]) -> list[Site]:
    places = (s for s in sites if s.role in (Role.LEAF, Role.HOLE, Role.UNSET))
    return [s for s in places if is_kind(s.kind, Parameter) and s.source is None]


def _kernels(sites: Iterable[Site]) -> list[str]:
    return [s.path for s in _parameters(sites) if not _KERNEL_NAMES.isdisjoint((s.field, s.key))]


class LearnedNorm(Layer):
    """What `WeightNorm` does to one weight."""

    autocast = False
    feature_axes: Axes | None
    epsilon: float
    scale: jax.Array = Parameter.node(init=False)

    _has_wide_weights = True  # so `init` makes them float32 even in a 16-bit model

    def __post_init__(self) -> None:
        self.feature_axes = as_axes(self, "feature_axes", self.feature_axes)
        self.epsilon = number_between(self, "epsilon", self.epsilon, 0)

    def __call__(self, weight: jax.Array) -> jax.Array:
        _check_weight(self, weight, min_rank=1)
        kept = axes_of(self, weight, as_axes(self, "feature_axes", self.feature_axes) or ())
        axes, epsilon = tuple(axis for axis in range(weight.ndim) if axis not in kept), self.epsilon
        if "scale" not in fields_of(self):
            scale = Initializer(lambda _: _norm(weight, epsilon, axes=axes))
            create_fields(self, lambda: setattr(self, "scale", scale))
        shape = tuple(weight.shape[axis] for axis in kept)
        return _rescale(
            weight, checked_weight(self, "scale", self.scale, shape), epsilon, axes=axes
        )


class PowerIteration(Layer):
    """What `SpectralNorm` does to one weight."""

    autocast = False
    n_steps: int
    u: jax.Array = BatchStat.node(init=False)

    _removed_fields = ("epsilon",)

    def __post_init__(self) -> None:
        self.n_steps = positive(self, "n_steps", self.n_steps)

    def __call__(self, weight: jax.Array) -> jax.Array:
        _check_weight(self, weight, min_rank=2)
        if "u" not in fields_of(self):
            first = Initializer(lambda key: _first_vector(key, weight))
            create_fields(self, lambda: setattr(self, "u", first))
        u = checked_weight(self, "u", self.u, weight.shape[-1:])
        keeps_u = self.training and not self.frozen and "u" not in flags_of(self).frozen_leaves
        weight, u = _divide_by_sigma(weight, u, steps=self.n_steps, converge=not keeps_u)
        if keeps_u:
            self.u = u
        return weight


def _check_weight(norm: Module, weight: jax.Array, min_rank: int) -> None:
    if not is_floating(weight) or weight.ndim < min_rank:
        raise ValueError(
            f"{describe(norm)} needs a floating weight with at least {min_rank} "
            f"{'axis' if min_rank == 1 else 'axes'}, not {brief(weight)}. Leave it out of "
            "`weights`."
        )


@compiled
def _norm(weight: jax.Array, epsilon: float, *, axes: tuple[int, ...]) -> jax.Array:
    return whole(jnp.sqrt(jnp.square(widen(weight)).sum(axes) + epsilon))


@compiled
def _rescale(
    weight: jax.Array, scale: jax.Array, epsilon: float, *, axes: tuple[int, ...]
) -> jax.Array:
    factor = whole(widen(scale)) / _norm(weight, epsilon, axes=axes)
    return (widen(weight) * jnp.expand_dims(factor, axes)).astype(weight.dtype)


@compiled
def _first_vector(key: jax.Array, weight: jax.Array) -> jax.Array:
    wide = widen(weight)
    return _first_steps(wide, _unit(jax.random.normal(key, wide.shape[-1:], wide.dtype)))


@jax.jit  # `init` prunes its trace, after which a bare loop would compile anew for each layer
def _first_steps(weight: jax.Array, u: jax.Array) -> jax.Array:
    return jax.lax.fori_loop(0, _FIRST_STEPS, lambda _, u: _step(weight, u)[0], u)


@compiled
def _divide_by_sigma(
    weight: jax.Array, u: jax.Array, *, steps: int, converge: bool
) -> tuple[jax.Array, jax.Array]:
    """The weight over the estimate of its largest singular value, and the next `u`."""
    wide = widen(weight)
    for _ in range(steps - 1):
        u, _ = _step(wide, u)
    if converge:
        u = top_vector(jax.lax.stop_gradient(wide), jax.lax.stop_gradient(whole(u)))
    u, sigma = _step(wide, u)
    sigma = jnp.where(sigma == 0, 1, sigma)
    # The gradient of a quotient squares the divisor, which could overflow. This divisor is 1.
    size = jax.lax.stop_gradient(sigma)
    return (wide / size / (sigma / size)).astype(weight.dtype), u


def _step(weight: jax.Array, u: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The next `u`, and the singular value, whose gradient takes both vectors as constants."""
    product = _times_left(weight, _unit(jax.lax.stop_gradient(_times_right(weight, u))))
    new = _unit(jax.lax.stop_gradient(product))
    sigma = (product * new).sum()
    # No later step could recover from a `u` of zeros.
    return jnp.where(sigma > 0, new, _any_direction(new)), sigma


@compiled
def top_vector(weight: jax.Array, u: jax.Array) -> jax.Array:
    """The singular vector, by Lanczos' method, which needs far fewer steps than power iteration."""
    weight = _scaled_to_one(weight)
    steps = min(_LANCZOS_STEPS, len(u))

    def times_both(x: jax.Array) -> jax.Array:
        return _times_left(weight, _times_right(weight, x))

    def outside(basis: jax.Array, x: jax.Array) -> jax.Array:
        return x - _times_left(basis, _times_right(basis, x))

    def extend(carry: tuple[jax.Array, jax.Array], row: jax.Array) -> tuple[Any, jax.Array]:
        basis, x = carry
        # If the second pass takes much away, the first left only rounding errors: nothing is new.
        x = outside(basis, _unit(outside(basis, x)))
        x = jnp.where(jnp.square(x).sum() > 0.25, _unit(x), 0)
        basis, product = basis.at[row].set(x), times_both(x)
        return (basis, product), _times_right(basis, product)[:, 0]

    # `u` may be that of another kernel, and so have no part along the vector that is wanted.
    u = _unit(u.astype(weight.dtype))
    start = times_both(u + _any_direction(u) / 2)
    empty = jnp.zeros_like(start, shape=(steps, len(u)))
    (basis, _), projected = jax.lax.scan(extend, (empty, start), jnp.arange(steps))
    found = _unit(_times_left(basis, _top_eigenvector(projected)[:, None]))
    # Where many singular values are nearly equal, a `u` from long training may be closer still.
    ours, theirs = (jnp.square(_times_right(weight, x)).sum() for x in (found, u))
    return jnp.where(theirs > ours, u, found)


def _top_eigenvector(lower: jax.Array) -> jax.Array:
    """A column of a very high power of a small symmetric matrix, given its lower triangle."""

    def squared(_: int, matrix: jax.Array) -> jax.Array:
        return _scaled_to_one((matrix[:, None] * matrix[None]).sum(-1))

    power = jax.lax.fori_loop(0, 20, squared, _scaled_to_one(lower + jnp.tril(lower, -1).T))
    row = jnp.arange(len(power)) == power.diagonal().argmax()  # an index fails in a split stack
    return _times_left(power, row[:, None])


# These matrix products are written as sums, which keep full precision and work on a sharded weight.


def _times_right(weight: jax.Array, u: jax.Array) -> jax.Array:
    return (weight * jax.lax.broadcast_to_rank(whole(u), weight.ndim)).sum(-1, keepdims=True)


def _times_left(weight: jax.Array, v: jax.Array) -> jax.Array:
    return whole((weight * v).sum(tuple(range(weight.ndim - 1))))


def _any_direction(like: jax.Array) -> jax.Array:
    """A fixed unit vector with no pattern."""
    x = np.random.default_rng(0).normal(size=like.shape)
    return jnp.asarray(x / np.linalg.norm(x), like.dtype)


def _scaled_to_one(x: jax.Array) -> jax.Array:
    """`x` over its largest entry, so that its squares neither overflow nor vanish."""
    largest = jnp.abs(x).max(initial=0)
    return x / jnp.where(largest == 0, 1, largest)


def _unit(x: jax.Array) -> jax.Array:
    """`x` with a norm of 1, unless it is all zeros."""
    x = _scaled_to_one(x)
    squared = jnp.square(x).sum()
    return x * jax.lax.rsqrt(jnp.where(squared == 0, 1, squared))
