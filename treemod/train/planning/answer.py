"""The top of a plan: the peak, whether it fits, and its parts."""

from collections.abc import Iterator
from typing import NamedTuple

from treemod.core.kinds import Cache, is_kind
from treemod.core.paths import leaf_sites
from treemod.core.wording import listing, printable
from treemod.placement.devices import axes_text
from treemod.summary.cells import ABOUT, BLOCK
from treemod.summary.rows import ROOT
from treemod.summary.table import ROOMY, Cell, Line, Table, bytes_text, cell
from treemod.train.planning.estimate import EXACT_PARTS, Estimate
from treemod.train.planning.step import Step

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
    in_all: Cell


class Answer:
    """The peak, whether it fits, and its parts."""

    def __init__(self, step: Step, estimate: Estimate, memory: int | None) -> None:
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
        estimate = self.estimate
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
        if estimate.is_remat_in_doubt:
            yield (
                "The upper figure is for XLA leaving the weights' gradients until last, which "
                "undoes much of a Remat. In a Scan it cannot."
            )
        if estimate.highest > 1.1 * estimate.on_accelerator:
            most = bytes_text(estimate.most(estimate.on_accelerator))
            yield (
                "The upper figure is for a CPU, which computes 16-bit floats in float32. With "
                f"16-bit arithmetic it is {most}."
            )
        if self.step.request.is_offloaded:
            yield "The optimizer's state is offloaded, but counts: `update` fetches it."
