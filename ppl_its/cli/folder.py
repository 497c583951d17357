"""Writing `--out`: every file, or none."""

import io
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ppl_its.errors import InputError


@contextmanager
def output_folder(
    path: Path | None, names: Iterable[str] = (), *, keep: Iterable[Path] = ()
) -> Iterator[Path | None]:
    """Yield a scratch folder whose files move into `path` once all are written; None for None.

    Enter it before the long work: it refuses at once a `path` that cannot be written, or in which
    one of the `names` would replace a folder or one of the files in `keep`.
    """
    if path is None:
        yield None
        return
    if path.exists() and not path.is_dir():
        raise InputError(f"--out {path} is a file; give a folder")
    inputs = [file for file in keep if file.exists()]
    for target in (path / name for name in names):
        if target.is_dir() or (target.exists() and any(map(target.samefile, inputs))):
            what = "a folder" if target.is_dir() else "your input"
            raise InputError(f"--out would replace {target}, which is {what}; give another folder")
    made = [folder for folder in (path, *path.parents) if not os.path.lexists(folder)]
    scratch = None
    try:
        try:
            path.mkdir(parents=True, exist_ok=True)
            scratch = Path(tempfile.mkdtemp(prefix=".partial-", dir=path))
        except OSError as error:
            raise InputError(f"--out {path} cannot be written: {error.strerror}") from None
        yield scratch
        for file in sorted(scratch.iterdir()):
            file.replace(path / file.name)
        made = []
    finally:
        if scratch is not None:
            shutil.rmtree(scratch, ignore_errors=True)
        for folder in made:
            with suppress(OSError):
                folder.rmdir()


def write_netcdf(data: Any, path: Path) -> None:
    """A Dataset or a DataTree. It goes through memory, since HDF5 fails badly on a full disk."""
    data.to_netcdf(buffer := io.BytesIO(), engine="h5netcdf")
    path.write_bytes(buffer.getbuffer())
