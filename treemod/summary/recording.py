"""Run a private copy of a model, abstractly or for real, and record its calls.

Every tool that shows a model's calls gets them here. Describe the call with a `Forward`, and give
it to `trace_calls` or `run_for_real`. A tool that traces more than the forward pass, as `plan`
does, makes a `Recorder` and calls `dry_run` itself.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Container, Hashable
from typing import Any, NamedTuple, Self, TypeVar

import jax
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

from treemod.core import MISSING
from treemod.core.arrays import ARRAYS, is_tracer
from treemod.core.jaxprs import names_of, walk_equations
from treemod.core.paths import Role, Site, rebuild, walk
from treemod.core.spec import Tag
from treemod.core.storage import Node, flags_of
from treemod.core.tracing import trace_state
from treemod.edit.leaves import clone_with_flags
from treemod.init.steps import init
from treemod.placement.autocast import UNCHANGED, precision_of
from treemod.placement.meta import split_arrays
from treemod.run.arguments import Inputs, note_unpacking
from treemod.run.keys import KeySource, Seed
from treemod.run.runs import DryRun
from treemod.run.scope import Call, Passes, current_scope, invalidate_traces, within
from treemod.summary.values import Described, arrays_in, describe, with_arrays_as
from treemod.transforms.through import Collector

_numbers = itertools.count()


@dataclasses.dataclass(eq=False, slots=True)
class Recorded:
    """One call of one module."""

    path: str
    method: str | None  # None for a function that was given as `call_method`
    scope: str  # a name that marks this call's equations in a jaxpr's name stacks
    parent: "Recorded | None"
    inputs: Described
    repeats: int  # how often this one traced call runs, such as `n` times under `nn.Scan`
    side_by_side: int  # the part of `repeats` that comes from `tm.vmap` or a `Stack`, not a loop
    output: Described | None = None  # None until it returns


class Recorder(Collector):
    """A hook that records every call, and collects `probe(inputs, output)` where it can."""

    def __init__(self, tag: object, probe: Callable[[Any, Any], Any] | None = None) -> None:
        super().__init__()
        self.tag = tag  # only the calls of modules with this tag are recorded
        self.repeats = self.side_by_side = 1
        self.calls: list[Recorded] = []
        self.transformed: list[Recorded] = []  # calls made directly inside one of JAX's transforms
        self.unprobed: list[Recorded] = []  # calls whose values could not leave such a transform
        self._probe = probe
        # Inside a treemod transform: the call that began the transform, and the trace of its body.
        self._entry: tuple[Recorded | None, object] = None, self.trace

    def sees(self, call: Call) -> bool:
        tag = flags_of(call.module).tag
        return tag is not None and tag.run == self.tag

    def _caller(self, call: Call | None) -> tuple[Recorded | None, object]:
        """Find the innermost recorded call at or around `call`, and the trace that it runs in."""
        for outer in call.and_callers() if call else ():
            if (recorded := outer.notes.get(self.tag)) is not None:
                return self._entry if recorded is self._entry[0] else (recorded, outer.trace)
        return self._entry

    def enter(self, call: Call) -> None:
        if not self.sees(call):
            return
        call.label, inputs = f"call#{next(_numbers)}", describe(call.args, call.kwargs)
        caller = self._caller(call.parent)[0]
        times = self.repeats, self.side_by_side
        self.calls.append(Recorded(call.path, call.name, call.label, caller, inputs, *times))
        call.notes[self.tag] = self.calls[-1]

    def exit(self, call: Call, output: Any) -> Any:
        if not self.sees(call):
            return output
        recorded = call.notes[self.tag]
        recorded.output = describe((output,), {})
        if self._probe is not None and self.can_collect():
            self.values.append((recorded, self._probe((call.args, call.kwargs), output)))
        elif self._probe is not None:
            self.unprobed.append(recorded)
        if call.trace != self._caller(call.parent)[1]:
            self.transformed.append(recorded)
            invalidate_traces()  # or JAX might reuse this trace, and the next call go unrecorded
        return output

    def through(self, passes: Passes) -> Callable[[Any], Self]:
        """Return a function that makes the recorder for the body of a treemod transform."""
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


N = TypeVar("N", bound=Node)

# Called with the exception, a function that gives the partly built model, and the calls so far.
OnFailure = Callable[[Exception, Callable[[], Node], list[Recorded]], None]


class Forward(NamedTuple):
    """How to call a model: the method and its inputs."""

    method: Callable[..., Any]
    inputs: Inputs
    is_plain: bool  # the method is `__call__` or a `tm.forward` method, so hooks already see it
    on_failure: OnFailure | None = None
    is_loss: bool = False  # so it is no method of the model, and does not run in its precision

    def call(self, recorder: Recorder, root: Node, inputs: Inputs) -> Any:
        """Call the model. If hooks would not see the method, record it as the model's own call."""
        call = current_scope().call
        if self.is_plain or call is None:
            return self.method(root, *inputs.args, **inputs.kwargs)
        call.args, call.kwargs = inputs.args, inputs.kwargs
        recorder.enter(call)
        with jax.named_scope(recorder.calls[-1].scope):
            return recorder.exit(call, self.method(root, *inputs.args, **inputs.kwargs))

    def watch(self, recorder: Recorder, call: Callable[[], Any], model: Callable[[], Node]) -> Any:
        """Run `call` with the recorder among the hooks, and tell `on_failure` if it raises."""
        try:
            return within(call, hooks=(*current_scope().hooks, recorder))
        except Exception as error:
            note_unpacking(error, self.inputs)
            if self.on_failure is not None:
                self.on_failure(error, model, recorder.calls)
            raise


@jax.disable_jit(False)  # or a scan would be traced step by step
def init_abstractly(model: N, forward: Forward | None) -> N:
    """Return the model as `init` would leave it, with shapes for its new leaves."""
    if forward is None:
        return init(model, 0, MISSING, abstract=True)
    recorders: list[Recorder] = []

    def watcher(call: Callable[[], object], tag: object, so_far: Callable[[], Node]) -> None:
        recorders.append(Recorder(tag))
        forward.watch(recorders[-1], call, so_far)

    def method(root: Node, /, *args: Any, **kwargs: Any) -> Any:
        return forward.call(recorders[-1], root, Inputs(*args, **kwargs))

    return init(model, 0, forward.inputs, method, abstract=True, watcher=watcher)


def trace_calls(sites: list[Site], forward: Forward) -> tuple[list[Recorded], core.Jaxpr]:
    """Trace a forward pass of the model with these sites, and return its calls and its jaxpr.

    The jaxpr's inputs begin with the model's arrays. It returns the output and the new state.
    """

    def results(_: Inputs, output: Any, updated: list[Site]) -> list[Any]:
        return [*arrays_in(output), *(site.value for site in updated)]

    recorder, jaxpr = trace_forward(sites, forward, Recorder, results)
    return _correct_for_loops(recorder, jaxpr) if recorder.transformed else recorder.calls, jaxpr


@jax.disable_jit(False)
def trace_forward(
    sites: list[Site],
    forward: Forward,
    recorder_class: type[Recorder],
    results: Callable[[Inputs, Any, list[Site]], list[Any]],
) -> tuple[Recorder, core.Jaxpr]:
    """Trace a forward pass, whose jaxpr takes the model's arrays and then those of the inputs.

    It returns the tracers among `results(inputs, output, the sites of the updated leaves)`.
    """
    leaves = _array_sites(sites)
    arrays, rebuild_inputs = split_arrays(forward.inputs)
    recorders: list[Recorder] = []

    def run(weights: list[Any], arrays: list[Any]) -> list[Any]:
        recorders.append(recorder_class(object()))
        model = rebuild(sites, dict(zip(leaves, weights, strict=True)))
        output, after = dry_run(
            model, sites[0].value, forward, rebuild_inputs(arrays), recorders[-1]
        )
        given = set(map(id, weights))
        updated = [s for s in walk(after) if is_tracer(s.value) and id(s.value) not in given]
        # The inputs are rebuilt, since the call may have changed their lists and dicts.
        return list(filter(is_tracer, results(rebuild_inputs(arrays), output, updated)))

    jaxpr = jax.make_jaxpr(run)([site.value for site in leaves], arrays).jaxpr
    return recorders[-1], jaxpr


def _array_sites(sites: list[Site]) -> list[Site]:
    return [s for s in sites if s.role is Role.LEAF and isinstance(s.value, ARRAYS)]


def leaves_read(sites: list[Site], jaxpr: core.Jaxpr) -> list[Site]:
    """The leaves that the results of a jaxpr from `trace_calls` depend on."""
    used = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1]
    return list(itertools.compress(_array_sites(sites), used))


def _correct_for_loops(recorder: Recorder, jaxpr: core.Jaxpr) -> list[Recorded]:
    """Count the repeats of calls inside JAX's own loops, and drop those that were traced twice.

    JAX traces a loop's body again when the type of its carry settles. A call from the first trace
    is known by having no equation in the jaxpr, while a later call like it has.
    """
    times = _count_repeats(jaxpr, {call.scope for call in recorder.calls})
    kept: set[Hashable] = set()
    stale: set[Recorded | None] = set()
    for call in reversed(recorder.transformed):
        settings = (with_arrays_as(lambda *_: "", text) for text in call.inputs.texts)
        key = call.path, call.parent, *settings
        if call.scope in times:
            kept.add(key)
        elif key in kept:
            stale.add(call)
    for call in recorder.calls:
        if call.parent in stale:
            stale.add(call)
        if call.scope in times:
            call.repeats = times[call.scope] * call.side_by_side
        elif call.parent is not None:
            call.repeats = max(call.repeats, call.parent.repeats)
    return [call for call in recorder.calls if call not in stale]


def _count_repeats(jaxpr: core.Jaxpr, scopes: Container[str]) -> dict[str, int]:
    """Count how often each named scope with an equation runs, given the `scan`s around it."""
    found: dict[str, int] = {}
    for equation, inside in walk_equations(jaxpr):
        times = math.prod(n.times for n in inside if n.name == "scan" and n.times is not None)
        found |= {
            name: times for name in names_of(equation) if name in scopes and name not in found
        }
    return found


def run_for_real(model: Node, forward: Forward, probe: Callable[[Any, Any], Any]) -> Recorder:
    """Run a forward pass, and return its recorder, with `probe(inputs, output)` for each call."""
    recorder = Recorder(object(), probe)
    arrays, rebuild_inputs = split_arrays(forward.inputs)
    # Convert NumPy inputs, so that the model computes as it would under `jit`.
    dry_run(model, model, forward, rebuild_inputs(map(jax.numpy.asarray, arrays)), recorder)
    return recorder


def dry_run(
    model: Node, shown: Node, forward: Forward, inputs: Inputs, recorder: Recorder
) -> tuple[Any, Node]:
    """Call a private copy of `model`, and return the output and that copy with its new state.

    If the call raises, `shown` is the model that `forward.on_failure` gets.
    """
    root = clone_with_flags(model, lambda flags, path: flags._replace(tag=Tag(recorder.tag, path)))

    def call() -> object:
        with UNCHANGED if forward.is_plain or forward.is_loss else precision_of(root):
            return within(
                lambda: forward.call(recorder, root, inputs),
                root=(root, ""),
                keys=KeySource(Seed(0), "call"),
                run=DryRun(Site("", root), recorder.tag),
            )

    return forward.watch(recorder, call, lambda: shown), root
