"""Writing files so that a reader sees the old one or the new one, never a part."""

import errno
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

if sys.platform != "win32":
    import fcntl

_PREFIX = ".ppl-its-partial-"


@contextmanager
def atomic(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path to write; on success it replaces `path`, on failure it is removed."""
    target = Path(path).resolve()  # Through a link, replace the file and keep the link.
    try:
        with scratch(target.parent) as folder:
            temporary = folder / "content"
            yield temporary
            sync_file(temporary)
            if target.is_file():
                temporary.chmod(target.stat().st_mode)
            temporary.replace(target)
    except OSError as error:
        if _PREFIX in str(error.filename):  # The user never named that file.
            error.filename, error.filename2 = os.fspath(path), None
        raise
    sync_folder(target.parent)


@contextmanager
def scratch(parent: Path) -> Iterator[Path]:
    """Yield an empty, hidden folder inside `parent`, and remove it afterwards.

    A killed process cannot remove its own, so each call removes those that others left behind. A
    lock, which ends with its process, tells them from those that are still in use.
    """
    _remove_abandoned(parent)
    root, lock = _claim(parent)
    try:
        (root / "files").mkdir()
        yield root / "files"
    finally:
        os.close(lock)
        shutil.rmtree(root, ignore_errors=True)


def sync_file(path: Path) -> None:
    """Wait until the content is on the disk, or a power cut could leave its new name empty."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def sync_folder(path: Path) -> None:
    """Wait until the names in a folder are on the disk, or a power cut could undo a rename."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except PermissionError:  # Windows opens no folder, and some may be written but not read.
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EBADF):  # It cannot be asked.
            raise
    finally:
        os.close(descriptor)


def _claim(parent: Path) -> tuple[Path, int]:
    """A new folder, and the descriptor that holds its lock."""
    while True:
        root = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
        # Until it is locked, another process may take the folder for abandoned and remove it.
        try:
            lock = _open_lock(root)
        except FileNotFoundError:
            continue
        except OSError:
            shutil.rmtree(root, ignore_errors=True)
            raise
        _take(lock, wait=True)
        if os.fstat(lock).st_nlink and (root / "lock").exists():
            return root, lock
        os.close(lock)


def _remove_abandoned(parent: Path) -> None:
    for root in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if root.is_symlink():
                continue
            lock = _open_lock(root)
            if _take(lock, wait=False):
                shutil.rmtree(root, ignore_errors=True)
            os.close(lock)


def _open_lock(root: Path) -> int:
    return os.open(root / "lock", os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0), 0o600)


def _take(lock: int, *, wait: bool) -> bool:
    """False where the system has no locks, so that nothing there counts as abandoned."""
    if sys.platform == "win32":
        return False
    try:
        fcntl.flock(lock, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True
