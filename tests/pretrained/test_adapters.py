"""Adapters that PEFT wrote give its logits, at once or by following the advice of a refusal."""

import contextlib
import copy
import importlib

import jax
import numpy as np
import pytest

import treemod as tm
from examples import llama

pytestmark = pytest.mark.pretrained

IDS = np.int32([[1, 5, 3, 0, 2]])
TARGETS = ["q_proj", "v_proj", "up_proj"]

call = jax.jit(lambda model: model(IDS))


@pytest.fixture(scope="module")
def peft(torch):
    return importlib.import_module("peft")


@pytest.fixture(scope="module")
def base(torch, transformers):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=16, num_hidden_layers=2, initializer_range=0.3, attention_bias=True, **sizes
    )
    return transformers.LlamaForCausalLM(config).eval()


@pytest.fixture(scope="module")
def plain(base):
    return load(llama.Llama(base.config.to_dict()), base.state_dict()).eval()


@pytest.fixture(scope="module")
def tied(transformers, base):
    """Their model and ours, with the embedding for a head."""
    config = transformers.LlamaConfig(**base.config.to_dict() | {"tie_word_embeddings": True})
    theirs = transformers.LlamaForCausalLM(config).eval()
    return theirs, load(llama.Llama(config.to_dict()), dict(theirs.named_parameters())).eval()


@pytest.fixture(scope="module")
def adapted(plain):
    return with_lora(plain)


def with_lora(plain):
    layers = plain.freeze().at["**.query", "**.value", "**.up_proj"]
    return layers.apply(lambda layer: tm.nn.LoRA(layer, 2)).init(0)


def load(like, source):
    return tm.load(like, source, **tm.from_torch(like, rename=llama.our_name))


def trained(torch, peft, base, **options):
    config = peft.LoraConfig(**{"r": 2, "lora_alpha": 2, "target_modules": TARGETS} | options)
    theirs = peft.get_peft_model(copy.deepcopy(base), config).eval()
    for weight in theirs.parameters():
        if weight.requires_grad:
            weight += 0.3 * torch.randn_like(weight)
    return theirs


def follow(refusal, **variables):
    """The variables after the lines of code in an error."""
    for line in str(refusal.value).splitlines()[1:]:
        exec(line.strip(), variables)
    return variables


def merged(refusal, peft, base, plain, folder):
    import safetensors.torch

    with contextlib.chdir(folder):
        follow(refusal, peft=peft, safetensors=safetensors, base=copy.deepcopy(base))
    return load(plain, folder / "merged.safetensors")


def assert_same_logits(torch, ours, theirs):
    expected = theirs(torch.tensor(IDS).long()).logits.detach()
    np.testing.assert_allclose(call(ours), expected, atol=1e-4)


@pytest.mark.parametrize("init", [True, False, "gaussian", "orthogonal"])
def test_a_plain_adapter_loads(torch, peft, base, adapted, tmp_path, init):
    theirs = trained(torch, peft, base, init_lora_weights=init, lora_dropout=0.1)
    theirs.save_pretrained(tmp_path)
    assert_same_logits(torch, adapted.merge(load(adapted.trainable_parameters(), tmp_path)), theirs)


@pytest.mark.parametrize(
    "options",
    [
        {"lora_alpha": 8},
        {"use_rslora": True},
        {"alpha_pattern": {"v_proj": 5, r"mlp\.up_.*": 0.5}},
        {"rank_pattern": {"q_proj": 8}, "use_rslora": True},
    ],
    ids=["default alpha", "rsLoRA", "alpha_pattern", "rank_pattern"],
)
def test_another_scale(torch, peft, base, adapted, tmp_path, options):
    theirs = trained(torch, peft, base, **options)
    theirs.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="another scale") as caught:
        load(adapted.trainable_parameters(), tmp_path)
    ours = follow(caught, tm=tm, model=adapted)["model"]
    assert_same_logits(torch, ours.merge(load(ours.trainable_parameters(), tmp_path)), theirs)


@pytest.mark.parametrize(
    "options",
    [
        {"init_lora_weights": "pissa"},
        {"init_lora_weights": "olora"},
        {"use_dora": True},
        {"lora_bias": True, "target_modules": ["q_proj"]},
        {"alpha_pattern": {"layers.1.self_attn.q_proj": 6}},
    ],
    ids=["PiSSA", "OLoRA", "DoRA", "lora_bias", "within a Scan"],
)
def test_an_adapter_that_peft_must_merge(torch, peft, base, plain, adapted, tmp_path, options):
    theirs = trained(torch, peft, base, **options)
    theirs.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="have PEFT merge") as caught:
        load(adapted.trainable_parameters(), tmp_path)
    assert_same_logits(torch, merged(caught, peft, base, plain, tmp_path), theirs)


def test_merging_a_base_whose_head_is_tied(torch, peft, tied, tmp_path):
    base, plain = tied
    theirs = trained(torch, peft, base, init_lora_weights="pissa")
    theirs.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="have PEFT merge") as caught:
        load(with_lora(plain).trainable_parameters(), tmp_path)
    assert_same_logits(torch, merged(caught, peft, base, plain, tmp_path), theirs)


@pytest.mark.parametrize("options", [{"modules_to_save": ["lm_head"]}, {"bias": "all"}], ids=str)
def test_weights_beside_the_adapter(torch, peft, base, adapted, tmp_path, options):
    theirs = trained(torch, peft, base, **options)
    theirs.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="also holds") as caught:
        load(adapted.trainable_parameters(), tmp_path)
    like = follow(caught, model=adapted)["like"]
    assert_same_logits(torch, adapted.merge(load(like, tmp_path)), theirs)


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
def test_a_replaced_embedding_leaves_the_head_that_was_tied_to_it(torch, peft, tied, tmp_path):
    base, plain = tied
    theirs = trained(torch, peft, base, modules_to_save=["embed_tokens"])
    theirs.save_pretrained(tmp_path)
    ours = with_lora(plain)
    with pytest.raises(ValueError, match="not a head that was tied"):
        load(ours.filter("**.lora_*", "embed_tokens"), tmp_path)
    head = tm.nn.Linear(16, features_in=8, use_bias=False).init(0).eval()
    ours = ours.replace(lm_head=head.replace(kernel=plain.embed_tokens.embedding.T))
    ours = ours.merge(load(ours.filter("**.lora_*", "embed_tokens"), tmp_path))
    assert_same_logits(torch, ours, theirs)


def test_a_pickled_adapter_keeps_its_config(torch, peft, base, adapted, tmp_path):
    import safetensors.torch

    theirs, like = trained(torch, peft, base, lora_alpha=8), adapted.trainable_parameters()
    theirs.save_pretrained(tmp_path, safe_serialization=False)
    with pytest.raises(FileNotFoundError, match="convert it") as caught:
        load(like, tmp_path)
    follow(caught, torch=torch, safetensors=safetensors)
    with pytest.raises(ValueError, match="another scale") as caught:
        load(like, tmp_path)
    ours = follow(caught, tm=tm, model=adapted)["model"]
    assert_same_logits(torch, ours.merge(load(ours.trainable_parameters(), tmp_path)), theirs)


def test_our_adapter_goes_to_peft_and_back(torch, peft, base, adapted, tmp_path):
    fresh = adapted.at[tm.nn.LoRA].apply(lambda layer: layer.replace(alpha=3))
    ours = fresh.map(lambda b: b + 0.2, "**.lora_b")
    weights = tm.to_torch(ours.trainable_parameters(), rename=llama.their_name)
    tm.save(weights, tmp_path / "adapter_model.safetensors", metadata={"format": "pt"})
    peft.LoraConfig(r=2, lora_alpha=3, target_modules=TARGETS).save_pretrained(tmp_path)
    theirs = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path)
    assert_same_logits(torch, ours, theirs)
    assert_same_logits(torch, fresh.merge(load(fresh.trainable_parameters(), tmp_path)), theirs)


EMBEDDING = {"target_modules": [*TARGETS, "embed_tokens"], "lora_alpha": 2}
quiet = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def with_embedding(plain):
    return with_lora(plain).at["embed_tokens"].apply(lambda layer: tm.nn.LoRA(layer, 2)).init(0)


@quiet
def test_an_embeddings_adapter_leaves_the_head_that_was_tied_to_it(torch, peft, tied, tmp_path):
    base, plain = tied
    theirs, ours = trained(torch, peft, base, **EMBEDDING), with_embedding(plain)
    theirs.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="not a head that was tied"):
        load(ours.trainable_parameters(), tmp_path)
    head = tm.nn.Linear(16, features_in=8, use_bias=False).init(0).eval().freeze()
    ours = ours.replace(lm_head=head.replace(kernel=plain.embed_tokens.embedding.T))
    with pytest.raises(ValueError, match=r"also holds .*base_layer") as caught:
        load(ours.trainable_parameters(), tmp_path)
    assert_same_logits(
        torch, ours.merge(load(follow(caught, model=ours)["like"], tmp_path)), theirs
    )


@quiet
def test_an_embeddings_adapter_that_stays_tied(torch, peft, tied, tmp_path):
    base, plain = tied
    theirs = trained(torch, peft, base, **EMBEDDING, ensure_weight_tying=True)
    theirs.save_pretrained(tmp_path)
    fresh = with_embedding(plain)
    like = fresh.filter("**.lora_*", "embed_tokens")
    with pytest.raises(ValueError, match="give None for them"):
        load(like, tmp_path)
    options = tm.from_torch(like, rename=lambda n: None if "lm_head" in n else llama.our_name(n))
    ours = fresh.merge(tm.load(like, tmp_path, **options))
    assert_same_logits(torch, ours, theirs)

    weights = tm.to_torch(ours.trainable_parameters(), rename=llama.their_name)
    tm.save(weights, tmp_path / "adapter_model.safetensors", metadata={"format": "pt"})
    assert_same_logits(torch, ours, peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path))


@quiet
@pytest.mark.parametrize(
    ("window", "their_options", "options"),
    [
        (
            (3,),
            {"padding": 2, "dilation": 2, "groups": 2},
            {"kernel_dilation": 2, "feature_group_count": 2},
        ),
        ((3, 3), {"padding": 1, "padding_mode": "circular"}, {"padding": "CIRCULAR"}),
        ((1, 3, 3), {"padding": (0, 1, 1), "padding_mode": "reflect"}, {"padding": "REFLECT"}),
    ],
    ids=["groups", "circular", "reflect"],
)
def test_convolutions_in_a_scan_after_an_embedding(
    torch, peft, tmp_path, window, their_options, options
):
    """Every width equals the rank, so a wrong layout would fit."""

    class Theirs(torch.nn.Module):
        def __init__(self):
            super().__init__()
            conv = getattr(torch.nn, f"Conv{len(window)}d")
            self.table = torch.nn.Embedding(4, 4)
            self.convs = torch.nn.Sequential(*(conv(4, 4, window, **their_options) for _ in "ab"))

        def forward(self, ids):
            return self.convs(self.table(ids).movedim(-1, 1)).movedim(1, -1)

    def assert_same_outputs(ours, theirs):
        expected = theirs(torch.tensor(ids)).detach()
        np.testing.assert_allclose(jax.jit(lambda m: m(ids))(ours), expected, 1e-4, 1e-4)

    base, ids = Theirs(), np.random.default_rng(0).integers(4, size=(2, *[4] * len(window)))
    config = {"r": 4, "lora_alpha": 6, "target_modules": ["table", "0", "1"]}
    theirs = trained(torch, peft, base, **config)
    convs = tm.nn.Scan(tm.nn.LoRA(tm.nn.Conv(4, window, features_in=4, **options), 4, alpha=6), 2)
    like = tm.nn.Sequential(table=tm.nn.LoRA(tm.nn.Embed(4, 4), 4, alpha=6), convs=convs)
    ours = tm.load(like, theirs.state_dict(), **tm.from_torch(like))
    assert_same_outputs(ours, theirs)
    assert tm.to_torch(ours).keys() == theirs.state_dict().keys()

    adapters = ours.filter("**.lora_*")
    tm.save(tm.to_torch(adapters), tmp_path / "adapter_model.safetensors")
    peft.LoraConfig(**config).save_pretrained(tmp_path)
    assert_same_outputs(ours, peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path))
    theirs.save_pretrained(tmp_path)
    other = adapters.at[tm.nn.LoRA].apply(lambda layer: layer.replace(alpha=1))
    with pytest.raises(ValueError, match="another scale") as caught:
        tm.load(other, tmp_path, **tm.from_torch(other))
    assert "'table'" in str(caught.value)
    assert "'convs.block'" in str(caught.value)
