"""Which of a log's decisions can value a policy, and the propensities that were logged for them."""

import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from ppl_its.agent.pending import DELAY_COLUMN, FEW, WAIT_COLUMN, Reports, Terms, mature
from ppl_its.errors import InputError
from ppl_its.evaluation.fits import offered_in
from ppl_its.io import Log
from ppl_its.io.table import header_key
from ppl_its.model.rewards import family_of
from ppl_its.runtime.text import counted, listed, quoted

# Headers that are about propensities, and those that may be.
_NAMED = re.compile(r"propensit|\bp ?(score|log)\b|\b(log\w*|action|arm|label) prob")
_HINTED = re.compile(r"prob|chance|^(p|ps|pi)$")
_FEWEST_SETTLED = 30


class Usable(NamedTuple):
    log: Log  # with the propensities that were found, and without rewards that would mislead
    rows: Int[np.ndarray, " n"]  # the decisions to average over
    # Places in `rows` of the decisions that a policy made while it learned, in their order.
    adaptive: Int[np.ndarray, " m"]
    withheld: bool  # whether any reward was taken out of the log
    notes: list[str]
    doubts: list[str]


def usable_rows(log: Log) -> Usable:
    data = log.decisions
    notes: list[str] = []
    doubts: list[str] = []
    own = data.by_policy & data.played
    propensities = _logged_propensities(log, notes, doubts)
    if data.schema.has_totals and (data.counts > 1).any():
        own = np.zeros(len(log), bool)  # No total waits for its reward.
        propensities = _shares_of_trials(log, propensities, notes)
    early = _reported_early(log, own, notes, doubts)
    rewards = np.where(early, np.nan, data.rewards)
    if left := data.counts @ (data.played & np.isnan(data.rewards)):
        notes.append(f"{counted(left, 'decision')} without a reward: left out.")
    usable = ~np.isnan(rewards)
    reasons = {
        "from a list of several arms, whose propensity is the chance of being in the list": (
            _unread(log, "position").notna().to_numpy()
        ),
        "without a propensity, as when a person overruled it": np.isnan(propensities),
    }
    for reason, rows in reasons.items():
        if count := (usable & own & rows).sum():
            notes.append(
                f"{counted(count, 'decision')} of the policy {reason}: left out. The estimates are "
                "for decisions like the others."
            )
        usable &= ~(own & rows)
    if data.counts @ usable < 2:
        raise InputError(
            " ".join(["the log needs at least two rewards to value a policy by.", *notes])
        )
    log = replace(log, decisions=data._replace(rewards=rewards, propensities=propensities))
    (rows,) = np.nonzero(usable)
    adaptive = rows.searchsorted(_made_while_learning(log, usable & own))
    return Usable(log, rows, adaptive, bool(early.any()), notes, doubts)


def _made_while_learning(log: Log, own: Bool[np.ndarray, " N"]) -> Int[np.ndarray, " m"]:
    """A policy's `own` rows in the order of time, or none if its chances plainly never changed."""
    data = log.decisions
    (rows,) = np.nonzero(own)
    if not len(rows) or (data.counts[rows] > 1).any():  # Counted rows have no order.
        return rows[:0]
    seconds = _seconds(log)[rows]
    if np.ptp(seconds) == 0:  # One batch.
        return rows[:0]
    propensities = pd.Series(data.propensities[rows])
    for keys in ([data.chosen[rows]], [data.chosen[rows], _situations(log)[rows]]):
        alike = propensities.groupby(keys)
        # Contexts that never recur cannot show it.
        if alike.ngroups <= len(rows) / 2 and np.allclose(alike.min(), alike.max()):
            return rows[:0]
    return rows if np.isnan(seconds).any() else rows[seconds.argsort(kind="stable")]


def _situations(log: Log) -> Int[np.ndarray, " N"]:
    """A number for each decision, which is the same where the log shows nothing to differ."""
    options = log.decisions.options
    columns = [offered_in(log), *options.features.values(), *options.context.values()]
    columns += [x for x in (log.decisions.tasks, options.periods) if x is not None]
    keys = [x for column in columns for x in column.reshape(len(log), -1).T]
    return pd.Series(log.decisions.counts).groupby(keys, dropna=False).ngroup().to_numpy()


def _seconds(log: Log) -> Float[np.ndarray, " N"]:
    """When each decision was made, after the first. NaN where the log does not say."""
    cells = _unread(log, "decision time", "time")
    times = pd.to_datetime(cells, errors="coerce", utc=True, format="mixed")
    return (times - times.min()).dt.total_seconds().to_numpy()


def _shares_of_trials(
    log: Log, logged: Float[np.ndarray, " N"], notes: list[str]
) -> Float[np.ndarray, " N"]:
    """Totals have no choices to model, but show how often each arm ran in each context."""
    if not np.isnan(logged).any():
        return logged
    notes.append(
        "An arm's share of the trials in its context stands in for a logged propensity. If the "
        "shares followed something that the context does not show, such as time "
        "without a `period_column`, that is biased."
    )
    situations = _situations(log)
    trials = pd.Series(log.decisions.counts)
    own = trials.groupby([log.decisions.chosen, situations]).transform("sum")
    every = trials.groupby(situations).transform("sum")
    return np.where(np.isnan(logged), own / every, logged)


def _unread(log: Log, *keys: str) -> pd.Series:
    """The first of these columns that the table had, or an empty one."""
    columns = (x for key in keys for header, x in log.unread.items() if header_key(header) == key)
    return next(columns, pd.Series(np.nan, log.unread.index)).replace("", None)


def _reported_early(
    log: Log, own: Bool[np.ndarray, " N"], notes: list[str], doubts: list[str]
) -> Bool[np.ndarray, " N"]:
    """A policy's rewards that are no fair sample, since others as old are still pending."""
    rewards = log.decisions.rewards
    pending = own & np.isnan(rewards)
    reported = own & ~np.isnan(rewards)
    if not (pending.any() and reported.any()):
        return np.zeros(len(log), bool)
    logged = rewards[~own & ~np.isnan(rewards)]
    terms = Terms.of(family_of(log.reward), logged, rewards[reported], now=0.0)
    seconds = _seconds(log)
    has_times = not np.isnan(seconds[own]).any()
    places = np.arange(len(log), dtype=float)
    # Without times the rows are in the order of the decisions, or in its reverse.
    orders = [seconds] if has_times else [places, -places]
    is_mature = max((_mature(log, own, times, terms) for times in orders), key=np.sum)

    warning = (
        f"{pending.sum():,} of the policy's {own.sum():,} decisions still wait for their reward, "
        "and those that came first may be the sales. Call agent.expire first, or give the agent a "
        "wait=, or keep only the decisions that are old enough to have every outcome; if the wait "
        "has nothing to do with the outcome, drop the rows without a reward"
    )
    early = reported & ~is_mature
    settled = rewards[reported & is_mature]
    # Rows that were sorted by their outcome look like old ones and new ones.
    may_be_sorted = not (has_times or terms.is_continuous) and len(set(settled == 0)) == 1
    if may_be_sorted or (early.any() and len(settled) < _FEWEST_SETTLED):
        raise InputError(warning)
    # A journal on its own cannot show that 0 is an outcome before the first one has come.
    unexplained = pending & ~_is_past_wait(log) & (is_mature | (not has_times))
    if (settled > 0).all() and unexplained.sum() > FEW * len(settled):
        doubts.append(f"{warning}.")
    if early.any():
        notes.append(
            f"{counted(early.sum(), 'reward')} came while decisions as old are still pending: left "
            "out, since the outcomes that come first are no fair sample."
        )
    return early


def _mature(
    log: Log, own: Bool[np.ndarray, " N"], times: Float[np.ndarray, " N"], terms: Terms
) -> Bool[np.ndarray, " N"]:
    """The policy's decisions whose outcomes count, by the agent's rule."""
    order = np.flatnonzero(own)[times[own].argsort(kind="stable")]
    cells = pd.to_numeric(_unread(log, header_key(DELAY_COLUMN)), errors="coerce")
    is_pending = np.isnan(log.decisions.rewards[order])
    delays = np.where(is_pending, 0.0, cells.fillna(0).to_numpy(float)[order])
    reports = Reports(times[order], log.decisions.chosen[order], is_pending, delays)
    if _unread(log, header_key(WAIT_COLUMN)).notna().any():
        deadline = times[own & _is_past_wait(log)].max(initial=-np.inf)
        terms = terms._replace(now=deadline, wait=0.0)
    else:
        terms = terms._replace(now=(reports.times + delays)[~is_pending].max())
    is_mature = np.zeros(len(log), bool)
    is_mature[order[: mature(reports, terms).size]] = True
    return is_mature


def _is_past_wait(log: Log) -> Bool[np.ndarray, " N"]:
    cells = _unread(log, header_key(WAIT_COLUMN))
    return cells.astype(str).str.lower().isin(["true", "1", "1.0"]).to_numpy()


def _logged_propensities(log: Log, notes: list[str], doubts: list[str]) -> Float[np.ndarray, " N"]:
    """The log's own, and those in a column that nobody named but that plainly has them."""
    data = log.decisions
    lacking = data.played & np.isnan(data.propensities)
    if data.schema.columns["propensity"] is not None or not lacking.any():
        return data.propensities
    named = {}
    possible = []
    for header, cells in log.unread.items():
        chances = _as_chances(cells, lacking)
        fits = chances is not None and _fit_the_choices(log, chances)
        if _NAMED.search(header_key(header)) and cells[lacking].replace("", None).notna().any():
            named[header] = chances if fits else None
        elif fits or (chances is not None and _HINTED.search(header_key(header))):
            possible.append(header)
    advice = "the chance that the chosen arm had, name it as `propensity_column`; if not, give "
    advice += "`propensity_column=''`"
    if len(named) == 1 and (found := next(iter(named.values()))) is not None:
        notes.append(f"The propensities are read from {listed(named)}, which fits the choices.")
        return np.where(lacking, found, data.propensities)
    if named:
        raise InputError(f"the log has {listed(named)}, which was not read. If that is {advice}")
    doubts += [f"The column {quoted(x)} is not used. If it is {advice}." for x in possible]
    return data.propensities


def _as_chances(cells: pd.Series, rows: Bool[np.ndarray, " N"]) -> Float[np.ndarray, " N"] | None:
    """A column's numbers at `rows` and NaN elsewhere, if they could all be propensities."""
    numbers = np.full(len(cells), np.nan)
    numbers[rows] = pd.to_numeric(cells[rows].astype(str), errors="coerce")
    given = numbers[~np.isnan(numbers)]
    in_range = len(given) and (given > 0).all() and (given <= 1).all() and (given < 1).any()
    return numbers if in_range else None


def _fit_the_choices(log: Log, chances: Float[np.ndarray, " N"]) -> bool:
    """Weighted by 1 / p, the choices of each arm add up to the decisions that offered it."""
    (rows,) = np.nonzero(~np.isnan(chances))
    chosen = log.decisions.chosen[rows]
    counts = log.decisions.counts[rows]
    weights = 1 / chances[rows]
    width = len(log.arms)
    tried = np.bincount(chosen, minlength=width) > 0
    offers = counts @ offered_in(log)[rows]
    gaps = (np.bincount(chosen, counts * weights, width) - offers)[tried]
    variances = np.bincount(chosen, counts * weights * (weights - 1), width)[tried]
    # Numbers that are often tiny fit anything, and so show nothing.
    precise = np.sqrt(variances.sum()) < 0.15 * offers[tried].sum()
    return bool(precise and (gaps**2 <= 4**2 * variances).all())
