"""The regret bounds of Section 4, for K independent Gaussian arms with the prior N(0, I)."""

import math
from dataclasses import dataclass

from ppl_its.errors import InputError
from ppl_its.problem import checks

_LARGEST = 10**100  # Products of three counts stay within a float.


@dataclass(frozen=True)
class Reading:
    """Lemma 4.6 and Theorem 4.7 under one reading of α₂. What is undefined is NaN."""

    f1: float  # bounds the chance that the log lacks the best arm; at most 1
    f2: float  # bounds the expected number of distinct arms in the log
    main: float
    remainder: float
    regret: float  # Eq. 4.6: main + remainder
    vacuous: bool  # undefined, or no better than `Bound.trivial`


@dataclass(frozen=True)
class Bound:
    """The result of `regret_bound`: Theorem 4.7, beside the bounds that need no expert.

    Attributes:
        alpha1: Lemma 4.6's α₁.
        log_alpha2: the log of its α₂, which itself soon overflows.
        printed: the bounds as the paper prints them. They are Lemma 4.6's `f1` and `f2`, and
            Eq. 4.6's `main` term, its `remainder` and their sum `regret`, which are NaN where they
            are undefined. `vacuous` says whether `regret` is undefined or no better than `trivial`.
        squared: the same with α₂² for α₂, which is what the lemma's proof supports.
        prior_free: Remark 4.5's √(T K log K), with its constant taken as 1.
        trivial: T times Eq. 4.5's range of the means. No policy does worse.
        failed: the lemma's conditions that do not hold, in sentences.
        notes: where a bound is vacuous, or no better than Remark 4.5.
    """

    alpha1: float
    log_alpha2: float
    printed: Reading
    squared: Reading
    prior_free: float
    trivial: float
    failed: tuple[str, ...]
    notes: tuple[str, ...]

    @property
    def applies(self) -> bool:
        """Whether all of the lemma's conditions hold."""
        return not self.failed


def informative_set_bound(
    num_arms: int, horizon: int, size: float, epsilon: float, *, reward_range: float | None = None
) -> float:
    """Theorem 4.4's bound on the regret, given a set of arms that probably holds the best one.

    The bound is √(T·size·(log size + ε log(K/ε))) + C₁Tε.

    Args:
        num_arms: K.
        horizon: T.
        size: the expected number of arms in the set.
        epsilon: ε, the chance that the set lacks the best arm.
        reward_range: C₁, the expected range of the arms' means. By default Eq. 4.5's.
    """
    num_arms = _count(num_arms, "num_arms", 1)
    horizon = _count(horizon, "horizon", 1)
    size = checks.number(size, "size", minimum=1)
    epsilon = checks.number(epsilon, "epsilon", minimum=0)
    if size > num_arms:
        raise InputError(f"size must be at most num_arms ({num_arms}), not {size:g}")
    if epsilon > 1:
        raise InputError(f"epsilon is a chance, so it must be at most 1, not {epsilon:g}")
    if reward_range is None:
        reward_range = _range(num_arms)
    reward_range = checks.number(reward_range, "reward_range", minimum=0)
    return _main_term(num_arms, horizon, size, epsilon) + reward_range * (horizon * epsilon)


def regret_bound(num_arms: int, horizon: int, num_demos: int, beta: float, lam: float) -> Bound:
    """Theorem 4.7's bound on the Bayesian regret of informed Thompson sampling.

    With f₁ and f₂ from Lemma 4.6, it is √(T f₂ (log f₂ + f₁ log(K/f₁))) + 2 √(2 log K) (T f₁ + 2),
    which is Eq. 4.6. The formulas are evaluated wherever they are defined, so check
    `Bound.applies`.

    Args:
        num_arms: K, the number of independent Gaussian arms, whose prior is N(0, I).
        horizon: T.
        num_demos: N, the length of the expert's log.
        beta: the expert's deliberateness β, which may be infinite.
        lam: the expert's knowledgeability λ, which may be infinite.
    """
    arms = _count(num_arms, "num_arms", 2)
    steps = _count(horizon, "horizon", 1)
    demos = _count(num_demos, "num_demos", 0)
    beta = checks.number(beta, "beta", minimum=0, infinite=True)
    lam = checks.number(lam, "lam", minimum=0, infinite=True)

    log_t_beta = math.log(steps) + math.log(beta) if beta else -math.inf
    alpha1 = math.nan
    if log_t_beta > 0:
        alpha1 = 0.0 if math.isinf(beta) else arms * min(log_t_beta / beta, 1)
    if math.isinf(lam) or not beta:
        ratio = 0.0  # An expert who knows θ pays nothing for knowledge, however greedy they are.
    elif not lam:
        ratio = math.inf
    else:
        ratio = beta / lam
    log_alpha2 = ratio * math.sqrt(2 * math.log(steps * arms))

    failed = []
    if arms < math.log2(steps):
        failed.append(
            f"Lemma 4.6 needs K ≥ log₂T, but K = {arms} and log₂T = {math.log2(steps):.4g}."
        )
    if log_t_beta <= 0:
        failed.append(f"α₁ is positive only where Tβ > 1, but Tβ = {steps * beta:.4g}.")
    elif alpha1 >= 1:
        failed.append(f"f₁ needs α₁ < 1, for log(1/α₁) to be positive, but α₁ = {alpha1:.4g}.")

    trivial = steps * _range(arms)
    prior_free = math.sqrt(steps * arms * math.log(arms))
    printed, squared = (
        _reading(arms, steps, demos, log_t_beta, alpha1, power * log_alpha2) for power in (1, 2)
    )
    notes = []
    for name, reading in (("As printed", printed), ("With α₂²", squared)):
        if math.isnan(reading.regret):
            notes.append(f"{name}, the bound is undefined.")
        elif reading.vacuous:
            notes.append(f"{name}, the bound is vacuous: no policy's regret passes {trivial:.4g}.")
        elif reading.regret >= prior_free:
            notes.append(f"{name}, the bound is no better than Remark 4.5's {prior_free:.4g}.")
    return Bound(
        alpha1, log_alpha2, printed, squared, prior_free, trivial, tuple(failed), tuple(notes)
    )


def _reading(
    arms: int, steps: int, demos: int, log_t_beta: float, alpha1: float, log_alpha2: float
) -> Reading:
    f1 = f2 = main = math.nan
    if alpha1 >= 0:
        strays = 0.0  # α₂KN/(Tβ), which matters only up to K
        if demos and math.isinf(log_alpha2):
            strays = arms
        elif demos:
            strays = arms * math.exp(min(log_alpha2 + math.log(demos) - log_t_beta, 0))
        f2 = min(alpha1 + 1 + strays + 1 / steps, float(arms))
    if alpha1 < 1:
        rivals = alpha1 + arms * math.exp(-log_t_beta)
        rivals += math.log(steps) / -math.log(alpha1) if alpha1 else 0
        hit = math.exp(-log_alpha2) / (1 + rivals)
        # Through log1p, since 1 - hit rounds to 1 long before N·hit is negligible.
        miss = math.exp(demos * math.log1p(-hit)) if hit < 1 else float(demos == 0)
        f1 = min(3 / steps + miss, 1.0)
        main = _main_term(arms, steps, f2, f1)
    remainder = _range(arms) * (steps * f1 + 2)
    regret = main + remainder
    return Reading(f1, f2, main, remainder, regret, not regret < steps * _range(arms))


def _main_term(arms: int, steps: int, size: float, epsilon: float) -> float:
    outside = epsilon * (math.log(arms) - math.log(epsilon)) if epsilon else 0.0
    return math.sqrt(steps * size * (math.log(size) + outside))


def _range(arms: int) -> float:
    """Eq. 4.5."""
    return 2 * math.sqrt(2 * math.log(arms))


def _count(value: int, name: str, minimum: int) -> int:
    if (count := checks.integer(value, name, minimum)) > _LARGEST:
        raise InputError(f"{name} must be at most 1e100")
    return count
