"""Cut jaxprs down, and evaluate them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr
from jax.ref import AbstractRef

from treemod.core.arrays import is_typed_key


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
