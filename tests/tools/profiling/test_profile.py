"""What `tm.profile` charges to which row, that it leaves no trace, and what it refuses."""

import concurrent.futures
import contextlib
import functools
import os
import pickle
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import treemod as tm
from tests.trees import assert_close
from treemod import nn

X = np.ones((8, 16), "float32")
PRODUCT = 2 * 8 * 16 * 16  # the FLOPs of one `linear()` on X
slow = pytest.mark.slow


def linear():
    return nn.Linear(16, use_bias=False)


def chain(seed=0):
    return nn.Sequential(a=linear(), b=linear()).init(seed, X)


def loss(model, x):
    return jnp.sin(model(x)).sum()


def products(result):
    """How many products like `linear()`'s each row has, where it has any. Each must have time."""
    assert all(row.share > 0 for row in result.rows if row.flops)
    return {row.path: row.flops / PRODUCT for row in result.rows if row.flops}


def passes(result, path):
    (row,) = (row for row in result.rows if row.path == path)
    return [name for name in ("forward", "backward", "recomputed") if getattr(row, name)]


def test_a_bare_model_may_have_state_and_its_rows_add_up():
    model = nn.Sequential(a=linear(), norm=nn.BatchNorm(), drop=nn.Dropout(0.5)).init(0, X)
    result = tm.profile(model, X)
    assert [row[:3] for row in result.rows] == [
        ("*", "Sequential", 0),
        ("a", "Linear", 1),
        ("norm", "BatchNorm", 1),
        ("drop", "Dropout", 1),
        ("(outside)", "", 0),
    ]
    assert [passes(result, path) for path in ("a", "norm", "drop")] == [["forward"]] * 3
    assert sum(row.share for row in result.rows) == pytest.approx(1)
    assert sum(row.forward for row in result.rows) == pytest.approx(result.seconds)
    assert result.to_records()[1] == result.rows[1]._asdict() and products(result) == {"a": 1}
    assert str(pickle.loads(pickle.dumps(result))) == str(result)


def test_a_donating_step_is_left_as_it_was(tmp_path, monkeypatch):
    traces = []

    @functools.partial(jax.jit, donate_argnums=(0, 1), static_argnames="name")
    def step(model, optimizer, x, *, name, scale):
        traces.append(name)
        return optimizer.update(tm.grad(loss)(model, scale * x), model)

    model = chain()
    state, options = (model, tm.Optimizer(optax.adam(0.1)).init(model)), {"name": "a", "scale": 2.0}
    expected = step(*(each.copy() for each in state), X, **options)
    text = step.lower(*state, X, **options).as_text()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for _ in range(2):
        result = tm.profile(step, *state, X, **options)
        assert products(result) == {"a": 2, "b": 3}  # the input needs no gradient
        assert passes(result, "a") == passes(result, "b") == ["forward", "backward"]
        assert "forward" in passes(result, "(outside)")
    cached = os.listdir(jax.config.values["jax_compilation_cache_dir"])  # other workers write too
    assert cached and not [name for name in cached if name.startswith("jit_profile_")]
    assert list(tmp_path.iterdir()) == [] and step.lower(*state, X, **options).as_text() == text
    traces.clear()
    assert_close(step(*state, X, **options), expected)
    assert traces == []


@slow
@pytest.mark.parametrize(
    "options", [{"compiler_options": {"xla_embed_ir_in_executable": False}}, {"inline": True}]
)
def test_a_donating_step_may_pair_its_model_with_other_trees_and_have_options(options):
    tx, model = optax.adam(0.1), chain()

    @functools.partial(jax.jit, donate_argnums=0, **options)
    def step(model, state, x):
        updates, state = tx.update(jax.grad(loss)(model, x), state)
        return optax.apply_updates(model, updates), state

    assert products(tm.profile(step, model, tx.init(model), X)) == {"a": 2, "b": 3}
    assert_close(model, chain())


@slow
def test_a_result_may_be_a_gradient_for_integers():
    model, ids = nn.Embed(4, 16).init(0), np.arange(4)
    step = jax.jit(jax.grad(loss, (0, 1), allow_int=True))
    assert passes(tm.profile(step, model, ids), "*") == ["forward", "backward"]


class Coder(tm.Module):
    def __init__(self):
        self.blocks = [linear(), linear(), linear()]

    def __call__(self, x):
        return self.blocks[0](self.blocks[1](self.blocks[2](x)))

    def encode(self, x, times=1):
        for _ in range(times):
            x = self.blocks[2](x)
        return self.blocks[1](x)


@slow
@pytest.mark.parametrize(
    "way",
    [
        lambda model: tm.profile(model.encode, X, times=2),
        lambda model: tm.profile(model.apply, X, times=2, call_method="encode"),
        lambda model: tm.profile(lambda model, x: model.eval().encode(x, 2), model, X),
        lambda model: tm.profile(lambda x, state: state["m"].encode(x, 2), X, state={"m": model}),
    ],
)
def test_a_method_that_hooks_do_not_see_keeps_the_paths(way):
    assert products(way(Coder().init(0, X))) == {"blocks.1": 1, "blocks.2": 2}


@slow
def test_the_method_that_is_profiled_keeps_its_own_work():
    class Head(tm.Module):
        inner: tm.Module

        def score(self, x):
            return self.inner(x) @ self.inner.kernel

    assert products(tm.profile(Head(linear().init(0, X)).score, X)) == {"*": 1, "inner": 1}


@slow
def test_one_model_may_be_given_twice():
    model = chain()
    result = tm.profile(lambda online, target, x: online(x) + target.a(x), model, model, X)
    assert products(result) == {"online.a": 1, "online.b": 1, "target.a": 1}


@slow
def test_a_module_that_the_function_makes_is_not_taken_for_one_of_its_class():
    model = nn.Sequential(a=linear(), act=nn.Lambda(jnp.sin)).init(0, X)
    result = tm.profile(lambda model, x: nn.Lambda(lambda y: y.T @ y).init(0)(model(x)), model, X)
    assert products(result) == {"a": 1, "<Lambda>": 1}


@slow
def test_names_may_have_any_characters():
    layers = {name: nn.Lambda(jnp.sin) for name in ("<s>", "a->", "#;%b", "é\n[1]*")}
    result = tm.profile(nn.Sequential(**layers).init(0, X), X)
    assert [passes(result, name) for name in layers] == [["forward"]] * 4


def test_alike_models_are_told_apart_by_the_weights_they_read():
    @jax.jit
    def step(maker, critic, optimizer, x):
        critic, _ = optimizer.update(tm.grad(loss)(critic, maker(x)), critic)
        return critic.b(x)

    critic = chain(1)
    result = tm.profile(step, chain(), critic, tm.Optimizer(optax.sgd(0.1)).init(critic), X)
    # The result needs no gradient for `critic.a`.
    assert products(result) == {"maker.a": 1, "maker.b": 1, "critic.a": 1, "critic.b": 3}
    assert [row.path for row in result.rows if not row.depth] == ["maker", "critic", "(outside)"]


@slow
@pytest.mark.parametrize("call", [lambda f: f, jax.jit])
def test_a_model_that_is_closed_over_is_not_taken_for_the_argument(call):
    teacher, run = chain(1), call(lambda model, x: model(x))
    result = tm.profile(lambda model, x: run(teacher, model.a(x)), chain(), X)
    assert products(result) == {"a": 1, "<Sequential>.a": 1, "<Sequential>.b": 1}


@jax.jit
def in_blocks(w, x):
    def loop(w, x):
        return jax.lax.map(jax.checkpoint(lambda rows: jnp.sin(rows @ w)), x.reshape(2, 4, 16))

    return jax.lax.platform_dependent(w, x, cpu=loop, default=loop).reshape(8, 16)


class Blocked(tm.Module):
    w: jax.Array = tm.Parameter.node()

    def __call__(self, x):
        return in_blocks(self.w, x)


def test_a_shared_jitted_function_is_charged_to_each_caller():
    model = nn.Sequential(a=Blocked(jnp.eye(16)), b=Blocked(jnp.eye(16))).init(0)
    result = tm.profile(jax.value_and_grad(loss, (0, 1)), model, X)
    assert products(result) == {"a": 4, "b": 4}
    assert passes(result, "a") == passes(result, "b") == ["forward", "backward", "recomputed"]


@slow
def test_a_jitted_function_that_applies_modules_is_charged_to_each():
    run = jax.jit(lambda layer, x: layer.apply(x)[0])
    result = tm.profile(lambda model, x: run(model.a, run(model.b, run(model.b, x))), chain(), X)
    assert products(result) == {"a": 1, "b": 2}


@slow
@pytest.mark.parametrize(
    ("wrap", "path", "count", "last"),
    [
        (lambda layer: nn.Scan(layer, 3), "block.0", 9, "backward"),
        (lambda layer: nn.Stack(layer, 3), "module.0", 9, "backward"),
        (nn.Remat, "module.0", 4, "recomputed"),
        (lambda layer: nn.Scan(nn.Remat(layer), 3), "block.module.0", 12, "recomputed"),
    ],
)
def test_wrappers_are_opened(wrap, path, count, last):
    model = wrap(nn.Sequential(linear(), jnp.sin)).init(0, X)
    result = tm.profile(jax.value_and_grad(loss, (0, 1)), model, X)
    assert products(result) == {path: count} and passes(result, path)[-1] == last


@slow
def test_tied_layers_each_have_their_own_time():
    model = nn.Tied(nn.Sequential(a=linear(), b=linear()), {"b": "a"}).init(0, X)
    with jax.disable_jit():  # which `profile` overrides
        assert products(tm.profile(tm.grad(loss), model, X)) == {"module.a": 2, "module.b": 3}


class Twins(tm.Module):
    def __init__(self):
        self.a, self.b = nn.Lambda(jnp.sin), nn.Lambda(jnp.sin)

    def __call__(self, x):
        return self.a(x) * self.b(x)


@slow
def test_layers_that_do_the_same_work_are_not_merged():
    result = tm.profile(Twins().init(0, X), X)
    assert passes(result, "a") == passes(result, "b") == passes(result, "*") == ["forward"]


@slow
def test_what_long_attention_recomputes_is_its_backward_pass():
    x = np.ones((1, 1100, 8), "float32")
    model = nn.MultiHeadAttention(8, 2, causal=True).init(0, x)
    result = tm.profile(tm.grad(loss), model, x)
    assert passes(result, "*") == ["forward", "backward"]
    assert result.rows[0].flops >= 6 * (2 * 1100 * 1100 * 8)  # two products and their gradients


@slow
def test_a_recurrent_layer_and_a_convolution_keep_their_gradients():
    x = X.reshape(2, 4, 16)
    model = nn.Sequential(conv=nn.Conv(8, (3,)), lstm=nn.LSTM(8)).init(0, x)
    result = tm.profile(tm.grad(loss), model, x)
    assert all(passes(result, path)[:2] == ["forward", "backward"] for path in ("conv", "lstm"))


@slow
def test_the_work_of_a_while_loop_is_unknown_but_it_has_a_time():
    def settle(model, x, steps):
        return jax.lax.fori_loop(0, steps, lambda _, x: model.a(x), model.b(x))

    result = tm.profile(settle, chain(), np.ones((256, 16), "float32"), jnp.int32(3))
    assert result.rows[1].flops is None and passes(result, "a") and "unknown" in str(result)


@slow
def test_the_work_of_a_call_that_may_be_skipped_is_unknown():
    def choose(model, x, first):
        return jax.lax.cond(first, model.a, model.b, model.c(x))

    model = nn.Sequential(a=linear(), b=linear(), c=linear()).init(0, X)
    result = tm.profile(choose, model, X, jnp.array(True))
    assert [row.flops for row in result.rows] == [0, None, None, PRODUCT, 0]
    assert passes(result, "a") and not passes(result, "b")


@slow
def test_a_linear_solver_is_opened():
    def solve(model, x):
        return jax.scipy.sparse.linalg.cg(model, x, maxiter=3)[0]

    result = tm.profile(solve, chain(), np.ones((256, 16), "float32"))
    assert passes(result, "a") == passes(result, "b") == ["forward"]


@slow
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_arguments_may_be_sharded(kind):
    mesh = jax.make_mesh((4,), ("data",), (kind,))
    model = chain().shard(mesh)
    x = jax.device_put(X, jax.NamedSharding(mesh, jax.P("data")))
    with jax.set_mesh(mesh):
        result = tm.profile(jax.jit(tm.grad(loss), donate_argnums=0), model, x)
    assert products(result) == {"a": 2, "b": 3}


def deleted(model):
    model.a.kernel.delete()
    return model


REFUSALS = {
    "calls no module": lambda model: tm.profile(lambda model, x: x @ model.a.kernel, model, X),
    "donated the arrays of `model`": lambda model: tm.profile(deleted(model), X),
    "`x` holds a `jax.Ref`": lambda model: tm.profile(loss, model, jax.new_ref(jnp.ones(16))),
    "`model` has only shapes": lambda model: tm.profile(model.to("meta"), X),
    "has only shapes": lambda model: tm.profile(model, jax.ShapeDtypeStruct(X.shape, X.dtype)),
    "inside `jax.jit`": lambda model: jax.jit(lambda x: tm.profile(model, x))(X),
    "another transform": lambda model: jax.grad(lambda x: tm.profile(model, x))(X),
    "Only one profile": lambda model: tm.profile(tm.profile, model, X),
    "a model or a function first": lambda model: tm.profile(X, model),
    "not initialized": lambda model: tm.profile(linear(), X),
    "recorded no operation": lambda model: tm.profile(nn.Dropout(0.5).init(0).eval(), X),
    "without `.lower": lambda model: tm.profile(jax.jit(model).lower(X).compile(), X),
}


@pytest.mark.parametrize("words", REFUSALS)
def test_a_refusal_leaves_no_file(words, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises((TypeError, ValueError, RuntimeError), match=words):
        REFUSALS[words](chain())
    assert list(tmp_path.iterdir()) == []


def test_another_thread_may_not_profile_meanwhile():
    def f(model, x):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return pool.submit(tm.profile, chain(), X).result()

    with pytest.raises(RuntimeError, match="Only one profile"):
        tm.profile(f, chain(), X)


def test_ctrl_c_under_the_profiler_leaves_nothing_behind(tmp_path, monkeypatch):
    def interrupt(name):
        if list(tmp_path.iterdir()):  # the profiler's folder
            raise KeyboardInterrupt
        return contextlib.nullcontext()

    model, options = chain(), dict(jax.config.values)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(jax.profiler, "TraceAnnotation", interrupt)
        tm.profile(model, X)
    assert list(tmp_path.iterdir()) == [] and jax.config.values == options
    assert products(tm.profile(model, X)) == {"a": 1, "b": 1}


def test_a_trace_that_is_running_survives_the_refusal(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    model, options = chain(), jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with jax.profiler.trace(tmp_path / "mine", profiler_options=options):
        with pytest.raises(RuntimeError, match="Only one profile"):
            tm.profile(model, X)
        with jax.profiler.TraceAnnotation("afterwards"):
            pass
    (file,) = tmp_path.rglob("*.xplane.pb")
    assert b"afterwards" in file.read_bytes() and os.listdir(tmp_path) == ["mine"]
