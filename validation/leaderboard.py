"""docs/results/leaderboard.md: `its.benchmark` at its default sizes.

To share the work, run `--part 0/2` and `--part 1/2` side by side with one `--out`, each on its own
core. Then run it without `--part`, which finds every row there and publishes them.
"""

import argparse
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import blackjax
import numpy as np
import pandas as pd
from numpyro.infer import BarkerMH, autoguide

import ppl_its as its
from ppl_its.io import write_csv

import pymc_models
from common import DOCS, machine, plus_minus, publish, save

PAGE = "results/leaderboard.md"


def nutpie(problem: its.FrozenProblem, seed: int) -> its.Draws:
    return pymc_models.sample(problem, seed, draws=1000)[0]


SAMPLERS: dict[str, Any] = {
    "nuts": "nuts",
    "elliptical": "elliptical",
    "exact": "exact",
    "bootstrap": "bootstrap",
    "bootstrap, Poisson": its.Bootstrap(weights="poisson"),
    "bootstrap, polished": its.Polished("bootstrap"),
    "laplace": "laplace",
    "variational": "variational",
    "nutpie": nutpie,
    "BlackJAX NUTS": its.from_blackjax(blackjax.nuts),
    "BlackJAX MALA": its.from_blackjax(blackjax.mala, step_size=0.01),
    "BlackJAX MCLMC": its.from_blackjax(blackjax.mclmc),
    "BlackJAX SGLD": its.from_blackjax(blackjax.sgld, step_size=0.003),
    "BlackJAX Pathfinder": its.from_blackjax(blackjax.pathfinder),
    "BlackJAX SMC": its.from_blackjax(blackjax.adaptive_tempered_smc, num_particles=100, steps=2),
    "NumPyro BarkerMH": its.from_numpyro(BarkerMH),
    "NumPyro AutoNormal": its.from_numpyro(autoguide.AutoNormal),
    "NumPyro AutoNormal, whitened": its.from_numpyro(autoguide.AutoNormal, coordinates="whitened"),
    "partial": "partial",
    "epsilon_greedy": "epsilon_greedy",
}
# The problems of each table.
GROUPS = {
    "five-arms": ["paper", "paper_careless", "paper_noisy", "sharp", "misjudged"],
    "other-shapes": ["paper_linear", "correlated", "many_arms", "clicks"],
    "inferred": ["trust_good", "trust_poor", "crowd"],
}
# A sampler takes up to a minute to compile for each shape of problem, so without --all only these
# go past the first group. The costliest come first, which makes the parts about equal.
EVERYWHERE = ["nuts", "BlackJAX NUTS", "NumPyro AutoNormal", "nutpie", "bootstrap", "laplace"]
EVERYWHERE += ["partial", "epsilon_greedy"]
# These fit again and again within a run, so they play fewer runs unless --all is given.
FEW_RUNS = {name: 20 for name in SAMPLERS if "Pathfinder" in name or "AutoNormal" in name}
# Regrets are given as multiples of this sampler's.
STANDARD = "nuts"
REGRETS = ("Regret, misjudged", "Regret")


def geometric_mean(rows: pd.DataFrame, name: str) -> tuple[float, float]:
    """Over the problems, with its standard error by the delta method."""
    values = rows[name]
    if not (values > 0).all():
        return values.mean(), np.sqrt((rows[f"{name}_se"] ** 2).sum()) / len(rows)
    mean = np.exp(np.log(values).mean())
    return mean, mean * np.sqrt(((rows[f"{name}_se"] / values) ** 2).sum()) / len(rows)


def regret_ratio(rows: pd.DataFrame, standard: pd.DataFrame) -> str:
    """The summed regret over the standard's on the same problems, taken as independent."""
    rows = rows.dropna(subset="regret")
    if rows.empty:
        return "–"
    both = (rows, standard.loc[rows.index])
    ratio = both[0]["regret"].sum() / both[1]["regret"].sum()
    variance = sum((x["regret_se"] ** 2).sum() / x["regret"].sum() ** 2 for x in both)
    return plus_minus(ratio, ratio * np.sqrt(variance), 2)


def three_digits(value: float, error: float) -> str:
    if np.isnan(value):
        return "–"
    return plus_minus(value, error, min(3, max(0, 2 - int(np.floor(np.log10(value or 1))))))


def summary(table: pd.DataFrame) -> list[dict[str, str]]:
    """A row for each sampler that serves any of these problems, the most accurate first."""
    found = []
    for name in table.index.unique("sampler"):
        rows = table.loc[name]
        drawn, played = rows.dropna(subset="energy_distance"), rows.dropna(subset="regret")
        if drawn.empty and played.empty:
            continue
        cells = {"Sampler": name, "Coordinates": "–", "Fits, runs": f"{len(drawn)}, {len(played)}"}
        headings = ("Differs", "Not converged", "Error", "Gradients", "Densities", "Seconds")
        cells |= dict.fromkeys(headings, "–")
        error = np.inf
        if len(drawn):
            error, error_se = geometric_mean(drawn, "energy_distance")
            cells |= {
                "Coordinates": ", ".join(drawn["coordinates"].unique()).replace("unknown", "–"),
                "Differs": str(drawn["verdict"].str.contains("differs").sum()),
                "Not converged": str(drawn["verdict"].str.contains("not converged").sum()),
                "Error": plus_minus(error, error_se, 3),
            }
            for cost in ("gradients", "densities", "seconds"):
                cells[cost.title()] = three_digits(*geometric_mean(drawn, cost))
        # Under a misjudged expert, regret is far larger, and a wrong posterior can lower it.
        for heading, part in rows.groupby(np.where(rows.index == "misjudged", *REGRETS)):
            cells[heading] = "1" if name == STANDARD else regret_ratio(part, table.loc[STANDARD])
        found.append((error, cells))
    return [cells for _, cells in sorted(found, key=lambda pair: pair[0])]


def published(table: pd.DataFrame) -> None:
    for group, problems in GROUPS.items():
        rows = summary(table[table.index.isin(problems, level="problem")])
        publish(PAGE, group, rows or "None of these was run.")
    pictures = [
        save(its.plot_error_against_cost(table), "error-against-cost"),
        save(its.plot_regret_against_error(table), "regret-against-error"),
    ]
    publish(PAGE, "plots", "\n\n".join(pictures))
    numbers = table.select_dtypes(float).map(lambda x: float(f"{x:.4g}"))
    write_csv(table.assign(**numbers), DOCS / "results" / "leaderboard.csv")
    others = ", ".join(f"{name} {version(name)}" for name in ("BlackJAX", "nutpie"))
    rows = "[leaderboard.csv](leaderboard.csv) has every row."
    publish(PAGE, "machine", f"Measured on a machine with {machine()}, {others}. {rows}")


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--out", type=Path, help="a folder for finished rows, to resume from")
    options.add_argument("--part", metavar="I/N", help="only the I-th share of N, counting from 0")
    options.add_argument("--samplers", nargs="+", choices=SAMPLERS, default=list(SAMPLERS))
    options.add_argument("--problems", nargs="+", choices=its.problems(), default=its.problems())
    options.add_argument("--all", action="store_true", help="every problem and run for everyone")
    given = options.parse_args()
    names = list(dict.fromkeys([STANDARD, *given.samplers]))
    if given.part:
        if given.out is None:
            options.error("--part needs --out")
        index, count = map(int, given.part.split("/"))
        names = [name for name in dict.fromkeys(EVERYWHERE + names) if name in names][index::count]
    tables = []
    for name in names:
        meets_all = given.all or name in EVERYWHERE
        problems = [x for x in given.problems if meets_all or x in GROUPS["five-arms"]]
        runs = None if given.all else FEW_RUNS.get(name)
        tables.append(its.benchmark({name: SAMPLERS[name]}, problems, out=given.out, num_runs=runs))
        print(f"Finished {name}, after {time.process_time():.0f} s of a core.", flush=True)
    if not given.part:
        published(pd.concat(tables))


if __name__ == "__main__":
    main()
