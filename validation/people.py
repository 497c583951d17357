"""Start a learner from real people's searches of an 8 by 8 grid.

The data are from Wu, Schulz, Garvert, Meder and Schuck (2020), PLOS Computational Biology, and are
not part of this project; docs/results/people.md gives the two files' columns. Modelling choices are
made on maps 0 to 19, and the result is reported on maps 20 to 39.
"""

from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import multivariate_normal, t as student_t

import ppl_its as its

from common import (
    final_regret,
    mean_and_error,
    measured,
    parser,
    plus_minus,
    publish,
    ratio_and_error,
)

PAGE = "results/people.md"
STEPS, NOISE_SD, PER_MAP, REPEATS = 50, 2.0, 4, 3
LOGS = {True: "with rewards", False: "choices alone"}
MODELS = {
    "default": its.Expert(bias=None, lapse=None, learning=None),
    "fixed": its.Expert(bias=None, lapse=None),
}
CELLS = np.array(list(product(range(8), repeat=2)))


def fit_prior(maps: np.ndarray) -> its.Bandit:
    """The squared-exponential prior, with a little white noise, most likely to give `maps`."""
    distances = ((CELLS[:, None] - CELLS[None]) ** 2).sum(-1)
    gaps, best = maps - maps.mean(), (-np.inf, np.eye(64))
    for length, nugget in product(np.arange(1, 6, 0.25), (0.001, 0.01, 0.1)):
        shape = np.exp(-distances / (2 * length**2)) + nugget * np.eye(64)
        cov = shape * np.mean(gaps * np.linalg.solve(shape, gaps.T).T)
        best = max(best, (multivariate_normal.logpdf(gaps, cov=cov).sum(), cov), key=lambda x: x[0])
    return its.Bandit.independent(64, prior_mean=maps.mean(), prior_cov=best[1], noise_sd=NOISE_SD)


def replays(folder: Path, envs: range, people: int, rewards: bool) -> list[its.Replay]:
    """One for each kind of map. A map has `PER_MAP` episodes: trials 11 to 20 of some people."""
    truth = pd.read_csv(folder / "wu2020_true_means.csv").sort_values(["kind", "env", "x", "y"])
    trials = pd.read_csv(folder / "wu2020_trials.csv").query("round < 10 and 11 <= trial <= 20")
    rng, result = np.random.default_rng(0), []
    for kind, table in truth.groupby("kind"):
        maps, demos = table["true_mean"].to_numpy().reshape(-1, 64), []
        for env in envs:
            rounds = trials[(trials.kind == kind) & (trials.env == env)].groupby(
                ["subject", "task", "round"]
            )
            logs = [
                its.Demonstrations(8 * log.x + log.y, log.reward if rewards else None)
                for log in {key[0]: log for key, log in rounds if len(log) == 10}.values()
            ]
            for _ in range(PER_MAP):
                demos.append([logs[i] for i in rng.choice(len(logs), people, replace=False)])
        thetas = maps[envs].repeat(PER_MAP, axis=0)
        result.append(its.Replay(fit_prior(maps[:20]), thetas, demos, horizon=STEPS))
    return result


def regrets(worlds: list[its.Replay], out: Any, repeats: int, **options: Any) -> np.ndarray:
    """(methods, maps, runs): by default of partially informed TS, then of informed TS."""
    found = []
    for seed, world in enumerate(worlds):
        regret = final_regret(world, num_runs=repeats * len(world), seed=seed, out=out, **options)
        found += [runs.to_numpy() for _, runs in regret.groupby(regret["episode"] // PER_MAP)]
    return np.stack(found, axis=1)


def compared(worlds: list[its.Replay], expert: its.Expert, out: Any) -> dict[str, Any]:
    both = regrets(worlds, out, REPEATS, assume=expert)
    partial, informed = both.mean(-1)  # Runs on one map are not independent, so errors are by map.
    ratio, error = ratio_and_error(informed, partial)
    half = student_t.ppf(0.975, len(partial) - 1) * error
    return {
        "Partial": plus_minus(*mean_and_error(partial), 0),
        "Informed": plus_minus(*mean_and_error(informed), 0),
        "Ratio (95% interval)": f"**{ratio:.2f}** ({ratio - half:.2f} to {ratio + half:.2f})",
    } | {
        name: " → ".join(f"{np.quantile(x, level):.0f}" for x in both)
        for name, level in (("Medians", 0.5), ("95th percentiles", 0.95))
    }


def report(folder: Path, maps: range, out: Any) -> None:
    groups, rows = {1: "one person", 3: "three people"}, []
    for people, rewards in product(groups, LOGS):
        worlds = replays(folder, maps, people, rewards)
        rows += [
            {"Log": f"{groups[people]}, {LOGS[rewards]}", "Model": name}
            | compared(worlds, expert, out)
            for name, expert in MODELS.items()
        ]
    publish(PAGE, "people", rows)


def main() -> None:
    options = parser(__doc__)
    options.add_argument(
        "folder", type=Path, help="holds wu2020_trials.csv and wu2020_true_means.csv"
    )
    options.add_argument("--tuning", action="store_true", help="play maps 0 to 19 instead")
    given = options.parse_args()
    # The rows share their baselines, which a folder lets them compute once.
    with measured(PAGE, "people run"), TemporaryDirectory() as scratch:
        report(given.folder, range(20) if given.tuning else range(20, 40), given.keep or scratch)


if __name__ == "__main__":
    main()
