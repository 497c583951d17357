"""Drawing the model's parameters: the prior's own, the rewards', and each expert's competence."""

from typing import Any

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array

from ppl_its.model import priors, shapes
from ppl_its.model.handlers import for_each
from ppl_its.model.parameters import Parameters
from ppl_its.model.parts import stand_ins
from ppl_its.model.spec import Cohort, ModelSpec, Sample
from ppl_its.runtime.linalg import apply_transposed, row_squares


def draw_parameters(spec: ModelSpec, prior_scale: Any = None) -> Parameters:
    """With `prior_scale`, θ's prior is the caller's own, and has no sites here."""
    fixed, shared, own = spec.fixed, spec.shared, dict[str, Array]()
    mean, scale = fixed.prior_mean, prior_scale
    if scale is None and spec.prior is None:
        mean = _site(shared, "prior_mean", fixed.prior_mean)
        scale = _site(shared, "prior_scale", fixed.prior_scale)
    elif scale is None and spec.prior is not None:
        fn, own = spec.prior.draw(spec.dim)
        mean = (shapes.location(fn) - spec.prior_mean).mean()
        scale = relative_spread(fn, spec.prior_root)
    noise_sd = _site(shared, "noise_sd", fixed.noise_sd)
    parameters = fixed._replace(prior_mean=mean, prior_scale=scale, noise_sd=noise_sd, own=own)
    parameters = spec.family.draw(parameters)
    if "population" in shared.centres:
        traits = dist.Normal().expand([len(priors.POPULATION)]).to_event(1)
        population = {"population": numpyro.sample("population", traits)}
        parameters = parameters._replace(own=parameters.own | population)
    parameters = parameters._replace(
        bias=for_each(spec.groups, _draw_bias, fixed.bias).get("bias", fixed.bias)
    )
    return _with_competence(spec, parameters) if spec.experts else parameters


def theta_prior(spec: ModelSpec, parameters: Parameters) -> Any:
    if spec.prior is not None:
        return spec.prior.given(parameters.own, spec.dim)
    return priors.Gaussian(spec, parameters.prior_mean, parameters.prior_scale)


def relative_spread(fn: Any, root: Any) -> Array:
    """How many times wider `fn` is than the Gaussian with the Cholesky factor `root`."""
    return jnp.exp(jnp.log(shapes.spread(fn) / jnp.sqrt(row_squares(root))).mean())


def _draw_bias(cohort: Cohort, fixed: Array) -> Sample:
    return {"bias": _site(cohort, "bias", fixed, priors.bias_prior())}


def _with_competence(spec: ModelSpec, parameters: Parameters) -> Parameters:
    def expert(cohort: Cohort, given: dict[str, Any]) -> Sample:
        population = parameters.own.get("population") if cohort.pooled else None
        scores, own = priors.scores(population) if cohort.pooled else {}, dict[str, Array]()
        if cohort.belief is None:
            default = priors.lam_prior(given["trust"], scores.get("lam"))
            lam = _site(cohort, "lam", given["lam"], default, standardised=cohort.pooled)
        else:
            fn, own = cohort.belief.draw(spec.prior_mean)
            lam = 1 / relative_spread(fn, given["belief_root"])
        error = priors.error_scale(lam, given["follows_prior"], parameters.prior_scale)
        scale = parameters.prior_scale * jnp.sqrt(1 + given["bias"] ** 2)
        sd = priors.believed_sd(given["option_variances"], scale, error)
        default = priors.beta_prior(sd, scores.get("decisiveness"))
        beta = _site(cohort, "beta", given["beta"], default, standardised=True)
        is_long = given["has_long_log"] if cohort.has_long_logs else None
        default = priors.lapse_prior(population, is_long)
        lapse = _site(cohort, "lapse", given["lapse"], default, standardised=cohort.pooled)
        if cohort.choice is not None:
            own = own | cohort.choice.draw(*stand_ins("choice", spec.width, 0.0))[1]
        return own | {"beta": beta, "lam": lam, "lapse": lapse}

    competence = ("beta", "lam", "lapse")
    about = ("trust", "has_long_log", "follows_prior", "belief_root", "option_variances")
    given = {name: getattr(parameters, name) for name in competence}
    given |= {name: getattr(spec, name) for name in about}
    given["bias"] = apply_transposed(spec.loading, parameters.bias)
    drawn = for_each(spec.experts, expert, given)
    beta, lam, lapse = map(drawn.pop, competence)
    return parameters._replace(beta=beta, lam=lam, lapse=lapse, personal=drawn)


def _site(cohort: Cohort, name: str, fixed: Any, default: Any = None, **infer: Any) -> Any:
    """A parameter: fixed, or drawn from the user's prior, or from the default one."""
    if name not in cohort.centres:
        return fixed
    if name in cohort.priors:
        return numpyro.sample(name, cohort.priors[name].distribution())
    return numpyro.sample(name, default, infer=infer)
