"""How costs grow from 1,000 to 10,000 modules."""

import gc
import pathlib
import tempfile
import tracemalloc

import treemod as tm
from tests.benchmarks import towers
from tests.benchmarks.measure import race
from tests.benchmarks.report import Result

SMALL = "1,000 modules"


def operations(modules, file):
    x = towers.inputs()
    fresh = towers.Tower(modules // 5)
    model = fresh.init(0, x)
    tm.save(model, file)
    return {
        "construction": lambda: towers.Tower(modules // 5),
        "init": lambda: fresh.init(0, x),
        "eval": model.eval,
        "filter with merge": lambda: model.filter("**.kernel").merge(model.filter("**.bias")),
        "at": lambda: model.at["blocks.*.a"].apply(lambda layer: layer.freeze()),
        "tabulate": lambda: model.tabulate(x, fold=False),
        "save": lambda: tm.save(model, file),
        "load": lambda: tm.load(model, file),
    }


def peak_megabytes(f):
    """Of Python's and NumPy's allocations. JAX's own buffers are the weights, and not counted."""
    gc.collect()
    tracemalloc.start()
    f()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def run():
    with tempfile.TemporaryDirectory() as folder:
        small, large = (operations(n, pathlib.Path(folder, str(n))) for n in (1_000, 10_000))
        for name in small:
            sizes = {"treemod": large[name], SMALL: small[name]}
            yield Result(f"{name} on 10,000 modules", race(sizes, rounds=3), SMALL, 15)
            memory = {size: peak_megabytes(f) for size, f in sizes.items()}
            yield Result("its peak memory", memory, SMALL, 15, unit="MB")
