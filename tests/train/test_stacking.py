"""An `Optimizer` on a `Scan`, against plain Optax on a list of layers."""

import functools
import pickle

import cloudpickle
import jax
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import treemod as tm
from treemod import nn

X = np.linspace(-1, 1, 8, dtype="float32").reshape(2, 4)


def matrices(params):
    return {path: weight.ndim > 1 for path, weight in params.items()}


# It goes by rank and by norm, and has state.
TX = optax.chain(
    optax.add_decayed_weights(0.5, matrices), optax.clip_by_block_rms(0.1), optax.sgd(0.1, 0.9)
)


def filled(meta):
    random = np.random.default_rng(0)
    return jax.tree.map(lambda x: jax.device_put(random.normal(size=x.shape).astype("f4")), meta)


def shapes(model):
    return jax.eval_shape(lambda: model.init(0, X))


@pytest.fixture(scope="module")
def model():
    return filled(shapes(nn.Scan(nn.Linear(4, use_bias=False), 2)))


def as_list(model):
    return {f"{i}.kernel": kernel for i, kernel in enumerate(np.asarray(model.block.kernel))}


@functools.partial(jax.jit, donate_argnums=(0, 1))
def step(model, opt):
    return opt.update(model, model)


@functools.partial(jax.jit, static_argnums=0)
def plain_step(tx, params, state):
    updates, state = tx.update(params, state, params)
    return optax.apply_updates(params, updates), state


def assert_two_steps_match(tx, model, opt, as_list=as_list):
    params = as_list(model)
    state = tx.init(params)
    for _ in range(2):
        model, opt = step(model, opt)
        params, state = plain_step(tx, params, state)
    assert jax.tree.structure(opt.state) == jax.tree.structure(state)
    for path, weight in as_list(model).items():
        np.testing.assert_allclose(weight, params[path], atol=1e-5, err_msg=path)
    return model, opt


def test_muon_sees_the_matrices_of_a_list(model):
    tx = optax.contrib.muon(0.1)
    assert_two_steps_match(tx, model.copy(), tm.Optimizer(tx, unstack=True).init(model))


def test_nested_stacks_beside_another_weight():
    def as_lists(model):
        bias = np.asarray(model.deep.block.block.bias)
        copies = {f"deep.{i}.{j}.bias": bias[i, j] for i, j in np.ndindex(2, 2)}
        return {"head.kernel": np.array(model.head.kernel), **copies}

    deep, head = nn.Scan(nn.Scan(nn.Linear(4), 2), 2), nn.Linear(4, use_bias=False)
    model = filled(shapes(nn.Sequential(deep=deep, head=head))).freeze("deep.**.kernel")
    assert_two_steps_match(TX, model, tm.Optimizer(TX, unstack=True).init(model), as_lists)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_state_is_split_like_its_copy(model, axis_type):
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(axis_type,) * 2)
    model = model.copy().shard(mesh, {"block.kernel": P("a", None, "b")})
    opt, entries = tm.Optimizer(TX, unstack=True).init(model), step._cache_size()
    meta = tm.Optimizer(TX, unstack=True).init(model.to("meta"))
    before = [leaf.sharding for leaf in jax.tree.leaves((model, opt))]
    after = assert_two_steps_match(TX, model, opt)
    assert [leaf.sharding for leaf in jax.tree.leaves(after)] == before
    assert [leaf.sharding for leaf in jax.tree.leaves(meta)] == before[1:]
    assert (before[1].spec, step._cache_size()) == (P(None, "b"), entries + 1)


def test_it_resumes_from_a_checkpoint_and_from_a_pickle(model, tmp_path):
    fresh = tm.Optimizer(TX, unstack=True)
    model, opt = step(model.copy(), fresh.init(model))
    tm.save(opt, tmp_path / "opt.safetensors")
    loaded = tm.load(fresh.init(model.to("meta")), tmp_path / "opt.safetensors")
    copies = loaded, pickle.loads(cloudpickle.dumps(opt)), opt
    *resumed, expected = (step(model.copy(), each)[0].block.kernel for each in copies)
    np.testing.assert_array_equal(resumed, [expected] * 2)


def test_gradients_by_example_keep_their_first_axis(model):
    def mean(grads, state, params):
        return {path: -grad.mean(0) for path, grad in grads.items()}, state

    opt = tm.Optimizer(optax.GradientTransformation(lambda _: (), mean), unstack=True).init(model)
    grads = {"block.kernel": np.stack([model.block.kernel] * 2)}
    assert not np.any(jax.jit(opt.update)(grads, model)[0].block.kernel)


@pytest.mark.parametrize(
    ("tx", "paths"),
    [
        (optax.contrib.muon(0.1), "block.kernel, block.bias"),
        (optax.novograd(0.1), "block.kernel, block.bias"),
        (optax.adamw(0.1, mask=matrices), "block.bias"),
        (optax.chain(optax.clip_by_global_norm(1), optax.lars(0.1)), "block.kernel, block.bias"),
        (optax.apply_if_finite(optax.lamb(0.1), 1), "block.kernel, block.bias"),
        (optax.lookahead(optax.adamw(0.1, mask=matrices), 2, 0.5), "block.bias"),
        (optax.chain(optax.centralize(), optax.contrib.reduce_on_plateau()), "block.bias"),
    ],
    ids=[
        "labels by rank",
        "state by weight",
        "mask by rank",
        "norm by weight",
        "in a branch",
        "mask in a wrapper",
        "with a value",
    ],
)
def test_it_warns_where_stacking_matters(tx, paths):
    meta = nn.Scan(nn.Linear(4), 2, device="meta").init(0, X)
    with pytest.warns(UserWarning, match=f"weight: {paths}\\. .*unstack=True.*unstack=False"):
        default = tm.Optimizer(tx).init(meta)
    assert tm.Optimizer(tx, unstack=False).init(meta).state_dict() == default.state_dict()


def test_labels_are_written_for_the_paths_that_the_warning_shows(model):
    with pytest.warns(UserWarning, match=r"labels for paths such as '0\.kernel'"):
        tm.Optimizer(optax.novograd(0.1)).init(model)
    tx = optax.partition(
        {1: optax.novograd(0.1), 2: optax.sgd(0.1)}, {"0.kernel": 1, "1.kernel": 2}
    )
    assert_two_steps_match(tx, model.copy(), tm.Optimizer(tx, unstack=True).init(model))


def test_optaxs_functions_of_the_weights_give_a_model(model):
    tx, evaluated = optax.contrib.schedule_free_sgd(0.1), optax.contrib.schedule_free_eval_params
    model, opt = assert_two_steps_match(
        tx, model.copy(), tm.Optimizer(tx, unstack=True).init(model)
    )
    after = opt.map_params(lambda params: evaluated(opt.state, params), model)
    for path, weight in evaluated(opt.state, as_list(model)).items():
        np.testing.assert_allclose(as_list(after)[path], weight, rtol=1e-6)
    with pytest.raises(ValueError, match=r"right shape for 0\.kernel, 1\.kernel"):
        opt.map_params(lambda _: model.state_dict(), model)


def test_it_is_quiet_where_stacking_changes_nothing():
    meta = nn.Scan(nn.Linear(4), 2, device="meta").init(0, X)
    by_path = optax.adamw(0.1, mask={"block.kernel": True, "block.bias": False})
    tx = optax.chain(optax.zero_nans(), optax.clip_by_global_norm(1), by_path)
    assert tm.Optimizer(tx).init(meta).state[2][0].mu["block.bias"].shape == (2, 4)
    assert tm.Optimizer(optax.contrib.dpsgd(0.1, 1.0, 1.0, 0)).init(meta).initialized


def test_a_stack_may_be_meant_as_one_weight(model):
    opt = tm.Optimizer(TX, unstack=False).init(model)
    assert_two_steps_match(TX, model.copy(), opt, lambda model: model.copy().state_dict())


def test_a_copy_and_another_weight_with_one_path_are_refused(model):
    opt, renamed = tm.Optimizer(optax.sgd(0.5), unstack=True), {"a": model, "a_1_kernel": X}
    with pytest.raises(ValueError, match=r"'a.block.kernel'.*'a.1.kernel'.*Rename"):
        opt.init({"a": model, "a.1.kernel": X})
    after, _ = jax.jit(opt.init(renamed).update)(renamed, renamed)
    np.testing.assert_array_equal(after["a_1_kernel"], X / 2)


def test_an_ensemble_is_unstacked_under_vmap(model):
    ensemble = jax.tree.map(
        lambda leaf: np.asarray(leaf) * np.float32([1, 2, 3]).reshape(3, 1, 1, 1), model
    )
    opt = tm.Optimizer(TX, unstack=True)
    with pytest.raises(ValueError, match=r"'block.kernel'.*jax.vmap\(opt.init\)"):
        opt.init(ensemble)
    after, _ = jax.jit(jax.vmap(lambda member: step(member, opt.init(member))))(ensemble)
    before, after = (
        as_list(jax.tree.map(lambda w: np.asarray(w)[2], m)) for m in (ensemble, after)
    )
    for path, weight in plain_step(TX, before, TX.init(before))[0].items():
        np.testing.assert_allclose(after[path], weight, atol=1e-6)
