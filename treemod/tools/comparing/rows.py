"""Measure each pair of calls, and find the first that really disagrees."""

import collections
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from treemod.core.wording import brief
from treemod.summary.rows import ROOT
from treemod.tools.comparing.calls import Recording
from treemod.tools.comparing.matching import (
    ArrayMatch,
    CallMatching,
    Gap,
    Tolerance,
    default_rtol,
    epsilon,
    widened,
)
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


def measured(
    ours: Recording, theirs: Recording, pairs: list[Pair], atol: float | None, rtol: float | None
) -> list[CallMatching]:
    our_eps, their_eps = map(_coarsest_so_far, (ours, theirs))
    matchings, noise, previous = [], 0.0, -1
    for pair in pairs:
        eps = max(our_eps[pair.ours], their_eps[pair.theirs])
        share = default_rtol(eps, noise, pair.ours - previous - 1) if rtol is None else rtol
        matchings.append(CallMatching(ours, theirs, pair, Tolerance(atol, share, rtol is None)))
        gaps = [match.gap for match in matchings[-1].outputs]
        noise = max([noise, *(gap.excess * share for gap in gaps if gap.agrees)])
        previous = pair.ours
    return matchings


def _coarsest_so_far(recording: Recording) -> list[float]:
    each = (epsilon(call.outputs.values()) for call in recording.calls)
    return list(itertools.accumulate(each, max))


def rows_of(
    ours: Recording, theirs: Recording, matchings: list[CallMatching]
) -> list[ComparisonRow]:
    """The rows, without the differences that come of how a correct port is divided into layers.

    Those are looked for only up to the first real difference. The model's output is never one.
    """
    rows, reordered = list(_rows(matchings)), list[int]()
    paired = {each.pair.ours for each in matchings}, {each.pair.theirs for each in matchings}
    for at, (matching, row) in enumerate(zip(matchings, rows, strict=True)):
        for earlier in [i for i in reordered if _allows_for(matchings[i], matching)]:
            rows[earlier] = rows[earlier]._replace(agrees=True)
            reordered.remove(earlier)
        if not (apart := [match for match in matching.outputs if not match.gap.agrees]):
            continue
        if all(_is_reordered(match, matching.tolerance) for match in apart):
            rows[at] = row._replace(note=REORDERED)
            reordered.append(at)
        elif all(_comes_later(ours, theirs, paired, matching, match) for match in apart):
            rows[at] = row._replace(agrees=True, note=LATER)
        else:
            break
    return rows


def _rows(matchings: list[CallMatching]) -> Iterator[ComparisonRow]:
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
    """Near the tolerance, many arrays would agree by chance, so this one must be far closer."""
    return gap.agrees and gap.excess < match.gap.excess / 4


def _is_reordered(match: ArrayMatch, tolerance: Tolerance) -> bool:
    """Whether only the shapes differ, or the order of the axes, or that of the features."""
    ours, theirs = match.ours, match.theirs
    if ours.size != theirs.size:
        return False
    forms = [(ours, theirs.reshape(ours.shape)), (np.sort(widened(ours)), np.sort(widened(theirs)))]
    forms += [(ours, theirs.transpose(axes)) for axes in itertools.permutations(range(theirs.ndim))]
    return any(_explains(tolerance.gap(*form), match) for form in forms)


def _allows_for(earlier: CallMatching, later: CallMatching) -> bool:
    """Whether a later call shows that reordered values did no harm. A sibling shows nothing."""
    given = later.input
    if given is not None and given.gap.agrees:  # they may have been put back in order
        values = np.sort(widened(given.ours), None)
        if any(np.array_equal(values, np.sort(widened(x.ours), None)) for x in earlier.outputs):
            return True
    uses_them = earlier.ours.layer.is_within(later.ours.layer) or (given and not given.gap.agrees)
    return bool(uses_them) and all(match.gap.agrees for match in later.outputs)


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
    layer = recording.calls[position].layer
    for at, call in enumerate(recording.calls[position + 1 :], position + 1):
        encloses = layer.is_within(call.layer)  # it returns later, but got its input earlier
        if not encloses and is_wanted(call.given):
            return True
        if any(map(is_wanted, call.outputs.values())):
            return encloses or at not in paired  # else two layers have each other's weights
    return False
