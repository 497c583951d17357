"""The folder that keeps compiled programs: private, checked on reading, and bounded in size.

Nothing here raises. An entry that cannot be read, trusted or written is simply missing.
"""

import functools
import hashlib
import logging
import os
import re
import stat
import sys
import zlib
from contextlib import suppress
from pathlib import Path

import platformdirs

from ppl_its.runtime.files import atomic

VARIABLE = "PPL_ITS_CACHE"
MAX_BYTES = 500_000_000
_BLOCK = 4096  # Even the smallest file takes this much of a disk.
_CHECKSUM_BYTES = 32
# The folder may be one that the user keeps other files in. Only these are ours to remove.
_ENTRY = re.compile(r"[0-9a-f]{64}\.its-cache")


def is_off(variable: str) -> bool:
    """Whether an environment variable says "off", in one of the usual ways."""
    return os.environ.get(variable, "").strip().lower() in ("off", "0", "false", "no")


def folder() -> Path | None:
    """Where entries are kept, made if need be. None if the cache is off or cannot be trusted."""
    if is_off(VARIABLE):
        return None
    try:
        given = os.environ.get(VARIABLE)
        path = Path(given or platformdirs.user_cache_dir("ppl-its", appauthor=False)).expanduser()
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if _is_private(path.stat()):
            return path
    except (OSError, RuntimeError):  # The second is for a user who has no home.
        return None
    _say_not_private(path)
    return None


def read(key: str) -> bytes | None:
    """What was written under `key`, a SHA-256 digest in hexadecimal, if it is whole."""
    if (place := folder()) is None:
        return None
    path = place / f"{key}.its-cache"
    try:
        with open(path, "rb", opener=_without_links) as file:
            # Asked of the open file, which nobody can swap for another any more.
            if not _is_private(os.fstat(file.fileno())):
                return None
            checksum = file.read(_CHECKSUM_BYTES)
            content = file.read()
    except OSError:
        return None
    if checksum != _checksum(key, content):
        return None
    with suppress(OSError):  # A read-only cache still serves.
        os.utime(path)
    return zlib.decompress(content)


def write(key: str, content: bytes) -> None:
    """Keep `content`, in place of any damaged entry, and drop the least recently used."""
    if (place := folder()) is None:
        return
    content = zlib.compress(content, level=1)  # A program shrinks to a fifth.
    if _CHECKSUM_BYTES + len(content) > MAX_BYTES:
        return
    path = place / f"{key}.its-cache"
    with suppress(OSError):
        # `atomic` would keep a bad entry's permissions, or follow it if it is a link.
        path.unlink(missing_ok=True)
        with atomic(path) as temporary:
            temporary.touch(mode=0o600)
            temporary.write_bytes(_checksum(key, content) + content)
        _trim(place)


def _trim(place: Path) -> None:
    entries = []
    for path in place.iterdir():
        if _ENTRY.fullmatch(path.name):
            with suppress(FileNotFoundError):  # Another process is trimming too.
                about = path.lstat()
                entries.append((about.st_mtime_ns, max(about.st_size, _BLOCK), path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > MAX_BYTES:
            path.unlink(missing_ok=True)


def _checksum(key: str, content: bytes) -> bytes:
    """It covers the key, so that a whole entry under another's name is refused too."""
    return hashlib.sha256(key.encode() + content).digest()


def _is_private(about: os.stat_result) -> bool:
    """Whether only this user and root can write there. Entries hold code that we will run."""
    if sys.platform == "win32":  # Its modes say nothing; a user's own folders are private.
        return True
    return about.st_uid in (os.geteuid(), 0) and not about.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _without_links(path: str, flags: int) -> int:
    return os.open(path, flags | getattr(os, "O_NOFOLLOW", 0))


@functools.cache
def _say_not_private(path: Path) -> None:
    # Not by `warnings`, which a strict filter would turn into a crash.
    logging.getLogger("ppl_its").warning(
        "Compiled programs are not kept in %s, because other users can write there. Make it yours "
        "alone (chmod 700), or set %s to another folder or to 'off'.",
        path,
        VARIABLE,
    )
