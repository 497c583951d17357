"""What a posterior says of each option at a log's decisions."""

from collections.abc import Callable, Iterator

import numpy as np

from ppl_its.errors import InputError
from ppl_its.inference.fast.evidence import Evidence
from ppl_its.io import Log
from ppl_its.model.arm_values import Values
from ppl_its.policies.batches import thompson_chances
from ppl_its.posterior.result import Posterior
from ppl_its.posterior.tables import among_best, slices
from ppl_its.posterior.task_tables import linear
from ppl_its.posterior.uninformative_experts import with_blind_beliefs
from ppl_its.problem import Bandit


def pieces(
    draws: Values,
    bandit: Bandit,
    features: np.ndarray | None,
    worth: Callable[[np.ndarray], np.ndarray],
    tasks: np.ndarray | None = None,
) -> Iterator[tuple[slice, np.ndarray]]:
    """Some of the decisions, and the `worth` of their options' a·θ as (draws, decisions, K).

    Without `features` (N, K, d), one row stands for all the decisions. With `tasks` (N,), each
    decision has that one of the θs in a draw.
    """
    if tasks is not None:
        width = len(bandit.options) if features is None else features.shape[1]
        for part in slices(len(tasks), len(draws) * max(width, bandit.dim)):
            options = bandit.options if features is None else features[part]
            yield part, worth(linear(draws.theta[:, tasks[part]], options))
        return
    if features is None:
        yield slice(None), worth(draws.linear(bandit.options)[:, None])
        return
    for part in slices(len(features), len(draws) * features.shape[1]):
        yield part, worth(draws.linear(features[part]))


def chances_of_being_best(
    draws: Values,
    bandit: Bandit,
    features: np.ndarray | None,
    available: np.ndarray,
    tasks: np.ndarray | None = None,
) -> np.ndarray:
    """(N, K): how often Thompson sampling would play each of the `available` options."""
    if tasks is not None:
        parts = pieces(draws, bandit, features, draws.scores, tasks)
        return np.concatenate(
            [among_best(np.where(available[at], x, -np.inf)).mean(0) for at, x in parts]
        )
    weights = np.full(len(draws), 1 / len(draws))
    if features is not None:
        return thompson_chances(draws, weights, features, available, 1)
    offers, copy_of = np.unique(available, axis=0, return_inverse=True)
    return thompson_chances(draws, weights, bandit.options, offers, 1)[copy_of.ravel()]


def task_positions(posterior: Posterior, names: np.ndarray | None) -> np.ndarray | None:
    """Where a fit has the tasks of some decisions. None if it has only one."""
    if (tasks := posterior.problem.tasks) is None:
        return None
    if names is None:
        raise InputError("the fit has several tasks, so read the log with its `task_column`")
    return tasks.positions(names)


def at_arms(means: np.ndarray, arms: np.ndarray) -> np.ndarray:
    """(draws, n): from a piece, the worth of one arm (n,) at each decision."""
    return np.take_along_axis(means, arms[None, :, None], axis=2)[..., 0]


def with_beliefs(
    posterior: Posterior, samples: dict[str, np.ndarray]
) -> tuple[dict[str, np.ndarray], list[str]]:
    """Some of its draws, with a belief for every expert to choose by; and doubts about those."""
    problem, evidence = posterior.problem, posterior.target
    assert isinstance(evidence, Evidence)
    if any(expert.lam == 0 and expert.beta != 0 for expert in problem.experts):
        return with_blind_beliefs(problem, evidence.model, samples, posterior.seed)
    # At β = 0, as for a journal's policy, any belief gives the same choices.
    return {k: np.nan_to_num(x) if k == "belief" else x for k, x in samples.items()}, []


def check_fitted_to(log: Log, posterior: Posterior) -> None:
    """Refuse a `posterior` of other decisions, or of the same ones read in another way."""
    if not isinstance(posterior, Posterior):
        raise InputError(f"posterior must be what fit returns, not {type(posterior).__name__}")
    theirs, ours = posterior.problem, log.demos()
    same = theirs.bandit.names == log.arms and len(theirs.demos) == len(ours)
    has_tasks = len(log.tasks) > 1 or theirs.tasks is not None
    same = same and theirs.bandit.costs == log.costs
    for one, other in zip(theirs.demos, ours, strict=False):
        same = same and np.array_equal(one.rewards, other.rewards, equal_nan=True)
        for name in ("arms", "features", "available", "counts", *["tasks"] * has_tasks):
            same = same and np.array_equal(getattr(one, name), getattr(other, name))
    if not same:
        raise InputError("posterior must be a fit to this log's demos(); or leave it out")
