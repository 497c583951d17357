"""What is on the disk after a process is killed, or the power is cut."""

import errno
import os
import signal
import subprocess
import sys
import types
from pathlib import Path

import pytest

from ppl_its.cli.folder import output_folder
from ppl_its.errors import InputError
from ppl_its.runtime import files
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


def pretend(monkeypatch, platform):
    """Returns the list of the pauses that are asked for."""
    pauses = []
    monkeypatch.setattr(files, "sys", types.SimpleNamespace(platform=platform))
    monkeypatch.setattr(files, "time", types.SimpleNamespace(sleep=pauses.append))
    return pauses


@pytest.mark.parametrize("platform", ["linux", "darwin", "win32"])
def test_only_windows_has_no_private_folder_for_unfinished_files(platform, tmp_path, monkeypatch):
    """There Python gives the mode 0o700, and no other, permissions that the files inherit."""
    modes = []
    pretend(monkeypatch, platform)
    monkeypatch.setattr(os, "mkdir", lambda path, mode: modes.append(mode))
    files.scratch_folder(tmp_path)
    assert modes == [0o777 if platform == "win32" else 0o700]


def hold_open(monkeypatch, times):
    """So many renames fail, as on Windows while another process has the target open."""
    refusals, move = iter(range(times)), Path.replace

    def replace(source, target):
        if next(refusals, None) is not None:
            raise PermissionError(errno.EACCES, "Access is denied", str(source))
        return move(source, target)

    monkeypatch.setattr(Path, "replace", replace)


def test_on_windows_a_save_waits_for_a_reader(tmp_path, monkeypatch):
    save(tmp_path / "agent", "old")
    pauses = pretend(monkeypatch, "win32")
    hold_open(monkeypatch, 3)
    save(tmp_path / "agent", "new")
    assert ((tmp_path / "agent").read_text(), names(tmp_path), len(pauses)) == ("new", ["agent"], 3)


@pytest.mark.parametrize(("platform", "waits"), [("win32", True), ("linux", False)])
def test_a_file_that_stays_open_is_left_as_it_was(platform, waits, tmp_path, monkeypatch):
    save(tmp_path / "agent", "old")
    pauses = pretend(monkeypatch, platform)
    hold_open(monkeypatch, 100)
    with pytest.raises(PermissionError) as caught:
        save(tmp_path / "agent", "new")
    assert caught.value.filename == str(tmp_path / "agent")
    assert bool(pauses) == ("another program has the file open" in str(caught.value)) == waits
    assert ((tmp_path / "agent").read_text(), names(tmp_path)) == ("old", ["agent"])


def macos_drive(monkeypatch, steps, failure=None):
    def control(descriptor, command):
        if failure:
            raise OSError(failure, os.strerror(failure))
        steps.append((command, os.fstat(descriptor).st_ino))

    pretend(monkeypatch, "darwin")
    monkeypatch.setattr("fcntl.F_FULLFSYNC", "full", raising=False)
    monkeypatch.setattr("fcntl.fcntl", control)


def test_on_macos_the_drive_is_told_to_empty_its_cache(steps, tmp_path, monkeypatch):
    macos_drive(monkeypatch, steps)
    save(tmp_path / "agent", "text")
    file, folder = (x.stat().st_ino for x in (tmp_path / "agent", tmp_path))
    assert steps == [("full", file), "move", ("full", folder)]


def test_on_macos_a_file_system_without_that_is_synced_as_elsewhere(steps, tmp_path, monkeypatch):
    macos_drive(monkeypatch, steps, errno.ENOTSUP)
    save(tmp_path / "agent", "text")
    assert steps == [(tmp_path / "agent").stat().st_ino, "move", tmp_path.stat().st_ino]


def test_on_macos_a_failing_drive_stops_the_save(steps, tmp_path, monkeypatch):
    macos_drive(monkeypatch, steps, errno.EIO)
    with pytest.raises(OSError, match="Input/output"):
        save(tmp_path / "agent", "text")
    assert (steps, names(tmp_path)) == ([], [])
