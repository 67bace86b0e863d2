"""Trace a forward pass, and read its jaxpr into a graph of operations, each with its call."""

import dataclasses
import enum
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Jaxpr, JaxprEqn
from jax.ref import AbstractRef

from treemod.core.arrays import ARRAYS, is_tracer
from treemod.core.jaxprs import Nested, carry_of, names_of, nested_in, propagate
from treemod.core.paths import Role, Site, rebuild, walk
from treemod.core.storage import is_module, leaves_of
from treemod.placement.meta import split_arrays
from treemod.run.arguments import Inputs
from treemod.run.scope import Call
from treemod.summary.recording import Forward, Recorded, Recorder, dry_run
from treemod.summary.values import arrays_in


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
    name: str = ""  # of an input, an output or a piece of state
    detail: str = ""  # the kind of that state, or the number of steps of a carry's loop


class FlowTrace(NamedTuple):
    """What one forward pass did."""

    ops: list[Op]  # in the order in which they ran
    calls: list[Recorded]
    owners: dict[Op, str]  # for each piece of new state, the path of its module
    effects: list[Op]  # those that write to a ref, print, or call back
    derivatives: set[Op]  # those under a `grad` or a `jvp` that the model takes
    results: dict[Recorded, list[Op]]  # what each call returned


def reached(starts: Iterable[Op], step: Callable[[Op], Iterable[Op]]) -> set[Op]:
    """These operations, and all that can be reached from them by taking steps."""
    found = set(starts)
    waiting = list(found)
    while waiting:
        for op in step(waiting.pop()):
            if op not in found:
                found.add(op)
                waiting.append(op)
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
        scope = call.notes[self.tag].scope
        if isinstance(output, jax.Array):
            return _marked(output, scope + _REPLACED)
        arrays, rebuild_output = split_arrays(output)
        # The arrays in a plain dataclass can't be replaced, and a module must stay the same object.
        is_pytree = list(map(id, arrays)) == list(map(id, arrays_in(output)))
        if arrays and is_pytree and not any(map(is_module, leaves_of(output, is_module))):
            return rebuild_output(_marked(array, scope + _REPLACED) for array in arrays)
        for array in arrays_in(output):
            _marked(array, scope + _SEEN)
        return output


def _marked(array: Any, scope: str) -> Any:
    """Mark a tracer. Any other array stays as it is, since Python may need its value."""
    with jax.named_scope(scope):
        return checkpoint_name(array, "result") if is_tracer(array) else array


@jax.disable_jit(False)  # or a scan would be traced step by step
def trace(sites: list[Site], forward: Forward, method: Callable[..., Any]) -> FlowTrace:
    """Trace the model with these sites. The inputs are named as the parameters of `method`."""
    leaves = [s for s in sites if s.role is Role.LEAF and isinstance(s.value, ARRAYS)]
    arrays, rebuild_inputs = split_arrays(forward.inputs)
    inputs: list[Op | None] = []  # None for a weight of a module among them
    ends: list[Op] = []
    owners: dict[Op, str] = {}
    calls: list[Recorded] = []

    def run(weights: list[Any], arrays: list[Any]) -> list[Any]:
        marker, given = _Marker(object()), rebuild_inputs(arrays)
        names = _names_in(_by_parameter(method, given))
        named = {id(x): _end(FlowPart.INPUT, x, names.get(id(x), "")) for x in arrays_in(given)}
        inputs.extend(named.get(id(x)) for x in arrays)
        model = rebuild(sites, dict(zip(leaves, weights, strict=True)))
        output, after = dry_run(model, sites[0].value, forward, given, marker)
        calls.extend(marker.calls)
        names, old = _names_in({"": output}), set(map(id, weights))
        found = [*arrays_in(output), *filter(is_tracer, leaves_of(output))]
        values = list({id(x): x for x in found}.values())
        ends.extend(_end(FlowPart.OUTPUT, x, names.get(id(x), "")) for x in values)
        for site in walk(after):
            if site.owner and is_tracer(site.value) and id(site.value) not in old:
                kind = site.kind.__name__ if site.kind else ""
                ends.append(_end(FlowPart.STATE, site.value, site.path, kind))
                owners[ends[-1]] = site.owner.path
                values.append(site.value)
        return values

    jaxpr = jax.make_jaxpr(run)([site.value for site in leaves], arrays).jaxpr
    reader = _JaxprReader(calls)
    values = reader.read(jaxpr, [None] * len(leaves) + inputs, None)
    for end, value in zip(ends, values, strict=True):
        end.sources = [value] if value else []
    ops = [*filter(None, inputs), *reader.ops, *ends]
    return FlowTrace(ops, calls, owners, reader.effects, reader.derivatives, reader.results)


def _end(part: FlowPart, array: Any, name: str, detail: str = "") -> Op:
    return Op(part, [], None, jax.typeof(array), None, name, detail)


def _by_parameter(method: Callable[..., Any], inputs: Inputs) -> dict[str, Any]:
    """The arguments by name, or by number where the method gives them none."""
    try:
        parameters = list(inspect.signature(method).parameters.values())[1:]
    except (TypeError, ValueError):
        parameters = []
    names, count = [p.name for p in parameters if p.kind < p.VAR_POSITIONAL], len(inputs.args)
    names += [f"[{at}]" if count > 1 else "" for at in range(len(names), count)]
    return {**dict(zip(names, inputs.args, strict=False)), **inputs.kwargs}


def _names_in(trees: Mapping[str, Any]) -> dict[int, str]:
    """By its id, a name such as `batch['image']` for each leaf of these named trees."""
    return {
        id(leaf): name + jax.tree_util.keystr(keys)
        for name, tree in trees.items()
        for keys, leaf in jax.tree.leaves_with_path(tree)
    }


_Values = Sequence[Op | None]  # the operation that made each value; None for a weight or a constant


class _JaxprReader:
    """Adds an `Op` for each equation, and goes into the jaxprs in which modules are called."""

    def __init__(self, calls: list[Recorded]) -> None:
        self.scopes = {c.scope + end: (c, end) for c in calls for end in ("", _REPLACED, _SEEN)}
        self.ops: list[Op] = []
        self.effects: list[Op] = []
        self.derivatives: set[Op] = set()
        self.results: dict[Recorded, list[Op]] = {}

    def add(
        self,
        part: FlowPart,
        sources: _Values,
        call: Recorded | None,
        var: Any,
        equation: Any = None,
    ) -> Op:
        known = list(dict.fromkeys(filter(None, sources)))
        self.ops.append(Op(part, known, call, getattr(var, "aval", None), equation))
        return self.ops[-1]

    def read(self, jaxpr: Jaxpr, inputs: _Values, call: Recorded | None) -> _Values:
        def constant(var: Any) -> Op | None:
            is_ref = isinstance(var.aval, AbstractRef)  # it needs a place for what is written
            return self.add(FlowPart.WORK, [], call, var) if is_ref else None

        def rule(equation: JaxprEqn, operands: _Values) -> _Values:
            inner, mark, names, start = call, "", names_of(equation), len(self.ops)
            for name in names:
                inner, mark = self.scopes.get(name, (inner, mark))
            if inner and mark:
                op = self.add(FlowPart.RESULT, operands, inner, None)
                unreplaced = op.sources if mark == _SEEN else []  # the caller reads these instead
                self.results.setdefault(inner, []).extend([op, *unreplaced])
                return [op] * len(equation.outvars)
            values = self.equation(equation, operands, inner)
            if "jvp()" in names:
                self.derivatives.update(self.ops[start:])
            return values

        return propagate(jaxpr, inputs, rule, constant)

    def equation(self, equation: JaxprEqn, operands: _Values, call: Recorded | None) -> _Values:
        nested = nested_in(equation)
        if not nested.jaxprs:
            return self.whole(equation, operands, call)
        start = len(self.ops)
        values = self.opened(equation, nested, operands, call)
        if values is None:
            values = self.entangled(equation, nested, operands, call)
        inside = set(self.ops[start:])
        if equation.effects or any(op.call is not call for op in inside):
            return values
        # No module is called inside, so each result can be one operation.
        del self.ops[start:]
        results = []
        for value, var in zip(values, equation.outvars, strict=True):
            needed = reached(filter(None, [value]), lambda op: op.sources if op in inside else ())
            sources = [op for op in operands if op in needed]
            results.append(self.add(FlowPart.WORK, sources, call, var, equation))
        return results

    def whole(self, equation: JaxprEqn, operands: _Values, call: Recorded | None) -> _Values:
        """Read an equation as one operation, whose results all depend on all its operands."""
        op = self.add(FlowPart.WORK, operands, call, next(iter(equation.outvars), None), equation)
        if equation.effects and equation.primitive.name not in ("get", "new_ref"):
            self.effects.append(op)
            for var, ref in zip(equation.invars, operands, strict=True):
                if ref and isinstance(var.aval, AbstractRef):
                    ref.sources.append(op)
        return [op] * len(equation.outvars)

    def opened(
        self, equation: JaxprEqn, nested: Nested, operands: _Values, call: Recorded | None
    ) -> _Values | None:
        """Read the jaxprs that an equation runs. None if it is not known how it runs them."""
        params, body, outs = equation.params, nested.jaxprs[0], equation.outvars
        if nested.name == "cond":
            branches = [self.read(branch, operands[1:], call) for branch in nested.jaxprs]
            choices = zip(outs, *branches, strict=True)
            return [
                self.add(FlowPart.WORK, [operands[0], *x], call, v, equation) for v, *x in choices
            ]
        if nested.name == "while":
            test, body = params["cond_jaxpr"].jaxpr, params["body_jaxpr"].jaxpr
            middle, start = params["cond_nconsts"], len(operands) - len(outs)
            carries = self.carries(operands[start:], outs, call)
            goes_on = self.read(test, [*operands[:middle], *carries], call)
            _feed_back(carries, self.read(body, [*operands[middle:start], *carries], call))
            lasts = zip(carries, outs, strict=True)
            return [self.add(FlowPart.WORK, [x, *goes_on], call, v, equation) for x, v in lasts]
        fits = (len(body.invars), len(body.outvars)) == (len(operands), len(outs))
        if len(nested.jaxprs) > 1 or not nested.times or not fits:
            return None
        if nested.name != "scan" or nested.times == 1:
            return self.read(body, operands, call)
        carry, given = carry_of(equation), list(operands)
        given[carry] = carries = self.carries(operands[carry], outs, call, f"{nested.times} steps")
        values = self.read(body, given, call)
        _feed_back(carries, values)
        return values

    def entangled(
        self, equation: JaxprEqn, nested: Nested, operands: _Values, call: Recorded | None
    ) -> _Values:
        """Read jaxprs that may get any operand, and any result of their own, for any input."""
        given = self.add(FlowPart.CARRY, operands, call, None)
        values = [x for j in nested.jaxprs for x in self.read(j, [given] * len(j.invars), call)]
        given.sources += filter(None, values)
        results = self.whole(equation, operands, call)
        self.ops[-1].sources = [given]
        return results

    def carries(
        self, firsts: _Values, variables: Sequence[Any], call: Recorded | None, steps: str = ""
    ) -> list[Op]:
        ops = [
            self.add(FlowPart.CARRY, [x], call, v) for x, v in zip(firsts, variables, strict=False)
        ]
        for op in ops:
            op.detail = steps
        return ops


def _feed_back(carries: list[Op], values: _Values) -> None:
    for carry, value in zip(carries, values, strict=False):
        carry.sources += [value] if value else []
