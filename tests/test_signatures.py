"""`help()` shows each type by the name that the source gives it, not spelt out as a long union."""

import inspect

import pytest

from tests.test_public_api import EXPORTED, members


@pytest.mark.parametrize("name", EXPORTED)
def test_signatures_are_readable(name):
    """If this fails, add `from __future__ import annotations` to the file that defines it."""
    value = EXPORTED[name]
    functions = [value]
    if inspect.isclass(value):
        functions = [value.__init__, *(getattr(value, member) for member in members(value))]
    for f in functions:
        if not (inspect.isfunction(f) or inspect.ismethod(f)):
            continue
        signature = inspect.signature(f)
        types = [each.annotation for each in signature.parameters.values()]
        types.append(signature.return_annotation)
        assert max(len(inspect.formatannotation(each)) for each in types) <= 80, f
        assert len(str(signature)) <= 120 + 40 * len(types), f
