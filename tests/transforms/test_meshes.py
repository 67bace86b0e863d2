"""Transforms over an axis that is split on an `Explicit` mesh, which is not set."""

import jax
import numpy as np
import pytest

import treemod as tm
from tests.nn.reference import assert_close, data
from treemod import nn

MESH = jax.make_mesh((2, 2), ("data", "model"))
AUTO = jax.sharding.Mesh(MESH.devices, MESH.axis_names)
X = data(2, 4)


def put(x, *spec, mesh=MESH):
    return jax.device_put(x, jax.NamedSharding(mesh, jax.P(*spec)))


def split_copies(model, mesh=MESH):
    return model.shard(mesh, {"**.kernel": jax.P("data")})


def dense(cls):
    return cls(nn.Linear(4, features_in=4, use_bias=False), 2)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("batch", [None, "model"])
def test_split_experts_share_a_batch(batch, wrap):
    stack = dense(nn.Stack).init(0)
    y = wrap(lambda stack, x: stack(x))(split_copies(stack), put(X, batch) if batch else X)
    assert_close(y, X @ np.asarray(stack.module.kernel))
    assert y.sharding.spec == jax.P("data", batch, None)
    assert jax.sharding.get_abstract_mesh().empty


def test_split_experts_under_an_eager_gradient_of_jaxs_ask_for_the_mesh():
    stack, grad = split_copies(dense(nn.Stack).init(0)), jax.grad(lambda stack: stack(X).sum())
    with pytest.raises(ValueError, match=r"with jax.set_mesh\(mesh\)"):
        grad(stack)
    with jax.set_mesh(MESH):
        assert_close(grad(stack).module.kernel, np.broadcast_to(X.sum(0)[:, None], (2, 4, 4)))


@pytest.mark.beyond_scan3
def test_a_scan_that_is_split_over_its_layers_gets_gradients_that_are():
    scan = dense(nn.Scan).init(0)
    first, second = np.asarray(scan.block.kernel)
    loss, grads = jax.jit(tm.value_and_grad(lambda scan: scan(X).sum()))(split_copies(scan))
    assert_close(loss, (X @ first @ second).sum())
    assert_close(np.asarray(grads.block.kernel)[0], np.outer(X.sum(0), second.sum(1)))
    assert grads.block.kernel.sharding.spec[0] == "data"


@pytest.mark.beyond_scan3
def test_split_experts_may_be_loops():
    stack = nn.Stack(dense(nn.Scan), 2).init(0)
    kernels = np.asarray(stack.module.block.kernel)
    y = jax.jit(lambda stack: stack(X))(split_copies(stack))
    assert_close(y, X @ kernels[:, 0] @ kernels[:, 1])


def test_split_experts_gain_the_weights_that_whole_ones_would():
    def adapted(stack):
        return stack.at[nn.Linear].apply(lambda layer: nn.LoRA(layer, 2)).init(1).module

    stack = dense(nn.Stack).init(0)
    lora = adapted(split_copies(stack))
    assert_close(lora.lora_a, adapted(stack).lora_a, tolerance=0)
    assert lora.base.kernel.sharding.spec[0] == "data"


def test_experts_and_a_batch_on_one_mesh_axis_are_refused_and_work_on_auto_axes():
    stack = dense(nn.Stack).init(0)
    with pytest.raises(ValueError, match=r"(?s)^Linear at 'module' cannot.*`Auto` axes"):
        split_copies(stack)(put(X, "data"))
    y = split_copies(stack, AUTO)(put(X, "data", mesh=AUTO))
    assert_close(y, X @ np.asarray(stack.module.kernel))


@pytest.mark.parametrize("layer", [nn.Conv(2, (2,), padding="VALID"), nn.AvgPool((2,))])
def test_a_length_that_the_mesh_does_not_divide_is_refused_and_works_on_auto_axes(layer):
    layer = layer.init(0, x := data(2, 4, 2))
    with pytest.raises(ValueError, match=r"(?s)cannot compute.*`Auto` axes") as refusal:
        layer(put(x, None, "model"))
    assert "float32[2, 4, 2]" in refusal.value.__notes__[-1]
    assert_close(layer(put(x, None, "model", mesh=AUTO)), layer(x))


def test_split_convolutions_are_refused_with_their_path_and_work_on_auto_axes():
    model = nn.Sequential(experts=nn.Stack(nn.Conv(2, (1,), use_bias=False), 2)).init(0, X)
    call = jax.jit(lambda model: model(X))
    with pytest.raises(ValueError, match=r"(?s)^Conv at 'experts.module' cannot.*Mesh\(mesh.dev"):
        call(split_copies(model))
    y = call(split_copies(model, AUTO))
    assert_close(y, X @ np.asarray(model.experts.module.kernel)[:, 0])


def test_a_stack_of_grouped_convolutions_says_why_it_refuses_a_split_batch():
    x = data(2, 4, 2)
    stack = nn.Stack(nn.Conv(2, (2,), feature_group_count=2), 3, device="meta").init(0, x)
    with pytest.raises(ValueError, match=r"Conv at 'module' cannot compute"):
        jax.eval_shape(lambda stack, x: stack(x), stack.shard(MESH), put(x, "data"))
