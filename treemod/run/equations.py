"""Read a jaxpr: which jaxprs an equation runs, how often, and in which named scopes."""

import math
from collections.abc import Container, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
from jax.extend import core

# Primitives that run the jaxprs in their parameters, once unless `_times` says otherwise.
CONTAINERS = frozenset(
    """call closed_call composite cond custom_jvp_call custom_partitioning custom_vjp_call
    custom_vmap_call eval_jaxpr jit remat2 run_state scan shard_map xla_metadata_call
    """.split()  # noqa: SIM905
)
# The classes that take their place when `jax_scan3`, `jax_remat3` and their like are on.
_HI_CONTAINERS = {
    "CustomJVPTraced": "custom_jvp_call",
    "CustomVJPTraced": "custom_vjp_call",
    "RematTraced": "remat2",
    "Scan3": "scan",
}

Names: TypeAlias = tuple[str, ...]  # a name stack, outermost first
TRANSPOSED = "transpose()"  # the name around what reverse-mode differentiation made
RECOMPUTED = "rematted_computation"  # and around what `jax.checkpoint` runs again


class Nested(NamedTuple):
    """The jaxprs that an equation runs."""

    name: str
    jaxprs: list[core.Jaxpr]
    times: int | None  # how often it runs them; None if that is not known


def nested_in(equation: core.JaxprEqn) -> Nested:
    name, params = equation.primitive.name, equation.params
    if name == "call_hi_primitive":
        operation = params["_prim"]
        if type(operation).__name__ not in _HI_CONTAINERS:
            return _expanded(operation)
        name, params = _HI_CONTAINERS[type(operation).__name__], operation.params
    return Nested(name, list(_jaxprs_in(params)), _times(name, params))


def _expanded(operation: Any) -> Nested:
    """A primitive of `jax.experimental.hijax` does the work of its `expand` method."""
    name = type(operation).__name__
    try:
        return Nested(name, [jax.make_jaxpr(operation.expand)(*operation.in_avals).jaxpr], 1)
    except (NotImplementedError, NameError):  # it has none, or it needs an axis that is not bound
        return Nested(name, [], None)


def _jaxprs_in(params: Mapping[str, Any]) -> Iterator[core.Jaxpr]:
    for value in params.values():
        for item in value if type(value) is tuple else (value,):
            if isinstance(item, jax.stages.Traced):
                item = item.jaxpr
            if isinstance(item, core.Jaxpr):
                yield item
            elif hasattr(item, "consts") and hasattr(item, "jaxpr"):
                yield item.jaxpr


def _times(name: str, params: Mapping[str, Any]) -> int | None:
    if name == "scan":
        return params["length"]
    if name == "shard_map":
        mesh = params["mesh"]
        axes = params.get("manual_axes", params.get("newly_manual_axes", mesh.axis_names))
        return math.prod(mesh.shape[axis] for axis in axes)
    return 1 if name in CONTAINERS else None


def names_of(equation: core.JaxprEqn) -> Names:
    """The scopes and transforms around an equation. Those around its jaxpr are not among them."""
    stack = equation.source_info.name_stack.stack
    return tuple(f"{e.name}()" if type(e).__name__ == "Transform" else e.name for e in stack)


def repeats(jaxpr: core.Jaxpr, scopes: Container[str], times: int = 1) -> dict[str, int]:
    """How often each named scope that has an equation runs, given the `scan`s around it."""
    found: dict[str, int] = {}
    for equation in jaxpr.eqns:
        found |= {name: times for name in names_of(equation) if name in scopes}
        name, jaxprs, length = nested_in(equation)
        steps = length if name == "scan" and length is not None else 1
        for inner in jaxprs:
            for scope, count in repeats(inner, scopes, times * steps).items():
                found.setdefault(scope, count)
    return found
