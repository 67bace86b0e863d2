"""The sentences above and below a comparison's table."""

import collections
import re
from collections.abc import Iterable, Iterator

from treemod.comparing.calls import Recording
from treemod.comparing.matching import Matching
from treemod.comparing.pairing import Pairing
from treemod.comparing.rows import LATER, REORDERED, Row
from treemod.core.wording import listing, printable
from treemod.summary.rows import ROOT
from treemod.summary.table import Line

_SPARSE = "Most layers have no partner. Give `rename=`, from the other model's names to ours."
_COARSE = 5e-3  # a tolerance that float32 never needs
_LEGEND = {
    LATER: "one model does inside the layer what the other does after it",
    REORDERED: "the same values are in another shape or order",
}


def heading(rows: list[Row], matchings: list[Matching], pairing: Pairing) -> Iterator[Line]:
    at = next((at for at, row in enumerate(rows) if not row.agrees), None)
    if at is None:
        compared = len({row.path for row in rows}) - 1
        total = compared + len(pairing.ours_alone)
        layers = f" and {compared:,} of {total:,} layers" if total else ""
        yield line(f"Compared the output{layers}: no difference.", "strong")
    else:
        row, given = rows[at], matchings[at].input
        other = "" if row.other == row.path else f", against {row.other}"
        where = "the output" if row.path == ROOT else f"{row.path} ({row.module}){other}"
        yield line(f"First difference: {where}.", "alert")
        if row.note == REORDERED:
            yield line("Put the values in the same order, or have the next layer allow for it.")
        elif given is not None and given.gap.agrees:
            yield line("Its first input agrees: check its weights, its settings and its code.")
        elif given is not None:
            yield line("Its first input differs already: check the code that leads to it.")
    if pairing.is_sparse:
        yield line(_SPARSE, "mark")
    yield ()


def caption(
    ours: Recording, theirs: Recording, rows: list[Row], matchings: list[Matching], pairing: Pairing
) -> Iterator[Line]:
    rtols = [each.tolerance.rtol for each in matchings]
    span = " to ".join(dict.fromkeys(f"{rtol:.1e}" for rtol in (min(rtols), max(rtols))))
    if matchings[-1].tolerance.is_default and max(rtols) > _COARSE:
        yield line(f"rtol: {span}. Rounding hides small differences: compare in float32.", "mark")
    else:
        yield line(f"rtol: {span}.")
    notes = {row.note for row in rows}
    yield from (
        line(f"{note.capitalize()}: {text}.") for note, text in _LEGEND.items() if note in notes
    )
    for name, recording, alone in (
        ("our model", ours, pairing.ours_alone),
        ("the other model", theirs, pairing.theirs_alone),
    ):
        if alone:
            yield line(f"Unmatched in {name} ({len(alone):,}): {_folded(alone)}.")
        if recording.hidden:
            yield line(f"Hidden by a JAX transform in {name}: {_folded(recording.hidden)}.")
        if training := [call.layer.path for call in recording.calls if call.layer.training]:
            where = "" if "" in training else f" at {_folded(training)}"
            yield line(f"{name.capitalize()} is in training mode{where}. Use `eval()`.", "mark")
    if uneven := [f"{path} ({mine} and {other})" for path, mine, other in pairing.uneven]:
        yield line(f"Not called equally often: {listing(uneven, 4)}.", "mark")
    if left_out := matchings[-1].ours_alone + matchings[-1].theirs_alone:
        yield line(f"Outputs that only one model has: {_folded(left_out)}.", "mark")


def doubts(matchings: list[Matching], pairing: Pairing) -> Iterator[str]:
    """Why the models may differ although every row agrees."""
    if pairing.is_sparse:
        yield f"The models' outputs agree, but little else was compared. {_SPARSE}"
    if (whole := matchings[-1]).ours_alone and whole.theirs_alone:
        yield (
            f"Some outputs were not compared: {_folded(whole.ours_alone)} in our model, and "
            f"{_folded(whole.theirs_alone)} in the other. Give partners the same name."
        )


def line(text: str, style: str = "dim") -> Line:
    return ((printable(text), style),)


def _folded(paths: Iterable[str]) -> str:
    """Those that differ only in their numbers are written once: `layers.*.mlp`."""
    groups = collections.defaultdict(list)
    for path in dict.fromkeys(paths):
        groups[re.sub(r"(?<=\.)\d+\b", "*", path)].append(path)
    return listing((glob if len(each) > 1 else each[0] for glob, each in groups.items()), 6)
