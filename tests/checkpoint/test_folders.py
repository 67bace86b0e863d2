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
    """Files that hold `value`, written that many seconds after 1970."""
    array = np.array(value)
    if shard is None:
        save_file({"a": array, "b": array}, folder / name)
    else:
        files = {"a": shard.format(1), "b": shard.format(2)}
        for entry, file in files.items():
            save_file({entry: array}, folder / file)
        (folder / name).write_text(json.dumps({"weight_map": files}))
    os.utime(folder / name, (value, value))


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


def test_the_file_that_the_config_names(tmp_path):
    write(tmp_path, 1, WHOLE)
    write(tmp_path, 2, "tuned.safetensors")
    (tmp_path / "config.json").write_text('{"transformers_weights": "tuned.safetensors"}')
    assert read(tmp_path) == 2


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("layouts", [(LAYOUTS[0], LAYOUTS[5]), (LAYOUTS[1], LAYOUTS[7])])
def test_of_a_file_and_shards_the_newer_is_read_with_a_warning(tmp_path, layouts, order):
    old, new = layouts[::order]
    write(tmp_path, 1, *old)
    write(tmp_path, 2, *new)
    with pytest.warns(UserWarning, match=f"Reading '{new[0]}'.*not '{old[0]}'") as caught:
        assert read(tmp_path) == 2
    assert [warning.filename for warning in caught] == [__file__]
    assert read(tmp_path / old[0]) == 1


def test_an_index_that_has_lost_its_shards_gives_way(tmp_path):
    write(tmp_path, 1, WHOLE)
    write(tmp_path, 2, INDEX, SHARD)
    (tmp_path / SHARD.format(1)).unlink()
    with pytest.warns(UserWarning, match="newest whole checkpoint"):
        assert read(tmp_path) == 1
    (tmp_path / SHARD.format(2)).unlink()
    assert read(tmp_path) == 1


@pytest.mark.parametrize("text", ["damaged", json.dumps({"weight_map": {"a": WHOLE}})])
def test_an_index_that_is_no_rival(tmp_path, text):
    write(tmp_path, 1, WHOLE)
    (tmp_path / INDEX).write_text(text)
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
