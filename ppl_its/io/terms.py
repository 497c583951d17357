"""One column as centred numbers, with the prior of their coefficients.

Each prior lets the column add a variance of 1 to an option's value, whatever its units.
"""

import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ppl_its.errors import InferenceWarning, InputError
from ppl_its.io import cells, levels
from ppl_its.problem.names import as_name, natural
from ppl_its.runtime.text import counted, listed, quoted

OTHER = "(other)"


@dataclass(frozen=True)
class Number:
    """A missing value counts as the mean. If the log has `gaps`, it has a coefficient too."""

    name: str
    mean: float
    variance: float
    gaps: float  # the share of the log in which it is missing

    def labels(self) -> list[str]:
        return [self.name] + [f"{self.name}={levels.MISSING}"] * bool(self.gaps)

    def covariance(self) -> np.ndarray:
        return np.diag([1 / self.variance] + [1.0] * bool(self.gaps))

    def encode(self, values: np.ndarray) -> np.ndarray:
        """(n, labels) from (n,)."""
        if values.dtype == object:
            raise InputError(f"{quoted(self.name)} holds text here, but numbers in the first log")
        missing = np.isnan(values)
        centred = np.where(missing, 0.0, values - self.mean)
        if self.gaps:
            return np.stack([centred, missing - self.gaps], axis=1)
        if missing.any():
            _warn(
                f"{quoted(self.name)} is missing, as it never was in the log; its mean stands in."
            )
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

    def labels(self) -> list[str]:
        other = OTHER
        while other in self.levels:
            other = f"({other})"
        return [f"{self.name}={level}" for level in (*self.levels[1:], other)]

    def covariance(self) -> np.ndarray:
        # The floor keeps a rare level from getting a huge prior for being rare.
        mixed = max(1 - float(np.square(self.shares).sum()), 0.25)
        return (np.eye(len(self.levels)) + 1) / mixed

    def encode(self, values: np.ndarray) -> np.ndarray:
        """(n, labels) from (n,)."""
        codes, found = cells.factorized(values)
        names = [levels.level_of(as_name(value)) for value in found]
        names += [levels.MISSING] * bool((codes < 0).any())
        places = np.array([self._position(name) for name in names], dtype=np.int64)
        if unseen := [x for x, at in zip(names, places, strict=True) if at == len(self.levels)]:
            _warn(
                f"The log never showed {listed(unseen, 3)} under {quoted(self.name)}, so the "
                "prior stands in for its effect."
            )
        return self._rows[places[codes]]

    def _position(self, name: str) -> int:
        if name in self._positions:
            return self._positions[name]
        if name in (levels.MISSING, *levels.WORDS):  # pandas reads each of these words as NaN.
            alike = [x for x in (levels.MISSING, *levels.WORDS) if x in self._positions]
        else:
            folded = [x for x in self.levels if x.casefold() == name.casefold()]
            alike = cells.retyped(name, self.levels) + folded * (not self.keep_case)
        return self._positions[alike[0]] if alike else len(self.levels)

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {level: at for at, level in enumerate(self.levels)}

    @cached_property
    def _rows(self) -> np.ndarray:
        return (np.eye(len(self.levels) + 1) - [*self.shares, 0.0])[:, 1:]


Term = Number | Category


def term_of(name: str, values: np.ndarray, case: str | None, notes: list[str]) -> Term | None:
    """The term for a column of the log, or None if it says nothing."""
    if values.dtype == object:
        counts = pd.Series(values).value_counts().to_dict()
        names = sorted(counts, key=natural)
        names.insert(0, names.pop(names.index(max(names, key=counts.__getitem__))))
        if len(names) > 1:
            notes.append(
                f"{quoted(name)} is a category with {len(names):,} levels; its coefficients are "
                f"differences from {quoted(names[0])}."
            )
            if levels.MISSING in counts:
                where = counted(counts[levels.MISSING], "cell")
                notes.append(
                    f"{quoted(name)} is missing in {where}, which are a level of their own."
                )
            shares = tuple(counts[level] / len(values) for level in names)
            return Category(name, tuple(names), shares, case == "keep")
    else:
        known = values[~np.isnan(values)]
        # Below this, a difference is rounding error, which scaling would blow up.
        varies = len(known) and known.std() > max(1e-13 * np.abs(known).max(), 1e-100)
        if gaps := len(known) and len(values) - len(known):
            notes.append(
                f"{quoted(name)} is missing in {counted(gaps, 'decision')}; there its mean stands "
                "in, and being missing has coefficients of its own."
            )
        if varies or gaps:
            variance = float(known.var()) if varies else float(known[0]) ** 2 or 1.0
            return Number(name, float(known.mean()), variance, gaps / len(values))
    notes.append(f"{quoted(name)} never varies, so it is left out.")
    return None


def term_from(data: dict[str, Any]) -> Term:
    """The inverse of `dataclasses.asdict`."""
    if "levels" not in data:
        return Number(data["name"], *(float(data[k]) for k in ("mean", "variance", "gaps")))
    return Category(data["name"], tuple(data["levels"]), tuple(data["shares"]), data["keep_case"])


def _warn(message: str) -> None:
    warnings.warn(message, InferenceWarning, stacklevel=2)
