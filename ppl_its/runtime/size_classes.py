"""Rounding sizes up, since a program is compiled for one shape."""

from typing import Any

import numpy as np


def size_class(count: int, *, per_doubling: int = 4) -> int:
    """The next of 4, 8, 12, 16, 20, 24, 28, 32, 40, 48, ..., or of a coarser such series."""
    step = max(4, (1 << (count - 1).bit_length()) // (2 * per_doubling))
    return max(4, -(-count // step) * step)


def widened(array: Any, *sizes: int | None, mode: Any = "constant") -> Any:
    """`array` with its first axes padded at their ends to `sizes`; None leaves one as it is."""
    pairs = zip(sizes, array.shape, strict=False)
    pads = [(0, 0 if size is None else size - have) for size, have in pairs]
    return np.pad(array, pads + [(0, 0)] * (array.ndim - len(pads)), mode)
