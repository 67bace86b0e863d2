"""pickle and cloudpickle: round trips, other processes, and files from earlier releases."""

import dataclasses
import functools
import io
import pickle
import subprocess
import sys
from pathlib import Path

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import treemod as tm
from tests.core.zoo import Config, Foreign, Gain, Holder, Layer, Lazy, Pair, Weights, X, filled
from tests.trees import assert_same

ROOT = Path(__file__).parents[1]
FIXTURE = ROOT / "tests" / "release" / "fixtures" / "format1.pickle"


def every_form():
    """What the fixture holds. It was written once, with protocol 4, and is never written again."""
    weights = {"kernel": filled(3, (2, 2)), "bias": filled(4)}
    linear = tm.nn.Linear(2, features_in=2, kernel_init=tm.initializers.zeros)
    key = jax.random.wrap_key_data(np.array([1, 2], np.uint32))
    return Holder(
        linear=linear.init(0).merge(weights).freeze("bias"),
        unmade=tm.nn.Sequential(tm.nn.Linear(2, features_in=2), jax.nn.relu, name="later"),
        parts=[Layer().parameters().eval(), {"z": Gain(device="cpu:1"), 0: 1.5}, Pair(Lazy(), 3)],
        leaves=Weights((key, jax.device_put(np.ones(2, jnp.bfloat16)), None)),
        meta=Gain(dtype="float16").to("meta").freeze(),
        settings=(Config(), functools.partial(jax.nn.gelu, approximate=False), [jnp.float16]),
    )


def again(value, protocol=None):
    return pickle.loads(pickle.dumps(value, protocol))


def assert_equal(a, b):
    assert tm.diff(a, b) == []
    assert_same(*(m.filter(lambda f: isinstance(f.value, jax.Array)) for m in (a, b)))


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
def test_every_form_round_trips(protocol):
    loaded = again(every_form(), protocol)
    assert_equal(loaded, every_form())
    assert loaded.parts[1]["z"].gain.device == jax.devices()[1]


def test_a_pickle_of_the_first_format_still_opens():
    loaded = pickle.loads(FIXTURE.read_bytes())
    assert_equal(loaded, every_form())
    assert loaded.linear(X).tolist() == [10, 10]
    assert loaded.unmade.to("meta").init(0)(X).shape == (2,)


def test_a_pickle_names_little_of_treemod_and_nothing_of_jax():
    found = set()

    class Recording(pickle.Unpickler):
        def find_class(self, module, name):
            found.add(f"{module}.{name}")
            return super().find_class(module, name)

    Recording(io.BytesIO(pickle.dumps(every_form()))).load()
    assert {name for name in found if name.startswith(("treemod", "treeo", "jax"))} == {
        "treemod.pickling.restore_module",
        "treemod.pickling.find_device",
        "treemod.init.sampling.VarianceScaling",
    }


def test_a_later_format_asks_for_an_upgrade():
    restore, ([_, *records],) = Gain().__reduce__()
    with pytest.raises(ValueError, match=r"format 99.*pip install --upgrade"):
        restore([("treemod", 99), *records])


@pytest.mark.parametrize(
    "value",
    [
        jax.nn.silu,
        jnp.add,
        jnp.tanh,
        jax.lax.rsqrt,
        jax.checkpoint_policies.dots_saveable,
        jax.lax.Precision.HIGHEST,
        np.dtype("float16"),
        {"act": [jax.nn.relu]},
        Config(Config(activation=(jax.nn.leaky_relu,)), abs),
        jax.devices()[1],
        tm.nn.Linear,
    ],
)
def test_settings_round_trip(value):
    assert tm.diff(again(Holder(value=value)), Holder(value=value)) == []


def test_a_shared_setting_is_still_shared():
    vocabulary = tm.Hashable(["a"])
    loaded = again(Holder(a=Holder(words=vocabulary), words=vocabulary))
    assert loaded.a.words is loaded.words and loaded.words.value == ["a"]


def test_any_leaves_round_trip():
    keys = jax.random.key(0, impl="rbg"), jax.random.PRNGKey(0)
    state = optax.ScaleByAdamState(X, {"b": X, "a": X}, None)
    model = Weights([*keys, jnp.asarray(1.0), 2, state, Foreign(X)])
    assert_equal(again(model), model)
    assert type(again(model).value[4].mu) is dict
    assert jax.tree.leaves(again(Layer().map(lambda _: "label"))) == ["label"] * 4


@pytest.mark.parametrize("device", [None, "meta"])
def test_a_sharded_model_comes_back_sharded(device):
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("x",))
    rules = {tm.all_of(tm.Parameter, tm.not_(("bias", tm.Buffer))): jax.P("x")}
    model = Layer(table=jax.random.key(0, impl="rbg"), device=device).shard(mesh, rules)
    loaded = again(model)
    assert tm.diff(loaded, model) == []
    assert (loaded.kernel.sharding.spec, loaded.bias.sharding.spec) == (jax.P("x"), jax.P())


def local_model():
    @dataclasses.dataclass
    class Base(tm.Module):
        width: int
        gain: jax.Array = tm.Parameter.node(init=False)  # noqa: RUF009

        def __post_init__(self):
            self.gain = filled(self.width)

        def __call__(self, x):
            return x * self.gain

    class Child(Base):
        shift: float = 1.0

        def __post_init__(self):
            super().__post_init__()
            self.f = lambda x: -x

        def __call__(self, x):
            return self.f(super().__call__(x)) + self.shift

    return Child(3)


CHECK = """
cls = type(model)
assert model(np.ones(2, "float32")).tolist() == [-2, -2]
assert list(model.parameters().state_dict()) == ["gain"]
assert cls(4, shift=2.0)(np.ones(2, "float32")).tolist() == [-2, -2]
assert [field.name for field in dataclasses.fields(cls)] == ["width", "gain", "shift"]
assert "width" not in vars(cls.__base__) and "gain" not in vars(cls.__base__)

class Grandchild(cls):
    depth: int

assert Grandchild(1, depth=2).depth == 2
for wrong, error in ((cls, TypeError), (lambda: setattr(model, "width", 1), tm.MutabilityError)):
    try:
        wrong()
    except error:
        continue
    raise AssertionError(wrong)
"""


def test_cloudpickle_takes_local_classes():
    model = local_model()
    loaded = pickle.loads(cloudpickle.dumps(model))
    assert type(loaded) is type(model)
    exec(CHECK, {**globals(), "model": loaded})


@pytest.mark.slow
def test_cloudpickle_carries_classes_to_a_new_process():
    in_main = "class Outer(tm.Module):\n    inner: tm.Module"
    namespace = {"__name__": "__main__", "tm": tm}
    exec(in_main, namespace)
    start = (
        "import dataclasses, pickle, sys, numpy as np, treemod as tm\n"
        "model = pickle.load(sys.stdin.buffer).inner"
    )
    data = cloudpickle.dumps(namespace["Outer"](local_model()))
    done = subprocess.run(
        [sys.executable, "-c", start + CHECK], input=data, capture_output=True, cwd=ROOT
    )
    assert done.returncode == 0, done.stderr.decode()
