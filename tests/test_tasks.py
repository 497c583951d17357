"""Track records across tasks, as a user meets them: from a table of stores to a new one."""

import json
from dataclasses import replace
from unittest import mock

import arviz as az
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from given_draws import at_draws
from numpyro.diagnostics import effective_sample_size
from scipy.special import logit, softmax
from scipy.stats import chi2, kstest, multivariate_normal, norm, t

import ppl_its as its
from ppl_its.cli import main
from ppl_its.posterior import fitting
from ppl_its.problem.serialising import describe_expert
from ppl_its.runtime.compiling import float64

import parts
from cases import MAX_Z, assert_matches, mean_and_error, weighted_reference
from shapes import FRUIT, stores

ARMS, STORES = ["fig", "kiwi", "lime"], 40
# β, 1/λ and the lean of each.
PEOPLE = {
    "good": (3, 0.1, 0),
    "guesser": (1, 3, 0),
    "contrary": (-3, 0.1, 0),
    "figs": (2, 0.3, 1.5),
}
POOLED = its.Expert(bias=None, lapse=None, habit=None)  # whose beliefs stay fixed
SIZES = {"num_draws": 1000, "num_chains": 2}
pytestmark = pytest.mark.filterwarnings("ignore::ppl_its.InferenceWarning")


@pytest.fixture(scope="module")
def world():
    rng, rows = np.random.default_rng(0), []
    theta = np.array([0.0, 0.0, 1.0]) + rng.normal(size=(STORES, 3))
    for store, own in enumerate(theta):
        for name, (beta, error, lean) in PEOPLE.items():
            chances = softmax(beta * (own + [lean, 0, 0] + error * rng.normal(size=3)))
            for arm in rng.choice(3, 4 if store % 4 else 1, p=chances):
                rows.append((f"<s{store}>", name, ARMS[arm], 10 + own[arm] + rng.normal()))
    return pd.DataFrame(rows, columns=["store", "expert", "arm", "reward"]), 10 + theta


@pytest.fixture(scope="module")
def log(world):
    return its.read_log(world[0], task_column="store")


@pytest.fixture(scope="module")
def post(log):
    return its.fit(log.bandit(), log.demos(), **SIZES)


def test_a_log_names_its_tasks_by_one_column_or_several(world, log):
    assert log.tasks[:3] == ("<s0>", "<s1>", "<s2>") and "40 tasks" in repr(log)
    assert "store" not in log.unread and log.demos()[0].expert.habit is None
    both = its.read_log(world[0], task_column=["expert", "store"])
    assert both.experts == log.experts and len(both.tasks) == 4 * STORES
    assert set(both.demos()[0].tasks) == {f"contrary/{store}" for store in log.tasks}
    assert "habit" not in describe_expert(its.read_log(world[0]).demos()[0].expert)


def test_decisions_may_be_numbered_anew_in_each_task():
    table = pd.DataFrame(
        {"store": list("aabb"), "decision": 1, "arm": list("xyxz"), "chosen": [1, 0, 0, 1]}
    )
    (demos,) = its.read_log(table, task_column="store").demos()
    assert (demos.arms.tolist(), demos.tasks.tolist()) == (["x", "z"], ["a", "b"])
    assert demos.available.tolist() == [[True, True, False], [True, False, True]]
    pairs = pd.DataFrame({"item": [1, 2], "winner": ["x", "y"], "loser": ["y", "x"]})
    assert its.read_log(pairs, task_column="item").demos()[0].tasks.tolist() == ["1", "2"]


def test_bad_tasks_are_refused_with_their_cause(world, log):
    table, bandit = world[0], its.Bandit.independent(2)
    tasks = its.Demonstrations([0, 1], tasks=["a", "b"])
    slashes = pd.DataFrame({"a": ["x/y", "x"], "b": ["z", "y/z"], "arm": [0, 1]})
    calls = {
        "'store' is empty": lambda: its.read_log(table.replace("<s3>", " "), task_column="store"),
        "shop": lambda: its.read_log(table, task_column="shop"),
        "both be called": lambda: its.read_log(slashes, task_column=["a", "b"]),
        r"tasks\[1\] is empty": lambda: its.Demonstrations([0, 1], tasks=["a", None]),
        "each of the 2": lambda: its.History([0, 1], [0, 1], tasks=["a"]),
        "some have none": lambda: its.fit(bandit, tasks, its.History([0], [1.0])),
        "logs of one task": lambda: its.Agent(bandit, tasks),
        "serves one task": lambda: its.fit(bandit, replace(tasks, expert=its.Expert(beta="mle"))),
        "name the agent's task": lambda: its.Agent.from_log(log),
        "which is empty": lambda: its.Agent.from_log(log, task=" "),
        "that spelling": lambda: its.Agent.from_log(log, task="<S1>"),
        "has no tasks": lambda: its.Agent.from_log(its.read_log(table), task="a"),
        "habit must be at least 0": lambda: its.Expert(habit=-1),
        "must be below 1": lambda: bandit.replace(common_share=1),
        "give 2 numbers": lambda: its.fit(bandit, replace(tasks, expert=its.Expert(lean=[1.0]))),
    }
    for cause, call in calls.items():
        with pytest.raises(its.InputError, match=cause):
            call()


@pytest.mark.slow
def test_a_log_of_one_task_gives_what_it_gives_without_the_column():
    table = pd.read_csv(its.example_log())
    logs = its.read_log(table), its.read_log(table.assign(store="Leeds"), task_column="store")
    plain, named = (its.fit(x.bandit(), x.demos(), num_draws=50, num_chains=1) for x in logs)
    pd.testing.assert_frame_equal(named.summary(), plain.summary())
    pd.testing.assert_frame_equal(named.experts(), plain.experts())
    with pytest.raises(its.InputError, match="two tasks or more"):
        named.carry_over()


@pytest.mark.slow
def test_the_summary_is_by_task_and_covers_the_truth(world, log, post):
    table, truth = post.summary(), world[1].ravel()
    assert table.index.names == ["task", "arm"] and post.theta.shape == (2, 1000, STORES, 3)
    np.testing.assert_allclose(table.prob_best.groupby("task").sum(), 1)
    np.testing.assert_allclose(post.prob_best.ravel(), table.prob_best)
    pd.testing.assert_frame_equal(post.summary(task="<s7>"), table.loc["<s7>"])
    cover = ((table.low < truth) & (truth < table.high)).mean()
    assert abs(cover - 0.9) < MAX_Z * np.sqrt(0.9 * 0.1 / len(truth))
    assert post.diagnostics.max_rhat < 1.05
    with pytest.raises(its.InputError, match="unknown task 'York'"):
        post.summary(task="York")


@pytest.mark.slow
def test_a_record_shows_who_is_good_who_guesses_who_is_contrary_and_who_has_a_habit(post):
    experts, habits = post.experts(), post.habits()
    assert experts.tasks.tolist() == [STORES] * 4
    assert experts.lam_low["good"] > experts.lam_high["guesser"]
    assert experts.prob_contrary["contrary"] > 0.99 > 0.01 > experts.prob_contrary["good"]
    assert experts.guide[["good", "contrary"]].tolist() == ["good", "poor"]
    slopes = {
        k: b / np.sqrt(1 + 6 * (b * error / np.pi) ** 2) for k, (b, error, _) in PEOPLE.items()
    }
    truth = np.outer([slopes[k] * PEOPLE[k][2] for k in experts.index], np.eye(3)[0] - 1 / 3)
    assert (np.abs(habits["mean"] - truth.ravel()) < MAX_Z * habits.sd).all()
    assert habits.low["figs", "fig"] > 1


@pytest.mark.slow
def test_what_is_carried_over_reverses_the_contrary_and_discounts_a_habit(post):
    bandit, experts = post.carry_over()
    assert set(experts) == {*PEOPLE, None} and experts[None].lean is None
    assert np.abs(bandit.prior_mean - [10, 10, 11]).max() < MAX_Z / np.sqrt(STORES)
    table = pd.DataFrame({"expert": ["good", "new"], "arm": "fig"})
    assert [x.expert for x in its.read_log(table).demos(experts)] == [
        experts["good"],
        experts[None],
    ]

    def chance(name):
        demos = its.Demonstrations(["fig"] * 5, expert=experts[name])
        return its.fit(bandit, demos, **SIZES).prob_best[0]

    assert chance("good") > 0.6 > chance("figs") > 0.1 > chance("contrary")


@pytest.mark.slow
def test_an_expert_who_may_be_contrary_is_carried_with_one_sign_and_less_trust(post):
    signs = np.where(np.arange(SIZES["num_draws"]) % 5 < 2, -1, 1)[:, None]
    # A habit takes the signal's sign, so it is turned too, and stays what it was.
    turned = {
        "signal": signs * post.samples["signal"],
        "lean": signs[..., None] * post.samples["lean"],
        "fashion": signs * post.samples["fashion"],
    }
    doubtful = replace(post, samples=post.samples | turned)
    before, after = (x.carry_over()[1]["good"] for x in (post, doubtful))
    assert after.beta.support is before.beta.support
    np.testing.assert_allclose(after.lam.loc - before.lam.loc, np.log(0.6 - 0.4))


@pytest.mark.slow
def test_a_known_lean_is_in_the_density_of_one_task():
    lean, chosen, rng = np.array([1.5, 0.0, -0.5]), [0, 0, 1, 0], np.random.default_rng(0)
    demos = its.Demonstrations(chosen, expert=its.Expert(beta=2.0, lam=2.0, lean=lean))
    ours = its.fit(its.Bandit.independent(3), demos).theta
    theta, error = rng.normal(size=(2, 1_000_000, 3))
    weights = softmax(2 * (theta + lean + error / 2), axis=1)[:, chosen].prod(1)
    errors = ours.std((0, 1)) / np.sqrt(effective_sample_size(ours))
    assert (np.abs(ours.mean((0, 1)) - np.average(theta, 0, weights)) < MAX_Z * errors).all()


PULLS = {"arm": [0, 0, 1, 0, 1], "task": [0, 0, 0, 1, 2], "reward": [4, 5, -1, 3, 0.5]}
PULLS = pd.DataFrame(PULLS | {"count": [1, 2, 1, 3, 1]})
RATIOS = np.array([1.0, 2.0])
# The rows of the linear model, whose θ is the three tasks' in turn, with each count written out.
DESIGN = np.eye(6)[(2 * PULLS.task + PULLS.arm).repeat(PULLS["count"])]
PAID = PULLS.reward.repeat(PULLS["count"]).to_numpy()
NOISE = np.diag(RATIOS[PULLS.arm.repeat(PULLS["count"])] ** 2)


def fit_pulls(**options):
    bandit = its.Bandit.independent(2, prior_scale=2.0, noise_ratios=RATIOS)
    history = its.History(PULLS.arm, PULLS.reward, tasks=PULLS.task, counts=PULLS["count"])
    return its.fit(bandit, None, history, **options)


def given_the_odds(odds):
    """θ's mean and covariance, and the rewards' density, at the log odds of `common_share`."""
    prior = 4 * np.kron(np.exp(odds) + np.eye(3), np.eye(2))
    seen = DESIGN @ prior @ DESIGN.T + NOISE
    gain = prior @ DESIGN.T @ np.linalg.inv(seen)
    return gain @ PAID, prior - gain @ DESIGN @ prior, multivariate_normal.pdf(PAID, cov=seen)


@pytest.mark.slow
@pytest.mark.parametrize("fast", [True, False])
def test_without_choices_the_posterior_is_a_mixture_of_conjugate_ones(fast):
    post = fit_pulls(fast=fast)
    weights, moments = [], []
    for odds in np.linspace(-12, 10, 221):
        mean, cov, density = given_the_odds(odds)
        weights.append(norm.pdf(odds, -1, 2) * density)
        moments.append([*mean, odds, *(mean**2 + cov.diagonal()), odds**2])
    drawn = np.dstack([post.theta.reshape(4, -1, 6), logit(post.samples["common_share"])])
    found, errors = mean_and_error(np.dstack([drawn, drawn**2]))
    assert (np.abs(found - np.average(moments, 0, weights)) < MAX_Z * errors).all()
    mode = given_the_odds(logit(np.median(post.samples["common_share"])))[0]
    np.testing.assert_allclose(post.mode, mode.reshape(3, 2), atol=1e-5)
    expected = norm.logpdf(PAID, post.theta.reshape(4, -1, 6) @ DESIGN.T, NOISE.diagonal() ** 0.5)
    np.testing.assert_allclose(post.to_arviz().log_likelihood["rewards"], expected)


@pytest.mark.slow
def test_a_whole_model_of_several_tasks_is_fitted_predicts_and_is_exported():
    def unpooled(bandit, demos, history):
        theta = numpyro.sample("theta", dist.Normal(0.0, 2.0).expand([3, 2]).to_event(2))
        its.likelihood(theta, bandit.replace(common_share=0.0), demos, history)

    post = fit_pulls(model=unpooled)
    mean, cov, _ = given_the_odds(-np.inf)
    drawn = post.theta.reshape(4, -1, 6)
    found, errors = mean_and_error(np.dstack([drawn, (drawn - mean) ** 2]))
    assert (np.abs(found - [*mean, *cov.diagonal()]) < MAX_Z * errors).all()
    np.testing.assert_allclose(post.mode.ravel(), mean, atol=1e-6)
    np.testing.assert_allclose(post.summary()["mean"], drawn.mean((0, 1)))
    new = its.Demonstrations([1], [0.0], tasks=[2], expert=its.Expert(beta=0.0, lam=1.0))
    expected = [0.5, norm.pdf(0.0, drawn[..., 5], 2.0).mean()]
    np.testing.assert_allclose(np.exp(post.log_predictive(new)).iloc[0], expected)
    data = post.to_arviz()
    assert data.prior["theta"].dims == ("chain", "draw", "task", "arm")
    np.testing.assert_allclose(data.log_prior["theta"], norm.logpdf(drawn, 0, 2).sum(-1))
    with pytest.raises(its.InputError, match="whole model's own sites"):
        post.carry_over()


@pytest.mark.slow
def test_every_part_serves_several_tasks():
    def prior(dim):
        return dist.Laplace(0.0, 1.0).expand([dim]).to_event(1)

    arms, tasks, rewards = np.array([0, 0, 1, 1]), np.array([0, 0, 0, 1]), [1.0, 0.4, -0.5, 0.8]
    expert = its.Expert(beta=2.0, choice=parts.careless, belief=parts.hazy)
    demos = its.Demonstrations(arms, rewards, tasks=tasks, expert=expert, name="ann")
    bandit = its.Bandit.independent(2, prior=prior, reward=parts.heavy)
    post = its.fit(bandit, demos, num_draws=2000)

    rng, count = np.random.default_rng(0), 500_000
    theta = rng.laplace(size=(count, 2, 2))
    slip, spread = rng.beta(1, 9, (count, 1)), np.abs(rng.normal(size=(count, 1)))
    aim = softmax(2 * (theta + 0.3 * rng.standard_t(4, theta.shape)), 2)[:, tasks, arms]
    weights = np.log((1 - slip) * aim + slip / 2) + t.logpdf(
        rewards, 3, theta[:, tasks, arms], spread
    )
    reference = weighted_reference(theta.reshape(count, 4), weights.sum(1), np.eye(4))
    assert_matches(post.theta.reshape(4, -1, 4), np.eye(4), reference)

    own = post.draws
    np.testing.assert_allclose(post.summary()["mean"], own["theta"].mean(0).ravel())
    chances = (1 - own["slip"]) * softmax(2 * own["belief"], 2)[:, tasks, arms] + own["slip"] / 2
    np.testing.assert_allclose(np.exp(post.log_predictive(demos).choice), chances.mean(0))
    found = post.to_arviz().log_likelihood["choices"].values.reshape(-1, 4)
    np.testing.assert_allclose(found, np.log(chances))
    carried, experts = post.carry_over()
    assert (carried.prior, experts["ann"].belief, experts[None].choice) == (
        prior,
        parts.hazy,
        parts.careless,
    )


@pytest.fixture(scope="module")
def shop():
    log = its.read_log(stores(), task_column="store")
    return log, its.fit(log.bandit(), log.demos(POOLED), num_draws=1000)


def chances_in(post, theta, shared, error):
    """(draws, expert, task, arm), by the equations of docs/tasks.md, from the standard errors.

    `theta` is at a task's scale of 1.
    """
    own = {name: x[..., None, None] for name, x in post.draws.items()}
    habits = own["habit"] * (post.draws["lean"] + post.draws["fashion"][:, None])[:, :, None]
    mistakes = own["bias"] * shared[:, None] + np.sign(own["beta"]) * (habits + error / own["lam"])
    beliefs = theta[:, None] + own["prior_scale"][:, None] * mistakes
    return (1 - own["lapse"]) * softmax(own["beta"] * beliefs, -1) + own["lapse"] / 3


def unscaled(post):
    """Each store's θ over its scale. No choice shows the level about which that is taken."""
    return post.draws["theta"] / post.draws["task_scale"][..., None]


def chances_in_the_stores(post):
    own = post.draws
    return chances_in(post, unscaled(post), own["shared_error"], own["error"].reshape(-1, 2, 6, 3))


@pytest.mark.slow
def test_known_experts_in_known_tasks_keep_their_beliefs(shop):
    post = shop[1]
    other = stores(1).sample(10, random_state=0)
    expert, task = (other.expert == "bob") * 1, other.store.str[-1].astype(int)
    arm, chances = other.arm.map(FRUIT.index), chances_in_the_stores(post)
    found = np.exp(post.log_predictive(other))
    assert found.index.equals(other.index)
    np.testing.assert_allclose(found.choice, chances[:, expert, task, arm].mean(0))
    means = post.draws["theta"][:, task, arm]
    noise = post.draws["arm_noise"][:, arm] * post.draws["task_scale"][:, task]
    np.testing.assert_allclose(
        found.reward, norm.pdf(other.reward.to_numpy(), means, noise).mean(0)
    )
    is_best = np.eye(3)[post.draws["theta"].argmax(-1)][:, None]
    expected = (chances * is_best).sum(-1).mean((0, 2))
    np.testing.assert_allclose(post.experts().prob_picks_best, expected)
    with pytest.raises(its.InputError, match="name this log's"):
        post.log_predictive(its.Demonstrations(["fig"], name="ann"))


@pytest.mark.slow
def test_a_new_task_is_drawn_from_what_the_tasks_share_and_a_newcomer_from_the_model(shop):
    post, rng = shop[1], np.random.default_rng(0)
    own = post.draws
    count = len(own["theta"])
    # The new task comes first in the order of names, so every known one moves.
    ann = its.Demonstrations(["fig", "lime"], [9.0, 12.0], name="ann", tasks="a new store")
    cy = its.Demonstrations(["kiwi"], name="cy", tasks="store 2", expert=its.Expert(beta=2, lam=3))
    found = np.exp(post.log_predictive([ann, cy]))

    scale, share = own["prior_scale"][:, None], own["common_share"][:, None]
    mean = own["prior_mean"][:, None] + scale * np.sqrt(share / (1 - share)) * own["common"]
    level = own["level_spread"][:, None, None] * rng.normal(size=(count, 50, 1))
    theta = mean[:, None] + scale[..., None] * (level + rng.normal(size=(count, 50, 3)))
    shared, error = rng.normal(size=theta.shape), rng.normal(size=(count, 2, 50, 3))
    chances = chances_in(post, theta, shared, error)[:, 0][..., [0, 2]]
    freedom = 0.5 / own["task_spread"][:, None, None] ** 2
    missed = np.mean(post.problem.bandit.missed_rewards**2)
    missed /= (own["noise_sd"] ** 2 + 2 * own["noise_spread"] ** 2 * missed)[:, None, None]
    sizes = np.sqrt((freedom + missed) / rng.chisquare(freedom, (count, 50, 1)))
    origin = mean.mean(1)[:, None, None]
    means = (origin + sizes * (theta - origin))[..., [0, 2]]
    densities = norm.pdf([9.0, 12.0], means, sizes * own["arm_noise"][:, None, [0, 2]])
    for ours, each in ((found.choice[:2], chances), (found.reward[:2], densities)):
        errors = np.sqrt(each.var(1).mean(0) / count)
        assert (np.abs(ours - each.mean((0, 1))) < MAX_Z * errors).all()
    blur = np.sqrt(1 + 6 * (2 / 3 / np.pi) ** 2)
    assert found.choice.iloc[2] == pytest.approx(
        softmax(2 * unscaled(post)[:, 2] / blur, 1)[:, 1].mean()
    )


def test_the_tasks_scales_cannot_make_up_for_a_noise_that_sinks():
    spreads = {"noise_spread": 0.5, "task_spread": 0.5}  # Each is worth two residuals.
    bandit = its.Bandit.independent(2, noise_sd=1e-4, missed_rewards=[1.0, 1.0], **spreads)
    history = its.History(np.zeros(400, int), np.zeros(400), tasks=np.arange(400))
    with jax.enable_x64(True), numpyro.handlers.seed(rng_seed=0):
        sites = numpyro.handlers.trace(its.numpyro_model).get_trace(bandit, history=history)
    assert kstest(4 / np.asarray(sites["task_scale"]["value"]) ** 2, chi2(2).cdf).pvalue > 0.001


@pytest.mark.slow
def test_a_lone_choice_tells_of_the_next_one_in_its_task():
    expert, rng = its.Expert(beta=3, lam=1), np.random.default_rng(0)
    seen = its.Demonstrations([0, 1], tasks=["a", "b"], expert=expert)
    equal_arms = {"theta": np.zeros((1, 4000, 2, 3)), "common": np.zeros((1, 4000, 3))}
    post = at_draws(its.Bandit.independent(3, common_share=0.0), seen, None, equal_arms)
    found = np.exp(post.log_predictive(replace(seen, arms=[0, 0])).choice)
    chances = softmax(3 * rng.normal(size=(400_000, 3)), 1)
    for ours, first in zip(found, chances.T[:2], strict=False):
        expected = np.average(chances[:, 0], weights=first)
        error = (first * (chances[:, 0] - expected)).std() / first.mean() / np.sqrt(4000)
        assert abs(ours - expected) < MAX_Z * error


@pytest.mark.slow
def test_tasks_without_rewards_say_what_is_preferred_in_each(shop):
    log, fitted = shop
    demos = [replace(x, rewards=None) for x in log.demos(POOLED)]
    post = at_draws(log.bandit(), demos, None, fitted.samples)
    lapse = post.draws["lapse"][..., None, None]
    logits = np.log((chances_in_the_stores(post) - lapse / 3).clip(1e-300))
    favourite = ((1 - lapse) * logits).mean(1).argmax(-1)
    table = post.summary()
    np.testing.assert_allclose(
        table.prob_preferred, np.eye(3)[favourite].mean(0).ravel(), atol=0.002
    )
    pd.testing.assert_frame_equal(post.summary(task="store 3"), table.loc["store 3"])
    assert "prob_preferred" not in fitted.summary()


@pytest.mark.slow
def test_costs_in_several_tasks_mirror_rewards(shop):
    log, post = shop
    centred = ("theta", "prior_mean", "common", "task_level", "fashion", "lean")
    centred += ("shared_error", "error")
    mirrored = post.samples | {name: -post.samples[name] for name in centred}
    demos = [replace(x, rewards=-x.rewards) for x in log.demos(POOLED)]
    costs = at_draws(log.bandit().replace(costs=True), demos, None, mirrored)
    np.testing.assert_allclose(costs.prob_best, post.prob_best)
    np.testing.assert_allclose(costs.summary()["mean"], -post.summary()["mean"])
    pd.testing.assert_frame_equal(costs.experts(), post.experts())
    pd.testing.assert_frame_equal(costs.habits(), post.habits())


@pytest.mark.slow
def test_the_rewards_of_several_tasks_are_checked(shop):
    log, post = shop
    assert post.diagnostics.checked and not post.diagnostics.misfits
    table = stores()
    table.loc[9, "reward"] += 25
    wrong = its.fit(log.bandit(), its.read_log(table, task_column="store").demos(POOLED), **SIZES)
    assert "in row 9 is an outlier" in wrong.diagnostics.misfits[0]

    def misfits(bandit, shift):
        samples = post.samples | {
            "theta": post.theta + shift,
            "noise_sd": 3 * post.samples["noise_sd"],
            "arm_noise": 3 * post.samples["arm_noise"],
        }
        return " ".join(at_draws(bandit, log.demos(POOLED), None, samples).diagnostics.misfits)

    assert "puts the mean of 'kiwi'" in misfits(log.bandit(), [0, 4, 0])
    assert "contradict noise_sd = 30" in misfits(log.bandit().replace(noise_sd=30.0), 0)


@pytest.mark.parametrize(("tasks", "pulls", "spread"), [(5, 1, 1.0), (40, 1, 5.0), (10, 2, 1.0)])
def test_the_rewards_of_tasks_that_follow_the_model_seldom_raise_an_alarm(tasks, pulls, spread):
    rng, runs, alarms = np.random.default_rng(0), 60, 0
    bandit = its.Bandit.independent(3, prior_scale=spread, common_share=0.0)
    task, arm, _ = np.indices((tasks, 3, pulls)).reshape(3, -1)
    precision = pulls + spread**-2
    for _ in range(runs):
        rewards = rng.normal(rng.normal(0, spread, (tasks, 3, 1)), 1, (tasks, 3, pulls))
        theta = rng.normal(rewards.sum(-1) / precision, precision**-0.5, (1, 1000, tasks, 3))
        history = its.History(arm, rewards.ravel(), tasks=task)
        alarms += bool(at_draws(bandit, None, history, {"theta": theta}).diagnostics.misfits)
    assert alarms <= runs / 20


def test_every_entry_of_many_tasks_is_checked_for_convergence():
    rng = np.random.default_rng(0)
    theta = rng.normal(size=(4, 500, 300, 2))
    theta[0, :, 123, 1] += 1
    seen = its.Demonstrations([0] * 300, tasks=range(300), expert=its.Expert(beta=2, lam=3))
    post = at_draws(its.Bandit.independent(2, common_share=0.0), seen, None, {"theta": theta})
    assert "theta[123, 1] has an R-hat" in post.diagnostics.verdict


@pytest.mark.slow
def test_arviz_gets_tasks_and_each_rows_likelihood(log, post):
    data = post.to_arviz()
    assert data.posterior["theta"].dims == ("chain", "draw", "task", "arm")
    assert data.posterior["lean"].sel(expert="figs", arm="fig").mean() > 0.5
    first = {name: x[0, 0] for name, x in post.samples.items()}
    total = sum(float(data.log_likelihood[name][0, 0].sum()) for name in ("choices", "rewards"))
    np.testing.assert_allclose(total, float64(post.target.log_likelihood)(first))
    assert len(az.summary(data, var_names=["beta"])) == 4


@pytest.mark.slow
def test_a_policy_is_valued_with_each_rows_own_task(world, log, post):
    table, truth = world
    stores = table.store.str.strip("<s>").astype(int)
    best = its.evaluate(log, np.eye(3)[truth.argmax(1)[stores]], posterior=post)
    gap = (best.value - truth.max(1)[stores].mean()) / ((best.high - best.low) / 3.29)
    assert gap[["model", "dr"]].abs().max() < MAX_Z < -gap["logged"]
    other = its.read_log(table.replace("<s3>", "York"), task_column="store")
    with pytest.raises(its.InputError, match="unknown task 'York'"):
        its.evaluate(other, post)


@pytest.mark.slow
def test_the_command_line_writes_every_task_and_record(world, post, tmp_path, capsys):
    world[0].to_csv(path := tmp_path / "stores.csv", index=False)
    call = ["fit", str(path), "--task-column", "store", "--draws", "100", "--chains", "2"]
    out = tmp_path / "out"
    assert main([*call, "--out", str(out)]) == 0
    assert "for fig" in capsys.readouterr().out
    arms = pd.read_csv(out / "arms.csv", index_col=[0, 1])
    first_draws = replace(post, samples={name: x[:, :100] for name, x in post.samples.items()})
    np.testing.assert_allclose(arms, first_draws.summary())
    page = (out / "report.html").read_text(encoding="utf-8")
    assert "&lt;s39&gt;" in page and "<s39>" not in page and ">contrary</td>" in page
    assert az.from_netcdf(out / "posterior.nc").posterior.sizes["task"] == STORES
    assert main([*call, "--draws", "50", "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["habits"]) == 12


@pytest.mark.slow
def test_an_agent_for_a_new_store_keeps_the_records_in_its_file(log, tmp_path):
    # A short fit of the other stores shows well enough who is contrary.
    with mock.patch.multiple(fitting, FIRST_DRAWS=150, MOST_DRAWS=150):
        its.Agent.from_log(log, task="York", seed=0).save(tmp_path / "york.its")
    agent = its.Agent.load(tmp_path / "york.its")
    assert agent.probabilities().argmax() == 2
    agent.add_arm("plum")
    agent.add_demos(pd.DataFrame({"expert": "contrary", "arm": ["lime"] * 6}))
    assert agent.probabilities()[2] < 0.1


@pytest.mark.slow
def test_earlier_tasks_teach_a_learner_to_reverse_a_contrary_expert():
    # With two arms the one that they shun is the best, which their rewards alone cannot show.
    world = its.Scenario(num_arms=2, beta=-5, lam=10, horizon=5)
    without, after = (
        its.simulate(x, assume=its.Expert(), num_runs=40).regret[:, -1].to_numpy()
        for x in (world, world.replace(past_tasks=20))
    )
    assert (without - after).mean() > MAX_Z * (without - after).std() / np.sqrt(40)
