"""`tm.diff` is empty exactly when `jit` would not trace again."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treemod as tm
from tests.core.zoo import Config, Foreign, Gain, Holder, Layer, Lazy, Weights, X, filled


def variants():
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("x",))
    return [
        *(Gain(), Gain(filled(9)), Gain().map(lambda _: np.ones(2)), Gain(filled(1, (3,)))),
        *(Gain().to("float16"), Gain().to("cpu:1"), Gain().shard(mesh), Gain(name="other")),
        jax.device_put(Gain(), jax.NamedSharding(mesh, jax.P("x"))),
        *(Gain().eval(), Gain().freeze(), Gain().freeze("gain"), Gain().init(0), Gain().states()),
        *(Gain(1.0), Gain(jnp.asarray(2.0)), Gain(np.float32(1)), Gain(1), Gain(None)),
        *(Weights([X]), Weights((X,)), Weights({0: X}), Weights({np.int64(0): X})),
        *(Weights(Foreign(X)), Weights(Foreign(filled(2))), Weights(Foreign(X, "b"))),
        *(Weights(tm.Initializer(abs)), Weights(tm.Initializer(abs, 2)), Lazy()),
        *(Holder(a=1, b=2), Holder(b=2, a=1), Holder(a=1.0, b=2), Holder(a=1), Holder(a=[1])),
        *(Holder(a=Config()), Holder(a=Config()), Holder(a=lambda: 1), Holder(a=lambda: 1)),
        *(Holder(a=[Holder(), 1]), Holder(a=[1, Holder()]), Holder(a=None)),
    ]


def test_diff_is_empty_exactly_when_jit_does_not_retrace():
    traces = itertools.count()
    # Each trace returns a shape of its own, which tells whose trace a model was given.
    probe = jax.jit(lambda _: np.zeros(next(traces)))
    models = variants()
    numbers = [probe.trace(model).out_info.shape for model in models]
    assert 1 < len(set(numbers)) < len(models)
    for (a, one), (b, other) in itertools.product(zip(models, numbers, strict=True), repeat=2):
        lines = tm.diff(a, b)
        assert (lines == []) == (one == other), (a, b, lines)
        assert not any("in place" in line for line in lines)


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (Gain(), Gain(filled(1, (3,))), ["x.0.gain: float32[2] != float32[3]"]),
        (Gain(1.0), Gain(np.float32(1)), ["x.0.gain: float32[] (weakly typed) != float32[]"]),
        (Gain(), Gain().eval(), ["x.0.training: True != False"]),
        (Gain(), Gain().states(), ["x.0.gain: float32[2] != Nothing"]),
        (Gain(), Layer(), ["x.0: Gain != Layer"]),
        (Holder(a=1), Holder(b=Gain()), ["x.0.a: 1 != absent", "x.0.b: absent != Gain"]),
        (Holder(a=1, b=2), Holder(b=2, a=1), ["x.0: order ['a', 'b'] != ['b', 'a']"]),
        (Holder(c=Config(1)), Holder(c=Config(1.0)), ["x.0.c.width: 1 != 1.0"]),
        (Holder(a=[0] * 9 + [1]), Holder(a=[0] * 10), ["x.0.a.9: 1 != 0"]),
        (
            Holder(f=lambda: 1),
            Holder(f=lambda: 1),
            ["x.0.f: <lambda> != <lambda> (another object, which is not equal to it)"],
        ),
    ],
)
def test_differences_are_listed_by_path(a, b, expected):
    assert tm.diff(Holder(x=[a]), Holder(x=[b])) == expected


def test_a_setting_that_was_changed_in_place_is_reported():
    @dataclasses.dataclass(eq=False)
    class Mutable:
        rate: float

    before = Holder(config=Mutable(0.1))
    before.config.rate = 0.2
    assert "changed in place" in tm.diff(before, Holder(config=before.config))[0]


def blocks():
    def block():
        return tm.nn.Sequential(tm.nn.Linear(2, features_in=2), tm.nn.Dropout(0.1))

    return tm.nn.Sequential(a=block(), b=block()).init(0)


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (
            lambda m: m.eval(),
            ["training: True != False", "**.training: True != False (all 6 modules beneath)"],
        ),
        (
            lambda m: m.freeze("b"),
            ["b.frozen: False != True", "b.**.frozen: False != True (all 2 modules beneath)"],
        ),
        (
            lambda m: m.setup_mixed_precision(True, "float16"),
            [
                "mixed_precision: None != float16",
                "**.mixed_precision: None != float16 (all 6 modules beneath)",
            ],
        ),
        (
            lambda m: m.map(lambda w: w.astype("float16"), tm.Parameter),
            ["**: float32 != float16 (all 4 float32 Parameter arrays beneath)"],
        ),
        (
            lambda m: m.eval().at["b.1"].apply(lambda layer: layer.train()),
            [
                "training: True != False",
                "a.training: True != False",
                "a.**.training: True != False (all 2 modules beneath)",
                "b.training: True != False",
                "b.0.training: True != False",
            ],
        ),
        (
            lambda m: m.map(lambda w: w.astype("float16"), tm.Parameter).map(jnp.sum, "b.0.bias"),
            [
                "a.**: float32 != float16 (all 2 float32 Parameter arrays beneath)",
                "b.0.kernel: float32[2, 2] != float16[2, 2]",
                "b.0.bias: float32[2] != float16[]",
            ],
        ),
    ],
)
def test_a_change_is_folded_only_where_a_whole_subtree_shares_it(edit, expected):
    assert tm.diff(blocks(), edit(blocks())) == expected


def test_a_cast_is_as_short_for_many_layers_as_for_few():
    few, many = (  # their statistics stay float32
        tm.nn.Sequential(*(tm.nn.BatchNorm(features_in=2) for _ in range(n)), device="meta").init(0)
        for n in (2, 9)
    )
    assert len(tm.diff(few, few.to("bfloat16"))) == len(tm.diff(many, many.to("bfloat16")))


def run_cell(module="notebook"):
    class Block(tm.Module):
        pass

    @dataclasses.dataclass(frozen=True)
    class Options:
        width: int = 1

    def act(x):
        return x

    Block.__module__ = module
    return {"module": Block(), "class": Block, "instance": Options(), "function": act}


@pytest.mark.parametrize("name", ["module", "class", "instance", "function"])
def test_what_was_defined_again_is_said_to_be(name):
    (line,) = tm.diff(Holder(x=run_cell()[name]), Holder(x=run_cell()[name]))
    assert line.endswith(f"(the {name if name == 'function' else 'class'} was defined again)")


def test_classes_of_one_name_from_two_files_are_told_apart():
    (line,) = tm.diff(run_cell("ours")["module"], run_cell("theirs")["module"])
    assert "again" not in line and "ours.run_cell" in line and "theirs.run_cell" in line
