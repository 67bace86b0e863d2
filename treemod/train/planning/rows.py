"""A plan's figures by module."""

from typing import NamedTuple

from treemod.summary.flops import FREE
from treemod.summary.rows import ROOT, Report
from treemod.train.planning.estimate import Estimate
from treemod.train.planning.origins import LOSS, OPTIMIZER, Origin, Phase


class Row(NamedTuple):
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


def rows_of(report: Report, estimate: Estimate) -> tuple[Row, ...]:
    """A row for each of a summary's, then the loss's and the optimizer's."""

    def flops(path: str, phase: Phase) -> int | None:
        cost = estimate.costs.get(Origin(path, phase), FREE)
        return None if cost.uncounted else cost.flops

    def row(shown: str, module: str, depth: int) -> Row:
        path = "" if shown == ROOT and depth == 0 else shown
        return Row(
            shown,
            module,
            depth,
            weights=estimate.weights[path],
            gradients=estimate.gradients[path],
            optimizer_state=estimate.optimizer_state[path],
            activations=estimate.activations[path],
            forward_flops=flops(path, Phase.UPDATE if path == OPTIMIZER else Phase.FORWARD),
            backward_flops=flops(path, Phase.BACKWARD),
            recomputed_flops=flops(path, Phase.RECOMPUTED),
        )

    modules = (row(each.path, each.module, each.depth) for each in report.rows)
    return *modules, row(LOSS, "", 0), row(OPTIMIZER, "", 0)
