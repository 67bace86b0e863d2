"""The checks that `Optimizer` makes on its arguments, and their errors."""

import collections
import contextlib
import itertools
import math
from collections.abc import Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from treemod.core.kinds import Parameter, is_kind
from treemod.core.paths import Role, Site
from treemod.core.storage import holds_modules
from treemod.core.wording import listing
from treemod.define.values import identity_of
from treemod.placement.explicit import explicit_spec, refuse_split
from treemod.placement.sharding import axis_names
from treemod.train.transformation import Transformation, is_complex, is_instance_of
from treemod.train.view import FUNCTIONS_OF_THE_MODEL, Arrays, OptaxView, Shapes, owner_of
from treemod.transforms.grad import is_gradient

BATCHED = (
    "`jax.vmap` adds a leading axis to a model that it returns. To return one model for the whole "
    "batch, write `jax.vmap(model.apply, out_axes=(0, None))`. If it has BatchNorm, apply it to "
    "the whole batch instead."
)


def check_no_layer_is_shared(view: OptaxView) -> None:
    """Refuse a trainable layer that is in two models of a nest, such as a dict.

    Within one model, the constructor has refused it already. `init` and edits make new modules
    around the same arrays, so two layers are also the same if their class and all their arrays are.
    """
    weights: dict[Site, list[Site]] = collections.defaultdict(list)
    for site in view.sites:
        if site.owner is not None and site.role is Role.LEAF and is_kind(site.kind, Parameter):
            weights[site.owner].append(site)
    first: dict[Hashable, Site] = {}
    for layer, sites in weights.items():
        arrays = tuple(id(site.value) for site in sites if isinstance(site.value, jax.Array))
        names = [identity_of(layer.value), *([(type(layer.value), arrays)] if arrays else [])]
        for name, site in itertools.product(names, [site for site in sites if site.trainable]):
            twin = first.setdefault((name, site.local_path), layer)
            if _outermost(twin) is not _outermost(layer):
                raise ValueError(
                    f"{twin.path!r} and {layer.path!r} are the same {type(layer.value).__name__} "
                    "in two models. It would be trained as two, which drift apart. To share it, "
                    "store it once, in a module that holds both parts. For separate weights, give "
                    "one of the models `layer.copy()`."
                )


def _outermost(site: Site) -> Site:
    return site if site.owner is None else _outermost(site.owner)


def check_conjugation_is_given(view: OptaxView, tx: Transformation) -> None:
    if tx.conjugate is None and (paths := [p for p, w in view.weights.items() if is_complex(w)]):
        raise ValueError(
            f"There are complex weights ({listing(paths, 4)}), and Optax needs the conjugate of "
            "what `tm.grad` gives for them. Use `tm.Optimizer(tx, conjugate=True)` to have "
            "`update` take it, or `conjugate=False` if you do, before `update` or in `tx`."
        )


def check_masks_suit_lists(view: OptaxView, tx: Transformation) -> None:
    if tx.in_lists and tx.depends_on_lists(view):
        raise ValueError(
            "This transformation needs each layer of a stack alone, but treats a weight otherwise "
            "once it is in a list, as a mask or a label does that reads a leaf's last key, or the "
            "whole key path. Read the weight's path from the first key, `keys[0].key`. Or give "
            "each layer a path of its own with `tm.Optimizer(tx, unstack=True)`."
        )


def check_state_stays_split(view: OptaxView, tx: Transformation, params: Arrays) -> None:
    """Refuse to unstack a weight whose copies are on different devices, if it has state.

    Each copy's state would be an array of its own, which every device would hold.
    """
    split = [p for p, site in view.unstacked.items() if _splits_copies(view.places[p], site)]
    if not split:
        return
    paths = {key: path for path in split for key in view.keys_of(path)}
    for keys, leaf in jax.tree.leaves_with_path(jax.eval_shape(tx.init, params)):
        if leaf.size > 1 and (key := owner_of(keys, paths)) is not None:
            raise ValueError(
                f"The copies in {paths[key]!r} are split over devices, and Optax is to see each "
                "copy alone, so every device would hold the state of them all. Split another axis "
                "of it, as `model.shard(mesh)` does. Or, if `tx` is meant to take a stack for one "
                "weight, use `tm.Optimizer(tx, unstack=False)`."
            )


def _splits_copies(place: Any, site: Site) -> bool:
    is_named = isinstance(place, NamedSharding)
    sharding = place if is_named else jax.typeof(site.value).sharding
    names = [name for entry in sharding.spec[: len(site.stacks)] for name in axis_names(entry)]
    return math.prod(sharding.mesh.shape[name] for name in names) > 1


def check_stacks_may_stay_whole(
    view: OptaxView, tx: Transformation, extra: dict[str, Any], batch_axes: int
) -> None:
    """Repeat `init`'s proof that stacks may stay whole, now that the extra arguments are known."""
    if tx.in_lists is False and (batch_axes or (extra and not tx.is_proved_for(view, extra))):
        given = "a gradient for each example" if batch_axes else listing(f"`{n}=`" for n in extra)
        raise ValueError(
            f"`init` kept the stacks whole ({listing(view.stacked, 4)}), but given {given}, this "
            "transformation may treat a stack otherwise than its layers. Show it each layer with "
            "`tm.Optimizer(tx, unstack=True)`, or use `unstack=False` if it is meant for stacks."
        )


@contextlib.contextmanager
def explain_errors(view: OptaxView, tx: Transformation) -> Iterator[None]:
    """Add advice to an error that sharded arrays, or stacks in lists, may have caused."""
    try:
        yield
    except Exception as error:
        split = [repr(path) for path, weight in view.weights.items() if any(explicit_spec(weight))]
        refuse_split(error, f"The transformation of {listing(split, 4) or 'the gradients'}")
        if tx.in_lists and isinstance(error, AttributeError | IndexError | TypeError | ValueError):
            error.add_note(
                f"Optax sees each stacked weight, such as {next(iter(view.stacked), '')!r}, as a "
                "list with an array for each layer. Reach the arrays with `jax.tree.map`, as in "
                "`mask=lambda params: jax.tree.map(lambda w: w.ndim > 1, params)`. If `tx` is "
                "written for whole stacks, use `tm.Optimizer(tx, unstack=False)`."
            )
        raise


def check_extras(extra: dict[str, Any]) -> None:
    """Refuse treex's `apply_updates=False`, which Optax would ignore."""
    if extra.get("apply_updates", True) is not True:
        raise TypeError(
            "`update` has no `apply_updates`: it always gives a new model, and leaves the old one "
            "as it is. For the updates alone, subtract the old from the new: `jax.tree.map("
            "jnp.subtract, new.trainable_parameters(), model.trainable_parameters())`."
        )


def check_functions_take_the_model(extra: dict[str, Any], grads: Any, model: Any) -> None:
    """Refuse a `value_fn` or the like beside gradients that were taken of a dict.

    It is then likely to be written for that dict. Given the model instead, one that adds up all
    leaves would count frozen weights and state too, without an error.
    """
    names = [name for name in FUNCTIONS_OF_THE_MODEL if callable(extra.get(name))]
    if names and holds_modules(model) and not holds_modules(extra.get("grad", grads)):
        raise TypeError(
            f"`{names[0]}` is called with the model, but the gradients are a `{{path: array}}` "
            "dict. Write the loss as a function of the model, and take its gradients with "
            "`tm.grad` or `tm.value_and_grad`."
        )


def check_trainable(before: Shapes, now: Shapes) -> None:
    """Refuse a model whose trainable weights are not those that `Optimizer.init` saw."""
    if before == now:
        return
    both = [path for path in now if path in before]
    changes = {
        "newly trainable": [path for path in now if path not in before],
        "no longer trainable": [path for path in before if path not in now],
        "resized": [f"{p} from {before[p]} to {now[p]}" for p in both if before[p] != now[p]],
    }
    told = "; ".join(f"{what}: {listing(paths)}" for what, paths in changes.items() if paths)
    fix = (
        "After `freeze`, `unfreeze` or surgery, make new state with `opt = opt.init(model)`. Or is "
        "this another model's optimizer?"
    )
    if before.keys() == now.keys():
        resized = [(before[path], now[path]) for path in now if before[path] != now[path]]
        if all(has_more_axes(new, old) for old, new in resized):
            fix = f"{BATCHED} For an ensemble, use `jax.vmap(opt.init)`, and map the step too."
        elif all(has_more_axes(old, new) for old, new in resized):
            fix = "For an ensemble under `jax.vmap`, use `opt = jax.vmap(opt.init)(ensemble)`."
    raise ValueError(
        f"The model's trainable parameters have changed since `Optimizer.init` ({told}). {fix}"
    )


def has_more_axes(shape: tuple[int, ...], other: tuple[int, ...]) -> bool:
    """Whether `shape` is `other` with more axes in front."""
    return len(shape) > len(other) and shape[len(shape) - len(other) :] == other


def check_order(grads: Any, given: Arrays, model: list[Site]) -> None:
    """Refuse `update(model, grads)`.

    Gradients have `Nothing` in place of what is not trained, and those of `tm.grad` have a stamp.
    """
    holes = [s.path for s in model if s.role is Role.HOLE and not s.trainable and s.path in given]
    if holes:
        raise ValueError(
            f"The arguments look swapped: the first has {listing(holes)}, which the second lacks. "
            "Call `opt.update(grads, model)`, with the whole model second."
        )
    if is_gradient(model[0].value) and holds_modules(grads) and not is_gradient(grads):
        raise ValueError(
            "The arguments look swapped: only the second was made from what `tm.grad` gave. Call "
            "`opt.update(grads, model)`. If the second is the model, give `model.copy()`."
        )


def count_batch_axes(given: Arrays, shapes: Shapes) -> int:
    """0 if the gradients have the weights' shapes, and 1 if there is one for each example."""
    if missing := [path for path in shapes if path not in given]:
        raise ValueError(
            f"There are no gradients for {listing(missing)}. Take them with `tm.grad`, from a "
            "model that is frozen in the same way, and call `opt.update(grads, model)`."
        )
    got = {path: jax.typeof(given[path]).shape for path in shapes}
    if got == shapes:
        return 0
    batch = next(iter(got.values()))[:1]
    if got == {path: batch + shape for path, shape in shapes.items()}:
        return 1
    raise gradient_shape_error(given, shapes)


def gradient_shape_error(given: Arrays, shapes: Shapes) -> ValueError:
    path = next(path for path in shapes if jnp.shape(given[path]) != shapes[path])
    return ValueError(
        f"{path!r} has shape {shapes[path]}, but its gradient has shape {jnp.shape(given[path])}. "
        "Average a batch of gradients before the update, unless the transformation takes one for "
        "each example: `grads = jax.tree.map(lambda g: g.mean(0), grads)`."
    )


def check_examples_are_not_needed(state: Any) -> None:
    """Refuse one gradient for a whole batch if DP-SGD would take its first axis for examples."""

    def is_private(node: Any) -> bool:
        return is_instance_of(node, "optax.contrib", "DifferentiallyPrivateAggregateState")

    if any(map(is_private, jax.tree.leaves(state, is_private))):
        raise ValueError(
            "This transformation takes a gradient for each example, but got one for the whole "
            "batch. Give it `jax.vmap(tm.grad(loss), in_axes=(None, 0))(model, batch)`; if the "
            "loss returns the model, add `has_aux=True` and `out_axes=(0, None)`."
        )


def check_like_params(new: Any, params: Arrays) -> None:
    def shapes(tree: Any) -> Any:
        return jax.tree.map(jnp.shape, tree)

    given = new if isinstance(new, dict) else {}
    if wrong := [p for p in params if p not in given or shapes(given[p]) != shapes(params[p])]:
        raise ValueError(
            f"The function gave no array of the right shape for {listing(wrong)}. It must return a "
            "`{path: array}` dict like the one that it is given."
        )
