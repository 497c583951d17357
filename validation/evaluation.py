"""How often `evaluate`'s intervals hold a policy's true value, and whether noise shows a lift.

The logs are drawn here in NumPy, and not by the package. The intervals were designed on seed 0, and
the docs report seed 1.
"""

import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

import ppl_its as its
from ppl_its.report.segments import Segments

from common import markdown, measured, parser, publish

PAGE = "results/evaluation.md"
ARMS, EXPERTS, ROWS = 4, 3, 600
SEGMENTS, SHARES = np.array(["small", "mid", "large"]), np.array([0.5, 0.3, 0.2])
ESTIMATORS = ["model", "ips", "snips", "dr"]
SHORT = {
    "sampler": its.NUTS(num_warmup=100, target_accept=0.8, transitions=1),
    "num_chains": 1,
    "num_draws": 150,
}


class World(NamedTuple):
    table: pd.DataFrame
    segment: np.ndarray  # (N,)
    values: np.ndarray  # (segments, K)


def draw(rng: np.random.Generator, clicks: bool, signal: bool = True) -> World:
    """Each expert has a keenness of their own, and a belief that is off by half the arms' sd."""
    merits = 0.5 * rng.normal(size=ARMS) + 0.5 * rng.normal(size=(len(SEGMENTS), ARMS))
    beliefs = merits + 0.35 * rng.normal(size=(EXPERTS, *merits.shape))
    keenness = rng.uniform(0.5, 2.0, EXPERTS)[:, None, None]
    linear = signal * (merits + 0.5 * rng.normal(size=(len(SEGMENTS), 1)))
    values = expit(linear - 2) if clicks else linear
    expert, segment = np.arange(ROWS) % EXPERTS, rng.choice(len(SEGMENTS), ROWS, p=SHARES)
    chances = softmax(keenness * beliefs, axis=2)[expert, segment]
    arm = (np.log(chances) + rng.gumbel(size=chances.shape)).argmax(1)
    mean = values[segment, arm]
    table = {"expert": expert, "segment": SEGMENTS[segment], "arm": arm}
    table["reward"] = rng.binomial(1, mean) if clicks else rng.normal(mean, 2.0)
    return World(pd.DataFrame(table).assign(p=chances[range(ROWS), arm]), segment, values)


def read(world: World, **options: str) -> its.Log:
    return its.read_log(world.table, context="segment", arms=range(ARMS), **options)


def fitted(log: its.Log, seed: int) -> its.Posterior:
    with warnings.catch_warnings(action="ignore"):  # One short chain never has 400 effective draws.
        return its.fit(log.bandit(), log.demos(), seed=seed, **SHORT)


def coverage(seed: int, clicks: bool, number: int) -> list[dict]:
    """Three policies on one log, with the expert model's propensities and with the true ones."""
    rng = np.random.default_rng([seed, clicks, number])
    world = draw(rng, clicks)
    policies = {
        "best arm for each segment": np.eye(ARMS)[world.values.argmax(1)],
        "one arm": np.eye(ARMS)[[0] * len(SEGMENTS)],
        "random chances": rng.dirichlet(np.ones(ARMS), len(SEGMENTS)),
    }
    logs = {"expert model": read(world), "logged": read(world, propensity_column="p")}
    posterior = fitted(logs["logged"], number)
    rows = []
    for source, log in logs.items():
        for name, chances in policies.items():
            with warnings.catch_warnings(record=True, action="always") as caught:
                table = its.evaluate(log, chances[world.segment], posterior=posterior)
            truth = SHARES @ (chances * world.values).sum(1)
            held = ((table.low <= truth) & (truth <= table.high))[ESTIMATORS]
            about = {"rewards": "clicks" if clicks else "numbers", "propensities": source}
            rows.append(
                about | {"policy": name, "log": number, "warned": bool(caught)} | held.to_dict()
            )
    return rows


def noise(seed: int, number: int) -> pd.Series:
    """Whether each estimator's interval for the lift lies above 0, where no arm is better."""
    log = read(draw(np.random.default_rng([seed, 2, number]), clicks=False, signal=False))
    posterior = fitted(log, number)
    options = {"posterior": posterior, "lift": True, "folds": 3, "seed": number}
    with warnings.catch_warnings(action="ignore"):
        lifts = its.evaluate(log, "informed", **options, **SHORT)
    report = Segments.of(log, posterior, 0.9).overall
    return pd.Series({**lifts.low[ESTIMATORS], "the report": report.low}) > 0


def summary(found: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """The policies on one log share its luck, so the standard errors are over logs."""
    keys = list(dict.fromkeys([*by, "rewards", "log"]))
    by_log = found.groupby(keys, sort=False)[[*ESTIMATORS, "warned"]].mean()
    groups = by_log.groupby(level=by, sort=False)
    return (groups.mean().map("{:.2f}".format) + groups.sem().map(" ± {:.2f}".format)).reset_index()


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--seed", type=int, default=1)
    options.add_argument("--logs", type=int, default=40)
    given = options.parse_args()
    with measured(PAGE):
        found = pd.DataFrame(
            row
            for clicks in (False, True)
            for number in range(given.logs)
            for row in coverage(given.seed, clicks, number)
        )
        tables = [summary(found, ["rewards", "propensities"]), summary(found, ["policy"])]
        publish(PAGE, "coverage", "\n\n".join(map(markdown, tables)))
        count = given.logs // 2
        lifted = sum(noise(given.seed, number) for number in range(count))
        publish(PAGE, "noise", [{name: f"{k} of {count}" for name, k in lifted.items()}])


if __name__ == "__main__":
    main()
