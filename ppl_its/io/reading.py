"""`read_log`: from the user's table and options to a `Log`."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ppl_its.errors import InputError
from ppl_its.io import amounts, cells, layouts, levels, offers, people
from ppl_its.io.coding import Coding
from ppl_its.io.encoding import Encoding, LogBandit
from ppl_its.io.formats import Source, load
from ppl_its.io.layouts import LoggedChoices
from ppl_its.io.log import Log
from ppl_its.io.schema import USUAL, Schema, arm_headers
from ppl_its.io.table import Format, Sheet, header_key, is_empty
from ppl_its.model.rewards import NAMES, family_of
from ppl_its.problem import checks, limits
from ppl_its.problem.names import Name, as_name
from ppl_its.problem.problem import read_like
from ppl_its.runtime.text import counted, listed, quoted, worded


def example_log() -> Path:
    """A small synthetic log: three simulated experts choose among five arms."""
    return Path(__file__).with_name("example_log.csv")


def read_log(
    source: Source,
    *,
    arms: Source | Iterable[Name] | None = None,
    arm_column: str | None = None,
    reward_column: str | None = None,
    cost_column: str | None = None,
    count_column: str | None = None,
    trials_column: str | None = None,
    sd_column: str | None = None,
    sem_column: str | None = None,
    period_column: str | None = None,
    expert_column: str | None = None,
    group_column: str | None = None,
    task_column: str | Iterable[str] | None = None,
    order_column: str | None = None,
    answer_column: str | None = None,
    decision_column: str | None = None,
    chosen_column: str | None = None,
    available_column: str | None = None,
    rank_column: str | None = None,
    zero_rank: str | None = None,
    best_worst_column: str | None = None,
    side_columns: str | Iterable[str] | None = None,
    propensity_column: str | None = None,
    features: str | Iterable[str] | None = None,
    context: str | Iterable[str] | None = None,
    categories: str | Iterable[str] | None = None,
    none_option: str | None = None,
    constants: bool | None = None,
    layout: str | None = None,
    reward: str | None = None,
    missing: Name | Iterable[Name] | None = None,
    missing_reward: str | None = None,
    repeats: str | None = None,
    case: str | None = None,
    decimal: str | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    sheet: str | int | None = None,
    header_row: int | None = None,
) -> Log:
    """Read a log from a pandas, Polars or Arrow table, or from a file such as CSV or Excel.

    Whatever is left as None is recognised, or refused if it is in doubt. Names are always text.

    Args:
        arms: every arm, as names or as a table whose further columns are features.
        arm_column: the column of arms. It is needed only where the header is not a usual one.
            For any column, "" says that there is none.
        reward_column: the outcomes; an empty or NA cell was not recorded.
        cost_column: the outcomes in its place, where lower is better. Every summary is in costs.
        count_column: how many alike decisions a row stands for, each with its choice and reward.
        trials_column: the views or other trials of which a row's reward is the total. Such totals
            hold no choices.
        sd_column: with `count_column`, the sd of the rewards of which a row has the average.
        sem_column: in its place, the standard error of that average.
        period_column: the day or other period, whose level all arms share.
        expert_column: who decided.
        group_column: each expert's group, whose members may share a mistake; empty for none.
        task_column: the task, such as a store or an item, or a list of columns that together name
            it. Each task has its own best arm, and the experts' competence lasts across them.
        order_column: numbers or times that put each expert's decisions in a task in order, since
            people learn as they go. By default the rows are in that order. With "" there is none.
        answer_column: with tasks, the best arm of those where it is known, and else empty.
        decision_column: with one row per option, the decision that the row belongs to.
        chosen_column: with one row per option, a flag on the chosen row, or the chosen arm's name.
        available_column: a flag for each option; or for each decision a list such as a|b|c,
            or flags in a column for each arm, such as available_a.
        rank_column: with one row per option, its rank in place of a chosen flag. The lowest is
            preferred, equal ranks tie, and an empty cell comes after all ranks.
        zero_rank: "first" or "unranked", where a rank is 0.
        best_worst_column: in place of a rank, 1 for the best option, -1 for the worst, or 0.
        side_columns: the two sides of a pair. The winner may then be 1 or 2.
        propensity_column: the chance that the chosen arm had, where it was logged.
        features: columns that describe an option, as a list or separated by commas.
        context: columns that describe a decision. Each gets a coefficient for each arm.
        categories: those of the features and context whose numbers are codes. Text needs no naming.
        none_option: the name for choosing none of the options. It is always on offer, has no
            features, and is the choice of a decision without a chosen row.
        constants: whether each arm has a constant beside the features. By default it has, unless
            all features come from `arms`.
        layout: "wide" for one row per decision, "long" for one row per option, or "pairs" for the
            columns a, b and winner, or winner and loser.
        reward: "gaussian", "bernoulli", "student_t", "poisson", "negative_binomial", "revenue" or
            "negated_bernoulli". By default, outcomes that are all 0 or 1 are clicks, costs that
            are all -1 or 0 are negated clicks, and others are Gaussian.
        missing: the codes for no answer, such as -99, among the arms and the rewards; "" for none.
        missing_reward: "zero" if an empty or NA reward means 0, or "unrecorded", the default.
        repeats: "drop" or "keep" rows that equal an earlier one in every column.
        case: "merge" or "keep" names that differ only in case.
        decimal: "." or ",".
        delimiter: one character, or "tab".
        encoding: the text's encoding, by its Python name.
        sheet: a workbook's sheet, by name or counting from 1.
        header_row: the header's row, counting from 1.
    """
    for option, value, allowed in (
        ("layout", layout, ("wide", "long", "pairs")),
        ("reward", reward, NAMES),
        ("missing_reward", missing_reward, ("zero", "unrecorded")),
        ("zero_rank", zero_rank, ("first", "unranked")),
        ("repeats", repeats, ("drop", "keep")),
        ("case", case, ("merge", "keep")),
        ("decimal", decimal, (".", ",")),
    ):
        if value is not None and value not in allowed:
            raise InputError(f"`{option}` must be one of {listed(allowed)}, not {quoted(value)}")
    for names, first, second in (
        ("`cost_column` or `reward_column`", cost_column, reward_column),
        ("`sd_column` or `sem_column`", sd_column, sem_column),
        ("`trials_column` or an average's spread", trials_column, sd_column or sem_column),
        ("`best_worst_column` or `rank_column`", best_worst_column, rank_column),
        ("`best_worst_column` or `none_option`", best_worst_column, none_option),
    ):
        if first and second:
            raise InputError(f"give {names}, not both")
    none = None if none_option is None else as_name(none_option) or None
    columns = {
        "arm": arm_column,
        "reward": "" if cost_column else reward_column,
        "expert": expert_column,
        "group": group_column,
        "decision": decision_column,
        "chosen": chosen_column,
        "available": available_column,
        "rank": best_worst_column or rank_column,
        "propensity": propensity_column,
        "cost": cost_column,
        "count": count_column,
        "trials": trials_column,
        "sd": sd_column,
        "sem": sem_column,
        "period": period_column,
        "order": order_column,
        "answer": answer_column,
    }
    schema = Schema(
        columns,
        features=_columns(features, "features"),
        context=_columns(context, "context"),
        arms=None,
        layout=layout,
        case=case,
        missing_reward=missing_reward,
        zero_rank=zero_rank,
        categories=_columns(categories, "categories"),
        none=none,
        none_implied=none is not None,
        tasks=_columns(task_column, "task_column"),
        missing=_codes(missing),
        sides=_columns(side_columns, "side_columns"),
        best_worst=bool(best_worst_column),
        repeats=repeats,
    )
    if len(schema.sides) not in (0, 2):
        raise InputError(f"`side_columns` needs two columns, not {listed(schema.sides)}")
    form = _checked(Format(decimal, delimiter, encoding, sheet, header_row))
    shared = Format(decimal=decimal, encoding=encoding)  # with the table of arms, and later ones
    fixed: dict[str, np.ndarray] = {}
    notes: list[str] = []
    if arms is not None:
        schema, fixed, notes = _read_arms(arms, shared, schema, features is None)
    described = set(map(header_key, (*schema.features, *schema.context, *fixed)))
    if stray := [name for name in schema.categories if header_key(name) not in described]:
        raise InputError(f"`categories` names {listed(stray)}; put it in `context` or `features`")

    table = load(source, form, schema.expected())
    data = layouts.decisions(table, schema)
    rewarded = reward is not None or not np.isnan(data.rewards).all()
    reward = _kind_of_reward(table, data, reward)
    notes += _notes(table)
    if arms is None:
        lists = data.options.available is not None and not data.schema.available_by_arm
        verb = "was offered" if lists or data.schema.layout != "wide" else "chose"
        notes.append(f"Arms that nobody {verb} are unknown to the fit; list every arm with `arms`.")
    notes += people.notes_on(data)
    coding = Coding.of(data, fixed, constants, rewarded, notes)
    notes = [worded(note, data.schema.costs) for note in notes]
    shared = replace(shared, log_decimal=min(table.marks) if len(table.marks) == 1 else None)
    later = Encoding(data.schema, coding, shared, reward)
    return Log(reward, notes, data, later, _unread(table, data))


def read_with(encoding: Encoding, source: Source) -> Log:
    """A newer table of decisions, with an earlier log's arms, family of rewards and θ."""
    table = encoding.load(source)
    data = encoding.decisions(table)
    encoding.coding.check_size(len(data.chosen), with_periods=data.options.periods is not None)
    _check_rewards(table, data, encoding.reward)
    return Log(encoding.reward, _notes(table), data, encoding, _unread(table, data))


@read_like.register
def _read_like(bandit: LogBandit, source: Source) -> Log:
    return read_log(source) if bandit.encoding is None else read_with(bandit.encoding, source)


def _checked(form: Format) -> Format:
    delimiter = "\t" if form.delimiter in ("tab", "\\t") else form.delimiter
    if delimiter is not None and (len(str(delimiter)) != 1 or delimiter in '"\r\n'):
        raise InputError(f"`delimiter` must be one character or 'tab', not {quoted(delimiter)}")
    if (row := form.header_row) is not None:
        row = min(checks.integer(row, "`header_row`"), limits.MAX_ROWS)
    return replace(form, delimiter=delimiter, header_row=row)


def _columns(names: str | Iterable[str] | None, option: str) -> tuple[str, ...]:
    if isinstance(names, str | None):
        names = filter(None, (names or "").split(","))
    stripped = (str(part).strip() for part in checks.labels(names, f"`{option}`"))
    return tuple(dict.fromkeys(filter(None, stripped)))


def _codes(missing: Name | Iterable[Name] | None) -> tuple[str, ...]:
    if missing is None:
        return ()
    if isinstance(missing, str) or not isinstance(missing, Iterable):
        missing = as_name(missing).split(",")
    return tuple(map(as_name, missing)) or ("",)


def _read_arms(
    arms: Source | Iterable[Name], form: Format, schema: Schema, every_column: bool
) -> tuple[Schema, dict[str, np.ndarray], list[str]]:
    """The schema with these arms, their features, and notes."""
    table, (codes, found) = _table_of_arms(arms, form, schema.columns["arm"])
    keys = set(map(header_key, schema.features))
    headers = [table.headers[at] for at in table.unused()]
    headers = [x for x in headers if every_column or header_key(x) in keys]
    own = replace(schema, arms=tuple(found), features=tuple(headers), layout="long")
    none = schema.none or offers.featureless(table, own, codes)
    needed = np.array([name != none for name in found])
    fixed = {}
    for header in headers:
        at = table.require(header, "features")
        # Text that nobody named is more likely a description than a category.
        is_named = schema.is_category(header) or not every_column
        if is_named and levels.are_held(table, schema, header, [at], "features"):
            fixed[header] = levels.read(table, [at], schema)[:, 0]
        else:
            fix = ", or name the columns that are features with `features` ('' for none)"
            fixed[header] = amounts.floats(table, at, needed, fix)
    if none is not None and needed.all():
        found.append(none)
        fixed = {name: np.append(values, values[:1]) for name, values in fixed.items()}
    in_log = tuple(x for x in schema.features if header_key(x) not in map(header_key, fixed))
    if fixed:
        table.notes.append(f"Features from {table.name}: {listed(fixed)}.")
    table.warn(stacklevel=3)
    return replace(schema, arms=tuple(found), none=none, features=in_log), fixed, _notes(table)


def _table_of_arms(arms: Any, form: Format, header: str | None) -> tuple[Sheet, cells.Names]:
    # A Series has Arrow's interface too, but no columns.
    if not (isinstance(arms, str | os.PathLike) or hasattr(arms, "columns")):
        if not (names := checks.labels(arms, "`arms`")):
            raise InputError("`arms` is empty; list every arm, or leave it out")
        arms = pd.DataFrame({"arm": pd.Series(names, dtype=object)})
    table = load(arms, form, arm_headers(header), "arms")
    limits.within(len(table), limits.MAX_ARMS, f"arms in {table.name}", "leave out some")
    column = table.find(header, option="arm_column") if header else None
    if column is None and (column := table.role(None, USUAL["arm"], "arm_column")) is None:
        raise table.error(f"list the arms under the header 'arm'; {table.contents()}")
    found = cells.filled(table, column)
    if (again := pd.Index(found.codes).duplicated()).any():
        name = quoted(found.at(again.argmax()))
        raise table.error(f"the arm {name} is listed twice; keep one row", again.argmax())
    return table, found


def _unread(table: Sheet, data: LoggedChoices) -> pd.DataFrame:
    columns = [at for at in table.unused() if at not in table.packed]
    # As objects, since a header may hold half a surrogate pair, which pandas' strings cannot.
    headers = pd.Index([table.headers[at] for at in columns], dtype=object)
    return table.cells.iloc[data.rows, columns].set_axis(headers, axis=1)


def _notes(table: Sheet) -> list[str]:
    """What was recognised, doubted and ignored."""
    notes = list(dict.fromkeys(table.notes + table.doubts))
    ignored = [listed(table.headers[at] for at in table.unused())] if table.unused() else []
    unnamed = (table.cells[at] for at, header in enumerate(table.headers) if not header)
    if count := sum(not is_empty(column).all() for column in unnamed):
        ignored.append(counted(count, "unnamed column"))
    return [*notes, f"Ignored in {table.name}: {' and '.join(ignored)}."] if ignored else notes


def _kind_of_reward(table: Sheet, data: LoggedChoices, given: str | None) -> str:
    rewards = data.rewards[~np.isnan(data.rewards)]
    is_negated = data.schema.costs and (rewards == -1).any()
    if given == "bernoulli" and is_negated:
        given = "negated_bernoulli"
    _check_rewards(table, data, given)
    are_clicks = len(rewards) and np.isin(rewards, (0, -1 if is_negated else 1)).all()
    if given or not are_clicks or data.schema.has_averages:
        return given or "gaussian"
    what = "-1 and 0 are read as negated clicks" if is_negated else "0 and 1 are read as clicks"
    table.notes.append(f"Rewards of {what}; `reward='gaussian'` overrides.")
    return "negated_bernoulli" if is_negated else "bernoulli"


def _check_rewards(table: Sheet, data: LoggedChoices, family: str | None) -> None:
    missing = np.isnan(data.rewards[data.played])
    if missing.all():
        table.notes.append("No rewards were found (`reward_column`), so only choices are evidence.")
    elif missing.any():
        table.notes.append(
            f"No reward is recorded for {missing.sum():,} of the {len(missing):,} decisions; "
            "their choices still count."
        )
    if data.schema.has_averages and family not in (None, "gaussian"):
        raise InputError(f"averages are read as Gaussian, so leave out `reward='{family}'`")
    rewards = np.nan_to_num(data.rewards)
    if data.schema.columns["trials"] and family != "poisson":
        if family not in (None, "bernoulli", "negated_bernoulli"):
            raise InputError(
                f"totals do not show how rewards scatter, which `reward='{family}'` needs; with "
                "`trials_column` leave it out, or give `reward='poisson'`"
            )
        lowest = -1 if data.schema.costs and (rewards <= 0).all() else 0
        if (bad := (rewards < lowest) | (rewards > 1)).any():
            cause = "the total does not lie between 0 and its trials; if one trial can give several"
            raise table.error(f"{cause}, use `reward='poisson'`", data.rows[bad.argmax()])
    if family is not None and (bad := family_of(family).refuses(rewards)).any():
        cause = f"{family_of(family).requirement}, not {rewards[bad][0]:g}; use `reward='gaussian'`"
        raise table.error(cause, data.rows[bad.argmax()])
