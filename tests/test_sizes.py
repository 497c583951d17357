"""Padding, the frame without matrices, factored features, and very many arms."""

import math
import tracemalloc
import warnings
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from jax.flatten_util import ravel_pytree
from scipy.special import log_softmax

import ppl_its as its
from ppl_its.runtime.arrays import size_class

import cases

CROWD = its.Expert(bias=None, lapse=None)


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def crowd(arms, experts, rows, seed=0):
    rng = np.random.default_rng(seed)
    theta, demos = rng.normal(size=arms), []
    for _ in range(experts):
        chosen = (theta + rng.gumbel(size=(rows, arms))).argmax(1)
        demos.append(its.Demonstrations(chosen, rng.normal(theta[chosen]), expert=CROWD))
    unknown = {name: dist.LogNormal(0.0, 1.0) for name in ("noise_sd", "prior_scale")}
    return its.Bandit.independent(arms, prior_mean=dist.Normal(0.0, 2.0), **unknown), demos


def default_log(arms, experts, rows, seed):
    _, demos = crowd(arms, experts, rows, seed)
    tables = [{"expert": j, "arm": x.arms, "reward": x.rewards} for j, x in enumerate(demos)]
    return its.read_log(pd.concat(map(pd.DataFrame, tables)), arms=range(arms))


def test_size_classes_waste_little_and_are_few():
    counts = np.arange(1, 5000)
    classes = np.array(list(map(size_class, counts.tolist())))
    assert ((counts <= classes) & (classes <= np.maximum(counts + 3, 1.25 * counts))).all()
    assert len(set(classes)) < 40


def test_padding_only_multiplies_the_density_by_the_extra_sites_priors():
    evidence = its.evidence(*crowd(3, 2, 8))
    sized, rng = evidence.padded(), np.random.default_rng(0)
    assert (sized.dim, sized.model.num_experts) == (4, 4)

    @cases.jit_once
    def gap(theta, error):
        """The extra arm and experts stay at 0."""
        rows = jnp.zeros((5, 4)).at[jnp.array([0, 1, 4]), :3].set(error)
        whole = sized.log_joint(its.Point(jnp.append(theta, 0.0), rows), sized.typical)
        return whole - evidence.log_joint(its.Point(theta, error), evidence.typical)

    gaps = [float(gap(rng.normal(size=3), rng.normal(size=(3, 3)))) for _ in range(3)]
    np.testing.assert_allclose(gaps, -0.5 * (1 + 20 - 9) * math.log(2 * math.pi), atol=1e-9)


def test_logs_of_one_class_share_their_programs_and_keep_their_own_shapes(compilations):
    example = its.read_log(its.example_log())
    its.fit(example.bandit(), example.demos())
    compilations.clear()
    log = default_log(7, 4, 55, seed=1)
    post = its.fit(log.bandit(), log.demos())
    assert (len(example.arms), len(example.experts)) == (5, 3)
    assert not compilations
    assert (post.samples["belief"].shape[2:], post.samples["lam"].shape[2:]) == ((4, 7), (4,))


@pytest.mark.slow
def test_the_armwise_frame_is_a_change_of_variables_with_normalised_levels():
    bandit, demos = crowd(3, 3, 8)
    demos[1:] = replace(demos[1], expert=its.Expert(beta=2.0, lam=3.0)), its.Demonstrations([])
    evidence = its.evidence(bandit.replace(prior_cov=[1, 2, 0.5]), demos)
    frame = cases.jit_once(lambda evidence: evidence.frame())(evidence)
    assert type(frame).__name__ == "ArmwiseFrame"

    @cases.jit_once
    def parts(z):
        def place(z):
            point, log_volume = frame.place(z, evidence.typical, evidence)
            return ravel_pytree(point)[0], log_volume

        return place(z)[1], jax.jacfwd(lambda z: place(z)[0])(z)

    # The map is affine. Along its null space the levels move alone, and the integral of the
    # weight over that space must be the volume factor of the rest.
    z = np.random.default_rng(1).normal(size=frame.size - frame.offset.size)
    _, sizes, axes = np.linalg.svd(np.array(parts(z)[1]))
    null = axes[len(sizes) :]

    def weight(step):
        return float(parts(z + step @ null)[0])

    steps, centre = np.eye(3), weight(np.zeros(3))
    slope = np.array([weight(x) - weight(-x) for x in steps]) / 2
    bend = -np.array(
        [[weight(a + b) - weight(a) - weight(b) + centre for a in steps] for b in steps]
    )
    integral = centre + 0.5 * (slope @ np.linalg.solve(bend, slope))
    integral += 0.5 * (3 * math.log(2 * math.pi) - np.linalg.slogdet(bend)[1])
    assert integral == pytest.approx(np.log(sizes).sum(), rel=1e-9)


def test_factored_features_give_the_softmax_of_the_dense_ones():
    rng = np.random.default_rng(0)
    features = its.per_arm_features(rng.normal(size=(1500, 5)), 6)
    chosen, weights = rng.integers(6, size=1500), rng.normal(size=(1, 36))
    demos = its.Demonstrations(chosen, features=features)
    choices = its.evidence(its.Bandit.contextual(36), demos).padded().choices
    assert choices.factors.basis.shape[-1] == 8
    expected = log_softmax(features @ weights[0], 1)[np.arange(1500), chosen].sum()
    assert float(cases.jit_once(type(choices).log_likelihood)(choices, weights)) == pytest.approx(
        expected
    )


@pytest.mark.slow
def test_playing_the_best_of_many_arms_raises_no_alarm():
    rng = np.random.default_rng(0)
    theta = rng.normal(size=1000)
    best = np.argsort(theta)[-10:]
    history = its.History(best, rng.normal(theta[best]))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", its.InferenceWarning)
        agent = its.Agent(its.Bandit.independent(1000), None, history, seed=0)
        for _ in range(400):
            agent.update(arm := agent.select(), rng.normal(theta[arm]))
    assert [x.message for x in caught if x.category is its.InferenceWarning] == []
    with pytest.warns(its.InferenceWarning, match="contradict the prior"):
        its.Agent(its.Bandit.independent(1000), None, its.History(best, 5 + history.rewards))


@pytest.mark.slow
def test_an_agent_with_many_arms_has_the_posterior_of_importance_sampling():
    rng, chosen = np.random.default_rng(0), np.array([0, 0, 1, 0, 2, 0])
    demos = its.Demonstrations(chosen, expert=its.Expert(beta=1.0, lam=2.0))
    agent = its.Agent(its.Bandit.independent(40), demos, seed=0)
    agent.update([0, 1, 5, 5], [1.5, 1.0, 2.0, 1.0])
    pulls, sums = np.bincount([0, 1, 5, 5], minlength=40), np.bincount([0, 1, 5], [1.5, 1, 3], 40)
    theta = rng.normal(sums / (1 + pulls), (1 + pulls) ** -0.5, (1_000_000, 40))
    log_weights = log_softmax(theta + rng.normal(size=theta.shape) / 2, 1)[:, chosen].sum(1)
    reference = cases.weighted_reference(theta, log_weights, np.eye(40))
    cases.assert_matches(agent._decider.fresh_draws(8000)["theta"][None], np.eye(40), reference)


@pytest.mark.slow
@pytest.mark.parametrize("reward", ["gaussian", "bernoulli"])
def test_thirty_thousand_arms_need_no_matrix(reward, tmp_path):
    tracemalloc.start()
    demos = its.Demonstrations([7, 7, 9], [1.0, 0.0, 0.0])
    bandit = its.Bandit.independent(30_000, reward=reward, noise_sd=0.5)
    # Longer paths would need no more memory, and the warm-up would take half a minute.
    agent = its.Agent(bandit, demos, sampler=its.NUTS(max_tree_depth=2), seed=0)
    agent.update(np.repeat([5, 6], 400), np.append([0, 1, 1, 1] * 100, [0, 0, 0, 1] * 100))
    assert agent.add_arm() == 30_000
    agent.save(tmp_path / "agent")
    assert its.Agent.load(tmp_path / "agent").select(available=[6, 5], k=2) == [5, 6]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200e6  # One matrix would be 7 GB.
    with pytest.raises(its.InputError, match="More arms need the sampler 'nuts'"):
        its.Agent(its.Bandit.independent(3000), sampler="bootstrap")


@pytest.mark.slow
def test_a_pool_follows_the_rewards_as_the_conjugate_posterior_does():
    agent, rng = its.Agent(its.Bandit.independent(3), seed=0), np.random.default_rng(0)
    pulls, sums = np.zeros(3), np.zeros(3)
    for step in range(60):
        arms = rng.integers(3, size=1 if step < 50 else 30)
        agent.update(arms, rewards := rng.normal(0.1 * arms))
        pulls, sums = pulls + np.bincount(arms, None, 3), sums + np.bincount(arms, rewards, 3)
        best = rng.normal(sums / (1 + pulls), (1 + pulls) ** -0.5, (100_000, 3)).argmax(1)
        chances = np.bincount(best, minlength=3) / 100_000
        error = np.sqrt((chances * (1 - chances) + 0.002) / 500)  # A pool is worth 500 draws.
        assert (np.abs(agent.probabilities() - chances) < cases.MAX_Z * error).all()


@pytest.mark.slow
def test_one_more_arm_compiles_nothing(compilations):
    agent = its.Agent(its.Bandit.independent(5), its.Demonstrations([0] * 10), seed=0)
    compilations.clear()
    assert agent.add_arm() == 5
    assert agent.select() in range(6)
    assert agent.probabilities().shape == (6,)
    assert not compilations


def test_small_logs_of_learners_are_padded_to_one_shape():
    logs = [default_log(5 + seed % 3, 3 + seed % 2, 30 + 3 * seed, seed) for seed in range(12)]
    each = [its.evidence(log.bandit(), log.demos()) for log in logs]
    assert max(x.choices.counts.shape[1] for x in each) > 16
    assert len({x.padded().choices.counts.shape for x in each}) == 1


@pytest.mark.slow
def test_one_more_arm_compiles_nothing_for_an_agent_from_a_log(compilations):
    agent = its.Agent.from_log(default_log(5, 3, 40, 0), seed=0)
    agent.select()
    compilations.clear()
    agent.add_arm("new")
    agent.select()
    assert not compilations


def test_a_long_log_with_a_context_is_padded_tightly():
    rng = np.random.default_rng(0)
    table = {"expert": np.arange(600) % 3, "arm": rng.integers(4, size=600)}
    table |= {"x": rng.normal(size=600), "reward": rng.normal(size=600)}
    log = its.read_log(pd.DataFrame(table), context="x")
    padded = its.evidence(log.bandit(), log.demos()).final().padded()
    assert padded.choices.counts.shape[:2] == (3, 208)
