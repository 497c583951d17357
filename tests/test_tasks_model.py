"""Several tasks: the fast route's density and frame against the NumPyro model."""

from dataclasses import replace

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.flatten_util import ravel_pytree
from numpyro.infer.util import log_density
from scipy.special import softmax
from scipy.stats import norm, poisson

import ppl_its as its
from ppl_its.inference.fast import task_frame_fit
from ppl_its.model.tasks import attenuation, competence
from ppl_its.problem import Problem
from ppl_its.runtime import index

import parts

DEFAULT = its.Expert(bias=None, lapse=None, habit=None)
# Each expert has tasks with several choices and with one, and nobody chose in the task "e".
TASKS = [list("aaabcc"), list("abbbdd"), list("ddca")]


def logs(experts, rng, rewards=None, **columns):
    return [
        its.Demonstrations(
            rng.integers(2, size=len(tasks)),
            None
            if rewards is None
            else np.where(np.arange(len(tasks)), rewards(len(tasks)), np.nan),
            expert=expert,
            tasks=tasks,
            **{name: make(len(tasks)) for name, make in columns.items()},
        )
        for expert, tasks in zip(experts, TASKS, strict=True)
    ]


def defaults(rng):
    priors = {"prior_scale": dist.LogNormal(0.3, 1.0), "noise_sd": dist.LogNormal(0.0, 1.0)}
    bandit = its.Bandit.independent(
        3, prior_mean=dist.Normal(2.0, 3.0), prior_cov=[1, 2, 3], **priors
    )
    experts = [DEFAULT, replace(DEFAULT, group="north"), its.Expert()]
    demos = logs(experts, rng, lambda n: rng.normal(size=n), counts=lambda n: 1 + np.arange(n) % 2)
    return bandit, demos, its.History([0, 2, 2], [0.5, 1.0, 3.0], tasks=list("eea"))


def known(rng):
    actions, cov = rng.normal(size=(4, 2)), [[2.0, 0.5], [0.5, 1.0]]
    bandit = its.Bandit(
        actions, prior_mean=[1, -1], prior_cov=cov, reward="bernoulli", costs=True, common_share=0.3
    )
    experts = [
        its.Expert(beta=2.0, lam=1.5, bias=0.5, habit=0.4),
        its.Expert(beta=dist.Normal(), lam=np.inf, bias=0.2, lean=[0.3, -0.2]),
        its.Expert(lam=dist.LogNormal(), habit=dist.HalfNormal()),
    ]

    def offers(n):
        return np.c_[np.ones((n, 2)), rng.integers(2, size=(n, 2))]

    return bandit, logs(experts, rng, lambda n: rng.integers(2, size=n), available=offers), None


def contexts(rng):
    bandit = its.Bandit.contextual(2, reward="student_t", noise_sd=dist.LogNormal())
    demos = logs(
        [DEFAULT] * 3,
        rng,
        lambda n: rng.normal(size=n),
        features=lambda n: rng.normal(size=(n, 3, 2)),
    )
    return bandit, demos, None


def with_parts(rng):
    bandit = its.Bandit.independent(3, prior=parts.sparse, reward=parts.heavy)
    experts = [its.Expert(choice=parts.careless), its.Expert(belief=parts.hazy), DEFAULT]
    return bandit, logs(experts, rng, lambda n: rng.normal(size=n)), None


def by_expert(sample, evidence):
    """The sites as `numpyro_model` names them."""
    model = evidence.model
    cohorts = (*model.experts, *model.groups)
    stacked = {"beta", "lam", "belief", *(name for x in cohorts for name in x.centres)}
    sites = {name: x for name, x in sample.items() if name not in stacked}
    for cohort in cohorts:
        sites |= {f"{k}_{j}": sample[k][j] for k in cohort.centres for j in cohort.members}
    for cohort in model.beliefs.cohorts:
        sites |= {f"belief_{at}": sample["belief"][at] for at in cohort.members}
    return sites


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "few"), [(defaults, 0), (known, 10_000), (contexts, 0), (with_parts, 10_000)]
)
def test_the_density_is_numpyros(case, few, monkeypatch):
    monkeypatch.setattr(index, "FEW_ENTRIES", few)  # Both ways of taking rows.
    arguments = case(np.random.default_rng(0))
    with jax.enable_x64(True):
        evidence = its.evidence(*arguments)

        @jax.jit
        def both(key, sign):
            sample = evidence.prior_sample(key)
            sample["signal"] = sign * sample.get("signal", 0.0)
            theirs = log_density(its.numpyro_model, arguments, {}, by_expert(sample, evidence))[0]
            return evidence.log_density(sample), theirs

        for seed in range(4):
            ours, theirs = both(jax.random.key(seed), (-1.0) ** seed)
            assert np.isfinite(ours)
            np.testing.assert_allclose(ours, theirs, rtol=1e-9)


def test_the_likelihood_is_that_of_the_manual():
    """Ann chooses twice in the task a and once in b, and Bob once in b."""
    expert = its.Expert(beta=2.0, lam=1.5, bias=0.5, habit=0.4, lapse=0.1)
    demos = [
        its.Demonstrations([0, 2, 1], [0.3, None, -1.0], expert=expert, tasks=list("aab")),
        its.Demonstrations([2], expert=replace(expert, bias=0.25), tasks="b"),
    ]
    rng = np.random.default_rng(0)
    shapes = {"theta": (2, 3), "common": (3,), "shared_error": (2, 3), "lean": (2, 3)}
    sample = {name: rng.normal(size=x) for name, x in (shapes | {"error": (1, 3)}).items()}
    theta, shared, lean = sample["theta"], sample["shared_error"], 0.4 * sample["lean"]
    blur = 1 / np.sqrt(1 + 6 * (2 / 1.5 / np.pi) ** 2)
    repeated = theta[0] + 0.5 * shared[0] + lean[0] + sample["error"][0] / 1.5
    lone = blur * (theta[1] + np.outer([0.5, 0.25], shared[1]) + lean)
    chances = 0.9 * softmax(2 * np.array([repeated, repeated, *lone]), axis=1) + 0.1 / 3
    expected = np.log(chances[range(4), [0, 2, 1, 2]]).sum()
    expected += norm.logpdf([0.3, -1.0], [theta[0, 0], theta[1, 1]]).sum()
    with jax.enable_x64(True):
        evidence = its.evidence(its.Bandit.independent(3, common_share=0.2), demos)
        found = jax.jit(type(evidence).log_likelihood)(evidence, sample)
    assert float(found) == pytest.approx(expected, rel=1e-12)


@pytest.mark.slow
def test_a_frame_is_a_change_of_variables_whatever_it_has_learned():
    rng = np.random.default_rng(1)
    bandit, demos, history = defaults(rng)
    # One group that chose in every task, so that the frame also rotates θ and the shared errors.
    demos = [replace(log, expert=DEFAULT) for log in demos]
    history = replace(history, tasks=list("dda"))
    with jax.enable_x64(True):
        evidence = its.evidence(bandit, demos, history)
        shapes = jax.eval_shape(lambda: task_frame_fit.learn(evidence))
        frame = jax.tree.map(lambda x: rng.uniform(0.1, 0.6, x.shape), shapes)

        def sites(z):
            sample = frame.sample(z, evidence)
            return ravel_pytree([sample[name] for name in ("theta", *evidence.inferred)])[0]

        @jax.jit
        def measured(z):
            sample = frame.sample(z, evidence)
            densities = frame.log_density(z, evidence), evidence.log_density(sample)
            return *densities, jax.jacfwd(sites)(z), frame.position(sample, evidence)

        z = 0.5 * rng.normal(size=frame.size)
        ours, plain, jacobian, back = map(np.array, measured(z))
    np.testing.assert_allclose(ours, plain + np.linalg.slogdet(jacobian)[1], rtol=1e-9)
    np.testing.assert_allclose(back, z, atol=1e-7)


@pytest.mark.parametrize("values", [[0.0, 1.0], [0.0, 3.0], [2.0, 1.0, 0.0, -1.0, 0.5]])
@pytest.mark.parametrize("error", [0.5, 1.0, 3.0])
def test_a_lone_choice_has_nearly_the_chances_that_a_gaussian_error_gives(values, error):
    noise = np.random.default_rng(0).normal(size=(200_000, len(values)))
    exact = softmax(values + error * noise, axis=1).mean(0)
    assert np.abs(softmax(float(attenuation(error, 1.0)) * np.array(values)) - exact).max() < 0.025


@pytest.mark.parametrize(("beta", "lam"), [(5.0, 10.0), (5.0, 1 / 3), (-2.0, 1.0)])
def test_a_signal_and_a_surplus_give_back_beta_and_lam(beta, lam):
    signal = beta / np.sqrt(1 + 6 * (beta / lam / np.pi) ** 2)
    surplus = np.sqrt(beta**2 * (1 + lam**-2) - signal**2)
    found = competence(signal, surplus, 1.0, np.array([0.0, 1.0, 1.0]))
    np.testing.assert_allclose(found, [beta, 1 / lam], rtol=1e-5)


def test_the_evidence_grows_with_the_rows_and_not_with_experts_times_tasks():
    def numbers(tasks, experts):
        rows = np.arange(4 * tasks)
        demos = [
            its.Demonstrations(own % 3, own / 7, expert=DEFAULT, tasks=own // 4)
            for own in (rows[rows // 2 % experts == j] for j in range(experts))
        ]
        evidence = its.evidence(its.Bandit.independent(3), demos)
        return sum(np.size(x) for x in jax.tree.leaves(evidence))

    assert numbers(1000, 100) < 10.1 * numbers(100, 10)


@pytest.mark.parametrize("reward", ["gaussian", "poisson"])
def test_several_tasks_take_new_rewards_and_forget_old_ones(reward):
    settings = {"noise_ratios": [1.0, 2.0], "noise_sd": 0.7} if reward == "gaussian" else {}
    bandit = its.Bandit.independent(2, reward=reward, **settings)
    old = its.History([0, 0, 1], [1, 4, 2], tasks=list("aab"))
    new = its.History([0, 1, 1], [0, 3, 1], tasks=list("aab"))
    theta = np.array([[0.3, -0.2], [0.9, 0.4]])

    def by_hand(history):
        arms = np.array(history.arms, int)
        values = theta[[0, 0, 1], arms]
        if reward == "poisson":
            return poisson.logpmf(history.rewards, np.exp(values)).sum()
        ratios = np.array(settings["noise_ratios"])[arms]
        return norm.logpdf(history.rewards, values, 0.7 * ratios).sum()

    with jax.enable_x64(True):
        target = its.evidence(bandit, history=old).discount(rewards=np.array(0.5))
        target = target.observe(Problem.of(bandit, history=new).rows, target.actions)
        found = target.rewards.log_likelihood(theta, target.typical)
    assert float(found) == pytest.approx(0.5 * by_hand(old) + by_hand(new))
