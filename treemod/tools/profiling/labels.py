"""Rewrite a jaxpr so that each compiled operation belongs to one module, and says which.

XLA fuses operations across modules, so an array that passes from one module to another goes through
an `optimization_barrier`. This is done after differentiation, which therefore never sees a barrier.
Each equation's name stack becomes one short label, which XLA keeps in the compiled text.
"""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
from jax.extend import core, source_info_util

from treemod.core.jaxprs import (
    CONTAINERS,
    RECOMPUTED,
    TRANSPOSED,
    Names,
    names_of,
    propagate,
    split_at_lean_scope,
)
from treemod.tools.profiling.places import ModulePlace

PASSES = "forward", "backward", "recomputed"
LABEL = re.compile(r"treemod_account_(\d+)")

# The primitives whose inner jaxprs are rewritten. Any other, such as a Pallas kernel, stays whole.
_OPENED = CONTAINERS - {"custom_partitioning"} | {"custom_linear_solve", "while"}
_BRANCH = "cond()"  # a name around the branches of a `cond`


class Account(NamedTuple):
    """What an operation's time and work are charged to."""

    place: ModulePlace | None  # None outside all modules
    phase: str  # one of `PASSES`


class _Operand(NamedTuple):
    var: Any
    maker: Account | None  # None for a constant
    fenced: dict[ModulePlace | None, core.Var]  # what each other module reads in its place


class Labeller:
    def __init__(self, places: Mapping[str, ModulePlace]) -> None:
        self._places = places
        self.numbers: dict[Account, int] = {}  # the number in each account's label
        self.in_branches: set[ModulePlace | None] = set()  # the modules that a `cond` calls

    def _place(self, names: Names) -> ModulePlace | None:
        return next((self._places[name] for name in reversed(names) if name in self._places), None)

    def account(self, names: Names) -> Account:
        place = self._place(names)
        if RECOMPUTED in split_at_lean_scope(names)[0]:
            return Account(place, "recomputed")
        return Account(place, "backward" if TRANSPOSED in names else "forward")

    def rewrite(self, jaxpr: Any, around: Names = ()) -> Any:
        """Copy a jaxpr. An inner one that several modules share gets a copy for each."""
        if not isinstance(jaxpr, core.Jaxpr):
            return core.ClosedJaxpr(self.rewrite(jaxpr.jaxpr, around), jaxpr.consts)
        here, equations = self.account(around), list[core.JaxprEqn]()

        def read(array: _Operand, reader: Account) -> Any:
            if array.maker is None or reader.place == array.maker.place or not _is_large(array.var):
                return array.var
            if reader.place not in array.fenced:
                # Each reader's barrier follows the last, or XLA would merge work on one operand.
                last, new = [array.var, *array.fenced.values()][-1], core.Var(array.var.aval)
                barrier = core.new_jaxpr_eqn(
                    [last], [new], jax.lax.optimization_barrier_p, {}, core.no_effects
                )
                # An operation that loses its label gets its reader's, which is then still its own.
                equations.append(self._labelled(barrier, array.maker))
                array.fenced[reader.place] = new
            return array.fenced[reader.place]

        def copy(equation: core.JaxprEqn, arrays: list[_Operand]) -> list[_Operand]:
            names = around + names_of(equation)
            account, params = self.account(names), equation.params
            if _BRANCH in names and account.place != self._place(names[: names.index(_BRANCH)]):
                self.in_branches.add(account.place)
            if equation.primitive.name in _OPENED:
                names += (_BRANCH,) if equation.primitive.name == "cond" else ()
                params = {key: self._parameter(value, names) for key, value in params.items()}
            operands = [read(array, account) for array in arrays]
            equations.append(self._labelled(equation, account, invars=operands, params=params))
            return [_Operand(var, account, {}) for var in equation.outvars]

        inputs = [_Operand(var, here, {}) for var in jaxpr.invars]
        results = propagate(jaxpr, inputs, copy, lambda constant: _Operand(constant, None, {}))
        outputs = [read(array, here) for array in results]
        return jaxpr.replace(eqns=equations, outvars=outputs)

    def _labelled(self, equation: core.JaxprEqn, account: Account, **changes: Any) -> core.JaxprEqn:
        number = self.numbers.setdefault(account, len(self.numbers))
        stack = source_info_util.new_name_stack(f"treemod_account_{number}")
        return equation.replace(
            source_info=equation.source_info.replace(name_stack=stack), **changes
        )

    def _parameter(self, value: Any, names: Names) -> Any:
        if type(value) is tuple:  # such as the branches of a `cond`
            return tuple(self._parameter(item, names) for item in value)
        if hasattr(value, "_make"):  # a named tuple, such as a linear solver's functions
            return value._make(self._parameter(tuple(value), names))
        is_jaxpr = isinstance(value, core.Jaxpr | core.ClosedJaxpr)
        return self.rewrite(value, names) if is_jaxpr else value


def _is_large(var: Any) -> bool:
    """Whether this is an array of several numbers. XLA must still see through a loop's counter."""
    return (
        isinstance(var.aval, jax.core.ShapedArray)
        and math.prod(var.aval.shape) > 1
        and var.aval.dtype != jax.dtypes.float0
        and not jnp.issubdtype(var.aval.dtype, jax.dtypes.extended)
    )
