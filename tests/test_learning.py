"""Experts who learn as they go: what they had seen, the reader, and what a fit makes of them."""

from dataclasses import replace

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.diagnostics import effective_sample_size
from scipy.special import log_softmax

import ppl_its as its
from ppl_its.problem import Problem
from ppl_its.runtime.compiling import float64
from ppl_its.simulation.worlds import as_world

import cases

LEARNER = its.Expert(learning=None)


def seen_by(bandit, demos):
    return Problem.of(bandit, demos).decisions.with_rows_of_experience().experience


def test_each_decision_has_only_the_earlier_pulls_of_its_own_task():
    demos = its.Demonstrations(
        [0, 1, 0, 0, 1], [3.0, 7.0, np.nan, 5.0, 1.0], tasks=list("abaab"), expert=LEARNER
    )
    seen = seen_by(its.Bandit.independent(2), demos)
    expected = {
        "novelty": [[1, 1], [1, 1], [2 / 3, 1], [2 / 4, 1], [1, 2 / 3]],
        "paid": [[0, 0], [0, 0], [3 / 3, 0], [3 / 4, 0], [0, 7 / 3]],
        "unlogged": [[0, 0], [0, 0], [0, 0], [1 / 4, 0], [0, 0]],
        "last": [[0, 0], [0, 0], [1, 0], [1, 0], [0, 1]],
        "last_paid": [[0, 0], [0, 0], [3, 0], [0, 0], [0, 7]],
    }
    for name, values in expected.items():
        np.testing.assert_allclose(getattr(seen, name), values, atol=1e-12, err_msg=name)
    np.testing.assert_allclose(seen.novelty + seen.logged + seen.unlogged, 1)


def test_in_hindsight_a_decision_has_the_average_of_all_the_other_rows_of_its_task():
    demos = its.Demonstrations(
        [0, 1, 0, 0, 1],
        [3.0, 7.0, np.nan, 5.0, 1.0],
        tasks=list("abaab"),
        expert=replace(LEARNER, maybe_shuffled=True),
    )
    seen = seen_by(its.Bandit.independent(2), demos)
    np.testing.assert_allclose(seen.hindsight_paid, [[5, 0], [0, 1], [4, 0], [3, 0], [0, 7]])
    np.testing.assert_allclose(seen.hindsight_logged, np.eye(2)[[0, 1, 0, 0, 1]])


def test_a_reward_tells_of_like_options_whether_or_not_the_features_are_given_for_each_row():
    actions = np.array([[1.0, 0.0], [0.9, 0.1], [0.0, 1.0]])
    demos = its.Demonstrations(
        [0, 2, 0, 1, 1],
        [4.0, np.nan, 2.0, 0.0, 1.0],
        tasks=list("aaaab"),
        expert=replace(LEARNER, maybe_shuffled=True),
    )
    fixed = seen_by(its.Bandit(actions), demos)
    assert fixed.paid[1, 1] == pytest.approx(0.9 * fixed.paid[1, 0])
    assert (fixed.paid[1, 0] > 0, fixed.paid[1, 2]) == (True, 0)
    by_row = replace(demos, features=np.tile(actions, (5, 1, 1)))
    for ours, theirs in zip(fixed, seen_by(its.Bandit.contextual(2), by_row), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-12)


@pytest.mark.parametrize(("width", "knows_last"), [(2, True), (100, False)])
def test_a_long_log_reduces_to_a_few_sets_whose_averages_are_right(width, knows_last):
    rng = np.random.default_rng(0)
    arms = rng.integers(width, size=200_000 if width > 2 else 300)
    demos = its.Demonstrations(arms, arms + 0.01 * rng.normal(size=len(arms)), expert=LEARNER)
    table = Problem.of(its.Bandit.independent(width), demos).decisions
    assert len(table.sets()[0]) <= 32
    last = table.take(np.array([len(arms) - 1])).with_rows_of_experience().experience
    np.testing.assert_allclose((last.paid / last.logged)[0], np.arange(width), atol=0.01)
    np.testing.assert_allclose(last.last[0], knows_last * (np.arange(width) == arms[-2]))


def trials():
    return pd.DataFrame(
        {
            "expert": ["al", "bo", "al", "bo", "al"],
            "trial": [10, 2, 9, 1, 11],
            "arm": list("xyzxy"),
            "reward": [1.5, 2.5, 3.5, 4.5, 5.5],
        }
    )


@pytest.mark.parametrize(
    "written",
    [int, str, lambda x: f"2024-03-{x:02d} 10:00", lambda x: pd.Timestamp(2024, 3, x)],
    ids=["numbers", "text", "dates as text", "dates"],
)
def test_a_column_puts_each_experts_rows_in_order(written):
    table = trials().assign(trial=trials().trial.map(written))
    al, bo = its.read_log(table, order_column="trial").demos()
    assert (list(al.arms), list(al.rewards), list(bo.arms)) == (
        list("zxy"),
        [3.5, 1.5, 5.5],
        list("xy"),
    )


@pytest.mark.parametrize(
    ("order", "message"),
    [
        ([1, 1, 2, 2, 2], "'trial' repeats for 'al'"),
        ([1, 1, None, 2, 3], "'trial' has no value"),
        (["1/2/24", "2/2/24", "3/2/24", "4/2/24", "5/2/24"], "needs a number in every row"),
    ],
)
def test_an_order_that_is_in_doubt_is_refused(order, message):
    with pytest.raises(its.InputError, match=message):
        its.read_log(trials().assign(trial=order), order_column="trial")


@pytest.mark.parametrize(
    ("options", "learns"),
    [
        ({}, True),
        ({"order_column": ""}, False),
        ({"count_column": "trial"}, False),
        ({"task_column": "trial"}, False),
    ],
    ids=["rows", "no order", "counts", "lone choices"],
)
def test_the_default_learns_where_the_log_can_show_it_and_says_so(options, learns):
    log = its.read_log(trials(), **options)
    assert [x.expert.learning for x in log.demos()] == [None if learns else 0] * 2
    assert any("the order of the rows is used" in note for note in log.notes) == learns


@pytest.mark.parametrize(("arms", "learns"), [("xxyyz", False), ("xyxyz", True)])
def test_choices_alone_that_are_grouped_by_arm_have_no_order(arms, learns):
    (demos,) = its.read_log(pd.DataFrame({"arm": list(arms)})).demos()
    assert demos.expert.learns == learns


@pytest.mark.parametrize(
    ("logged", "order", "doubted"), [(10, None, True), (10, "step", False), (2, None, False)]
)
def test_the_order_is_doubted_where_none_is_given_and_many_rewards_are(logged, order, doubted):
    table = pd.DataFrame({"task": [0, 1] * 5, "arm": list("abbabaabab"), "step": range(10)})
    table["reward"] = table.step.where(table.step < logged)
    log = its.read_log(table, task_column="task", order_column=order)
    assert [x.maybe_shuffled for x in log.default_experts.values()] == [doubted]


@pytest.mark.parametrize(
    ("change", "doubted"),
    [
        (lambda x: x, False),
        (lambda x: x.assign(cost=-x.reward).drop(columns="reward"), False),
        (lambda x: x[::-1], True),
        (lambda x: x.sample(frac=1, random_state=0), True),
        (lambda x: x.sort_values("arm", kind="stable"), True),
        (lambda x: x.assign(reward=1 * (x.reward > 0)).sort_values("reward"), True),
    ],
    ids=["as made", "costs", "newest first", "shuffled", "by arm", "by click"],
)
def test_the_order_is_not_doubted_where_people_plainly_leave_poor_arms(change, doubted):
    rng, rows = np.random.default_rng(0), []
    for task, theta in enumerate(rng.normal(size=(300, 3))):
        arm = rng.integers(3)
        for _ in range(8):
            rows.append((task, arm, reward := rng.normal(theta[arm])))
            arm = arm if reward > 0 else rng.integers(3)
    table = change(pd.DataFrame(rows, columns=["task", "arm", "reward"]))
    log = its.read_log(table, task_column="task", cost_column="cost" if "cost" in table else None)
    assert [x.maybe_shuffled for x in log.default_experts.values()] == [doubted]


def test_an_expert_prints_what_was_given():
    expert = its.Expert(beta=dist.LogNormal(0.5, 0.25), learning=None, lean=[1.0, 0.123456])
    assert repr(expert) == "Expert(beta=LogNormal(0.5, 0.25), lean=[1, 0.123], learning=None)"


@pytest.mark.parametrize("haste", [None, 1.5, -0.7])
@pytest.mark.slow
def test_a_learners_choices_follow_the_documented_logits(haste):
    arms, rewards = [0, 1, 1, 0], [2.0, np.nan, -1.0, 0.5]
    expert = its.Expert(beta=0.7, lam=np.inf, learning=3.0 if haste is None else None)
    bandit = its.Bandit.independent(2, noise_sd=0.8)
    target = its.evidence(bandit, its.Demonstrations(arms, rewards, expert=expert))
    theta = np.array([0.3, -0.9])
    sample, kappa, hope = {"theta": theta}, 2.0, 0.0
    if haste is not None:
        own = {"learning": 3.0, "haste": haste, "novelty": 0.4, "stay": 0.0, "win_stay": 0.0}
        sample |= {name: np.array([x]) for name, x in own.items()}
        kappa, hope = 2 * np.exp(-haste), 0.4 * np.sqrt(1 + 3.0**2)

    # The values spread with a variance of 1 / 2 among two arms.
    response = 3.0 / np.sqrt(1 / 2 + 0.8**2 / 2)
    fading = 3.0**2 / (3.0**2 + 0.7**2 / 2 / 4)
    pulls, logged, total, expected = np.zeros(2), np.zeros(2), np.zeros(2), 0.0
    for arm, reward in zip(arms, rewards, strict=True):
        learned = (response * total + hope * kappa) / (kappa + pulls)
        known = 0.7 * theta * (1 - fading * logged / (kappa + pulls))
        expected += log_softmax(known + learned)[arm]
        pulls[arm] += 1
        total[arm] += theta[arm] - theta.mean() if np.isnan(reward) else reward
        if not np.isnan(reward):
            logged[arm] += 1
            expected += float(dist.Normal(theta[arm], 0.8).log_prob(reward))
    with jax.enable_x64(True):
        assert float(target.log_likelihood(sample)) == pytest.approx(expected, rel=1e-6)


@pytest.mark.slow
def test_a_learners_choices_say_nothing_of_a_tasks_true_level():
    demos = its.Demonstrations(
        [0, 1, 1, 0, 0], [2.0, 0.3, -1.0, 0.5, 4.0], tasks=list("aaabb"), expert=LEARNER
    )
    target = its.evidence(its.Bandit.independent(2, prior_mean=dist.Normal()), demos)

    @float64
    def likelihoods():
        sample = cases.jit_once(lambda: target.evaluate(target.start() + 0.5).sample)()
        of_sample = cases.jit_once(target.log_likelihood)
        changes = [{}, {"task_level": np.array([3.0, -2.0])}, {"level_spread": np.array(9.0)}]
        return [float(of_sample(sample | change)) for change in changes]

    usual, at_other_levels, expecting_other_levels = likelihoods()
    assert at_other_levels == usual != pytest.approx(expecting_other_levels)


@pytest.mark.slow
def test_in_a_long_log_the_frame_follows_the_lapses_and_the_learning():
    rng = np.random.default_rng(0)
    arms = rng.choice(3, 300_000, p=[0.1, 0.3, 0.6])
    expert = its.Expert(lapse=None, learning=None)
    demos = its.Demonstrations(arms, rng.normal(arms / 2), expert=expert)
    target = its.evidence(its.Bandit.independent(3), demos).final()

    @float64
    @cases.jit_once
    def likelihoods(target):
        frame = target.frame()
        moves = np.eye(frame.size)[list(target.model.places("lapse", "learning"))]
        points = np.vstack([0 * moves[:1], moves / 2, -moves])
        return jax.lax.map(lambda z: frame.log_likelihood(z, target), points)

    # A frame that held the belief still would lose hundreds. The first choices cost a few.
    assert np.ptp(np.asarray(likelihoods(target))) < 10


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ppl_its.InferenceWarning")
def test_the_frame_follows_the_haste_of_those_whose_rewards_are_not_logged():
    rng, rows = np.random.default_rng(0), []
    for task, theta in enumerate(rng.normal(size=(100, 3))):
        pulls, total = np.zeros(3), np.zeros(3)
        for _ in range(8):
            arm = (4 * total / (1 + pulls) + rng.gumbel(size=3)).argmax()
            reward = rng.normal(theta[arm])
            rows.append((task, arm, reward if rng.random() < 0.1 else np.nan))
            pulls[arm] += 1
            total[arm] += reward
    tasks, arms, rewards = map(np.array, zip(*rows, strict=True))
    demos = its.Demonstrations(arms, rewards, tasks=tasks, expert=LEARNER)
    post = its.fit(its.Bandit.independent(3), demos, num_draws=1000, num_chains=2)
    assert effective_sample_size(post.samples["haste"]) > 400


@pytest.fixture(scope="module")
def record():
    return fitted_record(shuffled=False)


def fitted_record(shuffled):
    """In each task, `greedy` takes their best average, or `wise` follows the truth."""
    rng, rows = np.random.default_rng(0), []
    thetas = rng.normal(size=(60, 3))
    for task, theta in enumerate(thetas):
        name = "wise" if task % 3 == 0 else "greedy"
        pulls, total = np.zeros(3), np.zeros(3)
        for _ in range(6):
            values = 3 * theta if name == "wise" else 12 * total / (1 + pulls)
            arm = (values + rng.gumbel(size=3)).argmax()
            rows.append((task, name, arm, reward := rng.normal(theta[arm])))
            pulls[arm] += 1
            total[arm] += reward
    table = pd.DataFrame(rows, columns=["task", "expert", "arm", "reward"])
    if shuffled:
        table = table.sample(frac=1, random_state=rng)
    log = its.read_log(table, task_column="task", arms=range(3))
    bandit = its.Bandit.independent(log.arms)
    return table, thetas, its.fit(bandit, log.demos(), num_draws=400, num_chains=2)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ppl_its.InferenceWarning")
class TestARecord:
    @pytest.mark.parametrize("shuffled", [False, True])
    def test_one_who_only_learned_adds_nothing_to_their_rewards(self, record, shuffled):
        table, _, post = fitted_record(shuffled) if shuffled else record
        own = table[table.expert == "greedy"].groupby(["task", "arm"]).reward.agg(["sum", "size"])
        tasks, arms = np.transpose(own.index.tolist())
        draws = post.draws["theta"][:, tasks, arms]
        exact_sd = (1 + own["size"]) ** -0.5
        gaps = (draws.mean(0) - own["sum"] / (1 + own["size"])) / exact_sd
        assert np.sqrt(np.mean(gaps**2)) < 0.3
        assert np.mean(draws.std(0) / exact_sd) == pytest.approx(1, abs=0.05)

    def test_what_they_knew_is_told_from_what_they_learned(self, record):
        experts = record[2].experts()
        greedy, wise = experts.loc["greedy"], experts.loc["wise"]
        assert (greedy.guide, wise.guide) == ("poor", "good")
        assert greedy.gain_beforehand_low < 0 < greedy.gain_beforehand_high < greedy.gain
        assert greedy.learning_low > wise.learning_high

    def test_both_are_carried_over(self, record):
        bandit, experts = record[2].carry_over()
        assert experts["greedy"].learning.loc > np.log(3) > experts["wise"].learning.loc
        assert "0x" not in repr(experts)
        with pytest.raises(KeyError, match="no expert 1; they are 'greedy', 'wise'"):
            experts[1]
        first = {
            name: its.fit(bandit, its.Demonstrations(["0"], expert=experts[name])).prob_best[0]
            for name in ("greedy", "wise")
        }
        assert first["greedy"] < 0.5 and first["wise"] > first["greedy"] + 0.2

    def test_a_held_out_choice_is_predicted_from_the_rewards_before_it(self, record):
        def chances(*rewards):
            demos = its.Demonstrations(["0", "0"], rewards, name="greedy", tasks="new")
            return np.exp(record[2].log_predictive(demos).choice.to_numpy())

        assert chances(-2.0, 0.0)[1] < 0.1 and chances(2.0, 0.0)[1] > 0.9
        assert chances(0.0, -2.0)[0] == chances(0.0, 2.0)[0]


@pytest.mark.slow
def test_a_scenarios_learners_leave_better_logs_than_those_who_pick_at_random():
    world = its.Scenario(num_arms=3, beta=0, lam=1, num_demos=30, horizon=1, learning=20)

    @float64
    def late_earnings(scenario):
        drawn = as_world(scenario)
        keys = jax.random.split(jax.random.key(0), 200)
        episodes = jax.jit(jax.vmap(lambda key: drawn.draw(key, 0, drawn.parameters(key))))(keys)
        return np.asarray(episodes.pulls.rewards)[:, 15:].mean(1)

    # The best of three arms earns 0.85, and a random one 0.
    earned = late_earnings(world)
    error = earned.std() / np.sqrt(len(earned))
    assert 6 * error < earned.mean() < 0.85 + 3 * error
    regret = its.simulate(world.replace(horizon=5), num_runs=4).regret
    assert np.isfinite(regret).all()


@pytest.mark.slow
def test_nuts_is_calibrated_on_a_learner_whose_log_lacks_some_rewards():
    rewards = np.where(np.arange(10) % 3, 0.0, np.nan)
    expert = its.Expert(beta=1.0, lam=1.0, learning=None)
    demos = its.Demonstrations([0] * 10, rewards, expert=expert)
    assert its.calibrate(its.Bandit.independent(2), demos, num_datasets=100).passed
