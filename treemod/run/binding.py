"""What `through`, `scan`, `vmap`, `capture` and `intervene` take, and what they return.

They take a module or a bound method, and return a bound method. So they nest.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

from treemod.checks.foreign_modules import wrapping_fix
from treemod.core.storage import Node
from treemod.core.wording import brief
from treemod.placement.meta import is_meta
from treemod.run.arguments import on_shapes
from treemod.run.inputs import Inputs, Method, resolve_method
from treemod.run.scope import current_scope


def unbound(caller: str, target: Any, method: Method) -> tuple[Node, Method]:
    """The module and the method that a module, or a method of one, stands for."""
    if isinstance(target, types.MethodType) and isinstance(target.__self__, Node):
        if method != "__call__":
            raise TypeError(f"`{caller}` was given both a method and `call_method`. Give one.")
        return target.__self__, target.__func__
    if not isinstance(target, Node):
        fix = wrapping_fix(
            target,
            "For a function that calls a module, give the module, and "
            "`call_method=lambda module, *args: ...`.",
        )
        raise TypeError(f"`{caller}` takes a module, not {brief(target)}. {fix}")
    resolve_method(target, method)
    return target, method


def bound(module: Node, run: Callable[[Any, Inputs], Any]) -> Callable[..., Any]:
    """`run` as a method of `module`. On a meta model it gives shapes, as a call does."""

    def call(module: Node, /, *args: Any, **kwargs: Any) -> Any:
        is_abstract = current_scope().call is None and is_meta(module, args, kwargs)
        f = functools.partial(on_shapes, run) if is_abstract else run
        return f(module, Inputs(*args, **kwargs))

    return types.MethodType(call, module)
