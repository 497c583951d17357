"""What each decision rule earns, and how safely the recommended one trusts an expert.

The rule and its trust were chosen between the settings of `--only tuning`, whose worlds are not
those that the docs report.
"""

from contextlib import nullcontext
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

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
from people import LOGS, regrets, replays
from trust import EXPERTS, FIVE, LINEAR

PAGE = "results/rules.md"
RULE, TRUST = its.Gittins(), 0.2
OTHER_RULES = ("thompson", "greedy", "ucb", "ids")


def ratio(values: Any, baseline: Any) -> str:
    return plus_minus(*ratio_and_error(values, baseline), 2)


def three(sweep: Any, world: Any, runs: int, **options: Any) -> tuple[np.ndarray, ...]:
    """The regrets of partially informed TS, of the rule without the choices, and with them."""
    (baseline,) = sweep(world, methods=["partial"], num_runs=runs).values
    options = {"policy": RULE, "assume": its.Expert(trust=TRUST)} | options
    return baseline, *sweep(world, num_runs=runs, **options).values


def tuning(sweep: Any) -> None:
    for patience, trust in product((0.1, 0.2), (0.2, 0.35, 0.5)):
        options = {"policy": its.Gittins(patience=patience), "assume": its.Expert(trust=trust)}
        found = (
            three(partial(sweep, seed=0), FIVE.replace(**EXPERTS[name]), 300, **options)
            for name in ("good", "random", "contrary")
        )
        print(patience, trust, [(ratio(x[2], x[0]), ratio(x[1], x[0])) for x in found], flush=True)


def safe(sweep: Any) -> None:
    rows = []
    for bandit, world, runs in (("5 arms", FIVE, 300), ("linear", LINEAR, 100)):
        for name, truth in EXPERTS.items():
            baseline, alone, informed = three(sweep, world.replace(**truth), runs)
            rows.append(
                {
                    "Bandit": bandit,
                    "Expert": name,
                    "Regret": plus_minus(*mean_and_error(informed)),
                    "Over partially informed TS": f"**{ratio(informed, baseline)}**",
                    "Over the rule without the choices": ratio(informed, alone),
                    "95th percentile (partial TS's)": "{:.0f} ({:.0f})".format(
                        *np.quantile([informed, baseline], 0.95, axis=1)
                    ),
                }
            )
    publish(PAGE, "safe", rows)


def horizons(sweep: Any) -> None:
    rows = []
    for horizon, told, runs in (
        (100, 100, 400),
        (10_000, 10_000, 20),
        (1000, 100, 60),
        (1000, 10_000, 60),
    ):
        row = {"T": f"{horizon:,}", "Told": f"{told:,}", "Runs": runs}
        for name, truth in EXPERTS.items():
            world = FIVE.replace(horizon=horizon, **truth)
            baseline, alone, informed = three(sweep, world, runs, assume_horizon=told)
            row[name] = f"{ratio(informed, baseline)} ({informed.mean() / alone.mean():.2f})"
        rows.append(row)
    publish(PAGE, "horizons", rows)


def every_rule(sweep: Any) -> None:
    rows = []
    for rule in OTHER_RULES:
        row = {"Rule": f"`{rule}`"}
        for name in ("good", "confident and ignorant"):
            baseline, alone, informed = three(
                sweep, FIVE.replace(**EXPERTS[name]), 100, policy=rule
            )
            row[f"{name}: rewards alone"] = ratio(alone, baseline)
            row[f"{name}: with choices"] = ratio(informed, baseline)
        rows.append(row)
    publish(PAGE, "rules", rows)


def best_arm(sweep: Any) -> None:
    world, rows = FIVE.replace(horizon=300), []
    options = {"policy": its.TopTwo(num_draws=400), "record": ["confidence", "simple_regret"]}
    learners = {
        "rewards alone": {"method": "partial"},
        "choices, competence known": {},
        "choices, competence inferred": {"assume": its.Expert(trust=TRUST)},
    }
    for name, learner in learners.items():
        result = its.simulate(world, num_runs=200, seed=1, **options, **learner)
        sure = result.confidence.values >= 0.95
        stopped, at = sure.any(1), sure.argmax(1)
        right = result.simple_regret.values[stopped, at[stopped]] == 0
        pulls = np.where(stopped, at, world.horizon)
        rows.append(
            {
                "Learner": name,
                "Median pulls": f"{np.median(pulls):.0f}",
                "Mean, counting at most 300": plus_minus(*mean_and_error(pulls)),
                "Stopped by 300": f"{stopped.mean():.0%}",
                "Right when it stopped": plus_minus(*mean_and_error(right), 3),
            }
        )
    publish(PAGE, "best arm", rows)


def people(folder: Path, out: Any) -> None:
    rows = []
    for count, rewards in product((1, 3), LOGS):
        worlds, expert = replays(folder, range(20, 40), count, rewards), its.Expert(trust=TRUST)
        (baseline,) = regrets(worlds, out, 1, methods=["partial"]).mean(-1)
        alone, informed = regrets(worlds, out, 1, policy=RULE, assume=expert).mean(-1)
        rows.append(
            {
                "Log": f"{'one person' if count == 1 else 'three people'}, {LOGS[rewards]}",
                "Over partially informed TS": ratio(informed, baseline),
                "Over the rule without the choices": ratio(informed, alone),
            }
        )
    publish(PAGE, "people", rows)


def main() -> None:
    parts = {part.__name__: part for part in (safe, horizons, every_rule, best_arm)}
    options = parser(__doc__)
    options.add_argument("--only", action="append", choices=[*parts, "tuning", "people"])
    options.add_argument("--people", type=Path, help="the folder that people.py takes")
    given = options.parse_args()
    chosen = given.only or [*parts, "people"]
    with nullcontext() if given.only else measured(PAGE), TemporaryDirectory() as scratch:
        sweep = partial(final_regret, seed=1, out=given.keep or scratch)
        for name, part in (parts | {"tuning": tuning}).items():
            if name in chosen:
                part(sweep)
        if given.people and "people" in chosen:
            people(given.people, given.keep or scratch)


if __name__ == "__main__":
    main()
