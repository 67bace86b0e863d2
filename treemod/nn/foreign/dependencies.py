"""Read from the jaxpr of a call which variables it uses, and which it changes."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

from treemod.nn.foreign.storing import Path
from treemod.run.equations import nested_in

# The paths of what is not a variable: the key, its copy for dropout, and the call's own arrays.
KEY, DROPOUT_KEY, ARGUMENT = ("key",), ("dropout key",), ("",)

# What a transform may do to a variable on its way through.
_ONLY_MOVE = frozenset({"copy", "transpose", "reshard", "sharding_constraint"})

Sources = frozenset[Path]


class Dependencies:
    """Reads a jaxpr whose first inputs and first outputs are the arrays at these paths."""

    def __init__(self, jaxpr: Any, inputs: list[Path], outputs: list[Path]) -> None:
        self._jaxpr = jaxpr
        self.inputs = inputs + [ARGUMENT] * (len(jaxpr.invars) - len(inputs))
        self.outputs = outputs + [ARGUMENT] * (len(jaxpr.outvars) - len(outputs))
        # The paths of the inputs that serve for more than advancing random streams.
        _, self.used = self._behind(lambda field: field != "streams")
        drew = any(path[0] == "streams" for path in self.used)
        fields = {
            field
            for field in {path[0] for path in outputs}
            if (drew if field == "streams" else not self._passes_through(field))
        }
        self.changed = [path for path in outputs if path[0] in fields]

    def _behind(self, is_wanted: Callable[[str], bool]) -> tuple[Any, list[Path]]:
        """The part that computes the outputs in some fields, and the inputs that it uses."""
        jaxpr, used = dce_jaxpr(self._jaxpr, [is_wanted(path[0]) for path in self.outputs])
        return jaxpr, list(itertools.compress(self.inputs, used))

    def _passes_through(self, field: str) -> bool:
        """Whether each new array of a field is only the old one, back from a transform."""
        jaxpr, used = self._behind(lambda other: other == field)
        own = [path for path in self.outputs if path[0] == field]
        if set(used) != set(own) or not _only_moves(jaxpr):
            return False
        return _sources(jaxpr, [frozenset({path}) for path in used]) == [{path} for path in own]


def _only_moves(jaxpr: Any) -> bool:
    for equation in jaxpr.eqns:
        inner = [value for value in jax.tree.leaves(equation.params) if hasattr(value, "eqns")]
        if not (all(map(_only_moves, inner)) if inner else equation.primitive.name in _ONLY_MOVE):
            return False
    return True


def _sources(jaxpr: Any, given: Sequence[Sources]) -> list[Sources]:
    """For each output, the paths of the inputs that it is computed from. A loop is read once."""
    known = dict(zip(jaxpr.invars, given, strict=True))

    def read(var: Any) -> Sources:
        return frozenset() if isinstance(var, core.Literal) else known.get(var, frozenset())

    for equation in jaxpr.eqns:
        operands, count = list(map(read, equation.invars)), len(equation.outvars)
        # The inputs of a branch or of a loop's body are the last of the operands.
        bodies = [
            _sources(inner, operands[len(operands) - len(inner.invars) :])
            for inner in nested_in(equation).jaxprs
            if len(inner.invars) <= len(operands) and len(inner.outvars) == count
        ]
        for n, var in enumerate(equation.outvars):
            known[var] = frozenset().union(*([body[n] for body in bodies] or operands))
    return list(map(read, jaxpr.outvars))
