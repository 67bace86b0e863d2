"""Match up the arrays of two calls, and measure how far apart they are."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from treemod.tools.comparing.calls import LAST, Recording
from treemod.tools.comparing.pairing import Pair

# How far apart two arrays are, and whether rounding explains it.


_MASKS = 1e4  # where both arrays have one value this large, it is a mask and sets no scale
_GROWTH = 8  # how many times larger one layer may make the rounding errors that reach it
_UNSEEN = 64  # this many calls that were not compared may add one layer's tolerance


class Gap(NamedTuple):
    excess: float  # the largest ratio of a difference to its tolerance
    largest: float | None  # the largest difference; None if the shapes differ
    where: tuple[int, ...] = ()  # the index of the largest excess

    @property
    def agrees(self) -> bool:
        return self.excess <= 1


def epsilon(arrays: Iterable[np.ndarray]) -> float:
    """That of the coarsest dtype among these arrays; 0 if all are exact."""
    inexact = [array.dtype for array in arrays if jnp.issubdtype(array.dtype, jnp.inexact)]
    return max((float(jnp.finfo(dtype).eps) for dtype in inexact), default=0)


def default_rtol(eps: float, noise: float, unseen: int) -> float:
    """Rounding errors build up with depth, so a real difference is a jump above them.

    Args:
        eps: That of the coarsest dtype so far.
        noise: The largest relative difference among the layers that have agreed.
        unseen: How many calls have been made since the last that was compared.
    """
    least = 1e-9 if eps < 1e-9 else max(1e-4, 8 * eps)
    grown = max(least * (1 + unseen / _UNSEEN), _GROWTH * noise)
    return min(grown, 30 * least, 0.5)


class Tolerance(NamedTuple):
    atol: float | None  # by default, `rtol` times the values' typical size
    rtol: float
    is_default: bool  # if so, integers must be equal

    def gap(self, ours: np.ndarray, theirs: np.ndarray) -> Gap:
        if ours.shape != theirs.shape:
            return Gap(math.inf, None)
        if not ours.size:
            return Gap(0, 0)
        rtol = 0 if self.is_default and not epsilon((ours, theirs)) else self.rtol
        a, b = widened(ours), widened(theirs)
        with np.errstate(all="ignore"):
            same, size = a == b, np.abs(b)
            difference = np.where(same, 0, np.abs(a - b))
            size = np.where(np.isfinite(size) & ~(same & (size >= _MASKS)), size, 0)
            allowed = rtol * size + (rtol * _typical(size) if self.atol is None else self.atol)
            excess = np.nan_to_num(np.where(same, 0, difference / allowed), nan=np.inf)
        where = np.unravel_index(excess.argmax(), excess.shape)
        return Gap(float(excess[where]), float(difference.max()), tuple(map(int, where)))


def widened(array: np.ndarray) -> np.ndarray:
    return np.atleast_1d(array).astype(np.complex128 if np.iscomplexobj(array) else np.float64)


def _typical(size: np.ndarray) -> np.ndarray:
    """Each vector's root mean square, since one token's may be a thousand times the others'.

    A small vector may be what is left of a sum of ordinary ones, so it gets the median.
    """
    vectors = np.sqrt(np.square(size).mean(-1, keepdims=True))
    return np.maximum(vectors, np.median(vectors[vectors > 0]) if vectors.any() else 0)


# Match up the arrays of two calls: which belong together, and in what layout.


Arrays = dict[str, np.ndarray]


class AxisOrder(NamedTuple):
    """A way to put an array of the other model's in our order."""

    note: str
    apply: Callable[[np.ndarray], np.ndarray]


_AS_IT_IS = AxisOrder("", lambda array: array)
_TIME_FIRST = AxisOrder("time first", lambda array: array.swapaxes(0, 1))


def _channels_first(axis: int, rank: int) -> AxisOrder:
    if axis >= rank - 1:
        return _AS_IT_IS
    return AxisOrder("channels first", lambda array: np.moveaxis(array, axis, -1))


class ArrayMatch(NamedTuple):
    """An array from each model, and their gap in the layout that brings them closest."""

    gap: Gap
    ours: np.ndarray
    theirs: np.ndarray
    layout: AxisOrder


class CallMatching:
    """One call in each model."""

    def __init__(
        self, ours: Recording, theirs: Recording, pair: Pair, tolerance: Tolerance
    ) -> None:
        self.ours, self.theirs = ours.calls[pair.ours], theirs.calls[pair.theirs]
        self.pair, self.tolerance, self._recording = pair, tolerance, theirs
        partners, self.ours_alone, self.theirs_alone = self._partners()
        self.outputs = [self.match(*arrays) for arrays in partners]

    @functools.cached_property
    def input(self) -> ArrayMatch | None:
        ours, theirs = self.ours.given, self.theirs.given
        return None if ours is None or theirs is None else self.match(ours, theirs)

    def match(self, ours: np.ndarray, theirs: np.ndarray) -> ArrayMatch:
        return self._closest(ours, theirs, self._layouts(theirs))

    def _closest(
        self, ours: np.ndarray, theirs: np.ndarray, layouts: list[AxisOrder]
    ) -> ArrayMatch:
        matches = (
            ArrayMatch(self.tolerance.gap(ours, x.apply(theirs)), ours, theirs, x) for x in layouts
        )
        return min(matches, key=lambda match: (match.gap.largest is None, match.gap.excess))

    def _partners(self) -> tuple[list[tuple[np.ndarray, np.ndarray]], list[str], list[str]]:
        """The outputs that belong together, and the names of the rest in each model."""
        ours, theirs = dict(self.ours.outputs), dict(self.theirs.outputs)
        if self.pair.columns is not None:
            theirs = {name: array[..., self.pair.columns] for name, array in theirs.items()}
        if self._recording.is_torch and self.ours.layer.is_recurrent:
            ours, theirs = _recurrent(ours, theirs)
        partners = [
            (ours.pop(name), theirs.pop(name))
            for name in filter(_is_named, list(ours))
            if name in theirs
        ]
        share_names = bool(partners)

        def fits(array: np.ndarray, other: np.ndarray) -> bool:
            return any(layout.apply(other).shape == array.shape for layout in self._layouts(other))

        for must_fit in True, False:
            for name, other in itertools.product(list(ours), list(theirs)):
                is_free = name in ours and other in theirs
                if not is_free or (share_names and _is_named(name) and _is_named(other)):
                    continue
                if not must_fit or fits(ours[name], theirs[other]):
                    partners.append((ours.pop(name), theirs.pop(other)))
        return partners, [*ours], [*theirs]

    def _layouts(self, array: np.ndarray) -> list[AxisOrder]:
        """Only those that the layers give a reason for, so that no transposition is hidden."""
        if not self._recording.is_torch:
            return [_AS_IT_IS]
        if self.ours.is_spatial and self.theirs.is_spatial:
            return [_channels_first(self.theirs.axis or 0, array.ndim)]
        layouts = [_AS_IT_IS]
        if self._recording.has_time_first and array.ndim == 3:
            layouts.append(_TIME_FIRST)
        if (axis := self._channel_axis(array)) != LAST:
            layouts.append(_channels_first(axis, array.ndim))
        return list(dict.fromkeys(layouts))

    def _channel_axis(self, array: np.ndarray) -> int:
        """Where the latest layer whose type says so had it, in an output of this rank.

        After a dense layer, a block that was given channels first may go back to that.
        """
        for call in self._recording.calls[self.pair.theirs :: -1]:
            outputs = [output for output in call.outputs.values() if output.ndim == array.ndim]
            if call.axis is not None and outputs:
                if call.is_spatial or call is self.theirs or any(array is x for x in outputs):
                    return call.axis
                break
        return 1 if self._given_channels_first == array.ndim else LAST

    @functools.cached_property
    def _given_channels_first(self) -> int | None:
        """The rank of their input, if it is ours with the channels first."""
        ours, theirs = self.ours.given, self.theirs.given
        if ours is None or theirs is None:
            return None
        match = self._closest(ours, theirs, [_AS_IT_IS, _channels_first(1, theirs.ndim)])
        return None if match.layout is _AS_IT_IS else theirs.ndim


def _is_named(name: str) -> bool:
    """By a key or a field, as opposed to positions alone."""
    return re.search(r"[^\d.]", name) is not None


def _recurrent(ours: Arrays, theirs: Arrays) -> tuple[Arrays, Arrays]:
    """Ours gives `((c, h), y)`. PyTorch's gives `(y, (h, c))`, with an axis of layers in those."""
    carries = {name: x[0] for name, x in list(theirs.items())[1:] if x.shape[:1] == (1,)}
    return dict(reversed(ours.items())), theirs | carries
