import io
import math
from dataclasses import replace

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy.special import log_softmax
from scipy.stats import norm

import ppl_its as its
from ppl_its.laboratory.datasets import Template
from ppl_its.laboratory.quantities import Quantities
from ppl_its.laboratory.ranks import band, count_below, rank_of_first
from ppl_its.problem import Problem

from cases import MAX_Z
from faulty import (
    BANDIT,
    COSTLY,
    DEMOS,
    FromThePrior,
    GivesUp,
    IgnoresChoices,
    Tempered,
    TooNarrow,
    careless,
    stores,
)


def contextual(expert, **options):
    """Two experts with changing options and missing rewards, and a history."""
    rng = np.random.default_rng(0)
    features, available = rng.standard_normal((6, 3, 2)), np.ones((6, 3), bool)
    available[::2, 2] = False
    log = its.Demonstrations(
        [0] * 6, [0, 1, np.nan, 0, np.nan, 1], expert=expert, features=features, available=available
    )
    other = replace(log, expert=its.Expert(beta=1.0, lam=math.inf), available=None)
    history = its.History([0, 1], [1, 0], features=rng.standard_normal((2, 2)))
    return its.Bandit.contextual(2, prior_cov=[2.0, 0.5], **options), [log, other], history


@pytest.mark.parametrize(
    ("sampler", "problem"),
    [
        ("nuts", contextual(DEMOS.expert)),
        ("exact", (BANDIT, DEMOS)),
        ("exact", COSTLY),
        ("nuts", (its.Bandit.independent(list("abc")), replace(DEMOS, expert=its.Expert()))),
        (
            "nuts",
            (
                BANDIT.replace(reward="bernoulli", prior_mean=-1.0),
                replace(DEMOS, rewards=[0] * 6, available=[[1, 1, 0]] * 3 + [[1, 1, 1]] * 3),
                its.History(list("abc") * 10, [0] * 30),
            ),
        ),
    ],
    ids=["nuts-contexts", "exact", "exact-costs", "nuts-inferred", "nuts-clicks"],
)
@pytest.mark.slow
def test_correct_samplers_pass_over_1000_data_sets(sampler, problem):
    result = its.calibrate(*problem, sampler=sampler, num_draws=49)
    assert result.passed, result.verdict
    assert len(result.ranks) == 1000
    assert (abs(result.table.coverage - 0.9) < MAX_Z * (0.9 * 0.1 / 1000) ** 0.5).all()


@pytest.mark.parametrize("gives_belief", [True, False])
@pytest.mark.slow
def test_a_sampler_that_ignores_the_choices_fails_on_the_log_likelihood(gives_belief):
    demos = replace(DEMOS, rewards=None)
    sampler = IgnoresChoices(gives_belief=gives_belief)
    result = its.calibrate(BANDIT, demos, sampler=sampler, num_datasets=300, thin=1)
    # It returns the prior, under which θ's own ranks are uniform.
    assert list(result.table.passed) == ["log p" not in name for name in result.table.index]
    assert result.table.miss["log p(choices | theta)"] == "too low"
    assert ("log p(choices | belief)" in result.table.index) == gives_belief
    assert "failed calibration on 300 data sets" in result.verdict


@pytest.mark.slow
def test_a_spread_that_is_a_fifth_too_small_fails():
    result = its.calibrate(BANDIT, DEMOS, sampler=TooNarrow(), thin=1)
    assert not result.passed
    assert list(result.table.miss[:2]) == ["too narrow"] * 2
    # A Gaussian's 90% interval, shrunk by a fifth, covers 81%.
    assert (abs(result.table.coverage[:2] - 0.81) < MAX_Z * (0.81 * 0.19 / 1000) ** 0.5).all()
    figure = its.plot_calibration(result)
    figure.savefig(io.BytesIO())
    assert [axes.get_title() for axes in figure.axes] == list(result.table.index)
    drawn = [abs(axes.lines[-1].get_ydata()).max() for axes in figure.axes]
    assert drawn == pytest.approx(list(result.table.max_deviation))


@pytest.mark.slow
@pytest.mark.parametrize("power", [1.0, 1.25])
def test_the_manuals_example_catches_a_density_raised_to_a_power(power):
    expert = its.Expert(beta=2, lam=3)
    demos = its.Demonstrations([0, 0, 1, 0], [1.2, 0.4, 0.1, 0.9], expert=expert)
    sizes = {"num_datasets": 1000, "num_draws": 49, "thin": 1}
    result = its.calibrate(its.Bandit.independent(3), demos, sampler=Tempered(power), **sizes)
    assert result.passed == (power == 1), result.verdict


@pytest.mark.slow
def test_thinning_follows_the_autocorrelation(compilations):
    options = {"sampler": IgnoresChoices(memory=0.7), "num_datasets": 203}
    result = its.calibrate(BANDIT, careless(DEMOS), **options)
    assert result.passed, result.verdict
    assert len(result.ranks) == 203
    assert 0.02 < 0.7**result.thin < 0.15
    compilations.clear()
    again = its.calibrate(BANDIT, careless(DEMOS), thin=result.thin, **options)
    pd.testing.assert_frame_equal(again.ranks, result.ranks)
    with pytest.warns(its.InferenceWarning, match="Raise thin"):
        its.calibrate(BANDIT, careless(DEMOS), thin=1, **options)
    assert not compilations


@pytest.mark.slow
def test_missing_draws_and_divergences_are_reported():
    options = {"num_datasets": 100, "num_draws": 9, "thin": 2}
    with pytest.warns(its.InferenceWarning, match="gave no draw on"):
        result = its.calibrate(BANDIT, careless(DEMOS), sampler=GivesUp(limit=1.0), **options)
    assert 0 < result.missing == 100 - len(result.ranks)
    assert not result.passed
    assert (result.divergences, result.failed_solves) == (1800, 18 * result.missing)
    assert "1800 of 1800 draws came by a divergent transition" in result.verdict
    with pytest.raises(its.SamplerError, match="could not give a draw"):
        its.calibrate(BANDIT, DEMOS, sampler=GivesUp(), **options)


@pytest.mark.parametrize(("count", "num_draws"), [(1000, 99), (200, 72)])
def test_uniform_ranks_leave_the_band_as_often_as_it_says(count, num_draws):
    limit, runs = band(count, num_draws, 0.05), 4000
    below = count_below(
        np.random.default_rng(0).integers(num_draws + 1, size=(count, runs)), limit.cuts
    )
    left = ((below < limit.low) | (below > limit.high)).any(1).mean()
    assert abs(left - 0.05) < MAX_Z * (0.05 * 0.95 / runs) ** 0.5


def test_ties_fall_at_random():
    ranks = rank_of_first(np.random.default_rng(0), np.repeat([[1], [0], [1], [1], [2]], 3000, 1))
    assert abs(np.bincount(ranks) - [0, 1000, 1000, 1000]).max() < MAX_Z * (3000 * 2 / 9) ** 0.5


@pytest.mark.slow
def test_data_sets_keep_the_template_and_their_likelihood_is_the_models():
    bandit, demos, history = contextual(DEMOS.expert, noise_sd=dist.LogNormal())
    template = Template(Problem.of(bandit, demos, history))
    data = template.draw(0, 0)
    truth, (logs, pulls) = data.truth, template.as_given(data)
    for drawn, given in zip(logs, demos, strict=True):
        np.testing.assert_array_equal(np.isnan(drawn.rewards), np.isnan(given.rewards))
    np.testing.assert_array_equal(pulls.arms, history.arms)
    rows = Problem.of(bandit, logs, pulls).rows
    np.testing.assert_array_equal(rows.features, data.pulls.features)

    def choices(beliefs):
        total = 0.0
        for log, belief in zip(logs, beliefs, strict=True):
            offered = True if log.available is None else log.available
            logits = np.where(offered, log.expert.beta * log.features @ belief, -np.inf)
            total += log_softmax(logits, axis=1)[range(6), log.arms.astype(int)].sum()
        return total

    rewards = norm.logpdf(rows.rewards, rows.features @ truth["theta"], truth["noise_sd"]).sum()
    draws = {name: x[None] for name, x in truth.items()}
    found = Quantities(template).of(data, template.target(data), draws)
    assert found["log p(choices | belief)"] == pytest.approx([choices(truth["belief"])] * 2)
    assert found["log p(choices | theta)"] == pytest.approx([choices([truth["theta"]] * 2)] * 2)
    assert found["log p(rewards | theta)"] == pytest.approx([rewards] * 2)
    assert "noise_sd" in found


@pytest.mark.slow
def test_data_sets_have_the_costs_noise_ratios_and_counts_of_their_template():
    seen = []

    def note(demos, history):
        seen.append((demos[0], history))
        return True

    its.calibrate(*COSTLY, sampler="exact", num_datasets=300, num_draws=49, where=note)
    assert {(len(log), np.isnan(log.rewards).sum(), len(pulls)) for log, pulls in seen} == {
        (6, 2, 4)
    }
    # Arm a costs about −3, and the others 3 and 0.
    assert np.mean([log.arms == "a" for log, _ in seen]) > 0.8
    of_a = [log.rewards[:2] for log, _ in seen if (log.arms[:2] == "a").all()]
    of_c = [pulls.rewards[1:3] for _, pulls in seen]
    for pairs, sd in [(of_a, 0.5), (of_c, 3.0)]:
        variance = np.mean(np.diff(pairs) ** 2) / 2
        assert abs(variance / sd**2 - 1) < MAX_Z * (2 / len(pairs)) ** 0.5


@pytest.mark.slow
def test_several_tasks_are_calibrated_and_a_sampler_that_returns_the_prior_is_caught():
    result = its.calibrate(*stores(), num_datasets=100, num_draws=19, thin=5)
    assert result.passed, result.verdict
    names = {"theta['store 5', 'lime']", "lam['bob']", "common_share", "log p(choices | belief)"}
    assert names < set(result.table.index)
    blind = its.calibrate(*stores(), sampler=FromThePrior(weighs=False), num_datasets=20)
    assert list(blind.table.passed) == ["log p" not in name for name in blind.table.index]


@pytest.mark.slow
def test_many_tasks_are_tested_on_few_entries_that_cover_the_tasks_and_the_arms():
    history = its.History([0] * 240, [0.0] * 240, tasks=range(240))
    template = Template(Problem.of(its.Bandit.independent(5), None, history))
    data = template.draw(0, 0)
    draws = {name: x[None] for name, x in data.truth.items()}
    found = Quantities(template).of(data, template.target(data), draws)
    tested = {name: x[0] for name, x in found.items() if name.startswith("theta")}
    theta = data.truth["theta"]
    assert tested == {f"theta[{10 * n}, {n % 5}]": theta[10 * n, n % 5] for n in range(24)}


@pytest.mark.parametrize(
    ("expert", "options", "error", "message"),
    [
        (its.Expert(beta="mle", lam=1.0), {}, its.InputError, "no prior to draw data from"),
        (DEMOS.expert, {"num_datasets": 3}, its.InputError, "num_datasets must be"),
        (DEMOS.expert, {"thin": 0}, its.InputError, "thin must be"),
        (DEMOS.expert, {"level": 1.0}, its.InputError, "level must lie"),
        (its.Expert(beta=1.0), {"sampler": "exact"}, its.SamplerError, "cannot infer lam"),
    ],
)
def test_bad_input(expert, options, error, message):
    with pytest.raises(error, match=message):
        its.calibrate(BANDIT, replace(DEMOS, expert=expert), **options)
