"""How much of a conclusion comes from the choices, and whether the rewards agree with it.

The posterior without the choices is approximated, so that every fit can afford this check: its
rewards' likelihood is a parabola, and its noise is the full posterior's. A report makes that fit in
full, and `restated` then takes the figures from it.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import numpyro.distributions as dist
from jaxtyping import Float
from scipy.special import softmax

from ppl_its.inference.rewards_alone import RewardsAlone
from ppl_its.inference.target import Target
from ppl_its.inference.values import Values
from ppl_its.posterior.diagnostics import Diagnostics
from ppl_its.posterior.tables import arm_name, decisions, prob_best, spread
from ppl_its.problem import Bandit, Problem
from ppl_its.problem.table import Options
from ppl_its.runtime.diagonal import Diagonal
from ppl_its.runtime.text import percent, worded

_DRAWS = 2000
_FEWEST_DRAWS = 100
_MOST_OPTIONS = 1000
_DRAWN = 0.1  # the least that the choices add to an arm's chance, for that to be worth a word
_UNNAMED = ("the favoured arm", "another")


class Sources(NamedTuple):
    choice_share: float = np.nan  # of what is known about the gaps between arms
    sentence: str = ""
    disagree: bool = False  # The choices draw the answer away from what the rewards favour,
    overrule: bool = False  # and so far that it is confident.


class _Favourites(NamedTuple):
    """In one decision, the arm that the choices help most, and the rewards' favourite otherwise."""

    arm: int
    rival: int
    chance: float  # that the arm is best
    chance_alone: float  # the same on the rewards alone
    rivals_chance: float  # on the rewards alone


class _Prior(NamedTuple):
    """Draws of θ's prior, against the one at which the rewards were fitted."""

    shift: Float[np.ndarray, "n 1"]  # of its common mean
    ratio: Float[np.ndarray, "n 1"]  # of its scale


def weigh_sources(
    problem: Problem, target: Target, draws: Mapping[str, np.ndarray], alone: RewardsAlone | None
) -> Sources:
    prior = target.model.prior
    is_bounded = prior is not None and prior.is_bounded
    has_choices = any(len(log) and log.expert.beta != 0 for log in problem.demos)
    both = Values(target, draws)
    if is_bounded or len(both) < _FEWEST_DRAWS or not (has_choices and decisions(problem)):
        return Sources()
    if not target.rewards.count:
        return Sources(1.0, "There are no rewards, so the answer rests on the choices alone.")
    if alone is None:
        return Sources()
    kept = spread(len(both), _DRAWS)
    some = {name: x[kept] for name, x in draws.items()}
    theta = _draws_alone(problem.bandit, alone, some)
    return _weighed(problem, both, Values(target, some | {"theta": theta}))


def restated(checks: Diagnostics, problem: Problem, both: Values, alone: Values) -> Diagnostics:
    """The same verdict, with the figures of draws from a full fit to the rewards `alone`."""
    if not (checks.evidence and len(problem.rows.arms)):
        return checks
    sources = _weighed(problem, both, alone, checks.rewards_disagree)
    sentence = worded(sources.sentence, problem.bandit.costs)

    def renewed(texts: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(sentence if text == checks.evidence else text for text in texts)

    return replace(
        checks,
        choice_share=sources.choice_share,
        evidence=sentence,
        problems=renewed(checks.problems),
        misfits=renewed(checks.misfits),
    )


def _weighed(
    problem: Problem, both: Values, alone: Values, disagree: bool | None = None
) -> Sources:
    """The chances come from all the draws, as those in the table of arms do."""
    offers = [occasion.options for occasion in decisions(problem)]
    doubt = sum(_gap_variance(both, options) for options in offers)
    doubt_alone = sum(_gap_variance(alone, options) for options in offers)
    share = float(np.clip(1 - doubt / doubt_alone, 0, 1))

    cases = [_favourites(both, alone, options) for options in offers]
    sure = float(np.mean([case.chance for case in cases]))
    without = float(np.mean([case.chance_alone for case in cases]))
    rival = float(np.mean([case.rivals_chance for case in cases]))
    if disagree is None:
        disagree = sure - without >= _DRAWN and rival >= max(0.5, 3 * without)
    arm, other = _UNNAMED if len(cases) > 1 else _names(problem, offers[0], cases[0])
    about = "about " if 0.001 <= without <= 0.999 else ""
    change = (
        f"{arm} is best with a chance of {percent(sure)}, and "
        f"{about}{percent(without)} on the rewards alone"
    )
    if disagree:
        rests = "partly rests" if sure < 0.5 else "rests"
        sentence = (
            f"The answer {rests} on the choices, and the rewards disagree: {change}, which favour "
            f"{other} ({percent(rival)}). The experts may share a mistake; more rewards for those "
            "arms would settle it."
        )
        return Sources(share, sentence, disagree=True, overrule=sure >= 0.8)
    # Choices can rule an arm out and leave open how bad it is, and the share then understates them.
    if sure - without >= 2 * _DRAWN:
        caveat = ", and the rewards do not bear them out yet" if sure >= 3 * without else ""
        return Sources(share, f"Much of the answer comes from the choices{caveat}: {change}.")
    lead = f"About {share:.0%} of what is known about the gaps between arms comes from the choices"
    return Sources(share, f"{lead}: {change}.")


def _draws_alone(
    bandit: Bandit, alone: RewardsAlone, draws: Mapping[str, np.ndarray]
) -> Float[np.ndarray, "n d"]:
    """A draw of θ for each draw of the parameters."""
    rng = np.random.default_rng(0)
    count = len(draws["theta"])
    held = alone.parameters

    def column(name: str) -> Float[np.ndarray, "n 1"]:
        return np.broadcast_to(draws.get(name, held.by_site()[name]), count)[:, None]

    # The choices move the prior's mean and scale too, so those are drawn again. That is in closed
    # form for a log's default priors; under any others the full posterior's draws must do.
    level = bandit.prior_mean if "prior_mean" in draws else None
    spreading = bandit.prior_scale if "prior_scale" in draws else None
    if isinstance(level, dist.Normal | None) and isinstance(spreading, dist.LogNormal | None):
        prior = _prior_given_rewards(alone, level, spreading, rng, count)
    else:
        shift = column("prior_mean") - held.prior_mean
        prior = _Prior(shift, column("prior_scale") / held.prior_scale)

    curvatures, basis = alone.directions()
    weight = 1.0 if "arm_noise" in draws else (held.noise_sd / column("noise_sd")) ** 2
    centre = alone.prior_mean + prior.shift
    slope = weight * (alone.slope_at(centre) @ basis)
    precision = prior.ratio**-2 + weight * curvatures
    noise = rng.standard_normal(precision.shape)
    return centre + (slope / precision + noise / np.sqrt(precision)) @ basis.T


def _prior_given_rewards(
    alone: RewardsAlone,
    level: dist.Normal | None,
    spreading: dist.LogNormal | None,
    rng: np.random.Generator,
    count: int,
) -> _Prior:
    """Given the priors of its mean and of its scale s, which is drawn from a grid.

    Along a direction with the curvature c, the rewards' slope at the prior's mean is
    N(0, c (1 + s² c)). It is linear in that mean, which can so be integrated out.
    """
    held = alone.parameters
    middle = 0.0 if level is None else float(level.loc) - held.prior_mean
    width = 0.0 if level is None else float(level.scale)
    scores = np.linspace(-6, 6, 241)
    ratios = np.ones(len(scores))
    if spreading is not None:
        ratios = np.exp(float(spreading.loc) + float(spreading.scale) * scores) / held.prior_scale

    curvatures, basis = alone.directions()
    seen = curvatures > 1e-12 * curvatures.max()
    slope = (alone.slope_at(alone.prior_mean + middle) @ basis)[seen]
    tilt = (np.full(len(seen), width) @ alone.gram @ basis)[seen]  # what one sd of the mean takes
    variances = curvatures[seen] * (1 + ratios[:, None] ** 2 * curvatures[seen])
    precision = 1 + (tilt**2 / variances).sum(1)  # of the mean, in its prior's sds
    shift = (tilt * slope / variances).sum(1) / precision
    misfit = ((slope - shift[:, None] * tilt) ** 2 / variances + np.log(variances)).sum(1)
    chances = softmax(-(misfit + shift**2 + np.log(precision) + scores**2) / 2)
    at = rng.choice(len(scores), (count, 1), p=chances)
    return _Prior(middle + width * rng.normal(shift[at], precision[at] ** -0.5), ratios[at])


def _gap_variance(draws: Values, options: Options) -> float:
    if not isinstance(options, Diagonal):
        options = options[spread(len(options), _MOST_OPTIONS)]
    scores = draws[spread(len(draws), _DRAWS)].scores(options)
    return float((scores - scores.mean(1, keepdims=True)).var(0).mean())


def _favourites(both: Values, alone: Values, options: Options) -> _Favourites:
    offered = np.ones(len(options), bool)
    chances = prob_best(both, options, offered)
    without = prob_best(alone, options, offered)
    added = chances - without
    arm = int(added.argmax() if added.max() >= _DRAWN else chances.argmax())
    rival = int(np.where(np.arange(len(options)) == arm, -1, without).argmax())
    return _Favourites(arm, rival, chances[arm], without[arm], without[rival])


def _names(problem: Problem, options: Options, case: _Favourites) -> tuple[str, str]:
    actions = problem.bandit.actions
    if actions is None:
        return _UNNAMED

    def name(option: int) -> str:
        if not isinstance(options, Diagonal):
            option = int(np.all(actions == options[option], axis=1).argmax())
        return arm_name(problem, option)

    return name(case.arm), name(case.rival)
