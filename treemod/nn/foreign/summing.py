"""Evaluate a 16-bit jaxpr so that its backward pass adds up in float32.

Whatever repeats a value is a sum in the backward pass, and in bfloat16 a sum stops growing after
256 equal terms. So a value is widened before it is repeated, and rounded back afterwards.
"""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
from jax.extend import core, source_info_util

from treemod.core import jaxprs
from treemod.core.jaxprs import CONTAINERS, nested_in
from treemod.placement.dtypes import BFLOAT16, FLOAT32

_NARROW = (BFLOAT16, jnp.dtype("float16"))
# These repeat the elements of their operand, or add them up.
_ALWAYS_WIDENED = frozenset({"broadcast_in_dim", "tile", "gather", "dynamic_slice", "reduce_sum"})
# These may broadcast one operand against another. The shapes do not show whether they will, since
# a `vmap` around the call may batch only one of them.
_BROADCASTING = frozenset(
    """add atan2 clamp concatenate div dynamic_update_slice max min mul pad pow rem scatter
    scatter-add select_n stack sub""".split()  # noqa: SIM905
)
# The results of `_retrace`. Without them, each eager call would compile the module's `jit`s again.
_RETRACED: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


class Context(NamedTuple):
    who: str  # the module, for errors
    # JAX transposes a custom JVP rule, and that can fail if the rule has a `checkpoint` in it.
    in_jvp_rule: bool = False


def evaluate(context: Context, closed: Any, *args: Any) -> list[Any]:
    """The outputs of a jaxpr, in their own dtypes. Its 16-bit arguments may be given widened."""
    jaxpr, consts = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
    uses = jaxprs.count_uses(jaxpr)

    def stored(variables: Any, results: Any) -> list[Any]:
        """Each use of a value is a term of its gradient, so one with many uses is widened."""
        return [
            _widen(x) if uses[var] > 2 else x for var, x in zip(variables, results, strict=True)
        ]

    def run(equation: Any, operands: list[Any]) -> list[Any]:
        source = equation.source_info
        names = source_info_util.current_name_stack() + source.name_stack
        with source_info_util.user_context(source.traceback, name_stack=names):
            inputs = list(map(_cast_back, operands, equation.invars))
            with equation.ctx.manager:
                results = _run(context, equation, inputs)
            return stored(equation.outvars, map(_cast_back, results, equation.outvars))

    consts, inputs = stored(jaxpr.constvars, consts), stored(jaxpr.invars, args)
    outputs = jaxprs.propagate(jaxpr, inputs, run, lambda literal: literal.val, consts=consts)
    return list(map(_cast_back, outputs, jaxpr.outvars))


def _run(context: Context, equation: Any, inputs: list[Any]) -> Any:
    """The results of an equation, which may be wider than it declares."""

    def bind(*inputs: Any, **changes: Any) -> list[Any]:
        return jaxprs.bind(equation, inputs, **changes)

    name, params = nested_in(equation).name, equation.params
    operands = (var for each in _nested_equations(equation) for var in _arrays(each))
    if not any(_is_narrow(var.aval) for var in operands):
        return bind(*inputs)
    may_broadcast = name in _BROADCASTING and len(_arrays(equation)) > 1
    if name in _ALWAYS_WIDENED or may_broadcast:
        if name == "scatter-add":
            add = jax.make_jaxpr(jax.lax.add)(FLOAT32.type(0), FLOAT32.type(0))
            return bind(*map(_widen, inputs), update_jaxpr=add.jaxpr)
        if name in ("mul", "div") and not context.in_jvp_rule:
            # The backward pass saves the operands. With `checkpoint`, it saves them in 16 bits.
            return jax.checkpoint(lambda *xs: bind(*map(_widen, xs)), prevent_cse=False)(*inputs)
        return bind(*map(_widen, inputs))
    if name == "cond":  # under `vmap`, it broadcasts its operands
        wide = frozenset(range(len(inputs) - 1))
        branches = tuple(_retrace(context, branch, wide) for branch in params["branches"])
        return bind(*map(_widen, inputs), branches=branches)
    if name == "scan" and "jaxpr" in params:
        # Constants and carries have the same rank inside the loop. What is stacked stays narrow.
        body = params["jaxpr"]
        wide = _same_rank(equation.invars, body.in_avals)
        body = _retrace(context, body, wide, _same_rank(equation.outvars, body.out_avals))
        return bind(*(_widen(x) if n in wide else x for n, x in enumerate(inputs)), jaxpr=body)
    if name == "remat2" and "_prim" in params:
        old = params["_prim"]
        return bind(
            *inputs, _prim=type(old)(**old.params | {"jaxpr": _retrace(context, old.jaxpr)})
        )
    if name in ("jit", "remat2"):
        return bind(*inputs, jaxpr=_retrace(context, params["jaxpr"]))
    if name == "shard_map":
        inner = functools.partial(evaluate, context, params["jaxpr"])
        options = {key: params[key] for key in ("mesh", "in_specs", "out_specs", "check_vma")}
        axes = params.get("manual_axes", params.get("newly_manual_axes"))
        return jax.shard_map(lambda *xs: tuple(inner(*xs)), axis_names=axes, **options)(*inputs)
    if name == "custom_jvp_call":
        custom = jax.custom_jvp(lambda *xs: bind(*xs))
        in_rule = context._replace(in_jvp_rule=True)
        custom.defjvp(
            lambda *pair: _trace_and_evaluate(in_rule, functools.partial(jax.jvp, bind), *pair)
        )
        return custom(*inputs)
    if name in CONTAINERS:
        custom = jax.custom_vjp(lambda *xs: bind(*xs))
        custom.defvjp(functools.partial(jax.vjp, bind), functools.partial(_backward, context, name))
        return custom(*inputs)
    return bind(*inputs)


def _trace_and_evaluate(context: Context, f: Callable[..., Any], *args: Any) -> Any:
    closed, shapes = jax.make_jaxpr(f, return_shape=True)(*args)
    return jax.tree.structure(shapes).unflatten(evaluate(context, closed, *jax.tree.leaves(args)))


def _backward(context: Context, name: str, pull: Callable[..., Any], cotangents: Any) -> Any:
    """Run a backward pass that the module wrote. Its sums are widened; 16-bit loops are refused."""
    equations = (
        at.equation for at in jaxprs.walk_equations(jax.make_jaxpr(pull)(cotangents).jaxpr)
    )
    if name != "custom_vjp_call" or any(map(_is_narrow_loop, equations)):
        raise TypeError(
            f"{context.who} wraps a module whose `{name}` may add up gradients in 16 bits, where "
            "a sum can stop growing after 256 terms. Keep it out of autocast: "
            "`tm.nn.Foreign(module, dtype='float32')`."
        )
    return _trace_and_evaluate(context, lambda cotangents: pull(cotangents), cotangents)


def _is_narrow_loop(equation: Any) -> bool:
    name, bodies, _ = nested_in(equation)
    carried = equation.outvars if name == "while" else []
    if name == "scan":
        inside = [var.aval for var in bodies[0].outvars]
        carried = [equation.outvars[n] for n in _same_rank(equation.outvars, inside)]
    return any(_is_narrow(var.aval) for var in carried)


def _retrace(context: Context, old: Any, ins: Any = frozenset(), outs: Any = frozenset()) -> Any:
    """Rewrite an inner jaxpr with `evaluate`, and widen the inputs `ins` and outputs `outs`."""

    def f(*args: Any) -> list[Any]:
        return [_widen(x) if n in outs else x for n, x in enumerate(evaluate(context, old, *args))]

    known = _RETRACED.setdefault(old, {})
    if (context, ins, outs) not in known:
        avals = [var.aval for var in getattr(old, "jaxpr", old).invars]
        for n in ins:
            avals[n] = avals[n].update(dtype=FLOAT32) if _is_narrow(avals[n]) else avals[n]
        new = jax.make_jaxpr(f)(*avals)
        known[context, ins, outs] = new if hasattr(old, "consts") else new.jaxpr
    return known[context, ins, outs]


def _nested_equations(equation: Any) -> Iterator[Any]:
    yield equation
    for jaxpr in nested_in(equation).jaxprs:
        yield from (at.equation for at in jaxprs.walk_equations(jaxpr))


def _same_rank(outside: Any, inside: Any) -> frozenset[int]:
    pairs = enumerate(zip(outside, inside, strict=True))
    return frozenset(n for n, (var, aval) in pairs if var.aval.ndim == aval.ndim)


def _arrays(equation: Any) -> list[Any]:
    return [var for var in equation.invars if not isinstance(var, core.Literal)]


def _is_narrow(aval: Any) -> bool:
    return isinstance(aval, jax.core.ShapedArray) and aval.dtype in _NARROW


def _widen(x: Any) -> Any:
    return jax.lax.convert_element_type(x, FLOAT32) if _is_narrow(jax.typeof(x)) else x


def _cast_back(x: Any, var: Any) -> Any:
    """Undo `_widen`: cast `x` to the dtype of the jaxpr's variable `var`."""
    is_wide = _is_narrow(var.aval) and jax.typeof(x).dtype != var.aval.dtype
    return jax.lax.convert_element_type(x, var.aval.dtype) if is_wide else x
