"""`Optimizer`: an Optax transformation and its state, matched to a model by path."""

from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp

from treemod.checkpoint.leaves import by_path
from treemod.core.kinds import OptState
from treemod.core.paths import walk
from treemod.core.spec import Stage
from treemod.core.storage import Sealed, fields_of, flags_of, with_fields, with_flags
from treemod.core.wording import brief
from treemod.module import Module
from treemod.run.dropped import check_model_is_new
from treemod.run.scope import Run, within
from treemod.train import checks
from treemod.train.gradients import is_complex
from treemod.train.stacking import warn_of_stacks
from treemod.train.state import fetched, following, in_dtypes_of, new_state
from treemod.train.transformation import Transformation
from treemod.train.view import Arrays, View

T = TypeVar("T")

_Transformation = Transformation  # the name in older pickles


class Optimizer(Module):
    """An Optax transformation with its state, as a pytree.

    Optax sees the trainable parameters as a `{path: array}` dict, so masks and labels are such
    dicts, or functions of them. Frozen weights are not in it, so not even decay moves them.

    Args:
        tx: The transformation.
        unstack: Whether Optax sees each copy in a `Scan` as a weight of its own, under the path
            that it would have in a list. By default it does not, and `init` warns where it can
            tell that this matters.
        conjugate: Whether `update` conjugates complex gradients, as Optax needs. By default it
            does, unless `tx` does, and warns if they may be conjugated already.
        allow_low_precision: Say that weights of fewer than 32 bits are meant to be trained.

    Attributes:
        tx: The transformation.
        state: Optax's state, after `init`.

    Examples:
        >>> @jax.jit
        ... def step(model, opt, x):
        ...     grads = tm.grad(lambda model: model(x).sum())(model)
        ...     return opt.update(grads, model)
        >>> model = tm.nn.Linear(1, features_in=1).init(0)
        >>> opt = tm.Optimizer(optax.sgd(0.5)).init(model)
        >>> model, opt = step(model, opt, np.ones(1))
        >>> model.bias.tolist()
        [-0.5]
    """

    state: Any = OptState.node(init=False)

    def __init__(
        self,
        tx: Any,
        *,
        unstack: bool | None = None,
        conjugate: bool | None = None,
        allow_low_precision: bool = False,
    ) -> None:
        if not callable(getattr(tx, "init", None)) or not callable(getattr(tx, "update", None)):
            raise TypeError(
                f"Optimizer takes an Optax transformation, such as `optax.adam(1e-3)`, "
                f"not {brief(tx)}."
            )
        self._tx = Transformation(
            tx,
            unstack=unstack,
            conjugate=conjugate,
            allow_low_precision=allow_low_precision or None,
        )
        self._shapes: tuple[tuple[str, tuple[int, ...]], ...] | None = None

    @property
    def tx(self) -> Any:
        return self._tx.tx

    def init(self, model: Any) -> Self:  # pyright: ignore[reportIncompatibleMethodOverride]
        """A copy with fresh state for `model`, a module or a nest of them, placed as it is."""
        tx = self._tx
        view = View(model, bool(tx.unstack))
        if not view.weights:
            raise ValueError(
                f"{brief(model)} has no trainable parameters. `init` it first, `unfreeze` some, or "
                "declare its weights with `tm.Parameter.node()`."
            )
        checks.warn_of_shared_layers(view)
        if not tx.allow_low_precision:
            checks.warn_of_narrow_weights(view)
        if tx.unstack is None:
            warn_of_stacks(view, tx)
        params = view.params()
        state = following(new_state(tx.init, params), params, view.places())
        fields = {
            "_shapes": Sealed(False, tuple(view.shapes.items())),
            "state": Sealed(True, state),
        }
        flags = flags_of(self)._replace(stage=Stage.READY, device=None, own_device=False)
        return with_flags(with_fields(self, fields), flags)

    def update(self, grads: Any, model: T, /, **extra: Any) -> tuple[T, Self]:
        """The model and the optimizer after one step.

        Args:
            grads: What `tm.grad` gives, or a `{path: array}` dict. For a transformation that takes
                a gradient for each example, what `jax.vmap` of it gives.
            model: The model, with the trainable parameters that `init` saw.
            **extra: Passed on to the transformation, such as `value=loss`. `grad` may be what
                `tm.grad` gives, and `value_fn`, `obj_fn` and `grad_fn` may take the model.
        """
        if self._shapes is None:
            raise RuntimeError("This Optimizer has no state. Use `tm.Optimizer(tx).init(model)`.")
        checks.check_extras(extra)
        view = View(model, bool(self._tx.unstack))
        given = {path: site.value for path, site in by_path(walk(grads), "update from").items()}
        checks.check_order(grads, given, view.sites)
        check_model_is_new(view.sites)
        checks.check_trainable(dict(self._shapes), view.shapes)
        params, places = view.params(), view.places()
        # Reading `self.state` could gather a sharded state onto every device.
        state, send_back = fetched(fields_of(self)["state"], view.weights)
        state = following(state, params, places)
        # Inside a run, a `tm.grad` of a line search or of `sam` may drop its state.
        stepped, after = within(
            lambda: _step(self._tx, view, given, state, params, extra), run=Run()
        )
        after = send_back(following(in_dtypes_of(state, after), params, places))
        return view.model_with(stepped), with_fields(self, {"state": Sealed(True, after)})

    def map_params(self, f: Callable[[dict[str, Any]], dict[str, Any]], model: T, /) -> T:
        """The model with `f(params)` for its trainable weights, `params` being as Optax sees them.

        Examples:
            >>> model = tm.nn.Linear(1, features_in=1).init(0)
            >>> opt = tm.Optimizer(optax.lookahead(optax.sgd(0.5), 5, 0.5)).init(model)
            >>> slow = opt.map_params(lambda params: opt.state.slow, model)
        """
        view = View(model, bool(self._tx.unstack))
        params = view.params()
        new = f(dict(params))
        checks.check_like_params(new, params)
        return view.model_with(new)


def _step(
    tx: Transformation, view: View, given: Arrays, state: Any, params: Arrays, extra: dict[str, Any]
) -> tuple[Arrays, Any]:
    """The next `params` and the next state."""
    batch_axes = checks.count_batch_axes(given, view.shapes)
    if not batch_axes:
        checks.check_examples_are_not_needed(state)
    grads, state, params = tx.widened(view.split(given, batch_axes), state, params)
    complex_grads = {path: given[path] for path in view.weights if is_complex(given[path])}
    conjugate = bool(complex_grads) and tx.conjugate
    if conjugate is None and (conjugate := not tx.conjugates(grads, state, params, extra)):
        checks.warn_of_conjugating_twice(complex_grads)

    def to_descend(grads: Any) -> Any:
        if not conjugate:
            return grads
        return jax.tree.map(lambda grad: jnp.conj(grad) if is_complex(grad) else grad, grads)

    try:
        updates, state = tx.update(to_descend(grads), state, params, view.extras(extra, to_descend))
    except (TypeError, ValueError) as error:
        if not batch_axes:
            raise
        raise checks.wrong_gradient(given, view.shapes) from error
    updates = {path: updates[path] for path in params if updates[path] is not None}
    if batch_axes and any(jnp.ndim(new) > jnp.ndim(params[path]) for path, new in updates.items()):
        raise checks.wrong_gradient(given, view.shapes)
    return params | {path: params[path] + update for path, update in updates.items()}, state
