"""Recognize the modules of other libraries, and find the NNX state that a call would change.

No library is imported here: if it has not been, no value is one of its objects.
"""

import sys

from treemod.checks.hidden_modules import hidden
from treemod.core.storage import Node, fields_of

# Each library's package, and those of its classes that `tm.nn.Foreign` wraps.
_LIBRARIES = {
    "flax.linen": ["Module"],
    "flax.nnx": ["Module"],
    "equinox": ["Module"],
    "haiku": ["Transformed", "TransformedWithState"],
}

USE_FOREIGN = "Store `tm.nn.Foreign(module)` instead, in a field with no declaration."


def library_of(value: object) -> str | None:
    """The package of which a value is a module."""
    for package, names in _LIBRARIES.items():
        library = sys.modules.get(package)
        if library and isinstance(value, tuple(getattr(library, name) for name in names)):
            return package
    return None


def wrapping_fix(value: object, otherwise: str) -> str:
    """What to do about a value that stands where a treemod module is needed."""
    if (library := library_of(value)) is None:
        return otherwise
    return f"It is a module of {library}: wrap it in `tm.nn.Foreign` first."


def unbound_linen_note(module: Node) -> str:
    """For an error in a module's call: a field of its own that could not have been called."""
    for name, value in fields_of(module).items():
        if library_of(value) == "flax.linen" and value.scope is None:
            return f" Its field {name!r} is a Linen module: to call it, use `tm.nn.Foreign`."
    return ""


def nnx_state(value: object) -> list[str]:
    """The paths of the NNX variables that a value holds or refers to, other than its weights."""
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return []
    return [
        ".".join(map(str, path)) or type(part).__name__
        for graph in hidden(value, (nnx.Pytree, nnx.Variable, Node))
        if not isinstance(graph, Node)
        for path, part in nnx.iter_graph(graph)
        if isinstance(part, nnx.Variable) and not isinstance(part, nnx.Param)
    ]
