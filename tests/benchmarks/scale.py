"""How costs grow from 1,000 to 10,000 modules."""

import functools
import gc
import pathlib
import statistics
import tempfile
import time
import tracemalloc

import treemod as tm
from tests.benchmarks import towers
from tests.benchmarks.report import Result

SMALL = "1,000 modules"


def operations(modules, file):
    """Each is given what the earlier ones made."""
    x = towers.inputs()
    return {
        "construction": lambda made: towers.Tower(modules // 5),
        "init": lambda made: made["construction"].init(0, x),
        "eval": lambda made: made["init"].eval(),
        "filter with merge": lambda made: rejoined(made["init"]),
        "at": lambda made: made["init"].at["blocks.*.a"].apply(lambda layer: layer.freeze()),
        "tabulate": lambda made: made["init"].tabulate(x, fold=False),
        "save": lambda made: tm.save(made["init"], file),
        "load": lambda made: tm.load(made["init"], file),
    }


def rejoined(model):
    return model.filter("**.kernel").merge(model.filter("**.bias"))


def seconds(f):
    """The median processor time of as many runs as fit in three seconds, and the result."""
    times = []
    while sum(times) < 3:
        start = time.process_time()
        result = f()
        times.append(time.process_time() - start)
    return statistics.median(times), result


def peak_megabytes(f):
    """Of Python's and NumPy's allocations. JAX's own buffers are the weights, and not counted."""
    gc.collect()
    tracemalloc.start()
    f()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def costs(modules, file):
    made = {}
    for name, operation in operations(modules, file).items():
        f = functools.partial(operation, made)
        taken, made[name] = seconds(f)
        yield name, taken, peak_megabytes(f)


def run():
    towers.Tower(1).init(0, towers.inputs())  # compiles the sampler
    with tempfile.TemporaryDirectory() as folder:
        small = list(costs(1_000, pathlib.Path(folder, "small")))
        large = costs(10_000, pathlib.Path(folder, "large"))
        for (name, *ours), (_, *base) in zip(large, small, strict=True):
            times, memory = ({"treemod": a, SMALL: b} for a, b in zip(ours, base, strict=True))
            yield Result(f"{name} on 10,000 modules", times, SMALL, 15)
            yield Result("its peak memory", memory, SMALL, 15, unit="MB")
