"""Thompson sampling for many decisions at once, in NumPy, so that no size needs compiling."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ppl_its.model.arm_values import Values
from ppl_its.policies.thompson import Thompson
from ppl_its.posterior.tables import among_best
from ppl_its.problem.sparse_features import SparseFeatures

# Pieces that fit in a processor's cache are twice as fast as large ones.
_CACHED_CELLS = 150_000


def thompson_scores(draws: Values, options: Any) -> np.ndarray:
    """(N, K): decision n's scores under draw n, for options (N, K, d) or (K, d)."""
    if options.ndim == 3:
        features, rows = SparseFeatures.of(options), np.arange(len(draws))[:, None, None]
        linear = (features.values * draws.theta[rows, features.columns]).sum(-1)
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
    result, single = np.empty(offered.shape[::-1]), weights.astype(np.float32)
    scores = _scorer(draws, options)
    step = max(1, _CACHED_CELLS // (len(result) * len(draws)))
    everything, thompson = offered.all(), Thompson()
    for start in range(0, len(offered), step):
        at = slice(start, start + step)
        values = thompson.scores_of_each(scores(at))
        if not everything:
            values = np.where(offered[at].T[..., None], values, -np.inf)
        wins: Any = values == values.max(0)
        if top > 1 or np.count_nonzero(wins) > wins[0].size:
            wins = np.moveaxis(among_best(np.moveaxis(values, 0, -1), top), -1, 0)
        result[:, at] = (wins.reshape(-1, len(weights)) @ single).reshape(wins.shape[:2])
    return (result * (top / result.sum(0))).T


def _scorer(draws: Values, options: Any) -> Callable[[slice], np.ndarray]:
    """For some of the decisions, numbers (K, N, n) in the order of each one's mean rewards."""
    if options.ndim == 2:
        fixed = draws.scores(draws.linear(options)).T[:, None]
        return lambda _: fixed
    features = SparseFeatures.of(options)
    if draws.family.part is not None:
        return lambda at: draws.scores(draws.linear(features[at].dense())).T
    # Single precision is twice as fast, and is enough for the gaps and the scatter about a mean.
    theta = draws.scores(draws.theta)
    mean, values = theta.mean(0), features.values.swapaxes(0, 1)
    gaps = values @ mean[features.columns, None]
    # The gaps come last, as a feature whose coefficient is 1.
    left = np.concatenate([values, gaps - gaps.max(0)], 2, dtype=np.float32)
    scatter = (theta - mean).T[features.columns]
    right = np.concatenate([scatter, np.ones_like(scatter[:, :1])], 1, dtype=np.float32)
    return lambda at: left[:, at] @ right
