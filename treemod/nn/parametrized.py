"""Call a layer with functions of its weights in their place."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from numpy.typing import DTypeLike

from treemod.core.arrays import is_array
from treemod.core.kinds import Log, State, is_kind
from treemod.core.paths import Role, Site, may_come, rebuild, walk
from treemod.core.storage import flags_of, is_unfinished, leaves_of, with_flags
from treemod.core.wording import brief, nearest
from treemod.init.run import as_init_call, create_fields, with_new_fields, with_sources
from treemod.module import Module
from treemod.nn.checks import is_float8, wrapped_module
from treemod.nn.wrapper import Wrapper
from treemod.placement.autocast import casting_to, is_exempt
from treemod.placement.devices import DeviceLike, location
from treemod.placement.dtypes import FLOAT32, cast, is_floating
from treemod.placement.explicit import gathered, vmap_alike
from treemod.placement.meta import is_meta
from treemod.placement.sharding import Partitioning
from treemod.run.errors import not_initialized_error
from treemod.run.runs import edited, run_for
from treemod.run.scope import current_scope, describe, within
from treemod.tracebacks import entry_point

Function = Callable[[jax.Array], Any]


class Parametrized(Wrapper):
    """Calls `layer` with `f(weight)` in place of each named weight.

    The layer keeps the raw weights, and those are what is trained and saved. Each function is
    kept in a field named after its path: `kernel_fn`, or `query_kernel_fn` for `"query.kernel"`.

    A function may be a module with parameters and state of its own. The layer stays frozen or
    trainable, as it was. Inside a `Scan`, wrap the layers and not the stack. `init` calls an
    uninitialized layer twice: first to make its weights, and then with the functions' results. The
    layer's `tm.forward` methods, such as `Embed.attend`, can be called on the wrapper, and each
    such call runs the functions. All of this holds for `WeightNorm` and `SpectralNorm` too.

    Args:
        layer: Any module.
        **functions: For the path of each weight in `layer`, a function or a module that keeps the
            weight's shape. It gets the weight as it is stored; one of 8 bits, in float32. Write a
            nested path as `**{"query.kernel": f}`.

    Examples:
        >>> x = jnp.ones(4)
        >>> positive = tm.nn.Parametrized(tm.nn.Linear(3), kernel=jnp.exp).init(0, x)
        >>> bool((positive(x) > 0).all()), list(positive.state_dict())
        (True, ['layer.kernel', 'layer.bias'])
    """

    _init_adds_layers = False
    _wraps = "layer"

    def __init__(
        self,
        layer: Module,
        /,
        *,
        name: str | None = None,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
        **functions: Function,
    ) -> None:
        super().__init__(name=name, device=device, dtype=dtype)
        sites = weight_sites(self, layer)
        self.layer: Any = layer
        self._paths: tuple[str, ...] = ()
        # The number of axes of each weight, so that `merged` can tell which axes a stack added.
        self._ranks: tuple[int, ...] | None = None
        self._add(functions, sites)
        self._check_has_weights()

    def _check_has_weights(self) -> None:
        if not self._paths:
            raise TypeError(
                f"{type(self).__name__} needs a weight to work on, as in "
                "`tm.nn.Parametrized(layer, kernel=f)`."
            )

    def _add(self, functions: Mapping[str, Function], sites: dict[str, Site]) -> None:
        self._paths, self._ranks = tuple(sorted((*self._paths, *functions))), None
        if len(set(map(function_field, self._paths))) < len(self._paths):
            raise ValueError(
                f"{type(self).__name__} cannot tell the paths {self._paths} apart once their dots "
                "are underscores. Wrap the child that holds one of them instead."
            )
        every_site = {site.path: site for site in walk(self.layer)}
        for path in sorted(functions):
            if path in sites or not may_come(path, every_site):
                self._checked_site(path, sites)
            setattr(self, function_field(path), self._checked_function(path, functions[path]))

    def _add_new_weights(self) -> None:
        """Called in `init`, whenever the layer may have gained weights."""

    def _checked_function(self, path: str, f: Function) -> Function:
        if not callable(f):
            raise TypeError(
                f"{type(self).__name__} needs a function or a module for {path!r}, not {brief(f)}."
            )
        return f

    def _checked_site(self, path: str, sites: dict[str, Site]) -> Site:
        site = sites.get(path)
        if site is None:
            why = f"its layer has no weight there.{nearest(path, sites)}"
            if self._ranks is not None:
                why += " To replace the layer, take this wrapper off first, with `merged()`."
        elif site.stacks:
            why = "it is in a stack. Wrap the layer inside the stack, to treat each copy by itself."
        elif site.source is not None:
            why = f"it is tied to {site.source!r}. Name that instead."
        elif is_kind(site.kind, (State, Log)):
            why = "it is state or a log, so the layer's updates to it would be lost."
        else:
            return site
        raise ValueError(f"{describe(self)} cannot replace {path!r}: {why}")

    def _after_replace(self, old: Module, names: frozenset[str]) -> Self:
        for path in self._paths:
            if function_field(path) in names:
                self._checked_function(path, getattr(self, function_field(path)))
        return self

    def rng_init(self) -> None:
        """Let the functions see weights that exist already, so that `init` needs no inputs."""
        self._add_new_weights()
        sites = weight_sites(self, with_sources(self.layer))
        made = [sites[p] for p in self._paths if p in sites and is_array(sites[p].value)]
        if len(made) == len(self._paths):
            self._ranks = tuple(site.value.ndim for site in made)
        for site in made:
            f = getattr(self, function_field(site.path))
            if isinstance(f, Module) and not f.initialized:
                as_init_call(self, functools.partial(self._call_function, f, site))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run("__call__", *args, **kwargs)

    def _run(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        layer, run = self.layer, run_for(self)
        calls_twice = run.creates and not layer.initialized and not self._is_repeated()
        if calls_twice:
            within(lambda: getattr(layer, method)(*args, **kwargs), hooks=())  # to make its weights
            self._add_new_weights()
        # In `init`, a method such as `encode` may leave some weights for a later call to make.
        sites, weights = self._find_weights(may_wait=run.creates and method != "__call__")
        ranks = tuple(site.value.ndim for site in weights)
        if self._ranks is None and run.creates:
            if len(weights) == len(self._paths):
                create_fields(self, lambda: setattr(self, "_ranks", ranks))
        elif self._ranks not in (None, ranks):
            raise ValueError(
                f"{describe(self)} was initialized for weights with {self._ranks} axes, but they "
                f"have {ranks}. Call a stack of layers under `jax.vmap`; wrap a new layer anew."
            )
        new = {s: self._call_function(getattr(self, function_field(s.path)), s) for s in weights}
        for site in filter(
            lambda site: is_float8(site.value), weights
        ):  # cast to the input's dtype
            x = next(filter(is_floating, leaves_of((args, kwargs))), None)
            new[site] = cast(new[site], None if x is None else jnp.result_type(x))
        if calls_twice and (call := current_scope().call):
            call.notes[Parametrized] = run.tag
        return getattr(edited(layer, rebuild(sites, new)), method)(*args, **kwargs)

    def _is_repeated(self) -> bool:
        """Whether `init` has made this call already, in the first call of a wrapper around it."""
        call, tag = current_scope().call, run_for(self).tag
        if self._ranks is None or call is None:
            return False
        return any(outer.notes.get(Parametrized) is tag for outer in call.and_callers())

    def _find_weights(self, may_wait: bool = False) -> tuple[list[Site], list[Site]]:
        """All the sites of the layer, and those of the weights to replace."""
        sites = walk(with_new_fields(self.layer))
        by_path, weights = _by_path(sites), []
        for path in self._paths:
            if path not in by_path and is_unfinished(self.layer) and not run_for(self).creates:
                raise not_initialized_error(self.layer)
            site = self._checked_site(path, by_path)
            if site.is_waiting and may_wait:
                continue
            if site.is_waiting:
                raise not_initialized_error(site.owner.value if site.owner else self)
            if not is_array(site.value):
                raise ValueError(
                    f"{describe(self)} has {brief(site.value)} for its layer's {path!r}. Call the "
                    "whole model, or `merge` this part back into it."
                )
            weights.append(site)
        return sites, weights

    def _read(self, site: Site) -> jax.Array:
        """A weight as its function gets it: gathered as the layer would, but not cast."""
        place = flags_of(self.layer).device
        gathers = isinstance(place, Partitioning) and place.gathers
        return gathered(site.value, place) if gathers else site.value

    def _call_function(self, f: Function, site: Site) -> Any:
        weight = self._read(site)
        new = f(cast(weight, FLOAT32) if is_float8(weight) else weight)
        if getattr(new, "shape", None) != weight.shape:
            raise ValueError(
                f"The function for {site.path!r} of {describe(self)} turned {brief(weight)} into "
                f"{brief(new)}. It must return an array of the same shape."
            )
        return new

    @entry_point
    def merged(self) -> Any:
        """The layer with the functions' results as its weights, as `eval()` would compute them."""
        sites, weights = self._find_weights()
        if self._ranks is None and not run_for(self).creates:
            raise not_initialized_error(self)
        ranks = self._ranks or [site.value.ndim for site in weights]
        merged = rebuild(
            sites, dict(zip(weights, map(self._merged_weight, weights, ranks), strict=True))
        )
        if flags_of(self).keeps_precision or is_exempt(
            type(self)
        ):  # autocast skipped the layer too
            merged = with_flags(merged, flags_of(merged)._replace(keeps_precision=True))
        return edited(self.layer, merged)

    def _merged_weight(self, site: Site, rank: int) -> Any:
        f, weight = getattr(self, function_field(site.path)), site.value
        module = f.eval().setup_mixed_precision(False) if isinstance(f, Module) else None

        def compute(module: Any, weight: jax.Array) -> Any:
            with casting_to(None):
                return self._call_function(f if module is None else module, site.holding(weight))

        for _ in range(weight.ndim - rank):  # inside Scan, every leaf has a leading axis
            compute = vmap_alike(compute)
        if is_meta(weight):
            return weight.update(dtype=jax.eval_shape(compute, module, weight).dtype)
        new, place = compute(module, weight), location(weight)
        return new if place in (None, location(new)) else jax.device_put(new, place)


def weight_sites(wrapper: Module, layer: object) -> dict[str, Site]:
    """The places for arrays in a wrapped layer, by path, whether or not `init` has filled them."""
    fix = "Narrow the selector to layers, as in `model.at[tm.nn.Linear]`."
    return _by_path(walk(wrapped_module(wrapper, layer, fix)))


def _by_path(sites: list[Site]) -> dict[str, Site]:
    return {site.path: site for site in sites if site.role in (Role.LEAF, Role.HOLE, Role.UNSET)}


def function_field(path: str) -> str:
    """The field that holds a weight's function. Its suffix keeps "**.kernel" from matching it."""
    return f"{path.replace('.', '_')}_fn"
