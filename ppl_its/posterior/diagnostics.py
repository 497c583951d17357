"""Whether a fit can be trusted, in numbers and in plain words."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ppl_its.posterior.axes import entry_name
from ppl_its.posterior.convergence import convergence
from ppl_its.problem import Problem
from ppl_its.samplers.contract import Adapter

MAX_RHAT = 1.01
MIN_ESS = 400

_APPROXIMATE = (
    "These draws are approximate, and independent draws pass R-hat and ESS however wrong they are; "
    "compare them with NUTS to see how far off they are."
)


@dataclass(frozen=True)
class Diagnostics:
    """The checks on one fit.

    Attributes:
        max_rhat: the largest rank-normalised split R-hat of any site; NaN with too few draws.
        min_ess: the smallest bulk or tail effective sample size.
        divergences: draws that had a divergent transition.
        failed_solves: optimisations that did not converge.
        approximate: whether the sampler follows an approximation, which no check here can see.
        problems: every reason for doubt, each with what to try.
        extra: the sampler's own figures, such as `pareto_k` or `edge_mass`.
        misfits: those `problems` that lie between the model and the data, and not in the sampler.
        choice_share: how much of what is known about the gaps between arms comes from the choices:
            1 less their variance over what it would be on the rewards alone. NaN if not known.
        evidence: a sentence on what the choices add, with the favoured arm's chance under each.
        rewards_disagree: whether the choices draw the answer away from what the rewards favour.
        checked: what the rewards were checked for, in words.
        remarks: what else the sampler has to tell, such as how many transitions diverged.
    """

    max_rhat: float
    min_ess: float
    divergences: int
    failed_solves: int
    approximate: bool
    problems: tuple[str, ...]
    extra: dict[str, float]
    misfits: tuple[str, ...] = ()
    choice_share: float = math.nan
    evidence: str = ""
    rewards_disagree: bool = False
    checked: tuple[str, ...] = ()
    remarks: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether there are no `problems`."""
        return not self.problems

    @property
    def doubts(self) -> tuple[str, ...]:
        """Those `problems` that lie in the sampler."""
        return tuple(text for text in self.problems if text not in self.misfits)

    @property
    def verdict(self) -> str:
        """What the checks found, in sentences."""
        figures = (
            f"R-hat is at most {self.max_rhat:.3f}, there are at least {self.min_ess:.0f} "
            f"effective draws, and {self.divergences} diverged."
        )
        if self.problems:
            sentences = ["Do not rely on this fit yet.", *self.problems]
        elif self.rewards_disagree:
            sentences = [self.evidence, f"The sampler itself is sound: {figures}"]
        else:
            found = "found no fault" if self.approximate else "passed"
            sentences = [f"The sampler's checks {found}: {figures}"]
            if self.checked:
                sentences.append(f"The rewards {' and '.join(self.checked)}.")
        sentences += self.remarks
        if self.evidence and self.evidence not in sentences:
            sentences.append(self.evidence)
        if self.approximate:
            sentences.append(_APPROXIMATE)
        return " ".join(sentences)


class Mixing(NamedTuple):
    """The worst figures among some quantities, and the site and the entry that has each."""

    rhat: float = math.nan
    ess: float = math.nan
    rhat_at: tuple[str, int] = ("theta", 0)
    ess_at: tuple[str, int] = ("theta", 0)

    @classmethod
    def of(cls, samples: Mapping[str, Float[np.ndarray, "chain draw ..."]]) -> "Mixing":
        """Of every entry that varies. One that is NaN is no part of the model."""
        worst = cls()
        for site, draws in samples.items():
            columns = draws.reshape(*draws.shape[:2], -1)
            varies = (columns != columns[:1, :1]).any((0, 1)) & ~np.isnan(columns).any((0, 1))
            if not varies.any():
                continue
            rhats, bulk, tail = convergence(columns if varies.all() else columns[..., varies])
            if np.isnan(rhats).all():
                continue
            sizes = np.fmin(bulk, tail)
            entries = np.flatnonzero(varies)
            if not np.nanmax(rhats) <= worst.rhat:
                entry = int(entries[np.nanargmax(rhats)])
                worst = worst._replace(rhat=float(np.nanmax(rhats)), rhat_at=(site, entry))
            if not np.nanmin(sizes) >= worst.ess:
                entry = int(entries[np.nanargmin(sizes)])
                worst = worst._replace(ess=float(np.nanmin(sizes)), ess_at=(site, entry))
        return worst

    @property
    def is_slow(self) -> bool:
        return self.rhat > MAX_RHAT or self.ess < MIN_ESS


def diagnose(
    sampler: Adapter,
    samples: Mapping[str, Float[np.ndarray, "chain draw ..."]],
    stats: Mapping[str, Float[np.ndarray, "chain draw"]],
    problem: Problem | None = None,
    remedy: Callable[[], str | None] = lambda: None,
) -> Diagnostics:
    """Judge the draws.

    Args:
        problem: gives the quantities their names.
        remedy: asked only if the chains are in trouble. It knows better than the usual advice where
            the model is the cause.
    """
    theta = samples["theta"]
    chains, draws = theta.shape[:2]
    total = chains * draws
    mixing = Mixing.of(samples)
    divergences = int(np.sum(stats.get("diverging", 0)))
    failed = int(np.sum(stats.get("failed", 0)))
    is_still = (theta == theta[:, :1]).reshape(chains, -1).all(1)

    problems = []
    if draws > 1 and is_still.any():
        problems.append(f"A chain never moved. {remedy() or 'Try another sampler.'}")
    elif np.isnan(mixing.rhat):
        problems.append(f"{draws} draws a chain are too few to check. Take more draws.")
    if broken := [site for site, x in samples.items() if _is_partly_nan(x)]:
        problems.append(
            f"Some draws of {broken[0]} are NaN, so it could not be checked. Look for a value at "
            "which the model is not defined."
        )
    if mixing.is_slow:
        advice = remedy() or "Take more draws."
        problems.append(f"{_slowness(mixing, samples, problem)} {advice}")
    if divergences:
        usual = "Try sampler=NUTS(target_accept=0.999), or sampler='elliptical' with more draws."
        problems.append(
            f"{divergences} of {total} draws diverged, so part of the posterior may be missed. "
            f"{remedy() or usual}"
        )
    if failed:
        problems.append(
            f"{failed} of {total} solves did not converge. Allow more steps, or use sampler='nuts'."
        )
    return Diagnostics(
        max_rhat=mixing.rhat,
        min_ess=mixing.ess,
        divergences=divergences,
        failed_solves=failed,
        approximate=sampler.approximate,
        problems=(*problems, *sampler.diagnose(stats)),
        extra=sampler.summarise(stats),
        remarks=tuple(sampler.remarks(stats)),
    )


def _is_partly_nan(draws: Float[np.ndarray, "chain draw ..."]) -> bool:
    missing = np.isnan(draws)
    return bool((missing.any((0, 1)) & ~missing.all((0, 1))).any())


def _slowness(mixing: Mixing, samples: Mapping[str, np.ndarray], problem: Problem | None) -> str:
    """Which quantity is slow, and whether that reaches what the fit says of the arms."""

    def name(site: str, entry: int) -> str:
        return entry_name(problem, site, samples[site].shape[2:], entry)

    rhat = f"an R-hat of {mixing.rhat:.3f}, above {MAX_RHAT}"
    ess = f"only {mixing.ess:.0f} effective draws, under {MIN_ESS}"
    if mixing.rhat <= MAX_RHAT:
        figures = f"{name(*mixing.ess_at)} has {ess}"
    elif mixing.ess >= MIN_ESS:
        figures = f"{name(*mixing.rhat_at)} has {rhat}"
    elif mixing.rhat_at == mixing.ess_at:
        figures = f"{name(*mixing.rhat_at)} has {rhat}, and {ess}"
    else:
        figures = f"{name(*mixing.rhat_at)} has {rhat}, and {name(*mixing.ess_at)} has {ess}"

    # A level that all arms share can mix well and hide slow gaps, which decide the best arm.
    values = samples.get("arm_mean", samples["theta"])
    answers = {"values": values}
    if values.shape[-1] > 1:
        answers["gaps"] = values - values.mean(-1, keepdims=True)
    arms = Mixing.of(answers)
    own = f"an R-hat of up to {arms.rhat:.3f} and at least {arms.ess:.0f} effective draws"
    if arms.is_slow or np.isnan(arms.rhat):
        reach = f"The arms' values and chances of being best are affected: they have {own}."
    else:
        reach = f"The arms' values and chances of being best do not seem affected: they have {own}."
    return f"The chains have not converged: {figures}. {reach}"
