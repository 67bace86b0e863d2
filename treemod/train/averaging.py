"""`moving_average`: an exponential moving average of a model's weights."""

from __future__ import annotations

import functools
import numbers
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from treemod.core.arrays import can_hold, is_tracer, is_typed_key
from treemod.core.kinds import Cache, Log, MetricState, Parameter, Rng, is_kind
from treemod.core.paths import Role, Site, by_path, rebuild, walk
from treemod.core.wording import brief, listing, nearest
from treemod.edit.leaves import copy
from treemod.placement.declared import constrain, sharded_like
from treemod.placement.dtypes import FLOAT32, cast, widened
from treemod.placement.meta import is_meta
from treemod.tracebacks import entry_point
from treemod.train.checks import BATCHED, has_more_axes
from treemod.train.optimizer import fetch_to_device
from treemod.train.transformation import is_narrow
from treemod.train.view import place_of

T = TypeVar("T")

# These come from a model's own calls, so the average does not take the model's.
_NOT_COPIED = (Rng, Cache, Log, MetricState)


@entry_point
def moving_average(average: T, model: Any, decay: ArrayLike) -> T:
    """`decay * average + (1 - decay) * model`, for each floating parameter, frozen or not.

    Leaves are paired by path. The result has the structure, flags and place of `average`, and
    keeps its keys, caches, logs and metrics. Running statistics, buffers and other state are
    copied from `model`. A leaf that is filtered out of either is left as it is in `average`.
    A 16-bit weight becomes float32, unless it is known that nothing would be rounded.

    Floating arrays beside the modules are averaged, and integer parameters are copied. To copy no
    statistics, give `model.parameters()`. A path that only one of the two has is an error, unless
    it is filtered out or the average keeps its own. So is a difference in shape.

    A frozen weight that is equal in both keeps its dtype, but `jit` cannot see that it is equal.
    To hold no copy of frozen weights, start from
    `model.trainable_parameters().to("float32").copy()`, and predict with `model.merge(average)`.

    Args:
        average: A module, or a nest of modules and arrays. Start from `model.copy()`: the copy
            matters if a step donates both. For a 16-bit model, start from
            `model.to("float32").copy()` wherever dtypes may not change: in the carry of a loop, a
            donated argument, a child that `apply` updates, or the `like` of `tm.load`.
        model: The same, after the latest step.
        decay: A number from 0 to 1, which may be traced.

    Examples:
        >>> model = tm.nn.Linear(1, features_in=1).init(0)
        >>> average = model.copy().eval()
        >>> model = model.replace(bias=jnp.array([8.0]))
        >>> average = tm.moving_average(average, model, 0.75)
        >>> average.bias.tolist(), average.training
        ([2.0], False)
    """
    checked = _checked_decay(decay)
    average, send_back = fetch_to_device(average, model)
    sites = walk(average)
    pairs = _pair_leaves(sites, walk(model))
    if is_meta(average):
        wide = [s for s, other in pairs if _is_averaged(s, other) and _may_round(s, other, checked)]
        return rebuild(sites, {site: cast(site.value, FLOAT32) for site in wide})
    if is_meta(model):
        raise ValueError("The model is on the meta device, so it has no values to average.")
    values: dict[Site, Any] = {}
    for site, other in pairs:
        old, place = site.value, place_of(site)
        new = sharded_like(constrain(other.value, place), old)
        if _is_averaged(site, other):
            widen = _may_round(site, other.holding(new), checked)
            new = _blend(old, new, checked, 1 - checked, widen=widen)
        else:  # a copy, so that both results of a step can be donated to the next
            new = copy(new if is_typed_key(old) else jnp.asarray(new, jnp.result_type(old)))
        values[site] = constrain(new, place)
    return send_back(rebuild(sites, values))


def _may_round(site: Site, other: Site, decay: Any) -> bool:
    """Whether a weight of the average must become float32, or its blend could be rounded."""
    old, new = site.value, other.value
    if not is_narrow(old):
        return False
    if jax.typeof(old).dtype != jax.typeof(new).dtype:
        return True
    if not is_tracer(decay) and decay in (0, 1):
        return False
    if not other.frozen or is_meta((old, new)):
        return True
    # A frozen weight may differ from its average if it was trained earlier, so compare them.
    is_same = jnp.array_equal(old, new)
    return is_tracer(is_same) or not is_same


@functools.partial(jax.jit, static_argnames="widen")
def _blend(
    old: jax.Array, new: jax.Array, decay: jax.Array, rate: jax.Array, *, widen: bool
) -> jax.Array:
    """Interpolate from the nearer end, so that rounding does not change a constant weight."""
    dtype = widened(old.dtype)
    start, end = old.astype(dtype), new.astype(dtype)
    gap = jnp.where(jnp.isinf(start) & (start == end), 0, end - start)
    blend = jnp.where(rate < 0.5, start + rate.astype(dtype) * gap, end - decay.astype(dtype) * gap)
    return blend if widen else blend.astype(old.dtype)


def _checked_decay(decay: Any) -> Any:
    """Check `decay`. Unless it is traced, make it a Python float, so `1 - decay` is precise."""
    if not isinstance(decay, numbers.Real) and getattr(decay, "shape", None) != ():
        raise TypeError(
            f"`decay` is one number, not {brief(decay)}. Call "
            "`tm.moving_average(average, model, decay)`; for a schedule, give `schedule(step)`."
        )
    if is_narrow(decay):
        raise TypeError(
            f"`decay` is {jnp.result_type(decay)}, too coarse near 1. Compute it in float32."
        )
    if not is_tracer(decay) and not 0 <= float(decay) <= 1:
        raise ValueError(f"`decay` is from 0 to 1, such as 0.999, not {float(decay)}.")
    return decay if is_tracer(decay) else float(decay)


def _pair_leaves(ours: list[Site], theirs: list[Site]) -> list[tuple[Site, Site]]:
    """Pair each leaf of the average that is averaged or copied with the model's leaf."""
    _check_paths(ours, "average", theirs, "model")
    _check_paths(theirs, "model", ours, "average")
    others = by_path(theirs, "average")
    pairs = [
        (site, others[path])
        for path, site in by_path(ours, "average").items()
        if path in others and not is_kind(site.kind or others[path].kind, _NOT_COPIED)
    ]
    if not any(_is_averaged(site, other) for site, other in pairs):
        raise ValueError(
            "The average and the model have no floating parameter in common. Initialize the model "
            "first, and start from `average = model.copy()`."
        )
    for site, other in pairs:
        old, new = jax.typeof(site.value), jax.typeof(other.value)
        if old.shape != new.shape or not can_hold(old.dtype, new.dtype):
            fix = "After surgery, start again from `average = model.copy()`."
            if has_more_axes(new.shape, old.shape):
                fix = f"{BATCHED} For an ensemble, start from `average = ensemble.copy()`."
            raise ValueError(
                f"{site.path!r} is {brief(old)} in the average, but {brief(new)} in the model. "
                f"{fix}"
            )
    return pairs


def _check_paths(sites: list[Site], name: str, others: list[Site], other_name: str) -> None:
    """Refuse a leaf in `sites` that is not initialized, or whose path `others` lacks."""
    places = {site.path for site in others if site.role in (Role.LEAF, Role.HOLE)}
    leaves = [
        site for site in sites if site.role is Role.LEAF and not is_kind(site.kind, _NOT_COPIED)
    ]
    if waiting := [repr(site.path) for site in leaves if site.is_waiting]:
        raise ValueError(
            f"`init` has yet to create {listing(waiting, 4)} in the {name}. Initialize the model "
            "first, and start from `average = model.copy()`."
        )
    if missing := [site.path for site in leaves if site.path not in places]:
        hint = nearest(missing[0], places - {site.path for site in sites})
        raise ValueError(
            f"The {name} has {listing(map(repr, missing), 4)}, which the {other_name} lacks.{hint} "
            "After `init` or surgery, start again from `average = model.copy()`."
        )


def _is_averaged(site: Site, other: Site) -> bool:
    """As in `tm.grad`, an array that is in no module counts as a parameter."""
    owned = site if site.owner is not None else other
    is_weight = owned.owner is None or is_kind(owned.kind, Parameter)
    return is_weight and jnp.issubdtype(jnp.result_type(site.value), jnp.inexact)
