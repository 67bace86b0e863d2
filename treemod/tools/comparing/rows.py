"""Measure how far apart each pair of calls is, and make a row of it."""

import collections
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from treemod.core.wording import brief
from treemod.summary.rows import ROOT
from treemod.tools.comparing.calls import LAST, Padded, Recording
from treemod.tools.comparing.pairing import Pair

REORDERED, LATER = "reordered", "a step later"


class ComparisonRow(NamedTuple):
    """One call of a layer in both models.

    Attributes:
        path: The layer's path, with a copy in a `Scan` counted as in a list; `"*"` for the model.
        other: Its name in the other model.
        module: The name of its class.
        call: Which of the layer's calls this is, from 0.
        output: The dtype and shape of the array that is furthest out.
        difference: The largest difference. None if the shapes differ.
        agrees: Whether the outputs agree, as they are or as `note` says.
        note: How the outputs were matched up, or how they differ.
    """

    path: str
    other: str
    module: str
    call: int
    output: str
    difference: float | None
    agrees: bool
    note: str


# How far apart two arrays are, and whether rounding explains it.


_MASKS = 1e4  # a value this large that both arrays share is a mask, and widens no tolerance
_GROWTH = 8  # how many times larger one layer may make the rounding errors that reach it
_UNSEEN = 64  # this many calls that were not compared may add one layer's tolerance


class Gap(NamedTuple):
    """How far apart two arrays are."""

    excess: float  # the largest ratio of a difference to its tolerance
    largest: float | None  # the largest difference; None if the shapes differ
    where: tuple[int, ...] = ()  # the index of the largest excess

    @property
    def agrees(self) -> bool:
        return self.excess <= 1


def _epsilon(arrays: Iterable[np.ndarray]) -> float:
    """Return the machine epsilon of the coarsest dtype among these arrays; 0 if all are exact."""
    inexact = [array.dtype for array in arrays if jnp.issubdtype(array.dtype, jnp.inexact)]
    return max((float(jnp.finfo(dtype).eps) for dtype in inexact), default=0)


def _default_rtol(eps: float, noise: float, unseen: int) -> float:
    """Choose a tolerance just above the rounding errors, which build up with depth.

    Args:
        eps: The machine epsilon of the coarsest dtype so far.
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
        rtol = 0 if self.is_default and not _epsilon((ours, theirs)) else self.rtol
        a, b = _widen(ours), _widen(theirs)
        if isinstance(ours, Padded):
            a, b = np.where(ours.padding, 0, a), np.where(ours.padding, 0, b)
        with np.errstate(all="ignore"):
            same, size = a == b, np.abs(b)
            difference = np.where(same, 0, np.abs(a - b))
            size = np.where(np.isfinite(size) & ~(same & (size >= _MASKS)), size, 0)
            allowed = rtol * size + (rtol * _typical(size) if self.atol is None else self.atol)
            excess = np.nan_to_num(np.where(same, 0, difference / allowed), nan=np.inf)
        where = np.unravel_index(excess.argmax(), excess.shape)
        return Gap(float(excess[where]), float(difference.max()), tuple(map(int, where)))


def _widen(array: np.ndarray) -> np.ndarray:
    return np.array(array, np.complex128 if np.iscomplexobj(array) else np.float64, ndmin=1)


def _typical(size: np.ndarray) -> np.ndarray:
    """Find the size that the default `atol` is relative to: each vector's root mean square.

    It is taken for each vector, since one token's may be a thousand times the others'. A small
    vector may be what is left of a sum of ordinary ones, so it gets at least the median.
    """
    vectors = np.sqrt(np.square(size).mean(-1, keepdims=True))
    return np.maximum(vectors, np.median(vectors[vectors > 0]) if vectors.any() else 0)


# Which arrays of two calls belong together, and in what order their axes are.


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
    """A call in each model, with their output arrays paired up and measured."""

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
        """List the orders that their axes may be in, given the types of the layers.

        Trying every order would hide a wrong transposition.
        """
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
        """Guess which axis of their array has the channels, or return `LAST`.

        It is the axis in the latest output of this rank from a layer whose type settles it. But
        after a dense layer, a block that was given channels first may go back to that.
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
    """Whether an output is known by a key or a field, and not only by its position."""
    return re.search(r"[^\d.]", name) is not None


def _recurrent(ours: Arrays, theirs: Arrays) -> tuple[Arrays, Arrays]:
    """Put the outputs of two recurrent layers in the same order and shapes.

    Ours gives `((c, h), y)`. PyTorch's gives `(y, (h, c))`, with an axis of layers in `h` and `c`.
    """
    carries = {name: x[0] for name, x in list(theirs.items())[1:] if x.shape[:1] == (1,)}
    return dict(reversed(ours.items())), theirs | carries


# From pairs of calls to rows.


def measure_pairs(
    ours: Recording, theirs: Recording, pairs: list[Pair], atol: float | None, rtol: float | None
) -> list[CallMatching]:
    """Measure each pair of calls in turn. The default tolerance grows with the errors so far."""
    our_eps, their_eps = map(_coarsest_so_far, (ours, theirs))
    matchings, noise, previous = [], 0.0, -1
    for pair in pairs:
        eps = max(our_eps[pair.ours], their_eps[pair.theirs])
        share = _default_rtol(eps, noise, pair.ours - previous - 1) if rtol is None else rtol
        matchings.append(CallMatching(ours, theirs, pair, Tolerance(atol, share, rtol is None)))
        gaps = [match.gap for match in matchings[-1].outputs]
        noise = max([noise, *(gap.excess * share for gap in gaps if gap.agrees)])
        previous = pair.ours
    return matchings


def _coarsest_so_far(recording: Recording) -> list[float]:
    each = (_epsilon(call.outputs.values()) for call in recording.calls)
    return list(itertools.accumulate(each, max))


def rows_of(
    ours: Recording, theirs: Recording, matchings: list[CallMatching]
) -> list[ComparisonRow]:
    """Build the rows. A correct port may be divided into layers in another way, so allow for that.

    A layer agrees if its values appear in a later layer of the other model, as in a ResNet whose
    blocks leave their ReLU outside. A layer whose values are only reordered, as by flattening an
    image, agrees if nothing else differs and the models' outputs agree. Neither is looked for after
    the first other difference.
    """
    rows = list(_plain_rows(matchings))
    paired = {each.pair.ours for each in matchings}, {each.pair.theirs for each in matchings}
    for at, (matching, row) in enumerate(zip(matchings, rows, strict=True)):
        if not (apart := [match for match in matching.outputs if not match.gap.agrees]):
            continue
        if all(_is_reordered(match, matching.tolerance) for match in apart):
            rows[at] = row._replace(note=REORDERED)
        elif all(_comes_later(ours, theirs, paired, matching, match) for match in apart):
            rows[at] = row._replace(agrees=True, note=LATER)
        else:
            return rows
    return [row._replace(agrees=True) for row in rows] if rows[-1].agrees else rows


def _plain_rows(matchings: list[CallMatching]) -> Iterator[ComparisonRow]:
    calls = collections.Counter[str]()
    for matching in matchings:
        layer = matching.ours.layer
        worst = max(matching.outputs, key=lambda match: match.gap.excess)
        sizes = [match.gap.largest for match in matching.outputs]
        yield ComparisonRow(
            path=layer.path or ROOT,
            other=matching.theirs.layer.path or ROOT,
            module=layer.module,
            call=calls[layer.path],
            output=brief(worst.ours),
            difference=None if None in sizes else float(np.array(sizes).max()),
            agrees=worst.gap.agrees,
            note=_note(worst),
        )
        calls[layer.path] += 1


def _note(match: ArrayMatch) -> str:
    """Say how the worst output was lined up if it agrees, or else where it differs."""
    if match.gap.largest is None:
        return f"the other is {brief(match.theirs)}"
    if match.gap.agrees:
        return match.layout.note
    for what, test in ("NaN", np.isnan), ("inf", np.isinf):
        here, there = test(match.ours).any(), test(match.theirs).any()
        if (here or there) and not np.isfinite(match.gap.largest):
            return f"{what} in {'both' if here and there else 'ours' if here else 'the other'}"
    return f"at {list(match.gap.where)}"


def _explains(gap: Gap, match: ArrayMatch) -> bool:
    """Whether `gap`, measured in another way, agrees and is far smaller than that of `match`.

    Near the tolerance, many arrays would agree by chance.
    """
    return gap.agrees and gap.excess < match.gap.excess / 4


def _is_reordered(match: ArrayMatch, tolerance: Tolerance) -> bool:
    """Whether only the shapes differ, or the order of the axes, or that of the features."""
    ours, theirs = match.ours, match.theirs
    if ours.size != theirs.size:
        return False
    forms = [(ours, theirs.reshape(ours.shape)), (np.sort(_widen(ours)), np.sort(_widen(theirs)))]
    forms += [(ours, theirs.transpose(axes)) for axes in itertools.permutations(range(theirs.ndim))]
    return any(_explains(tolerance.gap(*form), match) for form in forms)


def _comes_later(
    ours: Recording,
    theirs: Recording,
    paired: tuple[set[int], set[int]],
    matching: CallMatching,
    match: ArrayMatch,
) -> bool:
    """Whether one model's output turns up later in the other, as when a ReLU follows outside."""

    def agree(mine: np.ndarray | None, other: np.ndarray | None) -> bool:
        if mine is None or other is None:
            return False
        return _explains(matching.match(mine, other).gap, match)

    # A layer's input may be used again, so an output that only repeats it proves nothing.
    if agree(matching.ours.given, match.theirs) or agree(match.ours, matching.theirs.given):
        return False
    pair = matching.pair
    if _turns_up(ours, pair.ours, paired[0], lambda mine: agree(mine, match.theirs)):
        return True
    return _turns_up(theirs, pair.theirs, paired[1], lambda other: agree(match.ours, other))


def _turns_up(
    recording: Recording,
    position: int,
    paired: set[int],
    is_wanted: Callable[[np.ndarray | None], bool],
) -> bool:
    """Whether a call after this position takes or returns the wanted array.

    The output of a sibling that has its own partner does not count, since two layers may have been
    given each other's weights.
    """
    layer = recording.calls[position].layer
    for at, call in enumerate(recording.calls[position + 1 :], position + 1):
        encloses = layer.is_within(call.layer)  # it returns later, but got its input earlier
        if not encloses and is_wanted(call.given):
            return True
        if any(map(is_wanted, call.outputs.values())):
            return encloses or at not in paired
    return False
