"""A bandit and its logs, checked against each other and turned into indices."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ppl_its.errors import InputError
from ppl_its.problem import checks, limits
from ppl_its.problem.bandit import Bandit, arm_indices, noise_ratios, refused_reward
from ppl_its.problem.expert import Expert
from ppl_its.problem.logs import Demonstrations, History, in_order, written_out
from ppl_its.problem.tasks import Tasks

Demos = Demonstrations | Sequence[Demonstrations] | None


class Rows(NamedTuple):
    """The pulls whose reward was recorded."""

    arms: np.ndarray  # (n,) indices
    rewards: np.ndarray  # (n,)
    features: np.ndarray | None  # (n, d) of the arm pulled; None where they are the actions'
    weights: np.ndarray | None = None  # (n,): how many pulls each counts for; None for 1
    noise_ratios: np.ndarray | None = None  # (n,): factors on the noise sd; None for 1

    def on(self, bandit: Bandit) -> "Rows":
        """With the noise that `bandit` gives their arms."""
        ratios = noise_ratios(bandit, self.arms)
        return self if ratios is None else self._replace(noise_ratios=ratios)

    @property
    def size(self) -> int:
        """How many pulls they stand for."""
        return len(self.arms) if self.weights is None else round(self.weights.sum())

    def design(self, bandit: Bandit) -> np.ndarray:
        """(n, d): the features behind each reward."""
        return bandit.actions[self.arms] if self.features is None else self.features

    def means(self, bandit: Bandit, theta: Any) -> Any:
        """(..., n): a·θ for each row, from θ of shape (..., d)."""
        if self.features is None:
            return (theta if bandit.is_independent else theta @ bandit.actions.T)[..., self.arms]
        return theta @ self.features.T


@dataclass(frozen=True, eq=False)
class Problem:
    """Everything that a posterior is conditioned on."""

    bandit: Bandit
    demos: tuple[Demonstrations, ...]
    history: History | None
    chosen: tuple[np.ndarray, ...]  # for each expert, (N,) indices
    rows: Rows  # each expert's rewards in turn, then the history's
    tasks: Tasks | None = None  # None for one task

    @classmethod
    def of(
        cls,
        bandit: Bandit,
        demos: Demos = None,
        history: History | None = None,
        *,
        across_tasks: bool = False,
    ) -> "Problem":
        """Logs of several tasks are refused, unless the caller can work `across_tasks`."""
        if not isinstance(bandit, Bandit):
            raise InputError(f"bandit must be a Bandit, not {type(bandit).__name__}")
        logs = _as_tuple(demos)
        if history is not None and not isinstance(history, History):
            raise InputError(f"history must be a History, not {type(history).__name__}")
        limits.within(len(logs), limits.MAX_EXPERTS, "experts", "pool experts into groups")
        cells, what = (1, "arms") if bandit.is_independent else (bandit.dim, "features²")
        limits.within(
            len(logs) * bandit.dim * cells,
            limits.MAX_CELLS // 4,
            f"experts × {what}",
            "pool experts into groups, or use fewer features",
        )
        chosen, parts, ordered = [], [], []
        for name, log in zip(_expert_names(logs), logs, strict=True):
            where = f"demonstrations of {name!r}"
            ordered.append(log := in_order(log, bandit, where))
            chosen.append(_chosen(bandit, log, where))
            parts.append(_recorded(bandit, log, chosen[-1], where))
        if history is not None:
            history = in_order(history, bandit, "history")
            parts.append(history_rows(bandit, history))
        tasks = Tasks.of([*ordered, *[history] * (history is not None)], bandit.dim)
        if tasks is not None and len(tasks.names) == 1:
            ordered, tasks = [replace(log, tasks=None) for log in ordered], None
            history = None if history is None else replace(history, tasks=None)
        if tasks is not None and not across_tasks:
            raise InputError(
                f"this takes the logs of one task, and these have {len(tasks.names):,}. Start an "
                "agent with Agent.from_log(log, task=...), or fit them all and carry_over() to one"
            )
        rows = _joined(bandit, parts).on(bandit)
        return cls(bandit, tuple(ordered), history, tuple(chosen), rows, tasks)

    @property
    def theta_shape(self) -> tuple[int, ...]:
        dim = self.bandit.dim
        return (dim,) if self.tasks is None else (len(self.tasks.names), dim)

    @property
    def experts(self) -> list[Expert]:
        return [log.expert for log in self.demos]

    @property
    def expert_names(self) -> tuple[Any, ...]:
        return _expert_names(self.demos)

    def with_experts(self, experts: Sequence[Expert]) -> "Problem":
        """The same data under other beliefs about the experts."""
        pairs = zip(self.demos, experts, strict=True)
        return replace(self, demos=tuple(replace(log, expert=expert) for log, expert in pairs))

    def with_decisions(self, rows: Sequence[np.ndarray]) -> "Problem":
        """Only these decisions of each expert. The recorded rewards stay as they are."""
        chosen = tuple(arms[at] for arms, at in zip(self.chosen, rows, strict=True))
        return replace(self, demos=tuple(map(_take, self.demos, rows)), chosen=chosen)

    @property
    def is_counted(self) -> bool:
        return any(
            log is not None and log.counts is not None for log in (*self.demos, self.history)
        )

    def written_out(self, *, or_sample: bool = False) -> "Problem":
        """With a row for each decision. Too many are refused, unless a sample of them will do."""
        if not self.is_counted:
            return self
        logs: list[Any] = [*self.demos, *[self.history] * (self.history is not None)]
        size, most = sum(log.size for log in logs), limits.MAX_WRITTEN_OUT
        if cells := max(
            (x.features[0].size for x in logs if len(x) and x.features is not None), default=0
        ):
            most = min(most, limits.MAX_CELLS // (5 * cells))
        if not or_sample:
            limits.within(size, most, "counted decisions to write out", "use a smaller log")
        picks = (written_out(log.repeats, -(-most * log.size // size)) for log in logs)
        logs = [_take(replace(x, counts=None), at) for x, at in zip(logs, picks, strict=True)]
        demos, history = logs[: len(self.demos)], logs[len(self.demos) :]
        return Problem.of(self.bandit, demos, *history, across_tasks=True)

    def options_change(self, expert: int) -> bool:
        return self.demos[expert].available is not None or self.options(expert).ndim == 3

    def options(self, expert: int) -> np.ndarray:
        """The features that an expert chose among: (K, d) if they never change, else (N, K, d)."""
        features = self.demos[expert].features
        if features is None and self.bandit.actions is None:  # An empty log needs none.
            return np.zeros((0, self.bandit.num_arms or 1, self.bandit.dim))
        return self.bandit.actions if features is None else features


def history_rows(bandit: Bandit, history: History, where: str = "history") -> Rows:
    return _recorded(bandit, history, _chosen(bandit, history, where), where)


def _take(log: Any, at: np.ndarray) -> Any:
    names = ("arms", "rewards", "available", "features", "rows", "counts", "tasks")
    return replace(log, **{k: x[at] for k in names if (x := getattr(log, k, None)) is not None})


def _as_tuple(demos: Any) -> tuple[Demonstrations, ...]:
    logs = () if demos is None else tuple(demos) if isinstance(demos, list | tuple) else (demos,)
    for log in logs:
        if not isinstance(log, Demonstrations):
            hint = "; pass it as history=" if isinstance(log, History) else ""
            raise InputError(
                f"demos must be Demonstrations or a list of them, not {type(log).__name__}{hint}"
            )
    return logs


def _expert_names(logs: Sequence[Demonstrations]) -> tuple[Any, ...]:
    names = [f"expert {j}" if log.name is None else log.name for j, log in enumerate(logs)]
    return checks.labels(names, "the list of experts")


def _chosen(bandit: Bandit, log: Demonstrations | History, where: str) -> np.ndarray:
    count, features = bandit.num_arms, log.features
    if features is None and bandit.actions is None and len(log):
        raise InputError(f"{where}: a contextual bandit needs features= for each decision")
    if features is not None:
        if features.shape[-1] != bandit.dim:
            raise InputError(
                f"{where}: {features.shape[-1]} features, but the bandit has {bandit.dim}"
            )
        if features.ndim == 3:
            if count not in (None, features.shape[1]):
                raise InputError(
                    f"{where}: features has {features.shape[1]} options, "
                    f"but the bandit has {count} arms"
                )
            count = features.shape[1]
    arms = arm_indices(bandit, log.arms, count, where)
    available = getattr(log, "available", None)
    if available is not None and len(log):
        if available.shape[1] != count:
            raise InputError(
                f"{where}: available has {available.shape[1]} columns, but there are {count} arms"
            )
        absent = ~available[np.arange(len(arms)), arms]
        if absent.any():
            row = int(absent.argmax())
            arm = log.arms[row : row + 1].tolist()[0]
            raise InputError(f"{where}, row {row}: the chosen arm {arm!r} was not on offer")
    return arms


def _recorded(bandit: Bandit, log: Demonstrations | History, arms: np.ndarray, where: str) -> Rows:
    (kept,) = np.nonzero(~np.isnan(log.rewards))
    rewards = log.rewards[kept]
    if refused := refused_reward(bandit, rewards):
        raise InputError(f"{where}, row {kept[refused[0]]}: {refused[1]}")
    features = log.features
    if features is not None:
        features = features[kept, arms[kept]] if features.ndim == 3 else features[kept]
    weights = None if log.counts is None else 1.0 * log.counts[kept]
    return Rows(arms[kept], rewards, features, weights)


def _joined(bandit: Bandit, parts: list[Rows]) -> Rows:
    parts = [part for part in parts if len(part.arms)]
    arms = np.concatenate([np.zeros(0, np.int64), *(part.arms for part in parts)])
    rewards = np.concatenate([np.zeros(0), *(part.rewards for part in parts)])
    weights = None
    if any(part.weights is not None for part in parts):
        weights = np.concatenate(
            [np.ones(len(x.arms)) if x.weights is None else x.weights for x in parts]
        )
    if bandit.actions is not None and all(part.features is None for part in parts):
        return Rows(arms, rewards, None, weights)
    limits.within(len(arms) * bandit.dim, limits.MAX_CELLS, "feature values", "use fewer rows")
    designs = [np.zeros((0, bandit.dim)), *(part.design(bandit) for part in parts)]
    return Rows(arms, rewards, np.concatenate(designs), weights)
