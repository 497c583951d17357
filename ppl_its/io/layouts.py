"""From a table's rows to decisions: one row for each (wide), or one for each option (long)."""

from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from ppl_its.io import absent, amounts, cells, hints, journals, pairs, rankings, sources, summaries
from ppl_its.io.offers import Options, read_options, with_offered
from ppl_its.io.schema import USUAL, Schema
from ppl_its.io.table import Table
from ppl_its.io.task_names import columns_of, read_tasks
from ppl_its.problem import limits
from ppl_its.runtime.text import counted, quoted


class Decisions(NamedTuple):
    """N choices. A ranking or a tie is several, and a total is one for each of its two rewards."""

    schema: Schema  # settled
    experts: tuple[str, ...]  # with `journals.POLICY` if a policy decided some
    groups: tuple[str | None, ...]  # each expert's
    expert: np.ndarray  # (N,) indices
    chosen: np.ndarray  # (N,) indices
    rewards: np.ndarray  # (N,)
    propensities: np.ndarray  # (N,) NaN where none was logged
    decision: np.ndarray  # (N,) indices, which the choices of one ranking share
    played: np.ndarray  # (N,) whether it is a decision's sole first choice
    rows: np.ndarray  # (N,) positions in the table
    labels: np.ndarray  # (N,) what the table calls those rows
    counts: np.ndarray  # (N,) how many alike choices each stands for
    options: Options
    tasks: np.ndarray | None = None  # (N,) names

    @property
    def by_policy(self) -> np.ndarray:
        return (np.array(self.experts) == journals.POLICY)[self.expert]

    def take(self, at: np.ndarray) -> "Decisions":
        columns = {k: x[at] for k, x in self._asdict().items() if isinstance(x, np.ndarray)}
        return self._replace(**columns, options=self.options.take(at))

    def by_expert(self) -> list[np.ndarray]:
        """The positions of each expert's choices."""
        sizes = np.bincount(self.expert, minlength=len(self.experts))
        return np.split(np.argsort(self.expert, kind="stable"), sizes.cumsum()[:-1])


def decisions(table: Table, given: Schema) -> Decisions:
    given = journals.with_costs(table, given)
    own, paired = journals.policy_rows(table), pairs.holds_pairs(table, given)
    schema = journals.merged(table, given, own)
    headers = sources.headers(table, replace(schema, layout="pairs")) if paired else {}
    schema = pairs.as_options(table, schema, own) if paired else schema
    column = _roles(table, schema)
    long, rivalled = _is_long(table, column, schema)
    _note_columns(table, column, layout := "pairs" if paired else "long" if long else "wide")
    if "cost" in column:
        column["reward"] = column.pop("cost")
    values = amounts.optional(table, column.get("reward"))
    table.keep(made := ~absent.missed_trials(table, column["arm"], schema, values, rivalled))
    values, group = values[made], np.arange(len(table))
    (arm, arms), experts = _names(table, column, schema, values, layout)
    tasks = read_tasks(table, schema)
    if long:  # Every expert may number their decisions from the start, and in every task.
        group = cells.combined(cells.filled(table, column["decision"]).codes, experts.codes)
        group = group if tasks is None else cells.combined(group, tasks.codes)
    if (by_arm := bool(schema.columns["available"]) and "available" not in column) and long:
        table.require(str(schema.columns["available"]), "available_column")
    schema = replace(schema, arms=tuple(arms), available_by_arm=by_arm)
    schema = replace(schema, layout="long" if long else "wide")
    if schema.none is None and not schema.settled:
        schema = replace(schema, none=absent.featureless(table, schema, arm))

    offer = read_options(table, schema, column.get("available"), group, arm)
    own = (np.array(experts.names) == journals.POLICY)[experts.codes]
    picks = rankings.Picks(group, arm, offer.available, np.ones(len(table), bool))
    if long:
        picks = rankings.picks(table, column, schema, group, arm, offer.available, own)
    rows, chosen, available, played = picks
    if len(rows) != offer.decisions:
        offer = offer.take(group[rows])._replace(available=available)
    if available is not None and not (ok := available[range(len(rows)), chosen]).all():
        name = quoted(arms[chosen[ok.argmin()]])
        raise table.error(f"the chosen arm {name} was not on offer", rows[ok.argmin()])

    rewards, earned = _of_picks(values, picks, group, arm), np.full(group.max() + 1, np.nan)
    earned[group[rows[played]]] = rewards[played]
    if others := not paired and (~np.isnan(values) & (values != earned[group])).sum():
        table.notes.append(f"The rewards of {counted(others, 'option')} not chosen are ignored.")
    if "reward" in column:  # A policy's missing reward is one that has not come yet.
        due = played & ~own[rows]
        rewards[due] = _settle_missing(table, rewards[due], schema.missing_reward)
    chances = _of_picks(amounts.optional(table, column.get("propensity")), picks, group, arm)
    if (bad := (chances <= 0) | (chances > 1 + 1e-9)).any():
        raise table.error(
            f"{quoted(table.headers[column['propensity']])} is {chances[bad][0]:g}; the chance of "
            "a choice that was made must be above 0 and at most 1",
            rows[bad.argmax()],
        )
    groups = _groups(table, column, experts, schema.case)
    unsaid = {x for x in USUAL if given.columns[x] is None and not (given.settled or own.all())}
    if "cost" in unsaid:
        hints.about_costs(table, schema, column.get("reward"))
    if {"count", "trials"} <= unsaid:
        hints.about_counts(table, column["arm"], values)
    table.warn(stacklevel=3)
    coded = tuple(k for k, x in (offer.features | offer.context).items() if x.dtype == object)
    settled = replace(schema, headers=headers or sources.headers(table, schema), settled=True)
    settled = replace(settled, layout=layout, columns=given.columns, categories=coded)
    data = Decisions(
        schema=given if given.settled else settled,
        experts=tuple(experts.names),
        groups=groups,
        expert=experts.codes[rows],
        chosen=chosen,
        rewards=rewards,
        propensities=chances,
        decision=group[rows],
        played=played,
        options=offer,
        rows=rows,
        labels=table.cells.index[rows].to_numpy(),
        counts=np.ones(len(rows), np.int64),
        tasks=None if tasks is None else np.array(tasks.names, object)[tasks.codes[rows]],
    )
    return _counted(table, column, data) if {"count", "trials"} & {*column} else data


def _counted(table: Table, column: dict[str, int], data: Decisions) -> Decisions:
    """With each row's count, and without the rows whose count is 0."""

    def numbers(role: str) -> np.ndarray:
        if role not in column:
            return np.ones(len(data.rows))
        needed = np.isin(np.arange(len(table)), data.rows[~data.by_policy])
        found = np.nan_to_num(amounts.floats(table, column[role], needed)[data.rows], nan=1.0)
        if (bad := (found < 0) | (found % 1 != 0)).any():
            cause = f"is {found[bad][0]:g}; `{role}_column` needs whole numbers of at least 0"
            raise table.error(f"{quoted(table.headers[column[role]])} {cause}", data.rows[bad][0])
        return found

    counts, trials, totals = numbers("count"), numbers("trials"), data.rewards
    if (bad := counts != counts[cells.first_rows(data.decision)][data.decision]).any():
        raise table.error("the count changes within a ranking; give it one", data.rows[bad][0])
    if "trials" in column:
        if data.schema.layout != "wide" or "reward" not in column:
            cause = "`trials_column` needs a row for each total, which `reward_column` names"
            raise table.error(f"{cause}; {table.contents()}")
        if (bad := (totals % 1 > 0) | ((trials == 0) & (np.abs(totals) > 0))).any():
            cause = f"{totals[bad][0]:g} cannot be the clicks of {trials[bad][0]:g} trials"
            raise table.error(f"{cause}; give their number, not their rate", data.rows[bad][0])
        table.notes.append("Totals hold no choices, so only their rewards are evidence.")
        # Two rewards, one apart, that add up to the total. For clicks these are the very outcomes,
        # and the likelihood of Poisson counts reads only their sum.
        low, extra = np.divmod(totals, np.maximum(trials, 1))
        extra, each = np.nan_to_num(extra), np.arange(2 * len(totals))
        counts = (counts * [extra, trials - extra]).T.ravel()
        data = data.take(each // 2)._replace(experts=(journals.POLICY,), groups=(None,))
        data = data._replace(expert=0 * each, decision=each, rewards=np.c_[low + 1, low].ravel())
    if not counts.any():
        raise table.error("every row stands for 0 decisions; check the column that counts them")
    limits.within(int(counts.sum()), limits.MAX_DECISIONS, "decisions", "check the counts")
    return data._replace(counts=counts.astype(np.int64)).take(np.flatnonzero(counts))


def _roles(table: Table, schema: Schema) -> dict[str, int]:
    """The column of each role that the table has."""
    found: dict[str, int] = {}
    # What the user named is claimed first, so that no usual name can take it.
    named = (table.find(name, option="features") for name in (*schema.features, *schema.context))
    table.used = {at for at in named if at is not None}
    for role in sorted(USUAL, key=lambda role: schema.columns[role] is None):
        given, option = schema.columns[role], f"{role}_column"
        by_arm = role == "available" and given and table.find(given, option=option) is None
        if by_arm or (role == "chosen" and schema.columns["rank"]):
            continue
        if (at := table.role(given, USUAL[role], option)) is None:
            continue
        if at in table.used:
            raise table.error(f"{quoted(table.headers[at])} is named for two purposes; give it one")
        table.used.add(found.setdefault(role, at))
    if "arm" not in found:
        raise table.error(
            f"there is no column 'arm'; {table.contents()}; name the arms' column with "
            "`arm_column`, and for one row per option give `decision_column` and `chosen_column`"
        )
    return {role: found[role] for role in USUAL if role in found}


def _is_long(table: Table, column: dict[str, int], schema: Schema) -> tuple[bool, np.ndarray]:
    """Whether a row is an option, and which rows share their decision with another."""
    shared, marked = np.zeros(len(table), bool), "chosen" in column or "rank" in column
    if "rank" in column and (schema.layout == "wide" or "decision" not in column):
        cause = "a ranking has one row per option, so `rank_column` needs `decision_column`"
        raise table.error(f"{cause}; {table.contents()}")
    if schema.layout == "wide":
        return False, shared
    if "decision" in column:
        keys = [column[x] for x in {"decision", "expert"} & {*column}] + columns_of(table, schema)
        group = reduce(cells.combined, (cells.distinct(table, at).codes for at in keys))
        shared = np.bincount(group)[group] > 1
    if (long := marked and "decision" in column) or not (schema.layout or marked or shared.any()):
        return long, shared
    # Read as wide, a long table would count every option as a choice.
    missing = " and ".join(f"`{x}_column`" for x in ("decision", "chosen") if x not in column)
    raise table.error(
        f"for one row per option, name {missing}; {table.contents()}; "
        "if each row is a decision, use `layout='wide'`"
    )


def _note_columns(table: Table, column: dict[str, int], layout: str) -> None:
    reads = [role for role in column if layout != "wide" or role not in ("decision", "chosen")]
    marker = table.find(journals.MARKER)
    table.used = {column[role] for role in reads} | (set() if marker is None else {marker})
    row = {"wide": "decision", "long": "option of a decision", "pairs": "pair"}[layout]
    row = "total" if "trials" in column else row + " and its repeats" * ("count" in column)
    shown = [role for role in reads if layout != "pairs" or role not in ("arm", "decision", "rank")]
    names = ", ".join(f"{role} {quoted(table.headers[column[role]])}" for role in shown)
    table.notes.append(f"One row is one {row}." + f" Columns: {names}." * bool(names))


def _names(
    table: Table, column: dict[str, int], schema: Schema, rewards: np.ndarray, layout: str
) -> tuple[cells.Names, cells.Names]:
    """Each row's arm and expert."""
    arms = cells.names(table, column["arm"], schema.arms, schema.case)
    experts = cells.Names(np.zeros(len(table), np.int64), ["expert"])
    if "expert" in column:
        experts = cells.names(table, column["expert"], None, schema.case)
    limits.within(len(experts.names), limits.MAX_EXPERTS, f"experts in {table.name}", "pool them")
    if schema.arms is None and layout != "pairs":
        summaries.check_arms(table, column["arm"], arms, experts, rewards)
    summaries.check_experts(table, experts, arms, rewards)
    absent.check_experts(table, experts)
    if layout == "wide" and "available" in column and schema.arms is None:
        arms = with_offered(table, column, schema.case)
    if schema.none is not None and schema.none not in arms.names:
        arms.names.append(schema.none)
    limits.within(len(arms.names), limits.MAX_ARMS, f"arms in {table.name}", "check `arm_column`")
    return arms, experts


def _groups(
    table: Table, column: dict[str, int], experts: cells.Names, case: str | None
) -> tuple[str | None, ...]:
    """Each expert's group, which any of their rows may give, or None."""
    if "group" not in column:
        return (None,) * len(experts.names)
    codes, found = cells.distinct(table, column["group"])
    named = np.array([name.lower() not in cells.MISSING or name == "NA" for name in found])
    rows, first = np.flatnonzero(named[codes]), dict[int, int]()
    group, names = cells.resolve(table, np.array(found, object)[codes[rows]], rows, None, case)
    if "NA" in names:  # It may be North America.
        table.doubts.append("'NA' is read as a group's name. If it means none, leave it empty.")
    for at in cells.first_rows(cells.combined(experts.codes[rows], group)):
        if (earlier := first.setdefault(member := experts.codes[rows[at]], at)) != at:
            fix = "name who decided with `expert_column`, or give `group_column=''`"
            raise table.error(
                f"{quoted(experts.names[member])} is in the group {quoted(names[group[at]])} here, "
                f"but in {quoted(names[group[earlier]])} in row {table.row(rows[earlier])}; "
                + ("give each expert one group" if "expert" in column else fix),
                rows[at],
            )
    return tuple(names[group[first[j]]] if j in first else None for j in range(len(experts.names)))


def _of_picks(
    values: np.ndarray, picks: rankings.Picks, group: np.ndarray, arm: np.ndarray
) -> np.ndarray:
    """What each played option's row holds. One without a row has what all the others agree on."""
    result, rowless = values[picks.rows], arm[picks.rows] != picks.chosen
    if rowless.any():
        agreed = np.bincount(group, values != values[cells.first_rows(group)][group]) == 0
        result[rowless & ~agreed[group[picks.rows]]] = np.nan
    return np.where(picks.played, result, np.nan)


def _settle_missing(table: Table, rewards: np.ndarray, meaning: str | None) -> np.ndarray:
    """The decisions' rewards, with 0 for those that are missing if that is their `meaning`."""
    missing = np.isnan(rewards)
    if meaning == "zero" and missing.any():
        table.notes.append(f"Read {counted(missing.sum(), 'missing reward')} as 0.")
        return np.where(missing, 0.0, rewards)
    if meaning is None and 0 < missing.sum() < len(rewards) and (rewards[~missing] == 1).all():
        table.doubts.append(
            f"Every reward in {table.name} is 1 or missing, so all that count are clicks. Give "
            "`missing_reward='zero'` if missing means no click, or `missing_reward='unrecorded'`."
        )
    return rewards
