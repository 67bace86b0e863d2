import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import treemod as tm
from tests.run.models import Around, rows
from tests.trees import assert_close, assert_same, shapes, values
from treemod.nn import BatchNorm, Dropout, Linear, Remat, Scan, Sequential, Stack, Tied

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


@pytest.fixture(scope="module")
def stack():
    return Stack(Sequential(Block(), BatchNorm(epsilon=0.1), Dropout(0.5)), 3).init(0, X)


class TestStack:
    @pytest.mark.parametrize("in_axes", [None, 1, (0, None)])
    def test_outputs_state_captures_and_gradients_equal_a_loop(self, stack, in_axes):
        xs = [X] * 3 if in_axes is None else [X, -X, 2 * X]
        args = {None: [X], 1: [np.stack(xs, 1)], (0, None): [np.stack(xs), 1.0]}[in_axes]

        @jax.jit
        def step(model, *args):
            def loss(model):
                run = lambda m: tm.capture(m, Linear)(*args, mode="sin")  # noqa: E731
                (y, seen), model = model.apply(call_method=run)
                return jnp.sin(y).sum(), (y, *seen.values(), model)

            return tm.grad(loss, has_aux=True)(model)

        grads, (y, seen, after) = step(stack.replace(in_axes=in_axes), *args)
        for i, member in enumerate(stack):
            assert_close((grads[i], (y[i], seen[i], after[i])), step(member, xs[i]), 1e-4)

    def test_each_member_has_its_own_weights_and_randomness(self, stack):
        assert len(np.unique(stack.module[0].dense.kernel, axis=0)) == 3
        assert len(np.unique(values(stack.module[2].key), axis=0)) == 3
        after = Stack(Noise(), 3).init(0, X).apply(X, rng=0)[1]
        assert len(np.unique(after.module.drawn, axis=0)) == 3

    def test_rows_meta_and_a_plan(self):
        model = Stack(Linear(2), 3, in_axes=0, device="meta")
        assert rows(model, np.ones((3, 5, 4)))["module"] == (3, ((5, 2),), 3 * 2 * 5 * 4 * 2)
        plan = tm.plan(model, np.ones((3, 5, 4), "float32"), optimizer=optax.sgd(0.1))
        assert (plan.weights, plan.flops) == (3 * 10 * 4, 2 * 240)

    @pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
    @pytest.mark.slow
    def test_members_may_be_on_different_devices(self, axis_type):
        mesh = jax.make_mesh((2,), ("e",), axis_types=(getattr(jax.sharding.AxisType, axis_type),))
        model, step = Stack(Sequential(Block(), Dropout(0.5)), 2), jax.jit(lambda m: m.apply(X))
        want = step(model.init(0, X))
        with jax.set_mesh(mesh):
            split = model.shard(mesh, {"**.kernel": jax.P("e")}).init(0, X)
            y, after = step(split)
            assert_close((y, after, after[1]), (*want, want[1][1]))
        assert after.module[0].dense.kernel.sharding.shard_shape((2, 4, 4)) == (1, 4, 4)
        assert tm.diff(after, split) == []

    def test_a_checkpoint_of_a_list_loads(self, stack, tmp_path):
        tm.save(Sequential(*stack), tmp_path / "list.safetensors")
        assert_same(tm.load(stack.map(jnp.zeros_like), tmp_path / "list.safetensors"), stack)

    def test_inputs_for_another_number_of_members(self, stack):
        with pytest.raises(ValueError, match=r"Stack at '0' needs mapped axes of length 3"):
            Sequential(stack.replace(in_axes=1))(X)


@pytest.mark.parametrize("cls", [Scan, Stack])
class TestMembers:
    def test_a_list_goes_in_and_comes_out(self, cls):
        members = [Block().init(seed, X).eval().freeze("**.bias") for seed in range(3)]
        made = cls.from_list(iter(members), name="all")
        assert (len(made), made.initialized, made.training, made.name) == (3, True, False, "all")
        assert_same(list(made), members)
        assert_same(made[-1], members[2])
        assert_close(
            made(X), Sequential(*members)(X) if cls is Scan else [np.stack([m(X) for m in members])]
        )
        assert shapes(made.to("meta")[0]) == shapes(members[0])

    def test_members_may_be_uninitialized_or_meta(self, cls):
        assert_same(cls.from_list([Block(), Block()]).init(0, X), cls(Block(), 2).init(0, X))
        meta = cls.from_list([Block(device="meta").init(0, X)] * 2, dtype="bf16")
        assert (meta.device, meta.dtype, meta[1].dense.kernel.shape) == ("meta", "bfloat16", (4, 4))

    def test_members_keep_their_device(self, cls):
        members = [Linear(4, device="cpu:1").init(seed, X) for seed in range(2)]
        made = cls.from_list(cls.from_list(members))
        assert made.device == made[0].device == jax.devices()[1]
        assert_close(made[1], members[1])

    def test_members_never_share_a_key(self, cls):
        first, second = cls.from_list([Dropout(0.5).init(0)] * 2)
        assert first.key != second.key

    @pytest.mark.parametrize(
        "part",
        [
            lambda stack: stack[0],
            lambda stack: stack.from_list(list(stack)[:1]),
            lambda stack: stack.from_list(list(stack), dtype="float32")[1],
            lambda stack: lambda x: Remat(tm.nn.Lambda(lambda f, x: f(x)))(stack[0], x),
        ],
    )
    def test_a_part_cannot_drop_its_updates_unnoticed(self, cls, part):
        model = Around(cls(Block(), 2).init(0, X), lambda stack, x: part(stack)(x))
        assert_close(model(X), part(model.child)(X))
        with pytest.raises(tm.MutabilityError, match="a stack made it"):
            model.apply(X)

    def test_init_must_call_the_whole_stack_before_a_member(self, cls):
        class First(tm.Module):
            stack: tm.Module

            def __call__(self, x):
                if self.initializing():
                    self.stack(x)
                return self.stack[0](x)

        with pytest.raises(tm.MutabilityError, match="Call the whole stack first"):
            Around(cls(Linear(4), 2), lambda stack, x: stack[0](x)).init(0, X)
        model = First(cls(Linear(4), 2)).init(0, X)
        assert_close(model(X), X @ model.stack[0].kernel)

    def test_errors(self, cls):
        with pytest.raises(ValueError, match="module 1 with module 0: features_out: 2 != 3"):
            cls.from_list([Linear(2), Linear(3)])
        with pytest.raises(TypeError, match="one or more modules"):
            cls.from_list([])
        with pytest.raises(IndexError, match="has 2 members, so none at 2"):
            cls(Linear(2), 2)[2]
        with pytest.raises(TypeError, match="from_list"):
            cls(Linear(2), 2)[:1]


def test_settings_of_wrappers_can_be_edited(scan):
    model = Remat(scan).at["**.unroll"].set(3).replace(prevent_cse=False)
    assert tm.diff(model, Remat(Scan(Block(), 3, unroll=3).init(0, X), prevent_cse=False)) == []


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
            ({"2": "0.kernel"}, "one is a leaf, and the other a layer"),
            ({"1": "0"}, r"'1\.dense\.kernel' to '0\.dense\.kernel', where there is no leaf"),
            ({"2": "0", "0.bias": "1.dense.bias"}, "alias itself"),
        ],
    )
    def test_bad_ties(self, ties, message):
        with pytest.raises(ValueError, match=message):
            Tied(Sequential(Linear(4), Block(), Linear(4)), ties).init(0, X)


class Tower(tm.Module):
    def __call__(self, x):
        if self.initializing():
            self.layers = Scan(Sequential(Linear(4), BatchNorm(epsilon=0.1), Dropout(0.5)), 2)
        return self.layers(x)


class Coder(tm.Module):
    def __post_init__(self):
        self.encoder, self.decoder = Tower(), Tower()

    def decode(self, z):
        return self.decoder(z)

    def __call__(self, x):
        return self.decode(self.encoder(x))


@pytest.fixture(scope="module", params=[{"decoder": "encoder"}, {"encoder": "decoder"}], ids=str)
def model(request):
    return Tied(Coder(), request.param).init(0, X)


@pytest.mark.beyond_scan3
class TestTiedLayers:
    @pytest.mark.slow
    def test_they_share_their_weights_but_not_their_state(self, model):
        (source,) = model.ties.values()
        assert {path.split(".")[1] for path in shapes(model.parameters())} == {source}
        assert len(shapes(model.states())) == 2 * 3
        resolved = model.resolved()
        assert_same(resolved.encoder.parameters(), resolved.decoder.parameters())
        grad = jax.jit(tm.grad(lambda model: jnp.sin(model.copy().apply(X)[0]).sum()))
        apart = grad(resolved)
        summed = jax.tree.map(jnp.add, apart.encoder, apart.decoder)
        assert_close(grad(model), summed, 1e-4)
        assert f"tied to module.{source}.layers" in str(model.tabulate(width=1000))

    def test_call_method_reaches_the_modules_methods(self, model):
        y, after = model.apply(X, call_method="decode")
        want, resolved = model.resolved().apply(X, call_method="decode")
        assert_close((y, after.states()), (want, resolved.states()))
        assert model.eval().to("meta").decode(X).shape == X.shape
        called = [r.path for r in model.tabulate(X, call_method="decode", depth=2).rows if r.calls]
        assert called == ["*", "module.decoder"]
        seen = tm.capture(model.eval(), "decode", call_method="decode")(X)[1]
        assert_close(seen["decode"], [model.eval().decode(X)])
        with pytest.raises(AttributeError, match="encode"):
            model.apply(X, call_method="encode")

    def test_freezing_only_the_alias_is_refused(self, model):
        ((alias, source),) = model.ties.items()
        with pytest.raises(ValueError, match=rf"is tied to 'module\.{source}\."):
            model.freeze(f"module.{alias}")
        both = model.freeze(f"module.{alias}", f"module.{source}")
        assert not shapes(both.trainable_parameters())


def test_a_method_that_edits_the_module_keeps_its_ties():
    attention = tm.nn.MultiHeadAttention(4, 2, causal=True)
    cached = Tied(attention, {"key": "query"}).init(0, X).with_cache(1, 5)
    assert "module.key.kernel" not in shapes(cached)
    assert cached.apply(X[None])[1].module.cache_index == 3

    class Pair(Sequential):
        def doubled(self):
            return self.map(lambda weight: 2 * weight)

    tied = Tied(Pair(Linear(4), Linear(4)), {"1": "0"}).init(0, X)
    with pytest.raises(ValueError, match=r"gave '1\.kernel' a value of its own"):
        tied.doubled()
    advised = tied.replace(module=tied.module.doubled())
    assert_close(advised.resolved()[1].kernel, 2 * tied.module[0].kernel)
