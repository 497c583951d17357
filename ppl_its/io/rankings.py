"""With one row per option: the choices that flags or ranks stand for.

A ranking is a sequence of choices, each among the options not yet placed (Plackett–Luce). Options
that tie are each chosen from the same set (Breslow's rule), and those without a rank come last.
Options that tie for the last place were never chosen, so they count as having no rank.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from ppl_its.errors import InputError
from ppl_its.io import amounts, cells, journals
from ppl_its.io.schema import Schema
from ppl_its.io.table import Codes, Flags, Numbers, Sheet
from ppl_its.problem import limits
from ppl_its.problem.names import as_name
from ppl_its.runtime.text import counted, quoted

_BEST, _MIDDLE, _WORST = 1.0, 2.0, 3.0  # as ranks
_MARKS = dict.fromkeys(("1", "+1", "best", "most", "b"), _BEST) | {"0": _MIDDLE, "": _MIDDLE}
_MARKS |= dict.fromkeys(("-1", "−1", "worst", "least", "w"), _WORST)
_OR_BEST_WORST = "if 1 marks the best and -1 the worst, name it as `best_worst_column`"


class Picks(NamedTuple):
    """M choices, in the order of their decisions."""

    rows: Int[np.ndarray, " M"]  # positions in the table
    chosen: Int[np.ndarray, " M"]
    available: Bool[np.ndarray, "M K"] | None
    played: Bool[np.ndarray, " M"]  # whether it is a sole first choice, which has the reward


def skip_unshown(table: Sheet) -> None:
    """Where options that were neither best nor worst have a 0, an empty one was not shown."""
    marks = cells.distinct(table, table.roles["rank"]).each(_mark)
    if (marks == "0").any():
        table.skip((marks == "") & ~journals.policy_rows(table), "option", " with no mark")


def _mark(text: str) -> str:
    return "" if text.lower() in cells.MISSING else cells.typed_name(text).lower()


def picks(
    table: Sheet, schema: Schema, group: Codes, arm: Codes, available: np.ndarray | None, own: Flags
) -> Picks:
    """`group` and `arm` are each row's decision and option. `own` rows are a policy's."""
    first = cells.first_rows(group)
    ranks = _ranks(table, schema, group, own)
    (rows,) = np.nonzero(~np.isnan(ranks))
    chosen = arm[rows]
    rank = ranks[rows]
    unranked = np.setdiff1d(np.arange(len(first)), group[rows])
    if len(unranked) and not schema.none_implied:
        what = "ranked row; rank one" if "rank" in table.roles else "chosen row; mark exactly one"
        fix = "or give `none_option` a name for choosing none, or `missing=''` to skip it"
        if not (schema.missing and len(rows)):
            raise _error(table, f"has no {what}, {fix}", first[unranked[0]])
        table.notes.append(f"Skipped {counted(len(unranked), 'decision')} with no answer.")
    elif len(unranked):
        rows = np.append(rows, first[unranked])
        rank = np.append(rank, np.ones(len(unranked)))
        chosen = np.append(chosen, np.full(len(unranked), _none(schema)))
    order = np.lexsort((chosen, rank, group[rows]))
    found = Picks(rows[order], chosen[order], available, np.ones(len(rows), bool))
    if len(rows) == len(set(group[rows])) and not schema.best_worst:
        return found
    return _in_turn(table, schema, found, group[found.rows], rank[order])


def _in_turn(table: Sheet, schema: Schema, found: Picks, decision: Codes, rank: Numbers) -> Picks:
    """Each ranked option as a choice among those that were not placed above it."""
    width = len(schema.arms or ())
    what = f"values (ranks × arms) in {table.name}"
    limits.within(len(rank) * width, limits.MAX_CELLS, what, "fit a sample of the log")
    places = np.full((decision.max() + 1, width), np.inf)
    places[decision, found.chosen] = rank
    places = places[decision]
    offered = True if found.available is None else found.available[decision]
    is_self = found.chosen[:, None] == np.arange(width)
    below = offered & (places > rank[:, None])
    level = places == rank[:, None]
    top = rank == places.min(1)
    tied = level.sum(1) > 1
    if schema.best_worst:  # Nothing is known of the order among the rest, so each beats the worst.
        left = below | (offered & is_self)
        if not (kept := below.any(1) | (rank == _BEST)).any():
            raise table.error("no option is marked as best or worst; check `best_worst_column`")
        played = (rank == _BEST) & ~tied
        return Picks(found.rows[kept], found.chosen[kept], left[kept], played[kept])
    left = below | (offered & level)
    if schema.none_implied:  # That nobody placed it does not break a tie for the last place.
        below[:, _none(schema)] &= ~tied | np.isfinite(places[:, _none(schema)])
    # The last place is no choice. An option that was not on offer stays, to be refused.
    kept = top | below.any(1) | ~left[is_self]
    if (ties := tied & kept).any():
        table.notes.append(
            f"Ties in {counted(len(set(decision[ties])), 'decision')}: each tied option counts as "
            "chosen once, and a tie for first place has no reward."
        )
    if (last := tied & ~kept).any():
        where = counted(len(set(decision[last])), "decision")
        table.notes.append(f"Options tied for the last place count as unplaced, in {where}.")
    return Picks(found.rows[kept], found.chosen[kept], left[kept], (top & ~tied)[kept])


def _none(schema: Schema) -> int:
    return (schema.arms or ()).index(str(schema.none))


def _ranks(table: Sheet, schema: Schema, group: Codes, own: Flags) -> Numbers:
    if "rank" not in table.roles:
        return np.where(_chosen(table, schema, group, own), 1.0, np.nan)
    column = table.roles["rank"]
    if schema.best_worst:
        marks = cells.distinct(table, column)
        ranks = marks.each(lambda text: _MARKS.get(_mark(text), np.nan)).astype(float)
        if (bad := np.isnan(ranks)).any():
            cause = f"{table.title(column)} is {quoted(marks.at(bad.argmax()))}"
            raise table.error(f"{cause}; use 1 for the best, -1 for the worst, or 0", bad.argmax())
        return ranks
    ranks = amounts.optional(table, column)
    if not (schema.zero_rank or schema.settled) and set(np.nan_to_num(ranks)) - {0} == {-1, 1}:
        cause = f"{table.title(column)} would put -1 first; {_OR_BEST_WORST}"
        raise table.error(f"{cause}, and if not, give `zero_rank='first'`")
    if (zero := ranks == 0).any() and schema.zero_rank is None and not (ranks < 0).any():
        fix = "give `zero_rank='first'` or `zero_rank='unranked'`"
        raise table.error(f"a rank of 0 may be the first place or none; {fix}", zero.argmax())
    return np.where(zero & (schema.zero_rank == "unranked"), np.nan, ranks)


def _chosen(table: Sheet, schema: Schema, group: Codes, own: Flags) -> Flags:
    first = cells.first_rows(group)
    people = ~own
    said = cells.distinct(table, table.roles["chosen"])
    arms = cells.distinct(table, table.roles["arm"])
    same_throughout = (said.codes == said.codes[first][group])[people].all()
    are_arms = said.where({*arms.names, schema.none, ""}.__contains__)[people].all()
    if not (same_throughout and are_arms and people[first].sum() < people.sum()):
        fix = f"; {_OR_BEST_WORST}" if "-1" in map(_mark, said.names) else ""
        chosen = cells.flags(table, table.roles["chosen"], fix)
    else:  # Each row names the arm that was chosen, though a journal's have flags.
        chosen = pd.Index(arms.names).get_indexer(said.names)[said.codes] == arms.codes
        chosen[own] = said.each()[own] == "1"
        some = said.where(lambda name: name not in (schema.none, "")) & people
        if (lost := some & (np.bincount(group, chosen) == 0)[group]).any():
            name = quoted(said.at(lost.argmax()))
            raise _error(table, f"has no chosen row: none is for {name}", lost.argmax())
    if (again := np.bincount(group, chosen) > 1).any():
        one, two = np.flatnonzero(chosen & (group == again.argmax()))[:2]
        fix = "mark exactly one, or name `expert_column` if each expert numbers their own decisions"
        raise _error(table, f"has a chosen row already (row {table.row(one)}); {fix}", two)
    return chosen


def _error(table: Sheet, cause: str, row: int | np.integer) -> InputError:
    name = as_name(table.take(table.roles["decision"]).iloc[row])
    return table.error(f"decision {quoted(name)} {cause}", row)
