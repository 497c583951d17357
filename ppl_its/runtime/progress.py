"""Telling the user how far a long job has come."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from ppl_its.errors import InputError

Report = Callable[[int, int], None]
Progress = Report | bool | None
_QUIET, _BETWEEN = 4.0, 10.0  # seconds before the first line, and between lines
_COMPILING = "compiling and warming up; a new size of problem takes 5 to 20 s to compile"


@contextmanager
def reporting(progress: Progress, label: str) -> Iterator[Report]:
    """A function of (done, total): the user's own, or news on standard error, or nothing.

    With None, a terminal's main thread gets a bar. Anything else gets a line once the wait is long.
    """
    if not (progress is None or isinstance(progress, bool) or callable(progress)):
        raise InputError(
            f"progress must be True, False or a function of (done, total), not {progress!r}"
        )
    if progress is None:
        on_terminal = sys.stderr is not None and sys.stderr.isatty()
        if not (on_terminal and threading.current_thread() is threading.main_thread()):
            with _Lines(label) as lines:
                yield lines
            return
    if progress is None or progress is True:
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import Progress as Bar

        with Bar(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task, text = bar.add_task(f"{escape(label)}: {_COMPILING}", total=None), escape(label)

            def report(done: int, total: int) -> None:
                if done:
                    bar.update(task, description=text, completed=done, total=total)

            yield report
    else:
        yield progress or (lambda done, total: None)


class _Lines:
    """Plain lines, for a log file or a notebook."""

    def __init__(self, label: str) -> None:
        self._label, self._over = label, threading.Event()
        self._first: tuple[float, int] | None = None
        self._last = (0.0, 0, 0)
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> "_Lines":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        self._thread.join()

    def __call__(self, done: int, total: int) -> None:
        self._last = (time.monotonic(), done, total)
        self._first = self._first or (self._last[:2] if done else None)

    def _watch(self) -> None:
        wait = _QUIET
        while not self._over.wait(wait) and sys.stderr is not None:
            with suppress(OSError, ValueError):  # A closed stream must not stop the work.
                sys.stderr.write(f"ppl_its: {self._label}: {self._news()}\n")
                sys.stderr.flush()
            wait = max(_BETWEEN, min(60.0, 1.5 * wait))

    def _news(self) -> str:
        (now, done, total), first = self._last, self._first
        if first is None:
            return _COMPILING
        if done == first[1]:
            return f"{done / total:.0%} done"
        left = (now - first[0]) / (done - first[1]) * (total - done)
        return f"{done / total:.0%} done, about {left:.0f} s left"
