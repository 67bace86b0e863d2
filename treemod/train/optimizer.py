"""`Optimizer`: an Optax transformation and its state, matched to a model by path."""

import functools
from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn

from treemod.core.jaxprs import nested_in, propagate
from treemod.core.kinds import OptState
from treemod.core.paths import by_path, walk
from treemod.core.spec import Stage
from treemod.core.storage import Sealed, fields_of, flags_of, with_fields, with_flags
from treemod.core.wording import brief
from treemod.module import Module
from treemod.run.dropped import check_model_is_new
from treemod.run.scope import Run, within
from treemod.train import checks
from treemod.train.transformation import Transformation, is_complex, is_narrow
from treemod.train.view import (
    Arrays,
    OptaxView,
    fetched,
    following,
    in_dtypes_of,
    in_float32,
    new_state,
    owner_of,
)

# Keep what rounding takes off a narrow weight, so that the two add up to its float32 value.


@jax.jit
def with_remainder(weight: jax.Array, remainder: jax.Array) -> jax.Array:
    """The weight in float32. A remainder that no longer rounds to it is dropped: it was edited."""
    wide = weight.astype(jnp.float32)
    return jnp.where(_rounded(wide + remainder, weight.dtype) == wide, wide + remainder, wide)


@functools.partial(jax.jit, static_argnums=1)
def split_off_remainder(exact: jax.Array, dtype: Any) -> tuple[jax.Array, jax.Array]:
    """The nearest weight of a narrow dtype, and what it lacks."""
    exact = exact.astype(jnp.float32)
    remainder = jax.lax.stop_gradient(exact - _rounded(exact, dtype))
    remainder = jnp.where(jnp.isfinite(remainder), remainder, 0)
    return (exact - remainder).astype(dtype), remainder


def _rounded(x: jax.Array, dtype: Any) -> jax.Array:
    """The nearest values of `dtype`, in float32. XLA may skip a cast there and back."""
    narrow, wide = jnp.finfo(dtype), jnp.finfo(jnp.float32)
    normal = jax.lax.reduce_precision(x, wide.nexp, narrow.nmant)
    if narrow.nexp == wide.nexp:
        return normal
    step = float(narrow.smallest_subnormal)
    return jnp.where(jnp.abs(x) < float(narrow.smallest_normal), jnp.round(x / step) * step, normal)


# Whether an optimizer that was pickled before `conjugate=` was required conjugates gradients.


def conjugates_by_itself(
    tx: Transformation, grads: Arrays, state: Any, params: Arrays, extra: dict[str, Any]
) -> bool:
    """Whether complex gradients reach the updates, and only by way of a `conj`."""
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
    return any(_reached(jaxpr, starts, None)) and not any(_reached(jaxpr, starts, "conj"))


def _reached(jaxpr: Jaxpr, starts: list[bool], without: str | None) -> list[bool]:
    """Which outputs depend on the marked inputs, other than through the primitive `without`."""

    def results(equation: JaxprEqn, given: list[bool]) -> list[bool]:
        name, bodies, _ = nested_in(equation)
        if name not in ("jit", "cond"):
            return [name != without and any(given)] * len(equation.outvars)
        ends = [_reached(body, given[1:] if name == "cond" else given, without) for body in bodies]
        return list(map(any, zip(*ends, strict=True)))

    return propagate(jaxpr, starts, results, lambda _: False)


T = TypeVar("T")


class Optimizer(Module):
    """An Optax transformation with its state, as a pytree.

    Optax sees the trainable parameters as a `{path: array}` dict, so masks and labels are such
    dicts, or functions of them. Frozen weights are not in it, so not even decay moves them.

    Args:
        tx: The transformation.
        unstack: How Optax sees a weight of a `Scan` or a `Stack`. By default it is a list of its
            copies, unless `init` can prove that the whole array gets the same update. True gives
            each copy the path that it would have in a list, and False shows the whole array.
        conjugate: Whether `update` conjugates complex gradients, as Optax needs. It must be given
            if any weight is complex.
        allow_low_precision: Save memory on weights of fewer than 32 bits, at the price of the
            updates that rounding takes away. By default they are stepped in float32.

    Attributes:
        tx: The transformation.
        state: Optax's state, after `init`.
        remainder: What rounding has left out of each weight of fewer than 32 bits, by path. None
            if nothing is kept.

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
    remainder: Any = OptState.node(init=False)

    _added_fields = (("remainder", "state"),)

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
        view = OptaxView(model)
        if not view.weights:
            raise ValueError(
                f"{brief(model)} has no trainable parameters. `init` it first, `unfreeze` some, or "
                "declare its weights with `tm.Parameter.node()`."
            )
        checks.check_no_layer_is_shared(view)
        checks.check_conjugation_is_given(view, self._tx)
        tx = self._tx.made_for(view)
        view = view.showing(tx.stacking)
        params = view.split(in_float32(view.weights, tx.widened(view.weights, view.weights)))
        with checks.explaining(view, tx):
            checks.check_masks_suit_lists(view, tx)
            checks.check_state_stays_split(view, tx, params)
            state = following(new_state(tx.init, params), *view.shapes_and_places())
        fields = {
            "_tx": Sealed(False, tx),
            "_shapes": Sealed(False, tuple(view.shapes.items())),
            "state": Sealed(True, state),
            "remainder": Sealed(True, _remainder_for(view, tx, None)),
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
        checks.check_functions_take_the_model(extra, grads, model)
        view = OptaxView(model).showing(self._tx.stacking)
        given = {path: site.value for path, site in by_path(walk(grads), "update from").items()}
        checks.check_order(grads, given, view.sites)
        check_model_is_new(view.sites)
        checks.check_trainable(dict(self._shapes), view.shapes)
        # Reading `self.state` could gather a sharded state onto every device.
        fields = fields_of(self._fitted(view))
        before, send_back = fetched((fields["state"], fields["remainder"]), view.weights)
        step = functools.partial(_step, self._tx, view, given, *_placed(view, *before), extra)
        weights, *after = within(step, run=Run())  # in a run, a line search may drop its state
        return view.model_with(weights), self._with(*send_back(_placed(view, *after)))

    def map_params(self, f: Callable[[dict[str, Any]], dict[str, Any]], model: T, /) -> T:
        """The model with `f(params)` for its trainable weights, `params` being as Optax sees them.

        Examples:
            >>> model = tm.nn.Linear(1, features_in=1).init(0)
            >>> opt = tm.Optimizer(optax.lookahead(optax.sgd(0.5), 5, 0.5)).init(model)
            >>> slow = opt.map_params(lambda params: opt.state.slow, model)
        """
        view = OptaxView(model).showing(self._tx.stacking)
        remainder = _remainder_for(view, self._tx, fields_of(self).get("remainder"))
        remainder = following(fetched(remainder, view.weights)[0], view.shapes, view.places)
        params = view.split(_with_remainders(view, remainder))
        with checks.explaining(view, self._tx):
            new = f(dict(params))
            checks.check_like_params(new, params)
        return view.model_with(view.joined(new))

    def _fitted_to(self, model: Any) -> Self:
        """An optimizer of the structure that `update` gives for this model."""
        if self._shapes is None:
            return self
        return self._fitted(OptaxView(model).showing(self._tx.stacking))

    def _upgraded(self) -> Self:
        """An older pickle, with a remainder for each weight whose state shows it to be narrow."""
        tx, state, shapes = self._tx, fields_of(self).get("state"), dict(self._shapes or ())
        if tx.allow_low_precision or tx.unstack or not any(map(is_narrow, jax.tree.leaves(state))):
            return self
        params = {path: jax.ShapeDtypeStruct(shape, jnp.float32) for path, shape in shapes.items()}
        wide = jax.eval_shape(tx.init, params)
        if jax.tree.structure(wide) != jax.tree.structure(state):
            return self
        pairs = zip(jax.tree.leaves_with_path(state), jax.tree.leaves(wide), strict=True)
        narrow = {owner_of(k, shapes) for (k, a), b in pairs if is_narrow(a) and not is_narrow(b)}
        remainder = {
            path: jnp.zeros(shapes[path], jnp.float32) for path in shapes if path in narrow
        }
        return self._with(in_dtypes_of(wide, state), remainder) if remainder else self

    def _fitted(self, view: OptaxView) -> Self:
        """With the state that the weights' dtypes call for, after a cast or an older pickle."""
        fields = fields_of(self)
        state, remainder = fields["state"], _remainder_for(view, self._tx, fields["remainder"])
        if remainder is None and fields["remainder"] is None:
            return self
        if remainder and any(map(is_narrow, jax.tree.leaves(state))):
            params = view.split(in_float32(view.weights, remainder))
            state = in_dtypes_of(jax.eval_shape(self._tx.init, params), state)
        return self._with(state, remainder)

    def _with(self, state: Any, remainder: Arrays | None) -> Self:
        fields = {"state": Sealed(True, state), "remainder": Sealed(True, remainder)}
        return with_fields(self, fields)


def _remainder_for(view: OptaxView, tx: Transformation, kept: Arrays | None) -> Arrays | None:
    """One for each narrow weight: the one that was kept, or else zeros."""
    narrow = {path: weight for path, weight in view.weights.items() if is_narrow(weight)}
    if tx.allow_low_precision or not narrow:
        return None

    def zeros(weights: Arrays) -> Arrays:
        return {path: jnp.zeros_like(weight, jnp.float32) for path, weight in weights.items()}

    kept = {path: kept[path] for path in narrow if kept and path in kept}
    if lacking := {path: weight for path, weight in narrow.items() if path not in kept}:
        kept |= following(new_state(zeros, lacking), view.shapes, view.places)
    return kept


def _with_remainders(view: OptaxView, remainder: Arrays | None) -> Arrays:
    exact = {p: with_remainder(view.weights[p], rest) for p, rest in (remainder or {}).items()}
    return view.weights | exact


def _placed(view: OptaxView, state: Any, remainder: Arrays | None) -> tuple[Any, Arrays | None]:
    state = following(state, *view.shapes_and_places())
    return state, remainder and following(remainder, view.shapes, view.places)


def _step(
    tx: Transformation,
    view: OptaxView,
    given: Arrays,
    state: Any,
    remainder: Arrays | None,
    extra: dict[str, Any],
) -> tuple[Arrays, Any, Arrays | None]:
    """The next weights, state and remainder."""
    batch_axes = checks.count_batch_axes(given, view.shapes)
    if not batch_axes:
        checks.check_examples_are_not_needed(state)
    widened = tx.widened(view.weights, given)
    params = view.split(in_float32(_with_remainders(view, remainder), widened))
    grads = view.split(in_float32(given, widened), batch_axes)
    stored = state
    if widened and tx.allow_low_precision:
        state = in_dtypes_of(jax.eval_shape(tx.init, params), state)
    conjugate = any(is_complex(given[path]) for path in view.weights) and tx.conjugate
    if conjugate is None and tx.is_old_pickle:
        conjugate = not conjugates_by_itself(tx, grads, state, params, extra)
    elif conjugate is None:
        checks.check_conjugation_is_given(view, tx)

    def to_descend(grads: Any) -> Any:
        if not conjugate:
            return grads
        return jax.tree.map(lambda grad: jnp.conj(grad) if is_complex(grad) else grad, grads)

    def moved(param: Any, update: Any) -> Any:
        if batch_axes and jnp.ndim(update) > jnp.ndim(param):
            raise ValueError("The update has an axis for the examples.")
        return param if update is None else param + update

    adapted = view.extras(extra, widened, to_descend)
    try:
        with checks.explaining(view, tx):
            updates, state = tx.update(to_descend(grads), state, params, adapted)
            updates = {path: updates[path] for path in params if updates[path] is not None}
            stepped = jax.tree.map(moved, {path: params[path] for path in updates}, updates)
            weights = view.joined(params | stepped)
    except (TypeError, ValueError) as error:
        if not batch_axes:
            raise
        raise checks.wrong_gradient(given, view.shapes) from error
    checks.check_proof_holds(view, tx, adapted, batch_axes)
    rest: Arrays = {}
    for path in remainder or ():
        dtype = jax.typeof(view.weights[path]).dtype
        weights[path], rest[path] = split_off_remainder(weights[path], dtype)
    return weights, in_dtypes_of(stored, state), rest or None
