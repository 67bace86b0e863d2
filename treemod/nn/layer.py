"""The base of layers whose settings `replace` checks as their constructor does."""

from collections.abc import Mapping
from typing import Self, TypeVar

from treemod.checks.constructors import constructor_arguments
from treemod.checks.values import seal
from treemod.core.storage import storage, with_fields
from treemod.module import Module

M = TypeVar("M", bound=Module)
Settings = dict[str, object]


class Layer(Module):
    """A built-in layer, which stores each setting under the name of its constructor argument.

    The constructor is the only place that checks and normalizes settings. After a `replace`, the
    layer constructs a throwaway layer with the new settings, and copies what that one stored.
    """

    def _after_replace(self, old: Module, names: frozenset[str]) -> Self:
        # A user's subclass may have any constructor, so the built-in one is asked.
        cls = next(base for base in type(self).__mro__ if base.__module__.startswith("treemod.nn."))
        settings = _stored_settings(self, cls)
        if names.isdisjoint(settings):
            return self
        if cls is not type(self) and not _are_normalized(cls, _stored_settings(old, cls)):
            return self  # the subclass gives the settings a meaning of its own
        checked = _normalize(cls, self._as_arguments(settings, names))
        return with_values(self, checked)._with_matching_weights(old, names)

    def _as_arguments(self, settings: Settings, changed: frozenset[str]) -> Settings:
        """The constructor's arguments for these stored settings."""
        return settings

    def _with_matching_weights(self, old: Module, changed: frozenset[str]) -> Self:
        """This layer, with the weights that its new settings call for."""
        return self


def with_values(module: M, values: Mapping[str, object]) -> M:
    """A module with these fields set, without the checks of `replace`."""
    cls = type(module)
    return with_fields(module, {name: seal(cls, name, value) for name, value in values.items()})


def _stored_settings(layer: Module, cls: type) -> Settings:
    """The stored settings that are arguments of `cls`."""
    statics = storage(layer)[1].layout.statics
    return {name: statics[name] for name in constructor_arguments(cls) if name in statics}


def _normalize(cls: type, arguments: Settings) -> Settings:
    """The settings that the constructor stores for these arguments."""
    stored = _stored_settings(cls(**arguments), cls)
    # A norm without weights stores None for `features_in`, but the layer may be gaining a weight.
    return arguments | {name: stored[name] for name in arguments if stored[name] is not None}


def _are_normalized(cls: type, settings: Settings) -> bool:
    """Whether the constructor could have stored these settings."""
    try:
        return _normalize(cls, settings) == settings
    except (TypeError, ValueError):
        return False
