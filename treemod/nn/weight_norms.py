"""Weight normalization and spectral normalization."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from numpy.typing import DTypeLike

from treemod.core.initializer import Initializer
from treemod.core.kinds import BatchStat, Parameter, is_kind
from treemod.core.paths import Site
from treemod.core.storage import fields_of, flags_of
from treemod.core.wording import brief, listing
from treemod.init.run import create_fields, with_new_fields
from treemod.module import Module
from treemod.nn.checks import Axes, as_axes, axes_of, checked_weight, number_between, positive
from treemod.nn.compiling import compiled
from treemod.nn.layer import Layer, with_values
from treemod.nn.parametrized import Parametrized, function_field, weight_sites
from treemod.nn.precision import widen
from treemod.placement.declared import is_meta_device
from treemod.placement.devices import META, DeviceLike
from treemod.placement.dtypes import is_floating
from treemod.placement.explicit import whole
from treemod.run.errors import not_initialized_error
from treemod.run.runs import run_for
from treemod.run.scope import describe

_NAMES = frozenset({"kernel", "recurrent_kernel", "embedding"})
_FIRST_STEPS = 15  # of power iteration, in `init`


class _Normalized(Parametrized):
    """Its settings are those of its functions, which it also makes for the kernels of an `init`."""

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
        paths = _kernels(sites) if weights is None else _given_paths(self, weights)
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
        if paths := [path for path in _kernels(sites) if path not in self._paths]:
            settings = {name: getattr(self, name) for name in self._replaceable}
            dtype = self.dtype if flags_of(self).keeps_precision else None
            functions = {path: self._function(settings, dtype) for path in paths}
            create_fields(self, lambda: self._add(functions, sites))

    def _find_weights(self) -> tuple[list[Site], list[Site]]:
        if self._paths:
            return super()._find_weights()
        if run_for(self).creates or self.layer.initialized:
            raise self._no_kernel_error()
        raise not_initialized_error(self.layer)

    def _no_kernel_error(self) -> ValueError:
        own = [site.path for site in _parameters(weight_sites(self, with_new_fields(self.layer)))]
        return ValueError(
            f"{describe(self)} finds no kernel or embedding in {type(self.layer).__name__}, whose "
            f"parameters are: {listing(own) or 'none'}. Name the ones to normalize, as in "
            f"`tm.nn.{type(self).__name__}(layer, {next(iter(own), 'dense.kernel')!r})`."
        )

    def _read(self, site: Site) -> jax.Array:
        """The norms can work on a weight that is split, so the layer gathers it after any cast."""
        return checked_weight(self, site.field, site.value, site.value.shape)


class WeightNorm(_Normalized):
    """Calls `layer` with `scale * kernel / norm(kernel)`, with a learned scale for each feature.

    The scale starts as the norm, so a layer that is wrapped computes what it did before. It is
    float32 even in a 16-bit model, unless this layer is given its own `dtype`.

    Args:
        layer: Any module.
        weights: The path or paths of the weights in `layer`. By default, every parameter named
            `kernel`, `recurrent_kernel` or `embedding`.
        feature_axes: The axis or axes of a weight along which the scale varies. The norm is over
            the others. None gives one scale for the whole weight.
        epsilon: Added to the squared norm.

    Examples:
        >>> layer = tm.nn.Linear(3, features_in=4).init(0)
        >>> normed = tm.nn.WeightNorm(layer).init(1)
        >>> list(normed.state_dict())
        ['layer.kernel', 'layer.bias', 'kernel_fn.scale']
        >>> np.allclose(normed.merged().kernel, layer.kernel)
        True
    """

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

    A kernel counts as a matrix with one column for each entry of its last axis. Each call refines
    an estimate `u` of the singular vector, by power iteration. In training it keeps the new `u`,
    so call it through `apply`; in `eval()` mode, or with `u` frozen, it does not. `init` takes the
    first 15 steps.

    Args:
        layer: Any module.
        weights: The path or paths of the weights in `layer`, as in `WeightNorm`.
        n_steps: The number of steps of power iteration in each call.
        epsilon: Added to the squared norm of each vector.

    Examples:
        >>> x = jnp.ones(2)
        >>> layer = tm.nn.Linear(2).init(0, x).replace(kernel=jnp.diag(jnp.array([4.0, 1.0])))
        >>> y, normed = tm.nn.SpectralNorm(layer).init(1).apply(x)
        >>> print(np.asarray(y).round(2))
        [1.   0.25]
    """

    _replaceable = ("n_steps", "epsilon")

    def __init__(
        self,
        layer: Module,
        weights: str | Sequence[str] | None = None,
        *,
        n_steps: int = 1,
        epsilon: float = 1e-12,
        name: str | None = None,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        settings = {"n_steps": n_steps, "epsilon": epsilon}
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


def _parameters(sites: dict[str, Site]) -> list[Site]:
    return [s for s in sites.values() if is_kind(s.kind, Parameter) and s.source is None]


def _kernels(sites: dict[str, Site]) -> list[str]:
    return [s.path for s in _parameters(sites) if not _NAMES.isdisjoint((s.field, s.key))]


class LearnedNorm(Layer):
    """What `WeightNorm` does to one weight."""

    autocast = False
    feature_axes: Axes | None
    epsilon: float
    scale: jax.Array = Parameter.node(init=False)

    _has_wide_weights = True  # `init` reads this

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
    epsilon: float
    u: jax.Array = BatchStat.node(init=False)

    def __post_init__(self) -> None:
        self.n_steps = positive(self, "n_steps", self.n_steps)
        self.epsilon = number_between(self, "epsilon", self.epsilon, 0)

    def __call__(self, weight: jax.Array) -> jax.Array:
        _check_weight(self, weight, min_rank=2)
        epsilon = self.epsilon
        if "u" not in fields_of(self):
            first = Initializer(lambda key: _first_vector(key, weight, epsilon))
            create_fields(self, lambda: setattr(self, "u", first))
        u = checked_weight(self, "u", self.u, weight.shape[-1:])
        weight, u = _divide_by_sigma(weight, u, epsilon, steps=self.n_steps)
        if self.training and not self.frozen and "u" not in flags_of(self).frozen_leaves:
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
def _first_vector(key: jax.Array, weight: jax.Array, epsilon: float) -> jax.Array:
    wide = widen(weight)
    u = _unit(jax.random.normal(key, wide.shape[-1:], wide.dtype), epsilon)
    return jax.lax.fori_loop(0, _FIRST_STEPS, lambda _, u: _step(wide, u, epsilon)[0], u)


@compiled
def _divide_by_sigma(
    weight: jax.Array, u: jax.Array, epsilon: float, *, steps: int
) -> tuple[jax.Array, jax.Array]:
    """The weight over the estimate of its largest singular value, and the next `u`."""
    wide = widen(weight)
    for _ in range(steps - 1):
        u, _ = _step(wide, u, epsilon)
    u, sigma = _step(wide, u, epsilon)
    return (wide / jnp.where(sigma == 0, 1, sigma)).astype(weight.dtype), u


def _step(weight: jax.Array, u: jax.Array, epsilon: float) -> tuple[jax.Array, jax.Array]:
    """The next `u`, and the singular value, whose gradient takes both vectors as constants.

    Sums stand for the matrix products: they keep full precision, and suit a weight that is split.
    """
    v = (weight * jax.lax.broadcast_to_rank(whole(u), weight.ndim)).sum(-1, keepdims=True)
    v = jax.lax.stop_gradient(_unit(v, epsilon))
    product = whole((weight * v).sum(tuple(range(weight.ndim - 1))))
    new = jax.lax.stop_gradient(_unit(product, epsilon))
    sigma = (product * new).sum()
    # A weight of zeros would give zeros for `u`, from which no later step could recover.
    return jnp.where(sigma > 0, new, whole(u)), sigma


def _unit(x: jax.Array, epsilon: float) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.square(x).sum() + epsilon)
