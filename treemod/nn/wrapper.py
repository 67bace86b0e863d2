"""The base class of wrappers that stand in the place of one layer."""

import types
from typing import Any, ClassVar

from treemod.core.storage import fields_of
from treemod.module import Module
from treemod.run.call import has_forward, passing_on


class Wrapper(Module):
    """Passes on the `tm.forward` methods of the layer that it holds, such as `Embed.attend`."""

    _wraps: ClassVar[str]  # the field that holds the layer

    def __getattr__(self, name: str) -> Any:
        layer = None if name.startswith("_") else fields_of(self).get(self._wraps)
        if isinstance(layer, Module) and has_forward(layer, name):
            return types.MethodType(passing_on(name), self)
        return self.__getattribute__(name)  # which raises

    def _run(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call this method of the layer, changed in the way that the wrapper is for."""
        raise NotImplementedError
