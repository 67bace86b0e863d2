"""Put kernels in order, and follow what is in memory as they run."""

import collections
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

from treemod.tools.planning.cudnn import KERNELS
from treemod.tools.planning.fusion import Kernel, fuse
from treemod.tools.planning.graph import PRODUCTS, WRITE_STEP, Graph, Pass, Value

# Given a graph's kernels and its outputs, the kernels in the order in which they run.
Order: TypeAlias = Callable[[list[Kernel], list[Value]], list[Kernel]]


def _depth_first(
    kernels: list[Kernel], outputs: list[Value], first: Iterable[int] = ()
) -> list[Kernel]:
    """XLA's order: each output in turn, with all that it still needs.

    Among outputs, and among a kernel's operands, it starts with the one that has the most shared
    results behind it, and then the most bytes. Both sums count a kernel once for each way to it, so
    they are capped, and the caps depend on the order of the outputs. A weight's gradient may thus
    wait until the end of the backward pass, and hold the arrays that it reads.
    """
    operands = _operands(kernels)
    place = {value: at for at, kernel in enumerate(kernels) for value in kernel.operation.outputs}
    ends = list(dict.fromkeys(place[value] for value in outputs if value in place))
    readers = collections.Counter(at for each in (*operands, ends) for at in each)
    ends += [at for at in range(len(kernels)) if not readers[at]]
    shared, nbytes, so_far = [0] * len(kernels), [0] * len(kernels), 0
    for at in _after_operands(ends, operands):
        own = sum(value.nbytes for value in kernels[at].operation.outputs)
        so_far += own
        others = max(readers[at] - 1, 0)
        shared[at] = min(others + sum(shared[each] for each in operands[at]), len(kernels))
        nbytes[at] = min(own + sum(nbytes[each] for each in operands[at]), so_far)
    for each in (*operands, ends):
        each.sort(key=lambda at: (-shared[at], -nbytes[at]))
    return [kernels[at] for at in _after_operands([*first, *ends], operands)]


def likely_order(kernels: list[Kernel], outputs: list[Value]) -> list[Kernel]:
    """XLA's order, but a recomputed block ends with its weights' gradients, as it is meant to."""
    blocks, count, last = [], 0, Pass.BACKWARD
    for phase in (kernel.operation.origin.phase for kernel in kernels):
        count += phase is Pass.RECOMPUTED and last is Pass.BACKWARD
        last = phase if phase in (Pass.RECOMPUTED, Pass.BACKWARD) else last
        blocks.append(count)
    backward = [
        at
        for at, (operation, _, is_fusion) in enumerate(kernels)
        if not is_fusion and operation.origin.phase is Pass.BACKWARD
    ]
    first = sorted([*_main_chain(kernels), *backward], key=blocks.__getitem__) if count else []
    return _depth_first(kernels, outputs, first)


def gradients_last(kernels: list[Kernel], outputs: list[Value]) -> list[Kernel]:
    """The worst that XLA's order comes to: every weight's gradient waits as long as it can."""
    return _depth_first(kernels, outputs, _main_chain(kernels))


def _main_chain(kernels: list[Kernel]) -> list[int]:
    """Find the loops, and the backward products that a later loop or such product needs.

    These carry the gradient from layer to layer. The other products make weights' gradients.
    """
    operands = _operands(kernels)
    heavy = [
        at
        for at, (operation, _, _) in enumerate(kernels)
        if operation.bodies
        or (operation.name in (*PRODUCTS, *KERNELS) and operation.origin.phase is Pass.BACKWARD)
    ]
    needed = set(_after_operands((each for at in heavy for each in operands[at]), operands))
    return [at for at in heavy if at in needed or kernels[at].operation.bodies]


def as_traced(kernels: list[Kernel], outputs: list[Value]) -> list[Kernel]:
    """The best order: products stay as traced, and a fusion waits until one of them needs it.

    What is left, such as a weight's update, runs as soon as it can.
    """
    operands, times = _operands(kernels), [math.inf] * len(kernels)
    for at, (operation, _, is_fusion) in reversed(list(enumerate(kernels))):
        if not is_fusion and operation.origin.phase is not Pass.UPDATE:
            times[at] = at
        for each in operands[at]:
            times[each] = min(times[each], times[at])
    for at in range(len(kernels)):
        if times[at] == math.inf:
            times[at] = max((times[each] for each in operands[at]), default=0)
    return [kernels[at] for at in sorted(range(len(kernels)), key=times.__getitem__)]


def _operands(kernels: list[Kernel]) -> list[list[int]]:
    """For each kernel, the positions of those whose results it reads."""
    place = {value: at for at, kernel in enumerate(kernels) for value in kernel.operation.outputs}
    return [list(dict.fromkeys(place[v] for v in each.reads if v in place)) for each in kernels]


def _after_operands(ends: Iterable[int], operands: list[list[int]]) -> list[int]:
    """List the kernels that `ends` need, depth first, each after all of its operands."""
    seen: set[int] = set()
    done: list[int] = []
    waiting = [(end, False) for end in ends][::-1]
    while waiting:
        at, is_ready = waiting.pop()
        if is_ready:
            done.append(at)
        elif at not in seen:
            seen.add(at)
            waiting += [(at, True), *((each, False) for each in reversed(operands[at]))]
    return done


# How the names start of the operations that can write into their input.
_UPDATES = "scatter", "dynamic_update_slice"


class Moment(NamedTuple):
    """What is in memory while a kernel runs, beside the graph's inputs."""

    arrays: list[Value]
    nbytes: int  # theirs, and the kernel's scratch space
    largest: int  # the bytes of the step's largest array, leaving out live results of loops


class Timeline:
    """Follows what is in memory as a graph's kernels run in some order."""

    def __init__(self, graph: Graph, order: Order, donated: int | None = None) -> None:
        """The first `donated` outputs overwrite inputs, and so take no memory of their own.

        `donated` is None for the body of a loop or a `cond`, whose outputs are counted in the graph
        around it.
        """
        kernels, outputs = fuse(graph)
        self.kernels = kernels = order(kernels, outputs)
        # The order of a loop's outputs, which decides XLA's order within it, cannot be foreseen.
        self._order_in_bodies = gradients_last if order is likely_order else order
        self._born = {v: at for at, each in enumerate(kernels) for v in each.operation.outputs}
        self._dies = self._born | {v: at for at, each in enumerate(kernels) for v in each.reads}
        placed = (
            {*outputs, *_updated_in_outer(kernels)}
            if donated is None
            else _in_place(outputs[:donated])
        )
        self._dies |= dict.fromkeys(outputs[donated:], len(kernels))
        self._bytes = {value: value.nbytes for value in self._born if value not in placed}

    def read_in(self, phase: Pass) -> set[Value]:
        """The arrays that take memory of their own, and are read in this phase."""
        kernels = (each for each in self.kernels if each.operation.origin.phase is phase)
        return {value for kernel in kernels for value in kernel.reads if value in self._bytes}

    def kept_for_backward(self) -> set[Value]:
        """The arrays that are made before the backward pass starts, and are read after that."""
        starts = (
            at
            for at, (operation, _, is_fusion) in enumerate(self.kernels)
            if not is_fusion and operation.origin.phase in (Pass.BACKWARD, Pass.RECOMPUTED)
        )
        start = next(starts, len(self.kernels))
        read = {value for kernel in self.kernels[start:] for value in kernel.reads}
        return {value for value in read if value in self._bytes and self._born[value] < start}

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


def _updated_in_outer(kernels: list[Kernel]) -> list[Value]:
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
