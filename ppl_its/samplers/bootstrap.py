"""The paper's Bayesian bootstrap (Eq. 5.1): the minimiser of a randomly perturbed loss."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array, lax, random

from ppl_its.errors import InputError, SamplerError
from ppl_its.inference.fast.conditional import Conditional, Point
from ppl_its.inference.fast.evidence import Evidence
from ppl_its.inference.target import Target
from ppl_its.model.spec import Sample
from ppl_its.problem import checks
from ppl_its.runtime.fusing import fused
from ppl_its.runtime.linalg import apply
from ppl_its.samplers.conjugate import require_conditional
from ppl_its.samplers.contract import Info


@dataclass(frozen=True, kw_only=True)
class Bootstrap:
    """The paper's Bayesian bootstrap (Eq. 5.1), an approximate sampler for known competence.

    Each draw minimises the loss of Lemma 5.1, after giving each choice a random weight, adding
    noise to each reward, and shifting the priors by draws from them. The draws are independent,
    and they explore less than the posterior does.

    Args:
        as_printed: perturb each belief by N(0, I/λ), as Section 5.1 prints it. The default is
            N(0, I/λ²), which alone returns the belief's prior when there are no data.
        max_steps: Newton steps after which a solve counts as failed.
        weights: of each choice and each click. "exponential" is the paper's; "dirichlet" scales
            those to a mean of 1; "poisson" resamples the rows. Or a function of (key, counts) that
            gives, for each count of equal rows, the sum of their weights.
    """

    as_printed: bool = False
    max_steps: int = 200
    weights: str | Callable[[Array, Array], Array] = "exponential"
    approximate: ClassVar[bool] = True
    independent: ClassVar[bool] = True

    def __post_init__(self) -> None:
        checks.integer(self.max_steps, "max_steps")
        if not callable(self.weights) and self.weights not in [*_WEIGHTS]:
            raise InputError(
                f"weights must be one of {', '.join(_WEIGHTS)}, or a function of (key, counts), "
                f"not {self.weights!r}"
            )
        if self.weights == "exponential":  # Stored studies are found by a digest of the attributes.
            object.__delattr__(self, "weights")

    @property
    def name(self) -> str:
        kind = self.weights if isinstance(self.weights, str) else "own"
        changes = []
        if self.as_printed:
            changes.append("as printed")
        if kind != "exponential":
            changes.append(f"{kind} weights")
        return f"bootstrap ({', '.join(changes)})" if changes else "bootstrap"

    def check(self, evidence: Target) -> None:
        family = require_conditional("bootstrap", evidence).model.family
        if not (family.is_conjugate or hasattr(family, "reweighted")):
            raise SamplerError(
                f"'bootstrap' gives each reward a weight, and {family} are kept only as sums; "
                "use 'nuts', 'exact' or 'laplace'"
            )

    def init(self, key: Array, evidence: Evidence) -> tuple[()]:
        return ()

    def draw(
        self, key: Array, state: tuple[()], evidence: Evidence
    ) -> tuple[Sample, tuple[()], Info]:
        sample, info = fused(self._solve, evidence.is_small)(key, evidence)
        return sample, state, info

    def perturb(self, key: Array, evidence: Evidence) -> Conditional:
        """The loss of Eq. 5.1, on sufficient statistics.

        The perturbations of the prior and of every Gaussian reward add up to one draw from the
        Gaussian factor, and the Exp(1) weights of c equal rows add up to one Gamma(c) draw.
        """
        loss = evidence.conditional()
        noise_key, choice_key, reward_key = random.split(key, 3)
        noise = random.normal(noise_key, (1 + len(loss.beta), evidence.dim))
        error = noise[1:]
        if self.as_printed:
            lam = evidence.fixed.lam
            error *= jnp.sqrt(jnp.where(jnp.isinf(lam), 1.0, lam))[:, None]
        rewards = loss.rewards
        if rewards is not None:
            weigh = partial(self._weigh, reward_key)
            trials, sums = rewards.family.reweighted(rewards.trials, rewards.sums, weigh)
            rewards = replace(rewards, trials=trials, sums=sums)
        return replace(
            loss,
            centre=Point(loss.centre.theta + apply(loss.root, noise[0]), error),
            choices=replace(loss.choices, counts=self._weigh(choice_key, loss.choices.counts)),
            rewards=rewards,
        )

    def _weigh(self, key: Array, counts: Array) -> Array:
        function = self.weights if callable(self.weights) else _WEIGHTS[self.weights]
        weights = function(key, counts)
        if jnp.shape(weights) != counts.shape:
            raise InputError(
                f"weights(key, counts) must give one sum of weights for each count, in the shape "
                f"{counts.shape}, and gave {jnp.shape(weights)}"
            )
        return jnp.where(counts > 0, weights, 0.0).astype(float)

    def _solve(self, key: Array, evidence: Evidence) -> tuple[Sample, Info]:
        solution = self.perturb(key, evidence).mode(tolerance=1e-6, max_steps=self.max_steps)
        info = {"failed": ~solution.converged, "newton_steps": solution.num_steps}
        return evidence.sample(solution.point), info


class _Gammas(NamedTuple):
    weights: Array
    is_pending: Array
    turn: Array


def _exponential(key: Array, counts: Array) -> Array:
    """Gamma(count) draws for whole counts, by Marsaglia and Tsang (2000), and 0 for a count of 0.

    `random.gamma` runs this method entry by entry, which costs as much as the Newton solve does.
    """
    shape = jnp.maximum(counts, 1.0) - 1 / 3

    def propose(now: _Gammas) -> _Gammas:
        normal_key, level_key = random.split(random.fold_in(key, now.turn))
        normal = random.normal(normal_key, counts.shape)
        cube = (1 + normal * lax.rsqrt(9 * shape)) ** 3
        level = jnp.log(random.uniform(level_key, counts.shape))
        accepted = (cube > 0) & (level < normal**2 / 2 + shape * (1 - cube + jnp.log(abs(cube))))
        weights = jnp.where(now.is_pending, shape * cube, now.weights)
        return _Gammas(weights, now.is_pending & ~accepted, now.turn + 1)

    start = _Gammas(jnp.zeros_like(shape), counts > 0, jnp.array(0))
    return lax.while_loop(lambda now: now.is_pending.any(), propose, start).weights


def _dirichlet(key: Array, counts: Array) -> Array:
    """Rubin's (1981) weights, which add up to the number of rows."""
    weights = _exponential(key, counts)
    return weights * counts.sum() / jnp.maximum(weights.sum(), 1e-300)


_WEIGHTS: dict[str, Callable[[Array, Array], Array]] = {
    "exponential": _exponential,
    "dirichlet": _dirichlet,
    "poisson": random.poisson,
}
