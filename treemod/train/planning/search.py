"""Search for the largest batch that fits."""

import contextlib
import math

from treemod.train.planning.estimate import Estimate, estimate
from treemod.train.planning.step import Step


def estimate_for_batch(step: Step, size: int) -> Estimate:
    try:
        return estimate(step.with_batch(size))
    except Exception as error:
        error.add_note(f"That was while planning for a batch of {size}, which the step must take.")
        raise


def largest_batch(step: Step, known: Estimate, memory: int) -> int:
    """If the step refuses some sizes, as one with microbatches does, it tries coarser multiples."""
    assert step.batch is not None
    size, parts = step.batch.size, step.batch.parts
    *finer, coarsest = [unit for unit in range(parts, size + 1, parts) if size % unit == 0]
    for unit in finer:
        with contextlib.suppress(Exception):
            return _largest_multiple(step, unit, known, memory)
    return _largest_multiple(step, coarsest, known, memory)


def _largest_multiple(step: Step, unit: int, known: Estimate, memory: int) -> int:
    """The peak is nearly linear in the batch, so each try is on the line through the last two."""
    assert step.batch is not None
    fits, fails = 0, math.inf
    before = 0, known.parts.optimizer_state
    count, need = step.batch.size // unit, known.bounds[1]
    while True:
        fits, fails = (count, fails) if need <= memory else (fits, count)
        if fails - fits == 1:
            return fits * unit
        slope = (need - before[1]) / (count - before[0])
        guess = count + (memory - need) / slope if slope > 0 else math.inf
        if not fits <= guess <= fails:
            guess = (fits + fails) / 2
        before = count, need
        count = max(fits + 1, int(min(guess, fails - 1, 64 * count)))
        need = estimate_for_batch(step, count * unit).bounds[1]
