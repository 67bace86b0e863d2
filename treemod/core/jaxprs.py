"""Walk jaxprs, cut them down and evaluate them."""

import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr
from jax.ref import AbstractRef

from treemod.core.arrays import is_typed_key

# Read a jaxpr: which jaxprs an equation runs, how often, and in which named scopes.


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


# Cut jaxprs down, and evaluate them.


def pruned(jaxpr: Any, used: Sequence[bool]) -> Any:
    """A jaxpr with only the used outputs, and with its inner transforms cut down to them."""
    return dce_jaxpr(jaxpr, used, instantiate=True)[0]


def needed_equations(jaxpr: Any) -> list[Any]:
    """The equations that a jaxpr's outputs depend on, in order."""
    needed = {var for var in jaxpr.outvars if isinstance(var, core.Var)}
    equations = []
    for equation in reversed(jaxpr.eqns):
        may_write = [var for var in equation.invars if isinstance(var.aval, AbstractRef)]
        if not needed.isdisjoint([*equation.outvars, *may_write]):
            equations.append(equation)
            needed.update(var for var in equation.invars if isinstance(var, core.Var))
    return equations[::-1]


def evaluate(
    jaxpr: Any,
    consts: Sequence[Any],
    args: Sequence[Any],
    *,
    stepwise: bool = False,
) -> list[Any]:
    """Compute a jaxpr's outputs, and nothing that they don't need, not even side effects.

    `stepwise` keeps XLA from reordering arithmetic between equations, so that the result under
    `jit` has the same bits as the eager one.
    """
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

    def read(var: Any) -> Any:
        return var.val if isinstance(var, core.Literal) else values[var]

    for equation in needed_equations(jaxpr):
        primitive, inputs = equation.primitive, list(map(read, equation.invars))
        if stepwise:
            inputs = list(map(_behind_barrier, inputs))
        results = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
        results = results if primitive.multiple_results else [results]
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _behind_barrier(x: Any) -> Any:
    """Keys and refs have no arithmetic, and a barrier would use up a key and hide a ref."""
    return x if isinstance(x, jax.Ref) or is_typed_key(x) else jax.lax.optimization_barrier(x)


def as_if_eager(f: Callable[..., Any], *args: Any) -> Any:
    """`f(*args)`, a single array, with the bits it has outside `jit`."""
    closed = jax.make_jaxpr(f)(*args)
    return evaluate(closed.jaxpr, closed.consts, args, stepwise=True)[0]
