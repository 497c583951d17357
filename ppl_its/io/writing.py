"""Tables out: users' text stays text in a spreadsheet."""

import numbers
import os
import re

import pandas as pd

from ppl_its.runtime.files import atomic
from ppl_its.runtime.text import printable

# Where the list separator is a semicolon, a spreadsheet starts new cells inside ours.
_FORMULA = re.compile(r'^(?=[\t\r])|(?:^|(?<=[;\t\r\n]))(?=[\s"]*[=+\-@＝＋－＠])')
# What a terminal would obey if the file were printed. Tabs and line ends are ordinary in a cell.
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def write_csv(frame: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write `frame` whole or not at all. Text that would start a formula gets an apostrophe.

    Control codes are spelled out. The index is written unless it is an unnamed 0, 1, 2, ....
    """
    safe = frame.copy(deep=False)
    for position, dtype in enumerate(frame.dtypes):
        if dtype.kind not in "biufM":
            safe.isetitem(position, frame.iloc[:, position].astype(object).map(_inert))
    safe.index = _inert_labels(frame.index)
    safe.columns = _inert_labels(frame.columns)
    numbered = frame.index.names == [None] and frame.index.equals(pd.RangeIndex(len(frame)))
    with atomic(path) as temporary:
        # With this line end the writer quotes a lone carriage return too.
        safe.to_csv(temporary, index=not numbered, lineterminator="\r\n", errors="backslashreplace")


def _inert(value: object) -> object:
    if isinstance(value, numbers.Number) or (pd.api.types.is_scalar(value) and pd.isna(value)):
        return value
    return _FORMULA.sub("'", _CONTROL.sub(lambda match: printable(match[0]), str(value)))


def _inert_labels(labels: pd.Index) -> pd.Index:
    names = list(map(_inert, labels.names))
    if len(labels):  # Mapping an empty MultiIndex would flatten it.
        labels = labels.map(lambda x: tuple(map(_inert, x)) if isinstance(x, tuple) else _inert(x))
    return labels.set_names(names)
