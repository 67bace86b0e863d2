"""Run a private copy of a model, abstractly or for real, and listen to its calls."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import jax

from treemod.core.arrays import ARRAYS
from treemod.core.paths import Role, Site, rebuild
from treemod.core.spec import Tag
from treemod.core.storage import Node, flags_of
from treemod.core.vocabulary import MISSING
from treemod.placement.autocast import context_for
from treemod.placement.meta import split_arrays
from treemod.run.frames import entered, new_run
from treemod.run.init import init
from treemod.run.inputs import Inputs
from treemod.run.keys import Seed, keys_from
from treemod.run.lazy import InitPass
from treemod.run.listening import Call, Listener
from treemod.run.state import writable
from treemod.summary import jaxprs, stats
from treemod.summary.arguments import described
from treemod.summary.values import with_arrays_as

# Told of an exception, with a function that gives the model as far as it was built, and its calls.
OnFailure = Callable[[Exception, Callable[[], Any], list[Call]], None]


class Forward(NamedTuple):
    """A call of a model that can be made more than once."""

    method: Callable[..., Any]
    inputs: Inputs
    is_plain: bool  # the method is `__call__`, so the model's own call is heard like any other
    on_failure: OnFailure

    def heard(self, listener: Listener, root: Node, inputs: Inputs) -> Any:
        if self.is_plain:
            return self.method(root, *inputs.args, **inputs.kwargs)
        call = listener.enter("", inputs.args, inputs.kwargs)
        try:
            with jax.named_scope(call.scope):
                output = self.method(root, *inputs.args, **inputs.kwargs)
            listener.returned(call, root, output)
        finally:
            listener.leave()
        return output


@jax.disable_jit(False)  # or a scan would be traced step by step
def built(model: Node, forward: Forward | None) -> Node:
    """The model as `init` would leave it, with shapes for its new leaves."""
    if forward is None:
        return init(model, 0, MISSING, abstract=True)
    listeners: list[Listener] = []

    @contextlib.contextmanager
    def watching(state: InitPass, root: Any) -> Iterator[None]:
        listeners.append(listener := Listener(state.run, keep=described))
        try:
            with listener.listening():
                yield
        except Exception as error:
            forward.on_failure(error, lambda: state.result(root, False), listener.calls)
            raise

    def method(root: Node, /, *args: Any, **kwargs: Any) -> Any:
        return forward.heard(listeners[-1], root, Inputs(*args, **kwargs))

    return init(model, 0, forward.inputs, method, abstract=True, watcher=watching)


@jax.disable_jit(False)
def traced(sites: list[Site], forward: Forward) -> tuple[list[Call], Any]:
    """The calls that a forward pass makes, and its jaxpr."""
    leaves = [s for s in sites if s.role is Role.LEAF and isinstance(s.value, ARRAYS)]
    arrays, rebuild_inputs = split_arrays(forward.inputs)
    listeners: list[Listener] = []

    def run(weights: list[Any], arrays: list[Any]) -> None:
        listeners.append(listener := Listener(new_run(), keep=described))
        values = dict(zip(leaves, weights, strict=True))
        _run(sites, values, forward, rebuild_inputs(arrays), listener)

    jaxpr = jax.make_jaxpr(run)([site.value for site in leaves], arrays).jaxpr
    listener = listeners[-1]
    return _as_run(listener, jaxpr) if listener.transformed else listener.calls, jaxpr


def _as_run(listener: Listener, jaxpr: Any) -> list[Call]:
    """The calls, with the repeats of the scans around them, and without those of retracing.

    JAX traces a loop's body again when the type of its carry settles. A call in the first trace
    left no equation behind, though a later one like it did.
    """
    times = jaxprs.repeats(jaxpr, {call.scope for call in listener.calls})
    kept: set[Hashable] = set()
    stale: set[Call | None] = set()
    for call in reversed(listener.transformed):
        settings = (with_arrays_as(lambda *_: "", text) for text in call.inputs.texts)
        key = call.path, call.parent, *settings
        if call.scope in times:
            kept.add(key)
        elif key in kept:
            stale.add(call)
    for call in listener.calls:
        if call.parent in stale:
            stale.add(call)
        inherited = call.parent.repeats if call.parent else 1
        call.repeats = times.get(call.scope, max(call.repeats, inherited))
    return [call for call in listener.calls if call not in stale]


def measured(sites: list[Site], forward: Forward) -> Listener:
    """A listener that has heard a real forward pass, and probed its values."""
    listener = Listener(new_run(), stats.probe, keep=described)
    arrays, rebuild_inputs = split_arrays(forward.inputs)
    # NumPy's arithmetic and dtypes are not those that the model meets under `jit`.
    _run(sites, {}, forward, rebuild_inputs(map(jax.numpy.asarray, arrays)), listener)
    return listener


def _run(
    sites: list[Site], values: dict[Site, Any], forward: Forward, inputs: Inputs, listener: Listener
) -> None:
    tags = {
        site: flags_of(site.value)._replace(tag=Tag(listener.run, site.path))
        for site in sites
        if site.role is Role.MODULE
    }
    root = rebuild(sites, values, tags)
    try:
        with listener.listening(), writable(root, discards=True), entered(root, ""):  # noqa: SIM117
            with keys_from(Seed(0)), context_for(root):
                forward.heard(listener, root, inputs)
    except Exception as error:
        forward.on_failure(error, lambda: sites[0].value, listener.calls)
        raise
