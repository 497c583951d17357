"""Writing files so that a reader sees the old one or the new one, never a part."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL = ".ppl-its-partial-"  # how the folders of unfinished files begin


@contextmanager
def atomic(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path to write; on success it replaces `path`, on failure it is removed."""
    target = Path(path).resolve()  # Through a link, replace the file and keep the link.
    try:
        # A folder, since a temporary file would be readable by its owner alone.
        with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=target.parent) as folder:
            temporary = Path(folder, "content")
            yield temporary
            sync_file(temporary)
            if target.is_file():
                shutil.copymode(target, temporary)
            temporary.replace(target)
    except OSError as error:
        if PARTIAL in str(error.filename):  # The user never named that file.
            error.filename, error.filename2 = os.fspath(path), None
        raise
    sync_folder(target.parent)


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
