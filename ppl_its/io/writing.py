"""Tables out: users' text stays text in a spreadsheet."""

import numbers
import os
import re
from typing import Any

import pandas as pd

from ppl_its.runtime.files import atomic

# Where the list separator is a semicolon, a spreadsheet starts new cells inside ours.
_FORMULA = re.compile(r'^(?=[\t\r])|(?:^|(?<=[;\t\r\n]))(?=[\s"]*[=+\-@＝＋－＠])')


def write_csv(frame: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write `frame` whole or not at all. Text that would start a formula gets an apostrophe.

    The index is written unless it is an unnamed 0, 1, 2, ....
    """
    safe = frame.copy(deep=False)
    for position, dtype in enumerate(frame.dtypes):
        if dtype.kind not in "biufM":
            safe.isetitem(position, frame.iloc[:, position].astype(object).map(_inert))
    for axis in ("index", "columns"):
        labels = getattr(frame, axis)
        # Mapping an empty MultiIndex would flatten it.
        escaped = labels.map(_inert_label) if len(labels) else labels
        setattr(safe, axis, escaped.set_names([_inert(name) for name in labels.names]))
    numbered = frame.index.names == [None] and frame.index.equals(pd.RangeIndex(len(frame)))
    with atomic(path) as temporary:
        # With this line end the writer quotes a lone carriage return too.
        safe.to_csv(temporary, index=not numbered, lineterminator="\r\n", errors="backslashreplace")


def _inert(value: Any) -> Any:
    if isinstance(value, numbers.Number) or (pd.api.types.is_scalar(value) and pd.isna(value)):
        return value
    return _FORMULA.sub("'", str(value))


def _inert_label(label: Any) -> Any:
    return tuple(map(_inert, label)) if isinstance(label, tuple) else _inert(label)
