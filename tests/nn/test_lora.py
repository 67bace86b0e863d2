"""LoRA."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import treemod as tm
from tests.nn.reference import assert_close, assert_matches, data, randomized
from treemod.nn.layer import with_values

X = data(2, 3, 4)
call = jax.jit(lambda model, x: model(x))


def adapted(model):
    return model.freeze().at["**.query"].apply(lambda layer: tm.nn.LoRA(layer, 2, alpha=3))


def test_the_formula():
    def reference(w, x):
        return x @ (w["base.kernel"] + 1.5 * w["lora_a"] @ w["lora_b"]) + w["base.bias"]

    assert_matches(tm.nn.LoRA(tm.nn.Linear(5), 2, alpha=3), reference, X)


@pytest.mark.slow
def test_adapting_training_and_merging_inside_a_scan():
    base = randomized(tm.nn.Scan(tm.nn.MultiHeadAttention(4, 2), 3), X)
    model = adapted(base).init(0)
    trainable = model.trainable_parameters().state_dict()
    shapes = {path.split(".", 1)[1]: leaf.shape for path, leaf in trainable.items()}
    assert shapes == {"query.lora_a": (3, 4, 2), "query.lora_b": (3, 2, 4)}
    assert model.initialized
    assert len(np.unique(np.asarray(model.block.query.lora_a), axis=0)) == 3
    assert_close(call(model, X), call(base, X))

    @jax.jit
    def step(model, opt):
        loss, grads = tm.value_and_grad(lambda model: jnp.square(model(X)).mean())(model)
        return *opt.update(grads, model), loss

    opt, losses = tm.Optimizer(optax.adamw(0.05, weight_decay=0.1)).init(model), []
    for _ in range(5):
        model, opt, loss = step(model, opt)
        losses.append(float(loss))
    assert losses[-1] < losses[0]
    unwrapped = model.at[tm.nn.LoRA].apply(lambda layer: layer.base)
    assert_close(unwrapped.state_dict(), base.state_dict(), tolerance=0)

    merged = model.at[tm.nn.LoRA].apply(tm.nn.LoRA.merged).unfreeze()
    assert jax.tree.structure(merged) == jax.tree.structure(base)
    assert_close(call(merged, X), call(model, X), tolerance=1e-6)


def test_a_single_layer_merges():
    layer = randomized(tm.nn.LoRA(tm.nn.Linear(5), 2, alpha=3), X)
    assert_close(*jax.jit(lambda: (layer.merged()(X), layer(X)))())


def test_a_lazy_base_is_initialized_with_its_adapter():
    model = adapted(tm.nn.MultiHeadAttention(4, 2)).init(0, X)
    assert list(model.trainable_parameters().state_dict()) == ["query.lora_a", "query.lora_b"]
    assert model.query.lora_a.shape == (4, 2)


def test_adapters_are_float32_on_a_16_bit_base():
    base = tm.nn.Scan(tm.nn.Sequential(query=tm.nn.Linear(4)), 2)
    for model in (randomized(base, X).to("bf16"), randomized(base.to("bf16"), X)):
        model = adapted(model).init(0)
        layer, y = model.block.query, jax.eval_shape(model, X.astype(jnp.bfloat16))
        assert layer.lora_a.dtype == layer.lora_b.dtype == np.float32
        assert y.dtype == layer.base.kernel.dtype == jnp.bfloat16
    asked = tm.nn.LoRA(tm.nn.Linear(4), 2, dtype="bf16")
    assert randomized(asked, X).lora_a.dtype == jnp.bfloat16


def small_update(dtype, **options):
    """A stack of adapters whose update a 16-bit kernel would round away."""
    base = tm.nn.Scan(tm.nn.Sequential(query=tm.nn.Linear(4)), 2, dtype=dtype, **options)
    model = adapted(base.init(0, X)).init(1)
    return model if options else model.map(lambda b: b + 1e-4 * data(*b.shape), "**.lora_b")


def merged(model):
    return model.at[tm.nn.LoRA].apply(tm.nn.LoRA.merged)


@pytest.mark.parametrize("merge", [merged, jax.jit(merged)], ids=["eager", "jit"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn"])
def test_a_narrow_kernel_is_merged_in_float32(dtype, merge):
    model = small_update(dtype)
    kernel, a, b = (
        np.float64(model.state_dict()[f"block.query.{name}"])
        for name in ("base.kernel", "lora_a", "lora_b")
    )
    plain = merge(model).init(2, X).to("cpu")  # neither goes back to the declared dtype
    assert plain.block.query.kernel.dtype == np.float32
    np.testing.assert_allclose(plain.block.query.kernel, kernel + 1.5 * a @ b, atol=2e-7, rtol=0)
    assert merged(small_update(dtype, device="meta")).block.query.kernel.dtype == np.float32


def test_a_merged_16_bit_model_computes_in_float32_until_it_is_cast():
    model, x = small_update("bfloat16"), X.astype(jnp.bfloat16)
    plain = merged(model)
    assert_close(call(plain, x), call(model.to("float32"), np.float32(x)), tolerance=1e-6)
    assert jax.eval_shape(plain.to("bf16"), x).dtype == jnp.bfloat16


@pytest.mark.slow
def test_a_merged_16_bit_model_decodes_and_is_exported_whole():
    attention = tm.nn.MultiHeadAttention(4, 2, causal=True, dtype="bf16").init(0, X)
    model = attention.at["value"].apply(lambda layer: tm.nn.LoRA(layer, 2)).init(1)
    plain, x = merged(model.map(lambda b: b + 1e-2, "**.lora_b")), X.astype(jnp.bfloat16)
    assert_close(plain.with_cache(2, 3).apply(x)[0], plain(x), tolerance=0.02)
    assert_close(tm.to_torch(plain.value)["weight"], plain.value.kernel.T, tolerance=0)


def test_an_integer_kernel_is_not_merged():
    layer = tm.nn.LoRA(tm.nn.Linear(5), 2).init(0, X).map(jnp.int8, "base.kernel")
    with pytest.raises(TypeError, match="kernel of int8"):
        layer.merged()


class Checked(tm.nn.Linear):
    def __call__(self, x):
        return super().__call__(x)


class CheckedLoRA(tm.nn.LoRA):
    def __call__(self, x):
        return super().__call__(x)


@pytest.mark.parametrize(("outer", "inner"), [(tm.nn.LoRA, Checked), (CheckedLoRA, tm.nn.Linear)])
def test_a_subclass_with_its_own_call_is_merged_only_by_hand(outer, inner):
    layer = randomized(outer(inner(4), 2, alpha=3), X)
    for merge in (outer.merged, jax.jit(outer.merged), lambda layer: layer.to("meta").merged()):
        with pytest.raises(TypeError, match=r"Checked\w* has its own `__call__`") as raised:
            merge(layer)
    advice = re.findall("by hand: `(.*)`", str(raised.value))[0]
    assert_close(call(eval(advice, {"layer": layer}), X), call(layer, X))


def test_a_subclass_that_inherits_its_call_is_merged():
    class Square(tm.nn.Linear):
        def __init__(self):
            super().__init__(4)

    layer = randomized(tm.nn.LoRA(Square(), 2), X)
    assert_close(call(layer.merged(), X), call(layer, X))


def test_a_layer_that_was_kept_out_of_mixed_precision_stays_out_when_merged():
    head = tm.nn.LoRA(tm.nn.Linear(4), 2, dtype="float32")
    model = randomized(tm.nn.Sequential(head=head), X).setup_mixed_precision()
    assert_close(call(model.at["head"].apply(tm.nn.LoRA.merged), X), call(model, X))


def test_a_meta_model_is_adapted_and_merged():
    model = adapted(tm.nn.MultiHeadAttention(4, 2, device="meta").init(0, X)).init(0)
    assert model.query.lora_a == jax.ShapeDtypeStruct((4, 2), np.float32)
    assert model.query.merged().kernel == jax.ShapeDtypeStruct((4, 4), np.float32)


CONVOLUTIONS = {
    "causal": ((3,), {"padding": "CAUSAL", "kernel_dilation": 2}),
    "circular": ((2, 3), {"padding": "CIRCULAR", "strides": (2, 1)}),
    "reflect": ((3, 1, 2), {"padding": "REFLECT"}),
    "dilated input": ((2,), {"padding": [(1, 2)], "input_dilation": 2}),
    "one point": ((1, 1), {"strides": 2}),
}
IDS = np.int32([[1, 6, 1]])


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.slow if n != "causal" else ()) for n in CONVOLUTIONS]
)
def test_a_convolution_acts_as_if_its_kernel_were_updated(name):
    window, options = CONVOLUTIONS[name]
    x = data(2, *[5] * len(window), 3)
    layer = randomized(tm.nn.LoRA(tm.nn.Conv(4, window, **options), 2, alpha=3), x)

    def reference(w, x):
        update = jnp.einsum("...ir,ro->...io", w["lora_a"], w["lora_b"].reshape(2, 4))
        return layer.base.replace(kernel=w["base.kernel"] + 1.5 * update, bias=w["base.bias"])(x)

    assert_matches(layer, reference, x)
    assert_close(*jax.jit(lambda layer: (layer.merged()(x), layer(x)))(layer))


def test_an_embedding_and_its_head_act_as_if_the_table_were_updated():
    def reference(w, x):
        table = w["base.embedding"] + 1.5 * w["lora_a"] @ w["lora_b"]
        return table[IDS], x @ table.T

    layer = randomized(tm.nn.LoRA(tm.nn.Embed(7, 4), 2, alpha=3), IDS)
    assert_matches(layer, reference, X, lambda layer, x: (layer(IDS), layer.attend(x)))
    assert_close(*jax.jit(lambda layer: (layer.merged().attend(X), layer.attend(X)))(layer))
    with pytest.raises(IndexError, match="ids 0 to 6"):
        layer(np.int32([7]))


def test_attend_does_not_form_the_table():
    layer = tm.nn.LoRA(tm.nn.Embed(1000, 64).freeze(), 2).to("meta").init(0)
    query = jax.ShapeDtypeStruct((1, 64), np.float32)
    jaxpr = jax.make_jaxpr(lambda layer, query: layer.attend(query))(layer, query)
    large = [e.primitive.name for e in jaxpr.eqns if e.outvars[0].aval.size >= 64_000]
    assert large == ["transpose"]  # of the base's own table


@pytest.mark.slow
def test_new_adapters_start_as_pefts_do():
    conv = tm.nn.LoRA(tm.nn.Conv(4, (5, 5), features_in=16), 8).init(0)
    assert 0.049 < abs(conv.lora_a).max() <= 400**-0.5
    embed = tm.nn.LoRA(tm.nn.Embed(5, 400), 8).init(0)
    assert 0.95 < embed.lora_b.std() < 1.05
    assert not conv.lora_b.any()
    assert not embed.lora_a.any()


@pytest.mark.slow
def test_rows_of_zeros_that_were_added_to_a_tied_table_are_learned():
    embed = tm.nn.Embed(5, 8).init(0).map(lambda table: jnp.pad(table, ((0, 2), (0, 0))))
    model = tm.nn.LoRA(embed.replace(num_embeddings=7).freeze(), 4).init(0)
    ids, targets = np.int32([5, 6, 0]), np.int32([6, 1, 5])

    def loss(model):
        logits = model.attend(jnp.roll(model(ids), 1, -1))
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()

    step = jax.jit(lambda model, opt: opt.update(tm.grad(loss)(model), model))
    opt = tm.Optimizer(optax.adam(0.05)).init(model)
    for _ in range(100):
        model, opt = step(model, opt)
    assert loss(model) < 0.05


@pytest.mark.parametrize(
    ("base", "x"),
    [(tm.nn.Conv(4, (3,), features_in=4), X), (tm.nn.Embed(7, 4), IDS)],
    ids=["Conv", "Embed"],
)
def test_dtypes_are_those_of_the_base(base, x):
    for base_ in (base.to("meta").init(0), base.to("meta", "bf16").init(0)):
        layer = tm.nn.LoRA(base_, 2, device="meta").init(0)
        assert layer.lora_a.dtype == layer.lora_b.dtype == np.float32
        for dtype in (None, "bf16"):
            with tm.autocast(dtype):
                assert layer(x) == base_(x)
                assert x is X or layer.attend(X) == base_.attend(X)


@pytest.mark.slow
def test_convolutions_and_embeddings_merge_in_a_stack():
    for base, x in ((tm.nn.Conv(4, (3,)), X), (tm.nn.Embed(7, 4), IDS)):
        model = randomized(tm.nn.Stack(tm.nn.LoRA(base, 2), 3), x)
        assert_close(call(merged(model), x), call(model, x))


@pytest.mark.slow
def test_a_table_that_is_split_on_explicit_axes_is_adapted_and_merged():
    layer, mesh = randomized(tm.nn.LoRA(tm.nn.Embed(8, 4), 2), IDS), jax.make_mesh((2,), ("x",))
    rules = {"lora_b": jax.P(None, "x"), "lora_a": jax.P("x"), "base.embedding": jax.P("x")}
    logits = jax.jit(lambda layer: layer.attend(layer(IDS)))
    expected = logits(layer)
    with jax.set_mesh(mesh):
        split = layer.shard(mesh, rules)
        plain = split.merged()
        assert_close([logits(split), logits(plain)], [expected, expected])
    assert plain.embedding.sharding == split.base.embedding.sharding


class Scaled(tm.nn.Embed):
    def __call__(self, ids):
        return 2 * super().__call__(ids)


def test_layers_that_the_update_would_not_fit_are_refused():
    with pytest.raises(TypeError, match="Scaled, which has its own `__call__`"):
        tm.nn.LoRA(tm.nn.Remat(Scaled(7, 4)), 2)
    with pytest.raises(ValueError, match="multiple of its Conv's 4 groups, not 2"):
        tm.nn.LoRA(tm.nn.Conv(4, (3,), feature_group_count=4), 2)
    with pytest.raises(ValueError, match="Conv with a mask"):
        tm.nn.LoRA(tm.nn.Conv(4, (3,), mask=np.ones((3, 1, 1))), 2)
    layer = tm.nn.LoRA(tm.nn.Conv(4, (3,), feature_group_count=2), 2, device="meta").init(0, X)
    with pytest.raises(TypeError, match="Conv with groups"):
        layer.merged()
    with pytest.raises(ValueError, match="Conv with a mask"):
        layer.at["base.kernel_multiplier"].set(np.ones((3, 1, 1)))(X)


@pytest.mark.parametrize(
    ("base", "method"),
    [
        (tm.nn.Linear(64, features_in=64), "__call__"),
        pytest.param(tm.nn.Conv(64, (1,), features_in=64), "__call__", marks=pytest.mark.slow),
        pytest.param(tm.nn.Embed(64, 64), "attend", marks=pytest.mark.slow),
    ],
    ids=["Linear", "Conv", "Embed"],
)
def test_dropout_acts_on_the_adapters_input_alone(base, method):
    def identity(key, shape, dtype):
        return jnp.eye(64, dtype=dtype).reshape(shape)

    def wrap(layer):
        return tm.nn.LoRA(layer, 64, dropout_rate=0.25, a_init=identity, b_init=identity)

    model, x = tm.nn.Sequential(base).freeze().at["0"].apply(wrap).init(0), np.ones((16, 64), "f")

    @jax.jit
    def update(layer):
        y, after = layer.apply(x, call_method=method)
        return (y - getattr(layer.base, method)(x)).round(3), after

    first, layer = update(model[0])
    np.testing.assert_allclose(np.unique(first), [0, 1.333], atol=1e-6)
    assert 0.2 < np.mean(first == 0) < 0.3
    assert not np.array_equal(update(layer)[0], first)
    np.testing.assert_array_equal(update(layer.eval())[0], x)


def test_a_lookup_has_no_dropout():
    layer = randomized(tm.nn.LoRA(tm.nn.Embed(7, 4), 2, dropout_rate=0.5), IDS)
    assert_close(call(layer, IDS), call(layer.eval(), IDS), tolerance=0)


def test_the_width_of_a_wrapped_linear_is_inferred_if_a_pickle_lacks_it():
    layer = tm.nn.LoRA(tm.nn.Remat(tm.nn.Linear(5)), 2, device="meta")
    assert with_values(layer, {"features_out": None}).init(0, X).lora_b.shape == (2, 5)


def test_a_wrapper_that_merging_would_lose_is_refused():
    class Doubled(tm.nn.Quantized):
        def __call__(self, x):
            return 2 * super().__call__(x)

    base = tm.nn.Linear(5, device="meta").init(0, X)
    with pytest.raises(TypeError, match="Cannot merge LoRA into its base, a Doubled"):
        tm.nn.LoRA(Doubled(base), 2, device="meta").init(0).merged()
    layer = tm.nn.LoRA(tm.nn.Remat(base), 2, device="meta").init(0)
    with pytest.raises(TypeError, match=r"`layer\.base\.module` for a `Remat`"):
        layer.merged()
    assert layer.replace(base=layer.base.module).merged().kernel.shape == (4, 5)


def test_adapters_that_would_train_with_a_frozen_dropout_are_refused():
    model = tm.nn.Sequential(tm.nn.LoRA(tm.nn.Linear(4), 2, dropout_rate=0.5), device="meta")
    frozen = model.init(0, X).freeze()
    model = frozen.unfreeze("**.lora_*")
    with pytest.raises(ValueError, match=r"model\.unfreeze\('\*\*\.adapter_dropout'\)"):
        model.apply(X)
    assert model.tabulate(X).trainable_parameters == 2 * (X.shape[-1] + 4)
    assert frozen(X) == model.eval("**.adapter_dropout")(X)
    with pytest.raises(tm.MutabilityError, match="adapter_dropout"):  # so it draws a mask
        model.unfreeze("**.adapter_dropout")(X)


def test_bad_arguments():
    with pytest.raises(ValueError, match="`dropout_rate`"):
        tm.nn.LoRA(tm.nn.Linear(4), 2, dropout_rate=2)
    with pytest.raises(TypeError, match="a Conv or an Embed, not ConvTranspose"):
        tm.nn.LoRA(tm.nn.ConvTranspose(4, (3,)), 2)
    with pytest.raises(ValueError, match="positive integer for `rank`"):
        tm.nn.LoRA(tm.nn.Linear(4), 0)
    with pytest.raises(RuntimeError, match="not initialized"):
        tm.nn.LoRA(tm.nn.Linear(4), 2).merged()
