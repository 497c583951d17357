"""Sorting experts and groups into cohorts, by the form of their sites."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.typing import ArrayLike
from scipy.special import gammaincinv

from ppl_its.model import shapes
from ppl_its.model.prior_quantiles import LEVELS
from ppl_its.model.spec import Cohort
from ppl_its.runtime.pytrees import ordered

T = TypeVar("T")


class Site(NamedTuple):
    """A parameter, with its prior's middle and rough sd in the coordinates of `from_free`."""

    prior: dist.Distribution | None = None  # None for its default
    centre: ArrayLike = 0.0
    spread: ArrayLike = 1.0

    @classmethod
    def of(cls, prior: dist.Distribution | None) -> "Site":
        """Known families need no draws, which would be slow outside a compiled program."""
        if prior is None or type(prior) in (dist.Normal, dist.LogNormal) or is_traced(prior):
            return cls(prior)
        if type(prior) is dist.Gamma:
            return cls.gamma(prior.concentration, prior.rate)._replace(prior=prior)
        draws = shapes.draw_free(prior.expand([1000]), jax.random.key(0))
        points = np.quantile(np.nan_to_num(np.asarray(draws, np.float64)), LEVELS)
        return cls._of_quantiles(points)._replace(prior=prior)

    @classmethod
    def standard(cls, size: int) -> "Site":
        return cls(None, np.zeros(size), np.ones(size))

    @classmethod
    def gamma(cls, shape: float, rate: float) -> "Site":
        return cls._of_quantiles(np.log(gammaincinv(np.float64(shape), LEVELS) / np.float64(rate)))

    @classmethod
    def _of_quantiles(cls, points: np.ndarray) -> "Site":
        low, middle, high = points
        return cls(None, middle, (high - low) / 2)


def median_of(prior: dist.Distribution) -> ArrayLike:
    if type(prior) is dist.Normal:
        return prior.loc
    return shapes.from_free(prior, jnp.asarray(Site.of(prior).centre))[0]


def is_traced(tree: object) -> bool:
    """As a prior is that a user's own model builds from its sites, and hands to `likelihood`."""
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tree))


def cohort_of(kind: str, sites: dict[str, Site]) -> Cohort:
    """Without members, and so without an axis over them."""
    priors = {name: ordered(x.prior) for name, x in sites.items() if x.prior is not None}
    centres = {name: x.centre for name, x in sites.items()}
    spreads = {name: x.spread for name, x in sites.items()}
    cohort = Cohort(priors, centres, spreads, kind=kind, members=())  # type: ignore[arg-type]
    return jax.tree.map(lambda x: x if is_traced(x) else np.array(x, np.float64), cohort)


def merged(each: Sequence[Cohort]) -> tuple[Cohort, ...]:
    """From a `cohort_of` for every expert, or every group."""
    by_form: dict[Hashable, list[int]] = {}
    for member, cohort in enumerate(each):
        leaves, structure = jax.tree.flatten(cohort)
        by_form.setdefault((structure, *map(np.shape, leaves)), []).append(member)
    cohorts = []
    for members in by_form.values():
        stacked = jax.tree.map(_stacked, *(each[member] for member in members))
        cohorts.append(replace(stacked, members=tuple(members)))
    return tuple(cohorts)


def _stacked(*rows: np.ndarray) -> ArrayLike:
    return jnp.stack(rows) if is_traced(rows) else np.stack(rows)
