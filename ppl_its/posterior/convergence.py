"""Rank-normalised R-hat and effective sample sizes (Vehtari et al. 2021).

ArviZ has the same, but importing it takes seconds and loads pyplot, which a service does not want.
And with it or with NumPyro's, checking a crowd's beliefs would take longer than sampling them.
"""

import functools

import numpy as np
from jaxtyping import Float
from scipy import fft
from scipy.special import ndtri

from ppl_its.runtime.cores import in_threads

# Fewer draws than this in a chain cannot be judged.
MIN_DRAWS = 8
_AT_ONCE = 16  # quantities, whose arrays then stay in the processor's cache


def convergence(draws: Float[np.ndarray, "chain draw n"]) -> Float[np.ndarray, "3 n"]:
    """Each quantity's R-hat, bulk ESS and tail ESS.

    One chain is judged by its two halves. A quantity that never changes gives NaN.
    """
    if draws.shape[1] < MIN_DRAWS:
        return np.full((3, draws.shape[2]), np.nan)
    pieces = [draws[..., at : at + _AT_ONCE] for at in range(0, draws.shape[2], _AT_ONCE)]
    run = in_threads if len(pieces) > 4 else map
    return np.concatenate(list(run(_convergence, pieces)), axis=1)


def standard_errors(draws: Float[np.ndarray, "chain draw ..."]) -> np.ndarray:
    """The Monte Carlo error of the mean of each entry, all of which must vary."""
    return draws.std((0, 1), ddof=1) / np.sqrt(_ess(np.moveaxis(draws, (0, 1), (-2, -1))))


def _convergence(draws: Float[np.ndarray, "chain draw n"]) -> Float[np.ndarray, "3 n"]:
    half = draws.shape[1] // 2
    by_quantity = np.moveaxis(draws, 2, 0)
    split = np.concatenate([by_quantity[..., :half], by_quantity[..., -half:]], axis=1)
    flat = np.ascontiguousarray(split).reshape(len(split), -1)
    scores, ordered = _normal_scores(flat)
    count = flat.shape[1]
    low = ordered[:, int(0.05 * (count - 1)), None]
    high = ordered[:, int(0.95 * (count - 1)), None]
    median = ordered[:, (count - 1) // 2 : count // 2 + 1].mean(1, keepdims=True)
    with np.errstate(invalid="ignore", divide="ignore"):
        folded = _normal_scores(np.abs(flat - median))[0]
        within, total = _variances(np.stack([scores, folded]).reshape(2, *split.shape))
        rhat = np.fmax(*np.sqrt(total / within))
        series = np.stack([scores, flat <= low, flat <= high], dtype=np.float32)
        bulk, *tails = _ess(series.reshape(3, *split.shape))
    return np.stack([rhat, bulk, np.fmin(*tails)])


def _variances(chains: Float[np.ndarray, "... chain draw"]) -> tuple[np.ndarray, np.ndarray]:
    """Within the chains, and the estimate of the posterior's."""
    count = chains.shape[-1]
    within = chains.var(-1, ddof=1).mean(-1, dtype=float)
    between = chains.mean(-1).var(-1, ddof=1, dtype=float)
    return within, within * (count - 1) / count + between


def _ess(chains: Float[np.ndarray, "... chain draw"]) -> np.ndarray:
    """By Geyer's initial monotone sequence."""
    length = chains.shape[-1]
    size = chains.shape[-2] * length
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


def _normal_scores(flat: Float[np.ndarray, "n draws"]) -> tuple[np.ndarray, np.ndarray]:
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
