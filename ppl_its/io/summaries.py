"""Totals and remarks among a table's rows, which must not become arms or experts.

A word alone does not tell, since an arm may be named Total. Its place and its number do.
"""

import re
from collections.abc import Callable

import numpy as np

from ppl_its.io.table import Table, is_empty
from ppl_its.io.text import quoted

_WORDS = (
    r"(?:grand|sub|running)[ -]?totals?|totals?|overall|sum|summary|average|avg|mean|count|result"
    r"|(?:gesamt|teil|zwischen)?(?:summe|ergebnis)|gesamt|insgesamt|mittelwert|durchschnitt|anzahl"
    r"|sous-total|somme|moyenne|totale|totaal|totalt|suma|summa|soma|promedio|razem|итого?|всего"
    r"|合計|合计|総計|总计|小計|小计|集計|汇总|平均"
)
_TOTAL = re.compile(rf"(?<!\w)(?:{_WORDS})(?!\w)", re.IGNORECASE)
_SUBTOTAL = re.compile(r"(?<!\w)(?:grand|sub)[ -]?totals?(?!\w)", re.IGNORECASE)
# What may stand beside such a word, other than the name of what is summed.
_FILLER = re.compile(r"\b(?:of|for|all|arms?|experts?|rows?|rewards?|g[eé]n[eé]ral)\b|[\W_]")
# These are common names too, so they count only where the number or a neighbour bears them out.
_STATISTIC = re.compile(
    r"\W*(?:all(?: \w+)?|n|median|min(?:imum)?|max(?:imum)?|sd|std\w*)\W*", re.I
)
_COUNT = re.compile(r"\b(?:count|anzahl|n|rows)\b", re.IGNORECASE)
_REMARK = re.compile(r"(?:sources?|notes?|quelle|fuente|n\.?b\.?)\s*:|[*†‡©]+\s*\w+ \w", re.I)
_PROSE = re.compile(r"\S\s+\S+\s+\S|[:=]\s|^[*#(\[†‡©]|^[-=_]{3}")


def check_arms(
    table: Table,
    column: int,
    arm: np.ndarray,
    arms: list[str],
    expert: np.ndarray,
    experts: list[str],
    rewards: np.ndarray,
) -> None:
    fix = "remove the row, or list the arms with --arms"
    sure, unsure = _totals(arm, arms, expert, experts, rewards)
    remarks, lone = _remarks(table, column, arm, arms, sure | unsure)
    _report(table, arm, arms, sure | remarks, unsure | lone, "an arm", fix)


def check_experts(
    table: Table,
    expert: np.ndarray,
    experts: list[str],
    arm: np.ndarray,
    arms: list[str],
    rewards: np.ndarray,
) -> None:
    # An expert may well have one row and a reward like the others' mean, so the name must tell.
    named = _matching(_TOTAL.search, experts)[expert]
    if named.any():
        sure, unsure = _totals(expert, experts, arm, arms, rewards)
        fix = "remove the row, or rename the expert"
        _report(table, expert, experts, sure & named, unsure & named, "an expert", fix)


def _report(
    table: Table,
    codes: np.ndarray,
    names: list[str],
    sure: np.ndarray,
    unsure: np.ndarray,
    noun: str,
    fix: str,
) -> None:
    if sure.any():
        name = quoted(names[codes[sure.argmax()]])
        raise table.error(
            f"{name} looks like a remark or a total, not {noun}; {fix}", sure.argmax()
        )
    if unsure.any():
        table.doubts.append(
            f"{quoted(names[codes[unsure.argmax()]])} in row {table.row(unsure.argmax())} of "
            f"{table.name} is read as {noun}, but may be a remark or a total; {fix}."
        )


def _totals(
    codes: np.ndarray, names: list[str], other: np.ndarray, others: list[str], rewards: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The rows that are totals, and those that may be. `other` is a column to sum within."""
    label, subject = _labels(names, others)
    worded = _matching(_TOTAL.search, names)
    suspect = worded | _matching(_STATISTIC.fullmatch, names)
    rows, plain = np.bincount(codes), ~suspect[codes]
    if not plain.any():  # Nothing is left for them to sum.
        return plain, plain
    once, (head, tail) = rows[codes] == 1, _ends(~plain)
    sure, unsure = _matching(_SUBTOTAL.search, names)[codes], np.zeros(len(codes), bool)
    if not plain.all():
        counts = _matching(_COUNT.search, names)[codes]
        sums = _sums(plain, rewards, counts, (other, other), (codes, subject[codes]))
        # In a log of clicks, a 0 or a 1 equals many a sum by chance.
        telling = np.bincount(codes, sums & (rewards != 0) & (rewards != 1)) > 0
        summed = (suspect & telling & (2 * np.bincount(codes, sums) > rows))[codes]
        sure |= (label[codes] & once & tail) | (summed & (label[codes] | head | tail))
        # A name that stands only in the last of an expert's rows, for one expert after another.
        changes = other[1:] != other[:-1]
        last = np.append(changes, True) & np.append(False, ~changes)
        closing = np.bincount(codes, last) == rows
        unsure = (label & ((rows == 1) | closing))[codes] | summed | (worded[codes] & once & tail)
    # In any language: a name that stands once, at an end, beside the sum of all the rest.
    if once.sum() <= 2 and np.count_nonzero(np.nan_to_num(rewards)) > 3:
        whole = np.isclose(2 * rewards[[0, -1]], np.nansum(rewards), rtol=1e-6, atol=0)
        unsure[[0, -1]] |= once[[0, -1]] & whole & (rewards[[0, -1]] != 0)
    return sure, unsure


def _labels(names: list[str], others: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """The names that label a total, as "a Total" does, and for each name the one that it sums."""
    known = {_FILLER.sub("", name.casefold()): at for at, name in enumerate(names)}
    stems = {"", *known, *(_FILLER.sub("", name.casefold()) for name in others)}
    label, subject = np.zeros(len(names), bool), np.arange(len(names))
    for at in np.flatnonzero(_matching(_TOTAL.search, names)):
        stem = _FILLER.sub("", _TOTAL.sub("", names[at].casefold()))
        label[at], subject[at] = stem in stems, known.get(stem, at)
    return label, subject


def _sums(
    plain: np.ndarray,
    rewards: np.ndarray,
    counts: np.ndarray,
    *groupings: tuple[np.ndarray, np.ndarray],
) -> np.ndarray:
    """Which rows hold the sum or mean of several `plain` rows. `counts` may hold their number.

    Those may be all of them, the block just above or below, or a part of one of the `groupings`.
    A grouping gives the part that each row is in, and the part that each row might sum.
    """
    counted = plain & ~np.isnan(rewards)
    starts = np.diff(plain, prepend=False) & plain
    block = np.cumsum(starts)  # A row that is not plain shares the number of the block above it.
    whole = np.zeros(len(plain), np.int64)
    result = np.zeros(len(plain), bool)
    for part, own in ((whole, whole), (block, block), (block, block + 1), *groupings):
        count = np.bincount(part, counted, own.max() + 1)[own]
        total = np.bincount(part, np.where(counted, rewards, 0), own.max() + 1)[own]
        mean = total / np.maximum(count, 1)
        # Sums and means are often written rounded.
        rounded = np.isclose(rewards, total, 1e-3, 0) | np.isclose(rewards, mean, 5e-3, 0)
        result |= (count > 1) & (rounded | (counts & (rewards == count)))
    return result


def _remarks(
    table: Table, column: int, arm: np.ndarray, arms: list[str], totals: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The rows that are remarks, and those that may be."""
    once = np.bincount(arm)[arm] == 1
    beside = [at for at, header in enumerate(table.headers) if header and at != column]
    bare = once.copy()  # A name that stands once, and alone in its row.
    for at in beside:
        bare[bare] = is_empty(table.cells.iloc[:, at][bare])
    marked = once & _matching(_REMARK.match, arms)[arm]
    sure, lone = np.zeros(len(arm), bool), np.zeros(len(arm), bool)
    if table.short is not None and not table.short.all():
        sure = ~np.isin(arm, arm[~table.short])
    if (usual := ~(bare | marked)).any():
        prose = _matching(_PROSE.search, arms)[arm]
        head, tail = _ends(~usual | totals)
        if not prose[usual].any():  # Or else the arms are themselves sentences, as headlines are.
            sure |= marked | (bare & prose & (head | tail) & bool(beside))
            lone = bare & prose
        # A long word, such as Confidential, below shorter names.
        length = np.array([len(name) for name in arms])[arm]
        lone |= bare & tail & bool(beside) & (length > max(2 * length[usual].max(), 7))
    return sure, lone


def _matching(match: Callable[[str], object], names: list[str]) -> np.ndarray:
    return np.array([match(name) is not None for name in names])


def _ends(flagged: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The unbroken runs of `flagged` rows at the top and at the bottom."""
    return np.logical_and.accumulate(flagged), np.logical_and.accumulate(flagged[::-1])[::-1]
