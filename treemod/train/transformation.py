"""Hold an Optax transformation as a static value, and take one step with it."""

import pickle
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from treemod.core.fingerprints import Opaque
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
        # Lookahead alone wants two sets of weights, and has no other mark than its name.
        if getattr(self.tx.init, "__qualname__", "").startswith("lookahead."):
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

    def widened(self, grads: Arrays, state: Any, params: Arrays) -> tuple[Any, Arrays]:
        """The state and the weights in float32, where 16-bit weights have float32 gradients.

        Optax expects all three to match, and its `cond`s fail if they do not.
        """
        wide = {
            path: jnp.asarray(weight, jnp.float32)
            for path, weight in params.items()
            if is_narrow(weight) and jax.typeof(grads[path]).dtype == jnp.float32
        }
        if not wide:
            return state, params
        params = params | wide
        return in_dtypes_of(jax.eval_shape(self.init, params), state), params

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
