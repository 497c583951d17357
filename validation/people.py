"""Start a learner from real people's searches of an 8 by 8 grid.

The data are from Wu, Schulz, Garvert, Meder and Schuck (2020), PLOS Computational Biology, and are
not part of this project; docs/trust.md gives the two files' columns. Every modelling choice is made
on maps 0 to 19, and the result is reported on maps 20 to 39.
"""

from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.stats import multivariate_normal, t as student_t
from threadpoolctl import threadpool_limits

import ppl_its as its

from common import mean_and_error, parser, plus_minus, publish, ratio_and_error, timed

PAGE = "trust.md"
STEPS, NOISE_SD, PER_MAP = 50, 2.0, 4
LOGS = {True: "with rewards", False: "choices alone"}
TRUSTS = (0.1, 0.4, its.Expert().trust)
CELLS = np.array(list(product(range(8), repeat=2)))


class Episode(NamedTuple):
    seed: int
    bandit: its.Bandit
    means: np.ndarray
    logs: list[pd.DataFrame]


def fit_prior(maps: np.ndarray) -> its.Bandit:
    """The squared-exponential prior, with a little white noise, most likely to give `maps`."""
    distances = ((CELLS[:, None] - CELLS[None]) ** 2).sum(-1)
    gaps, best = maps - maps.mean(), (-np.inf, np.eye(64))
    for length, nugget in product(np.arange(1, 6, 0.25), (0.001, 0.01, 0.1)):
        shape = np.exp(-distances / (2 * length**2)) + nugget * np.eye(64)
        cov = shape * np.mean(gaps * np.linalg.solve(shape, gaps.T).T)
        best = max(best, (multivariate_normal.logpdf(gaps, cov=cov).sum(), cov), key=lambda x: x[0])
    return its.Bandit.independent(64, prior_mean=maps.mean(), prior_cov=best[1], noise_sd=NOISE_SD)


def episodes(folder: Path, envs: range, people: int) -> list[Episode]:
    """For each map, `PER_MAP` logs: trials 11 to 20 of `people` different people."""
    truth = pd.read_csv(folder / "wu2020_true_means.csv").sort_values(["kind", "env", "x", "y"])
    trials = pd.read_csv(folder / "wu2020_trials.csv").query("round < 10 and 11 <= trial <= 20")
    trials = trials.assign(arm=8 * trials.x + trials.y)
    rng, result = np.random.default_rng(0), []
    for kind, table in truth.groupby("kind"):
        maps = table["true_mean"].to_numpy().reshape(-1, 64)
        bandit = fit_prior(maps[:20])
        for env in envs:
            rounds = trials[(trials.kind == kind) & (trials.env == env)].groupby(
                ["subject", "task", "round"]
            )
            logs = list({key[0]: log for key, log in rounds if len(log) == 10}.values())
            for _ in range(PER_MAP):
                chosen = [logs[i] for i in rng.choice(len(logs), people, replace=False)]
                result.append(Episode(len(result), bandit, maps[env], chosen))
    return result


def regret(episode: Episode, expert: its.Expert | None, rewards: bool) -> float:
    """Of informed TS, or without an `expert` of partially informed TS."""
    logs = [(log.arm, log.reward if rewards else None) for log in episode.logs]
    if expert is None:
        whole = pd.concat(episode.logs)
        history = its.History(whole.arm, whole.reward) if rewards else None
        # With no choices to weigh, the bootstrap draws exactly from the conjugate posterior.
        agent = its.Agent(episode.bandit, history=history, sampler="bootstrap", seed=episode.seed)
    else:
        demos = [its.Demonstrations(*log, expert=expert) for log in logs]
        agent = its.Agent(episode.bandit, demos, seed=episode.seed)
    total = 0.0
    for noise in np.random.default_rng(episode.seed).normal(0, NOISE_SD, STEPS):
        arm = agent.select()
        agent.update(arm, episode.means[arm] + noise)
        total += episode.means.max() - episode.means[arm]
    return total


def regrets(played: list[Episode], expert: its.Expert | None, rewards: bool) -> np.ndarray:
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(2) as pool:
        return np.array(list(pool.map(lambda episode: regret(episode, expert, rewards), played)))


def choose(folder: Path) -> dict[bool, float]:
    """With and without rewards, the trust that has the least regret on maps 0 to 19."""
    played, rows, chosen = episodes(folder, range(20), people=1), [], {}
    for rewards, label in LOGS.items():
        means = {x: regrets(played, its.Expert(trust=x), rewards).mean() for x in TRUSTS}
        chosen[rewards] = min(means, key=means.__getitem__)
        row = {"Log": label, "Partial": f"{regrets(played, None, rewards).mean():.0f}"}
        for trust, mean in means.items():
            row[f"trust = {trust}"] = f"{mean:.0f}" + " (chosen)" * (trust == chosen[rewards])
        rows.append(row)
    publish(PAGE, "people choice", rows)
    return chosen


def compared(played: list[Episode], trust: float, rewards: bool) -> dict[str, Any]:
    partial, informed = (regrets(played, x, rewards) for x in (None, its.Expert(trust=trust)))
    # Episodes on one map are not independent, so the errors are over maps.
    by_map = [x.reshape(-1, PER_MAP).mean(1) for x in (informed, partial)]
    ratio, error = ratio_and_error(*by_map)
    half = student_t.ppf(0.975, len(by_map[0]) - 1) * error
    who = "one person" if len(played[0].logs) == 1 else "three people"
    return {
        "Log": f"{who}, {LOGS[rewards]}",
        "Trust": trust,
        "Partial": plus_minus(*mean_and_error(by_map[1]), 0),
        "Informed": plus_minus(*mean_and_error(by_map[0]), 0),
        "Ratio (95% interval)": f"**{ratio:.2f}** ({ratio - half:.2f} to {ratio + half:.2f})",
    } | {
        name: " → ".join(f"{np.quantile(x, level):.0f}" for x in (partial, informed))
        for name, level in (("Medians", 0.5), ("95th percentiles", 0.95))
    }


def report(folder: Path, chosen: dict[bool, float]) -> None:
    one, three = (episodes(folder, range(20, 40), people) for people in (1, 3))
    rows = [compared(played, chosen[x], x) for played, x in product((one, three), LOGS)]
    publish(PAGE, "people", rows)
    wide = [x._replace(bandit=x.bandit.replace(prior_scale=1.5)) for x in one]
    rows = [
        {"Prior sd": label} | compared(played, its.Expert().trust, True)
        for label, played in (("as fitted", one), ("× 1.5", wide))
    ]
    publish(PAGE, "people default", rows)


def main() -> None:
    options = parser(__doc__)
    options.add_argument(
        "folder", type=Path, help="holds wu2020_trials.csv and wu2020_true_means.csv"
    )
    folder = options.parse_args().folder
    with timed(PAGE, "people run"):
        report(folder, choose(folder))


if __name__ == "__main__":
    main()
