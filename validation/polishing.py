"""The cheapest change to the paper's bootstrap that passes calibration, its cost and its regret."""

import math
import time
from functools import cache
from typing import Any

import numpy as np

import ppl_its as its

from common import machine, parser, plus_minus, publish, ratio_and_error

PAGE = "results/samplers.md"
WEIGHTS = {x: its.Bootstrap(weights=x) for x in ("exponential", "dirichlet", "poisson")}
LADDER = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
CHOOSING, CONFIRMING = 0, 1
WORLD, RUNS = its.Scenario(), 400


def problem(actions: np.ndarray, beta: float, error: float) -> tuple[Any, Any]:
    """A world and a log of ten decisions. Calibration keeps only their form."""
    rng, bandit = np.random.default_rng(0), its.Bandit(actions)
    theta, noise = rng.normal(size=(2, bandit.dim))
    arms = (beta * actions @ (theta + error * noise) + rng.gumbel(size=(10, len(actions)))).argmax(
        1
    )
    expert = its.Expert(beta=beta, lam=1 / error if error else math.inf)
    return bandit, its.Demonstrations(arms, rng.normal(actions[arms] @ theta), expert=expert)


FEATURES = np.random.default_rng(0).normal(size=(20, 5))
ARMS = {"5 arms": np.eye(5), "linear": FEATURES / np.linalg.norm(FEATURES, axis=1, keepdims=True)}
# The sharper expert comes first, since the search leaves a setting at its first failure.
PROBLEMS = {
    f"{name}, β = {beta}, 1/λ = {error}": problem(actions, beta, error)
    for beta, error in ((20, 0), (5, 0.1))
    for name, actions in ARMS.items()
}


@cache
def calibrated(sampler: Any, label: str, seed: int) -> its.Calibration:
    result = its.calibrate(*PROBLEMS[label], sampler=sampler, num_draws=49, seed=seed)
    print(f"{label}, seed {seed}: {result.verdict}", flush=True)
    return result


def cheapest() -> tuple[its.Polished, str]:
    failures = []
    for sampler in (its.Polished(steps=steps) for steps in LADDER):
        trials = ((x, seed) for seed in (CHOOSING, CONFIRMING) for x in PROBLEMS)
        failed = next((x for x in trials if not calibrated(sampler, *x).passed), None)
        if failed is None:
            return sampler, "; ".join(failures) or "none"
        failures.append(f"{sampler.steps} ({failed[0]}, seed {failed[1]})")
    raise RuntimeError(f"no setting passes: {failures}")


def cell(result: its.Calibration) -> str:
    return f"{'pass' if result.passed else '**fail**'} {result.table['max_deviation'].max():.2f}"


def played(sampler: Any) -> tuple[np.ndarray, float]:
    """Each run's regret, and the CPU time of them all without compiling."""
    options = {"method": sampler, "record_steps": [WORLD.horizon]}
    its.simulate(WORLD, num_runs=2, **options)
    started = time.process_time()
    regret = its.simulate(WORLD, num_runs=RUNS, **options)["regret"].values.ravel()
    return regret, time.process_time() - started


def main() -> None:
    parser(__doc__).parse_args()
    best, failures = cheapest()
    samplers = {x.name: x for x in (*WEIGHTS.values(), best)}
    rows = [
        {"Problem": label}
        | {name: cell(calibrated(x, label, CONFIRMING)) for name, x in samplers.items()}
        for label in PROBLEMS
    ]
    publish(PAGE, "polished calibration", rows)
    print(f"These failed: {failures}.")
    publish(PAGE, "polished choice", f"The fewest moves that pass are **{best.steps}**.")

    samplers["nuts"] = "nuts"
    table = its.compare(*PROBLEMS["5 arms, β = 5, 1/λ = 0.1"], samplers=samplers, reference="exact")
    runs = {name: played(sampler) for name, sampler in samplers.items()}
    papers, unit = runs["bootstrap"]
    rows = [
        {
            "Sampler": name,
            **{f"`{x}`": f"{table[x][name]:.2f}" for x in ("mean_error", "sd_error")},
            **{f"`{x}`": f"{table[x][name]:.0f}" for x in ("gradients", "densities")},
            "CPU time over the paper's": f"{seconds / unit:.1f}",
            "Regret over the paper's": plus_minus(*ratio_and_error(regret, papers), 2),
        }
        for name, (regret, seconds) in runs.items()
    ]
    publish(PAGE, "polished cost", rows)
    publish(PAGE, "polished machine", f"Measured on {machine()}.")


if __name__ == "__main__":
    main()
