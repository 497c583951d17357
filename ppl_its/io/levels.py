"""A column of features or context: numbers, the levels of a category, or identifiers."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from ppl_its.io import cells
from ppl_its.io.table import Table
from ppl_its.io.text import quoted

MISSING = "(missing)"
MOST_LEVELS = 100
# These may mean that a value is absent, or be North America and a customer without a plan.
WORDS = ("NA", "None", "none")
_NUMBER = re.compile(r"[+\-−$€£¥₹\s]*(?:[.,]?\d[\d.,'’\s]*(?:e[+-]?\d+)?|inf(?:inity)?)[$€£¥₹%\s]*")
_NAMES_AN_ID = re.compile(r"(?i:(?:^|[\W_])(?:uu|gu)?id$|^id[\W_])|[a-z]I[Dd]$")


def is_category(
    table: Table, columns: Sequence[int], named: bool, flag: str, repeats: float = 1.0
) -> bool:
    """Whether `columns`, which hold one thing, hold levels. The user may have `named` them so.

    `repeats` is the rows that a value stands in for one decision.
    """
    if named:
        return True
    header, parts = table.headers[columns[0]], [table.take(column) for column in columns]
    if any(part.dtype.kind in "mM" for part in parts):
        raise table.error(
            f"{quoted(header)} holds dates or times; give a number, such as an age in days, or a "
            f"category, such as the weekday, or leave it out of {flag}"
        )
    coded = _NAMES_AN_ID.search(header) is not None
    if not coded and all(pd.api.types.is_numeric_dtype(part) for part in parts):
        return False
    counts = _counts(table, columns)
    texts = [text.lower() for text in counts.index]
    if set(texts) <= {*cells.TRUE, *cells.FALSE, "0", "1"} or texts == ["x"]:
        return False
    numbers = counts[[_NUMBER.fullmatch(text) is not None for text in texts]]
    # Among numbers, a stray word is a mistake, which must not turn them all into levels.
    category = 2 * numbers.sum() <= counts.sum()
    category |= all(isinstance(part.dtype, pd.CategoricalDtype) for part in parts)
    if not category and not (coded and all(text.isdigit() for text in texts)):
        return False
    cases = max(round(counts.sum() / repeats), len(counts))
    few_each = len(counts) > 20 and 2 * len(counts) > cases
    if len(counts) > MOST_LEVELS or few_each or len(counts) == cases >= 10:
        raise table.error(
            f"{quoted(header)} looks like a column of identifiers, with {len(counts):,} different "
            f"values among {cases:,}; leave it out of {flag}, or group its values, or "
            "name it in --categories to give each value coefficients of its own"
        )
    if not category:
        table.notes.append(
            f"{quoted(header)} is read as a number; if it holds codes, name it in --categories."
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


def one_spelling(
    table: Table, values: np.ndarray, rows: np.ndarray, case: str | None
) -> np.ndarray:
    """`values`, which stand in `rows`, under the rule for names that differ only in case."""
    codes, found = pd.factorize(values.ravel())
    places = rows.ravel()[cells.first_rows(codes)]
    positions, names = cells.resolve(table, found.tolist(), places, None, case)
    return np.array(names, dtype=object)[positions[codes]].reshape(values.shape)
