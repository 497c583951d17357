"""Accuracy, calibration, regret and cost of every sampler, over β, λ, N, d and online time."""

import math
import warnings
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.colors import LogNorm

import ppl_its as its

from common import (
    COLOURS,
    figure,
    final_regret,
    mean_and_error,
    measured,
    parser,
    plus_minus,
    publish,
    save,
)

PAGE = "results/samplers.md"
SAMPLERS: dict[str, Any] = {
    "nuts": "nuts",
    "exact": "exact",
    "elliptical": "elliptical",
    "grid": "grid",
    "bootstrap": "bootstrap",
    "as printed": its.Bootstrap(as_printed=True),
    "laplace": "laplace",
    "variational": "variational",
}
LOGS = 3


class Setting(NamedTuple):
    """Five independent arms, or 20 arms in `dim` dimensions."""

    beta: float = 5
    error: float = 0.1  # 1/λ
    rows: int = 10
    dim: int | None = None
    step: int = 0

    @property
    def expert(self) -> its.Expert:
        return its.Expert(beta=self.beta, lam=1 / self.error if self.error else math.inf)


AXES = {
    **{
        f"β = {beta}, 1/λ = {error}": Setting(beta, error)
        for beta, error in product((1, 5, 20), (0, 0.1, 1))
    },
    **{f"N = {rows}": Setting(rows=rows) for rows in (100, 1000)},
    **{f"d = {dim}": Setting(dim=dim) for dim in (2, 5, 20)},
    **{f"t = {step}": Setting(step=step) for step in (10, 100, 1000)},
}


def draw_problem(setting: Setting, seed: int) -> tuple[Any, ...]:
    """A world and a log, and the history of informed TS after `step` decisions."""
    rng = np.random.default_rng(seed)
    actions = rng.normal(size=(20, setting.dim)) if setting.dim else np.eye(5)
    bandit = its.Bandit(actions / np.linalg.norm(actions, axis=1, keepdims=True))
    theta, error = rng.normal(size=(2, bandit.dim))
    means, logits = (
        bandit.actions @ theta,
        setting.beta * bandit.actions @ (theta + setting.error * error),
    )
    arms = (logits + rng.gumbel(size=(setting.rows, len(means)))).argmax(1)
    demos = its.Demonstrations(arms, rng.normal(means[arms]), expert=setting.expert)
    pulled, rewards = [], []
    agent = its.Agent(bandit, demos, seed=seed) if setting.step else None
    while agent is not None and len(pulled) < setting.step:
        pulled.append(agent.select())
        rewards.append(rng.normal(means[pulled[-1]]))
        agent.update(pulled[-1], rewards[-1])
    return bandit, demos, its.History(pulled, rewards)


def comparisons() -> Iterator[pd.DataFrame]:
    # A small budget lets `exact` give up quickly where it would take seconds.
    samplers = SAMPLERS | {"exact": its.Exact(budget=0.1)}
    for (label, setting), seed in product(AXES.items(), range(LOGS)):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", its.InferenceWarning)  # The table records the same.
            table = its.compare(*draw_problem(setting, seed), samplers=samplers.values(), seed=seed)
        table.attrs = {}
        yield table.set_axis(pd.Index(samplers, name="sampler")).assign(setting=label).reset_index()


def accuracy() -> None:
    results = pd.concat(comparisons())
    doubtful = (~results["reference_converged"]).sum() // len(SAMPLERS)
    results = results[results["reference_converged"]].assign(
        worst=lambda x: x[["mean_error", "sd_error"]].max(axis=1),
        differs=lambda x: x["verdict"].str.contains("differs"),
    )
    draw_map(results)
    draw_cost(results)
    rows = []
    for name, table in results.dropna(subset="worst").groupby("sampler", sort=False):
        row = {"Sampler": name, "Served": len(table), "Differs": table["differs"].sum()}
        for column in ("mean_error", "sd_error", "prob_best_tv"):
            row[f"`{column}`"] = f"{table[column].median():.3f} ({table[column].max():.2f})"
        lost = table["under_exploration"].dropna()
        row["`under_exploration`"] = f"{lost.median():+.2f}" if len(lost) else ""
        rows.append(row | {"Effective draws a second": f"{table['ess_per_second'].median():,.0f}"})
    publish(PAGE, "accuracy", rows)
    total = len(AXES) * LOGS
    publish(
        PAGE,
        "left out",
        f"Of the {total} problems, {doubtful or 'none'} are left out "
        "because the reference was in doubt.",
    )


def draw_map(results: pd.DataFrame) -> None:
    picture, axes = figure(1, 2, 6, 6.5)
    panels = {
        "worst": "largest error of a mean or an sd, in sds",
        "prob_best_tv": "total variation of the chances of being best",
    }
    for ax, (column, title) in zip(axes[0], panels.items(), strict=True):
        cells = results.pivot_table(column, "setting", "sampler").reindex(
            index=AXES, columns=SAMPLERS
        )
        limits = (0.05, 1) if column == "worst" else (0.01, 0.3)
        ax.imshow(cells.clip(lower=limits[0]), cmap="YlOrRd", norm=LogNorm(*limits), aspect="auto")
        for (row, at), value in np.ndenumerate(cells.to_numpy()):
            shade = "white" if value > limits[1] / 2 else "black"
            ax.text(
                at,
                row,
                "–" if np.isnan(value) else f"{value:.2f}",
                ha="center",
                va="center",
                color=shade,
                size=9,
            )
        ax.set_xticks(range(len(SAMPLERS)), list(SAMPLERS), rotation=40, ha="right")
        ax.set_yticks(range(len(AXES)), list(AXES) if column == "worst" else [""] * len(AXES))
        ax.set_title(title, size=11)
    publish(PAGE, "map", save(picture, "sampler-map"))


def draw_cost(results: pd.DataFrame) -> None:
    picture, ((ax,),) = figure(1, 1, 7.5, 4.5)
    for name, table in results.groupby("sampler", sort=False):
        cost, error = 1e6 / table["ess_per_second"], table["worst"]
        ax.plot(cost, error, ".", color=COLOURS[name], alpha=0.3)
        ax.plot(
            cost.median(),
            error.median(),
            "o",
            color=COLOURS[name],
            ms=11,
            mec="white",
            label=name,
            zorder=3,
        )
    floor = results[["mean_error_floor", "sd_error_floor"]].max(axis=1).median()
    ax.axhline(floor, color="grey", ls="--", lw=1, label="noise floor")
    ax.set(
        xscale="log",
        yscale="log",
        xlabel="µs for each effective draw",
        ylabel="largest error of a mean or an sd",
    )
    picture.legend(loc="outside right center", frameon=False)
    publish(PAGE, "cost", save(picture, "sampler-cost"))


def calibration() -> None:
    rng = np.random.default_rng(0)

    def template(bandit: its.Bandit, expert: its.Expert, pulls: int = 0) -> tuple[Any, ...]:
        history = its.History(np.arange(pulls) % bandit.num_arms, np.zeros(pulls))
        return bandit, its.Demonstrations([0] * 10, [0] * 10, expert=expert), history

    good, five = its.Expert(beta=5, lam=10), its.Bandit.independent(5)
    rare = five.replace(reward="bernoulli", prior_mean=-5.8)
    for_clicks = ["nuts", "bootstrap", "laplace", "variational"]
    templates = {
        "5 arms, β = 5, λ = 10": (template(five, good), [x for x in SAMPLERS if x != "grid"]),
        "d = 2, β = 5, λ = 10": (
            template(its.Bandit(rng.normal(size=(10, 2)) / 2**0.5), good),
            ["grid", "bootstrap"],
        ),
        "5 arms, `Expert()`": (template(five, its.Expert()), ["nuts"]),
        "clicks, 50%, 100 pulls": (
            template(five.replace(reward="bernoulli"), good, 100),
            for_clicks,
        ),
        "clicks, 0.5%, 1000 pulls": (template(rare, good, 1000), for_clicks),
    }
    rows = []
    for label, (problem, names) in templates.items():
        row = {"Problem": label} | dict.fromkeys(SAMPLERS, "")
        for name in names:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", its.InferenceWarning)  # The verdict says the same.
                result = its.calibrate(
                    *problem, sampler=SAMPLERS[name], num_datasets=1000, num_draws=49
                )
            print(label, result.verdict, flush=True)
            word = (
                "pass"
                if result.passed
                else f"{result.missing} missing"
                if result.table["passed"].all()
                else "**fail**"
            )
            row[name] = f"{word} {result.table['max_deviation'].max():.2f}"
        rows.append(row)
    publish(PAGE, "calibration", rows)


def regret(keep: Any) -> None:
    worlds = {
        "5 arms, β = 5, 1/λ = 0.1": its.Scenario(),
        "5 arms, β = 1, 1/λ = 0": its.Scenario(beta=1, lam=math.inf),
        "5 arms, β = 20, 1/λ = 0.1": its.Scenario(beta=20),
        "5 arms, β = 5, 1/λ = 0.5": its.Scenario(lam=2),
        "5 arms, N = 100": its.Scenario(num_demos=100),
        "K = 10, d = 2": its.Scenario(num_arms=10, dim=2),
    }
    rows = []
    for label, world in worlds.items():
        methods = {name: x for name, x in SAMPLERS.items() if name != "grid" or world.dim}
        if world.beta > 5 or world.num_demos > 10:
            del methods["exact"]  # Its cost grows with Nβ², and one run out of budget voids a mean.
        regrets = final_regret(world, methods=methods, num_runs=100, out=keep)
        cells = {
            name: plus_minus(*mean_and_error(regrets.sel({"method": name}))) for name in methods
        }
        rows.append({"World": label} | dict.fromkeys(SAMPLERS, "") | cells)
    publish(PAGE, "regret", rows)


def why_laplace_explores() -> None:
    """An expert who always picks arm 0, after the learner has pulled that arm 100 times."""
    demos = its.Demonstrations([0] * 10, expert=its.Expert(beta=5, lam=10))
    history = its.History([0] * 100, 1 + np.tile([-1, 1], 50))
    rows = []
    for name in ("exact", "bootstrap", "laplace", "variational"):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", its.InferenceWarning)
            post = its.fit(
                its.Bandit.independent(5), demos, history, sampler=name, num_draws=25_000
            )
        others, figures = post.theta[..., 1:], post.diagnostics.extra
        rows.append(
            {
                "Sampler": name,
                "Mean of another arm": f"{others.mean():.2f}",
                "Its sd": f"{others.std():.2f}",
                "Chance of leaving arm 0": f"{1 - post.prob_best[0]:.4f}",
                "Pareto k̂": f"{figures['pareto_k']:.2f}" if "pareto_k" in figures else "",
            }
        )
    publish(PAGE, "wall", rows)


def main() -> None:
    keep = parser(__doc__).parse_args().keep
    with measured(PAGE):
        why_laplace_explores()
        accuracy()
        calibration()
        regret(keep)


if __name__ == "__main__":
    main()
