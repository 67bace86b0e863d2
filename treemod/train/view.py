"""Show a model to Optax as a `{path: array}` dict, and keep Optax's state in line with it."""

import functools
from collections.abc import Callable, Container, Iterable, Set
from copy import copy as shallow_copy
from typing import Any, Literal, TypeAlias, TypeVar

import jax
import jax.core
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from treemod.core.arrays import strongly_typed
from treemod.core.paths import Site, by_path, leaves_by_path, rebuild, slices_of, walk
from treemod.edit.leaves import copy
from treemod.placement.declared import constrain, declared_sharding, sharded_like
from treemod.placement.devices import members
from treemod.placement.dtypes import is_floating
from treemod.placement.meta import is_meta, shape_of
from treemod.placement.sharding import as_jit_spells, resplit
from treemod.transforms.grad import trainable_sites

# Show a model to Optax as a `{path: array}` dict, and make a model of such a dict.


Arrays: TypeAlias = dict[str, Any]  # by path
Shapes: TypeAlias = dict[str, tuple[int, ...]]
Places: TypeAlias = dict[str, Sharding | None]
# How Optax sees a stack: as one array, as a list of its copies, or with a path for each copy.
Stacking: TypeAlias = Literal["whole", "lists", "paths"]

# The keywords of `Optimizer.update` that take a function of the model.
FUNCTIONS_OF_THE_MODEL = ("value_fn", "obj_fn", "grad_fn")


class OptaxView:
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

    def showing(self, stacking: Stacking) -> "OptaxView":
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
        for name in FUNCTIONS_OF_THE_MODEL:
            if callable(extra.get(name)):
                adapted[name] = self._as_function_of_params(name, extra[name])
        if callable(grad_fn := adapted.get("grad_fn")):
            adapted["grad_fn"] = functools.wraps(grad_fn, updated=())(
                lambda *args, **kwargs: to_descend(like_params(grad_fn(*args, **kwargs)))
            )
        return adapted

    def _as_function_of_params(self, name: str, f: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a function of the model, so that Optax can call it with `params`."""

        @functools.wraps(f, updated=())  # Optax reads the signature
        def of_params(params: Arrays, /, *args: Any, **kwargs: Any) -> Any:
            model = self.model_with(self.joined(params))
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


# Keep Optax's state in its own buffers, in its dtypes, and in its place.


T = TypeVar("T")

_DEVICE = jax.memory.Space.Device


def new_state(init: Callable[[Arrays], Any], params: Arrays) -> Any:
    """A copy that can be donated. Optax's may hold the weights, a user's key, or an array twice."""
    if is_meta(params):
        return jax.eval_shape(init, params)
    leaves, treedef = jax.tree.flatten(init(params))
    for index, leaf in enumerate(leaves):  # one at a time, so that the state is never held twice
        leaves[index] = copy(strongly_typed(leaf))
    return treedef.unflatten(leaves)


def in_dtypes_of(wanted: Any, state: Any) -> Any:
    """`state`, with each floating leaf in the dtype that it has in `wanted`."""

    def cast(old: Any, new: Any) -> Any:
        differs = getattr(new, "dtype", None) is not getattr(old, "dtype", None)
        if differs and is_floating(old) and is_floating(new):
            return jnp.asarray(new, old.dtype)
        return strongly_typed(new)

    same = jax.tree.structure(wanted) == jax.tree.structure(state)
    return jax.tree.map(cast, wanted, state) if same else state


def owner_of(keys: tuple[Any, ...], paths: Container[str]) -> str | None:
    """The path of the weight that a leaf of the state belongs to, given the leaf's key path."""
    return next((k.key for k in reversed(keys) if hasattr(k, "key") and k.key in paths), None)


def following(state: Any, shapes: Shapes, places: Places) -> Any:
    """State placed as the parameter it belongs to, and the rest of it beside them all."""
    if not any(places.values()):
        return state
    first, *others = dict.fromkeys(places.values())
    together = first and all(p and members(p) == members(first) for p in others)

    def place(keys: tuple[Any, ...], leaf: Any) -> Any:
        owner = owner_of(keys, shapes)
        # State of no one parameter, such as a step count, is placed only if they share devices.
        target = places[owner] if owner is not None else first if together else None
        alike = owner is not None and shapes[owner] == jnp.shape(leaf)
        if isinstance(target, NamedSharding) and not alike:
            target = as_jit_spells(target.update(spec=PartitionSpec()), jnp.ndim(leaf))
        is_shape = type(leaf) is jax.ShapeDtypeStruct
        return shape_of(leaf, target) if is_shape else constrain(leaf, target)

    return jax.tree.map_with_path(place, state)


def fetched(state: T, model: Any) -> tuple[T, Callable[[T], T]]:
    """State in device memory, and a function that sends the next state back to where this was."""
    spaces = memory_spaces(state)
    if all(space is _DEVICE for space in spaces) or _DEVICE not in memory_spaces(model):
        return state, lambda after: after

    def sent(tree: T, targets: list[Any]) -> T:
        leaves, treedef = jax.tree.flatten(tree)
        moves = zip(leaves, spaces, targets, strict=True)
        return treedef.unflatten(
            x if at is _DEVICE else jax.device_put(x, to) for x, at, to in moves
        )

    return sent(state, [_DEVICE] * len(spaces)), lambda after: sent(after, spaces)


def memory_spaces(tree: Any) -> list[Any]:
    return [jax.typeof(leaf).memory_space for leaf in jax.tree.leaves(tree)]
