"""A column of features or context: numbers, the levels of a category, or identifiers."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from ppl_its.io import amounts, cells
from ppl_its.io.table import Table
from ppl_its.runtime.text import quoted

MISSING = cells.NO_LEVEL
MOST_LEVELS = 100
# These may mean that a value is absent, or be North America and a customer without a plan.
WORDS = ("NA", "None", "none")
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    rf"(?:\d{{4}}([-/.])\d\d?\1\d\d?|\d\d?([-/.])\d\d?\2(?:\d\d){{1,2}}|\d\d?:\d\d:\d\d"
    rf"|(?:\d\d?\.?[ -]{_MONTH}|{_MONTH} \d\d?),?[ -](?:\d\d){{1,2}})(?:[t ,.+z].*)?"
)
_NAMES_AN_ID = re.compile(r"(?i:(?:^|[\W_])(?:uu|gu)?id$|^id[\W_])|[a-z]I[Dd]$")


def is_category(
    table: Table, columns: Sequence[int], named: bool, option: str, repeats: float = 1.0
) -> bool:
    """Whether `columns`, which hold one thing, hold levels. The user may have `named` them so.

    `repeats` is the rows that a value stands in for one decision.
    """
    if named:
        return True
    header, parts = table.headers[columns[0]], [table.take(column) for column in columns]
    coded = _NAMES_AN_ID.search(header) is not None
    if not coded and all(pd.api.types.is_numeric_dtype(part) for part in parts):
        return False
    counts = _counts(table, columns)
    texts = [text.lower() for text in counts.index]
    if set(texts) <= {*cells.TRUE, *cells.FALSE, "0", "1"} or texts == ["x"]:
        return False
    dates, numbers = (
        counts[[bool(x.fullmatch(t)) for t in texts]] for x in (_DATE, amounts.NUMBER)
    )
    if 2 * dates.sum() > counts.sum() or any(part.dtype.kind in "mM" for part in parts):
        raise table.error(
            f"{quoted(header)} holds dates or times; give a number, such as an age in days, or a "
            f"category, such as the weekday, or leave it out of `{option}`"
        )
    # Among numbers, a stray word is a mistake, which must not turn them all into levels.
    category = 2 * numbers.sum() <= counts.sum()
    category |= all(isinstance(part.dtype, pd.CategoricalDtype) for part in parts)
    if not category and not (coded and all(cells.typed_name(x).isdigit() for x in texts)):
        return False
    cases = max(round(counts.sum() / repeats), len(counts))
    few_each = len(counts) > 20 and 2 * len(counts) > cases
    if len(counts) > MOST_LEVELS or few_each or len(counts) == cases >= 10:
        raise table.error(
            f"{quoted(header)} looks like a column of identifiers, with {len(counts):,} different "
            f"values among {cases:,}; leave it out of `{option}`, or group its values, or "
            "name it in `categories` to give each value coefficients of its own"
        )
    if not category:
        table.notes.append(
            f"{quoted(header)} is read as a number; if it holds codes, name it in `categories`."
        )
    return bool(category)


def _counts(table: Table, columns: Sequence[int]) -> pd.Series:
    """How often each text occurs, other than those that say that a value is absent."""
    found = [cells.distinct(table, column) for column in columns]
    counts = pd.concat([pd.Series(np.bincount(codes), texts) for codes, texts in found])
    counts = counts.groupby(level=0).sum()
    return counts[[text.lower() not in cells.MISSING for text in counts.index]]


def read(table: Table, column: int) -> np.ndarray:
    """Each row's level, as text."""
    codes, found = cells.distinct(table, column)
    return np.array(list(map(level_of, found)), dtype=object)[codes]


def level_of(text: str) -> str:
    return MISSING if text.lower() in cells.MISSING and text not in WORDS else text


def one_spelling(table: Table, values: np.ndarray, case: str | None) -> np.ndarray:
    """`values`, whose first axis is the table's rows, with one spelling for each level."""
    rows = np.indices(values.shape)[0].ravel()
    codes, names = cells.resolve(table, values.ravel(), rows, None, case)
    return np.array(names, dtype=object)[codes].reshape(values.shape)
