"""Read a user's annotations and signatures, which may name things that are not defined yet.

Python 3.14 evaluates annotations when they are read, and by default raises for such a name.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

if sys.version_info >= (3, 14):
    from annotationlib import Format, get_annotations

    def read_annotations(cls: type) -> dict[str, Any]:
        try:
            return get_annotations(cls)
        except Exception:  # text, since a `ForwardRef` holds its globals and does not pickle
            return get_annotations(cls, format=Format.STRING)

    def read_signature(function: Callable[..., Any]) -> inspect.Signature:
        return inspect.signature(function, annotation_format=Format.FORWARDREF)

else:
    read_annotations: Callable[[type], dict[str, Any]] = inspect.get_annotations
    read_signature: Callable[[Callable[..., Any]], inspect.Signature] = inspect.signature
