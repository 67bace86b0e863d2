"""Pass any arguments through a JAX transform, which takes only arrays."""

from collections.abc import Callable
from typing import Any

import jax

from treemod.placement.meta import split_arrays
from treemod.run.mutation import Watched


def on_arrays(transform: Callable[..., Any], f: Callable[..., Any], *args: Any) -> Any:
    """`transform(f, *args)`, with only the arrays of the arguments and result shown to it.

    `f` gets copies of any lists and dicts, and what it changes in those reaches the originals.
    """
    arrays, rebuild_args = split_arrays(args)
    rebuilders: list[Callable[[Any], Any]] = []

    def flat(*arrays: Any) -> list[Any]:
        inner = rebuild_args(arrays)
        watched = Watched(inner)
        output = f(*inner)
        outputs, rebuild = split_arrays(
            (output, {n: watched.branches[n] for n in watched.changed()})
        )
        rebuilders.append(rebuild)
        return outputs

    outputs = transform(flat, *arrays)
    output, changed = rebuilders[-1](outputs)
    if changed:
        originals = Watched(args)
        for position, branch in changed.items():
            originals.copy_from(position, branch)
    return output


def on_shapes(f: Callable[..., Any], *args: Any) -> Any:
    """The shapes that `f(*args)` gives, without computing anything."""
    return on_arrays(jax.eval_shape, f, *args)
