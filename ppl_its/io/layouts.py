"""From a table's rows to decisions: one row for each (wide), or one for each option (long)."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from ppl_its.io import cells
from ppl_its.io.table import Table
from ppl_its.io.text import counted, listed, quoted
from ppl_its.problem import limits

# The names that are recognised without a flag. The first of each wins over the others.
USUAL = {
    "arm": ("arm", "arms", "action", "option", "alternative", "alt", "variant"),
    "reward": ("reward", "rewards", "outcome", "payoff", "click", "clicked"),
    "expert": ("expert", "experts"),
    "decision": ("decision", "decision id", "chid"),
    "chosen": ("chosen", "choice", "selected", "is chosen"),
    "available": ("available", "availability", "offered"),
}
_LONG_FLAGS = "for one row per option give --decision-column and --chosen-column"
_SUMMARY = re.compile(r"(grand |sub)?totals?:?|sum|average|mean", re.IGNORECASE)


@dataclass(frozen=True)
class Schema:
    """What the user said about the columns."""

    columns: dict[str, str | None]  # by the keys of USUAL
    features: tuple[str, ...]  # those in the log, not in the table of arms
    context: tuple[str, ...]
    arms: tuple[str, ...] | None
    layout: str | None
    case: str | None

    def expected(self) -> list[str]:
        given = [str(name) for name in self.columns.values() if name]
        return [*given, *self.features, *self.context, *(n for v in USUAL.values() for n in v)]


class Options(NamedTuple):
    """What was on offer at N decisions, in the user's units."""

    count: int
    available: np.ndarray | None  # (N, K)
    features: dict[str, np.ndarray]  # each (N, K)
    context: dict[str, np.ndarray]  # each (N,)


class Decisions(NamedTuple):
    schema: Schema  # with the arms and the layout settled
    experts: tuple[str, ...]
    expert: np.ndarray  # (N,) indices
    chosen: np.ndarray  # (N,) indices
    rewards: np.ndarray  # (N,)
    options: Options
    rows: np.ndarray  # (N,) positions in the table


def decisions(table: Table, schema: Schema) -> Decisions:
    column = _roles(table, schema)
    arm, arms = _names(table, column["arm"], schema.arms, schema.case)
    if schema.arms is None:
        _refuse_footers(table, arm, arms)
    expert, experts = np.zeros(len(table), np.int64), ["expert"]
    if "expert" in column:
        expert, experts = _names(table, column["expert"], None, schema.case)
    limits.within(len(experts), limits.MAX_EXPERTS, f"experts in {table.name}", "pool them")
    long = _is_long(table, column, expert, schema)
    reads = [role for role in column if long or role not in ("decision", "chosen")]
    table.used = {column[role] for role in reads}
    table.notes.append(
        f"One row is one {'option of a decision' if long else 'decision'}. Columns: "
        + ", ".join(f"{role} {quoted(table.headers[column[role]])}" for role in reads)
        + "."
    )
    if long:
        group = _groups(table, column["decision"], expert)
        rows = _chosen_rows(table, column, group)
    else:
        group = rows = np.arange(len(table))
        if "available" in column and schema.arms is None:
            arm, arms = _with_offered(table, column["available"], arm, arms, schema.case)
    limits.within(len(arms), limits.MAX_ARMS, f"arms in {table.name}", "check --arm-column")
    schema = replace(schema, arms=tuple(arms), layout="long" if long else "wide")
    offer = _options(table, schema, column.get("available"), group, arm)
    if offer.available is not None and not (ok := offer.available[group[rows], arm[rows]]).all():
        row = rows[ok.argmin()]
        raise table.error(f"the chosen arm {quoted(arms[arm[row]])} was not on offer", row)
    rewards = np.full(len(rows), np.nan)
    if "reward" in column:
        values = cells.floats(table, column["reward"], False, ", or leave the cell empty")
        rewards = values[rows]
        if others := (~np.isnan(values) & (values != rewards[group])).sum():
            table.notes.append(
                f"The rewards of {counted(others, 'option')} not chosen are ignored."
            )
    return Decisions(schema, tuple(experts), expert[rows], arm[rows], rewards, offer, rows)


def one_decision(table: Table, schema: Schema) -> Options:
    """The options of a decision that is yet to be made, laid out as in the log."""
    group = arm = np.zeros(len(table), np.int64)
    if schema.layout == "long":
        column = table.role(schema.columns["arm"], USUAL["arm"], "--arm-column")
        if column is None:
            raise table.error(f"there is no column 'arm'; {table.contents()}")
        arm, _ = _names(table, column, schema.arms, schema.case)
    elif len(table) > 1:
        raise table.error(f"{len(table):,} rows, but in this log one row is one decision")
    given, flag = schema.columns["available"], "--available-column"
    available = (
        table.find(given, flag=flag) if given else table.role(given, USUAL["available"], flag)
    )
    offer = _options(table, schema, available, group, arm)
    if offer.available is not None and not offer.available.any():
        raise table.error("no arm is on offer")
    return offer


def _roles(table: Table, schema: Schema) -> dict[str, int]:
    found: dict[str, int] = {}
    # What the user named is claimed first, so that no usual name can take it.
    named = (table.find(name, flag="--features") for name in (*schema.features, *schema.context))
    table.used = {at for at in named if at is not None}
    for role in sorted(USUAL, key=lambda role: schema.columns[role] is None):
        at = table.role(schema.columns[role], USUAL[role], f"--{role}-column")
        if at in table.used:
            raise table.error(f"{quoted(table.headers[at])} is named by two flags; give it one")
        if at is not None:
            found[role] = at
            table.used.add(at)
    if "arm" not in found:
        raise table.error(
            f"there is no column 'arm'; {table.contents()}; name the arms' column with "
            f"--arm-column, and {_LONG_FLAGS}"
        )
    return {role: found[role] for role in USUAL if role in found}


def _is_long(table: Table, column: dict[str, int], expert: np.ndarray, schema: Schema) -> bool:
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
        f"--{role}-column" for role in ("decision", "chosen") if role not in column
    )
    raise table.error(
        f"for one row per option, name {missing}; {table.contents()}; "
        "if each row is a decision, use --layout wide"
    )


def _names(
    table: Table, column: int, known: Sequence[str] | None, case: str | None
) -> tuple[np.ndarray, list[str]]:
    codes, found = cells.filled(table, column)
    limits.within(
        len(found),
        limits.MAX_ARMS,
        f"names under {quoted(table.headers[column])} in {table.name}",
        "check that it is the right column",
    )
    cells.note_trimmed(table, column)
    positions, names = cells.resolve(table, found, cells.first_rows(codes), known, case)
    return positions[codes], names


def _refuse_footers(table: Table, arm: np.ndarray, arms: list[str]) -> None:
    """A total or a remark under the arms' column must not become an arm."""
    odd = np.zeros(len(arm), bool)
    if table.short is not None and not table.short.all():
        odd = ~np.isin(arm, arm[~table.short])
    odd[-1] |= bool(_SUMMARY.fullmatch(arms[arm[-1]])) and (arm == arm[-1]).sum() == 1
    if odd.any():
        raise table.error(
            f"{quoted(arms[arm[odd.argmax()]])} looks like a remark or a total, not an arm; "
            "remove the row, or list the arms with --arms",
            odd.argmax(),
        )


def _groups(table: Table, column: int, expert: np.ndarray) -> np.ndarray:
    """Each row's decision. Every expert may number theirs from the start."""
    codes, _ = cells.filled(table, column)
    return pd.factorize(codes * (expert.max() + 1) + expert)[0]


def _chosen_rows(table: Table, column: dict[str, int], group: np.ndarray) -> np.ndarray:
    first = cells.first_rows(group)
    codes, found = cells.distinct(table, column["chosen"])
    arm_codes, arms = cells.distinct(table, column["arm"])
    same_throughout = (codes == codes[first][group]).all() and len(first) < len(group)
    if same_throughout and set(found) <= set(arms):  # Each row names the arm that was chosen.
        chosen = pd.Index(arms).get_indexer(found)[codes] == arm_codes
    else:
        chosen = cells.flags(table, column["chosen"])
    (rows,) = np.nonzero(chosen)
    counts = np.bincount(group[rows], minlength=len(first))
    if (counts != 1).any():
        bad = np.argmax(counts != 1)
        name = quoted(cells.as_name(table.take(column["decision"]).iloc[first[bad]]))
        if not counts[bad]:
            raise table.error(f"decision {name} has no chosen row; mark exactly one", first[bad])
        one, two = rows[group[rows] == bad][:2]
        raise table.error(
            f"decision {name} has a chosen row already (row {table.row(one)}); mark exactly one, "
            "or name --expert-column if each expert numbers their own decisions",
            two,
        )
    return rows[np.argsort(group[rows])]


def _lists(table: Table, column: int) -> tuple[np.ndarray, np.ndarray, list[str], np.ndarray]:
    """Cells that list arms: each row's list, and for each entry its list, name and first row."""
    column_cells = table.take(column)
    if not isinstance(column_cells.dtype, pd.StringDtype):
        column_cells = column_cells.astype(object).map(
            lambda cell: (
                tuple(map(cells.as_name, cell)) if pd.api.types.is_list_like(cell) else cell
            )
        )
    codes, values = pd.factorize(column_cells, use_na_sentinel=False)
    lists = pd.Series(values.tolist(), dtype=object).fillna("")
    text = lists.map(lambda cell: not isinstance(cell, tuple))
    if text.any():
        texts = lists[text].map(cells.as_name)
        mark = next((m for m in "|;," if texts.str.contains(m, regex=False).any()), "|")
        lists[text] = texts.str.split(mark, regex=False)
    entries = lists.explode().fillna("")
    spelling, spellings = pd.factorize(entries)
    names = np.array([cells.as_name(name) for name in spellings], dtype=object)[spelling]
    owner = entries.index.to_numpy()[names != ""]
    return codes, owner, names[names != ""].tolist(), cells.first_rows(codes)[owner]


def _with_offered(
    table: Table, column: int, arm: np.ndarray, arms: list[str], case: str | None
) -> tuple[np.ndarray, list[str]]:
    """The chosen arms' indices once the arms that were only offered are counted too."""
    _, _, names, rows = _lists(table, column)
    codes, found = pd.factorize(np.array([*arms, *names], dtype=object))
    places = np.concatenate([cells.first_rows(arm), rows])[cells.first_rows(codes)]
    positions, every = cells.resolve(table, found.tolist(), places, None, case)
    return positions[arm], every


def _options(
    table: Table, schema: Schema, offered: int | None, group: np.ndarray, arm: np.ndarray
) -> Options:
    arms, count, long = schema.arms or (), int(group.max()) + 1, schema.layout == "long"
    if long or offered is not None or schema.features:
        limits.within(
            count * len(arms) * max(len(schema.features), 1),
            limits.MAX_CELLS,
            f"values (decisions × arms × features) in {table.name}",
            "fit a sample of the log",
        )
    available, live = None, np.ones(len(table), bool)
    if long:
        if (again := pd.Index(group * len(arms) + arm).duplicated()).any():
            name = quoted(arms[arm[again.argmax()]])
            raise table.error(f"{name} is in this decision twice; keep one row", again.argmax())
        live = live if offered is None else cells.flags(table, offered)
        available = np.zeros((count, len(arms)), bool)
        available[group, arm] = live
    elif offered is not None:
        codes, owner, names, rows = _lists(table, offered)
        entry, found = pd.factorize(np.array(names, dtype=object))
        places = rows[cells.first_rows(entry)]
        positions, _ = cells.resolve(table, found.tolist(), places, arms, schema.case)
        sets = np.zeros((codes.max() + 1, len(arms)), bool)
        sets[owner, positions[entry]] = True
        available = sets[codes]
    features = {}
    for name in schema.features:
        values = features[name] = np.zeros((count, len(arms)))
        if long:
            column = table.require(name, "--features")
            values[group, arm] = cells.floats(table, column, live, _leave_out("--features"))
        else:
            for at, column in enumerate(_arm_columns(table, name, arms)):
                needed = True if available is None else available[:, at]
                values[:, at] = cells.floats(table, column, needed, _leave_out("--features"))
    context = {name: _context(table, name, group, live) for name in schema.context}
    everything = available is None or available.all()
    return Options(count, None if everything else available, features, context)


def _leave_out(flag: str) -> str:
    return f", or leave the column out of {flag}"


def _arm_columns(table: Table, name: str, arms: Sequence[str]) -> list[int]:
    """In the wide layout a feature has a column for each arm, such as price_air."""
    found = []
    for arm in arms:
        column = table.find(f"{name}_{arm}", f"{arm}_{name}", f"{name}{arm}", flag="--features")
        if column is None:
            raise table.error(
                f"with one row per decision, the feature {quoted(name)} needs a column for each "
                f"arm, such as {listed([f'{name}_{arm}'])}; {table.contents()}; "
                "use --context for a column that describes the decision"
            )
        found.append(column)
    return found


def _context(table: Table, name: str, group: np.ndarray, live: np.ndarray) -> np.ndarray:
    values = cells.floats(table, table.require(name, "--context"), live, _leave_out("--context"))
    result = np.zeros(group.max() + 1)
    (rows,) = np.nonzero(live)
    present, first = np.unique(group[rows], return_index=True)
    result[present] = values[rows[first]]
    if (bad := live & (values != result[group])).any():
        raise table.error(
            f"{quoted(name)} changes within a decision; name it in --features, not --context",
            bad.argmax(),
        )
    return result
