"""Share the time of a program's runs among its labels."""

import collections
import statistics

from treemod.tools.profiling.events import Event
from treemod.tools.profiling.program import Program

_LONG = 32  # the fewest steps of a long loop
_LONGEST_RECORDING = 2000  # of one event, in nanoseconds
_DISTURBED = 1.25  # times the quickest run


def share_time(events: list[Event], program: Program) -> list[float]:
    """The time of each event, with each instant shared among the spans that are open in it.

    Collectives get only the instants in which nothing is computed. An instant in which only
    control operations are running goes to the event that began last.
    """
    totals = [0.0] * len(events)
    spans = [(at, *span) for at, event in enumerate(events) for span in event.spans]
    changes = [(start, False, at) for at, start, _ in spans]
    changes += [(end, True, at) for at, _, end in spans]
    working, exchanging, control = list[int](), list[int](), list[int]()
    groups = dict.fromkeys(program.control, control)
    groups |= dict.fromkeys(program.collectives, exchanging)
    before, last = 0.0, 0
    for now, is_end, at in sorted(changes):
        for each in (running := working or exchanging or ([last] if control else [])):
            totals[each] += (now - before) / len(running)
        before, group = now, groups.get(events[at].operation, working)
        if is_end:
            group.remove(at)
        else:
            group.append(at)
            last = at
    return totals


def _undisturbed(runs: list[list[Event]]) -> list[list[Event]]:
    """The whole runs that took about as long as the quickest. Page faults can slow most of them."""
    most = max(map(len, runs))
    runs = [run for run in runs if len(run) == most]
    lengths = [max(end for e in run for _, end in e.spans) - run[0].start for run in runs]
    longest = _DISTURBED * min(lengths)
    return [run for run, length in zip(runs, lengths, strict=True) if length <= longest]


def time_by_label(
    runs: list[list[Event]], program: Program, on_cpu: bool
) -> dict[int | None, float]:
    """Each operation counts at its median time, so that a pause in one event counts for nothing.

    Recording an event can take a CPU longer than a step of a loop does. So the time of the quickest
    operation in a long loop, which only counts the steps, is taken off that of each one there.
    """
    times: dict[tuple[str, int, str], list[float]] = collections.defaultdict(list)
    runs = _undisturbed(runs)
    for events in runs:
        for event, time in zip(events, share_time(events, program), strict=True):
            times[event.operation, event.device, event.kernel].append(time)
    typical = [(key[0], statistics.median(t), len(t) / len(runs)) for key, t in times.items()]
    costs: dict[str | None, float] = {}  # by loop
    for name, time, count in typical if on_cpu else ():
        if count >= _LONG and name not in program.control and name not in program.collectives:
            loop = program.callers.get(name)
            costs[loop] = min(time, costs.get(loop, _LONGEST_RECORDING))
    totals: dict[int | None, float] = collections.defaultdict(float)
    for name, time, count in typical:
        cost = costs.get(program.callers.get(name), 0)
        totals[program.label(name)] += count * max(time - cost, time / 20)  # it did take some
    return {label: max(total, 1) for label, total in totals.items()}  # even on a coarse clock
