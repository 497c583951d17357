"""What draws say about the experts."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from ppl_its.inference.fast.evidence import Evidence
from ppl_its.inference.model_target import ModelEvidence
from ppl_its.model.arm_values import Values
from ppl_its.posterior.gains import gains
from ppl_its.posterior.preferences import Crowd
from ppl_its.posterior.prob_picks_best import picks_best
from ppl_its.posterior.tables import ends, spread
from ppl_its.problem import Problem
from ppl_its.problem.expert import groups_of

# A label needs this much certainty that the gain is above a half (good), under a quarter (poor),
# or under a half though above nothing (fair).
_SURE = 0.8
# With fewer decisions than this, a label would describe the crowd or the prior, not the expert.
_FEWEST = 4
_COLUMNS = ["decisions", "beta", "beta_low", "beta_high", "lam", "lam_low", "lam_high"]
_COLUMNS += ["prob_picks_best", "gain", "gain_low", "gain_high", "guide"]


def expert_table(
    problem: Problem,
    evidence: Evidence | ModelEvidence,
    samples: Mapping[str, np.ndarray],
    values: Values,
    interval: float,
) -> pd.DataFrame:
    """From draws (n, ...)."""
    chances = picks_best(problem, evidence, samples, values)
    all_gains = gains(problem, _standards(problem, evidence, samples, values))
    return competence_table(problem, samples, chances, all_gains, interval)


def competence_table(
    problem: Problem,
    samples: Mapping[str, np.ndarray],
    chances: np.ndarray,
    all_gains: Mapping[int, np.ndarray],
    interval: float,
) -> pd.DataFrame:
    """Given each expert's chance of picking the best, and draws of each gain that is known."""
    levels, rows = [0.5, *ends(interval)], []
    group_of = {
        j: g for g, members in enumerate(groups_of(problem.experts).values()) for j in members
    }
    extra = ["bias", "lapse", *["habit"] * (problem.tasks is not None)]
    extra = [k for k in extra if any(getattr(x, k) != 0 for x in problem.experts)]
    for j, log in enumerate(problem.demos):
        row: dict[str, Any] = {"decisions": log.size, "prob_picks_best": chances[j]}
        for name in ("beta", "lam", *extra):
            given, column = getattr(log.expert, name), group_of.get(j) if name == "bias" else j
            draws = np.array([given if isinstance(given, float) else np.nan])
            if name in samples and (name in ("beta", "lam") or not isinstance(given, float)):
                draws = samples[name][:, column]
            row |= _named(name, np.quantile(draws, levels, method="nearest"))
        if log.expert.belief is not None:
            row |= _named("lam", [np.nan] * 3)
        row |= _named("gain", [np.nan] * 3) | {"guide": "unclear"}
        if j in all_gains:
            row |= _guide(all_gains[j], levels, log.size)
        rows.append(row)
    columns = _COLUMNS + [column for name in extra for column in _named(name, levels)]
    return pd.DataFrame(rows, pd.Index(problem.expert_names, name="expert"), columns)


def has_rewards(problem: Problem, evidence: Evidence | ModelEvidence) -> bool:
    """An agent's own rewards are only in its evidence, and a user's model has only the rows."""
    return bool(
        len(problem.rows.arms) or (isinstance(evidence, Evidence) and evidence.rewards.count)
    )


def _standards(
    problem: Problem,
    evidence: Evidence | ModelEvidence,
    samples: Mapping[str, np.ndarray],
    values: Values,
) -> Iterator[tuple[int, Values]]:
    """Each expert who can be rated, with the values to rate them by.

    Without rewards θ only echoes the choices, so the standard is what the other experts prefer.
    """
    kept, active = spread(len(values), 500), [j for j, x in enumerate(problem.demos) if len(x)]
    if has_rewards(problem, evidence):
        yield from dict.fromkeys(active, values[kept]).items()
    elif crowd := Crowd.of(problem, {name: x[kept] for name, x in samples.items()}):
        yield from ((j, crowd.values(without=j)) for j in active if crowd.can_judge(j))


def _guide(draws: np.ndarray, levels: list[float], decisions: int) -> dict[str, Any]:
    low, high, *points = np.quantile(draws, [1 - _SURE, _SURE, *levels])
    labels = {"good": low > 0.5, "poor": high < 0.25, "fair": low > 0 and high < 0.5}
    sure = (label for label, holds in labels.items() if holds and decisions >= _FEWEST)
    return _named("gain", points) | {"guide": next(sure, "unclear")}


def _named(name: str, points: Any) -> dict[str, float]:
    return dict(zip((name, f"{name}_low", f"{name}_high"), points, strict=True))
