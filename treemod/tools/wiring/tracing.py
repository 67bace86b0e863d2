"""Trace a forward pass, and read its jaxpr into a graph of operations, each with its call."""

import collections
import contextlib
import dataclasses
import enum
import inspect
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Jaxpr, JaxprEqn
from jax.ref import AbstractRef

from treemod.core.arrays import ARRAYS, is_tracer
from treemod.core.jaxprs import Nested, carry_of, names_of, nested_in, propagate
from treemod.core.paths import Site
from treemod.core.storage import is_module, leaves_of, parts_of
from treemod.placement.meta import split_arrays
from treemod.run.arguments import Inputs
from treemod.run.scope import Call
from treemod.summary.recording import Forward, Recorded, Recorder, trace_forward
from treemod.summary.values import arrays_in

T = TypeVar("T")


class FlowPart(enum.Enum):
    """The part that an operation or a row plays in a flow."""

    INPUT = enum.auto()
    OUTPUT = enum.auto()
    STATE = enum.auto()  # the new value of some state, or of a log
    WORK = enum.auto()  # arithmetic
    CARRY = enum.auto()  # what a step of a loop gets, from before the loop or from the last step
    RESULT = enum.auto()  # an array that a call returns
    MODULE = enum.auto()  # a row for a call that is shown whole
    BLOCK = enum.auto()  # a row for a call that is opened, with its rows beneath it


@dataclasses.dataclass(eq=False, slots=True)
class Op:
    """One operation. Weights and constants are not among its sources."""

    part: FlowPart
    sources: list["Op"]
    call: Recorded | None  # the innermost that it is in
    value: Any = None  # the type of its first result
    equation: JaxprEqn | None = None
    name: str = ""  # of an input, or of a piece of state
    detail: str = ""  # the kind of that state, or the number of steps of a carry's loop
    owner: str | None = None  # the path of the module that keeps that state


_Values = Sequence[Op | None]  # the operation that made each value; None for a weight or a constant


def reached(starts: Iterable[T], step: Callable[[T], Iterable[T]]) -> Iterator[T]:
    """These items, and all that can be reached from them by taking steps, once each."""
    waiting, seen = list(starts), set()
    while waiting:
        if (item := waiting.pop()) not in seen:
            seen.add(item)
            yield item
            waiting += step(item)


def held_in(value: Any) -> list[Any]:
    """The arrays and modules in a pytree, and in the attributes of any plain object in it."""
    found, seen, waiting = [], {}, [value]
    while waiting:
        if id(value := waiting.pop()) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, ARRAYS) or is_module(value):
            found.append(value)
        elif jax.tree_util.is_tree_node(type(value)):
            waiting += parts_of(value)
        elif not isinstance(value, type | types.ModuleType | jax.Ref | jax.sharding.Mesh):
            slots = (name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ()))
            waiting += [getattr(value, name, None) for name in slots]
            if isinstance(value, dict | list | tuple | collections.deque):
                waiting += value.values() if isinstance(value, dict) else value
            waiting += getattr(value, "__dict__", {}).values()
    return found


# These end the name of the scope in which an array of a call's output is marked.
_REPLACED, _SEEN = "-replaced", "-seen"


class _Marker(Recorder):
    """Passes each array that a call returns through an equation that changes nothing.

    So a module that computes nothing is in the jaxpr too, and its output is told from its state.
    """

    def exit(self, call: Call, output: Any) -> Any:
        output = super().exit(call, output)
        if not self.sees(call):
            return output
        scope, held = call.notes[self.tag].scope, held_in(output)
        tracers = list(filter(is_tracer, held))  # Python may need the value of any other array
        arrays, rebuild_output = split_arrays(output)
        # The arrays in a plain object can't be replaced, and a module must stay the same object.
        is_pytree = set(map(id, tracers)) <= set(map(id, arrays))
        if tracers and is_pytree and not any(map(is_module, held)):
            with jax.named_scope(scope + _REPLACED):
                return rebuild_output(checkpoint_name(x, "") if is_tracer(x) else x for x in arrays)
        with jax.named_scope(scope + _SEEN):
            checkpoint_name(tracers or 0, "")  # a call that returns no tracer needs a row too
        return output


def trace(sites: list[Site], forward: Forward, method: Callable[..., Any]) -> "FlowGraph":
    """Trace the model with these sites. The inputs are named as the parameters of `method`."""
    inputs: list[Op | None] = []  # None for a weight of a module among them
    states: list[Op] = []

    def results(given: Inputs, output: Any, updated: list[Site]) -> list[Any]:
        inputs.extend(map(_input_ops(given, method).get, map(id, split_arrays(given)[0])))
        for site in updated:
            state = Op(FlowPart.STATE, [], None, jax.typeof(site.value), name=site.path)
            state.detail = getattr(site.kind, "__name__", "")
            state.owner = site.owner.path if site.owner else None
            states.append(state)
        return [*(site.value for site in updated), *leaves_of(held_in(output))]

    marker, jaxpr = trace_forward(sites, forward, _Marker, results)
    graph = FlowGraph(marker.calls, list(filter(None, inputs)))
    values = graph.read(jaxpr, [None] * (len(jaxpr.invars) - len(inputs)) + inputs, None)
    _link(states, values)
    graph.ops += *states, Op(FlowPart.OUTPUT, list(filter(None, values[len(states) :])), None)
    return graph


def _input_ops(inputs: Inputs, method: Callable[..., Any]) -> dict[int, Op]:
    """An operation for each array, by its id. Several get names such as `batch['image']`."""
    ops = {id(x): Op(FlowPart.INPUT, [], None, jax.typeof(x)) for x in arrays_in(inputs)}
    with contextlib.suppress(TypeError, ValueError):  # no signature fits, or keys don't sort
        arguments = inspect.signature(method).bind(*inputs.args, **inputs.kwargs).arguments
        for name, argument in arguments.items():
            for keys, leaf in jax.tree.leaves_with_path(argument):
                if len(ops) > 1 and id(leaf) in ops:
                    ops[id(leaf)].name = name + jax.tree_util.keystr(keys)
    return ops


def _link(readers: list[Op], values: _Values) -> None:
    """Add each value to the sources of its reader. Any further values are ignored."""
    for reader, value in zip(readers, values, strict=False):
        reader.sources += [value] if value else []


class FlowGraph:
    """What one forward pass did: an `Op` for each equation, in inner jaxprs too."""

    def __init__(self, calls: list[Recorded], inputs: list[Op]) -> None:
        self.calls = calls
        self.ops = inputs  # in the order in which they ran
        self.effects: list[Op] = []  # those that write to a ref, print, or call back
        self.derivatives: set[Op] = set()  # those under a `grad` or a `jvp` that the model takes
        self.results: dict[Recorded, list[Op]] = {}  # for each call, what its caller gets
        self._scopes = {c.scope + end: (c, end) for c in calls for end in ("", _REPLACED, _SEEN)}

    def read(self, jaxpr: Jaxpr, inputs: _Values, call: Recorded | None) -> _Values:
        """Add the operations of a jaxpr that runs in `call`, and return those of its outputs."""

        def constant(var: Any) -> Op | None:
            is_ref = isinstance(var.aval, AbstractRef)  # it needs a place for what is written
            return self._add([], call, var) if is_ref else None

        def rule(equation: JaxprEqn, operands: _Values) -> _Values:
            inner, mark, names, start = call, "", names_of(equation), len(self.ops)
            for name in names:
                inner, mark = self._scopes.get(name, (inner, mark))
            if inner and mark:
                op = self._add(operands, inner, part=FlowPart.RESULT)
                self.results.setdefault(inner, []).extend(op.sources if mark == _SEEN else [op])
                return [op] * len(equation.outvars)
            values = self._equation(equation, operands, inner)
            if "jvp()" in names:
                self.derivatives.update(self.ops[start:])
            return values

        return propagate(jaxpr, inputs, rule, constant)

    def _add(
        self,
        sources: _Values,
        call: Recorded | None,
        var: Any = None,
        equation: JaxprEqn | None = None,
        part: FlowPart = FlowPart.WORK,
    ) -> Op:
        known = list(dict.fromkeys(filter(None, sources)))
        self.ops.append(Op(part, known, call, getattr(var, "aval", None), equation))
        return self.ops[-1]

    def _equation(self, equation: JaxprEqn, operands: _Values, call: Recorded | None) -> _Values:
        nested, start = nested_in(equation), len(self.ops)
        values = self._opened(equation, nested, operands, call) if nested.jaxprs else None
        if values is None:
            values = self._whole(equation, nested, operands, call)
        inside = set(self.ops[start:])
        if not nested.jaxprs or equation.effects or any(op.call is not call for op in inside):
            return values
        # No module is called in its jaxprs, so each result can be one operation.
        del self.ops[start:]
        results = []
        for value, var in zip(values, equation.outvars, strict=True):
            needed = set(reached([value], lambda op: op.sources if op and op in inside else ()))
            results.append(self._add([x for x in operands if x in needed], call, var, equation))
        return results

    def _opened(
        self, equation: JaxprEqn, nested: Nested, operands: _Values, call: Recorded | None
    ) -> _Values | None:
        """Read the jaxprs that an equation runs. None if it is not known how it runs them."""
        params, body, outs = equation.params, nested.jaxprs[0], equation.outvars

        def carries_from(firsts: _Values) -> list[Op]:
            pairs = zip(firsts, outs, strict=False)
            return [self._add([first], call, var, part=FlowPart.CARRY) for first, var in pairs]

        if nested.name == "cond":
            branches = [self.read(branch, operands[1:], call) for branch in nested.jaxprs]
            choices = zip(outs, *branches, strict=True)
            return [self._add([operands[0], *each], call, var, equation) for var, *each in choices]
        if nested.name == "while":  # its operands are the test's constants, the body's, the carry
            test, body = params["cond_jaxpr"].jaxpr, params["body_jaxpr"].jaxpr
            middle, start = params["cond_nconsts"], len(operands) - len(outs)
            carries = carries_from(operands[start:])
            goes_on = self.read(test, [*operands[:middle], *carries], call)
            _link(carries, self.read(body, [*operands[middle:start], *carries], call))
            lasts = zip(carries, outs, strict=True)
            return [self._add([last, *goes_on], call, var, equation) for last, var in lasts]
        fits = (len(body.invars), len(body.outvars)) == (len(operands), len(outs))
        if len(nested.jaxprs) > 1 or not nested.times or not fits:
            return None
        if nested.name != "scan" or nested.times == 1:
            return self.read(body, operands, call)
        carry, given = carry_of(equation), list(operands)
        given[carry] = carries = carries_from(operands[carry])
        for op in carries:
            op.detail = f"{nested.times} steps"
        values = self.read(body, given, call)
        _link(carries, values)
        return values

    def _whole(
        self, equation: JaxprEqn, nested: Nested, operands: _Values, call: Recorded | None
    ) -> _Values:
        """Read an equation whose results all depend on all its operands."""
        sources = operands
        if nested.jaxprs:  # each may get any operand, and any of their results, for any input
            given = self._add(operands, call, part=FlowPart.CARRY)
            for jaxpr in nested.jaxprs:
                given.sources += filter(None, self.read(jaxpr, [given] * len(jaxpr.invars), call))
            sources = [given]
        op = self._add(sources, call, next(iter(equation.outvars), None), equation)
        if equation.effects and equation.primitive.name not in ("get", "new_ref"):
            self.effects.append(op)
            for var, ref in zip(equation.invars, operands, strict=True):
                if ref and isinstance(var.aval, AbstractRef):
                    ref.sources.append(op)  # so whatever reads the ref depends on this write
        return [op] * len(equation.outvars)
