"""The base classes of layers, which keep a layer's settings and weights in agreement.

`Layer` checks the settings that `replace` changes. `Weighted` also makes weights once it knows the
width of its input, and adds or removes them when a setting changes.
"""

import enum
import functools
from collections.abc import Callable, Container, Mapping
from typing import Any, Final, NamedTuple, Self, TypeVar, cast

import jax

from treemod import initializers
from treemod.core import MISSING
from treemod.core.arrays import is_array
from treemod.core.fields import schema_of
from treemod.core.kinds import Initializer
from treemod.core.spec import Stage
from treemod.core.storage import (
    Draft,
    Sealed,
    fields_of,
    flags_of,
    make,
    pack,
    storage,
    with_fields,
)
from treemod.core.wording import brief
from treemod.define.classes import constructor_arguments
from treemod.define.values import seal
from treemod.init.run import create_fields
from treemod.module import Module
from treemod.nn.arithmetic import full_beside, read_operand
from treemod.nn.checks import check_width, checked_weight, positive
from treemod.run.attributes import write
from treemod.run.runs import run_for

M = TypeVar("M", bound=Module)
W = TypeVar("W", bound="Weighted")
Settings = dict[str, object]
Init = Callable[..., Any]
Shapes = dict[str, tuple[int, ...]]


class Layer(Module):
    """A module that stores each setting under the name of its constructor argument.

    The constructor is the only place that checks and normalizes settings. After a `replace`, the
    layer constructs a throwaway layer with the new settings, and copies what that one stored.
    """

    # A class that only holds what several layers share says so in its own body.
    _is_base = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # A subclass of the layer may add anything, so only the layer itself gets this default.
        if cls is _layer_class(cls) and "_init_adds_layers" not in vars(cls):
            cls._init_adds_layers = False

    def _after_replace(self, old: Module, names: frozenset[str]) -> Self:
        cls = _layer_class(type(self))
        before, settings = _stored_settings(old, cls), _stored_settings(self, cls)
        if names.isdisjoint(settings):
            return self
        if cls is not type(self) and not _are_normalized(cls, before):
            return self  # the subclass gives the settings a meaning of its own
        checked = _normalize(cls, self._as_arguments(settings, names))
        return with_values(self, checked)._with_matching_weights(old, names)

    def _as_arguments(self, settings: Settings, changed: frozenset[str]) -> Settings:
        """The constructor's arguments for these stored settings."""
        return settings

    def _with_matching_weights(self, old: Module, changed: frozenset[str]) -> Self:
        """This layer, with the weights that its new settings call for."""
        return self


def _layer_class(cls: type) -> type:
    """The class whose constructor checks the settings: the one that derives directly from a base.

    A subclass of that one may have any constructor, so it cannot be called with the settings.
    """
    bases = {each for each in cls.__mro__ if vars(each).get("_is_base")}
    layers = (each for each in cls.__mro__ if each not in bases and bases & set(each.__bases__))
    return next(layers, cls)


def assign_options_once(layer: Module, name: str, value: Any) -> None:
    """The `__setattr__` of a layer with options, which are declared as `name = None` in its class.

    A subclass that uses such a name for a value of its own would turn the option on by accident.
    """
    cls = type(layer)
    if name in _options_of(cls) and _is_taken(layer, name):
        raise TypeError(
            f"{cls.__name__} has its own {name!r}, which is an option of its base class. To set "
            f"the option, write `super().__init__(..., {name}=...)`. Otherwise rename yours."
        )
    write(layer, name, value)


def _is_taken(layer: Module, name: str) -> bool:
    """Whether an assignment to an option is the subclass's, or would hide the subclass's value."""
    spec = storage(layer)[1]
    if type(spec) is Draft:
        return name in spec.fields or getattr(type(layer), name) is not None
    # A child that the option was given may be updated. Outside `init`, `write` has its own error.
    return run_for(layer).creates and not isinstance(getattr(layer, name), Module)


@functools.lru_cache(maxsize=256)
def _options_of(cls: type) -> frozenset[str]:
    base = _layer_class(cls)
    names = (name for name in dir(base) if name[0] != "_" and getattr(base, name) is None)
    return frozenset(names) - schema_of(base).entries.keys()


def with_values(module: M, values: Mapping[str, object]) -> M:
    """A module with these fields set, without the checks of `replace`."""
    cls = type(module)
    return with_fields(module, {name: seal(cls, name, value) for name, value in values.items()})


def _without(module: M, names: Container[str]) -> M:
    """A module with these fields unset."""
    return _with_only(module, [name for name in fields_of(module) if name not in names])


def _with_only(module: M, names: list[str]) -> M:
    """A module with just these of its fields, in this order."""
    dynamic, values = storage(module)[1].layout.index, fields_of(module)
    fields = {name: Sealed(name in dynamic, values[name]) for name in names}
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


class _Missing(enum.Enum):
    ABSENT = enum.auto()


# The initializer of a weight that the layer does not have. It is not None, so that
# `kernel_init=None` is an error instead of dropping the kernel.
ABSENT: Final = _Missing.ABSENT


class _OptionalWeight(NamedTuple):
    """A weight that a setting turns on, its default initializer, and the value that this gives."""

    name: str
    init: Init
    value: float

    def differs_from(self, init: object) -> bool:
        in_jax = jax.nn.initializers.ones if self.value else jax.nn.initializers.zeros
        return callable(init) and init not in (self.init, in_jax)


_OPTIONAL = {
    "use_scale": _OptionalWeight("scale", initializers.ones, 1),
    "use_bias": _OptionalWeight("bias", initializers.zeros, 0),
}


class Weighted(Layer):
    """Makes its weights once the input's width is known, from `features_in` or the first call.

    Until then, `_inits` holds the initializer of each weight, by name.
    """

    _is_base = True

    # The weights that are turned off, and were given an initializer other than their default. The
    # function is not kept, since it would stay in the treedef and in pickles. Stored only if any.
    _lost_inits = cast(tuple[str, ...], ())

    def _shapes(self, features_in: int) -> Shapes:
        """The shape of every weight that the layer can have."""
        raise NotImplementedError

    def _declare(self, features_in: int | None, **inits: Init | _Missing) -> None:
        """Give each weight its initializer. One that is ABSENT or turned off is set to None.

        The constructor calls this once it has stored the settings that `_shapes` reads.
        """
        off = [
            weight
            for setting, weight in _OPTIONAL.items()
            if weight.name in inits and not fields_of(self).get(setting, True)
        ]
        lost = tuple(weight.name for weight in off if weight.differs_from(inits[weight.name]))
        inits |= {weight.name: ABSENT for weight in off}
        for name, init in inits.items():
            if init is ABSENT:
                setattr(self, name, None)
            elif not callable(init):
                raise TypeError(
                    f"{type(self).__name__} needs a function of `(key, shape, dtype)` to draw "
                    f"its {name}, such as `tm.initializers.zeros`, not {brief(init)}."
                )
        self.features_in: int | None = None
        self._inits: tuple[tuple[str, Init], ...] = tuple(
            (name, init) for name, init in inits.items() if init is not ABSENT
        )
        if features_in is not None:
            features_in = positive(self, "features_in", features_in)
            if self._inits:
                self._build(features_in)
        if lost:
            self._lost_inits = lost

    def _build(self, features_in: int) -> None:
        inits, shapes = self._inits, self._shapes(features_in)
        self.features_in = features_in
        self._inits = ()  # so that two builds of a model share one compilation
        for name, init in inits:
            setattr(self, name, Initializer(init, shapes[name]))

    def _weights(self, x: jax.Array, axis: int = -1) -> list[Any]:
        """The weights for this input, in the order of `_shapes`, and in the dtype of autocast."""
        if self._inits:
            create_fields(self, lambda: self._build(x.shape[axis]))
        if (width := self.features_in) is not None:
            check_width(self, x, width, axis)
        weights = []
        for name, shape in self._shapes(x.shape[axis]).items():
            weight = read_operand(self, name)
            weights.append(None if weight is None else checked_weight(self, name, weight, shape, x))
        return weights

    def _with_matching_weights(self, old: Module, changed: frozenset[str]) -> Self:
        """Arrays are never resized: if one no longer fits, `_weights` refuses the next call."""
        if "_inits" not in fields_of(self):  # a subclass that makes its own weights
            return self
        layer = self
        for setting, weight in _OPTIONAL.items():
            if weight.name in changed:
                if fields_of(self).get(weight.name) is not None:
                    layer = _with_lost_inits(layer, set(layer._lost_inits) - {weight.name})
            elif setting in changed and weight.name in _weight_names(self):
                switch = _turn_on if getattr(self, setting) else _turn_off
                layer = switch(layer, weight)
        return _declare_again(layer, cast(Weighted, old))


def _weight_names(layer: Weighted) -> list[str]:
    """The names of all the fields that may hold arrays, in order."""
    return list(schema_of(type(layer)).kinds)


def _with_lost_inits(layer: W, names: set[str]) -> W:
    lost = tuple(weight.name for weight in _OPTIONAL.values() if weight.name in names)
    layer = _without(layer, ["_lost_inits"])
    if not lost:
        return layer
    # The order of fields is part of the treedef, so this one goes where the constructor puts it.
    order = list(fields_of(layer))
    order.insert(order.index("_inits") + 1, "_lost_inits")
    return _with_only(with_values(layer, {"_lost_inits": lost}), order)


def _turn_off(layer: W, weight: _OptionalWeight) -> W:
    pending = fields_of(layer).get(weight.name)
    init = pending.f if isinstance(pending, Initializer) else dict(layer._inits).get(weight.name)
    if weight.differs_from(init):
        layer = _with_lost_inits(layer, {*layer._lost_inits, weight.name})
    inits = tuple((name, init) for name, init in layer._inits if name != weight.name)
    return with_values(layer, {weight.name: None, "_inits": inits})


def _turn_on(layer: W, weight: _OptionalWeight) -> W:
    """Add a weight that the layer went without, at its default value, which changes no output."""
    fields, flags = fields_of(layer), flags_of(layer)
    if fields.get(weight.name, MISSING) is not None:
        return layer
    if (name := weight.name) in layer._lost_inits:
        raise ValueError(
            f"Cannot give this {type(layer).__name__} a {name}: it was constructed with a "
            f"`{name}_init`, which a layer without a {name} does not keep. Give the weight too, as "
            f"in `layer.replace(use_{name}=True, {name}=tm.Initializer({name}_init, shape))`, and "
            "call `init`."
        )
    if layer.features_in is None and flags.stage is Stage.READY:
        raise ValueError(
            f"Cannot give this {type(layer).__name__} a {weight.name}: it was initialized without "
            "weights, so it does not know its width. Replace `features_in` too, or construct a "
            "new layer."
        )
    if layer._inits or layer.features_in is None:
        inits = dict(layer._inits) | {weight.name: weight.init}
        ordered = tuple((name, inits[name]) for name in _weight_names(layer) if name in inits)
        return with_values(_without(layer, [weight.name]), {"_inits": ordered})
    shapes = layer._shapes(layer.features_in)
    name = next((name for name in shapes if is_array(fields.get(name))), None)
    if name is None:
        return with_values(layer, {weight.name: Initializer(weight.init, shapes[weight.name])})
    other = fields[name]
    stack = other.shape[: -len(shapes[name])]  # inside Scan, every leaf has a leading axis
    dtype = other.dtype if flags.dtype is None else flags.dtype
    array = full_beside(other, stack + shapes[weight.name], weight.value, dtype)
    return with_values(layer, {weight.name: array})


def _declare_again(layer: W, old: Weighted) -> W:
    """Give the weights that `init` has yet to make their shapes, or none if the width is open."""
    fields, width = fields_of(layer), layer.features_in
    before = {} if old.features_in is None else old._shapes(old.features_in)
    pending = {name: Initializer(init) for name, init in layer._inits} | {
        name: value
        for name, shape in before.items()
        if isinstance(value := fields.get(name), Initializer) and value.shape == shape
    }
    if width is None:
        inits = tuple((name, initializer.f) for name, initializer in pending.items())
        return with_values(_without(layer, pending), {"_inits": inits})
    shapes = layer._shapes(width)
    shaped = {name: Initializer(each.f, shapes[name], each.dtype) for name, each in pending.items()}
    return with_values(layer, {**shaped, "_inits": ()})
