"""Running the model from a key, from a sample, or from unconstrained coordinates."""

from collections.abc import Hashable, Mapping
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, random
from jaxtyping import Float

from ppl_its.model import priors, shapes
from ppl_its.model.handlers import Message
from ppl_its.model.hyperpriors import draw_parameters
from ppl_its.model.model import model
from ppl_its.model.parameters import Parameters
from ppl_its.model.spec import ModelSpec, Sample, joined
from ppl_its.model.supply import Convert, Note, Supply
from ppl_its.problem.table import Options, Rows, Table
from ppl_its.runtime.arrays import AnyArray
from ppl_its.runtime.linalg import apply, log_determinant


def run(
    spec: ModelSpec, table: Table, supply: Supply, parameters: Parameters | None = None
) -> Sample:
    """Every site but the observed ones, with the fixed parameters beside the inferred.

    `supply` gives the sites their values, and afterwards has their densities.
    """
    with supply:
        if parameters is None:
            parameters = draw_parameters(spec)
        model(spec, table, parameters)
    no_beliefs = {"belief": jnp.zeros((0, spec.dim))}
    return no_beliefs | supply.values | parameters.by_site()


def reward_distribution(
    spec: ModelSpec,
    sites: Mapping[str, AnyArray],
    options: Options,
    noise_ratios: Float[AnyArray, " K"] | None = None,
) -> dist.Distribution:
    """Of the reward of each of K options, at the sites of one task.

    Sites that are not given come from the prior, so those that rewards do not need may be left out.
    """
    count = len(options)
    pulls = Rows(np.arange(count), np.zeros(count), None, noise_ratios=noise_ratios)
    supply = Supply(given=sites, key=random.key(0), scores=False)
    run(spec.without_experts(), Table(options, None, pulls), supply)
    return supply.observations["rewards"].fn


def supply_of_beliefs(spec: ModelSpec, parameters: Parameters, sample: Sample) -> Supply:
    """For a sample of one task, which has each `belief` and not its `error`.

    A belief is not read where λ is 0 or ∞, and is at its centre if the sample has none.
    """
    has_spread = priors.error_scale(parameters.lam, spec.follows_prior, parameters.prior_scale) > 0
    is_read = has_spread & spec.has_gaussian_belief

    def error(site: Message) -> tuple[Array, Array]:
        centre = site["infer"]["centre"]
        scale = jnp.where(is_read[:, None], site["infer"]["scale"], 1.0)
        gap = jnp.where(is_read[:, None], sample.get("belief", centre) - centre, 0.0)
        standard = apply(spec.belief_whitener, gap / scale)
        volume = jnp.log(jnp.broadcast_to(scale, gap.shape)).sum(1)
        volume += log_determinant(spec.belief_root)
        return standard, jnp.where(is_read, site["fn"].log_prob(standard) - volume, 0.0).sum()

    return Supply(given=sample, placed={"error": error})


def parameters_of(spec: ModelSpec, sample: Mapping[str, AnyArray]) -> tuple[Parameters, Array]:
    """The parameters in a sample, with the fixed ones, and their log prior density."""
    with Supply(given=sample) as supply:
        return draw_parameters(spec), supply.log_density


def constrain(spec: ModelSpec, standard: Float[Array, " size"]) -> tuple[Parameters, Array]:
    """The parameters at coordinates that are about N(0, I) a priori, and the latter's prior."""
    centres, spreads = _centres_and_spreads(spec)
    parameters, density = parameters_at(spec, centres + spreads * standard)
    return parameters, density + jnp.log(spreads).sum()


def standardise(spec: ModelSpec, sample: Sample) -> Float[Array, " size"]:
    """The inverse of `constrain`."""
    centres, spreads = _centres_and_spreads(spec)
    free = coordinates_of(spec, sample, lambda site: shapes.to_free(site["fn"], site["value"]))
    return (free - centres) / spreads


def parameters_at(
    spec: ModelSpec, vector: Float[Array, " size"], convert: Convert | None = None
) -> tuple[Parameters, Array]:
    """The parameters at a vector of coordinates, as `Supply` converts them, and its log prior."""
    with _supply_of(spec, vector, convert) as supply:
        return draw_parameters(spec), supply.log_density


def constrain_by_expert(
    spec: ModelSpec, standard: Float[Array, " size"]
) -> tuple[Parameters, Float[Array, " J"]]:
    """`constrain`, with only each expert's term of the log prior, up to a constant."""
    centres, spreads = _centres_and_spreads(spec)
    with _supply_of(spec, centres + spreads * standard) as supply:
        parameters = draw_parameters(spec)
    return parameters, joined(spec.experts, [supply.by_member[x.key] for x in spec.experts])


def coordinates_of(spec: ModelSpec, sample: Sample, invert: Note) -> Float[Array, " size"]:
    """The inverse of `parameters_at`, given that of its conversion."""
    with Supply(given=sample, note=invert) as supply:
        draw_parameters(spec)
    parts = [supply.notes[x.key if x.members else None, name] for x, name, _ in spec.coordinates()]
    return jnp.concatenate([jnp.zeros(0), *map(jnp.ravel, parts)])


def _supply_of(spec: ModelSpec, vector: Array, convert: Convert | None = None) -> Supply:
    free: Sample = {}
    by_cohort: dict[Hashable, Sample] = {}
    for cohort, name, at in spec.coordinates():
        place = by_cohort.setdefault(cohort.key, {}) if cohort.members else free
        place[name] = vector[at].reshape(cohort.centres[name].shape)
    supply = partial(Supply, free=free, free_by_cohort=by_cohort)
    return supply() if convert is None else supply(convert=convert)


def _centres_and_spreads(spec: ModelSpec) -> tuple[Array, Array]:
    centres, spreads = [jnp.zeros(0)], [jnp.zeros(0)]
    for cohort, name, _ in spec.coordinates():
        centres.append(cohort.centres[name].ravel())
        spreads.append(cohort.spreads[name].ravel())
    return jnp.concatenate(centres), jnp.concatenate(spreads)


# Of the sites beside the parameters, these are their own coordinates. Any other is standardised by
# its prior, so that it has no funnel.
_UNSCALED = ("theta", "error", "shared_error")


def from_coordinates(name: str, fn: dist.Distribution, x: Array) -> tuple[Array, Array]:
    """A `Convert` for the sites that are no parameters."""
    volume = jnp.zeros(())
    if name not in _UNSCALED:
        width = shapes.spread(fn)
        x = shapes.location(fn) + width * x
        volume = jnp.log(width).sum()
    value, bending = shapes.onto(fn, x)
    return value, fn.log_prob(value).sum() + volume + bending


def to_coordinates(site: Message) -> Array:
    """The inverse of `from_coordinates`."""
    fn = site["fn"]
    x = shapes.off(fn, site["value"])
    return x if site["name"] in _UNSCALED else (x - shapes.location(fn)) / shapes.spread(fn)


def prior_terms(site: Message) -> Float[Array, " 2"]:
    """A site's log prior, and a number that changes only if its prior depends on other sites.

    A site that is marked `standardised` is taken before its transforms. Other sites only shift it
    there, so a power of its density is still the same model, with a wider or a narrower prior.
    Noise is standard normal only because it was standardised, and gives NaN.
    """
    fn, value = site["fn"], site["value"]
    if site["infer"].get("is_noise"):
        return jnp.full(2, jnp.nan)
    if site["infer"].get("standardised"):
        for transform in reversed(fn.transforms):
            value = transform.inv(value)
        return jnp.stack([fn.base_dist.log_prob(value).sum(), 0.0])
    sizes = (jnp.arcsinh(jnp.asarray(x, float)) for x in jax.tree.leaves(fn))
    mark = sum(jnp.where(jnp.isfinite(x), x, 0.0).sum() for x in sizes)
    return jnp.stack([fn.log_prob(value).sum(), mark + jnp.zeros(())])
