"""`loss=`: gradients, and the backward pass that made a NaN."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from jax.sharding import AxisType

import treemod as tm
from tests.summary.models import Block, around, assert_like_numpy, linear, rows_of
from tests.trees import assert_same

X = np.arange(-2, 6, dtype="float32").reshape(2, 4)


def squares(model, x):
    y, model = model.apply(x)
    return (abs(y).astype("float32") ** 2).sum(), model


def assert_gradients_match(model, x, loss=squares, rtol=1e-4):
    summary = model.tabulate(x, stats=True, loss=loss)
    (value, _), grads = jax.jit(tm.value_and_grad(loss, has_aux=True))(model, x)
    assert list(summary.gradient_stats) == list(grads.state_dict())
    for path, grad in grads.state_dict().items():
        norm = np.linalg.norm(np.asarray(grad).astype("complex128").ravel())
        assert summary.gradient_stats[path].norm == pytest.approx(norm, rel=rtol, abs=1e-4)
    assert f"Loss: {value:.4g}," in summary
    return summary, grads


def test_a_model_in_training_has_the_gradients_of_tm_grad_and_stays_as_it_was():
    model = tm.nn.Sequential(Block(4), linear(), head=linear()).init(0, X).freeze("1")
    before = model.copy()
    summary, grads = assert_gradients_match(model, X)
    assert_same(model, before)
    assert_like_numpy(summary.gradient_stats["head.kernel"], grads.head.kernel)
    ratio = np.linalg.norm(grads.head.kernel) / np.linalg.norm(model.head.kernel)
    line = next(line for line in reversed(summary.splitlines()) if line.startswith("  head"))
    assert float(line.split()[-1]) == pytest.approx(ratio, rel=0.01)
    assert len(rows_of(summary)["*"].calls) == 1  # the loss is no call of the model
    assert "no gradient" not in line and "1.kernel" not in summary.gradient_stats


class Odd(tm.Module):
    def __post_init__(self):
        self.phase = jnp.array([1 + 2j, -1j, 3, 0.5j])
        self.empty = jnp.zeros((0, 4))
        self.stack = tm.nn.Scan(linear(), 3)
        self.tied = tm.nn.Tied(tm.nn.Sequential(linear(), linear()), {"1.kernel": "0.kernel"})
        self.narrow = linear(dtype="bfloat16")

    phase: jax.Array = tm.Parameter.node(init=False)
    empty: jax.Array = tm.Parameter.node(init=False)

    def __call__(self, x):
        x = self.narrow(self.tied(self.stack(x))) + self.empty.sum()
        return x * self.phase[None] + 1


@pytest.mark.slow
def test_complex_empty_stacked_tied_and_16_bit_weights():
    model = Odd().init(0, X)
    summary, _ = assert_gradients_match(model, X)
    assert "tied.module.1.kernel" not in summary.leaf_stats
    assert_like_numpy(summary.leaf_stats["stack.block.kernel"], model.stack.block.kernel)
    assert "no gradient" not in summary.lower()


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.slow
def test_a_sharded_model(axis_type):
    mesh = jax.make_mesh((4,), ("data",), (axis_type,))
    model = linear(64, 32).shard(mesh).init(0)
    with jax.set_mesh(mesh):
        x = jax.device_put(np.ones((4, model.kernel.shape[0]), "float32"), jax.P("data"))
        assert_gradients_match(model, x)


def test_a_weight_that_the_loss_ignores_is_marked():
    model = tm.nn.Sequential(around(lambda layer, x: [layer(x), x][1]), head=linear()).init(0)
    summary, _ = assert_gradients_match(model, X)
    assert "No gradient: 0.layer.kernel, 0.layer.bias\n" in summary + "\n"
    assert summary.count("no gradient") == 2


def masked_root(x):
    """Its value is finite, but its gradient is NaN wherever `x` is negative."""
    return jnp.where(x > 0, jnp.sqrt(x), 0)


def finding(model, loss=squares):
    summary = model.init(0, X).tabulate(X, stats=True, loss=loss, width=200)
    assert "First NaN:" not in summary
    return summary.splitlines()[-1].removeprefix("First NaN in the backward pass: made by ")


def trap():
    return tm.nn.Sequential(linear(), root=tm.nn.Lambda(masked_root), out=linear())


@pytest.mark.parametrize(
    ("wrap", "path"),
    [
        (lambda: trap(), "root"),
        (lambda: tm.nn.Remat(trap()), "module.root"),
        pytest.param(lambda: tm.nn.Scan(trap(), 3), "block.root", marks=pytest.mark.slow),
        pytest.param(lambda: tm.nn.Stack(trap(), 2), "module.root", marks=pytest.mark.slow),
    ],
)
def test_the_module_whose_backward_pass_made_a_nan_is_named(wrap, path):
    assert finding(wrap()) == f"Lambda at {path}"


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        lambda layer, x: jax.jit(lambda layer, x: layer(x))(layer, x),
        lambda layer, x: jax.lax.cond(x.sum() > 0, layer, lambda x: x, x),
        lambda layer, x: jax.vmap(layer)(x),
    ],
)
def test_inside_the_transforms_of_jax(call):
    assert finding(around(call).replace(layer=trap())) == "Lambda at layer.root"


def test_a_nan_that_is_masked_on_its_way_back_is_not_blamed():
    harmless = tm.nn.Lambda(lambda x: masked_root(jax.nn.relu(x)))
    assert finding(tm.nn.Sequential(trap=trap(), harmless=harmless)) == "Lambda at trap.root"


def test_a_nan_of_the_loss_is_not_blamed_on_the_layer_whose_weight_it_reads():
    def penalized(model, x):
        return model(x).sum() + jnp.linalg.norm(model.bias)

    assert finding(tm.nn.Linear(4), penalized) == "the loss"
    summary = (
        linear().init(0).tabulate(X, stats=True, loss=lambda m, x: jnp.log(-(m(x) ** 2)).sum())
    )
    assert summary.endswith("First NaN: made by the loss")


def test_an_infinite_gradient_is_traced_too():
    model = tm.nn.Sequential(tm.nn.Linear(4), tm.nn.Lambda(jnp.sqrt)).init(0, X)
    summary = model.freeze("0.kernel").tabulate(0 * X, stats=True, loss=lambda m, x: m(x).sum())
    assert summary.endswith("First inf in the backward pass: made by Lambda at 1")
    assert rows_of(summary)["1"].marks == ("first inf, backward",)


def test_a_loss_must_be_a_scalar():
    model = linear().init(0)
    with pytest.raises(TypeError, match=r"returned float32\[2, 4\]. Reduce it, as with `.mean"):
        model.tabulate(X, stats=True, loss=lambda model, x: model(x))
    assert "Loss:" in model.tabulate(X, stats=True, loss=lambda model, x: model(x).mean())


def test_the_loss_does_not_run_in_the_precision_of_the_model():
    teacher = linear().init(1).map(lambda kernel: kernel * 1e5)
    model = linear().init(0).setup_mixed_precision(True, "float16")

    def loss(model, x):
        return ((model(x).astype("float32") - teacher(x) / 1e5) ** 2).mean(), None

    assert_gradients_match(model, X, loss)


def test_an_infinity_that_the_next_layer_turns_into_nan():
    model = tm.nn.Sequential(linear(), root=tm.nn.Lambda(lambda x: jnp.sqrt(abs(x)))).init(0)
    summary = model.tabulate(X * np.array([[0], [1]]), stats=True, loss=lambda m, x: m(x).sum())
    assert summary.endswith("First NaN in the backward pass: made by Lambda at root")


def test_no_one_is_blamed_for_sure_where_values_are_hidden():
    model = tm.nn.Sequential(linear(), tm.nn.Lambda(jnp.log)).init(0)
    summary = model.tabulate(X, stats=True, loss=lambda m, x: jax.vmap(m)(x).sum(), width=200)
    assert summary.endswith("by the loss, or by a module that it calls inside a JAX transform")
    assert "calls in one are blank" in summary


def test_a_nan_beside_the_loss_is_no_fault():
    summary = linear().init(0).tabulate(X, stats=True, loss=lambda m, x: (m(x).sum(), x / 0))
    assert "First" not in summary


def test_a_closed_blocks_ratio_leaves_out_its_frozen_weights():
    model = tm.nn.Sequential(block=tm.nn.Sequential(linear(), linear())).init(0).freeze("block.0")
    _, grads = tm.value_and_grad(squares, has_aux=True)(model, X)
    norms = [np.linalg.norm(ravel_pytree(each.block[1])[0]) for each in (grads, model)]
    lines = model.tabulate(X, stats=True, loss=squares, depth=1).splitlines()
    ratio = next(line for line in lines if "2 Parameter" in line).split()[-1]
    assert float(ratio) == pytest.approx(norms[0] / norms[1], rel=0.01)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.slow
def test_a_nan_is_found_on_a_mesh(axis_type):
    mesh = jax.make_mesh((4,), ("data",), (axis_type,))
    x = np.linspace(-1, 1, 8 * 64, dtype="float32").reshape(8, 64)
    model = tm.nn.Sequential(tm.nn.Linear(64), root=tm.nn.Lambda(masked_root)).init(0, x)
    x = jax.device_put(x, jax.NamedSharding(mesh, jax.P("data")))
    summary = model.shard(mesh).tabulate(x, stats=True, loss=lambda m, x: m(x).sum())
    assert summary.endswith("made by Lambda at root")


@pytest.mark.slow
def test_a_nan_is_found_under_the_users_mesh():
    def loss(model, x):
        return jax.lax.with_sharding_constraint(model(x), jax.P("data")).sum()

    model = trap().init(0)
    with jax.set_mesh(jax.make_mesh((2,), ("data",), (AxisType.Auto,))):
        assert finding(model, loss) == "Lambda at root"


@pytest.mark.slow
def test_a_branch_that_makes_only_an_infinity_is_not_blamed_for_a_nan():
    class Both(tm.Module):
        def __post_init__(self):
            self.zero = tm.nn.Linear(4, kernel_init=tm.initializers.zeros)
            self.root, self.trap = tm.nn.Lambda(jnp.sqrt), trap()

        def __call__(self, x):
            return self.root(self.zero(abs(x) + 1)) + self.trap(x)

    assert finding(Both(), lambda model, x: model(x).sum()) == "Lambda at trap.root"
