"""Measure arrays on their devices, and find the call in which values first went wrong."""

import collections
import functools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from treemod.summary.recording import Recorded, Recorder
from treemod.summary.rows import Stats
from treemod.summary.values import arrays_in

BINS = 9
_MOST_COUNTED = 2**31  # in 32 bits; a larger array is counted by rows

Probed = list[tuple[Recorded, Any]]  # each call with its `probe`, in the order of their returns


class Moments(NamedTuple):
    """The figures of one array, as its device gives them.

    Attributes:
        counts: How many elements are NaN, are infinite and are zero. Then, for each bin of the
            histogram, how many finite ones are in it or beneath it.
        figures: The mean, deviation, least and greatest of the finite elements.
    """

    counts: Any
    figures: Any


@jax.jit
def _moments(x: jax.Array) -> Moments:
    if jax.typeof(x).memory_space == jax.memory.Space.Host:  # as an optimizer's state may be
        x = jax.device_put(x, jax.memory.Space.Device)
    x = jnp.abs(x) if jnp.iscomplexobj(x) else x
    x = jax.lax.stop_gradient(x.astype(x.dtype if x.dtype == "float64" else "float32"))
    good = jnp.isfinite(x)
    axes = tuple(range(x.size >= _MOST_COUNTED, x.ndim))

    def count(*masks: jax.Array) -> jax.Array:
        """Count them all in one pass, which compiles and runs much faster than a sum of each."""
        ones = [mask.astype("int32") for mask in masks]
        zeros = [np.int32(0)] * len(ones)
        counts = jax.lax.reduce(ones, zeros, lambda a, b: list(map(jax.lax.add, a, b)), axes)
        return jnp.stack(counts).reshape(len(ones), -1)

    low, high = jax.lax.reduce(
        (jnp.where(good, x, np.inf), jnp.where(good, x, -np.inf)),
        (np.array(np.inf, x.dtype), np.array(-np.inf, x.dtype)),
        lambda a, b: (jnp.minimum(a[0], b[0]), jnp.maximum(a[1], b[1])),
        tuple(range(x.ndim)),
    )
    edges = [low * (1 - at / BINS) + high * (at / BINS) for at in range(1, BINS)]
    counts = count(jnp.isnan(x), jnp.isinf(x), x == 0, *(good & (x < e) for e in edges), good)
    finite = jnp.maximum(counts[-1].sum(dtype=x.dtype), 1)
    # Scaling by a power of two is exact, and keeps the squares of huge and tiny values in range.
    largest, far = jnp.maximum(-low, high), 2.0 ** (jnp.finfo(x.dtype).maxexp * 5 // 16)
    scale = jnp.where(largest > far, far**-2, jnp.where(largest < 1 / far, far**2, 1.0))
    scaled = jnp.where(good, x, 0) * scale
    mean = scaled.sum() / finite
    std = jnp.sqrt(jnp.square(jnp.where(good, scaled - mean, 0)).sum() / finite)
    # Rounding must not give an array of equal values a deviation.
    mean, std = jnp.clip(mean / scale, low, high), jnp.where(low < high, std / scale, 0)
    return Moments(counts, jnp.stack([mean, std, low, high]).astype(float))


@jax.jit
def _moments_of_one(which: jax.Array, arrays: list[jax.Array]) -> Moments:
    """Measure `arrays[which]`. One program then serves all these shapes."""
    return jax.lax.switch(which, [functools.partial(_moments, array) for array in arrays])


def _as_stats(moments: Moments) -> Stats:
    nans, infinities, zeros, *beneath = moments.counts.sum(-1, dtype=np.int64).tolist()
    finite, bad = beneath[-1], nans + infinities
    mean, std, low, high = moments.figures.tolist() if finite else [None] * 4
    norm = math.sqrt(finite) * math.hypot(mean or 0, std or 0)
    norm = math.nan if nans else math.inf if infinities else norm
    histogram = np.diff(np.maximum.accumulate(beneath), prepend=0).tolist()
    share = zeros / (finite + bad or 1)
    return Stats(mean, std, bad, low, high, norm, share, tuple(histogram))


def _has_values(array: Any) -> bool:
    """Whether an array holds numbers. Random keys do not."""
    return array.dtype != jax.dtypes.float0 and not jnp.issubdtype(array.dtype, jax.dtypes.extended)


def measure_leaves(leaves: Mapping[str, Any]) -> dict[str, Stats]:
    """Measure arrays by their paths. Only a few numbers for each leave its devices."""
    on_devices = {path: x for path, x in leaves.items() if isinstance(x, jax.Array)}
    with jax.set_mesh(None):  # a leaf may be on other devices than the mesh in use
        found = _measure_together(on_devices)
        with jax.enable_x64(True):  # or NumPy's and Python's numbers would be cut to 32 bits
            others = {path: jnp.asarray(x) for path, x in leaves.items() if path not in on_devices}
            found |= _measure_together(others)
    return {path: found[path] for path in leaves if path in found}


def _measure_together(leaves: Mapping[str, jax.Array]) -> dict[str, Stats]:
    arrays = {path: array for path, array in leaves.items() if _has_values(array)}
    # A program cannot span two sets of devices. Each gets one, with a branch for each type.
    examples: dict[Any, dict[Any, jax.Array]] = collections.defaultdict(dict)
    for array in arrays.values():
        examples[_group_of(array)][jax.typeof(array), array.sharding] = array
    moments = []
    for array in arrays.values():
        given, key = examples[_group_of(array)], (jax.typeof(array), array.sharding)
        given[key] = array
        moments.append(_moments_of_one(np.int32(list(given).index(key)), list(given.values())))
    return dict(zip(arrays, map(_as_stats, jax.device_get(moments)), strict=True))


def _group_of(array: jax.Array) -> Hashable:
    rows = array.shape[0] if array.size >= _MOST_COUNTED else 1
    return getattr(array.sharding, "mesh", array.sharding), rows


def pooled(parts: Sequence[Stats]) -> Stats:
    """Join the statistics of several arrays. Only the histogram is approximate."""
    if len(parts) == 1:
        return parts[0]
    bad, size = sum(part.non_finite for part in parts), sum(part.size for part in parts)
    norms = [part.norm or 0.0 for part in parts]
    norm = math.nan if any(map(math.isnan, norms)) else math.hypot(*norms)
    zeros = sum((part.zeros or 0) * part.size for part in parts) / (size or 1)
    filled: list[Any] = [part for part in parts if part.mean is not None]
    if not filled:
        return Stats(None, None, bad, None, None, norm, zeros, (0,) * BINS)
    shares = [sum(part.histogram) / (size - bad) for part in filled]
    mean = sum(part.mean * share for part, share in zip(filled, shares, strict=True))
    spreads = (math.hypot(part.std, part.mean - mean) for part in filled)
    std = math.hypot(*(each * math.sqrt(s) for each, s in zip(spreads, shares, strict=True)))
    low, high = min(part.min for part in filled), max(part.max for part in filled)
    # Take each part's elements to be spread evenly within its own bins.
    edges, beneath = np.linspace(low, high, BINS + 1)[1:], np.zeros(BINS)
    for part in filled:
        own = np.linspace(part.min, part.max, BINS + 1)
        beneath += np.interp(edges, own, np.cumsum([0, *part.histogram]))
    histogram = np.diff(beneath.round().astype(int), prepend=0)
    return Stats(mean, std, bad, low, high, norm, zeros, tuple(histogram.tolist()))


# The outputs of calls.


class Fault(NamedTuple):
    """The first NaN, or failing that the first infinity."""

    what: str  # "NaN" or "inf"
    call: Recorded | None  # None if it came in with the model's inputs
    step: int = 0  # how many times that call had already returned, as under `nn.Scan`
    may_be_inside: bool = False  # whether it calls modules in a transform that hides their values


def probe(inputs: Any, output: Any) -> tuple[list[Moments], list[Moments]]:
    """Reduce each array among a call's inputs and outputs to a few numbers, on its device."""
    return _measure(inputs), _measure(output)


def _measure(tree: Any) -> list[Moments]:
    return [_moments(array if _has_values(array) else np.zeros(0)) for array in arrays_in(tree)]


def gather_stats(recorder: Recorder) -> tuple[dict[Recorded, tuple[Stats, ...]], Fault | None]:
    """Return each call's statistics, pooled over the steps of a scan, and the first fault."""
    values = jax.device_get([value for _, value in recorder.values])
    probed = [
        (call, [list(map(_as_stats, side)) for side in value])
        for (call, _), value in zip(recorder.values, values, strict=True)
    ]
    steps: dict[Recorded, list[list[Stats]]] = {}
    for call, (_, outputs) in probed:
        steps.setdefault(call, []).append(outputs)
    stats = {call: tuple(map(pooled, zip(*each, strict=True))) for call, each in steps.items()}
    fault = _find_first(probed, "NaN") or _find_first(probed, "inf")
    if fault and any(call.parent is fault.call for call in recorder.unprobed):
        fault = fault._replace(may_be_inside=True)
    return stats, fault


def worst(stats: Iterable[Stats]) -> str:
    """`"NaN"` if any of these arrays holds one, else `"inf"` if any holds that, else `""`."""
    norms = [each.norm or 0.0 for each in stats if each.non_finite]
    return "NaN" if any(map(math.isnan, norms)) else "inf" if norms else ""


def _find_first(probed: Probed, what: str) -> Fault | None:
    """Find the first call to return a NaN or an infinity, as `what` says.

    If that call was handed one, the blame passes to its caller, and so on up to the inputs.
    """
    handed: Recorded | None = None  # the latest call found to have got one as an input
    for position, (call, (inputs, outputs)) in enumerate(probed):
        if not (worst(outputs) == what if handed is None else call is handed.parent):
            continue
        if worst(inputs) != what:
            return Fault(what, call, sum(earlier is call for earlier, _ in probed[:position]))
        handed = call
    return None if handed is None else Fault(what, None)
