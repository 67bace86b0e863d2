"""`through`: call a module under a transform of the user's choice."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax

from treemod.core.arrays import is_array
from treemod.core.fingerprints import fingerprint
from treemod.core.storage import Node, leaves_of
from treemod.core.tracing import is_staged
from treemod.core.wording import brief
from treemod.placement.meta import split_arrays
from treemod.run.arguments import OnArrays
from treemod.run.binding import bound, unbound
from treemod.run.inputs import Inputs, Method
from treemod.run.transforms import Effects, Step, call_through


def through(
    transform: Callable[[Callable[..., Any]], Callable[..., Any]],
    module: Any,
    *,
    call_method: Method = "__call__",
) -> Callable[..., Any]:
    """A function that calls `module` under a transform that keeps shapes.

    JAX rebuilds what enters a transform, so a module's updates would be lost there. This brings
    them out: state, logs, captures and summary rows are those of a plain call.

    Args:
        transform: Such as `jax.checkpoint` or `jax.jit`. It is given a function of arrays alone:
            the module's leaves, and those of the arguments. Other arguments are static. A module
            among the arguments keeps its updates too.
        module: The module, or a method of one. Its state is written back to it.
        call_method: A method's name, or a function of the module and the arguments.

    Examples:
        >>> class MyRemat(tm.Module):
        ...     module: tm.Module
        ...     def __call__(self, x):
        ...         return tm.through(jax.checkpoint, self.module)(x)
        >>> x = np.array([[1.0], [3.0]], "float32")
        >>> _, model = MyRemat(tm.nn.BatchNorm(momentum=0.5)).init(0, x).apply(x)
        >>> model.module.mean.tolist()
        [1.0]
    """
    if not callable(transform) or isinstance(transform, Node):
        raise TypeError(
            f"`through` takes a transform first, not {brief(transform)}: "
            "`tm.through(jax.checkpoint, module)(x)`."
        )
    module, method = unbound("through", module, call_method)

    def run(module: Node, inputs: Inputs) -> Any:
        def transformed(step: Step, child: Node, key: jax.Array | None) -> tuple[Any, Effects]:
            given = child, key, inputs
            arrays, rebuild = split_arrays(given)
            f = OnArrays(step, rebuild, type(child).__name__)
            call = transform(f)
            if isinstance(call, jax.stages.Wrapped) and _can_share(step, method, inputs):
                about = method, step.path, step.applying, step.guests, step.keys_root, step.reseeds
                types = fingerprint(rebuild), *map(jax.typeof, arrays)
                f = _first_like(_Function((*about, *types), f))
                call = transform(f)
            return f.result(call(*arrays), given)

        return call_through(transformed, module, method, inputs=inputs, first=lambda: inputs)

    return bound(module, run)


@dataclasses.dataclass(frozen=True)
class _Function:
    about: Hashable  # all that its trace depends on
    f: OnArrays = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=256)
def _first_like(function: _Function) -> OnArrays:
    """`jax.jit` tells functions apart by identity, and would compile a new one at every call."""
    return function.f


def _can_share(step: Step, method: Method, inputs: Inputs) -> bool:
    """Whether a step is run at once, and refers to nothing that could change or hold a tracer."""
    is_closed = isinstance(method, str) or getattr(method, "__closure__", True) is None
    return (
        is_closed
        and not step.hooks
        and all(is_array(x) or type(x) in (bool, int, float, str) for x in leaves_of(inputs))
        and not is_staged()
    )
