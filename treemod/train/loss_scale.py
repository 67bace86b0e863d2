"""`LossScale`: dynamic loss scaling, for training in float16."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from treemod.core.kinds import MetricState, OptState, Rng, State, is_kind
from treemod.core.paths import Role, Site, leaf_sites, rebuild, relative, walk
from treemod.core.storage import flags_of
from treemod.module import Module
from treemod.tracebacks import entry_point, entry_points
from treemod.train.optimizer import Optimizer, fetch_to_device
from treemod.train.transformation import is_narrow
from treemod.transforms.grad import grad

T = TypeVar("T")

_SMALLEST, _LARGEST = 2.0**-24, 2.0**64  # the limits of the scale


@entry_points
class LossScale(Module):
    """Multiplies the loss so that small gradients survive float16, and skips steps that overflow.

    Use `value_and_grad` and `update` in place of `tm.value_and_grad` and `Optimizer.update`.
    It needs no `init`. For a model that has been moved or sharded, write
    `tm.LossScale(device=model.device)`, or the step compiles a second time.

    A skipped step leaves the weights, the optimizer and all state but random keys as they were.
    That includes a metric, if it is an argument of the loss. A few skips at the start are normal.
    If `skipped` keeps rising, the forward pass is overflowing, which no scale can mend.

    Args:
        initial: The first scale.
        factor: The scale is divided by this after an overflow, and multiplied by it after
            `period` good steps in a row.
        period: The number of good steps that raises the scale.

    Attributes:
        scale: The current scale.
        skipped: How many steps have been skipped.

    Examples:
        A step that overflows leaves the model as it was, and halves the scale.

        >>> @jax.jit
        ... def step(model, opt, scale, x):
        ...     _, grads = scale.value_and_grad(lambda model: model(x).sum())(model)
        ...     return scale.update(opt, grads, model)
        >>> model = tm.nn.Linear(1, features_in=1).init(0).setup_mixed_precision(True, "float16")
        >>> opt = tm.Optimizer(optax.sgd(0.1)).init(model)
        >>> model, opt, scale = step(model, opt, tm.LossScale(1024), jnp.array([100.0]))
        >>> model.bias.tolist(), float(scale.scale), int(scale.skipped)
        ([0.0], 512.0, 1)
    """

    scale: jax.Array = OptState.node()
    good_steps: jax.Array = OptState.node()
    skipped: jax.Array = OptState.node()

    def __init__(
        self, initial: float = 2.0**15, *, factor: float = 2.0, period: int = 2000
    ) -> None:
        if not (0 < initial < np.inf and factor >= 1 and period >= 1):
            raise ValueError(
                "LossScale needs a finite initial > 0, factor >= 1 and period >= 1, but got "
                f"initial={initial}, factor={factor} and period={period}."
            )
        self.factor, self.period = float(factor), int(period)
        self.scale = jnp.asarray(initial, jnp.float32)
        self.good_steps, self.skipped = jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32)

    def value_and_grad(self, f: Callable[..., Any], *, has_aux: bool = False) -> Callable[..., Any]:
        """Like `tm.value_and_grad`. The loss and the gradients that come back are unscaled.

        The gradients of 16-bit weights are float32, where they do not underflow once unscaled.
        If they overflow, the state of each module in `aux` is as it was in the arguments of `f`,
        so that running statistics never absorb an infinity. Only random keys advance.
        """

        def scaled(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            value = f(model, *args, **kwargs)
            loss = value[0] if has_aux else value
            earlier = _earlier_state(f, value[1], model, args, kwargs) if has_aux else {}
            return jnp.asarray(loss, jnp.float32) * self.scale, (value, earlier)

        @functools.wraps(f, updated=())
        @entry_point
        def differentiated(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            grads, (value, earlier) = grad(scaled, has_aux=True)(model, *args, **kwargs)
            grads = jax.tree.map(
                lambda g: (g.astype("f4") if is_narrow(g) else g) / self.scale, grads
            )
            if earlier:
                value = value[0], _restore_state(value[1], earlier, _all_finite(grads))
            return value, grads

        return differentiated

    def update(
        self, opt: Optimizer, grads: Any, model: T, /, **extra: Any
    ) -> tuple[T, Optimizer, Self]:
        """`opt.update`, unless a gradient is not finite. Returns the model, `opt` and the scale."""
        finite = _all_finite(grads)
        opt, send_back = fetch_to_device(opt._match_dtypes_of(model), model)
        stepped = opt.update(grads, model, **extra)
        model, opt = jax.tree.map(functools.partial(_choose, finite), stepped, (model, opt))
        streak = jnp.where(finite, self.good_steps + 1, 0)
        grows = streak >= self.period
        change = jnp.where(finite, jnp.where(grows, self.factor, 1.0), 1 / self.factor)
        adjusted = self.replace(
            scale=jnp.clip(self.scale * change, _SMALLEST, _LARGEST),
            good_steps=jnp.where(grows, 0, streak),
            skipped=self.skipped + ~finite,
        )
        return model, send_back(opt), adjusted


def _all_finite(tree: Any) -> jax.Array:
    return jnp.all(jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]))


def _choose(finite: jax.Array, new: Any, old: Any) -> Any:
    return new if new is old else jnp.where(finite, new, old)


def _restore_state(aux: Any, earlier: dict[str, Any], finite: jax.Array) -> Any:
    """`aux`, with its state put back to the `earlier` values unless the gradients are finite."""
    sites = walk(aux)
    state = [site for site in sites if site.role is Role.LEAF and site.path in earlier]
    return rebuild(sites, {s: _choose(finite, s.value, earlier[s.path]) for s in state})


def _is_state(site: Site) -> bool:
    """Whether a skipped step restores a leaf. It leaves keys, so that the next has new noise."""
    is_held = site.role is Role.LEAF and site.owner is not None
    return is_held and is_kind(site.kind, State) and not is_kind(site.kind, Rng)


def _earlier_state(
    f: Callable[..., Any], aux: Any, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """The value that each piece of state in `aux` had before `f` ran, by its path in `aux`.

    A whole model is matched to the first argument by its weights. Other modules, and parts of a
    model, are matched by tracing `f` again. The entries of a state dict are matched by path.
    """
    before, after = leaf_sites(model), leaf_sites(aux)
    state = [site for site in after if _is_state(site)]
    old, new = _keys_by_weights(before), _keys_by_weights(after)
    by_key = {key: site.value for site, key in old.items()}
    earlier = {site.path: by_key[new[site]] for site in state if new.get(site) in by_key}
    fields = {_field(site) for site in leaf_sites((model, args, kwargs)) if _is_state(site)}
    if unknown := [s for s in state if s.path not in earlier and _field(s) in fields]:
        earlier |= _traced_origins(f, (model, args, kwargs), unknown[0].path)
    earlier |= _in_state_dicts(before, after, set(map(id, earlier.values())))
    for site in state:
        if site.path not in earlier and is_kind(site.kind, MetricState):
            continue  # a metric of this batch alone
        if site.path not in earlier or not _is_like(site.value, earlier[site.path]):
            raise ValueError(
                f"The loss returns state at {site.path!r} of its `aux` that is not from one of its "
                "arguments, so LossScale cannot put it back when a step is skipped. Give the loss "
                "each whole module that it applies, as in `scale.value_and_grad(loss, "
                "has_aux=True)(model, other)`, and return what `apply` gives."
            )
    return earlier


def _in_state_dicts(before: list[Site], after: list[Site], known: set[int]) -> dict[str, Any]:
    """The earlier values for arrays of `aux` that are outside any module, as in a `state_dict()`.

    Such an array is state if its key is the path of some state in the model. `known` has the ids of
    the state that also comes back in a module.
    """
    state, earlier = [site for site in before if _is_state(site)], {}
    for site in (site for site in after if site.owner is None and isinstance(site.key, str)):
        named = [old for old in state if f".{old.path}".endswith(f".{site.key}")]
        for old in (old for old in named if _is_like(site.value, old.value)):
            if old.path == site.key:
                earlier[site.path] = old.value
            elif id(old.value) not in known and not is_kind(old.kind, MetricState):
                raise ValueError(
                    f"LossScale cannot tell whether {site.path!r} of `aux` is the state at "
                    f"{old.path!r}, to be put back when a step is skipped. Return `states()`, and "
                    "take its `state_dict()` outside the loss; or if it is no state, rename it."
                )
    return earlier


def _field(leaf: Site) -> Hashable:
    return type(leaf.owner and leaf.owner.value), leaf.local_path


def _is_like(new: Any, old: Any) -> bool:
    return jnp.shape(new) == jnp.shape(old) and jnp.result_type(new) == jnp.result_type(old)


def _keys_by_weights(leaves: list[Site]) -> dict[Site, Hashable]:
    """Identify each piece of state in a whole model, in a way that is the same after `apply`.

    The key holds the ids of the model's trainable weights. Those are tracers of the gradient that
    is being taken, so no other model has them by chance.
    """
    models: dict[Site, list[Site]] = {}
    for site in leaves:
        root = site
        while root.owner is not None:
            root = root.owner
        models.setdefault(root, []).append(site)
    keys: dict[Site, Hashable] = {}
    for root, sites in models.items():
        if weights := frozenset(id(site.value) for site in sites if site.trainable):
            model = jax.tree.structure(root.value), weights
            keys |= {s: (model, relative(s.path, root.path)) for s in sites if _is_state(s)}
    return keys


def _traced_origins(f: Callable[..., Any], arguments: Any, path: str) -> dict[str, Any]:
    """The leaf among the arguments that each piece of state in `aux` comes from, if any.

    This traces `f` once more, with a name of its own on each module that has state. A name lasts
    through `apply`, filters, edits and transforms.
    """
    sites = walk(arguments)
    state = [site for site in sites if _is_state(site)]
    owners = dict.fromkeys(site.owner for site in state if site.owner)
    names = {owner: f"loss_scale_{number}" for number, owner in enumerate(owners)}
    sources = {(names[s.owner], s.local_path): s.value for s in state if s.owner}
    flags = {owner: flags_of(owner.value)._replace(name=name) for owner, name in names.items()}
    model, args, kwargs = rebuild(sites, flags=flags)
    origins: dict[str, Any] = {}

    def trace() -> None:
        for site in leaf_sites(f(model, *args, **kwargs)[1]):
            name = flags_of(site.owner.value).name if site.owner else None
            if name and (name, site.local_path) in sources:
                origins[site.path] = sources[name, site.local_path]

    try:
        if sources:
            jax.eval_shape(trace)
    except Exception as error:
        raise ValueError(
            f"LossScale cannot tell where the state at {path!r} of `aux` comes from: the loss "
            "failed when it was traced with renamed modules. Return the whole model as `apply` "
            "gives it, and put `jax.jit` around the step, not around the loss."
        ) from error
    return origins
