"""Show a model to Optax as a `{path: array}` dict, and make a model of such a dict."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.core
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from treemod.checkpoint.leaves import by_path, slices_of
from treemod.core.paths import Site, leaves_by_path, rebuild, walk
from treemod.core.storage import holds_modules
from treemod.placement.constraints import constrain, declared_sharding, sharded_like
from treemod.placement.explicit import explicit_spec
from treemod.placement.sharding import as_jit_spells
from treemod.train.gradients import trainable_sites

Arrays: TypeAlias = dict[str, Any]  # by path
Places: TypeAlias = dict[str, Sharding | None]


class View:
    """The trainable weights of a model. With `unstack`, each copy in a stack is one of them."""

    def __init__(self, model: Any, unstack: bool) -> None:
        self.sites = walk(model)
        self.trainable = by_path(trainable_sites(self.sites), "train")
        self.weights: Arrays = {path: site.value for path, site in self.trainable.items()}
        self.shapes = {path: jax.typeof(weight).shape for path, weight in self.weights.items()}
        self._places: Places = {path: place_of(site) for path, site in self.trainable.items()}
        stacked = [site for site in self.trainable.values() if site.stacks] if unstack else []
        self._copies = {site.path: _paths_of_copies(site) for site in stacked}
        for path, copies in self._copies.items():
            if taken := self.weights.keys() & copies:
                raise ValueError(
                    f"Cannot unstack {path!r}: one of its copies would have the path "
                    f"{min(taken)!r}, which another weight has. Rename that weight's key."
                )

    def params(self) -> Arrays:
        """The weights as Optax sees them."""
        return self.split(self.weights)

    def places(self) -> Places:
        """Where each of `params` belongs."""
        places = dict(self._places)
        for path, copies in self._copies.items():
            place, depth = places.pop(path), len(self.trainable[path].stacks)
            if isinstance(place, NamedSharding):
                place = place.update(spec=PartitionSpec(*place.spec[depth:]))
                place = as_jit_spells(place, len(self.shapes[path]) - depth)
            places |= dict.fromkeys(copies, place)
        return places

    def split(self, arrays: Arrays, batch_axes: int = 0) -> Arrays:
        """Arrays that have the paths of the weights, under those of `params`."""
        shown = {path: arrays[path] for path in self.weights if path not in self._copies}
        for path, copies in self._copies.items():
            axes = range(batch_axes, batch_axes + len(self.trainable[path].stacks))
            shown.update(zip(copies, _unstacked(arrays[path], axes), strict=True))
        return shown

    def model_with(self, params: Arrays) -> Any:
        """The model with these `params`, each in the dtype and the place of its weight."""
        values: dict[Site, Any] = {}
        for path, site in self.trainable.items():
            if path in self._copies:
                new = jnp.stack([params[copy] for copy in self._copies[path]])
                new = sharded_like(new.reshape(self.shapes[path]), site.value)
            elif (new := params[path]) is site.value:
                continue
            dtype = jax.typeof(site.value).dtype
            values[site] = constrain(jnp.asarray(new, dtype), self._places[path])
        return rebuild(self.sites, values)

    def extras(self, extra: dict[str, Any], to_descend: Callable[[Any], Any]) -> dict[str, Any]:
        """Optax's extra arguments, where those that are written for the model suit `params`.

        `to_descend` is applied to what `grad_fn` gives, since Optax descends along that. It is not
        applied to `grad`, because a line search conjugates that by itself.
        """
        adapted = dict(extra)
        if "grad" in extra:
            adapted["grad"] = self._like_params(extra["grad"])
        for name in ("value_fn", "obj_fn", "grad_fn"):
            if callable(extra.get(name)):
                adapted[name] = self._of_params(extra[name], holds_modules(extra.get("grad")))
        if callable(grad_fn := adapted.get("grad_fn")):
            adapted["grad_fn"] = functools.wraps(grad_fn, updated=())(
                lambda *args, **kwargs: to_descend(self._like_params(grad_fn(*args, **kwargs)))
            )
        return adapted

    def _like_params(self, tree: Any) -> Any:
        given = leaves_by_path(tree)
        return self.split(given) if given.keys() >= self.weights.keys() else tree

    def _of_params(self, f: Callable[..., Any], takes_model: bool) -> Callable[..., Any]:
        """`f` as a function of `params`. Unless it is known to take the model, it may be one."""

        @functools.wraps(f, updated=())  # Optax reads the signature
        def of_params(params: Arrays, /, *args: Any, **kwargs: Any) -> Any:
            if takes_model:
                return f(self.model_with(params), *args, **kwargs)
            try:
                return f(params, *args, **kwargs)
            except Exception as error:
                error.add_note("That was with a {path: array} dict. The model is tried next.")
                return f(self.model_with(params), *args, **kwargs)

        return of_params


def starts_with_copies(site: Site) -> bool:
    """Whether the first axes of a leaf are those of its stacks. In an ensemble they are not."""
    lengths = tuple(stack.length for stack in site.stacks)
    return jnp.shape(site.value)[: len(lengths)] == lengths


def _paths_of_copies(site: Site) -> list[str]:
    if not starts_with_copies(site):
        raise ValueError(
            f"Cannot unstack {site.path!r}: its shape {jnp.shape(site.value)} does not start with "
            "its number of copies. For an ensemble, use `jax.vmap(opt.init)(ensemble)`, and map "
            "the step too."
        )
    return list(slices_of(site))


def place_of(site: Site) -> Sharding | None:
    """Where a weight is committed to be; under a trace, how it is declared to be sharded."""
    value = site.value
    if isinstance(value, jax.core.Tracer):
        return declared_sharding(site)
    placed = type(value) is jax.ShapeDtypeStruct or getattr(value, "committed", False)
    return value.sharding if placed else None


def _unstacked(array: Any, axes: range) -> list[Any]:
    """The slices of an array along some neighbouring axes, in row-major order."""
    if not axes:
        return [array]
    axis, shape = axes[0], jnp.shape(array)
    if type(array) is jax.ShapeDtypeStruct:
        parts = [jax.ShapeDtypeStruct(shape[:axis] + shape[axis + 1 :], array.dtype)] * shape[axis]
    else:
        if (spec := explicit_spec(array))[axis]:  # JAX does not slice along an `Explicit` axis
            whole = PartitionSpec(*spec[:axis], None, *spec[axis + 1 :])
            array = jax.sharding.reshard(array, jax.typeof(array).sharding.update(spec=whole))
        parts = jnp.unstack(array, axis=axis)
    return [piece for part in parts for piece in _unstacked(part, axes[:-1])]
