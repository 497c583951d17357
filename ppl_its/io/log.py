"""A log that has been read, and the problem that it poses."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from ppl_its.errors import InputError
from ppl_its.io.defaults import default_model
from ppl_its.io.encoding import Encoding, LogBandit
from ppl_its.io.formats import Source
from ppl_its.io.layouts import Decisions
from ppl_its.problem import Bandit, Demonstrations, Expert, History
from ppl_its.problem.names import POLICY, as_name, natural
from ppl_its.runtime.text import counted, listed, worded


@dataclass(frozen=True, eq=False, repr=False)
class Log:
    """A table of decisions, read and checked. `read_log` makes one.

    Attributes:
        reward: the name of the rewards' family.
        notes: what was recognised, skipped or ignored, in sentences.
    """

    reward: str
    notes: list[str]
    decisions: Decisions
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

    def __len__(self) -> int:
        return len(self.decisions.chosen)

    def __repr__(self) -> str:
        decisions = self.decisions.counts.sum()
        sizes = (decisions, "decision"), (len(self.arms), "arm"), (len(self.experts), "expert")
        tasks = f", {counted(len(self.tasks), 'task')}" * bool(self.tasks)
        return f"Log({', '.join(counted(*size) for size in sizes)}{tasks})"

    def demos(self, expert: Expert | Mapping[Any, Expert] | None = None) -> list[Demonstrations]:
        """One `Demonstrations` for each expert.

        `expert` is the competence of them all, or of some by name. The default infers everything:
        `Expert(bias=None, lapse=None)`, and with tasks `habit=None`. One without a `group` gets
        theirs from the log. With the key None, which serves everyone who is not named, the names
        need not be this log's, as those from `carry_over` are not.

        A journal's rows, or totals, come as one named "(policy)", whose choices count for nothing.
        """
        given: dict[Any, Any] = dict.fromkeys(self.experts, expert)
        if isinstance(expert, Mapping | pd.Series):
            given = {x if x is None else as_name(x): value for x, value in expert.items()}
        if None in given:
            pairs = zip(self.decisions.experts, self.decisions.groups, strict=True)
            given = {
                x: given.get(x) or _newcomer(given, group) for x, group in pairs if x != POLICY
            }
        if unknown := [name for name in given if name not in self.experts]:
            raise InputError(f"no expert {listed(unknown)}; the experts are {listed(self.experts)}")
        given = {**given, POLICY: Expert(beta=0.0, lam=0.0)}
        data, names = self.decisions, np.array(self.arms, dtype=object)
        default = Expert(bias=None, lapse=None, habit=0.0 if data.tasks is None else None)
        return [
            Demonstrations(
                names[data.chosen[rows]],
                data.rewards[rows],
                expert=_in_group(given.get(name) or default, group),
                name=name,
                available=None if data.options.available is None else data.options.available[rows],
                features=self.encoding.features(data.options.take(rows)),
                rows=data.labels[rows],
                counts=_unless_ones(data.counts[rows]),
                tasks=None if data.tasks is None else data.tasks[rows],
            )
            for name, group, rows in zip(data.experts, data.groups, data.by_expert(), strict=True)
        ]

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

    def options(self, source: Source | Mapping[str, Any]) -> dict[str, Any]:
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
    ) -> Bandit:
        """The default model: what is not given is inferred, under priors in the log's own units.

        `prior_mean` and `prior_sd` describe the arms' values, with or without features. A known
        `beta` matters only in a log without rewards, where it gives those values a scale to infer.
        """
        model, _ = self._model(
            noise_sd=noise_sd, prior_mean=prior_mean, prior_sd=prior_sd, beta=beta
        )
        coding = self.encoding.coding
        if not coding.is_independent:
            actions = None if coding.is_contextual else coding.actions()
            return LogBandit(actions, names=self.arms, encoding=self.encoding, **model)
        # A later table could not be read without these options.
        named = any(
            self.encoding.schema.columns[x] is not None for x in ("cost", "count", "trials")
        )
        if named or self.encoding.schema.tasks:
            return LogBandit.independent(self.arms, encoding=self.encoding, **model)
        return Bandit.independent(self.arms, **model)

    def assumptions(self, **known: float | None) -> list[str]:
        """What `bandit` assumes with the same arguments, in sentences."""
        lead = "Lower is better, and experts prefer it. Every value is in costs (`cost_column`)."
        return [lead] * self.costs + [worded(x, self.costs) for x in self._model(**known)[1]]

    def _model(self, **known: float | None) -> tuple[dict[str, Any], list[str]]:
        known = dict.fromkeys(("noise_sd", "prior_mean", "prior_sd", "beta")) | known
        model, words = default_model(self.encoding.coding, self.decisions, self.reward, **known)
        return model | {"costs": self.costs}, words


def _unless_ones(counts: np.ndarray) -> np.ndarray | None:
    return None if (counts == 1).all() else counts


def _newcomer(experts: Mapping[Any, Any], group: str | None) -> Any:
    """They share the error of the group that they join, and so its size."""
    members = (x for x in experts.values() if group and getattr(x, "group", None) == group)
    member = next(members, None)
    return (
        experts[None] if member is None else replace(experts[None], bias=member.bias, group=group)
    )


def _in_group(expert: Expert, group: str | None) -> Expert:
    # Anything else than an Expert is refused by `Demonstrations`.
    named = group is not None and isinstance(expert, Expert) and expert.group is None
    return replace(expert, group=group) if named else expert
