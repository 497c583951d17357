"""Rounding sizes up, since a program is compiled for one shape."""

import itertools
import math
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike


def size_class(count: int, *, per_doubling: int = 4) -> int:
    """The next of 4, 8, 12, 16, 20, 24, 28, 32, 40, 48, ..., or of a coarser such series."""
    next_power_of_two = 2 ** (count - 1).bit_length()
    step = max(4, next_power_of_two // (2 * per_doubling))
    return max(4, math.ceil(count / step) * step)


def widened(
    array: ArrayLike, *sizes: int | None, mode: Literal["constant", "edge"] = "constant"
) -> Any:
    """`array` with its first axes padded at their ends to `sizes`; None leaves one as it is."""
    shape = np.shape(array)
    pairs = itertools.zip_longest(sizes[: len(shape)], shape)
    pads = [(0, 0 if size is None else size - have) for size, have in pairs]
    return np.pad(array, pads, mode)
