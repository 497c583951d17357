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
STEPS, NOISE_SD = 50, 2.0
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


def episodes(folder: Path, envs: range, people: int, per_map: int) -> list[Episode]:
    """For each map, `per_map` logs: trials 11 to 20 of `people` different people."""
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
            for _ in range(per_map):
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


def choose(folder: Path) -> its.Expert:
    """The candidate with the lowest mean ratio to partially informed TS on maps 0 to 19."""
    candidates = {
        f"`trust={trust}`": its.Expert(trust=trust) for trust in (0.4, its.Expert().trust, 0.95)
    }
    played = episodes(folder, range(20), people=1, per_map=2)
    baselines = {rewards: regrets(played, None, rewards).mean() for rewards in (True, False)}
    rows: list[dict[str, Any]] = []
    for name, expert in candidates.items():
        ratios = [regrets(played, expert, r).mean() / baseline for r, baseline in baselines.items()]
        rows.append({"Candidate": name, "With rewards": ratios[0], "Choices alone": ratios[1]})
    table = pd.DataFrame(rows)
    best = table.set_index("Candidate").mean(axis=1).idxmin()
    publish(PAGE, "people choice", table.round(2).replace(best, f"{best} (chosen)"))
    return candidates[best]


def report(folder: Path, expert: its.Expert, per_map: int = 4) -> None:
    rows = []
    for people, rewards in product((1, 3), (True, False)):
        played = episodes(folder, range(20, 40), people, per_map)
        partial, informed = (regrets(played, x, rewards) for x in (None, expert))
        # Episodes on one map are not independent, so the errors are over maps.
        by_map = [x.reshape(-1, per_map).mean(1) for x in (informed, partial)]
        ratio, error = ratio_and_error(*by_map)
        half = student_t.ppf(0.975, len(by_map[0]) - 1) * error
        low, high = ratio - half, ratio + half
        who = "one person" if people == 1 else "three people"
        rows.append(
            {
                "Log": f"{who}, {'with rewards' if rewards else 'choices alone'}",
                "Partial": plus_minus(*mean_and_error(by_map[1]), 0),
                "Informed": plus_minus(*mean_and_error(by_map[0]), 0),
                "Ratio (95% interval)": f"**{ratio:.2f}** ({low:.2f} to {high:.2f})",
                "95th percentiles": " → ".join(
                    f"{np.quantile(x, 0.95):.0f}" for x in (partial, informed)
                ),
            }
        )
    publish(PAGE, "people", rows)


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
