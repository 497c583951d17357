"""The model on a user's logs, with a row for each datum, for NumPyro's own tools."""

import warnings
from typing import Any

import jax
import numpy as np
import numpyro
from numpyro import handlers

from ppl_its.errors import InferenceWarning
from ppl_its.inference.fast.building import build_evidence, with_estimates
from ppl_its.inference.fast.task_building import task_model
from ppl_its.model.assembly import median_of
from ppl_its.model.hyperpriors import draw_parameters, relative_spread
from ppl_its.model.model import ChoiceData, Data, model
from ppl_its.model.spec import ModelSpec
from ppl_its.model.tasks import layout_of
from ppl_its.problem import Bandit, Demos, History, Problem
from ppl_its.problem.checks import is_prior
from ppl_its.runtime.compiling import lenient
from ppl_its.runtime.linalg import row_squares
from ppl_its.runtime.private_names import active_handlers


@lenient()
def numpyro_model(
    bandit: Bandit, demos: Demos = None, history: History | None = None, *, observed: bool = True
) -> None:
    """The model whose posterior is Eq. 3.1: θ, the beliefs, the choices and the rewards.

    Hand it to NumPyro's `MCMC`, or with `observed=False` to `Predictive`. Beside `theta` and the
    parameters of its prior, its sites are those of `likelihood`.
    """
    problem, spec = _built(bandit, demos, history, across_tasks=True)
    data = data_of(problem, observed=observed)
    run_model(spec, data if problem.tasks is None else with_tasks(data, problem, spec))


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
    problem, spec = _built(bandit, demos, history)
    if prior_scale is None:
        prior_scale = _scale_of(theta, problem, spec)
    run_model(spec, data_of(problem, observed=observed), theta, prior_scale)


def _built(
    bandit: Bandit, demos: Demos, history: History | None, *, across_tasks: bool = False
) -> tuple[Problem, ModelSpec]:
    with jax.core.eval_context():  # The caller may be tracing, and all this is constant.
        problem = Problem.of(bandit, demos, history, across_tasks=across_tasks)
        if problem.tasks is not None:
            return problem, task_model(problem)
        problem = with_estimates(problem)
        return problem, build_evidence(problem).model


def run_model(spec: ModelSpec, data: Data, theta: Any = None, prior_scale: Any = None) -> None:
    """The model, with each of the experts' and groups' sites also stacked under its bare name."""
    parameters = draw_parameters(spec, prior_scale)
    belief = model(spec, data, parameters, theta)["belief"]
    if spec.experts:
        stacks = {"belief": belief, "beta": parameters.beta, "lam": parameters.lam}
        stacks |= {k: getattr(parameters, k) for k in ("bias", "lapse") if k in spec.inferred}
        if spec.num_tasks:  # Each expert has as many beliefs as they have tasks.
            del stacks["belief"]
        for name, values in (stacks | parameters.personal).items():
            numpyro.deterministic(name, values)


def data_of(problem: Problem, *, observed: bool = True) -> Data:
    # Arrays of objects, since the logs differ in length.
    decisions, rows = ChoiceData(*np.full((5, len(problem.demos)), None)), problem.rows
    for j, log in enumerate(problem.demos):
        options, shape = problem.options(j), (len(log), problem.options(j).shape[-2])
        decisions.options[j] = options if options.ndim == 3 else None
        decisions.offered[j] = np.ones(shape, bool) if log.available is None else log.available
        decisions.chosen[j] = problem.chosen[j] if observed else None
        decisions.counts[j] = log.counts
    data = Data(problem.bandit.options, decisions, counts=rows.weights)
    if not len(rows.arms):
        return data
    return data._replace(
        pull_values=lambda theta, _: rows.means(problem.bandit, theta),
        rewards=rows.rewards if observed else None,
        noise_ratios=rows.noise_ratios,
    )


def with_tasks(data: Data, problem: Problem, spec: ModelSpec) -> Data:
    """`data_of` a problem, with the task of each row."""
    assert problem.tasks is not None and data.decisions is not None
    cells, visits = layout_of(problem, spec)
    for j, own in enumerate(visits):
        data.decisions.visits[j] = own
    if data.pull_values is None:
        return data._replace(cells=cells)
    design, tasks = np.asarray(problem.rows.design(problem.bandit)), problem.tasks.of_rewards
    return data._replace(cells=cells, pull_values=lambda theta, _: (theta[tasks] * design).sum(-1))


def _scale_of(theta: Any, problem: Problem, spec: ModelSpec) -> Any:
    """From the site that gave `theta`, which every inference method records in a trace."""
    for handler in active_handlers():
        for site in handler.trace.values() if isinstance(handler, handlers.trace) else ():
            if site["type"] == "sample" and site["value"] is theta:
                return relative_spread(site["fn"], spec.prior_root)
    scale = problem.bandit.prior_scale
    if is_prior(scale):
        with jax.core.eval_context():
            return median_of(scale)
    unset = scale == 1 and (row_squares(spec.prior_root) == 1).all()
    relative = spec.num_groups or any(x.beta is None or x.lam is None for x in problem.experts)
    if unset and relative:
        warnings.warn(
            "likelihood cannot see the prior that theta came from, and takes its sd to be 1, which "
            "sets the unit of the experts' competence. Pass that sd as prior_scale=.",
            InferenceWarning,
            stacklevel=3,
        )
    return scale
