"""Every later treemod must open the file in format version 1. Never regenerate or edit it."""

import hashlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import treemod as tm

FILE = Path(__file__).with_name("version_1.safetensors")


def like():
    model = tm.nn.Sequential(
        dense=tm.nn.Linear(2), norm=tm.nn.BatchNorm(), drop=tm.nn.Dropout(0.5), device="meta"
    ).init(0, jax.ShapeDtypeStruct((2, 3), jnp.float32))
    dtypes = ("bfloat16", "float8_e4m3fn", "int4", "complex64", "bool")
    return {
        "model": model,
        "opt": tm.Optimizer(optax.sgd(0.1, momentum=0.9)).init(model.filter("dense")),
        "step": 0,
        "others": {dtype: jax.ShapeDtypeStruct((2,), dtype) for dtype in dtypes},
        "rbg": jax.eval_shape(lambda: jax.random.key(0, impl="rbg")),
    }


def test_the_file_is_the_one_that_version_1_wrote():
    assert hashlib.sha256(FILE.read_bytes()).hexdigest()[:16] == "e03063a8a8df76da"


def test_it_opens():
    state = tm.load(like(), FILE)
    model, trace = state["model"], state["opt"].state[0].trace
    assert model.dense.kernel.tolist() == [[1, 2], [3, 4], [5, 6]]
    assert model.dense.bias.tolist() == [0.5, -0.5]
    assert (model.norm.scale.tolist(), model.norm.bias.tolist()) == ([2, 3], [-1, 1])
    assert (model.norm.mean.tolist(), model.norm.var.tolist()) == ([7, 8], [4, 16])
    assert jax.random.key_impl(model.drop.key) == "threefry2x32"
    assert jax.random.key_data(model.drop.key).tolist() == [11, 12]
    assert jax.random.key_data(state["rbg"]).tolist() == [1, 2, 3, 4]
    assert trace["dense.kernel"].tolist() == [[-1, -2], [-3, -4], [-5, -6]]
    assert trace["dense.bias"].tolist() == [0.25, 0.75]
    assert state["step"] == 2**40
    assert {name: np.asarray(array).tolist() for name, array in state["others"].items()} == {
        "bfloat16": [1.5, -(2.0**100)],
        "float8_e4m3fn": [0.5, 448],
        "int4": [-8, 7],
        "complex64": [1 + 2j, -3j],
        "bool": [True, False],
    }
