"""Paths, Hugging Face folders, and files that cannot be read."""

import contextlib
import json
import os
import pickle
import random
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

import treemod as tm
from tests.checkpoint.models import X, assert_same

TREE = {"a": X, "b": X + 1}
LIKE = {"a": X * 0, "b": X * 0}
INDEX = "model.safetensors.index.json"


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "snapshot"
    folder.mkdir()
    save_file({"a": TREE["a"]}, folder / "one.safetensors")
    save_file({"b": TREE["b"]}, folder / "two.safetensors")
    write_index(folder, b="two.safetensors")
    return folder


def write_index(folder, b):
    (folder / INDEX).write_text(json.dumps({"weight_map": {"a": "one.safetensors", "b": b}}))


def write_header(path, header, data=b""):
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


@pytest.mark.parametrize("name", ["net", Path("net"), "~/net", "mon modèle 层.st", "n" * 255])
def test_spellings_of_a_path(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    tm.save(TREE, name)
    assert [file.name for file in tmp_path.iterdir()] == [Path(name).name]
    assert_same(tm.load(LIKE, name), TREE)


def test_a_url_is_not_taken_for_a_local_path():
    with pytest.raises(ValueError, match="local file"):
        tm.save(TREE, "gs://bucket/model.safetensors")


def test_a_missing_file(saved):
    with pytest.raises(FileNotFoundError, match=r"no checkpoint.*mean 'model.safetensors'"):
        tm.load(LIKE, saved.with_name("model"))
    with pytest.raises(FileNotFoundError, match="snapshot_download"):
        tm.load(LIKE, saved.parent / "microsoft" / "resnet-50")


def test_a_file_cut_at_any_length(path):
    tm.save(TREE, path)
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="is truncated" if length else "is empty"):
            tm.load(LIKE, path)


def test_a_file_cut_while_it_is_read(path):
    def cut(_, array):
        path.write_bytes(b"")
        return array

    tm.save(TREE, path)
    with pytest.raises(ValueError, match="truncated while it was being read"):
        tm.load(LIKE, path, transform=cut)


def test_a_damaged_header_is_a_value_error_that_names_the_file(model, saved):
    whole, choose = saved.read_bytes(), random.Random(0)
    messages = []
    for _ in range(300):
        damaged = bytearray(whole)
        damaged[choose.randrange(8 + int.from_bytes(whole[:8], "little"))] = choose.choice(
            b'019"[]{},:-x\x00\xff'
        )
        saved.write_bytes(damaged)
        try:
            assert_same(tm.load(model, saved), model)
        except ValueError as error:
            messages.append(str(error))
    assert len(messages) > 200
    assert all(saved.name in message for message in messages)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"<!DOCTYPE html><title>Not found</title>", r"is not a safetensors file\.$"),
        (b'{"model_type": "gpt2"}', r"is not a safetensors file\.$"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (pickle.dumps(TREE), "a pickle, which is never loaded"),
    ],
    ids=["html", "json", "lfs", "pickle"],
)
def test_a_foreign_file(path, content, message):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=message):
        tm.load(LIKE, path)


def test_a_pytorch_archive(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("data.pkl", pickle.dumps(TREE))
    with pytest.raises(ValueError, match=r"(?s)zip archive.*torch.load\(.*weights_only=True"):
        tm.load(LIKE, path)


@pytest.mark.parametrize(
    ("changes", "size", "message"),
    [
        ({"data_offsets": [0, 32]}, 32, "offsets of 'b'"),
        ({"data_offsets": [36, 68]}, 68, "offsets of 'b'"),
        ({"data_offsets": [32, 60]}, 60, "offsets of 'b'"),
        ({"data_offsets": [32.0, 64]}, 64, "'b' lacks a valid"),
        ({"shape": [-2, -4]}, 64, "'b' lacks a valid"),
        ({"shape": [2**62] * 65}, 64, "'b' lacks a valid"),
        ({"dtype": ["F32"]}, 64, "'b' lacks a valid"),
        ({}, 65, "its header accounts for"),
    ],
)
def test_a_header_that_safetensors_refuses_is_refused(path, changes, size, message):
    a = {"dtype": "F32", "shape": [2, 4], "data_offsets": [0, 32]}
    write_header(path, {"a": a, "b": a | {"data_offsets": [32, 64]} | changes}, bytes(size))
    with pytest.raises(SafetensorError):
        load_file(path)
    with pytest.raises(ValueError, match=f"Cannot read.*{message}"):
        tm.load(LIKE, path)


def test_a_header_that_safetensors_reads_is_read(path):
    header = {
        "a": {"dtype": "F32", "shape": [2, 4], "data_offsets": [0, 32], "note": None},
        "b": {"dtype": "F32", "shape": [0], "data_offsets": [0, 0]},
        "__metadata__": None,
    }
    text = b" \n" + json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + X.tobytes())
    assert_same(tm.load({"a": X * 0, "b": X[0, :0]}, path), load_file(path))


def test_the_limits_of_a_header(path):
    path.write_bytes((10**8 + 1).to_bytes(8, "little") + b"{")
    os.truncate(path, 10**8 + 9)
    with pytest.raises(ValueError, match="100,000,001 bytes, and the limit is 100,000,000"):
        tm.metadata(path)
    for depth in (64, 100_000):
        text = b'{"a":' + b"[" * depth + b"]" * depth + b"}"
        path.write_bytes(len(text).to_bytes(8, "little") + text)
        with pytest.raises(ValueError, match="the limit of 64 levels"):
            tm.metadata(path)


@contextlib.contextmanager
def limited(name, value):
    import resource

    which = getattr(resource, name)
    old = resource.getrlimit(which)
    resource.setrlimit(which, (value, old[1]))
    try:
        yield
    finally:
        resource.setrlimit(which, old)


on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@on_linux
def test_a_little_of_a_large_file_needs_little_address_space(path):
    header = {
        "head.a": {"dtype": "F32", "shape": [2, 4], "data_offsets": [0, 32]},
        "body": {"dtype": "U8", "shape": [2**33], "data_offsets": [32, 32 + 2**33]},
    }
    write_header(path, header, X.tobytes())
    os.truncate(path, path.stat().st_size + 2**33)  # sparse, so it takes no space on disk
    used = int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE")
    with limited("RLIMIT_AS", used + 2**31):
        assert tm.metadata(path) == {}
        assert_same(tm.load({"a": X * 0}, path, prefix="head"), {"a": X})
    path.unlink()


@on_linux
def test_more_shards_than_a_process_may_open(tmp_path):
    most = len(os.listdir("/proc/self/fd")) + 20
    files = {f"w{i}": f"{i}.safetensors" for i in range(most)}
    for i, (name, file) in enumerate(files.items()):
        save_file({name: np.array(i)}, tmp_path / file)
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": files}))
    with limited("RLIMIT_NOFILE", most):
        loaded = tm.load(dict.fromkeys(files, 0), tmp_path)
    assert loaded == {f"w{i}": i for i in range(most)}


def test_a_shard_that_is_replaced_while_another_is_read(folder):
    def replace(_, array):
        tm.save({"extra": X, "b": X}, folder / "two.safetensors")
        return array

    with pytest.raises(ValueError, match=r"two.safetensors' was changed while"):
        tm.load(LIKE, folder, transform=replace)


ODD = "\x1b[2J\r\x9b\u202e"
ENTRY = {"dtype": "U32", "shape": [2], "data_offsets": [0, 8]}


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    "header",
    [
        {ODD: ENTRY},
        {f"{ODD}.a": ENTRY},
        {ODD: {}},
        {"a": ENTRY | {"dtype": ODD}},
        {"c": ENTRY | {"dtype": ODD}},
        {"a": ENTRY, "__metadata__": {"treemod.format": ODD}},
        {"a": ENTRY, "__metadata__": {"treemod.dtypes": json.dumps({"a": f"key<{ODD}>"})}},
    ],
)
def test_what_a_file_says_reaches_the_terminal_as_text(path, header, strict):
    write_header(path, header, bytes(8))
    with pytest.raises((ValueError, UserWarning)) as caught:  # warnings are errors in these tests
        tm.load(LIKE, path, strict=strict)
    assert r"\x1b[2J\r\x9b\u202e" in str(caught.value)
    assert str(caught.value).replace("\n", "").isprintable()


def test_bytes_are_never_read_as_objects(path):
    entry = {"dtype": "U8", "shape": [8], "data_offsets": [0, 8]}
    metadata = {"treemod.format": "1", "treemod.dtypes": '{"a": "object"}'}
    write_header(path, {"__metadata__": metadata, "a": entry}, bytes(8))
    with pytest.raises(ValueError, match="'a' has the dtype object"):
        tm.load(LIKE, path)


def test_a_dtype_that_is_not_read_matters_only_if_it_is_wanted(path):
    entries = {
        "a": {"dtype": "F32", "shape": [2, 4], "data_offsets": [0, 32]},
        "b": {"dtype": "F4", "shape": [2, 4], "data_offsets": [32, 36]},
    }
    write_header(path, entries, X.tobytes() + bytes(4))
    assert_same(tm.load({"a": X * 0}, path, rename={"a": "a"}.get), {"a": X})
    assert_same(tm.load(X * 0, path, prefix="a"), X)
    with pytest.warns(UserWarning, match=r"Unexpected.*\n  b: F4\[2, 4\]"):
        tm.load({"a": X}, path, strict=False)
    for transform in (None, lambda _, array: array):
        with pytest.raises(ValueError, match=r"model.safetensors.*'b' has the dtype F4.*skip it"):
            tm.load(LIKE, path, transform=transform)


def test_a_newer_format_is_refused_whatever_it_holds(path):
    write_header(path, {"__metadata__": {"treemod.format": "2"}, "a": {"dtype": "NEW"}})
    with pytest.raises(ValueError, match=r"format version 2.*up to version 1.*upgrade"):
        tm.load(LIKE, path)


def test_a_folder_with_an_index(folder):
    assert_same(tm.load(LIKE, folder), TREE)
    assert_same(tm.load(LIKE, folder / INDEX), TREE)


def test_the_index_decides_between_two_copies(folder):
    save_file({"a": X - 1, "b": TREE["b"]}, folder / "two.safetensors")
    assert_same(tm.load(LIKE, folder), TREE)


def test_a_cache_folder_of_links_that_lead_outside(folder):
    for number, file in enumerate(list(folder.iterdir())):
        file.rename(folder.parent / f"blob{number}")
        file.symlink_to(f"../blob{number}")
    assert_same(tm.load(LIKE, folder), TREE)
    assert_same(tm.load(LIKE, folder / INDEX), TREE)


@pytest.mark.parametrize("name", ["../two", "x/../../two", "..\\two", "C:two", "absolute"])
def test_an_index_may_not_point_outside(folder, name):
    outside = (folder / "two.safetensors").rename(folder.parent / "two")
    write_index(folder, b=str(outside) if name == "absolute" else name)
    with pytest.raises(ValueError, match="outside its folder"):
        tm.load(LIKE, folder)


def test_a_folder_that_lacks_one_of_its_files(folder):
    (folder / "two.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"lacks 'two.safetensors'"):
        tm.load(LIKE, folder, strict=False)


def test_an_index_that_is_wrong_about_a_file(folder):
    write_index(folder, b="one.safetensors")
    with pytest.raises(ValueError, match=r"lack: 'b' in 'one.safetensors'"):
        tm.load(LIKE, folder)


@pytest.mark.parametrize("text", ["[]", "{}", '{"weight_map": {"a": 1}}'])
def test_an_index_that_is_not_one(folder, text):
    (folder / INDEX).write_text(text)
    with pytest.raises(ValueError, match="is not an index"):
        tm.load(LIKE, folder)


def test_a_damaged_index_says_where(folder):
    (folder / INDEX).write_text('{\n"weight_map": {"a" "b"}\n}')
    with pytest.raises(ValueError, match=r"index.json' as JSON.*line 2 column 20"):
        tm.load(LIKE, folder)


def test_a_folder_without_an_index(folder):
    (folder / INDEX).unlink()
    with pytest.raises(ValueError, match=r"'one.safetensors', 'two.safetensors'.*Name one file"):
        tm.load(LIKE, folder)
    (folder / "two.safetensors").rename(folder / "pytorch_model.bin")
    np.testing.assert_array_equal(tm.load({"a": X * 0}, folder)["a"], X)
    (folder / "one.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"no .safetensors file.*'pytorch_model.bin'"):
        tm.load(LIKE, folder)
