"""Fill the cells of a table, which text, Markdown and HTML then each lay out."""

import itertools
import re
from collections.abc import Iterable
from typing import NamedTuple

from treemod.core.wording import listing
from treemod.summary.folding import Shown, shown_rows
from treemod.summary.rows import FAILED, NOT_BUILT, TIMES, Call, Leaf, Report, Row, Stats, View
from treemod.summary.values import array_text, printable

# A span is some text and its style: "", "strong", "type", "shape", "dim", "mark" or "alert".
Span = tuple[str, str]
Line = tuple[Span, ...]
Cell = tuple[Line, ...]

_MOST_LEAVES = 16
_UNSPLIT = re.compile(r"P\((None(, )?)*\)")
_SPACE: Span = (" ", "")


class Table(NamedTuple):
    headers: tuple[str, ...]
    text_columns: int  # those after them hold numbers
    rows: list[tuple[Cell, ...]]
    shown: list[Shown]
    footer: tuple[Cell, ...] | None
    caption: tuple[Line, ...]


def bytes_text(count: int) -> str:
    """`96 B`, `4.9 kB`, `27.0 GB`."""
    if count < 1000:
        return f"{count} B"
    size, units = count / 1000, ["kB", "MB", "GB", "TB", "PB"]
    while size >= 999.95 and len(units) > 1:
        size, units = size / 1000, units[1:]
    return f"{size:,.1f} {units[0]}"


def make_table(report: Report, view: View) -> Table:
    shown = shown_rows(report, view.fold)
    leaves = [leaf for row in report.rows for leaf in row.leaves]
    devices = {leaf.device for leaf in leaves if leaf.shape is not None}
    texts = ("path", "module", "params", *("inputs", "outputs") * view.calls)
    flops = ("FLOPs", "output bytes") * (report.flops is not None)
    stats = ("mean", "std", "non-finite") * view.stats
    rows = []
    for each in shown:
        row = report.rows[each.position]
        calls = _grouped(row.calls, view.fold)
        cells = [_path(row, each), _module(row, view), _leaves(row, view, len(devices) > 1)]
        if view.calls:
            cells += _call_cells(calls)
        cells += amounts(row.leaves, report.kinds, each.times)
        if flops:
            cells += _work(row, each.times)
        if stats:
            cells += _stats_cells([each for call, _ in calls for each in call.stats])
        rows.append(tuple(cells))
    footer = None
    if view.totals and report.kinds:
        footer = (_line("total", "strong"), *[()] * (len(texts) - 1))
        footer += (*amounts(leaves, report.kinds), *[()] * len(flops + stats))
    caption = _caption(report, leaves, devices) if view.totals else ()
    headers = (*texts, *map(printable, report.kinds), *flops, *stats)
    return Table(headers, len(texts), rows, shown, footer, caption)


def _line(text: str, style: str = "") -> Cell:
    return (((text, style),),)


def _path(row: Row, shown: Shown) -> Cell:
    path = (printable(row.path), "strong")
    if shown.run == 1:
        return ((path,),)
    return (path, _SPACE, (f"{TIMES}{shown.run}", "mark")), (
        (f"to {printable(shown.last)}", "dim"),
    )


def _module(row: Row, view: View) -> Cell:
    first: Line = ((printable(row.module), "type"),)
    if view.signature and row.arguments:
        first += ((f"({', '.join(row.arguments)})", "dim"),)
    lines: list[Line] = [first] if row.name is None else [first, ((printable(row.name), ""),)]
    for mark in row.marks:
        lines.append(((mark, "alert" if mark == FAILED or mark.startswith("first") else "mark"),))
    return tuple(lines)


def _leaves(row: Row, view: View, scattered: bool) -> Cell:
    listed = row.leaves if len(row.leaves) <= _MOST_LEAVES else row.leaves[: _MOST_LEAVES - 1]
    lines = [_leaf(leaf, view, scattered, "frozen" in row.marks) for leaf in listed]
    if len(listed) < len(row.leaves):
        lines.append(((f"and {len(row.leaves) - len(listed):,} more", "dim"),))
    return tuple(lines)


def _leaf(leaf: Leaf, view: View, scattered: bool, all_frozen: bool) -> Line:
    name = (f"{printable(leaf.name)}: ", "")
    if leaf.shape is None:
        return name, (printable(leaf.note), "mark")
    line: Line = name, (array_text(leaf.dtype, leaf.shape), "shape")
    if view.param_types:
        line += _SPACE, (printable(leaf.kind), "dim")
    if leaf.frozen and not all_frozen:
        line += _SPACE, ("frozen", "mark")
    if scattered:
        place = _UNSPLIT.sub("replicated", leaf.device.partition(" on mesh(")[0])
        line += _SPACE, (printable(place), "mark")
    return line


def _grouped(calls: tuple[Call, ...], fold: bool) -> list[tuple[Call, int]]:
    """Calls, each with the number of times that it is made in a row."""
    if len(calls) == 1 or not fold:
        return [(call, call.repeats) for call in calls]
    return [(call, call.repeats * len(list(run))) for call, run in itertools.groupby(calls)]


def _call_cells(calls: list[tuple[Call, int]]) -> tuple[Cell, Cell]:
    inputs: list[Line] = []
    outputs: list[Line] = []
    for number, (call, times) in enumerate(calls, 1):
        label: Line = ((f"#{number} ", "dim"),) * (len(calls) > 1)
        given = [((text, "shape"),) for text in call.inputs] or [(("()", "dim"),)]
        inputs += label + given[0], *given[1:]
        result = ("raised", "alert") if call.output is None else (call.output, "shape")
        count: Line = (_SPACE, (f"{TIMES}{times} calls", "mark")) * (times > 1)
        outputs += [()] * (len(inputs) - len(given) - len(outputs))
        outputs.append((*label, result, *count))
    return tuple(inputs), tuple(outputs)


def amounts(leaves: Iterable[Leaf], kinds: tuple[str, ...], times: int = 1) -> list[Cell]:
    """For each kind, the count and size of its leaves."""
    sums: dict[str, tuple[int, int]] = {}
    for leaf in leaves:
        if leaf.shape is not None:
            size, nbytes = sums.get(leaf.kind, (0, 0))
            sums[leaf.kind] = size + leaf.size, nbytes + leaf.nbytes
    return [amount(*sums[kind], times) if kind in sums else () for kind in kinds]


def amount(size: int, nbytes: int, times: int) -> Cell:
    repeat = _repeat(times)
    return (*repeat, (f"{size:,}", "")), (*repeat, (bytes_text(nbytes), "dim"))


def _repeat(times: int) -> Line:
    return ((f"{times} {TIMES} ", "dim"),) * (times > 1)


def _work(row: Row, times: int) -> tuple[Cell, Cell]:
    flops = _line("unknown", "mark") if row.uncounted else ()
    if row.flops is not None:
        flops = ((*_repeat(times if row.flops else 1), (f"{row.flops:,}", "")),)
    return flops, ((*_repeat(times), (bytes_text(row.output_bytes), "")),) if row.calls else ()


def _stats_cells(stats: list[Stats]) -> tuple[Cell, Cell, Cell]:
    def number(value: float | None) -> Line:
        return (("-", "dim"),) if value is None else ((f"{value:.4g}", ""),)

    return (
        tuple(number(each.mean) for each in stats),
        tuple(number(each.std) for each in stats),
        tuple(((f"{each.non_finite:,}", "alert" if each.non_finite else "dim"),) for each in stats),
    )


def _caption(report: Report, leaves: list[Leaf], devices: set[str]) -> tuple[Line, ...]:
    parameters = [leaf for leaf in leaves if leaf.is_parameter]
    total = sum(leaf.size for leaf in parameters)
    frozen = sum(leaf.size for leaf in parameters if leaf.frozen)
    least = "at least " * bool(report.unbuilt)
    size = bytes_text(sum(leaf.nbytes for leaf in parameters))
    lines: list[Line] = [
        (("Total Parameters: ", ""), (f"{least}{total:,}", "strong"), (f" ({size})", "dim")),
        ((f"Trainable: {total - frozen:,}", ""), (", ", ""), (f"frozen: {frozen:,}", "")),
        ((f"Total size: {least}{bytes_text(sum(leaf.nbytes for leaf in leaves))}", ""),),
    ]
    lines += [((printable(text), ""),) for text in _placement(report, devices)]
    if report.uncounted:
        known = f"{report.flops:,} and the work of {', '.join(report.uncounted)}"
        lines.append((("Forward FLOPs: ", ""), ("unknown", "mark"), (f" ({known})", "dim")))
    elif report.flops is not None:
        lines.append((("Forward FLOPs: ", ""), (f"{report.flops:,}", "strong")))
    if report.unbuilt:
        text = (
            f"Incomplete: {printable(listing(report.unbuilt, 3))} {NOT_BUILT} yet. Give `tabulate` "
            "inputs that reach every layer."
        )
        lines.append(((text, "mark"),))
    if report.finding:
        lines.append(((printable(report.finding), "alert"),))
    return tuple(lines)


def _placement(report: Report, devices: set[str]) -> list[str]:
    """Nothing for a model that is all on the default device."""
    if devices <= {report.home}:
        return []
    meshes = sorted({f"mesh({d.partition(' on mesh(')[2]}" for d in devices if " on mesh(" in d})
    lines = [f"Device: {device}" for device in devices] if len(devices) == 1 else []
    lines += [f"Sharded over: {', '.join(meshes)}"] * (len(devices) > 1 and bool(meshes))
    if len(report.held) > 1:
        parts = []
        for nbytes, run in itertools.groupby(report.held, key=lambda pair: pair[1]):
            names = [name for name, _ in run]
            where = names[0] if len(names) == 1 else f"each of {names[0]} to {names[-1]}"
            parts.append(f"{bytes_text(nbytes)} on {where}")
        lines.append(f"Per device: {', '.join(parts)}")
    return lines
