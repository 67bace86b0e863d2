"""Modules that change how another is stored or run: `Scan`, `Remat` and `Tied`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from treemod.core.arrays import can_hold, leaf_shapes
from treemod.core.kinds import Log, State, is_kind
from treemod.core.paths import Role, walk
from treemod.core.storage import Aliased, Stacked, flags_of, with_flags
from treemod.core.tracing import is_eager, is_staged
from treemod.core.wording import brief
from treemod.edit.aliases import drop_aliases, fill_aliases, tied_sites
from treemod.edit.stacks import stacked
from treemod.init.run import init_stack
from treemod.module import Module
from treemod.nn.checks import positive
from treemod.placement.constraints import sharded_like
from treemod.placement.devices import META
from treemod.placement.dtypes import cast, is_floating
from treemod.run.arguments import on_arrays
from treemod.run.inputs import Inputs
from treemod.run.mutation import Watched
from treemod.run.runs import edited, is_dry_run
from treemod.run.scope import describe
from treemod.run.transforms import Step, call_through, unstacked


def _wrapped(wrapper: Module, module: Any) -> Any:
    if not isinstance(module, Module):
        raise TypeError(
            f"{type(wrapper).__name__} wraps a module, not {brief(module)}. "
            "For a function, use `tm.nn.Lambda(f)`."
        )
    return module


class Scan(Module):
    """`n` copies of a block, called in turn, but stacked and traced once.

    Each leaf of `block` gains a leading axis, and `init` gives each copy its own weights. (Arrays
    that the block already has are repeated.) The block's output must be like its first input; any
    further arguments go to every copy.

    Args:
        block: The module to repeat.
        n: The number of copies.
        unroll: How many copies to run in each step of the loop, as in `jax.lax.scan`.

    Examples:
        >>> stack = tm.nn.Scan(tm.nn.Linear(4), 12, device="meta").init(0, np.ones(4))
        >>> stack.block.kernel.shape
        (12, 4, 4)
    """

    def __init__(
        self,
        block: Module,
        n: int,
        *,
        unroll: int | bool = 1,
        name: str | None = None,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(name=name, device=device, dtype=dtype)
        self.n = positive(self, "n", n)
        self.unroll = unroll
        flags = flags_of(_wrapped(self, block))
        if device is None and (isinstance(flags.device, jax.Device) or flags.device == META):
            self.device = flags.device  # the stack is placed whole, so this is the Scan's to say
            block = with_flags(block, flags._replace(own_device=False))
        self.block = stacked(block, self.n)

    @staticmethod
    def __treemod_fields__(settings: Mapping[str, Any], /) -> Mapping[str, Stacked]:
        return {"block": Stacked(settings["n"])}

    def __call__(self, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        init_stack(self, "block", Inputs(x, *args, **kwargs))
        shared, dtypes = Watched((args, kwargs)), []

        def scanned(step: Step, block: Module, key: jax.Array | None) -> tuple[Any, Any]:
            def body(x: Any, copy: tuple[Module, jax.Array | None]) -> tuple[Any, Any]:
                y, effects = step(*copy, x, *args, **kwargs)
                self._check_step(x, y, shared)
                y = jax.tree.map(jnp.asarray, y)
                dtypes[:] = map(jax.typeof, jax.tree.leaves(y))
                return self._as_next_input(x, y), effects

            copies = block, None if key is None else jax.random.split(key, self.n)
            carry = x
            while True:  # the block's output dtype is only known once it has run
                try:
                    return _scan(body, carry, copies, self.n, self.unroll)
                except _NeedsWiderCarry as wider:
                    carry = _cast_leaves(carry, wider.args)

        output = call_through(scanned, self.block, steps=self.n)
        return _cast_leaves(output, [None if aval.weak_type else aval.dtype for aval in dtypes])

    def _check_step(self, x: Any, y: Any, shared: Watched) -> None:
        if jax.tree.structure(x) != jax.tree.structure(y) or leaf_shapes(x) != leaf_shapes(y):
            raise self._mismatch(x, y, "Put a layer that changes the shape before the Scan.")
        if shared.changed():
            shared.undo()
            raise ValueError(
                f"The block of {describe(self)} changed a list or dict among its arguments, but "
                "it is traced once for all its copies. Return the value as part of the output, or "
                "take each copy's with `tm.capture`."
            )

    def _as_next_input(self, x: Any, y: Any) -> Any:
        """The carry has the wider of the block's input and output dtypes, so nothing is rounded."""
        before, after = jax.tree.leaves(x), jax.tree.leaves(y)
        dtypes = list(map(self._carry_dtype, before, after))
        if any(cast(leaf, dtype) is not leaf for leaf, dtype in zip(before, dtypes, strict=True)):
            raise _NeedsWiderCarry(*dtypes)
        return jax.tree.map(sharded_like, _cast_leaves(y, dtypes), x)

    def _carry_dtype(self, x: Any, y: Any) -> np.dtype[Any] | None:
        before, after = jax.typeof(x), jax.typeof(y)
        if before.dtype == after.dtype or before.weak_type:
            return None
        if after.weak_type and can_hold(before.dtype, after.dtype):
            return before.dtype
        if not (is_floating(x) and is_floating(y)):
            raise self._mismatch(x, y, f"Cast the input to {after.dtype} first.")
        return jnp.promote_types(before.dtype, after.dtype)

    def _mismatch(self, x: Any, y: Any, fix: str) -> ValueError:
        return ValueError(
            f"{describe(self)} feeds each copy's output to the next, but its block turned "
            f"{brief(x)} into {brief(y)}. {fix}"
        )


class _NeedsWiderCarry(Exception):
    """Its arguments are a dtype, or None, for each leaf of the carry."""


def _cast_leaves(tree: Any, dtypes: Sequence[Any]) -> Any:
    leaves, treedef = jax.tree.flatten(tree)
    return treedef.unflatten(map(cast, leaves, dtypes))


def _scan(body: Callable[..., Any], carry: Any, xs: Any, length: int, unroll: int) -> Any:
    """`jax.lax.scan`, but a loop outside `jit`, where that would compile at every call."""
    if is_staged():
        return jax.lax.scan(body, carry, xs, length, unroll=unroll)
    carry, ys = jax.tree.map(jnp.asarray, carry), []
    leaves, treedef = jax.tree.flatten(xs)
    for parts in _slices(leaves, length):
        carry, y = body(carry, treedef.unflatten(parts))
        ys.append(y)
    return carry, jax.tree.map(lambda *steps: jnp.stack(steps), *ys)


def _slices(leaves: list[jax.Array], length: int) -> Iterable[Sequence[jax.Array]]:
    if is_eager():  # one at a time, so that the stack is never in memory twice
        return (_sliced(leaves, jax.device_put(np.int32(index))) for index in range(length))
    return unstacked(leaves, length)  # all at once, so that their gradients are stacked once


@jax.jit
def _sliced(leaves: list[jax.Array], index: jax.Array) -> list[jax.Array]:
    return [jax.lax.dynamic_index_in_dim(leaf, index, keepdims=False) for leaf in leaves]


class Remat(Module):
    """Recomputes a module's activations in the backward pass, to save memory.

    Args:
        module: The module to wrap.
        policy: What may be saved after all, as in `jax.checkpoint`.
        prevent_cse: As in `jax.checkpoint`. Inside `Scan` it can be False.

    Examples:
        The output is the same, and each path gains a level.

        >>> x = np.ones(4, "float32")
        >>> model = tm.nn.Remat(tm.nn.Linear(3)).init(0, x)
        >>> np.array_equal(model(x), model.module(x)), list(model.state_dict())
        (True, ['module.kernel', 'module.bias'])
    """

    module: Any
    policy: Callable[..., bool] | None = None
    prevent_cse: bool = True

    def __post_init__(self) -> None:
        _wrapped(self, self.module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        def checkpointed(f: Callable[..., Any], *arrays: Any) -> Any:
            return jax.checkpoint(f, policy=self.policy, prevent_cse=self.prevent_cse)(*arrays)

        def transform(step: Step, module: Module, key: jax.Array | None) -> tuple[Any, Any]:
            def run(module: Module, key: jax.Array | None, inputs: Inputs) -> tuple[Any, Any]:
                return step(module, key, *inputs.args, **inputs.kwargs)

            given = module, key, Inputs(*args, **kwargs)
            # An eager call has no backward pass, and tracing it would compile any loop inside.
            return run(*given) if is_eager() else on_arrays(checkpointed, run, *given)

        return call_through(transform, self.module)


class Tied(Module):
    """Shares weights within a module: each tied leaf is stored, counted and trained once.

    It is frozen when its source is. If surgery moves a tied leaf, as wrapping its layer in `LoRA`
    does, make a new `Tied` of `model.module` with the new paths.

    Args:
        module: The module to wrap. It holds `Nothing` at each alias.
        ties: `{alias: source}`, as paths within `module`. Both must have the same shape.

    Examples:
        >>> pair = tm.nn.Sequential(tm.nn.Linear(4), tm.nn.Linear(4))
        >>> model = tm.nn.Tied(pair, {"1.kernel": "0.kernel"}, device="meta")
        >>> list(model.init(0, np.ones(4)).state_dict())
        ['module.0.kernel', 'module.0.bias', 'module.1.bias']
    """

    module: Any
    ties: Mapping[str, str]

    def __post_init__(self) -> None:
        _wrapped(self, self.module)
        if not isinstance(self.ties, Mapping):
            raise TypeError(f"`ties` is a dict of {{alias: source}} paths, not {brief(self.ties)}.")
        self.ties = dict(self.ties)
        for alias, source in tied_sites(walk(self.module), self.ties):
            if source.path in self.ties:
                raise ValueError(
                    f"Cannot tie {alias.path!r} to {source.path!r}, which is an alias itself. Tie "
                    "each alias to the one leaf that is stored."
                )
            if is_kind(alias.kind, (State, Log)) or is_kind(source.kind, (State, Log)):
                raise ValueError(
                    f"Cannot tie {alias.path!r} to {source.path!r}: two updates of one piece of "
                    "state would conflict. Store the layer once, and call it twice."
                )
        self.module = drop_aliases(self.module, self.ties)

    @staticmethod
    def __treemod_fields__(settings: Mapping[str, Any], /) -> Mapping[str, Aliased]:
        return {"module": Aliased(settings["ties"])}

    def resolved(self) -> Any:
        """The wrapped module with every alias filled in, for calling its other methods."""
        return edited(self.module, self._filled(self.module))

    def _filled(self, module: Module) -> Module:
        for alias, source in tied_sites(walk(module), self.ties):
            if alias.role is Role.LEAF and self.initialized and not is_dry_run(self):
                raise ValueError(
                    f"{describe(self)} was given a value for {alias.path!r}, which is tied to "
                    f"{source.path!r} and would be ignored. Set {source.path!r} instead."
                )
        return fill_aliases(module, self.ties)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        def filled(step: Step, module: Module, key: jax.Array | None) -> tuple[Any, Any]:
            return step(self._filled(module), key, *args, **kwargs)

        return call_through(filled, self.module, new_trace=False)
