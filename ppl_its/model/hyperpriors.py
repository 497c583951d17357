"""Drawing the model's parameters: the prior's own, the rewards', and each expert's competence."""

from typing import Any

import jax.numpy as jnp
import numpyro
from jax import Array

from ppl_its.model import priors, records, shapes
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
        traits = priors.standard_normal(len(priors.POPULATION))
        population = {"population": numpyro.sample("population", traits)}
        parameters = parameters._replace(own=parameters.own | population)
    if spec.num_tasks:
        parameters = parameters._replace(own=parameters.own | _between_tasks(spec))

    def group(cohort: Cohort, bias: Array) -> Sample:
        default = priors.bias_prior(across_tasks=bool(spec.num_tasks))
        return {"bias": _site(cohort, "bias", bias, default)}

    bias = for_each(spec.groups, group, fixed.bias).get("bias", fixed.bias)
    parameters = parameters._replace(bias=bias)
    return _with_competence(spec, parameters) if spec.experts else parameters


def theta_prior(spec: ModelSpec, parameters: Parameters) -> Any:
    if spec.prior is not None:
        return spec.prior.given(parameters.own, spec.dim)
    return priors.Gaussian(spec, parameters.prior_mean, parameters.prior_scale)


def relative_spread(fn: Any, root: Any) -> Array:
    """How many times wider `fn` is than the Gaussian with the Cholesky factor `root`."""
    return jnp.exp(jnp.log(shapes.spread(fn) / jnp.sqrt(row_squares(root))).mean())


def _between_tasks(spec: ModelSpec) -> Sample:
    share = spec.fixed.own["common_share"]
    own = {"common_share": _site(spec.shared, "common_share", share, priors.common_share_prior())}
    if "level_spread" in spec.shared.centres:
        own["level_spread"] = numpyro.sample("level_spread", priors.level_spread_prior())
    return own


def _with_competence(spec: ModelSpec, parameters: Parameters) -> Parameters:
    def expert(cohort: Cohort, given: dict[str, Any]) -> Sample:
        population = parameters.own.get("population") if cohort.pooled else None
        scores = priors.scores(population) if cohort.pooled else [None] * 3
        (of_beta, of_lam, of_habit), own = scores, dict[str, Array]()
        scale, variances = parameters.prior_scale, given["option_variances"]
        seen = scale * jnp.hypot(1.0, given["bias"])  # the sd of θ plus the group's error
        if spec.num_tasks and "signal" in cohort.centres:
            default = priors.signal_prior(given["trust"], of_lam)
            own["signal"] = _site(cohort, "signal", None, default, standardised=True)
            default = priors.surplus_prior(own["signal"], of_beta)
            own["surplus"] = _site(cohort, "surplus", None, default, standardised=True)
            beta, error = records.competence(own["signal"], own["surplus"], seen, variances)
            lam = jnp.where(given["follows_prior"], scale, 1.0) / error
        else:
            if cohort.belief is None:
                default = priors.lam_prior(given["trust"], of_lam)
                lam = _site(cohort, "lam", given["lam"], default, standardised=cohort.pooled)
            else:
                fn, own = cohort.belief.draw(spec.prior_mean)
                lam = 1 / relative_spread(fn, given["belief_root"])
            error = priors.error_scale(lam, given["follows_prior"], scale)
            sd = priors.believed_sd(variances, seen, error)
            default = priors.beta_prior(sd, of_beta)
            beta = _site(cohort, "beta", given["beta"], default, standardised=True)
        if spec.has_habits:
            logit = records.habit_of_a_logit(beta, error, scale, variances)
            default = priors.habit_prior(logit, of_habit)
            own["habit"] = _site(cohort, "habit", given["habit"], default, standardised=True)
        is_long = given["has_long_log"] if cohort.has_long_logs else None
        default = priors.lapse_prior(None if spec.num_tasks else population, is_long)
        lapse = _site(cohort, "lapse", given["lapse"], default, standardised=cohort.pooled)
        if cohort.choice is not None:
            own = own | cohort.choice.draw(*stand_ins("choice", spec.width, 0.0))[1]
        return own | {"beta": beta, "lam": lam, "lapse": lapse}

    competence = ("beta", "lam", "lapse")
    about = ("trust", "has_long_log", "follows_prior", "belief_root", "option_variances")
    given = {name: getattr(parameters, name) for name in competence}
    given |= {name: getattr(spec, name) for name in about}
    given["bias"] = apply_transposed(spec.loading, parameters.bias)
    given |= spec.fixed.personal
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
