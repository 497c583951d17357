"""Whether a policy has learned from the very rewards that it is to be judged on.

Rows have no identity that survives sorting and exporting, so they are compared by their contents.
Two separate logs of clicks have nearly the same contents too, and so each rule here asks for more
agreement than separate logs would show.
"""

import numpy as np
import pandas as pd
from scipy.special import bdtrc

from ppl_its.posterior.tables import spread
from ppl_its.problem.names import as_name

_FEWEST = 20  # rows


def has_seen(learned: pd.DataFrame, judged: pd.DataFrame) -> bool:
    """Both have a row for each reward: its `arm`, the `reward`, and whatever else describes it."""
    if learned.empty or judged.empty:
        return False
    shared = min(len(learned), len(judged))
    first = [x[["arm", "reward"]].iloc[:shared].to_numpy() for x in (learned, judged)]
    common = [name for name in learned if name in judged]
    return (
        (shared >= min(_FEWEST, len(judged)) and np.array_equal(*first))
        or _one_holds_the_other(_counts(learned, judged, common))
        or _share_rare_rewards(_counts(learned, judged, ["arm", "reward"]))
    )


def is_own_journal(journal: pd.DataFrame, judged: pd.DataFrame) -> bool:
    """Whether an agent has observed the `judged` rows, which also have their `propensity`."""
    journal = journal if "reward" in journal else journal.rename(columns={"cost": "reward"})
    observed = journal[journal["reward"].notna()]
    # A propensity comes from the agent's own draws, so no other policy has the same ones.
    ours, theirs = (x[["reward", "propensity"]].dropna() for x in (observed, judged))
    matched = _counts(ours, theirs, list(ours)).min(axis=1).sum()
    if matched >= max(min(_FEWEST, len(judged)), min(len(ours), len(theirs)) / 2):
        return True
    if "arm" not in observed:
        return False
    return has_seen(observed[["reward"]].assign(arm=observed["arm"].map(as_name)), judged)


def _counts(learned: pd.DataFrame, judged: pd.DataFrame, columns: list[str]) -> pd.DataFrame:
    """How often each distinct row is in each of the two. A CSV may have lost the last digits."""
    both = pd.concat([learned[columns], judged[columns]], ignore_index=True)
    for name in both.columns.intersection(["reward", "propensity"]):
        fraction, exponent = np.frexp(both[name].to_numpy(float))
        both[name] = np.ldexp(fraction.round(9), exponent)
    sides = np.repeat(np.eye(2, dtype=int), [len(learned), len(judged)], axis=0)
    return pd.DataFrame(sides).groupby([both[name] for name in columns]).sum()


def _one_holds_the_other(table: pd.DataFrame) -> bool:
    """Whether the longer log has all the shorter's rows, as 2% of random splits would at most."""
    counts = table.to_numpy()
    short, long = counts.T[np.argsort(counts.sum(0))]
    if (short > long).any():
        return False
    if (short == long).all():
        return True
    short, long = (x[spread(len(counts), 2000)] for x in (short, long))
    splits = np.random.default_rng(0).multivariate_hypergeometric(short + long, short.sum(), 2000)
    return bool((2 * splits <= short + long).all(1).mean() < 0.02)


def _share_rare_rewards(table: pd.DataFrame) -> bool:
    """Whether the rewards that an arm paid just twice lie one in each log, more than by chance."""
    pulls = table.groupby(level="arm").transform("sum").to_numpy(float)
    twice = table.to_numpy().sum(1) == 2
    if not twice.any():
        return False
    total = pulls[twice].sum(1)
    chance = (2 * pulls[twice].prod(1) / (total * (total - 1))).mean()
    apart = (table.to_numpy()[twice, 0] == 1).sum()
    return bool(bdtrc(apart - 1, twice.sum(), chance) < 1e-4)
