"""How the columns of a log become the entries of θ, the same way for every decision.

A term is one column as centred numbers. Its prior lets the column add a variance of 1 to an
option's value, whatever its units.
"""

import warnings
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int, Shaped

from ppl_its.errors import InferenceWarning, InputError
from ppl_its.io import cells, levels
from ppl_its.io.layouts import LoggedChoices
from ppl_its.io.offers import Options
from ppl_its.problem import limits
from ppl_its.problem.logs import written_out
from ppl_its.problem.names import as_name, natural
from ppl_its.problem.sparse_features import SparseFeatures
from ppl_its.runtime.text import counted, listed, quoted

# The variance of the level that all arms share, in units of the prior's scale squared.
LEVEL_VARIANCE = 25.0
# The variance of what a context does to all arms alike, over that of what it does to one alone.
# Wider is not safer: the rewards measure these effects well, so they would pull the prior's scale
# down, and with it the differences between the arms.
SHARED_VARIANCE = 1.0


@dataclass(frozen=True)
class Number:
    """A missing value counts as the mean. If the log has `gaps`, it has a coefficient too."""

    name: str
    mean: float
    variance: float
    gaps: float  # the share of the log in which it is missing

    @classmethod
    def of(cls, name: str, values: Float[np.ndarray, " n"], notes: list[str]) -> "Number | None":
        known = values[~np.isnan(values)]
        if not len(known):
            return None
        if gaps := len(values) - len(known):
            notes.append(
                f"{quoted(name)} is missing in {counted(gaps, 'decision')}; there its mean stands "
                "in, and being missing has coefficients of its own."
            )
        # Below this, a difference is rounding error, which scaling would blow up.
        varies = known.std() > max(1e-13 * np.abs(known).max(), 1e-100)
        variance = float(known.var()) if varies else float(known[0]) ** 2 or 1.0
        term = cls(name, float(known.mean()), variance, gaps / len(values))
        return term if varies or gaps else None

    def labels(self) -> list[str]:
        return [self.name, f"{self.name}={levels.MISSING}"] if self.gaps else [self.name]

    def covariance(self) -> Float[np.ndarray, "labels labels"]:
        return np.diag([1 / self.variance, 1.0] if self.gaps else [1 / self.variance])

    @property
    def contrasts(self) -> Float[np.ndarray, "labels 1"]:
        """From its features to independent numbers whose variances add up to 1."""
        return np.eye(len(self.labels()), 1) / np.sqrt(self.variance)

    def encode(self, values: Shaped[np.ndarray, " n"]) -> Float[np.ndarray, "n labels"]:
        if values.dtype == object:
            raise InputError(f"{quoted(self.name)} holds text here, but numbers in the first log")
        missing = np.isnan(values)
        centred = np.where(missing, 0.0, values - self.mean)
        if self.gaps:
            return np.stack([centred, missing - self.gaps], axis=1)
        if missing.any():
            doubt = "is missing, as it never was in the log; its mean stands in."
            warnings.warn(f"{quoted(self.name)} {doubt}", InferenceWarning, stacklevel=2)
        return centred[:, None]


@dataclass(frozen=True)
class Category:
    """Every level has an effect from one prior, and so has a level that the log never showed.

    A coefficient is a level's effect less that of the first level, which is the most common.
    """

    name: str
    levels: tuple[str, ...]
    shares: tuple[float, ...]
    keep_case: bool

    @classmethod
    def of(
        cls, name: str, values: np.ndarray, case: str | None, notes: list[str]
    ) -> "Category | None":
        counts = pd.Series(values).value_counts().to_dict()
        if len(counts) < 2:
            return None
        names = sorted(counts, key=natural)
        names.insert(0, names.pop(names.index(max(names, key=counts.__getitem__))))
        notes.append(
            f"{quoted(name)} is a category with {len(names):,} levels; its coefficients are "
            f"differences from {quoted(names[0])}."
        )
        if levels.MISSING in counts:
            where = counted(counts[levels.MISSING], "cell")
            notes.append(f"{quoted(name)} is missing in {where}, which are a level of their own.")
        shares = tuple(counts[level] / len(values) for level in names)
        return cls(name, tuple(names), shares, case == "keep")

    def labels(self) -> list[str]:
        other = "(other)"
        while other in self.levels:
            other = f"({other})"
        return [f"{self.name}={level}" for level in (*self.levels[1:], other)]

    def covariance(self) -> Float[np.ndarray, "labels labels"]:
        return (np.eye(len(self.levels)) + 1) / self._mixed

    @cached_property
    def contrasts(self) -> Float[np.ndarray, "labels levels-1"]:
        """As a `Number`'s. They treat all the log's levels alike, and leave out `(other)`."""
        from scipy.linalg import helmert

        count = len(self.levels)
        # The first level has no feature of its own, and is minus the sum of the others.
        to_levels = np.hstack([-np.ones((count, 1)), np.eye(count, count - 1)])
        return to_levels @ helmert(count).T / np.sqrt(self._mixed)

    @property
    def _mixed(self) -> float:
        """The chance that two rows differ. A floor keeps a rare level from a huge prior."""
        return max(1 - float(np.square(self.shares).sum()), 0.25)

    def encode(self, values: Shaped[np.ndarray, " n"]) -> Float[np.ndarray, "n labels"]:
        codes, found = cells.factorized(values)
        names = [levels.level_of(as_name(value)) for value in found]
        if (codes < 0).any():
            names.append(levels.MISSING)
        places = np.array([self._position(name) for name in names], dtype=np.int64)
        if unseen := [x for x, at in zip(names, places, strict=True) if at == len(self.levels)]:
            what = f"The log never showed {listed(unseen, 3)} under {quoted(self.name)}"
            doubt = f"{what}, so the prior stands in for its effect."
            warnings.warn(doubt, InferenceWarning, stacklevel=2)
        return self._rows[places[codes]]

    def _position(self, name: str) -> int:
        if name in self._positions:
            return self._positions[name]
        if name in (levels.MISSING, *levels.WORDS):  # pandas reads each of these words as NaN.
            alike = [x for x in (levels.MISSING, *levels.WORDS) if x in self._positions]
        else:
            alike = cells.retyped(name, self.levels)
            if not self.keep_case:
                alike += [x for x in self.levels if x.casefold() == name.casefold()]
        return self._positions[alike[0]] if alike else len(self.levels)

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {level: at for at, level in enumerate(self.levels)}

    @cached_property
    def _rows(self) -> Float[np.ndarray, "levels+1 labels"]:
        return (np.eye(len(self.levels) + 1) - [*self.shares, 0.0])[:, 1:]


Term = Number | Category


def _terms(columns: dict[str, np.ndarray], case: str | None, notes: list[str]) -> tuple[Term, ...]:
    terms: list[Term] = []
    for name, x in columns.items():
        term = Category.of(name, x, case, notes) if x.dtype == object else Number.of(name, x, notes)
        if term is None:
            notes.append(f"{quoted(name)} never varies, so it is left out.")
        else:
            terms.append(term)
    return tuple(terms)


@dataclass(frozen=True, eq=False)
class Coding:
    """θ is the arms' constants or one intercept, the features, the context by arm, the periods."""

    arms: tuple[str, ...]
    constants: bool
    intercept: bool
    fixed: dict[str, Shaped[np.ndarray, " K"]]  # the features in the table of arms
    features: tuple[Term, ...]  # fixed or not
    context: tuple[Term, ...]
    none: str | None  # the arm that has no features, and so always has a constant
    periods: Category | None = None  # Centred, so that an option without one is in an average one.

    @classmethod
    def of(
        cls,
        data: LoggedChoices,
        fixed: dict[str, np.ndarray],
        constants: bool | None,
        rewarded: bool,
        notes: list[str],
    ) -> "Coding":
        schema = data.schema
        arms = schema.arms or ()
        options = _as_often_as_counted(data)
        described = np.array([arm != schema.none for arm in arms])
        offered = _described(options, described)
        columns = {name: values[described] for name, values in fixed.items()}
        columns |= {name: values[offered] for name, values in options.features.items()}
        features = _terms(columns, schema.case, notes)
        context = _terms(options.context, schema.case, notes)
        changing = [term.name for term in features if term.name not in fixed]
        for name in changing:
            values = options.features[name]
            first = np.take_along_axis(values, offered.argmax(1)[:, None], axis=1)
            if (values == first)[offered].all():
                notes.append(
                    f"{quoted(name)} is the same for all options of a decision, so it cannot "
                    "explain a choice; `context` would give it a coefficient for each arm."
                )
        if constants is None or not (features or context):
            constants = bool(context or changing) or not features
        periods = None
        if options.periods is not None and not np.isnan(data.rewards).all():
            periods = Category.of(str(schema.columns["period"]), options.periods, schema.case, [])
        intercept = rewarded and not constants
        coding = cls(arms, constants, intercept, fixed, features, context, schema.none, periods)
        coding.check_size(len(data.chosen), with_periods=True)
        return coding

    def check_size(self, decisions: int, *, with_periods: bool = False) -> None:
        if self.is_independent:
            limits.within(self.dim, limits.MAX_ARMS, "arms", "leave out arms that cannot win")
            return
        with_periods = with_periods and self.periods is not None
        longer = "; or use longer periods, or give `period_column=''`" if with_periods else ""
        advice = "describe the arms by `features`, with `constants=False` and few `context` columns"
        limits.within(self.dim, limits.MAX_DIM, "arms' constants and coefficients", advice + longer)
        count = (decisions if self.is_contextual or with_periods else 1) * len(self.arms) * self.dim
        what = "feature values (decisions × arms × coefficients)"
        advice = "take a sample of the rows, or fewer features"
        limits.within(count, limits.MAX_CELLS, what, advice + longer)

    @property
    def is_independent(self) -> bool:
        return not (self.features or self.context or self.periods)

    @property
    def is_contextual(self) -> bool:
        return bool(self.context) or any(term.name not in self.fixed for term in self.features)

    @property
    def terms(self) -> tuple[Term, ...]:
        return *self.features, *self.context

    @property
    def num_parts(self) -> int:
        """Of an arm's value, each of which has as much of its variance a priori."""
        return self.constants + len(self.terms)

    @cached_property
    def is_described(self) -> Bool[np.ndarray, " K"]:
        """Whether each arm has features."""
        return np.array([arm != self.none for arm in self.arms])

    @cached_property
    def slots(self) -> list[slice]:
        """Where each of the `terms` lies among the features that one arm uses."""
        sizes = [len(term.labels()) for term in self.terms]
        ends = np.cumsum(sizes) + (self.levels > 0) + self._lone_constant
        return [slice(end - size, end) for size, end in zip(sizes, ends.tolist(), strict=True)]

    def centred(self, column: int, options: Options) -> Float[np.ndarray, " n"]:
        """All the values that a `Number` among the `terms` has, less their mean."""
        term = self.terms[column]
        if column >= len(self.features):
            values = options.context[term.name]
        elif term.name in self.fixed:
            values = self.fixed[term.name][self.is_described]
        else:
            values = options.features[term.name][_described(options, self.is_described)]
        return term.encode(values)[:, 0]

    @property
    def levels(self) -> int:
        """How many entries of θ, at its start, carry the rewards' level."""
        return len(self.arms) if self.constants else int(self.intercept)

    @cached_property
    def dim(self) -> int:
        return len(self.arms) if self.is_independent else len(self.names())

    @property
    def _lone_constant(self) -> bool:
        return self.none is not None and not self.constants

    def names(self) -> list[str]:
        names = [f"constant[{arm}]" for arm in self.arms] if self.constants else []
        if self.intercept:
            names.append("(intercept)")
        if self._lone_constant:
            names.append(f"constant[{self.none}]")
        names += [label for term in self.features for label in term.labels()]
        labels = [label for term in self.context for label in term.labels()]
        names += [f"{label}[{arm}]" for label in labels for arm in self.arms]
        return names + (self.periods.labels() if self.periods else [])

    def prior(
        self, centre: float, variances: np.ndarray | float, periods: float, *, known: bool
    ) -> tuple[Float[np.ndarray, " d"], Float[np.ndarray, "d d"]]:
        """θ's mean and covariance, where the arms' level is near `centre`, or `known` to be it.

        Each column adds as much to the variance of the arms' values, and all add up to 1.
        `variances` (K,) are factors on the part that is each arm's own. `periods` is the variance
        that the periods add on top.
        """
        from scipy.linalg import block_diag  # SciPy is slow to import.

        own = np.eye(len(self.arms)) * variances
        cov = (
            block_diag(
                own if self.constants else np.eye(self.levels + self._lone_constant),
                *(term.covariance() for term in self.features),
                *(np.kron(term.covariance(), own + SHARED_VARIANCE) for term in self.context),
            )
            / self.num_parts
        )
        if self.periods:
            cov = block_diag(cov, periods * self.periods.covariance())
        mean = np.zeros(self.dim)
        mean[: self.levels] = centre
        if not known:
            cov[: self.levels, : self.levels] += LEVEL_VARIANCE
        return mean, cov

    def encode(self, options: Options) -> Float[np.ndarray, "N K d"]:
        """The centred features of each option."""
        features = self.sparse(options).dense()
        if self.periods and options.periods is not None:
            shared = self.periods.encode(options.periods)
            features[..., -shared.shape[1] :] = shared[:, None]
        return features

    def sparse(self, options: Options) -> SparseFeatures:
        """The same in an average period, with only the entries of θ that each arm uses."""
        described = self.is_described
        values = np.zeros((options.decisions, *self.entries.shape))
        at = int(self.levels > 0)
        values[..., :at] = 1
        if self._lone_constant:
            values[:, ~described, at] = 1
            at += 1
        offered = _described(options, described)
        for term in self.features:
            end = at + len(term.labels())
            if term.name in self.fixed:
                values[:, described, at:end] = term.encode(self.fixed[term.name][described])
            else:
                values[offered, at:end] = term.encode(options.features[term.name][offered])
            at = end
        if self.context:
            context = [term.encode(options.context[term.name]) for term in self.context]
            values[..., at:] = np.hstack(context)[:, None]
        if self.is_contextual and options.available is not None:
            values[~options.available] = 0
        return SparseFeatures(values, self.entries, self.dim)

    @cached_property
    def entries(self) -> Int[np.ndarray, "K m"]:
        """Those of θ that each arm uses: its level, the shared ones, and its own."""
        count = len(self.arms)
        level = np.arange(count)[:, None] if self.constants else np.zeros((count, self.levels), int)
        start = self.levels + self._lone_constant + sum(len(x.labels()) for x in self.features)
        shared = np.tile(np.arange(self.levels, start), (count, 1))
        own = start + np.arange(count * sum(len(term.labels()) for term in self.context))
        return np.hstack([level, shared, own.reshape(-1, count).T])

    def actions(self) -> Float[np.ndarray, "K d"] | None:
        """The arms' features, where they are the same at every decision."""
        return None if self.is_contextual else self.encode(Options(1, None, {}, {}))[0]


def _as_often_as_counted(data: LoggedChoices) -> Options:
    """So that each row weighs in the columns' centres as its decisions do."""
    if (data.counts == 1).all():
        return data.options
    width = len(data.schema.arms or ()) * len(data.options.features) + 1
    at = written_out(data.counts, min(limits.MAX_WRITTEN_OUT, limits.MAX_CELLS // (10 * width)))
    return data.options.take(np.append(at, np.setdiff1d(np.arange(len(data.counts)), at)))


def _described(options: Options, described: Bool[np.ndarray, " K"]) -> Bool[np.ndarray, "N K"]:
    """The options that are on offer and have features."""
    everywhere = np.broadcast_to(described, (options.decisions, len(described)))
    return everywhere if options.available is None else everywhere & options.available
