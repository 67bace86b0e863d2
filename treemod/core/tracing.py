"""Tell which JAX transform is running, and step out of it."""

import contextlib
from collections.abc import Callable

import jax.core
from jax.extend import core

from treemod.core.arrays import is_tracer

# A value that is equal for two moments only if the same transforms are running.
trace_state: Callable[[], object] = core.get_opaque_trace_state

with jax.core.eval_context():
    EAGER = core.find_top_trace(())


def is_eager() -> bool:
    """Whether no JAX transform is running."""
    return core.find_top_trace(()) is EAGER


def is_staged() -> bool:
    """Whether operations are recorded, as under `jit`. Under `grad` or `vmap` alone, they run."""
    return not is_eager() and is_tracer(jax.lax.iota("int32", 0))


def is_differentiated() -> bool:
    """Whether the innermost transform takes a derivative. JAX exports no class for its trace."""
    return type(current_trace()).__name__ in ("JVPTrace", "LinearizeTrace")


def current_trace() -> jax.core.Trace:
    return core.find_top_trace(())


def under(trace: jax.core.Trace) -> contextlib.AbstractContextManager[object]:
    """Compute as if no transform had been entered since `trace` was current."""
    return core.set_current_trace(trace)
