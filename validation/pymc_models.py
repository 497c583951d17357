"""The benchmark's problems in PyMC, sampled by nutpie. It shares no code with the package's model.

It follows docs/model.md, docs/crowds.md and docs/tasks.md, for a noise sd of 1.
"""

import time
from functools import cache
from typing import Any

import numpy as np
import nutpie
import pymc as pm
import pytensor.tensor as pt
from scipy.special import ndtri

import ppl_its as its
from ppl_its.runtime.cores import num_cores

TRUST = 0.78


def sample(problem: its.FrozenProblem, seed: int, **options: Any) -> tuple[its.Draws, int]:
    """The draws and the number that diverged. `options` are nutpie's."""
    model = compiled(problem.name)
    start = time.perf_counter()
    trace = nutpie.sample(
        model, chains=4, cores=num_cores(), seed=seed, progress_bar=False, **options
    )
    seconds = time.perf_counter() - start
    found = {name: trace.posterior[name].to_numpy() for name in problem.reference.samples}
    return its.Draws(**found, seconds=seconds), int(trace.sample_stats["diverging"].sum())


@cache
def compiled(name: str) -> Any:
    problem = its.problems()[name]
    assert problem.bandit.noise_sd == 1
    with pm.Model() as model:
        if problem.num_tasks > 1:
            _learners(problem)
        else:
            _one_task(problem)
    return nutpie.compile_pymc_model(model)


def _one_task(problem: its.FrozenProblem) -> None:
    bandit, expert = problem.bandit, problem.expert
    scales = 1.0 if bandit.blocks is None else _block_scales(bandit.blocks)
    sds = scales * np.sqrt(np.diag(bandit.prior_cov))
    theta = pm.Deterministic("theta", bandit.prior_mean + sds * pm.Normal("z", shape=bandit.dim))

    # The prior sd of a·θ among independent arms, which the default priors on β are scaled by.
    spread, centre, lapse = np.sqrt(1 - 1 / bandit.num_arms), theta, None
    if expert.bias is None:
        bias = pm.LogNormal("bias", 0, 0.6, shape=1)
        centre = theta + bias * pm.Normal("shared_error", shape=(1, bandit.dim))
        beta, lam, lapse = _crowd(spread, bias, problem.num_experts)
    elif expert.lam is None:
        beta, lam = default_competence(spread, 1)
    else:
        beta, lam = np.array([expert.beta]), np.array([expert.lam])
    error = pm.Normal("error", shape=(problem.num_experts, bandit.dim))
    belief = pm.Deterministic("belief", centre + scales * error / lam[:, None])

    logits = beta[:, None] * _values(bandit, belief)
    log_chances = logits - pt.logsumexp(logits, axis=1, keepdims=True)
    if lapse is not None:
        log_chances = pt.log(pt.exp(log_chances) * (1 - lapse) + lapse / bandit.num_arms)
    counts = np.array([np.bincount(x.arms, minlength=bandit.num_arms) for x in problem.demos])
    pm.Potential("choices", (counts * log_chances).sum())

    values = _values(bandit, theta[None])[0]
    totals = sum(np.bincount(x.arms, x.rewards, bandit.num_arms) for x in problem.demos)
    normaliser = {"gaussian": values**2 / 2, "bernoulli": pt.softplus(values)}[bandit.reward]
    pm.Potential("rewards", (totals * values - counts.sum(0) * normaliser).sum())


def _values(bandit: its.Bandit, thetas: Any) -> Any:
    """Of each arm, at each row of `thetas`."""
    if bandit.value is not None:
        height, place, log_width = (thetas[:, at, None] for at in range(3))
        return height * pt.exp(-(((bandit.actions[:, 0] - place) / pt.exp(log_width)) ** 2))
    is_identity = np.array_equal(bandit.actions, np.eye(bandit.dim))
    return thetas if is_identity else thetas @ bandit.actions.T


def _bent(gap: Any, below: float, above: float) -> Any:
    """Two slopes, with the corner between them rounded."""
    return (above + below) / 2 * gap + (above - below) / 2 * pt.sqrt(gap**2 + 0.25**2)


def _block_scales(blocks: Any) -> Any:
    """For each entry of θ."""
    names = list(dict.fromkeys(filter(None, blocks)))
    score = pm.Normal("block_score", shape=len(names))
    scales = pm.Deterministic(
        "block_scale", pt.sigmoid(np.log(0.03) + _bent(score - 0.8, 0.4, 2.5))
    )
    return pt.concatenate([[1.0], scales])[[[None, *names].index(x) for x in blocks]]


def default_competence(spread: Any, count: int) -> tuple[Any, Any]:
    """β and λ under `Expert()`, where the options' values have a prior sd of `spread`."""
    log_lam = pm.NormalMixture("log_lam", [TRUST, 1 - TRUST], np.log([20, 0.4]), 0.8, shape=count)
    lam = pm.Deterministic("lam", pt.exp(log_lam))
    decisiveness = pm.Gamma("decisiveness", alpha=4, beta=0.9, shape=count)
    return pm.Deterministic("beta", decisiveness / (spread * pt.sqrt(1 + lam**-2))), lam


def _crowd(spread: float, bias: Any, count: int) -> tuple[Any, Any, Any]:
    common = pm.Normal("population", shape=3)
    scores = (common[:, None] + pm.Normal("own", shape=(3, count))) / np.sqrt(2)
    lam = pm.Deterministic("lam", 4 * pt.exp(_bent(scores[1] + ndtri(TRUST), 2.5, 0.7)))
    believed_sd = spread * pt.sqrt(1 + bias**2 + lam**-2)
    beta = pm.Deterministic("beta", 3 * pt.exp(0.6 * scores[0]) / believed_sd)
    return beta, lam, pm.Deterministic("lapse", pt.sigmoid(-3.9 + 1.1 * scores[2]))[:, None]


def _learners(problem: its.FrozenProblem) -> None:
    """Each task has one person in it, who makes the same number of decisions."""
    count, width = problem.num_tasks, problem.bandit.num_arms
    beta, lam = problem.expert.beta, problem.expert.lam
    order = np.argsort(np.concatenate([x.tasks for x in problem.demos]), kind="stable")

    def by_task(columns: list[np.ndarray]) -> np.ndarray:
        return np.concatenate(columns)[order].reshape(count, -1)

    who = by_task([np.full(len(x), j) for j, x in enumerate(problem.demos)])[:, :1, None]
    chosen = np.eye(width)[by_task([x.arms for x in problem.demos])]  # (task, decision, arm)
    paid = chosen * by_task([x.rewards for x in problem.demos])[..., None]
    pulls, totals = chosen.cumsum(1) - chosen, paid.cumsum(1) - paid
    last, last_paid = (np.pad(x, [(0, 0), (1, 0), (0, 0)])[:, :-1] for x in (chosen, paid))

    odds = pm.LogNormal("odds", -1, 2)
    pm.Deterministic("common_share", odds / (1 + odds))
    common = pt.sqrt(odds) * pm.Normal("common", shape=width)
    theta = pm.Normal("theta", common, shape=(count, width))
    belief = theta + pm.Normal("error", shape=(count, width)) / lam

    score = pm.Normal("learning_score", shape=problem.num_experts)
    learning = pm.Deterministic("learning", 30 * pt.sigmoid(_bent(score, 2, 1.4) - np.log(30)))[who]
    haste, novelty, stay, win_stay = (
        pm.Normal(name, 0, 0.8, shape=problem.num_experts)[who]
        for name in ("haste", "novelty", "stay", "win_stay")
    )
    variance = 1 - 1 / width
    fading = learning**2 / (learning**2 + beta**2 * variance * (1 + lam**-2) / 4)
    kappa = 2 * pt.exp(-haste)
    logits = beta * (1 - fading * pulls / (kappa + pulls)) * belief[:, None]
    logits += learning / np.sqrt(variance + 0.5) * totals / (kappa + pulls)
    logits += novelty * pt.sqrt(1 + learning**2) * kappa / (kappa + pulls)
    logits += last * stay + win_stay * last_paid / (np.abs(last_paid) + 0.25)
    pm.Potential("choices", (chosen * logits).sum() - pt.logsumexp(logits, axis=2).sum())
    pm.Potential("rewards", (paid.sum(1) * theta - chosen.sum(1) * theta**2 / 2).sum())
