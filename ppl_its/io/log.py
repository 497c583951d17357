"""A log that has been read, and the problem that it poses."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from ppl_its.errors import InputError
from ppl_its.io import other_logs, people
from ppl_its.io.encoding import Encoding, LogBandit
from ppl_its.io.formats import Source
from ppl_its.io.layouts import LoggedChoices
from ppl_its.problem import Bandit, Demonstrations, Expert, History, Problem
from ppl_its.problem.names import POLICY, as_name, natural
from ppl_its.runtime.text import counted, listed, worded

if TYPE_CHECKING:
    from ppl_its.io.defaults import DefaultModel

# The competence of all experts, or of some by name.
Competence = Expert | Mapping[Any, Expert] | None


@dataclass(frozen=True, eq=False, repr=False)
class Log:
    """A table of decisions, read and checked. `read_log` makes one.

    Attributes:
        reward: the name of the rewards' family.
        notes: what was recognised, skipped or ignored, in sentences.
    """

    reward: str
    notes: list[str]
    decisions: LoggedChoices
    encoding: Encoding
    unread: pd.DataFrame  # the columns that were given no role, with a row for each decision

    @property
    def arms(self) -> tuple[str, ...]:
        """The names of the K arms."""
        return self.encoding.arms

    @property
    def experts(self) -> tuple[str, ...]:
        """The names of the J experts."""
        return tuple(name for name in self.decisions.experts if name != POLICY)

    @property
    def tasks(self) -> tuple[str, ...]:
        """Their names; none without a `task_column`."""
        names = self.decisions.tasks
        return () if names is None else tuple(sorted(set(names), key=natural))

    @property
    def costs(self) -> bool:
        """Whether the outcomes are costs, so that lower is better."""
        return self.encoding.schema.costs

    @cached_property
    def default_experts(self) -> dict[str, Expert]:
        """By name, what `demos` assumes of each. Whatever the log can show is inferred.

        That is `Expert(bias=None, lapse=None, learning=None)` as a rule, and with tasks
        `Expert(bias=None, habit=None, learning=None)`.
        """
        return people.default_experts(self.decisions)

    def __len__(self) -> int:
        return len(self.decisions.chosen)

    def __repr__(self) -> str:
        sizes = [counted(self.decisions.counts.sum(), "decision"), counted(len(self.arms), "arm")]
        sizes.append(counted(len(self.experts), "expert"))
        if self.tasks:
            sizes.append(counted(len(self.tasks), "task"))
        return f"Log({', '.join(sizes)})"

    def demos(self, expert: Competence = None) -> list[Demonstrations]:
        """One `Demonstrations` for each expert.

        `expert` is the competence of them all, or of some by name. The others are the
        `default_experts`. One without a `group` gets theirs from the log. With the key None, which
        serves everyone who is not named, the names need not be this log's, as those from
        `carry_over` are not.

        A journal's rows, or totals, come as one named "(policy)", whose choices count for nothing.
        """
        data = self.decisions
        given: dict = dict.fromkeys(self.experts, expert)
        if isinstance(expert, Mapping | pd.Series):
            given = {x if x is None else as_name(x): value for x, value in expert.items()}
        if None in given:
            groups = dict(zip(data.experts, data.groups, strict=True))
            given = {x: given.get(x) or _newcomer(given, groups[x]) for x in self.experts}
        if unknown := [name for name in given if name not in self.experts]:
            raise InputError(f"no expert {listed(unknown)}; the experts are {listed(self.experts)}")
        given[POLICY] = Expert(beta=0.0, lam=0.0)
        names = np.array(self.arms, dtype=object)
        return [
            Demonstrations(
                names[data.chosen[rows]],
                data.rewards[rows],
                expert=_in_group(given.get(name) or self.default_experts[name], group),
                name=name,
                available=None if data.options.available is None else data.options.available[rows],
                features=self.encoding.features(data.options.take(rows)),
                rows=data.labels[rows],
                counts=_unless_ones(data.counts[rows]),
                tasks=None if data.tasks is None else data.tasks[rows],
                answers=None if data.answers is None else data.answers[rows],
            )
            for name, group, rows in zip(data.experts, data.groups, data.by_expert(), strict=True)
        ]

    def demos_for(
        self, problem: Problem, expert: Competence
    ) -> tuple[list[Demonstrations], Int[np.ndarray, " N"]]:
        """The same on the bandit of a fit to another log, and each decision's place in this one."""
        return other_logs.as_demos(self, problem, expert)

    def history(self, source: Source | None = None) -> History:
        """This log, or another table with its columns and arms, as the learner's own pulls."""
        data = self.decisions
        if source is not None:
            data = self.encoding.decisions(self.encoding.load(source), by_experts=False)
        rows = np.arange(len(data.chosen))
        features = self.encoding.features(data.options)
        return History(
            np.array(self.arms, dtype=object)[data.chosen],
            data.rewards,
            features=None if features is None else features[rows, data.chosen],
            counts=_unless_ones(data.counts),
            tasks=data.tasks,
        )

    def options(self, source: Source | Mapping[str, object]) -> dict[str, np.ndarray | None]:
        """A new decision, laid out as in the log, as the `features` and `available` of an agent.

        They have the shapes (K, d) and (K,), and each is None where the bandit needs none.
        """
        if isinstance(source, Mapping | pd.Series):
            wide = self.decisions.schema.layout != "long"
            try:
                source = pd.DataFrame([dict(source)] if wide else dict(source))
            except ValueError:
                raise InputError("the options need a list of one length for each column") from None
        features, available, *_ = self.encoding.encode(source, single=True)
        return {
            "features": None if features is None else features[0],
            "available": None if available is None else available[0],
        }

    def bandit(
        self,
        *,
        noise_sd: float | None = None,
        prior_mean: float | None = None,
        prior_sd: float | None = None,
        beta: float | None = None,
        curves: bool | None = None,
    ) -> Bandit:
        """The default model: what is not given is inferred, under priors in the log's own units.

        `prior_mean` and `prior_sd` describe the arms' values, with or without features. A known
        `beta` matters only in a log without rewards, where it gives those values a scale to infer.
        Without `curves` the values are straight lines in the features and the context. That is the
        default only where `prior_sd` is given, so that the prior has nothing left to infer.
        """
        known = {"noise_sd": noise_sd, "prior_mean": prior_mean, "prior_sd": prior_sd, "beta": beta}
        default = self._model(known, curves)
        model: dict[str, Any] = default.keywords | {"costs": self.costs, "guessed": default.guessed}
        if not self.encoding.coding.levels:
            model["levelled"] = self.with_intercept().bandit(**known, curves=curves)
        if not self.encoding.coding.is_independent:
            actions = default.encoding.actions()
            return LogBandit(actions, names=self.arms, encoding=default.encoding, **model)
        # Where the log needed no keyword, a later table may have any layout.
        encoding = self.encoding if self.encoding.has_keywords else None
        return LogBandit.independent(self.arms, encoding=encoding, **model)

    def with_intercept(self) -> "Log":
        """Choices cannot show a level, so a log without rewards may have no entry of θ for one."""
        coding = replace(self.encoding.coding, intercept=True)
        return replace(self, encoding=replace(self.encoding, coding=coding))

    def assumptions(self, *, curves: bool | None = None, **known: float | None) -> list[str]:
        """What `bandit` assumes with the same arguments, in sentences."""
        sentences = [worded(x, self.costs) for x in self._model(known, curves).words]
        lead = "Lower is better, and experts prefer it. Every value is in costs (`cost_column`)."
        return [lead, *sentences] if self.costs else sentences

    def _model(self, known: Mapping[str, float | None], curves: bool | None) -> "DefaultModel":
        from ppl_its.io.defaults import DefaultModel  # Reading a log must not wait for JAX.

        return DefaultModel(self.encoding, self.decisions, self.reward, curves, **known)


def _unless_ones(counts: Int[np.ndarray, " N"]) -> Int[np.ndarray, " N"] | None:
    return None if (counts == 1).all() else counts


def _newcomer(experts: Mapping[str | None, Expert | None], group: str | None) -> Expert | None:
    """They share the error of the group that they join, and so its size."""
    for member in experts.values() if group else ():
        if isinstance(member, Expert) and member.group == group:
            return replace(experts[None] or Expert(), bias=member.bias, group=group)
    return experts[None]


def _in_group(expert: Expert, group: str | None) -> Expert:
    # Anything else than an Expert is refused by `Demonstrations`.
    named = group is not None and isinstance(expert, Expert) and expert.group is None
    return replace(expert, group=group) if named else expert
