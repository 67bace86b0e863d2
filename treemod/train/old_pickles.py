"""Whether an optimizer that was pickled before `conjugate=` was required conjugates gradients."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, Var, jaxprs_in_params

from treemod.train.transformation import Transformation, is_complex
from treemod.train.view import Arrays


def conjugates_by_itself(
    tx: Transformation, grads: Arrays, state: Any, params: Arrays, extra: dict[str, Any]
) -> bool:
    """Whether complex gradients reach the updates, and only by way of a `conj`."""
    leaves, treedef = jax.tree.flatten(grads)
    paths = [path for path in grads if any(map(is_complex, jax.tree.leaves(grads[path])))]
    stand_ins = {"grad": params, "grad_fn": lambda *_, **__: params}
    stand_ins |= dict.fromkeys(["value_fn", "obj_fn"], lambda *_, **__: jnp.zeros(()))
    extra = {name: stand_ins.get(name, value) for name, value in extra.items()}

    def step(leaves: list[Any]) -> list[Any]:
        updates, _ = tx.update(treedef.unflatten(leaves), state, params, extra)
        return [updates.get(path) for path in paths]

    try:
        jaxpr = jax.make_jaxpr(step)(leaves).jaxpr
    except (TypeError, ValueError):  # it needs concrete values, or the step will fail too
        return False
    starts = list(map(is_complex, leaves))
    return any(_reached(jaxpr, starts, None)) and not any(_reached(jaxpr, starts, "conj"))


def _reached(jaxpr: Jaxpr, starts: list[bool], without: str | None) -> list[bool]:
    """Which outputs depend on the marked inputs, other than through the primitive `without`."""
    reached = {var for var, is_start in zip(jaxpr.invars, starts, strict=True) if is_start}

    def read(variables: Any) -> list[bool]:
        return [isinstance(var, Var) and var in reached for var in variables]

    for eqn in jaxpr.eqns:
        name, given = eqn.primitive.name, read(eqn.invars)
        if name in ("jit", "cond"):
            for inner in jaxprs_in_params(eqn.params):
                ends = _reached(inner, given[1:] if name == "cond" else given, without)
                reached.update(var for var, end in zip(eqn.outvars, ends, strict=True) if end)
        elif name != without and any(given):
            reached.update(eqn.outvars)
    return read(jaxpr.outvars)
