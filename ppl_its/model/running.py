"""Running the model from a key, from a sample, or from unconstrained coordinates."""

from typing import Any

import jax.numpy as jnp
import numpyro
from jax import Array

from ppl_its.model.handlers import Supply
from ppl_its.model.hyperpriors import draw_parameters, theta_prior
from ppl_its.model.model import Data, model
from ppl_its.model.parameters import SITES, Parameters
from ppl_its.model.spec import ModelSpec, Sample, joined


def as_sample(spec: ModelSpec, parameters: Parameters, **fields: Any) -> Sample:
    """The sites by name. `fields` has `theta`, `belief` and, if there is one, `shared_error`."""
    values = {name: getattr(parameters, name) for name in SITES}
    values |= parameters.own | parameters.personal | fields
    return {name: values[name] for name in ("theta", "belief", *spec.inferred)}


def draw_prior(spec: ModelSpec, key: Array, given: Sample | None = None) -> Sample:
    supply = Supply(given=given, key=key)
    with supply:
        parameters = draw_parameters(spec)
    return latent_sites(spec, parameters, supply)


def latent_sites(spec: ModelSpec, parameters: Parameters, supply: Supply) -> Sample:
    """The model without data at these parameters, with its other sites from `supply`."""
    with supply:
        return as_sample(spec, parameters, **model(spec, Data(), parameters))


def parameters_of(spec: ModelSpec, sample: Sample) -> tuple[Parameters, Array]:
    """The parameters in a sample, with the fixed ones, and their log prior density."""
    with Supply(given=sample) as supply:
        return draw_parameters(spec), supply.log_density


def constrain(spec: ModelSpec, standard: Array) -> tuple[Parameters, Array]:
    """The parameters at coordinates that are about N(0, I) a priori, and the latter's prior."""
    free: dict[Any, Any] = {}
    volume = jnp.zeros(())
    for cohort, name, at in spec.coordinates():
        centre, spread = cohort.centres[name], cohort.spreads[name]
        place = free.setdefault(cohort.key, {}) if cohort.members else free
        place[name] = centre + spread * standard[at].reshape(centre.shape)
        volume += jnp.log(spread).sum()
    with Supply(free=free) as supply:
        return draw_parameters(spec), supply.log_density + volume


def prior_terms(spec: ModelSpec, sample: Sample) -> Sample:
    """`handlers.prior_terms` of θ and each parameter: (2,), or a row for each expert or group."""
    with Supply(given=sample) as supply:
        numpyro.sample("theta", theta_prior(spec, draw_parameters(spec)))
    found = {(None if x is None else x.key, name): terms for x, name, terms in supply.terms}
    result = {name: terms for (key, name), terms in found.items() if key is None}
    for name in {name for key, name in found if key is not None}:
        cohorts = spec.groups if name == "bias" else spec.experts
        result[name] = joined(cohorts, [found.get((x.key, name)) for x in cohorts])
    return result
