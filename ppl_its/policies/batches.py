"""Thompson sampling for many decisions at once, in NumPy, so that no size needs compiling."""

from collections.abc import Callable
from typing import TypeAlias, cast

import numpy as np
from jaxtyping import Bool, Float, Shaped

from ppl_its.inference.values import Values
from ppl_its.posterior.tables import among_best
from ppl_its.problem.sparse_features import SparseFeatures
from ppl_its.problem.table import Options

# Pieces that fit in a processor's cache are twice as fast as large ones.
_CACHED_CELLS = 150_000
# A model scores a block's options under all its draws, of which each decision needs only one.
_BLOCK = 16

# The options of N decisions: their own (N, K, d), or the same (K, d) for all.
Offers: TypeAlias = Options | SparseFeatures


def thompson_scores(draws: Values, options: Offers) -> Float[np.ndarray, "N K"]:
    """Decision n's scores under draw n."""
    features = _own_features(options)
    if features is None:
        return np.array(draws.scores(cast(Options, options)))
    if draws.target.is_linear:
        rows = np.arange(len(draws))[:, None, None]
        linear = (features.values * draws.theta[rows, features.columns]).sum(-1)
        return draws.family.sign * linear
    scores = np.empty(features.shape[:2])
    for start in range(0, len(draws), _BLOCK):
        at = slice(start, start + _BLOCK)
        scores[at] = draws[at].scores(features[at].dense()).diagonal().T
    return scores


def thompson_chances(
    draws: Values,
    weights: Float[np.ndarray, " n"],
    options: Offers,
    offered: Bool[np.ndarray, "N K"],
    top: int,
) -> Float[np.ndarray, "N K"]:
    """Each arm's chance of being among the `top` best of those that are `offered`."""
    count, width = offered.shape
    chances = np.empty((width, count))
    single_weights = weights.astype(np.float32)
    scores_at = _scorer(draws, options)
    is_all_offered = offered.all()
    step = max(1, _CACHED_CELLS // (width * len(draws)))
    for start in range(0, count, step):
        at = slice(start, start + step)
        scores = scores_at(at)
        if not is_all_offered:
            scores = np.where(offered[at].T[..., None], scores, -np.inf)
        wins = _wins(scores, top)
        chances[:, at] = (wins.reshape(-1, len(draws)) @ single_weights).reshape(width, -1)
    return (chances * (top / chances.sum(0))).T


def _wins(scores: Float[np.ndarray, "K N n"], top: int) -> Shaped[np.ndarray, "K N n"]:
    if top == 1:
        is_best = scores == scores.max(0)
        if np.count_nonzero(is_best) <= is_best[0].size:  # There is no tie to share out.
            return is_best
    return np.moveaxis(among_best(np.moveaxis(scores, 0, -1), top), -1, 0)


def _own_features(options: Offers) -> SparseFeatures | None:
    """None where all decisions have the same options."""
    return SparseFeatures.of(cast(np.ndarray, options)) if options.ndim == 3 else None


def _scorer(draws: Values, options: Offers) -> Callable[[slice], Float[np.ndarray, "K N n"]]:
    """For some of the decisions, numbers in the order of each one's mean rewards. N may be 1."""
    features = _own_features(options)
    if features is None:
        fixed = draws.scores(cast(Options, options)).T[:, None]
        return lambda _: fixed
    if not draws.target.is_linear:
        return lambda at: draws.scores(features[at].dense()).T

    # Single precision is twice as fast, and is enough for the gaps and the scatter about a mean.
    theta = draws.family.sign * draws.theta
    mean = theta.mean(0)
    values = features.values.swapaxes(0, 1)
    gaps = values @ mean[features.columns, None]
    # The gaps come last, as a feature whose coefficient is 1.
    left = np.concatenate([values, gaps - gaps.max(0)], 2, dtype=np.float32)
    scatter = (theta - mean).T[features.columns]
    right = np.concatenate([scatter, np.ones_like(scatter[:, :1])], 1, dtype=np.float32)
    return lambda at: left[:, at] @ right
