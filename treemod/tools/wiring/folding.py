"""Show a run of blocks that are wired alike as one. A module that is one row counts as a block."""

import collections
from collections.abc import Sequence

from treemod.summary.rows import follows
from treemod.tools.wiring.rows import FlowRow


def folded(rows: Sequence[FlowRow]) -> list[FlowRow]:
    """The rows, with the first of each run of like blocks standing for the whole run."""
    readers: dict[int, set[int]] = collections.defaultdict(set)
    for at, row in enumerate(rows):
        for source in row.sources:
            readers[source].add(at)
    shown: list[FlowRow] = []
    places: dict[int, int] = {}  # for each row, the position of the one that stands for it

    def add(at: int, end: int) -> None:
        while at < end:
            row, place, size = rows[at], len(shown), rows[at].size
            handed, last = _handed_on(rows, readers, at, end), at
            while handed is not None and _handed_on(rows, readers, last, end) == handed:
                last += size
            if last > at:
                how = "in turn" if handed else "side by side"
                if rows[last].label != row.label:
                    how = f"{row.label} to {rows[last].label}, {how}"
                row = row._replace(times=(last - at) // size + 1, note=how)
            places[at] = place
            shown.append(row)
            add(at + 1, at + size)
            shown[place] = row._replace(size=len(shown) - place)
            places.update((each, places[each - size]) for each in range(at + size, last + size))
            at = last + size

    add(0, len(rows))
    return [r._replace(sources=tuple(sorted({places[s] for s in r.sources}))) for r in shown]


def _handed_on(
    rows: Sequence[FlowRow], readers: dict[int, set[int]], start: int, end: int
) -> list[int] | None:
    """Which rows of a block the next one reads, counted from `start`. None if they can't fold.

    The next must read what this one reads, but for what is handed on. If anything is, no other row
    may read this block. If nothing is, the two must have the same readers.
    """
    first, size = rows[start], rows[start].size
    this, after = range(start, start + size), range(start + size, start + 2 * size)
    if not first.path or first.times != 1 or after.stop > end:
        return None
    second = rows[after.start]
    if first.label != second.label and not follows(first.label, second.label):
        return None
    mine, its = _read_by(rows, this), _read_by(rows, after)
    replaced, handed = sorted(mine - its), sorted(its - mine)
    if len(replaced) != len(handed) or any(at not in this for at in handed):
        return None
    moved = dict(zip([*this, *replaced], [*after, *handed], strict=True))
    for at in this:  # compare each row with its twin in the next block
        row = first._replace(label=second.label) if at == start else rows[at]
        twin = rows[at + size]
        sources = tuple(sorted(moved.get(source, source) for source in row.sources))
        others = {reader for reader in readers[at] if not start <= reader < after.stop}
        allowed = set() if handed else {each for each in readers[at + size] if each not in after}
        if row._replace(path=twin.path, sources=sources) != twin or others != allowed:
            return None
    return [at - start for at in handed]


def _read_by(rows: Sequence[FlowRow], block: range) -> set[int]:
    """The rows outside a block that it reads."""
    return {source for at in block for source in rows[at].sources if source not in block}
