"""Finished runs on disk: `pieces/<digest of the settings>/<first>-<last>.<checksum>.npz`."""

import hashlib
import io
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ppl_its.errors import InputError
from ppl_its.runtime.files import atomic
from ppl_its.runtime.process import library_versions

# Part of each folder's digest, so a new format must also look under the digests of the old ones.
FORMAT = 1
_NAME = re.compile(r"(\d+)-(\d+)\.([0-9a-f]{32})\.npz")


class Piece(NamedTuple):
    """Consecutive runs of one job."""

    runs: range
    arrays: dict[str, np.ndarray]
    versions: dict[str, str]


class Store:
    """A folder of pieces. Only the driver touches it."""

    def __init__(self, out: str | os.PathLike[str]) -> None:
        if not isinstance(out, str | os.PathLike):
            raise InputError(f"out must be the path of a folder, not {out!r}")
        self.root = Path(out) / "pieces"

    def prepare(self) -> None:
        """Fail now, and not after the first piece, if nothing can be written."""
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.root).close()
        except OSError as error:
            raise InputError(
                f"out={self.root.parent} cannot be written: {error.strerror}; give another folder"
            ) from None

    def read(self, identity: str, constants: str | None, num_runs: int) -> Iterator[Piece]:
        """Every sound piece with a run below `num_runs`. Damaged ones are removed."""
        for path in sorted(self._folder(identity).glob("*.npz")):
            name = _NAME.fullmatch(path.name)
            if not name or int(name[1]) >= num_runs:
                continue
            try:
                content = path.read_bytes()
            except OSError:
                continue
            if _digest(content) != name[3]:
                with suppress(OSError):
                    path.unlink()
                continue
            with np.load(io.BytesIO(content), allow_pickle=False) as file:
                arrays = dict(file)
            about = json.loads(arrays.pop("about").item())
            # A user's code may have read other numbers. Other versions trace otherwise anyway.
            is_stale = (
                about["versions"] == library_versions()
                and about.get("constants", constants) != constants
            )
            # A sound piece may have been copied to the wrong place.
            if json.dumps(about["settings"], sort_keys=True) == identity and not is_stale:
                yield Piece(range(about["first"], about["last"] + 1), arrays, about["versions"])

    def write(self, identity: str, constants: str | None, piece: Piece) -> None:
        first, last = piece.runs[0], piece.runs[-1]
        about = {"format": FORMAT, "first": first, "last": last, "versions": piece.versions}
        text = json.dumps(about | {"settings": json.loads(identity), "constants": constants})
        arrays: dict[str, Any] = piece.arrays | {"about": np.array(text.encode())}
        buffer = io.BytesIO()
        np.savez(buffer, **arrays)
        content = buffer.getvalue()
        folder = self._folder(identity)
        try:
            folder.mkdir(exist_ok=True)
            with atomic(folder / f"{first:06}-{last:06}.{_digest(content)}.npz") as temporary:
                temporary.write_bytes(content)
        except OSError as error:
            advice = (
                f"{error.strerror or error}, so the sweep stopped. The pieces stored so far are "
                "kept: make room on the disk and run it again to go on"
            )
            raise OSError(error.errno, advice, str(self.root.parent)) from None

    def text(self, identity: str, make: Callable[[], str]) -> str:
        """The text stored under `identity`, such as a benchmark's row. A missing one is made."""
        for piece in self.read(identity, None, 1):
            return piece.arrays["row"].item().decode()
        text = make()
        arrays = {"row": np.array(text.encode())}
        self.write(identity, None, Piece(range(1), arrays, library_versions()))
        return text

    def _folder(self, identity: str) -> Path:
        return self.root / _digest(f"{FORMAT} {identity}".encode())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
