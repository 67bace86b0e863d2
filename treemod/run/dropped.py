"""Notice state that an `apply` moved past, and that is used on as if it had not.

An array keeps its identity through `apply`, edits and `tm.grad`, also under `jit`. So each `apply`
tells the runs around it which arrays it replaced, and they look for those later.
"""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from treemod.core.kinds import Cache, Parameter, Rng, State, is_kind
from treemod.core.paths import Site, leaf_sites, walk_from
from treemod.core.storage import Node
from treemod.core.wording import listing, warn
from treemod.run.scope import Run, open_runs, within

T = TypeVar("T")

_HARM = (
    "so that state never moves: a dropout mask repeats, and statistics stand still. {fix} "
    "If that is meant, say so by applying a copy: `{name}.copy().apply(x)`."
)

# Arrays by id. State that an `apply` gave since the last update has advanced in this step already,
# so a second pass may drop its own result.
_from_apply: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
# State that the latest `tm.grad` of its model moved past.
_left_behind: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def _state_sites(start: Site, reseeded: bool = False) -> list[Site]:
    """State that should advance in training. A cache need not, nor keys that the caller seeds."""
    exempt = (Cache, Rng) if reseeded else Cache
    return [
        site
        for site in walk_from(start)
        if is_kind(site.kind, State) and not is_kind(site.kind, exempt)
        if isinstance(site.value, jax.Array)
    ]


def report_replaced_state(before: Node, after: Node, reseeded: bool) -> None:
    """Tell the runs around an `apply` which arrays it replaced."""
    sites = _state_sites(Site("", after), reseeded)
    if not sites:
        return
    old = {site.path: site for site in leaf_sites(before)}
    changed = [site for site in sites if site.value is not old[site.path].value]
    _from_apply.update({id(site.value): site.value for site in changed})
    parameters = [site for site in old.values() if is_kind(site.kind, Parameter)]
    if parameters and not any(site.trainable for site in parameters):
        return  # it is not being trained, as with a teacher
    kept = {id(site.value) for site in sites}  # an array may only have moved to another field
    leaves = (old[site.path].value for site in changed)
    replaced = {id(x): x for x in leaves if isinstance(x, jax.Array) and id(x) not in kept}
    for run in open_runs():
        run.replaced.update(replaced)


def warn_of_dropped_apply(run: Run, before: Node, after: Site, reseeded: bool) -> None:
    """Warn of state that is the same after a run as before, though an inner `apply` replaced it."""
    stale = {id(site.value) for site in leaf_sites(before)} & set(run.replaced)
    if dropped := [repr(s.path) for s in _state_sites(after, reseeded) if id(s.value) in stale]:
        fix = "Call the child plainly, or assign it back: `y, self.child = self.child.apply(x)`."
        warn(
            f"An inner `apply` updated {listing(dropped, 4)}, but its new module was dropped, "
            + _HARM.format(fix=fix, name="self.child")
        )


def noting_state_left_behind(model: Any, f: Callable[[], T]) -> T:
    """Call `f`, which differentiates `model`, and remember which of its state `f` moved past."""
    run = Run()  # of no module, only to learn what the `apply`s inside it replace
    result = within(f, run=run)
    if not run.replaced and not _left_behind:
        return result
    new = [site for site in _state_sites(Site("", result)) if id(site.value) not in run.replaced]
    # State that comes back without its weights can only be meant for a `merge`.
    has_weights = any(is_kind(site.kind, Parameter) for site in leaf_sites(result))
    merged_kinds = set() if has_weights else {site.kind for site in new}
    for site in _state_sites(Site("", model)):
        _left_behind.pop(id(site.value), None)
        is_excused = id(site.value) in _from_apply or site.kind in merged_kinds
        if id(site.value) in run.replaced and not is_excused:
            _left_behind[id(site.value)] = site.value
    if run.replaced:
        _from_apply.update({id(site.value): site.value for site in new})
    return result


def warn_of_state_left_behind(sites: list[Site]) -> None:
    """Warn if a model that is about to be updated is the one from before `apply`."""
    if _from_apply:
        for site in sites:
            _from_apply.pop(id(site.value), None)
    if old := [repr(s.path) for s in sites if id(s.value) in _left_behind and not s.frozen]:
        fix = (
            "Return the new model from the loss, and update that one: `(loss, model), grads = "
            "tm.value_and_grad(loss_fn, has_aux=True)(model)`."
        )
        warn(
            f"This is the model from before `apply`, which has since updated {listing(old, 4)}, "
            + _HARM.format(fix=fix, name="model")
        )
