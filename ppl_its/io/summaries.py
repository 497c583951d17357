"""Totals and remarks among a table's rows, which must not become arms or experts.

A word alone does not tell, since an arm may be named Total. Its place and its number do.
"""

import re
from collections.abc import Callable

import numpy as np

from ppl_its.io.cells import MISSING, Names
from ppl_its.io.table import Codes, Flags, Numbers, Sheet, is_empty
from ppl_its.runtime.text import quoted

_TOTAL = re.compile(
    r"\b(?:(?:grand|sub|running)?[ -]?totals?|overall|sum|summary|average|avg|mean|count|result"
    r"|(?:gesamt|teil|zwischen)?(?:summe|ergebnis)|gesamt|insgesamt|mittelwert|durchschnitt|anzahl"
    r"|sous-total|somme|moyenne|totale|totaal|totalt|suma|summa|soma|promedio|razem|итого?|всего"
    r"|合計|合计|総計|总计|小計|小计|集計|汇总|平均)\b"
)
_SUBTOTAL = re.compile(r"\b(?:grand|sub)[ -]?totals?\b")
# What may stand beside such a word, other than the name of what is summed.
_FILLER = re.compile(r"\b(?:of|for|all|arms?|experts?|rows?|rewards?|g[eé]n[eé]ral)\b|[\W_]")
# These are common names too, so they count only where the number bears them out.
_STATISTIC = re.compile(r"\W*(?:all(?: \w+)?|n|median|min(?:imum)?|max(?:imum)?|sd|std\w*)\W*")
_REMARK = re.compile(r"(?:sources?|notes?|quelle|fuente|n\.?b\.?)\s*:|[*†‡©]+\s*\w+ \w")
_PROSE = re.compile(r"\S\s+\S+\s+\S|[:=]\s|^[*#(\[†‡©]|^[-=_]{3}")
_PEOPLE = ("NA", "Na", "Nan", "None", "none")  # These may be initials, names or labels.


def check_arms(table: Sheet, arms: Names, experts: Names, rewards: Numbers) -> None:
    sure, unsure = _totals(arms, experts, rewards)
    once = np.bincount(arms.codes)[arms.codes] == 1
    # In any language: a name that stands once, at an end, beside the sum of all the rest.
    if once.sum() <= 2 and np.count_nonzero(np.nan_to_num(rewards)) > 3:
        whole = np.isclose(2 * rewards[[0, -1]], np.nansum(rewards), rtol=1e-6, atol=0)
        unsure[[0, -1]] |= once[[0, -1]] & whole & (rewards[[0, -1]] != 0)
    beside = [at for at, header in enumerate(table.headers) if header and at != table.roles["arm"]]
    alone = once & bool(beside)
    for at in beside:
        alone[alone] = is_empty(table.cells[at][alone])
    remark = once & _matching(_REMARK.match, arms)
    prose = _matching(_PROSE.search, arms)
    usual = ~(alone | remark)
    if usual.any() and not prose[usual].any():  # Or else the arms are sentences, as headlines are.
        head, tail = _ends(~usual | sure | unsure)
        sure |= remark | (alone & prose & (head | tail))
        unsure |= alone & (prose | tail)
    if table.short is not None and not table.short.all():
        sure |= ~np.isin(arms.codes, arms.codes[~table.short])
    _report(table, arms, sure, unsure, "an arm", "list the arms with `arms`")


def check_experts(table: Sheet, experts: Names, arms: Names, rewards: Numbers) -> None:
    # An expert may well have one row and a reward like the others' mean, so the name must tell.
    if (named := _matching(_TOTAL.search, experts)).any():
        sure, unsure = _totals(experts, arms, rewards)
        _report(table, experts, sure & named, unsure & named, "an expert", "rename the expert")
    for at, name in enumerate(experts.names):  # Unknown experts must not pass for one person.
        if name.lower() in MISSING:
            row = np.argmax(experts.codes == at)
            fix = "fill it in or remove the row"
            if name not in _PEOPLE:
                raise table.error(f"the expert is {quoted(name)}, which is no name; {fix}", row)
            table.doubts.append(
                f"{quoted(name)} is read as one expert's name (first row {table.row(row)}). If it "
                f"means that the expert is unknown, {fix}."
            )


def _report(table: Sheet, column: Names, sure: Flags, unsure: Flags, noun: str, fix: str) -> None:
    rows = sure if sure.any() else unsure
    if rows.any():
        name = quoted(column.at(rows.argmax()))
        kind = f"a remark or a total, not {noun}"
        table.suspect(name, kind, f"remove the row, or {fix}", rows, is_sure=bool(sure.any()))


def _totals(column: Names, other: Names, rewards: Numbers) -> tuple[Flags, Flags]:
    """The rows that are totals, and those that may be. `other` is a column to sum within."""
    codes = column.codes
    worded = _matching(_TOTAL.search, column)
    suspect = worded | _matching(_STATISTIC.fullmatch, column)
    if suspect.all() or not suspect.any():
        return np.zeros(len(codes), bool), np.zeros(len(codes), bool)
    # A label says no more than what it sums, as "Total (a)" does: an arm's rows, or all of them.
    stems = {_FILLER.sub("", name.casefold()): -1 for name in ("", *other.names)}
    stems |= {_FILLER.sub("", name.casefold()): at for at, name in enumerate(column.names)}
    rest = (_FILLER.sub("", _TOTAL.sub("", name.casefold())) for name in column.names)
    subject = np.array([stems.get(stem, -2) for stem in rest])[codes]
    label = worded & (subject > -2)
    rows = np.bincount(codes)[codes]
    head, tail = _ends(suspect)
    by_arm = codes, np.where(subject < 0, codes, subject)
    sums = _sums(~suspect, rewards, (other.codes, other.codes), by_arm)
    # In a log of clicks, a 0 or a 1 equals many a sum by chance.
    telling = np.bincount(codes, sums & (rewards != 0) & (rewards != 1))[codes] > 0
    summed = suspect & telling & (2 * np.bincount(codes, sums)[codes] > rows)
    last = (rows == 1) & tail
    sure = _matching(_SUBTOTAL.search, column) | (label & last) | (summed & (label | head | tail))
    closing = np.bincount(codes, np.diff(other.codes, append=-1) != 0)[codes] == rows
    return sure, (label & ((rows == 1) | closing)) | summed | (worded & last)


def _sums(plain: Flags, rewards: Numbers, *groupings: tuple[Codes, Codes]) -> Flags:
    """Which rows hold the sum, mean or number of several `plain` rows.

    Those may be all of them, the block just above or below, or a part of one of the `groupings`.
    A grouping gives the part that each row is in, and the part that each row might sum.
    """
    counted = plain & ~np.isnan(rewards)
    result = np.zeros(len(plain), bool)
    block = np.cumsum(np.diff(plain, prepend=False) & plain)  # Others share the one above them.
    for part, own in ((0 * block,) * 2, (block, block), (block, block + 1), *groupings):
        count = np.bincount(part, counted, own.max() + 1)[own]
        total = np.bincount(part, np.where(counted, rewards, 0), own.max() + 1)[own]
        mean = total / np.maximum(count, 1)  # Sums and means are often written rounded.
        rounded = np.isclose(rewards, total, 1e-3, 0) | np.isclose(rewards, mean, 5e-3, 0)
        result |= (count > 1) & (rounded | (rewards == count))
    return result


def _matching(match: Callable[[str], object], column: Names) -> Flags:
    return column.where(lambda name: match(name.casefold()))


def _ends(flagged: Flags) -> tuple[Flags, Flags]:
    """The unbroken runs of `flagged` rows at the top and at the bottom."""
    return np.logical_and.accumulate(flagged), np.logical_and.accumulate(flagged[::-1])[::-1]
