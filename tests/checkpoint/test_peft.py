"""`adapter_config.json`, against PEFT's formulas. tests/pretrained has PEFT itself."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import treemod as tm
from tests.checkpoint.models import X

FILE = "adapter_model.safetensors"
A, B = np.full((2, 4), 0.5, "float32"), np.arange(8, dtype="float32").reshape(4, 2)


def adapted():
    base = tm.nn.Linear(4, features_in=4, kernel_init=tm.initializers.zeros)
    return tm.nn.LoRA(base.freeze(), 2)


@pytest.fixture(scope="module")
def model():
    return tm.nn.Sequential(q=adapted(), v=adapted()).init(0)


def write(folder, config, layers="qv", others=None):
    arrays = {f"{n}.lora_{part}.weight": x for n in layers for part, x in (("A", A), ("B", B))}
    arrays = {f"base_model.model.{name}": x for name, x in (arrays | (others or {})).items()}
    save_file(arrays, folder / FILE)
    text = config if isinstance(config, str) else json.dumps({"r": 2, "lora_alpha": 2} | config)
    (folder / "adapter_config.json").write_text(text)


def load(model, source, like=None, options=None, **others):
    like = model.trainable_parameters() if like is None else like
    return model.merge(tm.load(like, source, **tm.from_torch(like, **options or {}), **others))


def follow(refusal, model):
    """The variables after the lines of code in an error."""
    variables = {"tm": tm, "model": model}
    for line in str(refusal.value).splitlines()[1:]:
        exec(line.strip(), variables)
    return variables


def assert_scales(model, *scales):
    for layer, scale in zip(model, scales, strict=True):
        np.testing.assert_allclose(layer(X), scale * X @ A.T @ B.T, rtol=1e-5)


@pytest.mark.parametrize("name", ["", FILE])
@pytest.mark.parametrize(
    ("config", "scales"),
    [
        ({"lora_alpha": 16}, (8, 8)),
        ('{"r": 2}', (4, 4)),
        ({"use_rslora": True}, (2**0.5, 2**0.5)),
        ({"alpha_pattern": {"^v": 6, "[qv]": 1}}, (0.5, 3)),
        ({"r": 4, "lora_alpha": 4, "rank_pattern": {"q": 2, "v": 2}}, (2, 2)),
    ],
)
def test_another_scale_is_refused_with_the_alpha_to_write(model, tmp_path, name, config, scales):
    write(tmp_path, config)
    with pytest.raises(ValueError, match="another scale") as caught:
        load(model, tmp_path / name, strict=False)
    assert_scales(load(follow(caught, model)["model"], tmp_path / name), *scales)


def test_patterns_match_the_names_in_the_file(model, tmp_path):
    config = {"lora_alpha": 9, "alpha_pattern": {"j": 9, "^net.q_proj": 2, "v_proj": 2}}
    write(tmp_path, config, ["net.q_proj", "net.v_proj"])
    options = {"rename": lambda name: name.replace("_proj", "")}
    assert_scales(load(model, tmp_path, options=options, prefix="base_model.model.net"), 1, 1)


def test_the_copies_in_a_scan_need_one_scale(tmp_path):
    model = tm.nn.Scan(adapted(), 2).init(0)
    write(tmp_path, {"alpha_pattern": {"1": 6}}, "01")
    with pytest.raises(ValueError, match="stack at 'block' different ranks or scales"):
        load(model, tmp_path)
    write(tmp_path, {"lora_alpha": 6}, "01")
    with pytest.raises(ValueError, match="another scale") as caught:
        load(model, tmp_path)
    assert_scales(load(follow(caught, model)["model"], tmp_path), 3, 3)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"init_lora_weights": "pissa_niter_4"}, "changed its base. If"),
        ({"init_lora_weights": "lora_ga"}, "changed its base.*as trained"),
        ({"use_dora": True}, "sets 'use_dora'"),
        ({"layer_replication": [[1, 2], [0, 1]]}, "sets 'layer_replication'"),
        ({"alora_invocation_tokens": [1]}, r"sets 'alora.*no config\.$"),
        ('{"r": 2,\n"lora_alpha" 2}', "line 2 column 14"),
        ("[]", "not a JSON object"),
        ({"lora_alpha": "2"}, "Cannot tell the scale of 'q'"),
        ({"r": 0}, "Cannot tell the scale of 'q'"),
        ({"alpha_pattern": {"[": 2}}, "Cannot tell the scale of 'q'"),
    ],
)
def test_a_refused_config_does_not_bind_a_mapping(model, tmp_path, config, message):
    write(tmp_path, config)
    with pytest.raises(ValueError, match=message):
        load(model, tmp_path)
    assert_scales(load(model, load_file(tmp_path / FILE)), 1, 1)


def test_the_config_is_only_for_the_adapter(model, tmp_path):
    write(tmp_path, "damaged")
    tm.save(model, tmp_path / "model.safetensors")
    np.testing.assert_array_equal(tm.load(model.to("meta"), tmp_path).q.lora_a, model.q.lora_a)


def test_weights_beside_the_adapter_are_not_passed_over(model, tmp_path):
    write(tmp_path, {"bias": "lora_only"}, others={"q.base_layer.bias": X[0]})
    with pytest.raises(ValueError, match=r"also holds 'base_model.model.q.base_l") as caught:
        load(model, tmp_path)
    loaded = load(model, tmp_path, follow(caught, model)["like"])
    np.testing.assert_allclose(loaded.q(X), X @ A.T @ B.T + X[0], rtol=1e-5)
    options = {"rename": lambda name: None if name == "q.base_layer.bias" else name}
    assert_scales(load(model, tmp_path, options=options), 1, 1)


def test_the_advised_filter_keeps_what_was_loaded_already(model, tmp_path):
    write(tmp_path, {}, others={"q.base_layer.bias": X[0], "v.base_layer.bias": X[1]})
    with pytest.raises(ValueError, match="also holds") as caught:
        load(model, tmp_path, model.filter("**.lora_*", "q.base.bias"))
    loaded = load(model, tmp_path, follow(caught, model)["like"])
    np.testing.assert_array_equal([loaded.q.base.bias, loaded.v.base.bias], X[:2])


@pytest.mark.parametrize("config", [{"task_type": "SEQ_CLS"}, {"modules_to_save": ["v"]}])
def test_an_embedding_that_is_untied_from_no_head_loads(model, tmp_path, config):
    like = tm.nn.Sequential(wte=tm.nn.Embed(4, 2), q=model.q).to("meta").init(0)
    write(tmp_path, {"modules_to_save": ["wte"]}, "q", {"wte.weight": B})
    with pytest.raises(ValueError, match="not a head that was tied"):
        load(like, tmp_path)
    write(tmp_path, {"modules_to_save": ["wte"]} | config, "q", {"wte.weight": B})
    np.testing.assert_array_equal(load(like, tmp_path).wte.embedding, B)


@pytest.mark.parametrize("is_lora", [False, True], ids=["modules_to_save", "LoRA"])
def test_a_head_stays_tied_only_if_the_file_has_its_entries(model, tmp_path, is_lora):
    """PEFT ignores `ensure_weight_tying` for an embedding whose name it does not know."""
    embed, config = tm.nn.Embed(4, 4), {"ensure_weight_tying": True}
    if is_lora:
        own = {"wte.lora_embedding_A": A, "wte.lora_embedding_B": B}
        head = {"lm_head.lora_A.weight": B.T.copy(), "lm_head.lora_B.weight": A.T.copy()}
        embed, path, expected = tm.nn.LoRA(embed.freeze(), 2), "wte.lora_b", B.T
    else:
        own, head = {"wte.weight": B @ A}, {"lm_head.weight": B @ A}
        config, path, expected = config | {"modules_to_save": ["wte"]}, "wte.embedding", B @ A
    like = tm.nn.Sequential(wte=embed, q=model.q).to("meta").init(0)
    skip = {"rename": lambda name: None if name.startswith("lm_head") else name}
    for changes, entries in (({}, own), ({"ensure_weight_tying": False}, own | head)):
        write(tmp_path, config | changes, "q", entries)
        with pytest.raises(ValueError, match="not a head that was tied"):
            load(like, tmp_path, options=skip)
    write(tmp_path, config, "q", own | head)
    with pytest.raises(ValueError, match=r"repeats .*lm_head.*give None"):
        load(like, tmp_path)
    np.testing.assert_array_equal(load(like, tmp_path, options=skip).state_dict()[path], expected)
    if is_lora:
        write(tmp_path, config | {"alpha_pattern": {"lm_head": 5}}, "q", own | head)
        with pytest.raises(ValueError, match="tied head different scales"):
            load(like, tmp_path, options=skip)
