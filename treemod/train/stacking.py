"""Notice a transformation that treats a stack of copies otherwise than it would treat each copy.

Nothing is computed: the transformation is traced on the stacked shapes, and on those of one copy.
"""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.core import Var

from treemod.core.wording import listing, warn
from treemod.train.state import owner_of
from treemod.train.transformation import Transformation
from treemod.train.view import Arrays, View, starts_with_copies


def warn_of_stacks(view: View, tx: Transformation) -> None:
    depths = {
        p: len(s.stacks) for p, s in view.trainable.items() if s.stacks and starts_with_copies(s)
    }
    if not depths:
        return
    found: set[str] = set()
    # Tracing fails if the transformation is written for stacked shapes, or needs extra arguments.
    with contextlib.suppress(Exception):
        found.update(_treated_differently(tx, view.weights, depths))
    if found:
        warn(
            "This transformation goes by the shape or the norm of a weight, and takes a stack of "
            f"copies for one weight: {listing((p for p in depths if p in found), 4)}. Show it each "
            "copy with `tm.Optimizer(tx, unstack=True)`. If this is meant, say so with "
            "`unstack=False`."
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
    yield from (path for path in depths if step.reads(path) != step_of_one.reads(path))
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
        jaxpr = tx.traced(params)
        self.weights = dict(zip(sorted(params), jaxpr.invars, strict=False))
        self.updates = dict(zip(self.weights, jaxpr.outvars, strict=True))
        self.feeds: dict[Var, set[str]] = collections.defaultdict(set)
        # By path, the shapes of an input and an output of each operation that serves it alone.
        self.operations: dict[str, list[tuple[Any, Any]]] = collections.defaultdict(list)
        for path, var in self.updates.items():
            if isinstance(var, Var):
                self.feeds[var].add(path)
        for eqn in reversed(jaxpr.eqns):
            paths = set().union(*(self.feeds[var] for var in eqn.outvars))
            for var in eqn.invars:
                if isinstance(var, Var):
                    self.feeds[var] |= paths
                    if len(paths) == 1 < len(params):
                        self.operations[min(paths)].append((var.aval, eqn.outvars[0].aval))

    def reads(self, path: str) -> bool:
        """Whether a weight's update depends on the weight. A mask on weight decay shows here."""
        return path in self.feeds[self.weights[path]]

    def reduces_over_copies(self, path: str, depth: int) -> bool:
        """Whether a weight's update, and no other, uses something like the norm of its stack."""
        weight: Any = self.weights[path].aval
        update: Any = self.updates[path].aval
        # An update of another shape means that the first axis was taken for the examples.
        return update.shape == weight.shape and any(
            given.shape == weight.shape
            and result.size < weight.size
            and result.shape[:depth] != weight.shape[:depth]
            for given, result in self.operations[path]
        )
