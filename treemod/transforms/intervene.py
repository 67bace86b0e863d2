"""`intervene`: change the outputs of modules inside a model."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax

from treemod.core.arrays import leaf_shapes
from treemod.core.storage import Node
from treemod.core.wording import brief, warn
from treemod.edit.selectors import Selector
from treemod.run import scope
from treemod.run.arguments import Inputs, Method
from treemod.tracebacks import entry_point
from treemod.transforms.capture import Watch, selected_calls
from treemod.transforms.through import bound, unbound


@dataclasses.dataclass(frozen=True, eq=False)
class CallInfo:
    """What an intervention is told of the call whose output it replaces."""

    path: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    step: jax.Array | None


Intervention = Callable[[Any, CallInfo], Any]


@entry_point
def intervene(
    model: Any, interventions: Mapping[Any, Intervention], *, call_method: Method = "__call__"
) -> Callable[..., Any]:
    """A function that calls `model` with `f(output, call)` in place of some modules' outputs.

    Paths and weights don't change. It works under `jit` and `grad`, inside `apply`, and through
    any transform in the model. `call` has these attributes:

    - `path`: the module's, from `model`.
    - `args` and `kwargs`: what the module was called with.
    - `step`: the index of the innermost `nn.Scan` or `tm.scan` around the call, as an array; None
      outside any. Under `jit` it is traced, so choose with `jnp.where`. Under
      `tm.scan(reverse=True)` it is the position in `xs`.

    A selector that matches no module is an error, and one whose modules are never called warns.

    Args:
        model: The module to call, or a method of one.
        interventions: `{selector: f}`, with selectors as in `tm.capture`. If several select one
            module, their functions are applied in turn.
        call_method: A method's name, or a function of the module and the arguments.

    Raises:
        ValueError: From the call, if `f` changes a shape under `nn.Scan` or `tm.scan`.

    Examples:
        The gradient with respect to an activation is that of a zero which is added to it.

        >>> model = tm.nn.Sequential(hidden=tm.nn.Lambda(jnp.negative), out=jnp.square)
        >>> def nudged(zero):
        ...     return tm.intervene(model, {"hidden": lambda y, call: y + zero})(3.0)
        >>> float(jax.grad(nudged)(0.0))
        -6.0

        Patch in the output of one copy in a `Scan` from a run on another input.

        >>> x = jnp.ones(4)
        >>> model = tm.nn.Scan(tm.nn.Linear(4), 3).init(0, x)
        >>> clean, seen = tm.capture(model, "block")(-x)
        >>> def patch(output, call):
        ...     return jnp.where(call.step == 1, seen["block"][1], output)
        >>> np.allclose(tm.intervene(model, {"block": patch})(x), clean)
        True
    """
    model, method = unbound("intervene", model, call_method)
    if not isinstance(interventions, Mapping) or not all(map(callable, interventions.values())):
        raise TypeError(
            f"`intervene` takes a dict of selectors and functions, not {brief(interventions)}: "
            "`tm.intervene(model, {'blocks.0': lambda output, call: 2 * output})`."
        )
    selectors: list[Selector] = list(interventions)
    chosen = dict(zip(selectors, selected_calls("intervene", model, selectors), strict=True))
    functions: dict[str, list[Intervention]] = {}
    for selector, names in chosen.items():
        for name in names:
            functions.setdefault(name, []).append(interventions[selector])

    def run(model: Node, inputs: Inputs) -> Any:
        # The functions may close over anything, so no trace of an inner `jit` is used twice.
        watch = Watch(model, functions, mark=object())
        hook = _Intervene(watch, functions)
        output = watch.call(method, inputs, hook)
        for selector, names in chosen.items():
            if hook.called.isdisjoint(names):
                warn(
                    f"{type(model).__name__} called nothing that {brief(selector)} selects, so "
                    "that intervention changed nothing. Select a module that is called, or a "
                    "`tm.forward` method by its name, or leave the selector out."
                )
        return output

    return bound(model, run)


class _Intervene(scope.Hook):
    def __init__(self, watch: Watch, functions: Mapping[str, list[Intervention]]) -> None:
        self.watch, self.functions = watch, functions
        self.called: set[str] = set()
        self.step: jax.Array | None = None

    def through(self, passes: scope.Passes) -> Callable[[Any], Self]:
        def inside(index: Any) -> Self:
            inner = copy.copy(self)
            inner.step = index if passes.is_loop else self.step
            return inner

        return inside

    def exit(self, call: scope.Call, output: Any) -> Any:
        if (name := self.watch.name_of(call)) is None:
            return output
        self.called.add(name)
        told = CallInfo(self.watch.path_of(call), call.args, call.kwargs, self.step)
        others = tuple(hook for hook in scope.current_scope().hooks if hook is not self)
        for f in self.functions[name]:  # each may call the module again, without this hook
            new = scope.within(lambda f=f, output=output: f(output, told), hooks=others)
            self._check(call, output, new)
            output = new
        return output

    def _check(self, call: scope.Call, old: Any, new: Any) -> None:
        start = f"The intervention on {scope.describe(call.module, call.path)}"
        if new is None and old is not None:
            raise TypeError(f"{start} returned None. Return the output to use, changed or not.")
        if self.step is not None and leaf_shapes(new) != leaf_shapes(old):
            raise ValueError(
                f"{start} turned {brief(old)} into {brief(new)}, but the steps of a scan keep "
                "their shapes. Broadcast it back with `jnp.broadcast_to(new, output.shape)`, or "
                "change one step with `jnp.where(call.step == i, new, output)`."
            )
