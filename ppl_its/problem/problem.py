"""A bandit and its logs, checked against each other and turned into the model's tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, singledispatch
from typing import Protocol, TypeVar, runtime_checkable

import numpy as np
from jaxtyping import Bool, Float, Int

from ppl_its.errors import InputError
from ppl_its.problem import checks, limits
from ppl_its.problem.bandit import Bandit, arm_indices, refused_reward
from ppl_its.problem.crowds import known_answers, silences
from ppl_its.problem.experience import with_experience
from ppl_its.problem.expert import Expert
from ppl_its.problem.logs import Demonstrations, History, written_out
from ppl_its.problem.names import Name
from ppl_its.problem.table import Decisions, Options, Rows, Table
from ppl_its.problem.tasks import Tasks
from ppl_its.runtime.diagonal import Diagonal

Demos = Demonstrations | Sequence[Demonstrations] | None
L = TypeVar("L", Demonstrations, History)


@dataclass(frozen=True, eq=False)
class Problem:
    """Everything that a posterior is conditioned on."""

    bandit: Bandit
    demos: tuple[Demonstrations, ...]
    history: History | None
    chosen: tuple[Int[np.ndarray, " N"], ...]  # for each expert, as indices
    rows: Rows  # each expert's rewards in turn, then the history's
    tasks: Tasks | None = None  # None for one task, whose θ has no axis over tasks

    @classmethod
    def of(
        cls,
        bandit: Bandit,
        demos: Demos = None,
        history: History | None = None,
        *,
        is_record: bool = False,
    ) -> "Problem":
        """Logs that name one task are that task's own, unless they are a record to carry over."""
        logs = _as_tuple(demos)
        _check_arguments(bandit, logs, history)
        places = [f"demonstrations of {name!r}" for name in _expert_names(logs)]
        logs = tuple(log.in_order(bandit, at) for log, at in zip(logs, places, strict=True))
        if history is not None:
            history = history.in_order(bandit, "history")
        every: list[Demonstrations | History] = [*logs] if history is None else [*logs, history]
        tasks = Tasks.of(every, bandit.dim)
        if tasks is not None and len(tasks.names) == 1 and not is_record:
            tasks = None
            logs = tuple(replace(log, tasks=None) for log in logs)
            history = None if history is None else replace(history, tasks=None)

        chosen, parts = [], []
        for log, where in zip(every, [*places, "history"], strict=False):
            chosen.append(_chosen(bandit, log, where))
            parts.append(_recorded(bandit, log, chosen[-1], where))
        rows = _joined(bandit, parts).on(bandit)
        if tasks is not None:
            names = [log.tasks[~np.isnan(log.rewards)] for log in every if log.tasks is not None]
            rows = rows._replace(tasks=tasks.positions(np.concatenate(names)))
        return cls(bandit, logs, history, tuple(chosen[: len(logs)]), rows, tasks)

    def require_one_task(self) -> "Problem":
        """Itself, for whatever chooses arms, since that happens in one task at a time."""
        if self.tasks is not None:
            raise InputError(
                f"this takes the logs of one task, and these have {self.num_tasks:,}. Start an "
                "agent with Agent.from_log(log, task=...), or fit them all and carry_over() to one"
            )
        return self

    @property
    def num_tasks(self) -> int:
        return 1 if self.tasks is None else len(self.tasks.names)

    @property
    def theta_shape(self) -> tuple[int, ...]:
        dim = self.bandit.dim
        return (dim,) if self.tasks is None else (self.num_tasks, dim)

    @property
    def experts(self) -> list[Expert]:
        return [log.expert for log in self.demos]

    @property
    def expert_names(self) -> tuple[Name, ...]:
        return _expert_names(self.demos)

    @property
    def width(self) -> int:
        """K, the most options in any decision."""
        widths = [self.options(j).shape[-2] for j in range(len(self.demos))]
        return max([self.bandit.num_arms or 1, *widths])

    @cached_property
    def decisions(self) -> Decisions:
        return self.tabulated()

    def tabulated(self) -> Decisions:
        """`decisions`, made afresh. Where features change, it may be too large to keep."""
        logs = self.demos
        expert = np.repeat(np.arange(len(logs), dtype=np.int32), [len(log) for log in logs])
        task = np.zeros_like(expert)
        if self.tasks is not None and len(expert):
            names = np.concatenate([log.tasks for log in logs if len(log)])
            task = self.tasks.positions(names).astype(np.int32)
        weight = None
        if any(log.counts is not None for log in logs):
            weight = np.concatenate([1.0 * log.repeats for log in logs])
        choice = np.concatenate([np.zeros(0, np.int64), *self.chosen])
        table = Decisions(expert, task, expert, self._options(), self._offered(), choice, weight)
        if self.tasks is not None:
            table = table._replace(belief=self._beliefs(table))
        rewards = np.concatenate([[], *(log.rewards for log in logs)])
        return self.with_experience(table, rewards, merges=True)

    def with_experience(
        self, decisions: Decisions, rewards: Float[np.ndarray, " N"], *, merges: bool = False
    ) -> Decisions:
        """Its own decisions, or other choices in their place, with what those who learn saw."""
        if not any(expert.learns for expert in self.experts):
            return decisions
        bandit = self.bandit
        sds = np.sqrt(bandit.prior_cov.diagonal()) if bandit.value is None else None
        hindsight = self.tasks is not None and any(x.has_hindsight for x in self.experts)
        return with_experience(decisions, rewards, sds, merges=merges, hindsight=hindsight)

    def table(self, decisions: Decisions) -> Table:
        """All its data, given its `decisions`."""
        table = Table(self.bandit.options, decisions, self.rows)
        if self.tasks is None:
            return table
        answers = known_answers(self.bandit, self.demos, self.tasks, decisions)
        return table._replace(answers=answers, silences=silences(self.experts, decisions))

    def is_lone(self, decisions: Decisions) -> Bool[np.ndarray, " N"]:
        """Whether each of `decisions` is all that its expert did in its task.

        Such a belief serves nothing else, and the model integrates its error out. So it does where
        λ is 0, and the choices say nothing about θ. A belief of the user's own is always drawn, and
        so is one that the logits do not follow in a straight line.
        """
        pair = np.unique(self._pairs(decisions), return_inverse=True)[1]
        is_once = (np.bincount(pair, decisions.weights) <= 1)[pair]
        is_blind = np.array([x.lam == 0 for x in self.experts], bool)[decisions.expert]
        is_gaussian = np.array([x.belief is None for x in self.experts], bool)[decisions.expert]
        return is_blind | (is_once & is_gaussian & self.bandit.is_linear)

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
        return any(log.counts is not None for log in self._logs)

    def written_out(self, *, or_sample: bool = False) -> "Problem":
        """With a row for each decision. Too many are refused, unless a sample of them will do."""
        if not self.is_counted:
            return self
        size = sum(log.size for log in self._logs)
        most = limits.MAX_WRITTEN_OUT
        for log in self._logs:
            if len(log) and log.features is not None:
                most = min(most, limits.MAX_CELLS // (5 * log.features[0].size))
        if not or_sample:
            limits.within(size, most, "counted decisions to write out", "use a smaller log")

        def repeated(log: L) -> L:
            share = -(-most * log.size // size)
            return _take(replace(log, counts=None), written_out(log.repeats, share))

        demos = [repeated(log) for log in self.demos]
        history = None if self.history is None else repeated(self.history)
        return Problem.of(self.bandit, demos, history, is_record=self.tasks is not None)

    def options_change(self, expert: int) -> bool:
        return self.demos[expert].available is not None or self.options(expert).ndim == 3

    def options(self, expert: int) -> Float[np.ndarray, "*decisions K d"] | Diagonal:
        """The features that an expert chose among: (K, d) if they never change, else (N, K, d)."""
        if (features := self.demos[expert].features) is not None:
            return features
        if self.bandit.actions is not None:
            return self.bandit.actions
        return np.zeros((0, self.bandit.num_arms or 1, self.bandit.num_features))  # An empty log.

    @property
    def _logs(self) -> tuple[Demonstrations | History, ...]:
        return self.demos if self.history is None else (*self.demos, self.history)

    def _options(self) -> Options:
        bandit, logs = self.bandit, self.demos
        if bandit.options is not None and all(log.features is None for log in logs):
            return bandit.options
        shape = (sum(map(len, logs)), self.width, bandit.num_features)
        limits.within(int(np.prod(shape)), limits.MAX_CELLS, "feature values", "use fewer rows")
        features = np.zeros(shape)
        for j, rows in enumerate(self._spans()):
            options = self.options(j)
            features[rows, : options.shape[-2]] = options
        return features

    def _offered(self) -> Bool[np.ndarray, "N K"] | None:
        """A decision with fewer options than others is not offered the rest."""
        logs, width = self.demos, self.width
        widths = [self.options(j).shape[-2] for j in range(len(logs))]
        is_narrow = any(len(log) and own < width for log, own in zip(logs, widths, strict=True))
        if not is_narrow and all(log.available is None for log in logs):
            return None
        offered = np.zeros((sum(map(len, logs)), width), bool)
        for log, own, rows in zip(logs, widths, self._spans(), strict=True):
            if len(log):
                offered[rows, :own] = True if log.available is None else log.available
        return offered

    def _spans(self) -> list[slice]:
        ends = np.cumsum([len(log) for log in self.demos])
        return [slice(end - len(log), end) for log, end in zip(self.demos, ends, strict=True)]

    def _pairs(self, decisions: Decisions) -> Int[np.ndarray, " N"]:
        return np.asarray(decisions.expert, np.int64) * self.num_tasks + np.asarray(decisions.task)

    def _beliefs(self, decisions: Decisions) -> Int[np.ndarray, " N"]:
        """One for each pair of an expert and a task that occurs. The lone ones come last."""
        keys = self._pairs(decisions) + self.is_lone(decisions) * len(self.demos) * self.num_tasks
        return np.unique(keys, return_inverse=True)[1].astype(np.int32)


def history_rows(bandit: Bandit, history: History, where: str = "history") -> Rows:
    return _recorded(bandit, history, _chosen(bandit, history, where), where)


@runtime_checkable
class Translatable(Protocol):
    """A `Log`, which can state itself in the terms of a fit."""

    def demos_for(
        self, problem: Problem, expert: Expert | Mapping[str, Expert] | None
    ) -> tuple[list[Demonstrations], Int[np.ndarray, " N"]]:
        """Its decisions, and each one's place in the log."""


@singledispatch
def read_like(bandit: Bandit, source: object) -> Translatable:
    """A table, read as the bandit's own log was. The reader registers how, for its bandits."""
    raise InputError(
        "the fit's bandit does not come from a log's bandit(), so it cannot read a table; give "
        "what read_log returns, or Demonstrations"
    )


def _check_arguments(bandit: object, logs: Sequence[Demonstrations], history: object) -> None:
    if not isinstance(bandit, Bandit):
        raise InputError(f"bandit must be a Bandit, not {type(bandit).__name__}")
    if history is not None and not isinstance(history, History):
        raise InputError(f"history must be a History, not {type(history).__name__}")
    limits.within(len(logs), limits.MAX_EXPERTS, "experts", "pool experts into groups")
    if bandit.is_independent:
        cells, what = bandit.dim, "experts × arms"
    else:
        cells, what = bandit.dim**2, "experts × features²"
    advice = "pool experts into groups, or use fewer features"
    limits.within(len(logs) * cells, limits.MAX_CELLS // 4, what, advice)


def _take(log: L, at: np.ndarray) -> L:
    names = ("arms", "rewards", "available", "features", "rows", "counts", "tasks", "answers")
    columns = {name: x for name, x in vars(log).items() if name in names and x is not None}
    return replace(log, **{name: x[at] for name, x in columns.items()})


def _as_tuple(demos: Demos) -> tuple[Demonstrations, ...]:
    if demos is None:
        return ()
    logs = []
    for log in demos if isinstance(demos, list | tuple) else [demos]:
        if not isinstance(log, Demonstrations):
            hint = "; pass it as history=" if isinstance(log, History) else ""
            raise InputError(
                f"demos must be Demonstrations or a list of them, not {type(log).__name__}{hint}"
            )
        logs.append(log)
    return tuple(logs)


def _expert_names(logs: Sequence[Demonstrations]) -> tuple[Name, ...]:
    names = [f"expert {j}" if log.name is None else log.name for j, log in enumerate(logs)]
    return checks.labels(names, "the list of experts")


def _chosen(bandit: Bandit, log: Demonstrations | History, where: str) -> Int[np.ndarray, " N"]:
    count = _num_options(bandit, log, where)
    arms = arm_indices(bandit, log.arms, count, where)
    if isinstance(log, History) or log.available is None or not len(log):
        return arms
    if (columns := log.available.shape[1]) != count:
        raise InputError(f"{where}: available has {columns} columns, but there are {count} arms")
    absent = ~log.available[np.arange(len(arms)), arms]
    if absent.any():
        row = int(absent.argmax())
        arm = log.arms[row : row + 1].tolist()[0]
        raise InputError(f"{where}, row {row}: the chosen arm {arm!r} was not on offer")
    return arms


def _num_options(bandit: Bandit, log: Demonstrations | History, where: str) -> int | None:
    """None if neither the bandit nor the log tells."""
    features = log.features
    if features is None:
        if bandit.actions is None and len(log):
            raise InputError(f"{where}: a contextual bandit needs features= for each decision")
        return bandit.num_arms
    if (given := features.shape[-1]) != bandit.num_features:
        raise InputError(f"{where}: {given} features, but the bandit has {bandit.num_features}")
    if features.ndim == 2:
        return bandit.num_arms
    if bandit.num_arms not in (None, features.shape[1]):
        raise InputError(
            f"{where}: features has {features.shape[1]} options, "
            f"but the bandit has {bandit.num_arms} arms"
        )
    return features.shape[1]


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
    cells = len(arms) * bandit.num_features
    limits.within(cells, limits.MAX_CELLS, "feature values", "use fewer rows")
    designs = [np.zeros((0, bandit.num_features)), *(part.design(bandit) for part in parts)]
    return Rows(arms, rewards, np.concatenate(designs), weights)
