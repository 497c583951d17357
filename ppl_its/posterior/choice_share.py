"""How much of a conclusion comes from the choices, and whether the rewards agree with it.

The posterior without the choices is approximated, so that every fit can afford this check: its
rewards' likelihood is a parabola, and its noise is the full posterior's. A report makes that fit in
full, and `restated` then takes the figures from it.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import numpyro.distributions as dist
from scipy.special import softmax

from ppl_its.inference.fast.evidence import Evidence
from ppl_its.model.arm_values import Values
from ppl_its.posterior.conflicts import Summary
from ppl_its.posterior.diagnostics import Diagnostics
from ppl_its.posterior.tables import arm_name, decisions, prob_best, spread
from ppl_its.problem import Problem
from ppl_its.runtime.diagonal import Diagonal, spectrum
from ppl_its.runtime.text import percent, worded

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
    both, kept = Values.of(model.family, samples), spread(len(samples["theta"]), _DRAWS)
    theta = _rewards_alone(problem, evidence, {k: x[kept] for k, x in samples.items()}, summary)
    return _weighed(problem, options, both, replace(both[kept], theta=theta))


def restated(checks: Diagnostics, problem: Problem, both: Values, alone: Values) -> Diagnostics:
    """The same verdict, with the figures of draws from a full fit to the rewards `alone`."""
    if not (checks.evidence and len(problem.rows.arms)):
        return checks
    sources = _weighed(problem, decisions(problem), both, alone, checks.rewards_disagree)
    sentence = worded(sources.sentence, problem.bandit.costs)
    problems, misfits = (
        tuple(sentence if text == checks.evidence else text for text in texts)
        for texts in (checks.problems, checks.misfits)
    )
    share = sources.choice_share
    return replace(
        checks, choice_share=share, evidence=sentence, problems=problems, misfits=misfits
    )


def _weighed(
    problem: Problem, options: list, both: Values, alone: Values, disagree: bool | None = None
) -> Sources:
    """The chances come from all the draws, as those in the table of arms do."""
    doubts = [sum(_gap_variance(draws, x) for x in options) for draws in (both, alone)]
    share = float(np.clip(1 - doubts[0] / doubts[1], 0, 1))

    cases = [_favourites(both, alone, x) for x in options]
    sure, without, rival = np.mean([case[2:] for case in cases], axis=0)
    if disagree is None:
        disagree = bool(sure - without >= _DRAWN and rival >= max(0.5, 3 * without))
    arm, other = (
        ("the favoured arm", "another") if len(cases) > 1 else _names(problem, options[0], cases[0])
    )
    change = (
        f"{arm} is best with a chance of {percent(sure)}, and "
        f"{'about ' * bool(0.001 <= without <= 0.999)}{percent(without)} on the rewards alone"
    )
    if disagree:
        return Sources(
            share,
            f"The answer {'partly ' * bool(sure < 0.5)}rests on the choices, and the rewards "
            f"disagree: {change}, which favour {other} ({percent(rival)}). The experts may share "
            "a mistake; more rewards for those arms would settle it.",
            disagree=True,
            overrule=bool(sure >= 0.8),
        )
    # Choices can rule an arm out and leave open how bad it is, and the share then understates them.
    if sure - without >= 2 * _DRAWN:
        caveat = ", and the rewards do not bear them out yet" * bool(sure >= 3 * without)
        return Sources(share, f"Much of the answer comes from the choices{caveat}: {change}.")
    lead = f"About {share:.0%} of what is known about the gaps between arms comes from the choices"
    return Sources(share, f"{lead}: {change}.")


def _rewards_alone(
    problem: Problem, evidence: Evidence, samples: Mapping[str, np.ndarray], summary: Summary
) -> np.ndarray:
    """(n, d): a draw of θ for each draw of the parameters."""
    model, typical, count = evidence.model, summary.parameters, len(samples["theta"])
    mean, scale, noise_sd = (
        np.broadcast_to(samples.get(name, getattr(typical, name)), count)[:, None]
        for name in ("prior_mean", "prior_scale", "noise_sd")
    )
    root = model.prior_root
    curvatures, rotation = spectrum(root.T @ summary.gram @ root)
    basis, rng = root @ rotation, np.random.default_rng(0)

    def slopes(mean: Any) -> np.ndarray:
        gap = summary.theta - np.asarray(model.prior_mean) - mean
        return (summary.slope + gap @ summary.gram) @ basis

    # The choices move the prior's mean and scale too, so those are drawn again. That is in closed
    # form for a log's default priors; under any others the full posterior's draws must do.
    kinds = {"prior_mean": dist.Normal, "prior_scale": dist.LogNormal}
    priors = {name: getattr(problem.bandit, name) for name in kinds if name in samples}
    if priors and all(isinstance(x, kinds[name]) for name, x in priors.items()):
        mean, scale = _prior_given_rewards(priors, typical, curvatures, slopes, rng, count)
    weight = (typical.noise_sd / noise_sd) ** 2
    centre, slope = np.asarray(model.prior_mean) + mean, weight * slopes(mean)
    precision = scale**-2 + weight * curvatures.clip(0)
    noise = rng.standard_normal(precision.shape)
    return centre + (slope / precision + noise / np.sqrt(precision)) @ basis.T


def _prior_given_rewards(
    priors: dict[str, Any],
    typical: Any,
    curvatures: np.ndarray,
    slopes: Callable[[Any], np.ndarray],
    rng: np.random.Generator,
    count: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Draws (count, 1) of the prior's mean, and of its scale s from a grid.

    Along a direction with the curvature c, the rewards' slope at the prior's mean is
    N(0, c (1 + s² c)). It is linear in that mean, which can so be integrated out.
    """
    level, spreading = priors.get("prior_mean"), priors.get("prior_scale")
    middle, width = (level.loc, level.scale) if level else (typical.prior_mean, 0.0)
    middle, width, scores = float(middle), float(width), np.linspace(-6, 6, 241)
    scales = np.full(len(scores), typical.prior_scale)
    if spreading:
        scales = np.exp(float(spreading.loc) + float(spreading.scale) * scores)
    seen = curvatures > 1e-12 * curvatures.max()
    slope, tilt = slopes(middle)[seen], (slopes(middle) - slopes(middle + width))[seen]
    variances = curvatures[seen] * (1 + scales[:, None] ** 2 * curvatures[seen])
    precision = 1 + (tilt**2 / variances).sum(1)  # of the mean, in its prior's sds
    shift = (tilt * slope / variances).sum(1) / precision
    misfit = ((slope - shift[:, None] * tilt) ** 2 / variances + np.log(variances)).sum(1)
    chances = softmax(-(misfit + shift**2 + np.log(precision) + scores**2) / 2)
    at = rng.choice(len(scores), (count, 1), p=chances)
    return middle + width * rng.normal(shift[at], precision[at] ** -0.5), scales[at]


def _gap_variance(draws: Values, options: Any) -> float:
    values = draws[spread(len(draws), _DRAWS)].linear(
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
