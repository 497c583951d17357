"""Calibrating on one kind of data set.

Ranks are uniform given any data, so they stay uniform among the data sets that a function of the
data picks. They do not among those with, say, a large true β.
"""

from collections.abc import Callable
from functools import partial
from itertools import count as numbers
from typing import Any

import numpy as np
from scipy.special import entr

from ppl_its.errors import InputError
from ppl_its.laboratory.datasets import ModelTemplate, Sites, Template
from ppl_its.problem import Problem

Where = str | Callable[..., Any] | None
Condition = Callable[[Any], bool] | None
World = tuple[Sites, Callable[[], Any]]  # the truth, and a function that gives its data
_SIGNS = {"sharp": 1, "diffuse": -1}
_SHARE, _PILOT = 0.1, 500
# A condition is refused once it has kept under one data set in a hundred, of at least so many.
_RAREST, _PATIENCE = 0.01, 2000


def condition(
    where: Where, template: Template | ModelTemplate, rng: np.random.Generator
) -> Condition:
    """`where` as a test of one of the template's data sets."""
    if where is None:
        return None
    if callable(where):
        return lambda data: bool(where(*template.as_given(data)))
    if not (isinstance(where, str) and where in _SIGNS):
        raise InputError(
            f"where must be 'sharp', 'diffuse' or a function of the data, not {where!r}"
        )
    problem = template.problem
    has_fixed_arms = all(problem.options(j).ndim == 2 for j in range(len(problem.demos)))
    if not (isinstance(template, Template) and any(map(len, problem.chosen)) and has_fixed_arms):
        raise InputError(
            f"where={where!r} needs choices among fixed arms and no model=; give a function"
        )
    pilot = worlds(template, None, int(rng.integers(2**32)), _PILOT)
    cut = np.quantile([_SIGNS[where] * _entropy(draw()) for _, draw in pilot], _SHARE)
    return lambda data: bool(_SIGNS[where] * _entropy(data) <= cut + 1e-9)


def worlds(
    template: Template | ModelTemplate, keeps: Condition, seed: int, count: int
) -> list[World]:
    """The first `count` that pass. Their data are drawn again when needed, to spare memory."""
    rng, kept, rows = np.random.default_rng(seed), list[World](), numbers(1)

    def data(row: int, truth: Sites) -> Any:
        return template.data(np.random.default_rng([seed, row]), truth)

    while True:
        truths = template.truths(rng, count)
        for at, row in zip(range(count), rows, strict=False):
            truth = {name: x[at].copy() for name, x in truths.items()}
            if keeps is None or keeps(data(row, truth)):
                kept.append((truth, partial(data, row, truth)))
            if len(kept) == count:
                return kept
            if row >= _PATIENCE and len(kept) < _RAREST * row:
                raise InputError(
                    f"where kept {len(kept)} of {row} data sets; loosen it, or give priors under "
                    "which such data are common"
                )


def _entropy(data: Problem) -> float:
    """Of each expert's own choices, in total."""
    return sum(len(x) * entr(np.bincount(x) / len(x)).sum() for x in data.chosen if len(x))
