"""Convert a model to the `{path: array}` dict that Optax sees, and back.

In this folder, `weights` are the trainable arrays as the model stores them, and `params` are the
same arrays as Optax sees them: a stack may be split into its copies, and a "narrow" weight, which
has fewer than 32 bits, is cast to float32. A "place" is a sharding, or None if JAX may choose.
"""

import functools
from collections.abc import Callable, Container, Iterable, Set
from copy import copy as shallow_copy
from typing import Any, Literal, TypeAlias

import jax
import jax.core
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from treemod.core.paths import Site, by_path, leaves_by_path, rebuild, slices_of, walk
from treemod.placement.declared import constrain, declared_sharding, sharded_like
from treemod.placement.explicit import resplit
from treemod.placement.sharding import as_jit_spells
from treemod.transforms.grad import trainable_sites

Arrays: TypeAlias = dict[str, Any]  # by path
Shapes: TypeAlias = dict[str, tuple[int, ...]]
Places: TypeAlias = dict[str, Sharding | None]
# How Optax sees a stack: as one array, as a list of its copies, or with a path for each copy.
Stacking: TypeAlias = Literal["whole", "lists", "paths"]

# The keywords of `Optimizer.update` that take a function of the model.
FUNCTIONS_OF_THE_MODEL = ("value_fn", "obj_fn", "grad_fn")


class OptaxView:
    """The trainable weights of one model, with their shapes and places, by path."""

    def __init__(self, model: Any) -> None:
        self.sites = walk(model)
        self.trainable = by_path(trainable_sites(self.sites), "train")
        self.weights: Arrays = {path: site.value for path, site in self.trainable.items()}
        self.shapes: Shapes = {path: jax.typeof(w).shape for path, w in self.weights.items()}
        self.places: Places = {path: place_of(site) for path, site in self.trainable.items()}
        self.stacked = {path: site for path, site in self.trainable.items() if site.stacks}
        self.unstacked: dict[str, Site] = {}  # the weights that Optax sees copy by copy
        self._copies: dict[str, list[str]] = {}  # each copy's path, under `unstack=True`

    def with_stacking(self, stacking: Stacking) -> "OptaxView":
        """The same view, with stacks shown to Optax in this way."""
        if stacking == "whole":
            return self
        view = shallow_copy(self)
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
        """The keys of `params` that hold this weight."""
        return self._copies.get(path, [path])

    def shapes_and_places(self) -> tuple[Shapes, Places]:
        """The shape and the place of the arrays under each key of `params`."""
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
        """Convert weights, or their gradients, to the structure of `params`."""
        shown = {path: arrays[path] for path in self.weights if path not in self._copies}
        for path, site in self.unstacked.items():
            copies = in_lists(arrays[path], batch_axes, len(site.stacks))
            if path in self._copies:
                shown.update(zip(self._copies[path], jax.tree.leaves(copies), strict=True))
            else:
                shown[path] = copies
        return shown

    def join(self, params: Arrays) -> Arrays:
        """Stack the copies in `params` again. This is the inverse of `split`."""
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

    def adapt_extras(
        self, extra: dict[str, Any], widened: Set[str], maybe_conjugate: Callable[[Any], Any]
    ) -> dict[str, Any]:
        """Convert the extra arguments of `update`, which are written for the model, for Optax.

        `widened` has the paths that Optax sees in float32. `maybe_conjugate` is applied to the
        result of `grad_fn`, since Optax descends along that. It is not applied to `grad`, because
        a line search conjugates that by itself.
        """

        def like_params(tree: Any) -> Any:
            given = leaves_by_path(tree)
            if not given.keys() >= self.weights.keys():
                return tree
            return self.split(in_float32(given, widened))

        adapted = dict(extra)
        if "grad" in extra:
            adapted["grad"] = like_params(extra["grad"])
        for name in FUNCTIONS_OF_THE_MODEL:
            if callable(extra.get(name)):
                adapted[name] = self._as_function_of_params(name, extra[name])
        if callable(grad_fn := adapted.get("grad_fn")):
            adapted["grad_fn"] = functools.wraps(grad_fn, updated=())(
                lambda *args, **kwargs: maybe_conjugate(like_params(grad_fn(*args, **kwargs)))
            )
        return adapted

    def _as_function_of_params(self, name: str, f: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a function of the model, so that Optax can call it with `params`."""

        @functools.wraps(f, updated=())  # Optax reads the signature
        def of_params(params: Arrays, /, *args: Any, **kwargs: Any) -> Any:
            model = self.model_with(self.join(params))
            try:
                return f(model, *args, **kwargs)
            except (AttributeError, LookupError, TypeError) as error:
                error.add_note(
                    f"`{name}` is called with the model, not with Optax's `{{path: array}}` dict. "
                    "For that dict, use `model.trainable_parameters().state_dict()` inside it."
                )
                raise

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
    """The sharding that a weight is committed to. For a tracer, the one its module declares."""
    value = site.value
    if isinstance(value, jax.core.Tracer):
        return declared_sharding(site)
    placed = type(value) is jax.ShapeDtypeStruct or getattr(value, "committed", False)
    return value.sharding if placed else None


def in_float32(arrays: Arrays, paths: Iterable[str]) -> Arrays:
    """`arrays`, with those at these paths cast to float32."""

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


def owner_of(keys: tuple[Any, ...], paths: Container[str]) -> str | None:
    """The path of the weight that a leaf of the state belongs to, given the leaf's key path."""
    return next((k.key for k in reversed(keys) if hasattr(k, "key") and k.key in paths), None)


def memory_spaces(tree: Any) -> list[Any]:
    return [jax.typeof(leaf).memory_space for leaf in jax.tree.leaves(tree)]


# Optax sees a 16-bit weight in float32. After a step, the new value is rounded to 16 bits, and
# the difference, its "remainder", is kept for the next step. So small updates still add up.


@jax.jit
def add_remainder(weight: jax.Array, remainder: jax.Array) -> jax.Array:
    """The exact value of a weight, in float32.

    If the sum does not round to the weight, the user has changed it, so the remainder is dropped.
    """
    wide = weight.astype(jnp.float32)
    return jnp.where(_round_to(wide + remainder, weight.dtype) == wide, wide + remainder, wide)


@functools.partial(jax.jit, static_argnums=1)
def split_off_remainder(exact: jax.Array, dtype: Any) -> tuple[jax.Array, jax.Array]:
    """Round a weight to a narrow dtype, and return it with its remainder."""
    exact = exact.astype(jnp.float32)
    remainder = jax.lax.stop_gradient(exact - _round_to(exact, dtype))
    remainder = jnp.where(jnp.isfinite(remainder), remainder, 0)
    return (exact - remainder).astype(dtype), remainder


def _round_to(x: jax.Array, dtype: Any) -> jax.Array:
    """Round to the values of `dtype`, but stay in float32. XLA may skip a cast there and back."""
    narrow, wide = jnp.finfo(dtype), jnp.finfo(jnp.float32)
    normal = jax.lax.reduce_precision(x, wide.nexp, narrow.nmant)
    if narrow.nexp == wide.nexp:
        return normal
    step = float(narrow.smallest_subnormal)
    return jnp.where(jnp.abs(x) < float(narrow.smallest_normal), jnp.round(x / step) * step, normal)
