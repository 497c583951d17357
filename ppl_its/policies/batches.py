"""Thompson sampling for many decisions at once, in NumPy, so that no size needs compiling."""

from typing import Any

import numpy as np

from ppl_its.model.arm_values import Values
from ppl_its.policies.thompson import Thompson
from ppl_its.posterior.tables import among_best, slices


def thompson_scores(draws: Values, options: Any) -> np.ndarray:
    """(N, K): decision n's scores under draw n, for options (N, K, d) or (K, d)."""
    if options.ndim == 3:
        linear = (options * draws.theta[:, None]).sum(-1)
    else:
        linear = draws.linear(options)
    return Thompson().scores_of_each(draws.scores(linear)).copy()


def best_first(scores: np.ndarray, offered: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """(N, K): the arms in order, with those on offer first. Equal ones get equal chances."""
    return np.lexsort((rng.random(scores.shape), -scores, ~offered))


def thompson_chances(
    draws: Values, weights: np.ndarray, options: Any, offered: np.ndarray, top: int
) -> np.ndarray:
    """(N, K), for options (N, K, d) or (K, d) and what is `offered` (N, K)."""
    result, single = np.empty(offered.shape), weights.astype(np.float32)
    fixed = None if options.ndim == 3 else draws.scores(draws.linear(options)).T[None]
    # Pieces that fit in a processor's cache are twice as fast as large ones.
    for at in slices(len(offered), 8 * offered.shape[1] * len(draws)):
        values = _many_scores(draws, options[at]) if fixed is None else fixed
        values = Thompson().scores_of_each(values)
        if not offered[at].all():
            values = np.where(offered[at, :, None], values, -np.inf)
        wins: Any = values == values.max(1, keepdims=True)
        if top > 1 or np.count_nonzero(wins) > wins[:, 0].size:
            wins = among_best(values.transpose(0, 2, 1), top).transpose(0, 2, 1)
        result[at] = (wins.reshape(-1, len(weights)) @ single).reshape(wins.shape[:2])
    return result * (top / result.sum(1, keepdims=True))


def _many_scores(draws: Values, options: np.ndarray) -> np.ndarray:
    """(N, K, n): numbers in the order of each decision's mean rewards."""
    flat, shape = options.reshape(-1, options.shape[2]), (*options.shape[:2], -1)
    if draws.family.part is not None:
        return draws.scores(draws.linear(flat)).T.reshape(shape)
    # Single precision is twice as fast, and is enough for the gaps and the scatter about a mean.
    theta = draws.scores(draws.theta)
    mean = theta.mean(0)
    gaps = (flat @ mean).reshape(shape)
    scatter = np.ascontiguousarray((theta - mean).T, np.float32)
    values = (flat.astype(np.float32) @ scatter).reshape(shape)
    values += (gaps - gaps.max(1, keepdims=True)).astype(np.float32)
    return values
