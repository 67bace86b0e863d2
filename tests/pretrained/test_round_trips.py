"""`from_torch` and `to_torch` against PyTorch, transformers and PEFT, beyond the random stacks."""

import importlib
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

import treemod as tm
from tests.pretrained.stacks import Bidirectional, randomize
from treemod import nn

pytestmark = pytest.mark.pretrained

X = np.random.default_rng(0).normal(size=(2, 5, 4)).astype(np.float32)
IDS = np.array([[1, 3, 0, 2]], np.int32)


def close(ours, theirs):
    np.testing.assert_allclose(ours, theirs.detach().numpy(), atol=1e-4)


def changed(model):
    numbers = np.random.default_rng(1)
    return model.map(lambda a: a * np.float32(numbers.uniform(0.5, 1.5, a.shape)), tm.Parameter)


@pytest.fixture
def load(torch):
    def load(ours, theirs, inputs=X, **options):
        like = ours.to("meta").init(0, inputs).eval()
        return tm.load(
            like, randomize(theirs.eval(), 0).state_dict(), **tm.from_torch(like, **options)
        )

    return load


@pytest.fixture
def give(torch):
    def give(theirs, ours, **options):
        weights = tm.to_torch(ours, **options)
        theirs.load_state_dict({k: torch.from_numpy(v) for k, v in weights.items()}, strict=True)

    return give


def both(cls):
    return Bidirectional(cls(2), cls(2, reverse=True))


@pytest.mark.parametrize("name", ["GRU", "LSTM"])
def test_a_scan_of_bidirectional_layers(torch, load, give, name):
    rnn = getattr(torch.nn, name)(4, 2, 3, batch_first=True, bidirectional=True)
    theirs = torch.nn.ModuleDict({"rnn": rnn, "head": torch.nn.Linear(4, 4)})
    ours = nn.Sequential(rnn=nn.Scan(nn.Remat(both(getattr(nn, name))), 3), head=nn.Linear(4))
    ours = load(ours, theirs)
    close(ours.rnn(X), rnn(torch.tensor(X))[0])
    give(theirs, ours := changed(ours))
    close(ours.rnn(X), rnn(torch.tensor(X))[0])


@pytest.mark.parametrize("name", ["GRU", "LSTM"])
def test_a_cell(torch, load, give, name):
    def step():
        carry = theirs(torch.tensor(X[:, 0]))
        return carry if name == "GRU" else carry[0]

    theirs = getattr(torch.nn, f"{name}Cell")(4, 1)  # an LSTM's `weight_ih` is square
    ours = load(getattr(nn, name)(1), theirs)
    close(ours(X)[:, 0], step())
    give(theirs, ours := changed(ours), rename=lambda name: name.removesuffix("_l0"))
    close(ours(X)[:, 0], step())


def test_an_lstm_with_a_projection_is_refused(torch, load):
    with pytest.raises(ValueError, match=r"'weight_hr_l0'.*`proj_size`, which LSTM does not have"):
        load(nn.LSTM(4), torch.nn.LSTM(4, 4, proj_size=2))


# PyTorch's layer, ours, and the `dim` of theirs that is each of our `feature_axes`.
NORMED = {
    "linear": (lambda t: t.Linear(4, 4), lambda: nn.Linear(4), {0: -1, 1: 0, None: None}),
    "conv": (lambda t: t.Conv1d(4, 4, 4), lambda: nn.Conv(4, (4,), padding=0), {0: -1, 2: 0}),
    "transposed": (
        lambda t: t.ConvTranspose1d(4, 4, 4),
        lambda: nn.ConvTranspose(4, (4,), padding=3),
        {0: -2, 2: 0},
    ),
    "embed": (lambda t: t.Embedding(4, 4), lambda: nn.Embed(4, 4), {0: 0}),
}


def run(torch, name, layer):
    if name in ("conv", "transposed"):
        return layer(torch.tensor(X).mT).mT
    return layer(torch.tensor(IDS if name == "embed" else X))


@pytest.mark.parametrize(
    ("name", "dim"), [(name, dim) for name, (_, _, dims) in NORMED.items() for dim in dims]
)
def test_weight_norm_from_the_old_spelling_to_the_new(torch, load, give, name, dim):
    make_theirs, make_ours, axes = NORMED[name]
    x = IDS if name == "embed" else X
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        old = torch.nn.utils.weight_norm(make_theirs(torch.nn), dim=dim)
    ours = load(nn.WeightNorm(make_ours(), feature_axes=axes[dim]), old, x)
    close(ours(x), run(torch, name, old))
    new = torch.nn.utils.parametrizations.weight_norm(make_theirs(torch.nn), dim=dim)
    give(new, ours := changed(ours))
    close(ours(x), run(torch, name, new))


def test_weight_norm_along_another_axis_is_refused_even_if_square(torch, load):
    theirs = torch.nn.utils.parametrizations.weight_norm(torch.nn.ConvTranspose1d(4, 4, 4))
    with pytest.raises(ValueError, match="Give it `feature_axes=1`"):
        load(nn.WeightNorm(nn.ConvTranspose(4, (4,), padding=3)), theirs)
    ours = load(nn.WeightNorm(nn.ConvTranspose(4, (4,), padding=3), feature_axes=1), theirs)
    close(ours(X), run(torch, "transposed", theirs))


@pytest.mark.parametrize("name", NORMED)
@pytest.mark.parametrize("spelling", ["old", "new"])
def test_spectral_norm(torch, give, name, spelling):
    make_theirs, make_ours, _ = NORMED[name]
    x, utils = IDS if name == "embed" else X, torch.nn.utils
    theirs = (utils if spelling == "old" else utils.parametrizations).spectral_norm
    theirs = randomize(theirs(make_theirs(torch.nn), n_power_iterations=300), 0)
    run(torch, name, theirs)  # in training, so that the estimate converges
    like = nn.SpectralNorm(make_ours(), device="meta").init(0, x).eval()
    ours = tm.load(like, theirs.eval().state_dict(), **tm.from_torch(like))
    close(ours(x), run(torch, name, theirs))
    new = utils.parametrizations.spectral_norm(make_theirs(torch.nn)).eval()
    give(new, ours := changed(ours))  # far from converged
    close(ours(x), run(torch, name, new))


def test_a_parametrization_with_a_weight_of_its_own(torch, load, give):
    class Ours(tm.Module):
        weight: jax.Array = tm.Parameter.node()

        def __call__(self, kernel):
            return jnp.where(kernel > 0, kernel, self.weight[0] * kernel)

    theirs = torch.nn.Linear(4, 4)
    torch.nn.utils.parametrize.register_parametrization(theirs, "weight", torch.nn.PReLU())
    ours = load(nn.Parametrized(nn.Linear(4), kernel=Ours(jnp.ones(1))), theirs)
    close(ours(X), theirs(torch.tensor(X)))
    give(theirs, ours := changed(ours))
    close(ours(X), theirs(torch.tensor(X)))


def test_a_masked_conv_becomes_a_plain_one(torch, give):
    mask = np.float32([1, 0.5, 0]).reshape(3, 1, 1)
    ours, theirs = nn.Conv(4, (3,), padding=0, mask=mask).init(0, X), torch.nn.Conv1d(4, 4, 3)
    give(theirs, ours)
    close(ours(X), run(torch, "conv", theirs))


def test_attention_to_inputs_of_another_width(torch, load, give):
    theirs = torch.nn.MultiheadAttention(4, 2, kdim=3, vdim=3, batch_first=True)
    inputs = (X, X[..., :3], X[..., 1:])
    give(theirs, ours := changed(load(nn.MultiHeadAttention(4, 2), theirs, inputs)))
    close(ours(*inputs), theirs(*map(torch.tensor, inputs))[0])


def test_tied_weights(torch, load, give):
    theirs = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    theirs[1].weight = theirs[0].weight
    ours = nn.Tied(nn.Sequential(nn.Linear(4), nn.Linear(4)), {"0.kernel": "1.kernel"}).init(0, X)
    give(theirs, ours)
    close(ours(X), theirs(torch.tensor(X)))


def replacing(pairs):
    def rename(name):
        for old, new in pairs.items():
            name = re.sub(old, new, name)
        return name

    return rename


def test_berts_attention_has_separate_projections(torch, transformers, give):
    config = transformers.BertConfig(hidden_size=4, num_attention_heads=2)
    config._attn_implementation = "eager"
    theirs = transformers.models.bert.modeling_bert.BertAttention(config).eval()
    ours = nn.Sequential(self=nn.MultiHeadAttention(4, 2), norm=nn.LayerNorm(epsilon=1e-12))
    ours = changed(ours.init(0, X))
    give(theirs, ours, rename=replacing({"self.out": "output.dense", "norm": "output.LayerNorm"}))
    close(ours.norm(X + ours.self(X)), theirs(torch.tensor(X))[0])


@pytest.fixture
def gpt2(transformers):
    config = transformers.GPT2Config(n_embd=4, n_head=2, attn_pdrop=0, resid_pdrop=0)
    config._attn_implementation = "sdpa"
    return transformers.models.gpt2.modeling_gpt2.GPT2Attention(config, layer_idx=0)


def from_gpt2(name):
    if "c_attn" in name:
        return tuple(name.replace("c_attn", part) for part in ("query", "key", "value"))
    return name.replace("c_proj", "out")


TO_GPT2 = {"rename": replacing({"query|key|value": "c_attn", "out": "c_proj"})}


def test_gpt2s_attention_is_fused_and_keeps_our_layout(torch, gpt2, give):
    ours = nn.MultiHeadAttention(4, 2, causal=True, bias_init=tm.initializers.normal(1)).init(0, X)
    give(gpt2, ours, **TO_GPT2, keep_layout=nn.Linear)
    close(ours(X), gpt2(torch.tensor(X))[0])


@pytest.fixture(scope="module")
def peft(torch):
    return importlib.import_module("peft")


def test_an_adapter_on_a_fused_layer(torch, peft, gpt2, load, give):
    config = peft.LoraConfig(r=4, lora_alpha=2, target_modules=["c_attn"], fan_in_fan_out=True)
    theirs = peft.get_peft_model(gpt2, config)
    ours = nn.MultiHeadAttention(4, 2, causal=True).at["query", "key", "value"]
    ours = ours.apply(lambda layer: nn.LoRA(layer, 4, alpha=2))
    ours = load(ours, theirs, rename=from_gpt2, keep_layout=nn.Linear)
    close(ours(X), theirs(torch.tensor(X))[0])
    give(theirs, ours := jax.tree.map(jnp.sin, ours), **TO_GPT2, keep_layout=nn.Linear)
    close(ours(X), theirs(torch.tensor(X))[0])
    with pytest.raises(ValueError, match="a fused adapter has one `lora_a`"):
        tm.to_torch(changed(ours), **TO_GPT2, keep_layout=nn.Linear)


@pytest.mark.parametrize("rank", [2, 4])
def test_an_adapters_folder(torch, peft, load, tmp_path, rank):
    def their_base():
        layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
        return randomize(torch.nn.ModuleDict({"model": layers}), 0)

    options = {"rename": lambda name: name.removeprefix("model.")}  # as for the base
    base = load(nn.Scan(nn.Linear(4), 2), their_base(), **options).freeze()
    ours = base.at[nn.Linear].apply(lambda layer: nn.LoRA(layer, rank, alpha=6)).init(1)
    config = peft.LoraConfig(
        r=rank, lora_alpha=6, target_modules=["0", "1"], init_lora_weights=False
    )
    theirs = peft.get_peft_model(their_base(), config)
    theirs.save_pretrained(tmp_path)
    file, like = tmp_path / "adapter_model.safetensors", ours.trainable_parameters()
    ours = ours.merge(tm.load(like, file, **tm.from_torch(like, **options)))
    close(ours(X), theirs.base_model.model.model(torch.tensor(X)))

    ours = ours.merge(changed(ours.trainable_parameters()))
    save_file(tm.to_torch(ours.trainable_parameters(), rename="model.{}".format), file)
    theirs = peft.PeftModel.from_pretrained(their_base(), tmp_path)
    close(ours(X), theirs.base_model.model.model(torch.tensor(X)))
