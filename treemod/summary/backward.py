"""Measure the gradients of a loss, and find the module whose backward pass made a NaN."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from treemod.core.jaxprs import RECOMPUTED, TRANSPOSED, Names, bind, carry_of, names_of, propagate
from treemod.core.paths import leaves_by_path
from treemod.core.storage import Node
from treemod.core.wording import brief
from treemod.placement.dtypes import is_floating
from treemod.placement.meta import is_traceable, split_arrays
from treemod.run.arguments import Method
from treemod.summary.recording import Forward, Recorder, dry_run
from treemod.summary.rows import Stats
from treemod.summary.stats import Fault, measure_leaves, worst
from treemod.transforms.grad import value_and_grad


def check_loss(loss: object, call_method: Method) -> None:
    if not callable(loss):
        raise TypeError(f"`loss` is a function of the model and the inputs, not {brief(loss)}.")
    if call_method != "__call__":
        raise TypeError("Give `loss` or `call_method`, not both: `loss` calls the model itself.")


def value_and_aux(output: Any) -> tuple[Any, Any]:
    """Split what a loss returned."""
    value, aux = output if isinstance(output, tuple) and len(output) == 2 else (output, None)
    shape = getattr(value, "shape", ())
    if shape or not is_traceable(value) or not is_floating(value):
        fix = "Reduce it, as with `.mean()`." if shape else ""
        raise TypeError(
            "`loss` must return a floating scalar, or a pair of one and anything else, but it "
            f"returned {brief(output)}. {fix}".rstrip()
        )
    return value, aux


def without_aux(loss: Callable[..., Any]) -> Callable[..., Any]:
    """A loss that returns only its value, so that a NaN beside it raises no alarm."""
    return lambda model, /, *args, **kwargs: value_and_aux(loss(model, *args, **kwargs))[0]


class Gradients(NamedTuple):
    """What differentiating a loss showed."""

    loss: float
    stats: dict[str, Stats]  # by the path of each trainable weight
    fault: Fault | None  # only if the loss itself is finite


@jax.disable_jit(False)
def measure_gradients(model: Node, forward: Forward) -> Gradients:
    """Differentiate `forward`, which is a loss, with respect to the trainable weights."""
    arrays, rebuild = split_arrays((model, forward.inputs))
    recorder = Recorder(object())

    def loss(private: Node, inputs: Any) -> jax.Array:
        return dry_run(private, model, forward, inputs, recorder)[0]

    def differentiate(*arrays: Any) -> tuple[jax.Array, dict[str, jax.Array]]:
        value, grads = value_and_grad(loss)(*rebuild(arrays))
        return value, leaves_by_path(grads)

    compiled = jax.jit(differentiate)
    value, grads = compiled(*arrays)
    stats, fault = measure_leaves(grads), None
    if jnp.isfinite(value) and (what := worst(stats.values())):
        jaxpr = compiled.trace(*arrays).jaxpr
        with _mesh_of(arrays):  # which `jit` finds by itself, and one equation cannot
            results = _Search().run(jaxpr, list(map(_Traced, arrays)))
            spoilt = [each for each in results if what == "inf" or jnp.isnan(each.array).any()]
        names = next((each.origin for each in spoilt if each.origin), ())
        calls = {call.scope: call for call in recorder.calls}
        if made_by := [calls[name] for name in names if name in calls]:
            fault = Fault(what, made_by[-1], may_be_inside=names[-1:] == ("shard_map",))
    return Gradients(float(value), stats, fault)


def _mesh_of(arrays: list[Any]) -> contextlib.AbstractContextManager[object]:
    meshes = (getattr(getattr(array, "sharding", None), "mesh", None) for array in arrays)
    mesh = next(filter(None, meshes), None)
    return jax.set_mesh(mesh) if mesh else contextlib.nullcontext()


@jax.jit
def _is_bad(array: jax.Array) -> jax.Array:
    return ~jnp.isfinite(array).all()


class _Traced(NamedTuple):
    """An array, and the name stack and name of the backward equation that spoilt it, if any."""

    array: Any
    origin: Names = ()


class _Search(NamedTuple):
    """Runs a gradient's jaxpr an equation at a time, and follows each NaN from where it is made.

    A NaN that is masked later does no harm, so the first one to be made may not be the culprit. An
    infinity is followed too, since the next product may turn it into NaN.
    """

    around: Names = ()

    def run(self, closed: Any, operands: Sequence[_Traced]) -> list[_Traced]:
        jaxpr, consts = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        return propagate(
            jaxpr, operands, self._step, lambda x: _Traced(x.val), consts=map(_Traced, consts)
        )

    def _step(self, equation: JaxprEqn, operands: list[_Traced]) -> list[_Traced]:
        results = bind(equation, [each.array for each in operands])
        name, params = equation.primitive.name, equation.params
        names = self.around + names_of(equation)
        is_backward = TRANSPOSED in names and RECOMPUTED not in names
        bad = [is_backward and _is_inexact(x) and bool(_is_bad(x)) for x in results]
        if any(bad):
            inside = self._replace(around=names)
            if name in ("jit", "remat2", "closed_call"):
                return inside.run(params.get("jaxpr") or params["call_jaxpr"], operands)
            if name == "cond":
                return inside.run(params["branches"][int(operands[0].array)], operands[1:])
            if name == "scan":
                return list(map(_Traced, results, inside._loop(equation, operands)))
        origin = next((each.origin for each in operands if each.origin), (*names, name))
        return list(map(_Traced, results, (origin if is_bad else () for is_bad in bad)))

    def _loop(self, equation: JaxprEqn, operands: list[_Traced]) -> list[Names]:
        """Run a scan a step at a time, and give the origin of each of its results."""
        body, steps = equation.params["jaxpr"], range(equation.params["length"])
        place = carry_of(equation)
        constants, carry, carried = operands[: place.start], operands[place], len(operands[place])
        stacked: list[Names] = [()] * (len(equation.outvars) - carried)
        for step in reversed(steps) if equation.params["reverse"] else steps:
            slices = [self._sliced(each, step) for each in operands[place.stop :]]
            results = self.run(body, [*constants, *carry, *slices])
            carry = results[:carried]
            stacked = [a or b.origin for a, b in zip(stacked, results[carried:], strict=True)]
        return [*(each.origin for each in carry), *stacked]

    def _sliced(self, stack: _Traced, step: int) -> _Traced:
        array = stack.array[step]
        return _Traced(array, stack.origin if stack.origin and _is_bad(array) else ())


def _is_inexact(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)
