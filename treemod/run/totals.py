"""Tell from a jaxpr what a call does to its state: `+=`, `max`, `min`, or something else.

`tm.vmap` makes its calls side by side, so none sees what another has added. Knowing the operation,
it can still give the total that a loop would.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Var

from treemod.run.equations import nested_in


class Total(NamedTuple):
    start: Callable[[Any], Any]  # what each example starts from, given the old value
    end: Callable[[Any, Any], Any]  # the new value, given the old one and each example's


SUM = Total(jnp.zeros_like, lambda old, each: old + each.sum(0).astype(old.dtype))


def _extreme(reduce: Callable[..., Any], pick: Callable[[Any, Any], Any], sign: int) -> Total:
    def neutral(old: Any) -> Any:
        if not jnp.issubdtype(old.dtype, jnp.integer):
            return sign < 0 if old.dtype == bool else -sign * jnp.inf
        return jnp.iinfo(old.dtype).min if sign > 0 else jnp.iinfo(old.dtype).max

    return Total(
        lambda old: jnp.full_like(old, neutral(old)),
        lambda old, each: pick(old, reduce(each, 0, initial=neutral(old))),
    )


_EITHER_SIDE = {
    "add": SUM,
    "max": _extreme(jnp.max, jnp.maximum, 1),
    "min": _extreme(jnp.min, jnp.minimum, -1),
}
_FIRST_OPERAND = {"sub": SUM, "scatter-add": SUM, "scatter-sub": SUM}
# What casts, meshes and an inner `vmap` put around an update.
_NO_ARITHMETIC = ("convert_element_type", "copy", "pvary", "reshard", "sharding_constraint")
_NO_ARITHMETIC += ("transpose",)


class Flow(NamedTuple):
    """How a value comes from the state that the call was given."""

    sources: frozenset[str] = frozenset()  # the paths of the leaves that it depends on
    operations: frozenset[Total | None] = frozenset()  # on the way from them; None for any other

    def total_of(self, path: str) -> Total | None:
        """How the value totals the leaf at `path` with others, if that is all that it does."""
        operations = self.operations or {SUM}
        return next(iter(operations)) if self.sources == {path} and len(operations) == 1 else None


_NONE = Flow()


def flows(jaxpr: Jaxpr, given: Sequence[Flow]) -> list[Flow]:
    """The flow to each output of a jaxpr, given that to each input."""
    known = dict(zip(jaxpr.invars, given, strict=True))

    def read(var: Any) -> Flow:
        return known.get(var, _NONE) if isinstance(var, Var) else _NONE

    for equation in jaxpr.eqns:
        inputs = list(map(read, equation.invars))
        if any(flow.sources for flow in inputs):
            known.update(zip(equation.outvars, _results(equation, inputs), strict=True))
    return list(map(read, jaxpr.outvars))


def _results(equation: JaxprEqn, inputs: list[Flow]) -> list[Flow]:
    name, jaxprs, times = nested_in(equation)
    if times is not None and len(jaxprs) == 1 and len(jaxprs[0].invars) == len(inputs):
        return flows(jaxprs[0], inputs)
    flow, *others = (flow for flow in inputs if flow.sources)
    if others:
        flow = Flow(flow.sources.union(*(other.sources for other in others)), frozenset([None]))
    elif name not in _NO_ARITHMETIC:
        known = _EITHER_SIDE | _FIRST_OPERAND if inputs[0] is flow else _EITHER_SIDE
        flow = flow._replace(operations=flow.operations | {known.get(name)})
    return [flow] * len(equation.outvars)
