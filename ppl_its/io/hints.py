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
from ppl_its.runtime.text import quoted

_COST = re.compile(
    r"\b(costs?|loss(es)?|latency|errors?|regret|penalty|fail(ed|ures?)?|defects?|delay|expenses?"
    r"|churn(ed)?|downtime|(wait|waiting|response|load) time)\b"
)
_NO_COST = re.compile(
    r"\b(profit|net|sav(ed|ings?)|weight|neg|negative|negated|minus|after|less|no|not|free|avoided"
    r"|reduction|inverse|revenue|return|win|gain|reward)\b"
)
_COUNT = re.compile(r"n|(row )?counts?|cnt|freq|occurrences|votes|times|(n|num) ?(obs|rows)")
_TRIALS = re.compile(r"\b(impressions|imps|views|trials|exposures|visitors|attempts|sends|sent)\b")
# An ordinary log may describe its customers so. These tell only in a table that is a tally.
_IN_A_TALLY = re.compile(
    r"\b(n|num|number|count|frequency|total|weight|users|people|customers|sessions|visits"
    r"|shown|pulls|plays|wins|size|samples|recipients|patients)\b"
)


def about_costs(table: Table, schema: Schema, reward: int | None) -> None:
    """Call this, and the next, once every column with a role has been read."""
    is_missing = schema.columns["reward"] is None and schema.layout == "wide"
    arms = set(map(header_key, schema.arms or ()))  # air_cost is the feature of one arm.
    spare = (x for x in table.unused() if is_missing and arms.isdisjoint(_words(table, x).split()))
    for at in spare if reward is None else [reward]:
        words, name = _words(table, at), quoted(table.headers[at])
        is_cost = _COST.search(words) and not _NO_COST.search(words)
        if is_cost and np.isfinite(_numbers(table, at)).any():
            advice = f"{name} looks like a cost. If lower is better, give `cost_column={name}` and "
            advice += "no `reward_column`; if not, add `cost_column=''`"
            if reward is not None or _COST.match(words):
                raise table.error(advice)
            table.doubts.append(f"{advice}.")  # A shipping_cost need not be the outcome.


def about_counts(table: Table, arm: int, rewards: np.ndarray) -> None:
    for at in table.unused():
        words, name = _words(table, at), quoted(table.headers[at])
        is_count, is_trials = _COUNT.fullmatch(words), _TRIALS.search(words)
        if not (is_count or is_trials or _IN_A_TALLY.search(words)):
            continue
        steps = np.diff(sizes := _numbers(table, at))
        numbers_rows = abs(steps[abs(steps) == 1].sum()) > max(2, 0.7 * (steps != 0).sum())
        if numbers_rows or not (sizes > 1).any() or ((sizes % 1 > 0) | (sizes < 0)).any():
            continue
        is_total = (abs(rewards) > 1).any() and not ((rewards % 1 > 0) | (rewards > sizes)).any()
        if is_count or (is_trials and is_total) or _is_tally(table, arm, at):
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


def _is_tally(table: Table, arm: int, size: int) -> bool:
    """Whether there is one row for each arm, or for each combination of it and a few levels."""
    others = [at for at, header in enumerate(table.headers) if header and at != size]
    texts = (table.cells.iloc[:, at].astype(str) for at in (arm, *others))
    keys, *codes = (pd.factorize(x, use_na_sentinel=False)[0] for x in texts)
    for each in sorted(codes, key=np.max):
        finer = combined(keys, each)
        # A column of ids, times or amounts would tell any rows apart, but fills no such grid.
        if (keys.max() + 1) * (each.max() + 1) <= 1.5 * (finer.max() + 1):
            keys = finer
    return bool(keys.max() + 1 == len(table))
