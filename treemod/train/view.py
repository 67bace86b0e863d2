"""Show a model to Optax as a `{path: array}` dict, and make a model of such a dict."""

import copy
import functools
from collections.abc import Callable, Iterable, Set
from typing import Any, Literal, TypeAlias

import jax
import jax.core
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from treemod.checkpoint.leaves import by_path, slices_of
from treemod.core.paths import Site, leaves_by_path, rebuild, walk
from treemod.core.storage import holds_modules
from treemod.placement.constraints import constrain, declared_sharding, sharded_like
from treemod.placement.explicit import resplit
from treemod.placement.sharding import as_jit_spells
from treemod.train.gradients import trainable_sites

Arrays: TypeAlias = dict[str, Any]  # by path
Shapes: TypeAlias = dict[str, tuple[int, ...]]
Places: TypeAlias = dict[str, Sharding | None]
# How Optax sees a stack: as one array, as a list of its copies, or with a path for each copy.
Stacking: TypeAlias = Literal["whole", "lists", "paths"]


class View:
    """The trainable weights of a model. `params` are these as Optax sees them."""

    def __init__(self, model: Any) -> None:
        self.sites = walk(model)
        self.trainable = by_path(trainable_sites(self.sites), "train")
        self.weights: Arrays = {path: site.value for path, site in self.trainable.items()}
        self.shapes: Shapes = {path: jax.typeof(w).shape for path, w in self.weights.items()}
        self.places: Places = {path: place_of(site) for path, site in self.trainable.items()}
        self.stacked = {path: site for path, site in self.trainable.items() if site.stacks}
        self.unstacked: dict[str, Site] = {}  # the weights that Optax sees copy by copy
        self._copies: dict[str, list[str]] = {}  # their paths, if they have their own

    def showing(self, stacking: Stacking) -> "View":
        """The same view, with stacks shown to Optax in this way."""
        if stacking == "whole":
            return self
        view = copy.copy(self)
        view.unstacked = self.stacked
        for site in self.stacked.values():
            _check_starts_with_copies(site)
        if stacking == "paths":
            view._copies = {path: list(slices_of(site)) for path, site in self.stacked.items()}
        for path, copies in view._copies.items():
            if taken := self.weights.keys() & copies:
                raise ValueError(
                    f"Cannot unstack {path!r}: one of its copies would have the path "
                    f"{min(taken)!r}, which another weight has. Rename that weight's key."
                )
        return view

    def keys_of(self, path: str) -> list[str]:
        """Where a weight is in `params`."""
        return self._copies.get(path, [path])

    def shapes_and_places(self) -> tuple[Shapes, Places]:
        """Those of the arrays under each key of `params`."""
        shapes, places = dict(self.shapes), dict(self.places)
        for path, site in self.unstacked.items():
            depth = len(site.stacks)
            shape, place = shapes.pop(path)[depth:], places.pop(path)
            if isinstance(place, NamedSharding):
                place = place.update(spec=PartitionSpec(*place.spec[depth:]))
                place = as_jit_spells(place, len(shape))
            shapes |= dict.fromkeys(self.keys_of(path), shape)
            places |= dict.fromkeys(self.keys_of(path), place)
        return shapes, places

    def split(self, arrays: Arrays, batch_axes: int = 0) -> Arrays:
        """Arrays that are like the weights, in the form of `params`."""
        shown = {path: arrays[path] for path in self.weights if path not in self._copies}
        for path, site in self.unstacked.items():
            copies = in_lists(arrays[path], batch_axes, len(site.stacks))
            if path in self._copies:
                shown.update(zip(self._copies[path], jax.tree.leaves(copies), strict=True))
            else:
                shown[path] = copies
        return shown

    def joined(self, params: Arrays) -> Arrays:
        """The opposite of `split`."""
        arrays = {path: params[path] for path in self.weights if path not in self.unstacked}
        for path in self.unstacked:
            stack = jnp.stack(jax.tree.leaves([params[key] for key in self.keys_of(path)]))
            arrays[path] = sharded_like(stack.reshape(self.shapes[path]), self.weights[path])
        return arrays

    def model_with(self, weights: Arrays) -> Any:
        """The model with these weights, each in the dtype and the place of the one it replaces."""
        values: dict[Site, Any] = {}
        for path, site in self.trainable.items():
            if (new := weights[path]) is not site.value:
                dtype = jax.typeof(site.value).dtype
                values[site] = constrain(jnp.asarray(new, dtype), self.places[path])
        return rebuild(self.sites, values)

    def extras(
        self, extra: dict[str, Any], widened: Set[str], to_descend: Callable[[Any], Any]
    ) -> dict[str, Any]:
        """Optax's extra arguments, where those that are written for the model suit `params`.

        `widened` has the weights that Optax sees in float32. `to_descend` is applied to what
        `grad_fn` gives, since Optax descends along that. It is not applied to `grad`, because a
        line search conjugates that by itself.
        """

        def like_params(tree: Any) -> Any:
            given = leaves_by_path(tree)
            if not given.keys() >= self.weights.keys():
                return tree
            return self.split(in_float32(given, widened))

        adapted = dict(extra)
        if "grad" in extra:
            adapted["grad"] = like_params(extra["grad"])
        for name in ("value_fn", "obj_fn", "grad_fn"):
            if callable(extra.get(name)):
                adapted[name] = self._of_params(extra[name], holds_modules(extra.get("grad")))
        if callable(grad_fn := adapted.get("grad_fn")):
            adapted["grad_fn"] = functools.wraps(grad_fn, updated=())(
                lambda *args, **kwargs: to_descend(like_params(grad_fn(*args, **kwargs)))
            )
        return adapted

    def _of_params(self, f: Callable[..., Any], takes_model: bool) -> Callable[..., Any]:
        """`f` as a function of `params`. Unless it is known to take the model, it may be one."""

        @functools.wraps(f, updated=())  # Optax reads the signature
        def of_params(params: Arrays, /, *args: Any, **kwargs: Any) -> Any:
            if takes_model:
                return f(self.model_with(self.joined(params)), *args, **kwargs)
            try:
                return f(params, *args, **kwargs)
            except Exception as error:
                error.add_note("That was with a {path: array} dict. The model is tried next.")
                return f(self.model_with(self.joined(params)), *args, **kwargs)

        return of_params


def _check_starts_with_copies(site: Site) -> None:
    lengths = tuple(stack.length for stack in site.stacks)
    if jnp.shape(site.value)[: len(lengths)] != lengths:
        raise ValueError(
            f"Cannot unstack {site.path!r}: its shape {jnp.shape(site.value)} does not start with "
            "its number of copies. For an ensemble, use `jax.vmap(opt.init)(ensemble)`, and map "
            "the step too."
        )


def place_of(site: Site) -> Sharding | None:
    """Where a weight is committed to be; under a trace, how it is declared to be sharded."""
    value = site.value
    if isinstance(value, jax.core.Tracer):
        return declared_sharding(site)
    placed = type(value) is jax.ShapeDtypeStruct or getattr(value, "committed", False)
    return value.sharding if placed else None


def in_float32(arrays: Arrays, paths: Iterable[str]) -> Arrays:
    def cast(array: Any) -> Any:
        if type(array) is jax.ShapeDtypeStruct:
            return array.update(dtype=jnp.float32)
        return jnp.asarray(array, jnp.float32)

    return arrays | {path: cast(arrays[path]) for path in paths}


def in_lists(array: Any, axis: int, depth: int) -> Any:
    """The slices of an array in nested lists, for `depth` axes from `axis` on."""
    if not depth:
        return array
    shape = jnp.shape(array)
    if type(array) is jax.ShapeDtypeStruct:
        parts = [jax.ShapeDtypeStruct(shape[:axis] + shape[axis + 1 :], array.dtype)] * shape[axis]
    else:
        # JAX does not slice along an `Explicit` axis.
        parts = jnp.unstack(resplit(array, axis, None), axis=axis)
    return [in_lists(part, axis, depth - 1) for part in parts]
