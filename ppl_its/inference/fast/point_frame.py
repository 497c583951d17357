"""What the fast route's frames share: z gives the parameters, and a `Point` of θ and the errors."""

from abc import ABC, abstractmethod
from typing import ClassVar

import jax.numpy as jnp
from jax import Array, random

from ppl_its.inference.fast.conditional import Point
from ppl_its.inference.fast.statistics import Statistics
from ppl_its.model.parameters import Parameters
from ppl_its.model.spec import Sample
from ppl_its.model.supply import Convert


class PointFrame(ABC):
    coordinates: ClassVar[str] = "whitened"
    is_structured: ClassVar[bool] = True
    is_learned: ClassVar[bool] = False

    @property
    def convert(self) -> Convert | None:
        """How `running.from_coordinates` reaches the support of a user's prior or belief."""
        return None

    @property
    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def constrain(self, z: Array, evidence: Statistics) -> tuple[Point, Parameters, Array]:
        """The point and parameters at z, and the parameters' log prior plus the log Jacobian."""

    @abstractmethod
    def invert(self, sample: Sample, evidence: Statistics, elsewhere: Array) -> Array:
        """A z that gives `sample`, and is `elsewhere` in the directions that it leaves open."""

    def pace(self, evidence: Statistics) -> float:
        return 1.0

    def log_density(self, z: Array, evidence: Statistics) -> Array:
        point, parameters, rest = self.constrain(z, evidence)
        return evidence.log_joint(point, parameters, self.convert) + rest

    def log_prior(self, z: Array, evidence: Statistics) -> Array:
        point, parameters, rest = self.constrain(z, evidence)
        return evidence.log_prior_at(point, parameters, self.convert) + rest

    def log_likelihood(self, z: Array, evidence: Statistics) -> Array:
        return evidence.log_likelihood(self.sample(z, evidence))

    def sample(self, z: Array, evidence: Statistics) -> Sample:
        point, parameters, _ = self.constrain(z, evidence)
        return evidence.sample(point, parameters, self.convert)

    def position(self, sample: Sample, evidence: Statistics, key: Array | None = None) -> Array:
        noise = jnp.zeros(self.size) if key is None else random.normal(key, (self.size,))
        return self.invert(sample, evidence, noise)
