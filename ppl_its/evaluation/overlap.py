"""Whether a policy plays what the log did not, everywhere or in some contexts."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from ppl_its.evaluation.estimators import effective_size
from ppl_its.evaluation.fits import offered_in
from ppl_its.io import Log
from ppl_its.problem import limits
from ppl_its.problem.logs import written_out
from ppl_its.runtime.text import listed, quoted

FEWEST_ROWS = 30  # effective ones
_FEW = 10  # different numbers, which are then each a level
_FOLDS = 5
_NEIGHBOURS = 20  # pulls on each side


class _Split(NamedTuple):
    """One way to divide the decisions into regions."""

    where: str  # in words
    regions: Int[np.ndarray, " N"]
    # The chance that each region, or a like one, would have no pull of the arm by accident.
    luck: Float[np.ndarray, " regions"]


def about_overlap(
    log: Log,
    rows: Int[np.ndarray, " N"],
    chances: Float[np.ndarray, "N K"],
    weights: Float[np.ndarray, " N"],
    fewest: int = FEWEST_ROWS,
) -> list[str]:
    """For the policy's `chances` at `rows`. The weights' mean is the share that overlaps."""
    at = written_out(log.decisions.counts[rows], limits.MAX_CELLS // (100 * len(log.arms)))
    rows, chances, weights = rows[at], chances[at], weights[at]
    size = effective_size(weights, np.ones(len(rows)))
    mean = weights.mean()
    error = weights.std() / np.sqrt(len(weights))
    shares = chances.mean(0)
    shares[log.decisions.chosen[rows]] = 0
    # Propensities from the expert model are a few percent off even where the model is sound.
    slack = 0.05 if np.isnan(log.decisions.propensities[rows]).any() else 0.01
    if shares.sum() * len(rows) > min(0.02 * len(rows), _harmless(len(rows))):
        never = np.array(log.arms)[shares > 0.1 * shares.max()]
        cause = f"{shares.sum():.0%} of its choices are {listed(never)}, with no logged reward"
    elif 1 - mean > max(slack, 3 * error):
        cause = f"the log has the like of only about {mean:.0%} of its choices"
    elif size < min(fewest, len(rows) / 2):
        cause = f"its choices match the equivalent of only {size:.1f} of the {len(rows):,} rewards"
    elif gap := _largest_gap(log, rows, chances):
        cause = gap
    elif mean - 1 > max(0.2, 3 * error):
        return [
            f"The weights average {mean:.2f} and not 1, so the propensities do not fit the "
            "choices. Do not rely on ips."
        ]
    else:
        return []
    return [
        f"The log cannot tell what this policy is worth, because it plays what the experts did "
        f"not: {cause}. The weighted estimates are unreliable, and the model's rests on its prior."
    ]


def _harmless(count: int) -> float:
    """So many plays stay within a 90% interval, even if each pays 10 sds less than is thought."""
    return max(3.0, 0.16 * np.sqrt(count))


def _largest_gap(
    log: Log, rows: Int[np.ndarray, " N"], chances: Float[np.ndarray, "N K"]
) -> str | None:
    """Contexts in which the policy plays an arm that the log never took there, and not by chance.

    This uses no model, since a smooth one would carry the arm's rewards across such a gap.
    """
    data = log.decisions
    harmless = _harmless(len(rows))
    (arms,) = np.nonzero(chances.sum(0) > harmless)
    offered = offered_in(log)[rows]
    gaps = []
    for arm in arms:
        at = rows[offered[:, arm]]
        taken = data.chosen[at] == arm
        plays = chances[offered[:, arm], arm]
        columns = {name: x[at] for name, x in data.options.context.items()}
        columns |= {name: x[at, arm] for name, x in data.options.features.items()}
        splits = list(_splits(columns, taken)) if taken.any() else []
        for where, regions, luck in splits:
            took, played = (np.bincount(regions, x, len(luck)) for x in (taken, plays))
            shunned = (took == 0) & (luck * len(splits) * len(arms) < 0.05)
            gaps.append((played[shunned].sum(), where, log.arms[arm]))
    plays, where, name = max(gaps, default=(0, "", ""))
    if plays <= harmless:
        return None
    return (
        f"{plays / len(rows):.1%} of its choices are {quoted(name)} at values of {where} where "
        "that arm has no logged reward"
    )


def _splits(columns: dict[str, np.ndarray], taken: Bool[np.ndarray, " N"]) -> Iterator[_Split]:
    codes = {name: pd.factorize(x, use_na_sentinel=False)[0] for name, x in columns.items()}
    levels = {k: x for k, x in codes.items() if columns[k].dtype == object or x.max() < _FEW}
    numbers = {k: x for k, x in columns.items() if k not in levels}
    groups = {quoted(name): x for name, x in levels.items()}
    if len(levels) > 1:
        joint = pd.DataFrame(levels).groupby(list(levels)).ngroup()
        groups[f"{listed(levels)} together"] = joint.to_numpy()
    for where, x in groups.items():
        yield _Split(where, x, (x.max() + 1) * (1 - taken.mean()) ** np.bincount(x))
    lines = {quoted(name): x for name, x in numbers.items()}
    if len(numbers) > 1:
        lines[f"{listed(numbers)} together"] = _tendency(pd.DataFrame(numbers), taken)
    for where, x in lines.items():
        yield _stretches(where, x, taken)


def _stretches(
    where: str, values: Float[np.ndarray, " N"], taken: Bool[np.ndarray, " N"]
) -> _Split:
    """Odd regions are the values at which the arm was taken, and even ones lie between those.

    Each is judged by the pulls beside it, since the experts' taste for an arm may fade gradually.
    """
    marks = np.unique(values[taken])
    regions = marks.searchsorted(values) + marks.searchsorted(values, "right")
    size, took = (np.bincount(regions, x, 2 * len(marks) + 1) for x in (None, taken))
    near, pulls = (
        pd.Series(x).rolling(4 * _NEIGHBOURS + 1, 1, center=True).sum().to_numpy()
        for x in (size, took)
    )
    rivals = np.r_[2, np.full(len(size) - 2, len(marks)), 2]  # There are only two ends.
    return _Split(where, regions, rivals * (1 - size / near) ** pulls)


def _tendency(numbers: pd.DataFrame, taken: Bool[np.ndarray, " N"]) -> Float[np.ndarray, " N"]:
    """A linear score for taking the arm. Fitted to the same rows, it would make gaps of its own."""
    design = ((numbers - numbers.mean()) / numbers.std()).fillna(0).to_numpy()
    fold = np.random.default_rng(0).integers(_FOLDS, size=len(taken))
    scores = np.zeros(len(taken))
    for held in (fold == k for k in range(_FOLDS)):
        scores[held] = design[held] @ np.linalg.lstsq(design[~held], taken[~held] - taken.mean())[0]
    return scores
