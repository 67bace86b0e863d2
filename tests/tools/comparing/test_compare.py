"""Two treemod models: which layers are paired, and which is named."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treemod as tm
from treemod import nn

X = np.random.default_rng(0).normal(size=(2, 4)).astype(np.float32)


def dense(seed):
    return nn.Linear(4, features_in=4).init(seed)


def block(seed):
    return nn.Sequential(dense=dense(seed), act=jnp.tanh)


def chain(*layers, **named):
    return nn.Sequential(*layers, **named).init(0, X).eval()


def transposed(model, path):
    return model.at[f"{path}.kernel"].apply(jnp.transpose)


def paths(result):
    return [row.path for row in result.rows]


class Calls(tm.Module):
    """Gives `f(layers, x)`."""

    f: object
    layers: list

    def __call__(self, x):
        return self.f(self.layers, x)


def calls(f, *layers):
    return Calls(f, list(layers)).init(0, X).eval()


def test_each_row_has_the_largest_difference():
    model = chain(dense(0), jnp.tanh, dense(1))
    other = transposed(model, "2")
    result = tm.compare(model, other, X)
    hidden, kernel = np.tanh(X @ np.asarray(model[0].kernel)), np.asarray(model[2].kernel)
    expected = np.abs(hidden @ (kernel - kernel.T)).max()
    assert result.first == "2" and paths(result) == ["0", "1", "2", "*"]
    assert [row.difference for row in result.rows] == pytest.approx([0, 0, expected, expected])
    assert tm.compare(model, model, X).first is None
    assert pickle.loads(pickle.dumps(result)) == result


def test_a_plain_function_is_a_layer():
    assert tm.compare(chain(dense(0), jnp.tanh), chain(dense(0), jnp.sin), X).first == "1"


def test_a_difference_in_the_model_itself_is_not_falsy():
    model = calls(lambda layers, x: layers[0](x), dense(0))
    result = tm.compare(model, calls(lambda layers, x: x + layers[0](x), dense(0)), X)
    assert result.first == "*"
    with pytest.raises(TypeError, match="first is None"):
        bool(result)


@pytest.mark.slow
def test_the_copies_of_nested_scans_count_as_in_lists():
    inner = [[nn.Remat(block(2 * i + j)) for j in range(2)] for i in range(2)]
    model = chain(layers=nn.Scan.from_list(map(nn.Scan.from_list, inner)))
    other = chain(layers=nn.Sequential(*(nn.Sequential(block(i), block(i + 1)) for i in (0, 2))))
    result = tm.compare(model, transposed(other, "layers.1.0.dense"), X)
    assert result.first == "layers.1.0.module.dense"
    assert [row.other for row in result.rows if row.module == "Linear"] == [
        f"layers.{i}.{j}.dense" for i in range(2) for j in range(2)
    ]
    assert result.unmatched == result.other_unmatched == ()
    assert tm.compare(other, model, X).first is None


def test_a_wrapper_stands_for_the_layer_that_it_wraps():
    adapted = nn.LoRA(dense(0), 2, b_init=tm.initializers.ones).init(1)
    positive = nn.Parametrized(dense(1), kernel=jnp.exp).init(0)
    model = nn.Tied(chain(adapted, positive, dense(2), dense(3)), {"3.kernel": "2.kernel"})
    model = model.init(0, X).eval()
    other = chain(adapted.merged(), positive.merged(), dense(2), dense(2))
    result = tm.compare(model, other, X)
    assert paths(result) == ["module.0", "module.1", "module.2", "module.3", "*"]
    assert result.first is None and result.unmatched == ()
    assert tm.compare(model, chain(dense(0), *other.layers[1:]), X).first == "module.0"


def test_a_layer_that_is_called_twice():
    model = calls(lambda layers, x: layers[0](layers[0](x)), dense(0))
    other = calls(lambda layers, x: layers[0](-layers[0](x)), dense(0))
    result = tm.compare(model, other, X)
    assert [(row.call, row.agrees) for row in result.rows[:2]] == [(0, True), (1, False)]
    assert "layers.0 #2" in str(result) and "input differs already" in str(result)
    once = tm.compare(model, calls(lambda layers, x: layers[0](x), dense(0)), X)
    assert once.first == "*" and "equally often: layers.0 (2 and 1)" in str(once)


SWAP = {"a": "b", "b": "a"}


@pytest.mark.parametrize(
    "rename",
    [
        SWAP.get,
        SWAP.__getitem__,
        lambda name: SWAP.get(name, name),
        {"a.kernel": "b.kernel", "b.kernel": "a.kernel"}.get,
        lambda name: f"{SWAP[name[0]]}.{name.split('.')[1]}",
    ],
)
def test_rename_is_for_modules_or_for_weights(rename):
    model, other = chain(a=dense(0), b=dense(1)), chain(b=dense(0), a=dense(1))
    result = tm.compare(model, other, X, rename=rename)
    assert result.first is None and [row.other for row in result.rows] == ["b", "a", "*"]


def test_rename_may_skip_a_layer():
    model, other = chain(dense(0), jnp.sin, jnp.abs), chain(dense(0), jnp.sin, jnp.abs)
    result = tm.compare(model, other, X, rename=lambda name: None if name == "1" else name)
    assert result.unmatched == result.other_unmatched == ("1",)


def test_a_rename_that_always_fails_is_reported():
    model = chain(dense(0))
    with pytest.raises(AttributeError, match="removeprefx"):
        tm.compare(model, model, X, rename=lambda name: name.removeprefx("model."))
    with pytest.raises(TypeError, match="must give a path"):
        tm.compare(model, model, X, rename=len)


def test_comparing_little_is_not_agreeing():
    model, other = chain(a=dense(0), b=dense(1)), chain(c=dense(0), d=dense(1))
    with pytest.warns(UserWarning, match="rename="):
        result = tm.compare(model, other, X)
    assert (result.unmatched, result.other_unmatched) == (("a", "b"), ("c", "d"))
    assert "0 of 2 layers" in str(result) and "(2): c, d." in str(result)


def test_layers_inside_the_transforms_of_jax():
    def run(layers, x):
        return jax.vmap(layers[1])(jax.jit(lambda layer, x: layer(x))(layers[0], x))

    model = calls(run, dense(0), dense(1))
    result = tm.compare(model, transposed(model, "layers.0"), X)
    assert result.first == "layers.0" and result.unmatched == ("layers.1",)
    assert "Hidden by a JAX transform in our model: layers.1." in str(result)


def test_a_function_on_the_other_side_of_a_boundary_is_no_difference():
    inside = calls(lambda layers, x: layers[1](layers[0](x)), block(0), dense(1))
    bare = nn.Sequential(dense=dense(0))
    outside = calls(lambda layers, x: layers[1](jnp.tanh(layers[0](x))), bare, dense(1))
    assert tm.compare(inside, outside, X).first is tm.compare(outside, inside, X).first is None
    assert tm.compare(inside, transposed(outside, "layers.1"), X).first == "layers.1"
    forgotten = calls(lambda layers, x: layers[1](layers[0](x)), bare, dense(1))
    assert tm.compare(inside, forgotten, X).first == "layers.0"


def test_a_branch_that_agrees_does_not_excuse_its_neighbour():
    def both(layers, x):
        return layers[0](x) + layers[1](x)

    model = calls(both, nn.Lambda(jnp.negative), dense(0))
    assert tm.compare(model, calls(both, nn.Lambda(jnp.positive), dense(0)), X).first == "layers.0"


def test_the_input_of_a_block_is_not_a_later_value():
    ours, theirs = (chain(jnp.abs, chain(jnp.negative, f)) for f in (jnp.abs, jnp.square))
    assert tm.compare(ours, theirs, X).first == "1.1"


def test_another_order_counts_unless_the_next_layer_allows_for_it():
    flip, last = nn.Lambda(lambda x: x[:, ::-1]), dense(0)
    model = chain(jnp.positive, jnp.tanh, last)
    allowing = chain(flip, jnp.tanh, last.replace(kernel=last.kernel[::-1]))
    assert tm.compare(model, allowing, X).first is None
    result = tm.compare(model, chain(flip, jnp.tanh, last), X)
    assert (result.first, result.rows[0].note) == ("0", "reordered")


@pytest.mark.slow
def test_a_sibling_excuses_neither_an_order_nor_a_swap():
    model = nn.MultiHeadAttention(4, 2, use_bias=False).init(0, X).eval()
    flipped = model.at["query.kernel"].apply(lambda kernel: kernel[:, [1, 0, 2, 3]])
    assert tm.compare(flipped, model, X).first == "query"
    both = flipped.at["key.kernel"].apply(lambda kernel: kernel[:, [1, 0, 2, 3]])
    assert tm.compare(both, model, X).first is None
    assert tm.compare(model.replace(key=model.value.copy()), model, X).first == "key"
    assert tm.compare(model.replace(query=model.key, key=model.query), model, X).first == "query"


def test_an_order_that_is_put_back_has_a_note_that_names_the_next_difference():
    model = calls(lambda layers, x: layers[1](layers[0](x)), nn.Lambda(jnp.tanh), dense(0))
    turned = nn.Lambda(lambda x: jnp.tanh(x).T)
    other = calls(lambda layers, x: layers[1](layers[0](x).T), turned, dense(1))
    result = tm.compare(model, other, X)
    assert (result.first, result.rows[0].note) == ("layers.0", "reordered")
    assert "harmless: look next at layers.1 (Linear)." in str(result)
    assert tm.compare(model, other.at["layers.1"].set(dense(0)), X).first is None


def test_outputs_that_found_no_partner_are_a_warning():
    ours, theirs = (chain(lambda x, n=name: {"same": x, n: x * len(n)}) for name in ("a", "bb"))
    with pytest.warns(UserWarning, match="not compared: a in our model, and bb in the other"):
        tm.compare(ours, theirs, X)


def test_training_mode_is_pointed_out_and_changes_nothing():
    model = chain(nn.BatchNorm(), nn.Dropout(0.5))
    result = tm.compare(model.train(), model, X)
    assert result.first == "0" and "Our model is in training mode." in str(result)
    assert "other model is in training mode at 1." in str(tm.compare(model, model.train("1"), X))
    assert "training" not in str(tm.compare(model, model, X))


def test_inputs_and_methods():
    class Coder(tm.Module):
        embed: nn.Embed

        def encode(self, ids, *, scale):
            return self.embed.attend(self.embed(ids) * scale)

    inputs = tm.Inputs(np.arange(2), scale=2)
    model = Coder(nn.Embed(4, 4)).init(0, inputs, call_method="encode").eval()
    others = {"ids": np.arange(2), "scale": 3}
    result = tm.compare(model.encode, model.encode, inputs, other_inputs=others)
    assert paths(result) == ["embed", "embed.attend", "*"] and result.first == "embed.attend"


def outputs(ours, theirs, **options):
    model = other = nn.Lambda(lambda box: box()).eval()
    return tm.compare(model, other, lambda: ours, other_inputs=lambda: theirs, **options)


@dataclasses.dataclass
class Output:
    loss: object
    logits: object


def test_outputs_are_paired_by_name_then_by_shape():
    assert outputs({"logits": X, "loss": -X}, Output(-X, X)).first is None
    assert outputs({"logits": -X, "loss": X}, Output(-X, X)).first == "*"
    assert outputs((X, -X), (-X, X)).first == "*"
    assert outputs((X, X[0]), (X, X[0, :2])).first == "*"
    partly = outputs(X, Output(np.ones(()), X))
    assert partly.first is None and "only one model has: loss." in str(partly)


def floats(*values, dtype=np.float32):
    return np.array(values, dtype)


@pytest.mark.parametrize(
    ("ours", "theirs", "note"),
    [
        (floats(1, np.nan), floats(1, 2), "NaN in ours"),
        (floats(1, np.nan), floats(1, np.nan), "NaN in both"),
        (floats(1, 2), floats(1, np.inf), "inf in the other"),
        (floats(1, -np.inf), floats(1.01, -np.inf), "at [0]"),
        (floats(1, -1e9), floats(1.01, -1e9), "at [0]"),
        (floats([1e5, 1], [1, 1], [1, 1]), floats([1e5 + 1, 1], [1, 1], [1, 1.01]), "at [2, 1]"),
        (floats(1e-8, 2e-8), floats(1e-8, 2.1e-8), "at [1]"),
        (np.int32([100_000]), np.int32([100_001]), "at [0]"),
        (np.array([True, False]), np.array([True, True]), "at [1]"),
        (np.complex64([1j]), np.complex64([-1j]), "at [0]"),
        (floats(1, 1), floats(1), "the other is float32[1]"),
        (floats([1, 2], [3, 4]), floats([1, 3], [2, 4]), "reordered"),
        (floats(1, 2, dtype=jnp.bfloat16), floats(1, 2.5), "at [1]"),
    ],
)
def test_values_that_differ(ours, theirs, note):
    result = outputs(ours, theirs)
    assert (result.first, result.rows[0].note) == ("*", note)


def test_values_that_agree():
    assert outputs(floats(1e6, 0, -np.inf), floats(1e6 + 1, 1, -np.inf)).first is None
    rounded = outputs(X.astype(jnp.bfloat16), X)
    assert rounded.first is None and "compare in float32" in str(rounded)


def test_given_tolerances_are_those_of_numpy():
    for atol, rtol in (0, 0), (0.11, 0), (0.09, 0), (0, 0.051), (0, 0.049), (0.05, 0.026):
        result = outputs(floats(2.1), floats(2), atol=atol, rtol=rtol)
        assert (result.first is None) == np.allclose(2.1, 2, rtol, atol)


def test_rounding_may_build_up_but_not_jump():
    def drifting(*steps):
        return chain(*(nn.Lambda(lambda x, step=step: x * (1 + step)) for step in steps))

    exact = drifting(0, 0, 0)
    assert tm.compare(drifting(5e-5, 2e-4, 6e-4), exact, X).first is None
    assert tm.compare(drifting(0, 0, 6e-4), exact, X).first == "2"
    assert tm.compare(drifting(5e-5, 2e-4, 6e-4), exact, X, rtol=1e-4).first == "1"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: tm.compare(m, jnp.tanh, X), "not tanh. Wrap a function"),
        (lambda m: tm.compare(jnp.tanh, m, X), "takes a module"),
        (lambda m: tm.compare(m, m.to("meta"), X), "`other` is on the meta device"),
        (lambda m: tm.compare(m, m, jax.ShapeDtypeStruct((4,), "float32")), "only a shape"),
        (lambda m: tm.compare(nn.Linear(4), m, X), "init"),
        (lambda m: jax.jit(lambda x: tm.compare(m, m, x))(X), "inside a JAX transform"),
        (lambda m: tm.compare(m, m, X, rename={"a": "b"}), "`rename` is a function"),
        (lambda m: tm.compare(m, m, X, atol=-1), "`atol` is a number"),
        (lambda m: tm.compare(m, m, X[:0]), "no values to compare"),
        (lambda m: outputs(X, None), "`other` returned no values"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        call(dense(0))
