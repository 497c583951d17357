"""Variational inference (Remark 5.3): NumPyro's SVI with a full-rank Gaussian guide.

SVI runs in short rounds, each in coordinates where the guide so far is a standard normal. There a
plain gradient step is a natural gradient step, so one learning rate suits every posterior, and the
gradient's noise vanishes where the posterior is Gaussian.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array, lax, random
from jax.example_libraries import optimizers
from numpyro.infer import SVI, Trace_ELBO

from ppl_its.errors import SamplerError
from ppl_its.inference.fast.evidence import Evidence
from ppl_its.inference.target import Frame, Target
from ppl_its.model.spec import Sample
from ppl_its.problem import checks
from ppl_its.runtime.fusing import fused
from ppl_its.runtime.linalg import SMALL, apply, diagonal, product
from ppl_its.samplers.contract import Info
from ppl_its.samplers.pareto import JudgedByRatios, log_standard_normal

MAX_UNKNOWNS = 1000
_ROUND = 5  # steps
_PAIRS = 4  # of antithetic particles in each step
_RATE = 0.1
# One particle beyond a wall must not throw the guide away.
_LONGEST_STEP = 0.5
_FIRST_STAGE = 20  # rounds
_CATCH_UP = 40  # rounds
# The fit has converged when a stage moves no mean by this many sds, and no sd by this share.
_TOLERANCE = 0.04


class Guide(NamedTuple):
    """z ~ N(mean, root rootᵀ) in the frame, with `root` lower triangular."""

    mean: Array
    root: Array


class GuideState(NamedTuple):
    frame: Frame
    guide: Guide
    converged: Array
    # The frame has one too, but the same sum can round differently where that is computed.
    fingerprint: Array


@dataclass(frozen=True, kw_only=True)
class Variational(JudgedByRatios):
    """Variational inference: the Gaussian q that is closest to the posterior p in KL(q ‖ p).

    It tends to be too narrow.

    Args:
        max_steps: gradient steps after which a fit counts as failed.
        online_steps: gradient steps after each new reward, where the guide is carried along.
    """

    max_steps: int = 25_000
    online_steps: int = 5
    name: ClassVar[str] = "variational"
    approximate: ClassVar[bool] = True

    def __post_init__(self) -> None:
        for name in ("max_steps", "online_steps"):
            checks.integer(getattr(self, name), name)

    def check(self, evidence: Target) -> None:
        if isinstance(evidence, Evidence):
            size = evidence.dim * (1 + evidence.choices.num_experts + evidence.model.num_groups)
        else:
            size = evidence.frame().size
        if size > MAX_UNKNOWNS:
            raise SamplerError(
                f"'variational' fits a full covariance to at most {MAX_UNKNOWNS:,} unknowns, "
                f"and there are {size:,}; use 'nuts'"
            )

    def init(self, key: Array, evidence: Target) -> GuideState:
        frame = evidence.frame()
        frame, guide, converged = self._fit(key, frame, _standard(frame.size), evidence)
        return GuideState(frame, guide, converged, evidence.fingerprint())

    def draw(
        self, key: Array, state: GuideState, evidence: Target
    ) -> tuple[Sample, GuideState, Info]:
        fit_key, key = random.split(key)
        fingerprint = evidence.fingerprint()
        frame, guide, converged = lax.cond(
            jnp.any(fingerprint != state.fingerprint),
            lambda: self._fit(fit_key, evidence.frame(state.frame), state.guide, evidence),
            lambda: state[:3],
        )
        sample, log_ratio = _draw(key, frame, guide, evidence)
        info = {"log_ratio": log_ratio, "failed": ~converged}
        return sample, GuideState(frame, guide, converged, fingerprint), info

    def online(self) -> "CarriedVariational":
        return CarriedVariational(self)

    def _fit(self, key: Array, frame: Frame, guide: Guide, evidence: Target) -> tuple:
        """Stages of doubling length and falling rate, until two of their averages agree."""
        allowed = -(-self.max_steps // _ROUND)

        def stage(carry: tuple) -> tuple:
            guide, _, done = carry
            rounds = jnp.minimum(done + _FIRST_STAGE, allowed - done)
            rate = _RATE * jnp.sqrt(_FIRST_STAGE / (done + _FIRST_STAGE))
            stage_key = random.fold_in(key, done)
            _, average, moved = _improve(stage_key, frame, guide, evidence, rounds, rate)
            # A stage cut short could agree only because it had no time to move.
            full = (done > 0) & (rounds == done + _FIRST_STAGE)
            converged = full & moved & (_distance(guide, average) < _TOLERANCE)
            return average, converged, done + rounds

        start, loop = (
            (guide, jnp.array(False), jnp.array(0)),
            _fused(lax.while_loop, frame, evidence),
        )
        return frame, *loop(lambda carry: ~carry[1] & (carry[2] < allowed), stage, start)[:2]


@dataclass(frozen=True)
class CarriedVariational(JudgedByRatios):
    """A guide that takes a few steps for each new reward, while the frame follows the posterior."""

    settings: Variational
    name: ClassVar[str] = "variational"
    approximate: ClassVar[bool] = True

    def check(self, evidence: Target) -> None:
        self.settings.check(evidence)

    def init(self, key: Array, evidence: Evidence) -> tuple[Any, Guide, Array]:
        frame = evidence.frame()
        # `draw` refits for longer the more rewards are new. With −∞ as the count so far, the first
        # draw does a full fit, and `init` need not compile a second copy of the optimiser.
        return frame, _standard(frame.size), jnp.full((), -jnp.inf, float)

    def draw(self, key: Array, state: tuple, evidence: Evidence) -> tuple[Sample, Any, Info]:
        previous, guide, seen = state
        frame, count = evidence.frame(previous), jnp.asarray(evidence.rewards.count, float)
        new_rewards = jnp.abs(count - seen).clip(1, _CATCH_UP).astype(int)
        rounds = new_rewards * -(-self.settings.online_steps // _ROUND)

        def run(key: Array, guide: Guide) -> tuple:
            fit_key, key = random.split(key)
            guide, _, moved = _improve(fit_key, frame, guide, evidence, rounds, _RATE)
            return guide, moved, *_draw(key, frame, guide, evidence)

        guide, moved, sample, log_ratio = _fused(run, frame, evidence)(key, guide)
        return sample, (frame, guide, count), {"log_ratio": log_ratio, "failed": ~moved}


def _improve(
    key: Array, frame: Frame, guide: Guide, evidence: Target, rounds: Array, rate: Any
) -> tuple[Guide, Guide, Array]:
    """The guide after `rounds`, its average over them, and whether most steps could be taken."""

    def one_round(index: Array, carry: tuple) -> tuple:
        guide, total, taken = carry

        def log_density(u: Array) -> Array:
            return frame.log_density(guide.mean + apply(guide.root, u), evidence)

        local, count = _svi(random.fold_in(key, index), log_density, frame.size, rate)
        guide = Guide(guide.mean + apply(guide.root, local.mean), product(guide.root, local.root))
        return guide, jax.tree.map(jnp.add, total, guide), taken + count

    start = (guide, jax.tree.map(jnp.zeros_like, guide), jnp.array(0))
    guide, total, taken = lax.fori_loop(0, rounds, one_round, start)
    return guide, jax.tree.map(lambda x: x / rounds, total), 2 * taken > rounds * _ROUND


def _svi(
    key: Array, log_density: Callable[[Array], Array], size: int, rate: Any
) -> tuple[Guide, Array]:
    """One round from N(0, I), and the number of its steps whose loss was finite.

    The ELBO is written as E[log p − log N(0, I)] − KL(q ‖ N(0, I)), and the second term is exact.
    """

    def as_guide(mean: Array, shape: Array) -> Guide:
        # Fisher's information on a log sd is twice that on the other entries.
        sds = jnp.exp(diagonal(shape) / jnp.sqrt(2))
        return Guide(mean, jnp.tril(shape, -1) + sds[:, None] * jnp.eye(size))

    def model() -> None:
        u = numpyro.sample("u", dist.Normal().expand([2 * _PAIRS, size]).to_event(2).mask(False))
        # A user's model has sites of its own, which SVI must not see.
        with numpyro.handlers.block():
            excess = jax.vmap(log_density)(u) + 0.5 * (u**2).sum(-1)
        numpyro.factor("excess", excess.mean())

    def guide() -> None:
        mean, root = as_guide(
            numpyro.param("mean", jnp.zeros(size)), numpyro.param("shape", jnp.zeros((size, size)))
        )
        noise = apply(root, random.normal(numpyro.prng_key(), (_PAIRS, size)))
        divergence = 0.5 * ((mean**2).sum() + (root**2).sum() - size) - _log_volume(root)
        u = mean[None, :] + jnp.concatenate([noise, -noise])
        numpyro.sample("u", dist.Delta(u, divergence, event_dim=2))

    def descend(_: Any, gradient: Any, values: Any) -> Any:
        step = jax.tree.map(lambda g: rate * g, gradient)
        return jax.tree.map(jnp.subtract, values, optimizers.clip_grads(step, _LONGEST_STEP))

    def step(_: int, carry: tuple) -> tuple:
        state, loss = svi.stable_update(carry[0])
        return state, carry[1] + jnp.isfinite(loss)

    descent = optimizers.Optimizer(lambda values: values, descend, lambda values: values)
    svi = SVI(model, guide, descent, Trace_ELBO())
    state, count = lax.fori_loop(0, _ROUND, step, (svi.init(key), jnp.array(0)))
    return as_guide(**svi.get_params(state)), count


def _draw(key: Array, frame: Frame, guide: Guide, evidence: Target) -> tuple[Sample, Array]:
    noise = random.normal(key, guide.mean.shape)
    z = guide.mean + apply(guide.root, noise)
    log_guide = log_standard_normal(noise) - _log_volume(guide.root)
    return frame.sample(z, evidence), frame.log_density(z, evidence) - log_guide


def _distance(first: Guide, second: Guide) -> Array:
    before, after = (jnp.sqrt((guide.root**2).sum(-1)) for guide in (first, second))
    moves = jnp.abs(second.mean - first.mean) / after
    return jnp.maximum(moves, jnp.abs(jnp.log(after / before))).max()


def _log_volume(root: Array) -> Array:
    return jnp.log(diagonal(root)).sum()


def _standard(size: int) -> Guide:
    return Guide(jnp.zeros(size), jnp.eye(size))


def _fused(function: Callable[..., Any], frame: Frame, evidence: Target) -> Callable[..., Any]:
    return fused(function, evidence.is_light and frame.size <= SMALL)
