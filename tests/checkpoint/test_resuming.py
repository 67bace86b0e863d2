"""Training that is saved and resumed goes on bit for bit."""

import subprocess
import sys
from pathlib import Path

import jax
import optax
import pytest

import treemod as tm
from tests.checkpoint.models import Net, X, assert_same

TX = optax.adamw(optax.linear_schedule(0.1, 0.01, 6))


def fresh(seed, device=None):
    model = tm.nn.Sequential(Net(), tm.nn.BatchNorm(), device=device).init(seed, X)
    return {"model": model, "opt": tm.Optimizer(TX).init(model), "step": 0}


def make_step():
    def step(model, opt):
        def loss(model):
            y, model = model.apply(X)
            return ((y - X) ** 2).mean(), model

        grads, model = tm.grad(loss, has_aux=True)(model)
        return opt.update(grads, model)

    return jax.jit(step, donate_argnums=(0, 1))


STEP = make_step()


def train(state, until):
    model, opt = state["model"], state["opt"]
    for _ in range(state["step"], until):
        model, opt = STEP(model, opt)
    return {"model": model, "opt": opt, "step": until}


def resume(path):
    tm.save(train(tm.load(fresh(1, "meta"), path), until=6), path)


@pytest.mark.slow
def test_in_a_new_process(path):
    tm.save(train(fresh(0), until=3), path)
    script = (
        "import sys, tests.conftest, tests.checkpoint.test_resuming as t; t.resume(sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", script, path], cwd=Path(__file__).parents[2], check=True)
    assert_same(tm.load(fresh(2), path), train(fresh(0), until=6))


def test_a_resumed_step_is_not_compiled_again(path, caplog):
    tm.save(train(fresh(0), until=3), path)
    states = [tm.load(fresh(1, device), path) for device in (None, "meta")]
    with jax.log_compiles():
        for state in states:
            train(state, until=6)
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(X)
        assert "Compiling" in caplog.text
