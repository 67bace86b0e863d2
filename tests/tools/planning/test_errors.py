"""What `plan` refuses, and what it says."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import treemod as tm
from tests.summary.models import shape
from tests.tools.planning.models import SGD, X, linear, mesh, pair
from treemod import nn


@pytest.mark.parametrize("optimizer", [SGD, None])
@pytest.mark.parametrize(
    ("loss", "told"),
    [
        (lambda model, x: model(x), r"returned float32\[8, 32\]. Reduce it, as with `.mean\(\)`"),
        (lambda model, x: (model(x).sum(1), 0), r"returned \(float32\[8\], 0\). Reduce it"),
        (lambda model, x: model(x).argmax(), r"returned int32\[\]"),
        (lambda model, x: {"loss": model(x).sum()}, r"returned \{'loss': float32\[\]\}"),
        (lambda model, x: None, "returned None"),
    ],
)
def test_a_loss_that_is_not_a_scalar(loss, told, optimizer):
    with pytest.raises(TypeError, match=f"must return a floating scalar.*{told}"):
        tm.plan(pair().to("meta").init(0, X), X, optimizer, loss)


@pytest.mark.parametrize(
    ("memory", "nbytes"),
    [
        ("80GB", 80 * 10**9),
        (" 40 GiB ", 40 * 2**30),
        ("1.5tb", 15 * 10**11),
        ("512M", 512 * 10**6),
        ("24\N{NO-BREAK SPACE}GB", 24 * 10**9),
        ("1000", 1000),
        (24e9, 24 * 10**9),
        (np.int64(4096), 4096),
    ],
)
def test_amounts_of_memory(memory, nbytes):
    assert tm.plan(linear(1), X, memory=memory).memory == nbytes


@pytest.mark.parametrize(
    "memory", ["lots", "", "GB", "1,5 GB", "-1GB", "24 GBs", 0, -5, float("nan"), True, [24]]
)
def test_memory_that_cannot_be_read(memory):
    with pytest.raises((TypeError, ValueError), match=r"Cannot read `memory=.*'80GB', '40 GiB'"):
        tm.plan(linear(1), X, memory=memory)


def test_a_batch_that_the_mesh_does_not_divide():
    model = pair().shard(mesh(data=16))
    with pytest.raises(ValueError, match=r"batch of 8 in float32\[8, 64\].* 16 parts.*such as 16"):
        tm.plan(model, X, SGD)
    whole = X.update(sharding=jax.NamedSharding(mesh(data=16), P()))  # as the message advises
    assert "a batch of 8, 8 for each device" in str(tm.plan(model, whole, SGD))


def test_two_meshes():
    x = X.update(sharding=jax.NamedSharding(mesh(rows=2), P("rows")))
    with pytest.raises(ValueError, match=r"one mesh, but the model is on .*'data': 4.*input"):
        tm.plan(pair().shard(mesh(data=4)).init(0, X), x, SGD)


@pytest.mark.parametrize("initialized", [False, True])
def test_a_model_that_fails_on_its_inputs(initialized):
    model = nn.Sequential(body=linear(4), head=nn.Linear(2, features_in=3, device="meta"))
    if initialized:
        model = model.replace(body=linear(4).init(0, X)).init(0)
    with pytest.raises(ValueError, match="'head' expected 3 input features, but got 4") as raised:
        tm.plan(model, X, SGD)
    (table,) = (note for note in raised.value.__notes__ if note.startswith("The table so far"))
    assert "failed" in table


def test_a_model_that_fails_on_another_batch():
    model = nn.Lambda(lambda x: x.reshape(8, 64))
    with pytest.raises(TypeError, match="reshape") as raised:
        tm.plan(model, X, memory="1MB").largest_batch()
    assert "while planning for a batch of" in raised.value.__notes__[-1]


@pytest.mark.parametrize(
    ("call", "told"),
    [
        (lambda: tm.plan({"a": pair()}, X), "takes a module"),
        (lambda: tm.plan(pair(), X, "adam"), "takes an Optax transformation"),
        (lambda: tm.plan(pair(), X, SGD, "mse"), "`loss` is a function"),
        (lambda: tm.plan(pair(), X, SGD, jnp.sum, call_method="run"), "not both"),
        (
            lambda: tm.plan(pair().init(0, X), X, tm.Optimizer(SGD).init(linear(2).init(0, X))),
            "changed",
        ),
        (lambda: tm.plan(pair().freeze(), X, SGD), "no trainable parameters"),
        (lambda: tm.plan(nn.Sequential(linear(2), jnp.argmax), X, SGD), "no floating array.*loss="),
        (lambda: tm.plan(pair(), X).largest_batch(), "needs a limit"),
        (lambda: tm.plan(nn.Lambda(jnp.sin), shape(), memory=99).largest_batch(), "needs a batch"),
        (
            lambda: tm.plan(pair().shard(mesh(data=8)), X).compiled(),
            rf"are {jax.device_count()}.*fake_devices\(8\)",
        ),
    ],
)
def test_other_mistakes(call, told):
    with pytest.raises((TypeError, ValueError), match=told):
        call()
