"""Expected improvement against independent answers, and then in agents and in runs."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

import ppl_its as its
from ppl_its.policies.improvement import gains

from cases import MAX_Z


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def outlook(values, trials, *, weights=None, offered=None, top=1):
    count, arms = np.shape(values)
    weights = np.full(count, 1 / count) if weights is None else weights
    offered = np.ones(arms, bool) if offered is None else offered
    fields = np.asarray(values, float), weights, offered, 0, 1.0, np.asarray(trials, float), top
    return its.Outlook(*map(jnp.asarray, fields))


def batch(view):
    scores = np.array(jax.jit(its.Improvement())(jax.random.key(0), view))
    return np.argsort(-scores)[: int(view.top)].tolist()


def test_an_untried_arms_gain_is_the_closed_form_for_gaussians():
    mean, sd, count = np.array([1.0, 0.5, -1.0, 1.4]), np.array([0.3, 1.0, 2.0, 0.1]), 100_000
    values = np.random.default_rng(0).normal(mean, sd, (count, 4))
    view = outlook(values, [1, 0, 0, 0])
    gap, spread = mean[1:] - mean[0], np.hypot(sd[1:], sd[0])
    expected = gap * norm.cdf(gap / spread) + spread * norm.pdf(gap / spread)
    found = np.array(jax.jit(gains)(view, view.trials))[1:]
    assert (np.abs(found - expected) < MAX_Z * spread / math.sqrt(count)).all()


@pytest.mark.parametrize("tried", [[], [3], [3, 11]], ids=str)
def test_each_arm_of_a_batch_adds_most_to_the_expected_best(tried):
    rng = np.random.default_rng(1)
    values = rng.normal(size=(200, 6)) @ rng.normal(size=(6, 30)) + rng.normal(size=30)
    weights = rng.dirichlet(np.ones(200))
    offered = rng.random(30) < 0.8
    offered[tried] = False  # They set the mark all the same.
    expected = list(tried)
    for _ in range(5):
        free = [arm for arm in np.flatnonzero(offered) if arm not in expected]
        expected.append(max(free, key=lambda arm: weights @ values[:, [*expected, arm]].max(1)))
    trials = np.bincount(tried, minlength=30)
    view = outlook(values, trials, weights=weights, offered=offered, top=5)
    assert batch(view) == expected[len(tried) :]


def test_where_no_draw_shows_a_gain_the_closest_arm_comes_first_and_a_twin_last():
    leader = np.array([5.0, 5.2])
    values = np.column_stack([leader, leader, [4.0, 4.1], [1.0, 4.9], [9.0, 9.0]])
    view = outlook(values, [1, 0, 0, 0, 0], offered=np.array([0, 1, 1, 1, 0], bool), top=3)
    assert batch(view) == [3, 2, 1]


def searcher(count=40, costs=False, **options):
    bandit = its.Bandit.independent(count, noise_sd=0.01, costs=costs)
    return its.Agent(bandit, policy="improvement", seed=0, **options)


@pytest.mark.slow
def test_a_search_repeats_no_arm_that_is_logged_updated_or_pending(tmp_path):
    agent = searcher(demos=its.Demonstrations([0, 1], [0.3, 0.2]))
    agent.update(2, 0.4)
    first = agent.decide(1, k=5)
    assert first.propensity.tolist() == [1] * 5
    agent.save(tmp_path / "agent")
    agent = its.Agent.load(tmp_path / "agent")
    arms = [0, 1, 2, *first.arm, *agent.decide(4).arm, *agent.decide(2, k=3).arm]
    assert len(set(arms)) == len(arms) == 18


@pytest.mark.slow
@pytest.mark.parametrize("costs", [False, True])
def test_a_search_starts_from_the_arms_that_look_best(costs):
    bandit = its.Bandit.independent(40, prior_mean=np.arange(40.0), prior_cov=0.01, costs=costs)
    agent = its.Agent(bandit, policy="improvement", seed=0)
    assert agent.select(k=1) == [0 if costs else 39]


@pytest.mark.slow
def test_once_all_arms_are_tried_the_trials_go_to_those_that_may_be_best():
    means, rng = np.array([1.0, 0.9, -2.0]), np.random.default_rng(0)
    agent = its.Agent(its.Bandit.independent(3), policy="improvement", seed=0)
    arms = []
    for _ in range(100):
        arms.append(agent.select())
        agent.update(arms[-1], rng.normal(means[arms[-1]]))
    assert np.bincount(arms)[:2].min() > 30


@pytest.mark.slow
def test_a_search_finds_a_better_arm_in_few_trials_than_thompson_sampling():
    world = its.Scenario(num_arms=40, dim=5, horizon=8, noise_sd=0.1, num_demos=0)

    def regret_of_the_best_tried(policy):
        regret = its.simulate(world, method="partial", policy=policy, num_runs=1200).regret
        return np.diff(regret.values, prepend=0).min(1)

    gap = regret_of_the_best_tried("thompson") - regret_of_the_best_tried("improvement")
    assert gap.mean() > MAX_Z * gap.std() / math.sqrt(len(gap))


def test_redrawn_values_follow_the_models_density_given_what_the_choices_bear_on():
    rng = np.random.default_rng(0)
    root = np.array([[2.0, 0, 0], [0, 1.5, 0], [0, -1.0, 3.0]])
    options = {"prior_mean": [1, 0, -1], "prior_cov": root @ root.T, "prior_scale": 0.7}
    bandit = its.Bandit(rng.normal(size=(4, 3)), blocks=[None, "bend", "bend"], **options)
    demos = [
        its.Demonstrations([0, 2], [0.5, -1.0], expert=its.Expert(bias=None, group=group))
        for group in "ab"
    ]
    target = its.evidence(bandit, demos)
    sample = jax.jit(target.prior_sample)(jax.random.key(0))
    sds = 0.7 * jnp.array([1.0, *sample["block_scale"].repeat(2)])
    whitener = jnp.linalg.inv(sds[:, None] * jnp.linalg.cholesky(root @ root.T))

    def log_density(step):
        """The beliefs stay, and so does θ plus each group's error."""
        errors = sample["shared_error"] - whitener @ step / sample["bias"][:, None]
        return target.log_density(
            sample | {"theta": sample["theta"] + step, "shared_error": errors}
        )

    cov = np.linalg.inv(-jax.jit(jax.hessian(log_density))(jnp.zeros(3)))
    mean = sample["theta"] + cov @ jax.jit(jax.grad(log_density))(jnp.zeros(3))
    count = 20_000
    theta = jax.jit(lambda key: target.redrawn(key, sample, count))(jax.random.key(1))
    scores = np.linalg.solve(np.linalg.cholesky(cov), np.asarray(theta - mean).T)
    assert np.abs(scores.mean(1)).max() < MAX_Z / math.sqrt(count)
    assert np.abs(np.cov(scores) - np.eye(3)).max() < MAX_Z * math.sqrt(2 / count)


def test_few_rewards_among_pairs_of_categories_keep_their_sums():
    """Where a pair's column was 0 but for rounding, the sums once lost all their digits."""
    levels = {"base": [*"abcd"], "ligand": [*"efghijklmnop"], "solvent": [*"qrst"]}
    arms = pd.MultiIndex.from_product(levels.values(), names=list(levels)).to_frame(index=False)
    arms["arm"] = arms.sum(axis=1)
    tried = arms[["arm"]].sample(5, random_state=0).assign(reward=[38.0, 21.0, 0.0, 1.0, 5.0])
    bandit = its.read_log(tried, arms=arms, features=list(levels)).bandit()
    target = its.evidence(bandit, history=its.History(tried.arm, tried.reward))
    squares = target.rewards.residual_squares(np.zeros(bandit.dim))
    assert squares == pytest.approx((tried.reward**2).sum(), rel=1e-9)
    assert np.abs(target.rewards.origin).max() < 1000


@pytest.mark.slow
def test_a_search_that_redraws_goes_on_alike_after_saving(tmp_path):
    history = its.History([0, 1], [0.3, 1.0])
    bandit = its.Bandit(np.random.default_rng(0).normal(size=(30, 3)))
    agent = its.Agent(bandit, history=history, policy="improvement", seed=0)
    first = agent.decide(1, k=5)
    assert not {0, 1} & set(first.arm)
    assert agent.health["draws"] == 16
    agent.save(tmp_path / "agent")
    twin = its.Agent.load(tmp_path / "agent", resume=True)
    assert twin.select(k=10) == agent.select(k=10)
