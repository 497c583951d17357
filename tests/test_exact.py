from functools import partialmethod

import numpy as np
import pytest

import ppl_its as its

import brute_force
import cases
from brute_force import DEGENERATE, assert_is_the_posterior, plane


@pytest.mark.parametrize("name", cases.KNOWN_COMPETENCE)
@pytest.mark.slow
def test_exact_matches_the_reference_posterior(name):
    problem = cases.problem(name)
    post = its.fit(*problem, sampler="exact", num_draws=2500)
    cases.assert_matches(post.theta, problem[0].actions, cases.REFERENCE[name]["posterior"])
    assert not post.approximate
    assert 0 < post.diagnostics.extra["acceptance_rate"] <= 1


@pytest.mark.parametrize("name", DEGENERATE)
@pytest.mark.slow
def test_any_competence(name):
    post = assert_is_the_posterior("exact", plane(**DEGENERATE[name]))
    says_nothing = name in ("ignorant", "careless")
    assert (post.diagnostics.extra["acceptance_rate"] == 1) == says_nothing


@pytest.mark.parametrize("problem", [brute_force.greedy, brute_force.clicks])
@pytest.mark.slow
def test_walls_clicks_and_changing_options(problem):
    assert_is_the_posterior("exact", problem())


@pytest.mark.slow
def test_a_tangent_away_from_the_mode_is_slower_and_still_exact(monkeypatch):
    problem = plane(beta=3.0, lam=5.0)
    usual = its.fit(*problem, sampler="exact").diagnostics.extra["acceptance_rate"]
    monkeypatch.setattr(its.Conditional, "mode", partialmethod(its.Conditional.mode, max_steps=0))
    # Other settings make another program.
    post = assert_is_the_posterior(its.Exact(budget=2), problem)
    assert post.diagnostics.extra["acceptance_rate"] < 0.9 * usual


@pytest.mark.slow
def test_a_hopeless_fit_stops_and_names_a_sampler_that_can_serve():
    expert = its.Expert(beta=1e4, lam=5.0)
    demos = its.Demonstrations(np.arange(1000) % 10, expert=expert)
    with pytest.raises(its.SamplerError, match=r"budget ran out.*'nuts'"):
        its.fit(plane()[0], demos, sampler=its.Exact(budget=0.01))


@pytest.mark.parametrize("sampler", ["exact", "grid", "laplace"])
def test_inferred_competence_is_refused(sampler):
    with pytest.raises(its.SamplerError, match=f"'{sampler}' cannot infer beta.*'nuts'"):
        its.fit(*plane(lam=1.0), sampler=sampler)


@pytest.mark.parametrize(
    ("kind", "setting"),
    [(its.Exact, "budget"), (its.Grid, "points"), (its.Variational, "max_steps")],
)
@pytest.mark.parametrize("value", [0, "many"])
def test_bad_settings_are_named(kind, setting, value):
    with pytest.raises(its.InputError, match=setting):
        kind(**{setting: value})
