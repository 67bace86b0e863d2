"""What a pickle of the second release may name, beside models: public names, and results."""

import numpy as np

import treemod as tm
from treemod import nn

X = np.arange(12, dtype="float32").reshape(4, 3) / 8


def public():
    """Each public function, class and method, by its dotted name."""
    homes = {"tm": tm, "nn": nn, "metrics": tm.metrics}
    found = {f"{k}.{name}": getattr(h, name) for k, h in homes.items() for name in h.__all__}
    classes = {k: v for k, v in found.items() if isinstance(v, type) and issubclass(v, tm.Module)}
    found |= {
        f"{k}.{name}": getattr(cls, name)
        for k, cls in classes.items()
        for name in dir(cls)
        if name == "__call__" or not name.startswith("_")
    }
    return {name: value for name, value in found.items() if hasattr(value, "__qualname__")}


def results():
    model = nn.Sequential(nn.Linear(3), nn.Scan(nn.Linear(3), 2)).init(0, X)
    plan = tm.plan(model, X)
    return {
        "summary": model.tabulate(X, stats=True, flops=True),
        "comparison": tm.compare(model, model.at["1.block.bias"].apply(lambda b: b + 1), X),
        "plan": plan,
        "plan's rows": plan.rows,
    }
