"""Read the time of each label from a compiled program's text and the profiler's events."""

import bisect
import collections
import functools
import math
import re
import statistics
import warnings
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

from treemod.tools.profiling.labels import LABEL

RUN = "treemod run"  # the annotation around each run

_COMPUTATION = re.compile(r"(?:ENTRY )?%([^ ]+) .*\{$")
_INSTRUCTION = re.compile(r" +(?:ROOT )?%([^ ]+) = .*? ([a-z][a-z\-]*)\((.*)")
_NAME = re.compile(r"%([\w.\-]+)")
_CONTROL = "while", "conditional", "call"  # their events span those of the operations inside
_LONG = 32  # the fewest steps of a long loop


class Event(NamedTuple):
    """One run of one operation, in nanoseconds."""

    operation: str
    start: float
    end: float
    device: int = 0
    marker: float = 0  # when a CPU said that it had ended, which may be long after it did
    kernel: str = ""  # on a GPU, one operation may run several, of very different lengths


class Program:
    """The operations of a compiled program, from its text."""

    def __init__(self, text: str) -> None:
        self.control: set[str] = set()
        self._labels: dict[str, int] = {}
        self._readers: dict[str, list[str]] = collections.defaultdict(list)
        self._operands: dict[str, list[str]] = {}
        self._callers: dict[str, str] = {}  # the operation that runs each one, if any
        self.name = text.split(None, 2)[1].rstrip(",")  # from `HloModule name, ...`
        bodies: dict[str, list[str]] = {}
        body: list[str] = []
        for line in text.splitlines():  # whatever a line names has come before it
            if match := _COMPUTATION.match(line):
                body = bodies[match[1]] = []
            elif match := _INSTRUCTION.match(line):
                name, kind, rest = match.groups()
                body.append(name)
                named = _NAME.findall(rest)
                self._operands[name] = [each for each in named if each in self._operands]
                for operand in self._operands[name]:
                    self._readers[operand].append(name)
                inside = [each for called in named for each in bodies.get(called, ())]
                self._callers |= dict.fromkeys(inside, name)
                if kind in _CONTROL:
                    self.control.add(name)
                origin = rest.partition(";")[0]  # `;` joins the names of merged operations
                # XLA names a transpose that it adds after the operand, but the reader needs it.
                is_added = kind != "opt-barrier" and "/optimization_barrier" in origin
                if not is_added and (labels := LABEL.findall(origin)):
                    self._labels[name] = int(labels[-1])
                elif kind == "fusion" and (known := [e for e in inside if e in self._labels]):
                    self._labels[name] = self._labels[known[-1]]

    def label(self, operation: str) -> int | None:
        """An operation that XLA made, such as a copy, belongs to its reader, or to its operand."""
        for links in (self._readers, self._operands):
            near, seen = [operation], {operation}
            for each in near:
                if each in self._labels:
                    return self._labels[each]
                near += (other for other in links.get(each, ()) if other not in seen)
                seen.update(links.get(each, ()))
        return self.label(self._callers[operation]) if operation in self._callers else None

    def successors(self, operation: str, timed: Container[str]) -> Iterator[str]:
        """The operations among `timed` that cannot start until this one has ended."""
        waiting, seen = [operation], set()
        for each in waiting:
            readers = self._readers[each] or self._readers[self._callers.get(each, "")]
            for reader in set(readers) - seen:
                seen.add(reader)
                if reader in timed:
                    yield reader
                else:
                    waiting.append(reader)


def read_runs(data: Any, module: str, on_cpu: bool) -> list[list[Event]]:
    """From a `jax.profiler.ProfileData`, take the events of each run of the program `module`."""
    found: list[tuple[Event, object]] = []
    markers: dict[object, float] = {}
    starts: list[float] = []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "builtin type .* has no __module__")
        for number, plane in enumerate(data.planes):
            runs_it = plane.name.startswith("/host:" if on_cpu else "/device:")
            for event in (event for line in plane.lines for event in line.events):
                stats = dict(event.stats)
                if event.name == RUN:
                    starts.append(event.start_ns)
                elif event.name.startswith("end: ") and "_c" in stats:
                    markers[stats["_c"]] = event.end_ns
                elif runs_it and stats.get("hlo_module") == module and "hlo_op" in stats:
                    device = stats.get("device_ordinal", number)
                    timed = Event(
                        stats["hlo_op"], event.start_ns, event.end_ns, device, 0, event.name
                    )
                    found.append((timed, stats.get("_p")))  # which its marker has as `_c`
    runs: dict[int, list[Event]] = collections.defaultdict(list)
    starts = sorted(starts)[1:]
    for event, key in found:
        runs[bisect.bisect(starts, event.start)].append(event._replace(marker=markers.get(key, 0)))
    return list(runs.values())


def with_true_ends(events: list[Event], program: Program) -> list[Event]:
    """Lengthen the events that cover only a launch, to their marker or their first reader's start.

    A CPU writes the marker after it has run what was waiting for the operation.
    """
    starts: dict[tuple[str, int], list[float]] = collections.defaultdict(list)
    for event in sorted(events, key=lambda event: event.start):
        starts[event.operation, event.device].append(event.start)
    timed = {operation for operation, _ in starts}
    successors = functools.cache(lambda name: [name, *program.successors(name, timed)])

    def next_start(operation: str, event: Event) -> float:
        times = starts[operation, event.device]
        at = bisect.bisect_right(times, event.start)
        return times[at] if at < len(times) else math.inf

    def end(event: Event) -> float:
        if event.marker <= event.end:
            return event.end
        later = (next_start(operation, event) for operation in successors(event.operation))
        return max(event.end, min(event.marker, *later))

    return [event._replace(end=end(event)) for event in events]


def share_time(events: list[Event], control: set[str]) -> list[float]:
    """The time of each event, with each instant shared among those that are running in it.

    An instant in which only `control` operations are running goes to the event that began last.
    """
    totals = [0.0] * len(events)
    changes = [(e.start, False, at) for at, e in enumerate(events)]
    changes += [(e.end, True, at) for at, e in enumerate(events)]
    working: set[int] = set()
    waiting: set[int] = set()
    before, last = 0.0, 0
    for now, is_end, at in sorted(changes):
        for each in (running := working or ({last} if waiting else ())):
            totals[each] += (now - before) / len(running)
        before, group = now, waiting if events[at].operation in control else working
        if is_end:
            group.remove(at)
        else:
            group.add(at)
            last = at
    return totals


def time_by_label(
    runs: list[list[Event]], program: Program, on_cpu: bool
) -> dict[int | None, float]:
    """Each operation counts at its median time, so that a pause in one event counts for nothing.

    Recording an event can take a CPU longer than a step of a loop does. So the time of the quickest
    operation in a long loop, which only counts the steps, is taken off that of every operation.
    """
    times: dict[tuple[str, int, str], list[float]] = collections.defaultdict(list)
    for events in runs:
        shared = share_time(with_true_ends(events, program), program.control)
        for event, time in zip(events, shared, strict=True):
            times[event.operation, event.device, event.kernel].append(time)
    typical = [(key[0], statistics.median(t), len(t) / len(runs)) for key, t in times.items()]
    looped = [
        time for name, time, count in typical if count >= _LONG and name not in program.control
    ]
    cost = min(looped, default=0) if on_cpu else 0
    totals: dict[int | None, float] = collections.defaultdict(float)
    for name, time, count in typical:
        totals[program.label(name)] += count * max(time - cost, time / 20)  # it did take some
    return {label: max(total, 1) for label, total in totals.items()}  # even on a coarse clock
