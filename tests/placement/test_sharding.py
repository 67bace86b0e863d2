"""`shard`: how leaves are split, that they are born split, and what it refuses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import treemod as tm
from treemod import nn
from treemod.init.sampling import LONG_ROW

X = np.ones((8, 32), np.float32)


class Weights(tm.Module):
    w: object = tm.Parameter.node()


def part(array):
    return array.sharding.shard_shape(array.shape)


def shape(*sizes):
    return jax.ShapeDtypeStruct(sizes, "float32")


def build():
    return nn.Sequential(nn.Linear(32), nn.Sequential(nn.Linear(32), nn.Linear(6)))


@pytest.fixture(scope="module")
def model():
    return build().init(0, X)


@pytest.mark.parametrize(
    ("mesh", "whole", "expected"),
    [
        ((4,), (32, 64), (32, 16)),
        ((4,), (130, 16), (130, 4)),  # the longest axis that divides
        ((4,), (512,), (512,)),  # too small to be worth it
        ((4,), (), ()),
        ((2, 2), (32, 64), (32, 16)),
        ((2, 2), (130, 30), (65, 30)),  # as much of the mesh as divides
        ((1, 4), (32, 64), (32, 16)),
    ],
)
def test_the_default_split(mesh, whole, expected):
    mesh = jax.make_mesh(mesh, ("a", "b")[: len(mesh)])
    assert part(Weights(shape(*whole)).shard(mesh).w) == expected


def test_the_default_never_splits_the_axis_that_scan_runs_along(cpu_mesh):
    stack = nn.Scan(Weights(shape(32, 32)), 64).shard(cpu_mesh)
    assert part(stack.block.w) == (64, 8, 32)


def test_a_large_array_that_cannot_be_split_warns(cpu_mesh):
    with pytest.warns(UserWarning, match=r"'w', of shape \(33, 33\), has no axis"):
        assert part(Weights(shape(33, 33)).shard(cpu_mesh).w) == (33, 33)


def test_the_first_rule_wins_and_the_rest_is_replicated(model, cpu_mesh):
    is_matrix = tm.all_of(nn.Linear, lambda field: field.value.ndim == 2)
    rules = {"0.kernel": P(None, "data"), is_matrix: P("data")}
    for split in (model.shard(cpu_mesh, rules), build().shard(cpu_mesh, rules).init(0, X)):
        assert {path: part(x) for path, x in split.state_dict().items()} == {
            "0.kernel": (32, 8),
            "0.bias": (32,),
            "1.0.kernel": (8, 32),
            "1.0.bias": (32,),
            "1.1.kernel": (8, 6),
            "1.1.bias": (6,),
        }
        assert split.device == NamedSharding(cpu_mesh, P())
        np.testing.assert_array_equal(split[1][0].kernel, model[1][0].kernel)


def test_rules_start_at_the_module_that_was_sharded(cpu_mesh):
    inner = nn.Linear(32).shard(cpu_mesh, {"kernel": P("data")})
    assert part(nn.Sequential(inner).init(0, X)[0].kernel) == (8, 32)


def test_to_takes_a_sharding_and_brings_a_sharded_model_back(model, cpu_mesh):
    sharding = NamedSharding(cpu_mesh, P("data"))
    split = model[0].to(sharding)
    assert (split.device, part(split.kernel), part(split.bias)) == (sharding, (8, 32), (8,))
    back = model.shard(cpu_mesh).to("cpu:1")
    assert jax.tree.structure(back) == jax.tree.structure(model.to("cpu:1"))
    assert back.device == jax.devices()[1]


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_shard_takes_effect_under_jit_and_an_eager_call_is_right(model, axis_type):
    mesh = jax.make_mesh((4,), ("data",), axis_types=(axis_type,))
    split = jax.jit(lambda layer: layer.shard(mesh))(model[0])
    assert part(split.kernel) == (8, 32)
    y = split(tm.safe_to(X, NamedSharding(mesh, P("data"))))
    np.testing.assert_allclose(y, X @ np.asarray(model[0].kernel), atol=1e-5)


@pytest.mark.parametrize(
    ("rules", "error", "message"),
    [
        ({"0.kernel": P("modle")}, ValueError, "'modle' that the mesh lacks.*'data': 4"),
        ({"0.kernel": P("data", "data")}, ValueError, "'data' twice"),
        ({"**.kernel": P(None, "data")}, ValueError, r"'1.1.kernel'.*axis 1 \(6\).*4 parts"),
        ({"0": P(None, "data")}, ValueError, r"'0.bias' has shape \(32,\), which is too few"),
        ({"0.kernal": P("data")}, ValueError, "matches no path.*0.kernel"),
        ({"0.kernel": "data"}, TypeError, "PartitionSpec"),
        ({3: P("data")}, TypeError, "not a selector"),
        ([P("data")], TypeError, "is a dict"),
    ],
)
def test_bad_rules_before_or_after_init(model, cpu_mesh, rules, error, message):
    with pytest.raises(error, match=message):
        model.shard(cpu_mesh, rules)
    with pytest.raises(error, match=message):
        build().shard(cpu_mesh, rules).init(0, X)


def test_shard_takes_only_a_mesh(model):
    with pytest.raises(TypeError, match="takes a mesh"):
        model.shard(jax.devices())


@pytest.mark.parametrize(
    ("axis_type", "set_mesh"), [(AxisType.Auto, False), (AxisType.Explicit, True)]
)
def test_no_device_holds_a_large_array_whole_while_it_is_drawn(monkeypatch, axis_type, set_mesh):
    size = (4100, LONG_ROW // 4096)
    programs, jit = [], jax.jit

    def recording_jit(f, **options):
        def run(*args):
            programs.append(jit(f, **options).lower(*args).compile())
            return programs[-1](*args)

        return run if "out_shardings" in options else jit(f, **options)

    mesh = jax.make_mesh((4,), ("data",), axis_types=(axis_type,))
    recipe = Weights(tm.Initializer(tm.initializers.lecun_uniform(), size))
    monkeypatch.setattr(jax, "jit", recording_jit)
    with jax.set_mesh(mesh if set_mesh else None):
        split = recipe.shard(mesh).init(0).w
    monkeypatch.undo()
    (program,) = programs
    memory = program.memory_analysis()
    assert memory.temp_size_in_bytes < split.nbytes
    assert memory.output_size_in_bytes == split.nbytes // 4
    assert f"[{size[0]},{size[1]}]" not in program.as_text()
    np.testing.assert_array_equal(split, recipe.init(0).w)


def test_state_keeps_its_sharding_through_an_eager_apply(cpu_mesh):
    class Last(tm.Module):
        seen: jax.Array = tm.State.node()

        def __call__(self, x):
            self.seen = x

    before = Last(jnp.asarray(X)).shard(cpu_mesh)
    _, after = before.apply(tm.safe_to(X, NamedSharding(cpu_mesh, P("data"))))
    assert after.seen.sharding == before.seen.sharding


def test_other_layers_work_under_rules_on_explicit_axes():
    x = X.reshape(4, 2, 32) * np.linspace(-1, 1, 32, dtype="f4")
    layers = nn.LoRA(nn.Linear(32), 4), nn.LayerNorm(), nn.GRU(32), nn.ConvTranspose(32, (2,))
    model = nn.Sequential(*layers).init(0, x)
    mesh = jax.make_mesh((2, 2), ("data", "model"))
    rules = {"3.kernel": P(None, "model"), "**.bias": P("data"), tm.Parameter: P("model")}
    call = jax.jit(lambda model, x: model(x))
    y = call(model.shard(mesh, rules), tm.safe_to(x, NamedSharding(mesh, P("data"))))
    np.testing.assert_allclose(y, call(model, x), atol=1e-5)
