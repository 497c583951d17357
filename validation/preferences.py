"""How well the default model predicts new observers' choices, beside the `choix` package.

The data are the light-field comparisons of Adhikarla et al. (2017): lf_quality_pwcmps.csv of
github.com/mantiuk/pwcmp, as one row for each pair with the columns scene, expert, a, b and winner.
"""

from functools import partial
from pathlib import Path

import choix
import numpy as np
import pandas as pd
from scipy.special import log_expit

import ppl_its as its

from common import converged, kept_table, measured, parser, plus_minus, publish

PAGE = "results/people.md"
PENALTIES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0)
# The rule for new experts was chosen on this scene, so it is not reported.
TUNED_ON = "Car"


def winners_and_losers(table: pd.DataFrame, arms: list[str]) -> np.ndarray:
    sides = np.stack([pd.Index(arms).get_indexer(table[side]) for side in "ab"], axis=1)
    return np.where((table.winner == "a").to_numpy()[:, None], sides, sides[:, ::-1])


def bradley_terry(
    train: pd.DataFrame, test: pd.DataFrame, arms: list[str], penalty: float
) -> np.ndarray:
    """The log probability that `choix` gives each choice in `test`."""
    values = choix.opt_pairwise(len(arms), winners_and_losers(train, arms).tolist(), alpha=penalty)
    won, lost = values[winners_and_losers(test, arms)].T
    return log_expit(won - lost)


def scores(scene: pd.DataFrame) -> pd.DataFrame:
    """Each choice of every third observer, as predicted from the other observers."""
    held = scene.expert.isin(np.sort(scene.expert.unique())[::3])
    train, test = scene[~held].drop(columns="scene"), scene[held].drop(columns="scene")
    arms = sorted({*scene.a, *scene.b})
    log = its.read_log(train, arms=arms)
    post = converged(log.bandit(), log.demos())
    found = {str(penalty): bradley_terry(train, test, arms, penalty) for penalty in PENALTIES}
    ours = post.log_predictive(test).choice.to_numpy()
    return pd.DataFrame(found | {"ours": ours, "expert": test.expert.to_numpy()})


def main() -> None:
    options = parser(__doc__)
    options.add_argument("pairs", type=Path, help="the table of comparisons")
    given = options.parse_args()
    pairs = pd.read_csv(given.pairs)
    scenes = pairs[pairs.scene != TUNED_ON].groupby("scene")
    with measured(PAGE, "choix run"):
        found = {name: kept_table(given.keep, name, partial(scores, x)) for name, x in scenes}
    losses = -pd.concat({name: x.set_index("expert") for name, x in found.items()})
    # The baseline gets its best penalty in hindsight.
    penalty = losses.drop(columns="ours").mean().idxmin()
    gap = losses["ours"] - losses[penalty]
    # One observer's choices are not independent, so the error is that of a mean over clusters.
    totals = (gap - gap.mean()).groupby(level="expert").sum()
    error = totals.std() * np.sqrt(len(totals)) / len(gap)
    row = {
        "held-out choices": f"{len(gap):,}",
        "observers": len(totals),
        "ppl-its": f"{losses['ours'].mean():.4f}",
        f"choix, alpha={penalty}": f"{losses[penalty].mean():.4f}",
        "difference": plus_minus(gap.mean(), error, 4),
        "scenes won": f"{(gap.groupby(level=0).mean() < 0).sum()} of {len(scenes)}",
    }
    publish(PAGE, "choix", [row])


if __name__ == "__main__":
    main()
