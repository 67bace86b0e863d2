"""Find the calls that are never used, and choose the calls and the operations to show.

A call is *closed* if it is shown as one row. An operation in no closed call is *loose*.
"""

from collections.abc import Iterable, Mapping

from treemod.summary.recording import Recorded
from treemod.tools.wiring.tracing import FlowGraph, FlowPart, Op, reached

Links = dict[Op, list[Op]]  # operations in the order in which they ran, each with its neighbours


def live_ops(graph: FlowGraph) -> set[Op]:
    """The operations that reach an output, some state, a log or an effect."""
    ends = [op for op in graph.ops if op.part in (FlowPart.OUTPUT, FlowPart.STATE)]
    return set(reached([*ends, *graph.effects], lambda op: op.sources))


def dead_calls(graph: FlowGraph, live: set[Op]) -> set[Recorded]:
    """The calls whose outputs reach nothing, and of which no derivative does."""
    derived = _calls_around(live & graph.derivatives)
    return {call for call, ops in graph.results.items() if ops and live.isdisjoint(ops)} - derived


def _calls_around(ops: Iterable[Op]) -> set[Recorded | None]:
    return set(reached({op.call for op in ops}, lambda call: [call.parent] if call else []))


def choose_calls(
    graph: FlowGraph, classes: Mapping[str, type], depth: int
) -> tuple[dict[Recorded | None, Recorded | None], set[Recorded]]:
    """Return for each call the one whose row shows it, and the closed calls."""
    ran = _calls_around(graph.ops)  # any other call was traced and then thrown away
    shown: dict[Recorded | None, Recorded | None] = {None: None}
    levels: dict[Recorded | None, int] = {None: -1}
    opened = set()
    for call in filter(ran.__contains__, graph.calls):
        above = shown[call.parent]
        # The model itself is opened even if its class asks to stay closed.
        asks = above and above.parent and getattr(classes.get(above.path), "closed_in_flow", False)
        if above and (asks or levels[above] == depth or above.path == call.path):
            shown[call] = above
        else:
            shown[call], levels[call] = call, levels[above] + 1
            opened.add(above)
    return shown, {call for call in levels if call and call not in opened}


def readers_in(sources: Links) -> Links:
    """Turn links around."""
    readers: Links = {op: [] for op in sources}
    for op in sources:
        for source in sources[op]:
            readers[source].append(op)
    return readers


def choose_links(
    graph: FlowGraph,
    live: set[Op],
    shown: Mapping[Recorded | None, Recorded | None],
    closed: set[Recorded],
) -> Links:
    """The operations to draw, each with those of its sources that are drawn.

    One is drawn if it comes from an input or a closed call, and leads to something that is shown.
    """
    inside = {op: call for op in graph.ops if (call := shown[op.call]) and call in closed}
    hidden = {call.path for call, row in shown.items() if call and row in closed}
    ports = {op for op in graph.ops if op.part in (FlowPart.INPUT, FlowPart.OUTPUT)}
    ends = ports | {op for op in graph.ops if op.part is FlowPart.STATE and op.owner not in hidden}
    marks = [op for op in graph.ops if op.part is FlowPart.RESULT and shown[op.call] is op.call]
    returned = {op for call, ops in graph.results.items() if shown[call] is call for op in ops}
    starts = [*ends, *marks, *graph.effects, *live.intersection(inside)]
    needed = set(reached(starts, lambda op: op.sources))
    readers = readers_in({op: op.sources for op in graph.ops if op in needed})

    def is_own_state(source: Op, reader: Op) -> bool:
        """Whether a module passes a value, other than its output, only to its own next call."""
        if source not in inside or source in returned or inside[source] is inside.get(reader):
            return False
        later = reached([reader], lambda op: () if op in inside else readers[op])
        path = inside[source].path
        return all(inside[op].path == path if op in inside else op not in ends for op in later)

    kept = {op: [each for each in readers[op] if not is_own_state(op, each)] for op in readers}
    drawn = set(reached(needed & {*inside, *ports}, kept.__getitem__))
    return readers_in({op: kept[op] for op in kept if op in drawn})
