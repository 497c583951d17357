"""Rank-normalised R-hat and effective sample sizes (Vehtari et al. 2021).

ArviZ has the same, but importing it takes seconds and loads pyplot, which a service does not want.
And with it or with NumPyro's, checking a crowd's beliefs would take longer than sampling them.
"""

import functools

import numpy as np
from scipy import fft
from scipy.special import ndtri

from ppl_its.runtime.cores import in_threads

# Fewer draws than this in a chain cannot be judged.
MIN_DRAWS = 8
_AT_ONCE = 16  # quantities, whose arrays then stay in the processor's cache


def convergence(draws: np.ndarray) -> np.ndarray:
    """(3, n): R-hat, bulk ESS and tail ESS of draws of shape (chain, draw, n).

    One chain is judged by its two halves. A quantity that never changes gives NaN.
    """
    if draws.shape[1] < MIN_DRAWS:
        return np.full((3, draws.shape[2]), np.nan)
    pieces = [draws[..., at : at + _AT_ONCE] for at in range(0, draws.shape[2], _AT_ONCE)]
    found = (in_threads if len(pieces) > 4 else map)(_convergence, pieces)
    return np.concatenate(list(found), axis=1)


def standard_errors(draws: np.ndarray) -> np.ndarray:
    """The Monte Carlo error of the mean of draws (chain, draw, ...), each entry of which varies."""
    return draws.std((0, 1), ddof=1) / np.sqrt(_ess(np.moveaxis(draws, (0, 1), (-2, -1))))


def _convergence(draws: np.ndarray) -> np.ndarray:
    half, by_quantity = draws.shape[1] // 2, np.moveaxis(draws, 2, 0)
    split = np.concatenate([by_quantity[..., :half], by_quantity[..., -half:]], axis=1)
    flat = np.ascontiguousarray(split).reshape(len(split), -1)
    bulk, ordered = _normal_scores(flat)
    count = flat.shape[1]
    low, high = (ordered[:, int(level * (count - 1)), None] for level in (0.05, 0.95))
    median = ordered[:, (count - 1) // 2 : count // 2 + 1].mean(1, keepdims=True)
    folded = _normal_scores(np.abs(flat - median))[0].reshape(split.shape)
    series = np.stack([bulk, flat <= low, flat <= high], dtype=np.float32).reshape(3, *split.shape)
    with np.errstate(invalid="ignore", divide="ignore"):
        within, total = _variances(np.stack([series[0], folded]))
        ess = _ess(series)
        return np.stack([np.fmax(*np.sqrt(total / within)), ess[0], np.fmin(ess[1], ess[2])])


def _variances(chains: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Within the chains (..., chain, draw), and the estimate of the posterior's."""
    count, within = chains.shape[-1], chains.var(-1, ddof=1).mean(-1, dtype=float)
    return within, within * (count - 1) / count + chains.mean(-1).var(-1, ddof=1, dtype=float)


def _ess(chains: np.ndarray) -> np.ndarray:
    """By Geyer's initial monotone sequence."""
    length, size = chains.shape[-1], chains.shape[-2] * chains.shape[-1]
    padded = fft.next_fast_len(2 * length, real=True)
    spectra = fft.rfft(chains - chains.mean(-1, keepdims=True), padded)
    power = (spectra.real**2 + spectra.imag**2).mean(-2)
    covariances = fft.irfft(power, padded)[..., : length - length % 2] / length
    within, total = _variances(chains)
    correlations = 1 - (within[..., None] - covariances) / total[..., None]
    correlations[..., 0] = np.where(total > 0, 1.0, np.nan)
    pairs = correlations[..., ::2] + correlations[..., 1::2]
    later = np.minimum.accumulate(pairs[..., 1:].clip(0), axis=-1)
    # Antithetic chains can make the estimated autocorrelation time tiny, or even negative.
    return size / np.maximum(2 * (pairs[..., 0] + later.sum(-1)) - 1, 1 / np.log10(size))


def _normal_scores(flat: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of each row's ranks, where ties share their mean rank; and the rows in order."""
    count = flat.shape[1]
    order = (flat.argsort(1) + count * np.arange(len(flat))[:, None]).ravel()
    ordered = flat.ravel()[order].reshape(flat.shape)
    is_new = np.ones(flat.shape, bool)
    is_new[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    firsts = np.flatnonzero(is_new)
    lengths = np.diff(firsts, append=flat.size)
    scores = np.empty(flat.size, np.float32)
    scores[order] = np.repeat(_score_table(count)[2 * (firsts % count) + lengths - 1], lengths)
    return scores.reshape(flat.shape), ordered


@functools.lru_cache(4)
def _score_table(count: int) -> np.ndarray:
    """For the ranks 1, 1.5, 2, ..., `count`."""
    return ndtri((np.arange(2, 2 * count + 1) / 2 - 0.375) / (count + 0.25)).astype(np.float32)
