import math
from dataclasses import replace

import numpy as np
import pytest

import ppl_its as its
from ppl_its.samplers.grid import theta_density

import brute_force
import cases
from brute_force import DEGENERATE, assert_is_the_posterior, plane

# Every chain would lay the same grid.
ONE_CHAIN = {"num_chains": 1, "num_draws": 3000}


@pytest.mark.parametrize("name", ["plane", "two_experts_general_prior"])
@pytest.mark.slow
def test_the_grid_matches_the_reference_posterior(name):
    problem = cases.problem(name)
    post = its.fit(*problem, sampler="grid", **ONE_CHAIN)
    cases.assert_matches(post.theta, problem[0].actions, cases.REFERENCE[name]["posterior"])
    assert post.diagnostics.extra["edge_mass"] < 1e-4


@pytest.mark.parametrize("name", DEGENERATE)
@pytest.mark.slow
def test_any_competence(name):
    assert_is_the_posterior("grid", plane(**DEGENERATE[name]), **ONE_CHAIN)


@pytest.mark.parametrize("lams", [(2.0, math.inf), (0.0, 40.0), (0.1, 10.0)])
@pytest.mark.slow
def test_two_experts_with_clicks_and_changing_options(lams):
    assert_is_the_posterior(its.Grid(points=64), brute_force.clicks(lams), **ONE_CHAIN)


@pytest.mark.slow
def test_one_dimension_and_no_demonstrations():
    assert_is_the_posterior("grid", (its.Bandit([[1.0], [-2.0]]), [], its.History([1], [0.5])))


@pytest.mark.slow
def test_the_grid_finds_a_posterior_far_from_the_prior_and_a_hundred_times_narrower():
    bandit, demos, _ = plane(beta=3.0, lam=5.0)
    arms = np.arange(50_000) % 10
    rewards = np.random.default_rng(0).normal(bandit.actions[arms] @ [-2.0, 1.5])
    history = its.History(arms, rewards)
    grid, exact = (its.fit(bandit, demos, history, sampler=name) for name in ("grid", "exact"))
    cases.assert_same_distribution(grid.theta, exact.theta)


@pytest.mark.slow
def test_a_wall_is_reported_as_too_sharp_for_the_cells():
    with pytest.warns(its.InferenceWarning, match="too sharp.*'exact'"):
        its.fit(*brute_force.greedy(), sampler=its.Grid(points=32), **ONE_CHAIN)


def test_mass_at_the_edge_is_reported():
    stats = {"edge_mass": np.array([[0.0, 0.02]]), "unresolved_mass": np.zeros((1, 2))}
    (warning,) = its.Grid().diagnose(stats)
    assert "2.0% of the mass lies at the grid's edge" in warning


@pytest.mark.slow
def test_the_density_for_contours_has_the_posteriors_moments():
    x, y, density = theta_density(its.evidence(*cases.problem("plane")))
    nodes = np.stack([x, y], axis=-1)
    cell = abs(np.linalg.det([nodes[1, 0] - nodes[0, 0], nodes[0, 1] - nodes[0, 0]]))
    masses, nodes = cell * density.ravel(), nodes.reshape(-1, 2)
    reference = cases.REFERENCE["plane"]["posterior"]
    error = max(reference["sd"]) / math.sqrt(reference["effective_draws"])
    close = {"abs": cases.MAX_Z * error + 0.5e-4}  # The reference has four decimals.
    assert masses.sum() == pytest.approx(1)
    assert masses @ nodes == pytest.approx(reference["mean"], **close)
    sd = np.sqrt(masses @ (nodes - masses @ nodes) ** 2)
    assert sd == pytest.approx(reference["sd"], **close)


@pytest.mark.slow
def test_what_the_grid_cannot_do_right_is_refused():
    with pytest.raises(its.SamplerError, match=r"at most 3 dimensions.*'nuts'"):
        its.fit(*cases.problem("five_arms"), sampler="grid")
    with pytest.raises(its.SamplerError, match=r"multiples of one another.*'nuts'"):
        its.fit(*brute_force.clicks((1.0, 1.0), ([1.0, 4.0], [4.0, 1.0])), sampler="grid")
    bandit, (demos,), _ = plane(beta=1.0, lam=1.0)
    with pytest.raises(its.SamplerError, match=r"cannot afford.*'nuts'"):
        its.fit(bandit, [replace(demos, name=j) for j in range(600)], sampler="grid")
