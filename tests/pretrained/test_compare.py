"""`compare` against PyTorch and transformers, with random weights."""

import copy
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treemod as tm
from examples import gpt2, llama, resnet
from tests.nn.reference import data
from tests.pretrained.stacks import random_pair, randomize
from treemod import nn

pytestmark = pytest.mark.pretrained

IDS = np.array([[1, 5, 3, 9]], np.int32)


def ported(ours, theirs, x, **options):
    ours = ours.to("meta").init(0, x)
    return tm.load(ours, theirs.state_dict(), **tm.from_torch(ours, **options)).eval()


def chains(torch, theirs, ours, x):
    theirs = randomize(torch.nn.Sequential(*theirs), 0).eval()
    return ported(nn.Sequential(*ours), theirs, x), theirs


def function(torch, f):
    module = torch.nn.Module()
    module.forward = f
    return module


def plant(torch, module):
    """Change a PyTorch layer in place, and say whether it is of a kind that can be changed."""
    weight = dict(module.named_parameters(recurse=False)).get("weight", torch.zeros(()))
    if getattr(module, "eps", None):
        module.eps = 0.1
    elif weight.ndim > 1 and weight.shape[0] == weight.shape[1]:
        weight.copy_(weight.transpose(0, 1).clone())
    elif isinstance(module, torch.nn.Tanh | torch.nn.SiLU | torch.nn.GELU):
        module.forward = torch.nn.functional.softsign
    else:
        return False
    return True


@pytest.mark.parametrize("seed", range(16))
def test_a_planted_difference_in_a_random_stack(torch, seed):
    pair = random_pair(seed)
    ours = pair.ported()
    result = tm.compare(ours, pair.theirs, pair.x)
    assert result.first is None
    assert set(dict(pair.theirs.named_children())) <= {row.other for row in result.rows}
    for name, _ in pair.theirs.named_modules():
        changed = copy.deepcopy(pair.theirs)
        if "parametrizations" not in name and plant(torch, changed.get_submodule(name)):
            # Attention reads its output layer's weights, and never calls it.
            assert tm.compare(ours, changed, pair.x).first == name.removesuffix(".out_proj")


class Block(tm.Module):
    def __post_init__(self):
        self.input_layernorm, self.post_attention_layernorm = nn.RMSNorm(), nn.RMSNorm()
        self.self_attn = nn.MultiHeadAttention(8, 2, causal=True, rotary=True, use_bias=False)
        self.gate, self.up, self.down = (nn.Linear(8, use_bias=False) for _ in range(3))

    def __call__(self, x):
        x = x + self.self_attn(self.input_layernorm(x))
        h = self.post_attention_layernorm(x)
        return x + self.down(jax.nn.silu(self.gate(h)) * self.up(h))


def llama_name(name):
    name = name.removeprefix("model.").replace("mlp.", "").replace("_proj.", ".")
    for short, long in ("q", "query"), ("k", "key"), ("v", "value"), ("o", "out"):
        name = name.replace(f".{short}.", f".{long}.")
    return name


@pytest.fixture
def llamas(torch, transformers):
    config = transformers.LlamaConfig(
        vocab_size=16,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=3,
        num_attention_heads=2,
    )
    theirs = randomize(transformers.LlamaForCausalLM(config), 0).eval()
    ours = nn.Sequential(
        embed_tokens=nn.Embed(16, 8),
        layers=nn.Scan(Block(), 3),
        norm=nn.RMSNorm(),
        lm_head=nn.Linear(16, use_bias=False),
    )
    return ported(ours, theirs, IDS, rename=llama_name), theirs


def test_llama(torch, llamas):
    ours, theirs = llamas
    compare = functools.partial(tm.compare, inputs=IDS, rename=llama_name)
    result = compare(ours, theirs)
    assert result.first is None and result.unmatched == ("layers",)
    assert compare(ours.to(dtype=jnp.bfloat16), copy.deepcopy(theirs).bfloat16()).first is None
    plant(torch, theirs.model.layers[1].self_attn.k_proj)
    assert compare(ours, theirs).first == "layers.1.self_attn.key"
    assert compare(ours.to(dtype=jnp.bfloat16), theirs.bfloat16()).first == "layers.1.self_attn.key"


def test_peft(torch):
    import peft

    base = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 4))
    config = peft.LoraConfig(r=2, lora_alpha=4, target_modules=["2"])
    theirs, x = randomize(peft.get_peft_model(base, config), 0).eval(), data(2, 4)
    for alpha, first in (4, None), (2, "2"):
        ours = nn.Sequential(nn.Linear(4), jnp.tanh, nn.LoRA(nn.Linear(4), 2, alpha=alpha))
        result = tm.compare(ported(ours, theirs, x), theirs, x)
        assert result.first == first
        assert [row.path for row in result.rows] == ["0", "1", "2.base", "2", "*"]


def test_gpt2_with_its_fused_projections(torch, transformers):
    config = transformers.GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=2, n_head=2)
    theirs = randomize(transformers.GPT2LMHeadModel(config), 0).eval()

    def rename(name):
        return None if name.startswith("lm_head") else gpt2.rename(name)

    ours = ported(gpt2.GPT2(2, 8, 2, 16, 8), theirs, IDS, rename=rename, keep_layout=nn.Linear)
    assert tm.compare(ours, theirs, IDS, rename=rename).first is None
    theirs.transformer.h[1].attn.c_attn.bias[8:16] += 1
    assert tm.compare(ours, theirs, IDS, rename=rename).first == "h.1.attn.key"


def test_resnet_whose_blocks_end_elsewhere(torch, transformers):
    config = transformers.ResNetConfig(embedding_size=2, hidden_sizes=[8], depths=[2], num_labels=3)
    theirs = randomize(transformers.ResNetForImageClassification(config), 0).eval()
    x = data(2, 32, 32, 3)  # so that the blocks give cubes
    ours = ported(resnet.ResNet(3, (2,), 2), theirs, x, rename=resnet.rename)
    result = tm.compare(ours, theirs, x, rename=resnet.rename)
    assert result.first is None and result.unmatched == ("pool",)
    assert "channels first: float32[2, 3, 32, 32]" in str(result)
    plant(torch, theirs.resnet.encoder.stages[0].layers[1].layer[1].convolution)
    assert tm.compare(ours, theirs, x, rename=resnet.rename).first == "stages.0.1.spatial.conv"


def test_an_output_that_is_overwritten(torch):
    x, t = data(2, 4), torch.nn
    layers = t.ReLU(inplace=True), t.Linear(4, 4), t.ReLU(inplace=True)
    ours, theirs = chains(torch, layers, (jax.nn.relu, nn.Linear(4), jax.nn.relu), x)
    given = torch.tensor(x)
    result = tm.compare(ours, theirs, given, other_inputs=given)
    assert max(row.difference for row in result.rows) < 1e-6
    assert np.array_equal(given, x)


def test_a_module_under_two_names(torch):
    x, act = data(2, 4), torch.nn.Tanh()
    layers = act, torch.nn.Linear(4, 4), act
    ours, theirs = chains(torch, layers, (jnp.tanh, nn.Linear(4), jnp.sin), x)
    assert tm.compare(ours, theirs, x).first == "2"


@pytest.mark.parametrize("shape", [(2, 4, 4), (2, 3, 4)])
def test_a_transposition_is_not_taken_for_channels_first(torch, shape):
    x, t = data(*shape), torch.nn
    for start, our_start in ([], []), ([t.Conv1d(4, 4, 1)], [nn.Conv(4, (1,))]):
        swap = [function(torch, lambda x: x.mT)] if start else [t.Identity()]
        layers = *start, *swap, t.Linear(4, 4), t.Identity()
        for last, first in (jnp.positive, None), (jnp.matrix_transpose, str(len(layers) - 1)):
            ours, theirs = chains(torch, layers, (*our_start, jnp.positive, nn.Linear(4), last), x)
            assert tm.compare(ours, theirs, x).first == first


def test_a_cube_of_pixels(torch):
    x, t = data(1, 3, 3, 3), torch.nn
    layers = t.Conv2d(3, 3, 1), t.ReLU()
    ours, theirs = chains(torch, layers, (nn.Conv(3, (1, 1)), jax.nn.relu), x)
    assert tm.compare(ours, theirs, x).first is None
    assert tm.compare(ours, theirs, x[0], other_inputs=x[0].transpose(2, 0, 1)).first is None
    result = tm.compare(ours, theirs, x, other_inputs=x)
    assert result.first == "0" and "input differs already" in str(result)
    turned = nn.Sequential(ours[0], lambda x: jax.nn.relu(x).swapaxes(1, 2)).eval()
    assert tm.compare(turned, theirs, x).first == "1"


@pytest.mark.parametrize("length", [4, 5])
def test_a_model_that_moves_the_channels_itself(torch, length):
    x, swap = data(2, length, 4), function(torch, lambda x: x.mT)
    layers = swap, torch.nn.Conv1d(4, 4, 1)
    our_layers = jnp.positive, nn.Conv(4, (1,))
    ours, theirs = chains(torch, layers, our_layers, x)
    result = tm.compare(ours, theirs, x)
    assert result.first is None and "was given" not in str(result)
    ours, theirs = chains(torch, (*layers, torch.nn.Tanh()), (*our_layers, jnp.sin), x)
    wrong = tm.compare(ours, theirs, x)
    assert wrong.first == "0" and "look next at 2 (function)" in str(wrong)


def test_flattening_has_another_order(torch):
    x, t = data(2, 2, 2, 3), torch.nn
    layers = t.Conv2d(3, 4, 1), t.Flatten(), t.Linear(16, 2)
    ours, theirs = chains(torch, layers, (nn.Conv(4, (1, 1)), nn.Flatten(), nn.Linear(2)), x)
    assert tm.compare(ours, theirs, x).first == "1"
    fixed = ours.at["2.kernel"].apply(lambda k: k.reshape(4, 4, 2).swapaxes(0, 1).reshape(16, 2))
    assert tm.compare(fixed, theirs, x).first is None


def test_the_carry_of_an_lstm_and_time_first(torch):
    x, theirs = data(2, 3, 4), randomize(torch.nn.LSTM(4, 4), 0).eval()
    ours, inputs = ported(nn.LSTM(4), theirs, x), tm.Inputs(x, return_carry=True)
    result = tm.compare(ours, theirs, inputs, other_inputs=x.swapaxes(0, 1))
    assert result.first is None and "only one model" not in str(result)
    assert tm.compare(ours, theirs, x).first == "*"


def test_a_wrapped_lstm_and_a_packed_sequence(torch):
    x, lstm = data(2, 3, 4), randomize(torch.nn.LSTM(4, 4, batch_first=True), 0).eval()
    ours = ported(nn.Remat(nn.LSTM(4)), lstm, x)
    packed = torch.nn.utils.rnn.pack_padded_sequence(torch.tensor(x), [3, 2], batch_first=True)
    inputs = tm.Inputs(x, seq_lengths=np.array([3, 2]), return_carry=True)
    assert tm.compare(ours, lstm, inputs, other_inputs=tm.Inputs(packed)).first is None


def test_one_direction_is_not_held_against_both(torch):
    class Pooled(tm.Module):
        def __init__(self):
            self.rnn, self.back, self.head = nn.GRU(4), nn.GRU(4, reverse=True), nn.Linear(2)

        def __call__(self, x):
            return self.head(jnp.dstack([self.rnn(x), self.back(x)]).mean(1))

    def rename(name):
        return name.replace("rnn.", "back.") if name.endswith("_reverse") else name

    x, theirs = data(2, 3, 4), function(torch, lambda x: theirs.head(theirs.rnn(x)[0].mean(1)))
    theirs.rnn = torch.nn.GRU(4, 4, batch_first=True, bidirectional=True)
    theirs.head = torch.nn.Linear(8, 2)
    ours = ported(Pooled(), theirs.eval(), x, rename=rename)
    result = tm.compare(ours, theirs, x, rename=rename)
    assert (result.first, result.unmatched) == (None, ("rnn", "back"))


def test_a_parametrization_is_no_layer(torch):
    x, layer = data(2, 4), torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(4, 4))
    result = tm.compare(*chains(torch, [layer], [nn.WeightNorm(nn.Linear(4))], x), x)
    assert (result.first, result.other_unmatched) == (None, ())


def test_attention_also_gives_its_weights(torch):
    x = data(2, 4, 4)
    theirs = randomize(torch.nn.MultiheadAttention(4, 2, batch_first=True), 0).eval()
    ours = ported(nn.MultiHeadAttention(4, 2), theirs, x)
    assert tm.compare(ours, theirs, x, other_inputs=(x, x, x)).first is None
    with pytest.raises(TypeError, match=r"given float32\[2, 4, 4\].*other_inputs="):
        tm.compare(ours, theirs, x)


@pytest.mark.parametrize("fails", [False, True])
def test_their_model_is_left_as_it_was(torch, fails):
    t, ids = torch.nn, IDS[0]
    layers = t.Embedding(16, 4, max_norm=0.1), t.BatchNorm1d(4), t.Dropout()
    ours, theirs = chains(torch, layers, (nn.Embed(16, 4), nn.BatchNorm(), nn.Dropout(0.5)), ids)

    def last(x):
        theirs.was_called = True
        return 1 / 0 if fails else x

    theirs.append(function(torch, last)).train()
    before, generator = copy.deepcopy(theirs.state_dict()), torch.get_rng_state()
    if fails:
        with pytest.raises(ZeroDivisionError):
            tm.compare(ours, theirs, ids)
    else:
        assert "other model is in training mode." in str(tm.compare(ours, theirs, ids))
    assert all(torch.equal(value, before[name]) for name, value in theirs.state_dict().items())
    assert torch.equal(torch.get_rng_state(), generator) and not hasattr(theirs, "was_called")
    for module in theirs.modules():
        assert module.training and not module._forward_hooks and not module._forward_pre_hooks


def test_refusals(torch):
    x, ours = data(2, 4), nn.Linear(4, features_in=4).init(0)
    with pytest.raises(TypeError, match="treemod model first"):
        tm.compare(torch.nn.Linear(4, 4), ours, x)
    with pytest.raises(TypeError, match="Pass its `module`"):
        tm.compare(ours, torch.nn.DataParallel(torch.nn.Linear(4, 4)), x)
    for theirs in torch.nn.Linear(4, 4, device="meta"), torch.nn.LazyLinear(4):
        with pytest.raises(ValueError, match="no values for 'weight'"):
            tm.compare(ours, theirs, x)


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_llama_with_padding_on_the_left(torch, transformers, llamas, implementation):
    theirs = llamas[1]
    theirs.set_attn_implementation(implementation)
    inputs = np.concat([IDS, IDS[:, ::-1]]), np.array([[1, 1, 1, 1], [0, 0, 1, 1]], bool)
    ours = ported(llama.Llama(theirs.config.to_dict()), theirs, inputs, rename=llama.our_name)
    compare = functools.partial(tm.compare, inputs=inputs, rename=llama.our_name)
    result = compare(ours, theirs)
    assert result.first is None and ("Not compared" in str(result)) == (implementation == "eager")
    assert compare(ours, theirs, other_inputs=inputs[0]).first == "layers.0.self_attn.out"
    plant(torch, theirs.model.layers[1].self_attn.k_proj)
    assert compare(ours, theirs).first == "layers.1.self_attn.key"
