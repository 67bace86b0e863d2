"""Compile once for all the sharded weights that are made in the same way.

Each `Initializer` is traced to a jaxpr of its own, and `jit` tells functions apart by identity. So
jaxprs that do the same thing are given one function.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from jax.extend.core import Jaxpr, Literal

from treemod.run.jaxprs import evaluate

Function = Callable[[list[Any], Any], list[Any]]


@dataclasses.dataclass(frozen=True)
class _Program:
    form: Hashable
    jaxpr: Jaxpr = dataclasses.field(compare=False)


def function_of(jaxpr: Jaxpr) -> Function:
    """`f(consts, key)`, which under `jit` gives a jaxpr's outputs with their eager bits."""
    try:
        return _function(_Program(_form(jaxpr), jaxpr))
    except TypeError:  # a few primitives have parameters that cannot be hashed
        return _function(_Program(object(), jaxpr))


@functools.lru_cache(maxsize=256)
def _function(program: _Program) -> Function:
    def initialize(consts: list[Any], key: Any) -> list[Any]:
        return evaluate(program.jaxpr, consts, [key], stepwise=True)

    return initialize


def _form(jaxpr: Any) -> Hashable:
    """A value that is equal for two jaxprs only if they compute the same.

    Inner jaxprs and callbacks count by identity. JAX caches those of its samplers.
    """
    numbers: dict[Any, int] = {}

    def name(var: Any) -> Hashable:
        if isinstance(var, Literal):
            return var.aval, np.asarray(var.val).tobytes()
        return var.aval, numbers.setdefault(var, len(numbers))

    def names(*groups: Any) -> Hashable:
        return tuple(tuple(map(name, group)) for group in groups)

    inputs = names(jaxpr.constvars, jaxpr.invars)
    steps = [(e.primitive, *e.params.items(), names(e.invars, e.outvars)) for e in jaxpr.eqns]
    return inputs, *steps, names(jaxpr.outvars)
