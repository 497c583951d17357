"""Track records across tasks, as a user meets them: from a table of stores to a new one."""

import json
from dataclasses import replace

import arviz as az
import numpy as np
import pandas as pd
import pytest
from numpyro.diagnostics import effective_sample_size
from scipy.special import logit, softmax
from scipy.stats import multivariate_normal, norm

import ppl_its as its
from ppl_its.cli import main
from ppl_its.problem.serialising import describe_expert
from ppl_its.runtime.compiling import float64

from cases import MAX_Z

ARMS, STORES = ["fig", "kiwi", "lime"], 40
# β, 1/λ and the lean of each.
PEOPLE = {
    "good": (3, 0.1, 0),
    "guesser": (1, 3, 0),
    "contrary": (-3, 0.1, 0),
    "figs": (2, 0.3, 1.5),
}
SIZES = {"num_draws": 500, "num_chains": 2}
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
    assert table.index.names == ["task", "arm"] and post.theta.shape == (2, 500, STORES, 3)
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
    doubtful = replace(post, samples=post.samples | {"beta": signs * post.samples["beta"]})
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


@pytest.mark.slow
def test_without_choices_the_posterior_is_a_mixture_of_conjugate_ones():
    arms, tasks, rewards = np.array([0, 0, 1, 0, 1]), np.array([0, 0, 0, 1, 2]), [4, 5, -1, 3, 0.5]
    history, design = its.History(arms, rewards, tasks=tasks), np.eye(6)[2 * tasks + arms]
    ours = its.fit(its.Bandit.independent(2, prior_scale=2.0), None, history).samples
    weights, moments = [], []
    for odds in np.linspace(-12, 10, 221):  # The log odds of `common_share`.
        prior = 4 * np.kron(np.exp(odds) + np.eye(3), np.eye(2))
        cov = np.linalg.inv(np.linalg.inv(prior) + design.T @ design)
        mean, seen = cov @ design.T @ rewards, design @ prior @ design.T + np.eye(5)
        weights.append(norm.pdf(odds, -1, 2) * multivariate_normal.pdf(rewards, cov=seen))
        moments.append([*mean, odds, *(mean**2 + cov.diagonal()), odds**2])
    drawn = np.dstack([ours["theta"].reshape(4, -1, 6), logit(ours["common_share"])])
    drawn = np.dstack([drawn, drawn**2])
    errors = drawn.std((0, 1)) / np.sqrt(effective_sample_size(drawn))
    assert (np.abs(drawn.mean((0, 1)) - np.average(moments, 0, weights)) < MAX_Z * errors).all()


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
    call = ["fit", str(path), "--task-column", "store", "--draws", "500", "--chains", "2"]
    out = tmp_path / "out"
    assert main([*call, "--out", str(out)]) == 0
    assert "for fig" in capsys.readouterr().out
    arms = pd.read_csv(out / "arms.csv", index_col=[0, 1])
    np.testing.assert_allclose(arms, post.summary())
    page = (out / "report.html").read_text(encoding="utf-8")
    assert "&lt;s39&gt;" in page and "<s39>" not in page and ">contrary</td>" in page
    assert az.from_netcdf(out / "posterior.nc").posterior.sizes["task"] == STORES
    assert main([*call, "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["habits"]) == 12


@pytest.mark.slow
def test_an_agent_for_a_new_store_keeps_the_records_in_its_file(log, tmp_path):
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
