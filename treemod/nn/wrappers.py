"""Modules that change how another is stored or run: `Scan`, `Remat` and `Tied`."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from treemod.core.kinds import Log, State, is_kind
from treemod.core.paths import Role, join
from treemod.core.storage import Aliased, Stacked, flags_of, is_initialized, with_flags
from treemod.core.wording import brief
from treemod.core.wrappers import Stacking, Tying, drop_aliases, fill_aliases, tied_sites
from treemod.module import Module
from treemod.nn.checks import positive
from treemod.placement.autocast import CONTEXT
from treemod.placement.devices import META
from treemod.placement.dtypes import is_floating
from treemod.placement.holding import sharded_like
from treemod.placement.meta import through
from treemod.run.crossing import Crossing, call_child
from treemod.run.frames import describe, path_of
from treemod.run.inputs import Inputs
from treemod.run.lazy import pass_of
from treemod.run.stacking import stacked, stacked_init


def _wrapped(wrapper: Module, module: Any) -> Any:
    if not isinstance(module, Module):
        raise TypeError(
            f"{type(wrapper).__name__} wraps a module, not {brief(module)}. "
            "For a function, use `tm.nn.Lambda(f)`."
        )
    return module


class Scan(Module, Stacking):
    """`n` copies of a block, called in turn, but stacked and traced once.

    Each leaf of `block` gains a leading axis, and `init` gives each copy its own weights. (Arrays
    that the block already has are repeated.) The block's output must be like its first input; any
    further arguments go to every copy.

    Args:
        block: The module to repeat.
        n: The number of copies.
        unroll: How many copies to run in each step of the loop, as in `jax.lax.scan`.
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

    def rng_init(self) -> None:
        if not is_initialized(self.block):
            self.block = stacked_init(self, self.block, self.n, None)

    def __call__(self, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        if pass_of(self) and self.initializing() and not is_initialized(self.block):
            self.block = stacked_init(self, self.block, self.n, Inputs(x, *args, **kwargs))
        crossing = Crossing(self, "block", self.n)
        keys = None if crossing.key is None else jax.random.split(crossing.key, self.n)

        def step(x: Any, layer: tuple[Any, Any]) -> tuple[Any, Any]:
            y, cargo = crossing.call(*layer, x, *args, **kwargs)
            return self._as_next_input(x, y), cargo

        x, cargo = jax.lax.scan(step, x, (self.block, keys), self.n, unroll=self.unroll)
        crossing.finish(cargo)
        return x

    def _as_next_input(self, x: Any, y: Any) -> Any:
        shapes = [jax.tree.map(jnp.shape, tree) for tree in (x, y)]
        if jax.tree.structure(x) != jax.tree.structure(y) or shapes[0] != shapes[1]:
            raise self._mismatch(x, y, "Put a layer that changes the shape before the Scan.")
        return jax.tree.map(self._carried, x, y)

    def _carried(self, x: Any, y: Any) -> Any:
        before, after = jax.typeof(x), jax.typeof(y)
        if before.dtype != after.dtype and not (before.weak_type or after.weak_type):
            # Autocast may change the dtype on the way, and `init` runs with it turned off.
            casts = CONTEXT.value is not None or self.block.use_mixed_precision or pass_of(self)
            if not (casts and is_floating(x) and is_floating(y)):
                raise self._mismatch(x, y, f"Cast the input to {after.dtype} first.")
            y = y.astype(before.dtype)
        return sharded_like(y, x)

    def _mismatch(self, x: Any, y: Any, fix: str) -> ValueError:
        return ValueError(
            f"{describe(self)} feeds each copy's output to the next, but its block turned "
            f"{brief(x)} into {brief(y)}. {fix}"
        )


class Remat(Module):
    """Recomputes a module's activations in the backward pass, to save memory.

    Args:
        module: The module to wrap.
        policy: What may be saved after all, as in `jax.checkpoint`.
        prevent_cse: As in `jax.checkpoint`. Inside `Scan` it can be False.
    """

    module: Any
    policy: Callable[..., bool] | None = None
    prevent_cse: bool = True

    def __post_init__(self) -> None:
        _wrapped(self, self.module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        crossing = Crossing(self, "module")

        def checkpointed(f: Callable[..., Any], *arrays: Any) -> Any:
            return jax.checkpoint(f, policy=self.policy, prevent_cse=self.prevent_cse)(*arrays)

        def run(module: Any, key: Any, inputs: Inputs) -> Any:
            return crossing.call(module, key, *inputs.args, **inputs.kwargs)

        output, cargo = through(
            checkpointed, run, self.module, crossing.key, Inputs(*args, **kwargs)
        )
        crossing.finish(cargo)
        return output


class Tied(Module, Tying):
    """Shares weights within a module: each tied leaf is stored, counted and trained once.

    It is frozen when its source is. If surgery moves a tied leaf, as wrapping its layer in `LoRA`
    does, make a new `Tied` of `model.module` with the new paths.

    Args:
        module: The module to wrap. It holds `Nothing` at each alias.
        ties: `{alias: source}`, as paths within `module`. Both must have the same shape.
    """

    module: Any
    ties: Mapping[str, str]

    def __post_init__(self) -> None:
        _wrapped(self, self.module)
        if not isinstance(self.ties, Mapping):
            raise TypeError(f"`ties` is a dict of {{alias: source}} paths, not {brief(self.ties)}.")
        self.ties = dict(self.ties)
        for alias, source in tied_sites(self.module, self.ties):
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
        if pass_of(self):  # `init` may have just made both sides of a tie
            return fill_aliases(drop_aliases(self.module, self.ties), self.ties)
        if self.initialized:
            for alias, source in tied_sites(self.module, self.ties):
                if alias.role is Role.LEAF:
                    raise ValueError(
                        f"{describe(self)} was given a value for {alias.path!r}, which is tied to "
                        f"{source.path!r} and would be ignored. Set {source.path!r} instead."
                    )
        return fill_aliases(self.module, self.ties)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module, path = self.resolved(), join(path_of(self), "module")
        output, after = call_child(module, path, self.applying, args, kwargs)
        changed = map(operator.is_not, jax.tree.leaves(module), jax.tree.leaves(after))
        if not pass_of(self) and any(changed):
            self.module = drop_aliases(after, self.ties)
        return output
