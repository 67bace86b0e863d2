"""What `tabulate` costs."""

import jax
from flax import nnx

from tests.benchmarks import towers
from tests.benchmarks.measure import race
from tests.benchmarks.report import Result


def run():
    x = towers.inputs()
    ours, theirs = towers.Tower().init(0, x), towers.FlaxTower()
    costs = race(
        {
            "folded": lambda: ours.tabulate(x),
            "whole": lambda: ours.tabulate(x, fold=False),
            "Flax NNX": lambda: nnx.tabulate(theirs, x),
            "jax.eval_shape": lambda: jax.eval_shape(lambda model, x: model(x), ours, x),
        },
        rounds=5,
    )
    whole, folded = costs.pop("whole"), costs.pop("folded")
    yield Result("tabulate on 321 modules", {"treemod": folded, **costs}, "Flax NNX", sooner=5)
    yield Result("the same with fold=False", {"treemod": whole, **costs}, "Flax NNX", sooner=3)
