"""What the frames with inferred parameters share (docs/frames.md).

z holds the parameters first, and then θ and the errors, standardised given the parameters.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax

from ppl_its.inference.fast.conditional import Point
from ppl_its.inference.fast.point_frame import PointFrame
from ppl_its.inference.fast.statistics import Statistics
from ppl_its.inference.target import Jumps
from ppl_its.model import priors, running
from ppl_its.model.parameters import Parameters
from ppl_its.model.spec import Cohort, ModelSpec, Sample
from ppl_its.runtime.linalg import apply_transposed, diagonal

# A pooled λ has one mode a priori. Only among this few experts can it have two a posteriori.
_FEW = 8
# For each trait, its place in the population, and the count of known entries of a belief at which
# we centre halfway.
_CENTRING = {"beta": (0, 6.0), "lam": (1, 40.0)}


class NonCentredFrame(PointFrame):
    offset: Array  # (n,): where z = 0 lies among the standardised parameters
    width: Array  # (n,): their rough posterior sds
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
        standard, parameters = (
            running.standardise(evidence.model, sample),
            evidence.parameters(sample),
        )
        # The shear leaves the population as it is, so adding its shift again undoes it.
        first = (2 * standard - partly_centred(standard, evidence) - self.offset) / self.width
        (point, is_given), start = evidence.point_of(sample), elsewhere[self.offset.size :]

        def miss(rest: Array) -> Array:
            gap = self.place(rest, parameters, evidence)[0].flat() - point.flat()
            return jnp.where(is_given.flat(), gap, 0.0)

        # Given the parameters the map is affine, so the shortest step that closes the gap is exact.
        step = jnp.linalg.lstsq(jax.jacfwd(miss)(start), miss(start))[0]
        return jnp.concatenate([first, start - step])


def partly_centred(standard: Array, evidence: Statistics) -> Array:
    """Let the population move without its members, as far as their own choices hold them.

    A member's score is the population's plus one of their own. Where the data fix that sum, the two
    form a narrow ridge. This shear, whose Jacobian is 1, lays the ridge along an axis.
    """
    model = evidence.model
    if "population" not in model.shared.centres:
        return standard
    population, parts = standard[model.places("population")[0] :], []
    known = jnp.minimum(evidence.choices.totals().sum(-1) / 2, model.dim)  # entries of each belief
    for cohort, name, at in model.coordinates():
        parts.append(standard[at])
        if cohort.pooled and name in _CENTRING and name not in cohort.priors:
            trait, halfway = _CENTRING[name]
            parts[-1] -= cohort.rows(known / (known + halfway)) * population[trait]
    return jnp.concatenate(parts)


def sum_by_group(member: Array, experts: Array) -> Array:
    """(G, ...): the sum of `experts` (J, ...) over each group, where `member` (G, J) is 1."""
    return (member.reshape(*member.shape, *[1] * (experts.ndim - 1)) * experts[None]).sum(1)


def to_members(member: Array, groups: Array) -> Array:
    """(J, ...): each expert's row of `groups` (G, ...), or zeros for one who is in none."""
    return (member.reshape(*member.shape, *[1] * (groups.ndim - 1)) * groups[:, None]).sum(0)


def cautious_error_scale(evidence: Statistics, parameters: Parameters) -> Array:
    """`error_scale` with each inferred λ at most 1, so that a surrogate suits a guesser too."""
    cautious = evidence.error_scale(parameters._replace(lam=jnp.minimum(parameters.lam, 1.0)))
    return jnp.where(evidence.model.follows_prior, cautious, evidence.error_scale(parameters))


def surrogate_beta(evidence: Statistics, parameters: Parameters) -> Array:
    """(J, 1): β for a surrogate. An expert who mostly lapses shows little of their belief."""
    beta = evidence.effective_beta(parameters)[:, None]
    lapses = any(cohort.lapses for cohort in evidence.model.experts)
    return beta * (1 - parameters.lapse[:, None]) if lapses else beta


def find_offset(
    evidence: Statistics,
    start: Array | None,
    near: Array | None,
    locate: Callable[[Parameters, Array], tuple[Any, Array]],
    blank: Any,
) -> tuple[Any, Array, Array]:
    """A frame's anchor for θ, and its `offset` and `width`.

    Only the rewards' parameters leave their prior's N(0, 1): with a million rewards the noise's
    posterior is a thousand times narrower than that. θ and they are improved in turns.

    `locate(parameters, near)` gives an anchor like `blank`, and the degrees of freedom that its θ
    takes from the rewards. Its parameters have only the sites that belong to no expert.
    """
    model: ModelSpec = replace(evidence.model, experts=(), groups=())
    start = jnp.zeros(len(evidence.model.places())) if start is None else start
    first = len(start) - len(model.places())
    others, start = start[:first], start[first:]
    moved = model.places(*model.reward_sites) if model.reward_sites else ()
    if near is None:
        near = model.prior_mean + running.constrain(model, start)[0].prior_mean
    if not moved:
        anchor = locate(running.constrain(model, start)[0], near)[0]
        return anchor, jnp.concatenate([others, start]), jnp.ones(first + len(start))
    selection = 1.0 * (np.array(moved)[:, None] == np.arange(len(start)))

    def turn(carry: tuple) -> tuple:
        offset, _, last, _, count = carry
        anchor, freedom = locate(running.constrain(model, offset)[0], last.theta)

        def objective(change: Array) -> Array:
            changed, prior = running.constrain(model, offset + apply_transposed(selection, change))
            fit = evidence.outcomes(changed).log_likelihood(anchor.theta)
            # Without those degrees of freedom, the noise would look smaller than it is.
            return fit + freedom * jnp.log(changed.noise_sd) + prior

        gradient, hessian_times = jax.linearize(jax.grad(objective), jnp.zeros(len(moved)))
        curvature = -diagonal(jax.vmap(hessian_times)(jnp.eye(len(moved))))
        curvature = jnp.nan_to_num(curvature).clip(1.0)
        step = jnp.nan_to_num(gradient / curvature).clip(-1, 1)
        width = 1 + apply_transposed(selection, lax.rsqrt(curvature) - 1)
        offset = (offset + apply_transposed(selection, step)).clip(-20, 20)
        return offset, width, anchor, (jnp.abs(step) * jnp.sqrt(curvature)).max(), count + 1

    offset, width, anchor, *_ = lax.while_loop(
        lambda carry: (carry[3] > 0.5) & (carry[4] < 30),
        turn,
        (start, jnp.ones_like(start), blank._replace(theta=near), jnp.array(jnp.inf), 0),
    )
    return anchor, jnp.concatenate([others, offset]), jnp.concatenate([jnp.ones(first), width])


def jumps_of(model: ModelSpec) -> Jumps:
    """The entries of z whose posterior can have two modes."""
    gap = (priors.LAPSE_LOGITS[1] - priors.LAPSE_LOGITS[0]) / priors.LAPSE_UNIT
    return tuple(
        (entry, gap if name == "lapse" and cohort.has_long_logs else None)
        for cohort, name, at in model.coordinates()
        if name == "bias"
        or (name == "lam" and _has_two_cases(model, cohort))
        or (name == "lapse" and (cohort.has_long_logs or name in cohort.priors))
        for entry in range(at.start, at.stop)
    )


def _has_two_cases(model: ModelSpec, cohort: Cohort) -> bool:
    """Whether λ can. Under a prior that is concave in log λ, NUTS crosses what dip there is."""
    if "lam" in cohort.priors:
        return cohort.priors["lam"].kind not in (dist.LogNormal, dist.Gamma)
    return model.num_experts <= _FEW or not cohort.pooled
