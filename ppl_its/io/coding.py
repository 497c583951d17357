"""How the columns of a log become the entries of θ, the same way for every decision."""

from dataclasses import dataclass

import numpy as np

from ppl_its.io.offers import Options
from ppl_its.io.text import quoted
from ppl_its.problem import limits


@dataclass(frozen=True, eq=False)
class Coding:
    """θ is the arms' constants or one intercept, the features, then each context column by arm."""

    arms: tuple[str, ...]
    constants: bool
    intercept: bool
    fixed: dict[str, np.ndarray]  # (K,) each: the features in the table of arms
    features: dict[str, tuple[float, float]]  # the mean and variance of each, fixed or not
    context: dict[str, tuple[float, float]]

    @classmethod
    def of(
        cls,
        arms: tuple[str, ...],
        fixed: dict[str, np.ndarray],
        options: Options,
        *,
        constants: bool | None,
        rewarded: bool,
        notes: list[str],
    ) -> "Coding":
        offered = slice(None) if options.available is None else options.available
        columns = fixed | {name: values[offered] for name, values in options.features.items()}
        features, context = _moments(columns, notes), _moments(options.context, notes)
        for name in filter(features.__contains__, options.features):
            values = options.features[name]
            if options.available is not None:
                values = np.where(options.available, values, np.nan)
            if (np.nanmin(values, axis=1) == np.nanmax(values, axis=1)).all():
                notes.append(
                    f"{quoted(name)} is the same for all options of a decision, so it cannot "
                    "explain a choice; --context would give it a coefficient for each arm."
                )
        if constants is None or not (features or context):
            constants = bool(context) or not features or not features.keys() <= fixed.keys()
        coding = cls(arms, constants, rewarded and not constants, fixed, features, context)
        advice = "describe the arms by --features, with --no-constants and few --context columns"
        limits.within(coding.dim, limits.MAX_DIM, "arms' constants and coefficients", advice)
        count = (options.decisions if coding.is_contextual else 1) * len(arms) * coding.dim
        what = "feature values (decisions × arms × coefficients)"
        limits.within(count, limits.MAX_CELLS, what, "fit a sample of the log, or fewer features")
        return coding

    @property
    def is_independent(self) -> bool:
        return not (self.features or self.context)

    @property
    def is_contextual(self) -> bool:
        return bool(self.context) or not self.features.keys() <= self.fixed.keys()

    @property
    def levels(self) -> int:
        """How many entries of θ, at its start, carry the rewards' level."""
        return len(self.arms) if self.constants else int(self.intercept)

    @property
    def dim(self) -> int:
        return self.levels + len(self.features) + len(self.context) * len(self.arms)

    def names(self) -> list[str]:
        names = [f"constant[{arm}]" for arm in self.arms] * self.constants
        names += ["(intercept)"] * self.intercept + list(self.features)
        return names + [f"{name}[{arm}]" for name in self.context for arm in self.arms]

    def variances(self) -> np.ndarray:
        """(d,): prior variances under which each term adds as much, and all add up to 1."""
        terms = self.constants + len(self.features) + len(self.context)
        spreads = [1.0] * self.levels + [variance for _, variance in self.features.values()]
        spreads += [variance for _, variance in self.context.values() for _ in self.arms]
        return 1 / (terms * np.array(spreads))

    def encode(self, options: Options, rows: np.ndarray) -> np.ndarray:
        """(len(rows), K, d): the centred features of some decisions."""
        arms = np.arange(len(self.arms))
        result = np.zeros((len(rows), len(arms), self.dim))
        if self.levels:
            result[:, arms, arms if self.constants else 0] = 1
        at = self.levels
        for name, (mean, _) in self.features.items():
            values = self.fixed[name] if name in self.fixed else options.features[name][rows]
            result[:, :, at] = values - mean
            at += 1
        for name, (mean, _) in self.context.items():
            result[:, arms, at + arms] = options.context[name][rows, None] - mean
            at += len(arms)
        if self.is_contextual and options.available is not None:
            result[~options.available[rows]] = 0
        return result


def _moments(columns: dict[str, np.ndarray], notes: list[str]) -> dict[str, tuple[float, float]]:
    moments = {}
    for name, values in columns.items():
        # Below this, a difference is rounding error, which scaling would blow up.
        if values.std() > max(1e-13 * np.abs(values).max(), 1e-100):
            moments[name] = (float(values.mean()), float(values.var()))
        else:
            notes.append(f"{quoted(name)} never varies, so it is left out.")
    return moments
