"""The model of Hao et al. (2023), as one NumPyro function.

`numpyro_model` runs it on a user's logs, `simulation/worlds.py` draws worlds from it, and the fast
route runs it without data and adds their likelihood from sufficient statistics.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array

from ppl_its.model import priors, tasks
from ppl_its.model.handlers import for_each
from ppl_its.model.hyperpriors import draw_parameters, theta_prior
from ppl_its.model.parameters import Parameters, Person
from ppl_its.model.spec import Cohort, ModelSpec, Sample
from ppl_its.runtime.linalg import apply


class ChoiceData(NamedTuple):
    """One expert's N decisions, or with a leading axis every expert's."""

    options: Any  # (N, K, d); None where they are always `Data.actions`
    offered: Any  # (N, K) booleans
    chosen: Any  # (N,); None to draw them
    counts: Any = None  # (N,): how many alike decisions each stands for; None for one
    visits: Any = None  # `tasks.Visits`, where there are several tasks


class Data(NamedTuple):
    """The experts' decisions, and the n pulls whose reward was recorded. Both may be absent."""

    actions: Any = None  # (K, d)
    decisions: ChoiceData | None = None
    # (n,): a·θ of each pull, given θ and the experts' choices (J, N).
    pull_values: Callable[[Array, Any], Array] | None = None
    rewards: Any = None  # (n,); None to draw them
    counts: Any = None  # (n,), as for decisions
    noise_ratios: Any = None  # (n,): factors on the noise sd; None for 1
    cells: tasks.Cells | None = None  # where there are several tasks


def model(
    spec: ModelSpec, data: Data, parameters: Parameters | None = None, theta: Array | None = None
) -> Sample:
    """The joint distribution whose posterior is Eq. 3.1. A caller may bring its first two lines."""
    if parameters is None:  # β, λ, the noise and their like: each a number, or drawn from a prior
        parameters = draw_parameters(spec)
    if spec.num_tasks:  # Beyond the paper, the same experts may come back in many tasks,
        theta = tasks.draw_thetas(spec, parameters)
    elif theta is None:
        theta = numpyro.sample("theta", theta_prior(spec, parameters))

    shared_error = jnp.zeros((0, spec.dim))
    # and a group of them may make one mistake together, in each of its tasks.
    if count := spec.num_groups if data.cells is None else len(data.cells.group):
        with numpyro.plate("group", count):
            shared_error = numpyro.sample("shared_error", priors.standard_normal(spec.dim))

    def expert(cohort: Cohort, person: Person, centre: Any, log: ChoiceData | None) -> Sample:
        if log is None or log.visits is None:
            belief = draw_belief(cohort, person, centre)
        else:
            belief = tasks.draw_beliefs(spec, person, centre, log.visits)
        if log is None or not len(log.offered):
            return {"belief": belief}
        options = data.actions if log.options is None else log.options
        with numpyro.plate("decision", len(log.offered)), _repeated(log.counts):
            rule = choice(cohort, person, belief, options, log.offered)
            return {"belief": belief, "choices": numpyro.sample("choices", rule, obs=log.chosen)}

    if data.cells is None:
        centres: Any = belief_centres(spec, parameters, theta, shared_error)
    else:
        centres = tasks.belief_centres(spec, parameters, theta, shared_error, data.cells)
    sites = for_each(spec.experts, expert, people(spec, parameters), centres, data.decisions)

    if data.pull_values is not None:
        values = data.pull_values(theta, sites.get("choices"))
        with numpyro.plate("pull", len(values)), _repeated(data.counts):
            reward = spec.family.distribution(values, parameters.of_pulls(data.noise_ratios))
            sites["rewards"] = numpyro.sample("rewards", reward, obs=data.rewards)
    return {"theta": theta, "shared_error": shared_error, "belief": centres} | sites


def draw_belief(cohort: Cohort, person: Person, centre: Array) -> Array:
    """Section 2.1: ϑ ~ N(θ, belief_cov / λ²), where `centre` is θ plus any shared error."""
    if cohort.belief is not None:
        return numpyro.sample("belief", cohort.belief.given(person.own, centre))
    error = apply(person.error_root, numpyro.sample("error", priors.standard_normal(len(centre))))
    # At λ = 0 the belief has nothing to do with θ.
    return jnp.where(person.lam > 0, centre, 0.0) + person.error_scale * error


def choice(cohort: Cohort, person: Person, belief: Array, options: Any, offered: Array) -> Any:
    """Eq. 2.1: P(a) ∝ exp(β a·ϑ), among the options (..., K, d) that are `offered` (..., K).

    `options` is None for independent arms.
    """
    weights = person.beta * belief
    logits = weights if options is None else apply(options, weights)
    logits, offered = jnp.broadcast_to(logits, offered.shape), jnp.asarray(offered)
    if cohort.choice is not None:
        return cohort.choice.given(person.own, logits, offered)
    softmax = dist.Categorical(logits=jnp.where(offered, logits, -1e30))
    if not cohort.lapses:
        return softmax
    at_random = offered / offered.sum(-1, keepdims=True)
    return dist.Categorical(probs=(1 - person.lapse) * softmax.probs + person.lapse * at_random)


def belief_centres(spec: ModelSpec, parameters: Parameters, theta: Array, shared: Array) -> Array:
    """(J, d): θ plus each expert's lean, and share of the groups' standardised errors (G, d)."""
    sizes = parameters.prior_scale * parameters.bias[:, None]
    errors = sizes * apply(spec.prior_root, shared)
    centres = theta[None, :] + (spec.loading[:, :, None] * errors[:, None, :]).sum(0)
    return centres if spec.lean is None else centres + spec.lean


def people(spec: ModelSpec, parameters: Parameters) -> Person:
    beta, lam = parameters.beta, parameters.lam
    scale = priors.error_scale(lam, spec.follows_prior, parameters.prior_scale)
    scale = jnp.where(lam > 0, scale, priors.blind_scale(beta, spec.option_variances))
    scale = scale * tasks.orientation(parameters) if spec.num_tasks else scale
    beta = spec.family.sign * beta  # Of costs, an expert prefers the low ones.
    return Person(beta, lam, parameters.lapse, scale, spec.belief_root, parameters.personal)


def _repeated(counts: Any) -> AbstractContextManager[Any]:
    return nullcontext() if counts is None else numpyro.handlers.scale(scale=counts)
