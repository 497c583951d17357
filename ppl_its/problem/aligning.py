"""A pandas object is read by its labels, and anything else by position."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from ppl_its.errors import InputError


def aligned(value: Any, name: str, *axes: Sequence[Any] | None) -> Any:
    """`value` with each axis in the order of the names given for it; None gives no order."""
    if not isinstance(value, pd.Series | pd.DataFrame):
        return value
    for axis, (index, names) in enumerate(zip(value.axes, axes, strict=False)):
        if (order := order_of(index, names, name)) is not None:
            value = value.take(order, axis=axis)
    return value


def order_of(index: pd.Index | None, names: Sequence[Any] | None, name: str) -> list[int] | None:
    """Where each of `names` is in `index`. None if the index is mere numbering, or has none."""
    if index is None or names is None or isinstance(index, pd.RangeIndex):
        return None
    # The names of a log that was read from a file are text, even where they are numbers.
    places, wanted = {str(label): at for at, label in enumerate(index)}, list(map(str, names))
    missing = [label for label in wanted if label not in places]
    if len(missing) == len(wanted):
        return None
    if missing or len(index) != len(wanted):
        fault = f"lack {missing[0]!r}" if missing else f"number {len(index)}, not {len(wanted)}"
        raise InputError(
            f"{name} is read by its labels, which {fault}; give each name once, "
            "or pass .to_numpy() to go by position"
        )
    return [places[label] for label in wanted]
