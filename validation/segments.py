"""Whether a sales export with few conversions teaches the rate of each offer in each segment.

The exports are drawn here in NumPy, and not by the package: 2,000 rows, 12 reps, 8 offers, two text
columns and three numbers, and about 160 conversions.
"""

import warnings

import numpy as np
import pandas as pd
from scipy.special import expit

import ppl_its as its

from common import mean_and_error, parser, plus_minus, publish, timed

PAGE = "files.md"
ROWS, REPS, OFFERS, SEGMENTS, REGIONS = 2000, 12, 8, 4, 5
NUMBERS = ["age", "tenure", "spend"]
SHORT = {"sampler": its.NUTS(num_warmup=100, target_accept=0.8, transitions=1), "num_chains": 1}


def draw(rng: np.random.Generator) -> tuple[pd.DataFrame, np.ndarray]:
    """The export, and each row's true rates (N, K). Only the segment changes the best offer."""
    segment, region = rng.integers(SEGMENTS, size=ROWS), rng.integers(REGIONS, size=ROWS)
    numbers, rep = rng.normal(size=(ROWS, len(NUMBERS))), np.arange(ROWS) % REPS
    merits = 0.3 * rng.normal(size=OFFERS) + 0.5 * rng.normal(size=(SEGMENTS, OFFERS))
    common = 0.5 * rng.normal(size=SEGMENTS)[segment] + 0.2 * rng.normal(size=REGIONS)[region]
    common += numbers @ (0.3 * rng.normal(size=len(NUMBERS)))
    errors = rng.uniform(0.1, 0.8, (REPS, 1, 1)) * rng.normal(size=(REPS, *merits.shape))
    logits = (rng.uniform(0.5, 3.0, (REPS, 1, 1)) * (merits + errors))[rep, segment]
    offer = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    linear = merits[segment] + common[:, None]
    rates = expit(linear - linear[range(ROWS), offer].mean() - 2.7)
    table = pd.DataFrame(numbers, columns=NUMBERS).assign(
        segment=[f"s{k}" for k in segment], region=[f"r{k}" for k in region], expert=rep, arm=offer
    )
    return table.assign(reward=rng.binomial(1, rates[range(ROWS), offer])), rates


def judge(seed: int, number: int) -> dict[str, float]:
    table, rates = draw(np.random.default_rng([seed, number]))
    log = its.read_log(table, context=["segment", "region", *NUMBERS], arms=range(OFFERS))
    with warnings.catch_warnings(action="ignore"):  # One short chain never has 400 effective draws.
        theta = its.fit(log.bandit(), log.demos(), num_draws=200, seed=number, **SHORT).theta[0]
    covered, right = [], []
    for _, rows in table.groupby("segment"):
        draws = expit(log._encoding.encode(rows).features @ theta.T).mean(0)
        low, high = np.quantile(draws, [0.05, 0.95], axis=1)
        truth = rates[rows.index].mean(0)
        covered.append((low <= truth) & (truth <= high))
        right.append(draws.mean(1).argmax() == truth.argmax())
    found = {"conversions": table.reward.sum(), "90% intervals cover": np.mean(covered)}
    return found | {"best offer found": np.mean(right)}


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--seed", type=int, default=1)
    options.add_argument("--logs", type=int, default=8)
    given = options.parse_args()
    with timed(PAGE):
        found = pd.DataFrame(judge(given.seed, number) for number in range(given.logs))
        row = {
            k: plus_minus(*mean_and_error(x), 2 * (k != "conversions")) for k, x in found.items()
        }
        publish(PAGE, "segments", [{"exports": given.logs} | row])


if __name__ == "__main__":
    main()
