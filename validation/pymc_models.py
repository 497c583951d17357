"""The benchmark's problems in PyMC, sampled by nutpie. It shares no code with the package's model.

It follows docs/model.md and docs/crowds.md, for a prior covariance of I and a noise sd of 1.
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
    bandit, expert = problem.bandit, problem.expert
    assert np.array_equal(bandit.prior_cov, np.eye(bandit.dim)) and bandit.noise_sd == 1
    arms = range(bandit.num_arms)
    data = {
        "actions": bandit.actions,
        "prior_mean": bandit.prior_mean,
        "counts": [[(log.arms == arm).sum() for arm in arms] for log in problem.demos],
        "totals": [sum(x.rewards[x.arms == arm].sum() for x in problem.demos) for arm in arms],
    }
    kind = "crowd" if expert.bias is None else "trust" if expert.lam is None else "known"
    data |= {"beta_given": [expert.beta], "lam_given": [expert.lam]} if kind == "known" else {}
    model = compiled(kind, bandit.reward, len(problem.demos), *bandit.actions.shape)
    model = model.with_data(**{name: np.array(x, float) for name, x in data.items()})
    start = time.perf_counter()
    trace = nutpie.sample(
        model, chains=4, cores=num_cores(), seed=seed, progress_bar=False, **options
    )
    seconds = time.perf_counter() - start
    sites = ("theta", "belief", "beta", "lam", "lapse", "bias", "population", "shared_error")
    found = {name: trace.posterior[name].to_numpy() for name in sites if name in trace.posterior}
    return its.Draws(**found, seconds=seconds), int(trace.sample_stats["diverging"].sum())


@cache
def compiled(kind: str, reward: str, num_experts: int, num_arms: int, dim: int) -> Any:
    def given(name: str, *shape: int) -> Any:
        return pm.Data(name, np.ones(shape), shape=shape)

    with pm.Model() as model:
        actions, counts = given("actions", num_arms, dim), given("counts", num_experts, num_arms)
        theta = pm.Normal("theta", given("prior_mean", dim), shape=dim)
        # The prior sd of a·θ among independent arms, which the default priors on β are scaled by.
        spread, centre, lapse = np.sqrt(1 - 1 / num_arms), theta, None
        if kind == "known":
            beta, lam = given("beta_given", 1), given("lam_given", 1)
        elif kind == "trust":
            beta, lam = _trust(spread)
        else:
            bias = pm.LogNormal("bias", 0, 0.6, shape=1)
            centre = theta + bias * pm.Normal("shared_error", shape=(1, dim))
            beta, lam, lapse = _crowd(spread, bias, num_experts)
        error = pm.Normal("error", shape=(num_experts, dim))
        belief = pm.Deterministic("belief", centre + error / lam[:, None])
        logits = beta[:, None] * (belief @ actions.T)
        log_chances = logits - pt.logsumexp(logits, axis=1, keepdims=True)
        if lapse is not None:
            log_chances = pt.log(pt.exp(log_chances) * (1 - lapse) + lapse / num_arms)
        pm.Potential("choices", (counts * log_chances).sum())

        values, pulls = actions @ theta, counts.sum(0)
        normaliser = {"gaussian": values**2 / 2, "bernoulli": pt.softplus(values)}[reward]
        pm.Potential("rewards", given("totals", num_arms) @ values - pulls @ normaliser)
    return nutpie.compile_pymc_model(model)


def _trust(spread: float) -> tuple[Any, Any]:
    log_lam = pm.NormalMixture("log_lam", [TRUST, 1 - TRUST], np.log([20, 0.4]), 0.8, shape=1)
    lam = pm.Deterministic("lam", pt.exp(log_lam))
    decisiveness = pm.Gamma("decisiveness", alpha=4, beta=0.9, shape=1)
    return pm.Deterministic("beta", decisiveness / (spread * pt.sqrt(1 + lam**-2))), lam


def _crowd(spread: float, bias: Any, count: int) -> tuple[Any, Any, Any]:
    common = pm.Normal("population", shape=3)
    scores = (common[:, None] + pm.Normal("own", shape=(3, count))) / np.sqrt(2)
    # log λ rises with a slope of 2.5 and then of 0.7, and the corner between the two is rounded.
    gap = scores[1] + ndtri(TRUST)
    lam = pm.Deterministic("lam", 4 * pt.exp(1.6 * gap - 0.9 * pt.sqrt(gap**2 + 0.25**2)))
    believed_sd = spread * pt.sqrt(1 + bias**2 + lam**-2)
    beta = pm.Deterministic("beta", 3 * pt.exp(0.6 * scores[0]) / believed_sd)
    return beta, lam, pm.Deterministic("lapse", pt.sigmoid(-3.9 + 1.1 * scores[2]))[:, None]
