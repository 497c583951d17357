"""Rerun Figures 1 to 6 of Hao et al. (2023), and judge each claim of Section 6."""

from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

from claims import (
    BANDITS,
    BETAS,
    DELIBERATE,
    EPSILONS,
    ERRORS,
    ESTIMATED,
    FITTED,
    LAMS,
    LINEAR,
    PERFECT,
    PLANE,
    PLANE_BETAS,
    PLANE_RUNS,
    RUNS,
    verdicts,
)
from common import COLOURS, figure, final_regret, mean_and_error, measured, parser, publish, save

PAGE = "results/paper.md"
METHODS = ["uninformed", "partial", "bootstrap", "nuts"]


def run(sweep: Any) -> dict[Any, Any]:
    """Final regrets for each figure."""
    results: dict[Any, Any] = {}
    for name, world in BANDITS.items():
        results[1, name] = sweep(world, over={"lam": LAMS[:2], "beta": BETAS}, methods=METHODS)
        results[2, name] = sweep(world, over={"lam": LAMS}, methods=METHODS)
    greedy = {"epsilon": EPSILONS}
    results[3] = sweep(LINEAR, over=greedy, methods=METHODS)
    results[3, "mle"] = sweep(LINEAR, over=greedy, methods=["bootstrap"], assume=FITTED)
    results[4, "lam"] = sweep(DELIBERATE, over={"assume.lam": LAMS}, methods=METHODS)
    results[4, "beta"] = sweep(DELIBERATE, over={"assume.beta": BETAS}, methods=METHODS)
    for how, expert in ESTIMATED.items():
        results[5, how] = sweep(PERFECT, over={"beta": BETAS}, methods=METHODS[2:], assume=expert)
    results[6] = sweep(
        PLANE, over={"beta": PLANE_BETAS}, methods=[*METHODS, "grid"], num_runs=PLANE_RUNS
    )
    return results


def draw(ax: Any, regret: Any, x: list, xlabel: str, title: str, **style: Any) -> None:
    for method in regret["method"].values:
        mean, error = mean_and_error(regret.sel({"method": method}))
        look = {"color": COLOURS[method], "label": method, "marker": "o", "ms": 3} | style
        ax.errorbar(x, mean, 2 * error, capsize=2, **look)
    ax.set(xlabel=xlabel, ylabel="regret at T = 1000", title=title)


def plot(results: dict[Any, Any]) -> None:
    pictures = {
        n: figure(*shape)
        for n, shape in enumerate([(2, 2), (1, 2), (1, 1), (1, 2), (1, 2), (1, 1)], 1)
    }
    axes = {number: picture[1] for number, picture in pictures.items()}
    for column, name in enumerate(BANDITS):
        for row in range(2):
            draw(
                axes[1][row, column],
                results[1, name].isel(lam=row),
                BETAS,
                "β",
                f"{name}, 1/λ = {ERRORS[row]}",
            )
        draw(axes[2][0, column], results[2, name], ERRORS, "1/λ", f"{name}, β = 5")
    greedy = ([1 - e for e in EPSILONS], "1 − ε (the paper's β)", "linear, ε-greedy expert")
    draw(axes[3][0, 0], results[3], *greedy)
    draw(axes[3][0, 0], results[3, "mle"], *greedy, ls="--", label="bootstrap, β by MLE")
    draw(axes[4][0, 0], results[4, "lam"], ERRORS, "assumed 1/λ", "linear, true 1/λ = 0.1")
    draw(axes[4][0, 1], results[4, "beta"], BETAS, "assumed β", "linear, true β = 10")
    for ax, method in zip(axes[5][0], METHODS[2:], strict=True):
        labels = (BETAS, "true β", f"linear, 1/λ = 0, {method}")
        known = results[1, "linear"].isel(lam=0)
        draw(ax, known.sel({"method": METHODS[:2]}), *labels)
        draw(ax, known.sel({"method": [method]}), *labels, label="true β")
        for how, line in (("mle", "--"), ("entropy", ":")):
            draw(ax, results[5, how].sel({"method": [method]}), *labels, ls=line, label=how)
    draw(axes[6][0, 0], results[6], PLANE_BETAS, "β", "K = 10, d = 2, 1/λ = 0.1")
    for number, (picture, grid) in pictures.items():
        for ax in grid.flat:
            ax.set_ylim(bottom=0)
        picture.set_figwidth(picture.get_figwidth() + 1.8)
        picture.legend(
            *grid[0, 0].get_legend_handles_labels(), loc="outside right center", frameon=False
        )
        save(picture, f"figure-{number}")


def main() -> None:
    options = parser(__doc__).parse_args()
    # Figures and claims share their runs, which a folder lets them compute once.
    with measured(PAGE), TemporaryDirectory() as scratch:
        sweep = partial(final_regret, num_runs=RUNS, out=options.keep or scratch)
        plot(run(sweep))
        publish(PAGE, "claims", verdicts(sweep))


if __name__ == "__main__":
    main()
