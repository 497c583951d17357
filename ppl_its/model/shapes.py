"""Where a distribution lies and how wide it is, and maps from plain numbers onto its support."""

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.scipy.stats import norm
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.transforms import Transform, biject_to


def unwrapped(fn: Distribution) -> Distribution:
    """The distribution inside any `expand` and `to_event`."""
    while isinstance(fn, dist.Independent | dist.ExpandedDistribution):
        fn = fn.base_dist
    return fn


def entry_support(fn: Distribution) -> constraints.Constraint:
    """The support of each entry, or of the whole where the entries constrain one another."""
    support = fn.support
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support


def is_bounded(fn: Distribution) -> bool:
    return not isinstance(entry_support(fn), type(constraints.real))


def is_location_scale(fn: Distribution) -> bool:
    return not is_bounded(fn) and all(hasattr(unwrapped(fn), name) for name in ("loc", "scale"))


def location(fn: Distribution) -> Array:
    """Each entry's `loc` or mean, or failing both some point well inside the support."""
    inner = unwrapped(fn)
    inside = biject_to(entry_support(fn))(jnp.zeros(fn.shape()))
    if not is_bounded(fn) and hasattr(inner, "loc"):
        return inner.loc + inside
    mean = _moment(inner, "mean")
    return jnp.where(jnp.isfinite(mean), mean, inside)


def spread(fn: Distribution) -> Array:
    """Each entry's `scale` or sd, or failing both 1."""
    inner = unwrapped(fn)
    ones = jnp.ones(fn.shape())
    if is_location_scale(fn):
        return inner.scale * ones
    if hasattr(inner, "scale_tril"):
        return jnp.sqrt((inner.scale_tril**2).sum(-1)) * ones
    variance = _moment(inner, "variance")
    variance = jnp.where(jnp.isfinite(variance), variance, getattr(inner, "scale", 1.0) ** 2)
    return jnp.sqrt(variance) * ones


def _moment(fn: Distribution, name: str) -> Array | float:
    try:
        return getattr(fn, name)
    except NotImplementedError:
        return jnp.nan


def onto(fn: Distribution, x: Array) -> tuple[Array, Array]:
    """`x` bent onto the support, unchanged to first order at `location`; and the log Jacobian."""
    if not is_bounded(fn):
        return x, jnp.zeros(())
    transform = biject_to(entry_support(fn))
    centre = location(fn)
    origin = transform.inv(centre)
    log_slope = transform.log_abs_det_jacobian(origin, centre)
    free = origin + (x - centre) * jnp.exp(-log_slope)
    value = transform(free)
    return value, (transform.log_abs_det_jacobian(free, value) - log_slope).sum()


def off(fn: Distribution, value: Array) -> Array:
    """The inverse of `onto`."""
    if not is_bounded(fn):
        return value
    transform = biject_to(entry_support(fn))
    centre = location(fn)
    origin = transform.inv(centre)
    slope = jnp.exp(transform.log_abs_det_jacobian(origin, centre))
    return centre + slope * (transform.inv(value) - origin)


def base_of(fn: Distribution) -> tuple[Distribution, list[Transform]]:
    """A distribution as a base, and the transforms that lead from there to its values."""
    inner = unwrapped(fn)
    base, transforms = inner, []
    if type(inner) in (dist.TransformedDistribution, dist.LogNormal):
        base, transforms = inner.base_dist, inner.transforms
    shape = fn.shape()
    added_axes = shape[: len(shape) - len(inner.shape())]
    if shape == (*added_axes, *inner.shape()):
        return base.expand_by(added_axes), transforms
    # An axis of length 1 was widened.
    if base.shape() != inner.shape():
        return fn, []
    return base.expand(shape[: len(shape) - base.event_dim]), transforms


def is_normal(base: Distribution) -> bool:
    return type(unwrapped(base)) is dist.Normal


def from_free(fn: Distribution, free: Array) -> tuple[Array, Array]:
    """The value at unconstrained coordinates, and the log density of those coordinates.

    They belong to the base, and are standard where that is normal. So a site whose prior moves
    with another site is sampled in its non-centred form, which has no funnel.
    """
    base, transforms = base_of(fn)
    if is_normal(base):
        value = unwrapped(base).loc + unwrapped(base).scale * free
        density = norm.logpdf(free).sum()
    else:
        transform = biject_to(base.support)
        value = transform(free)
        density = base.log_prob(value).sum() + transform.log_abs_det_jacobian(free, value).sum()
    for transform in transforms:
        value = transform(value)
    return value, density


def to_free(fn: Distribution, value: Array) -> Array:
    """The inverse of `from_free`."""
    base, transforms = base_of(fn)
    for transform in reversed(transforms):
        value = transform.inv(value)
    if is_normal(base):
        return (value - unwrapped(base).loc) / unwrapped(base).scale
    return biject_to(base.support).inv(value)


def draw_free(fn: Distribution, key: Array) -> Array:
    """A draw of the coordinates that `from_free` takes."""
    base, _ = base_of(fn)
    if is_normal(base):
        return dist.Normal().sample(key, base.shape())
    return biject_to(base.support).inv(base.sample(key))
