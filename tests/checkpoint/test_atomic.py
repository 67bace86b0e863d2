"""A save replaces the old file whole, or not at all."""

import errno
import os
import stat
import subprocess
import sys

import pytest

import treemod as tm
from tests.checkpoint.models import assert_same

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files and signals")


@pytest.mark.parametrize("step", ["fsync", "replace"])
@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_file_and_no_other(
    model, other, saved, monkeypatch, step, error
):
    def fail(*_):
        raise error

    monkeypatch.setattr(os, step, fail)
    with pytest.raises(type(error)) as caught:
        tm.save(other, saved)
    assert "has not been changed" in caught.value.__notes__[-1]
    assert list(saved.parent.iterdir()) == [saved]
    assert_same(tm.load(other, saved), model)


@posix
@pytest.mark.slow
def test_a_killed_save_leaves_the_old_file(model, other, saved):
    # The system ends a process that writes past this limit, with no chance to clean up.
    script = """
import resource, signal, sys, numpy as np, treemod as tm
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
tm.save(np.ones(2**20), sys.argv[1])
"""
    assert subprocess.run([sys.executable, "-B", "-c", script, saved]).returncode < 0
    (partial,) = set(saved.parent.iterdir()) - {saved}
    assert partial.stat().st_size == 2**20
    assert_same(tm.load(other, saved), model)
    assert_same(tm.load(other, saved.parent), model)


def test_the_data_is_on_disk_before_the_rename(model, path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd), path.exists())))
    tm.save(model, path)
    assert (synced[0][0].st_size, synced[0][1]) == (path.stat().st_size, False)


@posix
@pytest.mark.parametrize("mode", [0o600, 0o666])
def test_permissions_are_kept(other, saved, mode):
    saved.chmod(mode)
    tm.save(other, saved)
    assert stat.S_IMODE(saved.stat().st_mode) == mode


def test_a_new_file_has_the_usual_permissions(saved):
    plain = saved.with_name("plain")
    plain.touch()
    assert saved.stat().st_mode == plain.stat().st_mode


def test_a_read_only_file_is_not_replaced(other, saved, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write to anything
    with pytest.raises(PermissionError, match="read-only"):
        tm.save(other, saved)


@posix
def test_a_symlink_is_followed(model, other, saved):
    link = saved.with_name("latest")
    link.symlink_to(saved.name)
    tm.save(other, link)
    assert link.is_symlink()
    assert_same(tm.load(model, saved), other)


@posix
def test_what_is_not_a_file_is_not_replaced(model, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="a device or a pipe"):
        tm.save(model, tmp_path / "pipe")
    with pytest.raises(IsADirectoryError, match="Name a file"):
        tm.save(model, tmp_path)
    with pytest.raises(FileNotFoundError, match=r"there is no folder .*runs"):
        tm.save(model, tmp_path / "runs" / "model.safetensors")
    assert [file.name for file in tmp_path.iterdir()] == ["pipe"]
