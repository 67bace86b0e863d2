"""Runs of identical blocks are shown once, and nothing else is."""

import math

import jax
import pytest

import treemod as tm
from tests.summary.models import Block, Tower, cells_of, linear, paths_shown, shape

X = shape(2, 4)


def test_a_run_is_shown_once_and_counted_in_full():
    model = Tower([Block(4), Block(4), Block(4), Block(5)])
    summary = model.tabulate(X, depth=1, width=math.inf)
    assert paths_shown(summary) == ["*", "blocks.0 \xd73", "blocks.3", "total"]
    run = cells_of(summary)[1]
    assert run["path"][1] == "to blocks.2"
    assert run["Parameter"] == ["3 \xd7 28", "3 \xd7 112 B"]
    assert summary.total_parameters == 3 * 28 + 35
    unfolded = model.tabulate(X, depth=1, fold=False, width=math.inf)
    assert len(paths_shown(unfolded)) == 6
    assert unfolded.rows == summary.rows


def test_runs_within_runs():
    summary = Tower([Tower([linear() for _ in range(3)]) for _ in range(2)]).tabulate()
    assert paths_shown(summary) == ["*", "blocks.0 \xd72", "blocks.0.blocks.0 \xd73", "total"]
    assert cells_of(summary)[2]["Parameter"][0] == "6 \xd7 20"


def scaling(factor):
    return tm.nn.Lambda(lambda x: x * factor)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda: Block(4, 0.1), lambda: Block(4, 0.2)),
        (lambda: Block(4), lambda: Block(4).eval()),
        (linear, lambda: linear().freeze("bias")),
        (linear, lambda: linear(dtype="bf16")),
        (linear, lambda: linear(device="cpu:1")),
        (linear, lambda: linear(name="other")),
        (lambda: scaling(2), lambda: scaling(3)),
        (lambda: Tower([linear(), jax.nn.relu]), lambda: Tower([linear(), jax.nn.gelu])),
        (lambda: Tower([Tower([Block(4, 0.1)])]), lambda: Tower([Tower([Block(4, 0.2)])])),
    ],
)
def test_blocks_that_differ_do_not_fold(first, second):
    summary = Tower([first(), first(), second()]).tabulate(depth=1)
    assert paths_shown(summary)[:3] == ["*", "blocks.0 \xd72", "blocks.2"]


def test_blocks_that_are_called_differently_do_not_fold():
    model = Tower([linear(), linear(), lambda x: x[:1], linear()])
    assert paths_shown(model.tabulate(X, width=math.inf))[1:3] == ["blocks.0 \xd72", "blocks.3"]


def test_only_numbered_names_fold():
    model = tm.nn.Sequential(**{name: linear() for name in ("query", "key", "fc9", "fc10")})
    assert paths_shown(model.tabulate()) == ["*", "query", "key", "fc9 \xd72", "total"]


def test_tied_blocks_fold():
    blocks = [tm.nn.Tied(Tower([linear(), linear()]), {"blocks.1.bias": "blocks.0.bias"})]
    assert "blocks.0 \xd72" in paths_shown(Tower([*blocks, blocks[0].copy()]).tabulate())
