"""Rewards that do not fit their family, and arms whose rewards belie their fitted mean."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, PyTree
from scipy.special import stdtrit

from ppl_its.inference.rewards_alone import RewardsAlone
from ppl_its.inference.values import Values
from ppl_its.model.parameters import Parameters
from ppl_its.model.rewards.family import Family, Fitted
from ppl_its.posterior.tables import arm_name, in_tasks, slices, spread, tasks_of_pulls
from ppl_its.problem import Problem, Rows
from ppl_its.problem.table import Options
from ppl_its.runtime.diagonal import Diagonal
from ppl_its.runtime.linalg import row_squares
from ppl_its.runtime.text import printable, quoted

_DRAWS_FOR_MEANS = 100
_DRAWS_FOR_VARIANCES = 1000
_LEAST_SLACK = 0.2  # Those draws cannot measure a smaller one.
_FEWEST_REWARDS = 5
# A gap must be this unlikely in the whole log, and this share of the range of the arms' means.
_P_VALUE = 1e-4
_SHARE = 0.1


class _Moments(NamedTuple):
    """Over the draws, for each recorded reward."""

    mean: Float[np.ndarray, " n"]
    variance: Float[np.ndarray, " n"]


def fitted_alone(problem: Problem, family: Family, alone: RewardsAlone) -> Fitted:
    """The rewards beside their own fit, on which neither the choices nor a wrong prior bear."""
    rows = problem.rows
    best = alone.least_squares()
    # The residuals of least squares have a known distribution. Other families need the prior.
    theta = best.theta if family.is_conjugate else alone.theta
    design = problem.bandit.options if rows.features is None else rows.features
    assert design is not None
    if isinstance(design, Diagonal):
        variance = np.asarray((best.root @ best.root.T).diagonal())
    else:
        pieces = slices(len(design), problem.bandit.dim)
        variance = np.concatenate([row_squares(design[at] @ best.root) for at in pieces])
    if rows.features is None:
        variance = variance[rows.arms]
    values = np.asarray(rows.means(problem.bandit, theta))
    return _fitted(rows, _Moments(values, variance), alone.parameters)


def fitted_by_draws(problem: Problem, draws: Values, medians: Mapping[str, PyTree]) -> Fitted:
    """The rewards beside the posterior, where they have no fit alone, as those of many tasks."""
    fixed = draws.target.model.fixed
    own = {name: medians[name] for name in {*draws.family.sites, "arm_noise"} & medians.keys()}
    if "task_scale" in draws.samples:
        own["task_scale"] = np.median(draws.samples["task_scale"], 0)
    parameters = fixed._replace(noise_sd=medians.get("noise_sd", fixed.noise_sd), own=own)
    scores = _at_pulls(Values.scores, draws[spread(len(draws), _DRAWS_FOR_VARIANCES)], problem)
    values = scores._replace(mean=draws.family.sign * scores.mean)
    fitted = _fitted(problem.rows, values, parameters)
    if not draws.family.is_conjugate:
        return fitted
    # The Gaussian's tests correct for leverage as least squares allows, and a prior does not. So
    # they get residuals of full size, and none of a reward that all but fixes its own fitted value.
    noise = fitted.noise_sd**2
    slack = 1 - fitted.variance / noise
    is_free = slack > _LEAST_SLACK
    residuals = (fitted.rewards - fitted.value) / np.sqrt(np.where(is_free, slack, np.inf))
    return fitted._replace(value=fitted.rewards - residuals, variance=np.where(is_free, 0, noise))


def _fitted(rows: Rows, values: _Moments, parameters: Parameters) -> Fitted:
    ratios = None if rows.noise_ratios is None else np.asarray(rows.noise_ratios)
    if "arm_noise" in parameters.own:
        inferred = np.asarray(parameters.noise_sds)[rows.arms] / np.asarray(parameters.noise_sd)
        ratios = inferred if ratios is None else ratios * inferred
    fitted = Fitted(np.asarray(rows.rewards), *values, parameters, np.asarray(rows.arms), ratios)
    if "task_scale" not in parameters.own:
        return fitted
    scales = np.asarray(parameters.own["task_scale"])[rows.tasks]
    ratios = scales if ratios is None else scales * ratios
    return fitted._replace(noise_ratios=ratios, tasks=np.asarray(rows.tasks))


def _at_pulls(
    worth: Callable[[Values, Options], np.ndarray], draws: Values, problem: Problem
) -> _Moments:
    rows = problem.rows
    tasks = tasks_of_pulls(problem)
    if rows.features is None:
        assert problem.bandit.options is not None
        values = worth(draws, problem.bandit.options).reshape(len(draws), problem.num_tasks, -1)
        return _Moments(values.mean(0)[tasks, rows.arms], values.var(0)[tasks, rows.arms])
    found = _Moments(np.empty(len(tasks)), np.empty(len(tasks)))
    for part in slices(len(tasks), len(draws) * problem.bandit.dim):
        values = worth(in_tasks(draws, tasks[part]), rows.features[part, None])[..., 0]
        found.mean[part] = values.mean(0)
        found.variance[part] = values.var(0)
    return found


def find_misfits(problem: Problem, family: Family, fitted: Fitted) -> list[str] | None:
    """Sentences of warning from the family's own tests, or None if it has none to make."""
    found = family.misfits(fitted)
    if found is None:
        return None
    sentences = []
    for text, row in found:
        if row is not None:
            arm = arm_name(problem, int(problem.rows.arms[row]))
            text = text.format(row=_place(problem, row), arm=arm)
        sentences.append(text)
    return sentences


def _place(problem: Problem, row: int) -> str:
    """Where a recorded reward stands, in the user's terms."""
    for name, log in zip(problem.expert_names, problem.demos, strict=True):
        (recorded,) = np.nonzero(~np.isnan(log.rewards))
        if row < len(recorded):
            if log.rows is not None:
                return f"row {printable(log.rows[recorded[row]])}"
            return f"row {recorded[row]} of the log of {quoted(name)}"
        row -= len(recorded)
    assert problem.history is not None
    return f"row {np.flatnonzero(~np.isnan(problem.history.rewards))[row]} of the history"


def about_arms(problem: Problem, draws: Values) -> list[str]:
    """Sentences of warning. The problem has a row for each reward."""
    found = _contradicted(problem, draws[spread(len(draws), _DRAWS_FOR_MEANS)])
    bandit = problem.bandit
    arms = problem.rows.arms
    infers_spread = "prior_scale" in draws.target.model.shared.centres
    if infers_spread and bandit.is_independent and bandit.dim > 1 and not np.ptp(arms):
        name = arm_name(problem, int(arms[0]))
        found.append(
            f"Only {name} has rewards, so the log cannot show how far the arms differ, and the "
            "others' intervals rest on a wide guess. Try them, or give their spread as `prior_sd`."
        )
    return found


def _contradicted(problem: Problem, draws: Values) -> list[str]:
    """The arm whose fitted mean, over its own pulls, lies furthest from what they paid."""
    rows = problem.rows
    fitted = _at_pulls(Values.means, draws, problem).mean
    residuals = rows.rewards - fitted
    table = pd.DataFrame({"average": rows.rewards, "fitted": fitted, "gap": residuals})
    by_arm = table.groupby(rows.arms)
    means = by_arm.mean()
    pulls = by_arm.size()
    if draws.family.discounts_outliers:
        # Judged by the bulk of the rewards, since far ones would widen the very error that is
        # to expose them. Their mean scatters about twice as much as the bulk does.
        sd = by_arm["gap"].quantile(0.84) - by_arm["gap"].quantile(0.16)
        least = np.quantile(residuals, 0.84) - np.quantile(residuals, 0.16)
        advice = (
            "This kind of reward discounts rare, large ones, but an arm earns those too. Unless "
            "they are mistakes, use `reward='gaussian'`."
        )
    else:
        sd = by_arm["gap"].std()
        least = (residuals - by_arm["gap"].transform("mean")).std()
        advice = (
            "Check the kind of reward, the prior, and whether the features tell the arms apart."
        )
    margin = stdtrit(pulls - 1, 1 - _P_VALUE / len(means)) * sd.clip(least) / np.sqrt(pulls)
    margin = margin.clip(_SHARE * np.ptp(means["fitted"]))
    excess = (means["gap"].abs() - margin)[(pulls >= _FEWEST_REWARDS) & (margin > 0)]
    if not (excess > 0).any():
        return []
    arm = excess.idxmax()
    return [
        f"The fit puts the mean of {arm_name(problem, arm)} at {means['fitted'][arm]:.4g}, but its "
        f"{pulls[arm]:,} rewards average {means['average'][arm]:.4g}. {advice}"
    ]
