"""What a log settled about its columns, so that every later table is read in the same way."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int, Shaped
from numpy.typing import ArrayLike

from ppl_its.errors import InputError
from ppl_its.io import amounts, cells, formats, journals, layouts, levels, offers, pairs
from ppl_its.io.bends import Bends
from ppl_its.io.coding import LEVEL_VARIANCE, Category, Coding, Number, Term
from ppl_its.io.curves import Curve
from ppl_its.io.formats import Source
from ppl_its.io.schema import USUAL, Schema
from ppl_its.io.table import Codes, Format, Sheet, from_frame, is_empty
from ppl_its.problem import Bandit, checks, limits
from ppl_its.problem.names import as_name
from ppl_its.problem.sparse_features import SparseFeatures
from ppl_its.runtime.text import listed, quoted


class Encoded(NamedTuple):
    """N decisions that are yet to be made."""

    sparse: SparseFeatures | None  # None where the features are the bandit's actions
    available: Bool[np.ndarray, "N K"] | None  # None where every arm is on offer
    index: pd.Index  # type: ignore[assignment]  # the rows' labels, or the decisions' if long
    headers: tuple[str, ...]  # of the columns that were read, less one that only groups the rows
    cells: Shaped[np.ndarray, "rows headers"]
    group: Codes  # each raw row's decision

    @property
    def features(self) -> Float[np.ndarray, "N K d"] | None:
        return None if self.sparse is None else self.sparse.dense()


@dataclass(frozen=True, eq=False)
class Encoding:
    """From raw rows to features, and from a policy's decisions back to rows."""

    schema: Schema
    coding: Coding
    form: Format
    reward: str  # the name of the rewards' family
    bends: Bends = field(default_factory=Bends)  # A log has none, and its bandit may have some.

    @property
    def arms(self) -> tuple[str, ...]:
        return self.coding.arms

    @property
    def has_keywords(self) -> bool:
        """Whether reading the log took more than the defaults of `read_log`."""
        schema, form = self.schema, self.form
        of_rows = (schema.case, schema.missing_reward, schema.zero_rank, schema.repeats)
        of_file = (form.decimal, form.delimiter, form.encoding, form.sheet, form.header_row)
        optional = (*schema.columns.values(), *of_rows, *of_file)
        others = (schema.tasks, schema.missing, schema.sides, schema.best_worst, schema.has_pay)
        return any(x is not None for x in optional) or any(others)

    @cached_property
    def dim(self) -> int:
        return self.coding.dim + self.bends.dim(self.coding)

    def names(self) -> list[str]:
        """Of θ's entries."""
        return self.coding.names() + [name for name, _ in self.bends.entries(self.coding)]

    def prior(
        self, centre: float, variances: np.ndarray | float, periods: float, *, known: bool
    ) -> dict[str, Any]:
        """`Bandit`'s keywords for θ, from the arguments of `Coding.prior`."""
        from scipy.linalg import block_diag  # SciPy is slow to import.

        coding = self.coding
        mean, cov = coding.prior(centre, variances, periods, known=known)
        blocks = [block for _, block in self.bends.entries(coding)]
        return {
            "prior_mean": np.pad(mean, (0, len(blocks))),
            "prior_cov": block_diag(cov, *self.bends.covariances(coding)),
            "feature_names": self.names(),
            "blocks": [None] * coding.dim + blocks if blocks else None,
        }

    def expanded(
        self, features: np.ndarray, arms: Int[np.ndarray, " n"] | None = None
    ) -> np.ndarray:
        """See `Bandit.expanded`. Features of any other shape than the lines' pass as they are."""
        rows = np.arange(len(self.arms)) if arms is None else arms
        if not self.bends or features.shape[-2:] != (len(rows), self.coding.dim):
            return features
        cells = features.size // self.coding.dim * self.dim
        limits.within(
            cells, limits.MAX_CELLS, "feature values", "use fewer rows, or `curves=False`"
        )
        return self.bends.dense(self.coding, features, rows)

    def actions(self) -> Float[np.ndarray, "K d"] | None:
        """The arms' features, where they are the same at every decision."""
        lines = self.coding.actions()
        return None if lines is None else self.expanded(lines)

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
        schema = self.schema
        index = table.cells.index
        table.roles = offers.locate(table, schema)
        used = sorted({at for key, at in table.roles.items() if key != "decision"})
        headers = tuple(table.headers[at] for at in used)
        read = table.as_found(used)
        if schema.layout == "pairs":
            columns = schema.columns | {"expert": "", "available": ""}
            schema = pairs.as_options(table, replace(schema, columns=columns), None)
            table.roles = offers.locate(table, schema)
        else:
            spare = {"decision", "available"} if single or schema.layout == "long" else ()
            if absent := [x for k, x in schema.headers.items() if k not in {*table.roles, *spare}]:
                cause = f"there is no column {listed(absent)}, which the log had"
                raise table.error(f"{cause}; {table.contents()}")
        group = arm = np.arange(len(table))
        if schema.layout == "long":
            arm = cells.names(table, table.roles["arm"], schema.arms, schema.case).codes
            group, labels = self._groups(table)
            index = index if self.schema.layout == "pairs" else labels
        if single and len(index) > 1:
            what = "decisions" if self.schema.layout == "long" else "rows, each a decision"
            raise table.error(f"{len(index):,} {what}; give one")
        self.coding.check_size(len(index))
        offer = offers.read_options(table, schema, group, arm)
        if offer.available is not None and not (some := offer.available.any(1)).all():
            raise table.error("no arm is on offer", np.argmax(group == some.argmin()))
        table.warn(stacklevel=3)
        group = group if self.schema.layout == "long" else np.arange(len(read))
        sparse = self.coding.sparse(offer) if self.coding.is_contextual else None
        if sparse is not None and self.bends:
            sparse = self.bends.sparse(self.coding, sparse)
        return Encoded(sparse, offer.available, index, headers, read, group)

    def candidates(self, rows: pd.DataFrame) -> list[str]:
        """The arms in `rows` that the log never showed, if their rows there describe them."""
        if self.schema.layout != "long" or not self.schema.features or self.coding.fixed:
            return []
        table = from_frame("the rows", rows, self.form)
        if (column := offers.locate(table, self.schema).get("arm")) is None:
            return []
        known = set(map(str.casefold, self.arms))
        return [x for x in cells.filled(table, column)[1] if x.casefold() not in known]

    def features(self, options: offers.Options) -> Float[np.ndarray, "N K d"] | None:
        """None where they are the bandit's actions."""
        has_periods = self.coding.periods and options.periods is not None
        if not (self.coding.is_contextual or has_periods):
            return None
        return self.expanded(self.coding.encode(options))

    def load(self, source: Source, what: str = "log") -> Sheet:
        return formats.load(source, self.form, self.schema.expected(), what)

    def decisions(self, table: Sheet, *, by_experts: bool = True) -> layouts.LoggedChoices:
        """A later table with outcomes. It need not have the columns that only add detail."""
        of_people = {} if by_experts else dict.fromkeys(("expert", "group", "order"), "")
        columns = self.schema.columns | of_people | {"answer": ""}
        for role in ("group", "propensity", "count", "period", "order"):
            if (given := columns[role]) and table.find(given, option=f"{role}_column") is None:
                columns |= dict.fromkeys((role, "sd", "sem") if role == "count" else (role,))
        return layouts.decisions(table, replace(self.schema, columns=columns))

    def with_arm(
        self, name: object, features: Mapping[str, object] | None = None
    ) -> tuple["Encoding", Int[np.ndarray, " d"]]:
        """With one more arm, and where the entries of the old θ are in the new one.

        `features` are the arm's values for the columns of the log's table of arms, if it had any.
        """
        name = as_name(name)
        if not name or name in self.arms:
            raise InputError(f"a new arm needs a name of its own, not {quoted(name)}")
        old = self.coding
        given = dict(features or {})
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
        added = {k: x[0] for k, x in offers.wanted(schema).items() if k not in schema.headers}
        grown = replace(self, schema=replace(schema, headers=schema.headers | added), coding=coding)
        grown = replace(grown, bends=self.bends.with_arm())
        return grown, pd.Index(grown.names()).get_indexer(self.names())

    def bandit(self, like: Bandit) -> Bandit:
        """The default bandit `like` of an earlier encoding, with the arms added since then.

        Its old entries keep their prior, and the new ones are tied to them as those are together.
        """
        coding = self.coding
        kept: dict[str, Any] = {"prior_scale": like.prior_scale, "noise_sd": like.noise_sd}
        kept |= {"reward": like.reward, "costs": like.costs}
        if coding.is_independent:
            mean = like.prior_mean if checks.is_prior(like.prior_mean) else like.prior_mean[0]
            return LogBandit.independent(self.arms, prior_mean=mean, **kept)
        # A noisy arm's own variance may exceed that of the level, which two constants share.
        known = like.prior_cov[0, int(coding.constants and like.num_arms != 1)] < LEVEL_VARIANCE
        drift = 0.0
        if coding.periods:  # Their entries of θ are the last of the lines.
            last = like.num_plain - 1
            drift = like.prior_cov[last, last] / coding.periods.covariance()[-1, -1]
        kept |= self.prior(like.prior_mean[0], 1.0, drift, known=known)
        if like.blocks is None:
            kept["blocks"] = None
        return LogBandit(self.actions(), names=self.arms, encoding=self, **kept)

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
        frames = [rows] if isinstance(rows, pd.DataFrame) else list(rows or ())
        described, group = self._described(frames, len(ids))
        layout = "wide" if len(ids) and not frames else self.schema.layout
        header = journals.HEADERS
        played = np.ones(len(group), bool)
        if layout == "long":
            played = described[header["arm"]].to_numpy() == names[group]
            made = {header["chosen"]: played.astype(int)}
            played |= (np.bincount(group, played, len(ids)) == 0)[group]  # It chose none of them.
        elif layout == "pairs":
            made = {self.schema.columns["chosen"] or pairs.WINNER[0]: names}
        else:
            made = {header["arm"]: names}
            counts = len(self.arms) if num_arms is None else num_arms
            self._list_arms(described, np.broadcast_to(counts, len(ids)))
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
            coding = _with_tuples(data["coding"])
            coding["fixed"] = {
                name: np.array(x, object if isinstance(x[0], str) else float)
                for name, x in coding["fixed"].items()
            }
            coding |= {k: tuple(map(_term, coding[k])) for k in ("features", "context")}
            coding["periods"] = coding.get("periods") and _term(coding["periods"])
            # A log that stored neither was read with 0 as the first rank, and with 5% as 5.
            schema: dict[str, Any] = {"zero_rank": "first"} | _with_tuples(data["schema"])
            form = {"percent": 1} | data["form"]
            # One that stored no column of order was read as having no order.
            schema["columns"] = dict.fromkeys(USUAL) | {"order": ""} | schema["columns"]
            bends = _bends(data["bends"]) if "bends" in data else Bends()
            return cls(Schema(**schema), Coding(**coding), Format(**form), data["reward"], bends)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise InputError(f"the stored encoding of the log is damaged: {error!r}") from None

    def _header(self, key: str) -> str:
        return key if key == "arm" else self.schema.headers.get(key, key)

    def _groups(self, table: Sheet) -> tuple[Codes, pd.Index]:
        """With one row per option: each row's decision, and the decisions' labels."""
        if (column := table.roles.get("decision")) is None:
            return np.zeros(len(table), np.int64), pd.RangeIndex(1)
        group = cells.filled(table, column).codes
        given = self.schema.columns["expert"]
        if given != "" and (expert := table.find(given or "expert")) is not None:
            group = cells.combined(group, cells.distinct(table, expert).codes)  # Each counts anew.
        labels = table.take(column).iloc[cells.first_rows(group)]
        return group, pd.Index(labels, name=table.headers[column])

    def _described(self, frames: list[pd.DataFrame], size: int) -> tuple[pd.DataFrame, Codes]:
        """The columns that `encode` read, under the log's headers, and each row's decision."""
        schema = self.schema
        if not frames:
            blank = [self._header(key) for key in schema.headers if key != "decision" and not size]
            return pd.DataFrame(index=range(size), columns=blank), np.arange(size)
        parts, groups = [], []
        count = 0
        for frame in frames:
            table = from_frame("the rows", frame, self.form)
            table.roles = offers.locate(table, schema)
            part = {self._header(key): self._cells(table, key) for key in table.roles}
            group = np.arange(len(table))
            if schema.layout == "long":
                group = self._groups(table)[0]
                part.pop(self._header("decision"), None)
                part.setdefault(self._header("available"), True)
            parts.append(pd.DataFrame(part, index=range(len(table))))
            groups.append(count + group)
            count += group.max(initial=-1) + 1
        if count != size:
            raise InputError(f"the rows hold {count:,} decisions, not {size:,}")
        described = pd.concat(parts, ignore_index=True)
        unlisted = schema.layout == "long" and "available" not in schema.headers
        if unlisted and described["available"].eq(True).all():
            del described["available"]
        return described, np.concatenate(groups)

    def _cells(self, table: Sheet, key: str) -> object:
        """For a journal, which must mean the same without the log beside it."""
        if key == "arm":
            return cells.names(table, table.roles[key], self.arms, self.schema.case).each()
        role, *name = key.split(":")
        is_number = role in ("context", "feature") and not self.schema.is_category(name[0])
        if is_number and self.form.log_decimal == ",":
            return amounts.optional(table, table.roles[key])  # Or 1.250 would be read as 1.25.
        return table.take(table.roles[key]).array

    def _list_arms(self, described: pd.DataFrame, counts: Int[np.ndarray, " N"]) -> None:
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


# `Bandit`'s further keywords that fix what θ's entries are.
_BY_ENTRY = ("prior_mean", "feature_names", "blocks", "value", "encoding")


@dataclass(frozen=True, eq=False, repr=False, init=False)
class LogBandit(Bandit):
    """A log's bandit. It knows what its θ means, so that a fit can be applied to other rows.

    Attributes:
        guessed: the keywords that neither the user nor the rewards settled. An agent learns those.
        levelled: the same with an intercept, which an agent needs, if θ has no entry for a level.
    """

    encoding: Encoding | None = field(default=None, kw_only=True)
    guessed: frozenset[str] = field(default=frozenset(), kw_only=True)
    levelled: Bandit | None = field(default=None, kw_only=True)

    def __init__(
        self,
        actions: Any,
        *,
        encoding: Encoding | None = None,
        guessed: frozenset[str] = frozenset(),
        levelled: Bandit | None = None,
        **options: Any,
    ) -> None:
        super().__init__(actions, **options)
        vars(self).update(encoding=encoding, guessed=guessed, levelled=levelled)

    def replace(self, **changes: Any) -> Bandit:
        """Whoever gives the noise has settled it. Whatever is changed is no longer guessed."""
        if "noise_sd" in changes and not checks.is_prior(changes["noise_sd"]):
            changes = {"noise_spread": 0.0, "task_spread": 0.0} | changes
        if "noise_ratios" in changes:
            changes = {"noise_spread": 0.0} | changes
        is_kept = changes.keys().isdisjoint({"actions", "prior", "prior_cov", "reward"})
        guessed = self.guessed - changes.keys() if is_kept else frozenset()
        levelled = None
        if self.levelled is not None and is_kept and changes.keys().isdisjoint(_BY_ENTRY):
            levelled = self.levelled.replace(**changes)
        return super().replace(**{"guessed": guessed, "levelled": levelled} | changes)

    @property
    def num_plain(self) -> int:
        encoding = self._bending
        return self.dim if encoding is None else encoding.coding.dim

    def expanded(
        self, features: np.ndarray, arms: Int[np.ndarray, " n"] | None = None
    ) -> np.ndarray:
        return features if self._bending is None else self._bending.expanded(features, arms)

    @property
    def _bending(self) -> Encoding | None:
        """Its encoding, if that has bends and still describes its θ."""
        encoding = self.encoding
        return encoding if encoding and encoding.bends and encoding.dim == self.dim else None


def _bends(data: Mapping[str, Any]) -> Bends:
    curves = tuple(
        Curve(x["column"], tuple(x["knots"]), tuple(map(tuple, x["terms"]))) for x in data["curves"]
    )
    return Bends(curves, tuple(map(tuple, data["pairs"])), tuple(data["remainders"]))


def _term(data: Mapping[str, Any]) -> Term:
    if "levels" in data:
        return Category(**_with_tuples(data))
    return Number(data["name"], *(float(data[k]) for k in ("mean", "variance", "gaps")))


def _with_tuples(data: Mapping[str, object]) -> dict[str, Any]:
    return {key: tuple(x) if isinstance(x, list) else x for key, x in data.items()}
