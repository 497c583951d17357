"""Journals of a plain Thompson sampler, and what `evaluate`'s estimators make of them.

The sampler has no code of the package. Each arm is a Bayesian linear regression on the context. It
works out each arm's chance of being best, and draws from those, so its propensities are exact.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtr

import ppl_its as its
from ppl_its.evaluation.offpolicy import Predicted, judged
from ppl_its.evaluation.target_policy import target_of
from ppl_its.evaluation.usable_rows import usable_rows

SEGMENTS = np.array(["small", "mid", "large"])
ESTIMATORS = ["model", "ips", "snips", "dr"]
DRAWS = 100


class World(NamedTuple):
    means: tuple[float, ...]  # of the arms, over all contexts; the noise of a number has an sd of 1
    steps: int
    clicks: bool = False
    batch: int = 1  # decisions between two updates
    context: str = ""  # "", "segment" or "number"
    tilt: float = 0.0  # how far the context moves the outer arms' means, in opposite directions


class Journal(NamedTuple):
    table: pd.DataFrame  # with the columns of an agent's own
    design: np.ndarray  # (N, f): the context, as the sampler saw it


def play(world: World, runs: int, rng: np.random.Generator) -> list[Journal]:
    """All runs are played side by side."""
    design, place = _contexts(world, runs, rng)
    count, size = len(world.means), design.shape[2]
    means = np.array(world.means) + world.tilt * place[..., None] * np.linspace(-1, 1, count)
    level = np.mean(world.means) if world.clicks else 0.0
    variance = level * (1 - level) if world.clicks else 1.0
    # The prior is worth one reward of each arm.
    precision = np.tile(np.eye(size), (runs, count, 1, 1))
    totals = np.zeros((runs, count, size))
    arms = np.empty(place.shape, int)
    propensities = np.empty(place.shape)
    rewards = np.empty(place.shape)
    for start in range(0, world.steps, world.batch):
        at = np.s_[:, start : start + world.batch]
        spread = design[at][:, None] @ np.linalg.inv(precision)  # (runs, K, batch, f)
        centres = np.einsum("rkbf,rkf->rbk", spread, totals)
        sds = np.sqrt(variance * np.einsum("rkbf,rbf->rbk", spread, design[at]))
        chances = _chances_of_being_best(centres, sds)
        arms[at] = (rng.random(place[at].shape)[..., None] > chances.cumsum(2)[..., :-1]).sum(2)
        pulled = np.eye(count)[arms[at]]
        propensities[at] = (chances * pulled).sum(2)
        mean = (means[at] * pulled).sum(2)
        rewards[at] = rng.binomial(1, mean) if world.clicks else rng.normal(mean)
        precision += np.einsum("rbk,rbf,rbg->rkfg", pulled, design[at], design[at])
        totals += np.einsum("rbk,rbf,rb->rkf", pulled, design[at], rewards[at] - level)

    batches = np.arange(world.steps) // world.batch
    times = pd.Timestamp("2025-01-01", tz="UTC") + pd.to_timedelta(batches, "min")
    journals = []
    for run in range(runs):
        columns = {"arm": arms[run], "propensity": propensities[run], "reward": rewards[run]}
        if world.context == "segment":
            columns["segment"] = SEGMENTS[design[run].argmax(1)]
        elif world.context == "number":
            columns["number"] = place[run]
        table = pd.DataFrame(columns | {"by_policy": True, "time": times})
        journals.append(Journal(table, design[run]))
    return journals


def _contexts(world: World, runs: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The design (runs, N, f), and each context's place between −1 and 1, whose mean is 0."""
    shape = (runs, world.steps)
    if world.context == "segment":
        segment = rng.integers(3, size=shape)
        return np.eye(3)[segment], segment - 1.0
    if world.context == "number":
        number = rng.uniform(-1, 1, shape)
        return np.stack([np.ones(shape), number], axis=2), number
    return np.ones((*shape, 1)), np.zeros(shape)


def _chances_of_being_best(centres: np.ndarray, sds: np.ndarray) -> np.ndarray:
    """(..., K), for independent normal beliefs, by the midpoint rule on all of their quantiles."""
    quantiles = centres[..., None] + sds[..., None] * np.array([-5, -1.5, -0.5, 0.5, 1.5, 3, 6])
    edges = np.sort(quantiles.reshape(*centres.shape[:-1], 1, -1))
    below = ndtr((edges - centres[..., None]) / sds[..., None])  # (..., K, edges)
    middles = (below[..., 1:] + below[..., :-1]) / 2 + 1e-30
    others_below = middles.prod(-2, keepdims=True) / middles
    chances = (np.diff(below) * others_below).sum(-1)
    return chances / chances.sum(-1, keepdims=True)


def conjugate_fit(
    world: World, design: np.ndarray, table: pd.DataFrame, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Draws (S, N, K) of each arm's mean at each decision, and each reward's variance (N,).

    They stand in for a fit. The prior is worth one reward, at the journal's average.
    """
    arms, rewards = table.arm.to_numpy(), table.reward.to_numpy()
    level = rewards.mean()
    draws = []
    for arm in range(len(world.means)):
        rows, seen = design[arms == arm], rewards[arms == arm]
        if world.clicks:  # The design is one-hot, and the prior is worth one click.
            wins, losses = seen @ rows, (1 - seen) @ rows
            draws.append(rng.beta(1 + wins, (1 - level) / level + losses, (DRAWS, len(wins))))
        else:
            covariance = np.linalg.inv(np.eye(design.shape[1]) + rows.T @ rows)
            centre = covariance @ rows.T @ (seen - level)
            draws.append(rng.multivariate_normal(centre, covariance, DRAWS, method="cholesky"))
    means = design @ np.stack(draws, axis=2)
    if not world.clicks:
        return level + means, np.ones(len(arms))
    rates = means.mean(0)[np.arange(len(arms)), arms]
    return means, rates * (1 - rates)


def outcomes(world: World, runs: int, rng: np.random.Generator) -> pd.DataFrame:
    """For each journal and policy: whether each 90% interval held the truth, and whether it warned.

    The worst arm is also valued as if the journal had not been collected adaptively.
    """
    worst, best = np.argmin(world.means), np.argmax(world.means)
    rows = []
    for table, design in play(world, runs, rng):
        log = its.read_log(table, context=world.context or None, arms=range(len(world.means)))
        usable = usable_rows(log)
        means, noise = conjugate_fit(world, design, table, rng)
        taken = means[:, table.index, table.arm]
        cases = {
            "worst": (worst, usable),
            "best": (best, usable),
            "worst, plain weights": (worst, usable._replace(adaptive=usable.adaptive[:0])),
        }
        for case, (arm, used) in cases.items():
            predicted = Predicted(table.propensity.to_numpy()[None], taken, means[..., arm], noise)
            found = judged(used, target_of(log, str(arm)), predicted, 0.95)
            rows.append({"case": case} | score(found.values, world.means[arm], bool(found.doubts)))
    return pd.DataFrame(rows)


def score(values: pd.DataFrame, truth: float, warned: bool) -> dict[str, float]:
    held = (values.low <= truth) & (truth <= values.high)
    dr = values.loc["dr"]
    about = {"warned": warned, "error": dr.value - truth, "width": dr.high - dr.low}
    return held[ESTIMATORS].to_dict() | about
