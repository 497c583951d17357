"""What the frames with inferred parameters share (docs/frames.md).

z holds the parameters first, and then θ and the errors, standardised given the parameters.
"""

from abc import abstractmethod
from collections.abc import Callable
from typing import Generic, NamedTuple, Protocol, Self, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax
from jaxtyping import Bool, Float

from ppl_its.inference.fast.arm_sums import ArmSums
from ppl_its.inference.fast.conditional import Point
from ppl_its.inference.fast.point_frame import PointFrame
from ppl_its.inference.fast.scales import Scatter, with_noise_placed
from ppl_its.inference.fast.statistics import Statistics
from ppl_its.inference.target import Jumps
from ppl_its.model import learning, priors, running
from ppl_its.model.hyperpriors import theta_prior
from ppl_its.model.parameters import Parameters
from ppl_its.model.spec import Cohort, ModelSpec, Sample
from ppl_its.runtime.arrays import AnyArray
from ppl_its.runtime.linalg import apply_transposed, diagonal

# A pooled λ has one mode a priori. Only among this few experts can it have two a posteriori.
_FEW = 8
# For each trait, its place in the population, and the count of known entries of a belief at which
# we centre halfway.
_CENTRING = {"beta": (0, 6.0), "lam": (1, 40.0)}
_EARLY = 400.0  # decisions
_MAX_TURNS = 30
_BROAD_SCORE = 2.0  # a block's scale of about 0.4
_SCALES = ["prior_scale", "block_scale"]


class _Level(NamedTuple):
    """The Gaussian of `prior_mean`'s coordinate, given the other parameters."""

    is_its: Bool[np.ndarray, " n"]
    mean: Array
    sd: Array


class NonCentredFrame(PointFrame):
    offset: Float[Array, " n"]  # where z = 0 lies among the standardised parameters
    width: Float[Array, " n"]  # their rough posterior sds
    scatter: Scatter | None  # None unless each arm's noise is inferred
    is_log_concave = False

    @abstractmethod
    def place(self, z: Array, parameters: Parameters, evidence: Statistics) -> tuple[Point, Array]:
        """θ and the errors at the rest of z, and the log Jacobian."""

    @abstractmethod
    def level_terms(self, parameters: Parameters, evidence: Statistics) -> tuple[Array, Array]:
        """The rewards' gradient and curvature in `prior_mean`, with θ integrated out."""

    def constrain(self, z: Array, evidence: Statistics) -> tuple[Point, Parameters, Array]:
        count = self.offset.size
        standard, of_shared = self.place_parameters(self.offset + self.width * z[:count], evidence)
        parameters, log_prior = running.constrain(evidence.model, standard)
        point, log_volume = self.place(z[count:], parameters, evidence)
        return point, parameters, log_prior + of_shared + log_volume + jnp.log(self.width).sum()

    def place_parameters(self, scores: Array, evidence: Statistics) -> tuple[Array, Array | float]:
        """Their coordinates, each placed given those that it depends on; and the log Jacobian."""
        standard = partly_centred(scores, evidence)
        standard, log_volume = with_noise_placed(self.scatter, standard, evidence.model)
        if (level := self._level(standard, evidence)) is None:
            return standard, log_volume
        placed = jnp.where(level.is_its, level.mean + level.sd * standard, standard)
        return placed, log_volume + jnp.log(level.sd)

    def _level(self, standard: Array, evidence: Statistics) -> _Level | None:
        """The closer together the arms lie, the surer their common mean is, which is a funnel."""
        model = evidence.model
        prior = model.shared.priors.get("prior_mean")
        if prior is None or prior.kind is not dist.Normal:
            return None
        is_its = np.arange(len(standard)) == model.places("prior_mean")[0]
        parameters = running.constrain(model, jnp.where(is_its, 0.0, standard))[0]
        gradient, curvature = self.level_terms(parameters, evidence)
        unit = prior.distribution().scale
        precision = 1 + unit**2 * curvature
        return _Level(is_its, unit * gradient / precision, lax.rsqrt(precision))

    def invert(self, sample: Sample, evidence: Statistics, elsewhere: Array) -> Array:
        standard = running.standardise(evidence.model, sample)
        if (level := self._level(standard, evidence)) is not None:
            standard = jnp.where(level.is_its, (standard - level.mean) / level.sd, standard)
        if self.scatter is not None:
            standard = self.scatter.scores(standard, evidence.model)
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


class Learned(NamedTuple):
    """What learning adds to an expert's logits over the whole log, in a surrogate's entries."""

    cues: Float[Array, "4 J r"]  # at a response of 1 to each
    logged: Float[Array, "J 1"]  # the usual weight of the rewards that the log has
    unlogged: Float[Array, "J 1"]  # and of those that it lacks

    @classmethod
    def of(
        cls, evidence: Statistics, averaged: Callable[[Float[Array, "B S K"]], Float[Array, "J r"]]
    ) -> "Learned | None":
        choices = evidence.choices
        if (seen := choices.experience) is None:
            return None
        cues, _ = learning.cues(evidence.model, evidence.typical, seen)

        def usual(weight: AnyArray | float) -> Float[Array, "J 1"]:
            total = choices.per_expert((choices.counts * weight).sum((1, 2)))
            return (total / choices.totals().sum(1).clip(1e-300))[:, None]

        return cls(
            cues=jax.vmap(averaged)(jnp.stack(cues)),
            logged=usual(learning.replaced(seen)),
            unlogged=usual(0.0 if seen.unlogged is None else seen.unlogged),
        )


class Logit(NamedTuple):
    """A surrogate observes `slope` (θ + shared error) + `spread` × standard error + `shift`."""

    slope: Float[Array, "J 1"]
    spread: Float[Array, "J 1"]
    shift: Float[Array, "J r"] | float

    @classmethod
    def at(cls, evidence: Statistics, parameters: Parameters, learned: Learned | None) -> "Logit":
        slope = evidence.effective_beta(parameters)[:, None]
        error_scale = evidence.error_scale(parameters)[:, None]
        if learned is None:
            return cls(slope, slope * error_scale, 0.0)
        faded = learning.fading(evidence.model, parameters)[:, None] * learned.logged
        count = evidence.choices.totals().sum(-1, keepdims=True)
        # However far a belief fades, the early choices still hold it.
        slope *= jnp.sqrt((1 - faded) ** 2 + faded**2 * _EARLY / (_EARLY + count))
        spread = slope * error_scale
        responses = learning.responses(evidence.model, parameters)
        slope += (responses.shown * (parameters.lam > 0))[:, None] * learned.unlogged
        return cls(slope, spread, (jnp.stack(responses)[..., None] * learned.cues).sum(0))


class EarlierFit(NamedTuple):
    """Where an earlier frame stood."""

    offset: Float[Array, " n"]
    theta: Float[Array, " d"]
    scatter: Scatter | None


class Freedom(NamedTuple):
    """The degrees of freedom that an anchor's θ takes from the data."""

    of_rewards: Float[Array, "*K"]  # from each arm, if its noise is its own
    of_entries: Float[Array, " d"] | None  # how far the data decide each; None without blocks
    # How much the choices would gain by a larger θ, for each e-fold. A default β takes that back.
    of_size: Array | float = 0.0
    # The groups' mistakes have the blocks' scales too. These are their squares, at a `bias` of 1.
    mistakes: Float[Array, " d"] | float = 0.0


class Anchored(Protocol):
    """A named tuple of what a frame needs to know at one θ."""

    @property
    def theta(self) -> Float[Array, " d"]: ...

    def _replace(self, *, theta: Array) -> Self: ...


A = TypeVar("A", bound=Anchored)


class Offsets(NamedTuple, Generic[A]):
    """A frame's anchor for θ, and where its parameters lie."""

    anchor: A
    offset: Float[Array, " n"]
    width: Float[Array, " n"]
    scatter: Scatter | None


class _Turn(NamedTuple, Generic[A]):
    found: Offsets[A]
    move_in_sds: Array
    number: Array | int


def find_offset(
    evidence: Statistics,
    start: EarlierFit | None,
    locate: Callable[[Parameters, Array], tuple[A, Freedom]],
    blank: A,
) -> Offsets[A]:
    """Only the rewards' parameters and the blocks' scales leave their prior's N(0, 1).

    With a million rewards the noise's posterior is a thousand times narrower than that. θ and they
    are improved in turns. `locate(parameters, near)` gives an anchor like `blank`. Its parameters
    have only the sites that belong to no expert.
    """
    model = evidence.model.without_experts()
    offset = jnp.zeros(len(evidence.model.places())) if start is None else start.offset
    first = len(offset) - len(model.places())
    of_experts, offset = offset[:first], offset[first:]
    if start is None and model.blocks is not None:
        # At a scale near 0 the data hardly pull, so the search comes down from above.
        offset += _BROAD_SCORE * np.isin(np.arange(len(offset)), model.places("block_scale"))
    scatter = None if start is None else start.scatter
    if start is None and model.missed_squares is not None:
        scatter = Scatter(*jnp.zeros((2, len(model.missed_squares))))

    def parameters_at(offset: Array, scatter: Scatter | None) -> Parameters:
        return running.constrain(model, with_noise_placed(scatter, offset, model)[0])[0]

    def turn(last: _Turn[A]) -> _Turn[A]:
        anchor, offset, _, scatter = last.found
        parameters = parameters_at(offset, scatter)
        anchor, freedom = locate(parameters, anchor.theta)
        if isinstance(rewards := evidence.rewards, ArmSums):
            left = jnp.maximum(rewards.counts - freedom.of_rewards, 0.0)
            scatter = Scatter(rewards.residual_squares(anchor.theta), left)
        offset, width, move = _newton_step(
            evidence, Offsets(anchor, offset, offset, scatter), freedom
        )
        if scatter is not None:
            change = jnp.log(parameters_at(offset, scatter).noise_sds / parameters.noise_sds)
            move = jnp.maximum(move, jnp.abs(change).max())
        return _Turn(Offsets(anchor, offset, width, scatter), move, last.number + 1)

    typical = parameters_at(offset, scatter)
    near = model.prior_mean + typical.prior_mean if start is None else start.theta
    found = Offsets(blank._replace(theta=near), offset, jnp.ones_like(offset), scatter)
    if _moved(model):
        found = lax.while_loop(
            lambda last: (last.move_in_sds > 0.5) & (last.number < _MAX_TURNS),
            turn,
            _Turn(found, jnp.array(jnp.inf), 0),
        ).found
    else:
        found = found._replace(anchor=locate(typical, near)[0])
    return found._replace(
        offset=jnp.concatenate([of_experts, found.offset]),
        width=jnp.concatenate([jnp.ones(first), found.width]),
    )


def _moved(model: ModelSpec) -> tuple[int, ...]:
    """The places of the parameters that `find_offset` moves."""
    names = [name for name in model.reward_sites if name != "arm_noise"]
    if model.blocks is not None:
        names += _SCALES
    return model.places(*names) if names else ()


def _newton_step(
    evidence: Statistics, now: Offsets, freedom: Freedom
) -> tuple[Array, Array, Array]:
    """Move the parameters given θ. Returns the offset, the width and the move in sds."""
    model = evidence.model.without_experts()
    theta = now.anchor.theta
    moved = np.array(_moved(model))
    has_relative_beta = any(
        "beta" in cohort.centres.keys() - cohort.priors.keys() for cohort in evidence.model.experts
    )
    selection = 1.0 * (moved[:, None] == np.arange(len(now.offset)))

    def objective(change: Array) -> Array:
        standard = now.offset + apply_transposed(selection, change)
        standard, log_volume = with_noise_placed(now.scatter, standard, model)
        changed, prior = running.constrain(model, standard)
        fit = evidence.outcomes(changed).log_likelihood(theta)
        # Without those degrees of freedom, the noise would look smaller than it is.
        fit += (freedom.of_rewards * jnp.log(changed.noise_sds)).sum()
        if freedom.of_entries is not None:  # So would a block, for the entries that no data decide.
            scales = changed.stretched(changed.prior_scale)
            fit += theta_prior(model, changed).log_prob(theta)
            fit -= 0.5 * (freedom.mistakes / scales**2).sum()
            fit += ((1 - freedom.of_entries) * jnp.log(scales)).sum()
            if has_relative_beta:
                sds = priors.believed_sd(model.variances_at(changed), changed.prior_scale, 0.0)
                fit -= freedom.of_size * jnp.log(sds).mean()
        return fit + prior + log_volume

    gradient, hessian_times = jax.linearize(jax.grad(objective), jnp.zeros(len(moved)))
    curvature = -diagonal(jax.vmap(hessian_times)(jnp.eye(len(moved))))
    curvature = jnp.nan_to_num(curvature).clip(1.0)
    # The scales all move at once, and so do the noise and its spread. Whole steps would overshoot.
    is_coupled = now.scatter is not None or model.blocks is not None
    step = jnp.nan_to_num(gradient / curvature).clip(-1, 1)
    reached = now.offset + apply_transposed(selection, step / (2 if is_coupled else 1))
    width = 1 + apply_transposed(selection, lax.rsqrt(curvature) - 1)
    return reached.clip(-20, 20), width, (jnp.abs(step) * jnp.sqrt(curvature)).max()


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
