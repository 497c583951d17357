"""From a table's rows to decisions: one row for each (wide), or one for each option (long)."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int, Shaped

from ppl_its.io import (
    amounts,
    cells,
    idle,
    journals,
    levels,
    offers,
    outcomes,
    pairs,
    people,
    rankings,
    summaries,
)
from ppl_its.io.cells import Names
from ppl_its.io.offers import Options
from ppl_its.io.rankings import Picks
from ppl_its.io.schema import USUAL, Schema
from ppl_its.io.table import Codes, Flags, Numbers, Sheet, is_empty
from ppl_its.problem import limits
from ppl_its.problem.names import BETWEEN_PARTS, POLICY
from ppl_its.runtime.text import counted, listed, quoted


class LoggedChoices(NamedTuple):
    """N choices. A ranking or a tie is several, and a total or an average is two."""

    schema: Schema  # settled
    experts: tuple[str, ...]  # with `POLICY` if a policy decided some
    groups: tuple[str | None, ...]  # each expert's
    expert: Int[np.ndarray, " N"]
    chosen: Int[np.ndarray, " N"]
    rewards: Float[np.ndarray, " N"]
    propensities: Float[np.ndarray, " N"]  # NaN where none was logged
    decision: Int[np.ndarray, " N"]  # which the choices of one ranking share
    played: Bool[np.ndarray, " N"]  # whether it is a decision's sole first choice
    rows: Int[np.ndarray, " N"]  # positions in the table
    labels: Shaped[np.ndarray, " N"]  # what the table calls those rows
    counts: Int[np.ndarray, " N"]  # how many alike choices each stands for
    options: Options
    tasks: Shaped[np.ndarray, " N"] | None = None  # names
    ids: Shaped[np.ndarray, " N"] | None = None  # of the decisions, as the table has them
    order: Int[np.ndarray, " N"] | None = None  # in which they were made; None for the rows'
    answers: Shaped[np.ndarray, " N"] | None = None  # the best arm of its task, or None

    @property
    def by_policy(self) -> Bool[np.ndarray, " N"]:
        return (np.array(self.experts) == POLICY)[self.expert]

    def take(self, at: Codes) -> "LoggedChoices":
        columns = {k: x[at] for k, x in self._asdict().items() if isinstance(x, np.ndarray)}
        return self._replace(**columns, options=self.options.take(at))

    def by_expert(self) -> list[Codes]:
        """The positions of each expert's choices, in the order in which they were made."""
        sizes = np.bincount(self.expert, minlength=len(self.experts))
        keys = [self.expert] if self.order is None else [self.order, self.expert]
        return np.split(np.lexsort(keys), sizes.cumsum()[:-1])


def decisions(table: Sheet, given: Schema) -> LoggedChoices:
    """Read a table. Unless the schema is settled, this is a first log, which settles it."""
    idle.skip_further_headers(table, given)
    idle.skip_repeats(table, given)
    given = pairs.with_sides(table, journals.with_costs(table, given))
    own = journals.policy_rows(table)
    schema = journals.merged(table, given, own)
    headers = {}
    if given.layout == "pairs":
        headers = offers.headers(table, schema)
        schema = pairs.as_options(table, schema, own)
    _find_roles(table, schema)
    schema, values = _answered(table, schema)
    if not own.any() and outcomes.drops_pay(table, schema, values):
        schema = replace(schema, has_pay=True)
        values = np.full(len(table), np.nan)
    data = _choices(table, schema, values, given.layout == "pairs")

    settled = given
    if not given.settled:
        found = {} if own.all() else outcomes.recognise(table, data.schema, values)
        described = data.options.features | data.options.context
        settled = replace(
            data.schema,
            columns=given.columns | found,
            layout=given.layout or data.schema.layout,
            categories=tuple(name for name, x in described.items() if x.dtype == object),
            headers=headers or offers.headers(table, data.schema),
            settled=True,
        )
    if "period" in table.roles:
        periods = levels.read(table, [table.roles["period"]], given)[data.rows, 0]
        data = data._replace(options=data.options._replace(periods=periods))
    data = data._replace(schema=settled, ids=_ids(table, settled, data))
    if "order" in table.roles:
        data = data._replace(order=people.read_order(table, data))
    if "answer" in table.roles:
        data = data._replace(answers=people.read_answers(table, data))
    if {"count", "trials", "sd", "sem"} & {*table.roles}:
        data = _counted(table, data)
    if not given.settled and given.columns["available"] is None:
        people.check_offers(table, data)
    _note_columns(table, str(settled.layout))
    table.warn(stacklevel=3)
    return data


def _find_roles(table: Sheet, schema: Schema) -> None:
    # What the user named is claimed first, so that no usual name can take it.
    table.used = table.positions(*schema.features, *schema.context)
    for role in sorted(USUAL, key=lambda role: schema.columns[role] is None):
        given = schema.columns[role]
        by_arm = role == "available" and given and not table.positions(given)
        if by_arm or (role == "chosen" and schema.columns["rank"]):
            continue
        if (at := table.role(given, USUAL[role], schema.option(role))) is None:
            continue
        if at in table.used:
            raise table.error(f"{table.title(at)} is named for two purposes; give it one")
        table.used.add(at)
        table.roles["reward" if role == "cost" else role] = at
    if "arm" not in table.roles:
        raise table.error(
            f"there is no column 'arm'; {table.contents()}; name the arms' column with "
            "`arm_column`, or for pairs their `side_columns`, and for one row per option give "
            "`decision_column` and `chosen_column`"
        )


def _answered(table: Sheet, schema: Schema) -> tuple[Schema, Numbers]:
    """Keep the rows that hold an answer, settle the layout, and read the rewards."""
    idle.unwrap_lists(table, schema)
    for role in {"reward", "rank", "chosen"} & {*table.roles}:
        if (coded := idle.is_declared(table, table.roles[role], schema)).any():
            table.fill(table.roles[role], None, coded)
    table.skip(idle.is_declared(table, table.roles["arm"], schema), "row", " with no answer")
    if schema.best_worst and "rank" in table.roles:
        rankings.skip_unshown(table)
    layout, rivalled = _layout(table, schema)
    if layout == "wide":
        table.roles = {k: at for k, at in table.roles.items() if k not in ("decision", "chosen")}
    table.used = {*table.roles.values(), *table.positions(journals.MARKER)}
    values = amounts.optional(table, table.roles.get("reward"), ", or name it in `missing`")
    answered = idle.skip_unanswered(table, schema, values, rivalled)
    return replace(schema, layout=layout), values[answered]


def _layout(table: Sheet, schema: Schema) -> tuple[str, Flags]:
    """Whether it is "wide" or "long", and which rows share their decision with another."""
    roles = table.roles
    shared = np.zeros(len(table), bool)
    is_marked = "chosen" in roles or "rank" in roles
    if "rank" in roles and (schema.layout == "wide" or "decision" not in roles):
        cause = f"a ranking has one row per option, so `{schema.option('rank')}` needs"
        raise table.error(f"{cause} `decision_column`; {table.contents()}")
    if schema.layout == "wide":
        return "wide", shared
    if "decision" in roles:
        keys = [roles[x] for x in {"decision", "expert"} & {*roles}] + _task_columns(table, schema)
        group = cells.combined(*(cells.distinct(table, at).codes for at in keys))
        shared = np.bincount(group)[group] > 1
    if is_marked and "decision" in roles:
        return "long", shared
    if not (schema.layout or is_marked or shared.any()):
        return "wide", shared
    # Read as wide, a long table would count every option as a choice.
    missing = " and ".join(f"`{x}_column`" for x in ("decision", "chosen") if x not in roles)
    raise table.error(
        f"for one row per option, name {missing}; {table.contents()}; "
        "if each row is a decision, use `layout='wide'`"
    )


def _choices(table: Sheet, schema: Schema, values: Numbers, is_paired: bool) -> LoggedChoices:
    """`values` are the rows' rewards."""
    (arm, arms), experts = _names(table, schema, values, is_paired)
    tasks = _tasks(table, schema)
    by_arm = bool(schema.columns["available"]) and "available" not in table.roles
    schema = replace(schema, arms=tuple(arms), available_by_arm=by_arm)
    group = np.arange(len(table))
    if schema.layout == "long":  # Each expert may number their decisions anew, and in each task.
        if by_arm:
            table.require(str(schema.columns["available"]), "available_column")
        keys = (cells.filled(table, table.roles["decision"]), experts, tasks or experts)
        group = cells.combined(*(key.codes for key in keys))
    if schema.none is None and not schema.settled:
        schema = replace(schema, none=offers.featureless(table, schema, arm))
    options = offers.read_options(table, schema, group, arm)
    own = experts.where(POLICY.__eq__)
    picks = Picks(group, arm, options.available, np.ones(len(table), bool))
    if schema.layout == "long":
        picks = rankings.picks(table, schema, group, arm, options.available, own)
        options = options.take(group[picks.rows])._replace(available=picks.available)
    rows, chosen, available, played = picks
    if available is not None and not (ok := available[range(len(rows)), chosen]).all():
        name = quoted(arms[chosen[ok.argmin()]])
        raise table.error(f"the chosen arm {name} was not on offer", rows[ok.argmin()])

    rewards = _of_picks(values, picks, group, arm)
    earned = np.full(group.max() + 1, np.nan)
    earned[group[rows[played]]] = rewards[played]
    if others := not is_paired and (~np.isnan(values) & (values != earned[group])).sum():
        table.notes.append(f"The rewards of {counted(others, 'option')} not chosen are ignored.")
    if "reward" in table.roles:
        due = played & ~own[rows]  # A policy's missing reward is one that has not come yet.
        rewards[due] = outcomes.settle_missing(table, rewards[due], schema.missing_reward)
    chances = _of_picks(amounts.optional(table, table.roles.get("propensity")), picks, group, arm)
    if (bad := (chances <= 0) | (chances > 1 + 1e-9)).any():
        raise table.error(
            f"{table.title(table.roles['propensity'])} is {chances[bad][0]:g}; the chance of a "
            "choice that was made must be above 0 and at most 1",
            rows[bad.argmax()],
        )
    return LoggedChoices(
        schema=schema,
        experts=tuple(experts.names),
        groups=_groups(table, experts, schema.case),
        expert=experts.codes[rows],
        chosen=chosen,
        rewards=rewards,
        propensities=chances,
        decision=group[rows],
        played=played,
        options=options,
        rows=rows,
        labels=table.cells.index[rows].to_numpy(),
        counts=np.ones(len(rows), np.int64),
        tasks=None if tasks is None else tasks.each()[rows],
    )


def _names(table: Sheet, schema: Schema, rewards: Numbers, is_paired: bool) -> tuple[Names, Names]:
    """Each row's arm and expert."""
    arms = cells.names(table, table.roles["arm"], schema.arms, schema.case)
    experts = Names(np.zeros(len(table), np.int64), ["expert"])
    if "expert" in table.roles:
        experts = cells.names(table, table.roles["expert"], None, schema.case)
    limits.within(len(experts.names), limits.MAX_EXPERTS, f"experts in {table.name}", "pool them")
    if schema.arms is None and not is_paired:
        summaries.check_arms(table, arms, experts, rewards)
    summaries.check_experts(table, experts, arms, rewards)
    if schema.arms is None and schema.layout == "wide":
        if "available" in table.roles:
            arms = offers.with_offered(table, schema.case)
        elif experts.names != [POLICY] and not schema.has_totals:
            idle.check_arms(table, schema, arms, rewards)
    if schema.none is not None and schema.none not in arms.names:
        arms.names.append(schema.none)
    limits.within(len(arms.names), limits.MAX_ARMS, f"arms in {table.name}", "check `arm_column`")
    return arms, experts


def _ids(table: Sheet, schema: Schema, data: LoggedChoices) -> Shaped[np.ndarray, " N"] | None:
    """From the column of decisions, or else from one of records' ids that tells them all apart."""
    if schema.layout == "long":
        return table.peek(table.roles["decision"]).to_numpy()[data.rows]
    named = table.positions(schema.columns["decision"] or "decision")
    for at in table.unused():
        if at in named or idle.RECORD_ID.fullmatch(table.words(at)):
            ids = table.peek(at).iloc[data.rows]
            count = cells.equal_rows(ids).max() + 1
            if count == len(np.unique(data.decision)) and not is_empty(ids).any():
                return ids.to_numpy()
    return None


def _task_columns(table: Sheet, schema: Schema) -> list[int]:
    """A later table of one task, such as an agent is given, need not have them all."""
    if schema.settled and len(table.positions(*schema.tasks)) < len(schema.tasks):
        return []
    return [table.require(name, "task_column") for name in schema.tasks]


def _tasks(table: Sheet, schema: Schema) -> Names | None:
    """Each row's task. The parts of a name that comes from several columns are joined."""
    if not (columns := _task_columns(table, schema)):
        return None
    parts = [cells.names(table, column, None, schema.case) for column in columns]
    codes = cells.combined(*(part.codes for part in parts))
    rows = cells.first_rows(codes)
    names = [BETWEEN_PARTS.join(part.at(row) for part in parts) for row in rows]
    if (again := pd.Index(names).duplicated()).any():
        cause = f"two tasks would both be called {quoted(names[again.argmax()])}; rename one"
        raise table.error(cause, rows[again.argmax()])
    headers = listed(table.headers[column] for column in columns)
    table.notes.append(f"The log has {counted(len(names), 'task')}, by {headers}.")
    return Names(codes, names)


def _groups(table: Sheet, experts: Names, case: str | None) -> tuple[str | None, ...]:
    """Each expert's group, which any of their rows may give, or None."""
    if "group" not in table.roles:
        return (None,) * len(experts.names)
    texts = cells.distinct(table, table.roles["group"])
    (rows,) = np.nonzero(texts.where(lambda x: x.lower() not in cells.MISSING or x == "NA"))
    groups = cells.resolve(table, texts.each()[rows], rows, None, case)
    if "NA" in groups.names:  # It may be North America.
        table.doubts.append("'NA' is read as a group's name. If it means none, leave it empty.")
    first: dict[str, int] = {}
    for at in cells.first_rows(cells.combined(experts.codes[rows], groups.codes)):
        member = experts.at(rows[at])
        if (earlier := first.setdefault(member, at)) != at:
            fix = "name who decided with `expert_column`, or give `group_column=''`"
            raise table.error(
                f"{quoted(member)} is in the group {quoted(groups.at(at))} here, but in "
                f"{quoted(groups.at(earlier))} in row {table.row(rows[earlier])}; "
                + ("give each expert one group" if "expert" in table.roles else fix),
                rows[at],
            )
    return tuple(groups.at(first[name]) if name in first else None for name in experts.names)


def _of_picks(values: Numbers, picks: Picks, group: Codes, arm: Codes) -> Numbers:
    """What each played option's row holds. One without a row has what all the others agree on."""
    result = values[picks.rows]
    if (rowless := arm[picks.rows] != picks.chosen).any():
        agreed = np.bincount(group, values != values[cells.first_rows(group)][group]) == 0
        result[rowless & ~agreed[group[picks.rows]]] = np.nan
    return np.where(picks.played, result, np.nan)


def _counted(table: Sheet, data: LoggedChoices) -> LoggedChoices:
    """With each row's count, and without the rows whose count is 0."""
    counts = outcomes.whole_numbers(table, "count", data.rows, ~data.by_policy)
    if (bad := counts != pd.Series(counts).groupby(data.decision).transform("first")).any():
        raise table.error("the count changes within a ranking; give it one", data.rows[bad][0])
    if role := next((x for x in ("trials", "sd", "sem") if x in table.roles), None):
        if data.schema.layout != "wide" or "reward" not in table.roles:
            cause = f"`{role}_column` needs a row for each total or average, which `reward_column`"
            raise table.error(f"{cause} names; {table.contents()}")
        if role == "trials":
            trials = outcomes.whole_numbers(table, role, data.rows, ~data.by_policy)
            split = outcomes.split_totals(table, data.rows, data.rewards, trials)
            counts = (counts[:, None] * split.counts).ravel()
        elif "count" in table.roles:
            split = outcomes.split_averages(table, data.rows, data.rewards, counts)
            counts = split.counts.ravel()
        else:
            cause = f"{table.title(table.roles[role])} is the spread of an average, so name the"
            fix = f"number behind it with `count_column`; or give `{role}_column=''`"
            raise table.error(f"{cause} {fix}")
        each = np.arange(len(counts))
        data = data.take(each // 2)._replace(decision=each, rewards=split.rewards.ravel())
        if role == "trials" or set(data.experts) <= {"expert", POLICY}:
            table.notes.append("Totals and averages hold no choices, so only rewards are evidence.")
            data = data._replace(experts=(POLICY,), groups=(None,), expert=np.zeros_like(each))
    if not counts.any():
        raise table.error("every row stands for 0 decisions; check the column that counts them")
    limits.within(int(counts.sum()), limits.MAX_DECISIONS, "decisions", "check the counts")
    return data._replace(counts=counts.astype(np.int64)).take(np.flatnonzero(counts))


def _note_columns(table: Sheet, layout: str) -> None:
    row = {"wide": "decision", "long": "option of a decision", "pairs": "pair"}[layout]
    if {"trials", "sd", "sem"} & {*table.roles}:
        row = "total" if "trials" in table.roles else "average"
    elif "count" in table.roles:
        row += " and its repeats"
    made = ("arm", "decision", "rank") if layout == "pairs" else ()
    shown = [role for role in USUAL if role in table.roles and role not in made]
    names = ", ".join(f"{role} {table.title(table.roles[role])}" for role in shown)
    table.notes.insert(0, f"One row is one {row}." + (f" Columns: {names}." if names else ""))
