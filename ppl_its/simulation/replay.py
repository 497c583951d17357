"""Worlds that the user gives: real logs, in places whose truth is known."""

import dataclasses
import warnings
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from numpy.typing import ArrayLike

from ppl_its.errors import InferenceWarning, InputError
from ppl_its.posterior.conflicts import too_large
from ppl_its.problem import Bandit, Demonstrations, Problem, checks, limits
from ppl_its.problem.aligning import aligned
from ppl_its.problem.bandit import theta_axis
from ppl_its.problem.names import Name
from ppl_its.problem.serialising import describe_expert

Logs = Demonstrations | Sequence[Demonstrations]
Thetas = ArrayLike | Mapping[Hashable, ArrayLike]


@dataclass(frozen=True, eq=False, repr=False)
class Replay:
    """E episodes, which `simulate` and `sweep` play in place of a `Scenario`'s random worlds.

    Run i starts from the logs of episode i mod E, and draws its own rewards from that episode's θ.
    Where the logs have `available` or `features`, each of its decisions is one of those that the
    episode's experts faced, drawn at random.

    Args:
        bandit: the arms, the learner's prior, and the rewards' kind and noise.
        thetas: (E, d), each episode's true θ. For independent arms these are their mean rewards,
            the logits of their click rates, or the logs of their mean counts or revenue. The rows
            of tasks go by their labels, or else in the order of `tasks`.
        demos: for each episode, a `Demonstrations` or a list with one for each expert, matched by
            name if all episodes have the same names, else by position. Or the logs of several
            tasks, as `Log.demos()` gives them: each task is then an episode, and the learner has
            other tasks as a record. Without `assume`, it believes in the `expert` of each log.
        horizon: T.

    Attributes:
        episodes: each one's bandit and logs.
        log: the whole log, if the episodes are its tasks.
    """

    bandit: Bandit
    thetas: Thetas
    demos: Demonstrations | Sequence[Logs]
    _: KW_ONLY
    horizon: int = 1000
    episodes: tuple[Problem, ...] = field(init=False)
    log: Problem | None = field(init=False)

    def __post_init__(self) -> None:
        bandit = Problem.of(self.bandit).bandit
        if checks.is_prior(bandit.noise_sd):
            raise InputError("a replay draws rewards, so the bandit's noise_sd must be a number")
        horizon = checks.integer(self.horizon, "horizon")
        limits.within(horizon, limits.MAX_ROWS, "steps", "shorten the horizon")
        log = _log_of_tasks(bandit, self.demos)
        tasks = _task_names(log)
        thetas = _checked_thetas(self.thetas, bandit, tasks)
        if log is None:
            episodes = _given_episodes(bandit, self.demos, len(thetas))
        else:
            marks = (np.arange(len(tasks)) == task for task in range(len(tasks)))
            episodes = tuple(Problem.of(bandit, logs_within(log, own)) for own in marks)
        _require_within_limits(episodes)
        fields = {
            "thetas": thetas,
            "demos": tuple(x.demos for x in episodes) if log is None else log.demos,
            "horizon": horizon,
            "episodes": episodes,
            "log": log,
        }
        for name, value in fields.items():
            object.__setattr__(self, name, value)
        # What tasks have in common is learned, so the prior does not say where their θ lie.
        for doubt in _doubts(bandit, thetas, by_the_prior=not tasks):
            warnings.warn(doubt, InferenceWarning, stacklevel=3)

    @property
    def tasks(self) -> tuple[Hashable, ...]:
        """The names of the episodes, if they are the tasks of one log."""
        return _task_names(self.log)

    @property
    def num_experts(self) -> int:
        return len(self.episodes[0].demos)

    def replace(self, **changes: Any) -> "Replay":
        """A copy with some arguments changed."""
        return dataclasses.replace(self, **changes)

    def __len__(self) -> int:
        return len(self.episodes)

    def __repr__(self) -> str:
        return f"Replay({self.bandit}, {len(self)} episodes, horizon={self.horizon})"


def logs_within(log: Problem, is_kept: np.ndarray) -> tuple[Demonstrations, ...]:
    """Each expert's decisions in some tasks of `log`, which (T,) booleans mark."""
    decisions = log.decisions
    spans = decisions.spans(len(log.demos))
    return log.with_decisions([np.flatnonzero(is_kept[decisions.task[at]]) for at in spans]).demos


def _log_of_tasks(bandit: Bandit, demos: Any) -> Problem | None:
    """The problem, if `demos` are the experts of one log that has several tasks."""
    if isinstance(demos, list | tuple) and len(demos) == 1:
        demos = demos[0]
    logs = demos if isinstance(demos, list | tuple) else [demos]
    if not all(isinstance(log, Demonstrations) for log in logs):
        return None
    names = {name for log in logs if log.tasks is not None for name in pd.unique(log.tasks)}
    return Problem.of(bandit, logs) if len(names) > 1 else None


def _task_names(log: Problem | None) -> tuple[Hashable, ...]:
    return () if log is None or log.tasks is None else log.tasks.names


def _checked_thetas(
    given: Thetas, bandit: Bandit, tasks: Sequence[Hashable]
) -> Float[np.ndarray, "E d"]:
    if isinstance(given, list | tuple):
        given = [aligned(row, "thetas", theta_axis(bandit)) for row in given]
    else:
        given = aligned(given, "thetas", tasks or None, theta_axis(bandit))
    thetas = checks.floats(given, "thetas")
    count = len(tasks) or len(np.atleast_1d(thetas))
    if thetas.shape != (count, bandit.dim) or not count:
        each = f"of the log's {count} tasks" if tasks else "episode"
        raise InputError(
            f"thetas has shape {thetas.shape}; give a row of {bandit.dim} for each {each}"
        )
    return thetas


def _given_episodes(bandit: Bandit, demos: object, count: int) -> tuple[Problem, ...]:
    if not isinstance(demos, list | tuple) or len(demos) != count:
        raise InputError(
            f"demos must be a list with one entry for each row of thetas ({count}); "
            "an episode's several experts go in a list of their own, as in [log.demos()]"
        )
    episodes = []
    for number, logs in enumerate(demos):
        try:
            episodes.append(_episode(bandit, logs))
        except InputError as error:
            raise InputError(f"episode {number}: {error}") from None
    names = episodes[0].expert_names
    if all(set(episode.expert_names) == set(names) for episode in episodes):
        episodes = [_in_order(episode, names) for episode in episodes]
    _require_same_experts(episodes)
    return tuple(episodes)


def _episode(bandit: Bandit, logs: object) -> Problem:
    if not isinstance(logs, Demonstrations | list | tuple):
        raise InputError(f"give Demonstrations or a list of them, not {type(logs).__name__}")
    problem = Problem.of(bandit, logs)
    if problem.num_tasks > 1:
        raise InputError(
            "these logs have several tasks; give them alone as demos, and a row of thetas for each"
        )
    if not problem.demos:
        raise InputError("there is no log; give a Demonstrations, which may be empty")
    if bandit.actions is None and not any(map(len, problem.demos)):
        raise InputError("the logs are empty, so a contextual learner has no decision to face")
    return problem


def _in_order(episode: Problem, names: Sequence[Name]) -> Problem:
    if episode.expert_names == names:
        return episode
    by_name = dict(zip(episode.expert_names, episode.demos, strict=True))
    return Problem.of(episode.bandit, [by_name[name] for name in names])


def _require_same_experts(episodes: Sequence[Problem]) -> None:
    first, *others = ([describe_expert(x) for x in episode.experts] for episode in episodes)
    for number, experts in enumerate(others, 1):
        if len(experts) != len(first):
            raise InputError(
                f"episode {number} has {len(experts)} logs and episode 0 has {len(first)}; "
                "give each as many, with an empty Demonstrations for an absent expert"
            )
        if experts != first:
            raise InputError(
                f"the logs of episodes 0 and {number} differ in expert=; give the same, in order"
            )


def _require_within_limits(episodes: Sequence[Problem]) -> None:
    """Every log is padded to the longest, and all the episodes are held at once."""
    dim = episodes[0].bandit.num_features
    width = max(episode.width for episode in episodes)
    logs = [log for episode in episodes for log in episode.demos]
    stored = width * dim if any(log.features is not None for log in logs) else 1
    if any(log.available is not None for log in logs):
        stored += width
    rows = len(episodes[0].demos) * max(map(len, logs))
    cells = rows * (len(episodes) * stored + width + dim)
    limits.within(cells, limits.MAX_CELLS, "numbers in a replay", "shorten the logs")


def _doubts(bandit: Bandit, thetas: Float[np.ndarray, "E d"], *, by_the_prior: bool) -> list[str]:
    doubts = []
    are_clicks = bandit.family.is_rate and bandit.is_independent
    if are_clicks and ((thetas > 0) & (thetas < 1)).all():
        doubts.append(
            "thetas look like click rates, but are read as logits, which makes every rate over "
            "50%. If they are rates, pass scipy.special.logit of them."
        )
    is_inferred = checks.is_prior(bandit.prior_mean) or checks.is_prior(bandit.prior_scale)
    if by_the_prior and bandit.prior is None and not is_inferred:
        gaps = (np.unique(thetas, axis=0) - bandit.prior_mean).T / bandit.prior_scale
        scores = gaps * np.linalg.solve(np.asarray(bandit.prior_cov), gaps)
        if too_large(scores.sum(), scores.size):
            doubts.append(
                f"thetas contradict the prior: they lie {np.sqrt(scores.mean()):.3g} sds from what "
                f"it expects. Give both in {bandit.family.unit}."
            )
    return doubts
