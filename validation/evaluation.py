"""How often `evaluate`'s intervals hold a policy's true value, and whether noise shows a lift.

The logs are drawn here in NumPy, and not by the package. The intervals were designed on seed 0, and
the docs report seed 1. The adaptive weights were designed on other worlds too.
"""

import argparse
import warnings
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

import ppl_its as its
from ppl_its.report.segments import Segments

import journals
from common import converged, kept, markdown, measured, parser, publish
from journals import ESTIMATORS

PAGE = "results/evaluation.md"
ARMS, EXPERTS, ROWS = 4, 3, 600
SEGMENTS, SHARES = np.array(["small", "mid", "large"]), np.array([0.5, 0.3, 0.2])


# Each is (the arms' means, steps, clicks, batch, context, tilt).
DESIGNED_ON = [
    ((0, 0.3), 1000),
    ((0, 0.3, 0.6), 600),
    ((0, 1.0), 500),
    ((0, 0.1), 500),
    ((0, 0.15, 0.3), 1000, False, 100),
    ((0, 0.5), 1000, False, 50),
    ((0.1, 0.2), 1000, True),
    ((0.03, 0.05, 0.07), 2000, True, 100),
    ((0, 0.3), 900, False, 1, "segment", 0.3),
    ((0, 0.3), 900, False, 10, "number", 0.4),
    ((0.15, 0.25), 900, True, 30, "segment", 0.08),
    ((5, 5.3), 2000),
    ((0, 0.2, 0.25, 0.3, 0.4), 800),
    ((0, 0.8, 1.5), 300),
    ((0, 0, 0), 600, False, 20),
    ((-2, -1.7, -1.6), 1500, False, 250),
    ((0.3, 0.4, 0.5), 700, True),
    ((0.02, 0.04), 3000, True, 200),
    ((0, 0.2, 0.4), 1200, False, 40, "segment", 0.25),
    ((1, 1.4), 600, False, 1, "number", 0.3),
    ((0.2, 0.25, 0.35), 1200, True, 1, "segment", 0.05),
]
REPORTED = [
    ((0, 0.3), 2500),
    ((0.1, 0.3, 0.35, 0.5), 1000),
    ((-0.5, 0.2, 0.9), 400),
    ((0.5, 0.5), 800, False, 10),
    ((-1, -0.7, -0.5), 1200, False, 200),
    ((0.4, 0.5, 0.55), 800, True),
    ((0.03, 0.06), 2500, True, 125),
    ((0, 0.3, 0.35), 1000, False, 25, "segment", 0.2),
    ((0.2, 0.5), 700, False, 1, "number", 0.35),
    ((0.1, 0.15, 0.2), 1200, True, 5, "segment", 0.04),
]
FITTED = journals.World((0, 0.3, 0.3), 1000, batch=10)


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


def read(world: World, propensity_column: str = "") -> its.Log:
    return its.read_log(
        world.table, context="segment", arms=range(ARMS), propensity_column=propensity_column
    )


def fitted(log: its.Log, seed: int) -> its.Posterior:
    return converged(log.bandit(), log.demos(), seed=seed)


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


def noise(seed: int, number: int) -> dict[str, bool]:
    """Whether each estimator's interval for the lift lies above 0, where no arm is better."""
    log = read(draw(np.random.default_rng([seed, 2, number]), clicks=False, signal=False))
    posterior = fitted(log, number)
    options = {"posterior": posterior, "lift": True, "folds": 3, "seed": number}
    lifts = its.evaluate(log, "informed", **options)
    report = Segments.of(log, posterior, 0.9).overall
    return (lifts.low[ESTIMATORS] > 0).to_dict() | {"the report": report.low > 0}


def summary(found: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """The policies on one log share its luck, so the standard errors are over logs."""
    keys = list(dict.fromkeys([*by, "rewards", "log"]))
    by_log = found.groupby(keys, sort=False)[[*ESTIMATORS, "warned"]].mean()
    groups = by_log.groupby(level=by, sort=False)
    return (groups.mean().map("{:.2f}".format) + groups.sem().map(" ± {:.2f}".format)).reset_index()


def described(world: journals.World) -> dict[str, str]:
    rewards = "clicks" if world.clicks else "numbers"
    means = ", ".join(f"{mean:g}" for mean in world.means)
    return {
        "arms": f"{rewards}: {means}",
        "steps, batch": f"{world.steps}, {world.batch}",
        "context": world.context or "none",
    }


def covered(found: pd.DataFrame) -> dict[str, str]:
    """Among all the results, and in brackets among those without a warning."""
    quiet = found[~found.warned]
    cells = {x: f"{found[x].mean():.2f}" for x in ESTIMATORS}
    if len(quiet):
        cells = {x: f"{cell} ({quiet[x].mean():.2f})" for x, cell in cells.items()}
    return cells | {
        "warned": f"{found.warned.mean():.2f}",
        "error": f"{quiet.error.mean():+.3f}" if len(quiet) else "",
        "width": f"{found.width.median():.3f}",
    }


@measured(PAGE, "journals run")
def adaptive_logs(given: argparse.Namespace) -> None:
    tables = {"worst": [], "worst, plain weights": []}
    for number, settings in enumerate(REPORTED if given.seed else DESIGNED_ON):
        world = journals.World(*settings)
        rng = np.random.default_rng([given.seed, 3, number])
        found = journals.outcomes(world, given.journals, rng)
        for case, rows in tables.items():
            rows.append(described(world) | covered(found[found.case == case]))
    publish(PAGE, "worst", tables["worst"])
    publish(PAGE, "plain", tables["worst, plain weights"])


def fitted_journal(table: pd.DataFrame, number: int) -> dict[str, float]:
    log = its.read_log(table)
    posterior = fitted(log, number)
    with warnings.catch_warnings(record=True, action="always") as caught:
        values = its.evaluate(log, "0", posterior=posterior)
    warned = any(x.category is its.InferenceWarning for x in caught)
    return journals.score(values, FITTED.means[0], warned)


@measured(PAGE, "fitted run")
def fitted_journals(given: argparse.Namespace) -> None:
    """The whole of `evaluate`, with the log's default model."""
    played = journals.play(FITTED, given.journals // 4, np.random.default_rng([given.seed, 4]))
    rows = [
        kept(given.keep, f"journal {given.seed, number}", partial(fitted_journal, table, number))
        for number, (table, _) in enumerate(played)
    ]
    publish(PAGE, "fitted", [described(FITTED) | covered(pd.DataFrame(rows))])


@measured(PAGE)
def experts_logs(given: argparse.Namespace) -> None:
    cases = [(given.seed, clicks, n) for clicks in (False, True) for n in range(given.logs)]
    each = [kept(given.keep, f"log {x}", partial(coverage, *x)) for x in cases]
    found = pd.DataFrame(row for rows in each for row in rows)
    tables = [summary(found, ["rewards", "propensities"]), summary(found, ["policy"])]
    publish(PAGE, "coverage", "\n\n".join(map(markdown, tables)))
    cases = [(given.seed, number) for number in range(given.logs // 2)]
    lifted = pd.DataFrame(kept(given.keep, f"noise {x}", partial(noise, *x)) for x in cases).sum()
    publish(PAGE, "noise", [{name: f"{k} of {len(cases)}" for name, k in lifted.items()}])


def main() -> None:
    studies = {"experts": experts_logs, "journals": adaptive_logs, "fitted": fitted_journals}
    options = parser(__doc__)
    options.add_argument("studies", nargs="+", choices=studies)
    options.add_argument("--seed", type=int, default=1, help="0 takes the design's worlds too")
    options.add_argument("--logs", type=int, default=20)
    options.add_argument("--journals", type=int, default=400)
    given = options.parse_args()
    for name in given.studies:
        studies[name](given)


if __name__ == "__main__":
    main()
