"""The pointwise likelihood of an expert who may be a logger that never looks, made fit for LOO.

In the draws where they never look, each choice has the chance 1/K to four digits. PSIS fits its
Pareto tail to such near ties, and reports a k̂ of 4 for importance ratios that are all below 3.
So each draw's ratio becomes the average over both cases, by their posterior chances. The ratios'
mean, and with it the LOO estimate, stays as it was, and their tail is that of the looking case.
"""

import numpy as np

from ppl_its.problem import Problem

_NEVER_LOOKS = 0.99  # a lapse rate
_FEWEST = 20  # draws, under which even their blends would tie


def summed_out(
    problem: Problem, log_likelihood: np.ndarray, lapse: np.ndarray, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """New `choices` (draws, N) and what they leave of each draw's total; nothing if not needed."""
    found, ends = log_likelihood.copy(), np.cumsum([0, *map(len, problem.chosen)])
    shares = (lapse > _NEVER_LOOKS).mean(0)
    doubtful = np.flatnonzero((shares > 0) & (shares < 1))
    for j in doubtful:
        rows, averaged = slice(ends[j], ends[j + 1]), lapse[:, j] > _NEVER_LOOKS
        if (~averaged).sum() < _FEWEST:  # Then the case of never looking supplies the tail.
            averaged = ~averaged
        ratios, varying = np.exp(-log_likelihood[:, rows]), np.flatnonzero(~averaged)
        # Two draws are blended, since copies of one would tie again.
        first, second = (
            rng.permutation(np.resize(rng.permutation(varying), len(found))) for _ in range(2)
        )
        blend = rng.random((len(found), 1))
        blends = blend * ratios[first] + (1 - blend) * ratios[second]
        both = averaged.mean() * ratios[averaged].mean(0) + (1 - averaged.mean()) * blends
        found[:, rows] = -np.log(both)
    if not len(doubtful):
        return {}
    # Prior sensitivity adds up the whole group, and needs the draw's own likelihood.
    return {"choices": found, "lapse_cases": (log_likelihood - found).sum(1)}
