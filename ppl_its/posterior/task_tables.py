"""What draws say about each task's arms, and about each expert's record."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from ppl_its.inference.fast.choice_counts import width_of
from ppl_its.inference.fast.task_statistics import offers_of
from ppl_its.model.arm_values import Values
from ppl_its.model.records import attenuation
from ppl_its.model.spec import ModelSpec
from ppl_its.posterior import tables
from ppl_its.posterior.experts import competence_table
from ppl_its.problem import Problem
from ppl_its.problem.bandit import arm_labels
from ppl_its.runtime.diagonal import Diagonal

_DRAWS, _MOST_DECISIONS = 400, 2000  # for an expert's record


def linear(theta: np.ndarray, options: Any) -> np.ndarray:
    """(draws, n, K): a·θ, from θ (draws, n, d) and options (K, d) or (n, K, d)."""
    if isinstance(options, Diagonal):
        return theta
    return theta @ options.T if options.ndim == 2 else np.einsum("snd,nkd->snk", theta, options)


def task_arms(problem: Problem) -> np.ndarray:
    """(T, K): the arms that were ever on offer in each task. Where nobody chose, all are."""
    assert problem.tasks is not None
    tasks, width = problem.tasks, width_of(problem)
    found = np.zeros((len(tasks.names), width), bool)
    available = offers_of(problem, width)[0]
    if available is not None:
        np.logical_or.at(found, tasks.of_decisions(problem.demos), available)
    found[~found.any(1)] = True
    found[tasks.of_rewards, problem.rows.arms] = True
    return found


def chances_of_best(draws: Values, options: Any, offered: np.ndarray) -> np.ndarray:
    """(T, K), from draws of θ (n, T, d) and what each task has on offer (T, K)."""
    found = np.empty(offered.shape)
    for at in tables.slices(len(offered), len(draws) * offered.shape[1]):
        scores = draws.scores(linear(draws.theta[:, at], options))
        found[at] = tables.among_best(np.where(offered[at], scores, -np.inf)).mean(0)
    return found


def arm_table(
    problem: Problem, draws: Values, options: Any, offered: np.ndarray, interval: float
) -> pd.DataFrame:
    """A row for each task and each arm that it has on offer."""
    assert problem.tasks is not None
    parts = [
        draws.means(linear(draws.theta[:, at], options)).reshape(len(draws), -1)
        for at in tables.slices(len(offered), len(draws) * offered.shape[1])
    ]
    table = pd.concat(tables.describe(part, interval) for part in parts)
    table["prob_best"] = chances_of_best(draws, options, offered).ravel()
    arms = arm_labels(problem.bandit, len(options))
    return table.set_axis(pairs(task=problem.tasks.names, arm=arms))[offered.ravel()]


def pairs(**labels: Any) -> pd.MultiIndex:
    """Every pair, with levels in the given order. Sorted anew, they would slow each look-up."""
    first, second = map(pd.Index, map(list, labels.values()))
    codes = np.divmod(np.arange(len(first) * len(second)), len(second))
    return pd.MultiIndex([first, second], codes, names=list(labels))


def record_table(
    problem: Problem, samples: Mapping[str, np.ndarray], values: Values, interval: float
) -> pd.DataFrame:
    """`Posterior.experts`, with each decision judged by its own task's θ."""
    assert problem.tasks is not None
    rng, draws = np.random.default_rng(0), values[tables.spread(len(values), _DRAWS)]
    tasks = [problem.tasks.of_decisions([log]) for log in problem.demos]
    visited = [np.unique(own) for own in tasks]
    visitors = np.bincount(np.concatenate([np.zeros(0, int), *visited]))
    chances, gains = np.full(len(tasks), np.nan), {}
    for j, log in enumerate(problem.demos):
        if not len(log):
            continue
        most = min(_MOST_DECISIONS, 1 + tables.CELLS // (len(draws) * width_of(problem)))
        rows, options = tables.spread(len(log), most), problem.options(j)
        options = problem.bandit.options if log.features is None else options[rows]
        worth = draws.earnings(linear(draws.theta[:, tasks[j][rows]], options))
        offered = np.ones(worth.shape[1:], bool) if log.available is None else log.available[rows]
        taken, counts = worth[:, np.arange(len(rows)), problem.chosen[j][rows]], log.repeats[rows]
        best = np.where(offered, worth, -np.inf).max(2)
        chances[j] = (taken == best).mean(0) @ counts / counts.sum()
        # Without rewards θ only echoes the choices, so there must be others to be judged by.
        if not (len(problem.rows.arms) or (visitors[visited[j]] > 1).any()):
            continue
        average = (worth * offered).sum(2) / offered.sum(1)
        # A Bayesian bootstrap over the tasks, with one imagined at random and one at its best.
        task_of = np.unique(tasks[j][rows], return_inverse=True)[1]
        weights = rng.exponential(size=(len(draws), task_of.max() + 3))
        earned, room = ((weights[:, task_of] * (x - average)) @ counts for x in (taken, best))
        unit = (best - average) @ counts / (task_of.max() + 1)
        room = room + unit * weights[:, -2:].sum(1)
        gains[j] = (earned + unit * weights[:, -1]) / np.where(room > 0, room, np.nan)
    table = competence_table(problem, samples, chances, gains, interval)
    table.insert(1, "tasks", list(map(len, visited)))
    contrary = (samples["beta"] < 0).mean(0) if "beta" in samples else 1.0 * (table.beta < 0)
    return table.assign(prob_contrary=contrary)


def parameter(model: ModelSpec, samples: Mapping[str, np.ndarray], name: str) -> np.ndarray:
    """Its draws (n, ...), or as many copies of its fixed value."""
    if name in samples:
        return samples[name]
    fixed = (model.fixed._asdict() | model.fixed.own | model.fixed.personal)[name]
    return np.broadcast_to(fixed, (len(samples["theta"]), *np.shape(fixed)))


def slopes(model: ModelSpec, samples: Mapping[str, np.ndarray]) -> np.ndarray:
    """(n, J): how far each expert's logits follow what they believe, but for its error."""
    beta, lam, scale = (parameter(model, samples, x) for x in ("beta", "lam", "prior_scale"))
    error = np.where(model.follows_prior, scale[:, None], 1.0) / np.where(lam > 0, lam, np.inf)
    return beta * attenuation(beta * error, np.asarray(model.option_variances)[:, 2])


def leans(model: ModelSpec, samples: Mapping[str, np.ndarray]) -> np.ndarray:
    """(n, J, d): what each expert adds to θ in every task, in its units."""
    found = np.zeros((len(samples["theta"]), model.num_experts, model.dim))
    if model.has_habits:
        sizes = parameter(model, samples, "prior_scale")[:, None] * parameter(
            model, samples, "habit"
        )
        sizes = np.where(samples.get("signal", 1.0) < 0, -sizes, sizes)
        found += sizes[..., None] * (samples["lean"] @ model.prior_root.T)
    return found if model.lean is None else found + model.lean
