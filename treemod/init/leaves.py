"""Run one `Initializer`, so that its arrays are born where and as their module declares."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jax.sharding import Sharding

from treemod.core.arrays import ARRAYS, DType, is_tracer, strongly_typed
from treemod.core.jaxprs import count_uses, evaluate, form_of
from treemod.core.kinds import Initializer
from treemod.core.paths import Role, Site, rebuild, walk_from
from treemod.core.storage import Node, flags_of
from treemod.core.tracing import is_eager, under
from treemod.core.wording import brief
from treemod.edit.leaves import copy
from treemod.init.sampling import LONG_ROW, Distribution, ShapeCounts
from treemod.placement.declared import destination, is_meta_device
from treemod.placement.devices import as_sharding
from treemod.placement.dtypes import FLOAT32, cast_array, cast_leaves, follows_casts, widened
from treemod.placement.explicit import drawing_split
from treemod.placement.meta import shape_of
from treemod.placement.moving import put
from treemod.run.keys import Seed
from treemod.run.scope import reusing_traces


class InitOptions(NamedTuple):
    """What one `init` was asked to do."""

    seed: Seed
    outer: jax.core.Trace  # the trace that `init` began in, where weights are made
    abstract: bool  # whether every new leaf is to be a shape
    init_copy: Callable[..., Any]  # `init` itself, for the copies in a stack
    counts: ShapeCounts
    sources: Mapping[str, Any] = {}  # the values of tied leaves, from an earlier try
    updated: Set[str] = frozenset()  # paths of state that every call assigns, as an update


class LeafMaker:
    """Runs the `Initializer` at `site`. Its key is derived from `name`, usually its path."""

    def __init__(self, site: Site, options: InitOptions, name: str) -> None:
        assert site.owner is not None
        self.site = site
        self.options, self.seed, self.name = options, options.seed, name
        self.initializer: Initializer = site.value
        flags = flags_of(site.owner.value)
        self.device, self.cast_to = flags.device, _declared_dtype(site.owner.value, site.kind)
        self.is_split = self.device is not None and not isinstance(self.device, jax.Device)
        asked = next(d for d in (self.initializer.dtype, self.cast_to, FLOAT32) if d is not None)
        self.dtype: Any = jax.dtypes.canonicalize_dtype(asked, allow_extended_dtype=True)
        # JAX's samplers give only 128 different values in bfloat16, so those are cast afterwards.
        self.drawn_in = widened(self.dtype)

    @property
    def is_meta(self) -> bool:
        return is_meta_device(self.device)

    def shapes(self) -> Any:
        """The value with shapes in place of arrays."""
        if self.initializer.shape is not None:
            value = jax.ShapeDtypeStruct(self.initializer.shape, self.dtype)
        else:
            value = jax.eval_shape(lambda: self._call(self.seed.key(self.name)))
        sites, leaves = self._sites(value)
        return rebuild(sites, {s: shape_of(s.value, self._sharding(s)) for s in leaves})

    def run(self, call_trace: jax.core.Trace | None) -> Any:
        """The value, computed in the trace that `init` began in.

        An `Initializer` made during the call may use its tracers, and then runs in `call_trace`.
        """
        with under(self.options.outer), drawing_split():
            with reusing_traces():
                drawn = self._drawn_quickly()
            if drawn is not None:
                return drawn
            key = self.seed.key(self.name)
            # A sharded weight is made by a `jit` with its sharding, so it is never whole anywhere.
            born_split = self.is_split and is_eager()
            self_contained = call_trace is None or isinstance(self.initializer.f, Distribution)
            if self_contained and not born_split:
                return self._whole(lambda: self._call(key))
            closed, shapes = jax.make_jaxpr(self._call, return_shape=True)(key)
            structure = jax.tree.structure(shapes)

            def compute() -> Any:
                with reusing_traces():
                    return structure.unflatten(evaluate(closed.jaxpr, closed.consts, [key]))

            if self_contained or not any(map(is_tracer, closed.consts)):
                if not born_split:
                    return self._whole(compute)
                sites, leaves = self._sites(shapes)
                shardings = rebuild(sites, {site: self._sharding(site) for site in leaves})
                split = jax.jit(
                    _function_of(closed.jaxpr), out_shardings=structure.flatten_up_to(shardings)
                )
                return structure.unflatten(split(closed.consts, key))
        with under(call_trace or self.options.outer):
            return compute()

    def _drawn_quickly(self) -> Any:
        """The array, drawn by the shared sampler and placed; None if it cannot be."""
        f, shape = self.initializer.f, self.initializer.shape
        if not isinstance(f, Distribution) or shape is None or not is_eager():
            return None
        if self.is_split and math.prod(shape) > LONG_ROW:
            return None
        if not self.seed.is_on_host:
            return None
        target = destination(self.device, self.site, shape)
        is_final = target is None and self.drawn_in is self.dtype
        on_device = is_final and self.options.counts.is_common(shape, self.dtype)
        drawn = f.draw(lambda: self.seed.words(self.name), shape, self.drawn_in, on_device)
        if drawn is None:
            return None
        if isinstance(drawn, jax.Array) and drawn.committed:  # to a mesh that is set
            drawn = np.asarray(drawn)
        elif is_final and isinstance(drawn, jax.Array):
            return drawn
        drawn = cast_array(drawn, self.dtype, self.site.path)
        is_local = isinstance(drawn, jax.Array) and jax.process_count() == 1
        if isinstance(target, Sharding) and not is_local:  # each process takes its own parts
            return jax.make_array_from_callback(shape, target, np.asarray(drawn).__getitem__)
        return jax.device_put(drawn, target)

    def _whole(self, make: Callable[[], Any]) -> Any:
        """What `make` gives, computed on one device and then placed."""
        has_device = self.device is not None and is_eager()
        with jax.default_device(self.device) if has_device else contextlib.nullcontext():
            sites, leaves = self._sites(make())
        values = {site: site.value for site in leaves}
        if is_eager() and not isinstance(self.initializer.f, Distribution):
            # It may return an array that it was given, which donating the model would delete.
            own = [site for site in leaves if site.owner is self.site.owner]
            values |= zip(own, copy([site.value for site in own]), strict=True)
        placed = put(leaves, list(values.values()), [self.device] * len(leaves))
        return rebuild(sites, dict(zip(leaves, placed, strict=True)))

    def _call(self, key: jax.Array) -> Any:
        f, shape = self.initializer.f, self.initializer.shape
        if shape is None:
            value = f(key)
        elif self.drawn_in is not self.dtype and _draws(f, key, shape, self.drawn_in):
            value = cast_array(f(key, shape, self.drawn_in), self.dtype, self.site.path)
        else:
            value = f(key, shape, self.dtype)
        if value is None or (shape is not None and jnp.shape(value) != shape):
            wanted = "an array" if shape is None else f"an array of shape {shape}"
            raise ValueError(
                f"The Initializer at {self.site.path!r} must return {wanted}, not {brief(value)}."
            )
        sites = walk_from(self.site.holding(value))
        # A module has cast its own leaves already. An Initializer's dtype wins over its module's.
        own = [s for s in sites if s.role is Role.LEAF and s.owner is self.site.owner]
        to = self.cast_to if self.initializer.dtype is None else None
        with jax.ensure_compile_time_eval():  # a given array stays known, so its cast is checked
            typed = [site.holding(strongly_typed(site.value)) for site in own]
        return rebuild(sites, dict(zip(own, cast_leaves(typed, [to] * len(own)), strict=True)))

    def _sites(self, value: Any) -> tuple[list[Site], list[Site]]:
        sites = walk_from(self.site.holding(value))
        return sites, [s for s in sites if s.role is Role.LEAF and isinstance(s.value, ARRAYS)]

    def _sharding(self, site: Site) -> Any:
        target = destination(self.device, site, site.value.shape)
        return None if target is None else as_sharding(target)


def _draws(f: Callable[..., Any], key: jax.Array, shape: tuple[int, ...], dtype: DType) -> bool:
    """Whether `f` uses its key. One that does not needs its true dtype, to read its limits."""
    if isinstance(f, Distribution):
        return True
    try:
        jaxpr = jax.make_jaxpr(lambda key: f(key, shape, dtype))(key).jaxpr
    except TypeError:  # it read the key's value
        return True
    return jaxpr.invars[0] in count_uses(jaxpr)


def _declared_dtype(module: Node, kind: type | None) -> DType | None:
    """The dtype in which a module asks for its leaves of this kind to be made."""
    flags = flags_of(module)
    if flags.dtype is None:
        return None
    stays_wide = getattr(type(module), "_has_wide_weights", False) and not flags.own_dtype
    return widened(flags.dtype) if stays_wide or not follows_casts(kind) else flags.dtype


_Compute = Callable[[list[Any], Any], list[Any]]


@dataclasses.dataclass(frozen=True)
class _Program:
    """A jaxpr without the values of its constants, which the cache must not keep alive."""

    form: Hashable
    constvars: Sequence[Var] = dataclasses.field(compare=False)
    invars: Sequence[Var] = dataclasses.field(compare=False)
    outvars: Sequence[Var | Literal] = dataclasses.field(compare=False)
    eqns: Sequence[JaxprEqn] = dataclasses.field(compare=False)


def _function_of(jaxpr: Jaxpr) -> _Compute:
    """`f(consts, key)`, which under `jit` gives a jaxpr's outputs with their eager bits.

    Jaxprs that do the same thing get the same function. `jit` tells functions apart by identity,
    and would otherwise compile again for every sharded weight.
    """
    parts = jaxpr.constvars, jaxpr.invars, jaxpr.outvars, jaxpr.eqns
    program = _Program(form_of(jaxpr), *parts)
    return _new_function(program) if program.form is None else _shared_function(program)


def _new_function(program: _Program) -> _Compute:
    def initialize(consts: list[Any], key: Any) -> list[Any]:
        return evaluate(program, consts, [key], stepwise=True)

    return initialize


_shared_function = functools.lru_cache(maxsize=256)(_new_function)
