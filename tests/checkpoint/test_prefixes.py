"""`prefix=`, and the errors that notice a prefix."""

import re

import optax
import pytest

import treemod as tm
from tests.checkpoint.models import Net, X, assert_same


def refusal(*args, **options):
    with pytest.raises(ValueError, match="does not fit") as caught:
        tm.load(*args, **options)
    return str(caught.value)


def advised(message):
    """The option that a message advises first."""
    code = re.search(r"(?:Pass|start with) `(.*?)`", message)[1]
    return eval(
        f"dict({code})" if code.startswith("prefix") else f"dict(rename=lambda name: {code})"
    )


def test_parts_of_a_training_run(model, other, path):
    opt = tm.Optimizer(optax.adam(1e-3)).init(model)
    tm.save({"model": model, "model_ema": other, "opt": opt, "step": 7}, path)
    assert_same(tm.load(Net(), path, prefix="model"), model)
    assert_same(tm.load(other.head, path, prefix="model.head."), model.head)
    assert_same(tm.load(opt, path, prefix="opt"), opt)
    assert tm.load(0, path, prefix="step") == 7
    assert "`prefix='model'` or `prefix='model_ema'`" in refusal(Net(), path)


def test_rename_sees_names_without_the_prefix():
    loaded = tm.load({"b": X * 0}, {"net.a": X}, prefix="net", rename={"a": "b"}.get)
    assert_same(loaded, {"b": X})


@pytest.mark.parametrize("strict", [True, False])
def test_a_prefix_that_matches_nothing(model, saved, strict):
    with pytest.raises(ValueError, match=r"prefix='bod'. matches no entry.*'body', 'drop', 'head'"):
        tm.load(model, saved, prefix="bod", strict=strict)
    with pytest.raises(TypeError, match="`prefix` is a name"):
        tm.load(model, saved, prefix=("body",), strict=strict)


@pytest.mark.parametrize(
    ("theirs", "options"),
    [
        (lambda name: f"module.{name}", {}),
        (lambda name: f"_orig_mod.module.{name}", {}),
        (lambda name: f"run.module.{name}", {"prefix": "run"}),
        (lambda name: name.replace("body", "model.body"), {}),
    ],
    ids=["one", "two", "beneath another", "on some"],
)
def test_the_advice_on_an_extra_prefix_works(model, theirs, options):
    arrays = {theirs(name): leaf for name, leaf in model.state_dict().items()}
    options = options | advised(refusal(Net(), arrays, **options))
    assert_same(tm.load(Net(), arrays, **options), model)


def test_the_advice_on_a_lacking_prefix_works(model, saved):
    like = {"run": {"net": Net()}}
    assert_same(tm.load(like, saved, **advised(refusal(like, saved)))["run"]["net"], model)


def test_a_prefix_that_takes_off_too_much(model):
    arrays = tm.nn.Sequential(net=model).state_dict()
    assert "leave it out of `prefix`" in refusal({"net": Net()}, arrays, prefix="net")


def test_a_prefix_is_noticed_through_from_torch_and_a_scan():
    like = tm.nn.Scan(tm.nn.Linear(2, features_in=4, use_bias=False), 2)
    arrays = {"module.0.weight": X, "module.1.weight": -X}
    assert "tm.from_torch" in refusal(like, arrays)
    message = refusal(like, arrays, **tm.from_torch(like))
    assert "from_torch" not in message
    assert "Use `rename`" not in message
    loaded = tm.load(like, arrays, **advised(message), **tm.from_torch(like))
    assert_same(loaded.block.kernel[1], -X.T)


def test_a_rename_that_knows_only_the_stored_names_still_gets_its_report():
    message = refusal({"a": X}, {"net.b": X}, rename={"net.b": "net.c"}.__getitem__)
    assert "net.c (renamed from net.b)" in message
