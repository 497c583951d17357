"""Logs of decisions: an expert's demonstrations, and the learner's own history."""

from copy import deepcopy
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from ppl_its.errors import InputError
from ppl_its.problem import checks, limits
from ppl_its.problem.aligning import aligned, has_labels, labelled
from ppl_its.problem.bandit import Bandit, arm_axis, theta_axis
from ppl_its.problem.expert import Expert, for_bandit
from ppl_its.problem.tasks import checked_tasks

L = TypeVar("L", "Demonstrations", "History")
LARGEST_REWARD = 1e100  # Their squares must add up without overflow.


class _Counted:
    """A log whose rows may each stand for several alike decisions."""

    arms: Any
    counts: Any

    def __len__(self) -> int:
        return len(self.arms)

    @property
    def repeats(self) -> np.ndarray:
        """(N,): `counts`, or ones."""
        return np.ones(len(self), np.int64) if self.counts is None else self.counts

    @property
    def size(self) -> int:
        """How many decisions the rows stand for."""
        return len(self) if self.counts is None else int(self.counts.sum())


@dataclass(frozen=True, eq=False, repr=False)
class Demonstrations(_Counted):
    """One expert's N decisions. Both the choices and the rewards are evidence.

    Args:
        arms: (N,) the arms chosen.
        rewards: (N,) the outcomes, NaN where one was not recorded, or None if none was.
        expert: the expert's competence. By default it is inferred.
        name: the expert's name in tables and plots.
        available: (N, K) booleans: the arms on offer at each decision.
        features: (N, K, d) each option's features at each decision.
        rows: (N,) what messages call each decision, such as its row in a file.
        counts: (N,) how many alike decisions each row stands for, each with that reward.
        tasks: (N,) the name of each decision's task, or one for all. Each task has its own θ.
    """

    arms: Any
    rewards: Any = None
    _: KW_ONLY
    expert: Expert = field(default_factory=Expert)
    name: Any = None
    available: Any = None
    features: Any = None
    rows: Any = None
    counts: Any = None
    tasks: Any = None
    _labelled: dict[str, Any] = field(init=False, default_factory=dict)  # see `in_order`

    def __post_init__(self) -> None:
        if self.expert is None:
            object.__setattr__(self, "expert", Expert())
        if not isinstance(self.expert, Expert):
            raise InputError(f"expert must be an Expert, not {self.expert!r}; name= takes a name")
        _match_rows(self, "arms", "rewards", "available", "features", "rows", "counts", "tasks")
        fields = _outcomes(self.arms, self.rewards, self.counts, self.tasks)
        rows = len(fields["arms"])
        if self.rows is not None:
            fields["rows"] = _shaped(np.asarray(self.rows), "rows", rows, (1,))
        if self.name is not None:
            (fields["name"],) = checks.labels([self.name], "name")
        if self.available is not None:
            fields["available"] = _shaped(
                checks.booleans(self.available, "available"), "available", rows, (2,)
            )
        if self.features is not None:
            fields["features"] = _features(self.features, fields.get("available"), rows, (3,))
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        return f"Demonstrations({self.size} decisions, name={self.name!r})"


@dataclass(frozen=True, eq=False, repr=False)
class History(_Counted):
    """The learner's own N pulls. Only the rewards are evidence.

    Args:
        arms: (N,) the arms pulled.
        rewards: (N,) the outcomes, NaN where one was not recorded.
        features: (N, K, d) each option's features, or (N, d) those of the arm pulled.
        counts: (N,) how many alike pulls each row stands for, each with that reward.
        tasks: (N,) the name of each pull's task, or one for all.
    """

    arms: Any
    rewards: Any
    _: KW_ONLY
    features: Any = None
    counts: Any = None
    tasks: Any = None
    _labelled: dict[str, Any] = field(init=False, default_factory=dict)  # see `in_order`

    def __post_init__(self) -> None:
        _match_rows(self, "arms", "rewards", "features", "counts", "tasks")
        fields = _outcomes(self.arms, self.rewards, self.counts, self.tasks)
        if self.features is not None:
            fields["features"] = _features(self.features, None, len(fields["arms"]), (2, 3))
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        return f"History({self.size} pulls)"


def written_out(counts: np.ndarray, most: int) -> np.ndarray:
    """Each row's position, `counts` times. Past `most` in all, only evenly spaced ones of those."""
    ends = np.cumsum(counts)
    if len(ends) and ends[-1] > (most := max(most, len(ends))):
        return ends.searchsorted((np.arange(most) + 0.5) * (ends[-1] / most))
    return np.repeat(np.arange(len(ends)), counts)


def _match_rows(log: L, *names: str) -> None:
    """Put the arguments that have labels in the order of the first, and keep their other labels."""
    index = None
    for name in names:
        value = getattr(log, name)
        if isinstance(value, list | tuple) and name in ("available", "features"):
            if any(map(has_labels, value)):
                log._labelled[name] = value = [deepcopy(labelled(each)) for each in value]
        elif has_labels(value):
            value = aligned(value, name, index)
            index = value.index if index is None else index
            if isinstance(value, pd.DataFrame):
                log._labelled[name] = value.copy()
        object.__setattr__(log, name, value)


def in_order(log: L, bandit: Bandit, where: str) -> L:
    """`log` with what was labelled by arm or by feature in the order of this bandit."""
    arms, entries, changes = arm_axis(bandit), theta_axis(bandit), dict[str, Any]()
    for name, value in log._labelled.items():
        axes, what = [arms] if name == "available" else [arms, entries], f"{where}: {name}"
        if isinstance(value, list):
            ordered = [aligned(each, what, *axes[-np.ndim(each) :]) for each in value]
            changes[name] = [np.asarray(each) for each in ordered]
        else:
            changes[name] = aligned(value, what, None, axes[-1]).to_numpy()
    if isinstance(log, Demonstrations):
        positional = log.features is not None and set(changes) == {"available"}
        if positional and not np.array_equal(changes["available"], log.available):
            raise InputError(
                f"{where}: give the columns of available in the order of the arms, as in features"
            )
        if (expert := for_bandit(log.expert, bandit, f"{where}: belief_cov")) is not log.expert:
            changes["expert"] = expert
    return replace(log, **changes) if changes else log


def _outcomes(arms: Any, rewards: Any, counts: Any, tasks: Any) -> dict[str, Any]:
    if isinstance(arms, str | bytes | set) or not hasattr(arms, "__len__"):
        raise InputError(f"arms must be a list of the arms chosen, not {arms!r}")
    limits.within(len(arms), limits.MAX_ROWS, "rows", "fit a sample of the log")
    # Through a list NumPy would turn the 1 in ["a", 1] into "1".
    column = np.array(arms) if hasattr(arms, "dtype") else np.array(arms, dtype=object)
    if column.ndim != 1 or (len(column) and np.ndim(column[0])):
        raise InputError("arms must be a flat list, with one arm for each decision")
    if rewards is None:
        rewards = np.full(len(column), np.nan)
    outcomes = checks.floats(rewards, "rewards", missing=True)
    if (huge := np.abs(outcomes) > LARGEST_REWARD).any():
        raise InputError(f"rewards[{huge.argmax()}] is too large; give rewards in larger units")
    if counts is not None:
        counts = _shaped(checks.floats(counts, "counts"), "counts", len(column), (1,))
        if (bad := (counts < 1) | (counts % 1 != 0)).any():
            raise InputError(f"counts[{bad.argmax()}] must be a whole number of at least 1")
        limits.within(int(counts.sum()), limits.MAX_DECISIONS, "decisions", "check the counts")
        counts = checks.frozen(counts.astype(np.int64))
    return {
        "counts": counts,
        "tasks": None if tasks is None else checked_tasks(tasks, len(column)),
        "arms": checks.frozen(column),
        "rewards": _shaped(outcomes, "rewards", len(column), (1,)),
    }


def _shaped(array: np.ndarray, name: str, rows: int, ranks: tuple[int, ...]) -> np.ndarray:
    if array.ndim not in ranks or len(array) != rows:
        raise InputError(
            f"{name} has shape {array.shape}, but needs {' or '.join(map(str, ranks))} "
            f"axes, the first with one entry for each of the {rows} decisions"
        )
    return array


def _features(
    value: Any, available: np.ndarray | None, rows: int, ranks: tuple[int, ...]
) -> np.ndarray:
    limits.within(getattr(value, "size", 0), limits.MAX_CELLS, "feature values", "use fewer rows")
    features = _shaped(checks.floats(value, "features", missing=True), "features", rows, ranks)
    if available is not None:
        if available.shape != features.shape[:2]:
            raise InputError(
                f"available has {available.shape[1]} options, but features has {features.shape[1]}"
            )
        # An option that was not on offer needs no features, and a NaN there would spoil gradients.
        features = np.where(available[..., None], features, 0.0)
    return checks.floats(features, "features")
