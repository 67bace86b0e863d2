"""Show a run of blocks that are wired alike as one."""

import collections
import itertools
from collections.abc import Sequence

from treemod.summary.rows import follows
from treemod.tools.wiring.rows import FlowRow
from treemod.tools.wiring.tracing import FlowPart


def folded(rows: Sequence[FlowRow]) -> list[FlowRow]:
    """The rows, with the first of each run of like blocks standing for the whole run."""
    readers: dict[int, set[int]] = collections.defaultdict(set)
    for at, row in enumerate(rows):
        for source in row.sources:
            readers[source].add(at)
    shown: list[FlowRow] = []
    places: dict[int, int] = {}  # for each row, the position of the one that stands for it

    def add(at: int, end: int, indent: int) -> None:
        while at < end:
            row, place = rows[at]._replace(depth=rows[at].depth + indent), len(shown)
            size, copies, how = _longest_run(rows, readers, at, end)
            if (last := rows[at + size * (copies - 1)].label) != row.label:
                how = f"{row.label} to {last}, {how}"
            if copies > 1 and (size > row.size or row.times > 1):  # the run needs its own heading
                shown.append(FlowRow(FlowPart.BLOCK, row.depth, "repeat", times=copies, note=how))
                add(at, at + size, indent + 1)
            else:
                shown.append(row._replace(times=copies, note=how) if copies > 1 else row)
                places[at] = place
                add(at + 1, at + size, indent)
            shown[place] = shown[place]._replace(size=len(shown) - place)
            places.update((at + n, places[at + n % size]) for n in range(size, size * copies))
            at += size * copies

    add(0, len(rows), 0)
    return [r._replace(sources=tuple(sorted({places[s] for s in r.sources}))) for r in shown]


def _longest_run(
    rows: Sequence[FlowRow], readers: dict[int, set[int]], start: int, end: int
) -> tuple[int, int, str]:
    """Find the run that starts here: the rows in one copy, the copies, and how they are joined.

    A copy is one module, or else a module and the loose operations that follow it.
    """
    first = rows[start]
    loose = itertools.takewhile(lambda at: not rows[at].path, range(start + first.size, end))
    for size in (first.size, first.size + len(list(loose))) if first.path else ():
        for how, is_next in ("in turn", _comes_after), ("side by side", _stands_beside):
            at = start + size
            while at + size <= end and _looks_alike(rows, at - size, at):
                if not is_next(rows, readers, range(at - size, at), start):
                    break
                at += size
            if at > start + size:
                return size, (at - start) // size, how
    return first.size, 1, ""


def _looks_alike(rows: Sequence[FlowRow], start: int, other: int) -> bool:
    """Whether the rows from `start` to `other` are repeated after it, but for their sources."""
    one, two = rows[start].label, rows[other].label
    if one != two and not follows(one, two):
        return False
    firsts = [rows[start]._replace(label=two), *rows[start + 1 : other]]
    pairs = zip(firsts, rows[other : 2 * other - start], strict=True)
    return all(a._replace(path=b.path, sources=b.sources) == b for a, b in pairs)


def _comes_after(
    rows: Sequence[FlowRow], readers: dict[int, set[int]], copy: range, start: int
) -> bool:
    """Whether the next copy takes over from this one, as in a loop that began at `start`.

    It reads this copy just where this one read the one before, and nothing else reads this copy.
    """
    size = len(copy)
    given: dict[int, int] = {}  # for each source of the next copy, that of this one
    always: set[int] = set()  # the sources that every copy reads
    for at in copy:
        mine, its = set(rows[at].sources), set(rows[at + size].sources)
        shared = {source for source in its if source < start}
        shifted = {source - size for source in its - shared}
        always |= shared
        if not shared <= mine or any(not copy.start <= r < copy.stop + size for r in readers[at]):
            return False
        if copy.start > start:
            if mine - shared != shifted:
                return False
            continue
        # The first copy gets from before the loop what later ones get from the copy before.
        firsts, carried = mine - shared - shifted.intersection(copy), shifted.difference(copy)
        if len(firsts) != len(carried) or any(source >= start for source in firsts):
            return False
        pairs = zip(sorted(carried), sorted(firsts), strict=True)
        if any(source >= start or given.setdefault(source, x) != x for source, x in pairs):
            return False
    # One lane can't stand both for what is handed on and for what every copy reads.
    return copy.start > start or (bool(given) and always.isdisjoint(given.values()))


def _stands_beside(
    rows: Sequence[FlowRow], readers: dict[int, set[int]], copy: range, start: int
) -> bool:
    """Whether the next copy has the same sources and readers as this one."""
    size = len(copy)

    def moved(places: Sequence[int] | set[int]) -> set[int]:
        return {place + size if place in copy else place for place in places}

    return all(
        moved(rows[at].sources) == set(rows[at + size].sources)
        and moved(readers[at]) == readers[at + size]
        for at in copy
    )
