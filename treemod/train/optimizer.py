"""`Optimizer`: an Optax transformation and its state, matched to a model by path."""

from typing import Any, Self, TypeVar

import jax
import jax.core
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from treemod.core.arrays import strongly_typed
from treemod.core.fingerprints import Opaque
from treemod.core.kinds import OptState
from treemod.core.paths import Role, Site, leaves_by_path, rebuild, walk
from treemod.core.spec import Stage
from treemod.core.storage import Sealed, fields_of, flags_of, with_fields, with_flags
from treemod.core.wording import brief, listing, warn
from treemod.module import Module
from treemod.placement.constraints import constrain, planned_sharding
from treemod.placement.dtypes import is_floating
from treemod.placement.meta import is_meta, shape_of
from treemod.placement.sharding import as_jit_spells
from treemod.run.dropped import warn_of_state_left_behind
from treemod.train.gradients import trainable_sites

T = TypeVar("T")


class Optimizer(Module):
    """An Optax transformation with its state, as a pytree.

    Optax sees the trainable parameters as a `{path: array}` dict, so masks and labels are such
    dicts, or functions of them. Frozen weights are not in it, so not even decay moves them.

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

    def __init__(self, tx: Any) -> None:
        if not callable(getattr(tx, "init", None)) or not callable(getattr(tx, "update", None)):
            raise TypeError(
                f"Optimizer takes an Optax transformation, such as `optax.adam(1e-3)`, "
                f"not {brief(tx)}."
            )
        self._tx = _Transformation(tx)
        self._shapes: tuple[tuple[str, tuple[int, ...]], ...] | None = None

    @property
    def tx(self) -> Any:
        return self._tx.tx

    def init(self, model: Any) -> Self:  # pyright: ignore[reportIncompatibleMethodOverride]
        """A copy with fresh state for `model`, a module or a nest of them, placed as it is."""
        trainable = trainable_sites(walk(model))
        params = {site.path: site.value for site in trainable}
        if not params:
            raise ValueError(
                f"{brief(model)} has no trainable parameters. `init` it first, `unfreeze` some, or "
                "declare its weights with `tm.Parameter.node()`."
            )
        _warn_of_shared_layers(trainable)
        if is_meta(params):
            state = jax.eval_shape(self.tx.init, params)
        else:
            state = jax.tree.map(strongly_typed, self.tx.init(params))
        state = _following(state, params, _places(trainable))
        filled = with_fields(
            self, {"state": Sealed(True, state), "_shapes": Sealed(False, _shapes(params))}
        )
        flags = flags_of(self)._replace(stage=Stage.READY, device=None, own_device=False)
        return with_flags(filled, flags)

    def update(self, grads: Any, model: T, /, **extra: Any) -> tuple[T, Self]:
        """The model and the optimizer after one step.

        Args:
            grads: What `tm.grad` gives, or a `{path: array}` dict.
            model: The model, with the trainable parameters that `init` saw.
            **extra: Passed on to the transformation, such as `value=loss`.
        """
        if self._shapes is None:
            raise RuntimeError("This Optimizer has no state. Use `tm.Optimizer(tx).init(model)`.")
        sites, given = walk(model), leaves_by_path(grads)
        _check_order(given, sites)
        warn_of_state_left_behind(sites)
        trainable = trainable_sites(sites)
        params = {site.path: site.value for site in trainable}
        _check_trainable(dict(self._shapes), dict(_shapes(params)))
        places = _places(trainable)
        # Reading `self.state` could gather a sharded state onto every device.
        state = _following(fields_of(self)["state"], params, places)
        updates, after = self.tx.update(_gradients(given, params), state, params, **extra)
        moved: dict[Site, Any] = {}
        for site in trainable:
            if (update := updates[site.path]) is not None:
                new = jnp.asarray(site.value + update, jnp.result_type(site.value))
                moved[site] = constrain(new, places[site.path])
        after = _following(_in_dtypes_of(state, after), params, places)
        return rebuild(sites, moved), with_fields(self, {"state": Sealed(True, after)})


class _Transformation(Opaque):
    """An Optax transformation as a static value, equal to another with the same `update`.

    A schedule or a mask may close over the model, which hides no weights from training.
    """

    def __init__(self, tx: Any) -> None:
        self.tx = tx

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Transformation) and self.tx.update == other.tx.update

    def __hash__(self) -> int:
        return hash(self.tx.update)

    def __repr__(self) -> str:
        return f"<{type(self.tx).__name__}>"


def _shapes(params: dict[str, Any]) -> tuple[tuple[str, tuple[int, ...]], ...]:
    return tuple((path, jnp.shape(value)) for path, value in params.items())


def _warn_of_shared_layers(trainable: list[Site]) -> None:
    """A constructor refuses one layer in two places, but a dict of models has no constructor."""
    first: dict[tuple[int, str], Site] = {}
    for site in trainable:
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


def _check_trainable(before: dict[str, tuple[int, ...]], now: dict[str, tuple[int, ...]]) -> None:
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


def _check_order(given: dict[str, Any], model: list[Site]) -> None:
    """Gradients lack what is not trained. If the model lacks it instead, they have been swapped."""
    holes = [s.path for s in model if s.role is Role.HOLE and not s.trainable and s.path in given]
    if holes:
        raise ValueError(
            f"The arguments look swapped: the first has {listing(holes)}, which the second lacks. "
            "Call `opt.update(grads, model)`, with the whole model second."
        )


def _gradients(given: dict[str, Any], params: dict[str, Any]) -> dict[str, Any]:
    if missing := [path for path in params if path not in given]:
        raise ValueError(
            f"There are no gradients for {listing(missing)}. Take them with `tm.grad`, from a "
            "model that is frozen in the same way, and call `opt.update(grads, model)`."
        )
    for path, value in params.items():
        if jnp.shape(given[path]) != jnp.shape(value):
            raise ValueError(
                f"{path!r} has shape {jnp.shape(value)}, but its gradient has shape "
                f"{jnp.shape(given[path])}. Average a batch of gradients before the update."
            )
    return {path: given[path] for path in params}


def _in_dtypes_of(before: Any, after: Any) -> Any:
    """Keep the state's precision through a cast of the model, so that a step compiles once."""

    def kept(old: Any, new: Any) -> Any:
        floating = is_floating(old) and is_floating(new)
        return (
            jnp.asarray(new, old.dtype)
            if floating and new.dtype != old.dtype
            else strongly_typed(new)
        )

    same = jax.tree.structure(before) == jax.tree.structure(after)
    return jax.tree.map(kept, before, after) if same else after


def _places(trainable: list[Site]) -> dict[str, Sharding | None]:
    """Where each parameter is committed to be; under a trace, how it is declared to be sharded."""

    def place(site: Site) -> Sharding | None:
        value = site.value
        if isinstance(value, jax.core.Tracer):
            return planned_sharding(site)
        placed = type(value) is jax.ShapeDtypeStruct or getattr(value, "committed", False)
        return value.sharding if placed else None

    return {site.path: place(site) for site in trainable}


def _following(state: Any, params: dict[str, Any], places: dict[str, Sharding | None]) -> Any:
    """State placed as the parameter it belongs to, and the rest of it beside them all."""
    if not any(places.values()):
        return state
    first, *others = places.values()
    together = first and all(p and p.device_set == first.device_set for p in others)

    def place(keys: tuple[Any, ...], leaf: Any) -> Any:
        owner = next((k.key for k in reversed(keys) if getattr(k, "key", None) in params), None)
        # State of no one parameter, such as a step count, is placed only if they share devices.
        target = places[owner] if owner is not None else first if together else None
        alike = owner is not None and jnp.shape(params[owner]) == jnp.shape(leaf)
        if isinstance(target, NamedSharding) and not alike:
            target = as_jit_spells(target.update(spec=PartitionSpec()), jnp.ndim(leaf))
        is_shape = type(leaf) is jax.ShapeDtypeStruct
        return shape_of(leaf, target) if is_shape else constrain(leaf, target)

    return jax.tree.map_with_path(place, state)
