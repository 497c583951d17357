"""The judge on NumPy's draws from known distributions."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.signal import lfilter
from scipy.spatial.distance import cdist
from scipy.special import expit
from scipy.stats import binom, norm

import ppl_its as its
from ppl_its.laboratory.distances import MEASURES, VERDICT_LEVEL, Yardstick, win_shares
from ppl_its.samplers.pareto import judge_weights, pareto_k

from cases import MAX_Z

MEAN = np.array([0.0, -0.5, -2.0])
BANDIT = its.Bandit.independent(["a", "b", "c"])
DEMOS = [its.Demonstrations(["a"], name=name) for name in ("ann", "bob")]


def chains(rng, mean, memory=0.0):
    """Four AR(1) chains of 1000 draws from N(mean, I)."""
    noise = rng.standard_normal((4, 1100, len(mean)))
    return mean + lfilter([(1 - memory**2) ** 0.5], [1, -memory], noise, axis=1)[:, 100:]


def sites(rng, memory=0.0):
    """With a heavy tail in λ, and two modes in the lapse rate."""
    beta, lam, lapse = np.split(chains(rng, np.zeros(6), memory), 3, axis=2)
    found = {"beta": np.exp(beta), "lam": 1 / abs(lam), "lapse": expit(lapse + 8 * np.sign(lapse))}
    return {"theta": chains(rng, MEAN, memory)} | found


def measure(reference, other):
    reference, other = (x if isinstance(x, dict) else {"theta": x} for x in (reference, other))
    wins = [win_shares(np.concatenate(x["theta"])) for x in (reference, other)]
    return Yardstick(reference, wins[:1]).measure(other, wins[1:])


def row(candidate, reference, demos=DEMOS):
    return its.compare(BANDIT, demos, samplers=candidate, reference=reference).iloc[0]


@pytest.mark.parametrize("dim", [1, 2, 6])
def test_energy_distance_matches_the_sum_over_all_pairs(dim):
    rng = np.random.default_rng(dim)
    mix = rng.standard_normal((dim, dim)) * np.logspace(-3, 3, dim)
    x, y = rng.standard_normal((1200, dim)) @ mix, rng.exponential(size=(1200, dim)) @ mix
    whitener = np.linalg.cholesky(np.linalg.inv(np.atleast_2d(np.cov(x.T))))
    a, b = x @ whitener, y @ whitener
    exact = np.sqrt(2 * cdist(a, b).mean() - cdist(a, a).mean() - cdist(b, b).mean())
    found = measure(x[None], y[None]).values["energy_distance"]
    assert found == pytest.approx(exact, rel=0.03)  # The error of 64 directions and of the bins.


def test_only_the_joint_distance_sees_a_lost_correlation():
    rng = np.random.default_rng(0)
    correlated = chains(rng, np.zeros(2)) @ np.linalg.cholesky([[1, 0.7], [0.7, 1]]).T
    found = measure(correlated, chains(rng, np.zeros(2)))
    assert found.verdict() == "differs: joint distribution"


def test_without_options_there_are_no_chances_of_being_best():
    first, second = (sites(np.random.default_rng(seed)) for seed in range(2))
    assert np.isnan(Yardstick(first, []).measure(second, []).values["prob_best_tv"])


@pytest.mark.slow
def test_exact_draws_pass_each_floor_and_the_verdict_as_often_as_stated():
    rng, runs = np.random.default_rng(0), 200
    found = [
        measure(sites(rng, 0.7 * (run % 2)), sites(rng, 0.7 * (run % 3 == 0)))
        for run in range(runs)
    ]
    shares = pd.DataFrame({k: abs(x.values[k]) / x.floors[k] for k in MEASURES} for x in found)
    assert (abs((shares > 1).mean() - 0.05) < MAX_Z * (0.05 * 0.95 / runs) ** 0.5).all()
    differs = sum(x.verdict().startswith("differs") for x in found)
    assert differs <= binom.ppf(0.999, runs, 1 - VERDICT_LEVEL)
    # Nor are the floors too high: one number's median size is this share of its 95% point.
    below = (shares.under_exploration < norm.ppf(0.75) / norm.ppf(0.975)).mean()
    assert abs(below - 0.5) < MAX_Z * 0.5 / runs**0.5


@pytest.mark.parametrize(
    ("site", "fault", "gap"),
    [
        ("beta", lambda x: 1.5 * x, 2 * norm.cdf(np.log(1.5) / 2) - 1),
        ("lam", lambda x: np.minimum(x, 2.0), 0.25),
        ("lapse", lambda x: np.minimum(x, 1 - x), 0.5),
    ],
)
def test_a_verdict_sees_another_site_that_is_wrong_though_theta_is_right(site, fault, gap):
    truth, other = (sites(np.random.default_rng(seed)) for seed in range(2))
    other[site][..., 1] = fault(other[site][..., 1])
    found = row(its.Draws(**other), its.Draws(**truth))
    assert found.verdict == f"differs: {site}"
    assert abs(found.site_error - gap) < MAX_Z * (2 * 0.25 / 4000) ** 0.5


def test_a_site_that_only_one_side_has_is_noted():
    truth, other = (sites(np.random.default_rng(seed)) for seed in range(2))
    given = its.Draws(other["theta"], seconds=2.0)
    table = its.compare(BANDIT, DEMOS, samplers={"stan": given}, reference=its.Draws(**truth))
    assert "stan: not judged on beta, lam, lapse" in " ".join(table.attrs["notes"])
    found, posterior = table.loc["stan"], table.attrs["posteriors"]["stan"]
    assert (found.coordinates, found.seconds) == ("unknown", 2.0)
    assert found.ess_per_second == posterior.diagnostics.min_ess / 2
    assert found[["site_error", "gradients", "densities"]].isna().all()
    np.testing.assert_array_equal(posterior.to_arviz().posterior["theta"], given.theta)


def test_the_weights_of_draws_are_used_on_either_side():
    rng = np.random.default_rng(0)
    truth, wide = its.Draws(chains(rng, MEAN)), MEAN + 0.3 + 1.3 * chains(rng, np.zeros(3))
    ratios = (norm.logpdf(wide, MEAN) - norm.logpdf(wide, MEAN + 0.3, 1.3)).sum(-1)
    weighted = its.Draws(wide, log_weights=ratios + 1000)
    assert row(its.Draws(wide), truth).verdict.startswith("differs: means, sds")
    assert "differs" not in row(weighted, truth).verdict + row(truth, weighted).verdict


def test_labelled_draws_are_put_in_the_problems_order():
    truth = sites(np.random.default_rng(0))
    coords = {"arm": ["a", "b", "c"], "expert": ["ann", "bob"]}
    axes = {name: ("chain", "draw", "arm" if name == "theta" else "expert") for name in truth}
    data = xr.Dataset({name: (axes[name], x) for name, x in truth.items()}, coords)
    data = data.sel(arm=["c", "a", "b"], expert=["bob", "ann"])
    stacked = data.stack(sample=("chain", "draw"))
    frames = {name: x.T.to_pandas() for name, x in stacked.items()}
    for form in (data.transpose("arm", "expert", "draw", "chain"), stacked, frames):
        found = row(its.Draws(**form), its.Draws(**truth))
        assert found[["mean_error", "sd_error", "prob_best_tv", "site_error"]].max() < 1e-9


def test_a_lone_experts_axis_may_be_left_out():
    theta, belief = (chains(np.random.default_rng(seed), MEAN) for seed in range(2))
    labelled = xr.DataArray(belief[..., ::-1], {"arm": list("cba")}, ("chain", "draw", "arm"))
    short = its.Draws(theta, belief=labelled, beta=belief[..., 0])
    full = its.Draws(theta, belief=belief[:, :, None], beta=belief[..., :1])
    assert row(short, full, DEMOS[0]).site_error == 0


def test_a_posterior_serves_on_either_side_and_one_of_other_data_is_flagged():
    truth, other = (its.Draws(chains(np.random.default_rng(seed), MEAN)) for seed in range(2))
    table = its.compare(BANDIT, DEMOS, samplers=other, reference=truth)
    reference, candidate = table.attrs["posteriors"].values()
    assert row(candidate, reference).mean_error == table.mean_error.item()
    with pytest.warns(its.InferenceWarning, match="fitted to other data"):
        row(candidate, truth, [DEMOS[0], replace(DEMOS[1], arms=["b"])])


THETA = np.random.default_rng(0).standard_normal((2, 500, 3))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"theta": THETA[0, 0]}, r"theta has shape \(3,\)"),
        ({"theta": THETA[..., :2]}, "theta has 2 entries"),
        ({"theta": THETA[:, :10]}, "at least 80 draws"),
        ({"theta": THETA[:, :, None]}, "theta has 1 × 3 entries"),
        ({"theta": [THETA[0], THETA[1, :400]]}, "chains of theta have from 400 to 500 draws"),
        ({"beta": [THETA[0], THETA[1, :400]]}, "chains of beta have from 400 to 500 draws"),
        ({"theta": THETA * np.nan}, "NaN or infinite"),
        ({"theta": [["a", "b", "c"]]}, "array of numbers"),
        ({"theta": pd.DataFrame(THETA[0], columns=list("abz"))}, "include 'z'"),
        ({"beta": THETA[0]}, "must begin with theta's"),
        ({"beta": THETA}, r"each beta has shape \(3,\)"),
        ({"log_weights": THETA}, "one number a draw"),
        ({"log_weights": np.full((2, 500), -np.inf)}, "not all"),
        ({"seconds": -1}, "seconds must be"),
    ],
)
def test_bad_draws(given, message):
    with pytest.raises(its.InputError, match=message):
        row(its.Draws(**{"theta": THETA} | given), its.Draws(THETA, beta=THETA[..., :2]))


def test_draws_cannot_follow_runs():
    with pytest.raises(its.InputError, match="give samplers, not their draws"):
        its.compare(its.Scenario(), samplers=its.Draws(THETA))


@pytest.mark.parametrize(("count", "limit"), [(400, 0.62), (4000, 0.7)])
def test_the_limit_on_pareto_k_falls_with_few_draws(count, limit):
    # The logarithms of a Pareto distribution's quantiles, whose shape is the factor.
    unit = -np.log((np.arange(count) + 0.5) / count)
    assert 0.62 < pareto_k(0.68 * unit) < 0.7
    assert not judge_weights(0.55 * unit)
    assert bool(judge_weights(0.68 * unit)) == (count == 400)
    assert f"above {limit}:" in judge_weights(0.8 * unit)[0]
