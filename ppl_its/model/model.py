"""The model of Hao et al. (2023), as one NumPyro function on the tables of `problem/table.py`.

Fits, agents, simulated worlds, calibration and predictions all run it. Sums stand in for it only
while they give the same density, which `inference/targets.py` finds out.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from jaxtyping import Bool, Float, Int

from ppl_its.model import crowds, learning, tasks
from ppl_its.model.handlers import for_each, for_rules, log_chances, noise, repeated
from ppl_its.model.hyperpriors import draw_parameters, people, theta_prior
from ppl_its.model.own_value import own_values
from ppl_its.model.parameters import Parameters, Person
from ppl_its.model.spec import Beliefs, Cohort, ModelSpec, Sample
from ppl_its.problem.table import Decisions, Options, Rows, Silences, Table
from ppl_its.runtime.arrays import AnyArray
from ppl_its.runtime.index import take_rows
from ppl_its.runtime.linalg import apply


def model(
    spec: ModelSpec, table: Table, parameters: Parameters | None = None, theta: Array | None = None
) -> None:
    """The joint distribution whose posterior is Eq. 3.1. A caller may bring its first two steps."""
    if parameters is None:  # β, λ, the noise and their like: each a number, or drawn from a prior
        parameters = draw_parameters(spec)
    if theta is None:
        parameters = tasks.draw_levels_and_scales(spec, parameters)
        theta = draw_theta(spec, parameters)
    thetas = jnp.reshape(theta, (-1, spec.dim))  # A row for each task. The paper has one.
    truths = tasks.in_usual_scale(spec, parameters, thetas)

    if spec.experts:
        experts = people(spec, parameters)
        slants = draw_slants(spec, parameters)
        grounds = grounds_of(spec, parameters, spec.beliefs, truths, slants.shared_error)
        centres = slants.leaning(grounds, spec.beliefs)
        beliefs = numpyro.deterministic("belief", draw_beliefs(spec, parameters, experts, centres))

    if (decisions := table.decisions) is not None and decisions.num_rows:
        chooser = experts.take(decisions.expert)
        believed = value(spec, beliefs, decisions.belief, decisions.options, decisions.offered)
        logits = chooser.beta[:, None] * spec.family.appeal(believed, parameters)
        if spec.has_learning:
            logits = learned(spec, parameters, decisions, grounds, logits)
        rule = for_rules(spec.experts, choice, decisions.expert, chooser, logits, decisions.offered)
        with numpyro.plate("decision", decisions.num_rows), repeated(decisions.weight):
            numpyro.sample("choices", rule, obs=decisions.choice)

    if (pulls := table.pulls) is not None and len(pulls.arms):
        values = pulled_values(spec, thetas, pulls, table.actions)
        reward = spec.family.distribution(values, parameters.of_pulls(pulls))
        with numpyro.plate("pull", len(pulls.arms)), repeated(pulls.weights):
            numpyro.sample("rewards", reward, obs=pulls.rewards)

    if (answers := table.answers) is not None:
        assert table.actions is not None
        values = spec.family.appeal(value(spec, truths, answers.task, table.actions), parameters)
        fit = crowds.log_chance_of_answers(spec, parameters, answers, spec.family.sign * values)
        numpyro.factor("answers", fit)

    if (silences := table.silences) is not None:
        assert table.actions is not None
        picks = unspoken_picks(spec, parameters, silences, truths, slants, table.actions)
        numpyro.factor("silences", crowds.log_chance_of_silences(silences, picks))


def value(
    spec: ModelSpec,
    thetas: Float[Array, "B d"],
    whose: Int[AnyArray, " N"] | None,
    options: Options,
    offered: Bool[AnyArray, "N K"] | None = None,
) -> Float[Array, "N K"]:
    """What each option is worth at the rows `whose` of `thetas`, or at each row: by default a·θ.

    Rewards follow it at θ, and experts at their belief.
    """
    if spec.value is not None:
        return own_values(spec.value, thetas, whose, options, offered)
    return apply(options, take_rows(thetas, whose))


def choice(
    cohort: Cohort, person: Person, logits: Float[Array, "... K"], offered: Bool[Array, "... K"]
) -> dist.Distribution:
    """Eq. 2.1: P(a) ∝ exp(β a·ϑ) among the options on offer, unless the expert lapses."""
    if cohort.choice is not None:
        return cohort.choice.given(person.own, logits, offered)
    softmax = dist.Categorical(logits=jnp.where(offered, logits, -1e30))
    if not cohort.lapses:
        return softmax
    at_random = offered / offered.sum(-1, keepdims=True)
    lapse = person.lapse[..., None]
    return dist.Categorical(probs=(1 - lapse) * softmax.probs + lapse * at_random)


def draw_theta(spec: ModelSpec, parameters: Parameters) -> Float[Array, "*tasks d"]:
    """Beyond the paper, tasks each have a θ, about a mean that they share."""
    if spec.has_task_means:
        return numpyro.sample("theta", tasks.theta_prior(spec, parameters))
    prior = theta_prior(spec, parameters)
    return numpyro.sample("theta", prior, sample_shape=spec.theta_shape[:-1])


class Slants(NamedTuple):
    """What draws the experts' beliefs away from θ, beside their own errors."""

    shared_error: Float[Array, "cells d"]  # of a group in a task, standardised
    leans: Float[Array, "J d"] | None  # of an expert in every task

    def leaning(self, grounds: Float[Array, "B d"], beliefs: Beliefs) -> Float[Array, "B d"]:
        return grounds if self.leans is None else grounds + take_rows(self.leans, beliefs.expert)


def draw_slants(spec: ModelSpec, parameters: Parameters) -> Slants:
    shared_error = noise("shared_error", len(spec.beliefs.cell_group), spec.dim)
    if not spec.has_habits:
        return Slants(shared_error, spec.lean)
    fashion = noise("fashion", None, spec.dim) if spec.has_fashion else None
    habits = tasks.leans(spec, parameters, noise("lean", spec.num_experts, spec.dim), fashion)
    return Slants(shared_error, habits if spec.lean is None else habits + spec.lean)


def grounds_of(
    spec: ModelSpec,
    parameters: Parameters,
    beliefs: Beliefs,
    thetas: Float[Array, "T d"],
    shared_error: Float[Array, "cells d"],
) -> Float[Array, "B d"]:
    """θ, plus the expert's share of the mistake that their group makes in that task."""
    grounds = take_rows(thetas, beliefs.task)
    if not len(beliefs.cell_group):
        return grounds
    sds = take_rows(parameters.prior_scale * parameters.bias, beliefs.cell_group)
    mistakes = sds[:, None] * parameters.stretched(apply(spec.prior_root, shared_error))
    mistakes = jnp.pad(mistakes, [(0, len(beliefs.cell_task) - len(sds)), (0, 0)])
    share = beliefs.share
    if "conformity" in parameters.personal:
        share = share * take_rows(parameters.personal["conformity"], beliefs.expert)
    return grounds + share[:, None] * take_rows(mistakes, beliefs.cell)


def learned(
    spec: ModelSpec,
    parameters: Parameters,
    decisions: Decisions,
    grounds: Float[Array, "B d"],
    first: Float[Array, "N K"],
) -> Float[Array, "N K"]:
    """Beyond the paper, the logits that an expert's earlier pulls have made of their `first` ones.

    Rewards that the log lacks are taken to have shown the `grounds`. So choices never tell more
    than those, and a group's mistake stays in doubt until rewards are logged.
    """
    seen = decisions.with_rows_of_experience().experience
    if seen is None:  # These are first choices.
        return first
    appeal = None
    if seen.unlogged is not None:
        values = value(spec, grounds, decisions.belief, decisions.options, decisions.offered)
        appeal = spec.family.appeal(values, parameters)
    return learning.logits(
        spec, parameters, seen, decisions.expert, decisions.task, first, appeal, decisions.offered
    )


def unspoken_picks(
    spec: ModelSpec,
    parameters: Parameters,
    silences: Silences,
    thetas: Float[Array, "T d"],
    slants: Slants,
    actions: Options,
) -> Float[Array, "S T K"]:
    """The log chances of a one-sided expert's lone choice in every task."""
    visits = spec.every_visit(silences.expert)
    holder = people(spec, parameters).take(visits.expert)
    grounds = grounds_of(spec, parameters, visits, thetas, slants.shared_error)
    believed = value(spec, _blurred(holder, slants.leaning(grounds, visits), visits), None, actions)
    logits = holder.beta[:, None] * spec.family.appeal(believed, parameters)
    rule = for_rules(spec.experts, choice, visits.expert, holder, logits, None)
    return log_chances(rule, len(actions)).reshape(len(silences.expert), len(thetas), -1)


def draw_beliefs(
    spec: ModelSpec, parameters: Parameters, experts: Person, centres: Float[Array, "B d"]
) -> Float[Array, "B d"]:
    """Section 2.1: ϑ ~ N(centre, belief_cov / λ²), for each expert in each task."""
    beliefs = spec.beliefs
    holder = experts.take(beliefs.expert)
    # At λ = 0 the belief has nothing to do with θ.
    centres = jnp.where(holder.lam[:, None] > 0, centres, 0.0)

    drawn = slice(beliefs.num_drawn)
    centre = centres[drawn]
    scale = parameters.stretched(holder.error_scale[drawn, None])
    error = noise("error", beliefs.num_drawn, spec.dim, centre=centre, scale=scale)
    gaussian = centre + scale * apply(beliefs.root, error)

    found = jnp.concatenate([gaussian, _blurred(holder, centres, beliefs)])
    if all(cohort.belief is None for cohort in beliefs.cohorts):
        return found
    return for_each(beliefs.cohorts, _own_belief, holder, centres, found)["belief"]


def _blurred(holder: Person, centres: Float[Array, "B d"], beliefs: Beliefs) -> Array:
    """A belief that serves one choice has its error integrated out, which blurs that choice."""
    lone = slice(beliefs.num_drawn, None)
    blur = tasks.attenuation(holder.beta[lone] * holder.error_scale[lone], beliefs.lone_variance)
    return blur[:, None] * centres[lone]


def _own_belief(cohort: Cohort, person: Person, centre: Array, gaussian: Array) -> Sample:
    if cohort.belief is None:
        return {"belief": gaussian}
    return {"belief": numpyro.sample("belief", cohort.belief.given(person.own, centre))}


def pulled_values(
    spec: ModelSpec, thetas: Float[Array, "T d"], pulls: Rows, actions: Options | None
) -> Float[Array, " n"]:
    """The value of the option behind each reward."""
    if pulls.features is not None:
        counts = None if pulls.weights is None else pulls.weights[:, None] > 0
        return value(spec, thetas, pulls.tasks, pulls.features[:, None, :], counts)[:, 0]
    assert actions is not None
    cell = pulls.arms if pulls.tasks is None else pulls.tasks * len(actions) + pulls.arms
    return take_rows(value(spec, thetas, None, actions).ravel(), cell)
