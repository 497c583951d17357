"""What the commands print. Results go to standard output, all else to standard error."""

import json
import math
import shutil
import sys
import textwrap
import threading
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ppl_its.runtime.progress import Report, reporting
from ppl_its.runtime.text import printable

if TYPE_CHECKING:
    import pandas as pd


def tell(text: str) -> None:
    """One line on standard error."""
    print(printable(text), file=sys.stderr)


def say(text: str = "", *, bullet: bool = False) -> None:
    """A paragraph on standard output, wrapped if that is a terminal."""
    text = f"- {printable(text)}" if bullet else printable(text)
    if sys.stdout.isatty():
        width = min(shutil.get_terminal_size().columns, 100)
        indent = "  " if bullet else ""
        text = textwrap.fill(text, width, subsequent_indent=indent, break_on_hyphens=False)
    print(text)


def notes(sentences: Iterable[str], *, as_json: bool = False) -> None:
    """Beside JSON they go to standard error."""
    for sentence in sentences:
        if as_json:
            tell(f"note: {sentence}")
        else:
            say(sentence, bullet=True)


def print_table(frame: "pd.DataFrame", title: str | None = None) -> None:
    """`frame` and its index on standard output. Floats get four significant digits."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    def cell(value: object) -> Text:
        if isinstance(value, float):
            value = "-" if math.isnan(value) else f"{value:.4g}"
        return Text(printable(value))

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in frame.index.names:
        table.add_column(cell("" if name is None else name), overflow="fold")
    for name in frame.columns:
        table.add_column(cell(name), justify="right", overflow="fold")
    for label, *values in frame.itertuples(name=None):
        labels = label if frame.index.nlevels > 1 else [label]
        table.add_row(*map(cell, [*labels, *values]))
    if title:
        say(title)
    # A pipe has no width, and a row that is folded there cannot be searched.
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)


def records(frame: "pd.DataFrame") -> list[dict[Hashable, object]]:
    """The rows of `frame` with their labels, for `print_json`."""
    return frame.reset_index().to_dict("records")


def print_json(value: object) -> None:
    """Strict JSON on standard output: infinity is "inf", and what is undefined is null."""
    print(json.dumps(_strict(value), indent=2, allow_nan=False))


def _strict(value: object) -> object:
    import numpy as np

    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value


@contextmanager
def progress_bar(label: str) -> Iterator[Report]:
    """Gives a `progress(done, total)` for any thread. Off a terminal, lines say what runs."""
    on_terminal = sys.stderr.isatty()
    first_call = threading.Lock()  # It is never released, so only one thread ever gets it.
    with reporting(True if on_terminal else None, label) as report:

        def announce(done: int, total: int) -> None:
            # Only once work is under way, so that bad input still gives a single line.
            if not on_terminal and first_call.acquire(blocking=False):
                tell(f"{label}...")
            report(done, total)

        yield announce
