"""What a plan says: the answer with the parts of the peak, and the layers that hold the most."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from treemod.core.kinds import Cache, is_kind
from treemod.core.paths import leaf_sites
from treemod.core.wording import listing
from treemod.summary.cells import ABOUT, BLOCK, Cells
from treemod.summary.flops import FREE
from treemod.summary.folding import Shown, shown_rows
from treemod.summary.rows import ROOT, Report, View
from treemod.summary.steps import Step as Tightening
from treemod.summary.table import ROOMY, Cell, Line, Table, bytes_text, cell, rounded
from treemod.summary.values import printable
from treemod.train.planning.estimate import Estimate
from treemod.train.planning.rows import Row
from treemod.train.planning.step import Step

_MOST_LAYERS = 16
_BAR = 40  # characters
_HEADERS = {
    "weights": "weights",
    "gradients": "gradients",
    "optimizer_state": "optimizer state",
    "activations": "activations",
    "forward_flops": "forward FLOPs",
    "backward_flops": "backward FLOPs",
    "recomputed_flops": "recomputed FLOPs",
}


def verdict(fits: bool | None) -> str:
    return "may not fit" if fits is None else "fits" if fits else "does not fit"


def _bytes(count: int, is_exact: bool = True) -> Cell:
    if not count:
        return ()
    return (
        cell(bytes_text(count)) if is_exact else (((f"{ABOUT} ", "dim"), (bytes_text(count), "")),)
    )


class Part(NamedTuple):
    field: str
    name: str
    nbytes: int  # at the peak
    is_exact: bool
    in_all: Cell


class Answer:
    """The peak, whether it fits, and its parts."""

    def __init__(self, step: Step, estimate: Estimate, memory: int | None) -> None:
        self.step, self.estimate, self.memory = step, estimate, memory
        self.scale = max(estimate.peak, memory or 0, 1)

    def parts(self) -> list[Part]:
        estimate, parts = self.estimate, self.estimate.parts
        has_caches = any(is_kind(site.kind, Cache) for site in leaf_sites(self.step.model))
        names = {"weights": "weights and caches"} if has_caches else {}
        in_all = {
            "gradients": _bytes(estimate.gradients.total()),
            "activations": _bytes(estimate.activations.total(), is_exact=False),
        }
        return [
            Part(
                field,
                names.get(field, field.replace("_", " ")),
                nbytes,
                at < 3,
                in_all.get(field, ()),
            )
            for at, (field, nbytes) in enumerate(zip(parts._fields, parts, strict=True))
            if nbytes or in_all.get(field)
        ]

    def table(self, with_bars: bool = False) -> Table:
        parts = self.parts()
        columns = {
            "part": [cell(part.name) for part in parts],
            "": [cell(BLOCK * round(_BAR * part.nbytes / self.scale), "type") for part in parts],
            "at the peak": [_bytes(part.nbytes, part.is_exact) for part in parts],
            "in all": [part.in_all for part in parts],
        }
        if not with_bars:
            del columns[""]
        if not any(columns["in all"]):
            del columns["in all"]
        header = tuple(cell(name, "strong") for name in columns)
        rows = list(zip(*columns.values(), strict=True))
        return Table(
            header, 1 + with_bars, rows, None, self._notes(), False, ROOMY, self._heading()
        )

    def tables(self) -> Iterator[Table]:
        return map(self.table, (True, False))

    def _heading(self) -> tuple[Line, ...]:
        step, estimate = self.step, self.estimate
        answer: Line = ((f"Peak {ABOUT} {bytes_text(estimate.peak)}", "strong"),)
        if estimate.unknown:
            answer += ((" and unknown scratch space,", "mark"),)
        if self.memory is not None:
            fits = estimate.fits(self.memory)
            style = "mark" if fits is None else "strong" if fits else "alert"
            answer += (f" of {bytes_text(self.memory)}: ", ""), (verdict(fits), style)
        job = "Inference with" if step.optimizer is None else "Training"
        about = f"{job} {printable(type(step.model).__name__)}"
        if step.batch is not None:
            about += f" on a batch of {step.batch.size:,}"
        if step.mesh.size > 1:
            axes = ", ".join(f"{name}={size}" for name, size in step.mesh.shape.items())
            if step.batch is not None:
                about += f", {step.batch.size // step.batch.parts:,} for each device"
            about += f". Bytes are for each device of mesh({printable(axes)})"
        return answer, ((f"{about}.", "dim"),), ()

    def _notes(self) -> tuple[Line, ...]:
        estimate = self.estimate
        least, most = map(bytes_text, estimate.parts.bounds)
        likely = f"at least {least}" if estimate.unknown else f"between {least} and {most}"
        lines: list[Line] = [
            (
                (
                    f"{ABOUT} marks an estimate; the rest is exact. The peak is likely {likely}.",
                    "dim",
                ),
            )
        ]
        if estimate.unknown:
            places = listing(f"{name} at {path or ROOT}" for name, path in estimate.unknown)
            lines.append(((f"Not estimated: the scratch space of {printable(places)}.", "mark"),))
        if self.step.request.is_offloaded:
            lines.append(
                (("The optimizer's state is offloaded, but counts: `update` fetches it.", "mark"),)
            )
        return tuple(lines)


class Layers:
    """The modules that hold the most, each with all that is beneath it."""

    def __init__(self, report: Report, rows: Sequence[Row], estimate: Estimate) -> None:
        self._report, self._estimate = report, estimate
        shown = shown_rows(report, fold=True)
        totals = dict(zip(shown, map(_total, _covered(shown, rows)), strict=True))
        largest = sorted(shown, key=lambda each: -sum(totals[each][:4]))[:_MOST_LAYERS]
        self._shown = [
            each for each in shown if each in largest and (any(totals[each]) or not each.position)
        ]
        self._hidden = sum(any(totals[each]) for each in shown if each not in self._shown)
        loss, optimizer = rows[-2:]
        self._others = [
            row
            for row in (loss, optimizer)
            if (any(row[3:7]) and row is loss) or row[7:] != (0, 0, 0)
        ]
        self._figures = [
            *(totals[each] for each in self._shown),
            *(row[3:] for row in self._others),
        ]

    def tables(self) -> Iterator[Table]:
        return map(
            self._table, (Tightening.TREE, Tightening.MODULE_UNDER_PATH, Tightening.NARROW_TREE)
        )

    def _table(self, step: Tightening) -> Table:
        cells, names = Cells(View(), step, "", False), []
        for each in self._shown:
            row = self._report.rows[each.position]
            names.append((cells.path(row, each), cells.module(row)))
        names += [(cell(row.path, "strong"), ()) for row in self._others]
        header: tuple[Cell, ...] = cell("path", "strong"), cell("module", "strong")
        if step >= Tightening.MODULE_UNDER_PATH:
            header, names = (cell("path, module", "strong"),), [(a + b,) for a, b in names]
        text_columns = len(header)
        for field, figures in zip(_HEADERS, zip(*self._figures, strict=True), strict=True):
            if any(figure != 0 for figure in figures):
                header += (tuple(((word, "strong"),) for word in _HEADERS[field].split()),)
                names = [
                    (*row, _figure(field, figure))
                    for row, figure in zip(names, figures, strict=True)
                ]
        return Table(
            header,
            text_columns,
            names,
            None,
            self._caption(),
            False,
            0 if text_columns == 1 else ROOMY,
            ((),),
        )

    def _caption(self) -> tuple[Line, ...]:
        whole = self._estimate.costs.get(None, FREE)
        total: Line = ((f"{whole.flops:,}", "strong"),)
        if whole.uncounted:
            known = f" ({whole.flops:,} and the work of {', '.join(sorted(whole.uncounted))})"
            total = ("unknown", "mark"), (printable(known), "dim")
        note = "A row counts all its copies, and all that is beneath it."
        if self._hidden:
            note += f" {self._hidden:,} smaller are left out: see `.rows`."
        return (("FLOPs of the step: ", ""), *total), ((note, "dim"),)


def _figure(field: str, figure: int | None) -> Cell:
    if figure is None:
        return cell("unknown", "mark")
    if field.endswith("flops"):
        return cell(rounded(figure)) if figure else ()
    return _bytes(figure, is_exact=field != "activations")


def _covered(shown: list[Shown], rows: Sequence[Row]) -> Iterator[list[Row]]:
    """For each shown row, those that it stands for. The copies of a block are equally long."""
    above: list[tuple[Shown, list[int]]] = []  # each open row, and how far on its copies are
    for each in shown:
        while above and each.position >= above[-1][0].end:
            above.pop()
        outer, length = above[-1][1] if above else [0], each.end - each.position
        offsets = [offset + copy * length for offset in outer for copy in range(each.run)]
        above.append((each, offsets))
        yield [
            row for offset in offsets for row in rows[each.position + offset : each.end + offset]
        ]


def _total(rows: list[Row]) -> tuple[int | None, ...]:
    columns = zip(*(row[3:] for row in rows), strict=True)
    return tuple(None if None in column else sum(column) for column in columns)
