"""Word a plan as two tables: the parts of the peak, and the modules that hold the most."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from treemod.core.kinds import Cache, is_kind
from treemod.core.paths import leaf_sites
from treemod.core.wording import listing, printable
from treemod.placement.devices import axes_text
from treemod.summary.cells import Cells, Tightening
from treemod.summary.flops import FREE
from treemod.summary.html import heading_html, line_html, page, table_html
from treemod.summary.rows import ROOT, Report, Shown, View, shown_rows
from treemod.summary.table import (
    ABOUT,
    BLOCK,
    DEFAULT_WIDTH,
    WIDEST_COLUMN,
    Cell,
    Line,
    Table,
    bytes_text,
    cell,
    first_fit,
    rounded,
)
from treemod.tools.planning.estimate import EXACT_PARTS, Estimate, PlanRow
from treemod.tools.planning.step import PlannedStep

_BAR = 40  # characters


def verdict(fits: bool | None) -> str:
    return "may not fit" if fits is None else "fits" if fits else "does not fit"


def bytes_cell(count: int, is_exact: bool = True) -> Cell:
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
    in_all: Cell  # over the whole step, for a part that comes and goes


class PeakTable:
    """The first table: the peak, whether it fits, and its parts."""

    def __init__(self, step: PlannedStep, estimate: Estimate, memory: int | None) -> None:
        self.step, self.estimate, self.memory = step, estimate, memory
        self.scale = max(estimate.peak, memory or 0, 1)
        self.parts = self._parts()

    def _parts(self) -> list[Part]:
        estimate, parts = self.estimate, self.estimate.parts
        has_caches = any(is_kind(site.kind, Cache) for site in leaf_sites(self.step.model))
        names = {"weights": "weights and caches"} if has_caches else {}
        in_all = {
            "gradients": bytes_cell(estimate.gradients.total()),
            "activations": bytes_cell(estimate.activations.total(), is_exact=False),
        }
        return [
            Part(
                field,
                names.get(field, field.replace("_", " ")),
                nbytes,
                field in EXACT_PARTS,
                in_all.get(field, ()),
            )
            for field, nbytes in parts._asdict().items()
            if nbytes or in_all.get(field)
        ]

    def table(self, with_bars: bool = False) -> Table:
        parts = self.parts
        columns = {
            "part": [cell(part.name) for part in parts],
            "": [cell(BLOCK * round(_BAR * part.nbytes / self.scale), "type") for part in parts],
            "at the peak": [bytes_cell(part.nbytes, part.is_exact) for part in parts],
            "in all": [part.in_all for part in parts],
        }
        if not with_bars:
            del columns[""]
        if not any(columns["in all"]):
            del columns["in all"]
        header = tuple(cell(name, "strong") for name in columns)
        rows = list(zip(*columns.values(), strict=True))
        return Table(header, 1 + with_bars, rows, heading=self._heading(), caption=self._notes())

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
            if step.batch is not None:
                about += f", {step.batch.size // step.batch.parts:,} for each device"
            about += f". Bytes are for each device of mesh({printable(axes_text(step.mesh))})"
        return answer, ((f"{about}.", "dim"),), ()

    def _notes(self) -> tuple[Line, ...]:
        least, most = map(bytes_text, self.estimate.bounds)
        likely = f"at least {least}" if self.estimate.unknown else f"between {least} and {most}"
        legend = f"{ABOUT} marks an estimate; the rest is exact. The peak is likely {likely}."
        return ((legend, "dim"),), *(((caution, "mark"),) for caution in self._cautions())

    def _cautions(self) -> Iterator[str]:
        estimate, readings = self.estimate, self.estimate.readings
        if estimate.unknown:
            places = listing(f"{name} at {path or ROOT}" for name, path in estimate.unknown)
            yield f"Not estimated: the scratch space of {printable(places)}."
        if estimate.compiler_chooses:
            yield (
                "On Auto axes the compiler may gather the batch in place of the weights, and need "
                "far more. Explicit axes, as `jax.make_mesh` makes, hold it to this plan."
            )
        if estimate.for_sums > estimate.peak / 10:
            yield (
                f"The upper figure has {bytes_text(estimate.for_sums)} for summing all gradients "
                "over the devices at once. A Scan sums each copy's in turn."
            )
        if readings is not None and readings.is_remat_in_doubt:
            yield (
                "The upper figure is for XLA leaving the weights' gradients until last, which "
                "undoes much of a Remat. In a Scan it cannot."
            )
        if readings is None and estimate.is_narrow:
            yield "This is for a device with 16-bit arithmetic. A CPU lacks it, and needs more."
        if readings is not None and readings.highest > 1.1 * readings.on_accelerator:
            most = bytes_text(estimate.most(readings.on_accelerator))
            yield (
                "The upper figure is for a CPU, which computes 16-bit floats in float32. With "
                f"16-bit arithmetic it is {most}."
            )
        if self.step.request.is_offloaded:
            yield "The optimizer's state is offloaded, but counts: `update` fetches it."


_MOST_ROWS = 16
_BYTES = ("weights", "gradients", "optimizer_state", "activations")
_FLOPS = ("forward_flops", "backward_flops", "recomputed_flops")


class _RowSum(NamedTuple):
    """The rows that one line of the table stands for."""

    rows: list[PlanRow]

    def of(self, *fields: str) -> int | None:
        figures = [getattr(row, field) for row in self.rows for field in fields]
        return None if None in figures else sum(figures)

    def cell(self, *fields: str) -> Cell:
        figure = self.of(*fields)
        if figure is None:
            return cell("unknown", "mark")
        if fields[0] in _BYTES:
            return bytes_cell(figure, is_exact=fields[0] != "activations")
        return cell(rounded(figure)) if figure else ()


class ModuleTable:
    """The second table: the modules that hold the most, each with all that is beneath it."""

    def __init__(self, report: Report, rows: Sequence[PlanRow], estimate: Estimate) -> None:
        self._report, self._whole, self._estimate = report, _RowSum(list(rows)), estimate
        sums = dict(_sums(shown_rows(report, fold=True), rows))
        held = {shown: each.of(*_BYTES) or 0 for shown, each in sums.items()}
        # A row holds at least as much as any beneath it, so the largest include their parents.
        largest = sorted(held, key=lambda shown: -held[shown])[:_MOST_ROWS]
        self._shown = [s for s in sums if s in largest and (held[s] or not s.position)]
        self._left_out = sum(1 for shown in sums if held[shown] and shown not in largest)
        others = [_RowSum([row]) for row in rows[len(report.rows) :]]
        others = [each for each in others if each.of("activations", *_FLOPS) != 0]
        self._sums = [*(sums[shown] for shown in self._shown), *others]

    def tables(self) -> Iterator[Table]:
        yield self._table(Tightening.TREE, splits_flops=True)
        for step in (Tightening.TREE, Tightening.MODULE_UNDER_PATH, Tightening.NARROW_TREE):
            yield self._table(step, splits_flops=False)

    def _table(self, step: Tightening, splits_flops: bool) -> Table:
        cells, rows = Cells(View(), step), self._report.rows
        paths = [cells.path(rows[shown.position], shown) for shown in self._shown]
        modules = [cells.module(rows[shown.position]) for shown in self._shown]
        for other in self._sums[len(paths) :]:
            paths.append(cell(other.rows[0].path, "strong"))
            modules.append(())
        columns = {"path": paths, "module": modules}
        if step >= Tightening.MODULE_UNDER_PATH:
            columns = {"path": [a + b for a, b in zip(paths, modules, strict=True)]}
        text_columns = len(columns)
        figures: dict[str, tuple[str, ...]] = {name.replace("_", " "): (name,) for name in _BYTES}
        by_pass = {name.replace("_flops", " FLOPs"): (name,) for name in _FLOPS}
        for header, fields in (figures | (by_pass if splits_flops else {"FLOPs": _FLOPS})).items():
            if any(column := [each.cell(*fields) for each in self._sums]):
                columns[header] = column
        return Table(
            header=tuple(tuple(((word, "strong"),) for word in name.split()) for name in columns),
            text_columns=text_columns,
            rows=list(zip(*columns.values(), strict=True)),
            caption=self._caption(),
            wrap=0 if step is Tightening.NARROW_TREE else WIDEST_COLUMN,
            heading=((),),  # a blank line
        )

    def _caption(self) -> tuple[Line, ...]:
        whole = self._estimate.costs.get(None, FREE)
        if whole.uncounted:
            known = f"{whole.flops:,} and the work of {', '.join(sorted(whole.uncounted))}"
            total, detail = ("unknown", "mark"), printable(known)
        else:
            passes = {name.removesuffix("_flops"): self._whole.of(name) for name in _FLOPS}
            total = f"{whole.flops:,}", "strong"
            detail = ", ".join(f"{name} {rounded(n)}" for name, n in passes.items() if n)
        note = "A row counts all its copies, and all that is beneath it."
        if self._left_out:
            note += f" `.rows` has {self._left_out:,} smaller ones."
        flops: Line = ("FLOPs of the step: ", ""), total, (detail and f" ({detail})", "dim")
        return flops, ((note, "dim"),)


def _sums(shown: list[Shown], rows: Sequence[PlanRow]) -> Iterator[tuple[Shown, _RowSum]]:
    """Gather the rows that each shown line stands for: its subtree, in every folded copy.

    The copies of a folded block follow it in `rows`, and all have the same number of rows.
    """
    above: list[tuple[Shown, list[int]]] = []  # each row above, and the offsets of its copies
    for each in shown:
        while above and each.position >= above[-1][0].end:
            above.pop()
        outer, length = above[-1][1] if above else [0], each.end - each.position
        offsets = [offset + copy * length for offset in outer for copy in range(each.copies)]
        above.append((each, offsets))
        yield (
            each,
            _RowSum([row for at in offsets for row in rows[each.position + at : each.end + at]]),
        )


# HTML adds a bar of the parts of the peak against the limit. The bar's styles are inline, so that
# it also shows in a notebook that is not trusted.


# Each has a contrast of at least 3 to 1 with white and with black.
_COLOURS = {
    "weights": "#2f7ed8",
    "optimizer_state": "#9467d8",
    "inputs": "#858585",
    "gradients": "#0e9a72",
    "activations": "#d9730d",
    "temporaries": "#d6538f",
}
_STYLE = (
    ".treemod .tm-estimated{background-image:"
    "repeating-linear-gradient(135deg,#fff5 0 2px,transparent 2px 6px)}"
)


def plan_html(answer: PeakTable, layers: ModuleTable) -> str:
    parts = answer.table()
    swatches = [_block(part, "width:11px;height:11px") for part in answer.parts]
    verdict, about, _ = map(line_html, parts.heading)
    heading = heading_html(f'<div style="font-size:15px">{verdict}</div>{about}{_bar(answer)}')
    by_module = table_html(first_fit(layers.tables(), DEFAULT_WIDTH).table)
    gap = '<div style="height:14px"></div>'
    return page(heading + table_html(parts, swatches) + gap + by_module, _STYLE)


def _block(part: Part, size: str) -> str:
    """Draw a block in a part's colour, hatched if the part is an estimate."""
    kind, about = ("", "") if part.is_exact else (' class="tm-estimated"', "about ")
    style = f"display:inline-block;vertical-align:middle;background-color:{_COLOURS[part.field]}"
    title = f"{part.name}: {about}{bytes_text(part.nbytes)}"
    return f'<span{kind} style="{style};{size}" title="{title}"></span>'


def _bar(answer: PeakTable) -> str:
    def width(nbytes: int) -> str:
        return f"width:{nbytes / answer.scale:.2%}"

    blocks = "".join(_block(part, f"{width(part.nbytes)};height:22px") for part in answer.parts)
    track = "white-space:nowrap;line-height:0;background-color:rgba(128,128,128,0.2)"
    bar = f'<div class="tm-track" style="{track}">{blocks}</div>'
    if answer.memory is not None:  # a rule that ends at the limit
        rule = "height:5px;margin-top:2px;border-bottom:2px solid;border-right:2px solid"
        label = "text-align:right;white-space:nowrap"
        bar += (
            f'<div class="tm-limit" style="{width(answer.memory)}"><div style="{rule}"></div>'
            f'<div style="{label}">limit {bytes_text(answer.memory)}</div></div>'
        )
    return f'<div style="max-width:640px;margin-top:7px">{bar}</div>'
