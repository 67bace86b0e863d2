"""Share weights within a module."""

import types
from collections.abc import Mapping
from typing import Any, Self

import jax

from treemod.core.kinds import Log, State, is_kind
from treemod.core.paths import Role, walk
from treemod.core.storage import Aliased, fields_of
from treemod.core.wording import brief
from treemod.edit.leaves import drop_aliases, fill_aliases, followed_ties, tied_sites
from treemod.module import Module
from treemod.nn.checks import wrapped_module
from treemod.nn.layer import with_values
from treemod.nn.wrapper import Wrapper
from treemod.run.arguments import Inputs
from treemod.run.call import passing_on
from treemod.run.runs import edited, is_dry_run
from treemod.run.scope import describe
from treemod.transforms.through import Effects, InnerCall, call_through


class Tied(Wrapper):
    """Shares weights within a module: each tied leaf is stored, counted and trained once.

    A tied leaf is frozen when its source is. Layers that are tied whole share all but their state
    and logs: each keeps its own keys, statistics and cache. The wrapped module's methods can be
    called on the `Tied`, or be named in `call_method`. One that edits it gives a `Tied`.

    A tie follows its leaves when surgery wraps or unwraps their layers, as `LoRA` does. After any
    other move, make a new `Tied` of `model.module` with the new paths.

    `at` passes over an alias. To share a key or statistics too, store one layer and call it twice.
    An output head that shares an embedding needs no tie: use `Embed.attend`.

    Args:
        module: The module to wrap. It holds `Nothing` at each alias.
        ties: `{alias: source}`, as paths within `module`, of two leaves of one shape or of two
            layers.

    Examples:
        >>> pair = tm.nn.Sequential(tm.nn.Linear(4), tm.nn.Linear(4), device="meta")
        >>> list(tm.nn.Tied(pair, {"1.kernel": "0.kernel"}).init(0, np.ones(4)).state_dict())
        ['module.0.kernel', 'module.0.bias', 'module.1.bias']
        >>> list(tm.nn.Tied(pair, {"1": "0"}).init(0, np.ones(4)).state_dict())
        ['module.0.kernel', 'module.0.bias']
    """

    _init_adds_layers = False
    _wraps = "module"

    module: Any
    ties: Mapping[str, str]

    def __post_init__(self) -> None:
        wrapped_module(self, self.module)
        if not isinstance(self.ties, Mapping):
            raise TypeError(f"`ties` is a dict of {{alias: source}} paths, not {brief(self.ties)}.")
        self.ties = dict(self.ties)
        for alias, source in tied_sites(walk(self.module), self.ties):
            if source.source_in(self.ties) is not None:
                raise ValueError(
                    f"Cannot tie {alias.path!r} to {source.path!r}, which is an alias itself. Tie "
                    "each alias to the one leaf that is stored."
                )
            if is_kind(alias.kind, (State, Log)) or is_kind(source.kind, (State, Log)):
                raise ValueError(
                    f"Cannot tie {alias.path!r} to {source.path!r}: two updates of one piece of "
                    "state would conflict. Store the layer once, and call it twice. If it has a "
                    "cache, tie the two layers instead: each needs its own."
                )
        self.module = drop_aliases(self.module, self.ties)

    @staticmethod
    def __treemod_fields__(settings: Mapping[str, Any], /) -> Mapping[str, Aliased]:
        return {"module": Aliased(settings["ties"])}

    def _after_replace(self, old: Module, names: frozenset[str]) -> Self:
        if "module" not in names or "ties" in names:
            return self
        ties = followed_ties(self.ties, fields_of(old)["module"], self.module)
        return self if ties == dict(self.ties) else with_values(self, {"ties": ties})

    def resolved(self) -> Any:
        """The wrapped module with every alias filled in."""
        return edited(self.module, self._filled(self.module))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run("__call__", *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        module = None if name.startswith("_") else fields_of(self).get("module")
        if isinstance(getattr(module, name, None), types.MethodType):
            return types.MethodType(passing_on(name), self)
        return super().__getattr__(name)

    def _run(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        def filled(step: InnerCall, module: Module, key: jax.Array | None) -> tuple[Any, Effects]:
            return step(self._filled(module), key, Inputs(*args, **kwargs))

        output = call_through(filled, self.module, method, new_trace=False)
        is_edit = method != "__call__" and type(output) is type(self.module)
        return self._tie_again(output, method) if is_edit else output

    def _tie_again(self, module: Module, method: str) -> Self:
        """The result of an edit such as `with_cache`, tied again."""
        for alias, source in tied_sites(walk(module), self.ties):
            if alias.value is not source.value and not alias.is_waiting:
                raise ValueError(
                    f"`{method}` gave {alias.path!r} a value of its own, but {describe(self)} ties "
                    f"it to {source.path!r}. Edit the stored weights alone: "
                    f"`tied.replace(module=tied.module.{method}(...))`."
                )
        return with_values(self, {"module": drop_aliases(module, self.ties)})

    def _filled(self, module: Module) -> Module:
        try:
            pairs = tied_sites(walk(module), self.ties)
        except ValueError as error:
            error.add_note(
                "If surgery has changed a tied layer, make a new `Tied` of `model.module`. To "
                "change one layer and not those tied to it, edit `model.resolved()`."
            )
            raise
        for alias, source in pairs:
            if alias.role is Role.LEAF and self.initialized and not is_dry_run(self):
                raise ValueError(
                    f"{describe(self)} was given a value for {alias.path!r}, which is tied to "
                    f"{source.path!r} and would be ignored. Set {source.path!r} instead."
                )
        return fill_aliases(module, self.ties)
