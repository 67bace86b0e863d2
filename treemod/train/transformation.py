"""Hold an Optax transformation as a static value, and take one step with it."""

import sys
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from treemod.core.fingerprints import Opaque
from treemod.train.stacking import depends_on_lists, is_same_on_whole_stacks
from treemod.train.view import Arrays, OptaxView, Shapes, Stacking, in_float32, owner_of


class Lookahead(NamedTuple):
    """The state of `optax.lookahead`, with its slow weights. The model holds the fast ones."""

    inner: Any
    slow: Arrays


class _FastAndSlow(NamedTuple):
    fast: Arrays
    slow: Arrays


class Transformation(Opaque):
    """An Optax transformation, equal to another with the same `update` and the same options.

    A schedule or a mask may close over the model, which hides no weights from training.
    """

    # These are the defaults, and stand in for what older pickles lack.
    unstack: bool | None = None
    conjugate: bool | None = None
    allow_low_precision: bool | None = None
    # What `init` decided for the stacks, if there are any and `unstack` is None.
    in_lists: bool | None = None
    # Whether it is from before `conjugate` had to be given for complex weights.
    is_old_pickle = True

    def __init__(self, tx: Any, **options: bool | None) -> None:
        self.tx, self.is_old_pickle = tx, False
        vars(self).update(options)

    @property
    def stacking(self) -> Stacking:
        return "paths" if self.unstack else "lists" if self.in_lists else "whole"

    def made_for(self, view: OptaxView) -> "Transformation":
        """A copy that has decided how Optax sees this model's stacks."""
        in_lists = None
        if self.unstack is None and view.stacked:
            proved = self._proves(view, {})
            if proved is None:  # extra arguments come only with `update`, but it may need a loss
                proved = self._proves(view, {"value": np.float32(1)})
            in_lists = not proved
        return Transformation(self.tx, **self._options() | {"in_lists": in_lists})

    def keeps_its_proof(self, view: OptaxView, extra: dict[str, Any]) -> bool:
        """Whether whole stacks are still the same as lists, given these extra arguments."""
        leaves, treedef = jax.tree.flatten(extra)
        key = tuple(view.shapes.items()), treedef, *map(_kind_of_argument, leaves)
        proofs = vars(self).setdefault("_proofs", {})  # an eager step would trace it each time
        if key not in proofs:
            proofs[key] = bool(self._proves(view, extra))
        return proofs[key]

    def _proves(self, view: OptaxView, extra: dict[str, Any]) -> bool | None:
        def refuse(*_args: Any, **_kwargs: Any) -> None:
            raise TypeError("Nothing is known of what a function does with the weights.")

        # Each number becomes an input of the traces, so that the proof holds for any value. A
        # function, or an array for a whole stack, may be passed along but not used.
        pairs, treedef = jax.tree.flatten_with_path(extra)
        leaves = [refuse if callable(x) or owner_of(keys, view.stacked) else x for keys, x in pairs]
        numbers = {i: jax.typeof(leaf) for i, leaf in enumerate(leaves) if _is_number(leaf)}
        shapes = {i: jax.ShapeDtypeStruct(t.shape, t.dtype) for i, t in numbers.items()}

        def update(grads: Arrays, state: Any, params: Arrays, given: dict[int, Any]) -> Any:
            filled = treedef.unflatten(given.get(i, leaf) for i, leaf in enumerate(leaves))
            return self.update(grads, state, params, filled)

        return is_same_on_whole_stacks(self.init, update, *self._shapes_and_lengths(view), shapes)

    def depends_on_lists(self, view: OptaxView) -> bool:
        return depends_on_lists(self.init, self.update, *self._shapes_and_lengths(view))

    def _shapes_and_lengths(self, view: OptaxView) -> tuple[Arrays, Shapes]:
        """The weights in the dtypes that Optax sees, and the leading axes of those in stacks."""
        weights = {path: jax.typeof(weight) for path, weight in view.weights.items()}
        weights = {path: jax.ShapeDtypeStruct(t.shape, t.dtype) for path, t in weights.items()}
        lengths = {path: view.shapes[path][: len(s.stacks)] for path, s in view.stacked.items()}
        return in_float32(weights, self.widened(weights, weights)), lengths

    def widened(self, weights: Arrays, grads: Arrays) -> set[str]:
        """The paths of the narrow weights that Optax sees in float32, with gradients and state."""
        narrow = {path for path, weight in weights.items() if is_narrow(weight)}
        if not self.allow_low_precision:
            return narrow
        # In float16 the square of a gradient under 2e-4 is 0, and Adam would divide by it. And
        # Optax's `cond`s fail unless a weight is as wide as its gradient.
        return {
            path
            for path in narrow
            if jax.typeof(weights[path]).dtype == jnp.float16 or not is_narrow(grads[path])
        }

    def init(self, params: Arrays) -> Any:
        """Optax's first state. For `optax.lookahead`, the slow weights are kept beside it."""
        state = self.tx.init(params)
        is_lookahead = is_instance_of(state, "optax", "LookaheadState")
        return Lookahead(state, params) if is_lookahead else state

    def update(
        self, grads: Arrays, state: Any, params: Arrays, extra: dict[str, Any]
    ) -> tuple[Arrays, Any]:
        if type(state) is Lookahead:
            both = _FastAndSlow(params, state.slow)
            updates, inner = self.tx.update(grads, state.inner, both, **extra)
            return updates.fast, Lookahead(inner, jax.tree.map(jnp.add, state.slow, updates.slow))
        try:
            return self.tx.update(grads, state, params, **extra)
        except AttributeError as error:
            if error.name != "fast":
                raise
            raise TypeError(
                "`optax.lookahead` needs a second set of weights, which an Optimizer keeps only if "
                "it is the outermost transformation. Put the others inside it: "
                "`optax.lookahead(optax.chain(...), sync_period, slow_step_size)`."
            ) from error

    def _options(self) -> dict[str, bool]:
        names = "unstack", "conjugate", "allow_low_precision", "in_lists"
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Transformation)
            and self.tx.update == other.tx.update
            and self._options() == other._options()
        )

    def __hash__(self) -> int:
        return hash(self.tx.update)

    def __repr__(self) -> str:
        options = "".join(f", {name}={value}" for name, value in self._options().items())
        return f"<{type(self.tx).__name__}{options}>"

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the cache of proofs."""
        return {"tx": self.tx, "is_old_pickle": self.is_old_pickle, **self._options()}


def is_instance_of(value: object, package: str, name: str) -> bool:
    """`isinstance`, for a class of a package that treemod does not depend on or import."""
    return isinstance(value, getattr(sys.modules.get(package), name, ()))


def is_narrow(array: Any) -> bool:
    """Whether an array is of floats with fewer than 32 bits."""
    dtype = jax.typeof(array).dtype
    return dtype.itemsize < 4 and jnp.issubdtype(dtype, jnp.floating)


def is_complex(array: Any) -> bool:
    return jax.typeof(array).dtype.kind == "c"


def _is_number(leaf: Any) -> bool:
    return type(leaf) in (int, float) or isinstance(leaf, np.number | np.ndarray | jax.Array)


def _kind_of_argument(leaf: Any) -> Hashable:
    """All that a proof knows of a leaf of the extra arguments."""
    return jax.typeof(leaf) if _is_number(leaf) else callable(leaf) or repr(leaf)
