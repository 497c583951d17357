import dataclasses
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy.special import log_softmax

import ppl_its as its
from ppl_its.model import priors

import cases

NAMES = ["a", "b", "c", "d", "e"]
MEANS = dict(zip(NAMES, [0.2, -0.6, 0.1, -0.3, 1.2], strict=True))
FIXTURES = Path(__file__).parent / "fixtures"


def make(seed=0, sampler="nuts"):
    """The `five_arms` reference case before its history, with named arms."""
    _, (log,), _ = cases.problem("five_arms")
    demos = its.Demonstrations([NAMES[arm] for arm in log.arms], log.rewards, expert=log.expert)
    return its.Agent(its.Bandit.independent(NAMES), demos, sampler=sampler, seed=seed)


def with_history(agent):
    agent.update(["e", "d", "e"], [1.07, -0.63, 1.47])
    return agent


def play(agent, steps, between=lambda agent: agent):
    rng, arms = np.random.default_rng(0), []
    for _ in range(steps):
        arms.append(agent.select(k=3))
        agent = between(agent)
        agent.update(arms[-1][1], MEANS[arms[-1][1]] + rng.normal())
        agent = between(agent)
    return arms


def assert_frequencies(arms, names, chances):
    picked = 1.0 * (np.array(arms, dtype=object)[None, :, None] == np.array(names, dtype=object))
    found, error = cases.mean_and_error(picked)
    floor = np.sqrt((chances * (1 - chances) + 1 / len(arms)) / len(arms))
    assert (np.abs(found - chances) / np.maximum(error, floor)).max() < cases.MAX_Z


def test_selections_follow_the_reference_posterior_and_are_fresh():
    agent = with_history(make())
    chances = np.array(cases.REFERENCE["five_arms"]["posterior"]["prob_best"])
    assert_frequencies([agent.select() for _ in range(4000)], NAMES, chances)
    even = np.array([agent.select(available=["a", "c"]) == "a" for _ in range(4000)])
    assert abs(np.corrcoef(even[1:], even[:-1])[0, 1]) < cases.MAX_Z / math.sqrt(4000)
    assert agent.health["stuck"] == 0


def test_the_full_posterior_matches_the_reference():
    post = with_history(make()).posterior(num_draws=5000)
    cases.assert_matches(post.theta, np.eye(5), cases.REFERENCE["five_arms"]["posterior"])
    assert post.to_arviz().posterior["theta"].shape == (4, 5000, 5)


@pytest.mark.slow
def test_probabilities_are_the_chances_of_selection_and_change_no_decision():
    agent, twin = make(), make()
    offer = {"available": [True, True, True, True, False], "k": 2}
    chances = agent.probabilities(**offer, num_draws=100_000)
    assert (chances.sum(), chances[4]) == (pytest.approx(2), 0)
    picks = [agent.select(**offer) for _ in range(2000)]
    assert picks[:50] == [twin.select(**offer) for _ in range(50)]
    for name, chance in zip(NAMES[:4], chances, strict=False):
        assert_frequencies([name in pick for pick in picks], [True], np.array([chance]))
    assert agent.summary()["prob_best"].idxmax() == "e"
    assert agent.experts().iloc[0]["beta"] == 2


@pytest.mark.slow
def test_the_agents_own_rewards_judge_a_log_that_has_none():
    demos = its.Demonstrations([1] * 1000, expert=its.Expert(beta=0.0, lam=3.0))
    agent = its.Agent(its.Bandit.independent(2), demos, sampler="bootstrap", seed=0)
    assert agent.experts()["gain"].isna().all()
    agent.update([0, 1] * 100, [2.0, -2.0, 0.0, 0.0] * 50)
    for table in (agent.experts(), agent.posterior().experts()):
        assert table[["gain", "guide"]].to_numpy().tolist() == [
            [pytest.approx(-1, abs=0.01), "poor"]
        ]


@pytest.mark.slow
def test_an_update_reads_features_by_their_labels_and_a_failed_save_names_the_file(tmp_path):
    bandit = its.Bandit.contextual(2, names=["a", "b"], feature_names=["x", "y"])
    table = pd.DataFrame({"y": [1.0, 2.0], "x": [0.5, -1.0]}, ["b", "a"])
    means = []
    for arm, reward, features in [
        ("b", 1.0, [0.5, 1.0]),
        ("b", 1.0, table),
        ("b", 1.0, table.loc["b"]),
        (["b"], [1.0], table.loc[["b"]]),
    ]:
        agent = its.Agent(bandit, sampler="bootstrap", seed=0)
        agent.update(arm, reward, features=features)
        means.append(agent.summary(features=np.eye(2))["mean"].tolist())
    assert means == means[:1] * 4
    with pytest.raises(FileNotFoundError) as caught:
        agent.save(tmp_path / "absent" / "agent")
    assert caught.value.filename == str(tmp_path / "absent" / "agent")


@pytest.mark.parametrize("sampler", ["nuts", "bootstrap"])
@pytest.mark.slow
def test_a_linear_bandit_needs_no_log(sampler):
    """The arms' features are then a dead input of the kernels, on which XLA can abort."""
    actions = np.array([[1.0, 0.0], [0.0, 1.0], [-1.0, -1.0]])
    agent = its.Agent(its.Bandit(actions), sampler=sampler, seed=0)
    theta = np.random.default_rng(0).normal(size=(1_000_000, 2))
    chances = np.bincount((theta @ actions.T).argmax(1)) / len(theta)
    assert_frequencies([agent.select() for _ in range(2000)], [0, 1, 2], chances)


def test_updates_give_one_posterior_singly_batched_or_shuffled():
    rng = np.random.default_rng(0)
    arms = rng.choice(NAMES, 40)
    rewards = np.array([MEANS[arm] for arm in arms]) + rng.normal(size=40)
    batched, single = make(), make()
    batched.update(arms, rewards)
    for row in rng.permutation(40):
        single.update(arms[row], rewards[row])
    np.testing.assert_allclose(single.posterior().mode, batched.posterior().mode, atol=1e-10)


@pytest.mark.parametrize(
    ("arms", "rewards", "options", "message"),
    [
        (["a", "b"], [1.0, math.nan], {}, r"reward\[1\] is nan"),
        (["a", "z"], [1.0, 2.0], {}, "row 1: unknown arm 'z'"),
        (["a", "b"], [1.0], {}, "each of the 2"),
        ("a", None, {}, "finite"),
        ("a", 1e200, {}, "too large"),
        ("a", 1.0, {"available": ["b"]}, "not on offer"),
    ],
)
def test_a_bad_update_raises_and_changes_nothing(arms, rewards, options, message):
    agent = make()
    with pytest.raises(its.InputError, match=message):
        agent.update(arms, rewards, **options)
    assert play(agent, 10) == play(make(), 10)


def test_the_first_selection_after_a_large_batch_reflects_it():
    for seed in range(10):
        agent = make(seed)
        agent.update(
            np.repeat(NAMES, 2000), np.tile([-1, 1], 5000) + np.repeat([0, 2, 0, 0, 0], 2000)
        )
        assert agent.select() == "b"


def test_unseeded_agents_explore_differently():
    assert play(make(None), 15) != play(make(None), 15)


def test_an_agent_without_a_log_learns_and_compiles_nothing_as_it_plays(compilations):
    agent, rng = its.Agent(its.Bandit.independent(3), seed=0), np.random.default_rng(0)
    compilations.clear()
    arms = []
    for _ in range(1000):
        arms.append(agent.select())
        agent.update(arms[-1], rng.normal([0.0, 1.0, -1.0])[arms[-1]])
    assert arms[-100:].count(1) > 90
    assert not compilations


def test_rewards_that_contradict_the_prior_warn():
    with pytest.warns(its.InferenceWarning, match="contradict"):
        make().update(["a"] * 20, np.linspace(400, 600, 20))


@pytest.mark.slow
def test_a_new_arm_keeps_its_prior_and_a_retired_one_is_never_selected():
    agent = with_history(make(sampler="elliptical"))
    assert agent.add_arm("new") == "new"
    theta = agent.posterior().theta
    cases.assert_matches(theta[..., :5], np.eye(5), cases.REFERENCE["five_arms"]["posterior"])
    cases.assert_same_distribution(
        theta[..., 5:], np.random.default_rng(0).normal(size=(4, 9999, 1))
    )
    agent.retire_arm("e")
    agent.update("e", 1.0)
    assert {"new", "e"} & {agent.select() for _ in range(100)} == {"new"}
    with pytest.raises(its.InputError, match="retired"):
        agent.select(available=["e"])
    with pytest.raises(its.InputError, match="twice"):
        agent.add_arm("a")
    agent.add_arm("e")
    assert "e" in {agent.select() for _ in range(20)}


@pytest.mark.slow
def test_a_linear_bandit_gains_an_arm_by_its_features_and_twins_share_their_chances():
    bandit, demos, history = cases.problem("plane")
    agent = its.Agent(bandit, demos, history, sampler="bootstrap", seed=0)
    assert agent.add_arm(features=bandit.actions[2]) == 10
    chances = np.append(cases.REFERENCE["plane"]["bootstrap"]["prob_best"], 0)
    chances[[2, 10]] = chances[2] / 2
    assert_frequencies([agent.select() for _ in range(1000)], range(11), chances)


@pytest.mark.slow
def test_a_contextual_click_agent_learns_from_any_number_of_options(tmp_path):
    rng, theta = np.random.default_rng(0), np.array([2.0, -1.0])
    agent = its.Agent(its.Bandit.contextual(2, reward="bernoulli"), sampler="bootstrap", seed=0)
    right = []
    for _ in range(400):  # Past the 256 rows for which the first program has room.
        features = rng.normal(size=(rng.integers(2, 6), 2))
        arm = agent.select(features=features)
        agent.update(arm, features[arm] @ theta > rng.logistic(), features=features)
        right.append(arm == (features @ theta).argmax())
    assert np.mean(right[-100:]) > 0.8
    agent.save(tmp_path / "agent")
    again = its.Agent.load(tmp_path / "agent", resume=True)
    np.testing.assert_array_equal(*(x.probabilities(features=features) for x in (agent, again)))


def test_calls_from_many_threads_lose_no_update(tmp_path):
    agent, alone = make(), make()
    outcomes = [(NAMES[i % 5], math.sin(i) * 1.4) for i in range(400)]

    def work(outcome):
        agent.select()
        agent.update(*outcome)
        if outcome[0] == "a":
            agent.save(tmp_path / "agent")

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, outcomes))
    alone.update(*zip(*outcomes, strict=True))
    np.testing.assert_allclose(agent.posterior().mode, alone.posterior().mode, atol=1e-10)
    assert [path.name for path in tmp_path.iterdir()] == ["agent"]


def learning_agent(seed=0):
    log = its.Demonstrations(["a"] * 10, name="sure of a")
    return its.Agent(its.Bandit.independent(NAMES), log, seed=seed)


@pytest.mark.slow
def test_the_carried_chain_crosses_between_a_right_and_a_wrong_expert():
    """At several times in a run, against independent draws weighted by the choices."""
    agent, rng = learning_agent(), np.random.default_rng(0)
    count, shares = 400_000, []
    lam = rng.lognormal(np.log(np.where(rng.random(count) < its.Expert().trust, 20, 0.4)), 0.8)
    decisiveness = rng.gamma(priors.DECISIVENESS_SHAPE, 1 / priors.DECISIVENESS_RATE, count)
    beta = decisiveness / np.sqrt(0.8 * (1 + lam**-2))
    pulls, sums = np.zeros(5), np.zeros(5)
    for rounds in (0, 3, 3, 6, 60):
        for arm in [0, 4] * rounds:  # The expert's arm pays 0.2, and another 1.2.
            agent.select()
            reward = MEANS[NAMES[arm]] + (-1) ** (pulls[arm] % 2)
            agent.update(NAMES[arm], reward)
            pulls[arm], sums[arm] = pulls[arm] + 1, sums[arm] + reward
        theta = rng.normal(sums / (1 + pulls), (1 + pulls) ** -0.5, size=(count, 5))
        belief = theta + rng.normal(size=(count, 5)) / lam[:, None]
        weights = np.exp(10 * log_softmax(beta[:, None] * belief, 1)[:, 0])
        weights /= weights.sum()
        draws = agent._decider.fresh_draws(6000)
        for ours, theirs in [
            (draws["lam"][:, 0] > 2, lam > 2),
            (draws["theta"][:, 4], theta[:, 4]),
        ]:
            found, error = cases.mean_and_error(1.0 * ours[None, :, None])
            expected = weights @ theirs
            their_error = math.sqrt(weights**2 @ (theirs - expected) ** 2)
            assert abs(found - expected) < cases.MAX_Z * np.hypot(error, their_error)
        shares.append((draws["lam"] > 2).mean())
    assert shares[0] > 0.5 > shares[-1]


@pytest.mark.parametrize("start", [make, learning_agent])
@pytest.mark.slow
def test_saving_and_loading_after_every_step_changes_no_decision(start, tmp_path):
    def reload(agent):
        agent.save(tmp_path / "agent")
        return its.Agent.load(tmp_path / "agent", resume=True)

    assert play(start(), 20, reload) == play(start(), 20)
    replicas = [play(its.Agent.load(tmp_path / "agent", seed=seed), 20) for seed in (1, 2)]
    assert replicas[0] != replicas[1]


def test_a_cut_altered_newer_or_foreign_file_gets_a_clear_error(tmp_path):
    path = tmp_path / "agent"
    make().save(path)
    whole = path.read_bytes()
    damaged = [whole[:length] for length in (0, 5, 20, 60, len(whole) - 1)] + [whole + b"\0"]
    damaged += [
        whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(14, len(whole), 97)
    ]
    for content, message in [
        *((content, "cut short or altered") for content in damaged),
        (whole.replace(b"format 4", b"format 5", 1), "newer ppl_its"),
        (b"arm,reward\n", "not a saved agent"),
    ]:
        path.write_bytes(content)
        with pytest.raises(its.InputError, match=message):
            its.Agent.load(path)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    agent, path = make(), tmp_path / "agent"
    agent.save(path)
    before = path.read_bytes()

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        with_history(agent).save(path)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])


@dataclasses.dataclass(frozen=True)
class Own(its.Bootstrap):
    name = "own"


@pytest.mark.slow
def test_a_users_own_sampler_is_passed_again(tmp_path):
    agent = make(sampler=Own())
    agent.save(tmp_path / "agent")
    with pytest.raises(its.InputError, match="pass it again"):
        its.Agent.load(tmp_path / "agent", resume=True)
    assert play(its.Agent.load(tmp_path / "agent", sampler=Own(), resume=True), 10) == play(
        agent, 10
    )


def format_1_agent():
    """How fixtures/agent-format-1.its was made."""
    bandit = its.Bandit.independent(["red", "7", 8], noise_sd=dist.LogNormal(0.0, 0.5))
    demos = [
        its.Demonstrations(["red", "red", 8], [1.0, math.nan, -0.5], name="Ana"),
        its.Demonstrations(
            ["7"], expert=its.Expert(beta=2, lam=math.inf), available=[[False, True, True]]
        ),
    ]
    agent = its.Agent(bandit, demos, seed=3)
    agent.update(["7", "7", 8], [0.5, 0.7, 0.1])
    agent.retire_arm(8)
    agent.select()
    return agent


class GivesUp:
    def init(self, key, evidence):
        return {"key": key, "large": np.int64(2**60 + 1), "x": np.arange(6.0).reshape(2, 3)}

    def draw(self, key, state, evidence):
        intact = (state["large"] == 2**60 + 1) & (state["x"][1, 0] == 3)
        theta = jax.random.normal(key, (evidence.dim,))
        usable = intact & (evidence.rewards.count < 2)
        return {"theta": jnp.where(usable, theta, jnp.nan)}, state, {"seen": evidence.rewards.count}

    def diagnose(self, stats):
        return [f"It saw {stats['seen'].max():.0f} rewards."]


@pytest.mark.slow
def test_any_state_is_carried_intact_and_a_failed_draw_gives_the_samplers_reason():
    agent = its.Agent(its.Bandit.independent(3), sampler=GivesUp(), seed=0)
    for reward in (0.0, 1.0):
        agent.update(agent.select(), reward)
    with pytest.raises(its.SamplerError, match="It saw 2 rewards"):
        agent.select()


@pytest.mark.slow
def test_a_file_of_format_1_opens_whole():
    loaded, fresh = its.Agent.load(FIXTURES / "agent-format-1.its"), format_1_agent()
    assert loaded.arms == ["red", "7", 8]
    assert loaded.health["draws"] == fresh.health["draws"]
    assert loaded.summary().index.tolist() == ["red", "7"]
    assert loaded.experts()["decisions"].to_dict() == {"Ana": 3, "expert 1": 1}
    draws = [agent._decider.fresh_draws(4000) for agent in (loaded, fresh)]
    cases.assert_same_distribution(
        *(np.column_stack([x["theta"], np.log(x["noise_sd"])])[None] for x in draws)
    )
