"""`evaluate` on logs that would mislead it: seen before, unsettled, or with gaps."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import ppl_its as its
from ppl_its.evaluation.overlap import about_overlap
from ppl_its.evaluation.seen import has_seen
from ppl_its.evaluation.target_policy import target_of
from ppl_its.evaluation.usable_rows import usable_rows

from cases import MAX_Z
from segmented import draw_table, fitted, read

LOGS = Path(__file__).parent / "fixtures" / "logs"
DRAWS = {
    "numbers": lambda rng, n: rng.normal(size=n),
    "rounded": lambda rng, n: rng.normal(size=n).round(1),
    "clicks": lambda rng, n: 1.0 * (rng.random(n) < 0.2),
}


def pulls(rng, kind, count=600):
    return pd.DataFrame({"arm": rng.choice([*"abc"], count), "reward": DRAWS[kind](rng, count)})


@pytest.mark.parametrize("kind", DRAWS)
def test_a_log_is_known_in_any_order_and_with_rows_dropped(kind):
    learned = pulls(np.random.default_rng(0), kind)
    shuffled = learned.sample(frac=1, random_state=0)
    for judged in (learned[::-1], learned[1:], learned[:100], shuffled[5:]):
        assert has_seen(learned, judged) and has_seen(judged, learned)


def test_logs_that_share_some_of_their_numbers_are_known():
    table = pulls(np.random.default_rng(0), "numbers")
    assert has_seen(table[:400], table[300:])


@pytest.mark.parametrize("kind", DRAWS)
def test_separate_logs_are_seldom_taken_for_one(kind):
    rng, runs = np.random.default_rng(1), 90
    sizes = np.resize([600, 560, 100], runs)
    alarms = sum(has_seen(pulls(rng, kind), pulls(rng, kind, size)) for size in sizes)
    assert alarms < 0.02 * runs + 3 * np.sqrt(0.02 * runs)


@pytest.mark.slow
def test_a_posterior_knows_its_log_of_contexts_reversed_and_cut():
    table = draw_table(0)
    table["reward"] = 2.0 * (table.reward > 0)
    policy, log = fitted(read(table)), read(table[:2:-1])
    with pytest.warns(its.InferenceWarning, match="has learned from this log"):
        its.evaluate(log, policy, posterior=fitted(log))


@pytest.mark.slow
def test_an_agent_knows_its_journal_but_not_rewards_that_it_never_observed(tmp_path):
    agent = its.Agent(its.Bandit.independent([*"abc"], noise_sd=0.4), sampler="bootstrap", seed=0)
    made = agent.decide(600)
    clicks = DRAWS["clicks"](np.random.default_rng(0), 600)
    its.evaluate(agent.journal().assign(reward=clicks), agent, num_draws=2000)
    agent.observe(made.decision_id, clicks)
    agent.journal().sample(400, random_state=0).to_csv(tmp_path / "journal.csv")
    with pytest.warns(its.InferenceWarning, match="has learned from this log"):
        its.evaluate(tmp_path / "journal.csv", agent, num_draws=2000)
    # Once it has learned between two batches, its journal is an adaptive one.
    assert not len(usable_rows(its.read_log(agent.journal())).adaptive)
    agent.observe(agent.decide(600).decision_id, clicks)
    assert len(usable_rows(its.read_log(agent.journal())).adaptive) == 1200


def test_an_agent_knows_a_log_that_it_was_told_by_update():
    table = pulls(np.random.default_rng(0), "numbers")
    agent = its.Agent(its.Bandit.independent([*"abc"]), sampler="bootstrap", seed=0)
    log = its.read_log(table[::-1])
    assert not target_of(log, agent).doubts
    agent.update(table.arm, table.reward)
    assert "has learned from this log" in target_of(log, agent).doubts[0]


def ignored(table=None, **options):
    table = pd.read_csv(LOGS / "propensity_ignored.csv") if table is None else table
    return its.read_log(table, arm_column="item_id", **options)


def test_a_column_of_propensities_is_used_where_it_fits_the_choices():
    table, log = pd.read_csv(LOGS / "propensity_ignored.csv"), ignored()
    post = its.fit(
        log.bandit(prior_mean=0.0, prior_sd=2.0),
        log.demos(its.Expert(beta=0, lam=0)),
        sampler="bootstrap",
    )
    found = its.evaluate(log, 10, posterior=post)
    expected = np.average(table.click, weights=table.item_id.eq(10) / table.propensity_score)
    assert found.value["snips"] == pytest.approx(expected)
    assert found.low["dr"] < 0.3 < found.high["dr"] < 0.39
    assert "read from 'propensity_score'" in " ".join(found.attrs["notes"])


def test_a_column_that_may_hold_propensities_is_never_passed_over_in_silence():
    table = pd.read_csv(LOGS / "propensity_ignored.csv")
    scores = np.random.default_rng(0).uniform(size=len(table))
    for cells in (scores, "90%"):
        other = table.assign(propensity_score=cells)
        with pytest.raises(its.InputError, match=r"'propensity_score'.*`propensity_column`"):
            usable_rows(ignored(other))
        assert not usable_rows(ignored(other, propensity_column="")).doubts
    renamed = table.rename(columns={"propensity_score": "mu"}).assign(margin=scores)
    (doubt,) = usable_rows(ignored(renamed)).doubts
    assert doubt.startswith("The column 'mu' is not used")


def journal(count=4000):
    """Two arms that each sell at a rate of 0.1, with every outcome in."""
    rng = np.random.default_rng(0)
    columns = {"arm": rng.choice([*"ab"], count), "reward": 1.0 * (rng.random(count) < 0.1)}
    times = pd.Timestamp("2025-01-01", tz="UTC") + pd.to_timedelta(np.arange(count) // 100, "h")
    return pd.DataFrame(columns | {"propensity": 0.5, "by_policy": True, "time": times})


def pending_from(table, row):
    return table.assign(reward=table.reward.mask(table.reward.eq(0) & (table.index >= row)))


@pytest.mark.parametrize("first", ["sales", "zeros", "revenue", "sorted"])
def test_a_journal_with_only_the_early_outcomes_is_refused(first):
    table = pending_from(journal(), 0).drop(columns="time")
    table = {
        "sales": table,
        "zeros": journal().replace({"reward": {1: np.nan}}),
        "revenue": table.assign(reward=table.reward * np.linspace(5, 50, len(table))),
        "sorted": table.sort_values("reward"),
    }[first]
    with pytest.raises(its.InputError, match=r"still wait for their reward.*agent\.expire"):
        usable_rows(its.read_log(table))


@pytest.mark.parametrize("order", ["as made", "reversed", "shuffled with times"])
def test_only_the_settled_part_of_a_journal_counts(order):
    table = pending_from(journal(), 1000)
    table = {
        "as made": table.drop(columns="time"),
        "reversed": table.drop(columns="time")[::-1],
        "shuffled with times": table.sample(frac=1, random_state=0),
    }[order]
    found = usable_rows(its.read_log(table))
    assert sorted(table.index[found.rows]) == list(range(1000))
    assert found.log.history().rewards[found.rows].mean() == table.reward.loc[range(1000)].mean()


def test_clicks_that_are_late_whatever_they_are_count_once_the_user_has_said_so():
    """The journal looks the same where some customers refuse at once and the others stay silent."""
    table = journal().rename(columns={"time": "decision_time"})
    late = np.random.default_rng(1).random(len(table)) < 0.3
    with pytest.raises(its.InputError, match="drop the rows without a reward"):
        usable_rows(its.read_log(table.assign(reward=table.reward.mask(late))))
    assert len(usable_rows(its.read_log(table[~late])).rows) == (~late).sum()


def test_numbers_that_may_all_be_sales_are_used_with_a_warning():
    table = journal(300).assign(reward=np.random.default_rng(0).normal(size=300))
    table.loc[::3, "reward"] = np.nan
    found = [usable_rows(its.read_log(table.assign(reward=table.reward + x))) for x in (0, 50)]
    assert [(len(x.rows), len(x.doubts)) for x in found] == [(200, 0), (200, 1)]


def test_the_model_too_is_kept_from_the_early_outcomes():
    log = its.read_log(pending_from(journal(), 1000))
    misled = its.fit(log.bandit(prior_mean=0.0, prior_sd=2.0), log.demos(), sampler="bootstrap")
    found = its.evaluate(log, "a", posterior=misled, sampler="bootstrap")
    assert ((found.value - 0.1).abs() < MAX_Z * np.sqrt(0.1 / 500)).all()


def test_overruled_rows_and_those_of_a_list_are_left_out_with_a_note():
    table = journal(100).assign(position=np.nan)
    table.loc[:9, "propensity"], table.loc[90:, "position"] = np.nan, [1, 2] * 5
    found = usable_rows(its.read_log(table))
    assert found.rows.tolist() == list(range(10, 90))
    assert [note[:26] for note in found.notes] == ["10 decisions of the policy"] * 2
    with pytest.raises(its.InputError, match="from a list of several arms"):
        usable_rows(its.read_log(table.assign(position=1)))


AVOIDED = {
    "'kind'": lambda t: t.kind == "rare",
    "'x'": lambda t: t.x > 1.75,
    "'y'": lambda t: t.y.abs() < 0.05,
    "'x', 'y' together": lambda t: t.x + t.y > 2.5,
    "'kind', 'shop' together": lambda t: (t.kind == "some") & (t.shop == "north"),
}


def overlap_doubts(seed, chance_of_a):
    """Of always playing a, where the expert model takes the log's overlap for perfect."""
    rng, count = np.random.default_rng(seed), 2000
    table = pd.DataFrame(rng.normal(size=(count, 3)), columns=["x", "y", "reward"])
    table["kind"] = rng.choice(["rare", "some", "most"], count, p=[0.04, 0.16, 0.8])
    table["shop"] = rng.choice(["north", "south"], count, p=[0.25, 0.75])
    table["arm"] = np.where(rng.random(count) < chance_of_a(table), "a", "b")
    log = its.read_log(table, context="x,y,kind,shop")
    return about_overlap(log, np.arange(count), np.tile([1.0, 0], (count, 1)), np.ones(count))


@pytest.mark.parametrize("where", AVOIDED)
def test_contexts_where_the_experts_never_took_the_arm_are_named(where):
    (doubt,) = overlap_doubts(0, lambda table: 0.7 * ~AVOIDED[where](table))
    assert f"are 'a' at values of {where.split()[0]}" in doubt


def test_experts_who_take_every_arm_everywhere_seldom_raise_that_alarm():
    runs = 40
    alarms = sum(bool(overlap_doubts(seed, lambda t: expit(0.5 * t.x))) for seed in range(runs))
    assert alarms < 0.05 * runs + 3 * np.sqrt(0.05 * runs)


def test_overlapping_calls_in_threads_leave_the_warning_filters_alone():
    # Early rewards make `evaluate` fit the given model again.
    log = its.read_log(pending_from(journal(), 1000))
    misled = its.fit(log.bandit(prior_mean=0.0, prior_sd=2.0), log.demos(), sampler="bootstrap")
    both_inside = threading.Barrier(2, timeout=120)

    def filters():
        return [x for x in warnings.filters if x[2] is its.InferenceWarning]

    def run(_):
        during, first = [], threading.Lock()

        def progress(done, total):
            with first:  # Each chain's thread calls this, and only one of a call's may wait.
                if not during:
                    both_inside.wait()
                    during.append(filters())

        its.evaluate(log, "a", posterior=misled, progress=progress, sampler="bootstrap")
        return during[0]

    before = filters()
    with ThreadPoolExecutor(2) as pool:
        assert [*pool.map(run, range(2)), filters()] == [before] * 3
