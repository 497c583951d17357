"""A column of features or context: numbers, the levels of a category, or identifiers."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from ppl_its.io import amounts, cells
from ppl_its.io.schema import Schema
from ppl_its.io.table import Sheet
from ppl_its.runtime.text import quoted

MISSING = cells.NO_LEVEL
MOST_LEVELS = 100
# These may mean that a value is absent, or be North America and a customer without a plan.
WORDS = ("NA", "None", "none")
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
DATE = re.compile(
    rf"(?:\d{{4}}([-/.])\d\d?\1\d\d?|\d\d?([-/.])\d\d?\2(?:\d\d){{1,2}}|\d\d?:\d\d:\d\d"
    rf"|(?:\d\d?\.?[ -]{_MONTH}|{_MONTH} \d\d?),?[ -](?:\d\d){{1,2}})(?:[t ,.+z].*)?"
)
_NAMES_AN_ID = re.compile(r"(?i:(?:^|[\W_])(?:uu|gu)?id$|^id[\W_])|[a-z]I[Dd]$")


def are_held(
    table: Sheet, schema: Schema, name: str, columns: Sequence[int], option: str, repeats: float = 1
) -> bool:
    """Whether `columns` hold levels. A value stands in `repeats` rows for one decision."""
    if schema.settled or schema.is_category(name):
        return schema.is_category(name)
    header = table.headers[columns[0]]
    parts = [table.take(column) for column in columns]
    coded = _NAMES_AN_ID.search(header) is not None
    if not coded and all(pd.api.types.is_numeric_dtype(part) for part in parts):
        return False
    counts = _counts(table, columns)
    texts = [text.lower() for text in counts.index]
    if set(texts) <= {*cells.TRUE, *cells.FALSE, "0", "1"} or texts == ["x"]:
        return False
    dates = counts[[bool(DATE.fullmatch(text)) for text in texts]]
    numbers = counts[[bool(amounts.NUMBER.fullmatch(text)) for text in texts]]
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


def _counts(table: Sheet, columns: Sequence[int]) -> pd.Series:
    """How often each text occurs, other than those that say that a value is absent."""
    found = [cells.distinct(table, column) for column in columns]
    counts = pd.concat([pd.Series(np.bincount(codes), texts) for codes, texts in found])
    counts = counts.groupby(level=0).sum()
    return counts[[text.lower() not in cells.MISSING for text in counts.index]]


def level_of(text: str) -> str:
    return MISSING if text.lower() in cells.MISSING and text not in WORDS else text


def read(table: Sheet, columns: Sequence[int], schema: Schema) -> np.ndarray:
    """(rows, columns) of levels, as text. In a first log, each level gets one spelling."""
    values = np.stack([cells.distinct(table, at).each(level_of) for at in columns], axis=1)
    if schema.settled:  # The log's own levels decide.
        return values
    rows = np.arange(len(table)).repeat(len(columns))
    names = cells.resolve(table, values.ravel(), rows, None, schema.case)
    return names.each().reshape(values.shape)
