"""Conversions from users' values to checked arrays. Each error names the argument."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Iterable
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import pandas as pd
from jaxtyping import Float

from ppl_its.errors import InputError
from ppl_its.problem.names import Name
from ppl_its.runtime.diagonal import MAX_DENSE, Diagonal, compact

if TYPE_CHECKING:  # Reading a log does not wait for JAX.
    from numpyro.distributions import Distribution

T = TypeVar("T")


def is_prior(value: object) -> bool:
    """Whether `value` is a distribution to infer under, and not a fixed value."""
    return hasattr(value, "log_prob") and hasattr(value, "support")


def integer(value: object, name: str, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise InputError(f"{name} must be a whole number of at least {minimum}, not {value!r}")
    return int(value)


def number(value: Any, name: str, *, minimum: float = -math.inf, infinite: bool = False) -> float:
    if isinstance(value, str | bytes | bool) or np.ndim(value) != 0:
        raise InputError(f"{name} must be a number, not {value!r}")
    try:
        result = float(value)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be a number, not {value!r}") from None
    if math.isnan(result) or (math.isinf(result) and not infinite):
        raise InputError(f"{name} must be a finite number, not {result}")
    if result < minimum:
        raise InputError(f"{name} must be at least {minimum:g}, not {result:g}")
    return result


def share(value: object, name: str, *, strictly: bool = False) -> float:
    result = number(value, name)
    if strictly and not 0 < result < 1:
        raise InputError(f"{name} must lie strictly between 0 and 1, not {value}")
    if not 0 <= result <= 1:
        raise InputError(f"{name} must lie between 0 and 1, not {value}")
    return result


def seconds(value: object, name: str) -> float:
    """From a number of them, a timedelta, or a text such as "3 days"."""
    names_a_unit = isinstance(value, str) and any(map(str.isalpha, value))
    if names_a_unit or isinstance(value, timedelta | np.timedelta64):
        # pandas misreads these: "P1M" as a minute, and "1,5 days" as 15.
        if isinstance(value, str) and re.search(r"^P[^T]*[YM]|^P.*\.\d+[^\dS]|\d,\d", value):
            raise InputError(
                f"{name} is {value!r}, which is ambiguous; give a duration such as '30 days'"
            )
        try:
            value = pd.Timedelta(value).total_seconds()
        except ValueError:
            raise InputError(f"{name} must be a duration such as '3 days', not {value!r}") from None
    return number(value, name, minimum=0)


def prior(
    value: Distribution, name: str, *, positive: bool, most: float = math.inf
) -> Distribution:
    """Check that a distribution is over one continuous number, above 0 if `positive`."""
    if value.batch_shape or value.event_shape or value.support.is_discrete:
        raise InputError(f"the prior for {name} must be over one continuous number")
    if positive and not getattr(value.support, "lower_bound", -1) >= 0:
        raise InputError(
            f"the prior for {name} must be over positive numbers, as LogNormal and HalfNormal are"
        )
    if most < math.inf and getattr(value.support, "upper_bound", math.inf) > most:
        raise InputError(f"the prior for {name} must be over 0 to {most:g}, as a Beta is")
    return value


def part(value: T, name: str) -> T:
    """Check that a part of the model is a function, or None."""
    if value is not None and (is_prior(value) or not callable(value)):
        found = "a distribution" if is_prior(value) else repr(value)
        result = "the options' values" if name == "value" else "a distribution"
        raise InputError(f"{name} must be a function that returns {result}, not {found}")
    return value


def positive_or_prior(value: float | Distribution, name: str) -> float | Distribution:
    if is_prior(value):
        return prior(value, name, positive=True)
    if number(value, name) <= 0:
        raise InputError(f"{name} must be above 0, not {value}")
    return float(value)


def floats(value: object, name: str, *, missing: bool = False) -> np.ndarray:
    """A read-only float64 copy. With `missing`, None and NaN pass and become NaN."""
    try:
        array = np.asarray(value)
        if array.dtype == object:
            array = np.where(pd.isna(array), np.nan, array)
        if array.dtype.kind in "cmM":
            raise TypeError(f"found {array.dtype}")
        array = np.array(array, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a regular array of numbers: {error}") from None
    bad = np.isinf(array) if missing else ~np.isfinite(array)
    if bad.any():
        index = tuple(int(i) for i in np.argwhere(bad)[0])
        where = f"[{', '.join(map(str, index))}]" if index else ""
        raise InputError(f"{name}{where} is {array[index]}; it must be finite")
    return frozen(array)


def booleans(value: object, name: str) -> np.ndarray:
    try:
        array = np.array(value)
    except ValueError:
        raise InputError(f"{name} must have rows of equal length") from None
    if array.dtype != bool and not np.isin(array, (0, 1)).all():
        raise InputError(f"{name} must hold only True and False")
    return frozen(array.astype(bool, copy=False))


def covariance(value: object, name: str, dim: int) -> Float[np.ndarray, "d d"] | Diagonal:
    """A positive definite matrix from a scalar, a diagonal or a matrix.

    It is a `Diagonal` if it is too large to write out.
    """
    array = floats(value.entries if isinstance(value, Diagonal) else value, name)
    if array.shape not in ((), (dim,), (dim, dim)):
        raise InputError(
            f"{name} has shape {array.shape}; give a number, {dim} variances "
            f"or a {dim} by {dim} matrix"
        )
    matrix = compact(array) if array.ndim == 2 else Diagonal(np.broadcast_to(array, (dim,)))
    variances = matrix.diagonal()
    if (variances <= 0).any():
        at = int(np.argmax(variances <= 0))
        raise InputError(f"{name} is not positive definite: variance {at} is {variances[at]:g}")
    if isinstance(matrix, Diagonal):
        return written_out_if_small(matrix)
    if dim > MAX_DENSE:
        raise InputError(f"past {MAX_DENSE:,} arms, {name} must be a number or their variances")
    return frozen(_positive_definite(matrix, name))


def written_out_if_small(matrix: Diagonal) -> Float[np.ndarray, "d d"] | Diagonal:
    return matrix if len(matrix) > MAX_DENSE else frozen(np.asarray(matrix))


def _positive_definite(matrix: Float[np.ndarray, "d d"], name: str) -> Float[np.ndarray, "d d"]:
    """`matrix`, made exactly symmetric."""
    from scipy.linalg.lapack import dpotrf  # SciPy is slow to import, and only this needs it.

    variances = matrix.diagonal()
    gap = np.abs(matrix - matrix.T) / np.sqrt(np.outer(variances, variances))
    if gap.max() > 1e-6:
        row, column = np.unravel_index(gap.argmax(), gap.shape)
        raise InputError(f"{name} is not symmetric: [{row}, {column}] is not [{column}, {row}]")
    matrix = (matrix + matrix.T) / 2
    _, failed_at = dpotrf(matrix)
    if failed_at:
        raise InputError(
            f"{name} is not positive definite: row {failed_at - 1} is more strongly correlated "
            "with the rows above it than is possible; correct it, or add a little to the diagonal"
        )
    return matrix


def labels(values: object, name: str, count: int | None = None) -> tuple[Name, ...]:
    """Distinct names, as plain Python values."""
    if isinstance(values, str | bytes | set | frozenset) or not isinstance(values, Iterable):
        raise InputError(f"{name} must be a list of names, not {values!r}")
    names = tuple(v.item() if isinstance(v, np.generic) else v for v in values)
    seen = set()
    for label in names:
        if not isinstance(label, str | int | float) or label != label:
            raise InputError(f"{name} must be text or numbers, not {label!r}")
        if label in seen:
            raise InputError(f"{name} has {label!r} twice")
        seen.add(label)
    if count is not None and len(names) != count:
        raise InputError(f"{name} has {len(names)} entries, but {count} are needed")
    return names


def frozen(array: np.ndarray) -> np.ndarray:
    array.setflags(write=False)
    return array
