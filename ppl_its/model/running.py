"""Running the model from a key, from a sample, or from unconstrained coordinates."""

from typing import Any

import jax.numpy as jnp
import numpyro
from jax import Array

from ppl_its.model import handlers, shapes
from ppl_its.model.handlers import Convert, Note, Supply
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
    centres, spreads = _flat(spec, "centres"), _flat(spec, "spreads")
    parameters, density = parameters_at(spec, centres + spreads * standard)
    return parameters, density + jnp.log(spreads).sum()


def standardise(spec: ModelSpec, sample: Sample) -> Array:
    """The inverse of `constrain`."""
    free = coordinates_of(spec, sample, lambda site: shapes.to_free(site["fn"], site["value"]))
    return (free - _flat(spec, "centres")) / _flat(spec, "spreads")


def parameters_at(spec: ModelSpec, vector: Array, **convert: Convert) -> tuple[Parameters, Array]:
    """The parameters at a vector of coordinates, as `Supply` converts them, and its log prior."""
    with _supply_of(spec, vector, **convert) as supply:
        return draw_parameters(spec), supply.log_density


def constrain_by_expert(spec: ModelSpec, standard: Array) -> tuple[Parameters, Array]:
    """`constrain`, with only each expert's term of the log prior, (J,), up to a constant."""
    with _supply_of(spec, _flat(spec, "centres") + _flat(spec, "spreads") * standard) as supply:
        parameters = draw_parameters(spec)
    return parameters, joined(spec.experts, [supply.by_member[x.key] for x in spec.experts])


def _supply_of(spec: ModelSpec, vector: Array, **convert: Any) -> Supply:
    free: dict[Any, Any] = {}
    for cohort, name, at in spec.coordinates():
        place = free.setdefault(cohort.key, {}) if cohort.members else free
        place[name] = vector[at].reshape(cohort.centres[name].shape)
    return Supply(free=free, **convert)


def coordinates_of(spec: ModelSpec, sample: Sample, invert: Note) -> Array:
    """The inverse of `parameters_at`, given that of its conversion."""
    with Supply(given=sample, note=invert) as supply:
        draw_parameters(spec)
    parts = [supply.notes[x.key if x.members else None, name] for x, name, _ in spec.coordinates()]
    return jnp.concatenate([jnp.zeros(0), *map(jnp.ravel, parts)])


def prior_terms(spec: ModelSpec, sample: Sample) -> Sample:
    """`handlers.prior_terms` of θ and each parameter: (2,), or a row for each expert or group."""
    with Supply(given=sample, note=handlers.prior_terms) as supply:
        numpyro.sample("theta", theta_prior(spec, draw_parameters(spec)))
    found = supply.notes
    result = {name: terms for (key, name), terms in found.items() if key is None}
    for name in {name for key, name in found if key is not None}:
        cohorts = spec.groups if name == "bias" else spec.experts
        result[name] = joined(cohorts, [found.get((x.key, name)) for x in cohorts])
    return result


def _flat(spec: ModelSpec, field: str) -> Array:
    parts = (getattr(cohort, field)[name].ravel() for cohort, name, _ in spec.coordinates())
    return jnp.concatenate([jnp.zeros(0), *parts])
