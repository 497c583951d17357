"""Where a distribution lies and how wide it is, and maps from plain numbers onto its support."""

from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.scipy.stats import norm
from numpyro.distributions import constraints
from numpyro.distributions.transforms import biject_to


def unwrapped(fn: Any) -> Any:
    """The distribution inside any `expand` and `to_event`."""
    while isinstance(fn, dist.Independent | dist.ExpandedDistribution):
        fn = fn.base_dist
    return fn


def entry_support(fn: Any) -> Any:
    """The support of each entry, or of the whole where the entries constrain one another."""
    support = fn.support
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support


def is_bounded(fn: Any) -> bool:
    return not isinstance(entry_support(fn), type(constraints.real))


def is_location_scale(fn: Any) -> bool:
    return not is_bounded(fn) and all(hasattr(unwrapped(fn), name) for name in ("loc", "scale"))


def location(fn: Any) -> Array:
    """Each entry's `loc` or mean, or failing both some point well inside the support."""
    inner = unwrapped(fn)
    inside = biject_to(entry_support(fn))(jnp.zeros(fn.shape()))
    if not is_bounded(fn) and hasattr(inner, "loc"):
        return inner.loc + inside
    mean = _moment(inner, "mean")
    return jnp.where(jnp.isfinite(mean), mean, inside)


def spread(fn: Any) -> Array:
    """Each entry's `scale` or sd, or failing both 1."""
    inner, ones = unwrapped(fn), jnp.ones(fn.shape())
    if is_location_scale(fn):
        return inner.scale * ones
    if hasattr(inner, "scale_tril"):
        return jnp.sqrt((inner.scale_tril**2).sum(-1)) * ones
    variance = _moment(inner, "variance")
    return (
        jnp.sqrt(jnp.where(jnp.isfinite(variance), variance, getattr(inner, "scale", 1.0) ** 2))
        * ones
    )


def _moment(fn: Any, name: str) -> Any:
    try:
        return getattr(fn, name)
    except NotImplementedError:
        return jnp.nan


def onto(fn: Any, x: Array) -> tuple[Array, Array]:
    """`x` bent onto the support, unchanged to first order at `location`; and the log Jacobian."""
    if not is_bounded(fn):
        return x, jnp.zeros(())
    transform, centre = biject_to(entry_support(fn)), location(fn)
    origin = transform.inv(centre)
    log_slope = transform.log_abs_det_jacobian(origin, centre)
    free = origin + (x - centre) * jnp.exp(-log_slope)
    value = transform(free)
    return value, (transform.log_abs_det_jacobian(free, value) - log_slope).sum()


def off(fn: Any, value: Array) -> Array:
    """The inverse of `onto`."""
    if not is_bounded(fn):
        return value
    transform, centre = biject_to(entry_support(fn)), location(fn)
    origin = transform.inv(centre)
    slope = jnp.exp(transform.log_abs_det_jacobian(origin, centre))
    return centre + slope * (transform.inv(value) - origin)


def base_of(fn: Any) -> tuple[Any, list[Any]]:
    """A distribution as a base, and the transforms that lead from there to its values."""
    inner = unwrapped(fn)
    is_transformed = type(inner) in (dist.TransformedDistribution, dist.LogNormal)
    base, transforms = (inner.base_dist, inner.transforms) if is_transformed else (inner, [])
    extra = fn.shape()[: len(fn.shape()) - len(inner.shape())]
    if fn.shape() != (*extra, *inner.shape()):  # An axis of length 1 was widened.
        return (fn, []) if base.shape() != inner.shape() else (_filled(base, fn), transforms)
    return base.expand_by(extra), transforms


def _filled(base: Any, fn: Any) -> Any:
    return base.expand(fn.shape()[: len(fn.shape()) - base.event_dim])


def is_normal(base: Any) -> bool:
    return type(unwrapped(base)) is dist.Normal


def from_free(fn: Any, free: Array) -> tuple[Array, Array]:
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


def to_free(fn: Any, value: Array) -> Array:
    """The inverse of `from_free`."""
    base, transforms = base_of(fn)
    for transform in reversed(transforms):
        value = transform.inv(value)
    if is_normal(base):
        return (value - unwrapped(base).loc) / unwrapped(base).scale
    return biject_to(base.support).inv(value)


def draw_free(fn: Any, key: Array) -> Array:
    """A draw of the coordinates that `from_free` takes."""
    base = base_of(fn)[0]
    if is_normal(base):
        return dist.Normal().sample(key, base.shape())
    return biject_to(base.support).inv(base.sample(key))
