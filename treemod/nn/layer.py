"""The base of layers whose settings `replace` checks as their constructor does."""

from collections.abc import Container, Mapping
from typing import Any, Self, TypeVar, cast

from treemod.checks.constructors import constructor_arguments
from treemod.checks.values import seal
from treemod.core.storage import Sealed, fields_of, flags_of, make, pack, storage, with_fields
from treemod.module import Module

M = TypeVar("M", bound=Module)
Settings = dict[str, object]


class Layer(Module):
    """A built-in layer, which stores each setting under the name of its constructor argument.

    The constructor is the only place that checks and normalizes settings. After a `replace`, the
    layer constructs a throwaway layer with the new settings, and copies what that one stored.
    """

    # Settings that are stored last, and only if they are not None. The class holds that default.
    # So a glob such as "**.axis_name" passes over the layers that make no use of one.
    _optional_settings = cast(tuple[str, ...], ())

    # Those that are stored. A subclass may have a field of such a name, for a purpose of its own.
    _options = cast(tuple[str, ...], ())

    def _store_optional(self, **settings: object) -> None:
        """Call this last in the constructor."""
        for name, value in _with_options(settings).items():
            setattr(self, name, value)

    def _option(self, name: str) -> Any:
        return getattr(self, name) if name in self._options else None

    def _after_replace(self, old: Module, names: frozenset[str]) -> Self:
        # A user's subclass may have any constructor, so the built-in one is asked.
        cls = next(base for base in type(self).__mro__ if base.__module__.startswith("treemod.nn."))
        theirs = fields_of(old).keys() & set(self._optional_settings) - set(self._options)
        before, settings = (
            {
                name: value
                for name, value in _stored_settings(each, cls).items()
                if name not in theirs
            }
            for each in (old, self)
        )
        # An optional setting may be a child, which is kept as it is.
        children = {
            name: fields_of(self)[name]
            for name in set(self._optional_settings) - theirs
            if name in storage(self)[1].layout.index
        }
        if names.isdisjoint(settings) and children.keys() <= set(self._options):
            return self
        if cls is not type(self) and not _are_normalized(cls, before):
            return self  # the subclass gives the settings a meaning of its own
        checked = _normalize(cls, self._as_arguments(settings, names))
        checked |= children
        optional = {name: checked.pop(name) for name in self._optional_settings if name in checked}
        layer = without(self, {*optional, "_options"}) if optional else self
        layer = with_values(layer, checked | _with_options(optional))
        return layer._with_matching_weights(old, names)

    def _as_arguments(self, settings: Settings, changed: frozenset[str]) -> Settings:
        """The constructor's arguments for these stored settings."""
        return settings

    def _with_matching_weights(self, old: Module, changed: frozenset[str]) -> Self:
        """This layer, with the weights that its new settings call for."""
        return self


def _with_options(settings: Settings) -> Settings:
    """The fields that store these optional settings."""
    given = {name: value for name, value in settings.items() if value is not None}
    return given | {"_options": tuple(given)} if given else {}


def with_values(module: M, values: Mapping[str, object]) -> M:
    """A module with these fields set, without the checks of `replace`."""
    cls = type(module)
    return with_fields(module, {name: seal(cls, name, value) for name, value in values.items()})


def without(module: M, names: Container[str]) -> M:
    """A module with these fields unset."""
    dynamic = storage(module)[1].layout.index
    fields = {k: Sealed(k in dynamic, v) for k, v in fields_of(module).items() if k not in names}
    return make(*pack(type(module), fields, flags_of(module)))


def _stored_settings(layer: Module, cls: type) -> Settings:
    """The stored settings that are arguments of `cls`."""
    statics = storage(layer)[1].layout.statics
    return {name: statics[name] for name in constructor_arguments(cls) if name in statics}


def _normalize(cls: type, arguments: Settings) -> Settings:
    """The settings that the constructor stores for these arguments."""
    stored = _stored_settings(cls(**arguments), cls)
    # A norm without weights stores None for `features_in`, but the layer may be gaining a weight.
    return arguments | {k: stored[k] for k in arguments if stored.get(k) is not None}


def _are_normalized(cls: type, settings: Settings) -> bool:
    """Whether the constructor could have stored these settings."""
    try:
        return _normalize(cls, settings) == settings
    except (TypeError, ValueError):
        return False
