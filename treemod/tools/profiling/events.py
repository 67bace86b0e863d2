"""Read when each operation ran from what JAX's profiler recorded."""

import collections
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

RUN = "treemod run"  # the annotation around each run

_STATS = frozenset(["hlo_module", "hlo_op", "device_ordinal", "_p", "_c"])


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
