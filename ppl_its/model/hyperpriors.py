"""Drawing the model's parameters: the prior's own, the rewards', and each expert's competence."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from jaxtyping import Float

from ppl_its.model import priors, shapes, tasks
from ppl_its.model.handlers import for_each
from ppl_its.model.parameters import Parameters, Person
from ppl_its.model.parts import stand_ins
from ppl_its.model.spec import Cohort, Matrices, ModelSpec, Sample
from ppl_its.runtime.linalg import apply, apply_transposed, row_squares


class _Known(NamedTuple):
    """What is known of an expert beforehand. A number that is inferred holds a placeholder."""

    beta: Array
    lam: Array
    lapse: Array
    personal: Sample  # their habit, conformity and learning, where any expert has those
    bias: Array  # their share of their group's
    trust: Array
    has_long_log: Array
    follows_prior: Array
    belief_root: Matrices
    option_variances: Array


class _Scores(NamedTuple):
    """The distributions of a pooled expert's standard scores, given the population's."""

    beta: dist.Distribution | None = None
    lam: dist.Distribution | None = None
    habit: dist.Distribution | None = None


def draw_parameters(spec: ModelSpec, prior_scale: Array | None = None) -> Parameters:
    """With `prior_scale`, θ's prior is the caller's own, and has no sites here."""
    parameters = _of_the_prior(spec, prior_scale)
    parameters = _with_block_scales(spec, parameters)
    parameters = _with_noise(spec, parameters)
    parameters = spec.family.draw(parameters)
    parameters = parameters._replace(own=parameters.own | _of_the_crowd_and_tasks(spec))

    def group(cohort: Cohort, bias: Array) -> Sample:
        return {"bias": _site(cohort, "bias", bias, priors.bias_prior(spec))}

    bias = for_each(spec.groups, group, spec.fixed.bias).get("bias", spec.fixed.bias)
    parameters = parameters._replace(bias=bias)
    return _with_competence(spec, parameters) if spec.experts else parameters


def theta_prior(spec: ModelSpec, parameters: Parameters) -> dist.Distribution:
    """Of one task."""
    if spec.prior is not None:
        return spec.prior.given(parameters.own, spec.dim)
    scale = parameters.stretched(parameters.prior_scale)
    return priors.Gaussian(spec, parameters.prior_mean, scale)


def people(spec: ModelSpec, parameters: Parameters) -> Person:
    """The experts, as their beliefs and their choices need them."""
    beta, lam = parameters.beta, parameters.lam
    scale = priors.error_scale(lam, spec.follows_prior, parameters.prior_scale)
    scale = jnp.where(lam > 0, scale, priors.blind_scale(beta, spec.variances_at(parameters)))
    scale *= tasks.orientation(parameters)
    parts = [part for x in spec.experts for part in (x.choice, x.belief) if part is not None]
    own = {name: parameters.personal[name] for part in parts for name in part.names}
    # Of costs, an expert prefers the low ones.
    return Person(spec.family.sign * beta, lam, parameters.lapse, scale, own)


def decisiveness(spec: ModelSpec, parameters: Parameters) -> Float[Array, " J"]:
    """The prior sd of an expert's first logits among the options."""
    experts = people(spec, parameters)
    bias = apply_transposed(spec.loading, parameters.bias)
    seen = _seen(bias * parameters.personal.get("conformity", 1.0), parameters.prior_scale)
    sd = priors.believed_sd(spec.variances_at(parameters), seen, experts.error_scale)
    return jnp.abs(experts.beta) * sd


def relative_spread(fn: dist.Distribution, root: Matrices) -> Float[Array, ""]:
    """How many times wider `fn` is than the Gaussian with the Cholesky factor `root`."""
    return jnp.exp(jnp.log(shapes.spread(fn) / jnp.sqrt(row_squares(root))).mean())


def _of_the_prior(spec: ModelSpec, prior_scale: Array | None) -> Parameters:
    fixed = spec.fixed._replace(own={})
    if prior_scale is not None:
        return fixed._replace(prior_scale=prior_scale)
    if spec.prior is None:
        mean = _site(spec.shared, "prior_mean", fixed.prior_mean)
        scale = _site(spec.shared, "prior_scale", fixed.prior_scale)
        return fixed._replace(prior_mean=mean, prior_scale=scale)
    fn, own = spec.prior.draw(spec.dim)
    mean = (shapes.location(fn) - spec.prior_mean).mean()
    scale = relative_spread(fn, spec.prior_root)
    return fixed._replace(prior_mean=mean, prior_scale=scale, own=own)


def _with_block_scales(spec: ModelSpec, parameters: Parameters) -> Parameters:
    if spec.blocks is None:
        return parameters
    scales = numpyro.sample("block_scale", priors.block_scale_prior(spec.blocks.shape[1]))
    stretch = jnp.exp(apply(spec.blocks, jnp.log(scales)))
    return parameters._replace(own=parameters.own | {"block_scale": scales}, stretch=stretch)


def _with_noise(spec: ModelSpec, parameters: Parameters) -> Parameters:
    noise_sd = _site(spec.shared, "noise_sd", spec.fixed.noise_sd)
    own = {}
    if spec.missed_squares is not None:
        spread = _site(spec.shared, "noise_spread", spec.fixed.own["noise_spread"])
        prior = priors.noise_prior(noise_sd, spread, spec.missed_squares)
        own = {"noise_spread": spread, "arm_noise": numpyro.sample("arm_noise", prior)}
    return parameters._replace(noise_sd=noise_sd, own=parameters.own | own)


def _of_the_crowd_and_tasks(spec: ModelSpec) -> Sample:
    own = {}
    if "population" in spec.shared.centres:
        traits = priors.standard_normal(len(priors.POPULATION))
        own["population"] = numpyro.sample("population", traits)
    if "learning_population" in spec.shared.centres:
        traits = priors.standard_normal(len(priors.RESPONSES))
        own["learning_population"] = numpyro.sample("learning_population", traits)
    if "hindsight_share" in spec.shared.centres:
        own["hindsight_share"] = numpyro.sample("hindsight_share", priors.hindsight_share_prior())
    if spec.num_tasks:
        share = spec.fixed.own["common_share"]
        own["common_share"] = _site(spec.shared, "common_share", share, priors.common_share_prior())
    if spec.has_task_scales:
        own["task_spread"] = _site(spec.shared, "task_spread", spec.fixed.own["task_spread"])
    if "level_spread" in spec.shared.centres:
        own["level_spread"] = numpyro.sample("level_spread", priors.level_spread_prior())
    return own


def _with_competence(spec: ModelSpec, parameters: Parameters) -> Parameters:
    known = _Known(
        beta=parameters.beta,
        lam=parameters.lam,
        lapse=parameters.lapse,
        personal=spec.fixed.personal,
        bias=apply_transposed(spec.loading, parameters.bias),
        trust=spec.trust,
        has_long_log=spec.has_long_log,
        follows_prior=spec.follows_prior,
        belief_root=spec.belief_root,
        option_variances=spec.variances_at(parameters),
    )
    drawn = for_each(spec.experts, partial(_draw_expert, spec, parameters), known)
    beta, lam, lapse = map(drawn.pop, ("beta", "lam", "lapse"))
    return parameters._replace(beta=beta, lam=lam, lapse=lapse, personal=drawn)


def _draw_expert(spec: ModelSpec, parameters: Parameters, cohort: Cohort, known: _Known) -> Sample:
    population = parameters.own.get("population") if cohort.pooled else None
    scores = _Scores(*priors.scores(population)) if cohort.pooled else _Scores()
    scale = parameters.prior_scale
    own: Sample = {}
    if (fixed := known.personal.get("conformity")) is not None:
        default = priors.conformity_prior()
        own["conformity"] = _site(cohort, "conformity", fixed, default, standardised=True)
        known = known._replace(bias=own["conformity"] * known.bias)
    if spec.num_tasks and "signal" in cohort.centres:
        own |= _by_signal(parameters, cohort, known, scores)
    else:
        own |= _by_decisiveness(spec, cohort, known, scores, scale)
    if spec.has_learning:
        own |= _responses(parameters, cohort, known)
    if "hindsight_share" in parameters.own:
        own.setdefault("hindsight", jnp.zeros(()))

    if spec.has_habits:
        error = priors.error_scale(own["lam"], known.follows_prior, scale)
        logit = tasks.habit_of_a_logit(own["beta"], error, scale, known.option_variances)
        default = priors.habit_prior(logit, scores.habit)
        own["habit"] = _site(cohort, "habit", known.personal["habit"], default, standardised=True)

    is_long = known.has_long_log if cohort.has_long_logs else None
    default = priors.lapse_prior(None if spec.num_tasks else population, is_long)
    own["lapse"] = _site(cohort, "lapse", known.lapse, default, standardised=cohort.pooled)
    if cohort.choice is not None:
        own |= cohort.choice.draw(*stand_ins("choice", spec.width, 0.0))[1]
    return own


def _by_decisiveness(
    spec: ModelSpec, cohort: Cohort, known: _Known, scores: _Scores, scale: Array
) -> Sample:
    """λ, and then β in the unit of what the expert believes."""
    own: Sample = {}
    if cohort.belief is None:
        default = priors.lam_prior(known.trust, scores.lam)
        lam = _site(cohort, "lam", known.lam, default, standardised=cohort.pooled)
    else:
        fn, own = cohort.belief.draw(spec.prior_mean)
        lam = 1 / relative_spread(fn, known.belief_root)
    error = priors.error_scale(lam, known.follows_prior, scale)
    sd = priors.believed_sd(known.option_variances, _seen(known.bias, scale), error)
    beta = _site(cohort, "beta", known.beta, priors.beta_prior(sd, scores.beta), standardised=True)
    return own | {"beta": beta, "lam": lam}


def _by_signal(parameters: Parameters, cohort: Cohort, known: _Known, scores: _Scores) -> Sample:
    """β and λ, from what a record over many tasks shows of them. See `tasks.py`."""
    scale = parameters.prior_scale
    default = priors.signal_prior(known.trust, scores.lam)
    signal = _site(cohort, "signal", None, default, standardised=True)
    own = {"signal": signal}
    if cohort.has_hindsight:  # Part of the signal is then no knowledge. See `learning.py`.
        own["hindsight"] = parameters.own["hindsight_share"] * signal
        signal = signal - own["hindsight"]
    default = priors.surplus_prior(signal, scores.beta)
    surplus = _site(cohort, "surplus", None, default, standardised=True)
    seen = _seen(known.bias, scale)
    beta, error = tasks.competence(signal, surplus, seen, known.option_variances)
    lam = jnp.where(known.follows_prior, scale, 1.0) / error
    return own | {"surplus": surplus, "beta": beta, "lam": lam}


def _responses(parameters: Parameters, cohort: Cohort, known: _Known) -> Sample:
    """How they respond to their earlier pulls. See `learning.py`."""
    population = parameters.own.get("learning_population") if cohort.pooled else None
    scores = [None] * len(priors.RESPONSES) if population is None else priors.scores(population)
    default = priors.learning_prior(scores[0])
    fixed = known.personal["learning"]
    own = {"learning": _site(cohort, "learning", fixed, default, standardised=True)}
    for name, score in zip(priors.REFLEXES, scores[1:], strict=True):
        default = priors.reflex_prior(score)
        own[name] = _site(cohort, name, jnp.zeros(()), default, standardised=True)
    return own


def _seen(bias: Array, scale: Array) -> Array:
    """The sd of θ plus the group's error."""
    return scale * jnp.hypot(1.0, bias)


def _site(
    cohort: Cohort,
    name: str,
    fixed: Array | None,
    default: dist.Distribution | None = None,
    **infer: bool,
) -> Array:
    """A parameter: fixed, or drawn from the user's prior, or from the default one."""
    if name not in cohort.centres:
        assert fixed is not None
        return fixed
    if name in cohort.priors:
        return numpyro.sample(name, cohort.priors[name].distribution())
    return numpyro.sample(name, default, infer=infer)
