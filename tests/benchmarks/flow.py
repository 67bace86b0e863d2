"""What the first `tm.flow` costs, with its text, beside the first `tabulate`."""

import treemod as tm
from tests.benchmarks import towers
from tests.benchmarks.measure import call_of, first_time, race_in_new_processes
from tests.benchmarks.report import Result

SMALL = "321 modules"


def run():
    programs = {
        SMALL: call_of(with_flow, 64),
        "tabulate": call_of(with_tabulate),
        "large": call_of(with_flow, 640),
    }
    costs = race_in_new_processes(programs, rounds=5)["seconds"]
    small = {"treemod": costs[SMALL], "tabulate": costs["tabulate"]}
    yield Result(f"flow on {SMALL}", small, "tabulate", at_most=2)
    large = {"treemod": costs["large"], SMALL: costs[SMALL]}
    yield Result("flow on 3,201 modules", large, SMALL, at_most=15)


def with_flow(blocks):
    x = towers.inputs()
    model = towers.Tower(blocks).init(0, x)
    first_time(lambda: str(tm.flow(model, x)))


def with_tabulate():
    x = towers.inputs()
    model = towers.Tower().init(0, x)
    first_time(lambda: str(model.tabulate(x)))
