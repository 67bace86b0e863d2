import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treemod as tm
from tests.trees import assert_close, assert_same, full_text, shapes
from treemod.nn import Dropout, Linear, Sequential

X = np.arange(12, dtype=np.float32).reshape(3, 4) / 10


def net():
    return Sequential(Linear(4), Dropout(0.5), Linear(4))


class Scale(tm.Module):
    gain: jax.Array = tm.Parameter.node()

    def __init__(self, recipe):
        self.gain = recipe

    def __call__(self, x):
        return x * self.gain[None]


class Centre(tm.Module):
    """Initializes from data."""

    shift: jax.Array = tm.Parameter.node(init=False)

    def __call__(self, x):
        if self.initializing():
            self.shift = -x.mean(0, keepdims=True)
        return x + self.shift


class Counter(tm.Module):
    count: jax.Array = tm.State.node(0)

    def __call__(self, x):
        self.count += 1
        return x


class TestKeys:
    @pytest.mark.parametrize(
        "make", [np.int64, np.uint8, jnp.int32, jax.random.key, jax.random.PRNGKey]
    )
    def test_every_spelling_of_a_seed_gives_the_same_weights(self, make):
        assert_same(net().init(make(3), X), net().init(3, X))

    def test_a_seed_is_offset_as_jax_offsets_it(self):
        expected = net().init(8, X)
        jax.config.update("jax_random_seed_offset", 5)
        try:
            assert_same(net().init(3, X), expected)
        finally:
            jax.config.update("jax_random_seed_offset", 0)

    def test_a_legacy_key_of_one_word(self):
        with jax.default_prng_impl("philox2x32"):
            layer, key = tm.nn.Dropout(0.5), jax.random.PRNGKey(3)
            assert layer.init(key).key == layer.init(3).key
            legacy = layer.init(0).map(jax.random.key_data)
            assert_same(legacy.apply(X, rng=key)[0], layer.init(0).apply(X, rng=3)[0])

    def test_another_seed_or_path_gives_other_weights(self):
        model = net().init(3, X)
        assert not np.allclose(model[0].kernel, net().init(4, X)[0].kernel)
        assert not np.allclose(model[0].kernel, model[2].kernel)

    @pytest.mark.parametrize("key", [3.0, None, True, "3", np.ones(3), [0, 3]])
    def test_what_is_not_a_key_is_refused(self, key):
        with pytest.raises(TypeError, match="integer seed or one JAX key"):
            net().init(key)

    @pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey])
    def test_a_batch_of_keys_points_to_vmap(self, make):
        with pytest.raises(TypeError, match="vmap"):
            net().init(jax.random.split(make(0), 2))

    @pytest.mark.parametrize("make", [int, np.array])
    def test_a_seed_that_jax_would_truncate_is_refused(self, make):
        with pytest.raises(ValueError, match="does not fit"):
            net().init(make(2**32 + 3))

    def test_a_weight_keeps_its_value_while_its_path_does(self):
        small = Sequential(head=Linear(4)).init(0, X)
        large = Sequential(body=Linear(4), head=Linear(4, features_in=4)).init(0, X)
        assert_same(small.head, large.head)

    def test_a_recipe_may_be_reused_and_gets_a_key_for_each_place(self):
        recipe = tm.Initializer(lambda key: jax.random.uniform(key, (4,)))
        model = Sequential(Scale(recipe), Scale(recipe)).init(0)
        assert not np.allclose(model[0].gain, model[1].gain)

    def test_another_generator_works(self):
        model = net().init(jax.random.key(0, impl="rbg"), X)
        assert str(jax.random.key_impl(model[1].key)) == "rbg"
        assert np.std(model[0].kernel) > 0


class TestOrder:
    def test_initializers_then_rng_init_children_first_then_the_call(self):
        events = []

        class Part(tm.Module):
            label: str
            parts: tuple = ()
            w: jax.Array = tm.Parameter.node(init=False)

            def __post_init__(self):
                label = self.label
                self.w = tm.Initializer(lambda key: events.append(f"w {label}") or 1.0)

            def rng_init(self):
                events.append(f"rng {self.label}")

            def __call__(self):
                events.append("call")

        Part("root", (Part("a", (Part("a.a"),)), Part("b"))).init(0, ())
        assert sorted(events[:4]) == ["w a", "w a.a", "w b", "w root"]
        assert events[4:] == ["rng a.a", "rng a", "rng b", "rng root", "call"]

    def test_rng_init_may_edit_its_children(self):
        class Small(tm.Module):
            def __post_init__(self):
                self.dense = Linear(4, features_in=4)

            def rng_init(self):
                self.dense = self.dense.map(lambda w: w / 2).freeze()

        plain = Sequential(dense=Linear(4, features_in=4)).init(0)
        small = Small().init(0)
        assert_same(small.dense.kernel, plain.dense.kernel / 2)
        assert small.dense.frozen

    def test_the_original_is_untouched(self):
        model = net()
        assert model.init(0, X).initialized
        assert not model.initialized
        assert model.state_dict() == {}

    def test_a_second_init_changes_nothing(self):
        model = Sequential(net(), Centre()).init(0, X)
        assert_same(model.init(1, X + 1), model)

    def test_init_in_two_steps_equals_init_in_one(self):
        def build():
            return Sequential(Linear(4, features_in=4), net(), Centre())

        half = build().init(0)
        assert not half.initialized
        assert half[0].initialized
        assert_same(half.init(0, X), build().init(0, X))

    def test_a_later_init_fills_only_what_is_new(self):
        model = net().init(0, X)
        edited = model.at["2"].set(Linear(2))
        assert not edited.initialized
        filled = edited.init(1, X)
        assert_same(filled[0], model[0])
        assert filled[2].kernel.shape == (4, 2)

    def test_a_recipe_put_into_an_initialized_layer_is_run(self):
        model = net().init(0, X).at["0.bias"].set(tm.Initializer(tm.initializers.ones, (4,)))
        with pytest.raises(RuntimeError, match="Linear at '0' is not initialized"):
            model.eval()(X)
        assert model.init(0)[0].bias.tolist() == [1] * 4


class TestInputs:
    class Two(tm.Module):
        def __post_init__(self):
            self.a, self.b = Linear(1), Linear(1)

        def __call__(self, x, y, both=True):
            return self.a(x) + self.b(y) if both else self.a(x)

        def second(self, y):
            return self.b(y)

    @pytest.mark.parametrize(
        "inputs",
        [
            (X, X[:, :2]),
            {"y": X[:, :2], "x": X},
            tm.Inputs(X, y=X[:, :2], both=True),
            (jax.ShapeDtypeStruct((3, 4), "float32"), jax.ShapeDtypeStruct((3, 2), "float32")),
        ],
    )
    def test_forms(self, inputs):
        model = self.Two().init(0, inputs)
        assert (model.a.features_in, model.b.features_in) == (4, 2)
        assert isinstance(model.b.kernel, jax.Array)

    def test_a_layer_that_was_not_reached_says_so(self):
        model = self.Two().init(0, (X, X, False))
        assert model(X, X, False).shape == (3, 1)
        with pytest.raises(RuntimeError, match=r"Linear at 'b' is not initialized: 'kernel'"):
            model(X, X)

    @pytest.mark.parametrize("method", ["second", lambda model, y: model.b(y)])
    def test_call_method(self, method):
        assert shapes(self.Two().init(0, X, method)) == {"b.kernel": (4, 1), "b.bias": (1,)}

    def test_bad_methods(self):
        model = self.Two()
        with pytest.raises(AttributeError, match="Did you mean 'second'"):
            model.init(0, X, "secnod")
        with pytest.raises(AttributeError) as raised:
            model.init(0, X, "nam")
        assert "'name'" not in str(raised.value)
        with pytest.raises(TypeError, match="bound to one module"):
            model.init(0, X, model.second)
        with pytest.raises(TypeError, match="not callable"):
            tm.Module().init(0, X)

    def test_the_call_is_traced_and_not_run(self):
        ran = []

        def spy(x):
            jax.debug.callback(lambda: ran.append(True))
            return x

        assert Sequential(Linear(4), spy, Linear(4)).init(0, X).initialized
        assert ran == []


class TestLazyFields:
    def test_weights_computed_from_data(self):
        model = Sequential(Linear(4), Centre()).init(0, X)
        assert_close(model[1].shift, -(X @ np.asarray(model[0].kernel)).mean(0, keepdims=True))

    def test_data_that_is_only_a_shape_is_refused(self):
        with pytest.raises(ValueError, match=r"'1\.shift' is computed from .* only a shape"):
            Sequential(Linear(4), Centre()).init(0, jax.ShapeDtypeStruct((3, 4), "float32"))

    def test_a_recipe_may_use_the_data(self):
        class Spread(tm.Module):
            w: jax.Array = tm.Parameter.node(init=False)

            def __call__(self, x):
                if self.initializing():
                    self.w = tm.Initializer(lambda key: jnp.full(x.shape[-1:], x.max()))
                return self.w

        assert_close(Spread().init(0, X).w, np.full(4, 1.1))

    def test_a_parent_may_rescale_a_lazy_child_after_calling_it(self):
        class UnitVariance(tm.Module):
            def __post_init__(self):
                self.dense = Linear(4)

            def __call__(self, x):
                if self.initializing():
                    spread = self.dense(x).std()
                    self.dense = self.dense.map(lambda w: w / spread)
                return self.dense(x)

        assert UnitVariance().init(0, X)(X).std() == pytest.approx(1, abs=1e-5)

    def test_new_children_are_initialized_and_take_the_mode(self):
        class Mirror(tm.Module):
            def __call__(self, x):
                if self.initializing():
                    self.layers = [Linear(x.shape[-1]), Dropout(0.5)]
                return self.layers[1](self.layers[0](x))

        model = Mirror().eval().init(0, X)
        assert model.initialized
        assert_close(model(X), X @ np.asarray(model.layers[0].kernel))

    @pytest.mark.parametrize("make", [lambda x: X[0], lambda x: x[0]])
    def test_a_new_childs_own_arrays_go_where_the_model_does(self, make):
        class Grows(tm.Module):
            def __call__(self, x):
                if self.initializing():
                    self.scale = Scale(make(x))

        gain = Grows(device="cpu:1", dtype="bf16").init(0, X).scale.gain
        assert (gain.devices(), gain.dtype) == ({jax.devices()[1]}, jnp.bfloat16)
        assert_same(gain, X[0].astype(jnp.bfloat16))

    def test_a_layer_called_twice_is_initialized_once(self):
        draws = []

        def ones(key, shape, dtype):
            draws.append(shape)
            return jnp.ones(shape, dtype)

        class Twice(tm.Module):
            width: int

            def __post_init__(self):
                self.dense = Linear(self.width, kernel_init=ones)

            def __call__(self, x):
                return self.dense(self.dense(x))

        Twice(4).init(0, X)
        assert draws == [(4, 4)]
        with pytest.raises(ValueError, match="at 'dense' expected 4 input features, but got 2"):
            Twice(2).init(0, X)

    def test_updates_are_dropped_and_numbers_become_arrays(self):
        count = Counter().init(0, X).count
        assert (int(count), count.dtype, count.weak_type) == (0, jnp.int32, False)

    def test_numbers_assigned_during_init_become_arrays_too(self):
        class Counts(tm.Module):
            early: jax.Array = tm.State.node(init=False)
            late: jax.Array = tm.State.node(init=False)

            def rng_init(self):
                self.early = 0.0

            def __call__(self):
                if self.initializing():
                    self.late = 0

        leaves = jax.tree.leaves(Counts().init(0, ()))
        assert [(leaf.dtype, leaf.weak_type) for leaf in leaves] == [("f4", False), ("i4", False)]

    def test_keys_taken_in_init_are_not_those_of_a_call_with_the_same_seed(self):
        class Draws(tm.Module):
            first: jax.Array = tm.Buffer.node(init=False)

            def __call__(self):
                drawn = jax.random.key_data(tm.next_key())
                if self.initializing():
                    self.first = drawn
                return drawn

        drawn, model = Draws().init(0, ()).apply(rng=0)
        assert drawn.tolist() != model.first.tolist()

    def test_of_two_assignments_to_state_the_first_is_kept(self):
        class Total(tm.Module):
            total: jax.Array = tm.State.node(init=False)

            def __call__(self, x):
                if self.initializing():
                    self.total = jnp.zeros_like(x)
                self.total += x

        assert not Total().init(0, X).total.any()

    def test_a_parameter_cannot_be_assigned_without_asking(self):
        class Careless(tm.Module):
            w: jax.Array = tm.Parameter.node(init=False)

            def __call__(self, x):
                self.w = x

        with pytest.raises(tm.MutabilityError, match=r"if self\.initializing\(\)"):
            Careless().init(0, X)

    def test_an_undeclared_array_is_refused(self):
        class Careless(tm.Module):
            def __call__(self, x):
                if self.initializing():
                    self.w = x

        with pytest.raises(TypeError, match=r"tm\.Parameter\.node"):
            Careless().init(0, X)

    def test_one_child_cannot_be_put_in_two_fields(self):
        class Double(tm.Module):
            def __call__(self, x):
                if self.initializing():
                    self.a = Linear(4)
                    self.b = self.a

        with pytest.raises(ValueError, match="'a' and at 'b'"):
            Double().init(0, X)

    def test_a_layer_that_is_in_no_field_says_so(self):
        with pytest.raises(RuntimeError, match="not part of the model"):
            Sequential(lambda x: Linear(4)(x)).init(0, X)

    def test_a_failing_recipe_is_named(self):
        wrong = tm.Initializer(lambda key, shape, dtype: jnp.ones(2), (4,))
        with pytest.raises(ValueError, match=r"'0\.gain' must return an array of shape \(4,\)"):
            Sequential(Scale(wrong)).init(0)
        with pytest.raises(ZeroDivisionError) as raised:
            Sequential(Scale(tm.Initializer(lambda key: 1 / 0))).init(0)
        assert "'0.gain'" in full_text(raised)

    def test_initializing_through_a_life(self):
        answers = []

        class Asks(tm.Module):
            def __call__(self):
                answers.append(self.initializing())

        with pytest.raises(RuntimeError, match="not initialized"):
            Asks().initializing()
        model = Asks().init(0, (), lambda asks: (asks(), asks()))
        model()
        model.init(0, ())
        assert answers == [True, False, False, False]


def through_scan_carry(layer, x):
    return jax.lax.scan(lambda layer, row: layer.apply(row)[::-1], layer, x)[1]


def with_custom_vjp(layer, x):
    f = jax.custom_vjp(lambda layer, x: layer(x))
    f.defvjp(lambda layer, x: jax.vjp(lambda m, x: m(x), layer, x), lambda back, g: back(g))
    return jax.grad(lambda x: f(layer, x).sum())(x)


TRANSFORMS = {
    "while_loop": lambda layer, x: jax.lax.while_loop(lambda x: x.sum() < 0, layer, x),
    "grad of custom_vjp": with_custom_vjp,
    "nested": lambda layer, x: jax.vmap(jax.jit(jax.checkpoint(layer)))(x),
    "vmap": lambda layer, x: jax.vmap(layer)(x),
    "vmap argument": lambda layer, x: jax.vmap(lambda m, row: m(row), (None, 0))(layer, x),
    "scan": lambda layer, x: jax.lax.scan(lambda _, row: (None, layer(row)), None, x)[1],
    "scan carry": through_scan_carry,
    "cond": lambda layer, x: jax.lax.cond(x.sum() > 0, layer, lambda x: -layer(x), x),
    "jit": lambda layer, x: jax.jit(lambda m, x: m(x))(layer, x),
    "checkpoint": lambda layer, x: jax.checkpoint(lambda m, x: m(x))(layer, x),
    "apply": lambda layer, x: layer.apply(x)[0],
    "edited copy": lambda layer, x: layer.eval()(x),
}


class Inside(tm.Module):
    layer: tm.Module
    how: str

    def __call__(self, x):
        return self.layer(TRANSFORMS[self.how](self.layer, x))


class TestTransforms:
    @pytest.mark.parametrize("how", TRANSFORMS)
    def test_lazy_layers_initialize_inside(self, how):
        with jax.checking_leaks():
            model = Inside(Sequential(Linear(4)), how).init(0, X)
        assert_same(model.layer, Sequential(layer=Sequential(Linear(4))).init(0, X).layer)

    @pytest.mark.beyond_scan3
    def test_a_child_brought_back_from_a_scan_keeps_what_it_made_there(self):
        class Recurrent(tm.Module):
            def __call__(self, x):
                if self.initializing():
                    self.cell = Sequential(Linear(4), Counter())
                self.cell, y = jax.lax.scan(lambda c, row: c.apply(row)[::-1], self.cell, x)
                return y

        model = Recurrent().init(0, X)
        assert shapes(model) == {"cell.0.kernel": (4, 4), "cell.0.bias": (4,), "cell.1.count": ()}
        assert model.cell[1].count == 0
        assert model.apply(X)[1].cell[1].count == 3

    @pytest.mark.parametrize("transform", [jax.checkpoint, jax.jit])
    def test_a_child_that_only_passed_through_a_transform_needs_no_data(self, transform):
        class Wrapper(tm.Module):
            def __call__(self, x):
                if self.initializing():
                    self.layer = Linear(4, features_in=4)
                y, self.layer = transform(lambda layer, x: layer.apply(x))(self.layer, x)
                return y

        model = Wrapper().init(0, jax.ShapeDtypeStruct((3, 4), "float32"))
        assert_same(model.layer, Sequential(layer=Linear(4)).init(0, X).layer)

    def test_a_weight_made_from_data_sees_what_was_written_to_a_ref(self):
        def through_a_ref(x):
            ref = jax.new_ref(jnp.zeros_like(x))
            ref[...] = x
            return ref[...]

        assert_same(Sequential(through_a_ref, Centre()).init(0, X)[1], Centre().init(0, X))

    def test_an_array_cannot_be_assigned_inside(self):
        with pytest.raises(tm.MutabilityError, match=r"Centre at 'layer' .* tm\.Initializer"):
            Inside(Centre(), "jit").init(0, X)

    def test_init_under_jit(self):
        model = Sequential(net(), Centre())
        traced = jax.jit(lambda model, key, x: model.init(key, x))(model, jax.random.key(0), X)
        assert_same(traced[0], model.init(0, X)[0])
        assert_close(traced, model.init(0, X))

    def test_init_under_vmap_makes_an_ensemble(self):
        keys = jax.random.split(jax.random.key(0), 2)
        ensemble = jax.vmap(lambda key: net().init(key, X))(keys)
        assert_same(jax.tree.map(lambda leaf: leaf[1], ensemble), net().init(keys[1], X))

    def test_init_under_eval_shape(self):
        abstract = jax.eval_shape(lambda: net().init(0, X))
        assert tm.diff(abstract, net().init(0, X)) == []


class TestDonation:
    class Borrower(tm.Module):
        given: jax.Array = tm.Buffer.node()
        recipe: jax.Array = tm.Parameter.node()
        seeded: jax.Array = tm.Parameter.node(init=False)
        inputs: tuple = tm.State.node(init=False)

        def __post_init__(self):
            self.online = Linear(4, features_in=4)

        def rng_init(self):
            self.seeded = self.given
            self.target = self.online.map(lambda leaf: leaf)

        def __call__(self, x):
            if self.initializing():
                self.inputs = (x, x)

    @pytest.mark.parametrize("device", [None, "cpu:0"])
    def test_every_new_leaf_has_a_buffer_of_its_own(self, device):
        x = jnp.asarray(X)
        model = self.Borrower(x, tm.Initializer(lambda key: x), device=device).init(0, x)
        buffers = [array.unsafe_buffer_pointer() for array in (x, *jax.tree.leaves(model))]
        assert len(set(buffers)) == len(buffers) == 10
        assert_same([model.given, model.recipe, model.seeded, *model.inputs], [x] * 5)

    def test_what_was_initialized_is_not_copied(self):
        model = net().init(0, X)
        assert Sequential(model, Linear(4)).init(0, X)[0][0].kernel is model[0].kernel


class TestInPlace:
    def test_a_fresh_module(self):
        model = net()
        assert model.init(0, X, inplace=True) is model
        assert_same(model, net().init(0, X))

    def test_others_are_refused(self):
        parent = net()
        for module in (parent[0], parent.eval(), net().init(0, X, inplace=True)):
            with pytest.raises(tm.MutabilityError, match="fresh from its constructor"):
                module.init(0, X, inplace=True)
        with pytest.raises(tm.MutabilityError, match="transform"):
            jax.eval_shape(lambda: parent.init(0, X, inplace=True))
        assert not parent.initialized
