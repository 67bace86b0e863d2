"""Read what `record.py` wrote, and compare with it."""

import functools
import json
import pickle
import sys
from pathlib import Path

import jax
import numpy as np

from tests.trees import values

FIXTURES = Path(__file__).parent / "fixtures"
PICKLES = FIXTURES / "pickles.pickle"
# Code that cloudpickle has copied loads only on the version of Python that wrote it.
CLOUDPICKLES = FIXTURES / "cloudpickles_{}_{}.pickle".format(*sys.version_info)
CHECKPOINT = FIXTURES / "training.safetensors"
CACHES = FIXTURES / "caches.safetensors"
VALUES = FIXTURES / "values.json"

SECOND = FIXTURES / "second"
SECOND_PICKLES = SECOND / "pickles.pickle"
SECOND_NAMES = SECOND / "names.pickle"
SECOND_OPTIONS = SECOND / "options.pickle"
SECOND_VALUES = SECOND / "values.json"

DECODING = FIXTURES / "decoding"


def second_checkpoint(name):
    return SECOND / f"{name}.safetensors"


def unpickle(name, path=PICKLES):
    return pickle.loads(pickle.loads(path.read_bytes())[name])


def as_lists(tree):
    """`{path: [dtype, values]}` for a nest of dicts, lists and arrays."""
    lists = {}
    for keys, leaf in jax.tree.leaves_with_path(tree):
        array = values(leaf)
        if np.iscomplexobj(array):
            array = np.stack([array.real, array.imag], axis=-1)
        if jax.dtypes.issubdtype(array.dtype, np.floating):
            # The shortest decimals that give the same float32.
            array = array.astype(np.float32).astype(str).astype(float)
        path = jax.tree_util.keystr(keys, simple=True, separator="/")
        lists[path] = [str(leaf.dtype), array.tolist()]
    return lists


@functools.cache
def groups(file):
    return json.loads(file.read_text())


def assert_as_released(group, tree, tolerance=1e-6, *, file=VALUES, may_widen=(), may_grow=False):
    """The same paths, dtypes and shapes. Keys and integers are equal, and floats are close.

    A 16-bit leaf may now be float32 if its path starts with one of `may_widen`. With `may_grow`,
    the tree may have leaves that the release lacked.
    """
    now, released = as_lists(tree), groups(file)[group]
    assert now.keys() >= released.keys() if may_grow else now.keys() == released.keys()
    for path, (dtype, numbers) in released.items():
        widens = dtype in ("bfloat16", "float16") and path.startswith(may_widen)
        assert now[path][0] in ((dtype, "float32") if widens else (dtype,)), path
        allowed = tolerance if "float" in dtype or "complex" in dtype else 0
        np.testing.assert_allclose(
            now[path][1], numbers, rtol=allowed, atol=allowed, err_msg=path, strict=True
        )
