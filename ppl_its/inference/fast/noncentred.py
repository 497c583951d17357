"""What the frames with inferred parameters share (docs/frames.md).

z holds the parameters first, and then θ and the errors, standardised given the parameters.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Generic, NamedTuple, Protocol, Self, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax
from jaxtyping import Float

from ppl_its.inference.fast.conditional import Point
from ppl_its.inference.fast.point_frame import PointFrame
from ppl_its.inference.fast.statistics import Statistics
from ppl_its.inference.target import Jumps
from ppl_its.model import priors, running
from ppl_its.model.parameters import Parameters
from ppl_its.model.spec import Cohort, ModelSpec, Sample
from ppl_its.runtime.arrays import AnyArray
from ppl_its.runtime.linalg import apply_transposed, diagonal

# A pooled λ has one mode a priori. Only among this few experts can it have two a posteriori.
_FEW = 8
# For each trait, its place in the population, and the count of known entries of a belief at which
# we centre halfway.
_CENTRING = {"beta": (0, 6.0), "lam": (1, 40.0)}
_MAX_TURNS = 30


class NonCentredFrame(PointFrame):
    offset: Float[Array, " n"]  # where z = 0 lies among the standardised parameters
    width: Float[Array, " n"]  # their rough posterior sds
    is_log_concave = False

    @abstractmethod
    def place(self, z: Array, parameters: Parameters, evidence: Statistics) -> tuple[Point, Array]:
        """θ and the errors at the rest of z, and the log Jacobian."""

    def constrain(self, z: Array, evidence: Statistics) -> tuple[Point, Parameters, Array]:
        count = self.offset.size
        standard = partly_centred(self.offset + self.width * z[:count], evidence)
        parameters, log_prior = running.constrain(evidence.model, standard)
        point, log_volume = self.place(z[count:], parameters, evidence)
        return point, parameters, log_prior + log_volume + jnp.log(self.width).sum()

    def invert(self, sample: Sample, evidence: Statistics, elsewhere: Array) -> Array:
        standard = running.standardise(evidence.model, sample)
        parameters = evidence.parameters(sample)
        # The shear leaves the population as it is, so adding its shift again undoes it.
        first = (2 * standard - partly_centred(standard, evidence) - self.offset) / self.width
        point, is_given = evidence.point_of(sample)
        start = elsewhere[self.offset.size :]

        def miss(rest: Array) -> Array:
            placed, _ = self.place(rest, parameters, evidence)
            gap = placed.flat() - point.flat()
            return jnp.where(is_given.flat(), gap, 0.0)

        # Given the parameters the map is affine, so the shortest step that closes the gap is exact.
        step, *_ = jnp.linalg.lstsq(jax.jacfwd(miss)(start), miss(start))
        return jnp.concatenate([first, start - step])


def partly_centred(standard: Array, evidence: Statistics) -> Array:
    """Let the population move without its members, as far as their own choices hold them.

    A member's score is the population's plus one of their own. Where the data fix that sum, the two
    form a narrow ridge. This shear, whose Jacobian is 1, lays the ridge along an axis.
    """
    model = evidence.model
    if "population" not in model.shared.centres:
        return standard
    population = standard[model.places("population")[0] :]
    known = jnp.minimum(evidence.choices.totals().sum(-1) / 2, model.dim)  # entries of each belief
    parts = []
    for cohort, name, at in model.coordinates():
        parts.append(standard[at])
        if cohort.pooled and name in _CENTRING and name not in cohort.priors:
            trait, halfway = _CENTRING[name]
            parts[-1] -= cohort.rows(known / (known + halfway)) * population[trait]
    return jnp.concatenate(parts)


def sum_by_group(
    member: Float[AnyArray, "G J"], experts: Float[Array, "J ..."]
) -> Float[Array, "G ..."]:
    """The sum of `experts` over each group, where `member` is 1."""
    return (_with_axes_of(experts, member) * experts[None]).sum(1)


def to_members(
    member: Float[AnyArray, "G J"], groups: Float[Array, "G ..."]
) -> Float[Array, "J ..."]:
    """Each expert's row of `groups`, or zeros for one who is in none."""
    return (_with_axes_of(groups, member) * groups[:, None]).sum(0)


def _with_axes_of(rows: Array, member: Float[AnyArray, "G J"]) -> Array:
    """`member`, with an axis of length 1 for each that one of the `rows` has."""
    return cast(Array, member.reshape(member.shape + (1,) * (rows.ndim - 1)))


def cautious_error_scale(evidence: Statistics, parameters: Parameters) -> Float[Array, " J"]:
    """`error_scale` with each inferred λ at most 1, so that a surrogate suits a guesser too."""
    cautious = evidence.error_scale(parameters._replace(lam=jnp.minimum(parameters.lam, 1.0)))
    return jnp.where(evidence.model.follows_prior, cautious, evidence.error_scale(parameters))


def surrogate_beta(evidence: Statistics, parameters: Parameters) -> Float[Array, "J 1"]:
    """β for a surrogate. An expert who mostly lapses shows little of their belief."""
    beta = evidence.effective_beta(parameters)[:, None]
    lapses = any(cohort.lapses for cohort in evidence.model.experts)
    return beta * (1 - parameters.lapse[:, None]) if lapses else beta


class EarlierFit(NamedTuple):
    """Where an earlier frame stood."""

    offset: Float[Array, " n"]
    theta: Float[Array, " d"]


class Anchored(Protocol):
    """A named tuple of what a frame needs to know at one θ."""

    @property
    def theta(self) -> Float[Array, " d"]: ...

    def _replace(self, *, theta: Array) -> Self: ...


A = TypeVar("A", bound=Anchored)


class _Turn(NamedTuple, Generic[A]):
    offset: Float[Array, " n"]
    width: Float[Array, " n"]
    anchor: A
    move_in_sds: Array
    number: Array | int


def find_offset(
    evidence: Statistics,
    start: EarlierFit | None,
    locate: Callable[[Parameters, Array], tuple[A, Array]],
    blank: A,
) -> tuple[A, Float[Array, " n"], Float[Array, " n"]]:
    """A frame's anchor for θ, and its `offset` and `width`.

    Only the rewards' parameters leave their prior's N(0, 1): with a million rewards the noise's
    posterior is a thousand times narrower than that. θ and they are improved in turns.

    `locate(parameters, near)` gives an anchor like `blank`, and the degrees of freedom that its θ
    takes from the rewards. Its parameters have only the sites that belong to no expert.
    """
    model = replace(evidence.model, experts=(), groups=())
    offset = jnp.zeros(len(evidence.model.places())) if start is None else start.offset
    first = len(offset) - len(model.places())
    of_experts, offset = offset[:first], offset[first:]

    def parameters_at(offset: Array) -> Parameters:
        return running.constrain(model, offset)[0]

    near = model.prior_mean + parameters_at(offset).prior_mean if start is None else start.theta
    if not (model.reward_sites and model.places(*model.reward_sites)):
        anchor, _ = locate(parameters_at(offset), near)
        return anchor, jnp.concatenate([of_experts, offset]), jnp.ones(first + len(offset))

    def turn(last: _Turn[A]) -> _Turn[A]:
        anchor, freedom = locate(parameters_at(last.offset), last.anchor.theta)
        offset, width, move = _newton_step(evidence, model, last.offset, anchor.theta, freedom)
        return _Turn(offset, width, anchor, move, last.number + 1)

    found = lax.while_loop(
        lambda last: (last.move_in_sds > 0.5) & (last.number < _MAX_TURNS),
        turn,
        _Turn(offset, jnp.ones_like(offset), blank._replace(theta=near), jnp.array(jnp.inf), 0),
    )
    offset = jnp.concatenate([of_experts, found.offset])
    return found.anchor, offset, jnp.concatenate([jnp.ones(first), found.width])


def _newton_step(
    evidence: Statistics, model: ModelSpec, offset: Array, theta: Array, freedom: Array
) -> tuple[Array, Array, Array]:
    """Move the rewards' parameters given θ. Returns the offset, the width and the move in sds."""
    moved = np.array(model.places(*model.reward_sites))
    selection = 1.0 * (moved[:, None] == np.arange(len(offset)))

    def objective(change: Array) -> Array:
        changed, prior = running.constrain(model, offset + apply_transposed(selection, change))
        fit = evidence.outcomes(changed).log_likelihood(theta)
        # Without those degrees of freedom, the noise would look smaller than it is.
        return fit + freedom * jnp.log(changed.noise_sd) + prior

    gradient, hessian_times = jax.linearize(jax.grad(objective), jnp.zeros(len(moved)))
    curvature = -diagonal(jax.vmap(hessian_times)(jnp.eye(len(moved))))
    curvature = jnp.nan_to_num(curvature).clip(1.0)
    step = jnp.nan_to_num(gradient / curvature).clip(-1, 1)
    width = 1 + apply_transposed(selection, lax.rsqrt(curvature) - 1)
    reached = (offset + apply_transposed(selection, step)).clip(-20, 20)
    return reached, width, (jnp.abs(step) * jnp.sqrt(curvature)).max()


def jumps_of(model: ModelSpec) -> Jumps:
    """The entries of z whose posterior can have two modes, each with their gap if that is known."""
    seldom, always = priors.LAPSE_LOGITS
    jumps: list[tuple[int, float | None]] = []
    for cohort, name, at in model.coordinates():
        entries = range(at.start, at.stop)
        if name == "lapse" and cohort.has_long_logs:
            jumps += [(entry, (always - seldom) / priors.LAPSE_UNIT) for entry in entries]
        elif _has_two_cases(model, cohort, name):
            jumps += [(entry, None) for entry in entries]
    return tuple(jumps)


def _has_two_cases(model: ModelSpec, cohort: Cohort, name: str) -> bool:
    if name == "lapse":
        return name in cohort.priors
    if name != "lam":
        return name == "bias"
    if (
        "lam" in cohort.priors
    ):  # Under one that is concave in log λ, NUTS crosses what dip there is.
        return cohort.priors["lam"].kind not in (dist.LogNormal, dist.Gamma)
    return model.num_experts <= _FEW or not cohort.pooled
