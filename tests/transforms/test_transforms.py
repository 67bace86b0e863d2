"""Path, state, keys, dtypes and arguments pass through wrappers, however they nest."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treemod as tm
from tests.run.models import Around, Centre, compilations, mapped
from tests.trees import assert_close, values
from treemod.nn import Dropout, LayerNorm, Linear, Remat, Scan, Sequential, Tied

X = np.arange(8, dtype=np.float32).reshape(2, 4) / 8


@pytest.mark.beyond_scan3
def test_stacks_beneath_transforms_give_each_copy_its_own_weights_and_keys():
    block = Sequential(Linear(4, features_in=4), Dropout(0.5))
    model = Remat(Scan(Remat(Scan(block, 2)), 3)).init(0, X)
    for after in (model, jax.jit(lambda model: model.apply(X)[1])(model)):
        linear, dropout = after.module.block.module.block
        assert len(np.unique(linear.kernel.reshape(6, -1), axis=0)) == 6
        assert len(np.unique(values(dropout.key).reshape(6, -1), axis=0)) == 6
    assert not np.isin(values(dropout.key), values(model.module.block.module.block[1].key)).any()


def test_a_subclass_of_scan_stacks_only_its_block():
    class Trunk(Scan):
        def __init__(self):
            super().__init__(Linear(4), 3)
            self.norm = LayerNorm()

        def __call__(self, x):
            return self.norm(super().__call__(x))

    model = Trunk().init(0, X)
    assert (model.block.kernel.shape, model.norm.scale.shape) == ((3, 4, 4), (4,))


@pytest.mark.parametrize("run", [lambda model: model(X), lambda model: jax.jit(model)(X)])
def test_a_float32_stream_is_not_rounded_between_copies(run):
    class Residual(tm.Module):
        def __call__(self, x):
            return x.astype(jnp.float32) + 1e-3

    first = Linear(4, kernel_init=tm.initializers.zeros, bias_init=tm.initializers.ones)
    model = Sequential(first, Scan(Residual(), 100)).init(0, X).setup_mixed_precision(True)
    np.testing.assert_allclose(run(model), 1.1, atol=1e-5)


@pytest.mark.parametrize("run", [lambda model, x: model(x), lambda model, x: jax.jit(model)(x)])
def test_a_block_may_return_python_scalars_and_carry_a_module(run):
    def once(carry):
        total, done, layer = carry
        return total + jnp.where(~done, 1.0, 0.0), True, layer

    layer = Linear(4).init(0, X)
    assert run(Scan(Sequential(once), 3).init(0), (jnp.float32(0), False, layer))[0] == 1
    with pytest.raises(ValueError, match="Cast the input to float32"):
        run(Scan(Sequential(lambda _: 1.5), 3).init(0), jnp.int32(0))


def test_eager_wrappers_compile_once(caplog):
    block = Tied(Sequential(a=Linear(4), b=Linear(4)), {"b.kernel": "a.kernel"})
    model = Remat(Scan(Sequential(block, Dropout(0.5)), 2)).init(0, X)
    _, model = model.apply(x := jnp.asarray(X))
    model.eval()(x)
    with jax.log_compiles():
        model.apply(x)
        with jax.transfer_guard("disallow"):
            model.eval()(x)
    assert [text for text in caplog.messages if text.startswith("Compiling")] == []


@pytest.mark.parametrize("wrap", [lambda block: block, Remat], ids=["plain", "remat"])
@pytest.mark.parametrize("transform", [tm.grad, lambda f: jax.vmap(f, (None, 0))])
@pytest.mark.beyond_scan3
def test_scan_compiles_once_under_a_transform_without_jit(wrap, transform, caplog):
    model = Scan(wrap(Sequential(Linear(4), jnp.tanh, Dropout(0.5))), 3).init(0, X)
    run = transform(lambda model, x: model.copy().apply(x)[0].sum())
    assert_close(run(model, X), jax.jit(run)(model, X))
    with jax.log_compiles():
        run(model, X)
    assert [text for text in caplog.messages if text.startswith("Compiling")] == []


def one_step(child, x, _):
    return child(x), None


WRAPPERS = {
    "vmap": lambda block: Around(block, lambda child, x: mapped(child, x[None])[0]),
    "Remat": Remat,
    "jit": lambda block: Around(block, lambda child, x: tm.through(jax.jit, child)(x)),
    "scan": lambda block: Around(
        block, lambda child, x: tm.scan(child, x, length=2, call_method=one_step)[0]
    ),
    "Scan": lambda block: Scan(block, 2),
}


def nested(names, block):
    for name in reversed(names):
        block = WRAPPERS[name](block)
    return block


@pytest.mark.parametrize("names", ["vmap scan", "vmap jit", "Remat Scan", "Remat vmap Scan"])
@pytest.mark.beyond_scan3
def test_a_transform_that_only_traces_compiles_nothing_again_outside_jit(names, caplog):
    model = nested(names.split(), Sequential(Linear(4), jax.nn.relu, Dropout(0.5))).init(0, X)
    run = tm.grad(lambda model: model.copy().apply(X)[0].sum())
    assert compilations(caplog, lambda: run(model)) == 0
    assert_close(run(model), jax.jit(run)(model))


def test_a_loop_is_traced_once_wherever_it_will_be_compiled():
    calls = []
    block = Sequential(lambda x: calls.append(None) or x, Dropout(0.5))
    for names, transform in ("vmap Remat Scan", jax.make_jaxpr), ("vmap jit Scan", lambda f: f):
        model = nested(names.split(), block.copy()).init(0, X)
        calls.clear()
        transform(lambda model: model.apply(X))(model)
        assert len(calls) == 1


@pytest.mark.parametrize("name", ["vmap", "Remat", "scan"])
def test_init_from_the_inputs_tries_twice_more_for_each_nested_transform(name):
    calls = []
    model = nested([name] * 5, Sequential(lambda x: calls.append(None) or x, Centre()))
    assert_close(jax.tree.leaves(model.init(0, X)), [-X])
    assert len(calls) == 1 + 2 * 5


class Down(tm.Module):
    def __call__(self, x, skips):
        skips.append(x + 1)
        return 2 * x


def test_remat_passes_on_a_change_to_an_argument():
    def run(x):
        skips = []
        return Remat(Down()).init(0)(x, skips), skips

    assert_close(jax.jit(run)(X), (2 * X, [X + 1]))


def test_scan_refuses_one():
    skips = []
    with pytest.raises(ValueError, match="changed a list or dict"):
        Scan(Down(), 2).init(0)(X, skips)
    assert skips == []


class TestTies:
    @pytest.mark.beyond_scan3
    def test_a_weight_made_from_data_sees_a_source_that_is_made_later(self):
        class Centre(tm.Module):
            shift: jax.Array = tm.Parameter.node(init=False)

            def __call__(self, x):
                if self.initializing():
                    self.shift = -x.mean(0, keepdims=True)
                return x + self.shift

        for wrap, kernel in ((lambda m: m, "kernel"), (lambda m: Scan(m, 2), "block.kernel")):
            inner = Sequential(first=wrap(Linear(4)), centre=Centre(), last=wrap(Linear(4)))
            model = Tied(inner, {f"first.{kernel}": f"last.{kernel}"}).init(0, X)
            (centred,) = tm.capture(model, Centre)(X)[1]["module.centre"]
            np.testing.assert_allclose(centred.mean(0), 0, atol=1e-5)

    def test_at_passes_over_aliases(self):
        model = Tied(Sequential(a=Linear(4), b=Linear(4)), {"b.kernel": "a.kernel"}).init(0, X)
        assert not model.at["**.kernel"].apply(jnp.zeros_like)(X).any()
        with pytest.raises(ValueError, match=r"is tied to 'module\.a\.kernel'"):
            model.at["module.b.kernel"].set(jnp.zeros((4, 4)))


def test_an_inner_apply_draws_the_same_under_any_transform():
    class Noise(tm.Module):
        def __call__(self):
            return jax.random.normal(tm.next_key(), (2,))

    def draw(child):
        return child.apply(rng=0)[0]

    def run(model):
        return [transform(draw)(model.a) for transform in (lambda f: f, jax.jit, jax.checkpoint)]

    model = Sequential(a=Noise(), b=Noise()).init(0)
    assert_close(model.apply(call_method=run)[0], [draw(model.a)] * 3)
