import functools
import math
import pickle
from dataclasses import replace
from unittest import mock

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from scipy.special import expit, log_softmax, softmax

import ppl_its as its
from ppl_its.simulation import records
from ppl_its.simulation.runs import Runner, concatenated
from ppl_its.simulation.settings import Experiment, describe_worlds

import brute_force
import cases
import shapes

EXPERT = its.Expert(beta=2.0, lam=1.5)
ARMS = its.Bandit.independent(
    3, prior_mean=[1.0, 0.0, 0.5], prior_cov=0.5 + np.eye(3), noise_sd=1.5
)
THETAS = np.array([[0.0, 2.0, 1.0], [1.0, -1.0, 0.0]])
NAN = math.nan
# Two episodes, each with two experts' arms and rewards.
LOGS = [
    [([1, 1, 2, 1], [2.5, NAN, 0.5, NAN]), ([], [])],
    [([2], [-1.0]), ([0, 0, 2], [NAN, 1.5, NAN])],
]


def demos(logs=LOGS, expert=EXPERT):
    return [[its.Demonstrations(*log, expert=expert) for log in episode] for episode in logs]


def replay(bandit=ARMS, thetas=THETAS, logs=LOGS, horizon=30):
    return its.Replay(bandit, thetas, demos(logs), horizon=horizon)


def assert_first_step_is_thompson_sampling(
    world, method, learned_from, prior=None, num_runs=4000, **options
):
    """The first regret is each arm's gap, times its chance of being best by importance sampling."""
    result = its.simulate(world, method=method, num_runs=num_runs, record_steps=[1], **options)
    for episode, regret in result["regret"].sel(step=1).groupby("episode"):
        draws, weights = brute_force.posterior(prior or world.bandit, learned_from[episode], None)
        means = world.bandit.actions @ world.thetas[episode]
        means = expit(means) if world.bandit.reward == "bernoulli" else means
        arms = (draws[:, : world.bandit.dim] @ world.bandit.actions.T).argmax(1)
        gaps = means.max() - means[arms]
        expected = weights @ gaps
        variance = regret.var() / len(regret) + weights**2 @ (gaps - expected) ** 2
        assert abs(regret.mean() - expected) < cases.MAX_Z * math.sqrt(variance)


@pytest.mark.parametrize(
    ("method", "learned_from"),
    [
        ("uninformed", [[], []]),
        ("partial", demos(expert=its.Expert(beta=1, lam=0))),
        ("exact", demos()),
    ],
)
@pytest.mark.slow
def test_each_run_starts_from_its_episodes_logs(method, learned_from):
    assert_first_step_is_thompson_sampling(replay(), method, learned_from)


@pytest.mark.slow
def test_clicks_on_arms_with_features():
    bandit = its.Bandit([[2.0, 0.0], [0.0, 2.0], [-1.0, -1.0]], reward="bernoulli")
    logs = [[([1, 1, 0, 2], [1, NAN, 0, 1])], [([2, 0], [0, NAN])]]
    world = replay(bandit, THETAS[:, :2], logs, horizon=1)
    assert_first_step_is_thompson_sampling(world, "exact", demos(logs))


@pytest.mark.slow
def test_a_whole_model_learns_from_each_episodes_logs():
    def pessimist(bandit, demos, history):
        theta = numpyro.sample("theta", dist.Normal(-np.arange(3.0), 2.0).to_event(1))
        its.likelihood(theta, bandit, demos, history)

    prior = ARMS.replace(prior_mean=-np.arange(3.0), prior_cov=4.0)
    world = replay(horizon=1)
    assert_first_step_is_thompson_sampling(world, "nuts", demos(), prior, 1000, model=pessimist)


@pytest.mark.slow
def test_costs_ratios_of_noise_and_counts():
    ratios, truth = np.array([0.2, 1.0, 4.0]), np.array([0.5, -0.5, 0.0])
    bandit = its.Bandit.independent(3, costs=True, noise_sd=2.0, noise_ratios=ratios)
    arms, costs, counts = [0, 1, 2, 2], np.array([-0.1, 0.4, -1.0, NAN]), np.array([1, 5, 2, 3])

    def played(counts, method, num_runs):
        log = its.Demonstrations(arms, costs, counts=counts, expert=its.Expert(beta=0.5, lam=2))
        world = its.Replay(bandit, [truth], [log], horizon=2)
        result = its.simulate(world, method=method, num_runs=num_runs, record=["arm", "reward"])
        return result["arm"].values, result["reward"].values, result["regret"].values

    pulled, paid, regret = played(counts, "exact", 4000)
    np.testing.assert_allclose(regret, (truth[pulled] - truth.min()).cumsum(1))
    squares = ((paid - truth[pulled]) / (2 * ratios[pulled])) ** 2
    assert abs(squares.mean() - 1) < cases.MAX_Z * math.sqrt(2 / squares.size)

    theta, error = np.random.default_rng(0).normal(size=(2, 10**6, 3))
    of_choices = log_softmax(-0.5 * (theta + error / 2), 1)[:, arms] @ counts
    of_costs = -0.5 * ((costs[:3] - theta) / (2 * ratios)) ** 2 @ counts[:3]
    chances = np.bincount(theta.argmin(1), softmax(of_choices + of_costs))
    assert_shares(pulled[:, 0], chances)
    # So many rows could not be written out, and they leave no doubt. Exact draws would be slow.
    assert (played(10**7 * np.array([1, 1, 50, 1]), "bootstrap", 20)[0] == 2).all()


def assert_shares(arms, chances, draws=math.inf):
    """`chances` are exact, or else come from so many effective `draws`."""
    shares = np.bincount(arms, minlength=len(chances)) / len(arms)
    variances = (chances * (1 - chances) + 1 / len(arms)) * (1 / len(arms) + 1 / draws)
    assert (np.abs(shares - chances) < cases.MAX_Z * np.sqrt(variances)).all()


def test_a_replays_digest_follows_costs_noise_and_counts():
    def digest(bandit=ARMS, arms=(0, 1), **options):
        return describe_worlds(
            its.Replay(bandit, THETAS[:1], [its.Demonstrations(arms, **options)])
        )

    # Earlier releases wrote counted rows out, and their studies must still be found.
    assert digest(counts=[2, 1]) == digest(arms=[0, 0, 1])
    found = [
        digest(),
        digest(ARMS.replace(costs=True)),
        digest(ARMS.replace(noise_ratios=[1, 2, 3])),
    ]
    found += [digest(counts=[10**9, 10**9 + more]) for more in (0, 1)]
    assert len({each["digest"] for each in found}) == len(found)


def stores(table=None):
    """The log of six stores, and their replay."""
    truth = shapes.stores().attrs["truth"]
    log = its.read_log(shapes.stores() if table is None else table, task_column="store")
    return log, its.Replay(log.bandit(noise_sd=1.0), truth, log.demos(), horizon=1)


def test_a_replays_digest_follows_the_known_answers():
    log, world = stores()

    def digest(answer):
        demos = [replace(x, answers=answer and [answer] * len(x)) for x in log.demos()]
        return describe_worlds(its.Replay(world.bandit, world.thetas, demos))["digest"]

    assert len({digest(answer) for answer in (None, "fig", "lime")}) == 3


def test_each_task_is_an_episode_with_its_own_rows_and_truth():
    log, world = stores()
    labelled = pd.DataFrame(world.thetas, world.tasks, shapes.FRUIT).iloc[::-1, ::-1]
    assert world.tasks == log.tasks
    for thetas in (labelled, labelled.T.to_dict()):
        np.testing.assert_array_equal(world.replace(thetas=thetas).thetas, world.thetas)
    for episode, (_, rows) in zip(world.episodes, shapes.stores().groupby("store"), strict=True):
        np.testing.assert_array_equal(episode.rows.rewards, rows.reward)
    with pytest.raises(its.InputError, match="for each of the log's 6 tasks"):
        world.replace(thetas=world.thetas[:5])
    with pytest.raises(its.InputError, match="lack 'store 5'"):
        world.replace(thetas=labelled.iloc[1:])
    with pytest.raises(its.InputError, match="episode 0: these logs have several tasks"):
        its.Replay(world.bandit, world.thetas[:2], [log.demos()] * 2)


def test_many_tasks_take_few_fits_and_none_is_in_its_own_record():
    log = its.Demonstrations([0] * 43, tasks=range(43))
    experiment = Experiment(its.Replay(ARMS, np.zeros((43, 3)), log))
    folds = [records.record_number(experiment, run) for run in range(2 * 43)]
    assert len(set(folds)) == 10
    for run, fold in enumerate(folds):
        in_record = records.is_in_record(43, fold)
        assert not in_record[run % 43]
        assert in_record.sum() >= 38


# A guesser's competence mixes slowly in so small a record.
slow_record = pytest.mark.filterwarnings("ignore:.*have not converged:ppl_its.InferenceWarning")


@slow_record
@pytest.mark.slow
def test_the_learner_in_a_task_is_that_tasks_agent():
    log, world = stores()
    # Only the runs of one task, since each further record costs a fit.
    batches = Runner(Experiment(world, record=["arm"])).play(range(0, 6000, 6), np.array([1]))
    agent = its.Agent.from_log(log, task=world.tasks[0], noise_sd=1.0, seed=0)
    chances = np.asarray(agent.summary(num_draws=4000)["prob_best"][shapes.FRUIT])
    assert_shares(concatenated(batches)["arm"][:, 0], chances, 1000)


@pytest.fixture
def short_records():
    """For a test of which data a record has seen, and not of what it has learned."""
    short = functools.partial(records._fit_record, num_chains=1, num_draws=100)
    with mock.patch.object(records, "_fit_record", short):
        yield


@slow_record
@pytest.mark.slow
@pytest.mark.usefixtures("short_records")
def test_a_tasks_rewards_reach_the_records_of_the_others_and_not_its_own():
    _, world = stores()
    changed = [replace(x, rewards=x.rewards + 5 * (x.tasks == "store 0")) for x in world.demos]
    before, after = (Runner(Experiment(x)) for x in (world, world.replace(demos=changed)))
    for run, is_same in enumerate([True, False]):
        one, other = (jax.tree.leaves(x.start_of(run).setting.model) for x in (before, after))
        assert all(map(np.array_equal, one, other)) == is_same


@pytest.mark.slow
def test_the_partial_baseline_carries_over_rewards_and_no_choices():
    """The first arm always pays best, and the expert always ends by choosing the second."""
    arms, tasks = [0, 1, 2, 1, 1, 1] * 5 + [1], [*np.repeat(range(5), 6), 5]
    rewards = np.tile([4.0, 0.0, 0.0, NAN, NAN, NAN], 5) + np.random.default_rng(0).normal(size=30)
    log = its.Demonstrations(arms, [*rewards, NAN], tasks=tasks, expert=its.Expert(beta=9, lam=9))
    world = its.Replay(its.Bandit.independent(3), [[4.0, 0.0, 0.0]] * 6, log, horizon=1)
    partial, uninformed = (
        its.simulate(world, method=method, num_runs=1200, record=["arm"])["arm"].sel(step=1)
        for method in ("partial", "uninformed")
    )
    assert partial["task"].values[:7].tolist() == [0, 1, 2, 3, 4, 5, 0]
    # The last task has no reward of its own.
    assert_shares(uninformed.values[5::6], np.full(3, 1 / 3))
    assert (partial.values[5::6] == 0).mean() > 0.85


@pytest.mark.slow
def test_regret_is_that_of_conjugate_thompson_sampling_in_numpy():
    count, rng, variance = 2000, np.random.default_rng(0), ARMS.noise_sd**2
    result = its.simulate(replay(), method="uninformed", num_runs=2 * count)
    for episode, found in result["regret"].sel(step=30).groupby("episode"):
        truth, rows, regret = THETAS[episode], np.arange(count), np.zeros(count)
        precision = np.tile(np.linalg.inv(ARMS.prior_cov), (count, 1, 1))
        pull = precision @ ARMS.prior_mean
        for _ in range(30):
            covariance = np.linalg.inv(precision)
            noise = np.linalg.cholesky(covariance) @ rng.normal(size=(count, 3, 1))
            arm = (covariance @ pull[..., None] + noise)[..., 0].argmax(1)
            precision[rows, arm, arm] += 1 / variance
            pull[rows, arm] += rng.normal(truth[arm], ARMS.noise_sd) / variance
            regret += truth.max() - truth[arm]
        error = math.sqrt((found.var() + regret.var()) / count)
        assert abs(found.mean() - regret.mean()) < cases.MAX_Z * error


@pytest.mark.slow
def test_a_baseline_infers_the_priors_mean():
    bandit = its.Bandit.independent(3, prior_mean=dist.Normal(0.0, 2.0), noise_sd=1.5)
    inferred, integrated = (
        its.simulate(replay(x), method="partial", num_runs=2000)["regret"].sel(step=30)
        for x in (bandit, bandit.replace(prior_mean=0.0, prior_cov=4 + np.eye(3)))
    )
    gaps = inferred - integrated
    assert abs(gaps.mean()) < cases.MAX_Z * gaps.std() / math.sqrt(len(gaps))


@pytest.mark.slow
def test_stored_runs_serve_only_the_same_replay(tmp_path):
    def played(world):
        calls = []
        result = its.sweep(
            world,
            methods=["partial"],
            num_runs=4,
            out=tmp_path,
            progress=lambda done, total: calls.append(total - done),
        )
        return result, calls[0]

    first, count = played(replay())
    assert count == 4
    assert first["episode"].values.tolist() == [0, 1, 0, 1]
    alone = its.simulate(replay(), method="partial", num_runs=4)
    np.testing.assert_array_equal(first["regret"][0], alone["regret"])
    again, count = played(pickle.loads(pickle.dumps(replay())))
    assert count == 0
    xr.testing.assert_identical(again, first)
    others = [
        replay(thetas=THETAS + 1),
        replay(ARMS.replace(noise_sd=1.0)),
        replay(ARMS.replace(prior_cov=1.0)),
        replay(logs=LOGS[::-1]),
        replay(logs=[LOGS[0], [([2], [NAN]), LOGS[1][1]]]),
    ]
    assert [played(world)[1] for world in others] == [4] * len(others)
    with pytest.raises(its.InputError, match="do not pair"):
        its.regret_table({"a": first, "b": played(others[0])[0]}, baseline="a")


def test_arms_and_experts_are_matched_by_name():
    bandit, truth = its.Bandit.independent(["a", "b"]), pd.DataFrame({"b": [1, 2], "a": [0, -1]})
    ana, ben = (its.Demonstrations(["a"], name=name) for name in ("ana", "ben"))
    for thetas in (truth, [row for _, row in truth.iterrows()]):
        world = its.Replay(bandit, thetas, [[ana, ben], [ben, ana]])
        assert world.thetas.tolist() == [[0, 1], [-1, 2]]
        assert world.demos == ((ana, ben), (ana, ben))


def test_a_truth_in_the_wrong_units_warns():
    with pytest.warns(its.InferenceWarning, match="contradict the prior"):
        replay(thetas=THETAS + 100)
    with pytest.warns(its.InferenceWarning, match="look like click rates"):
        replay(ARMS.replace(reward="bernoulli"), [[0.02, 0.05, 0.1]], [[([0], [1])]])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: replay(its.Bandit.contextual(3)), "a contextual bandit needs features="),
        (lambda: replay(ARMS.replace(noise_sd=dist.HalfNormal())), "noise_sd must be a number"),
        (lambda: replay(thetas=THETAS[0]), "a row of 3 for each episode"),
        (lambda: replay(logs=LOGS[:1]), r"each row of thetas \(2\)"),
        (lambda: replay(logs=[LOGS[0], [([3], [0])]]), "episode 1: .*unknown arm 3"),
        (lambda: replay(logs=[LOGS[0], []]), "episode 1: there is no log"),
        (lambda: replay(logs=[LOGS[0], LOGS[1][:1]]), "episode 1 has 1 logs"),
        (
            lambda: its.Replay(ARMS, THETAS, [demos()[0], demos(expert=its.Expert())[1]]),
            "episodes 0 and 1 differ",
        ),
        (
            lambda: its.Replay(its.Bandit.contextual(3), THETAS[:1], [its.Demonstrations([])]),
            "no decision to face",
        ),
        (lambda: its.simulate(replay(), num_runs=3), "multiple of the replay's 2 episodes"),
        (lambda: its.sweep(replay(), num_runs=3), "multiple of the replay's 2 episodes"),
        (lambda: its.sweep(replay(), over={"beta": [1]}), "cannot sweep 'beta'"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(its.InputError, match=message):
        make()


@pytest.mark.slow
def test_a_learner_faces_the_offers_and_contexts_that_the_experts_did():
    """Before its first pull it knows only the choices, which the reference weighs by hand."""
    rng, theta = np.random.default_rng(0), np.array([1.0, -0.5])
    features, chosen = rng.normal(size=(3, 3, 2)), np.array([0, 2, 1])
    offered = np.array([[1, 1, 0], [1, 0, 1], [1, 1, 1]], bool)
    expert = its.Expert(beta=2.0, lam=math.inf)
    log = its.Demonstrations(chosen, features=features, available=offered, expert=expert)
    world = its.Replay(its.Bandit.contextual(2), [theta], [log], horizon=1)
    regret = its.simulate(world, method="exact", num_runs=3000).regret.values.ravel()

    values = np.where(
        offered, np.einsum("nkd,sd->snk", features, rng.normal(size=(200_000, 2))), -np.inf
    )
    weights = np.exp(log_softmax(2 * values, 2)[:, np.arange(3), chosen].sum(1))
    true = np.where(offered, features @ theta, -np.inf)
    gaps = (true.max(1) - true[np.arange(3), values.argmax(2)]).mean(1)
    error = regret.std() / math.sqrt(len(regret))
    assert abs(regret.mean() - np.average(gaps, weights=weights)) < cases.MAX_Z * error


@pytest.mark.slow
def test_an_arm_that_the_experts_were_never_offered_is_never_played():
    log = its.Demonstrations([0, 2], available=[[1, 0, 1]] * 2, expert=EXPERT)
    world = its.Replay(ARMS, THETAS[:1], [log], horizon=30)
    result = its.simulate(world, method="partial", num_runs=20, record=["arm"])
    assert set(result.arm.values.ravel()) == {0, 2}
    np.testing.assert_array_equal(result.regret, (result.arm == 0).cumsum("step"))
