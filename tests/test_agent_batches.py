"""What makes many decisions quick changes none of their answers."""

import itertools
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest

import ppl_its as its
from ppl_its.agent.book import DECISION_COLUMNS, Book, objects
from ppl_its.inference.pool import Pool
from ppl_its.inference.values import Values
from ppl_its.policies.batches import thompson_chances, thompson_scores
from ppl_its.runtime import cores

from cases import MAX_Z


@pytest.mark.parametrize("top", [1, 2])
def test_chances_on_each_arms_own_coefficients_are_those_of_a_plain_count(top):
    rng, arms = np.random.default_rng(0), [*"abcd"]
    table = pd.DataFrame({f"price_{arm}": rng.normal(size=700) for arm in arms})
    table = table.assign(age=rng.normal(size=700), town=rng.choice([*"xyz"], 700))
    table = table.assign(arm=rng.choice(arms, 700), reward=rng.normal(size=700))
    log = its.read_log(table, features="price", context=["age", "town"])
    bandit, sparse = log.bandit(), log.encoding.encode(table).sparse
    theta, weights = rng.normal(size=(90, bandit.dim)), rng.dirichlet(np.ones(90))
    offered = rng.random((700, 4)).argsort(1) < rng.integers(2, 5, (700, 1))

    # Each value is put together from the coefficients' names.
    named = pd.DataFrame(theta, columns=bandit.feature_names)
    towns = pd.get_dummies(table.town, prefix="town", prefix_sep="=").astype(float)
    context = pd.concat([table.age, towns], axis=1).transform(lambda x: x - x.mean())
    prices = table.filter(like="price") - table.filter(like="price").to_numpy().mean()
    values = np.zeros((700, 90, 4))
    for k, arm in enumerate(arms):
        own = named.reindex(columns=[f"{x}[{arm}]" for x in context], fill_value=0.0)
        values[..., k] = context.to_numpy() @ own.to_numpy().T + named[f"constant[{arm}]"].values
        values[..., k] += np.outer(prices[f"price_{arm}"], named.price)
    ranks = np.where(offered[:, None], -values, np.inf).argsort(2).argsort(2)

    draws = Values(its.evidence(bandit), {"theta": theta})
    for features in (sparse, sparse.dense()):
        found = thompson_chances(draws, weights, features, offered, top)
        np.testing.assert_allclose(found, weights @ (ranks < top), atol=1e-6)
        scores = thompson_scores(draws, features[:90])
        np.testing.assert_allclose(scores, values[range(90), range(90)], atol=1e-12)


def test_arms_that_are_taken_without_the_rules_program_are_its_own(monkeypatch):
    def played():
        agent = its.Agent(its.Bandit.independent(3), seed=0)
        return [agent.select(available=[0, 2]) for _ in range(40)] + agent.decide(300).arm.tolist()

    quickly = played()
    monkeypatch.setattr("ppl_its.agent.programs._certain_choice", lambda *_: None)
    assert played() == quickly
    assert set(quickly) == {0, 1, 2}


def noisy(key, outlook):
    return outlook.average(outlook.values) + jax.random.normal(key, outlook.offered.shape)


@pytest.mark.parametrize(("policy", "k"), [(noisy, 1), (its.TopTwo(floor=0.1), 1), ("top_two", 2)])
@pytest.mark.slow
def test_any_rule_plays_a_batch_at_its_propensities(policy, k):
    agent = its.Agent(its.Bandit.independent(3), policy=policy, seed=0)
    agent.update([0, 0, 1, 2], [1.0, 0.6, 0.2, -0.5])
    chances = agent.probabilities(k=k)
    made = agent.decide(4000, k=k)
    np.testing.assert_allclose(made.propensity, chances[made.arm])
    shares = np.bincount(made.arm, minlength=3) / 4000
    assert (np.abs(shares - chances) <= MAX_Z * np.sqrt(chances * (1 - chances) / 4000)).all()


def test_a_pool_that_wears_steadily_is_kept_up_without_a_burst():
    rng, pool, work = np.random.default_rng(0), Pool.empty(256, 1, np), []
    density = np.zeros(256)
    for _ in range(400):
        density = density + 0.12 * rng.normal(size=256)
        fresh = pool.upkeep()
        work.append(0)
        while fresh:
            pool = pool.refreshed(np.zeros((fresh, 1)), fresh, lambda _, x=density: ({}, x))[0]
            work[-1], fresh = work[-1] + fresh, pool.shortfall()
        assert pool.weights.sum() >= 128
    assert work[0] == 256
    assert 1 < max(work[1:]) <= 8


def test_a_pool_is_the_same_on_any_number_of_cores(monkeypatch):
    found = []
    for count in (1, 3):
        monkeypatch.setattr(cores, "num_cores", lambda count=count: count)
        agent = its.Agent(its.Bandit.independent(3), seed=0)
        found.append(agent.decide(50).iloc[:, 1:])
        assert (
            len(np.unique(agent._decider._place.chain.pool.z, axis=0))
            == agent.health["draws"]
            == 1000
        )
    pd.testing.assert_frame_equal(*found)


def test_a_book_that_moves_its_rows_keeps_them_and_gives_new_ones_their_defaults():
    book, first, end = Book(DECISION_COLUMNS), 0, 0
    for count in itertools.islice(itertools.cycle([1, 700, 30, 2, 250]), 60):
        numbers, end = np.arange(end, end + count), end + count
        new = book.append(
            count, {"id": objects(map(str, numbers)), "features": np.outer(numbers, [1, 2])}
        )
        assert np.isnan(book["reward"][new]).all()
        book["reward"][new] = numbers
        book.drop(excess := max(len(book) - 1000, 0))
        kept = np.arange(first := first + excess, end)
        assert (book["reward"] == kept).all()
        assert (book["features"] == np.outer(kept, [1, 2])).all()
        assert book.find([first - 1, first, str(end - 1)]).tolist() == [-1, 0, len(kept) - 1]


def test_a_service_does_not_wait_for_libraries_that_it_will_not_use():
    code = "import sys, ppl_its as its; its.Agent, its.fit, its.read_log; print(*sys.modules)"
    found = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert not {"xarray", "scipy.optimize", "chardet", "matplotlib"} & set(found.stdout.split())
