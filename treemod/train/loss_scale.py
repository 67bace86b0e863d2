"""`LossScale`: dynamic loss scaling, for training in float16."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from treemod.core.kinds import ModelState, OptState, is_kind
from treemod.core.paths import Role, leaves_by_path, rebuild, walk
from treemod.core.storage import is_module
from treemod.module import Module
from treemod.train import gradients
from treemod.train.optimizer import Optimizer
from treemod.train.state import fetched
from treemod.train.transformation import is_narrow

T = TypeVar("T")

_SMALLEST, _LARGEST = 2.0**-24, 2.0**64


class LossScale(Module):
    """Multiplies the loss so that small gradients survive float16, and skips steps that overflow.

    Use `value_and_grad` and `update` in place of `tm.value_and_grad` and `Optimizer.update`.
    It needs no `init`.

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
        If the gradients overflow, a copy of the model in `aux` gets back its earlier
        `ModelState`, so that running statistics never absorb an infinity.
        """

        def scaled(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            value = f(model, *args, **kwargs)
            loss = value[0] if has_aux else value
            return jnp.asarray(loss, jnp.float32) * self.scale, value

        @functools.wraps(f, updated=())
        def differentiated(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            grads, value = gradients.grad(scaled, has_aux=True)(model, *args, **kwargs)
            grads = jax.tree.map(
                lambda g: (g.astype("f4") if is_narrow(g) else g) / self.scale, grads
            )
            if has_aux:
                value = value[0], _with_earlier_state(value[1], model, _all_finite(grads))
            return value, grads

        return differentiated

    def update(
        self, opt: Optimizer, grads: Any, model: T, /, **extra: Any
    ) -> tuple[T, Optimizer, Self]:
        """`opt.update`, unless a gradient is not finite. Returns the model, `opt` and the scale."""
        finite = _all_finite(grads)
        opt, send_back = fetched(opt._fitted_to(model), model)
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


def _with_earlier_state(aux: Any, model: Any, finite: jax.Array) -> Any:
    """`aux`, whose modules get the `ModelState` that they have in `model`, unless `finite`."""
    originals: dict[Hashable, list[Module]] = {}  # by structure
    for module in filter(is_module, jax.tree.leaves(model, is_leaf=is_module)):
        originals.setdefault(jax.tree.structure(module), []).append(module)

    def restore(part: Any) -> Any:
        # A module in `aux` is paired with the next one in `model` that has the same structure.
        matches = originals.get(jax.tree.structure(part)) if is_module(part) else None
        if not matches:
            return part
        before, sites = leaves_by_path(matches.pop(0)), walk(part)
        state = [s for s in sites if s.role is Role.LEAF and is_kind(s.kind, ModelState)]
        return rebuild(sites, {s: _choose(finite, s.value, before[s.path]) for s in state})

    # A map would sort the keys of a dict, so an `aux` without modules is left alone.
    has_modules = any(map(is_module, jax.tree.leaves(aux, is_leaf=is_module)))
    return jax.tree.map(restore, aux, is_leaf=is_module) if has_modules else aux
