"""Load some of a package's names when they are first used, to keep `import treemod` cheap."""

import importlib
from collections.abc import Mapping
from typing import Any


def load_on_use(namespace: dict[str, Any], files: Mapping[str, str]) -> None:
    """`namespace` is the package's globals, and `files` has the file within it for each name."""
    package = namespace["__name__"]

    def load(name: str) -> object:
        if name not in files:
            raise AttributeError(f"module {package!r} has no attribute {name!r}", name=name)
        file = importlib.import_module(f"{package}.{files[name]}")
        return namespace.setdefault(name, file if files[name] == name else getattr(file, name))

    namespace.update(__getattr__=load, __dir__=lambda: sorted({*namespace, *files}))
