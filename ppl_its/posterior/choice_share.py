"""How much of a conclusion comes from the choices, and whether the rewards agree with it.

The posterior without the choices is approximated, so that every fit can afford this check: its
rewards' likelihood is a parabola, and its parameters are the full posterior's.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ppl_its.inference.fast.evidence import Evidence
from ppl_its.model.arm_values import Values
from ppl_its.posterior.conflicts import Summary
from ppl_its.posterior.tables import arm_name, decisions, prob_best, spread
from ppl_its.problem import Problem
from ppl_its.runtime.diagonal import Diagonal, spectrum

_DRAWS = 2000
_DRAWN = 0.1  # the least that the choices add to an arm's chance, for that to be worth a word


class Sources(NamedTuple):
    choice_share: float  # of what is known about the gaps between arms; NaN if it cannot be told
    sentence: str = ""
    disagree: bool = False  # The choices draw the answer away from what the rewards favour,
    overrule: bool = False  # and so far that it is confident.


def weigh_sources(
    problem: Problem, evidence: Evidence, samples: Mapping[str, np.ndarray], summary: Summary
) -> Sources:
    """From draws (n, ...)."""
    model, options = evidence.model, decisions(problem)
    bounded = model.prior is not None and model.prior.is_bounded
    has_choices = any(len(log) and log.expert.beta != 0 for log in problem.demos)
    if not (has_choices and options) or bounded or len(samples["theta"]) < 100:
        return Sources(np.nan)
    if not evidence.rewards.count:
        return Sources(1.0, "There are no rewards, so the answer rests on the choices alone.")
    kept = spread(len(samples["theta"]), _DRAWS)
    samples = {name: x[kept] for name, x in samples.items()}
    both = Values.of(model.family, samples)
    alone = Values(both.family, _rewards_alone(evidence, samples, summary), both.own)
    doubts = [sum(_gap_variance(draws, x) for x in options) for draws in (both, alone)]
    share = float(np.clip(1 - doubts[0] / doubts[1], 0, 1))
    lead = f"About {share:.0%} of what is known about the gaps between arms comes from the choices"

    cases = [_favourites(both, alone, x) for x in options]
    sure, without, rival = np.mean([case[2:] for case in cases], axis=0)
    disagree = bool(sure - without >= _DRAWN and rival >= max(0.5, 3 * without))
    arm, other = (
        ("the favoured arm", "another") if len(cases) > 1 else _names(problem, options[0], cases[0])
    )
    change = (
        f"{arm} is best with a chance of {sure:.0%}, and about {without:.0%} on the rewards alone"
    )
    if disagree:
        return Sources(
            share,
            f"The answer {'partly ' * bool(sure < 0.5)}rests on the choices, and the rewards "
            f"disagree: {change}, which favour {other} ({rival:.0%}). The experts may share a "
            "mistake; more rewards for those arms would settle it.",
            disagree=True,
            overrule=bool(sure >= 0.8),
        )
    if sure - without >= 2 * _DRAWN and sure >= 3 * without:
        return Sources(share, f"{lead}, and the rewards do not bear them out yet: {change}.")
    return Sources(share, f"{lead}: {change}.")


def _rewards_alone(
    evidence: Evidence, samples: Mapping[str, np.ndarray], summary: Summary
) -> np.ndarray:
    """(n, d): a draw of θ for each draw of the parameters."""
    model, typical, count = evidence.model, summary.parameters, len(samples["theta"])
    mean, scale, noise_sd = (
        np.broadcast_to(samples.get(name, getattr(typical, name)), count)[:, None]
        for name in ("prior_mean", "prior_scale", "noise_sd")
    )
    root = model.prior_root
    curvatures, rotation = spectrum(root.T @ summary.gram @ root)
    basis, centre = root @ rotation, np.asarray(model.prior_mean) + mean
    weight = (typical.noise_sd / noise_sd) ** 2
    slope = weight * (summary.slope + (summary.theta - centre) @ summary.gram) @ basis
    precision = scale**-2 + weight * curvatures.clip(0)
    noise = np.random.default_rng(0).standard_normal(precision.shape)
    return centre + (slope / precision + noise / np.sqrt(precision)) @ basis.T


def _gap_variance(draws: Values, options: Any) -> float:
    values = draws.linear(
        options if isinstance(options, Diagonal) else options[spread(len(options), 1000)]
    )
    return float((values - values.mean(1, keepdims=True)).var(0).mean())


def _favourites(both: Values, alone: Values, options: np.ndarray) -> tuple:
    """The arm that the choices help most and the rewards' favourite among the others; then the
    first one's chance with and without the choices, and the second one's without."""
    offered = np.ones(len(options), bool)
    chances, without = (prob_best(draws, options, offered) for draws in (both, alone))
    arm = (chances - without if (chances - without).max() >= _DRAWN else chances).argmax()
    other = np.where(np.arange(len(options)) == arm, -1, without).argmax()
    return arm, other, chances[arm], without[arm], without[other]


def _names(problem: Problem, options: np.ndarray, case: tuple) -> tuple[str, str]:
    actions, arms = problem.bandit.actions, case[:2]
    if not isinstance(options, Diagonal):
        matches = [] if actions is None else [(actions == options[at]).all(1) for at in arms]
        if not matches or not all(match.any() for match in matches):
            return "the favoured arm", "another"
        arms = tuple(match.argmax() for match in matches)
    return arm_name(problem, arms[0]), arm_name(problem, arms[1])
