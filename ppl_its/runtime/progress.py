"""Telling the user how far a long job has come."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import NamedTuple, Self

from ppl_its.errors import InputError

Report = Callable[[int, int], None]
Progress = Report | bool | None
_QUIET = 4.0  # seconds before the first line
_BETWEEN = 10.0  # and at least between lines
_COMPILING = "compiling and warming up; a new size of problem takes 5 to 50 s to compile"


def reporting(progress: Progress, label: str) -> AbstractContextManager[Report]:
    """A function of (done, total): the user's own, or news on standard error, or nothing.

    With None, a terminal's main thread gets a bar. Anything else gets a line once the wait is long.
    """
    if not (progress is None or isinstance(progress, bool) or callable(progress)):
        raise InputError(
            f"progress must be True, False or a function of (done, total), not {progress!r}"
        )
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    in_main_thread = threading.current_thread() is threading.main_thread()
    if callable(progress):
        return nullcontext(progress)
    if progress is False:
        return nullcontext(lambda done, total: None)
    return _bar(label) if progress or (on_terminal and in_main_thread) else _Lines(label)


@contextmanager
def _bar(label: str) -> Iterator[Report]:
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress as Bar

    text = escape(label)
    with Bar(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(f"{text}: {_COMPILING}", total=None)

        def report(done: int, total: int) -> None:
            if done:
                bar.update(task, description=text, completed=done, total=total)

        yield report


class _Reading(NamedTuple):
    seconds: float
    done: int
    total: int


class _Lines:
    """Plain lines, for a log file or a notebook."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._first: _Reading | None = None  # in which anything was done
        self._last = _Reading(0.0, 0, 0)
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        self._thread.join()

    def __call__(self, done: int, total: int) -> None:
        self._last = _Reading(time.monotonic(), done, total)
        if self._first is None and done:
            self._first = self._last

    def _watch(self) -> None:
        wait = _QUIET
        while not self._over.wait(wait) and sys.stderr is not None:
            with suppress(OSError, ValueError):  # A closed stream must not stop the work.
                sys.stderr.write(f"ppl_its: {self._label}: {self._news()}\n")
                sys.stderr.flush()
            wait = max(_BETWEEN, min(60.0, 1.5 * wait))

    def _news(self) -> str:
        first, last = self._first, self._last
        if first is None:
            return _COMPILING
        share = f"{last.done / last.total:.0%} done"
        if last.done == first.done:
            return share
        pace = (last.seconds - first.seconds) / (last.done - first.done)
        return f"{share}, about {pace * (last.total - last.done):.0f} s left"
