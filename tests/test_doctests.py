"""Every public function and class has an example in its docstring, and the examples run."""

import doctest
import importlib
import inspect
import pkgutil
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import treemod as tm

PREDEFINED = {"jax": jax, "jnp": jnp, "np": np, "optax": optax, "tm": tm, "nn": tm.nn}
NAMES = [found.name for found in pkgutil.walk_packages(tm.__path__, "treemod.")]
MODULES = [tm, *map(importlib.import_module, NAMES)]
DOCTESTS = [
    test for module in MODULES for test in doctest.DocTestFinder().find(module) if test.examples
]


@pytest.mark.parametrize("test", DOCTESTS, ids=lambda test: test.name.removeprefix("treemod."))
def test_the_example_runs(test, tmp_path, monkeypatch):
    # In a real module, so that the classes of an example can be pickled.
    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.chdir(tmp_path)
    test.globs = vars(module)
    test.globs.update(PREDEFINED)
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    with jax.numpy_rank_promotion("allow"):  # as it is for readers
        results = runner.run(test, out=report.append)
    if results.failed:
        pytest.fail("".join(report), pytrace=False)


def test_every_public_function_and_class_has_an_example():
    missing = {
        f"{value.__module__}.{value.__qualname__}"
        for module in MODULES
        for name in getattr(module, "__all__", ())
        if inspect.isfunction(value := getattr(module, name)) or inspect.isclass(value)
        if value.__module__.startswith("treemod")  # treeo's names keep treeo's docstrings
        if ">>>" not in (value.__doc__ or "")
    }
    assert not missing, f"No example in {', '.join(sorted(missing))}"


def test_the_manual_shows_every_example_as_code():
    # Outside an `Examples:` section, even under `Example:`, Markdown reads `>>>` as a quotation.
    misplaced = [
        test.name for test in DOCTESTS if "Examples:\n" not in test.docstring.partition(">>>")[0]
    ]
    assert misplaced == []
