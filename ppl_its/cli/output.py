"""What the commands print and write. Results go to standard output, all else to standard error."""

import json
import math
import os
import re
import shutil
import sys
import tempfile
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ppl_its.errors import InputError
from ppl_its.progress import reporting

if TYPE_CHECKING:
    import pandas as pd

# The library's advice names Python arguments. These are the same things on the command line.
_FLAGS = {
    r"sampler=NUTS\(target_accept=([\d.]+)\)": r"--target-accept \1",
    r"sampler=['\"](\w+)['\"]": r"--sampler \1",
    r"([Tt]ake more draws)": r"\1 (--draws)",
    r"Give prior_mean and prior_cov (.*?), or infer prior_mean and prior_scale": (
        r"Give --prior-mean and --prior-sd \1, or leave them out to infer them"
    ),
    r"contradict noise_sd =": "contradict a noise sd of",
    r"Give noise_sd (.*?), or infer it": r"Give --noise-sd \1, or leave it out to infer it",
    r"raise max_tree_depth": "raise --max-tree-depth",
    r"Exact\(budget=[^)]*\)": r"\g<0>, in Python",
    r"Leave beta out": "Leave --beta out",
}


def with_flags(advice: str) -> str:
    """The library's advice, in the words of the command line."""
    for pattern, replacement in _FLAGS.items():
        advice = re.sub(pattern, replacement, advice)
    return advice


def tell(text: str) -> None:
    """One line on standard error."""
    from ppl_its.io import printable

    print(printable(text), file=sys.stderr)


def say(text: str = "", *, bullet: bool = False) -> None:
    """A paragraph on standard output, wrapped if that is a terminal."""
    from ppl_its.io import printable

    text = "- " * bullet + printable(text)
    if sys.stdout.isatty():
        width = min(shutil.get_terminal_size().columns, 100)
        text = textwrap.fill(text, width, subsequent_indent="  " * bullet, break_on_hyphens=False)
    print(text)


def print_table(frame: "pd.DataFrame", title: str | None = None) -> None:
    """`frame` and its index on standard output. Floats get four significant digits."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from ppl_its.io import printable

    def cell(value: Any) -> Text:
        if isinstance(value, float):
            value = "-" if math.isnan(value) else f"{value:.4g}"
        return Text(printable(value))

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in frame.index.names:
        table.add_column(cell("" if name is None else name), overflow="fold")
    for name in frame.columns:
        table.add_column(cell(name), justify="right", overflow="fold")
    for label, *values in frame.itertuples(name=None):
        table.add_row(*map(cell, (*(label if frame.index.nlevels > 1 else [label]), *values)))
    if title:
        say(title)
    # A pipe has no width, and a row that is folded there cannot be searched.
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)


def print_json(value: Any) -> None:
    """Strict JSON on standard output: infinity is "inf", and what is undefined is null."""
    print(json.dumps(_strict(value), indent=2, allow_nan=False))


def _strict(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value


def progress_bar(label: str) -> AbstractContextManager[Callable[[int, int], None]]:
    """Gives a `progress(done, total)` for any thread. Off a terminal, one line says what runs."""
    announced: dict[str, object] = {}

    def announce(done: int, total: int) -> None:
        # Only once work is under way, so that bad input still gives a single line.
        if announced.setdefault(label, token := object()) is token:
            tell(f"{label}...")

    return reporting(True if sys.stderr.isatty() else announce, label)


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
