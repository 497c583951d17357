"""From a table's rows to decisions: one row for each (wide), or one for each option (long)."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from ppl_its.io import absent, amounts, cells, journals, pairs, rankings, sources, summaries
from ppl_its.io.groups import read_groups
from ppl_its.io.offers import Options, read_options, with_offered
from ppl_its.io.schema import USUAL, Schema
from ppl_its.io.table import Table
from ppl_its.io.text import counted, quoted
from ppl_its.problem import limits

_LONG_FLAGS = "for one row per option give `decision_column` and `chosen_column`"


class Decisions(NamedTuple):
    """N choices. A ranking or a tie is several."""

    schema: Schema  # settled
    experts: tuple[str, ...]  # with `journals.POLICY` if a policy decided some
    groups: tuple[str | None, ...]  # each expert's
    expert: np.ndarray  # (N,) indices
    chosen: np.ndarray  # (N,) indices
    rewards: np.ndarray  # (N,)
    propensities: np.ndarray  # (N,) NaN where none was logged
    decision: np.ndarray  # (N,) indices, which the choices of one ranking share
    played: np.ndarray  # (N,) whether it is a decision's sole first choice
    options: Options
    rows: np.ndarray  # (N,) positions in the table
    labels: np.ndarray  # (N,) what the table calls those rows

    def by_expert(self) -> list[np.ndarray]:
        """The positions of each expert's choices."""
        order = np.argsort(self.expert, kind="stable")
        return np.split(order, np.cumsum(np.bincount(self.expert))[:-1])


def decisions(table: Table, given: Schema) -> Decisions:
    own, paired = journals.policy_rows(table), pairs.holds_pairs(table, given)
    schema = journals.merged(table, given, own)
    headers = sources.headers(table, replace(schema, layout="pairs")) if paired else {}
    if paired:
        schema = pairs.as_options(table, schema, own)
    column = _roles(table, schema)
    values = _rewards(table, column.get("reward"))
    rivalled = _rivalled(table, column, schema)
    made = ~absent.missed_trials(table, column["arm"], schema, values, rivalled)
    table.keep(made)
    values = values[made]
    arm, arms = cells.names(table, column["arm"], schema.arms, schema.case)
    expert, experts = np.zeros(len(table), np.int64), ["expert"]
    if "expert" in column:
        expert, experts = cells.names(table, column["expert"], None, schema.case)
    limits.within(len(experts), limits.MAX_EXPERTS, f"experts in {table.name}", "pool them")
    played, people = cells.Names(arm, arms), cells.Names(expert, experts)
    if schema.arms is None and not paired:
        summaries.check_arms(table, column["arm"], played, people, values)
    summaries.check_experts(table, people, played, values)
    absent.check_experts(table, expert, experts)
    groups = read_groups(table, column, expert, experts, schema.case)
    long = _is_long(table, column, expert, schema)
    _note_columns(table, column, "pairs" if paired else "long" if long else "wide")
    group = _decision_of_rows(table, column["decision"], expert) if long else np.arange(len(table))
    if not long and "available" in column and schema.arms is None:
        arm, arms = with_offered(table, column, schema.case)
    if schema.none is not None and schema.none not in arms:
        arms.append(schema.none)
    limits.within(len(arms), limits.MAX_ARMS, f"arms in {table.name}", "check `arm_column`")
    by_arm = bool(schema.columns["available"]) and "available" not in column
    if by_arm and long:
        table.require(str(schema.columns["available"]), "available_column")
    layout = "long" if long else "wide"
    schema = replace(schema, arms=tuple(arms), layout=layout, available_by_arm=by_arm)
    if schema.none is None and not schema.settled:
        schema = replace(schema, none=absent.featureless(table, schema, arm))
    offer = read_options(table, schema, column.get("available"), group, arm)
    own = (np.array(experts) == journals.POLICY)[expert]
    picks = rankings.Picks(group, arm, offer.available, np.ones(len(table), bool))
    if long:
        picks = rankings.picks(table, column, schema, group, arm, offer.available, own)
    rows, chosen = picks.rows, picks.chosen
    if len(rows) != offer.decisions:
        offer = offer.take(group[rows])._replace(available=picks.available)
    if offer.available is not None and not (ok := offer.available[range(len(rows)), chosen]).all():
        name = quoted(arms[chosen[ok.argmin()]])
        raise table.error(f"the chosen arm {name} was not on offer", rows[ok.argmin()])
    rewards = _of_picks(values, picks, group, arm)
    earned = np.full(group.max() + 1, np.nan)
    earned[group[rows[picks.played]]] = rewards[picks.played]
    if others := not paired and (~np.isnan(values) & (values != earned[group])).sum():
        table.notes.append(f"The rewards of {counted(others, 'option')} not chosen are ignored.")
    if "reward" in column:  # A policy's missing reward is one that has not come yet.
        due = picks.played & ~own[rows]
        rewards[due] = _settle_missing(table, rewards[due], schema.missing_reward)
    chances = _propensities(table, column.get("propensity"), picks, group, arm)
    table.warn(stacklevel=3)
    kinds = (offer.features | offer.context).items()
    settled = replace(
        schema,
        layout="pairs" if paired else layout,
        columns=given.columns,
        categories=tuple(name for name, x in kinds if x.dtype == object),
        headers=headers or sources.headers(table, schema),
        settled=True,
    )
    return Decisions(
        schema=given if given.settled else settled,
        experts=tuple(experts),
        groups=groups,
        expert=expert[rows],
        chosen=chosen,
        rewards=rewards,
        propensities=chances,
        decision=group[rows],
        played=picks.played,
        options=offer,
        rows=rows,
        labels=table.cells.index[rows].to_numpy(),
    )


def _note_columns(table: Table, column: dict[str, int], layout: str) -> None:
    reads = [role for role in column if layout != "wide" or role not in ("decision", "chosen")]
    table.used = {column[role] for role in reads}
    if (marker := table.find(journals.MARKER)) is not None:
        table.used.add(marker)
    row = {"wide": "decision", "long": "option of a decision", "pairs": "pair"}[layout]
    shown = [role for role in reads if layout != "pairs" or role not in ("arm", "decision", "rank")]
    names = ", ".join(f"{role} {quoted(table.headers[column[role]])}" for role in shown)
    table.notes.append(f"One row is one {row}." + f" Columns: {names}." * bool(names))


def _of_picks(
    values: np.ndarray, picks: rankings.Picks, group: np.ndarray, arm: np.ndarray
) -> np.ndarray:
    """What each played option's row holds. One without a row has what all the others agree on."""
    result, rowless = values[picks.rows], arm[picks.rows] != picks.chosen
    if rowless.any():
        agreed = np.bincount(group, values != values[cells.first_rows(group)][group]) == 0
        result[rowless & ~agreed[group[picks.rows]]] = np.nan
    return np.where(picks.played, result, np.nan)


def _propensities(
    table: Table, column: int | None, picks: rankings.Picks, group: np.ndarray, arm: np.ndarray
) -> np.ndarray:
    chances = _of_picks(_rewards(table, column), picks, group, arm)
    if column is not None and (bad := (chances <= 0) | (chances > 1 + 1e-9)).any():
        raise table.error(
            f"{quoted(table.headers[column])} is {chances[bad.argmax()]:g}; the chance of a choice "
            "that was made must be above 0 and at most 1",
            picks.rows[bad.argmax()],
        )
    return chances


def _roles(table: Table, schema: Schema) -> dict[str, int]:
    found: dict[str, int] = {}
    # What the user named is claimed first, so that no usual name can take it.
    named = (table.find(name, option="features") for name in (*schema.features, *schema.context))
    table.used = {at for at in named if at is not None}
    for role in sorted(USUAL, key=lambda role: schema.columns[role] is None):
        given, option = schema.columns[role], f"{role}_column"
        if role == "available" and given and table.find(given, option=option) is None:
            continue  # It may have a column for each arm.
        if role == "chosen" and schema.columns["rank"]:
            continue
        at = table.role(given, USUAL[role], option)
        if at in table.used:
            raise table.error(f"{quoted(table.headers[at])} is named for two purposes; give it one")
        if at is not None:
            found[role] = at
            table.used.add(at)
    if "arm" not in found:
        raise table.error(
            f"there is no column 'arm'; {table.contents()}; name the arms' column with "
            f"`arm_column`, and {_LONG_FLAGS}"
        )
    return {role: found[role] for role in USUAL if role in found}


def _is_long(table: Table, column: dict[str, int], expert: np.ndarray, schema: Schema) -> bool:
    if "rank" in column:
        if schema.layout == "wide" or "decision" not in column:
            raise table.error(
                "a ranking has one row per option, so `rank_column` needs `decision_column`; "
                + table.contents()
            )
        return True
    present = [role for role in ("decision", "chosen") if role in column]
    if schema.layout == "wide" or (schema.layout is None and not present):
        return False
    if len(present) == 2:
        return True
    # Read as wide, a long table would count every option as a choice.
    if schema.layout is None and present == ["decision"]:
        codes, _ = cells.distinct(table, column["decision"])
        if not pd.Index(codes * (expert.max() + 1) + expert).has_duplicates:
            return False
    missing = " and ".join(
        f"`{role}_column`" for role in ("decision", "chosen") if role not in column
    )
    raise table.error(
        f"for one row per option, name {missing}; {table.contents()}; "
        "if each row is a decision, use `layout='wide'`"
    )


def _rewards(table: Table, column: int | None) -> np.ndarray:
    if column is None:
        return np.full(len(table), np.nan)
    return amounts.floats(table, column, False, ", or leave the cell empty")


def _rivalled(table: Table, column: dict[str, int], schema: Schema) -> np.ndarray:
    """The rows that are one of several options of a decision."""
    if (
        schema.layout == "wide"
        or "decision" not in column
        or not column.keys() & {"chosen", "rank"}
    ):
        return np.zeros(len(table), bool)
    keys = {r: cells.distinct(table, column[r])[0] for r in ("decision", "expert") if r in column}
    return pd.DataFrame(keys).duplicated(keep=False).to_numpy()


def _settle_missing(table: Table, rewards: np.ndarray, meaning: str | None) -> np.ndarray:
    """The decisions' rewards, with 0 for those that are missing if that is their `meaning`."""
    missing = np.isnan(rewards)
    if meaning == "zero" and missing.any():
        table.notes.append(f"Read {counted(missing.sum(), 'missing reward')} as 0.")
        return np.where(missing, 0.0, rewards)
    if meaning is None and 0 < missing.sum() < len(rewards) and (rewards[~missing] == 1).all():
        table.doubts.append(
            f"Every reward in {table.name} is 1 or missing, so all that count are clicks. Give "
            "`missing_reward='zero'` if a missing one means no click, or else "
            "`missing_reward='unrecorded'`."
        )
    return rewards


def _decision_of_rows(table: Table, column: int, expert: np.ndarray) -> np.ndarray:
    """Each row's decision. Every expert may number theirs from the start."""
    codes, _ = cells.filled(table, column)
    return pd.factorize(codes * (expert.max() + 1) + expert)[0]
