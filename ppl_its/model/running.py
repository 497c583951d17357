"""Running the program from a key, from a sample, or from unconstrained coordinates."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from ppl_its.model import model as program
from ppl_its.model.handlers import Supply
from ppl_its.model.parameters import SITES, Parameters
from ppl_its.model.spec import Model, Sample, joined


def as_sample(model: Model, parameters: Parameters, **fields: Any) -> Sample:
    """The sites by name. `fields` has `theta`, `belief` and, if there is one, `shared_error`."""
    values = {name: getattr(parameters, name) for name in SITES}
    values |= parameters.own | parameters.personal | fields
    return {name: values[name] for name in ("theta", "belief", *model.inferred)}


def draw_prior(model: Model, key: Array, given: Sample | None = None) -> Sample:
    with Supply(given=given, key=key) as supply:
        parameters = program.draw_parameters(model, supply.each)
        theta = program.draw_theta(model, parameters)
        belief = program.draw_beliefs(model, parameters, theta, supply.each)
    shared = supply.values.get("shared_error")
    return as_sample(model, parameters, theta=theta, belief=belief, shared_error=shared)


def parameters_of(model: Model, sample: Sample) -> tuple[Parameters, Array]:
    """The parameters in a sample, with the fixed ones, and their log prior density."""
    with Supply(given=sample) as supply:
        return program.draw_parameters(model, supply.each), supply.log_density


def constrain(model: Model, standard: Array) -> tuple[Parameters, Array]:
    """The parameters at coordinates that are about N(0, I) a priori, and the latter's prior."""
    free: dict[Any, Any] = {}
    volume = jnp.zeros(())
    for cohort, name, at in model.coordinates():
        centre, spread = cohort.centres[name], cohort.spreads[name]
        place = free.setdefault(cohort.key, {}) if cohort.members else free
        place[name] = centre + spread * standard[at].reshape(centre.shape)
        volume += jnp.log(spread).sum()
    with Supply(free=free) as supply:
        return program.draw_parameters(model, supply.each), supply.log_density + volume


def prior_terms(model: Model, sample: Sample) -> Sample:
    """`supply.prior_terms` of θ and each parameter: (2,), or a row for each expert or group."""
    with Supply(given=sample) as supply:
        program.draw_theta(model, program.draw_parameters(model, supply.each))
    found = {(None if x is None else x.key, name): terms for x, name, terms in supply.terms}
    result = {name: terms for (key, name), terms in found.items() if key is None}
    for name in {name for key, name in found if key is not None}:
        cohorts = model.groups if name == "bias" else model.experts
        result[name] = joined(cohorts, [found.get((x.key, name)) for x in cohorts])
    return result
