"""Work out the figures of one step, in all and by module."""

import collections
from collections.abc import Iterable
from typing import NamedTuple

import jax

from treemod.core.paths import Site, leaf_sites, slices_of
from treemod.summary.flops import FREE, Cost, tally
from treemod.summary.rows import ROOT, Report
from treemod.tools.planning.cudnn import KERNELS
from treemod.tools.planning.fusion import add_cpu_scratch, rewrite, widen
from treemod.tools.planning.graph import (
    LOSS,
    OPTIMIZER,
    PRODUCTS,
    WRITE_STEP,
    Graph,
    Origin,
    Pass,
    Value,
    build_graph,
    split_of,
)
from treemod.tools.planning.request import device_bytes
from treemod.tools.planning.schedule import Timeline, as_traced, gradients_last, likely_order
from treemod.tools.planning.splits import propagate_splits
from treemod.tools.planning.step import PlannedStep
from treemod.train.view import owner_of

# The margins below the lowest reading of a step, and above the highest. See docs/benchmarks.md.
_LEAST, _MOST = 0.65, 1.25
_MOST_IF_COMPILER_CHOOSES = 3

Bytes = collections.Counter[str]  # by the path of a module


class Parts(NamedTuple):
    """The bytes in memory at the worst moment."""

    weights: int
    optimizer_state: int
    inputs: int
    gradients: int
    activations: int
    temporaries: int


EXACT_PARTS = "weights", "optimizer_state", "inputs"


class Readings(NamedTuple):
    """The bytes of the estimated parts, under the best and the worst that XLA may do."""

    lowest: int  # with each gradient used at once, and none of the CPU's scratch space
    highest: int  # with the gradients last, a gap in memory, and 16-bit floats held in float32
    on_accelerator: int  # the highest, but with 16-bit floats as they are
    is_remat_in_doubt: bool  # whether the highest undoes much of a `Remat` that is outside a loop


class Estimate(NamedTuple):
    """All of a step's figures. Pickles hold it, so a new field goes last and needs a default."""

    weights: Bytes
    gradients: Bytes
    optimizer_state: Bytes
    activations: Bytes
    parts: Parts
    unknown: tuple[tuple[str, str], ...]  # each operation of unknown scratch space, and its path
    compiler_chooses: bool  # on `Auto` axes, between gathering weights and gathering the batch
    for_sums: int  # the bytes that it takes to sum all gradients over the devices at once
    is_narrow: bool  # whether a CPU would hold some of the step's floats in a wider dtype
    costs: dict[Origin | None, Cost]  # None has the whole step's
    readings: Readings | None = None  # None in a plan that 0.1.0 pickled

    @property
    def peak(self) -> int:
        return sum(self.parts)

    @property
    def bounds(self) -> tuple[int, int]:
        """The least and the most that the peak is likely to be."""
        if self.readings is None:  # 0.1.0 put its margins around the peak itself
            estimated = self.peak - self._exact
            most = int((4 if self.compiler_chooses else 1.5) * estimated) + self.for_sums
            return self._exact + int(0.75 * estimated), self._exact + most
        return self._exact + int(_LEAST * self.readings.lowest), self.most(self.readings.highest)

    def most(self, reading: int) -> int:
        """The peak for this reading of the estimated parts, with the margin above it."""
        margin = _MOST_IF_COMPILER_CHOOSES if self.compiler_chooses else _MOST
        return self._exact + int(margin * reading) + self.for_sums

    @property
    def _exact(self) -> int:
        return sum(getattr(self.parts, name) for name in EXACT_PARTS)

    @property
    def flops(self) -> int | None:
        whole = self.costs.get(None, FREE)
        return None if whole.uncounted else whole.flops

    def fits(self, memory: int | None) -> bool | None:
        least, most = self.bounds
        if memory is not None and least > memory:
            return False
        return True if memory is not None and most <= memory and not self.unknown else None


def estimate(step: PlannedStep) -> Estimate:
    """Trace a step, and follow its memory in several orders that XLA may run it in.

    `rewrite`, `add_cpu_scratch` and `widen` change the graph in place, so each reading is taken
    before the changes that it leaves out.
    """
    traced = step.traced()
    graph = build_graph(traced.jaxpr, traced.origins)
    for value, argument in zip(graph.inputs, traced.arguments, strict=True):
        value.split = {} if argument.sharding is None else split_of(argument.sharding)
    batch_first = graph.inputs[traced.donated :] + graph.inputs[: traced.donated]
    gathers = not step.mesh.empty and propagate_splits(graph, batch_first)
    rewrite(graph)
    lowest = Timeline(graph, as_traced, traced.donated).peak().nbytes
    add_cpu_scratch(graph)
    timeline = Timeline(graph, likely_order, traced.donated)

    # Sort the arrays at the peak into activations, gradients and the rest.
    saved = _made_in(Pass.FORWARD, timeline.kept_for_backward())
    grads = _made_in(Pass.BACKWARD, timeline.read_in(Pass.UPDATE))
    peak = timeline.peak()
    live_grads = sum(value.nbytes for value in peak.arrays if value in grads)
    live_saved = sum(value.nbytes for value in peak.arrays if value in saved)
    others = peak.nbytes - live_grads - live_saved
    activations = _sum_by_path((_origin(value).path, value.nbytes) for value in saved)
    for_sums = 2 * _partial_gradients(graph, step)  # the sums need as much again

    highest = on_accelerator = max(peak.nbytes, _highest(graph, traced.donated))
    names = {operation.name for operation in graph.all_operations()}
    is_narrow = names.isdisjoint(KERNELS) and widen(graph)  # a CPU cannot run cuDNN
    if is_narrow:
        highest = max(highest, _highest(graph, traced.donated))
    recomputes = any(operation.origin.phase is Pass.RECOMPUTED for operation in graph.operations)
    is_remat_in_doubt = recomputes and on_accelerator > 2 * peak.nbytes

    # The exact parts follow from shapes alone.
    leaves = leaf_sites(step.model)
    trained = [site for site in leaves if site.trainable and step.optimizer is not None]
    weights, state = _by_module(leaves), _state_by_module(step, trained)
    inputs = sum(map(device_bytes, traced.arguments[traced.donated :])) + traced.constants
    unknown = ((o.name, o.origin.path) for o in graph.all_operations() if o.scratch is None)
    return Estimate(
        weights=weights,
        gradients=_by_module(trained),
        optimizer_state=state,
        activations=activations,
        parts=Parts(weights.total(), state.total(), inputs, live_grads, live_saved, others),
        unknown=tuple(dict.fromkeys(unknown)),
        compiler_chooses=gathers and bool(step.mesh.auto_axes),
        for_sums=for_sums,
        is_narrow=is_narrow,
        costs=tally(traced.jaxpr, lambda names: {traced.origins.of(names), None}),
        readings=Readings(min(lowest, peak.nbytes), highest, on_accelerator, is_remat_in_doubt),
    )


def _highest(graph: Graph, donated: int) -> int:
    """Find the peak in the worst order, with room for a gap as large as the largest array.

    XLA gives each array a fixed place in memory, which can leave such a gap.
    """
    worst = Timeline(graph, gradients_last, donated).peak()
    return worst.nbytes + worst.largest


def _partial_gradients(graph: Graph, step: PlannedStep) -> int:
    """The bytes of the gradients that each device makes from its share of the batch.

    Those in a loop are left out, since each step of it sums its own.
    """
    axes, total = step.batch.axes if step.batch else (), 0
    for operation in graph.operations:
        if operation.name in PRODUCTS and operation.origin.phase is Pass.BACKWARD:
            (left, right), (result,) = operation.inputs, operation.outputs
            shared = [axis for axis in left.split if axis in right.split and axis[0] in axes]
            is_summed = any(axis not in result.split for axis in shared)
            total += (operation.scratch or result.nbytes * is_summed) if shared else 0
    return total


def _made_in(phase: Pass, values: set[Value]) -> set[Value]:
    return {value for value in values if _origin(value).phase is phase}


def _origin(value: Value) -> Origin:
    """Where a value was made. For one that a scan stacks, that is inside its body."""
    maker = value.made_by
    assert maker is not None
    for write in maker.bodies[0].operations if maker.bodies else ():
        if write.name == WRITE_STEP and write.outputs[0] is value and write.inputs[0].made_by:
            return _origin(write.inputs[0])
    return maker.origin


def _sum_by_path(amounts: Iterable[tuple[str, int]]) -> Bytes:
    totals = Bytes()
    for path, nbytes in amounts:
        totals[path] += nbytes
    return totals


def _owner(site: Site) -> str:
    return site.owner.path if site.owner else ""


def _by_module(leaves: list[Site]) -> Bytes:
    return _sum_by_path((_owner(site), device_bytes(site.value)) for site in leaves)


def _state_by_module(step: PlannedStep, trained: list[Site]) -> Bytes:
    """Charge each array of the optimizer's state to the module whose weight it belongs to.

    Optax knows a weight by its path, or under `unstack` by the paths of its copies.
    """
    owners = {
        path: _owner(site)
        for site in trained
        for path in (site.path, *(slices_of(site) if site.stacks else ()))
    }
    return _sum_by_path(
        (owners.get(owner_of(keys, owners) or "", OPTIMIZER), device_bytes(leaf))
        for keys, leaf in jax.tree.leaves_with_path(step.optimizer)
    )


# A plan's figures by module.


class PlanRow(NamedTuple):
    """One module, without those beneath it. Bytes are for each device, and FLOPs for all.

    Attributes:
        path: Its path; `"*"` for the model itself; or `"(loss)"` or `"(optimizer)"`.
        module: The name of its class.
        depth: How many modules are above it.
        weights: The bytes of its arrays, of every kind.
        gradients: The bytes of its trainable weights' gradients.
        optimizer_state: The bytes that the optimizer keeps for those weights.
        activations: An estimate of the bytes that it makes and the backward pass needs.
        forward_flops: Its work in the forward pass, or the optimizer's. None if it is unknown.
        backward_flops: Its work in the backward pass.
        recomputed_flops: The forward work that `Remat` makes it do again.
    """

    path: str
    module: str
    depth: int
    weights: int
    gradients: int
    optimizer_state: int
    activations: int
    forward_flops: int | None
    backward_flops: int | None
    recomputed_flops: int | None


def rows_of(report: Report, estimate: Estimate) -> tuple[PlanRow, ...]:
    """Make a row for each module of the report, then one for the loss and one for the optimizer."""

    def flops(path: str, phase: Pass) -> int | None:
        cost = estimate.costs.get(Origin(path, phase), FREE)
        return None if cost.uncounted else cost.flops

    def row(shown: str, module: str, depth: int) -> PlanRow:
        path = "" if shown == ROOT and depth == 0 else shown
        return PlanRow(
            shown,
            module,
            depth,
            weights=estimate.weights[path],
            gradients=estimate.gradients[path],
            optimizer_state=estimate.optimizer_state[path],
            activations=estimate.activations[path],
            forward_flops=flops(path, Pass.UPDATE if path == OPTIMIZER else Pass.FORWARD),
            backward_flops=flops(path, Pass.BACKWARD),
            recomputed_flops=flops(path, Pass.RECOMPUTED),
        )

    modules = (row(each.path, each.module, each.depth) for each in report.rows)
    return *modules, row(LOSS, "", 0), row(OPTIMIZER, "", 0)
