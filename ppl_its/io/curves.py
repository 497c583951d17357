"""A few smooth functions of one number, which add to its straight line.

They are the leading components of a Gaussian process of Matérn's kind, written with sines as by
Solin and Särkkä (2020), once the line that fits it best on the log is taken out.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jaxtyping import Float

MOST_TERMS = 7
_SINES = 40
_MARGIN = 0.2  # of the sines' domain, on each side of the log's range
_ROUGHNESS = 4.0  # the sine from which on their sds fall as the square
_KNOTS = 65
_REACH = 10.0  # in ranges of the log. So far a curve goes on straight past each end.


@dataclass(frozen=True)
class Curve:
    """A table of the functions. Their variances over the log add up to 1."""

    column: int  # among the coding's features and context
    knots: tuple[float, ...]
    terms: tuple[tuple[float, ...], ...]  # each function's values at the knots

    @classmethod
    def of(cls, column: int, values: Float[np.ndarray, " n"]) -> "Curve | None":
        """None where a line passes through all the distinct values."""
        distinct = np.unique(values.astype(np.float32), return_index=True)[1]
        if len(distinct) < 3:
            return None
        knots = values[distinct]
        if len(knots) > _KNOTS:
            even = np.linspace(knots[0], knots[-1], _KNOTS // 2)
            knots = np.union1d(even[1:-1], np.quantile(knots, np.linspace(0, 1, _KNOTS // 2)))

        numbers = np.arange(1, _SINES + 1)
        place = _MARGIN + (1 - 2 * _MARGIN) * _spread_out(knots, values)
        sines = np.sin(np.pi * np.outer(place, numbers)) / (1 + (numbers / _ROUGHNESS) ** 2)
        line = np.stack([np.ones(len(knots)), knots / np.abs(knots).max()], 1)
        at_values = _interpolated(values, knots, np.hstack([line, sines]).T)
        fitted = np.linalg.lstsq(at_values[:, :2], at_values[:, 2:], rcond=None)[0]
        rest = at_values[:, 2:] - at_values[:, :2] @ fitted
        variances, components = np.linalg.eigh(rest.T @ rest / len(rest))

        kept = slice(-1, -1 - min(MOST_TERMS, len(distinct) - 2), -1)
        terms = ((sines - line @ fitted) @ components[:, kept]).T / np.sqrt(variances[kept].sum())
        terms *= np.where(terms[:, :1] < 0, -1, 1)  # LAPACK may return either sign.
        return cls(column, tuple(knots.tolist()), tuple(map(tuple, terms.tolist())))

    def smoother(self, most: int) -> "Curve":
        return replace(self, terms=self.terms[:most])

    def encode(self, values: Float[np.ndarray, "..."]) -> Float[np.ndarray, "... terms"]:
        return _interpolated(values, *self._extended)

    @cached_property
    def _extended(self) -> tuple[np.ndarray, np.ndarray]:
        """With a far knot at each end. The slope there is that over the outer tenth."""
        knots, terms = np.array(self.knots), np.array(self.terms)
        ends = knots[[0, -1]]
        outward = np.ptp(knots) * np.array([-1, 1])
        slopes = (terms[:, [0, -1]] - _interpolated(ends - outward / 10, knots, terms).T) * 10
        first, last = (terms[:, [0, -1]] + _REACH * slopes).T
        far = ends + _REACH * outward
        return np.r_[far[0], knots, far[1]], np.column_stack([first, terms, last])


def _spread_out(knots: np.ndarray, values: np.ndarray) -> np.ndarray:
    """From 0 to 1, half by size and half by a smoothed rank, so that a skewed number has detail."""
    quantiles = np.quantile(values, np.linspace(0, 1, 101))
    width = (quantiles[75] - quantiles[25] or values.std()) / 4
    ranks = np.tanh((knots[:, None] - quantiles) / width).mean(1)
    return ((knots - knots[0]) / np.ptp(knots) + (ranks - ranks[0]) / np.ptp(ranks)) / 2


def _interpolated(values: np.ndarray, knots: np.ndarray, terms: np.ndarray) -> np.ndarray:
    return np.stack([np.interp(values, knots, term) for term in terms], -1)
