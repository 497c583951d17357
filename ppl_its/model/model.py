"""The generative model, as a NumPyro program in four steps.

    parameters = draw_parameters(...)       competence, noise, and the parts' own
    theta = draw_theta(...)                 Section 2
    belief = draw_beliefs(...)              Section 2.1
    choice(...) and reward(...)             Eq. 2.1, and what an arm pays

Sampling, worlds, calibration and every predictive check run these functions, under different
handlers. `each` is the loop over experts; see `supply`.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array

from ppl_its.model import choice_rules, priors, shapes
from ppl_its.model.handlers import Each
from ppl_its.model.parameters import Parameters
from ppl_its.model.parts import stand_ins
from ppl_its.model.spec import Cohort, Model, joined
from ppl_its.runtime.linalg import apply, apply_transposed, row_squares


class Person(NamedTuple):
    """One expert's parameters, or with a leading axis every expert's."""

    beta: Array
    lam: Array
    lapse: Array
    own: dict[str, Array]


def people(parameters: Parameters) -> Person:
    return Person(parameters.beta, parameters.lam, parameters.lapse, parameters.personal)


def draw_parameters(model: Model, each: Each, prior_scale: Any = None) -> Parameters:
    """With `prior_scale`, θ's prior is the caller's own, and has no sites here."""
    fixed, shared, own = model.fixed, model.shared, dict[str, Array]()
    mean, scale = fixed.prior_mean, prior_scale
    if scale is None and model.prior is None:
        mean = _site(shared, "prior_mean", fixed.prior_mean)
        scale = _site(shared, "prior_scale", fixed.prior_scale)
    elif scale is None and model.prior is not None:
        fn, own = model.prior.draw(model.dim)
        mean, scale = (shapes.location(fn) - model.prior_mean).mean(), ratio(fn, model.prior_root)
    parameters = fixed._replace(prior_mean=mean, prior_scale=scale, own=own)
    parameters = parameters._replace(noise_sd=_site(shared, "noise_sd", fixed.noise_sd))
    parameters = model.family.draw(parameters)
    if "population" in shared.centres:
        population = numpyro.sample("population", _standard(len(priors.POPULATION)))
        parameters = parameters._replace(own=parameters.own | {"population": population})
    if model.groups:
        biases = [each(_draw_bias, x, (x, x.rows(fixed.bias))) for x in model.groups]
        parameters = parameters._replace(bias=joined(model.groups, biases))
    return _with_experts(model, parameters, each) if model.experts else parameters


def _draw_bias(row: tuple[Cohort, Array]) -> Array:
    return _site(row[0], "bias", row[1], priors.bias_prior())


def _with_experts(model: Model, parameters: Parameters, each: Each) -> Parameters:
    def draw(row: tuple) -> Person:
        cohort, (person, trust, is_long, bias, follows_prior, root, variances) = row
        population = parameters.own.get("population") if cohort.pooled else None
        pooled, own = priors.scores(population) if cohort.pooled else {}, {}
        if cohort.belief is None:
            lam = _site(cohort, "lam", person.lam, priors.lam_prior(trust, pooled.get("lam")))
        else:
            fn, own = cohort.belief.draw(model.prior_mean)
            lam = 1 / ratio(fn, root)
        error = priors.error_scale(lam, follows_prior, parameters.prior_scale)
        sd = priors.believed_sd(variances, parameters.prior_scale * jnp.sqrt(1 + bias**2), error)
        default = priors.beta_prior(sd, pooled.get("decisiveness"))
        beta = _site(cohort, "beta", person.beta, default, unitless=True)
        default = priors.lapse_prior(population, is_long if cohort.has_long_logs else None)
        lapse = _site(cohort, "lapse", person.lapse, default)
        if cohort.choice is not None:
            own = own | cohort.choice.draw(*stand_ins("choice", model.width, 0.0))[1]
        return Person(beta, lam, lapse, own)

    bias = apply_transposed(model.loading, parameters.bias)
    shape = (model.follows_prior, model.belief_root, model.option_variances)
    columns = (people(parameters), model.trust, model.has_long_log, bias, *shape)
    drawn = [each(draw, cohort, (cohort, cohort.rows(columns))) for cohort in model.experts]
    names = sorted({name for person in drawn for name in person.own})
    beta, lam, lapse = (joined(model.experts, [x[at] for x in drawn]) for at in range(3))
    personal = {name: joined(model.experts, [x.own.get(name) for x in drawn]) for name in names}
    return parameters._replace(beta=beta, lam=lam, lapse=lapse, personal=personal)


def theta_prior(model: Model, parameters: Parameters) -> Any:
    if model.prior is not None:
        return model.prior.given(parameters.own, model.dim)
    return priors.Gaussian(model, parameters.prior_mean, parameters.prior_scale)


def draw_theta(model: Model, parameters: Parameters) -> Array:
    return numpyro.sample("theta", theta_prior(model, parameters))


def draw_beliefs(model: Model, parameters: Parameters, theta: Array, each: Each) -> Array:
    """(J, d): ϑⱼ = θ + bias × δ(group) + errorⱼ / λⱼ, or a draw from the expert's belief part."""

    def draw(row: tuple) -> Array:
        cohort, (person, centre, follows_prior, root, variances) = row
        if cohort.belief is not None:
            return numpyro.sample("belief", cohort.belief.given(person.own, theta))
        error = apply(root, numpyro.sample("error", _standard(model.dim)))
        scale = priors.error_scale(person.lam, follows_prior, parameters.prior_scale)
        blind = priors.blind_scale(person.beta, variances) * error
        return jnp.where(person.lam > 0, centre + scale * error, blind)

    if not model.experts:
        return jnp.zeros((0, model.dim))
    shared = jnp.zeros((0, model.dim))
    if model.num_groups:
        shared = numpyro.sample("shared_error", _standard(model.num_groups, model.dim))
    shape = (model.follows_prior, model.belief_root, model.option_variances)
    columns = (people(parameters), belief_centres(model, parameters, theta, shared), *shape)
    return joined(model.experts, [each(draw, x, (x, x.rows(columns))) for x in model.experts])


def belief_centres(model: Model, parameters: Parameters, theta: Array, shared: Array) -> Array:
    """(J, d): θ plus each expert's share of the groups' standardised errors (G, d)."""
    sizes = parameters.prior_scale * parameters.bias[:, None]
    errors = sizes * apply(model.prior_root, shared)
    return theta[None, :] + (model.loading[:, :, None] * errors[:, None, :]).sum(0)


def choice(cohort: Cohort, person: Person, belief: Array, options: Any, offered: Any) -> Any:
    """One expert's choice among the options (..., K, d) that are `offered` (..., K).

    `options` is None for independent arms.
    """
    weights = person.beta * belief
    logits = jnp.broadcast_to(
        weights if options is None else apply(options, weights), offered.shape
    )
    if cohort.choice is not None:
        return cohort.choice.given(person.own, logits, offered)
    return choice_rules.softmax(logits, offered, person.lapse if cohort.lapses else None)


def reward(model: Model, parameters: Parameters, value: Array) -> Any:
    """What an option pays whose a·θ is `value`."""
    return model.family.distribution(value, parameters)


def ratio(fn: Any, root: Any) -> Array:
    """How many times wider `fn` is than the Gaussian with the Cholesky factor `root`."""
    return jnp.exp(jnp.log(shapes.spread(fn) / jnp.sqrt(row_squares(root))).mean())


def _site(cohort: Cohort, name: str, fixed: Any, default: Any = None, **infer: Any) -> Any:
    """A parameter: fixed, or drawn from the user's prior, or from the default one."""
    if name not in cohort.centres:
        return fixed
    if name in cohort.priors:
        return numpyro.sample(name, cohort.priors[name].distribution())
    return numpyro.sample(name, default, infer=infer)


def _standard(*shape: int) -> Any:
    return dist.Normal().expand(shape).to_event(len(shape))
