"""`Optimizer`: hold an Optax transformation's state, and update a model with it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from treemod.core.arrays import strongly_typed
from treemod.core.kinds import OptState
from treemod.core.paths import by_path, walk
from treemod.core.spec import Stage
from treemod.core.storage import Sealed, fields_of, flags_of, with_fields, with_flags
from treemod.core.wording import brief
from treemod.edit.leaves import copy
from treemod.module import Module
from treemod.placement.declared import constrain
from treemod.placement.devices import members
from treemod.placement.dtypes import is_floating
from treemod.placement.meta import is_meta, shape_of
from treemod.placement.sharding import as_jit_spells
from treemod.run.dropped import check_model_is_new
from treemod.run.scope import Run, within
from treemod.tracebacks import entry_points
from treemod.train import checks
from treemod.train.transformation import Transformation, conjugates_by_itself, is_complex, is_narrow
from treemod.train.view import (
    Arrays,
    OptaxView,
    Places,
    Shapes,
    add_remainder,
    in_float32,
    memory_spaces,
    owner_of,
    split_off_remainder,
)

T = TypeVar("T")

_DEVICE = jax.memory.Space.Device


@entry_points
class Optimizer(Module):
    """An Optax transformation with its state, as a pytree.

    Optax sees the trainable parameters as a `{path: array}` dict, so masks and labels are such
    dicts, or functions of them. Frozen weights are not in it, so not even decay moves them.

    Every optimizer in `optax` and `optax.contrib` works. `optax.lookahead` must be outermost. The
    model then has the fast weights, and `opt.state.slow` the slow ones. Optax logs that it was
    given only the fast ones, which is harmless.

    Optax makes closures, which `pickle` cannot store. Use `cloudpickle`, or `tm.save(opt, path)`
    and then `tm.load(tm.Optimizer(tx).init(model), path)`.

    **Devices.** If the model moves after `init`, an eager `update` brings the state along. State
    that is offloaded with `opt = jax.device_put(opt, jax.memory.Space.Host)` stays in host memory:
    `update` fetches it for the step, and sends it back. A pickle of it opens in device memory.

    **Stacked layers.** A `Scan` or a `Stack` trains as a list of its layers would.

    | `unstack` | Optax sees |
    |---|---|
    | None | `{"block.bias": [bias, bias]}`, or the whole array if that gets the same update |
    | True | `{"0.bias": bias, "1.bias": bias}`, for labels that differ by layer |
    | False | `{"block.bias": biases}`, as one weight |

    The array stays whole for AdamW and for clipping by the global norm, for example, and that
    compiles much faster. To prove that it may, `init` traces the update of every copy. So for
    thousands of copies and an elementwise optimizer, `unstack=False` saves time.

    In a list, a leaf's last key is its position, so read its path from its first key. `init`
    refuses a mask that would miss a weight because it is in a list, unless the stack can stay
    whole. It also refuses state for each copy when the axis of the copies is split over devices,
    as experts often are: split another axis. A checkpoint of the state opens only with the
    `unstack` that it was saved with.

    **16-bit weights.** They are updated in float32, and `remainder` keeps what rounding takes off.
    If you change a weight between steps, a remainder that is too large for its new value is
    dropped. With Adam, the optimizer holds 12 bytes for each such weight. With
    `allow_low_precision` it holds 4 for bfloat16, and 8 for float16.

    Args:
        tx: The transformation.
        unstack: How Optax sees a weight of a `Scan` or a `Stack`, as in the table above.
        conjugate: Whether `update` conjugates complex gradients, as Optax needs. It must be given
            if any weight is complex. Give False if you conjugate them yourself, before `update` or
            anywhere in `tx`.
        allow_low_precision: Save memory on weights of fewer than 32 bits, at the price of the
            updates that rounding takes away.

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

        A mask by rank sees each layer of a `Scan` alone.

        >>> deep = tm.nn.Scan(tm.nn.Linear(4, features_in=4), 3).init(0)
        >>> tx = optax.adamw(1e-2, mask=lambda params: jax.tree.map(lambda w: w.ndim > 1, params))
        >>> [mu.shape for mu in tm.Optimizer(tx).init(deep).state[0].mu["block.bias"]]
        [(4,), (4,), (4,)]
    """

    state: Any = OptState.node(init=False)
    remainder: Any = OptState.node(init=False)

    _added_fields = (("remainder", "state"),)  # older pickles lack `remainder`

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
        # The path and shape of each trainable weight that `init` saw.
        self._shapes: tuple[tuple[str, tuple[int, ...]], ...] | None = None

    @property
    def tx(self) -> Any:
        return self._tx.tx

    def init(self, model: Any) -> Self:  # pyright: ignore[reportIncompatibleMethodOverride]
        """A copy with fresh state for `model`, which is a module or a nest of modules.

        The state of each weight is placed and sharded as that weight is.

        It refuses several models that train the same layer, since their copies would drift apart.
        Store the layer once, in a module that holds both parts, or give one model a `layer.copy()`.
        It also refuses two leaves with one path, as in `{"a.b": w, "a": {"b": w}}`.
        """
        view = OptaxView(model)
        if not view.weights:
            raise ValueError(
                f"{brief(model)} has no trainable parameters. `init` it first, `unfreeze` some, or "
                "declare its weights with `tm.Parameter.node()`."
            )
        checks.check_no_layer_is_shared(view)
        checks.check_conjugation_is_given(view, self._tx)
        tx = self._tx.choose_stacking(view)
        view = view.with_stacking(tx.stacking)
        params = view.split(in_float32(view.weights, tx.paths_to_widen(view.weights, view.weights)))
        with checks.explain_errors(view, tx):
            checks.check_masks_suit_lists(view, tx)
            checks.check_state_stays_split(view, tx, params)
            state = place_like_weights(make_state(tx.init, params), *view.shapes_and_places())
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

        To see the updates alone, subtract the old weights from the new. If the gradients are from
        `tm.grad`, swapped arguments are refused. Those of `jax.grad` can look exactly like the
        model, and are taken as they are given.

        Some optimizers need more than gradients. Here `f(model)` is the loss:

        | optimizer | what to give it |
        |---|---|
        | `polyak_sgd`, `momo`, `momo_adam`, `reduce_on_plateau` | `value=value` |
        | `lbfgs` and line searches | `value=value, grad=grads, value_fn=f` |
        | `sophia` | `obj_fn=f` |
        | `sam` with `opaque_mode=True` | `grad_fn=lambda model, _: tm.grad(f)(model)` |
        | `dpsgd` | a gradient for each example |

        These functions are called with the whole model, never with Optax's dict. So take the
        gradients with `tm.grad` or `tm.value_and_grad`, not `optax.value_and_grad_from_state`.

        Args:
            grads: What `tm.grad` gives, or a `{path: array}` dict. For a gradient for each example,
                `jax.vmap(tm.grad(f), in_axes=(None, 0))(model, batch)`. That is an error if the
                transformation does not reduce them.
            model: The model, with the trainable parameters that `init` saw.
            **extra: Passed on to the transformation, as in the table.
        """
        if self._shapes is None:
            raise RuntimeError("This Optimizer has no state. Use `tm.Optimizer(tx).init(model)`.")
        checks.check_extras(extra)
        checks.check_functions_take_the_model(extra, grads, model)
        view = OptaxView(model).with_stacking(self._tx.stacking)
        given = {path: site.value for path, site in by_path(walk(grads), "update from").items()}
        checks.check_order(grads, given, view.sites)
        check_model_is_new(view.sites)
        checks.check_trainable(dict(self._shapes), view.shapes)
        # Reading `self.state` could gather a sharded state onto every device.
        fields = fields_of(self._match_dtypes(view))
        before, send_back = fetch_to_device((fields["state"], fields["remainder"]), view.weights)
        step = functools.partial(_step, self._tx, view, given, *_place_both(view, *before), extra)
        # A line search calls the loss and drops the new state. The empty run tells `tm.grad` and
        # `apply` not to report that.
        weights, *after = within(step, run=Run())
        return view.model_with(weights), self._with_state(*send_back(_place_both(view, *after)))

    def map_params(self, f: Callable[[dict[str, Any]], dict[str, Any]], model: T, /) -> T:
        """The model with `f(params)` for its trainable weights, `params` being as Optax sees them.

        For the weights of a schedule-free optimizer, `f` is
        `lambda params: optax.contrib.schedule_free_eval_params(opt.state, params)`.

        Examples:
            >>> model = tm.nn.Linear(1, features_in=1).init(0)
            >>> opt = tm.Optimizer(optax.lookahead(optax.sgd(0.5), 5, 0.5)).init(model)
            >>> slow = opt.map_params(lambda params: opt.state.slow, model)
        """
        view = OptaxView(model).with_stacking(self._tx.stacking)
        remainder = _remainder_for(view, self._tx, fields_of(self).get("remainder"))
        remainder, _ = fetch_to_device(remainder, view.weights)
        remainder = place_like_weights(remainder, view.shapes, view.places)
        params = view.split(_exact_weights(view, remainder))
        with checks.explain_errors(view, self._tx):
            new = f(dict(params))
            checks.check_like_params(new, params)
        return view.model_with(view.join(new))

    def _match_dtypes_of(self, model: Any) -> Self:
        """This optimizer in the structure and dtypes that `update` would return for this model."""
        if self._shapes is None:
            return self
        return self._match_dtypes(OptaxView(model).with_stacking(self._tx.stacking))

    def _match_dtypes(self, view: OptaxView) -> Self:
        """A copy whose state and remainder suit the dtypes that the weights have now.

        They may not if the model was cast after `init`, or if this is an old pickle.
        """
        fields = fields_of(self)
        state, remainder = fields["state"], _remainder_for(view, self._tx, fields["remainder"])
        if remainder is None and fields["remainder"] is None:
            return self
        if remainder and any(map(is_narrow, jax.tree.leaves(state))):
            params = view.split(in_float32(view.weights, remainder))
            state = cast_like(jax.eval_shape(self._tx.init, params), state)
        return self._with_state(state, remainder)

    def _with_state(self, state: Any, remainder: Arrays | None) -> Self:
        fields = {"state": Sealed(True, state), "remainder": Sealed(True, remainder)}
        return with_fields(self, fields)

    def _upgraded(self) -> Self:
        """Add remainders to a pickle from before they were kept. Unpickling calls this.

        There is no model here, so a 16-bit weight is recognized by its 16-bit state.
        """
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
        return self._with_state(cast_like(wide, state), remainder) if remainder else self


def _remainder_for(view: OptaxView, tx: Transformation, kept: Arrays | None) -> Arrays | None:
    """A remainder for each 16-bit weight: the one in `kept`, or else zeros."""
    narrow = {path: weight for path, weight in view.weights.items() if is_narrow(weight)}
    if tx.allow_low_precision or not narrow:
        return None

    def zeros(weights: Arrays) -> Arrays:
        return {path: jnp.zeros_like(weight, jnp.float32) for path, weight in weights.items()}

    kept = {path: kept[path] for path in narrow if kept and path in kept}
    if lacking := {path: weight for path, weight in narrow.items() if path not in kept}:
        kept |= place_like_weights(make_state(zeros, lacking), view.shapes, view.places)
    return kept


def _exact_weights(view: OptaxView, remainder: Arrays | None) -> Arrays:
    """The weights, with each remainder added to its weight in float32."""
    exact = {p: add_remainder(view.weights[p], rest) for p, rest in (remainder or {}).items()}
    return view.weights | exact


def _place_both(view: OptaxView, state: Any, remainder: Arrays | None) -> tuple[Any, Arrays | None]:
    state = place_like_weights(state, *view.shapes_and_places())
    return state, remainder and place_like_weights(remainder, view.shapes, view.places)


def _step(
    tx: Transformation,
    view: OptaxView,
    given: Arrays,
    state: Any,
    remainder: Arrays | None,
    extra: dict[str, Any],
) -> tuple[Arrays, Any, Arrays | None]:
    """Run Optax on the gradients in `given`, and return the next weights, state and remainder."""
    batch_axes = checks.count_batch_axes(given, view.shapes)
    if not batch_axes:
        checks.check_examples_are_not_needed(state)
    widened = tx.paths_to_widen(view.weights, given)
    params = view.split(in_float32(_exact_weights(view, remainder), widened))
    grads = view.split(in_float32(given, widened), batch_axes)
    stored = state
    if widened and tx.allow_low_precision:
        state = cast_like(jax.eval_shape(tx.init, params), state)
    conjugate = any(is_complex(given[path]) for path in view.weights) and tx.conjugate
    if conjugate is None and tx.is_old_pickle:
        conjugate = not conjugates_by_itself(tx, grads, state, params, extra)
    elif conjugate is None:
        checks.check_conjugation_is_given(view, tx)

    def maybe_conjugate(grads: Any) -> Any:
        if not conjugate:
            return grads
        return jax.tree.map(lambda grad: jnp.conj(grad) if is_complex(grad) else grad, grads)

    def add_update(param: Any, update: Any) -> Any:
        if batch_axes and jnp.ndim(update) > jnp.ndim(param):
            raise ValueError("The update has an axis for the examples.")
        return param if update is None else param + update

    adapted = view.adapt_extras(extra, widened, maybe_conjugate)
    try:
        with checks.explain_errors(view, tx):
            updates, state = tx.update(maybe_conjugate(grads), state, params, adapted)
            updates = {path: updates[path] for path in params if updates[path] is not None}
            stepped = jax.tree.map(add_update, {path: params[path] for path in updates}, updates)
            weights = view.join(params | stepped)
    except (TypeError, ValueError) as error:
        if not batch_axes:
            raise
        raise checks.gradient_shape_error(given, view.shapes) from error
    checks.check_stacks_may_stay_whole(view, tx, adapted, batch_axes)
    rest: Arrays = {}
    for path in remainder or ():
        dtype = jax.typeof(view.weights[path]).dtype
        weights[path], rest[path] = split_off_remainder(weights[path], dtype)
    return weights, cast_like(stored, state), rest or None


# The buffers, dtypes and devices of the state.


def make_state(init: Callable[[Arrays], Any], params: Arrays) -> Any:
    """Run `init`, and copy each array so that the state can be donated.

    Optax's own state may hold the weights themselves, a user's key, or one array twice.
    """
    if is_meta(params):
        return jax.eval_shape(init, params)
    leaves, treedef = jax.tree.flatten(init(params))
    for index, leaf in enumerate(leaves):  # one at a time, so that the state is never held twice
        leaves[index] = copy(strongly_typed(leaf))
    return treedef.unflatten(leaves)


def cast_like(wanted: Any, state: Any) -> Any:
    """`state`, with each floating leaf in the dtype that it has in `wanted`."""

    def cast(old: Any, new: Any) -> Any:
        differs = getattr(new, "dtype", None) is not getattr(old, "dtype", None)
        if differs and is_floating(old) and is_floating(new):
            return jnp.asarray(new, old.dtype)
        return strongly_typed(new)

    same = jax.tree.structure(wanted) == jax.tree.structure(state)
    return jax.tree.map(cast, wanted, state) if same else state


def place_like_weights(state: Any, shapes: Shapes, places: Places) -> Any:
    """Place each array of the state as its weight is placed. Replicate those of other shapes."""
    if not any(places.values()):
        return state
    first, *others = dict.fromkeys(places.values())
    together = first and all(p and members(p) == members(first) for p in others)

    def place(keys: tuple[Any, ...], leaf: Any) -> Any:
        owner = owner_of(keys, shapes)
        # State that belongs to no weight, such as a step count, is placed only if all the weights
        # are on the same devices.
        target = places[owner] if owner is not None else first if together else None
        alike = owner is not None and shapes[owner] == jnp.shape(leaf)
        if isinstance(target, NamedSharding) and not alike:
            target = as_jit_spells(target.update(spec=PartitionSpec()), jnp.ndim(leaf))
        is_shape = type(leaf) is jax.ShapeDtypeStruct
        return shape_of(leaf, target) if is_shape else constrain(leaf, target)

    return jax.tree.map_with_path(place, state)


def fetch_to_device(state: T, model: Any) -> tuple[T, Callable[[T], T]]:
    """Bring offloaded state to device memory. Also return a function that sends new state back."""
    spaces = memory_spaces(state)
    if all(space is _DEVICE for space in spaces) or _DEVICE not in memory_spaces(model):
        return state, lambda after: after

    def send(tree: T, targets: list[Any]) -> T:
        leaves, treedef = jax.tree.flatten(tree)
        moves = zip(leaves, spaces, targets, strict=True)
        return treedef.unflatten(
            x if at is _DEVICE else jax.device_put(x, to) for x, at, to in moves
        )

    return send(state, [_DEVICE] * len(spaces)), lambda after: send(after, spaces)
