"""Compile once for all the sharded weights that are made in the same way.

Each `Initializer` is traced to a jaxpr of its own, and `jit` tells functions apart by identity. So
jaxprs that do the same thing are given one function.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from treemod.run.jaxprs import evaluate

Function = Callable[[list[Any], Any], list[Any]]


@dataclasses.dataclass(frozen=True)
class _Program:
    """A jaxpr without the values of its constants, which the cache must not keep alive."""

    form: Hashable
    constvars: Sequence[Var] = dataclasses.field(compare=False)
    invars: Sequence[Var] = dataclasses.field(compare=False)
    outvars: Sequence[Var | Literal] = dataclasses.field(compare=False)
    eqns: Sequence[JaxprEqn] = dataclasses.field(compare=False)


class _NotShared(Exception):
    """A jaxpr has an array built into it, or a parameter that cannot be hashed."""


def function_of(jaxpr: Jaxpr) -> Function:
    """`f(consts, key)`, which under `jit` gives a jaxpr's outputs with their eager bits."""
    parts = jaxpr.constvars, jaxpr.invars, jaxpr.outvars, jaxpr.eqns
    try:
        return _shared_function(_Program(_form(jaxpr), *parts))
    except _NotShared:
        return _new_function(_Program(None, *parts))


def _new_function(program: _Program) -> Function:
    def initialize(consts: list[Any], key: Any) -> list[Any]:
        return evaluate(program, consts, [key], stepwise=True)

    return initialize


_shared_function = functools.lru_cache(maxsize=256)(_new_function)


def _form(jaxpr: Any) -> Hashable:
    """A value that is equal for two jaxprs only if they compute the same from their inputs."""
    numbers: dict[Var, int] = {}

    def name(var: Any) -> Hashable:
        if not isinstance(var, Literal):
            return var.aval, numbers.setdefault(var, len(numbers))
        if not isinstance(var.val, int | float | complex | np.generic | np.ndarray):
            raise _NotShared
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
            raise _NotShared
        return _form(getattr(value, "jaxpr", value))
    if type(value) in (tuple, list):
        return tuple(map(_parameter_form, value))
    if isinstance(value, float | complex | np.generic):
        return repr(value)  # 0.0 == -0.0
    try:
        hash(value)
    except TypeError:
        raise _NotShared from None
    return type(value), value
