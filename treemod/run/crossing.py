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
from treemod.run.listening import Listener, listener_of
from treemod.run.state import is_applying


class Crossing:
    """Made outside the transform; `call` runs inside it, and `finish` outside again."""

    def __init__(self, wrapper: Node, field: str, repeats: int | None = None) -> None:
        """`repeats` is the length of the leading axis that the transform gives its results."""
        self._wrapper, self._field = wrapper, field
        self._path = join(path_of(wrapper), field)
        self._applying = is_applying(wrapper)
        self._relays: list[_Relay] = []
        listener = listener_of(wrapper)
        while listener is not None:
            self._relays.append(_Relay(listener, repeats))
            listener = listener.outer
        self.key = key_if_any()

    def call(self, child: Any, key: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        """The child's output, and cargo for the transform to return to `finish`."""
        with contextlib.ExitStack() as contexts:
            if key is not None:
                contexts.enter_context(rng_key(key))
            for relay in self._relays:
                relay.start(contexts)
            output, after = call_child(child, self._path, self._applying, args, kwargs)
        # Only what changed comes back, or a scan would copy every weight.
        pairs = zip(jax.tree.leaves(child), jax.tree.leaves(after), strict=True)
        changed = {index: new for index, (old, new) in enumerate(pairs) if new is not old}
        return output, (changed, [relay.pack() for relay in self._relays])

    def finish(self, cargo: Any) -> None:
        changed, packed = cargo
        if changed:
            leaves, treedef = jax.tree.flatten(getattr(self._wrapper, self._field))
            updated = treedef.unflatten(changed.get(i, leaf) for i, leaf in enumerate(leaves))
            setattr(self._wrapper, self._field, updated)
        for relay, arrays in zip(self._relays, packed, strict=True):
            relay.deliver(arrays)


class _Relay:
    """Carries what one listener probes out of the transform."""

    def __init__(self, listener: Listener, repeats: int | None) -> None:
        self._listener, self._repeats = listener, repeats
        self._reachable = listener.is_reachable()
        self._heard = len(listener.calls)

    def start(self, contexts: contextlib.ExitStack) -> None:
        # `scan` traces its body again if the carry's type settles; only the last trace counts.
        del self._listener.calls[self._heard :]
        inside = self._listener.inside(self._reachable, self._repeats or 1)
        self._probed = contexts.enter_context(inside)

    def pack(self) -> list[Any]:
        self._calls = [call for call, _ in self._probed]
        arrays, self._rebuild = split_arrays([value for _, value in self._probed])
        self._probed.clear()
        return arrays

    def deliver(self, arrays: list[Any]) -> None:
        if not self._calls:
            return
        steps = [arrays]
        if self._repeats is not None:
            unstacked = [jax.numpy.unstack(array) for array in arrays]
            steps = [[parts[step] for parts in unstacked] for step in range(self._repeats)]
        for step in steps:
            self._listener.receive(list(zip(self._calls, self._rebuild(step), strict=True)))


def call_child(
    child: Any, path: str, applying: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, Any]:
    """Call a rebuilt child as part of its parent's call; return the output and the child after."""
    if applying:
        return run_on_copy(child, path, type(child).__call__, args, kwargs)
    with entered(child, path):
        return child(*args, **kwargs), child
