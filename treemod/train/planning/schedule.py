"""Put kernels in the order in which a compiler that saves memory would run them."""

import math

from treemod.train.planning.fusion import Kernel
from treemod.train.planning.graph import Operation, Value
from treemod.train.planning.origins import Phase


def in_order(kernels: list[Kernel], is_body: bool) -> list[Kernel]:
    latest = _latest(kernels, is_body)
    times = _times(kernels, latest)
    # The products that make a shared weight's gradient all wait until they are added up.
    read_at: dict[Value, float] = {}
    for operation, reads, _ in kernels:
        read_at |= {value: min(read_at.get(value, math.inf), times[operation]) for value in reads}
    for index, kernel in enumerate(kernels):
        needed = (read_at[value] for value in kernel.operation.outputs if value in read_at)
        latest[index] = max(latest[index], min(needed, default=0))
    times = _times(kernels, latest)
    return sorted(kernels, key=lambda kernel: times[kernel.operation])


def _times(kernels: list[Kernel], latest: list[float]) -> dict[Operation, float]:
    """Products keep their order, and a fusion waits until one of them needs it.

    What is left, such as a weight's update, runs as soon as it can.
    """
    made_by = {value: kernel.operation for kernel in kernels for value in kernel.operation.outputs}
    times: dict[Operation, float] = {}
    for index, (operation, reads, is_fusion) in reversed(list(enumerate(kernels))):
        if not is_fusion and operation.origin.phase is not Phase.UPDATE:
            times[operation] = index if operation in times else latest[index]
        if operation in times:
            for source in (made_by[value] for value in reads if value in made_by):
                times[source] = min(times.get(source, math.inf), times[operation])
    for operation, reads, _ in kernels:
        if operation not in times:
            times[operation] = max((times[made_by[v]] for v in reads if v in made_by), default=0)
    return times


def _latest(kernels: list[Kernel], is_body: bool) -> list[float]:
    """When each kernel runs if no other product waits for it. XLA leaves those until late.

    The loss's own value comes after the backward pass. In a block that is recomputed or is a
    loop's body, the weights' gradients come at the end of the block.
    """
    phases = [kernel.operation.origin.phase for kernel in kernels]
    latest: list[float] = list(range(len(kernels)))
    has_backward = Phase.BACKWARD in phases
    blocks: list[list[int]] = [[]] if is_body else []  # the backward kernels of each
    for index, phase in enumerate(phases):
        if phase is Phase.RECOMPUTED and (not blocks or blocks[-1]):
            blocks.append([])
        elif phase is Phase.BACKWARD and blocks:
            blocks[-1].append(index)
        elif phase is Phase.FORWARD and has_backward:
            latest[index] = len(kernels)
    for block in blocks:
        for index in block:
            latest[index] = block[-1]
    return latest
