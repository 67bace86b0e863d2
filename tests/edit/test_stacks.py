"""Surgery in a stack, against the same edit of each copy in a list."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treemod as tm
from tests.trees import assert_close, shapes
from treemod.nn import LayerNorm, Linear, LoRA, MultiHeadAttention, Scan, Sequential, Stack

X = np.arange(8, dtype=np.float32).reshape(2, 4) / 8
TABLE = np.arange(1, 5, dtype=np.float32)


class Gain(tm.Module):
    gain: jax.Array | None = tm.Parameter.node(None)

    def __call__(self, x):
        return x if self.gain is None else x * self.gain[None]


class Codebook(tm.Module):
    index: jax.Array = tm.Buffer.node()
    code: jax.Array = tm.Constant.node()

    def __call__(self, x):
        return x @ self.code[self.index]


def stack_of(n, cls=Scan):
    block = Sequential(dense=Linear(4, use_bias=False), norm=LayerNorm(), last=Gain())
    return cls(block, n).init(0, X)


def by_copy(stack, edit):
    return type(stack).from_list([edit(block) for block in stack])


def whole(stack, edit):
    return stack.at["block" if type(stack) is Scan else "module"].apply(edit)


def at(path, f):
    return lambda block: block.at[path].apply(f)


@pytest.mark.parametrize(("n", "cls"), [(3, Scan), (4, Scan), (4, Stack)])
@pytest.mark.parametrize(
    "edit",
    [
        at("norm", lambda _: Linear(4, features_in=4).init(1)),
        at("norm", lambda _: Scan(Linear(4, features_in=4), 2).init(1)),
        at("dense", lambda dense: dense.replace(use_bias=True)),
        at("dense", lambda dense: dense.replace(use_bias=True, bias=TABLE)),
        at("dense", lambda dense: tm.nn.Remat(dense.copy(), dtype="bfloat16").to("float32")),
        at("norm", lambda norm: Gain(norm.scale)),
    ],
)
@pytest.mark.slow
def test_what_a_layer_declares_or_the_stack_holds_is_right_at_any_depth(n, cls, edit):
    stack = stack_of(n, cls)
    assert_close(whole(stack, edit), by_copy(stack, edit))


@pytest.mark.parametrize("n", [3, 4])
def test_a_layer_of_the_same_class_tells(n):
    stack = Scan(Gain(jnp.ones(4)), n).init(0)
    for gain in (TABLE, np.tile(TABLE, (n, 1))):
        assert_close(stack.at["block"].set(Gain(gain)).init(0)(X), X * TABLE**n)


@pytest.mark.parametrize(
    ("path", "f"),
    [
        ("norm", lambda _: Gain(TABLE)),
        ("norm", lambda _: Gain(TABLE).init(0)),
        ("last", lambda last: last.replace(gain=TABLE)),
        ("last.gain", lambda _: TABLE),
        ("norm", lambda _: Codebook(np.eye(4, dtype="int32"), TABLE).init(0)),
    ],
)
def test_an_array_that_could_be_either_is_refused_and_any_other_is_repeated(path, f):
    with pytest.raises(ValueError, match=r"'block\..* one copy or for all.*`Scan\.from_list"):
        stack_of(4).at[f"block.{path}"].apply(f)
    stack = stack_of(3)
    assert_close(stack.at[f"block.{path}"].apply(f), by_copy(stack, at(path, f)))


def quantized(dense):
    return Codebook((np.asarray(dense.kernel) > 0).astype("int32"), TABLE)


def test_arrays_that_are_computed_from_the_stack_are_whole():
    stack = stack_of(3)
    assert_close(stack.at[Linear].apply(quantized), by_copy(stack, at("dense", quantized)))
    meta = stack_of(4).to("meta").at[LayerNorm].apply(lambda norm: Gain(norm.scale.update()))
    assert shapes(meta)["block.norm.gain"] == (4, 4)
    with pytest.raises(ValueError, match="one copy or for all"):  # it fails on a single copy
        stack.at[Linear].apply(lambda dense: Gain(dense.kernel[:, :, 0]))


def test_the_advice_for_a_table_as_long_as_the_stack():
    stack, expected = stack_of(4), X
    with pytest.raises(ValueError, match=r"'block\.dense\.code' has shape \(4,\)"):
        stack.at[Linear].apply(quantized)
    for block in stack:
        expected = block.norm(expected @ TABLE[(block.dense.kernel > 0).astype(int)])
    assert_close(by_copy(stack, at("dense", quantized)).init(0)(X), expected, 1e-3)


def test_a_new_stack_around_stacked_layers_is_refused():
    with pytest.raises(ValueError, match="one copy or for all"):
        stack_of(2).at["block.dense"].apply(lambda dense: Scan(dense, 2))


@pytest.mark.parametrize("members", [2, 3])
@pytest.mark.slow
def test_an_ensemble_of_stacks(members):
    keys = jax.random.split(jax.random.key(0), members)
    scan = Scan(MultiHeadAttention(4, 2, causal=True, features_in=4), 2)
    ensemble = jax.vmap(scan.init)(keys)
    cached = ensemble.at["block"].apply(lambda layer: layer.with_cache(2, 5))
    assert shapes(cached)["block.cached_key"] == (members, 2, 2, 5, 2, 2)
    adapted = jax.vmap(tm.Module.init)(ensemble.at[Linear].apply(lambda x: LoRA(x, 2)), keys)
    assert_close(adapted.at[LoRA].apply(LoRA.merged), ensemble)

    def edit(model):
        return model.at["block.out"].set(Linear(4, features_in=4).init(0))

    with pytest.raises(ValueError, match=r"as in an ensemble.*jax\.vmap\(edit\)"):
        edit(ensemble)
    assert shapes(jax.vmap(edit)(ensemble)) == shapes(ensemble)


def test_a_sibling_of_the_same_class_tells_nothing():
    model = Scan(Sequential(a=Gain(), b=Gain(jnp.ones(()))), 4).init(0)
    with pytest.raises(ValueError, match="could be meant for one copy or for all"):
        model.at["block.a"].set(Gain(TABLE).init(0))
