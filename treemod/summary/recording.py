"""The hook that records a model's calls."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, Self

from treemod.core.storage import flags_of
from treemod.core.tracing import trace_state
from treemod.run.scope import Call, Passes, current_scope, retire_traces
from treemod.summary.values import Described, described
from treemod.transforms.through import Collector

_numbers = itertools.count()


@dataclasses.dataclass(eq=False, slots=True)
class Recorded:
    """One call of one module."""

    path: str
    scope: str  # a name that marks this call's equations in a jaxpr's name stacks
    parent: "Recorded | None"
    inputs: Described
    repeats: int  # how often this one traced call runs, such as `n` times under `nn.Scan`
    side_by_side: int  # the factor of that which no loop in the jaxpr shows, as under `tm.vmap`
    output: Described | None = None  # None until it returns


class Recorder(Collector):
    """Records every call, and collects `probe(inputs, output)` from those that it can."""

    def __init__(self, tag: object, probe: Callable[[Any, Any], Any] | None = None) -> None:
        super().__init__()
        self.tag = tag  # it sees the modules that are tagged for this
        self.repeats = self.side_by_side = 1
        self.calls: list[Recorded] = []
        self.transformed: list[Recorded] = []  # those made directly in the user's own transforms
        self._probe = probe
        # The call around the innermost transform that this recorder came through, and its trace.
        self._entry: tuple[Recorded | None, object] = None, self.trace

    def sees(self, call: Call) -> bool:
        tag = flags_of(call.module).tag
        return tag is not None and tag.run == self.tag

    def _caller(self, call: Call | None) -> tuple[Recorded | None, object]:
        """The innermost recorded call at or around `call`, and the trace that it is running in."""
        for outer in call.and_callers() if call else ():
            if (recorded := outer.notes.get(self.tag)) is not None:
                return self._entry if recorded is self._entry[0] else (recorded, outer.trace)
        return self._entry

    def enter(self, call: Call) -> None:
        if not self.sees(call):
            return
        call.label, inputs = f"call#{next(_numbers)}", described(call.args, call.kwargs)
        caller = self._caller(call.parent)[0]
        times = self.repeats, self.side_by_side
        self.calls.append(Recorded(call.path, call.label, caller, inputs, *times))
        call.notes[self.tag] = self.calls[-1]

    def exit(self, call: Call, output: Any) -> Any:
        if not self.sees(call):
            return output
        recorded = call.notes[self.tag]
        recorded.output = described((output,), {})
        if self._probe is not None and self.can_collect():
            self.values.append((recorded, self._probe((call.args, call.kwargs), output)))
        if call.trace != self._caller(call.parent)[1]:
            self.transformed.append(recorded)
            retire_traces()  # or the next such call might run no Python, and go unrecorded
        return output

    def through(self, passes: Passes) -> Callable[[Any], Self]:
        inside, count = super().through(passes), len(self.calls)
        caller, trace = self._caller(current_scope().call)
        is_direct = trace == trace_state()  # else a transform of the user's lies between

        def afresh(index: Any) -> Self:
            del self.calls[count:]  # a loop may trace its body again, and only the last one counts
            inner = inside(index)
            inner.repeats *= passes.times
            inner.side_by_side *= 1 if passes.is_loop else passes.times
            inner._entry = caller, trace_state() if is_direct else None
            return inner

        return afresh
