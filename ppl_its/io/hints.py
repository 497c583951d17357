"""Columns that suggest costs, counted rows or totals. Read as plain rewards, those mislead."""

import re
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd

from ppl_its.errors import InputError
from ppl_its.io import amounts
from ppl_its.io.cells import combined
from ppl_its.io.schema import Schema
from ppl_its.io.table import Table, header_key
from ppl_its.io.text import quoted

_COST = re.compile(
    r"\b(costs?|loss(es)?|latency|errors?|regret|penalty|fail(ed|ures?)?|defects?|delay|expenses?"
    r"|churn(ed)?|downtime|(wait|waiting|response|load) time)\b"
)
_NO_COST = re.compile(
    r"\b(profit|net|sav(ed|ings?)|weight|neg|negative|negated|minus|after|less|no|not|free|avoided"
    r"|reduction|inverse|revenue|return|win|gain|reward)\b"
)
_COUNT = re.compile(
    r"n|counts?|cnt|freq|occurrences|(n|num|number of) ?(obs\w*|rows|decisions)|rows? count"
)
_TRIALS = re.compile(r"\b(impressions|imps|views|trials|exposures|visitors|attempts|sends|sent)\b")
# An ordinary log may describe its customers so. These tell only in a table that is a tally.
_IN_A_TALLY = re.compile(
    r"\b(n|num|number|count|frequency|total|times|weight|users|people|customers|sessions|visits"
    r"|shown|pulls|plays|votes|wins|size|samples|recipients|patients)\b"
)


def refuse_unsaid(
    table: Table, schema: Schema, column: dict[str, int], rewards: np.ndarray
) -> None:
    """Call this once every column with a role has been read."""
    said, unread = schema.columns, table.unused()
    if said["cost"] is None:
        is_missing = "reward" not in column and said["reward"] is None and schema.layout == "wide"
        arms = set(map(header_key, schema.arms or ()))  # air_cost is the feature of one arm.
        spare = [x for x in unread if is_missing and arms.isdisjoint(_words(table, x).split())]
        for at in [column["reward"]] if "reward" in column else spare:
            words = _words(table, at)
            if (
                _COST.search(words)
                and not _NO_COST.search(words)
                and np.isfinite(_numbers(table, at)).any()
            ):
                name, place = quoted(table.headers[at]), " in place of `reward_column`"
                advice = f"{name} looks like a cost. If lower is better, give `cost_column={name}`"
                advice += place * bool(said["reward"]) + "; if not, add `cost_column=''`"
                if "reward" in column or _COST.match(words):
                    raise table.error(advice)
                table.doubts.append(f"{advice}.")  # A shipping_cost need not be the outcome.
    if said["count"] is not None or said["trials"] is not None:
        return
    for at in unread:
        words = _words(table, at)
        if not any(x.search(words) for x in (_TRIALS, _IN_A_TALLY)) and not _COUNT.fullmatch(words):
            continue
        sizes = _numbers(table, at)
        if not (sizes > 1).any() or ((sizes % 1 > 0) | (sizes < 0)).any():
            continue
        if len(sizes) > 3 and (np.abs(np.diff(sizes)) == 1).mean() > 0.5:  # It numbers the rows.
            continue
        totals = np.abs(rewards[~np.isnan(rewards)])
        is_total = totals.max(initial=0) > 1 and not ((totals % 1).any() or (rewards > sizes).any())
        is_trials = bool(_TRIALS.search(words))
        if _COUNT.fullmatch(words) or (is_trials and is_total) or _is_tally(table, column, at):
            name = quoted(table.headers[at])
            alike = f"If a row stands for that many alike ones, give `count_column={name}`. "
            raise table.error(
                f"{name} looks like a number of decisions. {alike * (not is_trials)}If a reward is "
                f"a total out of that many, as clicks are of views, give `trials_column={name}`. "
                f"If a row is one decision, give `{'trials' if is_trials else 'count'}_column=''`"
            )


def _words(table: Table, column: int) -> str:
    return header_key(re.sub(r"(?<=[a-z])(?=[A-Z])|\W", " ", table.headers[column]))


def _numbers(table: Table, column: int) -> np.ndarray:
    """NaN unless it has only numbers. 1,500 is taken as whole, and the table keeps no trace."""
    readings = []
    for form in (replace(table.form, decimal=mark) for mark in ".,"):
        with suppress(InputError):
            readings.append(amounts.optional(Table("", table.headers, table.cells, form), column))
    return max(readings, key=np.nansum, default=np.full(len(table), np.nan))


def _is_tally(table: Table, column: dict[str, int], size: int) -> bool:
    """Whether there is one row for each arm, or for each combination of it and a few levels."""
    headed = [at for at, header in enumerate(table.headers) if header and at != size]
    codes = {
        at: pd.factorize(table.cells.iloc[:, at].astype(str), use_na_sentinel=False)[0]
        for at in headed
    }
    keys = codes[column["arm"]]
    for each in sorted(codes.values(), key=np.max):
        finer = combined(keys, each)
        # A column of ids, times or amounts would tell any rows apart, but fills no such grid.
        if (keys.max() + 1) * (each.max() + 1) <= 1.5 * (finer.max() + 1):
            keys = finer
    return bool(keys.max() + 1 == len(table))
