"""Which file stands for a folder. tests/pretrained has folders from the libraries themselves."""

import json
import os

import numpy as np
import pytest
from safetensors.numpy import save_file

import treemod as tm

WHOLE, INDEX = "model.safetensors", "model.safetensors.index.json"
SHARD = "model-0000{}-of-00002.safetensors"
UNET = "diffusion_pytorch_model"

# A file, or an index and the pattern of its shards, as each library names them.
LAYOUTS = [
    (WHOLE,),
    ("model.fp16.safetensors",),
    ("adapter_model.safetensors",),
    ("pytorch_lora_weights.safetensors",),
    (f"{UNET}.non_ema.safetensors",),
    (INDEX, SHARD),
    (INDEX, "model.safetensors-0000{}-of-00002.safetensors"),
    ("model.safetensors.index.fp16.json", "model.fp16-0000{}-of-00002.safetensors"),
    ("model.fp16.safetensors.index.json", "model.fp16-0000{}-of-00002.safetensors"),
    (f"{UNET}.safetensors.index.json", UNET + "-0000{}-of-00002.safetensors"),
    (f"{UNET}.safetensors.index.fp16.json", UNET + ".fp16-0000{}-of-00002.safetensors"),
    (f"{UNET}.safetensors.fp16.index.json", UNET + "-0000{}-of-00002.fp16.safetensors"),
]


def write(folder, value, name, shard=None):
    """Files that hold `value`."""
    array = np.array(value)
    if shard is None:
        save_file({"a": array, "b": array}, folder / name)
    else:
        files = {"a": shard.format(1), "b": shard.format(2)}
        for entry, file in files.items():
            save_file({entry: array}, folder / file)
        (folder / name).write_text(json.dumps({"weight_map": files}))


def read(path):
    (value,) = {*tm.load({"a": 0, "b": 0}, path).values()}
    return value


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout[-1])
def test_every_name(tmp_path, layout):
    write(tmp_path, 1, *layout)
    assert read(tmp_path) == read(tmp_path / layout[0]) == 1


@pytest.mark.parametrize(
    ("wanted", "other"),
    [
        (LAYOUTS[0], LAYOUTS[7]),
        (LAYOUTS[5], LAYOUTS[1]),
        (LAYOUTS[5], LAYOUTS[7]),
        (LAYOUTS[5], ("consolidated.safetensors",)),
        (LAYOUTS[0], LAYOUTS[2]),
        (LAYOUTS[2], ("optimizer.safetensors",)),
        (LAYOUTS[9], LAYOUTS[11]),
        ((f"{UNET}.safetensors",), LAYOUTS[4]),
        (("vae.safetensors.index.json", "part{}.safetensors"), LAYOUTS[2]),
        (("vae.safetensors",), ("vae.fp16.safetensors",)),
        (("vae.safetensors.index.json", "part{}.safetensors"), ("other.safetensors",)),
    ],
)
def test_the_usual_name_comes_before_variants_and_others(tmp_path, wanted, other):
    write(tmp_path, 1, *wanted)
    write(tmp_path, 2, *other)
    assert (read(tmp_path), read(tmp_path / other[0])) == (1, 2)


def test_two_variants_are_not_chosen_between(tmp_path):
    write(tmp_path, 1, "model.bf16.safetensors")
    write(tmp_path, 2, *LAYOUTS[7])
    with pytest.raises(ValueError, match=r"'model.bf16.safetensors', '.*fp16.json', and.*Name one"):
        read(tmp_path)


@pytest.mark.parametrize("other", ["v1.5.safetensors", "v1.best.safetensors"])
def test_a_name_with_a_dot_is_not_taken_for_a_variant(tmp_path, other):
    write(tmp_path, 1, "v1.safetensors")
    write(tmp_path, 2, other)
    with pytest.raises(ValueError, match="Name one file"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        ("tuned.safetensors", "utf-8"),
        ("./tuned.safetensors", "utf-8-sig"),
        ("modèle/tuned.safetensors", "utf-16"),
    ],
)
def test_the_file_that_the_config_names(tmp_path, name, encoding):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    write(tmp_path, 1, WHOLE)
    write(tmp_path, 2, name)
    config = f'{{"transformers_weights": "{name}"}}'
    (tmp_path / "config.json").write_text(config, encoding=encoding)
    assert read(tmp_path) == 2


@pytest.mark.parametrize("text", ["{}", '{"transformers_weights": null}', "[" * 64 + "]" * 64])
def test_a_config_that_names_no_file(tmp_path, text):
    write(tmp_path, 1, WHOLE)
    (tmp_path / "config.json").write_text(text)
    assert read(tmp_path) == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"transformers_weights": "tuned.safetensors",}', "line 2 column"),
        ("", "line 1 column 1"),
        ('{"transformers_weights": "gone.safetensors"}', "'gone.safetensors', which is not there"),
        ('{"transformers_weights": "../model.safetensors"}', "not a path within its folder"),
        ('{"transformers_weights": ["model.safetensors"]}', "not a path within its folder"),
        pytest.param("[" * 65 + "]" * 65, "limit of 64 levels", id="deep"),
        pytest.param("[" * 100_000, "limit of 64 levels", id="deeper"),
    ],
)
def test_a_config_is_never_passed_over(tmp_path, text, message):
    write(tmp_path, 1, WHOLE)
    (tmp_path / "config.json").write_text(text)
    with pytest.raises((ValueError, FileNotFoundError), match=f"config.json.*{message}.*{WHOLE}"):
        read(tmp_path)
    assert read(tmp_path / WHOLE) == 1


def test_a_config_that_is_too_large_is_not_read(tmp_path):
    (tmp_path / "config.json").touch()
    os.truncate(tmp_path / "config.json", 10**8 + 1)
    with pytest.raises(ValueError, match="100,000,001 bytes, and the limit is 100,000,000"):
        read(tmp_path)


@pytest.mark.parametrize("layouts", [(LAYOUTS[0], LAYOUTS[5]), (LAYOUTS[1], LAYOUTS[7])])
def test_a_file_and_shards_are_not_chosen_between(tmp_path, layouts):
    single, shards = layouts
    write(tmp_path, 1, *single)
    write(tmp_path, 2, *shards)
    with pytest.raises(ValueError, match=f"more than one.*'{single[0]}', '{shards[0]}'"):
        read(tmp_path)
    assert (read(tmp_path / single[0]), read(tmp_path / shards[0])) == (1, 2)
    (tmp_path / single[0]).unlink()
    assert read(tmp_path) == 2


@pytest.mark.parametrize("damaged", [False, True])
def test_an_index_gives_way_once_it_has_lost_all_its_shards(tmp_path, damaged):
    write(tmp_path, 1, WHOLE)
    write(tmp_path, 2, INDEX, SHARD)
    if damaged:
        (tmp_path / INDEX).write_text("{")
    (tmp_path / SHARD.format(1)).unlink()
    with pytest.raises(ValueError, match="more than one checkpoint"):
        read(tmp_path)
    (tmp_path / SHARD.format(2)).unlink()
    assert read(tmp_path) == 1


def test_an_index_of_the_single_file_is_no_rival(tmp_path):
    write(tmp_path, 1, WHOLE)
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"a": WHOLE}}))
    assert read(tmp_path) == 1


def test_metadata_and_aliases_in_an_index(tmp_path):
    save_file({"a": np.array(1)}, tmp_path / "part.safetensors", {"format": "pt"})
    index = {"weight_map": {"a": "part.safetensors"}, "metadata": {"total_size": 8, "b": "a"}}
    (tmp_path / INDEX).write_text(json.dumps(index))
    assert read(tmp_path) == 1
    assert tm.metadata(tmp_path) == {"format": "pt", "b": "a"}


def test_a_pipeline_lists_its_folders(tmp_path):
    for name in ("unet", "vae"):
        (tmp_path / name).mkdir()
        write(tmp_path / name, 1, f"{UNET}.safetensors")
    with pytest.raises(FileNotFoundError, match="one of its folders that does: 'unet', 'vae'"):
        read(tmp_path)


def test_a_folder_within_does_not_hide_the_weights_in_another_format(tmp_path):
    (tmp_path / "2_Dense").mkdir()
    write(tmp_path / "2_Dense", 1, WHOLE)
    np.savez(tmp_path / "model.npz", a=3, b=4)
    with pytest.raises(FileNotFoundError, match=r"'2_Dense'. It has 'model.npz'") as caught:
        read(tmp_path)
    line = str(caught.value).splitlines()[-1]
    assert eval(line, {"tm": tm, "numpy": np, "model": {"a": 0, "b": 0}}) == {"a": 3, "b": 4}


@pytest.mark.parametrize("name", ["", "it's.npz"], ids=["folder", "file"])
def test_the_line_for_an_npz_loads_it(tmp_path, name):
    np.savez(tmp_path / "it's.npz", a=3, b=4)
    with pytest.raises((ValueError, FileNotFoundError)) as caught:
        read(tmp_path / name)
    line = str(caught.value).splitlines()[-1]
    assert eval(line, {"tm": tm, "numpy": np, "model": {"a": 0, "b": 0}}) == {"a": 3, "b": 4}
