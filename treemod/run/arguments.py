"""Pass any arguments through a JAX transform, which takes only arrays."""

from collections.abc import Callable, Iterable
from typing import Any

import jax

from treemod.placement.meta import split_arrays
from treemod.run.mutation import Watched


class OnArrays:
    """`f` as a function from the arrays of its arguments to those of its result.

    `f` gets copies of any lists and dicts, and what it changes in those reaches the originals.
    """

    def __init__(
        self, f: Callable[..., Any], rebuild_args: Callable[[Iterable[Any]], Any], name: str = "f"
    ) -> None:
        self._f, self._rebuild_args = f, rebuild_args
        self.__name__ = self.__qualname__ = name  # which transforms expect of a function

    def __call__(self, *arrays: Any) -> list[Any]:
        args = self._rebuild_args(arrays)
        watched = Watched(args)
        output = self._f(*args)
        changed = {n: watched.branches[n] for n in watched.changed()}
        outputs, self._rebuild_result = split_arrays((output, changed))
        return outputs

    def result(self, outputs: Iterable[Any], args: tuple[Any, ...]) -> Any:
        """What `f(*args)` gives, from what this function gave under the transform."""
        output, changed = self._rebuild_result(outputs)
        if changed:
            originals = Watched(args)
            for position, branch in changed.items():
                originals.copy_from(position, branch)
        return output


def on_arrays(transform: Callable[..., Any], f: Callable[..., Any], *args: Any) -> Any:
    """`transform(f, *args)`, with only the arrays of the arguments and result shown to it."""
    arrays, rebuild_args = split_arrays(args)
    flat = OnArrays(f, rebuild_args)
    return flat.result(transform(flat, *arrays), args)


def on_shapes(f: Callable[..., Any], *args: Any) -> Any:
    """The shapes that `f(*args)` gives, without computing anything."""
    return on_arrays(jax.eval_shape, f, *args)


def check_unchanged(shared: Watched, who: str) -> None:
    """Refuse a change to arguments that all the steps, copies or examples of a transform get."""
    if shared.changed():
        shared.undo()
        raise ValueError(
            f"{who} changed a list or dict among its arguments, but it is traced once for all its "
            "calls. Return the value as part of the output, or take each call's with `tm.capture`."
        )
