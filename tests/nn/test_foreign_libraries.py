"""What the users of each library expect of `Foreign`."""

import functools
import pickle

import equinox as eqx
import flax.linen as linen
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treemod as tm
from tests.nn.foreign_nets import (
    KEY,
    LinenNet,
    NnxModule,
    X,
    assert_close,
    in_equinox,
    needs_nnx,
    nnx,
)
from treemod.nn import Foreign


def paths(model, *selectors):
    return list((model.filter(*selectors) if selectors else model).state_dict())


def has_zeros(y):
    return bool(np.any(y == 0))


class Coder(linen.Module):
    def setup(self):
        self.down, self.up = linen.Dense(2), linen.Dense(4)
        self.first, self.second = linen.BatchNorm(momentum=0.5), linen.BatchNorm()

    def __call__(self, x, training=False):
        return self.first(self.down(x), not training)

    def decode(self, z, training=False):
        return self.second(self.up(z), not training)


class TestLinen:
    def test_the_mode_reaches_attributes_and_a_shared_layer_stays_shared(self):
        dense = linen.Dense(4)
        net = linen.Sequential([dense, dense, linen.Dropout(0.5, deterministic=True)])
        model = Foreign(net).init(0, X)
        assert paths(model, tm.Parameter) == ["params.layers_0.bias", "params.layers_0.kernel"]
        assert has_zeros(model.apply(X)[0])
        assert_close(model.eval()(X), net.apply({"params": model.params}, X))
        assert not has_zeros(model.eval()(X))

    def test_a_flag_that_the_caller_gives_wins(self):
        model = Foreign(linen.Dropout(0.5)).init(0, X)
        assert has_zeros(model.eval().apply(X, deterministic=False)[0])
        assert_close(model(X, True), X)

    def test_a_tuple_that_is_not_sown_is_refused_and_a_list_is_kept(self):
        class Net(linen.Module):
            pair: type

            @linen.compact
            def __call__(self):
                both = self.variable("memory", "both", lambda: self.pair(jnp.zeros(2)))
                both.value = self.pair(x + 1 for x in both.value)
                return both.value[1]

        with pytest.raises(TypeError, match=r"'memory\.both' is a tuple.*Hold a list"):
            Foreign(Net(tuple)).init(0, ())
        first, model = Foreign(Net(list)).init(0, ()).apply()
        assert model.apply()[0] == first + 1

    @pytest.mark.slow
    def test_float8_layers_predict_and_refuse_a_gradient(self):
        dense = linen.Dense(2, use_bias=False, dot_general_cls=linen.Fp8DirectDotGeneralOp)
        variables = jax.jit(dense.init)(KEY, X)
        model, predict = Foreign(dense, variables).init(0), jax.jit(lambda model: model(X))
        assert_close(predict(model), jax.jit(dense.apply)(variables, X))
        with pytest.raises(TypeError, match=r"float8 layers.*without `dot_general_cls`"):
            jax.eval_shape(tm.grad(lambda model: predict(model).sum()), model)
        plain = Foreign(dense.clone(dot_general_cls=None), {"params": variables["params"]})
        grad = jax.jit(tm.grad(lambda model: model(X).sum()))
        kernel = grad(plain.init(0).setup_mixed_precision()).params["kernel"]
        np.testing.assert_allclose(kernel[:, 0], X.sum(0), atol=0.1)

    @pytest.mark.slow
    def test_each_method_brings_its_own_variables(self):
        class Model(tm.Module):
            net: Foreign

            def __call__(self, x):
                return self.net.decode(self.net(x))

        def both(net, x):
            return net.decode(net(x, True), True)

        model = Model(Foreign(Coder())).init(0, X)
        variables = {"params": model.net.params, "batch_stats": model.net.stats}
        assert not np.any(model.net.stats["first"]["mean"])
        expected = Coder().apply(
            jax.tree.map(jnp.asarray, variables), X, method=both, mutable="batch_stats"
        )
        y, after = model.apply(X)
        assert_close((y, after.net.stats), expected)
        assert model.net.apply(X[:, :2], call_method="decode")[0].shape == (8, 4)
        with pytest.raises(AttributeError, match="no method 'decod'"):
            model.net.apply(X, call_method="decod")

    def test_a_bound_module_gives_its_variables_and_missing_ones_are_errors(self):
        net = LinenNet(0.5)
        variables = net.init(KEY, X, False)
        model = Foreign(net.bind(variables)).init(0, X)
        assert_close(model.eval()(X), net.apply(variables, X, False))
        with pytest.raises(TypeError, match="For weights alone"):
            Foreign(net, variables["params"])
        with pytest.raises(ValueError, match=r"no variable 'stats\.BatchNorm_0\.mean'"):
            Foreign(net, {"params": variables["params"]}).init(0, X)

    @pytest.mark.slow
    def test_pretrained_weights_gain_a_cache_to_decode_with(self):
        x, whole = X[None, :3], linen.MultiHeadAttention(2)
        variables = whole.init(KEY, x)
        model = Foreign(whole.clone(decode=True), variables).init(0, x).eval()
        assert "cache.cached_key" in paths(model, tm.Cache)
        with pytest.raises(tm.MutabilityError, match="'cache' in a plain call"):
            model(x[:, :1])
        expected = whole.apply(variables, x, mask=linen.make_causal_mask(x[..., 0]))
        for n in range(3):
            y, model = model.apply(x[:, n : n + 1])
            assert_close(y[:, 0], expected[:, n])

    def test_other_collections(self):
        class Net(linen.Module):
            @linen.compact
            def __call__(self, x):
                init = linen.with_partitioning(linen.initializers.ones, ("model",))
                w = self.param("w.0", init, (4,))
                self.variable(
                    "counts", "calls", jnp.zeros, (), int
                ).value += not self.is_initializing()
                self.sow("intermediates", "x", x)
                self.sow("seen", "x", x)
                self.sow("losses", "size", jnp.abs(w).sum())
                return x @ w

        model = Foreign(Net()).init(0, X)
        assert paths(model) == ["params.w_0", "state.counts.calls", "losses.size", "key"]
        for _ in range(2):
            _, model = model.apply(X, call_method=lambda model, x: model(x) + model(x[:2]).sum())
        assert (model.state["counts"]["calls"], model.losses["size"]) == (4, 8)
        grads = tm.grad(lambda model: model.copy().apply(X)[1].losses["size"])(model)
        assert_close(grads.params, np.ones(4))

    def test_a_stream_of_its_own_name_is_split_by_scan(self):
        class Noise(linen.Module):
            def __call__(self, carry, x):
                return carry, x + jax.random.normal(self.make_rng("noise"))

        net = linen.scan(Noise, split_rngs={"params": False, "noise": True})()
        (_, y), _ = Foreign(net).init(0, (0.0, jnp.zeros(3))).apply(0.0, jnp.zeros(3))
        assert len(set(y.tolist())) == 3

    @pytest.mark.slow
    def test_with_no_state_it_works_plainly_and_inside_a_transform(self):
        model = Foreign(linen.RNN(linen.SimpleCell(2))).init(0, X)
        expected = linen.RNN(linen.SimpleCell(2)).apply({"params": model.params}, X)
        y, _ = model.apply(X[None], call_method=lambda model, x: jax.vmap(model)(x))
        assert_close((model(X), y[0]), [expected] * 2)

    def test_a_weight_may_come_from_the_data(self):
        class Centre(linen.Module):
            @linen.compact
            def __call__(self, x):
                return x - self.param("mean", lambda key: x.mean(0, keepdims=True))

        assert_close(Foreign(Centre()).init(0, X)(X), X - X.mean(0))


class TestHaiku:
    def test_without_state_or_keys_and_with_names_that_clash(self):
        class Twice(hk.Module):
            def __init__(self):
                super().__init__()
                self.first = hk.Linear(4)

            def __call__(self, x):
                return hk.Linear(2)(self.first(x))

        net = hk.without_apply_rng(hk.transform(lambda x: Twice()(x)))
        params = net.init(KEY, X)
        assert list(params) == ["twice/~/linear", "twice/linear"]
        model = Foreign(net, params).init(0)
        assert len(paths(model, "params.twice.linear")) == 4
        assert_close(model(X), net.apply(params, X))

    def test_statistics_made_in_init_follow_haikus(self):
        net = hk.transform_with_state(
            lambda x, is_training: hk.BatchNorm(False, False, 0.5)(x, is_training)
        )
        model = Foreign(net).init(0, X)
        assert_close(model.eval()(X), X / np.sqrt(1 + 1e-5))
        _, state = net.apply(*net.init(KEY, X, True), None, 2 * X, True)
        assert_close(model.apply(2 * X)[1].stats, state)

    def test_bad_input(self):
        net = hk.transform(lambda x: x)
        with pytest.raises(TypeError, match=r"`params` or `\(params, state\)`"):
            Foreign(net, [X])
        with pytest.raises(TypeError, match="put together by hand"):
            Foreign(net._replace(apply=lambda *args: 2 * net.apply(*args)))


class TestEquinox:
    def test_functions_stay_static_and_a_key_that_is_not_used_is_no_update(self):
        net = eqx.nn.MLP(4, 2, 4, 1, key=KEY)
        model = pickle.loads(pickle.dumps(Foreign(net).init(0)))
        assert paths(model)[:2] == ["params.layers.0.weight", "params.layers.0.bias"]
        assert_close(jax.jit(lambda model: jax.vmap(model)(X))(model), jax.vmap(net)(X))

    @pytest.mark.slow
    def test_examples_one_at_a_time_with_state_and_keys(self):
        (whole, state), run = in_equinox(0.5)
        model = Foreign(whole.layers, state).init(0)

        def one(x, key):
            y, new = model.apply(x, rng=key)
            return y, new.batch_stats()

        keys = jax.random.split(KEY, len(X))
        y, stats = jax.vmap(one, out_axes=(0, None), axis_name="batch")(X, keys)
        assert_close(stats, run(X, True)[1])
        assert len({tuple(row == 0) for row in np.asarray(y)}) > 1

    @pytest.mark.slow
    def test_a_given_key_is_used_and_attention_gets_no_second_flag(self):
        net = eqx.nn.MultiheadAttention(2, 4, dropout_p=0.5, inference=True, key=KEY)
        model = Foreign(net).init(0)
        with jax.numpy_rank_promotion("allow"):
            assert_close(model(X, X, X, key=KEY), net(X, X, X, key=KEY, inference=False))
            assert_close(model.eval()(X, X, X), net(X, X, X))

    def test_state_that_the_module_holds_and_integer_arrays(self):
        class Counter(eqx.Module):
            index: eqx.nn.StateIndex
            step: jax.Array

            def __call__(self, x, counts: eqx.nn.State, scale):
                total = counts.get(self.index) + self.step
                return x * scale, total, counts.set(self.index, total)

        model = Foreign(Counter(eqx.nn.StateIndex(jnp.array(1)), jnp.array(2))).init(0)
        (y, total), model = model.apply(X, 3)
        assert_close((y, total, model.state), (3 * X, 3, 3))
        assert paths(model, tm.Constant) == ["constants.step"]

    def test_shapes_load_a_checkpoint(self, tmp_path):
        model = Foreign(eqx.nn.Linear(4, 2, key=KEY)).init(0)
        tm.save(model, tmp_path / "model")
        shapes = Foreign(eqx.filter_eval_shape(eqx.nn.Linear, 4, 2, key=KEY))
        assert_close(tm.load(shapes, tmp_path / "model")(X[0]), model(X[0]))

    def test_a_written_attribute_is_refused_but_a_cached_property_is_none(self):
        class Net(eqx.Module):
            totals: dict

            @functools.cached_property
            def twice(self):
                return 2 * self.totals["x"]

            def __call__(self, write):
                if write:
                    self.totals["x"] += 1
                return self.twice

        model = Foreign(Net({"x": jnp.ones(())})).init(0)
        with pytest.raises(tm.MutabilityError, match=r"attribute 'totals\.x'.*StateIndex"):
            model.apply(True)
        assert model(False) == 2

    def test_bad_input(self):
        (net, _), _ = in_equinox(0.5)
        with pytest.raises(ValueError, match=r"no state for 'layers\.layers\.1\..*make_with_state"):
            Foreign(net)
        with pytest.raises(TypeError, match=r"only be an `eqx\.nn\.State`"):
            Foreign(net, {})


class Written(NnxModule):
    def __init__(self):
        self.w, self.table = nnx.Param(jnp.ones(())), jnp.zeros(())
        self.a, self.b = nnx.Variable(jnp.ones(())), nnx.Variable(jnp.full((), 2.0))
        self.calls, self.number, self.history, self.inner = 0, nnx.data(None), [], nnx.Module()

    def __call__(self, f):
        return f(self)


@needs_nnx
class TestNnx:
    def test_shared_variables_and_each_type(self):
        class Net(nnx.Module):
            def __init__(self):
                self.one = self.two = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
                self.steps = nnx.Sequential(self.one, jnp.tanh, self.two)
                self.lora = nnx.LoRAParam(jnp.ones(()))
                self.calls, self.last = nnx.Variable(0), nnx.Cache(jnp.zeros((8, 4)))
                self.table = jnp.arange(4.0)[None]

            def __call__(self, x):
                self.calls.set_value(self.calls.get_value() + 1)
                self.last[...] = x
                self.seen = nnx.Intermediate(x)
                return self.steps(x) * self.lora + self.table

        net = Net()
        y, model = Foreign(net).init(0).apply(X)
        assert net.calls.get_value() == 0
        assert paths(model) == [
            *("params.lora", "params.one.bias", "params.one.kernel"),
            *("constants.table", "cache.last", "state.calls", "key"),
        ]
        assert_close((y, model.cache, model.state), (net(X), X, 1))
        assert_close(model.two(X), net.two(X))

    def test_rngs_and_flags_as_arguments(self):
        class Net(nnx.Module):
            def __call__(self, x, *, train, rngs):
                return nnx.Dropout(0.5)(x, deterministic=not train, rngs=rngs)

        first, model = Foreign(Net()).init(0).apply(X)
        assert has_zeros(first) and np.any(first != model.apply(X)[0])
        assert_close(model.eval()(X), X)

    def test_rngs_that_the_caller_passes_advance(self):
        net, ours, theirs = nnx.Dropout(0.5), nnx.Rngs(0), nnx.Rngs(0)
        model = Foreign(net).init(0)
        for _ in range(2):
            assert_close(model(X, rngs=ours), net(X, rngs=theirs))

    @pytest.mark.slow
    def test_its_own_scan_is_no_update_in_eval_mode(self):
        class Net(nnx.Module):
            def __init__(self):
                def block(key):
                    rngs = nnx.Rngs(key)
                    layers = nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
                    return nnx.Sequential(*layers, nnx.Dropout(0.5, rngs=rngs))

                self.blocks = nnx.vmap(block)(jax.random.split(KEY, 2))

            def __call__(self, x):
                loop = nnx.scan(
                    lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry
                )
                return loop(x, self.blocks)

        net = Net()
        model = Foreign(net).init(0)
        for _ in range(2):
            y, model = model.apply(X)
            assert_close(y, net(X))
        net.eval()
        assert_close(model.eval()(X), net(X))

    def test_shapes_load_a_checkpoint(self, tmp_path):
        def build():
            rngs = nnx.Rngs(0)
            return nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

        _, model = Foreign(build()).init(0).apply(X)
        tm.save(model, tmp_path / "model")
        loaded = tm.load(Foreign(nnx.eval_shape(build)), tmp_path / "model")
        assert_close(loaded.apply(X)[0], model.apply(X)[0])

    @pytest.mark.parametrize(
        ("write", "message"),
        [
            (lambda net: setattr(net, "calls", net.calls + 1), "attribute 'calls'.*nnx.Variable"),
            (lambda net: setattr(net, "number", 1), "attribute 'number'"),
            (lambda net: setattr(net.inner, "seen", True), r"attribute 'inner\.seen'"),
            (lambda net: net.history.append(1), r"attribute 'history\.0'"),
            (lambda net: delattr(net, "b"), "attribute 'b'"),
            (lambda net: setattr(net, "memory", nnx.Cache(0)), "attribute 'memory'"),
            (lambda net: setattr(net, "table", net.table + 1), r"overwrote 'constants\.table'"),
            (lambda net: net.w.set_value(net.w * 2), r"overwrote 'params\.w'.*nnx.Variable"),
        ],
    )
    def test_a_write_that_cannot_be_kept_is_refused(self, write, message):
        model = Foreign(Written()).init(0)
        with pytest.raises(tm.MutabilityError, match=message):
            model.apply(write)

    def test_variables_are_kept_even_if_they_only_change_places(self):
        def swap(net):
            a, b = net.a[...], net.b[...]
            net.a[...], net.b[...] = b, a

        model = Foreign(Written()).init(0).apply(swap)[1]
        assert (model.state["a"], model.state["b"]) == (2, 1)

    @pytest.mark.parametrize(
        "through",
        [
            lambda f, net: nnx.jit(f)(net),
            lambda f, net: nnx.remat(f)(net),
            lambda f, net: nnx.cond(net.a[...] > 0, f, f, net),
            lambda f, net: nnx.vmap(lambda net, _: f(net), in_axes=(None, 0))(net, X)[0],
            lambda f, net: nnx.fori_loop(0, 2, lambda _, c: (c[0], f(c[0])), (net, 0.0))[1],
            lambda f, net: nnx.while_loop(
                lambda c: c[1] < 1, lambda c: (c[0], f(c[0])), (net, 0.0)
            )[1],
            lambda f, net: nnx.value_and_grad(f)(net)[0],
        ],
        ids=["jit", "remat", "cond", "vmap", "fori_loop", "while_loop", "grad"],
    )
    def test_its_own_transforms_write_nothing(self, through):
        model = Foreign(Written()).init(0)
        assert model(functools.partial(through, lambda net: net.w + net.b)) == 3

    @pytest.mark.slow
    def test_its_weight_norm_is_refused_for_treemods(self):
        dense = nnx.Linear(4, 2, use_bias=False, rngs=nnx.Rngs(0))
        with pytest.raises(tm.MutabilityError, match="put treemod's around the Foreign"):
            Foreign(nnx.WeightNorm(dense, rngs=nnx.Rngs(0))).init(0)(X)
        model = tm.nn.WeightNorm(Foreign(dense)).init(0)
        assert_close(model.at["**.kernel"].apply(lambda w: 3 * w)(X), X @ dense.kernel[...])

    def test_bad_input(self):
        with pytest.raises(TypeError, match="has no `__call__`"):
            Foreign(nnx.Module()).init(0)(X)
        with pytest.raises(TypeError, match=r"nnx\.update"):
            Foreign(Written(), {})


class TestModes:
    def test_a_key_of_none_means_eval(self):
        class Net(eqx.Module):
            def __call__(self, x, *, key=None):
                return x if key is None else x * jax.random.bernoulli(key, 0.5, x.shape)

        model = Foreign(Net()).init(0)
        assert has_zeros(model.apply(X)[0]) and not has_zeros(model.eval()(X))

    @needs_nnx
    def test_an_nnx_flag_of_the_users_and_rngs_of_none(self):
        class Net(nnx.Module):
            def __init__(self):
                self.training = False

            def __call__(self, rngs=None):
                return self.training, rngs is not None

        model = Foreign(Net()).init(0)
        assert (model(), model.eval()()) == ((True, True), (False, False))

    def test_a_linen_layer_that_nothing_else_could_tell(self):
        model = Foreign(linen.Sequential([linen.Dense(4), linen.Dropout(0.5)])).init(0, X)
        assert has_zeros(model.apply(X)[0]) and not has_zeros(model.eval()(X))

    def test_state_that_is_no_statistic_moves_when_frozen(self):
        def in_haiku():
            hk.set_state("n", hk.get_state("n", (), int, jnp.zeros) + 1)

        class InEquinox(eqx.Module):
            n: eqx.nn.StateIndex

            def __call__(self, state):
                return state.set(self.n, state.get(self.n) + 1)

        class InLinen(linen.Module):
            @linen.compact
            def __call__(self):
                self.variable("loss_stats", "n", jnp.zeros, ()).value += 1

        equinox = InEquinox(eqx.nn.StateIndex(jnp.zeros(())))
        for net in (hk.transform_with_state(in_haiku), equinox, InLinen()):
            model = Foreign(net).init(0, ()).freeze()
            (first,), (last,) = (
                jax.tree.leaves(m.state) for m in (model, model.apply()[1].apply()[1])
            )
            assert last - first == 2


def test_haikus_statistics_are_not_computed_in_sixteen_bits():
    net = hk.transform_with_state(
        lambda x, is_training: hk.BatchNorm(True, True, 0.999)(x, is_training)
    )
    model, x = Foreign(net).init(0, X), X.astype(jnp.bfloat16)
    half = model.setup_mixed_precision(True)
    assert_close(half.apply(x)[1].stats, model.apply(x.astype("float32"))[1].stats)


def test_linen_weights_can_be_normalized_and_tied_before_they_exist():
    def net():
        return Foreign(linen.Sequential([linen.Dense(4), linen.Dense(4)]))

    normed = tm.nn.SpectralNorm(net(), "params.layers_0.kernel").init(0, X).merged()
    assert abs(np.linalg.norm(normed.params["layers_0"]["kernel"], 2) - 1) < 1e-2
    assert len(paths(tm.nn.WeightNorm(net().init(0, X)).init(1), "**.scale")) == 2
    tied = tm.nn.Tied(net(), {"params.layers_1.kernel": "params.layers_0.kernel"}).init(0, X)
    kernel = tied.module.params["layers_0"]["kernel"]
    assert paths(tied, tm.Parameter) == [
        f"module.params.layers_{n}" for n in ("0.bias", "0.kernel", "1.bias")
    ]
    assert_close(tied(X), X @ kernel @ kernel)


def test_without_statistics_equinox_follows_autocast():
    model = Foreign(eqx.nn.Linear(4, 2, key=KEY)).init(0).setup_mixed_precision(True)
    assert jax.eval_shape(model, X[0]).dtype == jnp.bfloat16
