"""Modules that change how another is stored or run: `Scan`, `Remat` and `Tied`."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from treemod.core.kinds import Log, State, is_kind
from treemod.core.paths import Role, join
from treemod.core.storage import is_initialized
from treemod.core.wording import brief
from treemod.core.wrappers import Stacking, Tying, drop_aliases, fill_aliases, tied_sites
from treemod.module import Module
from treemod.nn.checks import positive
from treemod.placement.autocast import CONTEXT
from treemod.placement.dtypes import cast, is_floating
from treemod.placement.meta import through
from treemod.run.crossing import Crossing, call_child
from treemod.run.frames import describe, path_of
from treemod.run.inputs import Inputs
from treemod.run.lazy import pass_of
from treemod.run.stacking import stacked_init


def _wrapped(wrapper: Module, module: Any) -> Any:
    if not isinstance(module, Module):
        raise TypeError(
            f"{type(wrapper).__name__} wraps a module, not {brief(module)}. "
            "For a function, use `tm.nn.Lambda(f)`."
        )
    return module


class Scan(Module, Stacking):
    """`length` copies of a block, called in turn, but stacked and traced once.

    Each leaf of `block` gains a leading axis, and `init` gives each copy its own weights. (Arrays
    that the block already has are repeated.) The block's output must be like its first input; any
    further arguments go to every copy.

    Args:
        block: The module to repeat.
        length: The number of copies.
        unroll: How many copies to run in each step of the loop, as in `jax.lax.scan`.
    """

    def __init__(
        self,
        block: Module,
        length: int,
        *,
        unroll: int | bool = 1,
        name: str | None = None,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(name=name, device=device, dtype=dtype)
        self.length = positive(self, "length", length)
        self.unroll = unroll
        self.block = jax.tree.map(self._repeated, _wrapped(self, block))

    def _repeated(self, leaf: Any) -> Any:
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return jax.ShapeDtypeStruct((self.length, *leaf.shape), leaf.dtype)
        if jnp.issubdtype(jnp.result_type(leaf), jax.dtypes.prng_key):
            # Repeated, a key would give every copy the same dropout mask.
            return jax.random.split(leaf.ravel()[0], (self.length, *leaf.shape))
        return jnp.broadcast_to(leaf, (self.length, *jnp.shape(leaf)))

    def rng_init(self) -> None:
        if not is_initialized(self.block):
            self.block = stacked_init(self, self.block, self.length, None)

    def __call__(self, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        if pass_of(self) and self.initializing() and not is_initialized(self.block):
            self.block = stacked_init(self, self.block, self.length, Inputs(x, *args, **kwargs))
        crossing = Crossing(self, "block", self.length)
        keys = None if crossing.key is None else jax.random.split(crossing.key, self.length)

        def step(x: Any, layer: tuple[Any, Any]) -> tuple[Any, Any]:
            y, cargo = crossing.call(*layer, x, *args, **kwargs)
            return self._as_next_input(x, y), cargo

        x, cargo = jax.lax.scan(step, x, (self.block, keys), self.length, unroll=self.unroll)
        crossing.finish(cargo)
        return x

    def _as_next_input(self, x: Any, y: Any) -> Any:
        if jax.tree.structure(x) == jax.tree.structure(y):
            if CONTEXT.value is not None:  # autocast may have changed the dtype on the way
                y = jax.tree.map(lambda a, b: cast(b, a.dtype) if is_floating(a) else b, x, y)
            if jax.tree.map(jnp.shape, x) == jax.tree.map(jnp.shape, y):
                return y
        raise ValueError(
            f"{describe(self)} feeds each copy's output to the next, but its block turned "
            f"{brief(x)} into {brief(y)}. Put a layer that changes the shape before the Scan."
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

    def resolved(self) -> Any:
        """The wrapped module with every alias filled in, for calling its other methods."""
        if not pass_of(self) and self.initialized:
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
        if self.applying and not pass_of(self):
            self.module = drop_aliases(after, self.ties)
        return output
