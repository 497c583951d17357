"""With one row per option: the choices that flags or ranks stand for.

A ranking is a sequence of choices, each among the options not yet placed (Plackett–Luce). Options
that tie are each chosen from the same set (Breslow's rule), and those without a rank come last.
Options that tie for the last place were never chosen, so they count as having no rank.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from ppl_its.errors import InputError
from ppl_its.io import amounts, cells
from ppl_its.io.schema import Schema
from ppl_its.io.table import Table
from ppl_its.problem import limits
from ppl_its.problem.names import as_name
from ppl_its.runtime.text import counted, quoted


class Picks(NamedTuple):
    """M choices, in the order of their decisions."""

    rows: np.ndarray  # (M,) positions in the table
    chosen: np.ndarray  # (M,) indices of arms
    available: np.ndarray | None  # (M, K)
    played: np.ndarray  # (M,) whether it is a decision's sole first choice, which has its reward


def picks(
    table: Table,
    column: dict[str, int],
    schema: Schema,
    group: np.ndarray,
    arm: np.ndarray,
    available: np.ndarray | None,
    by_policy: np.ndarray,
) -> Picks:
    """`group` and `arm` are each row's decision and option, and `available` is (N, K)."""
    arms, first = schema.arms or (), cells.first_rows(group)
    if "rank" in column:
        ranks = amounts.optional(table, column["rank"])
        if (zero := ranks == 0).any() and schema.zero_rank is None and not (ranks < 0).any():
            fix = "give `zero_rank='first'` or `zero_rank='unranked'`"
            raise table.error(f"a rank of 0 may be the first place or none; {fix}", zero.argmax())
        ranks = np.where(zero & (schema.zero_rank == "unranked"), np.nan, ranks)
    else:
        ranks = np.where(_chosen(table, column, schema, group, by_policy), 1.0, np.nan)
    (rows,) = np.nonzero(~np.isnan(ranks))
    chosen, rank = arm[rows], ranks[rows]
    if len(open_ := np.setdiff1d(np.arange(len(first)), group[rows])):
        if not schema.none_implied:
            what = "ranked row; rank one" if "rank" in column else "chosen row; mark exactly one"
            fix = "or give `none_option` a name for choosing none"
            raise _error(table, column, f"has no {what}, {fix}", first[open_[0]])
        rows, rank = np.append(rows, first[open_]), np.append(rank, np.ones(len(open_)))
        chosen = np.append(chosen, np.full(len(open_), arms.index(str(schema.none))))
    order = np.lexsort((chosen, rank, group[rows]))
    rows, chosen, rank, decision = rows[order], chosen[order], rank[order], group[rows[order]]
    if len(rows) == len(first):
        return Picks(rows, chosen, available, np.ones(len(rows), bool))

    what = f"values (ranks × arms) in {table.name}"
    limits.within(len(rows) * len(arms), limits.MAX_CELLS, what, "fit a sample of the log")
    places = np.full((len(first), len(arms)), np.inf)
    places[decision, chosen] = rank
    left = places[decision] >= rank[:, None]
    top = rank == places.min(1)[decision]
    tied = (places[decision] == rank[:, None]).sum(1) > 1
    if available is not None:
        left &= available[decision]
    below = left & (places[decision] > rank[:, None])
    if schema.none_implied:  # That nobody placed it does not break a tie for the last place.
        none = arms.index(str(schema.none))
        below[:, none] &= ~tied | np.isfinite(places[decision, none])
    # The last place is no choice. An option that was not on offer stays, to be refused.
    kept = top | below.any(1) | ~left[np.arange(len(rows)), chosen]
    if (ties := tied & kept).any():
        table.notes.append(
            f"Ties in {counted(len(set(decision[ties])), 'decision')}: each tied option counts as "
            "chosen once, and a tie for first place has no reward."
        )
    if (last := tied & ~kept).any():
        where = counted(len(set(decision[last])), "decision")
        table.notes.append(f"Options tied for the last place count as unplaced, in {where}.")
    return Picks(rows[kept], chosen[kept], left[kept], (top & ~tied)[kept])


def _chosen(
    table: Table, column: dict[str, int], schema: Schema, group: np.ndarray, by_policy: np.ndarray
) -> np.ndarray:
    first, people = cells.first_rows(group), ~by_policy
    codes, found = cells.distinct(table, column["chosen"])
    arm_codes, arms = cells.distinct(table, column["arm"])
    same_throughout = (codes == codes[first][group])[people].all()
    named = {found[at] for at in np.unique(codes[people])} <= {*arms, schema.none}
    if not (same_throughout and named and people[first].sum() < people.sum()):
        chosen = cells.flags(table, column["chosen"])
    else:  # Each row names the arm that was chosen, though a journal's have flags.
        chosen = pd.Index(arms).get_indexer(found)[codes] == arm_codes
        chosen[by_policy] = (np.array(found) == "1")[codes[by_policy]]
        some = np.array([name != schema.none for name in found])[codes] & people
        if (lost := some & (np.bincount(group, chosen) == 0)[group]).any():
            name = quoted(found[codes[row := lost.argmax()]])
            raise _error(table, column, f"has no chosen row: none is for {name}", row)
    if (again := np.bincount(group, chosen) > 1).any():
        one, two = np.flatnonzero(chosen & (group == again.argmax()))[:2]
        fix = "mark exactly one, or name `expert_column` if each expert numbers their own decisions"
        raise _error(table, column, f"has a chosen row already (row {table.row(one)}); {fix}", two)
    return chosen


def _error(table: Table, column: dict[str, int], cause: str, row: int | np.integer) -> InputError:
    name = as_name(table.take(column["decision"]).iloc[row])
    return table.error(f"decision {quoted(name)} {cause}", row)
