"""Samplers that a comparison could flatter or wrong, on posteriors that are known."""

import warnings
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from jax import random
from numpyro.infer.autoguide import AutoNormal
from scipy.special import logsumexp
from scipy.stats import norm

import ppl_its as its

import shapes
from cases import MAX_Z, assert_same_distribution, mean_and_error
from faulty import BANDIT, DEMOS, FromThePrior, IgnoresChoices, stores

pytestmark = pytest.mark.slow


def test_mean_field_shrinks_as_in_closed_form_unless_it_asks_for_our_frame():
    features = np.array([[1.0, 0.9], [0.9, 1.0]])
    history = its.History([0, 1] * 30, np.sin(np.arange(60)))
    design = features[history.arms.astype(int)]
    precision = np.eye(2) + design.T @ design
    covariance = np.linalg.inv(precision)
    mean = covariance @ design.T @ history.rewards
    truth = np.random.default_rng(0).multivariate_normal(mean, covariance, (4, 1000))
    samplers = {x: its.from_numpyro(AutoNormal, coordinates=x) for x in ("model", "whitened")}
    table = its.compare(
        its.Bandit(features), None, history, samplers=samplers, reference=its.Draws(truth)
    )
    assert list(table.coordinates) == list(samplers)
    expected = [(precision[0, 0] * covariance[0, 0]) ** -0.5, 1.0]
    assert round(expected[0], 2) == 0.22
    # Each side's sd has a relative standard error of 1 / √(2 × 4000).
    assert (abs(table.sd_ratio / expected - 1) < MAX_Z / 4000**0.5).all()
    assert "differs: sds" in table.verdict["model"]
    # Each of 3000 steps takes 8 gradients, once for a chain of 1000 draws. Our frame costs more.
    assert table.gradients["model"] == 24 < table.gradients["whitened"]


@dataclass(frozen=True)
class Langevin:
    """One MALA step for each draw, from 0. It has no `frame_position`."""

    step_size: float = 0.02
    approximate = False

    def init(self, key, evidence):
        return jnp.zeros(evidence.frame(coordinates="model").size)

    def draw(self, key, z, evidence):
        frame, keys = evidence.frame(coordinates="model"), random.split(key)
        slope = jax.value_and_grad(lambda z: frame.log_density(z, evidence))
        noise, (old, gradient) = random.normal(keys[0], z.shape), slope(z)
        moved = z + self.step_size * gradient + (2 * self.step_size) ** 0.5 * noise
        new, back = slope(moved)
        reverse = ((z - moved - self.step_size * back) ** 2).sum() / (4 * self.step_size)
        gain = new - old - reverse + (noise**2).sum() / 2
        z = jnp.where(jnp.log(random.uniform(keys[1])) < gain, moved, z)
        return frame.sample(z, evidence), z, {}


def test_a_carried_chain_is_measured_as_a_run_uses_it():
    world = its.Scenario(num_arms=2, num_demos=1, beta=0.0, horizon=2)
    options = {"reference": "exact", "steps": [1], "num_runs": 2}
    found = its.compare(world, samplers=Langevin(), **options).iloc[0]
    # One step has the sd √(2 × 0.02). The log's one reward leaves the posterior sds of 1 and √½.
    expected = 0.2 * (1 + 2**0.5) / 2
    assert abs(found.sd_ratio / expected - 1) < MAX_Z / (2 * 1000) ** 0.5
    assert (found.coordinates, found.gradients, found.densities) == ("model", 2, 0)


MEANS = np.array([0.0, 3.0, 3.0])


def wide(bandit, demos, history):
    theta = numpyro.sample("theta", dist.Normal(MEANS, 2.0).to_event(1))
    its.likelihood(theta, bandit, demos, history)


@dataclass(frozen=True)
class Stubborn:
    """It stays within a tenth of the sd of `wide`'s prior, and so always takes the first arm."""

    def init(self, key, evidence):
        return ()

    def draw(self, key, state, evidence):
        return {"theta": MEANS + 0.2 * random.normal(key, (3,))}, state, {}


def test_a_whole_model_of_costs_is_followed_along_runs():
    world = its.Scenario(num_arms=3, num_demos=0, horizon=10, costs=True)
    options = {"model": wide, "reference": "laplace", "steps": [1, 10], "num_runs": 2}
    table = its.compare(world, samplers=Stubborn(), **options).loc["Stubborn"]
    # Before any pull the posterior is the model's prior, and not the world's.
    assert abs(table.sd_ratio[1] / 0.1 - 1) < MAX_Z / (2 * 4000) ** 0.5
    prior = np.random.default_rng(0).normal(MEANS, 2.0, (200_000, 3))
    missed = (prior.argmin(1) != 0).mean()
    assert abs(table.prob_best_tv[1] - missed) < MAX_Z * (missed * (1 - missed) / 8000) ** 0.5
    # The reference has learned from the pulls since then.
    assert table.mean_error[10] > 10 * table.mean_error[1]
    runs = its.simulate(world, method=Stubborn(), model=wide, num_runs=2, record="theta")
    lost = runs.theta.values[:, 0] - runs.theta.values.min(1)
    np.testing.assert_allclose(table.regret, np.array([1, 10]) * lost.mean())


@dataclass(frozen=True)
class Wasteful(IgnoresChoices):
    """It takes 40 densities to start, and then 7 densities and 3 gradients for each draw."""

    def init(self, key, evidence):
        frame = evidence.frame(coordinates="model")
        points = random.normal(key, (4, 10, frame.size))
        return jax.vmap(jax.vmap(lambda z: frame.log_density(z, evidence)))(points).sum()

    def draw(self, key, state, evidence):
        frame = evidence.frame(coordinates="model")

        def density(z):
            return frame.log_density(z, evidence)

        points = random.normal(key, (7, frame.size))
        total = jax.lax.map(density, points).sum() + jax.vmap(jax.grad(density))(points[:3]).sum()
        return frame.sample(points[0], evidence), state + total, {}


@pytest.mark.parametrize(("model", "num_draws"), [(None, 1000), (its.numpyro_model, 20)])
@pytest.mark.filterwarnings("ignore::ppl_its.InferenceWarning")
def test_gradients_and_densities_are_counted_exactly(model, num_draws):
    reference = its.Draws(np.random.default_rng(0).standard_normal((4, 500, 2)))
    options = {"reference": reference, "model": model, "num_draws": num_draws}
    found = its.compare(BANDIT, DEMOS, samplers=Wasteful(), **options).iloc[0]
    assert (found.gradients, found.densities) == pytest.approx((3, 7 + 40 / num_draws))


SHORT = replace(DEMOS, arms=list("aab"), rewards=[1.0, np.nan, np.nan])


def test_an_importance_samplers_weights_are_used_in_a_fit_and_a_comparison():
    samplers = {"weighted": FromThePrior(), "proposal": FromThePrior(weighs=False)}
    table = its.compare(BANDIT, SHORT, samplers=samplers, reference="exact")
    assert [x.startswith("differs") for x in table.verdict] == [False, True]
    assert table.densities["weighted"] == 1
    post = its.fit(BANDIT, SHORT, sampler=FromThePrior(), seed=1)
    assert_same_distribution(post.theta, table.attrs["posteriors"]["reference"].theta)
    assert post.diagnostics.extra["pareto_k"] < 0.5
    assert post.diagnostics.min_ess < 3000  # Uneven weights cost effective draws.


def test_an_importance_sampler_is_calibrated_by_its_weights():
    options = {"num_datasets": 300, "num_draws": 19}
    result = its.calibrate(BANDIT, SHORT, sampler=FromThePrior(), thin=20, **options)
    assert result.passed, result.verdict
    assert not its.calibrate(BANDIT, SHORT, sampler=FromThePrior(False), thin=1, **options).passed


# Now and then the log is so unlikely that few of a decision's candidates carry any weight.
@pytest.mark.filterwarnings("ignore:.*did not converge")
def test_an_importance_sampler_decides_by_its_weights():
    world, runs = its.Scenario(num_arms=2, num_demos=2, beta=1.0, horizon=3), 400
    exact, weighted, blind = (
        its.simulate(world, method=x, num_runs=runs).regret.isel(step=-1).values
        for x in ("exact", FromThePrior(), FromThePrior(weighs=False))
    )
    scores = [(x - exact).mean() / (x - exact).std() * runs**0.5 for x in (weighted, blind)]
    assert abs(scores[0]) < MAX_Z < scores[1]


def reversed_means(bandit, demos, history):
    """The expert follows θ, and each arm pays the opposite."""
    theta = numpyro.sample("theta", dist.Normal().expand([2]).to_event(1))
    means = numpyro.deterministic("arm_mean", -bandit.actions @ theta)
    arms = np.array([0, 0, 1, 0, 2, 0])
    numpyro.sample("choices_0", dist.Categorical(logits=-means), obs=arms)


def test_a_whole_model_keeps_its_own_arm_mean():
    options = {"model": reversed_means, "sampler": "elliptical"}
    post = its.fit(BANDIT, DEMOS, **options)
    means = post.samples["arm_mean"].reshape(-1, 3)
    chances = np.bincount(means.argmax(1), minlength=3) / len(means)
    assert chances[0] < 0.1
    np.testing.assert_allclose(post.prob_best, chances)
    np.testing.assert_allclose(post.summary()[["mean", "prob_best"]].T, [means.mean(0), chances])
    expert = post.experts().iloc[0]
    assert expert.prob_picks_best < 1 / 3
    assert expert.gain < 0
    exported = post.to_arviz().posterior["arm_mean"]
    np.testing.assert_array_equal(exported.sel(arm="b"), post.samples["arm_mean"][..., 1])
    with pytest.raises(its.InputError, match="says nothing of other features"):
        post.predict(BANDIT.actions + 0.1)

    by_theta = its.Draws(post.theta, arm_mean=-post.samples["arm_mean"])
    options = {"model": reversed_means, "reference": post}
    table = its.compare(BANDIT, DEMOS, samplers=by_theta, **options)
    assert table.verdict.item().startswith("differs: chances of being best")
    with pytest.raises(its.InputError, match="both need it"):
        its.compare(BANDIT, DEMOS, samplers=its.Draws(post.theta), **options)
    sizes = {"num_datasets": 100, "num_draws": 19, "thin": 3}
    result = its.calibrate(BANDIT, DEMOS, model=reversed_means, sampler="elliptical", **sizes)
    assert result.table.passed["arm_mean['a']"]


@dataclass(frozen=True)
class FailsOnUnanimity:
    """Exact, unless the expert always chose one arm: then it ignores the choices."""

    independent = True

    def init(self, key, evidence):
        return its.Exact().init(key, evidence)

    def draw(self, key, state, evidence):
        sample, state, info = its.Exact().draw(key, state, evidence)
        blind = IgnoresChoices().draw(key, 0.0, evidence)[0]
        counts = evidence.choices.counts
        is_sharp = counts.max() == counts.sum()
        return {k: jnp.where(is_sharp, blind[k], x) for k, x in sample.items()}, state, info


def test_calibration_on_sharp_experts_sees_a_sampler_that_fails_only_there():
    demos = its.Demonstrations(["a"] * 8, expert=its.Expert(beta=1.0, lam=2.0))

    def passes(sampler, where):
        sizes = {"num_datasets": 100, "num_draws": 19}
        return its.calibrate(BANDIT, demos, sampler=sampler, where=where, **sizes).passed

    def unanimous(demos, history):
        return len(set(demos[0].arms)) == 1

    assert passes("exact", "sharp")
    found = [passes(FailsOnUnanimity(), x) for x in ("sharp", unanimous, "diffuse")]
    assert found == [False, False, True]
    for where, message in [("steep", "where must be"), (lambda *_: False, "kept 0 of 2000")]:
        with pytest.raises(its.InputError, match=message):
            passes("exact", where)


@pytest.mark.filterwarnings("ignore:In fold")
def test_an_expert_who_is_left_out_of_several_tasks_is_predicted_in_each():
    table = shapes.stores()
    # With Cy, who is Ann's twin, every fold has the shape of `stores`.
    table = pd.concat([table, table[table.expert == "ann"].assign(expert="cy")])
    bandit, demos = stores(table)
    found = its.leave_one_expert_out(bandit, demos, num_draws=1000)
    assert found.decisions.to_dict() == {"ann": 24, "bob": 24, "cy": 24}
    assert found.elpd_choices["bob"] < 24 * np.log(1 / 3) < found.elpd_choices["cy"]

    twins = [log for log in demos if log.name != "bob"]
    # Each reward then comes twice, as if it had no noise, which makes `noise_sd` slow.
    with warnings.catch_warnings(action="ignore", category=its.InferenceWarning):
        others = its.fit(bandit, twins, num_draws=1000, seed=1)
    own = table[table.expert == "bob"]
    tasks = [others.tasks.index(store) for store in own.store]
    arms = [bandit.names.index(arm) for arm in own.arm]
    sds = others.samples["arm_noise"][..., arms] * others.samples["task_scale"][..., tasks]
    each = norm.logpdf(own.reward.to_numpy(), others.theta[:, :, tasks, arms], sds)
    expected = logsumexp(each, (0, 1), 1 / 4000)
    error = mean_and_error(np.exp(each - expected).sum(-1, keepdims=True))[1].item()
    assert abs(found.elpd_rewards["bob"] - expected.sum()) < MAX_Z * error * 2**0.5
