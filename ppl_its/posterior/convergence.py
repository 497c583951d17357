"""Rank-normalised R-hat and effective sample sizes (Vehtari et al. 2021).

ArviZ has the same, but importing it takes seconds and loads pyplot, which a service does not want.
"""

import numpy as np
import pandas as pd
from numpyro.diagnostics import effective_sample_size, gelman_rubin
from scipy.special import ndtri

# Fewer draws than this in a chain cannot be judged.
MIN_DRAWS = 8


def convergence(draws: np.ndarray) -> np.ndarray:
    """(3, n): R-hat, bulk ESS and tail ESS of draws of shape (chain, draw, n).

    One chain is judged by its two halves. A quantity that never changes gives NaN.
    """
    if draws.shape[1] < MIN_DRAWS:
        return np.full((3, draws.shape[2]), np.nan)
    # In slices, since the FFTs of thousands of quantities at once would take gigabytes.
    starts = range(0, draws.shape[2], 128)
    return np.concatenate([_convergence(draws[..., at : at + 128]) for at in starts], axis=1)


def standard_errors(draws: np.ndarray) -> np.ndarray:
    """The Monte Carlo error of the mean of draws (chain, draw, ...), each entry of which varies."""
    return draws.std((0, 1), ddof=1) / np.sqrt(_ess(draws))


def _convergence(draws: np.ndarray) -> np.ndarray:
    half = draws.shape[1] // 2
    split = np.concatenate([draws[:, :half], draws[:, -half:]])
    low, median, high = np.quantile(split, [0.05, 0.5, 0.95], axis=(0, 1))
    bulk = _normal_scores(split)
    with np.errstate(invalid="ignore", divide="ignore"):
        rhat = np.fmax(gelman_rubin(bulk), gelman_rubin(_normal_scores(np.abs(split - median))))
        tail = np.fmin(_ess(1.0 * (split <= low)), _ess(1.0 * (split <= high)))
        return np.stack([rhat, _ess(bulk), tail])


def _ess(draws: np.ndarray) -> np.ndarray:
    # Antithetic chains can make the estimated autocorrelation time tiny, or even negative.
    total = draws.shape[0] * draws.shape[1]
    return total / np.maximum(total / effective_sample_size(draws), 1 / np.log10(total))


def _normal_scores(draws: np.ndarray) -> np.ndarray:
    flat = draws.reshape(-1, draws.shape[2])
    ranks = pd.DataFrame(flat).rank().to_numpy()  # SciPy's would take half a second to import.
    return ndtri((ranks - 0.375) / (len(flat) + 0.25)).reshape(draws.shape)
