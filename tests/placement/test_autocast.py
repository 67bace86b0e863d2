"""Mixed precision: what is cast, what is not, and that a model still learns."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.datasets import load_digits

import treemod as tm
from treemod import nn
from treemod.testing import mock_devices

X = np.ones((2, 4), np.float32)


class Probe(tm.Module):
    """A user's layer, which reports what it sees."""

    gain: jax.Array = tm.Parameter.node(default_factory=lambda: jnp.asarray(X))
    table: jax.Array = tm.Buffer.node(default_factory=lambda: jnp.asarray(X))
    last: jax.Array = tm.State.node(default_factory=lambda: jnp.asarray(X))

    def __call__(self, x):
        if self.applying:
            self.last = self.other()
        return self.gain, self.table, x

    def other(self):
        return tm.cast_operands(self.gain)[0]


class Dense(tm.Module):
    """A user's copy of `Linear`."""

    kernel: jax.Array = tm.Parameter.node()
    bias: jax.Array = tm.Parameter.node()

    def __call__(self, x):
        x, kernel = tm.cast_operands(x, self.kernel)
        return (x @ kernel + jax.lax.broadcast_to_rank(self.bias, x.ndim)).astype(x.dtype)


class Exact(nn.Sequential):
    autocast = False


def products(f, *args):
    """The dtypes of the operands of every product and convolution, in order."""

    def found(jaxpr):
        for equation in jaxpr.eqns:
            if equation.primitive.name in ("dot_general", "conv_general_dilated"):
                yield "*".join(sorted({str(var.aval.dtype) for var in equation.invars}))
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from found(inner)

    return list(found(jax.make_jaxpr(f)(*args).jaxpr))


@pytest.fixture(scope="module")
def layer():
    return nn.Linear(4).init(0, X)


def test_setup_turns_it_on_and_off_in_a_copy(layer):
    mixed = layer.setup_mixed_precision(True)
    assert (layer.use_mixed_precision, mixed.use_mixed_precision) == (False, True)
    assert mixed.autocast_available
    assert (mixed(X).dtype, mixed.kernel.dtype, mixed.dtype) == ("bfloat16", "float32", "float32")
    assert products(layer.setup_mixed_precision(True, "fp16"), X) == ["float16"]
    assert jax.tree.structure(mixed.setup_mixed_precision(False)) == jax.tree.structure(layer)
    with pytest.raises(TypeError, match="Give a dtype second"):
        layer.setup_mixed_precision("float16")
    with pytest.raises(ValueError, match="not a dtype"):
        layer.setup_mixed_precision(False, "bfloat")


def test_it_reaches_layers_that_init_creates():
    class Late(tm.Module):
        def __call__(self, x):
            if self.initializing():
                self.cast, self.kept = nn.Linear(4), Exact(nn.Linear(4))
                self.given = nn.MLP([4], dtype="float32")
            return self.cast(x), self.kept(x), self.given(x)

    model = Late().setup_mixed_precision(True).init(0, X)
    assert model.dtype == "float32"
    assert products(model, X) == ["bfloat16", "float32", "float32"]


def test_fields_are_read_as_stored_and_state_is_cast_back():
    (gain, table, steps), after = Probe().setup_mixed_precision(True).apply(jnp.float32(997))
    assert (gain.dtype, table.dtype, after.last.dtype) == ("float32",) * 3
    assert steps == 997


def test_cast_operands_casts_floating_arrays_and_only_under_autocast():
    given = X, jnp.ones(2, "float16"), jnp.arange(2), jnp.ones(2, "complex64"), None, 0.5
    assert all(a is b for a, b in zip(tm.cast_operands(*given), given, strict=True))
    with tm.autocast():
        first, second, *rest = tm.cast_operands(*given)
    assert first.dtype == second.dtype == "bfloat16"
    assert all(a is b for a, b in zip(rest, given[2:], strict=True))


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_the_gradient_of_ones_own_bias_is_summed_in_float32(transform):
    model = Dense(jnp.eye(2), jnp.zeros(2)).init(0).setup_mixed_precision()
    images = jnp.ones((16, 32, 32, 2), "bfloat16")
    grads = transform(tm.grad(lambda m: m(images).astype("float32").sum()))(model)
    assert grads.bias.tolist() == [16_384, 16_384]


def test_ones_own_product_is_in_16_bits_only_with_cast_operands(layer):
    class Plain(Dense):
        def __call__(self, x):
            return x @ self.kernel

    own, plain = (cls(layer.kernel, layer.bias).init(0) for cls in (Dense, Plain))
    assert products(plain.setup_mixed_precision(), X) == ["float32"]
    assert products(own.setup_mixed_precision(), X) == ["bfloat16"]
    assert np.array_equal(own.setup_mixed_precision()(X), layer.setup_mixed_precision()(X))
    kept = Dense(layer.kernel, layer.bias, dtype="float32")
    for model in (nn.Sequential(Exact(own)), nn.Sequential(kept)):
        assert products(model.init(0).setup_mixed_precision(), X) == ["float32"]


def test_a_subclass_of_a_layer_has_its_products_cast():
    class Doubled(nn.Linear):
        def __call__(self, x):
            return 2 * super().__call__(x)

    assert products(Doubled(4).init(0, X).setup_mixed_precision(), X) == ["bfloat16"]


def test_ones_own_norm_leaves_the_products_of_attention_in_16_bits():
    class Gain(tm.Module):
        gain: jax.Array = tm.Parameter.node(1.0)

        def __call__(self, x):
            return x * self.gain

    attention = nn.MultiHeadAttention(4, 2, query_norm=Gain(), key_norm=Gain()).init(0, X)
    assert products(attention.setup_mixed_precision(), X) == ["bfloat16"] * 6


@pytest.mark.parametrize(
    ("make", "method"),
    [
        (lambda: nn.Linear(64), "__call__"),
        (lambda: nn.Conv(64, (1,)), "__call__"),
        (lambda: nn.GRU(64), "__call__"),
        (lambda: nn.LoRA(nn.Linear(64), 32), "__call__"),
        (lambda: nn.Embed(64, 64), "attend"),
    ],
    ids=["Linear", "Conv", "GRU", "LoRA", "Embed"],
)
def test_sharded_weights_are_gathered_in_16_bits(make, method):
    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Explicit,))
    x = jax.ShapeDtypeStruct((2, 64), np.float32)
    model = make().to("meta").init(0, x, call_method=method).shard(mesh).setup_mixed_precision()
    text = str(jax.make_jaxpr(lambda model, x: getattr(model, method)(x))(model, x))
    assert set(re.findall(r":(\w+)\[\d+,[\d,]+\] = reshard", text)) == {"bf16"}


def test_autocast_context_covers_other_methods_and_does_nothing_when_off():
    off, on = Probe(), Probe().setup_mixed_precision(True)
    with on.autocast_context():
        assert on.other().dtype == "bfloat16"
    with off.autocast_context():
        assert off.other().dtype == "float32"
    assert on.other().dtype == "float32"


def test_a_function_jitted_outside_is_traced_again_inside(layer):
    call = jax.jit(lambda layer, x: layer(x))
    assert call(layer, X).dtype == "float32"
    with tm.autocast("bf16"):
        assert call(layer, X).dtype == "bfloat16"
        with tm.autocast(None):
            assert call(layer, X).dtype == "float32"
    assert call(layer, X).dtype == "float32"


def test_exempt_classes_and_modules_given_a_dtype_keep_their_children_out():
    model = nn.Sequential(
        nn.Linear(4),
        nn.Linear(4, dtype="float32"),
        Exact(nn.Linear(4)),
        nn.MLP([4], dtype="float32"),
        nn.Linear(4),
    ).init(0, X)
    expected = ["bfloat16", "float32", "float32", "float32", "bfloat16"]
    # A product may promote its operands itself, so the wider one says how it is computed.
    widest = lambda names: [name.split("*")[-1] for name in names]  # noqa: E731
    assert widest(products(model.setup_mixed_precision(True), X)) == expected
    with tm.autocast():
        assert widest(products(model, X)) == expected


def test_setup_on_a_model_that_was_given_a_dtype_still_takes_effect():
    model = nn.Sequential(nn.Linear(4), dtype="float32").init(0, X)
    assert products(model.setup_mixed_precision(True), X) == ["bfloat16"]


def test_a_device_that_cannot_compute_in_the_dtype_warns_and_stays_float32(layer):
    with mock_devices("tpu"):
        with pytest.warns(UserWarning, match="tpu:0 cannot compute in float16") as caught:
            model = layer.to("tpu").setup_mixed_precision(True, "half")
        assert not model.use_mixed_precision
        assert model(tm.safe_to(X, "tpu")).dtype == "float32"
    with pytest.warns(UserWarning, match="stays in float32") as also, tm.autocast("float8_e5m2"):
        assert layer(X).dtype == "float32"
    assert caught[0].filename == also[0].filename == __file__


@pytest.mark.slow
def test_digits_train_in_bfloat16_to_within_a_point_of_float32():
    digits = load_digits()
    images, labels = digits.images[..., None].astype("float32") / 16, digits.target
    order = np.random.default_rng(0).permutation(len(images))
    held_out, rest = order[:500], order[500:]
    batches = np.random.default_rng(1).choice(rest, (150, 32))
    start = nn.Sequential(
        nn.Conv(8, (3, 3)), nn.BatchNorm(momentum=0.9), jax.nn.relu, nn.Flatten(), nn.Linear(10)
    ).init(0, images[:32])
    opt = tm.Optimizer(optax.adam(optax.cosine_decay_schedule(1e-2, 150))).init(start)

    def loss(model, x, y):
        logits, model = model.apply(x)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits.astype("float32"), y)
        return losses.mean(), model

    def step(carry, batch):
        grads, model = tm.grad(loss, has_aux=True)(carry[0], *batch)
        assert {str(g.dtype) for g in jax.tree.leaves(grads)} == {"float32"}
        return carry[1].update(grads, model), None

    def fit(model):
        (model, _), _ = jax.lax.scan(step, (model, opt), (images[batches], labels[batches]))
        return model, (model.eval()(images[held_out]).argmax(-1) == labels[held_out]).mean()

    mixed = start.setup_mixed_precision(True)
    assert products(fit, mixed) == ["bfloat16"] * 7  # two forward, three back, two to predict
    (_, exact), (trained, rounded) = jax.jit(fit)(start), jax.jit(fit)(mixed)
    assert exact > 0.96
    assert abs(rounded - exact) <= 0.01
    assert {str(leaf.dtype) for leaf in jax.tree.leaves(trained)} == {"float32"}
