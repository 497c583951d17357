"""Reference problems, and comparisons in Monte Carlo standard errors.

reference_posteriors.json holds posteriors found independently of this package, by importance or
rejection sampling, and the distribution of Eq. 5.1's solution, found row by row with BFGS.
"""

import json
import math
from pathlib import Path

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.diagnostics import effective_sample_size

import ppl_its as its

REFERENCE = json.loads((Path(__file__).parent / "reference_posteriors.json").read_text())
LOGS = Path(__file__).parent / "fixtures" / "logs"
KNOWN_COMPETENCE = [name for name in REFERENCE if name != "inferred_beta"]
# The suite makes about a thousand such comparisons, so by chance alone one in a hundred runs fails.
MAX_Z = 4.5
# A shorter warm-up than the default makes a test of calibration no easier.
QUICK_CALIBRATION = {"sampler": its.NUTS(num_warmup=150), "num_datasets": 300, "num_draws": 19}


def jit_once(function):
    """`jax.jit` for a program that hardly runs, so that its wait is all compilation."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})


def slow(values, *dear):
    """Parameters for a test, of which the `dear` ones are marked slow."""
    return [pytest.param(x, marks=[pytest.mark.slow] * (x in dear)) for x in values]


def problem(name):
    """The bandit, demonstrations and history of a reference case."""
    case = REFERENCE[name]
    options = {key: case[key] for key in ("prior_mean", "prior_cov", "noise_sd")}
    demos = []
    for log in case["experts"]:
        beta = log["beta"]
        expert = its.Expert(
            beta=dist.LogNormal(*beta["lognormal"]) if isinstance(beta, dict) else beta,
            lam=math.inf if log["lam"] is None else log["lam"],
        )
        demos.append(its.Demonstrations(log["arms"], log["rewards"], expert=expert))
    return its.Bandit(case["actions"], **options), demos, its.History(**case["history"])


def weighted_reference(theta, log_weights, actions):
    """A reference posterior from importance-weighted draws."""
    weights = np.exp(log_weights - log_weights.max())
    weights /= weights.sum()
    mean = weights @ theta
    return {
        "mean": mean,
        "sd": np.sqrt(weights @ (theta - mean) ** 2),
        "prob_best": np.bincount((theta @ actions.T).argmax(1), weights, len(actions)),
        "effective_draws": 1 / (weights @ weights),
    }


def mean_and_error(values):
    """The mean of draws (chain, draw, n) and its Monte Carlo standard error."""
    total = values.shape[0] * values.shape[1]
    with np.errstate(invalid="ignore", divide="ignore"):
        ess = np.nan_to_num(effective_sample_size(values), nan=total)
    return values.mean((0, 1)), values.std((0, 1)) / np.sqrt(np.where(ess > 0, ess, total))


def z_scores(theta, actions, reference):
    """How far the means, variances and chances of being best lie from a reference's."""
    mean, sd, chance = (np.array(reference[key]) for key in ("mean", "sd", "prob_best"))
    best = (theta @ actions.T).argmax(-1)[..., None] == np.arange(len(actions))
    scores = []
    for values, expected in ((theta, mean), ((theta - mean) ** 2, sd**2), (1.0 * best, chance)):
        found, error = mean_and_error(values)
        variance = error**2 + values.var((0, 1)) / reference["effective_draws"]
        if expected is chance:
            # A rare arm's error cannot be estimated from the few draws in which it wins.
            count = min(best[..., 0].size, reference["effective_draws"])
            variance = np.maximum(variance, (2 * chance * (1 - chance) + 1 / count) / count)
        scores.append((found - expected) / np.sqrt(variance + 0.5e-4**2))
    return np.concatenate(scores)


def assert_matches(theta, actions, reference):
    assert np.abs(z_scores(theta, actions, reference)).max() < MAX_Z


def assert_same_distribution(first, second):
    """Two sets of draws (chain, draw, n) have the same means and variances."""
    centre = second.mean((0, 1))
    for moment in (lambda x: x, lambda x: (x - centre) ** 2):
        (a, a_error), (b, b_error) = (mean_and_error(moment(x)) for x in (first, second))
        assert (np.abs(a - b) / np.hypot(a_error, b_error)).max() < MAX_Z


def shared(name):
    """A file of real data, which cannot be shipped."""
    path = Path(__file__).parents[2] / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"{name} is real data that is not part of the project")
    return path
