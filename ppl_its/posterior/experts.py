"""What draws say about the experts."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from ppl_its.inference.target import Target
from ppl_its.inference.values import Values
from ppl_its.posterior import predictive
from ppl_its.posterior.gains import gain_of_shifts, gains
from ppl_its.posterior.preferences import Crowd
from ppl_its.posterior.tables import at_decisions, ends, spread
from ppl_its.problem import Decisions, Problem
from ppl_its.problem.expert import groups_of, is_default
from ppl_its.runtime.mapping import CELLS

# A label needs this much certainty that the gain is above a half (good), under a quarter (poor),
# or under a half though above nothing (fair).
_SURE = 0.8
# With fewer decisions than this, a label would describe the crowd or the prior, not the expert.
_FEWEST_DECISIONS = 4
_DRAWS_FOR_GAINS = 500
# For the chance of picking the best.
_FEWEST_DRAWS = 200
_MOST_DECISIONS = 200


def expert_table(
    problem: Problem,
    target: Target,
    draws: Mapping[str, np.ndarray],
    values: Values,
    interval: float,
) -> pd.DataFrame:
    """See `Posterior.experts`."""
    levels = [0.5, *ends(interval)]
    columns: dict[str, object] = {"decisions": [log.size for log in problem.demos]}
    if problem.tasks is not None:
        columns["tasks"] = [len(tasks) for tasks in _tasks_visited(problem)]
    beta = _quantiles(problem, draws, "beta", levels)
    columns |= _named("beta", beta)
    columns |= _named("lam", _quantiles(problem, draws, "lam", levels))
    columns["prob_picks_best"] = _picks_best(problem, target, draws, values)

    ratings = _ratings(problem, target, draws, values)
    columns |= _named("gain", _summed_up(problem, {j: x.gain for j, x in ratings.items()}, levels))
    beforehand = {j: x.beforehand for j, x in ratings.items()}
    if any(expert.learns for expert in problem.experts):
        columns |= _named("gain_beforehand", _summed_up(problem, beforehand, levels))
    columns["guide"] = [
        _guide(beforehand[j]) if j in ratings and log.size >= _FEWEST_DECISIONS else "unclear"
        for j, log in enumerate(problem.demos)
    ]

    for name in _further_traits(problem):
        columns |= _named(name, _quantiles(problem, draws, name, levels))
    if problem.tasks is not None:
        betas = draws["beta"] if np.shape(draws.get("beta", ()))[1:] == beta.shape[1:] else beta[:1]
        columns["prob_contrary"] = (betas < 0).mean(0)
    return pd.DataFrame(columns, pd.Index(problem.expert_names, name="expert"))


def _further_traits(problem: Problem) -> list[str]:
    """Those beyond the paper that any expert has."""
    names = ["bias", "lapse", "habit", "conformity", "learning"]
    found = {name for name in names if not all(is_default(x, name) for x in problem.experts)}
    if problem.tasks is None:
        found.discard("habit")
    return [name for name in names if name in found]


def has_rewards(problem: Problem, target: Target) -> bool:
    """An agent keeps its own rewards only in its target."""
    return bool(len(problem.rows.arms) or target.rewards.count)


def _quantiles(
    problem: Problem, draws: Mapping[str, np.ndarray], name: str, levels: list[float]
) -> Float[np.ndarray, "levels J"]:
    """Of one parameter of each expert. NaN where they have none, or a whole model does not say."""
    experts = problem.experts
    column_of = dict(enumerate(range(len(experts))))
    if name == "bias":
        groups = groups_of(experts).values()
        column_of = {j: group for group, members in enumerate(groups) for j in members}
    has_draws = np.shape(draws.get(name, ()))[1:] == (len(set(column_of.values())),)
    found = np.full((len(levels), len(experts)), np.nan)
    for j, expert in enumerate(experts):
        given = vars(expert)[name]
        if name == "lam" and expert.belief is not None:
            continue
        # A whole model may give β or λ a value of its own, in place of the log's.
        if has_draws and (name in ("beta", "lam") or not isinstance(given, float)):
            found[:, j] = np.quantile(draws[name][:, column_of[j]], levels, method="nearest")
        elif isinstance(given, float):
            found[:, j] = given
    return found


def _named(name: str, points: Float[np.ndarray, "3 J"]) -> dict[str, np.ndarray]:
    return dict(zip((name, f"{name}_low", f"{name}_high"), points, strict=True))


def _guide(gain: Float[np.ndarray, " n"]) -> str:
    low, high = np.quantile(gain, [1 - _SURE, _SURE])
    if low > 0.5:
        return "good"
    if high < 0.25:
        return "poor"
    return "fair" if low > 0 and high < 0.5 else "unclear"


class _Rating(NamedTuple):
    """One expert's gain at each draw, and what it would be on what they knew beforehand."""

    gain: Float[np.ndarray, " n"]
    beforehand: Float[np.ndarray, " n"]


def _ratings(
    problem: Problem, target: Target, draws: Mapping[str, np.ndarray], values: Values
) -> dict[int, _Rating]:
    kept = spread(len(values), _DRAWS_FOR_GAINS)
    draws = {name: x[kept] for name, x in draws.items()}
    values = values[kept]
    found = gains(problem, _standards(problem, target, draws, values))
    ratings = {j: _Rating(gain, gain) for j, gain in found.items()}
    if not (ratings and any(expert.learns for expert in problem.experts)):
        return ratings

    table = problem.decisions.take(_typical_rows(problem, 3 * len(kept)))
    as_they_chose = _chances(problem, target, draws, table)
    at_first = _chances(problem, target, draws, table._replace(experience=None, stretch=None))
    if as_they_chose is None or at_first is None:
        return ratings
    spans = table.spans(len(problem.demos))
    for j, standard in _standards(problem, target, draws, values):
        shifts = as_they_chose[:, spans[j]] - at_first[:, spans[j]]
        learned = gain_of_shifts(table.take(spans[j]), standard, shifts)
        ratings[j] = _Rating(found[j], found[j] - learned)
    return ratings


def _summed_up(
    problem: Problem, draws: Mapping[int, np.ndarray], levels: list[float]
) -> Float[np.ndarray, "levels J"]:
    found = np.full((len(levels), len(problem.demos)), np.nan)
    for j, own in draws.items():
        found[:, j] = np.quantile(own, levels)
    return found


def _tasks_visited(problem: Problem) -> list[Int[np.ndarray, " tasks"]]:
    table = problem.decisions
    return [np.unique(table.task[rows]) for rows in table.spans(len(problem.demos))]


def _standards(
    problem: Problem, target: Target, draws: Mapping[str, np.ndarray], values: Values
) -> Iterator[tuple[int, Values]]:
    """Each expert who can be rated, with the values to rate them by.

    Without rewards θ only echoes the choices, so there must be others to be judged by. In one task
    the standard is then what those prefer. Across tasks θ already weighs them by their records.
    """
    active = [j for j, log in enumerate(problem.demos) if len(log)]
    if not active or has_rewards(problem, target):
        yield from ((j, values) for j in active)
    elif problem.tasks is not None:
        visited = _tasks_visited(problem)
        visitors = np.bincount(np.concatenate(visited))
        yield from ((j, values) for j in active if (visitors[visited[j]] > 1).any())
    elif crowd := Crowd.of(problem, draws):
        yield from ((j, crowd.values(without=j)) for j in active if crowd.can_judge(j))


def _picks_best(
    problem: Problem, target: Target, draws: Mapping[str, np.ndarray], values: Values
) -> Float[np.ndarray, " J"]:
    """Averaged over the draws and over a spread of the decisions that each expert faced.

    It is NaN where the draws or a user's whole model do not say how an expert chooses.
    """
    count = len(problem.demos)
    unknown = np.full(count, np.nan)
    if not any(map(len, problem.demos)):
        return unknown
    table = problem.decisions.take(_typical_rows(problem, _FEWEST_DRAWS))
    cells = table.num_rows * max(table.width, target.dim)
    kept = spread(len(values), max(_FEWEST_DRAWS, CELLS // cells))
    chances = _chances(problem, target, {name: x[kept] for name, x in draws.items()}, table)
    if chances is None:
        return unknown
    scores = at_decisions(Values.scores, values[kept], table)
    of_best = chances.sum(2, where=scores == scores.max(2, keepdims=True)).mean(0)
    weights = np.bincount(table.expert, table.weights, count)
    totals = np.bincount(table.expert, table.weights * of_best, count)
    return totals / np.where(weights > 0, weights, np.nan)


def _chances(
    problem: Problem, target: Target, draws: Mapping[str, np.ndarray], table: Decisions
) -> Float[np.ndarray, "n N K"] | None:
    """Of each option. None where the draws or a user's whole model do not say."""
    if not target.predicts_choices(draws):
        if problem.tasks is None:
            return None
        # The errors were too many to keep, so these are their chances with errors like those.
        draws = predictive.completed(target, draws, np.random.default_rng(0), len(draws["theta"]))
    pieces, set_of = predictive.choice_tables(target, draws, table)
    found = []
    for piece in pieces:
        if piece is None:
            return None
        found.append(np.exp(piece[:, set_of, : table.width]))
    return np.concatenate(found)


def _typical_rows(problem: Problem, num_draws: int) -> Int[np.ndarray, " N"]:
    """Some of each expert's decisions. One is enough where they are all alike."""
    count = len(problem.demos)
    most = int(np.clip(5 * CELLS // (num_draws * problem.width * count), 5, _MOST_DECISIONS))
    rows = []
    for j, span in enumerate(problem.decisions.spans(count)):
        differ = problem.tasks is not None or problem.options_change(j) or problem.experts[j].learns
        rows.append(span.start + spread(span.stop - span.start, most if differ else 1))
    return np.concatenate(rows)
