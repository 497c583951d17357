"""The model on a user's logs, with a row for each datum, for NumPyro's own tools."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from numpyro import handlers
from numpyro.primitives import Messenger, apply_stack

from ppl_its.errors import InferenceWarning
from ppl_its.inference.estimates import with_estimates
from ppl_its.model.cohorts import median_of
from ppl_its.model.handlers import Message, repeated
from ppl_its.model.hyperpriors import draw_parameters, relative_spread
from ppl_its.model.layout import spec_of
from ppl_its.model.model import model
from ppl_its.model.parameters import Parameters
from ppl_its.model.spec import ModelSpec
from ppl_its.problem import Bandit, Decisions, Demos, History, Problem, Table
from ppl_its.problem.checks import is_prior
from ppl_its.runtime.compiling import lenient
from ppl_its.runtime.process import active_handlers


class Given(NamedTuple):
    """The arguments of a call of `likelihood`."""

    bandit: Bandit
    demos: Demos
    history: History | None


class ModelJob(NamedTuple):
    """What a call runs. A target that holds other data by now puts its own job in that place."""

    spec: ModelSpec
    table: Table
    spans: list[slice] | None  # each expert's decisions; None for one site `choices` for all
    # The log-likelihood of rewards that are kept as sums, and so are not in the table.
    sums: Callable[[Array, Parameters], Array] | None = None


@lenient()
def numpyro_model(
    bandit: Bandit, demos: Demos = None, history: History | None = None, *, observed: bool = True
) -> None:
    """The model whose posterior is Eq. 3.1: θ, the beliefs, the choices and the rewards.

    Hand it to NumPyro's `MCMC`, or with `observed=False` to `Predictive`. Beside `theta` and the
    parameters of its prior, its sites are those of `likelihood`.
    """
    _run(_job(Given(bandit, demos, history), observed=observed))


@lenient()
def likelihood(
    theta: ArrayLike,
    bandit: Bandit,
    demos: Demos = None,
    history: History | None = None,
    *,
    prior_scale: ArrayLike | None = None,
    observed: bool = True,
) -> None:
    """All of `numpyro_model` that follows θ, for a model with a prior of its own.

    θ has shape (d,), or (T, d) if the logs have several tasks, in the natural order of their names.
    Expert j has the sites `error_j`, `choices_j` and, where inferred, `beta_j`, `lam_j`, `lapse_j`
    and the parameters of their parts; group g has `bias_g`. The same names without a number stack
    them. `rewards` holds each expert's recorded rewards in turn and then the history's.

    `prior_scale` is the spread of θ's prior, in units of the root of the bandit's `prior_cov`. It
    is the unit of an inferred competence and of a shared error. By default it is read off the
    distribution that `theta` was sampled from.
    """
    job = _job(Given(bandit, demos, history), observed=observed)
    if prior_scale is None:
        prior_scale = _scale_of(theta, bandit, job.spec)
    _run(job, jnp.asarray(theta), jnp.asarray(prior_scale, float))


def problem_of(given: Given) -> Problem:
    with jax.core.eval_context():  # The caller may be tracing, and all this is constant.
        return with_estimates(Problem.of(*given))


def job_of(given: Given) -> ModelJob:
    problem = problem_of(given)
    with jax.core.eval_context():
        spec = spec_of(problem, problem.decisions)
    table = problem.table(problem.decisions)
    return ModelJob(spec, table, problem.decisions.spans(spec.num_experts))


def _job(given: Given, *, observed: bool) -> ModelJob:
    message = {"type": "job", "fn": job_of, "args": (given,), "kwargs": {}, "value": None}
    job: ModelJob = apply_stack(message)["value"]
    if observed:
        return job
    actions, decisions, pulls = job.table.actions, job.table.decisions, job.table.pulls
    decisions = decisions and decisions._replace(choice=None)
    pulls = pulls and pulls._replace(rewards=None)  # type: ignore[arg-type]
    return job._replace(table=Table(actions, decisions, pulls))


def _run(job: ModelJob, theta: Array | None = None, prior_scale: Array | None = None) -> None:
    """The model, with each of the experts' and groups' sites also stacked under its bare name."""
    spec, decisions = job.spec, job.table.decisions
    parameters = draw_parameters(spec, prior_scale)
    with _ByExpert(spec, holds_choices=job.spans is not None) as seen:
        model(spec, job.table, parameters, theta)
    if seen.rule is not None:
        assert decisions is not None and job.spans is not None
        _choose_by_expert(seen.rule, decisions, job.spans)
    if job.sums is not None:
        parameters = parameters.with_task_scales(seen.sites)
        numpyro.factor(
            "rewards", job.sums(seen.sites["theta"] if theta is None else theta, parameters)
        )
    if spec.experts:
        sites = parameters.by_site()
        inferred = (name for name in ("bias", "lapse") if name in spec.inferred)
        for name in ("beta", "lam", *inferred, *parameters.personal):
            numpyro.deterministic(name, sites[name])


class _ByExpert(Messenger):
    """Gives each expert of one task a site for their error, and holds the choices back."""

    def __init__(self, spec: ModelSpec, *, holds_choices: bool) -> None:
        super().__init__()
        self.spec, self.holds_choices = spec, holds_choices
        self.rule: dist.Distribution | None = None
        self.sites: dict[str, Array] = {}

    def __enter__(self) -> "_ByExpert":
        super().__enter__()
        return self

    def process_message(self, message: Message) -> None:
        name = message.get("name")
        if name == "error" and not self.spec.num_tasks:
            message.update(stop=True, value=self._errors(message))
        elif name == "belief" and self.spec.num_tasks:  # There are about as many as rows.
            message["stop"] = True
        elif name == "choices" and self.holds_choices:
            self.rule = message["fn"]
            message.update(stop=True, value=jnp.zeros(self.rule.batch_shape, int))

    def postprocess_message(self, message: Message) -> None:
        if message["type"] == "sample":
            self.sites[message["name"]] = message["value"]

    def _errors(self, message: Message) -> Array:
        errors = [jnp.zeros(self.spec.dim)] * self.spec.num_experts
        for j in np.flatnonzero(self.spec.has_gaussian_belief):
            errors[j] = numpyro.sample(f"error_{j}", message["fn"], infer={"is_noise": True})
        return jnp.stack(errors)


def _choose_by_expert(rule: dist.Distribution, decisions: Decisions, spans: list[slice]) -> None:
    for j, rows in enumerate(spans):
        if rows.stop == rows.start:
            continue
        if isinstance(rule, dist.CategoricalProbs):
            own_rule = dist.Categorical(probs=rule.probs[rows])
        else:
            own_rule = dist.Categorical(logits=rule.logits[rows])
        own = decisions.take(rows)
        with numpyro.plate(f"decision_{j}", own.num_rows), repeated(own.weight):
            numpyro.sample(f"choices_{j}", own_rule, obs=own.choice)


def _scale_of(theta: ArrayLike, bandit: Bandit, spec: ModelSpec) -> ArrayLike:
    """From the site that gave `theta`, which every inference method records in a trace."""
    for handler in active_handlers():
        for site in handler.trace.values() if isinstance(handler, handlers.trace) else ():
            if site["type"] == "sample" and site["value"] is theta:
                return relative_spread(site["fn"], spec.prior_root)
    scale = bandit.prior_scale
    if is_prior(scale):
        with jax.core.eval_context():
            return median_of(scale)
    is_unit = scale == 1 and np.all(bandit.prior_cov.diagonal() == 1)
    defaults = {name for x in spec.experts for name in x.centres if name not in x.priors}
    needs_unit = spec.num_groups or defaults & {"beta", "lam", "signal"}
    if is_unit and needs_unit:
        warnings.warn(
            "likelihood cannot see the prior that theta came from, and takes its sd to be 1, which "
            "sets the unit of the experts' competence. Pass that sd as prior_scale=.",
            InferenceWarning,
            stacklevel=3,
        )
    return scale
