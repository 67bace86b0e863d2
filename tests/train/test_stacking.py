"""An `Optimizer` on a `Scan`, against plain Optax on a list of layers."""

import functools
import pickle

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import treemod as tm
from tests.trees import assert_close
from treemod import nn

X = np.linspace(-1, 1, 8, dtype="float32").reshape(2, 4)


def matrices(params):
    return jax.tree.map(lambda weight: weight.ndim > 1, params)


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
    model = model.copy().shard(mesh, {"block.kernel": P(None, "a", "b")})
    opt, entries = tm.Optimizer(TX, unstack=True).init(model), step._cache_size()
    meta = tm.Optimizer(TX, unstack=True).init(model.to("meta"))
    before = [leaf.sharding for leaf in jax.tree.leaves((model, opt))]
    after = assert_two_steps_match(TX, model, opt)
    assert [leaf.sharding for leaf in jax.tree.leaves(after)] == before
    assert [leaf.sharding for leaf in jax.tree.leaves(meta)] == before[1:]
    assert (before[1].spec, step._cache_size()) == (P("a", "b"), entries + 1)


@pytest.mark.parametrize("unstack", [None, True])
def test_it_resumes_from_a_checkpoint_and_from_a_pickle(model, unstack, tmp_path):
    fresh = tm.Optimizer(TX, unstack=unstack)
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


def test_labels_may_name_a_copy(model):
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


def test_a_stack_may_be_meant_as_one_weight(model):
    opt = tm.Optimizer(TX, unstack=False).init(model)
    assert_two_steps_match(TX, model.copy(), opt, lambda model: model.copy().state_dict())


def test_a_copy_and_another_weight_with_one_path_are_refused(model):
    opt, renamed = tm.Optimizer(optax.sgd(0.5), unstack=True), {"a": model, "a_1_kernel": X}
    with pytest.raises(ValueError, match=r"'a.block.kernel'.*'a.1.kernel'.*Rename"):
        opt.init({"a": model, "a.1.kernel": X})
    after, _ = jax.jit(opt.init(renamed).update)(renamed, renamed)
    np.testing.assert_array_equal(after["a_1_kernel"], X / 2)


@pytest.mark.parametrize("unstack", [None, True])
def test_an_ensemble_is_unstacked_under_vmap(model, unstack):
    ensemble = jax.tree.map(
        lambda leaf: np.asarray(leaf) * np.float32([1, 2, 3]).reshape(3, 1, 1, 1), model
    )
    assert tm.Optimizer(optax.adam(0.1)).init(ensemble).state[0].mu["block.kernel"].ndim == 4
    opt = tm.Optimizer(TX, unstack=unstack)
    with pytest.raises(ValueError, match=r"'block.kernel'.*jax.vmap\(opt.init\)"):
        opt.init(ensemble)
    after, _ = jax.jit(jax.vmap(lambda member: step(member, opt.init(member))))(ensemble)
    before, after = (
        as_list(jax.tree.map(lambda w: np.asarray(w)[2], m)) for m in (ensemble, after)
    )
    for path, weight in plain_step(TX, before, TX.init(before))[0].items():
        np.testing.assert_allclose(after[path], weight, atol=1e-6)


# By default.


def each_leaf(f):
    return optax.stateless(lambda grads, _: jax.tree.map(f, grads))


def whole_tree(f):
    return optax.stateless(lambda grads, _: jax.tree.map(lambda grad: grad * f(grads), grads))


def all_but_the_middle_layer(params):
    return jax.tree.map_with_path(lambda keys, _: getattr(keys[-1], "idx", 0) != 1, params)


def by_rank(params):
    return jax.tree.map(lambda weight: min(weight.ndim, 2), params)


SGD, CLIP, ADAMW = optax.sgd(0.1), optax.clip_by_global_norm(0.5), optax.adamw(0.1)
SAME = {
    "clipped adamw": optax.chain(CLIP, optax.adamw(optax.cosine_decay_schedule(0.1, 9))),
    "mask by path": optax.adamw(0.1, mask=lambda params: {p: "kernel" in p for p in params}),
    "flag by leaf": optax.chain(optax.zero_nans(), SGD),
    "in a branch": optax.apply_if_finite(optax.chain(CLIP, SGD), 1),
    "accumulating": optax.MultiSteps(optax.chain(CLIP, SGD), 2),
    "lookahead": optax.lookahead(SGD, 2, 0.5),
    "largest of all": whole_tree(optax.tree.max),
    "with a value": optax.chain(SGD, optax.contrib.reduce_on_plateau()),
}
DIFFERENT = {
    "mask by rank": optax.adamw(0.1, weight_decay=0.5, mask=matrices),
    "labels by rank": optax.partition({1: optax.sgd(0.2), 2: SGD}, by_rank),
    "mask by position": optax.chain(optax.masked(SGD, all_but_the_middle_layer)),
    "mask in lookahead": optax.lookahead(optax.adamw(0.1, weight_decay=1, mask=matrices), 2, 0.5),
    "norm by leaf, then of all": optax.chain(optax.clip_by_block_rms(0.1), CLIP, SGD),
    "norm in a branch": optax.apply_if_finite(optax.lamb(0.1), 1),
    "state by leaf": optax.novograd(0.1),
    "first state by rank": optax.GradientTransformation(
        lambda params: jax.tree.map(lambda w: jnp.full_like(w, w.ndim), params),
        lambda grads, state, _: (state, state),
    ),
    "size of a leaf": each_leaf(lambda grad: grad / grad.size),
    "sum of ones": each_leaf(lambda grad: grad / jnp.ones_like(grad).sum()),
    "sum over an axis": each_leaf(lambda grad: grad - grad.sum(0, keepdims=True)),
    "number of leaves": whole_tree(lambda grads: 1 / len(jax.tree.leaves(grads))),
    "sum of norms": whole_tree(lambda g: 1 / sum(map(optax.tree.norm, jax.tree.leaves(g)))),
    "sum of maxima": whole_tree(lambda g: 1 / sum(map(jnp.max, jax.tree.leaves(g)))),
    "largest sum": whole_tree(lambda g: optax.tree.max(jax.tree.map(jnp.sum, g))),
    "sum of the first leaf": whole_tree(lambda grads: jax.tree.leaves(grads)[0].sum()),
    "norm unless given a value": optax.GradientTransformationExtraArgs(
        lambda _: (),
        lambda grads, state, _, value=None: (
            jax.tree.map(lambda g: g / (g.max() if value is None else value), grads),
            state,
        ),
    ),
    "noise": optax.noisy_sgd(0.1, key=0),
}


def lists_of(array, depth):
    return [lists_of(part, depth - 1) for part in array] if depth else array


@pytest.mark.parametrize("name", SAME | DIFFERENT)
@pytest.mark.slow
def test_a_stack_is_kept_whole_only_if_that_changes_nothing(name):
    tx, model = (SAME | DIFFERENT)[name], filled(shapes(nn.Scan(nn.Linear(4), 3)))
    opt = tm.Optimizer(tx).init(model.to("meta"))
    assert opt._tx.stacking == ("whole" if name in SAME else "lists")
    extra = {"value": 1.0} if name == "with a value" else {}
    params = {path: lists_of(np.asarray(w), 1) for path, w in model.state_dict().items()}

    @jax.jit
    def two_steps(model, params):
        opt = tm.Optimizer(tx).init(model)
        params = optax.LookaheadParams.init_synced(params) if "lookahead" in name else params
        state = tx.init(params)
        for _ in range(2):
            model, opt = opt.update(model, model, **extra)
            updates, state = tx.update(getattr(params, "fast", params), state, params, **extra)
            params = optax.apply_updates(params, updates)
        return model.state_dict(), getattr(params, "fast", params)

    ours, theirs = two_steps(model, params)
    for path in ours:
        np.testing.assert_allclose(ours[path], theirs[path], rtol=1e-4, atol=1e-5, equal_nan=False)


def test_a_norm_of_the_only_weight_is_told_from_a_global_norm(model):
    for tx, stacking in ((CLIP, "whole"), (optax.clip_by_block_rms(0.1), "lists")):
        assert tm.Optimizer(tx).init(model)._tx.stacking == stacking


def test_nested_stacks_are_nested_lists():
    model = filled(shapes(nn.Scan(nn.Scan(nn.Linear(4, use_bias=False), 3), 2)))
    kernel = np.array(model.block.block.kernel)
    whole = tm.Optimizer(optax.chain(CLIP, ADAMW)).init(model)
    assert whole.state[1][0].mu["block.block.kernel"].shape == (2, 3, 4, 4)
    after, opt = step(model, tm.Optimizer(optax.novograd(0.1)).init(model))
    squares = (kernel**2).sum((2, 3), keepdims=True)
    np.testing.assert_allclose(opt.state[0].nu["block.block.kernel"], squares[..., 0, 0], 1e-5)
    np.testing.assert_allclose(after.block.block.kernel, kernel * (1 - 0.1 / squares**0.5), 1e-5)


def test_labels_from_a_selector_reach_each_copy(model):
    model = nn.Sequential(body=model, head=model.copy())
    labels = {p: p in model.parameters("head").state_dict() for p in model.state_dict()}
    tx = optax.partition({False: optax.sgd(0.0), True: optax.lamb(0.1)}, labels)
    after, _ = jax.jit(tm.Optimizer(tx).init(model).update)(model, model)
    np.testing.assert_array_equal(after.body.block.kernel, model.body.block.kernel)
    old, new = (np.asarray(each.head.block.kernel) for each in (model, after))
    moved, size = (np.linalg.norm(each, axis=(1, 2)) for each in (new - old, old))
    np.testing.assert_allclose(moved, 0.1 * size, rtol=1e-4)


def test_a_mask_that_takes_a_list_for_an_array_is_told_what_to_write():
    def decay(mask):
        return optax.add_decayed_weights(-0.5, mask)

    model = nn.Scan(nn.Linear(4), 2).init(0, X).map(jnp.ones_like)
    tx = decay(lambda params: {path: w.ndim > 1 for path, w in params.items()})
    with pytest.raises(AttributeError, match=r"(?s)'block.kernel', as a list.*=False") as caught:
        tm.Optimizer(tx).init(model)
    advised = decay(eval(caught.value.__notes__[-1].split("`mask=")[1].split("`")[0]))
    for opt, bias in ((tm.Optimizer(advised), 1), (tm.Optimizer(tx, unstack=False), 0.5)):
        after, _ = opt.init(model).update(model.map(jnp.zeros_like), model)
        assert (after.block.kernel == 0.5).all()
        assert (after.block.bias == bias).all()


def test_an_extra_argument_cannot_get_around_the_proof(model):
    def update(grads, state, params, *, normalize=False, rate=1.0, **_):
        return jax.tree.map(lambda g: -rate * g / (g.max() if normalize else 1), grads), state

    tx = optax.GradientTransformationExtraArgs(lambda _: (), update)
    opt, kernel = tm.Optimizer(tx).init(model), np.asarray(model.block.kernel)
    after, _ = opt.update(model, model, rate=0.5, value=1.0, grad=model, value_fn=np.sum)
    np.testing.assert_array_equal(after.block.kernel, kernel / 2)
    with pytest.raises(ValueError, match=r"given `normalize=`.*unstack=True.*unstack=False"):
        opt.update(model, model, normalize=True)
    for unstack, axes in ((True, (1, 2)), (False, None)):
        opt = tm.Optimizer(tx, unstack=unstack).init(model)
        after, _ = opt.update(model, model, normalize=True)
        expected = kernel - kernel / kernel.max(axes, keepdims=True)
        np.testing.assert_allclose(after.block.kernel, expected, atol=1e-6)


def test_gradients_by_example_cannot_get_around_the_proof(model):
    tx = optax.stateless_with_tree_map(lambda g, w: -g.mean(0) if g.ndim > w.ndim else -g)
    grads = {"block.kernel": np.stack([model.block.kernel] * 3)}
    with pytest.raises(ValueError, match=r"a gradient for each example.*unstack=True"):
        tm.Optimizer(tx).init(model).update(grads, model)
    for opt in (tm.Optimizer(tx, unstack=True), tm.Optimizer(optax.contrib.dpsgd(1, 99, 0, 0))):
        after, _ = jax.jit(opt.init(model).update)(grads, model)
        np.testing.assert_allclose(after.block.kernel, 0, atol=1e-6)


def test_map_params_sees_the_lists(model):
    opt = tm.Optimizer(TX).init(model)
    after = opt.map_params(lambda params: {p: layers[::-1] for p, layers in params.items()}, model)
    np.testing.assert_array_equal(after.block.kernel, np.asarray(model.block.kernel)[::-1])
    with pytest.raises(ValueError, match=r"(?s)right shape for block.kernel.*jax.tree.map"):
        opt.map_params(lambda params: {p: 2 * layers for p, layers in params.items()}, model)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_the_state_of_split_copies_stays_split_or_is_refused(axis_type):
    def share_of_one_device(opt):
        arrays = [leaf for leaf in jax.tree.leaves(opt) if leaf.ndim]
        return {leaf.addressable_shards[0].data.size / leaf.size for leaf in arrays}

    mesh = jax.make_mesh((4,), ("data",), axis_types=(axis_type,))
    model = nn.Stack(nn.Linear(128, use_bias=False, features_in=128), 4).init(0)
    split, lamb = model.shard(mesh, {"**.kernel": P("data")}), optax.lamb(0.1)
    for opt in (tm.Optimizer(lamb), tm.Optimizer(ADAMW, unstack=True)):
        for init in (opt.init, jax.jit(opt.init), lambda m, opt=opt: opt.init(m.to("meta"))):
            with pytest.raises(ValueError, match=r"'module.kernel' are split.*shard.*=False"):
                init(split)
    assert share_of_one_device(tm.Optimizer(ADAMW).init(split)) == {0.25}
    assert share_of_one_device(tm.Optimizer(lamb, unstack=False).init(split)) == {0.25}
    assert share_of_one_device(tm.Optimizer(lamb).init(model.shard(mesh))) == {0.25}
    stateless = tm.Optimizer(optax.chain(optax.clip_by_block_rms(9), optax.sgd(1.0))).init(split)
    after, _ = jax.jit(stateless.update)(split, split)
    assert share_of_one_device(after) == {0.25}
    assert not np.any(after.module.kernel)


@pytest.mark.parametrize("tx", [TX, optax.contrib.muon(0.1)], ids=["same rules", "other rules"])
def test_a_checkpoint_of_whole_stacks_says_how_to_open_it(model, tx, tmp_path):
    whole = tm.Optimizer(tx, unstack=False).init(model)
    saved = whole.map(jnp.ones_like)
    tm.save({"opt": saved}, path := tmp_path / "opt.safetensors")
    with pytest.raises(ValueError, match=r"tm.Optimizer\(tx, unstack=False\).init\(model\)"):
        tm.load({"opt": tm.Optimizer(tx).init(model)}, path)
    assert_close(tm.load({"opt": whole}, path)["opt"], saved)


class TestMasksByName:
    @staticmethod
    def moved(name_of, *others):
        """A kernel and a bias that start at 1, after a step that only decays the kernels."""

        def mask(params):
            return jax.tree.map_with_path(lambda keys, _: "bias" not in name_of(keys), params)

        tx = optax.chain(*others, optax.adamw(0.1, weight_decay=1.0, mask=mask))
        model = nn.Scan(nn.Linear(4), 2).init(0, X).map(jnp.ones_like)
        after, _ = tm.Optimizer(tx).init(model).update(model.map(jnp.zeros_like), model)
        return [np.unique(leaf).item() for leaf in jax.tree.leaves(after)]

    @pytest.mark.parametrize("name_of", [lambda k: k[-1].key, lambda k: str(k[-1])])
    def test_the_last_key_names_the_weight_for_an_elementwise_optimizer(self, name_of):
        assert self.moved(name_of) == pytest.approx([0.9, 1])

    def test_for_one_that_goes_by_leaf_it_is_refused_and_the_advice_works(self):
        by_leaf = optax.clip_by_block_rms(1.0)
        with pytest.raises(ValueError, match=r"last key.*`keys\[0\].key`"):
            self.moved(lambda keys: str(keys[-1]), by_leaf)
        assert self.moved(lambda keys: keys[0].key, by_leaf) == pytest.approx([0.9, 1])

    def test_also_if_it_takes_the_loss(self):
        others = optax.clip_by_block_rms(1.0), optax.contrib.reduce_on_plateau()
        with pytest.raises(ValueError, match="last key"):
            self.moved(lambda keys: str(keys[-1]), *others)

    def test_numpy_does_not_take_a_list_for_a_matrix(self, model):
        tx = optax.add_decayed_weights(1, lambda ws: {p: np.ndim(w) > 2 for p, w in ws.items()})
        with pytest.raises(TypeError, match=r"jax\.tree\.map"):
            tm.Optimizer(optax.chain(tx, optax.clip_by_block_rms(1.0))).init(model)
