"""Editors understand models: a typical program type-checks, and its slips do not."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import treemod as tm

PROGRAM = """
from typing import assert_type

import jax, jax.numpy as jnp, numpy.typing as npt, optax, treemod as tm

class Block(tm.Module):
    features: int
    rate: float = 0.1

    def __post_init__(self):
        self.dense = tm.nn.Linear(self.features)
        self.norm = tm.nn.BatchNorm()
        self.drop = tm.nn.Dropout(self.rate)

    def __call__(self, x):
        return self.drop(jax.nn.relu(self.norm(self.dense(x))))

class Scale(tm.Module):
    gain: jax.Array = tm.Parameter.node()

    def __init__(self, features):
        self.gain = tm.Initializer(lambda key: jax.random.normal(key, (features,)))

    def __call__(self, x):
        return x * self.gain

x = jnp.ones((8, 4))
model = tm.nn.Sequential(Block(64), Scale(64), tm.nn.Linear(10)).init(42, x)
print(model.tabulate(x))
opt = tm.Optimizer(optax.adamw(1e-3)).init(model)

@jax.jit
def step(model, opt, x, y):
    def loss(model):
        logits, model = model.apply(x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), model
    (value, model), grads = tm.value_and_grad(loss, has_aux=True)(model)
    model, opt = opt.update(grads, model)
    return model, opt, value

predictions = model.eval().to("cpu")(x)

class Lazy(tm.Module):
    gain: jax.Array = tm.Parameter.node(init=False)
    width: int = tm.static()
    rate: float = tm.static(default=0.1)
    mean: jax.Array | None = tm.BatchStat.node(default=None)

Lazy(3, name="lazy", dtype="bf16")
assert_type(Block(4).freeze(tm.not_("dense")).at[tm.nn.Linear].set(Scale(4)), Block)

class Residual(tm.Module):
    layer: tm.Module

    def __call__(self, x: jax.Array, *, gain: float = 1.0) -> jax.Array:
        return x + gain * self.layer(x)

class Jitted(tm.Module):
    @jax.jit
    def __call__(self, x):
        return x

class Forward(tm.Module):
    def forward(self, x):
        return x

    __call__ = forward

assert_type(Residual(Jitted())(x), jax.Array)

def place(device: str | jax.sharding.Sharding | None, dtype: npt.DTypeLike):
    with tm.autocast(dtype):
        return model.to(device, dtype).to(device=device, dtype=dtype)

print(model.device.platform, model.dtype.itemsize)
model.to(jax.devices()[0], jnp.bfloat16).to(x).to(model.device)
tm.load(model, "model.safetensors", device=None)
mesh = jax.make_mesh((4,), ("data",))
rules = {"**.kernel": jax.sharding.PartitionSpec("data")}
model.shard(mesh, rules)

Residual(Forward())(x, gian=2.0)  # reportCallIssue
model.to(mesh)  # reportArgumentType
tm.nn.Linear(3, device=0)  # reportArgumentType
Block(64).dens  # reportAttributeAccessIssue
Block(64, rat=0.2)  # reportCallIssue
Block("wide")  # reportArgumentType
Lazy()  # reportCallIssue
"""


def test_only_type_checkers_take_every_module_for_callable():
    class Weights(tm.Module): ...

    assert not callable(tm.Module())
    assert not callable(Weights())


@pytest.mark.slow
def test_pyright_finds_the_slips_and_nothing_else(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    config = {"extraPaths": [str(Path(__file__).parents[1])]}
    (tmp_path / "pyrightconfig.json").write_text(json.dumps(config))
    options = ["--outputjson", "--pythonpath", sys.executable, "--project", str(tmp_path)]
    done = subprocess.run([sys.executable, "-m", "pyright", *options], capture_output=True)
    output = done.stdout.decode()
    if "generalDiagnostics" not in output:
        pytest.skip(f"pyright cannot run here (it needs node): {done.stderr.decode()[-200:]}")
    lines = PROGRAM.splitlines()
    found = [
        (lines[problem["range"]["start"]["line"]], problem.get("rule"))
        for problem in json.loads(output)["generalDiagnostics"]
    ]
    assert found == [(line, line.partition("# ")[2]) for line in lines if "# report" in line], (
        output
    )
