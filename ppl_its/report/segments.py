"""What the best arms would earn over the logged choices, in all and in each part of the log.

These are the posterior's own figures. They need no further fit, and rest on the model.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from ppl_its.evaluation.fits import are_alike, at_arms, offered_in, pieces, table_rows
from ppl_its.inference.values import Values
from ppl_its.io import Log
from ppl_its.io.levels import MISSING
from ppl_its.posterior import tables
from ppl_its.posterior.result import Posterior
from ppl_its.problem.logs import written_out
from ppl_its.problem.names import natural
from ppl_its.report.words import rounded

_DRAWS = 500
_ROWS = 20_000
_WORK = 200_000_000  # draws × decisions × arms
_FEW = 5  # different numbers, which are then each a segment


class Split(NamedTuple):
    """The decisions, divided by one column."""

    codes: Int[np.ndarray, " N"]
    labels: list[str]


@dataclass(frozen=True)
class _Sample:
    """Some of a log's decisions, under S draws."""

    chosen: Int[np.ndarray, " N"]
    taken: Float[np.ndarray, "S N"]  # the mean reward of that arm
    gaps: Float[np.ndarray, "S N"]  # what the arm that looks best would add to it
    size: int  # how many decisions they stand for

    def described(self, split: Split, arms: tuple[str, ...], interval: float) -> pd.DataFrame:
        groups = [np.flatnonzero(split.codes == at) for at in range(len(split.labels))]
        counts = [np.bincount(self.chosen[group]) for group in groups]
        lifts = np.stack([self.gaps[:, group].mean(1) for group in groups], axis=1)
        table = tables.describe(lifts, interval).set_axis(split.labels)
        return table.assign(
            decisions=[round(len(group) * self.size / len(self.chosen)) for group in groups],
            usual=[arms[count.argmax()] for count in counts],
            share=[count.max() / count.sum() for count in counts],
            logged=[self.taken[:, group].mean() for group in groups],
        )


@dataclass(frozen=True)
class Segments:
    """Each table has `decisions`, the `usual` arm and its `share`, the model's value of the
    `logged` choices, and the `mean`, `sd`, `low` and `high` of what the best arms would add to it.
    """

    overall: pd.Series
    # By (column, level), those columns first that change the best arm most. It also has the `best`
    # arm on average there, with its `value` and the `chance` that it is.
    by_context: pd.DataFrame
    by_expert: pd.DataFrame
    sign: float  # −1 for costs, to which the best arms add less than nothing

    @classmethod
    def of(cls, log: Log, posterior: Posterior, interval: float) -> "Segments | None":
        """None if no decision has a sole first choice."""
        data = log.decisions
        people = data.played & ~data.by_policy
        (every,) = np.nonzero(people if people.any() else data.played)
        if not len(every):
            return None
        sign = posterior.problem.bandit.family.sign
        rows = sample_of(every, data.counts, np.clip(_WORK // _DRAWS // len(log.arms), 200, _ROWS))
        table = posterior.problem.decisions.take(table_rows(log)[rows])
        offered = offered_in(log)[rows]
        chosen = data.chosen[rows]
        context = data.options.context
        splits = {x.name: _split(context[x.name][rows]) for x in log.encoding.coding.context}
        members = [np.eye(len(split.labels))[split.codes] for split in splits.values()]
        member = np.hstack([np.zeros((len(rows), 0)), *members])  # (N, segments)

        draws = posterior.values[tables.spread(len(posterior.values), _DRAWS)]
        taken, gaps = np.empty((2, len(draws), len(rows)))
        sums = np.zeros((len(draws), member.shape[1], len(log.arms)))
        for part, means in pieces(Values.means, draws, table):
            if are_alike(draws, table):  # Centred on all the draws, as the table of arms is.
                means = means - means.mean(0) + posterior.values.means(table.options).mean(0)
            best = np.where(offered[part], sign * means.mean(0), -np.inf).argmax(1)
            taken[:, part] = at_arms(means, chosen[part])
            gaps[:, part] = at_arms(means, best) - taken[:, part]
            if splits:
                sums += member[part].T @ (means * offered[part])
        sample = _Sample(chosen, taken, gaps, data.counts[every].sum())

        by_context = pd.DataFrame()
        if splits:
            parts = {k: sample.described(x, log.arms, interval) for k, x in splits.items()}
            by_context = _with_best(pd.concat(parts), sign * sums, member.T @ offered, log.arms)
            by_context["value"] *= sign
        present, codes = np.unique(data.expert[rows], return_inverse=True)
        experts = Split(codes, [data.experts[at] for at in present])
        by_expert = sample.described(experts, log.arms, interval)
        # Counted, as in the table of experts, and not estimated from the sample of rows.
        counts = np.bincount(data.expert[every], data.counts[every])
        by_expert["decisions"] = counts[present].round().astype(int)
        overall = sample.described(Split(np.zeros_like(codes), ["all"]), log.arms, interval)
        return cls(overall.iloc[0], by_context, by_expert, sign)

    @property
    def shortfalls(self) -> pd.DataFrame:
        """The segments and experts in which a decision falls short by more than on average.

        Those come first that lose the most beyond it, in all.
        """
        parts = []
        if len(self.by_context):
            parts.append(self.by_context)
        if len(self.by_expert) > 1:
            parts.append(pd.concat({"expert": self.by_expert}))
        if not parts:
            return pd.DataFrame()
        table = pd.concat(parts)
        excess = (self.sign * (table["mean"] - self.overall["mean"]) * table.decisions).to_numpy()
        order = np.argsort(-excess, kind="stable")
        return table.iloc[order[excess[order] > 0]]


def sample_of(rows: np.ndarray, counts: ArrayLike, most: int) -> Int[np.ndarray, " n"]:
    """At most so many of the decisions that `rows` stand for, each as its row."""
    rows = rows[written_out(np.asarray(counts)[rows].round().astype(int), most)]
    return rows[tables.spread(len(rows), most)]


def _with_best(
    table: pd.DataFrame,
    sums: Float[np.ndarray, "S segments K"],
    offers: Float[np.ndarray, "segments K"],
    arms: tuple[str, ...],
) -> pd.DataFrame:
    """From each arm's total value over the decisions that offered it."""
    means = np.where(offers > 0, sums / np.maximum(offers, 1), -np.inf)
    best = means.mean(0).argmax(1)
    table = table.assign(
        best=[arms[at] for at in best],
        value=means.mean(0).max(1),
        chance=(means.argmax(2) == best).mean(0),
    )
    earned = (table.value * table.decisions).groupby(level=0, sort=False).sum()
    return table.loc[earned.sort_values(ascending=False, kind="stable").index]


def _split(values: np.ndarray) -> Split:
    """A category's levels, a number's values if they are few, or else its thirds."""
    if values.dtype == object:
        labels = sorted(set(values), key=natural)
        return Split(pd.Index(labels).get_indexer(values), labels)
    known = ~np.isnan(values)
    found = np.unique(values[known])
    if len(found) <= _FEW:
        codes = np.searchsorted(found, values)
        labels = ["no", "yes"] if found.tolist() == [0, 1] else [f"{x:.10g}" for x in found]
    else:
        edges = np.unique(np.quantile(values[known], [1 / 3, 2 / 3], method="lower"))
        codes = np.searchsorted(edges, values)
        step = float(values[known].std()) / 3
        whole = bool((found % 1 == 0).all())
        ends = [f"{x:,.0f}" if whole else rounded(x, step) for x in edges]
        middle = [f"over {low}, up to {high}" for low, high in pairwise(ends)]
        labels = [f"up to {ends[0]}", *middle, f"over {ends[-1]}"]
    labels.append(MISSING)
    used, codes = np.unique(np.where(known, codes, len(labels) - 1), return_inverse=True)
    return Split(codes, [labels[at] for at in used])
