"""Notice a transformation that treats a stack of copies otherwise than it would treat each copy.

Nothing is computed: the transformation is traced on the stacked shapes, and on those of one copy.
"""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from treemod.checkpoint.leaves import slices_of
from treemod.core.wording import listing, warn
from treemod.train.dataflow import Operation, Value
from treemod.train.state import owner_of
from treemod.train.transformation import Transformation
from treemod.train.view import Arrays, View, starts_with_copies

# A trace has more or fewer of these depending on ranks, for the same arithmetic.
_LAYOUT = ("broadcast_in_dim", "convert_element_type", "copy", "reshape", "squeeze")


def warn_of_stacks(view: View, tx: Transformation) -> None:
    depths = {
        p: len(s.stacks) for p, s in view.trainable.items() if s.stacks and starts_with_copies(s)
    }
    if not depths:
        return
    found: set[str] = set()
    # Tracing fails if the transformation is written for stacked shapes, or needs more arguments.
    with contextlib.suppress(Exception):
        found.update(_treated_differently(tx, view.weights, depths))
    if paths := [path for path in depths if path in found]:
        example = next(iter(slices_of(view.trainable[paths[0]])))
        warn(
            "This transformation goes by the shape or the norm of a weight, and takes a stack of "
            f"copies for one weight: {listing(paths, 4)}. Show it each copy with "
            "`tm.Optimizer(tx, unstack=True)`, and write any masks and labels for paths such as "
            f"{example!r}. If this is meant, say so with `unstack=False`."
        )


def _treated_differently(
    tx: Transformation, weights: Arrays, depths: dict[str, int]
) -> Iterator[str]:
    """The paths of such weights. `depths` has the number of stacks that each is in."""
    types = {path: jax.typeof(weight) for path, weight in weights.items()}
    whole = {p: jax.ShapeDtypeStruct(t.shape, t.dtype) for p, t in types.items()}
    one = {p: jax.ShapeDtypeStruct(t.shape[depths.get(p, 0) :], t.dtype) for p, t in types.items()}
    sizes = _state_sizes(tx, whole), _state_sizes(tx, one)
    yield from (path for path in depths if sizes[0][path] != sizes[1][path])
    step, step_of_one = _Step(tx, whole), _Step(tx, one)
    yield from (path for path in depths if step.work(path) != step_of_one.work(path))
    yield from (path for path in depths if step.reduces_over_copies(path, depths[path]))


def _state_sizes(tx: Transformation, params: Arrays) -> dict[str, dict[Any, float]]:
    """For each weight, the size of each part of its state, as a multiple of its own size."""
    sizes: dict[str, dict[Any, float]] = {path: {} for path in params}
    for keys, leaf in jax.tree.leaves_with_path(jax.eval_shape(tx.init, params)):
        # A flag, such as that of `zero_nans`, only reports.
        if (owner := owner_of(keys, params)) is not None and leaf.dtype != bool:
            sizes[owner][keys] = leaf.size / max(params[owner].size, 1)
    return sizes


class _Step:
    """A traced update, and for each of its values, the weights whose updates depend on it."""

    def __init__(self, tx: Transformation, params: Arrays) -> None:
        state = jax.eval_shape(tx.init, params)
        try:
            self.flow = tx.dataflow(params, state, params, {})
        except TypeError:
            self.flow = tx.dataflow(params, state, params, {"value": jnp.ones(())})
        self.feeds: dict[Value, set[str]] = collections.defaultdict(set)
        self.serving_only: dict[str, list[Operation]] = collections.defaultdict(list)
        for path, update in self.flow.updates.items():
            self.feeds[update].add(path)
        for operation in reversed(self.flow.operations):
            paths = set().union(*(self.feeds[value] for value in operation.outputs))
            for value in operation.inputs:
                self.feeds[value] |= paths
            if len(paths) == 1:
                self.serving_only[min(paths)].append(operation)

    def work(self, path: str) -> tuple[bool, list[str]]:
        """Whether an update reads its weight, and its arithmetic. Masks by rank show here."""
        names = sorted(each.name for each in self.serving_only[path] if each.name not in _LAYOUT)
        return path in self.feeds[self.flow.weights[path]], names

    def reduces_over_copies(self, path: str, depth: int) -> bool:
        """Whether a weight's update, and no other, uses something like the norm of its stack."""
        weight = self.flow.weights[path].aval
        # With one weight, a global norm looks the same. An update of another shape means that the
        # first axis was taken for the examples.
        if len(self.flow.weights) == 1 or self.flow.updates[path].aval.shape != weight.shape:
            return False
        return any(
            any(given.aval.shape == weight.shape for given in inputs)
            and result.aval.size < weight.size
            and result.aval.shape[:depth] != weight.shape[:depth]
            for _, inputs, (result, *_) in self.serving_only[path]
        )
