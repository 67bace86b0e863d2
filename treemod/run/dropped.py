"""Raise when `apply` returns new state but the caller keeps using the old model.

`apply` and `tm.grad` put a `Stamp` on the modules that they run. When a stamped module is itself
applied, it tells the stamp's run which state advanced. That run checks at its end that the new
state was kept. `Optimizer.update` runs after `tm.grad` has ended, so it is checked by the identity
of the arrays instead.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, TypeVar

import jax

from treemod.core import MutabilityError
from treemod.core.kinds import Cache, Parameter, Rng, State, is_kind
from treemod.core.paths import Role, Site, join, leaf_sites, walk, walk_from
from treemod.core.spec import Stamp
from treemod.core.storage import Node, flags_of, map_flags, modules_in
from treemod.core.tracing import is_staged, trace_state
from treemod.core.wording import listing
from treemod.edit.leaves import clone_with_flags
from treemod.run.scope import Run, open_runs, stamping_run, within

T = TypeVar("T")


_STEP = "`(loss, model), grads = tm.value_and_grad(loss_fn, has_aux=True)(model)`"

# Part of jit's cache key, so that a loss's inner `jit` runs its Python, and its `apply` is seen.
_LOSS = jax.make_user_context(None)
# How many times an `apply` has reported from inside a transform. JAX may reuse such a trace without
# running its Python, and so without the report. This count is in `_LOSS` to prevent that.
_cached_reports = 0

# By id, the arrays of state that an `apply` has made since the last `update`. A model that holds
# them is accepted, even if another `tm.grad`, such as a GAN's second, advanced it further.
_advanced: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
# By id, the arrays of state for which the latest `tm.grad` returned newer ones.
_outdated: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def check_and_report(run: Run, before: Node, after: Site, is_seeded: bool) -> None:
    """End an `apply`: raise if an inner one was dropped, and tell outer runs what has advanced."""
    global _cached_reports
    old = {site.path: site.value for site in walk_from(after.holding(before))}
    sites = walk_from(after)
    state = _state(sites)
    advanced = [site for site in state if site.value is not old[site.path]]
    if dropped := [s.path for s in state if s.path in run.advanced and s.value is old[s.path]]:
        _refuse(
            "An inner `apply` advanced {}, but its new module was dropped",
            dropped,
            "Call the child plainly, or assign it back: `y, self.child = self.child.apply(x)`.",
            "self.child",
        )
    _advanced.update(_by_id(advanced))
    weights = [site for site in sites if is_kind(site.kind, Parameter)]
    if weights and all(site.frozen for site in weights):
        return  # it is not being trained, as with a teacher
    for site in advanced:
        outer = site.owner and stamping_run(site.owner.value, copies=False)
        if outer and not (is_seeded and is_kind(site.kind, Rng)):
            outer.advanced.add(_stamped_path(site))
            _cached_reports += trace_state() != outer.trace


def checked_loss(loss: Callable[[Any], T], model: Any, has_aux: bool) -> T:
    """`loss(model)`, which must return new state if it advances the model's."""
    run, state = Run(), _state(walk(model))
    if _is_exempt(model) or not state:
        with _LOSS("exempt") if open_runs() else contextlib.nullcontext():
            return within(lambda: loss(model), run=run)
    stamp = Stamp("part" if all(site.role is Role.HOLE for site in state) else "loss", run.token)
    # Outside `jit` the count is left out, or each step could compile its operations again.
    with _LOSS((has_aux, _cached_reports if is_staged() else None)):
        result = within(lambda: loss(_stamped(model, stamp)), run=run)
    for key in _by_id(state):
        _outdated.pop(key, None)
    if advanced := [site for site in state if site.path in run.advanced]:
        _check_result(run, leaf_sites(result), advanced, _by_id(state))
    return unstamped(result)


def _is_exempt(model: Any) -> bool:
    """Whether a `tm.grad` goes unchecked.

    It does inside another `tm.grad`, an `update` or a dry run, and where an outer `apply` will
    make the check.
    """
    runs = open_runs()
    # A run with no sites is that of a `tm.grad` or an `update`.
    if any(run.is_dry or not run.sites for run in runs):
        return True
    return bool(runs) and any(map(stamping_run, modules_in(model)))


def _check_result(
    run: Run, returned: list[Site], advanced: list[Site], old: dict[int, Any]
) -> None:
    """Refuse a result with no new state. Remember the old state that `update` must not get."""
    new = [site for site in returned if id(site.value) not in old]
    has_weights = any(is_kind(site.kind, Parameter) and site.owner for site in returned)
    # The new state may be there but not be known by its path: if it is in bare arrays, or if a
    # cached trace gave back the stamps of an earlier loss.
    bare = [site for site in new if site.owner is None and id(site.value) in _advanced]
    stamps = [flags_of(site.owner.value).stamp for site in _state(new) if site.owner]
    is_unknown = len(bare) >= len(advanced) or any(s and s.run is not run.token for s in stamps)
    # Match the ends of paths, since a module with no stamp, or a dict by path, may be nested.
    parts = [_stamped_path(site).split(".") for site in new]
    endings = {".".join(each[start:]) for each in parts for start in range(len(each))}
    if not is_unknown and endings.isdisjoint(site.path for site in advanced):
        _refuse(
            "The loss advanced {} with `apply`, but returned no new state",
            [site.path for site in advanced],
            f"Return the new model from the loss, and update that one: {_STEP}.",
            "model",
        )
    # State that comes back without its weights is meant for a `merge`, perhaps after the update.
    paths = {_stamped_path(site) if site.owner else site.key for site in new}
    left = [s for s in advanced if has_weights or not (is_unknown or s.path in paths)]
    _outdated.update(_by_id(site for site in left if id(site.value) not in _advanced))
    _advanced.update(_by_id(_state(new)))


def check_model_is_new(sites: list[Site]) -> None:
    """Refuse to update the model from before the loss's `apply`."""
    for site in sites if _advanced else ():
        _advanced.pop(id(site.value), None)
    if old := [site.path for site in sites if id(site.value) in _outdated]:
        _refuse(
            "`update` was given the model from before `apply`, which has since advanced {}",
            old,
            f"Update the model that the loss returns: {_STEP}. To merge the state in after the "
            "update, return `model.states()` alone.",
            "model",
        )


def _state(sites: Iterable[Site]) -> list[Site]:
    """The leaves of state that should advance in training. A cache need not."""
    state = (s for s in sites if is_kind(s.kind, State) and not is_kind(s.kind, Cache))
    return [site for site in state if site.role in (Role.LEAF, Role.HOLE)]


def _by_id(sites: Iterable[Site]) -> dict[int, Any]:
    return {id(site.value): site.value for site in sites if isinstance(site.value, jax.Array)}


def _stamped_path(leaf: Site) -> str:
    """A leaf's path in the model that stamped its module."""
    stamp = leaf.owner and flags_of(leaf.owner.value).stamp
    return join(stamp.path, leaf.local_path) if stamp else leaf.path


def _stamped(tree: T, stamp: Stamp) -> T:
    """A private copy of a tree, with this stamp and its own path on each module."""
    return clone_with_flags(
        tree, lambda flags, path: flags._replace(stamp=stamp._replace(path=path))
    )


def unstamped(tree: T) -> T:
    """A result, without the stamps of a run that has ended."""
    has_stamps = any(flags_of(module).stamp for module in modules_in(tree))
    return map_flags(lambda flags: flags._replace(stamp=None), tree) if has_stamps else tree


def _refuse(what: str, paths: list[str], fix: str, name: str) -> NoReturn:
    global _cached_reports
    if _cached_reports:  # or a second try would reuse an inner `jit`, and not see its `apply`
        jax.clear_caches()
        _cached_reports = 0
    raise MutabilityError(
        f"{what.format(listing(map(repr, paths), 4))}. That state would never move: a dropout mask "
        f"would repeat, and statistics stand still.\n{fix} If the drop is meant, apply a copy: "
        f"`{name}.copy().apply(x)`."
    )
