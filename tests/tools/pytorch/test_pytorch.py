"""`from_torch`, against PyTorch's documented formulas. tests/pretrained has PyTorch itself."""

import itertools

import numpy as np
import pytest
from safetensors.numpy import save_file

import treemod as tm
from tests.checkpoint.models import X, assert_same


def numbers(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


SQUARE, BIAS = numbers(4, 4), numbers(4)


@pytest.fixture
def loaded(path):
    def load(model, arrays, **options):
        save_file({name: np.array(array, order="C") for name, array in arrays.items()}, path)
        return tm.load(model, path, **tm.from_torch(model, **options))

    return load


def dense(features=4, **options):
    return tm.nn.Linear(features, features_in=4, **options)


def test_a_square_matrix_is_transposed_by_its_layer_not_its_shape(loaded):
    model = tm.nn.Sequential(tm.nn.Embed(4, 4), dense(), tm.nn.Dropout(0.5))
    model = loaded(model, {"0.weight": SQUARE, "1.weight": SQUARE, "1.bias": BIAS})
    y = model.eval()(np.array([2, 0]))
    np.testing.assert_allclose(y, SQUARE[[2, 0]] @ SQUARE.T + BIAS, atol=1e-5)


def test_conv(loaded):
    weight, x = numbers(2, 2, 2, 2), numbers(3, 3, 2)
    layer = tm.nn.Conv(2, (2, 2), padding="VALID", features_in=2, use_bias=False)
    expected = np.zeros((2, 2, 2))
    for i, j, a, b in itertools.product(range(2), repeat=4):
        expected[i, j] += weight[:, :, a, b] @ x[i + a, j + b]
    np.testing.assert_allclose(loaded(layer, {"weight": weight})(x), expected, atol=1e-5)


@pytest.mark.parametrize("transpose_kernel", [False, True])
def test_conv_transpose(loaded, transpose_kernel):
    weight, x = numbers(2, 2, 2, 2), numbers(3, 3, 2)
    layer = tm.nn.ConvTranspose(
        2, (2, 2), 2, padding=1, transpose_kernel=transpose_kernel, features_in=2, use_bias=False
    )
    expected = np.zeros((6, 6, 2))
    for i, j, a, b in np.ndindex(3, 3, 2, 2):
        expected[2 * i + a, 2 * j + b] += x[i, j] @ weight[:, :, a, b]
    np.testing.assert_allclose(loaded(layer, {"weight": weight})(x), expected, atol=1e-5)


def test_norms(loaded):
    model = tm.nn.Sequential(
        tm.nn.BatchNorm(4),
        tm.nn.LayerNorm(4, use_bias=False),
        tm.nn.RMSNorm(4),
        tm.nn.GroupNorm(2, features_in=4, use_bias=False),
    )
    theirs = ["0.weight", "0.bias", "0.running_mean", "0.running_var", "1.weight", "2.weight"]
    ours = ["0.scale", "0.bias", "0.mean", "0.var", "1.scale", "2.scale", "3.scale"]
    arrays = dict(zip([*theirs, "3.weight"], numbers(7, 4), strict=True))
    model = loaded(model, arrays | {"0.num_batches_tracked": np.int64(9)})
    assert_same(model.state_dict(), dict(zip(ours, numbers(7, 4), strict=True)))


class Own(tm.Module):
    weight: object = tm.Parameter.node()
    kernel: object = tm.Parameter.node()


def test_other_modules_are_left_as_they_are(loaded):
    model = loaded(Own(SQUARE * 0, SQUARE * 0), {"weight": SQUARE, "kernel": SQUARE})
    assert_same((model.weight, model.kernel), (SQUARE, SQUARE))


def test_the_callers_rename_and_transform_run_first(loaded):
    model = loaded(
        tm.nn.Sequential(head=dense(use_bias=False)),
        {"fc.weight": SQUARE[:, :, None, None], "junk": X},
        rename={"fc.weight": "head.weight"}.get,
        transform=lambda path, array: {"head.kernel": array[:, :, 0, 0]}[path],
    )
    assert_same(model.head.kernel, SQUARE.T)


@pytest.mark.parametrize("conv1d", [False, True])
def test_a_fused_entry_is_split_by_output_widths(loaded, conv1d):
    weight, bias = numbers(8, 4), numbers(8)
    model = loaded(
        tm.nn.Sequential(q=dense(4), k=dense(2), v=dense(2)),
        {"qkv.weight": weight.T if conv1d else weight, "qkv.bias": bias},
        rename=lambda name: tuple(name.replace("qkv", part) for part in "qkv"),
        keep_layout=tm.nn.Linear if conv1d else None,
    )
    assert_same([layer.kernel for layer in model], [weight[:4].T, weight[4:6].T, weight[6:].T])
    assert_same([layer.bias for layer in model], [bias[:4], bias[4:6], bias[6:]])


def test_keep_layout_is_only_for_what_it_selects(loaded):
    model = tm.nn.Sequential(a=dense(use_bias=False), b=dense(use_bias=False))
    model = loaded(model, {"a.weight": SQUARE, "b.weight": SQUARE}, keep_layout="a")
    assert_same((model.a.kernel, model.b.kernel), (SQUARE, SQUARE.T))
    with pytest.raises(ValueError, match="'c' matches no path"):
        tm.from_torch(model, keep_layout="c")


def test_multihead_attention(loaded):
    weight, bias = numbers(12, 4), numbers(12)
    arrays = {"in_proj_weight": weight, "in_proj_bias": bias}
    arrays |= {"out_proj.weight": SQUARE, "out_proj.bias": BIAS}
    layer = loaded(tm.nn.MultiHeadAttention(4, 2, features_in=4), arrays)
    assert_same((layer.key.kernel, layer.value.bias), (weight[4:8].T, bias[8:]))
    assert_same(layer.out.kernel, SQUARE.T)


def test_wrappers_add_no_level_and_a_scan_is_a_list(loaded):
    inner = tm.nn.Sequential(
        a=dense(use_bias=False),
        b=dense(use_bias=False),
        layers=tm.nn.Scan(tm.nn.Remat(dense(use_bias=False)), 2),
    )
    arrays = {"a.weight": SQUARE, "layers.0.weight": SQUARE + 1, "layers.1.weight": SQUARE + 2}
    model = loaded(tm.nn.Tied(inner, {"b.kernel": "a.kernel"}), arrays).resolved()
    assert_same(model.b.kernel, SQUARE.T)
    assert_same(model.layers.block.module.kernel, np.stack([SQUARE.T + 1, SQUARE.T + 2]))


def test_the_base_of_a_lora_layer(loaded):
    model = tm.nn.LoRA(dense(use_bias=False), 2).to("meta").init(0).filter("base")
    assert_same(loaded(model, {"weight": SQUARE}).base.kernel, SQUARE.T)


def test_faults_are_reported_together(loaded):
    model = tm.nn.Sequential(**{name: dense(use_bias=False) for name in "abcd"})
    names = {"ab": ("a.weight", "b.weight"), "c": "c.weight", "e": "e.weight"}
    with pytest.raises(ValueError, match="does not fit") as caught:
        loaded(model, {"ab": SQUARE, "c": BIAS, "e": SQUARE}, rename=names.get)
    assert {
        "  d.kernel: float32[4, 4]",
        "  e.weight (renamed from e): float32[4, 4]",
        "  a.kernel (renamed from ab): float32[4, 2] in the file, float32[4, 4] in the model",
        "  c.kernel (renamed from c): float32[4] in the file, float32[4, 4] in the model",
    } < set(str(caught.value).splitlines())


def test_a_pytorch_file_loaded_plainly_points_here(path):
    save_file({"weight": SQUARE, "bias": BIAS}, path)
    with pytest.raises(ValueError, match=r"tm.from_torch"):
        tm.load(dense(), path)
    with pytest.raises(TypeError, match="takes the treemod model"):
        tm.from_torch(path)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def test_a_grus_biases_are_added_but_for_the_reset_gates_part(loaded):
    w_i, w_h, (b_i, b_h), h, x = numbers(12, 4), numbers(12, 4) / 2, numbers(2, 12), *numbers(2, 4)
    arrays = {"weight_ih_l0": w_i, "weight_hh_l0": w_h, "bias_ih_l0": b_i, "bias_hh_l0": b_h}
    layer = loaded(tm.nn.GRU(4, features_in=4), arrays)
    (i_r, i_z, i_n), (h_r, h_z, h_n) = np.split(w_i @ x + b_i, 3), np.split(w_h @ h + b_h, 3)
    z, n = sigmoid(i_z + h_z), np.tanh(i_n + sigmoid(i_r + h_r) * h_n)
    np.testing.assert_allclose(layer(x[None], h)[0], (1 - z) * n + z * h, atol=1e-5)
    del arrays["bias_hh_l0"]
    with pytest.raises(ValueError, match="sum of two entries"):
        loaded(layer, arrays)


def test_recurrent_layers_are_counted_in_each_direction(loaded):
    def lstm(reverse):
        return tm.nn.LSTM(1, features_in=4, reverse=reverse, use_bias=False)

    names = ["l0_reverse", "l0", "l1_reverse", "l1"]
    arrays = {f"rnn.weight_ih_{name}": SQUARE + i for i, name in enumerate(names)}
    arrays |= {f"rnn.weight_hh_{name}": SQUARE[:, :1] for name in names}
    model = loaded({"rnn": tm.nn.Scan(tm.nn.Sequential(lstm(True), lstm(False)), 2)}, arrays)
    kernels = [layer.kernel for level in model["rnn"] for layer in level]
    assert_same(kernels, [SQUARE.T + i for i in range(4)])


@pytest.mark.parametrize(
    "name",
    [
        "q.lora_{}.weight",
        "base_model.model.q.lora_{}.weight",
        "base_model.model.q.lora_{}.b.weight",
    ],
)
def test_an_adapter_of_square_rank(loaded, name):
    like = tm.nn.Sequential(q=tm.nn.LoRA(dense().freeze(), 4)).init(0).trainable_parameters()
    model = loaded(like, {name.format("A"): SQUARE, name.format("B"): SQUARE + 1})
    assert_same((model.q.lora_a, model.q.lora_b), (SQUARE.T, SQUARE.T + 1))


def test_rename_is_called_once_and_sees_pefts_prefix_only_where_it_is_not_pefts():
    def seen_by_rename(like):
        seen = []
        tm.from_torch(like, rename=lambda name: seen.append(name) or name)["rename"](name)
        return seen

    name, adapted = "base_model.model.other.weight", tm.nn.LoRA(dense(), 4)
    assert seen_by_rename(adapted) == ["other.weight"]
    assert seen_by_rename(dense()) == [name]
    assert seen_by_rename({"base_model": {"model": {"q": adapted}}}) == [name]


@pytest.mark.parametrize("rank", [2, 4])
@pytest.mark.parametrize("name", ["lora_A.weight", "a"])
@pytest.mark.parametrize("factor", [1, 2])
def test_an_adapter_renamed_to_its_own_path_has_pytorchs_layout(loaded, rank, name, factor):
    like = tm.nn.LoRA(dense(), rank).to("meta").init(0).filter("lora_a")
    options = {"rename": lambda _: "lora_a", "transform": lambda _, array: factor * array}
    assert_same(loaded(like, {name: SQUARE[:rank]}, **options).lora_a, factor * SQUARE[:rank].T)
    model = loaded(like, {name: SQUARE[:, :rank]}, **options, keep_layout=tm.nn.LoRA)
    assert_same(model.lora_a, factor * SQUARE[:, :rank])


def test_keep_layout_reaches_pefts_names_only_by_the_adapters_own_leaves(loaded):
    like = tm.nn.Sequential(q=tm.nn.LoRA(dense(), 4)).to("meta").init(0).filter("q.lora_a")
    arrays = {"q.lora_A.weight": SQUARE}
    assert_same(loaded(like, arrays, keep_layout="q").q.lora_a, SQUARE.T)
    assert_same(loaded(like, arrays, keep_layout="q.lora_a").q.lora_a, SQUARE)


def test_our_own_adapter_is_not_taken_for_pytorchs(path):
    like = tm.nn.LoRA(dense(), 4).to("meta").init(0).filter("lora_a")
    tm.save({"lora_a": SQUARE}, path)
    with pytest.raises(ValueError, match="'lora_a' in treemod's own layout"):
        tm.load(like, path, **tm.from_torch(like))
    assert_same(tm.load(like, path).lora_a, SQUARE)


def test_a_mask_is_laid_out_as_its_kernel(loaded):
    weight, mask = numbers(2, 2, 2), np.float32(numbers(2, 2, 2) > 0)
    layer = tm.nn.Conv(2, (2,), mask=np.ones((2, 2, 2), "float32"), features_in=2, use_bias=False)
    assert_same(loaded(layer, {"weight": weight, "mask": mask}).kernel_multiplier, mask.T)
    layer = layer.init(0)
    like = layer.filter(tm.not_("kernel_multiplier"))
    assert_same(layer.merge(loaded(like, {"weight": weight})).kernel, weight.T)


def test_a_plain_weight_does_not_pass_for_a_raw_one(loaded):
    layer = tm.nn.Parametrized(dense(use_bias=False), kernel=np.square)
    with pytest.raises(ValueError, match="'weight': it is a plain weight, but Linear at 'layer'"):
        loaded(layer, {"weight": SQUARE})
    for name in ("layer.weight", "parametrizations.weight.original"):
        assert_same(loaded(layer, {name: SQUARE}).layer.kernel, SQUARE.T)


def test_a_fused_parametrized_weight_is_refused(loaded):
    model = tm.nn.Sequential(*(tm.nn.SpectralNorm(dense()) for _ in range(2)))
    with pytest.raises(ValueError, match="Cannot split 'weight_orig'"):
        loaded(model, {"weight_orig": numbers(8, 4)}, rename=lambda n: (f"0.{n}", f"1.{n}"))
