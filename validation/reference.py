"""Set each method's regret beside independent values, and measure the gain with contexts."""

import math
from typing import Any

import numpy as np

import ppl_its as its

from common import final_regret, mean_and_error, parser, plus_minus, publish, ratio_and_error

RUNS, BASELINE_RUNS = 300, 3000
METHODS = ["uninformed", "partial", "exact", "nuts", "bootstrap", "laplace"]
# Mean and standard error by a separate implementation, from 10,000 runs of each baseline and 2,000
# of the rest. NUTS is held to the regret of exact draws wherever that is known.
REFERENCE = {
    its.Scenario(): [(37.3, 0.3), (34.1, 0.2), (10.2, 0.4), (10.2, 0.4), (8.1, 0.3), (27.2, 0.4)],
    its.Scenario(beta=1, lam=math.inf): [
        (37.3, 0.3),
        (31.1, 0.2),
        (23.8, 0.6),
        (23.8, 0.6),
        (23.6, 0.7),
        None,
    ],
    its.Scenario(lam=1): [(37.3, 0.3), (33.8, 0.2), None, (32.7, 0.5), (32.3, 0.5), None],
    its.Scenario(num_arms=20, dim=5): [
        (63.9, 0.3),
        (56.2, 0.3),
        (23.4, 0.6),
        (23.4, 0.6),
        (20.1, 0.5),
        (34.3, 0.5),
    ],
}


def contextual(keep: Any) -> None:
    rows = []
    for reward in ("gaussian", "bernoulli"):
        world = its.Scenario(num_arms=10, dim=5, contextual=True, horizon=200, reward=reward)
        partial, informed = final_regret(world, num_runs=100, out=keep).values
        rows.append(
            {
                "Reward": reward,
                "Rewards only": plus_minus(*mean_and_error(partial)),
                "Rewards and choices": plus_minus(*mean_and_error(informed)),
                "Ratio": plus_minus(*ratio_and_error(informed, partial), 2),
            }
        )
    publish("results/agent.md", "contextual", rows)


def main() -> None:
    options = parser(__doc__).parse_args()
    contextual(options.keep)
    rows, worst = [], 0.0
    for world, values in REFERENCE.items():
        known = {method: value for method, value in zip(METHODS, values, strict=True) if value}
        bandit = "linear" if world.dim else "5 arms"
        row = {"Bandit, β, 1/λ": f"{bandit}, {world.beta:g}, {1 / world.lam:g}"} | dict.fromkeys(
            METHODS, ""
        )
        for method, (expected, their_error) in known.items():
            runs = BASELINE_RUNS if method in METHODS[:2] else RUNS
            regret = final_regret(world, methods=[method], num_runs=runs, out=options.keep)
            mean, error = mean_and_error(regret[0])
            worst = np.maximum(worst, abs(mean - expected) / math.hypot(error, their_error))
            row[method] = f"{plus_minus(mean, error)} ({expected})"
        rows.append(row)
    publish("results/paper.md", "reference", rows)
    publish("results/paper.md", "reference gap", f"The largest gap is {worst:.1f} standard errors.")
    if not worst < 3:
        raise SystemExit("A regret is more than three standard errors from its reference.")


if __name__ == "__main__":
    main()
