"""Turn a graph of operations into rows of plain data: one for each call, and few for the rest."""

import collections
import itertools
import os
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from treemod.core.jaxprs import nested_in
from treemod.core.wording import printable
from treemod.summary.recording import Recorded
from treemod.summary.rows import ROOT
from treemod.summary.values import value_text
from treemod.tools.wiring.tracing import FlowPart, FlowTrace, Op, reached

NEVER_USED = "never used"


class FlowRow(NamedTuple):
    """One row of a flow."""

    part: FlowPart
    depth: int  # how many blocks it is in
    label: str
    path: str = ""  # of a module or a block
    type: str = ""
    output: str = ""
    sources: tuple[int, ...] = ()  # the positions of the rows that it reads
    size: int = 1  # the number of rows that it spans, with those beneath it
    times: int = 1
    note: str = ""
    warning: str = ""  # that it is never used, or that a module hidden in it is
    insides: int = 0  # a number that closed modules share if they are wired alike


class RowMaker:
    """Makes the rows of one trace, and finds the modules that are never used.

    A call is *closed* if it is shown as one row. An operation in no closed call is *loose*.
    """

    def __init__(self, traced: FlowTrace, classes: Mapping[str, type], depth: int) -> None:
        self.traced, self.classes = traced, classes
        self.closed: set[Recorded] = set()
        self.shown: dict[Recorded | None, Recorded | None] = {None: None}  # whose row has a call
        self._choose_calls(depth)
        ends = [op for op in traced.ops if op.part in (FlowPart.OUTPUT, FlowPart.STATE)]
        self.live = reached([*ends, *traced.effects], lambda op: op.sources)
        self.dead = self._dead_calls()
        self.hidden_dead: dict[Recorded | None, list[Recorded]] = collections.defaultdict(list)
        for call in traced.calls:
            shown = self.shown.get(call)
            if call in self.dead and shown and shown.path != call.path and shown not in self.dead:
                self.hidden_dead[shown].append(call)
        self.sources = self._links()

    def _choose_calls(self, depth: int) -> None:
        """Choose the calls to show. One with no operation was traced and then thrown away."""
        ran = {op.call for op in self.traced.ops}
        for call in reversed(self.traced.calls):
            if call in ran:
                ran.add(call.parent)
        levels: dict[Recorded | None, int] = {None: -1}
        opened = set()
        for call in filter(ran.__contains__, self.traced.calls):
            above = self.shown[call.parent]
            if above and (above in self.closed or above.path == call.path):
                self.shown[call] = above
                continue
            self.shown[call], levels[call] = call, levels[above] + 1
            opened.add(above)
            stays_closed = above and getattr(self.classes.get(call.path), "closed_in_flow", False)
            if stays_closed or levels[call] == depth:
                self.closed.add(call)
        self.closed |= {call for call in levels if call and call not in opened}

    def _dead_calls(self) -> set[Recorded]:
        """The calls whose outputs reach nothing, and of which no derivative does."""
        derived = {op.call for op in self.live & self.traced.derivatives}
        for call in reversed(self.traced.calls):
            if call in derived:
                derived.add(call.parent)
        results = self.traced.results.items()
        return {call for call, ops in results if call not in derived and self.live.isdisjoint(ops)}

    def unused(self) -> list[str]:
        """The paths of the modules of which every call is dead, in the order of their calls."""
        calls = [call for call in self.traced.calls if call in self.shown]
        used = {call.path for call in self.traced.results if call not in self.dead}
        hidden = set(itertools.chain(*self.hidden_dead.values()))
        listed = (c for c in calls if c in self.dead and (self.shown[c] is c or c in hidden))
        return list(dict.fromkeys(call.path or ROOT for call in listed if call.path not in used))

    def _closed_around(self, op: Op) -> Recorded | None:
        call = self.shown[op.call]
        return call if call in self.closed else None

    def _links(self) -> dict[Op, list[Op]]:
        """The operations to draw, in order, each with those of its sources that are drawn.

        One is drawn if it comes from an input or a module, and leads to something that is shown.
        """
        ops, results, around = self.traced.ops, self.traced.results, self._closed_around
        closed_paths = {c.path for c, row in self.shown.items() if c and row in self.closed}
        ends = {op for op in ops if op.part in (FlowPart.INPUT, FlowPart.OUTPUT)}
        ends |= {op for op, owner in self.traced.owners.items() if owner not in closed_paths}
        returned = {op for call in results if self.shown[call] is call for op in results[call]}
        starts = [*ends, *returned, *self.traced.effects, *filter(around, self.live)]
        needed = reached(starts, lambda op: op.sources)
        readers: dict[Op, list[Op]] = {op: [] for op in ops if op in needed}
        for op in readers:
            for source in op.sources:
                readers[source].append(op)

        def is_own_state(source: Op, reader: Op) -> bool:
            """Whether a module passes a value, other than its output, only to its own next call."""
            call = around(source)
            if call is None or call is around(reader) or source in returned:
                return False
            later = reached([reader], lambda op: () if around(op) else readers[op])
            callers = {each.path for each in map(around, later) if each}
            return callers <= {call.path} and ends.isdisjoint(later)

        cut = {(s, op) for op in readers for s in op.sources if is_own_state(s, op)}
        origins = (
            op for op in readers if around(op) or op.part in (FlowPart.INPUT, FlowPart.OUTPUT)
        )
        drawn = reached(origins, lambda s: (op for op in readers[s] if (s, op) not in cut))
        return {
            op: [s for s in op.sources if s in drawn and (s, op) not in cut]
            for op in readers
            if op in drawn
        }

    def _row_keys(self) -> dict[Op, Op | Recorded]:
        """For each operation, what has its row: a closed call, or a loose operation.

        A loose operation joins the row that is its only reader, unless that would hold several
        lanes open past a module. The result of an open call is in the row of its source.
        """
        keys: dict[Op, Op | Recorded] = {}
        modules_before: dict[Op, int] = {}
        readers: dict[Op, list[Op]] = collections.defaultdict(list)
        count = 0
        for op, sources in self.sources.items():
            if call := self._closed_around(op):
                keys[op], count = call, count + 1
            modules_before[op] = count
            for source in sources:
                readers[source].append(op)
        for op in reversed([op for op in self.sources if op not in keys]):
            keys[op] = op
            row, *others = {keys.get(reader) for reader in readers[op]} or [None]
            if others or not isinstance(row, Op) or not (op.part is row.part is FlowPart.WORK):
                continue
            is_near = len(self.sources[op]) == 1 or modules_before[op] == modules_before[row]
            if is_near and self.shown[op.call] is self.shown[row.call]:
                keys[op] = row
        for op, sources in self.sources.items():
            if op.part is FlowPart.RESULT and keys[op] is op:
                keys[op] = keys[sources[0]]
        return keys

    def rows(self) -> list[FlowRow]:
        """The rows in the order of their first operations, with each block's beneath it."""
        keys, members = self._row_keys(), collections.defaultdict(list)
        beneath: dict[Recorded | None, dict[Op | Recorded, None]] = collections.defaultdict(dict)
        states: dict[Op | Recorded, list[Op]] = collections.defaultdict(list)
        for op in self.sources:
            members[keys[op]].append(op)
            item, above = self._closed_around(op) or op, self.shown[op.call]
            if op.part is FlowPart.STATE:  # it is shown right after the row that made it
                states[keys[self.sources[op][0]]].append(op)
            elif keys[op] is item:
                above = self.shown[item.parent] if isinstance(item, Recorded) else above
                while item not in beneath[above]:  # enter it, and any new blocks around it
                    beneath[above][item] = None
                    if above:
                        item, above = above, self.shown[above.parent]
        rows: list[FlowRow] = []
        places: dict[Op | Recorded, int] = {}
        numbers: dict[Hashable, int] = {}

        def add(item: Op | Recorded, depth: int, above: str) -> None:
            if isinstance(item, Recorded) and item not in self.closed and item.parent is None:
                for each in beneath[item]:  # the model itself needs no row
                    add(each, depth, above)
                return
            place = places[item] = len(rows)
            if isinstance(item, Op):
                rows.append(self._loose_row(item, members[item], depth, above))
            elif item in self.closed:
                insides = numbers.setdefault(self._insides(members[item]), len(numbers))
                rows.append(self._call_row(item, depth, above)._replace(insides=insides))
            else:
                rows.append(self._call_row(item, depth, above))
                for each in beneath[item]:
                    add(each, depth + 1, item.path)
                rows[place] = rows[place]._replace(part=FlowPart.BLOCK, size=len(rows) - place)
            for each in states[item]:
                add(each, depth, above)

        for item in beneath[None]:
            add(item, 0, "")
        for item, place in places.items():
            read = {places[keys[s]] for op in members[item] for s in self.sources[op]} - {place}
            rows[place] = rows[place]._replace(sources=tuple(sorted(read)))
        return rows

    def _insides(self, ops: list[Op]) -> Hashable:
        """A value that is equal for closed calls whose operations are wired alike."""
        at = {op: number for number, op in enumerate(ops)}
        return tuple(
            (op.equation and _primitive_name(op.equation), *map(at.get, self.sources[op]))
            for op in filter(self._closed_around, ops)
        )

    def _call_row(self, call: Recorded, depth: int, above: str) -> FlowRow:
        method = "" if call.method in ("__call__", None) else f".{call.method}"
        label = printable(_from(above, call.path or ROOT) + method)
        type_name = printable(getattr(self.classes.get(call.path), "__name__", ""))
        output = call.output.texts[0] if call.output else ""
        row = FlowRow(FlowPart.MODULE, depth, label, call.path or ROOT, type_name, output)
        if (outer := self.shown[call.parent]) and outer.repeats not in (0, call.repeats):
            how = "in turn" if call.side_by_side == outer.side_by_side else "side by side"
            row = row._replace(times=call.repeats // outer.repeats, note=how)
        if hidden := self.hidden_dead.get(call):
            more = " and more" if len(hidden) > 1 else ""
            name = printable(_from(call.path, hidden[0].path))
            return row._replace(warning=f"{NEVER_USED}: {name}{more}")
        return row._replace(warning=NEVER_USED if call in self.dead else "")

    def _loose_row(self, op: Op, joined: list[Op], depth: int, above: str) -> FlowRow:
        output = "" if op.value is None else value_text(op.value)
        row = FlowRow(op.part, depth, op.part.name.lower(), output=output)
        if op.part is FlowPart.WORK:
            return row._replace(
                label=_label([each for each in joined if each.part is FlowPart.WORK])
            )
        if op.part is FlowPart.STATE:
            return row._replace(label=printable(_from(above, op.name)), type=printable(op.detail))
        is_only = sum(each.part is op.part for each in self.sources) == 1 if op.name else True
        name = "" if is_only else printable(op.name if op.name[0] in "[." else f" {op.name}")
        warning = NEVER_USED if op.part is FlowPart.INPUT and op not in self.live else ""
        return row._replace(label=row.label + name, note=op.detail, warning=warning)


def _from(above: str, path: str) -> str:
    return path.removeprefix(f"{above}.")


# Naming loose operations as the user wrote them: `gelu`, and not its eight primitives.

_JAX = os.path.dirname(jax.__file__) + os.sep
_FUNCTIONS = {n for home in (jnp, jax.nn, jax.image, jax.random) for n in dir(home) if n[0] != "_"}
_SHORT = {"add": "+", "sub": "-", "mul": "*", "div": "/", "dot_general": "matmul"}
_SHORT |= {"concatenate": "concat", "convert_element_type": "astype", "power": "**"}
_SHORT |= dict.fromkeys(["slice", "dynamic_slice", "gather"], "index")
_MINOR = {"broadcast_in_dim", "astype", "asarray", "reshape", "squeeze", "copy", "stop_gradient"}
_LONGEST_LABEL = 24


def _label(ops: list[Op]) -> str:
    names = list(dict.fromkeys(_SHORT.get(name, name) for name in map(_name, ops)))
    names = [name for name in names if name not in _MINOR] or names
    for count in range(len(names), 1, -1):
        text = ", ".join(names if count == len(names) else ["...", *names[-count:]])
        if len(text) <= _LONGEST_LABEL:
            return text
    return names[-1] if len(names) == 1 else f"..., {names[-1]}"


def _name(op: Op) -> str:
    """The function of JAX's that was called to make an operation, or else its primitive."""
    if op.equation is None:  # a ref that the model closes over
        return "ref"
    traceback = op.equation.source_info.traceback
    codes = traceback.raw_frames()[0] if traceback else []
    in_jax = itertools.takewhile(lambda code: code.co_filename.startswith(_JAX), codes)
    public = [code.co_name for code in in_jax if code.co_qualname in _FUNCTIONS]
    return public[-1] if public else printable(_primitive_name(op.equation))


def _primitive_name(equation: JaxprEqn) -> str:
    """The name of a primitive, or that of the function that it runs."""
    name, jaxprs, _ = nested_in(equation)
    if jaxprs and name in ("jit", "custom_jvp_call", "custom_vjp_call"):
        return (equation.params.get("name") or jaxprs[0].debug_info.func_name).lstrip("_")
    return name
