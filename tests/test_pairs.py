"""Tasks, parts and whole models with costs, ratios of noise and counts, on either route.

Each fit, its predictions and its export are held against importance sampling in SciPy. The other
pairs are with their subjects: test_every_fit, test_agent_models, test_compare, test_calibration,
test_simulate and test_replay.
"""

from typing import NamedTuple

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats
from scipy.special import softmax

import ppl_its as its

import cases
import parts

ARMS = np.array([0, 0, 1, 1, 0])
COSTS = np.array([-0.8, 0.1, 0.9, -0.5, 0.4])
COUNTS = np.array([2, 1, 1, 2, 1])
TASKS = np.array([0, 0, 0, 1, 1])
RATIOS = np.array([1.0, 2.0])
BETA, LAM = 1.5, 2.0
NEW_ARM, NEW_COST = 1, 0.3  # a later decision, in the first task

pytestmark = pytest.mark.slow


class Case(NamedTuple):
    model: str  # "paper", "parts" or "whole"
    num_tasks: int
    fast: bool

    @property
    def tasks(self):
        return TASKS if self.num_tasks > 1 else np.zeros_like(TASKS)

    def demos(self, arms, costs, tasks, counts=None):
        expert = its.Expert(beta=BETA, lam=LAM)
        if self.model == "parts":
            expert = its.Expert(beta=BETA, choice=parts.careless, belief=parts.hazy)
        names = None if self.num_tasks == 1 else [f"task {x}" for x in tasks]
        return its.Demonstrations(arms, costs, expert=expert, counts=counts, tasks=names, name="Al")

    def whole(self, bandit, demos, history):
        shape = (self.num_tasks, 2) if self.num_tasks > 1 else (2,)
        theta = numpyro.sample("theta", dist.Normal(0.7, 0.6).expand(shape).to_event(len(shape)))
        its.likelihood(theta, bandit, demos, history)


class Draws(NamedTuple):
    """Of what the likelihood needs."""

    theta: np.ndarray  # (n, T, 2)
    belief: np.ndarray  # (n, T, 2)
    slip: np.ndarray | None  # (n, 1)
    spread: np.ndarray | None  # (n, 1)

    def chances(self, tasks, arms):
        aim = softmax(-BETA * self.belief, axis=2)[:, tasks, arms]
        return aim if self.slip is None else (1 - self.slip) * aim + self.slip / 2

    def densities(self, tasks, arms, costs):
        means = self.theta[:, tasks, arms]
        if self.spread is None:
            return stats.norm.pdf(costs, means, RATIOS[arms])
        return stats.t.pdf(costs, 3, means, self.spread)


def prior_draws(case, count=600_000):
    rng = np.random.default_rng(0)
    shape = (count, case.num_tasks, 2)
    if case.model == "parts":
        theta = rng.logistic(size=shape)
        belief = theta + 0.3 * rng.standard_t(4, shape)
        return Draws(theta, belief, rng.beta(1, 9, (count, 1)), np.abs(rng.normal(size=(count, 1))))
    if case.model == "whole":
        theta = rng.normal(0.7, 0.6, shape)
    else:  # A common share of a half makes what the tasks share as wide as what each adds.
        theta = rng.normal(size=shape) + rng.normal(size=(count, 1, 2))
    return Draws(theta, theta + rng.normal(size=shape) / LAM, None, None)


class Fitted(NamedTuple):
    case: Case
    posterior: its.Posterior
    prior: Draws
    weights: np.ndarray  # of the prior's draws


@pytest.fixture(
    scope="module",
    params=[
        Case("paper", 2, fast=True),
        Case("paper", 2, fast=False),
        Case("parts", 1, fast=False),
        Case("parts", 2, fast=True),
        Case("whole", 1, fast=False),
        Case("whole", 2, fast=True),
    ],
    ids=str,
)
def fitted(request):
    case = request.param
    settings = {"noise_ratios": RATIOS}
    if case.model == "parts":
        settings = {"prior": parts.bell, "reward": parts.heavy}
    elif case.model == "paper":
        settings["common_share"] = 0.5
    posterior = its.fit(
        its.Bandit.independent(2, costs=True, **settings),
        case.demos(ARMS, COSTS, TASKS, COUNTS),
        model=case.whole if case.model == "whole" else None,
        fast=case.fast,
        sampler=its.NUTS(target_accept=0.95) if case.model == "parts" else "nuts",
    )
    prior = prior_draws(case)
    terms = prior.chances(case.tasks, ARMS) * prior.densities(case.tasks, ARMS, COSTS)
    weights = (terms**COUNTS).prod(1)
    return Fitted(case, posterior, prior, weights / weights.sum())


def test_the_fit_matches_importance_sampling(fitted):
    theta = fitted.posterior.theta.reshape(4, 1000, -1, 2)
    with np.errstate(divide="ignore"):
        log_weights = np.log(fitted.weights)
    for task in range(fitted.case.num_tasks):
        reference = cases.weighted_reference(fitted.prior.theta[:, task], log_weights, -np.eye(2))
        cases.assert_matches(theta[:, :, task], -np.eye(2), reference)
        cheapest = (theta[:, :, task].argmin(2) == 0).mean()
        assert np.reshape(fitted.posterior.prob_best, (-1, 2))[task, 0] == pytest.approx(cheapest)


def test_a_later_decision_is_predicted_as_importance_sampling_does(fitted):
    case, posterior, prior, weights = fitted
    found = np.exp(posterior.log_predictive(case.demos([NEW_ARM], [NEW_COST], [0]))).iloc[0]
    terms = {
        "choice": prior.chances([0], [NEW_ARM]),
        "reward": prior.densities([0], [NEW_ARM], NEW_COST),
    }
    for name, term in terms.items():
        mean = weights @ term[:, 0]
        variance = weights @ (term[:, 0] - mean) ** 2
        error = np.sqrt(variance * (1 / posterior.diagnostics.min_ess + weights @ weights))
        assert abs(found[name] - mean) < cases.MAX_Z * error


def test_arviz_has_each_draws_likelihood_of_each_decision(fitted):
    case, posterior, _, _ = fitted
    sites = posterior.draws
    belief = sites["belief"] if "belief" in sites else sites["theta"] + sites["error"] / LAM
    belief = belief.reshape(4000, case.num_tasks, 2)
    slip, spread = (sites[k].reshape(-1, 1) if k in sites else None for k in ("slip", "spread"))
    draws = Draws(sites["theta"].reshape(belief.shape), belief, slip, spread)
    found = posterior.to_arviz()["log_likelihood"]
    tasks, arms, costs = (np.repeat(x, COUNTS) for x in (case.tasks, ARMS, COSTS))
    expected = {
        "choices": draws.chances(tasks, arms),
        "rewards": draws.densities(tasks, arms, costs),
    }
    for name, terms in expected.items():
        np.testing.assert_allclose(np.exp(found[name]).values.reshape(4000, -1), terms, rtol=1e-6)
