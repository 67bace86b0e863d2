import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import treemod as tm
from tests.trees import assert_close, assert_same, shapes
from treemod.nn import Dropout, Linear, Remat, Scan, Sequential, Tied

X = np.arange(12, dtype=np.float32).reshape(3, 4) / 10


class Block(tm.Module):
    seen: jax.Array = tm.State.node(0.0)
    size: jax.Array = tm.LossLog.node(init=False)

    def __post_init__(self):
        self.dense = Linear(4)

    def __call__(self, x, gain=1.0, *, mode="tanh"):
        if self.applying:
            self.seen += x.sum()
            self.size = jnp.abs(x).max()
        return gain * getattr(jnp, mode)(self.dense(x))


class Noise(tm.Module):
    drawn: jax.Array = tm.Log.node(init=False)

    def __call__(self, x):
        self.drawn = jax.random.key_data(tm.next_key())
        return x


def layers_of(scan):
    return [jax.tree.map(lambda leaf, i=i: leaf[i], scan.block) for i in range(scan.n)]


def loss(model):
    return jnp.square(model(X)).sum()


@pytest.fixture(scope="module")
def scan():
    return Scan(Block(), 3).init(0, X)


class TestScan:
    def test_each_copy_has_its_own_weights(self, scan):
        assert shapes(scan)["block.dense.kernel"] == (3, 4, 4)
        assert len(np.unique(scan.block.dense.kernel, axis=0)) == 3

    def test_outputs_and_state_equal_a_loop(self, scan):
        x, after = X, []
        for layer in layers_of(scan):
            x, layer = layer.apply(x, 0.5, mode="sin")
            after.append(layer)
        output, new = scan.apply(X, 0.5, mode="sin")
        assert_close((output, layers_of(new)), (x, after))
        assert tm.diff(new, scan) == []

    @pytest.mark.beyond_scan3
    def test_gradients_equal_a_loop(self, scan):
        expected = jax.jit(tm.grad(lambda scan: loss(Sequential(*layers_of(scan)))))(scan)
        assert_close(jax.jit(tm.grad(loss))(scan), expected)

    def test_the_block_is_traced_once(self, scan):
        assert str(jax.make_jaxpr(scan)(X)).count("dot_general") == 1

    def test_init_in_two_steps_and_on_meta(self, scan):
        assert_same(Scan(Block(), 3).init(0).init(0, X), scan)
        assert shapes(Scan(Block(), 3, device="meta").init(0, X)) == shapes(scan)

    def test_each_copy_has_its_own_randomness(self):
        model = Scan(Sequential(Noise(), Dropout(0.5)), 3).init(0, X)
        after = model.apply(X, rng=1)[1].block
        assert len(np.unique(after[0].drawn, axis=0)) == 3
        assert len(np.unique(jax.random.key_data(after[1].key), axis=0)) == 3
        with pytest.raises(tm.MutabilityError, match=r"Dropout at 'block\.1'"):
            Scan(Sequential(jnp.sin, Dropout(0.5)), 3).init(0)(X)

    def test_an_initialized_block_is_repeated_but_not_its_keys(self):
        block = Sequential(Linear(4), Dropout(0.5)).init(0, X)
        stack = Scan(block, 3).init(1).block
        assert_same(stack[0].kernel[2], block[0].kernel)
        assert len(np.unique(jax.random.key_data(stack[1].key), axis=0)) == 3

    def test_nor_are_its_legacy_keys(self):
        class Legacy(tm.Module):
            key: jax.Array = tm.Rng.node()

        assert len(np.unique(Scan(Legacy(jax.random.PRNGKey(0)), 3).block.key, axis=0)) == 3

    def test_the_device_that_a_block_names_is_kept(self):
        assert Scan(Linear(4, device="meta"), 3).init(0, X).device == "meta"
        model = Sequential(Scan(Linear(4, features_in=4, device="cpu:1"), 3), device="cpu:2")
        assert model.init(0)[0].block.kernel.devices() == {jax.devices()[1]}
        with pytest.raises(ValueError, match=r"Linear at 'block\.0' names its own device"):
            Scan(Sequential(Linear(4, device="meta")), 3).init(0, X)

    def test_a_block_that_changes_the_dtype(self):
        half = jax.ShapeDtypeStruct(X.shape, jnp.bfloat16)
        mixed = Scan(Linear(4), 3, device="meta").setup_mixed_precision(True).init(0, half)
        assert mixed(half).dtype == jnp.bfloat16
        assert Scan(mixed.block.map(lambda w: w.update(shape=w.shape[1:])), 3)(X).shape == X.shape
        assert mixed.setup_mixed_precision(False)(half).dtype == jnp.float32
        with pytest.raises(ValueError, match="Cast the input to float32"):
            mixed.setup_mixed_precision(False)(half.update(dtype=jnp.int32))

    def test_surgery_may_bring_scalar_state(self, scan):
        edited = scan.at["block.dense"].set(Block()).init(1, X)
        assert edited.block.dense.seen.tolist() == [0] * 3

    def test_scans_nest(self):
        model = jax.eval_shape(lambda: Scan(Scan(Remat(Block()), 3), 2).init(0, X))
        assert model.initialized
        assert shapes(model)["block.block.module.dense.kernel"] == (2, 3, 4, 4)
        assert model.apply(X)[0].shape == X.shape

    def test_surgery_inside_is_initialized_stacked(self, scan):
        edited = scan.at["block.dense"].apply(lambda dense: Sequential(dense, Linear(4)))
        dense = edited.init(1, X).block.dense
        assert_same(dense[0], scan.block.dense)
        assert dense[1].kernel.shape == (3, 4, 4)

    def test_a_block_that_changes_the_shape_is_explained(self):
        with pytest.raises(ValueError, match=r"turned float32\[3, 4\] into float32\[3, 2\]"):
            Scan(Linear(2), 3, device="meta").init(0, X)

    def test_bad_arguments(self):
        with pytest.raises(ValueError, match="positive integer"):
            Scan(Block(), 0)
        with pytest.raises(TypeError, match="Lambda"):
            Scan(jnp.sin, 2)


class TestRemat:
    def test_outputs_state_and_gradients_are_the_modules(self):
        model = Remat(Block()).init(0, X)
        output, new = model.apply(X, mode="sin")
        assert_close((output, new.module), model.module.apply(X, mode="sin"))
        assert_close(jax.jit(tm.grad(loss))(model), jax.jit(tm.grad(loss))(model.module))

    def test_the_forward_pass_is_recomputed(self):
        model = Remat(Block()).init(0, X)
        counts = [
            str(jax.make_jaxpr(tm.grad(loss))(m)).count("tanh") for m in (model.module, model)
        ]
        assert counts == [1, 2]

    def test_keys_pass_in_and_differ_by_call(self):
        def twice(model):
            return [(model(X), model.module.drawn)[1] for _ in range(2)]

        first, second = Remat(Noise()).init(0, X).apply(rng=0, call_method=twice)[0]
        assert first.tolist() != second.tolist()


def tied(**options):
    chain = Sequential(Linear(4, **options), Block(), Linear(4, **options))
    return Tied(chain, {"2.kernel": "0.kernel"})


class TestTied:
    @pytest.mark.parametrize("features_in", [None, 4])
    def test_the_weight_is_stored_once(self, features_in):
        model = tied(features_in=features_in).init(0, X)
        assert model.initialized
        assert [path for path in shapes(model) if "kernel" in path] == [
            "module.0.kernel",
            "module.1.dense.kernel",
        ]
        assert_close(model(X), model.module[1](model.module[0](X)) @ model.module[0].kernel)

    def test_its_gradient_is_the_sum_over_its_uses(self):
        model = tied().init(0, X)
        apart = jax.jit(tm.grad(loss))(model.resolved())
        together = jax.jit(tm.grad(loss))(model).module
        assert_close(together[0].kernel, apart[0].kernel + apart[2].kernel)

    def test_the_tie_survives_a_step_a_move_and_saving(self, tmp_path):
        model = tied().init(0, X)
        opt = tm.Optimizer(optax.sgd(0.1)).init(model)
        stepped = jax.jit(lambda m: opt.update(tm.grad(loss)(m), m.apply(X)[1])[0])(model)
        assert stepped.module[1].seen != 0
        tm.save(stepped, tmp_path / "tied.safetensors")
        loaded = tm.load(model, tmp_path / "tied.safetensors")
        for each in (stepped.to("cpu:1"), loaded, pickle.loads(pickle.dumps(stepped))):
            assert_same(each.resolved()[2].kernel, stepped.module[0].kernel)
        assert not np.allclose(stepped.module[0].kernel, model.module[0].kernel)

    @pytest.mark.parametrize("ties", [{"1.kernel": "0.kernel"}, {"0.kernel": "1.kernel"}])
    def test_weights_made_from_data_see_the_tie(self, ties):
        class Keeps(tm.Module):
            first: jax.Array = tm.Buffer.node(init=False)

            def __call__(self, x):
                if self.initializing():
                    self.first = x
                return x

        model = Tied(Sequential(Linear(4), Linear(4), Keeps()), ties).init(0, X)
        assert_close(model.module[2].first, model(X))

    def test_inside_scan_and_remat(self):
        model = Scan(Remat(tied()), 3).init(0, X)
        assert "block.module.module.2.kernel" not in shapes(model)
        x, after = X, []
        for layer in layers_of(model):
            x, resolved = layer.module.resolved().apply(x)
            after.append(resolved[1].seen)
        output, new = model.apply(X)
        assert_close((output, new.block.module.module[1].seen), (x, np.stack(after)))

    def test_freezing_goes_by_the_source(self):
        model = tied().init(0, X)
        assert "module.0.kernel" not in shapes(model.freeze("module.0").trainable_parameters())
        assert "module.0.kernel" in shapes(model.freeze("module.2").trainable_parameters())

    def test_ties_can_follow_surgery(self):
        model = tied().init(0, X)
        adapted = model.module.at["0"].apply(lambda layer: tm.nn.LoRA(layer, 2))
        assert_close(Tied(adapted, {"2.kernel": "0.base.kernel"}).init(0, X)(X), model(X))

    def test_a_value_for_an_alias_is_refused(self):
        model = tied().init(0, X).merge({"module.2.kernel": jnp.eye(4)})
        with pytest.raises(ValueError, match=r"tied to '0\.kernel'"):
            model(X)

    @pytest.mark.parametrize(
        ("ties", "message"),
        [
            ({"2.kernal": "0.kernel"}, r"Did you mean '2\.kernel'"),
            ({"2.kernel": "0.bias"}, r"\(4, 4\).*\(4,\)"),
            ({"2.kernel": "0.kernel", "0.kernel": "1.dense.kernel"}, "alias itself"),
            ({"1.seen": "1.size"}, "state"),
        ],
    )
    def test_bad_ties(self, ties, message):
        with pytest.raises(ValueError, match=message):
            Tied(Sequential(Linear(4), Block(), Linear(4)), ties).init(0, X)
