import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, log_softmax

import ppl_its as its
from ppl_its.cli import main

import brute_force
import cases

PROBLEMS = its.problems()
NAME = "paper_careless"


def shifted(problem, seed):
    """Some of the reference's draws, half an sd too high. `out` must cope with its ufunc."""
    theta = problem.reference.theta
    flat = np.random.default_rng(seed).choice(theta.reshape(-1, theta.shape[-1]), 2000)
    return its.Draws(flat + expit(0) * theta.std((0, 1)))


def unseeded(problem):
    return its.Draws(**problem.reference.samples, seconds=2.0)


def refuses(problem):
    raise its.SamplerError("it has no licence")


def test_every_problem_is_installed_with_nearly_independent_draws():
    assert len(PROBLEMS) >= 16
    assert sum(problem.path.stat().st_size for problem in PROBLEMS.values()) < 5e6
    for problem in PROBLEMS.values():
        tasks = (problem.num_tasks,) * (problem.num_tasks > 1)
        assert problem.reference.theta.shape == (4, 1000, *tasks, problem.bandit.dim)
        assert [len(log) for log in problem.demos] == [problem.num_demos] * problem.num_experts
        assert ("lam" in problem.reference.samples) == (problem.expert.lam is None)
        for name, draws in problem.reference.samples.items():
            ratio = problem.standard_errors[name] / (draws.std((0, 1)) / 4000**0.5)
            assert ratio.min() > 0.8 and ratio.max() < 1.3, (problem.name, name)


@pytest.mark.parametrize("name", [NAME, "correlated"])
def test_a_stored_reference_is_the_posterior(name):
    problem = PROBLEMS[name]
    answer = brute_force.posterior(problem.bandit, problem.demos, problem.history)
    assert brute_force.largest_z(problem.reference, *answer) < cases.MAX_Z


def test_the_peaks_reference_weighs_both_modes_as_importance_sampling_does():
    problem = PROBLEMS["peak"]
    (log,) = problem.demos
    doses, rng = problem.bandit.actions[:, 0], np.random.default_rng(0)

    def values(x):
        return x[:, :1] * np.exp(-(((doses - x[:, 1:2]) / np.exp(x[:, 2:])) ** 2))

    theta = rng.normal([3, 0, 0], np.sqrt([0.1, 1, 0.04]), (400_000, 3))
    choices = log_softmax(5 * values(rng.normal(theta)), axis=1)[:, log.arms].sum(1)
    weights = np.exp(choices - 0.5 * ((values(theta)[:, log.arms] - log.rewards) ** 2).sum(1))
    draws = problem.reference.theta
    assert brute_force.largest_z(its.Draws(draws), theta, weights / weights.sum()) < cases.MAX_Z
    assert 0.25 < (draws[..., 1] < doses[log.arms[0]]).mean() < 0.5


def test_the_tasks_of_a_problem_are_replayed_at_one_draw_of_its_reference():
    problem = PROBLEMS["learners"]
    replay = problem.replay(100)
    assert len(replay.tasks) == problem.num_tasks
    assert (problem.reference.theta == replay.thetas).all((2, 3)).sum() == 1


def test_a_misjudged_experts_worlds_follow_their_true_competence():
    problem = PROBLEMS["misjudged"]
    demos = [replace(log, expert=problem.actual) for log in problem.demos]
    draws, weights = brute_force.posterior(problem.bandit, demos, None)
    thetas = problem.replay(1000).thetas
    assert brute_force.largest_z(its.Draws(thetas), draws[:, :5], weights) < cases.MAX_Z
    assert brute_force.largest_z(problem.reference, draws[:, :5], weights) > cases.MAX_Z
    assert np.array_equal(problem.replay(10).thetas, thetas[:10])


@pytest.fixture(scope="module")
def outsiders():
    return its.benchmark([shifted, unseeded, refuses], [NAME, "trust_good"], num_repeats=5)


def test_draws_from_elsewhere_get_an_error_and_a_time(outsiders):
    row = outsiders.loc["shifted", NAME]
    # The largest of five errors, each 0.5 with an sd of 1/√2000.
    assert abs(row.mean_error - 0.5 - 1.16 / 2000**0.5) < cases.MAX_Z / 10_000**0.5
    assert 0 < row.mean_error_se < 0.03 and row.seconds > 0 and row.verdict.startswith("differs")
    assert np.isnan(row.regret) and np.isnan(row.gradients)
    assert "Not judged on belief, beta, lam" in outsiders.notes["shifted", "trust_good"]
    assert outsiders.reference_converged.all()


def test_repeats_that_are_not_independent_get_no_standard_error(outsiders):
    row = outsiders.loc["unseeded", NAME]
    assert (row.verdict, row.seconds) == ("within noise", 2.0)
    assert np.isnan(row.energy_distance_se) and "same draws" in row.notes


def test_a_sampler_that_cannot_serve_gets_a_row_that_says_why(outsiders):
    assert outsiders.verdict["refuses", NAME] == "no draws: it has no licence"
    row = its.benchmark("bootstrap", "trust_good").iloc[0]
    assert "cannot infer" in row.verdict and np.isnan(row.regret)


def test_a_rerun_computes_only_what_is_missing(tmp_path):
    def run(samplers, problems, **options):
        return its.benchmark(samplers, problems, out=tmp_path, num_repeats=2, **options)

    first, ticks = run(shifted, NAME), []
    more = run({"renamed": shifted}, ["paper", NAME], progress=lambda *x: ticks.append(x))
    # Two measurements of a time would differ.
    pd.testing.assert_series_equal(more.iloc[1], first.iloc[0], check_names=False)
    assert ticks == [(0, 2), (1, 2), (2, 2)]
    assert run(shifted, NAME, seed=1).mean_error.item() != first.mean_error.item()
    assert run({"shifted": unseeded}, NAME).verdict.item() == "within noise"

    for path in tmp_path.rglob("*.npz"):
        path.write_bytes(path.read_bytes()[:100])
    again = run(shifted, NAME)
    assert again.mean_error.item() == first.mean_error.item()
    assert again.seconds.item() != first.seconds.item()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"samplers": "nutz"}, "unknown sampler 'nutz'.*epsilon_greedy"),
        ({"samplers": []}, "samplers is empty"),
        ({"samplers": PROBLEMS[NAME].reference}, "give a function"),
        ({"samplers": lambda problem: problem.reference.theta}, "must return Draws"),
        ({"problems": "papers"}, "unknown problem 'papers'.*paper_linear"),
        ({"problems": []}, "problems is empty"),
        ({"num_repeats": 0}, "num_repeats"),
        ({"out": 3}, "out must be"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(its.InputError, match=message):
        its.benchmark(**{"samplers": "nuts"} | arguments)


def test_the_plots_have_a_point_for_each_row_and_a_line_for_each_baseline(outsiders):
    table = outsiders.rename({"shifted": "$a_$"}).copy()
    table["regret"], table["regret_se"] = np.arange(6.0) + 1, 0.1
    for plot, x, y in [
        (its.plot_error_against_cost, "seconds", "energy_distance"),
        (its.plot_regret_against_error, "energy_distance", "regret"),
    ]:
        figure = plot(table)
        figure.draw_without_rendering()
        assert [axes.get_title() for axes in figure.axes] == [NAME, "trust_good"]
        point = figure.axes[1].containers[0].lines[0].get_xydata()
        assert point.tolist() == [table.loc[("$a_$", "trust_good"), [x, y]].tolist()]
    assert list(figure.axes[1].lines[-1].get_ydata()) == [6, 6]
    with pytest.raises(its.InputError, match="cost must be one of"):
        its.plot_error_against_cost(table, cost="joules")


def test_the_command_takes_a_users_module_and_writes_its_files(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_draws.py").write_text("def copied(problem):\n    return problem.reference\n")
    arguments = ["benchmark", "my_draws:copied", "--problems", NAME, "--quick", "--out", "out"]
    assert main(arguments) == 0
    assert f"my_draws:copied on {NAME}: within noise" in capsys.readouterr().out
    assert main([*arguments, "--json"]) == 0
    (row,) = json.loads(capsys.readouterr().out)["rows"]
    assert pd.read_csv("out/benchmark.csv").seconds.item() == pytest.approx(row["seconds"])
    assert len(list(tmp_path.glob("out/*.png"))) == 2

    assert main(["benchmark", "my_draws:absent"]) == main(["benchmark"]) == 2
    assert "cannot be imported" in capsys.readouterr().err
    assert main(["benchmark", "--list", "--json"]) == 0
    assert list(json.loads(capsys.readouterr().out)["problems"]) == list(PROBLEMS)


@pytest.mark.slow
def test_the_first_steps_regret_is_what_each_learners_posterior_implies():
    problem = PROBLEMS[NAME]
    table = its.benchmark(["exact", "partial", "epsilon_greedy"], NAME, horizon=1, num_runs=1000)
    table = table.droplevel("problem")
    theta, (log,) = problem.reference.theta.reshape(-1, 5), problem.demos
    gaps = (theta.max(1, keepdims=True) - theta).mean(0)
    precision = 1 + np.bincount(log.arms, minlength=5)
    mean = np.bincount(log.arms, log.rewards, minlength=5) / precision
    unaided = np.random.default_rng(0).normal(mean, precision**-0.5, (100_000, 5))
    expected = {
        "exact": gaps[theta.argmax(1)].mean(),
        "partial": gaps[unaided.argmax(1)].mean(),
        "epsilon_greedy": 0.9 * gaps[mean.argmax()] + 0.1 * gaps.mean(),
    }
    assert ((table.regret - pd.Series(expected)).abs() < cases.MAX_Z * table.regret_se).all()
    exact = table.loc["exact"]
    assert "differs" not in exact.verdict and exact.densities > 0 and exact.densities_se > 0
    assert table.mean_error.isna().tolist() == [False, True, True]


@pytest.mark.slow
def test_a_reference_can_be_remade():
    problem = PROBLEMS[NAME]
    remade = problem.remake(seed=1)
    assert remade.samples.keys() == problem.reference.samples.keys()
    cases.assert_same_distribution(remade.theta, problem.reference.theta)
