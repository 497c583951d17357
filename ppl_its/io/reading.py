"""`read_log`: from the user's table and options to a `Log`."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ppl_its.errors import InputError
from ppl_its.io import amounts, cells, layouts
from ppl_its.io.coding import Coding
from ppl_its.io.formats import load
from ppl_its.io.grids import Format
from ppl_its.io.layouts import Decisions
from ppl_its.io.log import Log, Source
from ppl_its.io.schema import USUAL, Schema, arm_headers
from ppl_its.io.table import Table, header_key, is_empty
from ppl_its.io.text import counted, listed, quoted
from ppl_its.model.rewards import NAMES, family_of
from ppl_its.problem import checks, limits


def example_log() -> Path:
    """A small synthetic log: three simulated experts choose among five arms."""
    return Path(__file__).with_name("example_log.csv")


def read_log(
    source: Source,
    *,
    arms: Source | Iterable[Any] | None = None,
    arm_column: str | None = None,
    reward_column: str | None = None,
    expert_column: str | None = None,
    group_column: str | None = None,
    decision_column: str | None = None,
    chosen_column: str | None = None,
    available_column: str | None = None,
    features: str | Iterable[str] | None = None,
    context: str | Iterable[str] | None = None,
    constants: bool | None = None,
    layout: str | None = None,
    reward: str | None = None,
    missing_reward: str | None = None,
    case: str | None = None,
    decimal: str | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    sheet: str | int | None = None,
    header_row: int | None = None,
) -> Log:
    """Read a log from a DataFrame, or from a CSV, Excel, Parquet, Feather, Stata or JSON file.

    Whatever is left as None is recognised, or refused if it is in doubt. Names are always text.

    Args:
        arms: every arm, as names or as a table whose further columns are features.
        arm_column: the column of arms. Like the next six it is needed only where the header is
            not a usual one, and "" says that there is no such column.
        reward_column: the outcomes; an empty or NA cell was not recorded.
        expert_column: who decided.
        group_column: each expert's group, whose members may share a mistake; empty for none.
        decision_column: with one row per option, the decision that the row belongs to.
        chosen_column: with one row per option, a flag on the chosen row, or the chosen arm's name.
        available_column: a flag for each option; or for each decision a list such as a|b|c,
            or flags in a column for each arm, such as available_a.
        features: columns that describe an option, as a list or separated by commas.
        context: columns that describe a decision. Each gets a coefficient for each arm.
        constants: whether each arm has a constant beside the features. By default it has, unless
            all features come from `arms`.
        layout: "wide" for one row per decision, or "long" for one row per option.
        reward: "gaussian", "bernoulli", "student_t", "poisson", "negative_binomial" or "revenue".
            By default, rewards that are all 0 or 1 are clicks, and others Gaussian.
        missing_reward: "zero" if an empty or NA reward means 0, or "unrecorded", the default.
        case: "merge" or "keep" names that differ only in case.
        decimal: "." or ",".
        delimiter: one character, or "tab".
        encoding: the text's encoding, by its Python name.
        sheet: a workbook's sheet, by name or counting from 1.
        header_row: the header's row, counting from 1.
    """
    _one_of(layout, "--layout", "wide", "long")
    _one_of(reward, "--reward", *NAMES)
    _one_of(missing_reward, "--missing-reward", "zero", "unrecorded")
    _one_of(case, "--case", "merge", "keep")
    _one_of(decimal, "--decimal", ".", ",")
    delimiter = "\t" if delimiter in ("tab", "\\t") else delimiter
    if delimiter is not None and (len(str(delimiter)) != 1 or delimiter in '"\r\n'):
        raise InputError(f"--delimiter must be one character or 'tab', not {quoted(delimiter)}")
    if header_row is not None:
        header_row = min(checks.integer(header_row, "--header-row"), limits.MAX_ROWS)
    wanted, context = _columns(features, "--features"), _columns(context, "--context")
    shared = Format(decimal=decimal, encoding=encoding)

    names, fixed, notes = None, dict[str, np.ndarray](), list[str]()
    if arms is not None:
        names, fixed, notes = _read_arms(
            arms, shared, arm_column, None if features is None else wanted
        )
    in_arms = set(map(header_key, fixed))
    in_log = tuple(name for name in wanted if header_key(name) not in in_arms)
    columns = (arm_column, reward_column, expert_column, group_column, decision_column)
    roles = dict(zip(USUAL, (*columns, chosen_column, available_column), strict=True))
    schema = Schema(roles, in_log, context, names, layout, case, missing_reward)
    form = replace(shared, delimiter=delimiter, sheet=sheet, header_row=header_row)
    table = load(source, form, schema.expected())
    data = layouts.decisions(table, schema)

    notes += table.notes + table.doubts
    rewarded = reward is not None or not np.isnan(data.rewards).all()
    reward = _kind_of_reward(table, data, reward, notes)
    notes += _ignored(table)
    if arms is None:
        lists = data.options.available is not None and not data.schema.available_by_arm
        verb = "was offered" if lists or data.schema.layout == "long" else "chose"
        notes.append(f"Arms that nobody {verb} are unknown to the fit; list every arm with --arms.")
    coding = Coding.of(
        data.schema.arms or (),
        fixed,
        data.options,
        constants=constants,
        rewarded=rewarded,
        notes=notes,
    )
    return Log(reward, list(dict.fromkeys(notes)), data, coding, shared)


def _one_of(value: Any, flag: str, *allowed: str) -> None:
    if value is not None and value not in allowed:
        raise InputError(f"{flag} must be {' or '.join(map(repr, allowed))}, not {quoted(value)}")


def _columns(names: str | Iterable[str] | None, flag: str) -> tuple[str, ...]:
    if names is None:
        return ()
    parts = names.split(",") if isinstance(names, str) else checks.labels(names, flag)
    result = tuple(filter(None, (str(part).strip() for part in parts)))
    return checks.labels(result, flag)


def _read_arms(
    arms: Any, form: Format, arm_column: str | None, wanted: tuple[str, ...] | None
) -> tuple[tuple[str, ...], dict[str, np.ndarray], list[str]]:
    if not isinstance(arms, str | os.PathLike | pd.DataFrame):
        if not (names := checks.labels(arms, "arms")):
            raise InputError("arms is empty; list every arm, or leave it out")
        arms = pd.DataFrame({"arm": pd.Series(names, dtype=object)})
    table = load(arms, form, arm_headers(arm_column), "arms")
    limits.within(len(table), limits.MAX_ARMS, f"arms in {table.name}", "leave out some")
    column = table.find(arm_column, flag="--arm-column") if arm_column else None
    column = table.role(None, USUAL["arm"], "--arm-column") if column is None else column
    if column is None:
        raise table.error(f"list the arms under the header 'arm'; {table.contents()}")
    codes, found = cells.filled(table, column)
    if (again := pd.Index(codes).duplicated()).any():
        name = quoted(found[codes[again.argmax()]])
        raise table.error(f"the arm {name} is listed twice; keep one row", again.argmax())
    columns = table.unused()
    if wanted is not None:
        keys = set(map(header_key, wanted))
        columns = [at for at in columns if header_key(table.headers[at]) in keys]
    headers = [table.headers[at] for at in columns]
    for header in headers:
        table.find(header, flag="--features")  # Refuses one that is there twice.
    fix = ", or name the columns that are features with --features ('' for none)"
    fixed = {
        h: amounts.floats(table, at, True, fix) for h, at in zip(headers, columns, strict=True)
    }
    notes = [f"Features from {table.name}: {listed(fixed)}."] * bool(fixed)
    table.warn(stacklevel=3)
    return tuple(found), fixed, [*table.notes, *table.doubts, *notes, *_ignored(table)]


def _ignored(table: Table) -> list[str]:
    names = [listed([table.headers[at] for at in table.unused()])]
    unnamed = [at for at, header in enumerate(table.headers) if not header]
    if count := sum(not is_empty(table.cells.iloc[:, at]).all() for at in unnamed):
        names.append(counted(count, "unnamed column"))
    ignored = " and ".join(filter(None, names))
    return [f"Ignored in {table.name}: {ignored}."] if ignored else []


def _kind_of_reward(table: Table, data: Decisions, given: str | None, notes: list[str]) -> str:
    missing = np.isnan(data.rewards)
    other = ~missing & (data.rewards != 0) & (data.rewards != 1)
    if missing.all():
        notes.append("No rewards were found (--reward-column), so only the choices are evidence.")
    elif missing.any():
        notes.append(
            f"No reward is recorded for {missing.sum():,} of the {len(missing):,} decisions; "
            "their choices still count."
        )
    if given is not None and (bad := family_of(given).refuses(np.nan_to_num(data.rewards))).any():
        raise table.error(
            f"{family_of(given).requirement}, not {data.rewards[bad.argmax()]:g}; "
            "use --reward gaussian",
            data.rows[bad.argmax()],
        )
    if given is None and not missing.all() and not other.any():
        notes.append("The rewards are all 0 or 1, so they are clicks; --reward gaussian overrides.")
        return "bernoulli"
    return given or "gaussian"
