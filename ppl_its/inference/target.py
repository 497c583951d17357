"""What a sampler is given: a posterior's density, and coordinates to sample it in.

`fast/evidence.py` provides one from sufficient statistics, and `model_target.py` from any NumPyro
model.
"""

from typing import Any, Protocol, Self, TypeVar

from jax import Array

from ppl_its.errors import InputError
from ppl_its.model.spec import Sample
from ppl_its.runtime.metering import note_coordinates

COORDINATES = ("model", "whitened")

# Pairs of an entry of z and, if its modes are known to lie at 0 and at one other place, that place.
Jumps = tuple[tuple[int, float | Array | None], ...]
T_contra = TypeVar("T_contra", contravariant=True)  # the kind of target that a frame is fitted to


class Frame(Protocol[T_contra]):
    """A map from an unconstrained vector z to the model's sites.

    It is a change of variables and nothing else. The density comes from the target that is passed
    with it, so a frame that fits badly costs speed and never accuracy. In a whitened frame z is
    near N(0, I) under the posterior, and stays typical of it as the data change.

    A saved agent's chain is resumed only if its frame's fields have the names that they had.
    """

    @property
    def coordinates(self) -> str:
        """Either "model" or "whitened"."""

    @property
    def size(self) -> int:
        """The length of z."""

    @property
    def fingerprint(self) -> Array:
        """The fingerprint of the target that the frame was fitted to."""

    @property
    def jumps(self) -> Jumps:
        """The entries of z that set a λ, a lapse rate or a bias, which can have two modes."""

    @property
    def is_log_concave(self) -> bool:
        """Whether the density is log-concave, so that the frame is whitened at its one mode."""

    def log_density(self, z: Array, evidence: T_contra) -> Array:
        """The joint log density at z, with the Jacobian."""

    def sample(self, z: Array, evidence: T_contra) -> Sample:
        """The model's sites at z."""

    def log_prior(self, z: Array, evidence: T_contra) -> Array:
        """The log prior at z, with the Jacobian. With `log_likelihood` it makes `log_density`."""

    def log_likelihood(self, z: Array, evidence: T_contra) -> Array:
        """The log-likelihood of the choices and the rewards at z."""

    def position(self, sample: Sample, evidence: T_contra, key: Array | None = None) -> Array:
        """A z that gives `sample`. What that leaves open is drawn with `key`, or else is 0."""


class Target(Protocol):
    """The posterior of Eq. 3.1, as every sampler is given it.

    It is a pytree of arrays, which `jit`, `vmap` and `scan` accept. A sample is a dict by site
    name, with `theta` of shape (d,), `belief` of shape (J, d), and the `inferred` sites.
    """

    @property
    def dim(self) -> int:
        """d, the length of θ."""

    @property
    def inferred(self) -> tuple[str, ...]:
        """The sites beside `theta` and `belief` that a sample must have."""

    @property
    def extras(self) -> tuple[str, ...]:
        """In words, what takes the model beyond a Gaussian times a log-concave likelihood."""

    @property
    def is_light(self) -> bool:
        """Whether its density and gradient are faster `fused`."""

    @property
    def is_small(self) -> bool:
        """Whether its factorisations call no LAPACK routine, and so can be `fused` too."""

    def log_density(self, sample: Sample) -> Array:
        """log p(sample, data)."""

    def log_likelihood(self, sample: Sample) -> Array:
        """log p(data | sample)."""

    def prior_sample(self, key: Array) -> Sample:
        """A draw of every site from the prior."""

    def frame(self, previous: Any = None, *, coordinates: str | None = None) -> Frame[Self]:
        """A `Frame` to sample in.

        Given its own earlier frame this costs less, and nothing if the data are the same.
        `coordinates` are "model" or "whitened": by default those of `previous`, or else the latter.
        """

    def mode_frame(self, previous: Any = None) -> Frame[Self]:
        """Centred on the mode and whitened by the Hessian: z ~ N(0, I) is Laplace's method."""

    def fingerprint(self) -> Array:
        """A few numbers that change with the data, for a sampler that keeps work in its state."""

    def final(self) -> Self:
        """The same, with the promise that no reward will arrive between draws."""


def check_coordinates(coordinates: Any) -> str:
    if not (isinstance(coordinates, str) and coordinates in COORDINATES):
        raise InputError(f"coordinates must be 'model' or 'whitened', not {coordinates!r}")
    return coordinates


def requested(coordinates: str | None, previous: Any) -> tuple[str, Any]:
    """The coordinates that a call of `Target.frame` asks for, and `previous` if it has the same."""
    before = "whitened" if previous is None else previous.coordinates
    coordinates = before if coordinates is None else check_coordinates(coordinates)
    note_coordinates(coordinates)
    return coordinates, previous if coordinates == before else None
