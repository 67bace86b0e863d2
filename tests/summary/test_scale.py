"""Huge, deep and wide models."""

import json
import pathlib
import subprocess
import sys

import pytest

import treemod as tm
from tests.summary.models import Tower, linear, nested, paths_shown, shape

ROOT = pathlib.Path(__file__).parents[2]
LLAMA = """
import json
import jax, jax.numpy as jnp
from tests.summary.llama import Llama

def peak():  # not getrusage, whose peak starts at the parent process's
    with open("/proc/self/status") as status:
        return 1024 * next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))

before = peak()
summary = Llama().tabulate(jax.ShapeDtypeStruct((1, 2048), jnp.int32), depth=2, flops=True)
print(json.dumps([summary, summary.total_parameters, summary.total_flops, peak() - before]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
@pytest.mark.slow
def test_llama_2_7b_uninitialized():
    output = subprocess.check_output([sys.executable, "-c", LLAMA], cwd=ROOT)
    text, parameters, flops, grown = json.loads(output)
    assert parameters == 6_738_415_616
    assert "Total Parameters: 6,738,415,616" in text
    assert len(text.splitlines()) < 80
    assert grown < 200e6
    kernels = 32 * (4 * 4096 * 4096 + 3 * 4096 * 11008) + 4096 * 32000
    assert flops == 2 * 2048 * kernels + 32 * 2 * 2 * 2048 * 2048 * 4096


def test_a_trillion_parameters_on_meta():
    x = shape(1, 250_000)
    model = Tower([tm.nn.Linear(250_000, use_bias=False) for _ in range(16)], device="meta")
    summary = model.init(0, x).tabulate(x, flops=True)
    assert (summary.total_parameters, summary.total_flops) == (10**12, 2 * 10**12)
    assert "Total Parameters: 1,000,000,000,000 (4.0 TB)" in summary
    assert "Device: meta" in summary


def test_a_hundred_levels():
    model = nested(100)
    summary = model.tabulate(shape(2, 4), flops=True)
    assert [row.flops for row in summary.rows] == [64] * 101
    assert summary.to_html().count("<details") == 100
    assert repr(model).count("Sequential(") == 100


def python_calls(f):
    count = 0

    def tally(*_):
        nonlocal count
        count += 1

    sys.setprofile(tally)
    try:
        f()
    finally:
        sys.setprofile(None)
    return count


def test_work_is_linear_in_the_number_of_modules():
    def work(size):
        model = Tower([linear(device="meta") for _ in range(size)]).init(0)
        model.tabulate(shape(2, 4))  # warms JAX's caches

        def everything():
            summary = model.tabulate(shape(2, 4), fold=False, flops=True)
            return summary.to_html(), summary.to_markdown(), summary.to_records(), repr(model)

        assert paths_shown(model.tabulate())[1] == f"blocks.0 \xd7{size}"
        return python_calls(everything)

    assert work(160) < 8 * work(20)


def test_values_and_flops_share_one_trace_with_the_search_for_weights_that_are_read():
    calls = []
    model = tm.nn.Sequential(used=tm.nn.Lambda(lambda x: calls.append(x) or x), idle=linear())
    model = model.init(0)
    summary = model.tabulate(1.0, call_method=lambda m, x: m.used(x), stats=True, flops=True)
    assert "not called" in summary.rows[-1].marks
    assert len(calls) == 2  # one run, and one trace
