"""Tell which JAX transform is running, and evaluate jaxprs."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.core
from jax.extend import core

trace_state: Callable[[], Any] = core.get_opaque_trace_state

with jax.core.eval_context():
    _EAGER = trace_state()


def is_eager() -> bool:
    return trace_state() == _EAGER


def current_trace() -> Any:
    with core.take_current_trace() as trace:
        return trace


@contextlib.contextmanager
def under(trace: Any) -> Iterator[None]:
    """Compute as if no transform had been entered since `trace` was current."""
    with core.set_current_trace(trace):
        yield


def is_tracer(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def needed_equations(jaxpr: Any, outputs: Sequence[Any]) -> list[Any]:
    """The equations that some of a jaxpr's output variables depend on, in order."""
    needed = {var for var in outputs if isinstance(var, core.Var)}
    equations = []
    for equation in reversed(jaxpr.eqns):
        if not needed.isdisjoint(equation.outvars):
            equations.append(equation)
            needed.update(var for var in equation.invars if isinstance(var, core.Var))
    return equations[::-1]


def evaluate(
    jaxpr: Any,
    consts: Sequence[Any],
    args: Sequence[Any],
    outputs: Sequence[Any] | None = None,
    *,
    stepwise: bool = False,
) -> list[Any]:
    """Compute some output variables of a jaxpr, or all, and nothing that they don't need.

    `stepwise` keeps XLA from reordering arithmetic between equations, so that the result under
    `jit` has the same bits as the eager one.
    """
    outputs = list(jaxpr.outvars if outputs is None else outputs)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

    def read(var: Any) -> Any:
        return var.val if isinstance(var, core.Literal) else values[var]

    for equation in needed_equations(jaxpr, outputs):
        primitive, inputs = equation.primitive, list(map(read, equation.invars))
        if stepwise and inputs:
            inputs = jax.lax.optimization_barrier(inputs)
        results = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
        results = results if primitive.multiple_results else [results]
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, outputs))


def as_if_eager(f: Callable[..., Any], *args: Any) -> Any:
    """`f(*args)`, a single array, with the bits it has outside `jit`."""
    closed = jax.make_jaxpr(f)(*args)
    return evaluate(closed.jaxpr, closed.consts, args, stepwise=True)[0]
