"""Run a private copy of a model, abstractly or for real, and record its calls."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import jax
from jax.extend import core

from treemod.core import MISSING
from treemod.core.arrays import ARRAYS
from treemod.core.jaxprs import repeats
from treemod.core.paths import Role, Site, rebuild
from treemod.core.storage import Node
from treemod.init.steps import init
from treemod.placement.autocast import UNCHANGED, precision_of
from treemod.placement.meta import split_arrays
from treemod.run.arguments import Inputs
from treemod.run.dropped import tagged
from treemod.run.keys import KeySource, Seed
from treemod.run.runs import DryRun
from treemod.run.scope import current_scope, within
from treemod.summary import stats
from treemod.summary.recording import Recorded, Recorder
from treemod.summary.values import with_arrays_as

# Let a plan choose what attention calls for cuDNN, which other dry runs leave out.


# None, or a function like `jax.nn.dot_product_attention`. It is part of jit's cache key.
CUDNN_KERNEL = jax.make_user_context(None)


N = TypeVar("N", bound=Node)

# Called with the exception, a function that gives the partly built model, and the calls so far.
OnFailure = Callable[[Exception, Callable[[], Node], list[Recorded]], None]


class Forward(NamedTuple):
    """A call of a model that can be made more than once."""

    method: Callable[..., Any]
    inputs: Inputs
    is_plain: bool  # the method is itself a call, which is recorded like any other
    on_failure: OnFailure

    def recorded(self, recorder: Recorder, root: Node, inputs: Inputs) -> Any:
        call = current_scope().call
        if self.is_plain or call is None:
            return self.method(root, *inputs.args, **inputs.kwargs)
        call.args, call.kwargs = inputs.args, inputs.kwargs
        recorder.enter(call)
        with jax.named_scope(recorder.calls[-1].scope):
            return recorder.exit(call, self.method(root, *inputs.args, **inputs.kwargs))

    def watch(self, recorder: Recorder, call: Callable[[], Any], model: Callable[[], Node]) -> Any:
        try:
            return within(call, hooks=(*current_scope().hooks, recorder))
        except Exception as error:
            self.on_failure(error, model, recorder.calls)
            raise


@jax.disable_jit(False)  # or a scan would be traced step by step
def built(model: N, forward: Forward | None) -> N:
    """The model as `init` would leave it, with shapes for its new leaves."""
    if forward is None:
        return init(model, 0, MISSING, abstract=True)
    recorders: list[Recorder] = []

    def watcher(call: Callable[[], object], tag: object, so_far: Callable[[], Node]) -> None:
        recorders.append(Recorder(tag))
        forward.watch(recorders[-1], call, so_far)

    def method(root: Node, /, *args: Any, **kwargs: Any) -> Any:
        return forward.recorded(recorders[-1], root, Inputs(*args, **kwargs))

    return init(model, 0, forward.inputs, method, abstract=True, watcher=watcher)


@jax.disable_jit(False)
def traced(sites: list[Site], forward: Forward) -> tuple[list[Recorded], core.Jaxpr]:
    """The calls that a forward pass makes, and its jaxpr."""
    leaves = [s for s in sites if s.role is Role.LEAF and isinstance(s.value, ARRAYS)]
    arrays, rebuild_inputs = split_arrays(forward.inputs)
    recorders: list[Recorder] = []

    def run(weights: list[Any], arrays: list[Any]) -> None:
        recorders.append(Recorder(object()))
        model = rebuild(sites, dict(zip(leaves, weights, strict=True)))
        dry_run(model, sites[0].value, forward, rebuild_inputs(arrays), recorders[-1])

    jaxpr = jax.make_jaxpr(run)([site.value for site in leaves], arrays).jaxpr
    recorder = recorders[-1]
    return _as_run(recorder, jaxpr) if recorder.transformed else recorder.calls, jaxpr


def _as_run(recorder: Recorder, jaxpr: core.Jaxpr) -> list[Recorded]:
    """The calls, with the repeats of the scans around them, and without those of retracing.

    JAX traces a loop's body again when the type of its carry settles. A call in the first trace
    left no equation behind, though a later one like it did.
    """
    times = repeats(jaxpr, {call.scope for call in recorder.calls})
    kept: set[Hashable] = set()
    stale: set[Recorded | None] = set()
    for call in reversed(recorder.transformed):
        settings = (with_arrays_as(lambda *_: "", text) for text in call.inputs.texts)
        key = call.path, call.parent, *settings
        if call.scope in times:
            kept.add(key)
        elif key in kept:
            stale.add(call)
    for call in recorder.calls:
        if call.parent in stale:
            stale.add(call)
        if call.scope in times:
            call.repeats = times[call.scope] * call.side_by_side
        elif call.parent is not None:
            call.repeats = max(call.repeats, call.parent.repeats)
    return [call for call in recorder.calls if call not in stale]


def measured(model: Node, forward: Forward) -> Recorder:
    """The recorder of a real forward pass, with the statistics of each call."""
    recorder = Recorder(object(), stats.probe)
    arrays, rebuild_inputs = split_arrays(forward.inputs)
    # Convert NumPy inputs, so that the model computes as it would under `jit`.
    dry_run(model, model, forward, rebuild_inputs(map(jax.numpy.asarray, arrays)), recorder)
    return recorder


def dry_run(
    model: Node, shown: Node, forward: Forward, inputs: Inputs, recorder: Recorder
) -> tuple[Any, Node]:
    """The output of a tagged copy of `model`, and that copy. A failure tabulates `shown`."""
    root = tagged(model, recorder.tag)

    def call() -> object:
        with UNCHANGED if forward.is_plain else precision_of(root):
            return within(
                lambda: forward.recorded(recorder, root, inputs),
                root=(root, ""),
                keys=KeySource(Seed(0), "call"),
                run=DryRun(Site("", root), recorder.tag),
            )

    return forward.watch(recorder, call, lambda: shown), root
