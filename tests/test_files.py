"""What is on the disk after a process is killed, or the power is cut."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from ppl_its.cli.folder import output_folder
from ppl_its.errors import InputError
from ppl_its.runtime.files import atomic

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")

PRELUDE = """
import os, pathlib, signal, sys
from ppl_its.cli.folder import output_folder
from ppl_its.runtime.files import atomic
path = pathlib.Path(sys.argv[1])
signal.signal(signal.SIGHUP, signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.default_int_handler)
"""
STOPPED = """
with output_folder(path) as folder:
    (folder / "report").write_text("half")
    signal.raise_signal({})
"""


def status(script, path):
    command = [sys.executable, "-c", PRELUDE + script, path]
    return subprocess.run(command, capture_output=True).returncode


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def save(path, text):
    with atomic(path) as temporary:
        temporary.write_text(text)


def test_a_killed_save_leaves_the_old_file_and_does_not_hinder_the_next(tmp_path):
    save(tmp_path / "agent", "old")
    script = "with atomic(path) as new: new.write_text('half'); signal.raise_signal(9)"
    assert status(script, tmp_path / "agent") == -signal.SIGKILL
    assert (tmp_path / "agent").read_text() == "old"
    save(tmp_path / "agent", "new")
    assert (tmp_path / "agent").read_text() == "new"


def test_a_replaced_file_keeps_its_mode_and_a_new_one_has_the_usual(tmp_path):
    (tmp_path / "usual").touch()
    save(tmp_path / "agent", "old")
    assert (tmp_path / "agent").stat().st_mode == (tmp_path / "usual").stat().st_mode
    (tmp_path / "agent").chmod(0o640)
    save(tmp_path / "agent", "new")
    assert (tmp_path / "agent").stat().st_mode & 0o777 == 0o640


def test_a_save_leaves_one_that_is_under_way_alone(tmp_path):
    with atomic(tmp_path / "agent") as slow:
        slow.write_text("slow")
        save(tmp_path / "agent", "quick")
    assert ((tmp_path / "agent").read_text(), names(tmp_path)) == ("slow", ["agent"])


def test_an_error_names_the_users_path(tmp_path):
    with pytest.raises(FileNotFoundError) as caught:
        save(tmp_path / "missing" / "agent", "text")
    assert caught.value.filename == str(tmp_path / "missing" / "agent")


@pytest.mark.parametrize("number", [1, 15], ids=["SIGHUP", "SIGTERM"])
def test_a_terminated_command_leaves_no_folder(number, tmp_path):
    assert status(STOPPED.format(number), tmp_path / "new" / "out") == -number
    assert names(tmp_path) == []


def test_a_finished_command_leaves_only_its_files_and_no_handler(tmp_path):
    (tmp_path / "table").write_text("old")
    with output_folder(tmp_path) as folder:
        (folder / "table").write_text("whole")
    assert (names(tmp_path), (tmp_path / "table").read_text()) == (["table"], "whole")
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


@pytest.mark.parametrize("lasting", [False, True])
@pytest.mark.parametrize("failing", range(5))
def test_nothing_is_lost_when_a_file_cannot_be_replaced(failing, lasting, tmp_path, monkeypatch):
    calls, move = iter(range(100)), Path.replace

    def replace(source, target):
        if (call := next(calls)) == failing or (lasting and call > failing):
            raise PermissionError(errno.EACCES, "Permission denied", str(target))
        return move(source, target)

    for name in "ac":
        (tmp_path / name).write_text(f"old {name}")
    monkeypatch.setattr(Path, "replace", replace)
    with pytest.raises(InputError, match="Permission denied") as caught:  # noqa: SIM117
        with output_folder(tmp_path) as folder:
            for name in "abc":
                (folder / name).write_text(f"new {name}")
    texts = sorted(path.read_text() for path in tmp_path.rglob("*") if path.is_file())
    assert texts == ["new a", "new b", "new c", "old a", "old c"]
    assert str(folder) in str(caught.value)
    if not lasting:
        assert [(tmp_path / name).read_text() for name in "ac"] == ["old a", "old c"]
        assert names(folder) == ["a", "b", "c"]


@pytest.mark.parametrize("number", [2, 15], ids=["SIGINT", "SIGTERM"])
def test_a_signal_waits_until_every_file_has_moved(number, tmp_path):
    script = f"""
move = pathlib.Path.replace
pathlib.Path.replace = lambda *paths: (move(*paths), signal.raise_signal({number}))
with output_folder(path) as folder:
    (folder / "a").touch(), (folder / "b").touch()
"""
    assert status(script, tmp_path / "out") == -number
    assert names(tmp_path / "out") == ["a", "b"]


@pytest.fixture
def steps(monkeypatch):
    """The inode of each thing that is synced, and "move" for each rename, in order."""
    seen, move = [], Path.replace
    monkeypatch.setattr(os, "fsync", lambda descriptor: seen.append(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(Path, "replace", lambda *paths: seen.append("move") or move(*paths))
    return seen


def test_a_file_is_synced_before_it_moves_and_its_folder_after(steps, tmp_path):
    save(tmp_path / "agent", "text")
    assert steps == [(tmp_path / "agent").stat().st_ino, "move", tmp_path.stat().st_ino]


def test_every_output_is_synced_before_any_moves_and_the_new_folder_after(steps, tmp_path):
    out = tmp_path / "out"
    with output_folder(out) as folder:
        for name in "ab":
            (folder / name).write_text(name)
    a, b, inner, outer = (x.stat().st_ino for x in (out / "a", out / "b", out, tmp_path))
    assert steps == [a, b, "move", "move", inner, outer]
