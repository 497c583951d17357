"""Whether a fit can be trusted, in numbers and in plain words."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ppl_its.posterior.convergence import convergence
from ppl_its.samplers.contract import Adapter

MAX_RHAT = 1.01
MIN_ESS = 400
MAX_DIVERGENT_SHARE = 0.001


@dataclass(frozen=True)
class Diagnostics:
    """The checks on one fit.

    Attributes:
        max_rhat: the largest rank-normalised split R-hat of any site; NaN with too few draws.
        min_ess: the smallest bulk or tail effective sample size.
        divergences: divergent transitions.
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

    @property
    def ok(self) -> bool:
        """Whether there are no `problems`."""
        return not self.problems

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
            sentences += [f"The rewards {' and '.join(self.checked)}."] * bool(self.checked)
        lead = " ".join(dict.fromkeys(filter(None, [*sentences, self.evidence])))
        caveat = (
            " These draws are approximate, and independent draws pass R-hat and ESS however wrong "
            "they are; compare them with NUTS to see how far off they are."
        )
        return lead + caveat * self.approximate


def diagnose(
    sampler: Adapter,
    samples: Mapping[str, np.ndarray],
    stats: Mapping[str, np.ndarray],
    *,
    greedy: bool = False,
    explained: bool = False,
) -> Diagnostics:
    """Judge draws of shape (chain, draw, ...).

    `greedy` says that some expert's β is huge. With `explained`, the model is known to be at fault,
    and advice on sampling would mislead.
    """
    chains, draws = samples["theta"].shape[:2]
    columns = np.concatenate([x.reshape(chains, draws, -1) for x in samples.values()], axis=2)
    varies = np.isfinite(columns).all((0, 1)) & (columns != columns[:1, :1]).any((0, 1))
    table = convergence(columns[..., varies]) if varies.any() else np.full((3, 1), np.nan)
    max_rhat, min_ess = float(np.fmax.reduce(table[0])), float(np.fmin.reduce(table[1:], None))
    divergences, failed = (int(np.sum(stats.get(name, 0))) for name in ("diverging", "failed"))

    wall = "An expert is almost greedy, which suits sampler='elliptical'."
    walled = greedy and sampler.name != "elliptical"
    longer = wall if walled else "Take more draws."
    problems = []
    if draws > 1 and (samples["theta"] == samples["theta"][:, :1]).all((1, 2)).any():
        problems.append(f"A chain never moved. {wall if walled else 'Try another sampler.'}")
    elif np.isnan(max_rhat):
        problems.append(f"{draws} draws a chain are too few to check. Take more draws.")
    if max_rhat > MAX_RHAT:
        problems.append(f"The chains disagree: R-hat is {max_rhat:.3f}, above {MAX_RHAT}. {longer}")
    if min_ess < MIN_ESS:
        problems.append(f"There are only {min_ess:.0f} effective draws, under {MIN_ESS}. {longer}")
    if divergences > MAX_DIVERGENT_SHARE * chains * draws:
        smaller = "Try sampler=NUTS(target_accept=0.999), or sampler='elliptical' with more draws."
        problems.append(
            f"{divergences} of {chains * draws} transitions diverged, so part of the posterior "
            f"may be missed. {wall if walled else smaller}"
        )
    if failed:
        problems.append(
            f"{failed} of {chains * draws} solves did not converge. Allow more steps, or use "
            "sampler='nuts'."
        )
    problems += sampler.diagnose(stats)
    if explained and problems:
        problems = ["For that reason the sampler did not converge."]
    return Diagnostics(
        max_rhat,
        min_ess,
        divergences,
        failed,
        sampler.approximate,
        tuple(problems),
        sampler.summarise(stats),
    )
