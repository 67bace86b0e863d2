"""Hold an Optax transformation as a static value, and take one step with it."""

import pickle
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, Var

from treemod.core.fingerprints import Opaque
from treemod.train.gradients import is_complex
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

    def traced(self, params: Arrays) -> Jaxpr:
        """One step, from the weights, gradients and state to the updates, each sorted by path."""

        def updates(params: Arrays, grads: Arrays, state: Any) -> Arrays:
            return self.update(grads, state, params, {})[0]

        return jax.make_jaxpr(updates)(params, params, jax.eval_shape(self.init, params)).jaxpr

    def conjugates(self, params: Arrays) -> bool:
        """Whether there are complex gradients, and its own first step is to conjugate them."""
        if not any(map(is_complex, params.values())):
            return False
        try:
            jaxpr = self.traced(params)
        except Exception:  # it needs extra arguments
            return False
        inputs = zip(sorted(params), jaxpr.invars[len(params) :], strict=False)
        grads = {var for path, var in inputs if is_complex(params[path])}
        uses = (e for e in jaxpr.eqns if any(isinstance(v, Var) and v in grads for v in e.invars))
        return {eqn.primitive.name for eqn in uses} == {"conj"}

    def with_options(self, **options: bool) -> "Transformation":
        return Transformation(self.tx, **self._options() | options)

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
