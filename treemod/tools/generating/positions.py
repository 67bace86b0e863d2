"""Check that a step gives the first causal attention what one pass over the prompt gives it.

That shows positions that start again in each call, or that count padding, however they are made.
Each of these calls of the model ends at that layer, so little more than the embedding is traced.
"""

from typing import Any

import jax
import jax.numpy as jnp

from treemod.core.kinds import Cache, is_kind
from treemod.core.paths import leaf_sites
from treemod.core.tracing import trace_state
from treemod.module import Module
from treemod.nn.attention import MultiHeadAttention
from treemod.nn.remat import Remat
from treemod.run.arguments import Method
from treemod.run.scope import Call, Hook, with_own_traces, within

_ROUNDING = 0.02  # of a vector's norm; a few roundings to bfloat16 stay well below it


def last_slots(real: jax.Array) -> jax.Array:
    """True for each row's last real token."""
    slots = jnp.arange(real.shape[1])[None]
    return slots == jnp.where(real, slots, 0).max(-1, keepdims=True)


def has_own_cache(model: Module) -> bool:
    """If so, many layers may come before the first attention, and their rounding has no bound."""
    owners = (site.owner for site in leaf_sites(model) if is_kind(site.kind, Cache))
    return any(owner and not isinstance(owner.value, MultiHeadAttention) for owner in owners)


def rows_that_differ(
    empty: Module, filled: Module, method: Method, ids: jax.Array, mask: Any, last: jax.Array
) -> jax.Array:
    """For each row, whether its `last` token's inputs depend on the cache or on the padding.

    `filled` is the model after all the tokens before that one, and `empty` is before any.
    """

    def inputs(model: Module, ids: jax.Array, real: jax.Array) -> dict[str, jax.Array]:
        return _inputs_of_last(model, method, ids, real, mask is not None)

    real = jnp.ones(ids.shape, bool) if mask is None else mask
    step = inputs(filled, last[:, None], jnp.ones((len(ids), 1), bool))
    passes = [inputs(empty, ids, real)]
    if mask is not None:
        order = (jnp.arange(ids.shape[1])[None] + mask.argmax(-1)[:, None]) % ids.shape[1]
        alone = inputs(empty, *(jnp.take_along_axis(x, order, 1) for x in (ids, mask)))
        alone.pop("positions", None)  # the attention sees only their differences
        passes.append(alone)
    rows = jnp.zeros(len(ids), bool)
    for whole in passes:
        for name, x in whole.items():
            if name in step and step[name].shape == x.shape:
                slack = _ROUNDING if name == "vectors" else 1e-6
                rows |= ((step[name] - x) ** 2).sum(-1) > slack**2 * (x**2).sum(-1)
    return rows


class _Reached(BaseException):  # so that no `except Exception` in a model catches it
    pass


class _StopAtAttention(Hook):
    """Gives the first causal attention's call, or that of the `Scan` or the like around it."""

    def __init__(self) -> None:
        self.trace = trace_state()

    def exit(self, call: Call, output: Any) -> Any:
        # Not on entry: the layer refuses a mask that leaves out its cache only for several tokens.
        if isinstance(call.module, MultiHeadAttention) and call.module.causal:
            inner = [each for each in call.and_callers() if each.trace != self.trace]
            outer = next(each for each in call.and_callers() if each.trace == self.trace)
            # A block inside the transform may add the cache's lengths to the positions itself.
            given = [each.kwargs["positions"] for each in inner if "positions" in each.kwargs]
            raise _Reached(outer, all(each is call.kwargs.get("positions") for each in given))
        return output


def _inputs_of_last(
    model: Module, method: Method, ids: jax.Array, real: jax.Array, takes_mask: bool
) -> dict[str, jax.Array]:
    """What that call is given for each row's last real token, with the axes `(batch, n)`."""
    inputs = (ids, real) if takes_mask else (ids,)
    while isinstance(model, Remat) and isinstance(method, str):  # it would hide the embedding too
        model = model.module
    try:
        with with_own_traces():  # a cached trace would pass over the hook
            within(lambda: model.apply(*inputs, call_method=method), hooks=(_StopAtAttention(),))
        return {}
    except _Reached as reached:
        call, has_final_positions = reached.args
    x, positions = next(iter(call.args), call.kwargs.get("inputs_q")), call.kwargs.get("positions")
    found = {}
    if isinstance(x, jax.Array) and x.shape[:-1] == ids.shape:
        found["vectors"] = x
    shapes = ids.shape, ids.shape[1:], (1, ids.shape[1])
    if has_final_positions and getattr(positions, "shape", None) in shapes:
        found["positions"] = jnp.asarray(positions).reshape(-1, ids.shape[1], 1)
    is_last = last_slots(real)[..., None]
    return {name: jnp.where(is_last, x.astype("float32"), 0).sum(1) for name, x in found.items()}
