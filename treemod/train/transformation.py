"""`Transformation`: an Optax transformation and the `Optimizer`'s options, as one setting."""

import sys
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn

from treemod.core.fingerprints import Opaque
from treemod.core.jaxprs import nested_in, propagate
from treemod.train.stacking import depends_on_lists, is_same_on_whole_stacks
from treemod.train.view import Arrays, OptaxView, Shapes, Stacking, in_float32, owner_of


class Lookahead(NamedTuple):
    """The state of `optax.lookahead`, with its slow weights. The model holds the fast ones."""

    inner: Any
    slow: Arrays


class _FastAndSlow(NamedTuple):
    """Has the attributes of `optax.LookaheadParams`, which `optax.lookahead` reads."""

    fast: Arrays
    slow: Arrays


class Transformation(Opaque):
    """An Optax transformation, equal to another with the same `update` and the same options.

    It is `Opaque`, so it is not searched for hidden weights: a schedule or a mask may close over
    the model.
    """

    # These are the defaults, and stand in for what older pickles lack.
    unstack: bool | None = None
    conjugate: bool | None = None
    allow_low_precision: bool | None = None
    # Whether Optax sees each stack as a list. None unless there are stacks and `unstack` is None.
    in_lists: bool | None = None
    # Whether it was stored before complex weights needed `conjugate`. `__init__` sets it to False.
    is_old_pickle = True

    def __init__(self, tx: Any, **options: bool | None) -> None:
        self.tx, self.is_old_pickle = tx, False
        vars(self).update(options)

    @property
    def stacking(self) -> Stacking:
        return "paths" if self.unstack else "lists" if self.in_lists else "whole"

    def choose_stacking(self, view: OptaxView) -> "Transformation":
        """A copy that shows this model's stacks as lists, unless whole ones get the same update."""
        in_lists = None
        if self.unstack is None and view.stacked:
            proved = self._try_proof(view, {})
            if proved is None:  # it needs an extra argument, which is most often the loss
                proved = self._try_proof(view, {"value": np.float32(1)})
            in_lists = not proved
        return Transformation(self.tx, **self._options() | {"in_lists": in_lists})

    def is_proved_for(self, view: OptaxView, extra: dict[str, Any]) -> bool:
        """Whether whole stacks still get the same update as lists, given these extra arguments."""
        leaves, treedef = jax.tree.flatten(extra)
        key = tuple(view.shapes.items()), treedef, *map(_proof_key, leaves)
        proofs = vars(self).setdefault("_proofs", {})  # an eager step would trace it each time
        if key not in proofs:
            proofs[key] = bool(self._try_proof(view, extra))
        return proofs[key]

    def _try_proof(self, view: OptaxView, extra: dict[str, Any]) -> bool | None:
        """Run `is_same_on_whole_stacks` for this model and these extra arguments."""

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
        return in_float32(weights, self.paths_to_widen(weights, weights)), lengths

    def paths_to_widen(self, weights: Arrays, grads: Arrays) -> set[str]:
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


def _proof_key(leaf: Any) -> Hashable:
    """What the proof depends on in one leaf of the extra arguments, for a cache key."""
    return jax.typeof(leaf) if _is_number(leaf) else callable(leaf) or repr(leaf)


# Only for old pickles, which were stored before complex weights needed `conjugate=`.


def conjugates_by_itself(
    tx: Transformation, grads: Arrays, state: Any, params: Arrays, extra: dict[str, Any]
) -> bool:
    """Whether `tx` conjugates complex gradients, so that `update` must not.

    It does if the updates depend on those gradients, and only by way of a `conj` in its jaxpr.
    """
    leaves, treedef = jax.tree.flatten(grads)
    paths = [path for path in grads if any(map(is_complex, jax.tree.leaves(grads[path])))]
    stand_ins = {"grad": params, "grad_fn": lambda *_, **__: params}
    stand_ins |= dict.fromkeys(["value_fn", "obj_fn"], lambda *_, **__: jnp.zeros(()))
    extra = {name: stand_ins.get(name, value) for name, value in extra.items()}

    def step(leaves: list[Any]) -> list[Any]:
        updates, _ = tx.update(treedef.unflatten(leaves), state, params, extra)
        return [updates.get(path) for path in paths]

    try:
        jaxpr = jax.make_jaxpr(step)(leaves).jaxpr
    except (TypeError, ValueError):  # it needs concrete values, or the step will fail too
        return False
    starts = list(map(is_complex, leaves))
    return any(_depends_on(jaxpr, starts, None)) and not any(_depends_on(jaxpr, starts, "conj"))


def _depends_on(jaxpr: Jaxpr, starts: list[bool], without: str | None) -> list[bool]:
    """Which outputs depend on the marked inputs, other than through the primitive `without`."""

    def results(equation: JaxprEqn, given: list[bool]) -> list[bool]:
        name, bodies, _ = nested_in(equation)
        if name not in ("jit", "cond"):
            return [name != without and any(given)] * len(equation.outvars)
        ends = [
            _depends_on(body, given[1:] if name == "cond" else given, without) for body in bodies
        ]
        return list(map(any, zip(*ends, strict=True)))

    return propagate(jaxpr, starts, results, lambda _: False)
