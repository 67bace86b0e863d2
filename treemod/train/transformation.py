"""Hold an Optax transformation as a static value, and take one step with it."""

import pickle
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from treemod.core.fingerprints import Opaque
from treemod.train.dataflow import Dataflow
from treemod.train.state import in_dtypes_of
from treemod.train.view import Arrays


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

    def __init__(self, tx: Any, **options: bool | None) -> None:
        self.tx = tx
        vars(self).update(options)

    def init(self, params: Arrays) -> Any:
        # In float16 the square of a gradient under 2e-4 is 0, and Adam would divide by it.
        params = _in_float32(params, [path for path in params if _is_float16(params[path])])
        # Lookahead alone wants two sets of weights, and has no other mark than its name.
        home, name = (getattr(self.tx.init, key, None) for key in ("__module__", "__qualname__"))
        if str(home).startswith("optax.") and str(name).startswith("lookahead."):
            return Lookahead(self.tx.init(_FastAndSlow(params, params)), params)
        return self.tx.init(params)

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

    def dataflow(
        self, grads: Arrays, state: Any, params: Arrays, extra: dict[str, Any]
    ) -> Dataflow:
        """What `update` does, with stand-ins for the extra arguments that come from the loss."""

        def updates(params: Arrays, grads: Arrays, state: Any) -> Arrays:
            stand_ins = {"grad": params, "grad_fn": lambda *_, **__: params}
            stand_ins |= dict.fromkeys(["value_fn", "obj_fn"], lambda *_, **__: jnp.zeros(()))
            given = {name: stand_ins.get(name, value) for name, value in extra.items()}
            return self.update(grads, state, params, given)[0]

        return Dataflow(updates, params, grads, state)

    def conjugates(self, grads: Arrays, state: Any, params: Arrays, extra: dict[str, Any]) -> bool:
        """Whether it conjugates complex gradients by itself, as far as a trace can tell."""
        try:
            return self.dataflow(grads, state, params, extra).conjugates()
        except (TypeError, ValueError):  # it needs concrete values, or the step will fail too
            return False

    def widened(self, grads: Arrays, state: Any, params: Arrays) -> tuple[Arrays, Any, Arrays]:
        """The same three, all in float32 for a narrow weight whose gradient or state is.

        Optax expects them to match, and its `cond`s fail if they do not.
        """
        paths = [
            path
            for path, weight in params.items()
            if _is_float16(weight) or (is_narrow(weight) and not is_narrow(grads[path]))
        ]
        if not paths:
            return grads, state, params
        grads, params = _in_float32(grads, paths), _in_float32(params, paths)
        return grads, in_dtypes_of(jax.eval_shape(self.init, params), state), params

    def _options(self) -> dict[str, bool]:
        names = "unstack", "conjugate", "allow_low_precision"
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
        state = {"tx": self.tx, **self._options()}
        try:
            pickle.dumps(self.tx)
        except (AttributeError, TypeError, pickle.PicklingError):
            # There is no telling which pickler this is. One that cannot store a closure fails on
            # this one first, and its error quotes the name.
            def advice() -> None: ...

            advice.__qualname__ = (
                "Optimizer.tx.<locals>.update: Optax makes closures, which pickle cannot store. "
                "Use `cloudpickle.dumps(opt)`, or `tm.save(opt, path)` and then "
                "`tm.load(tm.Optimizer(tx).init(model), path)`."
            )
            return {"_advice": advice, **state}
        return state


def is_narrow(array: Any) -> bool:
    """Whether an array is of floats with fewer than 32 bits."""
    dtype = jax.typeof(array).dtype
    return dtype.itemsize < 4 and jnp.issubdtype(dtype, jnp.floating)


def _is_float16(array: Any) -> bool:
    return jax.typeof(array).dtype == jnp.float16


def _in_float32(arrays: Arrays, paths: list[str]) -> Arrays:
    return arrays | {path: jnp.asarray(arrays[path], jnp.float32) for path in paths}
