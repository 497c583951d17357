"""Whether a sales export with few conversions teaches the rate of each offer in each segment.

The exports are drawn here in NumPy, and not by the package: 2,000 rows, 12 reps, 8 offers, two text
columns and three numbers, and about 160 conversions. The prior was chosen on seed 0, and the docs
report seed 1.
"""

from functools import partial

import numpy as np
import pandas as pd
from scipy.optimize import brentq
from scipy.special import expit

import ppl_its as its

from common import converged, kept, mean_and_error, measured, parser, plus_minus, publish

PAGE = "results/intervals.md"
ROWS, REPS, OFFERS, SEGMENTS, REGIONS = 2000, 12, 8, 4, 5
NUMBERS = ["age", "tenure", "spend"]
SHARED = (1.0, 2.0)  # factors on what the columns do to all offers alike


def draw(rng: np.random.Generator, shared: float) -> tuple[pd.DataFrame, np.ndarray]:
    """The export, and each row's true rates (N, K). Only the segment changes the best offer."""
    segment, region = rng.integers(SEGMENTS, size=ROWS), rng.integers(REGIONS, size=ROWS)
    numbers, rep = rng.normal(size=(ROWS, len(NUMBERS))), np.arange(ROWS) % REPS
    merits = 0.3 * rng.normal(size=OFFERS) + 0.5 * rng.normal(size=(SEGMENTS, OFFERS))
    common = 0.5 * rng.normal(size=SEGMENTS)[segment] + 0.2 * rng.normal(size=REGIONS)[region]
    common += numbers @ (0.3 * rng.normal(size=len(NUMBERS)))
    errors = rng.uniform(0.1, 0.8, (REPS, 1, 1)) * rng.normal(size=(REPS, *merits.shape))
    logits = (rng.uniform(0.5, 3.0, (REPS, 1, 1)) * (merits + errors))[rep, segment]
    offer = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    linear = merits[segment] + shared * common[:, None]
    level = brentq(lambda x: expit(x + linear[range(ROWS), offer]).mean() - 0.08, -20, 20)
    rates = expit(level + linear)
    table = pd.DataFrame(numbers, columns=NUMBERS).assign(
        segment=[f"s{k}" for k in segment], region=[f"r{k}" for k in region], expert=rep, arm=offer
    )
    return table.assign(reward=rng.binomial(1, rates[range(ROWS), offer])), rates


def judge(seed: int, shared: float, number: int) -> dict[str, float]:
    table, rates = draw(np.random.default_rng([seed, number]), shared)
    log = its.read_log(table, context=["segment", "region", *NUMBERS], arms=range(OFFERS))
    bandit = log.bandit(curves=False)
    theta = np.concatenate(converged(bandit, log.demos(), seed=number).theta)
    covered, right = [], []
    for _, rows in table.groupby("segment"):
        draws = expit(bandit.encoding.encode(rows).features @ theta.T).mean(0)
        low, high = np.quantile(draws, [0.05, 0.95], axis=1)
        truth = rates[rows.index].mean(0)
        covered.append((low <= truth) & (truth <= high))
        right.append(draws.mean(1).argmax() == truth.argmax())
    found = {"conversions": table.reward.sum(), "90% intervals cover": np.mean(covered)}
    return found | {"best offer found": np.mean(right)}


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--seed", type=int, default=1)
    options.add_argument("--logs", type=int, default=6)
    given = options.parse_args()
    with measured(PAGE):
        rows = []
        for shared in SHARED:
            cases = [(given.seed, shared, number) for number in range(given.logs)]
            found = pd.DataFrame(kept(given.keep, f"export {x}", partial(judge, *x)) for x in cases)
            rows.append({"shared effects": f"× {shared:g}", "exports": given.logs})
            for name, values in found.items():
                rows[-1][name] = plus_minus(*mean_and_error(values), 2 * (name != "conversions"))
        publish(PAGE, "segments", rows)


if __name__ == "__main__":
    main()
