"""Copies of one module, stored stacked: `Scan` calls them in turn, and `Stack` side by side."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from numpy.typing import DTypeLike

from treemod.core.kinds import Cache, is_kind
from treemod.core.paths import Role, Site, rebuild, walk
from treemod.core.spec import Flags, Stage
from treemod.core.storage import Node, Stacked, fields_of, flags_of, with_flags
from treemod.core.tracing import trace_state
from treemod.core.wording import brief, listing
from treemod.edit.diff import diff
from treemod.edit.leaves import NOTHING, keep
from treemod.edit.stacks import stacked, stacked_from
from treemod.init.run import init_stack
from treemod.module import Module
from treemod.nn.checks import positive, wrapped_module
from treemod.nn.layer import with_values
from treemod.placement.devices import META, DeviceLike
from treemod.placement.explicit import resplit
from treemod.placement.sharding import Partitioning
from treemod.run.arguments import Inputs, check_unchanged
from treemod.run.mutation import MutableParts
from treemod.run.scope import Passes, describe
from treemod.tracebacks import entry_point
from treemod.transforms.scan import carry_misfit, loop, loop_inputs
from treemod.transforms.through import Effects, InnerCall, call_through, is_compiled
from treemod.transforms.vmap import Mapped

# `body(x, copy, key, index)` calls one copy.
CopyBody = Callable[[Any, Any, Any, Any], tuple[Any, Effects]]

# `write(array, *leading_index)` gives the array with something written at that index.
Write = Callable[..., jax.Array]


class Copies(Module):
    """Holds `n` copies of a module in one field, where each leaf has a leading axis."""

    _field: ClassVar[str]

    def _stacked(self, module: Module, has_device: bool) -> Any:
        """The stacked copies of `module`. The constructor must have set `n`."""
        flags = flags_of(wrapped_module(self, module))
        if not has_device and (isinstance(flags.device, jax.Device) or flags.device == META):
            self.device = flags.device  # the copies share arrays, so the stack declares the device
            module = with_flags(module, flags._replace(own_device=False))
        return stacked(_with_specs(module, _with_leading_axis), len(self))

    @classmethod
    def __treemod_fields__(cls, settings: Mapping[str, Any], /) -> Mapping[str, Stacked]:  # pyright: ignore[reportIncompatibleMethodOverride]
        return {cls._field: Stacked(settings["n"])}

    @classmethod
    @entry_point
    def from_list(cls, modules: Iterable[Module], **options: Any) -> Self:
        """A stack of existing modules, which differ in nothing but the values of their arrays.

        A random key that repeats an earlier member's is replaced.

        Args:
            modules: The members, in order.
            **options: The constructor's keyword arguments.

        Examples:
            >>> layers = [tm.nn.Linear(2, features_in=2).init(seed) for seed in range(3)]
            >>> stack = tm.nn.Scan.from_list(layers)
            >>> len(stack), np.array_equal(stack[1].kernel, layers[1].kernel)
            (3, True)
        """
        modules = list(modules)
        if not modules or not all(isinstance(module, Module) for module in modules):
            raise TypeError(f"`from_list` takes one or more modules, not {brief(modules)}.")
        for position, module in enumerate(modules[1:], 1):
            if differences := diff(modules[0], module):
                raise ValueError(
                    f"Cannot stack module {position} with module 0: {listing(differences, 4)}. The "
                    "members of a stack share their settings, flags and shapes. Keep modules that "
                    "differ in a list."
                )
        device, dtype = options.pop("device", None), options.pop("dtype", None)
        empty = keep(modules[0], wanted=lambda _: False)  # so that no array is repeated
        made = cls(empty, len(modules), **options)  # pyright: ignore[reportCallIssue]
        members = _with_specs(stacked_from(modules), _with_leading_axis)
        members = with_flags(members, flags_of(getattr(made, cls._field)))
        made = with_values(made, {cls._field: members})
        first = flags_of(modules[0])
        stage = Stage.READY if modules[0].initialized else Stage.NEW
        made = with_flags(made, flags_of(made)._replace(training=first.training, stage=stage))
        if device is not None or dtype is not None:
            made = made.to(device=device, dtype=dtype)
        return made

    def __len__(self) -> int:
        return fields_of(self)["n"]

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Any:
        """A copy of one member. Its updates do not reach the stack."""
        if isinstance(index, slice):
            raise TypeError(
                f"{describe(self)} takes one index. For a part of it, use "
                f"`{type(self).__name__}.from_list(list(stack)[start:stop])`."
            )
        if not -len(self) <= (index := operator.index(index)) < len(self):
            raise IndexError(f"{describe(self)} has {len(self)} members, so none at {index}.")
        member = jax.tree.map(lambda leaf: _slice(leaf, index), getattr(self, self._field))
        return _with_specs(member, lambda spec: jax.P(*spec[1:]))


class Scan(Copies):
    """`n` copies of a block, called in turn, but stacked and traced once.

    Each leaf of `block` gains a leading axis, and `init` gives each copy its own weights. (Arrays
    that the block already has are repeated.) The block's output must be like its first input; any
    further arguments go to every copy. `scan[i]` is a copy of one block, and `Scan.from_list`
    stacks existing ones. `len` and iteration work as on a list.

    The carry and the loop behave as in `tm.scan`, so outside `jit` up to 128 copies run as a Python
    loop. These rules hold for `Stack` too:

    - `scan[i]` is a copy, so inside `apply` it raises if it would update state or a log. So does a
      stack that `from_list` makes there. In `init`, call the whole stack before any member.
    - A block may not change its arguments, whether a list, a dict, or another module's state and
      logs.
    - Surgery inside a stack repeats an array that is made for one copy. An array whose first axis
      has length `n` could be meant for all the copies, and is refused unless it is clear which. It
      is clear if a layer's settings show one copy's shape, if the array takes the place of the same
      array of the same class, or if the function given to `apply` makes it without that axis when
      tried on a single copy. If it is refused, edit each copy:
      `Scan.from_list([edit(block) for block in stack])`.

    Args:
        block: The module to repeat.
        n: The number of copies.
        unroll: How many copies to run in each step of the loop, as in `jax.lax.scan`.

    Examples:
        >>> stack = tm.nn.Scan(tm.nn.Linear(4), 12, device="meta").init(0, np.ones(4))
        >>> stack.block.kernel.shape, stack[3].kernel.shape
        ((12, 4, 4), (4, 4))
    """

    _init_adds_layers = False

    _field = "block"
    _replaceable = ("unroll",)

    def __init__(
        self,
        block: Module,
        n: int,
        *,
        unroll: int | bool = 1,
        name: str | None = None,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name=name, device=device, dtype=dtype)
        self.n = positive(self, "n", n)
        self.unroll = unroll
        self.block = self._stacked(block, device is not None)

    def __call__(self, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        inputs = Inputs(x, *args, **kwargs)
        init_stack(self, "block", lambda: inputs)
        shared = MutableParts((args, kwargs))

        def scanned(step: InnerCall, block: Module, key: jax.Array | None) -> tuple[Any, Effects]:
            def body(x: Any, block: Module, key: Any, index: Any) -> tuple[Any, Effects]:
                y, effects = step(block, key, Inputs(x, *args, **kwargs), index)
                if fix := carry_misfit(x, y, "Put a layer that changes the shape before the Scan."):
                    raise ValueError(
                        f"{describe(self)} feeds each copy's output to the next, but its block "
                        f"turned {brief(x)} into {brief(y)}. {fix}"
                    )
                check_unchanged(shared, f"The block of {describe(self)}")
                return y, effects

            return _loop_over_copies(body, x, block, step, key, self.n, self.unroll)

        passes = Passes(self.n, is_loop=True)
        return call_through(scanned, self.block, passes=passes, inputs=inputs)


class Stack(Copies):
    """`n` copies of a module, called side by side: experts, or an ensemble.

    They are stored as `Scan` stores them, and `init` gives each its own weights and keys. (Arrays
    that the module already has are repeated.) Their outputs are stacked along a new first axis.
    `stack[i]` is a copy of one member, and `Stack.from_list` stacks existing ones.

    Args:
        module: The module to repeat.
        n: The number of copies.
        in_axes: The axis of each positional argument that runs over the copies, as in `jax.vmap`.
            By default, every copy gets the same arguments. Keyword arguments are always shared.

    Examples:
        >>> x = np.ones((5, 4), "float32")
        >>> ensemble = tm.nn.Stack(tm.nn.Linear(2), 3).init(0, x)
        >>> ensemble.module.kernel.shape, ensemble(x).shape
        ((3, 4, 2), (3, 5, 2))
    """

    _init_adds_layers = False

    _field = "module"
    _replaceable = ("in_axes",)

    def __init__(
        self,
        module: Module,
        n: int,
        *,
        in_axes: Any = None,
        name: str | None = None,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name=name, device=device, dtype=dtype)
        self.n = positive(self, "n", n)
        self.in_axes = in_axes
        self.module = self._stacked(module, device is not None)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        inputs = Inputs(*args, **kwargs)
        mapped = Mapped(describe(self), inputs, self.in_axes, None)
        mapped.size(self.n)
        init_stack(self, "module", mapped.first)

        def side_by_side(
            step: InnerCall, module: Module, key: jax.Array | None
        ) -> tuple[Any, Effects]:
            def one(inputs: Inputs, copy: tuple[Module, jax.Array]) -> tuple[Any, Effects]:
                module, index = copy
                return step(module, None if key is None else jax.random.fold_in(key, index), inputs)

            return mapped.vmap(one, (module, jnp.arange(self.n, dtype=jnp.uint32)), 0)

        return call_through(side_by_side, self.module, passes=Passes(self.n), inputs=inputs)


def _with_specs(member: Module, f: Callable[[jax.P], jax.P]) -> Module:
    """A member, with `f` applied to each `PartitionSpec` that was declared on it or inside it."""
    sites = walk(member)
    flags: dict[Site, Flags] = {}
    for site in (site for site in sites if site.role is Role.MODULE):
        if (old := flags_of(site.value)).own_device or site.owner in flags:
            device = old.device
            if isinstance(device, jax.NamedSharding):
                device = device.update(spec=f(device.spec))
            elif isinstance(device, Partitioning) and device.rules:
                rules = tuple((selector, f(spec)) for selector, spec in device.rules)
                device = dataclasses.replace(device, rules=rules)
            flags[site] = old._replace(device=device)
    return rebuild(sites, flags=flags)


def _with_leading_axis(spec: jax.P) -> jax.P:
    return jax.P(None, *spec) if len(spec) else spec


def _slice(leaf: Any, index: int) -> Any:
    if not isinstance(leaf, jax.ShapeDtypeStruct):
        return resplit(leaf, 0, None)[index]
    sharding = leaf.sharding
    if isinstance(sharding, jax.NamedSharding):
        sharding = sharding.update(spec=jax.P(*sharding.spec[1:]))
    return jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype, sharding=sharding)


# The loop of `Scan`, which updates caches in place.
#
# `jax.lax.scan` stacks its outputs in a new array, which for a cache would mean a copy of all of it
# at every token. So the loop carries each cache whole, and each step writes only to its own slice.


def _loop_over_copies(
    body: CopyBody, x: Any, stack: Node, step: InnerCall, key: Any, length: int, unroll: int | bool
) -> tuple[Any, Effects]:
    """The last copy's output, and the effects of all, stacked."""
    sites = walk(stack) if step.applying and is_compiled() else []
    caches = [site for site in sites if site.role is Role.LEAF and is_kind(site.kind, Cache)]
    extras = loop_inputs(step, key, length)
    if not caches:
        return loop(lambda x, each: body(x, *each), x, (stack, *extras), length, unroll=unroll)
    changed: set[str] = set()

    def carrying(carry: tuple[Any, dict[str, Any]], each: Any) -> tuple[Any, Effects]:
        (x, wholes), (place, rest, *extras) = carry, each
        sites = walk(rest)
        with _Slices(place) as slices:
            parts = {site: slices.take(wholes[site.path]) for site in sites if site.path in wholes}
            y, effects = body(x, rebuild(sites, parts), *extras)
            paths = [path for path in wholes if path in effects.updates]
            new = {path: slices.put(wholes[path], effects.updates.pop(path)) for path in paths}
        changed.update(new)
        return (y, wholes | new), effects

    wholes = {site.path: resplit(jnp.asarray(site.value), 0, None) for site in caches}
    rest = rebuild(sites, dict.fromkeys(caches, NOTHING))
    each = jnp.arange(length, dtype=jnp.int32), rest, *extras
    (y, wholes), effects = loop(carrying, (x, wholes), each, length, unroll=unroll)
    return y, effects._replace(updates=effects.updates | {path: wholes[path] for path in changed})


def write_in_place(array: jax.Array, write: Write) -> jax.Array:
    """`write(array)`. For a slice of a carried cache, the write goes straight to the whole.

    Otherwise XLA would copy the slice out, write to that, and copy it back.
    """
    origin = _ORIGINS.get(id(array))
    if origin is None or origin.slices.trace != trace_state():
        return write(array)
    slices = origin.slices
    whole = write(origin.whole, slices.place)
    part = jax.lax.platform_dependent(whole, slices.place, cpu=_unfused_slice, default=_copy_at)
    return slices.record(part, whole, origin.first)


def _copy_at(whole: jax.Array, place: jax.Array) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(whole, place, keepdims=False)


def _unfused_slice(whole: jax.Array, place: jax.Array) -> jax.Array:
    """XLA's CPU compiler would fuse the slice into attention's transposition, at half the speed.

    It fuses nothing across a condition. In JAX 0.10, it does across an `optimization_barrier`.
    """
    return jax.lax.cond(place >= 0, _copy_at, lambda x, _: x[0], whole, place)


class _CacheOrigin(NamedTuple):
    """The carried cache that a slice was taken from."""

    part: jax.Array  # the slice, which is kept so that no other array gets its id
    whole: jax.Array
    first: jax.Array  # the whole cache as it was when this step began
    slices: _Slices


_ORIGINS: dict[int, _CacheOrigin] = {}  # by the id of each slice, while its step is being traced


class _Slices:
    """The slices of the carried caches in one step of the loop."""

    def __init__(self, place: jax.Array) -> None:
        self.place, self.trace = place, trace_state()
        self.taken: list[int] = []

    def __enter__(self) -> _Slices:
        return self

    def __exit__(self, *_: object) -> None:
        for key in self.taken:
            del _ORIGINS[key]

    def take(self, whole: jax.Array) -> jax.Array:
        return self.record(_copy_at(whole, self.place), whole, whole)

    def record(self, part: jax.Array, whole: jax.Array, first: jax.Array) -> jax.Array:
        _ORIGINS[id(part)] = _CacheOrigin(part, whole, first, self)
        self.taken.append(id(part))
        return part

    def put(self, whole: jax.Array, part: jax.Array) -> jax.Array:
        origin = _ORIGINS.get(id(part))
        if origin is not None and origin.first is whole:
            return origin.whole
        return jax.lax.dynamic_update_index_in_dim(whole, part, self.place, 0)
