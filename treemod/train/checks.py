"""What an `Optimizer` refuses, and what it warns of."""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from treemod.core.kinds import Parameter, is_kind
from treemod.core.paths import Role, Site
from treemod.core.storage import holds_modules
from treemod.core.wording import listing, warn
from treemod.train.gradients import is_from_grad, is_gradient
from treemod.train.transformation import is_narrow
from treemod.train.view import Arrays, View

Shapes: TypeAlias = dict[str, tuple[int, ...]]


def warn_of_shared_layers(view: View) -> None:
    """A constructor refuses one layer in two places, but a dict of models has no constructor."""
    first: dict[tuple[int, str], Site] = {}
    for site in view.trainable.values():
        if site.owner is None:
            continue
        twin = first.setdefault((id(site.value), site.local_path), site)
        if isinstance(site.value, jax.Array) and _outermost(twin) is not _outermost(site):
            warn(
                f"{twin.path!r} and {site.path!r} are one array in two models. They are trained as "
                "two, so they will drift apart. To share a layer, store it once, in a module that "
                "holds both parts. If two are meant, say so with `layer.copy()`."
            )
            return


def _outermost(site: Site) -> Site:
    return site if site.owner is None else _outermost(site.owner)


def warn_of_narrow_weights(view: View) -> None:
    narrow = [site for site in view.trainable.values() if is_narrow(site.value)]
    if not narrow:
        return
    if view.sites[0].role is not Role.MODULE:
        fix = 'Cast each model with `.to("float32")`, and each array with `.astype("float32")`'
    elif any(is_kind(site.kind, Parameter) and site.frozen for site in view.sites):
        fix = (
            "Widen only those that are trained, and compute in 16 bits: "
            '`model = model.merge(model.trainable_parameters().to("float32"))'
            ".setup_mixed_precision(True)`"
        )
    else:
        fix = (
            "Store them in float32, and compute in 16 bits: "
            '`model = model.to("float32").setup_mixed_precision(True)`'
        )
    warn(
        f"Trainable weights are {narrow[0].value.dtype}: {listing((s.path for s in narrow), 4)}. "
        f"Small updates to them and to the optimizer's state will be rounded away. {fix}. "
        "If this is meant, say so with `tm.Optimizer(tx, allow_low_precision=True)`."
    )


def warn_of_conjugating_twice(complex_grads: Arrays) -> None:
    if unknown := [path for path, grad in complex_grads.items() if not is_from_grad(grad)]:
        warn(
            f"`update` conjugates complex gradients, as Optax needs, but those of "
            f"{listing(unknown, 4)} are not straight from `tm.grad`. If you conjugate them "
            "yourself, use `tm.Optimizer(tx, conjugate=False)`, or the loss will rise. If you do "
            "not, say so with `conjugate=True`."
        )


def check_extras(extra: dict[str, Any]) -> None:
    if extra.get("apply_updates", True) is not True:
        raise TypeError(
            "`update` has no `apply_updates`: it always gives a new model, and leaves the old one "
            "as it is. For the updates alone, subtract the old from the new: `jax.tree.map("
            "jnp.subtract, new.trainable_parameters(), model.trainable_parameters())`."
        )


def check_trainable(before: Shapes, now: Shapes) -> None:
    if before == now:
        return
    both = [path for path in now if path in before]
    changes = {
        "newly trainable": [path for path in now if path not in before],
        "no longer trainable": [path for path in before if path not in now],
        "resized": [f"{p} from {before[p]} to {now[p]}" for p in both if before[p] != now[p]],
    }
    told = "; ".join(f"{what}: {listing(paths)}" for what, paths in changes.items() if paths)
    raise ValueError(
        f"The model's trainable parameters have changed since `Optimizer.init` ({told}). After "
        "`freeze`, `unfreeze` or surgery, make new state with `opt = opt.init(model)`. Or is "
        "this another model's optimizer?"
    )


def check_order(grads: Any, given: Arrays, model: list[Site]) -> None:
    """Refuse gradients in the model's place: they are stamped, and lack what is not trained."""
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
    raise wrong_gradient(given, shapes)


def wrong_gradient(given: Arrays, shapes: Shapes) -> ValueError:
    path = next(path for path in shapes if jnp.shape(given[path]) != shapes[path])
    return ValueError(
        f"{path!r} has shape {shapes[path]}, but its gradient has shape {jnp.shape(given[path])}. "
        "Average a batch of gradients before the update, unless the transformation takes one for "
        "each example: `grads = jax.tree.map(lambda g: g.mean(0), grads)`."
    )


def check_examples_are_not_needed(state: Any) -> None:
    """Differential privacy would take the first axis of each gradient for the examples."""

    def is_private(node: Any) -> bool:
        return type(node).__name__ == "DifferentiallyPrivateAggregateState"

    if any(map(is_private, jax.tree.leaves(state, is_private))):
        raise ValueError(
            "This transformation takes a gradient for each example, but got one for the whole "
            "batch. Give it `jax.vmap(tm.grad(loss), in_axes=(None, 0))(model, batch)`."
        )


def check_like_params(new: Any, params: Arrays) -> None:
    given = new if isinstance(new, dict) else {}
    if wrong := [
        p for p in params if p not in given or jnp.shape(given[p]) != jnp.shape(params[p])
    ]:
        raise ValueError(
            f"The function gave no array of the right shape for {listing(wrong)}. It must return a "
            "`{path: array}` dict like the one that it is given."
        )
