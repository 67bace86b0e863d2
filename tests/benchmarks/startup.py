"""What a new process waits for: the import, and the first `init`."""

import itertools

from tests.benchmarks.measure import available, call_of, first_time, race_in_new_processes
from tests.benchmarks.report import Result

MANY_SHAPES = list(range(64, 64 + 25 * 16, 16))  # the widths between 24 layers
FEW_LARGE = [2048, 8192, 2048, 8192, 4096, 4096]  # 100.7 million parameters

_IMPORT = """
import json, time
start = time.perf_counter()
import jax
middle = time.perf_counter()
import {}
print(json.dumps({{"ratio": (time.perf_counter() - start) / (middle - start)}}))
"""


def run():
    names = {"treemod": "treemod", "Equinox": "equinox", "Flax NNX": "flax.nnx"}
    programs = {name: _IMPORT.format(package) for name, package in available(names).items()}
    race_in_new_processes(programs, rounds=1)  # writes the bytecode
    costs = race_in_new_processes(programs, rounds=9)["ratio"] | {"import jax": 1.0}
    yield Result("importing", costs, "import jax", 1.1, unit="imports of jax")

    costs = _first_init(MANY_SHAPES)["seconds"]
    yield Result("first init of 24 layers of different shapes", costs, _faster(costs), sooner=8)

    figures = _first_init(FEW_LARGE)
    costs = figures["seconds"]
    yield Result("first init of 100 million parameters", costs, _faster(costs), sooner=1)
    weights = sum(4 * (a + 1) * b for a, b in itertools.pairwise(FEW_LARGE)) / 1e6
    costs = figures["megabytes"] | {"the weights": weights}
    yield Result("its peak memory", costs, "the weights", 1.5, unit="MB")


def _faster(costs):
    return min(costs.keys() - {"treemod"}, key=costs.get)


def _first_init(widths):
    builders = available({"treemod": with_treemod, "Equinox": with_equinox, "Flax NNX": with_flax})
    return race_in_new_processes({name: call_of(f, widths) for name, f in builders.items()})


def with_treemod(widths):
    import jax
    import jax.numpy as jnp

    import treemod as tm

    x, key = jnp.ones((1, widths[0])), jax.random.key(0)
    first_time(lambda: tm.nn.Sequential(*map(tm.nn.Linear, widths[1:])).init(key, x))


def with_equinox(widths):
    import equinox as eqx
    import jax

    key = jax.random.key(0)

    def build():
        layers = zip(
            itertools.pairwise(widths), jax.random.split(key, len(widths) - 1), strict=True
        )
        return eqx.nn.Sequential([eqx.nn.Linear(a, b, key=key) for (a, b), key in layers])

    first_time(build)


def with_flax(widths):
    from flax import nnx

    rngs = nnx.Rngs(0)
    first_time(
        lambda: nnx.Sequential(
            *(nnx.Linear(a, b, rngs=rngs) for a, b in itertools.pairwise(widths))
        )
    )
