"""Match up the arrays of two calls: which belong together, and in what layout."""

import functools
import itertools
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from treemod.comparing.calls import LAST, Recording
from treemod.comparing.gaps import Gap, Tolerance
from treemod.comparing.pairing import Pair

Arrays = dict[str, np.ndarray]


class Layout(NamedTuple):
    """A way to put an array of the other model's in our order."""

    note: str
    apply: Callable[[np.ndarray], np.ndarray]


_AS_IT_IS = Layout("", lambda array: array)
_TIME_FIRST = Layout("time first", lambda array: array.swapaxes(0, 1))


def _channels_first(axis: int, rank: int) -> Layout:
    if axis >= rank - 1:
        return _AS_IT_IS
    return Layout("channels first", lambda array: np.moveaxis(array, axis, -1))


class Match(NamedTuple):
    """An array from each model, and their gap in the layout that brings them closest."""

    gap: Gap
    ours: np.ndarray
    theirs: np.ndarray
    layout: Layout


class Matching:
    """One call in each model."""

    def __init__(
        self, ours: Recording, theirs: Recording, pair: Pair, tolerance: Tolerance
    ) -> None:
        self.ours, self.theirs = ours.calls[pair.ours], theirs.calls[pair.theirs]
        self.pair, self.tolerance, self._recording = pair, tolerance, theirs
        partners, self.ours_alone, self.theirs_alone = self._partners()
        self.outputs = [self.match(*arrays) for arrays in partners]

    @functools.cached_property
    def input(self) -> Match | None:
        ours, theirs = self.ours.given, self.theirs.given
        return None if ours is None or theirs is None else self.match(ours, theirs)

    def match(self, ours: np.ndarray, theirs: np.ndarray) -> Match:
        return self._closest(ours, theirs, self._layouts(theirs))

    def _closest(self, ours: np.ndarray, theirs: np.ndarray, layouts: list[Layout]) -> Match:
        matches = (
            Match(self.tolerance.gap(ours, x.apply(theirs)), ours, theirs, x) for x in layouts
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

    def _layouts(self, array: np.ndarray) -> list[Layout]:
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
