"""Search for the largest batch that fits."""

import math

from treemod.train.planning.estimate import Estimate, estimate
from treemod.train.planning.step import Step


def estimate_for_batch(step: Step, size: int) -> Estimate:
    try:
        return estimate(step.with_batch(size))
    except Exception as error:
        error.add_note(f"That was while planning for a batch of {size}.")
        raise


def largest_batch(step: Step, known: Estimate, memory: int) -> int:
    """The peak is nearly linear in the batch, so each try is on the line through the last two."""
    assert step.batch is not None
    unit = step.batch.parts  # sizes are counted in these
    fits, fails = 0, math.inf
    before = 0, known.parts.optimizer_state
    count, need = max(step.batch.size // unit, 1), known.bounds[1]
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
