"""Variational inference (Remark 5.3): NumPyro's SVI with a full-rank Gaussian guide.

SVI runs in short rounds, each in coordinates where the guide so far is a standard normal. There a
plain gradient step is a natural gradient step, so one learning rate suits every posterior, and the
gradient's noise vanishes where the posterior is Gaussian.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array, lax, random
from jax.example_libraries import optimizers
from jaxtyping import Float, PyTree
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.svi import SVIState

from ppl_its.errors import SamplerError
from ppl_its.inference.target import Frame, Target
from ppl_its.model.spec import Sample
from ppl_its.problem import checks
from ppl_its.runtime.compiling import float64, result_shapes
from ppl_its.runtime.fusing import fused
from ppl_its.runtime.linalg import SMALL, apply, diagonal, product
from ppl_its.samplers.contract import Info
from ppl_its.samplers.moves import Density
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

    mean: Float[Array, " size"]
    root: Float[Array, "size size"]


class _Fit(NamedTuple):
    guide: Guide
    converged: Array
    rounds: Array


class _Improved(NamedTuple):
    last: Guide
    average: Guide  # over the rounds
    has_moved: Array  # whether most steps could be taken


# The frame, the guide and the count of rewards. Saved agents have it as a plain tuple.
_Carried: TypeAlias = tuple[Frame, Guide, Array]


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
        size = _count_unknowns(evidence)
        if size > MAX_UNKNOWNS:
            raise SamplerError(
                f"'variational' fits a full covariance to at most {MAX_UNKNOWNS:,} unknowns, "
                f"and there are {size:,}; use 'nuts'"
            )

    def init(self, key: Array, evidence: Target) -> GuideState:
        frame = evidence.frame()
        return self._fitted(key, frame, _standard(frame.size), evidence)

    def draw(
        self, key: Array, state: GuideState, evidence: Target
    ) -> tuple[Sample, GuideState, Info]:
        fit_key, key = random.split(key)
        fitted = lax.cond(
            jnp.any(evidence.fingerprint() != state.fingerprint),
            lambda: self._fitted(fit_key, evidence.frame(state.frame), state.guide, evidence),
            lambda: state,
        )
        sample, log_ratio = _draw(key, fitted.frame, fitted.guide, evidence)
        return sample, fitted, {"log_ratio": log_ratio, "failed": ~fitted.converged}

    def online(self) -> "CarriedVariational":
        return CarriedVariational(self)

    def _fitted(self, key: Array, frame: Frame, guide: Guide, evidence: Target) -> GuideState:
        """Stages of doubling length and falling rate, until two of their averages agree."""
        allowed = math.ceil(self.max_steps / _ROUND)

        def stage(fit: _Fit) -> _Fit:
            wanted = fit.rounds + _FIRST_STAGE
            rounds = jnp.minimum(wanted, allowed - fit.rounds)
            rate = _RATE * jnp.sqrt(_FIRST_STAGE / wanted)
            stage_key = random.fold_in(key, fit.rounds)
            found = _improve(stage_key, frame, fit.guide, evidence, rounds, rate)
            # A stage cut short could agree only because it had no time to move.
            is_full = (fit.rounds > 0) & (rounds == wanted)
            agrees = _distance(fit.guide, found.average) < _TOLERANCE
            return _Fit(found.average, is_full & found.has_moved & agrees, fit.rounds + rounds)

        loop = fused(lax.while_loop, _is_fusable(frame, evidence))
        first = _Fit(guide, jnp.array(False), jnp.array(0))
        fit = loop(lambda fit: ~fit.converged & (fit.rounds < allowed), stage, first)
        return GuideState(frame, fit.guide, fit.converged, evidence.fingerprint())


@dataclass(frozen=True)
class CarriedVariational(JudgedByRatios):
    """A guide that takes a few steps for each new reward, while the frame follows the posterior."""

    settings: Variational
    name: ClassVar[str] = "variational"
    approximate: ClassVar[bool] = True

    def check(self, evidence: Target) -> None:
        self.settings.check(evidence)

    def init(self, key: Array, evidence: Target) -> _Carried:
        frame = evidence.frame()
        # `draw` refits for longer the more rewards are new. With −∞ as the count so far, the first
        # draw does a full fit, and `init` need not compile a second copy of the optimiser.
        return frame, _standard(frame.size), jnp.full((), -jnp.inf, float)

    def draw(self, key: Array, state: _Carried, evidence: Target) -> tuple[Sample, _Carried, Info]:
        previous, guide, seen = state
        frame = evidence.frame(previous)
        count = jnp.asarray(evidence.rewards.count, float)
        new_rewards = jnp.abs(count - seen).clip(1, _CATCH_UP).astype(int)
        rounds = new_rewards * math.ceil(self.settings.online_steps / _ROUND)

        def run(key: Array, guide: Guide) -> tuple[Sample, Guide, Info]:
            fit_key, key = random.split(key)
            found = _improve(fit_key, frame, guide, evidence, rounds, _RATE)
            sample, log_ratio = _draw(key, frame, found.last, evidence)
            return sample, found.last, {"log_ratio": log_ratio, "failed": ~found.has_moved}

        sample, guide, info = fused(run, _is_fusable(frame, evidence))(key, guide)
        return sample, (frame, guide, count), info


@float64
def _count_unknowns(evidence: Target) -> int:
    model = evidence.model
    if evidence.is_structured:
        return model.dim * (1 + model.num_experts + model.num_groups)
    return result_shapes(_plain_frame, None, evidence).size


def _plain_frame(_: None, evidence: Target) -> Frame:
    return evidence.frame(coordinates="model")


def _improve(
    key: Array, frame: Frame, guide: Guide, evidence: Target, rounds: Array, rate: Array | float
) -> _Improved:
    def one_round(index: Array, carry: tuple[Guide, Guide, Array]) -> tuple[Guide, Guide, Array]:
        guide, total, taken = carry

        def log_density(u: Array) -> Array:
            return frame.log_density(guide.mean + apply(guide.root, u), evidence)

        local, count = _svi(random.fold_in(key, index), log_density, frame.size, rate)
        guide = Guide(guide.mean + apply(guide.root, local.mean), product(guide.root, local.root))
        return guide, jax.tree.map(jnp.add, total, guide), taken + count

    start = (guide, jax.tree.map(jnp.zeros_like, guide), jnp.array(0))
    guide, total, taken = lax.fori_loop(0, rounds, one_round, start)
    return _Improved(guide, jax.tree.map(lambda x: x / rounds, total), 2 * taken > rounds * _ROUND)


def _svi(key: Array, log_density: Density, size: int, rate: Array | float) -> tuple[Guide, Array]:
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

    def descend(_: int, gradient: PyTree, values: PyTree) -> PyTree:
        step = jax.tree.map(lambda g: rate * g, gradient)
        return jax.tree.map(jnp.subtract, values, optimizers.clip_grads(step, _LONGEST_STEP))

    def step(_: int, carry: tuple[SVIState, Array]) -> tuple[SVIState, Array]:
        state, count = carry
        state, loss = svi.stable_update(state)
        return state, count + jnp.isfinite(loss)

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


def _is_fusable(frame: Frame, evidence: Target) -> bool:
    return evidence.is_light and frame.size <= SMALL
