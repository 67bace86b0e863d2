"""Make a graph of a jaxpr, with its calls inlined and equal operations merged."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.sharding import NamedSharding

from treemod.run.equations import Names, names_of, nested_in
from treemod.summary.flops import is_transparent
from treemod.train.planning.cudnn import BACKWARD_WITH_BIAS, KERNELS
from treemod.train.planning.graph import (
    BARRIER,
    READ_STEP,
    WRITE_STEP,
    Graph,
    Operation,
    Value,
    split_of,
)
from treemod.train.planning.origins import Origin, Origins


def flattened(jaxpr: core.Jaxpr, origins: Origins) -> Graph:
    builder, inputs = _Builder(origins), _values(jaxpr.invars)
    return Graph(inputs, builder.operations, builder.inline(jaxpr, inputs, ()))


def _values(variables: Sequence[Any]) -> list[Value]:
    return [_value(var.aval) for var in variables]


def _value(aval: Any) -> Value:
    if not hasattr(aval, "shape"):  # a token
        return Value((0,), np.dtype(bool), {})
    mesh, is_on_host = aval.sharding.mesh, aval.memory_space is jax.memory.Space.Host
    typed_axes = *mesh.explicit_axes, *mesh.manual_axes
    return Value(aval.shape, aval.dtype, split_of(aval.sharding), typed_axes, is_on_host)


class _Builder:
    def __init__(self, origins: Origins) -> None:
        self.origins = origins
        self.operations: list[Operation] = []
        self._known: dict[Hashable, list[Value]] = {}  # the results of literals and equations

    def inline(self, jaxpr: core.Jaxpr, inputs: list[Value], around: Names) -> list[Value]:
        given = [*_values(jaxpr.constvars), *inputs]
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

        def read(var: core.Var | core.Literal) -> Value:
            if isinstance(var, core.Var):
                return values[var]
            return self._known.setdefault((str(var.val), var.aval), _values([var]))[0]

        for equation in jaxpr.eqns:
            given, names = list(map(read, equation.invars)), around + names_of(equation)
            values.update(zip(equation.outvars, self._add(equation, given, names), strict=True))
        return list(map(read, jaxpr.outvars))

    def _add(self, equation: core.JaxprEqn, inputs: list[Value], names: Names) -> list[Value]:
        name, params, origin = equation.primitive.name, equation.params, self.origins.of(names)
        if name in ("optimization_barrier", "device_put"):
            name = name if name == "device_put" else BARRIER
            return self.each(name, inputs, _values(equation.outvars), origin)
        operation = Operation(name, inputs, _values(equation.outvars), origin, params)
        if is_transparent(name):
            key = name, tuple(params.items()), tuple(inputs)
            if key in self._known and not equation.effects:
                return self._known[key]
            self._known[key] = operation.outputs
        else:
            operation.name, jaxprs, times = nested_in(equation)
            if operation.name in ("cond", "scan", "while"):
                operation.bodies = [
                    self._body(operation, jaxpr, names) for jaxpr in _bodies(operation, jaxprs)
                ]
            elif kernel := next((each for each in names if each in KERNELS), None):
                operation.name, operation.params = kernel, {}
                operation.scratch = None if kernel == BACKWARD_WITH_BIAS else 0
            elif times is None:
                operation.scratch = None
            else:
                return self._call(operation, jaxprs[0], names)
        self.operations.append(operation)
        return operation.outputs

    def _call(self, call: Operation, jaxpr: core.Jaxpr, names: Names) -> list[Value]:
        inputs, params = call.inputs, call.params
        if params.get("differentiated") and params.get("prevent_cse"):
            inputs = self.each(BARRIER, inputs, _values(jaxpr.invars), call.origin)
        if call.name != "shard_map":
            return self.inline(jaxpr, inputs, names)
        inputs = self.each(call.name, inputs, _values(jaxpr.invars), call.origin)
        for output, spec in zip(call.outputs, params["out_specs"], strict=True):
            output.split, output.made_by = split_of(NamedSharding(params["mesh"], spec)), None
        return self.each(call.name, self.inline(jaxpr, inputs, names), call.outputs, call.origin)

    def each(
        self, name: str, inputs: list[Value], outputs: list[Value], origin: Origin
    ) -> list[Value]:
        """Add an operation from each input to its output."""
        pairs = zip(inputs, outputs, strict=True)
        self.operations += [Operation(name, [source], [result], origin) for source, result in pairs]
        return outputs

    def _body(self, outer: Operation, jaxpr: core.Jaxpr, names: Names) -> Graph:
        builder, given = (
            _Builder(self.origins),
            outer.inputs[len(outer.inputs) - len(jaxpr.invars) :],
        )
        inputs = builder.each(READ_STEP, given, _values(jaxpr.invars), outer.origin)
        builder.each(WRITE_STEP, builder.inline(jaxpr, inputs, names), outer.outputs, outer.origin)
        return Graph(given, builder.operations, outer.outputs)


def _bodies(operation: Operation, jaxprs: list[core.Jaxpr]) -> list[core.Jaxpr]:
    """A `while_loop`'s condition is left out."""
    return [operation.params["body_jaxpr"].jaxpr] if operation.name == "while" else jaxprs
