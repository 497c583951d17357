"""The frame that does nothing for a sampler: the model's own sites, each made unconstrained."""

from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array
from numpyro.distributions import Distribution
from numpyro.distributions.transforms import biject_to

from ppl_its.inference.fast.conditional import Point
from ppl_its.inference.fast.point_frame import PointFrame
from ppl_its.inference.fast.statistics import Statistics
from ppl_its.inference.target import Jumps
from ppl_its.model import running
from ppl_its.model.parameters import Parameters
from ppl_its.model.spec import Sample
from ppl_its.model.supply import Convert
from ppl_its.runtime.pytrees import pytree, static


@pytree
class ModelCoordinates(PointFrame):
    """z holds the parameters, θ, each expert's error, then each group's, as NumPyro would map them.

    So a positive site is its logarithm and a lapse rate its logit. Nothing is centred or scaled.
    """

    fingerprint: Array
    num_parameters: int = static()
    num_entries: int = static()  # of θ and the errors
    coordinates: ClassVar[str] = "model"
    is_log_concave: ClassVar[bool] = False
    jumps: ClassVar[Jumps] = ()

    @property
    def convert(self) -> Convert:
        return _onto_support

    @classmethod
    def of(cls, evidence: Statistics) -> "ModelCoordinates":
        model = evidence.model
        entries = model.dim * (1 + model.num_experts + model.num_groups)
        return cls(evidence.fingerprint(), len(model.places()), entries)

    @property
    def size(self) -> int:
        return self.num_parameters + self.num_entries

    def constrain(self, z: Array, evidence: Statistics) -> tuple[Point, Parameters, Array]:
        first, rest = z[: self.num_parameters], z[self.num_parameters :]
        parameters, log_prior = running.parameters_at(evidence.model, first, convert=self.convert)
        return Point.split(rest, evidence.dim), parameters, log_prior

    def invert(self, sample: Sample, evidence: Statistics, elsewhere: Array) -> Array:
        point, is_given = evidence.point_of(sample, _off_support)
        rest = jnp.where(is_given.flat(), point.flat(), elsewhere[self.num_parameters :])
        return jnp.concatenate([running.coordinates_of(evidence.model, sample, _off_support), rest])


def _onto_support(name: str, fn: Distribution, free: Array) -> tuple[Array, Array]:
    transform = biject_to(fn.support)
    value = transform(free)
    return value, fn.log_prob(value).sum() + transform.log_abs_det_jacobian(free, value).sum()


def _off_support(site: dict[str, Any]) -> Array:
    return biject_to(site["fn"].support).inv(site["value"])
