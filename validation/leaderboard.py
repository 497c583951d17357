"""The leaderboard of docs/results/samplers.md: `its.benchmark` at its default sizes.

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
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from numpyro.infer import BarkerMH, autoguide

import ppl_its as its
from ppl_its.io import write_csv

import pymc_models
from common import DOCS, figure, machine, plus_minus, publish, save

PAGE = "results/samplers.md"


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
FIVE_ARMS = ["paper", "paper_careless", "paper_noisy", "sharp", "misjudged"]
# A sampler takes up to a minute to compile for each shape of problem, so without --all only these
# go past those five. The costliest come first, which makes the parts about equal.
EVERYWHERE = ["nuts", "BlackJAX NUTS", "NumPyro AutoNormal", "elliptical", "nutpie", "bootstrap"]
EVERYWHERE += ["laplace", "partial", "epsilon_greedy"]
# These fit again and again within a run, so they play fewer runs unless --all is given.
FEW_RUNS = {name: 20 for name in SAMPLERS if "Pathfinder" in name or "AutoNormal" in name}
# Errors and regrets are given as multiples of this sampler's.
STANDARD = "nuts"


def with_ratios(table: pd.DataFrame) -> pd.DataFrame:
    """Each row over the standard's on its problem. The two regrets are taken as independent."""
    problems = table.index.get_level_values("problem")
    standard = table.loc[STANDARD].loc[problems].set_axis(table.index)
    ratio = table.regret / standard.regret
    relative_error = np.hypot(table.regret_se / table.regret, standard.regret_se / standard.regret)
    return table.assign(
        error_ratio=table.energy_distance / standard.energy_distance,
        regret_ratio=ratio,
        regret_ratio_se=ratio * relative_error,
        regret_differs=np.abs(np.log(ratio)) > 2 * relative_error,
    )


def overview(table: pd.DataFrame) -> Figure:
    """A cell for each sampler and problem, in which a difference beyond noise is bold."""
    samplers, problems = (table.index.unique(level) for level in ("sampler", "problem"))
    panels = {
        "Energy distance, over that of nuts": (table.error_ratio, differs(table), 20),
        "Regret, over that of nuts": (table.regret_ratio, table.regret_differs, 4),
    }
    picture, axes = figure(2, 1, 10, 6)
    for ax, (title, (ratios, is_real, most)) in zip(axes.flat, panels.items(), strict=True):
        cells = ratios.unstack().reindex(index=samplers, columns=problems).dropna(how="all")
        ax.imshow(cells, cmap="RdBu_r", norm=LogNorm(1 / most, most), alpha=0.7, aspect="auto")
        for (sampler, problem), ratio in ratios.dropna().items():
            place = problems.get_loc(problem), cells.index.get_loc(sampler)
            weight = "bold" if is_real[sampler, problem] else "normal"
            ax.text(*place, f"{ratio:.1f}", ha="center", va="center", size=9, weight=weight)
        ax.set_xticks(range(len(problems)), problems, rotation=35, ha="right")
        ax.set_yticks(range(len(cells)), cells.index)
        ax.set_title(title)
    return picture


def differs(rows: pd.DataFrame) -> pd.Series:
    return rows.verdict.str.contains("differs")


def errors(rows: pd.DataFrame) -> dict[str, str]:
    """The cells on one sampler's draws, from its row for each problem. A baseline has none."""
    drawn = rows.dropna(subset="energy_distance")
    if drawn.empty:
        return {}
    worst = drawn.error_ratio.idxmax()
    cells = {
        "Differs": f"{differs(drawn).sum()} of {len(drawn)}",
        "Not converged": str(drawn.verdict.str.contains("not converged").sum()),
        "Largest error": f"{drawn.error_ratio[worst]:.1f} on `{worst}`",
    }
    costs = drawn.loc[FIVE_ARMS, ["gradients", "densities"]].mean()
    if costs.notna().all():
        cells["Gradients, densities"] = "{:.0f}, {:.0f}".format(*costs)
    return cells


def higher_regrets(rows: pd.DataFrame, shown: int = 3) -> str:
    lost = rows[rows.regret_differs & (rows.regret_ratio > 1)]
    words = [
        f"`{problem}` {plus_minus(row.regret_ratio, row.regret_ratio_se, 2)}"
        for problem, row in lost.nlargest(shown, "regret_ratio").iterrows()
    ]
    if len(lost) > shown:
        words.append(f"and {len(lost) - shown} more")
    return ", ".join(words)


def losses(table: pd.DataFrame) -> list[dict[str, str]]:
    """A row for each sampler, the most accurate on five arms first."""
    blank = dict.fromkeys(
        ["Differs", "Not converged", "Gradients, densities", "Largest error"], "–"
    )
    found = []
    for name, rows in table.groupby("sampler", sort=False):
        rows = rows.droplevel("sampler")
        cells = {"Sampler": name} | blank | errors(rows)
        cells["Where its regret is higher"] = higher_regrets(rows)
        if name == STANDARD:
            cells["Largest error"] = "1"
        found.append((np.nan_to_num(rows.error_ratio[FIVE_ARMS].mean(), nan=np.inf), cells))
    return [cells for _, cells in sorted(found, key=lambda pair: pair[0])]


def published(table: pd.DataFrame) -> None:
    """Times are left out, so that the rows may come from a busy machine."""
    ratios = with_ratios(table)
    publish(PAGE, "overview", save(overview(ratios), "leaderboard"))
    publish(PAGE, "losses", losses(ratios))
    publish(PAGE, "plots", save(its.plot_regret_against_error(table), "regret-against-error"))
    table = table.drop(columns=table.filter(like="second").columns)
    numbers = table.select_dtypes(float).map(lambda x: float(f"{x:.4g}"))
    write_csv(table.assign(**numbers), DOCS / "results" / "leaderboard.csv")
    others = ", ".join(f"{name} {version(name)}" for name in ("BlackJAX", "nutpie"))
    rows = "[leaderboard.csv](leaderboard.csv) has every row."
    publish(PAGE, "machine", f"Measured on {machine()}, {others}. {rows}")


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
        problems = [x for x in given.problems if meets_all or x in FIVE_ARMS]
        runs = None if given.all else FEW_RUNS.get(name)
        tables.append(its.benchmark({name: SAMPLERS[name]}, problems, out=given.out, num_runs=runs))
        print(f"Finished {name}, after {time.process_time():.0f} s of a core.", flush=True)
    if not given.part:
        published(pd.concat(tables))


if __name__ == "__main__":
    main()
