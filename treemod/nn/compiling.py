"""Run a layer's arithmetic as one compiled function.

A layer's `__call__` checks its input and reads its weights in plain Python, where an error can name
the layer. It hands the arrays to a `compiled` function, which never sees the layer.
"""

import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import jax

P = ParamSpec("P")
R = TypeVar("R")

# In newer versions of JAX, True waits until lowering, and leaves a nested `jit` in each jaxpr.
_WHILE_TRACING: Any = getattr(getattr(jax, "Inline", None), "JAX_EARLY", True)


def compiled(f: Callable[P, R], *, inline: bool = True) -> Callable[P, R]:
    """`f` under `jax.jit`, with its keyword-only parameters static.

    An eager call is then one dispatch, and all layers with the same shapes and static arguments
    share one trace and one compilation. Inlined, it leaves only its own equations in an outer
    trace. Pass real numbers by position, so that a schedule does not compile at each step.
    """
    return cast(
        Callable[P, R],
        jax.jit(
            f,
            static_argnames=inspect.getfullargspec(f).kwonlyargs,
            inline=inline and _WHILE_TRACING,
        ),
    )
