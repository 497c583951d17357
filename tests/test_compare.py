import io
import warnings
from dataclasses import replace

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr

import ppl_its as its
from ppl_its.inference.targets import target_of
from ppl_its.laboratory.distances import MEASURES
from ppl_its.posterior import medians
from ppl_its.posterior.tables import decisions
from ppl_its.problem import Problem
from ppl_its.runtime.compiling import float64

import parts
from cases import MAX_Z
from faulty import (
    BANDIT,
    COSTLY,
    DEMOS,
    FromThePrior,
    GivesUp,
    IgnoresChoices,
    TooNarrow,
    careless,
    stores,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def table():
    samplers = ["exact", IgnoresChoices(), TooNarrow()]
    return its.compare(BANDIT, DEMOS, samplers=samplers, reference="exact")


def test_correct_samplers_pass():
    demos = replace(DEMOS, arms=[0, 0, 1, 0, 2, 0], expert=its.Expert(beta=2, lam=3))
    exact = its.fit(its.Bandit.independent(3), demos, sampler="exact")
    table = its.compare(its.Bandit.independent(3), demos, samplers=[exact, "nuts", "nuts"])
    for name in ("exact", "nuts", "nuts (2)"):
        assert not table.verdict[name].startswith("differs")
    # The reference's own kind is an independent run, and not the reference again.
    assert 0 < table.mean_error["nuts"] != table.mean_error["nuts (2)"]
    assert table.reference_converged.all()
    assert (table.ess_per_second[1:] > 0).all()


def test_catches_a_sampler_that_ignores_the_choices(table):
    assert not table.verdict["exact"].startswith("differs") and table.ess_per_second["exact"] > 0
    assert table.verdict["IgnoresChoices"].startswith("differs: means")
    assert "chances of being best" in table.verdict["IgnoresChoices"]
    assert table.under_exploration["IgnoresChoices"] < 0


def test_catches_a_spread_that_is_a_fifth_too_small(table):
    row = table.loc["TooNarrow"]
    assert row.verdict.startswith("differs")
    assert "sds" in row.verdict
    assert abs(row.sd_ratio - 0.8) < MAX_Z * row.sd_error_floor / 2
    assert row.under_exploration > row.under_exploration_floor


def test_columns_follow_their_definitions(table):
    posteriors, row = table.attrs["posteriors"], table.loc["IgnoresChoices"]
    truth, other = posteriors["reference"], posteriors["IgnoresChoices"]
    x, y = truth.theta.reshape(-1, 2), other.theta.reshape(-1, 2)
    assert row.mean_error == pytest.approx((abs(x.mean(0) - y.mean(0)) / x.std(0)).max())
    assert row.sd_error == pytest.approx(abs(y.std(0) / x.std(0) - 1).max())
    assert row.prob_best_tv == pytest.approx(abs(truth.prob_best - other.prob_best).sum() / 2)
    rare = truth.prob_best < truth.prob_best.max() / 10
    lost = 1 - other.prob_best[rare].sum() / truth.prob_best[rare].sum()
    assert row.under_exploration == pytest.approx(lost)


def test_contexts_average_over_the_options_that_were_on_offer():
    rng = np.random.default_rng(0)
    features, available = rng.standard_normal((8, 4, 2)), np.ones((8, 4), bool)
    available[::2, 3] = False
    demos = replace(DEMOS, arms=[0] * 8, rewards=None, features=features, available=available)
    bandit = its.Bandit.contextual(2)
    table = its.compare(bandit, demos, samplers=IgnoresChoices(), reference="exact")
    truth, other = (
        x.predict(features, available=available) for x in table.attrs["posteriors"].values()
    )
    assert table.prob_best_tv.item() == pytest.approx(abs(truth - other).sum(1).mean() / 2)
    long = its.Demonstrations([0] * 500, features=rng.standard_normal((500, 3, 2)))
    assert len(decisions(Problem.of(bandit, long))) == 20


def test_costs_noise_ratios_and_counts_are_compared_as_the_posterior_has_them():
    bandit, demos, history = COSTLY
    rng = np.random.default_rng(0)

    def conjugate(weights):
        rows = bandit.actions.T * weights
        covariance = np.linalg.inv(np.eye(2) + rows @ bandit.actions)
        mean = covariance @ (bandit.prior_mean + rows @ [-2.0, 2.0, 0.5])
        return its.Draws(rng.multivariate_normal(mean, covariance, (4, 1000)))

    counts, precisions = np.array([4, 1, 3]), bandit.noise_ratios**-2
    samplers = {
        "right": conjugate(counts * precisions),
        "one noise": conjugate(counts),
        "uncounted": conjugate(precisions),
        # The dearest arm is the same as in the reference, but the cheapest is often another.
        "vague": its.Draws(rng.normal([0.0, 9.0], [9.0, 0.1], (4, 1000, 2))),
    }
    table = its.compare(bandit, careless(demos), history, samplers=samplers, reference="exact")
    assert [x.startswith("differs") for x in table.verdict] == [False, True, True, True]
    truth, vague = (
        np.bincount((x.reshape(-1, 2) @ bandit.actions.T).argmin(1), minlength=3) / 4000
        for x in (table.attrs["posteriors"]["reference"].theta, samplers["vague"].theta)
    )
    assert table.prob_best_tv["vague"] == pytest.approx(abs(truth - vague).sum() / 2)


def test_the_best_arm_is_that_of_a_reward_parts_mean():
    bandit = its.Bandit.independent(3, prior=parts.rates, reward=parts.failures)
    rng = np.random.default_rng(0)
    truth, other = (rng.beta(a, 3.0, (4, 1000, 3)) for a in ([2.0, 2.0, 6.0], [2.0, 6.0, 6.0]))
    table = its.compare(bandit, samplers=its.Draws(other), reference=its.Draws(truth))
    wins = [np.bincount(x.argmin(-1).ravel()) / 4000 for x in (truth, other)]
    assert table.prob_best_tv.item() == pytest.approx(abs(wins[0] - wins[1]).sum() / 2)


def test_several_tasks_are_compared_task_by_task():
    bandit, demos = stores()
    other = its.fit(bandit, demos, seed=1)
    coords = {"task": list(other.tasks), "arm": list(bandit.names)}
    theta = xr.DataArray(other.theta, coords, ("chain", "draw", "task", "arm"))
    shuffled = theta.isel(task=[3, 1, 0, 5, 4, 2], arm=[2, 0, 1]).stack(sample=("chain", "draw"))
    shifted = other.theta.copy()
    shifted[:, :, 4, 1] += 2 * shifted[:, :, 4, 1].std()
    samplers = {
        "other": other,
        "shuffled": its.Draws(shuffled.T),
        "shifted": its.Draws(shifted),
        "prior": FromThePrior(weighs=False),
        "bootstrap": "bootstrap",
    }
    with pytest.warns(its.InferenceWarning, match="No draws from bootstrap.*several tasks"):
        # With so few rewards in each task, `noise_sd` has a long tail, and needs more draws.
        table = its.compare(bandit, demos, samplers=samplers, num_draws=4000)
    assert ["differs" in x for x in table.verdict[:4]] == [False, False, True, True]
    assert table.energy_distance["shuffled"] == pytest.approx(table.energy_distance["other"])
    assert abs(table.mean_error["shifted"] - 2) < 2 * table.mean_error_floor["shifted"]
    assert table.site_error["prior"] > table.site_error_floor["prior"]

    posteriors = table.attrs["posteriors"]
    gaps = posteriors["shifted"].prob_best - posteriors["reference"].prob_best
    assert table.prob_best_tv["shifted"] == pytest.approx(abs(gaps).sum(1).mean() / 2)
    (panel,) = its.plot_marginals(table.loc[["shifted"]], max_panels=1).axes
    assert panel.get_xlabel() == "theta['store 4', 'kiwi']"
    with pytest.raises(its.InputError, match=r"3 entries .* 6 × 3 in this problem"):
        its.compare(bandit, demos, samplers=its.Draws(other.theta[0]), reference=other)


def test_the_posteriors_survive_what_pandas_does(table):
    for derived in (table.iloc[:2], table.round(2), pd.concat([table.iloc[:1], table.iloc[1:]])):
        assert derived.attrs["posteriors"] is table.attrs["posteriors"]
    other = its.compare(BANDIT, DEMOS, samplers="exact", reference="exact", seed=1)
    assert len(pd.concat([table, other])) == len(table) + 1
    assert "exact" in repr(table)
    assert list(pd.read_csv(io.StringIO(table.to_csv()), index_col=0)) == list(table)


def test_a_problem_of_the_same_shape_compiles_nothing_and_a_seed_repeats(table, compilations):
    demos = replace(DEMOS, arms=list("bbbcca"), expert=its.Expert(beta=1.0, lam=1.0))
    options = {"samplers": "exact", "reference": "exact", "seed": 3}
    first, second = (its.compare(BANDIT, demos, **options) for _ in range(2))
    assert not compilations
    pd.testing.assert_frame_equal(first[list(MEASURES)], second[list(MEASURES)])


def test_an_unconverged_reference_or_sampler_is_flagged():
    slow, demos = IgnoresChoices(memory=0.995), careless(DEMOS)
    with pytest.warns(its.InferenceWarning, match="reference, IgnoresChoices, has not converged"):
        table = its.compare(BANDIT, demos, samplers="exact", reference=slow)
    assert not table.reference_converged.item()
    assert table.verdict.item().startswith("reference not converged")
    table = its.compare(BANDIT, demos, samplers=slow, reference="exact")
    assert table.verdict.item().startswith("not converged")
    assert "effective draws" in " ".join(table.attrs["notes"])


def test_a_sampler_without_draws_costs_the_others_nothing():
    with pytest.warns(its.InferenceWarning, match="No draws from GivesUp"):
        table = its.compare(BANDIT, DEMOS, samplers=[GivesUp(), "exact"], reference="exact")
    assert table.mean_error.isna().tolist() == [True, False]
    assert table.verdict["GivesUp"].startswith("no draws")
    with pytest.raises(its.SamplerError, match="could not give a draw"):
        its.compare(BANDIT, DEMOS, samplers=GivesUp(), reference="exact")


def test_a_model_of_ones_own():
    def model():
        numpyro.sample("theta", dist.StudentT(4.0).expand([2]).to_event(1))

    with pytest.warns(its.InferenceWarning, match="model of your own"):
        table = its.compare(BANDIT, samplers=["bootstrap", "nuts"], model=model, num_draws=2000)
    assert not table.verdict["nuts"].startswith("differs")
    assert "smoothed" in its.plot_contours(table).get_suptitle()


@float64
def test_fixing_parameters_keeps_the_model_that_was_inferred():
    bandit = BANDIT.replace(
        prior_cov=[4.0, 0.25], prior_mean=dist.Normal(), prior_scale=dist.LogNormal()
    )
    experts = [its.Expert(trust=0.7), its.Expert(lam=2.0), its.Expert(beta=1.0, belief_cov=3.0)]
    demos = [replace(DEMOS, expert=expert) for expert in experts]
    assert medians.needs_fixed("exact", bandit, demos)
    assert not medians.needs_fixed("nuts", bandit, demos)
    assert not medians.needs_fixed("exact", BANDIT, DEMOS)

    problem = Problem.of(bandit, demos)
    values = {
        "beta": [0.5, 2.0, 1.0],
        "lam": [3.0, 2.0, 0.7],
        "prior_mean": 0.4,
        "prior_scale": 5.0,
    }
    values = {name: np.array(x) for name, x in values.items()}
    inferred, fixed = target_of(problem), target_of(medians._fixed(problem, values))
    assert not fixed.inferred
    draws = np.random.default_rng(0).standard_normal((3, 4, 2))
    points = [{"theta": x[0], "belief": x[1:]} for x in draws]
    gaps = [inferred.log_density(x | values) - fixed.log_density(x) for x in points]
    assert np.ptp(gaps) < 1e-9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"samplers": []}, "samplers is empty"),
        ({"samplers": ["nut"]}, "unknown sampler 'nut'"),
        ({"samplers": 3}, "a sampler is a name"),
        ({"num_draws": 5}, "at least 80 draws"),
        ({"seed": -1}, "seed must be"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(its.InputError, match=message):
        its.compare(BANDIT, DEMOS, **{"samplers": "exact"} | options)


def test_contours_hold_the_share_of_exact_draws_that_they_claim(table):
    figure = its.plot_contours(table.loc[["exact", "TooNarrow"]])
    assert [axes.get_title() for axes in figure.axes] == ["exact", "TooNarrow"]
    assert "from the grid" in figure.get_suptitle()
    points, contours = figure.axes[0].collections
    for path, mass in zip(contours.get_paths(), (0.99, 0.9, 0.5), strict=True):
        inside = path.contains_points(points.get_offsets())
        assert abs(inside.mean() - mass) < MAX_Z * (mass * (1 - mass) / len(inside)) ** 0.5


def test_plots_show_names_as_they_are(table):
    bandit = BANDIT.replace(feature_names=[r"$\oops{$", "_b"])
    named = its.compare(bandit, DEMOS, samplers=["exact", IgnoresChoices()], reference="exact")
    for figure in (its.plot_contours(named), its.plot_marginals(named)):
        with warnings.catch_warnings(action="error"):
            figure.savefig(io.BytesIO())
        assert "oops{$" in figure.axes[0].get_xlabel()
    x, y = figure.axes[0].lines[0].get_data()
    assert np.trapezoid(y, x) == pytest.approx(1, abs=0.01)
    assert "1 worst of 2" in its.plot_marginals(table, max_panels=1).get_suptitle()
    with pytest.raises(its.InputError, match="no draws to plot"):
        its.plot_marginals(pd.DataFrame({"mean_error": [0.1]}))
