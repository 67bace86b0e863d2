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


def seconds(f, calls):
    """The mean processor time, which shares out the garbage collector's pauses, and the result."""
    start = time.process_time()
    for _ in range(calls):
        result = f()
    return (time.process_time() - start) / calls, result


def peak_megabytes(f):
    """Of Python's and NumPy's allocations. JAX's own buffers are the weights, and not counted."""
    gc.collect()
    tracemalloc.start()
    f()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def run():
    towers.Tower(1).init(0, towers.inputs())  # compiles the sampler
    sizes = {SMALL: 1_000, "treemod": 10_000}
    made = {size: {} for size in sizes}
    with tempfile.TemporaryDirectory() as folder:
        work = {size: operations(n, pathlib.Path(folder, str(n))) for size, n in sizes.items()}
        for name in work[SMALL]:
            calls = {size: functools.partial(work[size][name], made[size]) for size in sizes}
            times = {size: [] for size in sizes}
            # The sizes take turns, with ten small calls to a large one, for at least five seconds.
            while sum(times["treemod"]) < 5:
                for size, f in calls.items():
                    taken, made[size][name] = seconds(f, 10_000 // sizes[size])
                    times[size].append(taken)
            means = {size: statistics.mean(each) for size, each in times.items()}
            yield Result(f"{name} on 10,000 modules", means, SMALL, 15)
            memory = {size: peak_megabytes(f) for size, f in calls.items()}
            yield Result("its peak memory", memory, SMALL, 15, unit="MB")
