"""What a row's outcome is: a reward or a cost, and one of many alike, a total or an average."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from ppl_its.io import amounts, cells, idle, levels
from ppl_its.io.schema import Schema
from ppl_its.io.table import Codes, Flags, Numbers, Sheet, header_key
from ppl_its.runtime.text import counted, listed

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
_AVERAGE = re.compile(r"\b(means?|avg|average|rate|ctr|cvr|arpu|aov)\b")
_SPREADS = {
    "sem": re.compile(r"\b(sem?|(st|std|standard) ?err(or)?)\b"),
    "sd": re.compile(r"\b(sd|(st|std|standard) ?dev(iation)?|std(?! err))\b"),
}
_ABOUT_SPREAD = re.compile(r"\b(var|variance|ci ?\d*|confidence interval|sd|std\w*|stdev|sem)\b")
_PERIOD = re.compile(
    r"(\w+ )*(date|datum|fecha)( \w+)?|ds|dt"
    r"|(\w+(?<!per) )?(day|week|month|quarter|hour|period|wave)( (id|index|number|no|start))?"
)
_LEAST_FOR_PAY = 10  # Fewer rewards may well be equal by chance.


def drops_pay(table: Sheet, schema: Schema, values: Numbers) -> bool:
    """Leave out a column that is merely headed as a reward, if it is what each answer was paid."""
    if "reward" not in table.roles or schema.columns["reward"] is not None:
        return False
    first = str(table.peek(table.roles["reward"]).iloc[0])
    is_click = values[0] == 0 or (values[0] == 1 and not re.search("[$€£¥₹]", first))
    is_fixed = len(values) >= _LEAST_FOR_PAY and (values == values[0]).all() and not is_click
    is_batch = "hitid" in map(header_key, table.headers)  # from Mechanical Turk
    if is_pay := schema.has_pay if schema.settled else bool(is_fixed or is_batch):
        table.notes.append(
            f"{table.title(table.roles.pop('reward'))} is taken for a fixed payment, and not for "
            "an outcome; to read it as one, name it as `reward_column`."
        )
    return is_pay


def settle_missing(table: Sheet, values: Numbers, meaning: str | None) -> Numbers:
    """The decisions' rewards, with 0 for those that are missing if that is their `meaning`."""
    missing = np.isnan(values)
    if meaning == "zero" and missing.any():
        table.notes.append(f"Read {counted(missing.sum(), 'missing reward')} as 0.")
        return np.where(missing, 0.0, values)
    if meaning is None and 0 < missing.sum() < len(values) and (values[~missing] == 1).all():
        table.doubts.append(
            f"Every reward in {table.name} is 1 or missing, so all that count are clicks. Give "
            "`missing_reward='zero'` if missing means no click, or `missing_reward='unrecorded'`."
        )
    return values


def recognise(table: Sheet, schema: Schema, values: Numbers) -> dict[str, str]:
    """Give roles to the columns that a first log leaves unread, or stop if they could mislead."""
    unsaid = {role for role, given in schema.columns.items() if given is None}
    found: dict[str, int] = {}
    if "cost" in unsaid:
        _about_costs(table, schema)
    if {"count", "trials"} <= unsaid:
        _about_counts(table, values)
    if {"sd", "sem"} <= unsaid and "reward" in table.roles and "trials" not in table.roles:
        found |= _spread(table, values)
    if {"count", "trials"} & {*table.roles} and "reward" in table.roles:
        _about_metrics(table)
        found |= _period(table) if "period" in unsaid else {}
    table.roles |= found
    if "period" in found and "trials" in table.roles:
        _about_running_totals(table, values)
    if "" not in schema.missing and not {"trials", "sd", "sem"} & {*table.roles}:
        for code, is_plain in idle.odd_numbers(values).items():
            idle.about_code(table, "reward", code, values == float(code), is_plain)
    return {role: table.headers[at] for role, at in found.items()}


def _about_costs(table: Sheet, schema: Schema) -> None:
    reward = table.roles.get("reward")
    suspects = [] if reward is None else [reward]
    if reward is None and schema.columns["reward"] is None and schema.layout == "wide":
        arms = set(map(header_key, schema.arms or ()))  # air_cost is the feature of one arm.
        suspects = [at for at in table.unused() if arms.isdisjoint(table.words(at).split())]
    for at in suspects:
        words = table.words(at)
        is_cost = _COST.search(words) and not _NO_COST.search(words)
        if is_cost and np.isfinite(amounts.glimpsed(table, at)).any():
            name = table.title(at)
            advice = f"{name} looks like a cost. If lower is better, give `cost_column={name}` and "
            advice += "no `reward_column`; if not, add `cost_column=''`"
            if reward is not None or _COST.match(words):
                raise table.error(advice)
            table.doubts.append(f"{advice}.")  # A shipping_cost need not be the outcome.


def _about_counts(table: Sheet, values: Numbers) -> None:
    for at in table.unused():
        words = table.words(at)
        is_count = _COUNT.fullmatch(words)
        is_trials = _TRIALS.search(words)
        if not (is_count or is_trials or _IN_A_TALLY.search(words)):
            continue
        steps = np.diff(sizes := amounts.glimpsed(table, at))
        numbers_rows = abs(steps[abs(steps) == 1].sum()) > max(2, 0.7 * (steps != 0).sum())
        if numbers_rows or not (sizes > 1).any() or ((sizes % 1 > 0) | (sizes < 0)).any():
            continue
        is_total = (abs(values) > 1).any() and not ((values % 1 > 0) | (values > sizes)).any()
        if is_count or (is_trials and is_total) or _is_tally(table, at):
            name = table.title(at)
            alike = f"If a row stands for that many, give `count_column={name}`. "
            raise table.error(
                f"{name} looks like a number of decisions. {'' if is_trials else alike}If a reward "
                f"is a total out of that many, as clicks are of views, give `trials_column={name}`."
                f" If a row is one decision, give `{'trials' if is_trials else 'count'}_column=''`"
            )


def _is_tally(table: Sheet, size: int) -> bool:
    """Whether there is one row for each arm, or for each combination of it and a few levels."""
    others = [at for at, header in enumerate(table.headers) if header and at != size]
    keys, *codes = (cells.equal_rows(table.cells[at]) for at in (table.roles["arm"], *others))
    for each in sorted(codes, key=np.max):
        finer = cells.combined(keys, each)
        # A column of ids, times or amounts would tell any rows apart, but fills no such grid.
        if (keys.max() + 1) * (each.max() + 1) <= 1.5 * (finer.max() + 1):
            keys = finer
    return bool(keys.max() + 1 == len(table))


def _spread(table: Sheet, values: Numbers) -> dict[str, int]:
    """The sd or the standard error of an average. Without one, it would pass for certain."""
    words = table.words(table.roles["reward"])
    own = {*words.split(), "of", "the", "mean", "samp"}  # So revenue_sd goes with mean_revenue.
    found = [
        {role: at}
        for role, pattern in reversed(_SPREADS.items())
        for at in table.unused()
        if pattern.search(table.words(at)) and set(pattern.sub("", table.words(at)).split()) <= own
    ]
    if "count" not in table.roles:
        return found[0] if found and _AVERAGE.search(words) else {}
    is_one_each = table.peek(table.roles["arm"]).is_unique and (values % 1 > 0).any()
    is_beside = any(_ABOUT_SPREAD.search(table.words(at)) for at in table.unused())
    if not found and (is_one_each or is_beside or _AVERAGE.search(words)):
        raise table.error(
            f"{table.title(table.roles['reward'])} looks like an average; name its spread with "
            "`sd_column` or `sem_column`, or for a rate give its total and `trials_column`. If "
            "each of a row's decisions had this very reward, give `sd_column=''`"
        )
    return found[0] if found else {}


def _about_metrics(table: Sheet) -> None:
    for at in table.unused():
        is_named = re.fullmatch("(metric|kpi)( name)?", table.words(at))
        if is_named and len(metrics := table.peek(at).astype(str).unique()) > 1:
            cause = f"{table.title(at)} shows that the rewards are of {listed(metrics, 3)}"
            raise table.error(f"{cause}; keep the rows of one, or name it as `task_column`")


def _period(table: Sheet) -> dict[str, int]:
    """The finest column of dates or days over which some arm has several rows."""
    arms = cells.distinct(table, table.roles["arm"]).codes
    sizes = {}
    for at in table.unused():
        is_named = _PERIOD.fullmatch(table.words(at))
        if is_named or levels.DATE.fullmatch(str(table.cells[at].iloc[0]).lower()):
            periods = cells.equal_rows(table.peek(at))
            recurs = cells.combined(arms, periods).max() > arms.max()
            if recurs and (is_named or periods.max() + 1 < len(table)):  # Or it only stamps rows.
                sizes[at] = periods.max()
    return {"period": max(sizes, key=sizes.__getitem__)} if sizes else {}


def _about_running_totals(table: Sheet, totals: Numbers) -> None:
    both = pd.DataFrame({"total": totals, "size": amounts.glimpsed(table, table.roles["trials"])})
    steps = np.sign(both.groupby(table.peek(table.roles["arm"]).to_numpy()).diff().dropna())
    if len(steps) >= 8 and abs(steps["size"].mean()) == 1 and steps.prod(axis=1).min() >= 0:
        table.doubts.append(
            "Every arm's totals only grow, as running totals do. If they are such, keep only the "
            f"latest rows; if not, give `period_column={table.title(table.roles['period'])}`."
        )


class Halves(NamedTuple):
    """N rows that sum up many pulls, each as two rewards with the same likelihood as those."""

    rewards: Float[np.ndarray, "N 2"]
    counts: Float[np.ndarray, "N 2"]


def whole_numbers(table: Sheet, role: str, rows: Codes, needed: Flags) -> Numbers:
    """The counts or the trials in some `rows`, or 1 where a row is not `needed` to have one."""
    if role not in table.roles:
        return np.ones(len(rows))
    column = table.roles[role]
    found = amounts.floats(table, column, np.isin(np.arange(len(table)), rows[needed]))[rows]
    found = np.nan_to_num(found, nan=1.0)
    if (bad := (found < 0) | (found % 1 != 0)).any():
        cause = f"is {found[bad][0]:g}; `{role}_column` needs whole numbers of at least 0"
        raise table.error(f"{table.title(column)} {cause}", rows[bad][0])
    return found


def split_totals(table: Sheet, rows: Codes, totals: Numbers, trials: Numbers) -> Halves:
    """One apart: these are the very clicks, and a Poisson likelihood reads only their sum."""
    if (bad := (totals % 1 > 0) | ((trials == 0) & (np.abs(totals) > 0))).any():
        cause = f"{totals[bad][0]:g} cannot be the clicks of {trials[bad][0]:g} trials"
        raise table.error(f"{cause}; give their number, not their rate", rows[bad][0])
    low, extra = np.divmod(totals, np.maximum(trials, 1))
    extra = np.nan_to_num(extra)
    return Halves(np.c_[low + 1, low], np.c_[extra, trials - extra])


def split_averages(table: Sheet, rows: Codes, means: Numbers, counts: Numbers) -> Halves:
    """With the same mean and sum of squares, which is all that a Gaussian likelihood reads."""
    column = table.roles["sd" if "sd" in table.roles else "sem"]
    needed = np.isin(np.arange(len(table)), rows[(counts > 1) & ~np.isnan(means)])
    spreads = np.nan_to_num(amounts.floats(table, column, needed)[rows])
    if (bad := spreads < 0).any():
        raise table.error(f"{table.title(column)} is below 0, as no spread can be", rows[bad][0])
    variances = spreads**2 if "sd" in table.roles else spreads**2 * counts
    halves = np.c_[counts // 2, counts - counts // 2]
    # Each half lies as far from the mean as the other half's size asks, times this.
    step = np.sqrt(variances * (counts - 1).clip(0) / (counts * halves.prod(1)).clip(1))
    return Halves(means[:, None] + step[:, None] * halves[:, ::-1] * [1, -1], halves)
