"""The base class of wrappers that stand in the place of one layer."""

import inspect
import types
from typing import Any, ClassVar

from treemod.core.storage import fields_of, storage
from treemod.define.classes import constructor_arguments
from treemod.module import Module
from treemod.nn.layer import Layer
from treemod.run.call import has_forward, passing_on


class Wrapper(Module):
    """Passes on its layer's settings, and its `tm.forward` methods, such as `Embed.attend`."""

    _wraps: ClassVar[str]  # the field that holds the layer

    def __getattr__(self, name: str) -> Any:
        # Inner wrappers are not asked, since `Tied` passes on edits such as `with_cache` too.
        layer: Any = None if name.startswith("_") else self
        while isinstance(layer, Wrapper) and (layer is self or not hasattr(type(layer), name)):
            layer = fields_of(layer).get(layer._wraps)
            if isinstance(layer, Layer | Wrapper) and name in constructor_arguments(type(layer)):
                statics = storage(layer)[1].layout.statics
                if name in statics:
                    return statics[name]
        if isinstance(layer, Module) and has_forward(layer, name):
            return types.MethodType(passing_on(name), self)
        if isinstance(layer, Module) and inspect.isfunction(getattr(type(layer), name, None)):
            raise AttributeError(
                f"{type(self).__name__} passes on only `tm.forward` methods, and "
                f"`{type(layer).__name__}.{name}` is not one. If it computes with the weights, "
                f"decorate it with `@tm.forward`. Otherwise call it on `.{self._wraps}`."
            )
        return self.__getattribute__(name)  # which raises

    def _run(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call this method of the layer, changed in the way that the wrapper is for."""
        raise NotImplementedError


def unwrapped(layer: Any) -> Any:
    """The layer beneath any number of wrappers, to read its class and its settings from."""
    while isinstance(layer, Wrapper):
        layer = fields_of(layer).get(layer._wraps)
    return layer
