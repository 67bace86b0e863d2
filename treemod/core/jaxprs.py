"""Walk jaxprs, cut them down and evaluate them.

A jaxpr is JAX's record of a traced function: a list of equations, some of which run other jaxprs.
`walk_equations` visits them all. `propagate` carries a value of your choice from inputs to outputs.
"""

import collections
import contextlib
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.interpreters.partial_eval import dce_jaxpr
from jax.ref import AbstractRef

from treemod.core.arrays import is_typed_key

V = TypeVar("V")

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
_LEAN = "treemod_lean"


def lean_scope(passes: Fraction | None = None) -> contextlib.AbstractContextManager[object]:
    """A name around work that a layer rearranges to save memory, to count it as in its plain form.

    What a `checkpoint` inside it recomputes does not count. A `scan` inside it counts as `passes`
    runs of its body, whatever it skips or repeats.
    """
    ratio = () if passes is None else passes.as_integer_ratio()
    return jax.named_scope("-".join([_LEAN, *map(str, ratio)]))


def split_at_lean_scope(names: Names) -> tuple[Names, Names]:
    """The names outside any `lean_scope`, and the rest."""
    start = next((i for i, name in enumerate(names) if name.startswith(_LEAN)), len(names))
    return names[:start], names[start:]


def lean_passes(names: Names) -> Fraction | None:
    ratios = (name.split("-")[1:] for name in names if name.startswith(f"{_LEAN}-"))
    return next((Fraction(*map(int, ratio)) for ratio in ratios), None)


class Nested(NamedTuple):
    """The jaxprs that an equation runs."""

    name: str
    jaxprs: list[Jaxpr]
    times: int | None  # how often it runs them; None if that is not known


def nested_in(equation: JaxprEqn) -> Nested:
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


def _jaxprs_in(params: Mapping[str, Any]) -> Iterator[Jaxpr]:
    for value in params.values():
        for item in value if isinstance(value, tuple) else (value,):
            if isinstance(item, jax.stages.Traced):
                item = item.jaxpr
            if isinstance(item, Jaxpr):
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


def carry_of(scan: JaxprEqn) -> slice:
    """Where a scan's carry is among its operands. Constants come before it, and `xs` after."""
    body = nested_in(scan).jaxprs[0]

    def count_unsliced(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.shape == b.aval.shape for a, b in zip(outer, inner, strict=True))

    end = count_unsliced(scan.invars, body.invars)
    return slice(end - count_unsliced(scan.outvars, body.outvars), end)


def names_of(equation: JaxprEqn) -> Names:
    """The scopes and transforms around an equation. Those around its jaxpr are not among them."""
    stack = equation.source_info.name_stack.stack
    return tuple(f"{e.name}()" if type(e).__name__ == "Transform" else e.name for e in stack)


class Visit(NamedTuple):
    """An equation, and where it is."""

    equation: JaxprEqn
    inside: tuple[Nested, ...]  # what runs it, outermost first


def walk_equations(jaxpr: Jaxpr, inside: tuple[Nested, ...] = ()) -> Iterator[Visit]:
    """Every equation of a jaxpr, each followed by those that it runs."""
    for equation in jaxpr.eqns:
        yield Visit(equation, inside)
        nested = nested_in(equation)
        for inner in nested.jaxprs:
            yield from walk_equations(inner, (*inside, nested))


def count_uses(jaxpr: Jaxpr) -> collections.Counter[Var]:
    """How often a jaxpr's own equations read each variable."""
    operands = (var for equation in jaxpr.eqns for var in equation.invars)
    return collections.Counter(var for var in operands if isinstance(var, Var))


def propagate(
    jaxpr: Jaxpr,
    inputs: Iterable[V],
    rule: Callable[[JaxprEqn, list[V]], Iterable[V]],
    constant: Callable[[Any], V],
    *,
    consts: Iterable[V] | None = None,
    equations: Sequence[JaxprEqn] | None = None,
) -> list[V]:
    """A value for each output of a jaxpr, given one for each input.

    Args:
        jaxpr: What to read.
        inputs: A value for each of its inputs: an array, or any fact about one.
        rule: Gives the values of an equation's results from those of its operands. To look into
            an inner jaxpr, it calls `propagate` again.
        constant: Gives the value of a literal, and of each constant if `consts` is not given.
        consts: A value for each of its constants.
        equations: Those to follow, if not all.
    """
    consts = map(constant, jaxpr.constvars) if consts is None else consts
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *inputs], strict=True))

    def read(variables: Sequence[Var | Literal]) -> list[V]:
        return [values[var] if isinstance(var, Var) else constant(var) for var in variables]

    for equation in jaxpr.eqns if equations is None else equations:
        values.update(zip(equation.outvars, rule(equation, read(equation.invars)), strict=True))
    return read(jaxpr.outvars)


def bind(equation: JaxprEqn, operands: Sequence[Any], **changes: Any) -> list[Any]:
    """Run an equation on these operands, with any changes to its parameters."""
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params | changes))
    return list(results) if primitive.multiple_results else [results]


def pruned(jaxpr: Any, used: Sequence[bool]) -> Any:
    """A jaxpr with only the used outputs, and with its inner transforms cut down to them."""
    return dce_jaxpr(jaxpr, used, instantiate=True)[0]


def needed_equations(jaxpr: Any) -> list[Any]:
    """The equations that a jaxpr's outputs depend on, in order."""
    needed = {var for var in jaxpr.outvars if isinstance(var, Var)}
    equations = []
    for equation in reversed(jaxpr.eqns):
        may_write = [var for var in equation.invars if isinstance(var.aval, AbstractRef)]
        if not needed.isdisjoint([*equation.outvars, *may_write]):
            equations.append(equation)
            needed.update(var for var in equation.invars if isinstance(var, Var))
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

    def run(equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        return bind(equation, list(map(_behind_barrier, operands)) if stepwise else operands)

    needed = needed_equations(jaxpr)
    return propagate(jaxpr, args, run, lambda literal: literal.val, consts=consts, equations=needed)


def _behind_barrier(x: Any) -> Any:
    """Keys and refs have no arithmetic, and a barrier would use up a key and hide a ref."""
    return x if isinstance(x, jax.Ref) or is_typed_key(x) else jax.lax.optimization_barrier(x)


def as_if_eager(f: Callable[..., Any], *args: Any) -> Any:
    """`f(*args)`, a single array, with the bits it has outside `jit`."""
    closed = jax.make_jaxpr(f)(*args)
    return evaluate(closed.jaxpr, closed.consts, args, stepwise=True)[0]


class _HasNoForm(Exception):
    pass


def form_of(jaxpr: Jaxpr) -> Hashable | None:
    """A value that is equal for two jaxprs only if they compute the same from their inputs.

    None if the jaxpr has an array built into it, or a parameter that cannot be hashed.
    """
    try:
        return _form(jaxpr)
    except _HasNoForm:
        return None


def _form(jaxpr: Any) -> Hashable:
    numbers: dict[Var, int] = {}

    def name(var: Any) -> Hashable:
        if not isinstance(var, Literal):
            return var.aval, numbers.setdefault(var, len(numbers))
        if not isinstance(var.val, int | float | complex | np.generic | np.ndarray):
            raise _HasNoForm
        return var.aval, np.asarray(var.val).tobytes()

    def names(*groups: Sequence[Any]) -> Hashable:
        return tuple(tuple(map(name, group)) for group in groups)

    inputs = names(jaxpr.constvars, jaxpr.invars)
    steps = [(_operation_form(e), names(e.invars, e.outvars)) for e in jaxpr.eqns]
    return inputs, *steps, names(jaxpr.outvars)


def _operation_form(equation: JaxprEqn) -> Hashable:
    params = dict(equation.params)
    if equation.primitive.name == "call_hi_primitive":  # such as a loop, under `jax_scan3`
        params["_prim"] = type(params["_prim"]), *params["_prim"].params.items()
    return equation.primitive, equation.ctx, _parameter_form(tuple(params.items()))


def _parameter_form(value: Any) -> Hashable:
    if isinstance(value, Jaxpr | ClosedJaxpr):
        if getattr(value, "consts", None):
            raise _HasNoForm
        return _form(getattr(value, "jaxpr", value))
    if type(value) in (tuple, list):
        return tuple(map(_parameter_form, value))
    if isinstance(value, float | complex | np.generic):
        return repr(value)  # 0.0 == -0.0
    try:
        hash(value)
    except TypeError:
        raise _HasNoForm from None
    return type(value), value
