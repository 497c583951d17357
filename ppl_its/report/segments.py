"""What the best arms would earn over the logged choices, in all and in each part of the log.

These are the posterior's own figures. They need no further fit, and rest on the model.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from ppl_its.evaluation import option_values
from ppl_its.evaluation.target_policy import offered_in
from ppl_its.io import Log
from ppl_its.io.levels import MISSING
from ppl_its.posterior import tables
from ppl_its.posterior.result import Posterior
from ppl_its.problem.logs import written_out
from ppl_its.problem.names import natural
from ppl_its.report.words import rounded

_DRAWS, _ROWS, _WORK = 500, 20_000, 200_000_000
_FEW = 5  # different numbers, which are then each a segment


class Split(NamedTuple):
    """The decisions, divided by one column."""

    codes: np.ndarray  # (N,)
    labels: list[str]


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
        data, bandit = log.decisions, posterior.problem.bandit
        people = data.played & ~data.by_policy
        (every,) = np.nonzero(people if people.any() else data.played)
        if not len(every):
            return None
        most, sign = np.clip(_WORK // _DRAWS // len(log.arms), 200, _ROWS), bandit.family.sign
        rows, size = sample_of(log, every, most), data.counts[every].sum()
        values = posterior.values
        draws = values[tables.spread(len(values), _DRAWS)]
        options, chosen = data.options.take(rows), data.chosen[rows]
        offered = offered_in(log)[rows]
        splits = {x.name: _split(options.context[x.name]) for x in log.encoding.coding.context}
        members = [np.eye(len(split.labels))[split.codes] for split in splits.values()]
        member = np.hstack([np.zeros((len(rows), 0)), *members])  # (N, segments)
        taken, gaps = np.empty((2, len(draws), len(rows)))
        sums = np.zeros((len(draws), member.shape[1], len(log.arms)))
        features = log.encoding.features(options)
        for part, means in option_values.pieces(draws, bandit, features, draws.means):
            if features is None:  # Centred on all the draws, to agree with the table of arms.
                means = means - means.mean(0) + values.means(values.linear(bandit.options)).mean(0)
            best = np.where(offered[part], sign * means.mean(0), -np.inf).argmax(1)
            taken[:, part] = option_values.at_arms(means, chosen[part])
            gaps[:, part] = option_values.at_arms(means, best) - taken[:, part]
            if splits:
                sums += member[part].T @ (means * offered[part])

        def described(split: Split) -> pd.DataFrame:
            groups = [np.flatnonzero(split.codes == at) for at in range(len(split.labels))]
            counts = [np.bincount(chosen[group]) for group in groups]
            table = tables.describe(np.stack([gaps[:, x].mean(1) for x in groups], 1), interval)
            return table.set_axis(split.labels).assign(
                decisions=[round(len(group) * size / len(rows)) for group in groups],
                usual=[log.arms[count.argmax()] for count in counts],
                share=[count.max() / count.sum() for count in counts],
                logged=[taken[:, group].mean() for group in groups],
            )

        by_context = pd.DataFrame()
        if splits:
            by_context = pd.concat({name: described(split) for name, split in splits.items()})
            by_context = _with_best(by_context, sign * sums, member.T @ offered, log.arms)
            by_context["value"] *= sign
        present, codes = np.unique(data.expert[rows], return_inverse=True)
        by_expert = described(Split(codes, [data.experts[at] for at in present]))
        # Counted, as in the table of experts, and not estimated from the sample of rows.
        counts = np.bincount(data.expert[every], data.counts[every])
        by_expert["decisions"] = counts[present].round().astype(int)
        return cls(described(Split(0 * codes, ["all"])).iloc[0], by_context, by_expert, sign)

    @property
    def shortfalls(self) -> pd.DataFrame:
        """The segments and experts in which a decision falls short by more than on average.

        Those come first that lose the most beyond it, in all.
        """
        several = len(self.by_expert) > 1
        parts = [self.by_context] * bool(len(self.by_context))
        parts += [pd.concat({"expert": self.by_expert})] * several
        if not parts:
            return pd.DataFrame()
        table = pd.concat(parts)
        excess = (self.sign * (table["mean"] - self.overall["mean"]) * table.decisions).to_numpy()
        order = np.argsort(-excess, kind="stable")
        return table.iloc[order[excess[order] > 0]]


def sample_of(log: Log, rows: np.ndarray, most: int) -> np.ndarray:
    """At most so many of the decisions that `rows` stand for, each as its row."""
    rows = rows[written_out(log.decisions.counts[rows], most)]
    return rows[tables.spread(len(rows), most)]


def _with_best(
    table: pd.DataFrame, sums: np.ndarray, offers: np.ndarray, arms: tuple[str, ...]
) -> pd.DataFrame:
    """From each arm's total value (draws, segments, K) over the decisions that offered it."""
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
        codes, step = np.searchsorted(edges, values), float(values[known].std()) / 3
        whole = bool((found % 1 == 0).all())
        ends = [f"{x:,.0f}" if whole else rounded(x, step) for x in edges]
        middle = [f"over {ends[0]}, up to {ends[-1]}"] * (len(ends) > 1)
        labels = [f"up to {ends[0]}", *middle, f"over {ends[-1]}"]
    labels.append(MISSING)
    used, codes = np.unique(np.where(known, codes, len(labels) - 1), return_inverse=True)
    return Split(codes, [labels[at] for at in used])
