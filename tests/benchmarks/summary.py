"""What the first `tabulate` costs. A second `nnx.tabulate` in one process would be slower."""

import jax

from tests.benchmarks import towers
from tests.benchmarks.measure import available, call_of, first_time, has_nnx, race_in_new_processes
from tests.benchmarks.report import Result


def run():
    programs = {
        "folded": call_of(with_treemod, True),
        "whole": call_of(with_treemod, False),
        "Flax NNX": call_of(with_flax),
        "jax.eval_shape": call_of(trace_only),
    }
    costs = race_in_new_processes(available(programs), rounds=7)["seconds"]
    whole, folded = costs.pop("whole"), costs.pop("folded")
    rows = ("tabulate on 321 modules", folded, 20), ("the same with fold=False", whole, 12)
    for title, cost, sooner in rows:
        if has_nnx():
            yield Result(title, {"treemod": cost, **costs}, "Flax NNX", sooner=sooner)
        else:
            yield Result(title, {"treemod": cost, **costs}, "jax.eval_shape")


def with_treemod(fold):
    x = towers.inputs()
    model = towers.Tower().init(0, x)
    first_time(lambda: model.tabulate(x, fold=fold))


def trace_only():
    x = towers.inputs()
    model = towers.Tower().init(0, x)
    first_time(lambda: jax.eval_shape(lambda model, x: model(x), model, x))


def with_flax():
    from flax import nnx

    x, model = towers.inputs(), towers.flax_tower()
    jax.eval_shape(model, x)  # as treemod's `init` has traced these operations once
    first_time(lambda: nnx.tabulate(model, x))
