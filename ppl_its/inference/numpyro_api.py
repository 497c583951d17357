"""The program with a site for each expert and a row for each datum, for NumPyro's own tools."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import handlers, primitives

from ppl_its.errors import InferenceWarning
from ppl_its.inference.fast.building import build_evidence, with_estimates
from ppl_its.model import model as program
from ppl_its.model.assembly import median_of
from ppl_its.model.handlers import one_by_one
from ppl_its.model.parameters import Parameters
from ppl_its.model.spec import Model
from ppl_its.problem import Bandit, Demos, History, Problem
from ppl_its.problem.checks import is_prior
from ppl_its.runtime.compiling import lenient
from ppl_its.runtime.linalg import row_squares


@lenient()
def numpyro_model(
    bandit: Bandit, demos: Demos = None, history: History | None = None, *, observed: bool = True
) -> None:
    """The joint distribution of θ, the beliefs, the choices and the rewards.

    Hand it to NumPyro's `MCMC`, or with `observed=False` to `Predictive`. Beside `theta` and the
    parameters of its prior, its sites are those of `likelihood`.
    """
    problem, model = _built(bandit, demos, history)
    parameters = program.draw_parameters(model, one_by_one)
    _observe(problem, model, parameters, program.draw_theta(model, parameters), observed)


@lenient()
def likelihood(
    theta: Any,
    bandit: Bandit,
    demos: Demos = None,
    history: History | None = None,
    *,
    prior_scale: Any = None,
    observed: bool = True,
) -> None:
    """All of `numpyro_model` that follows θ, for a model with a prior of its own.

    Expert j has the sites `error_j`, `choices_j` and, where inferred, `beta_j`, `lam_j`, `lapse_j`
    and the parameters of their parts; group g has `bias_g`. The same names without a number stack
    them. `rewards` holds each expert's recorded rewards in turn and then the history's.

    `prior_scale` is the spread of θ's prior, in units of the root of the bandit's `prior_cov`. It
    is the unit of an inferred competence and of a shared error. By default it is read off the
    distribution that `theta` was sampled from.
    """
    problem, model = _built(bandit, demos, history)
    if prior_scale is None:
        prior_scale = _scale_of(theta, problem, model)
    parameters = program.draw_parameters(model, one_by_one, prior_scale)
    _observe(problem, model, parameters, theta, observed)


def _built(bandit: Bandit, demos: Demos, history: History | None) -> tuple[Problem, Model]:
    with jax.core.eval_context():  # The caller may be tracing, and all this is constant.
        problem = with_estimates(Problem.of(bandit, demos, history))
        return problem, build_evidence(problem).model


def _observe(
    problem: Problem, model: Model, parameters: Parameters, theta: Any, observed: bool
) -> None:
    belief = program.draw_beliefs(model, parameters, theta, one_by_one)
    if problem.demos:
        stacks = {"belief": belief, "beta": parameters.beta, "lam": parameters.lam}
        stacks |= {k: getattr(parameters, k) for k in ("bias", "lapse") if k in model.inferred}
        for name, values in (stacks | parameters.personal).items():
            numpyro.deterministic(name, values)
    cohorts = {j: cohort for cohort in model.experts for j in cohort.members}
    for j, log in enumerate(problem.demos):
        if len(log):
            options = problem.options(j)
            person = jax.tree.map(lambda x, j=j: x[j], program.people(parameters))
            offered = np.ones(options.shape[:-1], bool) if log.available is None else log.available
            fn = program.choice(cohorts[j], person, belief[j], options, jnp.asarray(offered))
            with numpyro.plate(f"decision_{j}", len(log)):
                numpyro.sample(f"choices_{j}", fn, obs=problem.chosen[j] if observed else None)
    if len(problem.rows.arms):
        fn = program.reward(model, parameters, problem.rows.means(problem.bandit, theta))
        with numpyro.plate("pull", len(problem.rows.arms)):
            numpyro.sample("rewards", fn, obs=problem.rows.rewards if observed else None)


def _scale_of(theta: Any, problem: Problem, model: Model) -> Any:
    """From the site that gave `theta`, which every inference method records in a trace."""
    for handler in reversed(primitives._PYRO_STACK):
        for site in handler.trace.values() if isinstance(handler, handlers.trace) else ():
            if site["type"] == "sample" and site["value"] is theta:
                return program.ratio(site["fn"], model.prior_root)
    scale = problem.bandit.prior_scale
    if is_prior(scale):
        with jax.core.eval_context():
            return median_of(scale)
    unset = scale == 1 and (row_squares(model.prior_root) == 1).all()
    relative = model.num_groups or any(x.beta is None or x.lam is None for x in problem.experts)
    if unset and relative:
        warnings.warn(
            "likelihood cannot see the prior that theta came from, and takes its sd to be 1, which "
            "sets the unit of the experts' competence. Pass that sd as prior_scale=.",
            InferenceWarning,
            stacklevel=3,
        )
    return scale
