"""`to`, `device=`, `dtype=`, and what `.device` and `.dtype` report."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treemod as tm
from treemod import nn
from treemod.testing import assert_on_device

CPU = jax.devices("cpu")
X = np.ones((2, 4), np.float32)


class Holder(tm.Module):
    weight: object = tm.Parameter.node(None)
    constants: object = tm.Buffer.node(None)
    statistic: object = tm.BatchStat.node(None)
    moment: object = tm.OptState.node(None)
    total: object = tm.MetricState.node(None)


class Parent(tm.Module):
    parts: list


def build(**kwargs):
    return nn.Sequential(nn.Linear(4), nn.BatchNorm(), nn.Dropout(0.5), nn.Linear(4), **kwargs)


@pytest.fixture(scope="module")
def model():
    return build().init(0, X)


def dtypes(module):
    return {path: str(leaf.dtype) for path, leaf in module.state_dict().items()}


@pytest.mark.parametrize(
    ("name", "index"), [("cpu", 0), ("cpu:1", 1), ("  CPU:2 ", 2), (CPU[3], 3)], ids=str
)
def test_device_spellings(model, name, index):
    for moved in (model.to(name), model.to(device=name)):
        assert moved.device == moved[3].device == CPU[index]
        assert {leaf.device for leaf in jax.tree.leaves(moved)} == {CPU[index]}
        np.testing.assert_array_equal(moved[0].kernel, model[0].kernel)
    assert model.device == jax.local_devices()[0]


@pytest.mark.parametrize(
    ("expected", "spellings"),
    [
        ("bfloat16", ["bf16", " BFloat16 ", jnp.bfloat16, np.dtype(jnp.bfloat16)]),
        ("float16", ["fp16", "half", "HALF", "f2", ">f2", np.float16, jnp.float16]),
        ("float32", ["fp32", "single", "f4", np.float32, float]),
    ],
)
def test_dtype_spellings(model, expected, spellings):
    for spelling in spellings:
        assert model.to(spelling).dtype == model.to(dtype=spelling)[0].kernel.dtype == expected


def test_device_and_dtype_in_either_order_or_from_an_array(model):
    like = jax.device_put(X.astype("float16"), CPU[1])
    for moved in (model.to("cpu:1", "half"), model.to("half", "cpu:1"), model.to(like)):
        assert (moved.device, moved.dtype) == (CPU[1], "float16")
    ids = model.to(jax.device_put(np.arange(2), CPU[2]))
    assert (ids.device, ids.dtype) == (CPU[2], "float32")


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        (["cuda"], ValueError, "no device 'cuda'. Present: cpu:0, cpu:1, cpu:2, cpu:3, meta"),
        (["cpu:4"], ValueError, "no device 'cpu:4'"),
        (["cpu:-1"], ValueError, "no device 'cpu:-1'"),
        (["cpu:"], ValueError, "no device 'cpu:'"),
        (["meta:0"], ValueError, "no device 'meta:0'"),
        (["bfloat61"], ValueError, "not a dtype. Did you mean 'bfloat16'"),
        (["gup"], ValueError, "Nor is it a device. Present: cpu:0"),
        ([0], TypeError, "0 is not a dtype"),
        (["int32"], ValueError, "floating one"),
        (["float64"], ValueError, "jax_enable_x64"),
        (["cpu:0", "cpu:1"], TypeError, "one device"),
        (["half", "bf16"], TypeError, "one dtype"),
        ([jax.make_mesh((4,), ("x",))], TypeError, r"model.shard\(mesh\)"),
    ],
)
@pytest.mark.cpu_only
def test_bad_targets(model, args, error, message):
    with pytest.raises(error, match=message):
        model.to(*args)


def test_constructors_check_at_once():
    with pytest.raises(ValueError, match="no device 'tpu'"):
        nn.Linear(4, device="tpu")
    with pytest.raises(ValueError, match="not a dtype"):
        nn.Linear(4, dtype="flaot32")


def test_float64_works_in_x64_mode():
    with jax.enable_x64():
        assert Holder(np.ones(4, "f4")).to("fp64").weight.dtype == "float64"


def test_a_cast_touches_only_floating_leaves_that_are_not_sums():
    constants = {
        "float": X,
        "complex": np.array(1 + 2j, "complex64"),
        "int": np.array(2049, "int32"),
        "mask": np.array(True),
        "typed": jax.random.key(0),
        "legacy": jax.random.PRNGKey(0),
    }
    before = Holder(X, constants, X, X, X)
    after = before.to("float16")
    assert dtypes(after) == dtypes(before) | {"weight": "float16", "constants.float": "float16"}
    assert (after.constants["int"], after.constants["complex"]) == (2049, 1 + 2j)


def test_bfloat16_through_batch_norm_keeps_float32_statistics(model):
    y, after = model.to("bf16").apply(jnp.asarray(X, "bfloat16"))
    assert (y.dtype, after[1].scale.dtype, after[1].mean.dtype) == ("bfloat16",) * 2 + ("float32",)


def test_a_move_is_one_device_put(model, monkeypatch):
    calls, device_put = [], jax.device_put
    monkeypatch.setattr(jax, "device_put", lambda *args: calls.append(args) or device_put(*args))
    model.to("cpu:1")
    model.to("cpu:1", "half")
    assert [len(jax.tree.leaves(args[0])) for args in calls] == [9, 9]


def test_every_way_of_placing_gives_the_same_treedef(model):
    born = build(device="cpu:1").init(0, X)
    parts = nn.Sequential(*(layer.to("cpu:2") for layer in model)).init(0)
    for other in (build().to("cpu:1").init(0, X), model.to("cpu:1"), parts.to("cpu:1")):
        assert jax.tree.structure(other) == jax.tree.structure(born)
        assert_on_device(other, "cpu:1")
    assert all(leaf.committed for leaf in jax.tree.leaves(born))
    np.testing.assert_array_equal(born[0].kernel, model[0].kernel)


@pytest.mark.parametrize("by_constructor", [True, False])
def test_children_that_name_their_own_keep_it_until_they_have_arrays(by_constructor):
    layers = nn.Linear(4), nn.Linear(4, device="cpu:2"), nn.Linear(4, dtype="float32")
    if by_constructor:
        model = nn.Sequential(*layers, device="cpu:1", dtype="half")
    else:
        model = nn.Sequential(*layers).to("cpu:1", "half")
    model = model.init(0, X)
    assert [(layer.device.id, layer.dtype) for layer in model] == [
        (1, "float16"),
        (2, "float16"),
        (1, "float32"),
    ]
    moved = model.to("cpu:3", "bf16")
    assert {(layer.device.id, str(layer.dtype)) for layer in moved} == {(3, "bfloat16")}


def test_a_constructor_may_assign_device_and_dtype():
    class Own(tm.Module):
        gain: jax.Array = tm.Parameter.node()

        def __init__(self):
            self.device, self.dtype = "cpu:2", "half"
            self.gain = jnp.asarray(X)
            self.dense = nn.Linear(4, features_in=4)

    model = Own().init(0)
    assert_on_device(model, "cpu:2")
    assert set(dtypes(model).values()) == {"float16"}


@pytest.mark.cpu_only
def test_device_and_dtype_come_from_parameters_then_arrays_then_the_declaration():
    one, two = jax.device_put(X.astype("half"), CPU[1]), jax.device_put(X, CPU[2])
    cases = [
        (Parent([Holder(constants=two), Holder(weight=one)]), 1, "float16"),
        (Holder(constants=one), 1, "float16"),
        (Holder(device="cpu:3", dtype="bf16"), 3, "bfloat16"),
        (Holder(statistic=X, dtype="bf16"), 0, "bfloat16"),
        (Holder(constants=np.arange(2)), 0, "float32"),
        (Holder(), 0, "float32"),
    ]
    for module, device, dtype in cases:
        assert (module.device, module.dtype) == (CPU[device], dtype)
    with jax.default_device(CPU[2]):
        assert Holder().device == CPU[2]


def test_device_tells_the_truth_after_device_put_and_is_declared_under_a_trace(model):
    assert jax.device_put(model.to("cpu:1"), CPU[2]).device == CPU[2]
    seen = []
    jax.eval_shape(lambda model: seen.append(model.device), model.to("cpu:1"))
    assert seen == [CPU[1]]


def test_merge_does_not_mind_the_declared_device(model):
    merged = model.merge(model.to("cpu:1").parameters())
    assert jax.tree.structure(merged) == jax.tree.structure(model)
    assert merged.device == CPU[1]


@pytest.mark.parametrize("dtype", [None, "half"])
def test_a_move_under_jit_takes_effect_or_raises(dtype):
    holder = Holder(X)
    assert jax.jit(lambda m: m.to("cpu:1", dtype))(holder).weight.device == CPU[1]
    assert jax.jit(lambda: holder.to("cpu:1", dtype))().weight.device == CPU[1]
    with pytest.raises(ValueError, match="incompatible devices"):
        jax.jit(lambda m: m.to("cpu:1", dtype))(holder.to("cpu:2"))


def test_an_input_on_another_device_names_the_layer_and_both_devices(model):
    with pytest.raises(
        ValueError, match=r"Linear at '0'.*It is on cpu:1, but an input is on cpu:2"
    ):
        model.eval().to("cpu:1")(jax.device_put(X, CPU[2]))


def test_pickle_keeps_the_device(model, cpu_mesh):
    by_rules = model.shard(jax.make_mesh((2, 2), ("a", "b")), {"**.kernel": jax.P(("a", "b"))})
    for placed in (
        *(model.to("cpu:2", "bf16"), model.to(jax.NamedSharding(cpu_mesh, jax.P("data")))),
        *(model.shard(cpu_mesh), model.shard(cpu_mesh, {}), by_rules, by_rules.to("meta")),
    ):
        copy = pickle.loads(pickle.dumps(placed))
        assert jax.tree.structure(copy) == jax.tree.structure(placed)
        assert (copy.device, copy.dtype) == (placed.device, placed.dtype)
        assert copy[0].kernel.sharding == placed[0].kernel.sharding


def test_a_pickle_from_an_absent_device_warns_and_keeps_its_weights(model, monkeypatch):
    data = pickle.dumps(model.to("cpu:3"))
    monkeypatch.setattr(jax, "devices", lambda backend=None: CPU[:2])
    with pytest.warns(UserWarning, match="cpu:3, which is absent"):
        copy = pickle.loads(data)
    assert copy.device == jax.local_devices()[0]
    np.testing.assert_array_equal(copy[0].kernel, model[0].kernel)


def test_a_copy_stays_where_it_is_keys_included():
    model = tm.nn.Sequential(tm.nn.Linear(2, features_in=2), tm.nn.Dropout(0.5)).init(0)
    assert not any(leaf.committed for leaf in jax.tree.leaves(model.copy()))
    for leaf in jax.tree.leaves(model.to("cpu:1").copy()):
        assert leaf.devices() == {jax.devices()[1]}
