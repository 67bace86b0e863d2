"""Trace one step of a transformation into a flat list of operations, to see what it does."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, Var, jaxprs_in_params

from treemod.train.view import Arrays


@dataclasses.dataclass(eq=False)
class Value:
    aval: Any


class Operation(NamedTuple):
    name: str
    inputs: list[Value]
    outputs: list[Value]


class Dataflow:
    """The way from weights and gradients to updates, through each `jit` and each branch."""

    def __init__(
        self,
        step: Callable[[Arrays, Arrays, Any], Arrays],
        params: Arrays,
        grads: Arrays,
        state: Any,
    ) -> None:
        closed, updates = jax.make_jaxpr(step, return_shape=True)(params, grads, state)
        inputs = [Value(var.aval) for var in closed.jaxpr.invars]
        self.operations: list[Operation] = []
        outputs = self._record(closed.jaxpr, inputs)
        self.weights, self.grads, _ = jax.tree.structure((params, grads, state)).unflatten(inputs)
        self.updates = jax.tree.structure(updates).unflatten(outputs)

    def _record(self, jaxpr: Jaxpr, inputs: list[Value]) -> list[Value]:
        values = dict(zip(jaxpr.invars, inputs, strict=True))

        def read(var: Any) -> Value:
            new = Value(var.aval)
            return values.setdefault(var, new) if isinstance(var, Var) else new

        for eqn in jaxpr.eqns:
            name = eqn.primitive.name
            given, results = list(map(read, eqn.invars)), list(map(read, eqn.outvars))
            if name not in ("jit", "cond"):
                self.operations.append(Operation(name, given, results))
                continue
            for inner in jaxprs_in_params(eqn.params):
                ends = self._record(inner, given[1:] if name == "cond" else given)
                for end, result in zip(ends, results, strict=True):
                    self.operations.append(Operation("copy", [end], [result]))
        return list(map(read, jaxpr.outvars))

    def conjugates(self) -> bool:
        """Whether complex gradients reach their updates, and only by way of a `conj`."""
        paths = [path for path, grad in self.grads.items() if grad.aval.dtype.kind == "c"]

        def reaches(without: str | None) -> bool:
            reached = {self.grads[path] for path in paths}
            for name, inputs, outputs in self.operations:
                if name != without and not reached.isdisjoint(inputs):
                    reached.update(outputs)
            return any(self.updates.get(path) in reached for path in paths)

        return reaches(without=None) and not reaches(without="conj")
