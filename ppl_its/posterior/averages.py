"""What each arm's own rewards show, beside what the fit says of its mean."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from ppl_its.inference.fast.evidence import Evidence
from ppl_its.model.arm_values import Values
from ppl_its.posterior.tables import arm_name, slices, spread
from ppl_its.problem import Problem

_DRAWS, _FEWEST_REWARDS = 100, 5
# A gap must be this unlikely in the whole log, and this share of the range of the arms' means.
_P_VALUE, _SHARE = 1e-4, 0.1


def about_arms(
    problem: Problem, evidence: Evidence, samples: Mapping[str, np.ndarray]
) -> list[str]:
    """Sentences of warning, from draws (n, ...)."""
    arms = problem.rows.arms
    # An agent has further rewards that it keeps only as sums.
    if not len(arms) or abs(float(evidence.rewards.count) - problem.rows.size) > 0.5:
        return []
    draws = Values.of(evidence.model.family, samples)
    found = _contradicted(problem.written_out(or_sample=True), draws[spread(len(draws), _DRAWS)])
    bandit = problem.bandit
    if "prior_scale" in samples and bandit.is_independent and bandit.dim > 1 and not np.ptp(arms):
        found.append(
            f"Only {arm_name(problem, arms[0])} has rewards, so the log cannot show how far the "
            "arms differ, and the others' intervals rest on a wide guess. Try them, or give their "
            "spread as `prior_sd`."
        )
    return found


def _contradicted(problem: Problem, draws: Values) -> list[str]:
    """The arm whose fitted mean, over its own pulls, lies furthest from what they paid."""
    rows, fitted = problem.rows, np.zeros(len(problem.rows.arms))
    if rows.features is None:
        fitted = draws.means(draws.linear(problem.bandit.options)).mean(0)[rows.arms]
    else:
        for part in slices(len(fitted), len(draws)):
            fitted[part] = draws.means(draws.linear(rows.features[part])).mean(0)
    residuals = rows.rewards - fitted
    table = pd.DataFrame({"average": rows.rewards, "fitted": fitted, "gap": residuals})
    by_arm = table.groupby(rows.arms)
    means, pulls = by_arm.mean(), by_arm.size()
    if draws.family.discounts_outliers:
        # Judged by the bulk of the rewards, since far ones would widen the very error that is
        # to expose them. Their mean scatters about twice as much as the bulk does.
        sd = 2 * by_arm["gap"].agg(lambda x: np.subtract(*x.quantile([0.84, 0.16])) / 2)
        least = np.subtract(*np.quantile(residuals, [0.84, 0.16]))
    else:
        sd, least = by_arm["gap"].std(), (residuals - by_arm["gap"].transform("mean")).std()
    margin = stdtrit(pulls - 1, 1 - _P_VALUE / len(means)) * sd.clip(least) / np.sqrt(pulls)
    margin = margin.clip(_SHARE * np.ptp(means["fitted"]))
    excess = (means["gap"].abs() - margin)[(pulls >= _FEWEST_REWARDS) & (margin > 0)]
    if not (excess > 0).any():
        return []
    arm = excess.idxmax()
    advice = (
        "This kind of reward discounts rare, large ones, but an arm earns those too. Unless they "
        "are mistakes, use `reward='gaussian'`."
        if draws.family.discounts_outliers
        else "Check the kind of reward, the prior, and whether the features tell the arms apart."
    )
    return [
        f"The fit puts the mean of {arm_name(problem, arm)} at {means['fitted'][arm]:.4g}, but its "
        f"{pulls[arm]:,} rewards average {means['average'][arm]:.4g}. {advice}"
    ]
