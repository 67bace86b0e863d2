"""Measure what each call returns, and find the call in which values first went wrong."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from treemod.summary.recording import Recorded
from treemod.summary.rows import Stats
from treemod.summary.values import arrays_in

Probed = list[tuple[Recorded, Any]]  # each call with its `probe`, in the order of their returns


class Moments(NamedTuple):
    """The figures of one array. The mean and deviation are those of its finite elements."""

    finite: Any  # how many elements are finite
    mean: Any
    std: Any
    nans: Any
    infinities: Any


class Fault(NamedTuple):
    """The first NaN, or failing that the first infinity."""

    what: str  # "NaN" or "inf"
    call: Recorded | None  # None if it came in with the model's inputs
    step: int  # how many times that call had already returned, as under `nn.Scan`


def probe(inputs: Any, output: Any) -> tuple[list[Moments], list[Moments]]:
    """Reduce each array among a call's inputs and outputs to a few scalars, on its device."""
    return _measure(inputs), _measure(output)


def _measure(tree: Any) -> list[Moments]:
    return [
        _moments(array)
        for array in arrays_in(tree)
        if not jnp.issubdtype(array.dtype, jax.dtypes.extended)
    ]


@jax.jit
def _moments(x: jax.Array) -> Moments:
    x = jnp.abs(x) if jnp.iscomplexobj(x) else x
    x = x.astype(x.dtype if x.dtype == "float64" else "float32")
    good = jnp.isfinite(x)
    finite = good.sum(dtype=x.dtype)
    # A power of two, by which division is exact, keeps the squares of huge values finite.
    largest = jnp.max(jnp.abs(x), where=good, initial=0)
    scale = jnp.where(largest > 2.0**40, 2.0**80, 1.0).astype(x.dtype)
    scaled = jnp.where(good, x, 0) / scale
    mean = scaled.sum() / jnp.maximum(finite, 1)
    variance = jnp.square(jnp.where(good, scaled - mean, 0)).sum() / jnp.maximum(finite, 1)
    nans, infinities = jnp.isnan(x).sum(), jnp.isinf(x).sum()
    return Moments(finite, mean * scale, jnp.sqrt(variance) * scale, nans, infinities)


def gather_stats(probed: Probed) -> tuple[dict[Recorded, tuple[Stats, ...]], Fault | None]:
    """Return each call's statistics, pooled over the steps of a scan, and the first fault."""
    values = jax.tree.map(lambda x: x.item(), jax.device_get([value for _, value in probed]))
    probed = [(call, value) for (call, _), value in zip(probed, values, strict=True)]
    steps: dict[Recorded, list[list[Moments]]] = {}
    for call, (_, outputs) in probed:
        steps.setdefault(call, []).append(outputs)
    stats = {call: tuple(map(_pool, zip(*each, strict=True))) for call, each in steps.items()}
    return stats, _find_first(probed, "nans", "NaN") or _find_first(probed, "infinities", "inf")


def _pool(parts: tuple[Moments, ...]) -> Stats:
    bad = sum(part.nans + part.infinities for part in parts)
    finite = sum(part.finite for part in parts)
    if not finite:
        return Stats(None, None, bad)
    mean = sum(part.mean * (part.finite / finite) for part in parts)
    spreads = (math.hypot(p.std, p.mean - mean) * math.sqrt(p.finite / finite) for p in parts)
    return Stats(mean, math.hypot(*spreads), bad)


def _find_first(probed: Probed, field: str, what: str) -> Fault | None:
    """Find the first call to return a NaN or an infinity, as `field` says.

    If that call was handed one, the blame passes to its caller, and so on up to the inputs.
    """
    handed: Recorded | None = None  # the latest call found to have got one as an input
    for position, (call, (inputs, outputs)) in enumerate(probed):
        came_in, went_out = (any(getattr(m, field) for m in side) for side in (inputs, outputs))
        if not (went_out if handed is None else call is handed.parent):
            continue
        if not came_in:
            return Fault(what, call, sum(earlier is call for earlier, _ in probed[:position]))
        handed = call
    return None if handed is None else Fault(what, None, 0)
