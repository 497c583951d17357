"""The regret of an agent whose log shows no units. It writes into docs/results/agent.md.

The baseline is conjugate Thompson sampling with a flat prior, which is told the true noise sd.
The same sampler is also run without being told, to show what that knowledge is worth.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

import ppl_its as its

ARMS = list("abcde")
STEPS, CHOICES, BASELINE_RUNS = 400, 40, 100


class Rewards(NamedTuple):
    level: float
    spread: float  # the sd of the arms' means
    noise: float


UNITS = {
    "0.001": Rewards(0.001, 0.0001, 0.0002),
    "55": Rewards(55, 5, 5),
    "a million": Rewards(1e6, 100, 50),
}
LOGS = ("random", "good", "one row")


def log_of(kind: str, means: np.ndarray, noise: float, rng: np.random.Generator) -> its.Log:
    if kind == "one row":
        arm = rng.integers(len(ARMS))
        table = pd.DataFrame({"arm": [ARMS[arm]], "reward": rng.normal(means[arm], noise)})
        return its.read_log(table, arms=ARMS)
    belief = (means - means.mean()) / means.std() + rng.normal(0, 0.2, len(ARMS))
    logits = 2 * belief if kind == "good" else 0 * belief
    chosen = (logits + rng.gumbel(size=(CHOICES, len(ARMS)))).argmax(1)
    return its.read_log(pd.DataFrame({"arm": np.array(ARMS)[chosen]}), arms=ARMS)


def baseline_regret(
    means: np.ndarray, noise: float, steps: int, rng: np.random.Generator, *, is_told: bool = True
) -> float:
    """The mean of many runs, each of which begins with one pull of every arm.

    Unless it `is_told` the noise, that has Jeffreys's prior, and two arms get a second pull first.
    """
    runs, gaps = np.arange(BASELINE_RUNS), means - means.max()
    counts = np.ones((BASELINE_RUNS, len(means)))
    sums = rng.normal(gaps, noise, counts.shape)
    squares = sums**2
    for freedom in range(steps - len(means)):
        arms = np.full(BASELINE_RUNS, freedom)
        if is_told or freedom >= 2:
            sd: np.ndarray | float = noise
            if not is_told:
                residual = (squares - sums**2 / counts).sum(1, keepdims=True)
                sd = np.sqrt(residual / rng.chisquare(freedom, residual.shape))
            arms = rng.normal(sums / counts, sd / np.sqrt(counts)).argmax(1)
        rewards = rng.normal(gaps[arms], noise)
        counts[runs, arms] += 1
        sums[runs, arms] += rewards
        squares[runs, arms] += rewards**2
    return float(counts.mean(0) @ -gaps)


def regrets(kind: str, rewards: Rewards, seed: int, steps: int = STEPS) -> tuple[float, float]:
    """The agent's and the baseline's in one world, in sds of the arms' means."""
    rng = np.random.default_rng(seed)
    means = rng.normal(rewards.level, rewards.spread, len(ARMS))
    log = log_of(kind, means, rewards.noise, rng)
    agent = its.Agent(log.bandit(), log.demos(), seed=seed)
    regret = 0.0
    for _ in range(steps):
        mean = means[ARMS.index(arm := agent.select())]
        agent.update(arm, rng.normal(mean, rewards.noise))
        regret += means.max() - mean
    baseline = baseline_regret(means, rewards.noise, steps, rng)
    return regret / rewards.spread, baseline / rewards.spread


def not_being_told(worlds: int) -> None:
    from common import plus_minus, publish, ratio_and_error

    rng, ratios = np.random.default_rng(0), []
    for rewards in UNITS.values():
        pairs = [
            [baseline_regret(means, rewards.noise, STEPS, rng, is_told=x) for x in (False, True)]
            for means in rng.normal(rewards.level, rewards.spread, (worlds, len(ARMS)))
        ]
        ratios.append(plus_minus(*ratio_and_error(*np.transpose(pairs)), 2))
    text = "A conjugate sampler that must learn the noise has {}, {} and {} in the three rows."
    publish("results/agent.md", "not told", text.format(*ratios))


def main() -> None:
    from common import measured, parser, plus_minus, publish, ratio_and_error

    options = parser(__doc__)
    options.add_argument("--runs", type=int, default=100)
    runs = options.parse_args().runs
    seeds = iter(range(20_000, 1_000_000))
    rows, found = [], {kind: [] for kind in LOGS}

    def ratio(pairs: list[tuple[float, float]]) -> str:
        return plus_minus(*ratio_and_error(*np.transpose(pairs)), 2)

    with measured("results/agent.md", "cold start run"):
        for name, rewards in UNITS.items():
            row = {"Rewards near": name, "Spread, noise": f"{rewards.spread:g}, {rewards.noise:g}"}
            for kind in LOGS:
                found[kind] += [regrets(kind, rewards, next(seeds)) for _ in range(runs)]
                row[kind.capitalize()] = ratio(found[kind][-runs:])
            rows.append(row)
            print(row, flush=True)
    in_all = {kind.capitalize(): ratio(pairs) for kind, pairs in found.items()}
    rows.append({"Rewards near": "all three", "Spread, noise": ""} | in_all)
    publish("results/agent.md", "cold start", rows)
    not_being_told(runs)


if __name__ == "__main__":
    main()
