"""What the commands print. Results go to standard output, all else to standard error."""

import json
import math
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from ppl_its.runtime.progress import Report, reporting

if TYPE_CHECKING:
    import pandas as pd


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


def notes(sentences: Iterable[str], *, as_json: bool = False) -> None:
    """Beside JSON they go to standard error."""
    for sentence in sentences:
        tell(f"note: {sentence}") if as_json else say(sentence, bullet=True)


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


@contextmanager
def progress_bar(label: str) -> Iterator[Report]:
    """Gives a `progress(done, total)` for any thread. Off a terminal, lines say what runs."""
    announced: dict[str, object] = {}

    with reporting(True if sys.stderr.isatty() else None, label) as report:

        def announce(done: int, total: int) -> None:
            # Only once work is under way, so that bad input still gives a single line.
            if announced.setdefault(label, token := object()) is token and not sys.stderr.isatty():
                tell(f"{label}...")
            report(done, total)

        yield announce
