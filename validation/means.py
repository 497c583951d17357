"""How often the default model's 90% intervals hold each arm's mean, where noise is not Gaussian.

No constant of the model was chosen on these logs.
"""

import argparse
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
from scipy.special import softmax

import ppl_its as its

from common import converged, mean_and_error, measured, plus_minus, publish

PAGE = "results/intervals.md"
ARMS, ROWS = [*"abcde"], 300
Noise = Callable[[np.random.Generator, int], np.ndarray]  # each has the mean 0


def gaussian(rng: np.random.Generator, count: int, sd: float = 1.0) -> np.ndarray:
    return rng.normal(0, sd, count)


def losses(rng: np.random.Generator, count: int, chance: float = 0.05) -> np.ndarray:
    lost = rng.uniform(40, 120, count) * (rng.random(count) < chance)
    return rng.normal(size=count) + 80 * chance - lost


def lognormal(rng: np.random.Generator, count: int) -> np.ndarray:
    return rng.lognormal(0, 1.2, count) - np.exp(1.2**2 / 2)


def gamma(rng: np.random.Generator, count: int) -> np.ndarray:
    return rng.gamma(0.2, 10, count) - 2


# The first arm's noise, that of the others, and whether there is a context.
WORLDS: dict[str, tuple[Noise, Noise, bool]] = {
    "equal Gaussian noise": (gaussian, gaussian, False),
    "one arm ten times as noisy": (partial(gaussian, sd=10), gaussian, False),
    "one arm loses about 80 in 5% of pulls": (losses, gaussian, False),
    "every arm does, in 2%": (*[partial(losses, chance=0.02)] * 2, False),
    "one arm Gamma, of shape 0.2": (gamma, gaussian, False),
    "every arm log-normal, σ = 1.2": (lognormal, lognormal, False),
    "a context, and one arm ten times as noisy": (partial(gaussian, sd=10), gaussian, True),
    "a context, and one arm with those losses": (losses, gaussian, True),
}


def intervals(log: its.Log, bandit: its.Bandit, seed: int) -> np.ndarray:
    """(2, K): the ends for each arm's mean, at the context 1 if there is one."""
    post = converged(bandit, log.demos(), seed=seed)
    options = bandit.actions
    if options is None:
        options = bandit.expanded(log.options({"x": 1.0})["features"])
    return np.quantile(np.concatenate(post.theta) @ options.T, [0.05, 0.95], axis=0)


def one_log(first: Noise, others: Noise, context: bool, seed: int) -> tuple[np.ndarray, float]:
    """Whether each arm is covered, and the intervals' width over that with one noise sd."""
    rng = np.random.default_rng([2026, seed])
    means, slopes = rng.normal(20, 2, len(ARMS)), context * rng.normal(size=len(ARMS))
    liking = softmax(0.15 * (means + rng.normal(size=len(ARMS))))
    arms, x = rng.choice(len(ARMS), ROWS, p=liking), rng.normal(size=ROWS)
    noise = np.where(arms == 0, first(rng, ROWS), others(rng, ROWS))
    table = {"arm": np.array(ARMS)[arms], "x": x, "reward": means[arms] + slopes[arms] * x + noise}
    log = its.read_log(pd.DataFrame(table), arms=ARMS, context="x" if context else None)
    bandit, growth = log.bandit(), 1.0
    low, high = intervals(log, bandit, seed)
    if first is others is gaussian:
        plain = bandit.replace(noise_spread=0, prior_cov=1.0)
        growth = np.mean((high - low) / np.diff(intervals(log, plain, seed), axis=0))
    return (low < means + slopes) & (means + slopes < high), growth


def untried_is_covered(tried: int, spread: float, seed: int) -> bool:
    rng = np.random.default_rng([2027, tried, seed])
    means, arms = rng.normal(40, spread, tried + 1), np.arange(12 * tried) % tried
    table = pd.DataFrame({"arm": np.array(ARMS)[arms], "reward": rng.normal(means[arms])})
    log = its.read_log(table, arms=ARMS[: tried + 1])
    low, high = intervals(log, log.bandit(), seed)[:, -1]
    return bool(low < means[-1] < high)


def stores(seed: int) -> dict[str, float]:
    """The cover in the large and in the small stores."""
    rng = np.random.default_rng([2028, seed])
    scales = np.where(np.arange(20) < 4, 100.0, 1.0)
    gaps = 0.5 * rng.normal(size=(len(scales), 3))
    beliefs = gaps + 0.5 * rng.normal(size=gaps.shape)
    store = np.repeat(np.arange(len(scales)), 30)
    arm = (beliefs[store] + rng.gumbel(size=(len(store), 3))).argmax(1)
    means = scales[:, None] * (10 + gaps)
    rewards = rng.normal(means[store, arm], scales[store])
    table = pd.DataFrame({"store": store, "arm": arm, "reward": rewards})
    log = its.read_log(table, task_column="store")
    post = converged(log.bandit(), log.demos(), seed=seed)
    low, high = (post.summary()[end].to_numpy().reshape(means.shape) for end in ("low", "high"))
    hits = (low < means) & (means < high)
    return {"large": hits[:4].mean(), "small": hits[4:].mean()}


def task_scales(logs: int) -> None:
    found = pd.DataFrame(map(stores, range(logs)))
    row = {"logs": logs}
    row |= {f"cover, {size} stores": share(found[size]) for size in ("large", "small")}
    publish(PAGE, "scales", [row])


def share(hits: object) -> str:
    return plus_minus(*mean_and_error(hits), 2)


def noises(seeds: range) -> None:
    rows = []
    for name, world in WORLDS.items():
        hits, growth = map(np.array, zip(*(one_log(*world, seed) for seed in seeds), strict=True))
        rest = share(hits[:, 1:].mean(1))
        rows.append({"noise": name, "first arm": share(hits[:, 0]), "other arms": rest})
        print(rows[-1], flush=True)
        if world == (gaussian, gaussian, False):
            equal = (
                "Where the noise is equal, the average interval is "
                f"{growth.mean():.3f} times as wide as under a model that knows that."
            )
    publish(PAGE, "cover", rows)
    publish(PAGE, "equal", equal)


def untried(seeds: range) -> None:
    rows = [
        {"arms tried": tried}
        | {
            f"spread {name}": share([untried_is_covered(tried, spread, seed) for seed in seeds])
            for name, spread in (("1/3", 1 / 3), ("10", 10))
        }
        for tried in (1, 2, 4)
    ]
    publish(PAGE, "untried", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=30)
    parser.add_argument("parts", nargs="+", choices=["noises", "scales"])
    given = parser.parse_args()
    seeds = range(given.runs)
    if "noises" in given.parts:
        with measured(PAGE, "noises run"):
            noises(seeds)
    if "scales" in given.parts:
        with measured(PAGE, "means run"):
            untried(seeds)
            task_scales(len(seeds) // 5)


if __name__ == "__main__":
    main()
