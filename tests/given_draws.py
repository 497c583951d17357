"""A posterior that holds given draws, so that predictions can be tested without a sampler."""

from ppl_its.inference.targets import target_of
from ppl_its.posterior.fitting import checked_posterior
from ppl_its.problem import Problem
from ppl_its.samplers.registry import resolve


def at_draws(bandit, demos, history, samples, *, model=None, stats=None):
    """`samples` have the shape (chain, draw, ...). It is checked as a fit is, but does not warn."""
    problem = Problem.of(bandit, demos, history)
    target = target_of(problem, model=model)
    return checked_posterior(problem, target, resolve("elliptical"), dict(samples), stats or {}, 0)
