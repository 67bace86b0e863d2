"""Tell from a jaxpr what a call does to its state: `+=`, `max`, `min`, or something else.

`tm.vmap` makes its calls side by side, so none sees what another has added. Knowing the operation,
it can still give the total that a loop would.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn

from treemod.core.arrays import can_hold
from treemod.core.jaxprs import nested_in, propagate


class Total(NamedTuple):
    """How to merge the updates that examples make side by side."""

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
# What casts and meshes put around an update.
_NO_ARITHMETIC = ("convert_element_type", "copy", "pvary", "reshard", "sharding_constraint")


class _Steps(NamedTuple):
    """What was done on the way from a leaf of state to a value."""

    operations: frozenset[Total | None] = frozenset()  # None for any that makes no total
    axes: tuple[int, ...] = ()  # their order, if it changed. An inner `vmap` changes it and back


UNTOUCHED = _Steps()
_NO_TOTAL = _Steps(frozenset([None]))

Flow = Mapping[str, _Steps]  # for each leaf of state that a value depends on, by path


def total_of(flow: Flow, path: str) -> Total | None:
    """How a value totals the leaf at `path` with others, if that is all that it does to it."""
    if path not in flow or flow[path].axes:
        return None
    total, *others = flow[path].operations or [SUM]
    return None if others else total


def flows(jaxpr: Jaxpr, given: Sequence[Flow]) -> list[Flow]:
    """The flow to each output of a jaxpr, given that to each input."""
    return propagate(jaxpr, given, _results, lambda _: {})


def _results(equation: JaxprEqn, inputs: list[Flow]) -> list[Flow]:
    if not any(inputs):
        return [{}] * len(equation.outvars)
    name, jaxprs, times = nested_in(equation)
    if times is not None and len(jaxprs) == 1 and len(jaxprs[0].invars) == len(inputs):
        return (
            _repeated(equation, jaxprs[0], inputs) if name == "scan" else flows(jaxprs[0], inputs)
        )
    result: dict[str, _Steps] = {}
    for position, flow in enumerate(inputs):
        for path, steps in flow.items():  # a path comes twice in `log + log`
            result[path] = _NO_TOTAL if path in result else _continued(steps, equation, position)
    return [result] * len(equation.outvars)


def _continued(steps: _Steps, equation: JaxprEqn, position: int) -> _Steps:
    """The steps to an equation's result, given those to one of its operands."""
    name, given = equation.primitive.name, cast(Any, equation.invars[position].aval)
    if name == "transpose" and len(steps.axes) in (0, given.ndim):
        axes = tuple((steps.axes or range(given.ndim))[n] for n in equation.params["permutation"])
        return steps._replace(axes=() if axes == tuple(range(given.ndim)) else axes)
    dtype = equation.params.get("new_dtype", given.dtype)
    if name in _NO_ARITHMETIC and can_hold(dtype, given.dtype):
        return steps
    total = _EITHER_SIDE.get(name) or (_FIRST_OPERAND.get(name) if position == 0 else None)
    return steps._replace(operations=steps.operations | {total})


def _repeated(scan: JaxprEqn, body: Jaxpr, inputs: list[Flow]) -> list[Flow]:
    """Follow a loop's body until its carry brings nothing new."""

    def unsliced(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.shape == b.aval.shape for a, b in zip(outer, inner, strict=True))

    end = unsliced(scan.invars, body.invars)  # constants come first, then the carry
    start = end - unsliced(scan.outvars, body.outvars)
    while True:
        outputs, before = flows(body, inputs), inputs
        carry = map(_either, inputs[start:end], outputs)
        if (inputs := [*inputs[:start], *carry, *inputs[end:]]) == before:
            return outputs


def _either(one: Flow, other: Flow) -> Flow:
    def joined(a: _Steps, b: _Steps) -> _Steps:
        return _Steps(a.operations | b.operations | ({None} if a.axes != b.axes else set()), a.axes)

    return {**one, **other} | {path: joined(one[path], other[path]) for path in one.keys() & other}
