"""Carry a model out of the trace of `init`, computing only what its leaves depend on."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from treemod.core.arrays import is_tracer
from treemod.core.edits import copy
from treemod.core.paths import Site, join, rebuild, walk_from
from treemod.placement.declared import declared_device, is_meta_device
from treemod.placement.devices import META
from treemod.placement.meta import unknown_p
from treemod.placement.moving import put
from treemod.placement.sharding import Plan
from treemod.run.seeding import Seeder
from treemod.run.tracing import evaluate, is_eager, needed_equations, pruned


@dataclasses.dataclass
class _Output:
    """Stands for a leaf that is an output of the pass's jaxpr."""

    number: int


class Outcome:
    """The model at `path`. `take` runs inside the trace, and `computed` after it."""

    def __init__(self, path: str, abstract: bool) -> None:
        self._path, self._abstract = path, abstract

    def take(self, state: Seeder, model: Any) -> list[Any]:
        """Keep all of the model but its tracers, which the trace must return."""
        self._assigned, self._borrowed = state.unplaced, state.borrowed
        tracers: list[Any] = []

        def kept(leaf: Any) -> Any:
            if id(leaf) in state.shapes:
                return state.shapes[id(leaf)][1]
            if not is_tracer(leaf):
                return leaf
            tracers.append(leaf)
            return _Output(len(tracers) - 1)

        self._model = jax.tree.map(kept, model)
        return tracers

    def computed(self, closed: Any, args: list[Any]) -> Any:
        sites = walk_from(Site(self._path, self._model))
        values: dict[Site, Any] = {}
        wanted: dict[int, Site] = {}
        for site in sites:
            if type(site.value) is not _Output:
                if isinstance(site.value, jax.Array) and self._was_assigned(site):
                    values[site] = site.value
            elif self._abstract or is_meta_device(declared_device(site)):
                aval = closed.out_avals[site.value.number]
                values[site] = jax.ShapeDtypeStruct(aval.shape, aval.dtype)
            else:
                wanted[site.value.number] = site
        values |= _evaluated(closed, args, wanted)
        if not self._abstract:
            shared = self._maybe_shared(sites, values)
            values |= zip(shared, copy([values.get(s, s.value) for s in shared]), strict=True)
        devices = [_device(site, value) for site, value in values.items()]
        placed = put(list(values), list(values.values()), devices)
        return rebuild(sites, dict(zip(values, placed, strict=True)))

    def _was_assigned(self, site: Site) -> bool:
        return site.owner is not None and join(site.owner.path, site.field) in self._assigned

    def _maybe_shared(self, sites: list[Site], values: dict[Site, Any]) -> list[Site]:
        """The leaves whose buffer may be another's or the caller's, and so unsafe to donate."""
        eager = is_eager()  # else the transform gives its results buffers of their own
        shared, seen = [], set()
        for site in sites:
            value = values.get(site, site.value)
            if isinstance(value, jax.Array):
                given = site in values or site.path in self._borrowed
                if id(value) in seen or (eager and given):
                    shared.append(site)
                seen.add(id(value))
        return shared


def _evaluated(closed: Any, args: list[Any], wanted: dict[int, Site]) -> dict[Site, Any]:
    """The wanted outputs, which are given by number."""

    def only(*numbers: int) -> Any:
        chosen = set(numbers)
        return pruned(closed.jaxpr, [number in chosen for number in range(len(closed.out_avals))])

    if not wanted:
        return {}
    jaxpr = only(*wanted)
    if _needs_unknown(jaxpr):
        path = next(site.path for number, site in wanted.items() if _needs_unknown(only(number)))
        raise ValueError(
            f"{path!r} is computed from the values of an array that is only a shape. Give `init` "
            "real inputs. (The layers inside `tm.nn.Scan` see only the shapes of theirs.)"
        )
    results = evaluate(jaxpr, closed.consts, args)
    # A literal comes back as a NumPy scalar.
    return {wanted[n]: jnp.asarray(value) for n, value in zip(sorted(wanted), results, strict=True)}


def _needs_unknown(jaxpr: Any) -> bool:
    return any(equation.primitive is unknown_p for equation in needed_equations(jaxpr))


def _device(site: Site, value: Any) -> Any:
    device = declared_device(site)
    if type(value) is not jax.ShapeDtypeStruct or is_meta_device(device):
        return device
    return Plan(device.mesh, device.rules, meta=True) if isinstance(device, Plan) else META
