"""Follow what is in memory as a graph's kernels run."""

import collections
from typing import NamedTuple

from treemod.train.planning.fusion import Kernel, fused
from treemod.train.planning.graph import WRITE_STEP, Graph, Value
from treemod.train.planning.origins import Phase
from treemod.train.planning.schedule import Order, gradients_last, likely

_UPDATES = "scatter", "dynamic_update_slice"  # the starts of their names


class Moment(NamedTuple):
    """What is in memory while a kernel runs, beside the graph's inputs."""

    arrays: list[Value]
    nbytes: int  # theirs, and the kernel's scratch space
    largest: int  # the bytes of the largest array at any moment, but for loops' results held now


class Timeline:
    def __init__(self, graph: Graph, order: Order, donated: int | None = None) -> None:
        """The first `donated` outputs overwrite inputs. None is for the body of a loop or a `cond`,
        whose outputs are counted in the graph around it.
        """
        kernels, outputs = fused(graph)
        self.kernels = kernels = order(kernels, outputs)
        # The order of a loop's outputs, which decides XLA's order within it, cannot be foreseen.
        self._order_in_bodies = gradients_last if order is likely else order
        self._born = {v: at for at, each in enumerate(kernels) for v in each.operation.outputs}
        self._dies = self._born | {v: at for at, each in enumerate(kernels) for v in each.reads}
        placed = {*outputs, *_updated(kernels)} if donated is None else _in_place(outputs[:donated])
        self._dies |= dict.fromkeys(outputs[donated:], len(kernels))
        self._bytes = {value: value.nbytes for value in self._born if value not in placed}

    def read_in(self, *phases: Phase) -> set[Value]:
        """The arrays that take memory of their own, and are read in one of these phases."""
        kernels = (each for each in self.kernels if each.operation.origin.phase in phases)
        return {value for kernel in kernels for value in kernel.reads if value in self._bytes}

    def at_start_of_backward(self) -> list[Value]:
        starts = (
            at
            for at, (operation, _, is_fusion) in enumerate(self.kernels)
            if not is_fusion and operation.origin.phase in (Phase.BACKWARD, Phase.RECOMPUTED)
        )
        start = next(starts, len(self.kernels))
        return [value for value in self._bytes if self._born[value] < start <= self._dies[value]]

    def peak(self) -> Moment:
        freed: collections.Counter[int] = collections.Counter()
        for value, nbytes in self._bytes.items():
            freed[self._dies[value]] += nbytes
        held = most = when = largest = 0
        for at, kernel in enumerate(self.kernels):
            operation = kernel.operation
            held += sum(self._bytes.get(value, 0) for value in operation.outputs)
            bodies = [Timeline(body, self._order_in_bodies).peak() for body in operation.bodies]
            scratch = max((body.nbytes for body in bodies), default=operation.scratch or 0)
            largest = max([largest, *(body.largest for body in bodies)])
            total = held + scratch - sum(map(self._bytes.__getitem__, self._overwritten(at)))
            if total > most:
                most, when = total, at
            held -= freed[at]
        gone = self._overwritten(when) if self.kernels else set()
        alive = [v for v in self._bytes if self._born[v] <= when <= self._dies[v] and v not in gone]
        stacks = {value for value in alive if self.kernels[self._born[value]].operation.bodies}
        largest = max([largest, *(n for value, n in self._bytes.items() if value not in stacks)])
        return Moment(alive, most, largest)

    def _overwritten(self, at: int) -> set[Value]:
        """The inputs that a kernel updates in place, since nothing else needs them."""
        operation, reads, _ = self.kernels[at]
        updates = operation.name.startswith(_UPDATES)
        results = operation.outputs if updates else [last for _, last in operation.carried()]
        room = collections.Counter(self._bytes[value] for value in results if value in self._bytes)
        taken = set()
        for value in reads:
            if value in self._bytes and self._dies[value] == at and room[self._bytes[value]]:
                room[self._bytes[value]] -= 1
                taken.add(value)
        return taken


def _updated(kernels: list[Kernel]) -> list[Value]:
    """The updates that a body makes straight in an outer array, as a Scan does to its caches."""
    return [
        value
        for write, _, _ in kernels
        if write.name == WRITE_STEP
        and (value := write.inputs[0]).shape == write.outputs[0].shape
        and value.made_by is not None
        and value.made_by.name.startswith(_UPDATES)
    ]


def _in_place(outputs: list[Value]) -> set[Value]:
    """The outputs that are written over their donated inputs.

    What a scan stacks is not, since it is still reading the old array.
    """
    return {
        value
        for value in outputs
        if (loop := value.made_by) is None
        or loop.name != "scan"
        or any(value is last for _, last in loop.carried())
    }
