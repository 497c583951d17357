import io
import math

import numpy as np
import pytest
import xarray as xr
from matplotlib.figure import Figure
from scipy import stats

import ppl_its as its
from ppl_its.simulation.regret import regret_table


def study(num_runs=400, methods=("base", "new"), betas=(5.0, 1.0), seed=0):
    """Skewed regrets, correlated between the methods."""
    rng = np.random.default_rng(seed)
    shared = rng.exponential(size=(1, len(betas), num_runs, 1))
    steps = shared + rng.exponential(size=(len(methods), len(betas), num_runs, 3))
    steps /= np.arange(1, len(methods) + 1)[:, None, None, None]
    coords = {"method": [*methods], "beta": [*betas], "run": range(num_runs), "step": [1, 2, 3]}
    return xr.Dataset({"regret": (list(coords), steps.cumsum(-1))}, coords, {"seed": seed})


def test_the_table_agrees_with_scipy():
    result = study()
    base, new = result["regret"].sel(beta=1, step=3).values
    row = regret_table(result, baseline="base").loc["new", 1.0]
    assert row["mean"] == pytest.approx(new.mean())
    assert row["se"] == pytest.approx(stats.sem(new))
    assert row["p95"] == pytest.approx(stats.scoreatpercentile(new, 95))
    t = stats.ttest_rel(new, base).statistic
    assert row["difference"] / row["difference_se"] == pytest.approx(t)
    assert row["ratio"] == pytest.approx(new.sum() / base.sum())
    # The jackknife agrees with the delta method to order 1/runs.
    left_out = (new.sum() - new) / (base.sum() - base)
    assert row["ratio_se"] == pytest.approx(left_out.std() * math.sqrt(399), rel=0.01)


def test_lists_and_dicts_of_results_are_joined_only_where_they_pair():
    result = study()
    base, new = (result.sel({"method": name}) for name in ("base", "new"))
    whole = regret_table(result, baseline="base")
    assert regret_table([base, new], baseline="base").equals(whole)
    assert regret_table({"a": base, "b": new}, baseline="a").loc["b"].equals(whole.loc["new"])
    for results, message in [
        ([base, study(seed=1).sel({"method": "new"})], "do not pair"),
        ([base, new.isel(run=slice(5))], "same runs"),
        ([base, base], "two results are called 'base'"),
        ([new], "not among the methods"),
        ([], "no result"),
        (result["regret"], "is not one"),
    ]:
        with pytest.raises(its.InputError, match=message):
            regret_table(results, baseline="base")


def test_results_of_simulate_pair_only_in_one_scenario():
    world = its.Scenario(horizon=20)
    results = [its.simulate(world, method=m, num_runs=6) for m in ("partial", "bootstrap")]
    swept = its.sweep(world, methods=["partial", "bootstrap"], num_runs=6)
    assert regret_table(results, baseline="partial").equals(regret_table(swept, baseline="partial"))
    results[0] = its.simulate(world.replace(beta=1), method="partial", num_runs=6)
    with pytest.raises(its.InputError, match="do not pair"):
        regret_table(results, baseline="partial")


def test_a_failed_run_is_never_skipped():
    result = study()
    result["regret"][1, 0, 7, 2] = np.nan
    with pytest.warns(its.InferenceWarning, match="runs of new failed"):
        table = regret_table(result, baseline="base")
    assert table["failed_runs"].tolist() == [0, 0, 1, 0]
    assert table.loc["new", 5.0].drop(["runs", "failed_runs"]).isna().all()
    assert table.drop(("new", 5.0)).notna().all(axis=None)
    with pytest.warns(its.InferenceWarning, match="runs of new failed"):
        its.plot_regret(result)


@pytest.mark.filterwarnings("error")
def test_one_run_has_no_standard_error():
    table = regret_table(study(num_runs=1), baseline="base")
    assert table[["se", "ratio_se"]].isna().all(axis=None)


def test_the_plots_show_the_tables_numbers():
    result = study()
    table = regret_table(result).loc["new"]
    panel = its.plot_regret(result).axes[1]
    mean, se = table.loc[1.0, ["mean", "se"]]
    assert panel.get_title() == "beta = 1"
    assert panel.lines[1].get_ydata()[-1] == pytest.approx(mean)
    assert panel.collections[1].get_paths()[0].vertices[:, 1].max() == pytest.approx(mean + 2 * se)

    ax = Figure().subplots()
    assert its.plot_regret(result, x="beta", ax=ax) is ax.figure
    bar = ax.containers[1][2][0].get_segments()[0]
    np.testing.assert_allclose(bar, [[1, mean - 2 * se], [1, mean + 2 * se]])
    with pytest.raises(its.InputError, match="was not swept"):
        its.plot_regret(result, x="lam")


@pytest.mark.parametrize("betas", [(1.0, math.inf), (r"$\bad$", "mle")])
def test_any_label_is_drawn_as_text(betas):
    figure = its.plot_regret(study(methods=(r"$\bad$", "_a"), betas=betas), x="beta")
    figure.savefig(io.BytesIO())
    assert [text.get_text() for text in figure.legends[0].texts] == [r"$\bad$", "_a"]
    assert figure.axes[0].get_xticklabels()[1].get_text() == str(betas[1])
