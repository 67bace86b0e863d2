"""Read the time of each label from a compiled program's text and the profiler's events."""

import collections
import re
import statistics
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from treemod.tools.profiling.labels import LABEL

RUN = "treemod run"  # the annotation around each run

_COMPUTATION = re.compile(r"(?:ENTRY )?%([^ ]+) .*\{$")
_INSTRUCTION = re.compile(r" +(?:ROOT )?%([^ ]+) = .*? ([a-z][a-z\-]*)\((.*)")
_NAME = re.compile(r"%([\w.\-]+)")
_CONTROL = "while", "conditional", "call"  # their events span those of the operations inside
_COLLECTIVES = "all-", "collective-", "reduce-scatter"  # theirs include waiting for other devices
_STATS = frozenset(["hlo_module", "hlo_op", "device_ordinal", "_p", "_c"])
_LONG = 32  # the fewest steps of a long loop
_LONGEST_RECORDING = 2000  # of one event, in nanoseconds
_DISTURBED = 1.25  # times the quickest run


class Event(NamedTuple):
    """One run of one operation, in nanoseconds."""

    operation: str
    start: float
    end: float
    device: int = 0
    kernel: str = ""  # on a GPU, one operation may run several, of very different lengths
    tasks: Sequence[tuple[float, float]] = ()  # when a CPU's other threads worked for it

    @property
    def spans(self) -> list[tuple[float, float]]:
        return [(self.start, self.end), *self.tasks]


class Program:
    """The operations of a compiled program, from its text."""

    def __init__(self, text: str) -> None:
        self.control: set[str] = set()
        self.collectives: set[str] = set()
        self._labels: dict[str, int] = {}
        self._readers: dict[str, list[str]] = collections.defaultdict(list)
        self._operands: dict[str, list[str]] = {}
        self.callers: dict[str, str] = {}  # the operation that runs each one, if any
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
                self.callers |= dict.fromkeys(inside, name)
                if kind in _CONTROL:
                    self.control.add(name)
                elif kind.startswith(_COLLECTIVES):
                    self.collectives.add(name)
                origin = rest.partition(";")[0]  # `;` joins the names of merged operations
                # XLA names a transpose that it adds after the operand, but the reader needs it.
                is_added = kind != "opt-barrier" and "/optimization_barrier" in origin
                if not is_added and (labels := LABEL.findall(origin)):
                    self._labels[name] = int(labels[-1])
                elif kind == "fusion" and (known := [e for e in inside if e in self._labels]):
                    self._labels[name] = self._labels[known[-1]]

    def label(self, operation: str) -> int | None:
        """None if it has none, or is a collective that XLA has merged for several modules."""
        operands = self._operands[operation] if operation in self.collectives else ()
        return None if len({*map(self._nearest, operands)}) > 1 else self._nearest(operation)

    def _nearest(self, operation: str) -> int | None:
        """An operation that XLA made, such as a copy, belongs to its reader, or to its operand."""
        for links in (self._readers, self._operands):
            near, seen = [operation], {operation}
            for each in near:
                if each in self._labels:
                    return self._labels[each]
                near += (other for other in links.get(each, ()) if other not in seen)
                seen.update(links.get(each, ()))
        return self._nearest(self.callers[operation]) if operation in self.callers else None


class _TraceEntry(NamedTuple):
    """Anything that the profiler recorded."""

    start: float
    end: float
    name: str
    stats: dict[str, Any]  # `_c` has the `_p` of the entry that caused this one
    plane: int
    thread: int


def _entries(data: Any) -> Iterator[_TraceEntry]:
    for number, plane in enumerate(data.planes):
        for thread, line in enumerate(plane.lines):
            for e in line.events:
                stats = {sys.intern(key): value for key, value in e.stats if key in _STATS}
                yield _TraceEntry(e.start_ns, e.end_ns, e.name, stats, number, thread)


class _ThreadPool:
    """Finds when a CPU's threads worked for each operation, whose own event may be just a launch.

    A task belongs to the operation that queued it, or whose task did. It counts until its thread
    goes on to any operation, or until a marker says that its own has ended.
    """

    def __init__(self) -> None:
        # Operations are known by their `_p`.
        self.tasks: dict[object, list[tuple[float, float]]] = collections.defaultdict(list)
        self._ends: dict[object, float] = {}
        self._owners: dict[object, object] = {}  # of the queued tasks
        self._running: dict[int, tuple[object, float]] = {}  # each thread's task: owner and start
        self._latest: dict[int, _TraceEntry] = {}  # each thread's last operation

    def note(self, entry: _TraceEntry) -> None:
        """Take the entries in the order of their starts."""
        now, thread, stats = entry.start, entry.thread, entry.stats
        if entry.name.startswith("end: "):
            self._ends[stats.get("_c")] = now
        elif "hlo_op" in stats:
            self._stop(thread, now)
            self._latest[thread] = entry
        elif entry.name == "ThreadpoolListener::StopRegion":
            self._stop(thread, now)
        elif entry.name == "ThreadpoolListener::StartRegion" and stats["_c"] in self._owners:
            self._running[thread] = self._owners.pop(stats["_c"]), now
        elif entry.name == "ThreadpoolListener::Record":
            if thread in self._running:
                self._owners[stats["_p"]] = self._running[thread][0]
            elif thread in self._latest and now <= self._latest[thread].end:
                self._owners[stats["_p"]] = self._latest[thread].stats.get("_p")

    def _stop(self, thread: int, now: float) -> None:
        owner, start = self._running.pop(thread, (None, now))
        if start < (end := self._ends.get(owner, now)) and owner is not None:
            self.tasks[owner].append((start, end))


def read_runs(data: Any, module: str, on_cpu: bool) -> list[list[Event]]:
    """From a `jax.profiler.ProfileData`, take the events of each run of the program `module`."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "builtin type .* has no __module__")
        runs_it = [p.name.startswith("/host:" if on_cpu else "/device:") for p in data.planes]
        entries = sorted(_entries(data), key=lambda entry: entry.start)
    pool, runs = _ThreadPool(), list[list[Event]]()
    for entry in entries if on_cpu else ():
        pool.note(entry)
    for start, end, name, stats, plane, _ in entries:
        if name == RUN:
            runs.append([])
        elif runs and runs_it[plane] and stats.get("hlo_module") == module and "hlo_op" in stats:
            device, tasks = stats.get("device_ordinal", plane), pool.tasks.get(stats.get("_p"), ())
            runs[-1].append(Event(stats["hlo_op"], start, end, device, name, tasks))
    return list(filter(None, runs))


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
