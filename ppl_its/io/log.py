"""`read_log`, and the `Log` that it returns."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from ppl_its.errors import InputError
from ppl_its.io import cells, layouts
from ppl_its.io.coding import Coding
from ppl_its.io.defaults import default_model
from ppl_its.io.formats import Format, load
from ppl_its.io.layouts import Decisions
from ppl_its.io.offers import Options
from ppl_its.io.schema import USUAL, Schema, arm_headers
from ppl_its.io.table import Table, header_key
from ppl_its.io.text import counted, listed, quoted
from ppl_its.problem import Bandit, Demonstrations, Expert, History, checks, limits

Source: TypeAlias = str | os.PathLike[str] | pd.DataFrame


@dataclass(frozen=True, eq=False, repr=False)
class Log:
    """A table of decisions, read and checked. `read_log` makes one."""

    reward: str  # "gaussian" or "bernoulli"
    notes: list[str]  # what was recognised or skipped, in sentences
    _decisions: Decisions
    _coding: Coding
    _format: Format

    @property
    def arms(self) -> tuple[str, ...]:
        return self._coding.arms

    @property
    def experts(self) -> tuple[str, ...]:
        return self._decisions.experts

    def __len__(self) -> int:
        return len(self._decisions.chosen)

    def __repr__(self) -> str:
        sizes = (len(self), "decision"), (len(self.arms), "arm"), (len(self.experts), "expert")
        return f"Log({', '.join(counted(*size) for size in sizes)})"

    def demos(self, expert: Expert | Mapping[str, Expert] | None = None) -> list[Demonstrations]:
        """One `Demonstrations` for each expert.

        `expert` is the competence of them all, or of some by name. By default it is inferred.
        """
        given = expert if isinstance(expert, Mapping) else dict.fromkeys(self.experts, expert)
        if unknown := [name for name in given if name not in self.experts]:
            raise InputError(f"no expert {listed(unknown)}; the experts are {listed(self.experts)}")
        data, names = self._decisions, np.array(self.arms, dtype=object)
        order = np.argsort(data.expert, kind="stable")
        parts = np.split(order, np.cumsum(np.bincount(data.expert))[:-1])
        return [
            Demonstrations(
                names[data.chosen[rows]],
                data.rewards[rows],
                expert=given.get(name) or Expert(),
                name=name,
                available=None if data.options.available is None else data.options.available[rows],
                features=self._features(data.options, rows),
            )
            for name, rows in zip(self.experts, parts, strict=True)
        ]

    def history(self, source: Source | None = None) -> History:
        """This log, or another table with its columns and arms, as the learner's own pulls."""
        data = self._decisions
        if source is not None:
            schema = replace(data.schema, columns=data.schema.columns | {"expert": ""})
            data = layouts.decisions(load(source, self._format, schema.expected()), schema)
        rows = np.arange(len(data.chosen))
        features = self._features(data.options, rows)
        return History(
            np.array(self.arms, dtype=object)[data.chosen],
            data.rewards,
            features=None if features is None else features[rows, data.chosen],
        )

    def options(self, source: Source | Mapping[str, Any]) -> dict[str, Any]:
        """A new decision, laid out as in the log, as the `features` and `available` of an agent.

        They have the shapes (K, d) and (K,), and each is None where the bandit needs none.
        """
        if isinstance(source, Mapping | pd.Series):
            wide = self._decisions.schema.layout == "wide"
            try:
                source = pd.DataFrame([dict(source)] if wide else dict(source))
            except ValueError:
                raise InputError("the options need a list of one length for each column") from None
        schema = self._decisions.schema
        offer = layouts.one_decision(
            load(source, self._format, schema.expected(), "options"), schema
        )
        features = self._features(offer, np.arange(1))
        return {
            "features": None if features is None else features[0],
            "available": None if offer.available is None else offer.available[0],
        }

    def bandit(
        self,
        *,
        noise_sd: float | None = None,
        prior_mean: float | None = None,
        prior_sd: float | None = None,
        beta: float | None = None,
    ) -> Bandit:
        """The default model: what is not given is inferred, under priors in the log's own units.

        `prior_mean` and `prior_sd` describe the arms' values, with or without features. A known
        `beta` matters only in a log without rewards, where it gives those values a scale to infer.
        """
        coding, data = self._coding, self._decisions
        model, _ = default_model(
            coding, data.rewards, self.reward, noise_sd, prior_mean, prior_sd, beta
        )
        if coding.is_independent:
            return Bandit.independent(self.arms, **model)
        if coding.is_contextual:
            return Bandit.contextual(coding.dim, names=self.arms, **model)
        return Bandit(coding.encode(data.options, np.arange(1))[0], names=self.arms, **model)

    def assumptions(
        self,
        *,
        noise_sd: float | None = None,
        prior_mean: float | None = None,
        prior_sd: float | None = None,
        beta: float | None = None,
    ) -> list[str]:
        """What `bandit` assumes with the same arguments, in sentences."""
        rewards = self._decisions.rewards
        return default_model(
            self._coding, rewards, self.reward, noise_sd, prior_mean, prior_sd, beta
        )[1]

    def _features(self, options: Options, rows: np.ndarray) -> np.ndarray | None:
        return self._coding.encode(options, rows) if self._coding.is_contextual else None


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
    decision_column: str | None = None,
    chosen_column: str | None = None,
    available_column: str | None = None,
    features: str | Iterable[str] | None = None,
    context: str | Iterable[str] | None = None,
    constants: bool | None = None,
    layout: str | None = None,
    reward: str | None = None,
    case: str | None = None,
    decimal: str | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    sheet: str | int | None = None,
    header_row: int | None = None,
) -> Log:
    """Read a log from a DataFrame, or from a CSV, TSV, Excel, Parquet or JSON Lines file.

    Whatever is left as None is recognised, or refused if it is in doubt. Names are always text.

    Args:
        arms: every arm, as names or as a table whose further columns are features.
        arm_column: the column of arms. Like the next five it is needed only where the header is
            not a usual one, and "" says that there is no such column.
        reward_column: the outcomes; an empty or NA cell was not recorded.
        expert_column: who decided.
        decision_column: with one row per option, the decision that the row belongs to.
        chosen_column: with one row per option, a flag on the chosen row, or the chosen arm's name.
        available_column: a flag for each option; or for each decision a list such as a|b|c,
            or flags in a column for each arm, such as available_a.
        features: columns that describe an option, as a list or separated by commas.
        context: columns that describe a decision. Each gets a coefficient for each arm.
        constants: whether each arm has a constant beside the features. By default it has, unless
            all features come from `arms`.
        layout: "wide" for one row per decision, or "long" for one row per option.
        reward: "gaussian" or "bernoulli". By default, rewards that are all 0 or 1 are clicks.
        case: "merge" or "keep" names that differ only in case.
        decimal: "." or ",".
        delimiter: one character, or "tab".
        encoding: the text's encoding, by its Python name.
        sheet: a workbook's sheet, by name or counting from 1.
        header_row: the header's row, counting from 1.
    """
    _one_of(layout, "--layout", "wide", "long")
    _one_of(reward, "--reward", "gaussian", "bernoulli")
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
    columns = (arm_column, reward_column, expert_column, decision_column, chosen_column)
    roles = dict(zip(USUAL, (*columns, available_column), strict=True))
    schema = Schema(roles, in_log, context, names, layout, case)
    form = replace(shared, delimiter=delimiter, sheet=sheet, header_row=header_row)
    table = load(source, form, schema.expected())
    data = layouts.decisions(table, schema)

    notes += table.notes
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
    fixed = {h: cells.floats(table, at, True, fix) for h, at in zip(headers, columns, strict=True)}
    notes = [f"Features from {table.name}: {listed(fixed)}."] * bool(fixed)
    return tuple(found), fixed, [*table.notes, *notes, *_ignored(table)]


def _ignored(table: Table) -> list[str]:
    names = [listed([table.headers[at] for at in table.unused()])]
    unnamed = [at for at, header in enumerate(table.headers) if not header]
    if count := sum(table.cells.iloc[:, at].dropna().astype(str).ne("").any() for at in unnamed):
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
    if given == "bernoulli" and other.any():
        raise table.error(
            f"a click must be 0 or 1, not {data.rewards[other.argmax()]:g}; use --reward gaussian",
            data.rows[other.argmax()],
        )
    if given is None and not missing.all() and not other.any():
        notes.append("The rewards are all 0 or 1, so they are clicks; --reward gaussian overrides.")
        return "bernoulli"
    return given or "gaussian"
