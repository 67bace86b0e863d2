"""`grad` and `value_and_grad`: differentiate with respect to a model's trainable parameters."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from treemod.core.paths import Role, Site, rebuild, walk
from treemod.core.spec import Stamp
from treemod.core.storage import flags_of, map_flags, modules_in
from treemod.core.wording import brief
from treemod.edit.leaves import NOTHING
from treemod.edit.modes import check_frozen_ties
from treemod.placement.explicit import refuse_split
from treemod.run.dropped import checked_loss
from treemod.tracebacks import entry_point

# Marks the modules of a gradient, so that `Optimizer.update` can tell it from the model.
_GRADIENT = Stamp("grad")


def value_and_grad(f: Callable[..., Any], *, has_aux: bool = False) -> Callable[..., Any]:
    """Like `jax.value_and_grad`, for the trainable parameters of the first argument only.

    That argument is a module or any nest of modules. A bare array beside the modules counts as a
    parameter. The gradients have the structure of `model.trainable_parameters()`: `Nothing` stands
    for state, buffers and frozen weights.

    JAX's own `grad` differentiates every leaf, so on a model with random keys it fails with
    `grad requires real- or complex-valued inputs ... but got key<fry>`. For complex weights, this
    gives what `jax.grad` gives, and Optax needs its conjugate: see `Optimizer`'s `conjugate`.

    Examples:
        With `has_aux`, the model that `apply` returns can come out beside the loss.

        >>> def loss(model, x):
        ...     y, model = model.apply(x)
        ...     return y.sum(), model
        >>> model = tm.nn.Linear(1, features_in=1).init(0)
        >>> step = jax.jit(tm.value_and_grad(loss, has_aux=True))
        >>> (value, model), grads = step(model, np.array([3.0]))
        >>> grads.kernel.tolist()
        [[3.0]]
    """

    @entry_point
    @functools.wraps(f, updated=())
    def differentiated(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        sites = walk(model)
        chosen = trainable_sites(sites)
        for site in chosen:
            if not jnp.issubdtype(jnp.result_type(site.value), jnp.inexact):
                raise TypeError(
                    f"{site.path!r} is trainable but holds {brief(site.value)}, which has no "
                    "gradient. Freeze it, or declare it as a tm.Buffer or tm.State."
                )

        def of_leaves(leaves: list[Any]) -> Any:
            model = rebuild(sites, dict(zip(chosen, leaves, strict=True)))
            return checked_loss(lambda model: f(model, *args, **kwargs), model, has_aux)

        weights = [site.value for site in chosen]
        try:
            value, grads = jax.value_and_grad(of_leaves, has_aux=has_aux)(weights)
        except Exception as error:
            is_placed = not any(jax.typeof(weight).sharding.mesh.empty for weight in weights)
            fix = "" if is_placed else "First put every weight on the mesh: `model.shard(mesh)`. "
            refuse_split(error, "The loss, or its gradient,", fix)
            raise
        holes = {site: NOTHING for site in sites if site.role is Role.LEAF}
        grads = rebuild(sites, holes | dict(zip(chosen, grads, strict=True)))
        return value, map_flags(lambda flags: flags._replace(stamp=_GRADIENT), grads)

    return differentiated


def grad(f: Callable[..., Any], *, has_aux: bool = False) -> Callable[..., Any]:
    """Like `jax.grad`, for the trainable parameters of the first argument only.

    With `has_aux`, `f` returns `(loss, aux)` and the result is `(grads, aux)`.

    Examples:
        A frozen weight gets no gradient.

        >>> model = tm.nn.Linear(1, features_in=1).init(0).freeze("kernel")
        >>> grads = jax.jit(tm.grad(lambda model, x: model(x).sum()))(model, np.ones(1))
        >>> grads.kernel, grads.bias.tolist()
        (Nothing, [1.0])
    """
    both = value_and_grad(f, has_aux=has_aux)

    @entry_point
    @functools.wraps(f, updated=())
    def differentiated(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        value, grads = both(model, *args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return differentiated


def is_gradient(tree: Any) -> bool:
    """Whether a tree was made from what `grad` gave. Its treedef does not show this."""
    return any(flags_of(module).stamp == _GRADIENT for module in modules_in(tree))


def trainable_sites(sites: list[Site]) -> list[Site]:
    """The unfrozen parameters, and any arrays that are beside the modules rather than in one."""
    trainable = [s for s in sites if s.trainable or (s.owner is None and s.role is Role.LEAF)]
    check_frozen_ties(sites)
    leaves = [site for site in trainable if site.role is Role.LEAF]
    # A layer that is never called has unset fields, so those are an error only if no weight exists.
    waiting = [site for site in leaves or trainable if site.is_waiting]
    if waiting:
        raise RuntimeError(
            f"{waiting[0].path!r} is not initialized. Call `model = model.init(key, inputs)` first."
        )
    return leaves
