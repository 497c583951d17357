"""Rows that are no decisions: blanks, further headers, repeated records, and no answer."""

import re

import numpy as np
import pandas as pd

from ppl_its.errors import InputError
from ppl_its.io import amounts, cells, levels
from ppl_its.io.schema import Schema
from ppl_its.io.table import HEAD, Flags, Numbers, Sheet, holds_text, is_empty
from ppl_its.problem.names import as_name
from ppl_its.runtime.text import counted, printable, quoted

_MOST_HEADERS = 3  # below the first
RECORD_ID = re.compile(
    r"((annotation|answer|assignment|decision|event|impression|judge?ment|order|record|request"
    r"|response|row|submission|transaction|vote) ?)?(uu|gu)?id"
)
# A date with its seconds, or the same as a Unix time with a fraction.
_INSTANT = re.compile(r".{6,20}[t ]\d\d?:\d\d:(?!00\b)\d\d.{0,20}|1\d{9}\.\d+")
_NUMBER_CODE = re.compile(r"-1|-?[789]|-?(9+[6-9]|66+|77+|88+)(\.9+)?")
_WORD_CODE = re.compile(
    r"\W*(refused|no (answer|response)|not answered|unanswered|prefer not to \w+|don.?t know"
    r"|abstain(ed)?|missing|skipped)\W*|-+|\.|\?"
)
_LIST = re.compile(r"""(?:\{["']\w+["']: ?)?(\[(?:["'].*["']|\d*)\])\}?""")
_LIST_ARMS = "list the arms with `arms`: with it if it is an arm, and without it to skip its rows"


def skip_blank_rows(table: Sheet) -> None:
    """Those that are empty, and the headers left by joining files end to end."""
    named = table.unused()
    for noun, least in (("empty row", 1), ("repeated header", 2)):
        rows = np.full(len(table), len(named) >= least)
        for at in named:  # Each column is looked at only where no earlier one has ruled it out.
            left = table.cells[at][rows]
            rows[rows] = is_empty(left) if least == 1 else holds_text(left, table.headers[at])
        if rows.all():  # Formulas that were never computed look like empty rows.
            errors = (fault for fault in table.faults.values() if isinstance(fault, InputError))
            raise next(errors, table.error("there are no rows below the header"))
        table.skip(rows, noun)
    if table.short is not None and table.short.any():
        table.notes.append(
            f"Cells are missing at the end of {counted(table.short.sum(), 'row')} in {table.name} "
            f"(first row {table.row(table.short.argmax())}); they are read as empty."
        )


def skip_further_headers(table: Sheet, schema: Schema) -> None:
    """Questions or units below the header: text above numbers or dates, which never recurs."""
    head = table.cells.iloc[:HEAD].drop(columns=list(table.packed))
    if any(_is_value(_text(cell)) for cell in head.iloc[0]):
        return
    texts = head.astype(object).map(_text).astype(object)
    is_filled = ~texts.isin([*cells.MISSING, *map(str.lower, schema.missing)])
    is_value = texts.map(_is_value)
    top = min(_MOST_HEADERS, len(head) - 1, is_value.any(axis=1).cummax().eq(False).sum())
    values = is_value.iloc[top:].sum()
    holds_values = (values >= 3) & (values == is_filled.iloc[top:].sum())
    for at in reversed(range(top)):
        clashes = (is_filled.iloc[at] & holds_values).sum()
        row = set(texts.iloc[at])  # So Qualtrics and SurveyMonkey mark such rows.
        is_marked = any(x.startswith('{"importid"') for x in row) or {"", "response"} <= row
        in_doubt = clashes == 1 and not is_marked
        same = texts.iloc[top:].eq(texts.iloc[at]) & is_filled.iloc[at]
        recurs = same.any() & (in_doubt | ~same.all())  # A file's name may stand in every row.
        if (clashes or is_marked) and not recurs.any():
            why = ", with text above numbers or dates" if in_doubt else ""
            table.skip(np.arange(len(table)) <= at, "further header row", why, in_doubt=in_doubt)
            return


def _text(cell: object) -> str:
    return "" if pd.isna(cell) is True else printable(as_name(cell)).lower()


def _is_value(text: str) -> bool:
    return bool(amounts.NUMBER.fullmatch(text) or levels.DATE.fullmatch(text))


def skip_repeats(table: Sheet, schema: Schema) -> None:
    """Rows that repeat another whole, where an id or a time to the second tells records apart."""
    named = [at for at, header in enumerate(table.headers) if header and at not in table.packed]
    if schema.repeats == "drop":
        table.skip(_repeats(table, named), "repeated record")
    if schema.repeats or schema.settled:
        return
    people = table.positions(schema.columns["expert"] or "expert", *schema.tasks)
    marks = [at for at in named if at not in people and _marks_records(table, at)]
    if marks:
        again = _repeats(table, [at for at in named if at in marks or at in people])
        # Where two different rows share their marks, two equal ones may be two decisions too.
        if again.any() and (again == _repeats(table, named)).all():
            why = (
                f", which equal an earlier row even in {table.title(marks[0])}; to say what they "
                "are, give `repeats='drop'` or `repeats='keep'`"
            )
            table.skip(again, "repeated record", why, in_doubt=True)


def _marks_records(table: Sheet, column: int) -> bool:
    values = table.cells[column]
    if RECORD_ID.fullmatch(table.words(column)):
        return not is_empty(values).any()
    return any(map(_INSTANT.fullmatch, map(_text, values.iloc[:10]))) and not is_empty(values).any()


def _repeats(table: Sheet, columns: list[int]) -> Flags:
    return pd.Index(cells.equal_rows(*(table.cells[at] for at in columns))).duplicated()


def is_declared(table: Sheet, column: int, schema: Schema) -> Flags:
    """The cells that hold one of the user's codes for no answer, other than the name of an arm."""

    def key(text: str) -> str:
        return cells.typed_name(text.casefold().translate(str.maketrans("−,’", "-.'")))

    is_arm = column == table.roles.get("arm")
    codes = set(map(key, schema.missing)) - set(map(key, (schema.arms or ()) if is_arm else [""]))
    if not codes:
        return np.zeros(len(table), bool)
    return cells.distinct(table, column).where(lambda text: key(text) in codes)


def unwrap_lists(table: Sheet, schema: Schema) -> None:
    """A list of one arm, as labelling tools write it, is that arm. An empty list is no choice."""

    def unwrapped(cell: object) -> object:
        inner = next(iter(cell.values())) if isinstance(cell, dict) and len(cell) == 1 else cell
        if isinstance(cell, str) and cell not in (schema.arms or ()) and _LIST.fullmatch(cell):
            inner = cells.entries(_LIST.sub(r"\1", cell), "|")
        if isinstance(inner, list | np.ndarray) and len(inner) < 2:
            return next(iter(inner), None)
        return cell

    found = table.take(table.roles["arm"])
    is_mixed = pd.api.types.infer_dtype(found).startswith("mixed")
    if is_mixed or any(isinstance(x, str) and _LIST.fullmatch(x) for x in found.unique()):
        table.fill(table.roles["arm"], found.astype(object).map(unwrapped), True)


def skip_unanswered(table: Sheet, schema: Schema, rewards: Numbers, rivalled: Flags) -> Flags:
    """Drop the rows without an arm, and flag the others. A `rivalled` row is one of several."""
    arms = cells.distinct(table, table.roles["arm"])
    kept = np.ones(len(table), bool)
    recorded = ~np.isnan(rewards)
    # Where most trials have a reward, a name that never has one is no arm.
    others = recorded[~arms.where(lambda x: x.lower() in cells.MISSING and x != schema.none)]
    for at, text in enumerate(arms.names):
        if text.lower() not in cells.MISSING or text == schema.none:
            continue
        rows = arms.codes == at
        name = quoted(text)
        is_paid = (recorded & (rewards != 0))[rows].any()
        if rivalled[rows].any() or text.casefold() in map(str.casefold, schema.arms or ()):
            continue
        if not text and is_paid:
            cause = f"{table.title(table.roles['arm'])} is empty beside a reward"
            fix = "fill it in, or give `missing=''` to skip such rows"
            raise table.error(f"{cause}; {fix}", np.argmax(rows & recorded & (rewards != 0)))
        if text and schema.arms is None:
            if is_paid:
                table.notes.append(f"{name} has rewards, so is an arm; to be sure, {_LIST_ARMS}.")
                continue
            if text.lower() == "none":  # The usual name for opting out.
                doubt = f"{name} is read as an arm, but may mark a missed trial; {_LIST_ARMS}."
                table.doubts.append(doubt)
                continue
            if recorded[rows].any() or 2 * others.sum() <= len(others):
                cause = f"{name} may be an arm or a missed trial; {_LIST_ARMS}"
                raise table.error(cause, rows[kept].argmax())
        noun = "missed trial" if text else "row"
        why = f" whose arm is {name}, which `arms` does not list" if text else " with no choice"
        table.skip(rows[kept], noun, why, in_doubt=is_paid)
        kept &= ~rows
    return kept


def check_arms(table: Sheet, schema: Schema, arms: cells.Names, rewards: Numbers) -> None:
    """Lists and codes for no answer must not become arms. What is paid is more likely real."""
    paid = set(arms.each()[np.nan_to_num(rewards) != 0])
    known = set(arms.names)
    for name in arms.names:
        mark = re.search("[|;,]", name)
        parts = set(map(as_name, cells.entries(name, mark[0]))) if mark else set()
        is_tight = re.search(r"\D[|;,]\S", name)  # as a program joins names, and not as prose does
        is_joined = len(parts) > 1 and (parts <= known or (is_tight and parts & known))
        if _LIST.fullmatch(name) or (is_joined and name not in paid):
            raise table.error(
                f"{quoted(name)} lists several arms; give each a row, or skip such rows with "
                "`missing`, or if it is one arm, list the arms with `arms`",
                arms.where(name.__eq__).argmax(),
            )
    for name, is_plain in _odd_arms(arms, bool(schema.tasks)).items():
        is_real = name == schema.none or (name in paid and len(name.lstrip("-")) < 2)
        if not (is_real or "" in schema.missing):
            is_plain &= name not in paid or name[0] == "-"
            about_code(table, "arm", name, arms.where(name.__eq__), is_plain)


def _odd_arms(arms: cells.Names, are_labels: bool) -> dict[str, bool]:
    """As `odd_numbers`, for names."""
    numbers = [name for name in arms.names if re.fullmatch(r"0|-?[1-9]\d{0,8}", name)]
    if len(numbers) < len(arms.names):
        odd = [name for name in arms.names if _WORD_CODE.fullmatch(name.lower())]
        if all(name[0] == "-" and _NUMBER_CODE.fullmatch(name) for name in numbers):
            odd += numbers
        return dict.fromkeys(odd, True)
    values = np.array(numbers, float)[arms.codes]
    found = odd_numbers(values)
    if values.min() == -1 and {"0", "1"} <= {*numbers}:  # So labelling functions abstain.
        found["-1"] = are_labels and bool((values == -1).mean() > 0.5)
    return found


def odd_numbers(values: Numbers) -> dict[str, bool]:
    """The numbers such as -99 that stand apart from the rest, and whether each is plainly a code.

    The rest must show where real values lie: they fill a scale such as 1 to 7, or they are many.
    """
    found, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    suspects = {x for x in (*found[:8], *found[-8:]) if _NUMBER_CODE.fullmatch(as_name(x))}
    rest = np.setdiff1d(found, list(suspects))
    odd = {}
    for code in sorted(suspects, key=abs) if len(rest) > 1 else ():
        gap = max(rest.min() - code, code - rest.max())
        is_scale = (rest % 1 == 0).all() and 2 * len(rest) > np.ptp(rest) + 1
        is_far = gap > 3 * np.ptp(rest) and counts.sum() >= 10
        is_foreign = code < -1 and rest.min() >= 0
        times = (values == code).sum()
        # The thin tail of a count leaves gaps too, but seldom lands so often just beyond one.
        stands_apart = len(rest) > 3 and times * np.log(max(gap, 1)) > np.log(50)
        if gap <= 1:
            rest = np.append(rest, code)
        elif abs(code) > 9 and (is_scale or len(rest) >= 10) and (is_far or is_foreign):
            odd[as_name(code)] = True
        elif is_scale and times >= 3 and (is_foreign or is_far or stands_apart):
            odd[as_name(code)] = bool(is_foreign)
    return odd


def about_code(table: Sheet, role: str, code: str, rows: Flags, is_plain: bool) -> None:
    where = f"{quoted(code)} under {table.title(table.roles[role])}"
    fix = "if it is one, name it in `missing`; if there are no such codes, give `missing=''`"
    table.suspect(where, "a code for no answer", fix, rows, is_sure=is_plain)
