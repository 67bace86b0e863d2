"""Put kernels in order: as XLA's CPU compiler does to save memory, or as they were traced."""

import collections
import math
from collections.abc import Callable, Iterable
from typing import TypeAlias

from treemod.train.planning.cudnn import KERNELS
from treemod.train.planning.fusion import Kernel
from treemod.train.planning.graph import PRODUCTS, Value
from treemod.train.planning.origins import Phase

# Given a graph's kernels and its outputs, the kernels in the order in which they run.
Order: TypeAlias = Callable[[list[Kernel], list[Value]], list[Kernel]]


def depth_first(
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


def likely(kernels: list[Kernel], outputs: list[Value]) -> list[Kernel]:
    """XLA's order, but a recomputed block ends with its weights' gradients, as it is meant to."""
    blocks, count, last = [], 0, Phase.BACKWARD
    for phase in (kernel.operation.origin.phase for kernel in kernels):
        count += phase is Phase.RECOMPUTED and last is Phase.BACKWARD
        last = phase if phase in (Phase.RECOMPUTED, Phase.BACKWARD) else last
        blocks.append(count)
    backward = [
        at
        for at, (operation, _, is_fusion) in enumerate(kernels)
        if not is_fusion and operation.origin.phase is Phase.BACKWARD
    ]
    first = sorted([*_onward(kernels), *backward], key=blocks.__getitem__) if count else []
    return depth_first(kernels, outputs, first)


def gradients_last(kernels: list[Kernel], outputs: list[Value]) -> list[Kernel]:
    """The worst that XLA's order comes to: every weight's gradient waits as long as it can."""
    return depth_first(kernels, outputs, _onward(kernels))


def _onward(kernels: list[Kernel]) -> list[int]:
    """The positions of the loops, and of the backward products that others need."""
    operands = _operands(kernels)
    heavy = [
        at
        for at, (operation, _, _) in enumerate(kernels)
        if operation.bodies
        or (operation.name in (*PRODUCTS, *KERNELS) and operation.origin.phase is Phase.BACKWARD)
    ]
    needed = set(_after_operands((each for at in heavy for each in operands[at]), operands))
    return [at for at in heavy if at in needed or kernels[at].operation.bodies]


def as_traced(kernels: list[Kernel], outputs: list[Value]) -> list[Kernel]:
    """Products keep their order, and a fusion waits until one of them needs it.

    What is left, such as a weight's update, runs as soon as it can.
    """
    operands, times = _operands(kernels), [math.inf] * len(kernels)
    for at, (operation, _, is_fusion) in reversed(list(enumerate(kernels))):
        if not is_fusion and operation.origin.phase is not Phase.UPDATE:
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
    """A walk in depth from each of `ends`, which lists a kernel when its operands are done."""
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
