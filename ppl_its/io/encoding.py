"""What a log settled about its columns, so that every later table is read in the same way."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ppl_its.errors import InputError
from ppl_its.io import amounts, cells, formats, journals, layouts, levels, pairs, sources
from ppl_its.io.coding import LEVEL_VARIANCE, Coding
from ppl_its.io.formats import Source
from ppl_its.io.grids import from_frame
from ppl_its.io.offers import Options, read_options
from ppl_its.io.schema import USUAL, Schema
from ppl_its.io.table import Format, Table, is_empty
from ppl_its.io.terms import term_from
from ppl_its.problem import Bandit, checks
from ppl_its.problem.names import as_name
from ppl_its.problem.sparse_features import SparseFeatures
from ppl_its.runtime.text import listed, quoted


class Encoded(NamedTuple):
    """N decisions that are yet to be made."""

    sparse: SparseFeatures | None  # None where the features are the bandit's actions
    available: np.ndarray | None  # (N, K); None where every arm is on offer
    index: pd.Index  # type: ignore[assignment]  # the rows' labels, or the decisions' if long
    headers: tuple[str, ...]  # of the columns that were read, less one that only groups the rows
    cells: np.ndarray  # (raw rows, headers)
    group: np.ndarray  # each raw row's decision

    @property
    def features(self) -> np.ndarray | None:
        """(N, K, d)."""
        return None if self.sparse is None else self.sparse.dense()


@dataclass(frozen=True, eq=False)
class Encoding:
    """From raw rows to features, and from a policy's decisions back to rows."""

    schema: Schema
    coding: Coding
    form: Format
    reward: str  # the name of the rewards' family

    @property
    def arms(self) -> tuple[str, ...]:
        return self.coding.arms

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that `encode` reads, as the log heads them."""
        return tuple(dict.fromkeys(self.schema.headers.values()))

    def encode(self, source: Source, *, single: bool = False) -> Encoded:
        """Rows laid out as the log was, without the outcome. They may be a `single` decision's."""
        if isinstance(source, str | os.PathLike):
            table = self.load(source, "rows")
        else:  # A row of missing values is still a decision.
            table = formats.from_memory(source, self.form, "rows")
        if not len(table):
            raise table.error("there are none")
        schema, index = self.schema, table.cells.index
        column = sources.locate(table, schema)
        used = sorted({at for key, at in column.items() if key != "decision"})
        headers, read = tuple(table.headers[at] for at in used), table.as_found(used)
        if schema.layout == "pairs":
            columns = schema.columns | {"expert": "", "available": ""}
            schema = pairs.as_options(table, replace(schema, columns=columns), None)
            column = sources.locate(table, schema)
        spare = {"decision", "available"} if single or schema.layout == "long" else set()
        needed = {} if self.schema.layout == "pairs" else schema.headers
        if absent := [x for key, x in needed.items() if key not in column and key not in spare]:
            raise table.error(
                f"there is no column {listed(absent)}, which the log had; {table.contents()}"
            )
        group = arm = np.arange(len(table))
        if schema.layout == "long":
            arm, _ = cells.names(table, column["arm"], schema.arms, schema.case)
            group, labels = self._groups(table, column)
            index = index if self.schema.layout == "pairs" else labels
        if single and len(index) > 1:
            what = "decisions" if self.schema.layout == "long" else "rows, each a decision"
            raise table.error(f"{len(index):,} {what}; give one")
        self.coding.check_size(len(index))
        offer = read_options(table, schema, column.get("available"), group, arm)
        if offer.available is not None and not (some := offer.available.any(1)).all():
            raise table.error("no arm is on offer", np.argmax(group == some.argmin()))
        table.warn(stacklevel=3)
        group = group if self.schema.layout == "long" else np.arange(len(read))
        sparse = self.coding.sparse(offer) if self.coding.is_contextual else None
        return Encoded(sparse, offer.available, index, headers, read, group)

    def candidates(self, rows: pd.DataFrame) -> list[str]:
        """The arms in `rows` that the log never showed, if their rows there describe them."""
        if self.schema.layout != "long" or not self.schema.features or self.coding.fixed:
            return []
        table = from_frame("the rows", rows, self.form)
        if (column := sources.locate(table, self.schema).get("arm")) is None:
            return []
        known = set(map(str.casefold, self.arms))
        return [x for x in cells.filled(table, column)[1] if x.casefold() not in known]

    def features(self, options: Options) -> np.ndarray | None:
        return self.coding.encode(options) if self.coding.is_contextual else None

    def load(self, source: Source, what: str = "log") -> Table:
        return formats.load(source, self.form, self.schema.expected(), what)

    def decisions(self, table: Table, *, by_experts: bool = True) -> layouts.Decisions:
        """A later table with outcomes. It needs no groups, propensities or counts."""
        columns = self.schema.columns | ({} if by_experts else {"expert": "", "group": ""})
        for role in ("group", "propensity", "count"):
            if (given := columns[role]) and table.find(given, option=f"{role}_column") is None:
                columns[role] = None
        return layouts.decisions(table, replace(self.schema, columns=columns))

    def with_arm(
        self, name: Any, features: Mapping[str, Any] | None = None
    ) -> tuple["Encoding", np.ndarray]:
        """With one more arm, and where the entries of the old θ are in the new one.

        `features` are the arm's values for the columns of the log's table of arms, if it had any.
        """
        name, old, given = as_name(name), self.coding, dict(features or {})
        if not name or name in self.arms:
            raise InputError(f"a new arm needs a name of its own, not {quoted(name)}")
        read = {term.name for term in old.features} & old.fixed.keys()
        if not read <= given.keys() <= old.fixed.keys():
            wanted = listed(old.fixed) or "none, since the log had no table of arms"
            raise InputError(f"a new arm's features are {wanted}, not {listed(given) or 'none'}")
        fixed = {}
        for key, values in old.fixed.items():
            value = given.get(key, values[0])
            if values.dtype == object:
                value = levels.level_of(as_name(value))
            elif key in given:
                value = checks.number(float(value) if isinstance(value, bool) else value, key)
            fixed[key] = np.append(values, np.array([value], values.dtype))
        coding = replace(old, arms=(*self.arms, name), fixed=fixed)
        coding.check_size(1)
        schema = replace(self.schema, arms=coding.arms)
        added = {k: x[0] for k, x in sources.wanted(schema).items() if k not in schema.headers}
        grown = replace(self, schema=replace(schema, headers=schema.headers | added), coding=coding)
        return grown, pd.Index(coding.names()).get_indexer(old.names())

    def bandit(self, like: Bandit) -> Bandit:
        """The default bandit `like` of an earlier encoding, with the arms added since then.

        Its old entries keep their prior, and the new ones are tied to them as those are together.
        """
        coding = self.coding
        kept = {key: getattr(like, key) for key in ("prior_scale", "noise_sd", "reward", "costs")}
        if coding.is_independent:
            mean = like.prior_mean if checks.is_prior(like.prior_mean) else like.prior_mean[0]
            return Bandit.independent(self.arms, prior_mean=mean, **kept)
        # A noisy arm's own variance may exceed that of the level, which two constants share.
        known = like.prior_cov[0, int(coding.constants and like.num_arms != 1)] < LEVEL_VARIANCE
        mean, cov = coding.prior(like.prior_mean[0], known=known)
        actions = None if coding.is_contextual else coding.actions()
        kept |= {"prior_mean": mean, "prior_cov": cov, "feature_names": coding.names()}
        return LogBandit(actions, names=self.arms, encoding=self, **kept)

    def journal(
        self,
        rows: pd.DataFrame | Sequence[pd.DataFrame] | None,
        decision_id: ArrayLike,
        arm: ArrayLike,
        propensity: ArrayLike,
        reward: ArrayLike,
        *,
        num_arms: ArrayLike | None = None,
    ) -> pd.DataFrame:
        """A policy's N decisions as a table that `read_log` takes.

        Args:
            rows: what each call of `encode` was given, in turn; None if nothing describes them.
            arm: (N,) names. A `reward` that has not come is NaN.
            num_arms: (N,) how many of the arms there were at each decision, if some came later.
        """
        ids = np.asarray(decision_id)
        names = np.array(list(map(as_name, np.ravel(arm))), object)
        frames = [] if rows is None else [rows] if isinstance(rows, pd.DataFrame) else list(rows)
        layout, header = self.schema.layout, journals.HEADERS
        if not frames:
            layout = "wide" if len(ids) else layout
            blank = [self._header(key) for key in self.schema.headers if key != "decision"]
            described = pd.DataFrame(index=range(len(ids)), columns=blank * (not len(ids)))
            group = np.arange(len(ids))
        else:
            described, group = self._described(frames)
        if group.max(initial=-1) + 1 != len(ids):
            raise InputError(f"the rows hold {group.max() + 1:,} decisions, not {len(ids):,}")
        if layout == "wide":
            counts = np.broadcast_to(len(self.arms) if num_arms is None else num_arms, len(ids))
            self._list_arms(described, counts)
        made: dict[str, Any] = {}
        played = np.ones(len(group), bool)
        if layout == "long":
            played = described[header["arm"]].to_numpy() == names[group]
            made[header["chosen"]] = played.astype(int)
            if (bare := np.bincount(group, played, len(ids)) == 0).any():  # It chose none of them.
                played |= bare[group]
        else:
            winner = self.schema.columns["chosen"] or pairs.WINNER[0]
            made[winner if layout == "pairs" else header["arm"]] = names
        outcome = "cost" if self.schema.costs else "reward"
        for role, values in (("propensity", propensity), (outcome, reward)):
            made[header[role]] = np.where(played, np.asarray(values, float)[group], np.nan)
        if clash := [x for x in (*made, header["decision"], journals.MARKER) if x in described]:
            raise InputError(f"a journal has a column {listed(clash)} of its own; rename the log's")
        described.insert(0, header["decision"], ids[group])
        return described.assign(**made, **{journals.MARKER: True})

    def to_data(self) -> dict[str, Any]:
        """Plain data that JSON can hold."""
        fixed = {
            name: [None if pd.isna(x) else x for x in values.tolist()]
            for name, values in self.coding.fixed.items()
        }
        data = asdict(self)
        return data | {"coding": data["coding"] | {"fixed": fixed}}

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> "Encoding":
        try:
            schema, coding = _with_tuples(data["schema"]), _with_tuples(data["coding"])
            coding["fixed"] = {
                name: np.array(x, object if isinstance(x[0], str) else float)
                for name, x in coding["fixed"].items()
            }
            coding |= {k: tuple(map(term_from, coding[k])) for k in ("features", "context")}
            # A log that stored neither was read with 0 as the first rank, and with 5% as 5.
            schema, form = {"zero_rank": "first"} | schema, {"percent": 1} | data["form"]
            schema["columns"] = dict.fromkeys(USUAL) | schema["columns"]
            return cls(Schema(**schema), Coding(**coding), Format(**form), data["reward"])
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise InputError(f"the stored encoding of the log is damaged: {error!r}") from None

    def _header(self, key: str) -> str:
        return key if key == "arm" else self.schema.headers.get(key, key)

    def _groups(self, table: Table, column: dict[str, int]) -> tuple[np.ndarray, pd.Index]:
        """With one row per option: each row's decision, and the decisions' labels."""
        if "decision" not in column:
            return np.zeros(len(table), np.int64), pd.RangeIndex(1)
        group, _ = cells.filled(table, column["decision"])
        given = self.schema.columns["expert"]
        expert = None if given == "" else table.find(given or USUAL["expert"][0])
        if expert is not None:  # Each may number their decisions from the start.
            group = cells.combined(group, cells.distinct(table, expert).codes)
        labels = table.take(column["decision"]).iloc[cells.first_rows(group)]
        return group, pd.Index(labels, name=table.headers[column["decision"]])

    def _described(self, frames: list[pd.DataFrame]) -> tuple[pd.DataFrame, np.ndarray]:
        """The columns that `encode` read, under the log's headers, and each row's decision."""
        long, parts, groups, count = self.schema.layout == "long", [], [], 0
        # Without the log beside it, its 1.250 would be read as 1.25.
        coded, commas = self.schema.categories, self.form.log_decimal == ","
        keys = (x for x in self.schema.headers if x.startswith(("context:", "feature:")))
        numbers = {key for key in keys if commas and key.split(":")[1] not in coded}
        for frame in frames:
            table = from_frame("the rows", frame, self.form)
            column = sources.locate(table, self.schema)
            group = self._groups(table, column)[0] if long else np.arange(len(table))
            part = {self._header(key): table.take(at).array for key, at in column.items()}
            for key in numbers & column.keys():
                part[self._header(key)] = amounts.optional(table, column[key])
            if long:
                part.pop(self._header("decision"), None)
                arm, _ = cells.names(table, column["arm"], self.arms, self.schema.case)
                part["arm"] = np.array(self.arms, object)[arm]
                part.setdefault(self._header("available"), True)
            parts.append(pd.DataFrame(part, index=range(len(table))))
            groups.append(count + group)
            count += group.max(initial=-1) + 1
        described = pd.concat(parts, ignore_index=True)
        unlisted = long and "available" not in self.schema.headers
        if unlisted and described["available"].eq(True).all():
            del described["available"]
        return described, np.concatenate(groups)

    def _list_arms(self, described: pd.DataFrame, counts: np.ndarray) -> None:
        """Say what was on offer where the rows did not, if that was not every arm."""
        header = self._header("available")
        if self.schema.available_by_arm:
            for name in self.columns:
                described[name] = described.get(name)
        elif "available" in self.schema.headers:
            return
        elif header in described or (counts < len(self.arms)).any():
            plain = not any("|" in arm for arm in self.arms)
            lists = {k: "|".join(self.arms[:k]) if plain else self.arms[:k] for k in set(counts)}
            given = described.get(header, pd.Series(None, described.index, object))
            every = pd.Series(counts).map(lists)
            described[header] = given.astype(object).mask(is_empty(given), every)


@dataclass(frozen=True, eq=False, repr=False)
class LogBandit(Bandit):
    """A log's bandit. It knows what its θ means, so that a fit can be applied to other rows."""

    encoding: Encoding | None = field(default=None, kw_only=True)

    def __init__(self, actions: Any, *, encoding: Encoding | None = None, **options: Any) -> None:
        super().__init__(actions, **options)
        vars(self).update(encoding=encoding)


def _with_tuples(data: Mapping[str, Any]) -> dict[str, Any]:
    return {key: tuple(x) if isinstance(x, list) else x for key, x in data.items()}
