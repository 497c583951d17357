"""Writing files so that a reader sees the old one or the new one, never a part.

What differs on Windows and macOS follows their manuals. It has been tested only with mocks.
"""

import errno
import os
import secrets
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PARTIAL = ".ppl-its-partial-"  # how the folders of unfinished files begin
_PAUSES = (0.01, 0.03, 0.1, 0.3, 0.5, 1.0)  # seconds between tries to replace an open file
# What a file system answers if it does not know a way of syncing.
_CANNOT_BE_ASKED = (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY, errno.EBADF)


@contextmanager
def atomic(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path to write; on success it replaces `path`, on failure it is removed."""
    target = Path(path).resolve()  # Through a link, replace the file and keep the link.
    try:
        folder = scratch_folder(target.parent)
        try:
            temporary = folder / "content"
            yield temporary
            sync_file(temporary)
            if target.is_file():
                shutil.copymode(target, temporary)
            move(temporary, target)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
    except OSError as error:
        if PARTIAL in str(error.filename):  # The user never named that file.
            error.filename = os.fspath(path)
            error.filename2 = None
        raise
    sync_folder(target.parent)


def scratch_folder(parent: Path) -> Path:
    """A new folder, whose files have the usual permissions once they are moved into `parent`."""
    folder = parent / f"{PARTIAL}{secrets.token_hex(8)}"
    # On Windows a file inherits the permissions of the folder that it was made in, and keeps them
    # when it moves. Elsewhere it has its own, so the folder can hide it until it is finished.
    folder.mkdir(0o777 if sys.platform == "win32" else 0o700)
    return folder


def move(source: Path, target: Path) -> None:
    """Rename `source`, in place of any file at `target`.

    Windows refuses while either is open. A reader or a virus scanner soon closes it, so we wait.
    """
    if sys.platform != "win32":
        source.replace(target)
        return
    for pause in _PAUSES:
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(pause)
    try:
        source.replace(target)
    except PermissionError as error:
        error.strerror = f"{error.strerror}; if another program has the file open, close it there"
        raise


def sync_file(path: Path) -> None:
    """Wait until the content is on the disk, or a power cut could leave its new name empty."""
    with path.open("rb+") as file:
        _sync(file.fileno())


def sync_folder(path: Path) -> None:
    """Wait until the names in a folder are on the disk, or a power cut could undo a rename."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except PermissionError:  # Windows opens no folder, and some may be written but not read.
        return
    try:
        with _if_supported():
            _sync(descriptor)
    finally:
        os.close(descriptor)


def _sync(descriptor: int) -> None:
    if sys.platform == "darwin":
        import fcntl

        # There `fsync` leaves the data in the drive's own cache. A network share may know no more.
        with _if_supported():
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


@contextmanager
def _if_supported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _CANNOT_BE_ASKED:
            raise
