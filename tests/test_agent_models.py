"""Every call of an agent, on each kind of target, against a posterior worked out in NumPy."""

import math
import pickle

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy.special import log_softmax

import ppl_its as its

import cases
import parts
import shapes

ARMS = ["a", "b", "c"]
EXPERT = its.Expert(beta=2.0, lam=3.0)
LOG = pd.DataFrame(
    {"arm": [*ARMS, "a"], "cost": [0.9, 0.1, -0.2, -0.6], "n": [2, 1, 2, 1], "expert": "ana"}
)
OWN_MEANS = np.array([0.8, 0.0, -0.3])
HALF_LIFE = 8


def whole(bandit, demos, history):
    theta = numpyro.sample("theta", dist.Normal(OWN_MEANS, 0.5).to_event(1))
    its.likelihood(theta, bandit, demos, history, prior_scale=1.0)


def through_three_points(theta, options):
    """The parabola that has the heights θ at −1, 0 and 1."""
    x = options[..., 0]
    return theta[0] * x * (x - 1) / 2 + theta[1] * (1 - x**2) + theta[2] * x * (x + 1) / 2


class Case:
    """An agent of costs with a half-life, from counted rows; and the truth about what it knows."""

    def __init__(self, route):
        codes = {"sums": {}, "value": {"value": through_three_points}, "whole": {"model": whole}}
        self.code = codes[route]
        options = {"half_life": HALF_LIFE, "seed": 0}
        if route == "whole":
            self.prior, self.noise = (OWN_MEANS, 0.5), np.ones(3)
            log = its.read_log(LOG, cost_column="cost", count_column="n", sd_column="")
            self.agent = its.Agent.from_log(
                log, expert=EXPERT, noise_sd=1.0, model=whole, **options
            )
        else:
            self.prior, self.noise = (0.0, 1.0), np.array([1.0, 2.0, 0.5])
            actions = np.eye(3) if route == "sums" else [[-1.0], [0.0], [1.0]]
            kind = {"costs": True, "noise_ratios": self.noise} | self.code
            bandit = its.Bandit(actions, names=ARMS, dim=3, **kind)
            demos = its.Demonstrations(LOG.arm, LOG.cost, counts=LOG.n, expert=EXPERT, name="ana")
            self.agent = its.Agent(bandit, demos, **options)

    def reference(self, pulls):
        """By importance sampling from the prior. `pulls` are the agent's own arms and costs."""
        rng = np.random.default_rng(0)
        theta = rng.normal(*self.prior, size=(400_000, 3))
        belief = theta + rng.normal(size=theta.shape) / 3
        logged = LOG.arm.map(ARMS.index).to_numpy()
        residuals = (LOG.cost.values - theta[:, logged]) / self.noise[logged]
        of_the_log = log_softmax(-2 * belief, 1)[:, logged] - residuals**2 / 2
        log_weights = 0.5 ** (len(pulls) / HALF_LIFE) * of_the_log @ LOG.n.values
        for age, (arm, cost) in enumerate(reversed(pulls)):
            at = ARMS.index(arm)
            squares = ((cost - theta[:, at]) / self.noise[at]) ** 2
            log_weights -= 0.5 ** (age / HALF_LIFE) * squares / 2
        return cases.weighted_reference(theta, log_weights, -np.eye(3))


def assert_summary(agent, reference, count=4000):
    """A carried chain's draws are worth at least a third as many independent ones."""
    table = agent.summary(num_draws=count)
    error = math.sqrt(3 / count + 1 / reference["effective_draws"])
    assert (np.abs(table["mean"] - reference["mean"]) < cases.MAX_Z * error * reference["sd"]).all()
    np.testing.assert_allclose(table["sd"], reference["sd"], rtol=cases.MAX_Z * error)
    assert_chances(table["prob_best"], reference, count / 3)


def assert_chances(found, reference, count):
    expected = reference["prob_best"]
    variance = (expected * (1 - expected) + 1 / count) * (
        1 / count + 1 / reference["effective_draws"]
    )
    assert (np.abs(found - expected) < cases.MAX_Z * np.sqrt(variance)).all()


@pytest.mark.parametrize("route", ["sums", "value", "whole"])
@pytest.mark.slow
def test_every_call_follows_the_posterior_on_every_route(route, tmp_path):
    case = Case(route)
    agent = case.agent
    pulls = [("b", -0.5), ("a", 0.2), ("b", -1.0)]
    agent.update(*zip(*pulls, strict=True))
    made = agent.decide(2)
    agent.observe(made.decision_id, [0.3, 2.0], arm=["c", "a"])
    agent.observe(made.decision_id[1], -0.4, replace=True)
    reference = case.reference([*pulls, ("c", 0.3), ("a", -0.4)])

    assert_summary(agent, reference)
    assert_chances(agent.probabilities(), reference, 100)
    picks = pd.Series([agent.select() for _ in range(900)])
    assert_chances(picks.value_counts(normalize=True).reindex(ARMS, fill_value=0), reference, 300)
    assert agent.experts()[["decisions", "beta"]].to_numpy().tolist() == [[6, 2]]
    cases.assert_matches(agent.posterior().theta, -np.eye(3), reference)

    agent.save(tmp_path / "agent")
    loaded = its.Agent.load(tmp_path / "agent", resume=True, **case.code)
    assert [loaded.select() for _ in range(30)] == [agent.select() for _ in range(30)]
    for role, function in case.code.items():
        with pytest.raises(its.InputError, match=rf"own {role}, .*{function.__name__}.*{role}=\."):
            its.Agent.load(tmp_path / "agent")

    twin = pickle.loads(pickle.dumps(agent))
    twin.update("a", -3.0)
    later = [*pulls, ("c", 0.3), ("a", -0.4), ("a", -3.0)]
    assert_summary(its.Agent.merge([agent, twin], seed=0), case.reference(later))


def test_a_whole_model_that_reads_its_data_by_itself_is_refused():
    def closed():
        theta = numpyro.sample("theta", dist.Normal(np.zeros(3), 1).to_event(1))
        numpyro.sample("y", dist.Normal(theta, 1).to_event(1), obs=np.ones(3))

    with pytest.raises(its.InputError, match=r"its\.likelihood"):
        its.Agent(its.Bandit.independent(3), model=closed)


def test_an_agent_of_many_tasks_is_refused_with_the_way_out():
    log = its.read_log(shapes.stores(), task_column="store")
    with pytest.raises(its.InputError, match="task="):
        its.Agent(log.bandit(), log.demos())
    with pytest.raises(its.InputError, match="task="):
        its.Agent(its.Bandit.independent(shapes.FRUIT)).add_demos(log.demos())


@pytest.mark.slow
def test_a_part_serves_the_record_and_the_agent_of_a_new_task_after_loading(tmp_path):
    log = its.read_log(shapes.stores(), task_column="store")
    expert = its.Expert(choice=parts.careless)
    known = {"noise_sd": 1.0, "prior_mean": 10.0, "prior_sd": 1.0}
    its.Agent.from_log(log, task="new", expert=expert, seed=0, **known).save(tmp_path / "agent")
    with pytest.raises(its.InputError, match="your own choice for 'ann'"):
        its.Agent.load(tmp_path / "agent")
    agent = its.Agent.load(tmp_path / "agent", choice=parts.careless, seed=0)
    picks = {"expert": ["ann"] * 4 + ["bob"] * 4, "arm": ["kiwi"] * 4 + ["fig"] * 4}
    agent.add_demos(pd.DataFrame(picks).assign(reward=np.nan))
    assert [x.expert.choice for x in agent.problem.demos] == [parts.careless] * 2
    chances = agent.summary(num_draws=4000)["prob_best"]
    assert chances["kiwi"] - chances["fig"] > cases.MAX_Z * math.sqrt(3 / 4000)


def test_an_agent_of_a_task_takes_only_its_own_rows_and_each_id_once(tmp_path):
    def rows(ids, arms, **columns):
        table = {"id": ids, "arm": list(arms), "person": "ana", "reward": np.sin(ids)}
        return pd.DataFrame(table | columns)

    def decisions(agent):
        return sum(map(len, agent.problem.demos))

    first = rows([1, 2, 3], "abc", block="Leeds")
    log = its.read_log(first, expert_column="person", task_column=["person", "block"])
    known = {"expert": EXPERT, "noise_sd": 1.0, "prior_sd": 1.0, "prior_mean": 0.0}
    its.Agent.from_log(log, **known).save(tmp_path / "agent")
    agent, other = (its.Agent.load(tmp_path / "agent") for _ in range(2))
    with pytest.warns(its.InferenceWarning, match="2 rows of tasks other than 'ana/Leeds'"):
        agent.add_demos(rows([4, 5, 6], "aab", block=["York", "Leeds", "York"]))
    assert decisions(agent) == 4
    with pytest.warns(its.InferenceWarning, match="2 rows with ids"):
        agent.add_demos(rows([3, 5, 7], "cab"))
    assert (decisions(agent), "5 rewards" in repr(agent)) == (5, True)
    other.add_demos(rows([7, 8], "bb"))
    for pair in ([agent, other], [other, agent]):
        merged = its.Agent.merge(pair)
        assert (decisions(merged), "6 rewards" in repr(merged)) == (6, True)
    agent.add_demos(rows([1, 2], "ac"))  # This table numbers its rows anew.
    assert decisions(agent) == 7
