"""Using every core of this machine, one thread for each."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from threadpoolctl import threadpool_limits

from ppl_its.runtime.compiling import float64

Item = TypeVar("Item")
T = TypeVar("T")


class _SerialBlas:
    """Holds BLAS to one thread until the last of its users has left.

    BLAS's own threads spin while they wait, and so slow ours fourfold at d = 50.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._users = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._limits = threadpool_limits(1, "blas")
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._limits.restore_original_limits()


_serial_blas = _SerialBlas()


def num_cores() -> int:
    if hasattr(os, "sched_getaffinity"):  # A container may be allowed only some of them.
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def in_threads(
    function: Callable[[Item], T],
    items: Iterable[Item],
    threads: int | None = None,
    *,
    on_exit: Callable[[], None] = lambda: None,
) -> Iterator[T]:
    """`map`, on every core. Compiled programs release the GIL, so threads are enough.

    `on_exit` runs before the threads are waited for, so that it can tell long jobs to stop.
    """
    pool = ThreadPoolExecutor(threads or num_cores())
    with _serial_blas:
        try:
            yield from pool.map(float64(function), items)
        finally:
            on_exit()
            pool.shutdown(cancel_futures=True)
