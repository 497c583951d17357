"""Writing `--out`: every file, or none."""

import io
import os
import shutil
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ppl_its.errors import InputError
from ppl_its.runtime.files import move, scratch_folder, sync_file, sync_folder

if TYPE_CHECKING:
    import xarray as xr

# How `kill`, a scheduler or a closed terminal ends a process. Python cleans up after neither.
_ENDINGS = [x for x in signal.Signals if x.name in ("SIGTERM", "SIGHUP")]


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
    _check_targets(path, names, keep)
    made = [folder for folder in (path, *path.parents) if not os.path.lexists(folder)]
    with ExitStack() as cleanup:
        # A signal that `nohup` or a calling program has taken is left to them.
        endings = [x for x in _ENDINGS if signal.getsignal(x) is signal.SIG_DFL]
        cleanup.enter_context(_handling(endings, lambda number: _clean_up_and_end(cleanup, number)))
        cleanup.callback(_remove_empty, made)
        try:
            path.mkdir(parents=True, exist_ok=True)
            scratch = scratch_folder(path)
        except OSError as error:
            raise InputError(f"--out {path} cannot be written: {error.strerror}") from None
        removal = cleanup.enter_context(ExitStack())
        removal.callback(shutil.rmtree, scratch, ignore_errors=True)
        new, old = scratch / "new", scratch / "old"
        new.mkdir()
        old.mkdir()
        yield new
        for file in sorted(new.iterdir()):
            sync_file(file)
        with _undisturbed():
            try:
                _replace_all(path, new, old)
            except OSError as error:
                removal.pop_all()  # The new files may have taken hours.
                raise InputError(
                    f"--out {path}: a file could not be replaced ({error.strerror}); the new files "
                    f"are in {new}, and the old ones "
                    + (f"partly in {old}" if any(old.iterdir()) else "are as they were")
                ) from None
        for folder in (path, *(folder.parent for folder in made)):
            sync_folder(folder)
        made.clear()


def check_folder(path: Path | None, names: Iterable[str], *, keep: Iterable[Path] = ()) -> None:
    """Refuse what `output_folder` would. A scratch folder held for hours would outlive a kill."""
    with output_folder(path, names, keep=keep):
        pass


def _check_targets(path: Path, names: Iterable[str], keep: Iterable[Path]) -> None:
    if path.exists() and not path.is_dir():
        raise InputError(f"--out {path} is a file; give a folder")
    inputs = [file for file in keep if file.exists()]
    for target in (path / name for name in names):
        if target.is_dir() or (target.exists() and any(map(target.samefile, inputs))):
            what = "a folder" if target.is_dir() else "your input"
            raise InputError(f"--out would replace {target}, which is {what}; give another folder")


def _replace_all(path: Path, new: Path, old: Path) -> None:
    """Move the `new` files into `path`, and theirs out to `old`. A failure undoes every move."""
    with ExitStack() as undo:
        for file in sorted(new.iterdir()):
            target = path / file.name
            if target.is_file():
                move(target, old / file.name)
                undo.callback(_move_back, old / file.name, target)
            move(file, target)
            undo.callback(_move_back, target, file)
        undo.pop_all()


def _move_back(source: Path, target: Path) -> None:
    if not target.exists():  # Or else the file that is there could not be moved back itself.
        move(source, target)


def _remove_empty(folders: list[Path]) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()


def _clean_up_and_end(cleanup: ExitStack, number: int) -> None:
    """Not by an exception, which would wait for the threads that are compiling or sampling."""
    cleanup.close()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Put off Ctrl-C and its like, so that old files and new are never left side by side."""
    received: list[int] = []
    numbers = [x for x in (*_ENDINGS, signal.SIGINT) if callable(signal.getsignal(x))]
    try:
        with _handling(numbers, received.append):
            yield
    finally:
        for number in received:
            signal.raise_signal(number)


@contextmanager
def _handling(numbers: list[signal.Signals], action: Callable[[int], None]) -> Iterator[None]:
    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():  # No other may set a handler.
            for number in numbers:
                previous = signal.signal(number, lambda received, _: action(received))
                restore.callback(signal.signal, number, previous)
        yield


def write_netcdf(data: "xr.Dataset | xr.DataTree", path: Path) -> None:
    """It goes through memory, since HDF5 fails badly on a full disk."""
    buffer = io.BytesIO()
    data.to_netcdf(buffer, engine="h5netcdf")
    path.write_bytes(buffer.getbuffer())
