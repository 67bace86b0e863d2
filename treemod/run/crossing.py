"""Call a child inside a JAX transform, and bring its state, keys and captured values across."""

import contextlib
from typing import Any

import jax

from treemod.core.paths import join
from treemod.core.storage import Node
from treemod.placement.meta import split_arrays
from treemod.run.apply import run_on_copy
from treemod.run.frames import entered, path_of
from treemod.run.keys import key_if_any, rng_key
from treemod.run.listening import listener_of
from treemod.run.state import is_applying


class Crossing:
    """Made outside the transform; `call` runs inside it, and `finish` outside again."""

    def __init__(self, wrapper: Node, field: str, repeats: int | None = None) -> None:
        """`repeats` is the length of the leading axis that the transform gives its results."""
        self._wrapper, self._field, self._repeats = wrapper, field, repeats
        self._path = join(path_of(wrapper), field)
        self._applying = is_applying(wrapper)
        self._listener = listener_of(wrapper)
        self._reachable = self._listener is not None and self._listener.is_reachable()
        self.key = key_if_any()

    def call(self, child: Any, key: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        """The child's output, and cargo for the transform to return to `finish`."""
        with contextlib.ExitStack() as contexts:
            if key is not None:
                contexts.enter_context(rng_key(key))
            probed = []
            if self._listener is not None:
                inside = self._listener.inside(self._reachable, self._repeats or 1)
                probed = contexts.enter_context(inside)
            output, after = call_child(child, self._path, self._applying, args, kwargs)
        # Only what changed comes back, or a scan would copy every weight.
        pairs = zip(jax.tree.leaves(child), jax.tree.leaves(after), strict=True)
        changed = {index: new for index, (old, new) in enumerate(pairs) if new is not old}
        self._calls = [call for call, _ in probed]
        arrays, self._rebuild = split_arrays([value for _, value in probed])
        return output, (changed, arrays)

    def finish(self, cargo: Any) -> None:
        changed, arrays = cargo
        if changed:
            leaves, treedef = jax.tree.flatten(getattr(self._wrapper, self._field))
            updated = treedef.unflatten(changed.get(i, leaf) for i, leaf in enumerate(leaves))
            setattr(self._wrapper, self._field, updated)
        if self._listener is None or not self._calls:
            return
        repeats = range(self._repeats or 0)
        for step in [[array[index] for array in arrays] for index in repeats] or [arrays]:
            self._listener.receive(list(zip(self._calls, self._rebuild(step), strict=True)))


def call_child(
    child: Any, path: str, applying: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, Any]:
    """Call a rebuilt child as part of its parent's call; return the output and the child after."""
    if applying:
        return run_on_copy(child, path, type(child).__call__, args, kwargs)
    with entered(child, path):
        return child(*args, **kwargs), child
