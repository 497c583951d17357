"""Independent draws from the posterior itself, by rejection.

A concave log-likelihood lies under each of its tangents. The Gaussian factor times the exponential
of a tangent is that Gaussian with its mean shifted, so it serves as an envelope. Any tangent gives
exact draws; the one at the mode wastes the fewest proposals.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random
from jaxtyping import Float

from ppl_its.errors import InputError
from ppl_its.inference.fast.conditional import Conditional, Point
from ppl_its.inference.fast.evidence import Evidence
from ppl_its.inference.target import Target
from ppl_its.model.spec import Sample
from ppl_its.problem import checks
from ppl_its.runtime.fusing import fused
from ppl_its.runtime.linalg import apply, solve
from ppl_its.runtime.loops import when
from ppl_its.samplers.conjugate import require_conditional
from ppl_its.samplers.contract import Info, Stats

# A chain's store of work, and what each draw adds to it, in the units of `_cost`. The store carries
# a run through a few hard decisions, and the allowance bounds the time of a long one.
_BURST = 4e9
_ALLOWANCE = 4e6
_BLOCK = 8


class Envelope(NamedTuple):
    """The log-likelihood's tangent at `touch`, and the Gaussian to propose from."""

    touch: Point
    height: Array
    slope: Point
    mean: Point
    root: Float[Array, "d d"]


class RejectionState(NamedTuple):
    envelope: Envelope
    proposals_left: Array
    fingerprint: Array


class _Proposals(NamedTuple):
    key: Array
    point: Point
    accepted: Array
    proposals: Array


@dataclass(frozen=True, kw_only=True)
class Exact:
    """Independent draws from Eq. 3.1 by rejection.

    It gives the ground truth for known competence, while choices and clicks are few.

    Args:
        budget: a factor on the work allowed, which by default is some seconds for a chain of 1000
            draws. Past it the sampler gives no draw, and says so.
    """

    budget: float = 1.0
    name: ClassVar[str] = "exact"
    approximate: ClassVar[bool] = False
    independent: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if checks.number(self.budget, "budget") <= 0:
            raise InputError(f"budget must be above 0, not {self.budget}")

    def check(self, evidence: Target) -> None:
        require_conditional(self.name, evidence)

    def init(self, key: Array, evidence: Evidence) -> RejectionState:
        envelope = fused(_envelope, evidence.is_small)(evidence, None)
        store = jnp.full((), self.budget * _BURST / _cost(evidence), float)
        return RejectionState(envelope, store, evidence.fingerprint())

    def draw(
        self, key: Array, state: RejectionState, evidence: Evidence
    ) -> tuple[Sample, RejectionState, Info]:
        return fused(self._draw, evidence.is_small)(key, state, evidence)

    def summarise(self, stats: Stats) -> dict[str, float]:
        accepted = np.sum(np.logical_not(stats["failed"]))
        return {"acceptance_rate": float(accepted / max(np.sum(stats["proposals"]), 1))}

    def diagnose(self, stats: Stats) -> list[str]:
        if not np.any(stats["failed"]):
            return []
        return [
            "Its budget ran out, because it rejects almost every proposal where the choices or "
            "clicks or counts say much more than the prior and any Gaussian rewards. Use "
            "sampler='nuts' ('elliptical' for an almost greedy expert), or wait longer with "
            f"Exact(budget={10 * self.budget:g})."
        ]

    def _draw(
        self, key: Array, state: RejectionState, evidence: Evidence
    ) -> tuple[Sample, RejectionState, Info]:
        fingerprint = evidence.fingerprint()
        envelope = when(
            jnp.any(fingerprint != state.fingerprint),
            lambda old: _envelope(evidence, old.touch),
            state.envelope,
        )
        rate = self.budget / _cost(evidence)
        allowed = jnp.minimum(state.proposals_left + rate * _ALLOWANCE, rate * _BURST)
        found = _reject(key, envelope, evidence.conditional(), allowed)
        sample = evidence.sample(found.point)
        sample = jax.tree.map(lambda x: jnp.where(found.accepted, x, jnp.nan), sample)
        state = RejectionState(envelope, allowed - found.proposals, fingerprint)
        return sample, state, {"failed": ~found.accepted, "proposals": found.proposals}


def _envelope(evidence: Evidence, start: Point | None) -> Envelope:
    conditional = evidence.conditional()
    touch = conditional.mode(start, tolerance=1e-3).point
    height, slope = jax.value_and_grad(conditional.log_likelihood)(touch)
    # The shift comes from the slope and not from the mode, so a rough solve costs only speed.
    centre = conditional.centre
    mean = Point(centre.theta + solve(conditional.root, slope.theta), centre.error + slope.error)
    return Envelope(touch, height, slope, mean, conditional.root)


def _reject(key: Array, envelope: Envelope, conditional: Conditional, allowed: Array) -> _Proposals:
    """Up to the first proposal that is accepted, or the last that is `allowed`."""
    mean = envelope.mean

    def propose(noise: Array) -> tuple[Point, Array]:
        point = Point(mean.theta + apply(envelope.root, noise[0]), mean.error + noise[1:])
        parts = zip(envelope.slope, point, envelope.touch, strict=True)
        rise = sum((slope * (x - touch)).sum() for slope, x, touch in parts)
        return point, conditional.log_likelihood(point) - envelope.height - rise

    def attempt(search: _Proposals) -> _Proposals:
        key, noise_key, level_key = random.split(search.key, 3)
        noise = random.normal(noise_key, (_BLOCK, 1 + len(mean.error), len(mean.theta)))
        points, log_chances = jax.vmap(propose)(noise)
        passed = random.uniform(level_key, (_BLOCK,)) < jnp.exp(log_chances)
        first = jnp.where(passed, jnp.arange(_BLOCK), _BLOCK - 1).min()
        point = jax.tree.map(lambda x: x[first], points)
        return _Proposals(key, point, passed.any(), search.proposals + first + 1)

    start = _Proposals(key, mean, jnp.array(False), jnp.array(0))
    return lax.while_loop(lambda now: ~now.accepted & (now.proposals < allowed), attempt, start)


def _cost(evidence: Evidence) -> float:
    """Roughly the nanoseconds of one proposal. A count, unlike a clock, keeps draws repeatable."""
    dim = evidence.dim
    choices = evidence.choices
    numbers = (1 + choices.num_experts) * dim * (25 + dim / 2)
    per_option = 10 if choices.features is None else 10 + dim
    options = math.prod(choices.counts.shape) * per_option
    return 100 + numbers + options + evidence.rewards.num_rows * (30 + dim)
