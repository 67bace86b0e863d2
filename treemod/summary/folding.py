"""Choose the rows to show, with a run of identical blocks shown once."""

import re
from typing import NamedTuple

from treemod.summary.rows import Report

_NUMBERED = re.compile(r"(.*?)([0-9]+)", re.DOTALL)


class Shown(NamedTuple):
    """A row that is shown."""

    position: int  # in the report
    end: int  # the position after its last descendant
    run: int  # the number of blocks in the run that it heads; 1 if it heads none
    last: str  # the path of the last of them
    times: int  # how many rows it stands for, counting the runs that it is within
    prefix: str  # the start of its path that it shares with its parent
    is_unbroken: bool  # whether the numbers of its run go up by one


def follows(before: str, after: str) -> bool:
    """Whether two names differ only in a final number, which goes up.

    Only such names fold, since `query` and `key` may be alike but each deserves its row.
    """
    return _rise(before, after) > 0


def _rise(before: str, after: str) -> int:
    first, second = _NUMBERED.fullmatch(before), _NUMBERED.fullmatch(after)
    return int(second[2]) - int(first[2]) if first and second and first[1] == second[1] else 0


def shown_rows(report: Report, fold: bool) -> list[Shown]:
    rows, likeness = report.rows, report.likeness
    ends = [len(rows)] * len(rows)
    above: list[int] = []
    for position, row in enumerate(rows):
        while len(above) > row.depth:
            ends[above.pop()] = position
        above.append(position)
    shown: list[Shown] = []
    within: list[tuple[Shown, int]] = []  # each open row, and the position after its whole run
    position = 0
    while position < len(rows) or within:
        if within and position >= within[-1][0].end:
            position = within.pop()[1]
            continue
        last, run = position, 1
        while fold and (after := ends[last]) < len(rows) and likeness[after] == likeness[last]:
            if rows[after].depth != rows[last].depth:
                break
            if not follows(rows[last].path, rows[after].path):
                break
            last, run = after, run + 1
        parent = within[-1][0] if within else None
        times = run * (parent.times if parent else 1)
        prefix = f"{rows[parent.position].path}." if parent and parent.position else ""
        is_unbroken = run == 1 or _rise(rows[position].path, rows[last].path) == run - 1
        about = run, rows[last].path, times, prefix, is_unbroken
        shown.append(Shown(position, ends[position], *about))
        within.append((shown[-1], ends[last]))
        position += 1
    return shown
