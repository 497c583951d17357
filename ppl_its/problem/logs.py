"""Logs of decisions: an expert's demonstrations, and the learner's own history."""

from collections.abc import Sequence, Sized
from copy import deepcopy
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self, TypeGuard

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from ppl_its.errors import InputError
from ppl_its.problem import checks, limits
from ppl_its.problem.aligning import Entries, Labelled, aligned, has_labels, labelled
from ppl_its.problem.bandit import Bandit, arm_axis, arm_indices, feature_axis
from ppl_its.problem.expert import Expert, for_bandit
from ppl_its.problem.names import Name
from ppl_its.problem.tasks import checked_tasks

LARGEST_REWARD = 1e100  # Their squares must add up without overflow.
_BY_OPTION = ("available", "features")  # the arguments that have axes beside the rows'


class _Counted:
    """A log whose rows may each stand for several alike decisions."""

    arms: np.ndarray
    counts: Int[np.ndarray, " N"] | None
    # What was labelled by arm or by feature, until a bandit gives those their order.
    _labelled: dict[str, Labelled | list[Entries]]

    def __len__(self) -> int:
        return len(self.arms)

    @property
    def repeats(self) -> Int[np.ndarray, " N"]:
        """`counts`, or ones."""
        return np.ones(len(self), np.int64) if self.counts is None else self.counts

    @property
    def size(self) -> int:
        """How many decisions the rows stand for."""
        return len(self) if self.counts is None else int(self.counts.sum())

    def _reordered(self, bandit: Bandit, where: str) -> dict[str, Any]:
        """The arguments that were labelled, as arrays in the order of this bandit."""
        found: dict[str, Entries] = {}
        for name, value in self._labelled.items():
            what = f"{where}: {name}"
            axes = [arm_axis(bandit)]
            if name == "features":
                axes.append(feature_axis(bandit, value))
            if isinstance(value, list):
                rows = (aligned(row, what, *axes[-np.ndim(row) :]) for row in value)
                found[name] = [np.asarray(row) for row in rows]
            else:
                found[name] = aligned(value, what, None, axes[-1]).to_numpy()
        return found


@dataclass(frozen=True, eq=False, repr=False, init=False)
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
        answers: (N,) with `tasks`, the best arm of each decision's task, or None where unknown.

    For an expert who is `learning`, the rows are in the order in which they were decided.
    """

    arms: np.ndarray
    rewards: Float[np.ndarray, " N"]
    _: KW_ONLY
    expert: Expert
    name: Name | None
    available: Bool[np.ndarray, "N K"] | None
    features: Float[np.ndarray, "N K d"] | None
    rows: np.ndarray | None
    counts: Int[np.ndarray, " N"] | None
    tasks: np.ndarray | None
    answers: np.ndarray | None

    def __init__(
        self,
        arms: Entries,
        rewards: Entries | None = None,
        *,
        expert: Expert | None = None,
        name: Name | None = None,
        available: Entries | None = None,
        features: Entries | None = None,
        rows: Entries | None = None,
        counts: Entries | None = None,
        tasks: Entries | None = None,
        answers: Entries | None = None,
    ) -> None:
        if not isinstance(expert, Expert | None):
            raise InputError(f"expert must be an Expert, not {expert!r}; name= takes a name")
        given = _matched(
            arms=arms,
            rewards=rewards,
            available=available,
            features=features,
            rows=rows,
            counts=counts,
            tasks=tasks,
            answers=answers,
        )
        chosen = _arms(given["arms"])
        length = len(chosen)
        offers = None
        if available is not None:
            offers = _shaped(
                checks.booleans(given["available"], "available"), "available", length, 2
            )
        vars(self).update(
            arms=chosen,
            rewards=_rewards(given["rewards"], length),
            expert=expert or Expert(),
            name=None if name is None else checks.labels([name], "name")[0],
            available=offers,
            features=_features(given["features"], offers, length, 3),
            rows=None if rows is None else _shaped(np.asarray(given["rows"]), "rows", length, 1),
            counts=_counts(given["counts"], length),
            tasks=None if tasks is None else checked_tasks(given["tasks"], length),
            answers=_answers(given["answers"], length),
            _labelled=_with_labels(given),
        )

    def in_order(self, bandit: Bandit, where: str) -> Self:
        """With what was labelled by arm or by feature in the order of this bandit."""
        changes = self._reordered(bandit, where)
        positional = self.features is not None and set(changes) == {"available"}
        if positional and not np.array_equal(changes["available"], np.asarray(self.available)):
            raise InputError(
                f"{where}: give the columns of available in the order of the arms, as in features"
            )
        changes |= _expanded(bandit, changes.get("features", self.features))
        expert = for_bandit(self.expert, bandit, f"{where}: belief_cov")
        if expert is not self.expert:
            changes["expert"] = expert
        return replace(self, **changes) if changes else self

    def __repr__(self) -> str:
        return f"Demonstrations({self.size} decisions, name={self.name!r})"


@dataclass(frozen=True, eq=False, repr=False, init=False)
class History(_Counted):
    """The learner's own N pulls. Only the rewards are evidence.

    Args:
        arms: (N,) the arms pulled.
        rewards: (N,) the outcomes, NaN where one was not recorded.
        features: (N, K, d) each option's features, or (N, d) those of the arm pulled.
        counts: (N,) how many alike pulls each row stands for, each with that reward.
        tasks: (N,) the name of each pull's task, or one for all.
    """

    arms: np.ndarray
    rewards: Float[np.ndarray, " N"]
    _: KW_ONLY
    features: Float[np.ndarray, "N *K d"] | None
    counts: Int[np.ndarray, " N"] | None
    tasks: np.ndarray | None

    def __init__(
        self,
        arms: Entries,
        rewards: Entries,
        *,
        features: Entries | None = None,
        counts: Entries | None = None,
        tasks: Entries | None = None,
    ) -> None:
        given = _matched(arms=arms, rewards=rewards, features=features, counts=counts, tasks=tasks)
        pulled = _arms(given["arms"])
        length = len(pulled)
        vars(self).update(
            arms=pulled,
            rewards=_rewards(given["rewards"], length),
            features=_features(given["features"], None, length, 2, 3),
            counts=_counts(given["counts"], length),
            tasks=None if tasks is None else checked_tasks(given["tasks"], length),
            _labelled=_with_labels(given),
        )

    def in_order(self, bandit: Bandit, where: str) -> Self:
        """With what was labelled by arm or by feature in the order of this bandit."""
        changes = self._reordered(bandit, where)
        features = changes.get("features", self.features)
        arms = None
        if features is not None and bandit.num_plain < bandit.dim and np.ndim(features) == 2:
            arms = arm_indices(bandit, self.arms, bandit.num_arms, where)
        changes |= _expanded(bandit, features, arms)
        return replace(self, **changes) if changes else self

    def __repr__(self) -> str:
        return f"History({self.size} pulls)"


def written_out(counts: Int[np.ndarray, " N"], most: int) -> Int[np.ndarray, " n"]:
    """Each row's position, `counts` times. Past `most` in all, only evenly spaced ones of those."""
    ends = np.cumsum(counts)
    most = max(most, len(ends))
    if len(ends) and ends[-1] > most:
        return ends.searchsorted((np.arange(most) + 0.5) * (ends[-1] / most))
    return np.repeat(np.arange(len(ends)), counts)


def _expanded(
    bandit: Bandit, features: Entries | None, arms: np.ndarray | None = None
) -> dict[str, np.ndarray]:
    """A change of the features, if the bandit has further ones that follow from them."""
    if features is None or bandit.num_plain == bandit.dim:
        return {}
    given = np.asarray(features, float)
    expanded = bandit.expanded(given, arms)
    return {} if expanded is given else {"features": expanded}


def _matched(**given: Entries | None) -> dict[str, Entries | None]:
    """A log's arguments, where those that have labels are in the order of the first such one."""
    index = None
    for name, value in given.items():
        if has_labels(value):
            table: Labelled = aligned(value, name, index)
            index = table.index if index is None else index
            given[name] = table
        elif name in _BY_OPTION and _has_labelled_rows(value):
            given[name] = [labelled(row) for row in value]
    return given


def _with_labels(given: dict[str, Entries | None]) -> dict[str, Labelled | list[Entries]]:
    """Copies of the arguments that are labelled by arm or by feature."""
    return {
        name: deepcopy(value)
        for name, value in given.items()
        if name in _BY_OPTION and (isinstance(value, pd.DataFrame) or _has_labelled_rows(value))
    }


def _has_labelled_rows(value: object) -> TypeGuard[Sequence[Entries]]:
    return isinstance(value, list | tuple) and any(map(has_labels, value))


def _arms(value: object) -> np.ndarray:
    if isinstance(value, str | bytes | set) or not isinstance(value, Sized):
        raise InputError(f"arms must be a list of the arms chosen, not {value!r}")
    limits.within(len(value), limits.MAX_ROWS, "rows", "fit a sample of the log")
    # Through a list NumPy would turn the 1 in ["a", 1] into "1".
    arms = np.array(value) if hasattr(value, "dtype") else np.array(value, dtype=object)
    if arms.ndim != 1 or (len(arms) and np.ndim(arms[0])):
        raise InputError("arms must be a flat list, with one arm for each decision")
    return checks.frozen(arms)


def _rewards(value: Entries | None, length: int) -> Float[np.ndarray, " N"]:
    if value is None:
        return checks.frozen(np.full(length, np.nan))
    rewards = checks.floats(value, "rewards", missing=True)
    if (huge := np.abs(rewards) > LARGEST_REWARD).any():
        raise InputError(f"rewards[{huge.argmax()}] is too large; give rewards in larger units")
    return _shaped(rewards, "rewards", length, 1)


def _answers(value: Entries | None, length: int) -> np.ndarray | None:
    if value is None:
        return None
    return checks.frozen(_shaped(np.array(value, dtype=object), "answers", length, 1))


def _counts(value: Entries | None, length: int) -> Int[np.ndarray, " N"] | None:
    if value is None:
        return None
    counts = _shaped(checks.floats(value, "counts"), "counts", length, 1)
    if (bad := (counts < 1) | (counts % 1 != 0)).any():
        raise InputError(f"counts[{bad.argmax()}] must be a whole number of at least 1")
    limits.within(int(counts.sum()), limits.MAX_DECISIONS, "decisions", "check the counts")
    return checks.frozen(counts.astype(np.int64))


def _features(
    value: Entries | None, available: np.ndarray | None, length: int, *ranks: int
) -> np.ndarray | None:
    if value is None:
        return None
    limits.within(getattr(value, "size", 0), limits.MAX_CELLS, "feature values", "use fewer rows")
    features = _shaped(checks.floats(value, "features", missing=True), "features", length, *ranks)
    if available is not None:
        if available.shape != features.shape[:2]:
            raise InputError(
                f"available has {available.shape[1]} options, but features has {features.shape[1]}"
            )
        # An option that was not on offer needs no features, and a NaN there would spoil gradients.
        features = np.where(available[..., None], features, 0.0)
    return checks.floats(features, "features")


def _shaped(array: np.ndarray, name: str, length: int, *ranks: int) -> np.ndarray:
    if array.ndim not in ranks or len(array) != length:
        raise InputError(
            f"{name} has shape {array.shape}, but needs {' or '.join(map(str, ranks))} "
            f"axes, the first with one entry for each of the {length} decisions"
        )
    return array
