"""Where in a run the bootstrap and the carried chain leave the posterior, and at what cost."""

import pandas as pd

import ppl_its as its

from common import final_regret, measured, parser, plus_minus, publish, ratio_and_error, save

PAGE = "results/samplers.md"
WORLD = its.Scenario(num_arms=5, horizon=300)
SAMPLERS = {"carried NUTS": "nuts", "bootstrap": "bootstrap"}
SETTINGS = {  # the world, and what the learner assumes if not the truth
    "β = 5, λ = 10, N = 10": (WORLD, None),
    "β = 5, λ = 1, N = 10": (WORLD.replace(lam=1.0), None),
    "β = 1, λ = 10, N = 10": (WORLD.replace(beta=1.0), None),
    "β = 5, λ = 10, N = 2": (WORLD.replace(num_demos=2), None),
    "β = 5, λ = 1 but taken for 10, N = 2": (
        WORLD.replace(lam=1.0, num_demos=2),
        its.Expert(beta=5.0, lam=10.0),
    ),
}


def cell(row: pd.Series, name: str) -> str:
    return plus_minus(row[name], row[f"{name}_se"], 2)


def main() -> None:
    out, rows = parser(__doc__).parse_args().keep, []
    with measured(PAGE, "along run"):
        for label, (world, assume) in SETTINGS.items():
            samplers = SAMPLERS if world is WORLD else {"bootstrap": "bootstrap"}
            steps = [1, 10, 50, 300]
            table = its.compare(world, samplers=samplers, steps=steps, assume=assume, seed=1)
            if world is WORLD:
                publish(PAGE, "along plot", save(its.plot_along(table), "along"))
            nuts, bootstrap = final_regret(
                world, methods=["nuts", "bootstrap"], assume=assume, num_runs=1000, seed=1, out=out
            )
            for name in samplers:
                row = {"Expert": label, "Sampler": name}
                row |= {f"Step {t}": cell(table.loc[name, t], "under_exploration") for t in steps}
                ratio = plus_minus(*ratio_and_error(bootstrap, nuts), 2)
                rows.append(row | {"Regret over NUTS's": ratio if name == "bootstrap" else ""})
        publish(PAGE, "along", rows)


if __name__ == "__main__":
    main()
