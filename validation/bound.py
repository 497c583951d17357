"""Set Lemma 4.6 and Theorem 4.7 against simulation."""

import math

import ppl_its as its

from common import mean_and_error, parser, plus_minus, publish

# The lemma needs K ≥ log₂ T and α₁ < 1, so β must be far above the paper's experiments'.
WORLD = its.Scenario(num_arms=10, horizon=1000)
OVER = {"beta": [300, 3000], "lam": [1e4, math.inf], "num_demos": [10, 100]}
RUNS = 100


def main() -> None:
    options = parser(__doc__).parse_args()
    shared = {"over": OVER, "record_steps": 1, "out": options.keep}
    # The log does not depend on the learner, so its two figures come from many one-step runs.
    logs = its.sweep(WORLD.replace(horizon=1), methods=["partial"], num_runs=4000, **shared)
    sampler = its.Elliptical(transitions=10)
    played = its.sweep(WORLD, methods=[sampler], num_runs=RUNS, **shared)
    rows = []
    for setting in played[list(OVER)].stack(setting=list(OVER))["setting"].values:
        at = dict(zip(OVER, setting, strict=True))
        bound = its.regret_bound(10, 1000, int(at["num_demos"]), at["beta"], at["lam"])
        log, regret = logs.sel(at).squeeze(), played["regret"].sel(at).squeeze()

        def both(name: str, digits: int, bound: its.Bound = bound) -> str:
            return " / ".join(
                f"{getattr(x, name):.{digits}f}" for x in (bound.printed, bound.squared)
            )

        rows.append(
            {
                "β, λ, N": ", ".join(f"{x:g}" for x in setting),
                "P(A\\* ∉ U)": plus_minus(*mean_and_error(1 - log["best_shown"]), 4),
                "f₁": both("f1", 3),
                "E\\|U\\|": plus_minus(*mean_and_error(log["arms_shown"]), 3),
                "f₂": both("f2", 3),
                "Regret": plus_minus(*mean_and_error(regret), 3),
                "Theorem 4.7": both("regret", 0),
                "Remark 4.5": f"{bound.prior_free:.0f}",
            }
        )
    publish("results/paper.md", "bound", rows)


if __name__ == "__main__":
    main()
