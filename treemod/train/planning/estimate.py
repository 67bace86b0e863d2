"""The figures of one step: what is known from shapes, and what a walk of its graph suggests."""

import collections
from collections.abc import Iterator
from typing import NamedTuple

import jax

from treemod.checkpoint.leaves import slices_of
from treemod.core.paths import Role, Site, walk
from treemod.core.storage import fields_of
from treemod.summary.flops import FREE, Cost, tally
from treemod.summary.jaxprs import Names
from treemod.train.planning.flatten import flattened
from treemod.train.planning.graph import WRITE_STEP, Graph, Value, split_of
from treemod.train.planning.lowering import lower
from treemod.train.planning.origins import OPTIMIZER, Origin, Phase
from treemod.train.planning.shapes import device_bytes
from treemod.train.planning.splits import propagate_splits
from treemod.train.planning.step import Step, Traced
from treemod.train.planning.timeline import Timeline
from treemod.train.state import owner_of

# XLA's temporaries lie between these multiples of ours, in float32. See docs/benchmarks.md.
LEAST, MOST = 0.8, 1.35

Bytes = collections.Counter[str]  # by the path of a module


class Parts(NamedTuple):
    """The bytes in memory at the worst moment. The first three are exact."""

    weights: int
    optimizer_state: int
    inputs: int
    gradients: int
    activations: int
    temporaries: int

    @property
    def exact(self) -> int:
        return sum(self[:3])

    @property
    def bounds(self) -> tuple[int, int]:
        """The least and the most that the peak is likely to be."""
        estimated = sum(self[3:])
        return self.exact + int(LEAST * estimated), self.exact + int(MOST * estimated)


class Estimate(NamedTuple):
    weights: Bytes
    gradients: Bytes
    optimizer_state: Bytes
    activations: Bytes
    parts: Parts
    unknown: tuple[tuple[str, str], ...]  # each operation of unknown scratch space, and its path
    costs: dict[Origin | None, Cost]  # None has the whole step's

    @property
    def peak(self) -> int:
        return sum(self.parts)

    @property
    def flops(self) -> int | None:
        whole = self.costs.get(None, FREE)
        return None if whole.uncounted else whole.flops

    def fits(self, memory: int | None) -> bool | None:
        least, most = self.parts.bounds
        if memory is not None and least > memory:
            return False
        return True if memory is not None and most <= memory and not self.unknown else None


def estimate(step: Step) -> Estimate:
    traced, leaves = step.traced(), [s for s in walk(step.model) if s.role is Role.LEAF]
    graph = _graph(traced, step)
    timeline = Timeline(graph, traced.donated)
    trained = [site for site in leaves if site.trainable and step.optimizer is not None]
    weights, state = _by_module(leaves), _state_by_module(step, trained)

    needed = timeline.read_in(Phase.BACKWARD, Phase.RECOMPUTED, Phase.UPDATE)
    saved = [value for value in timeline.at_start_of_backward() if value in needed]
    saved = {value for value in saved if _origin(value).phase is Phase.FORWARD}
    grads = {v for v in timeline.read_in(Phase.UPDATE) if _origin(v).phase is Phase.BACKWARD}
    activations = Bytes()
    for value in saved:
        activations[_origin(value).path] += value.nbytes

    peak = timeline.peak()
    held = [sum(value.nbytes for value in peak.arrays if value in part) for part in (grads, saved)]
    inputs = sum(map(device_bytes, traced.arguments[traced.donated :])) + traced.constants
    parts = Parts(weights.total(), state.total(), inputs, *held, peak.nbytes - sum(held))
    unknown = ((o.name, o.origin.path) for o in graph.all_operations() if o.scratch is None)

    def accounts(names: Names) -> set[Origin | None]:
        return {traced.origins.of(names), None}

    costs = tally(traced.jaxpr, accounts)
    return Estimate(
        weights,
        _by_module(trained),
        state,
        activations,
        parts,
        tuple(dict.fromkeys(unknown)),
        costs,
    )


def _graph(traced: Traced, step: Step) -> Graph:
    graph = flattened(traced.jaxpr, traced.origins)
    for value, argument in zip(graph.inputs, traced.arguments, strict=True):
        value.split = {} if argument.sharding is None else split_of(argument.sharding)
    if step.mesh.auto_axes:
        inputs_first = graph.inputs[traced.donated :] + graph.inputs[: traced.donated]
        propagate_splits(graph, inputs_first, step.mesh.auto_axes)
    lower(graph)
    return graph


def _origin(value: Value) -> Origin:
    """Where a value was made. For one that a scan stacks, that is inside its body."""
    maker = value.made_by
    assert maker is not None
    for write in maker.bodies[0].operations if maker.bodies else ():
        if write.name == WRITE_STEP and write.outputs[0] is value and write.inputs[0].made_by:
            return _origin(write.inputs[0])
    return maker.origin


def _owner(site: Site) -> str:
    return site.owner.path if site.owner else ""


def _by_module(leaves: list[Site]) -> Bytes:
    held = Bytes()
    for site in leaves:
        held[_owner(site)] += device_bytes(site.value)
    return held


def _state_by_module(step: Step, trained: list[Site]) -> Bytes:
    owners = {path: _owner(site) for site in trained for path in _paths_for_optax(site)}
    state, held = step.optimizer and fields_of(step.optimizer)["state"], Bytes()
    for keys, leaf in jax.tree.leaves_with_path(state):
        held[owners.get(owner_of(keys, owners) or "", OPTIMIZER)] += device_bytes(leaf)
    return held


def _paths_for_optax(site: Site) -> Iterator[str]:
    yield site.path
    yield from slices_of(site) if site.stacks else ()
