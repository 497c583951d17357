"""Telling the user how far a long job has come."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ppl_its.errors import InputError

Report = Callable[[int, int], None]
Progress = Report | bool | None


@contextmanager
def reporting(progress: Progress, label: str) -> Iterator[Report]:
    """A function of (done, total): the user's own, or a bar on standard error, or nothing.

    With None, the bar is shown on a terminal, and only to the main thread, since it takes over
    standard error.
    """
    if not (progress is None or isinstance(progress, bool) or callable(progress)):
        raise InputError(
            f"progress must be True, False or a function of (done, total), not {progress!r}"
        )
    if progress is None:
        on_terminal = sys.stderr is not None and sys.stderr.isatty()
        progress = on_terminal and threading.current_thread() is threading.main_thread()
    if progress is True:
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import Progress as Bar

        with Bar(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(escape(label), total=None)
            yield lambda done, total: bar.update(task, completed=done, total=total)
    else:
        yield progress or (lambda done, total: None)
