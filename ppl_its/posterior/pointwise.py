"""Eqs. 2.1 and 3.1 row by row, in NumPy: each row's log-likelihood, and a replica of it.

`samples` hold draws with one leading axis, and every result has the shape (draws, rows).
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import expit, log_softmax

from ppl_its.inference.evidence import Evidence
from ppl_its.posterior.tables import slices
from ppl_its.problem import Bandit, Problem, Rows

Samples = Mapping[str, np.ndarray]


class Pointwise(NamedTuple):
    log_likelihood: np.ndarray
    replica: np.ndarray


def parameter(evidence: Evidence, samples: Samples, name: str) -> np.ndarray:
    """The draws of a field of `Parameters`, whether it is inferred or fixed."""
    if name in evidence.inferred:
        return samples[name]
    fixed = np.asarray(getattr(evidence.fixed, name))
    return np.broadcast_to(fixed, (len(samples["theta"]), *fixed.shape))


def choice_weights(evidence: Evidence, samples: Samples, j: int) -> np.ndarray:
    """(draws, d): expert j's β ϑ, which is 0 where λ = 0."""
    beta, lam = (parameter(evidence, samples, name)[:, j, None] for name in ("beta", "lam"))
    return np.where(lam > 0, beta * samples["belief"][:, j], 0.0)


def options_change(problem: Problem, j: int) -> bool:
    return problem.demos[j].available is not None or problem.options(j).ndim == 3


def option_values(problem: Problem, j: int, theta: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """(draws, rows, K): a·θ at some of expert j's decisions; −∞ where a was not on offer."""
    options, available = problem.options(j), problem.demos[j].available
    if options.ndim == 3:
        values = np.tensordot(theta, options[rows], (1, 2))
    else:
        shape = (len(theta), len(rows), len(options))
        values = np.broadcast_to((theta @ options.T)[:, None, :], shape)
    return values if available is None else np.where(available[rows], values, -np.inf)


def choices(
    problem: Problem, j: int, weights: np.ndarray, rows: np.ndarray, rng: np.random.Generator
) -> Pointwise:
    """Expert j's decisions number `rows`. The replicas are indices of arms."""
    shape, chosen = (len(weights), len(rows)), problem.chosen[j][rows]
    result = Pointwise(np.empty(shape), np.empty(shape, np.int32))
    width = problem.options(j).shape[-2]
    if options_change(problem, j):
        for part in slices(len(rows), len(weights) * width):
            logs = log_softmax(option_values(problem, j, weights, rows[part]), axis=2)
            result.log_likelihood[:, part] = logs[:, np.arange(logs.shape[1]), chosen[part]]
            levels = rng.random((*logs.shape[:2], 1))
            result.replica[:, part] = (_cumulative(logs) <= levels).sum(2)
        return result
    for part in slices(len(weights), width):
        logs = log_softmax(weights[part] @ problem.options(j).T, axis=1)
        result.log_likelihood[part] = logs[:, chosen]
        for draw, steps in enumerate(_cumulative(logs), part.start):
            result.replica[draw] = steps.searchsorted(rng.random(len(rows)), side="right")
    return result


def _cumulative(logs: np.ndarray) -> np.ndarray:
    """Cumulative chances that end at exactly 1, so that no level lies past the last option."""
    sums = np.exp(logs).cumsum(-1)
    return sums / sums[..., -1:]


def rewards(
    bandit: Bandit, evidence: Evidence, samples: Samples, rows: Rows, rng: np.random.Generator
) -> Pointwise:
    """The recorded rewards in `rows`."""
    theta, clicks = samples["theta"], bandit.reward == "bernoulli"
    noise_sd = parameter(evidence, samples, "noise_sd")[:, None]
    shape = (len(theta), len(rows.arms))
    result = Pointwise(np.empty(shape), np.empty(shape, np.int32 if clicks else float))
    for part in slices(len(theta), max(len(rows.arms), bandit.num_arms or 0)):
        means, sd = rows.means(bandit, theta[part]), noise_sd[part]
        if clicks:
            result.log_likelihood[part] = -np.logaddexp(0, (1 - 2 * rows.rewards) * means)
            result.replica[part] = rng.random(means.shape) < expit(means)
        else:
            squares = ((rows.rewards - means) / sd) ** 2
            result.log_likelihood[part] = -0.5 * (squares + np.log(2 * np.pi)) - np.log(sd)
            result.replica[part] = rng.normal(means, sd)
    return result
