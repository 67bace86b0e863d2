"""What the first `tabulate` costs. A second `nnx.tabulate` in one process would be slower."""

import jax
import numpy as np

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
    if has_nnx():
        programs = {"treemod": call_of(values_with_treemod), "Flax NNX": call_of(values_with_flax)}
        costs = race_in_new_processes(programs)["seconds"]
        yield Result("the values of GPT-2's weights, in a notebook", costs, "Flax NNX")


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


def values_with_treemod():
    from examples.gpt2 import GPT2

    model = jax.block_until_ready(GPT2().init(0, np.zeros((1, 8), "int32")))
    first_time(lambda: model.tabulate(stats=True).to_html())


def values_with_flax():
    from IPython.core.interactiveshell import InteractiveShell

    InteractiveShell.instance()  # outside IPython, `nnx.display` only prints shapes
    from flax import nnx

    rngs, width = nnx.Rngs(0), 768

    def block():
        sizes = [(width, width)] * 4 + [(width, 4 * width), (4 * width, width)]
        norms = [nnx.LayerNorm(width, rngs=rngs) for _ in range(2)]
        return nnx.Sequential(*norms, *(nnx.Linear(*each, rngs=rngs) for each in sizes))

    tables = [nnx.Embed(size, width, rngs=rngs) for size in (50257, 1024)]
    model = nnx.Sequential(*tables, *(block() for _ in range(12)), nnx.LayerNorm(width, rngs=rngs))
    jax.block_until_ready(nnx.state(model))
    first_time(lambda: nnx.display(model))
