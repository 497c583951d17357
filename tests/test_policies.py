"""Each decision rule against an independent answer, then in agents and in runs."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy.optimize import brentq, minimize
from scipy.stats import norm

import ppl_its as its
from ppl_its.inference.values import Values
from ppl_its.policies.batches import thompson_chances, thompson_scores
from ppl_its.policies.ids import information_ratio

from cases import MAX_Z

KEY = jax.random.key(0)
WORLD = its.Scenario(num_arms=3, horizon=30)


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def outlook(values, weights=None, offered=None, step=0, left=1.0):
    values = np.asarray(values, float)
    weights = np.ones(len(values)) if weights is None else np.asarray(weights, float)
    offered = np.ones(values.shape[1], bool) if offered is None else np.array(offered)
    return its.Outlook(*map(jnp.asarray, (values, weights / weights.sum(), offered, step, left)))


def chances(rule, view):
    return np.array(jax.jit(rule.chances)(KEY, view))


def test_the_index_is_where_dynamic_programming_is_indifferent():
    """One pull reveals the arm's value. The alternative pays v for sure."""
    values, weights, steps = np.array([-1.0, 0.2, 0.5, 3.0]), np.array([0.4, 0.3, 0.25, 0.05]), 12

    def advantage(sure):
        unknown = known = 0.0 * values  # what is left to earn, before and after the first pull
        for _ in range(steps - 1):
            known = known + np.maximum(values, sure)
            unknown = np.maximum(
                sure + unknown, weights @ (values + known - np.maximum(values, sure))
            )
        return weights @ (values + known) - (sure + unknown[0])

    index = its.Gittins(patience=1.0)(KEY, outlook(values[:, None], weights, left=1.0 * steps))
    assert float(index[0]) == pytest.approx(brentq(advantage, -1, 3), rel=1e-9)
    last = its.Gittins()(KEY, outlook(values[:, None], weights, left=1.0))
    assert float(last[0]) == pytest.approx(weights @ values)


@pytest.mark.parametrize("step", [2, 98, 10**6])
@pytest.mark.slow
def test_ucb_is_the_gaussian_quantile(step):
    grid = norm.ppf((np.arange(1000) + 0.5) / 1000)[:, None]
    found = jax.jit(its.UCB())(KEY, outlook([1.0, -2.0] + grid * [0.5, 3.0], step=step))
    expected = norm.isf(1 / (step + 2), [1.0, -2.0], [0.5, 3.0])
    np.testing.assert_allclose(
        found, expected, atol=0.3 if step > 1000 else 0.06
    )  # the grid's step


@pytest.mark.slow
def test_the_information_ratio_has_its_known_values():
    """One of K arms pays 1. Thompson sampling's regret is 1 − 1/K, and its gain (K − 1)/K²."""
    for count in (2, 5):
        view = outlook(np.eye(count))
        ratio = information_ratio(view, its.Thompson().chances(KEY, view))
        assert float(ratio) == pytest.approx(count - 1)


@pytest.mark.parametrize("seed", range(4))
def test_ids_has_the_least_ratio_of_any_mixture(seed):
    rng = np.random.default_rng(seed)
    values, weights = (
        rng.normal(size=(40, 5)) * rng.uniform(0.2, 2, 5) + rng.normal(size=5),
        rng.random(40),
    )
    weights, offered = weights / weights.sum(), np.arange(5) != seed
    best = np.where(offered, values, -np.inf).argmax(1)
    regret, gain = weights @ (values[np.arange(40), best][:, None] - values), np.zeros(5)
    for arm in set(best):
        given = np.average(values[best == arm], 0, weights[best == arm])
        gain += weights[best == arm].sum() * (given - weights @ values) ** 2

    def ratio(shares):
        return (shares @ regret) ** 2 / (shares @ gain)

    total = {"type": "eq", "fun": lambda shares: shares.sum() - 1}
    least = minimize(
        ratio, offered / 4, bounds=[(0, x) for x in offered], constraints=total, tol=1e-13
    )
    found = chances(its.IDS(), outlook(values, weights, offered))
    assert (found.sum(), found[seed]) == (pytest.approx(1), 0)
    assert ratio(found) == pytest.approx(least.fun, rel=1e-6)


def test_ids_pays_for_an_arm_that_only_informs():
    """The last arm is never the best, but tells which is, and Thompson sampling never plays it."""
    values = np.column_stack([np.eye(100)[:, :99], np.linspace(-1, 0.9, 100)])
    view = outlook(values[:99])
    assert (chances(its.IDS(), view)[-1], chances(its.Thompson(), view)[-1]) == (
        pytest.approx(1),
        0,
    )


def test_top_two_has_the_chances_of_drawing_again_until_another_arm_wins():
    best, rng = np.array([0.7, 0.2, 0.1]), np.random.default_rng(0)
    draws = rng.choice(3, (200_000, 60), p=best)
    challenger = draws[np.arange(len(draws)), (draws != draws[:, :1]).argmax(1)]
    played = np.bincount(np.where(rng.random(len(draws)) < 0.3, draws[:, 0], challenger)) / len(
        draws
    )
    found = chances(its.TopTwo(leader=0.3), outlook(np.eye(3), best))
    assert (np.abs(found - played) < MAX_Z * np.sqrt(played * (1 - played) / len(draws))).all()
    sure = outlook([[5.0, 4.0, 1.0], [5.0, 4.1, 4.9]])  # The last arm is fewer sds behind.
    assert chances(its.TopTwo(), sure).tolist() == [0.5, 0, 0.5]


@pytest.mark.parametrize("rule", [its.Thompson(), its.Greedy(), its.IDS(), its.TopTwo()], ids=str)
@pytest.mark.slow
def test_a_rules_chances_are_the_frequencies_of_its_scores(rule):
    rng = np.random.default_rng(1)
    view = outlook(
        rng.normal(size=(30, 4)) + np.array([0, 0.3, 0, 2]), rng.random(30), [True] * 3 + [False]
    )
    scores = jax.jit(jax.vmap(lambda key: rule(key, view)))(jax.random.split(KEY, 20_000))
    played, expected = (
        np.bincount(np.array(scores)[:, :3].argmax(1), minlength=4),
        chances(rule, view),
    )
    assert (np.abs(played / 20_000 - expected) <= MAX_Z * np.sqrt(expected / 20_000)).all()


def test_a_batch_is_scored_by_the_model_where_rewards_are_not_linear():
    def peaked(value):
        return dist.Normal(-(value**2))

    rng = np.random.default_rng(0)
    theta, features = rng.normal(size=(20, 2)), rng.normal(size=(20, 3, 2))
    draws = Values(its.evidence(its.Bandit.contextual(2, reward=peaked)), {"theta": theta})
    means = -(np.einsum("nd,mkd->nmk", theta, features) ** 2)
    np.testing.assert_allclose(thompson_scores(draws, features), means[range(20), range(20)])
    weights = rng.dirichlet(np.ones(20))
    found = thompson_chances(draws, weights, features, np.ones((20, 3), bool), 1)
    wins = means.argmax(-1)[..., None] == np.arange(3)
    np.testing.assert_allclose(found, np.tensordot(weights, wins, 1), atol=1e-6)


def optimist(key, outlook):
    mean = outlook.weights @ outlook.values
    return mean + 2 * jnp.sqrt(outlook.weights @ (outlook.values - mean) ** 2)


def informed(policy, **options):
    """The posterior is N(1, 0.1²), N(0.5, 0.5²) and N(0, 1)."""
    bandit = its.Bandit.independent([*"abc"], prior_mean=[1, 0.5, 0], prior_cov=[0.01, 0.25, 1])
    return its.Agent(bandit, policy=policy, seed=0, **options)


@pytest.mark.slow
def test_an_agent_plays_its_rule_and_says_when_that_is_deterministic(tmp_path):
    assert informed("greedy").select(k=3) == [*"abc"]
    assert informed("gittins", horizon=1).select() == "a"
    assert informed("gittins", horizon=10_000).select(available=["a", "b"]) == "b"
    agent = informed(optimist)
    with pytest.warns(its.InferenceWarning, match="optimist is deterministic"):
        assert agent.probabilities().tolist() == [0, 0, 1]
    agent.save(tmp_path / "agent")
    with pytest.raises(its.InputError, match="your own policy, optimist; pass it again"):
        its.Agent.load(tmp_path / "agent")
    assert its.Agent.load(tmp_path / "agent", policy=optimist).select(k=2) == ["c", "b"]


@pytest.mark.slow
def test_a_floor_gives_every_arm_its_share():
    agent = informed(its.Greedy(floor=0.3))
    np.testing.assert_allclose(agent.probabilities(), [0.8, 0.1, 0.1])
    made = agent.decide(2000)
    assert (made.propensity.round(9) == np.where(made.arm == "a", 0.8, 0.1)).all()
    for arms in (made.arm.tolist(), [agent.select() for _ in range(2000)]):
        assert abs(arms.count("c") - 200) < MAX_Z * math.sqrt(2000 * 0.1 * 0.9)


@pytest.mark.slow
def test_epsilon_greedy_is_saved_with_its_epsilon(tmp_path):
    informed(its.EpsilonGreedy(epsilon=0.3)).save(tmp_path / "agent")
    np.testing.assert_allclose(its.Agent.load(tmp_path / "agent").probabilities(), [0.8, 0.1, 0.1])
    with pytest.raises(its.InputError, match="epsilon"):
        its.EpsilonGreedy(epsilon=2)


@pytest.mark.slow
def test_asking_and_saving_change_no_decision_of_a_rule_with_a_pool(tmp_path):
    def play(between):
        agent, arms = informed(its.IDS(floor=0.1), horizon=50), []
        for step in range(25):
            arms.append((agent := between(agent)).select())
            (agent := between(agent)).update(arms[-1], math.sin(step))
            agent.update("b", math.cos(step))
        return arms

    def disturb(agent):
        agent.probabilities()
        agent.save(tmp_path / "agent")
        return its.Agent.load(tmp_path / "agent", resume=True)

    assert play(disturb) == play(lambda agent: agent)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ("best", "unknown policy 'best'"),
        (its.IDS, "a policy is a name"),
        (lambda key, outlook: outlook.values, "one score for each of the 3 arms"),
        (lambda key, outlook: jnp.nan * outlook.values[0], "gave NaN"),
    ],
)
@pytest.mark.slow
def test_a_bad_rule_is_refused_when_the_agent_starts(policy, message):
    with pytest.raises(its.InputError, match=message):
        informed(policy)


@pytest.mark.slow
def test_a_record_tells_what_happened_and_changes_nothing():
    names = ["arm", "reward", "theta", "recommended", "simple_regret", "confidence"]
    world = WORLD.replace(num_demos=0)  # With no choices to ignore, the posterior is the true one.
    result = its.simulate(
        world, method="partial", num_runs=400, record=[*names, "information_ratio"]
    )
    plain = its.simulate(world, method="partial", num_runs=400)
    np.testing.assert_allclose(result.regret, plain.regret, atol=1e-12)
    gaps = result.theta.max("entry") - result.theta
    np.testing.assert_allclose(
        gaps.isel(entry=result.arm).cumsum("step"), result.regret, atol=1e-12
    )
    np.testing.assert_allclose(
        gaps.isel(entry=result.recommended), result.simple_regret, atol=1e-12
    )
    noise = result.reward - result.theta.isel(entry=result.arm)
    assert abs(float((noise**2).mean()) - 1) < MAX_Z * math.sqrt(2 / noise.size)
    miss = ((result.simple_regret == 0) - result.confidence).mean("step")
    assert abs(float(miss.mean())) < MAX_Z * float(miss.std()) / math.sqrt(400)
    # Russo and Van Roy's bound for Thompson sampling with variance-based gains is K.
    assert 0 < float(result.information_ratio.mean()) < float(result.information_ratio.max()) <= 3


@pytest.mark.slow
def test_a_sweep_crosses_rules_with_methods_and_keeps_their_info(tmp_path):
    def impatient(key, outlook):
        return outlook.weights @ outlook.values, {"left": outlook.steps_left}

    over = {"policy": ["greedy", impatient], "assume_horizon": [30, 10]}
    study = {"over": over, "methods": ["partial"], "num_runs": 5, "record": ["left"]}
    result = its.sweep(WORLD, **study, out=tmp_path).isel(method=0)
    np.testing.assert_allclose(*result.regret.sel(assume_horizon=30))
    left = result.left.sel(policy="impatient").isel(run=0)
    assert left.sel(step=[1, 10, 11]).values.tolist() == [[30, 21, 20], [10, 1, 100]]
    assert result.left.sel(policy="greedy").isnull().all()
    assert its.sweep(WORLD, **study, out=tmp_path).isel(method=0).equals(result)
    with pytest.raises(its.InputError, match="record has the unknown 'left'"):
        its.simulate(WORLD, method="partial", record=["left"])


@pytest.mark.slow
def test_a_pool_gives_a_rule_the_regret_of_fresh_draws():
    """At λ = 0 NUTS has the conjugate posterior, through a frame and a pool."""
    options = {"policy": "gittins", "num_runs": 1500, "record_steps": 1}
    pooled = its.simulate(WORLD, assume=its.Expert(beta=1.0, lam=0.0), **options)
    gap = (pooled.regret - its.simulate(WORLD, method="partial", **options).regret).values
    assert abs(gap.mean()) < MAX_Z * gap.std() / math.sqrt(gap.size)


@pytest.mark.slow
def test_a_drifting_truth_keeps_its_prior_and_forgetting_follows_a_jump():
    options = {"method": "partial", "num_runs": 300, "record": ["theta"]}
    path = its.simulate(WORLD.replace(drift=0.3), **options).theta_path.values
    first, last = path[:, 0].ravel(), path[:, -1].ravel()
    assert abs((last**2).mean() - 1) < MAX_Z * math.sqrt(2 / last.size)
    assert abs((first * last).mean() - 0.91 ** (29 / 2)) < MAX_Z * math.sqrt(1.1 / last.size)
    world = WORLD.replace(horizon=600, jump=400)
    late = {"method": "partial", "num_runs": 200, "record_steps": [500, 600]}
    kept, forgot = (its.simulate(world, half_life=x, **late).regret.diff("step") for x in (1e9, 25))
    assert float((kept - forgot).mean()) > MAX_Z * float((kept - forgot).std()) / math.sqrt(200)


@pytest.mark.slow
def test_a_comparison_along_runs_finds_the_bootstrap_narrow_and_the_carried_chain_sound():
    samplers = {"carried": "nuts", "paper": its.Bootstrap()}
    table = its.compare(WORLD, samplers=samplers, steps=[1, 20], num_runs=6)
    assert table.index.tolist() == [("carried", 1), ("carried", 20), ("paper", 1), ("paper", 20)]
    assert (table.energy_distance < table.energy_distance_floor).tolist() == [True] * 2 + [
        False
    ] * 2
    regret = its.simulate(WORLD, method="bootstrap", num_runs=6).regret.mean("run")
    np.testing.assert_allclose(table.regret["paper"], regret.sel(step=[1, 20]))
    assert len(its.plot_along(table).axes) == 4
