"""Rerun Figures 1 to 6 of Hao et al. (2023), and judge each claim of Section 6."""

import math
from collections.abc import Iterator
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import ppl_its as its

from common import (
    COLOURS,
    figure,
    final_regret,
    mean_and_error,
    parser,
    plus_minus,
    publish,
    ratio_and_error,
    save,
    timed,
)

PAGE = "paper.md"
BANDITS = {"5 arms": its.Scenario(num_arms=5), "linear": its.Scenario(num_arms=20, dim=5)}
LINEAR = BANDITS["linear"]
BETAS = [1, 2, 5, 10, 20]
ERRORS = [0, 0.1, 0.25, 0.5, 1]  # 1/λ
LAMS = [1 / error if error else math.inf for error in ERRORS]
EPSILONS = [0.8, 0.5, 0.2, 0.0]
PLANE_BETAS = [1, 5]
METHODS = ["uninformed", "partial", "bootstrap", "nuts"]
# The paper's 100 runs leave a standard error near 2, too much where two methods lie close.
RUNS, MORE_RUNS = 100, 200


def run(sweep: Any) -> dict[Any, Any]:
    """Final regrets for each figure."""
    results: dict[Any, Any] = {}
    for name, world in BANDITS.items():
        results[1, name] = sweep(world, over={"lam": LAMS[:2], "beta": BETAS}, methods=METHODS)
        results[2, name] = sweep(world, over={"lam": LAMS}, methods=METHODS)
    # The softmax nearest an ε-greedy expert is not given, so its β is the MLE or Figure 2's 5.
    results[3] = sweep(LINEAR, over={"epsilon": EPSILONS}, methods=METHODS)
    fitted = its.Expert(beta="mle", lam=10)
    results[3, "mle"] = sweep(
        LINEAR, over={"epsilon": EPSILONS}, methods=["bootstrap"], assume=fitted
    )
    deliberate = LINEAR.replace(beta=10)
    results[4, "lam"] = sweep(
        deliberate, over={"assume.lam": LAMS}, methods=METHODS, num_runs=MORE_RUNS
    )
    results[4, "beta"] = sweep(deliberate, over={"assume.beta": BETAS}, methods=METHODS)
    for how in ("mle", "entropy"):
        estimated = its.Expert(beta=how, lam=math.inf)
        perfect = LINEAR.replace(lam=math.inf)
        results[5, how] = sweep(
            perfect, over={"beta": BETAS}, methods=METHODS[2:], assume=estimated
        )
    plane = its.Scenario(num_arms=10, dim=2)
    results[6] = sweep(
        plane, over={"beta": PLANE_BETAS}, methods=[*METHODS, "grid"], num_runs=MORE_RUNS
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


def judge(
    ratios: list[tuple[Any, Any]], low: float = -math.inf, high: float = math.inf
) -> dict[str, str]:
    """Whether every paired ratio lies between the limits, allowing two standard errors."""
    ratio, error = (np.concatenate([np.ravel(pair[i]) for pair in ratios]) for i in range(2))
    inside = (ratio - 2 * error > low) & (ratio + 2 * error < high)
    outside = (ratio + 2 * error < low) | (ratio - 2 * error > high)
    ends = dict.fromkeys(
        plus_minus(ratio[at], error[at], 2) for at in (ratio.argmin(), ratio.argmax())
    )
    verdict = "fails" if outside.any() else "holds" if inside.all() else "unclear"
    count = f" at {outside.sum()} of {len(ratio)} settings" if outside.any() else ""
    return {"Measured": " to ".join(ends), "Verdict": f"**{verdict}**{count}"}


def claims(results: dict[Any, Any]) -> Iterator[dict[str, str]]:
    def pick(key: Any, method: str = "bootstrap") -> Any:
        return results[key].sel({"method": method})

    def against(key: Any, baseline: str, method: str = "bootstrap") -> tuple[Any, Any]:
        return ratio_and_error(pick(key, method), pick(key, baseline))

    def ends(regret: Any, axis: str) -> tuple[Any, Any]:
        return ratio_and_error(regret.isel({axis: -1}), regret.isel({axis: 0}))

    first, second = ([(number, name) for name in BANDITS] for number in (1, 2))
    known = pick((1, "linear")).isel(lam=0)
    uninformed = pick((1, "linear"), "uninformed").isel(lam=0)
    estimated = {how: pick((5, how)) for how in ("mle", "entropy")}
    table = [
        (
            "6.1: partially informed TS gains only marginally",
            "partial / uninformed > 0.75",
            judge([against(k, "uninformed", "partial") for k in first], low=0.75),
        ),
        (
            "6.1: and nearly regardless of the log's quality",
            "partial at β = 20 / at β = 1 within 0.8–1.25",
            judge([ends(pick(k, "partial"), "beta") for k in first], 0.8, 1.25),
        ),
        (
            "6.1: informed TS gains significantly",
            "informed / partial < 1",
            judge([against(k, "partial") for k in first], high=1),
        ),
        (
            "6.1: and more as β grows",
            "informed at β = 20 / at β = 1 < 1",
            judge([ends(pick(k), "beta") for k in first], high=1),
        ),
        (
            "6.1: and less as λ falls",
            "informed at 1/λ = 1 / at 0 > 1",
            judge([ends(pick(k), "lam") for k in second], low=1),
        ),
        (
            "6.2: it wins under an ε-greedy expert (β = 5 assumed)",
            "informed / partial < 1",
            judge([against(3, "partial")], high=1),
        ),
        (
            "6.2: the same, with β by MLE",
            "informed / partial < 1",
            judge([ratio_and_error(pick((3, "mle")), pick(3, "partial"))], high=1),
        ),
        (
            "6.2: it wins with a wrong λ",
            "informed / partial < 1",
            judge([against((4, "lam"), "partial")], high=1),
        ),
        (
            "6.2: it wins with a wrong β",
            "informed / partial < 1",
            judge([against((4, "beta"), "partial")], high=1),
        ),
        *(
            (
                f"6.3: with β by {how} it beats uninformed TS",
                "informed / uninformed < 1",
                judge([ratio_and_error(regret, uninformed)], high=1),
            )
            for how, regret in estimated.items()
        ),
        *(
            (
                f"6.3: β by {how} is worse than the true β",
                "estimated / true, over all β, > 1",
                judge([ratio_and_error(regret.mean("beta"), known.mean("beta"))], low=1),
            )
            for how, regret in estimated.items()
        ),
        (
            "6.3: the MLE does poorly at large β",
            "MLE / entropy at β = 20 > 1",
            judge([ratio_and_error(*(x.isel(beta=-1) for x in estimated.values()))], low=1),
        ),
        (
            "6.4: the bootstrap's regret is very close to the grid's",
            "bootstrap / grid within 0.8–1.25",
            judge([against(6, "grid")], 0.8, 1.25),
        ),
        (
            "Not in the paper: so is NUTS's",
            "NUTS / grid within 0.8–1.25",
            judge([against(6, "grid", "nuts")], 0.8, 1.25),
        ),
    ]
    for claim, test, verdict in table:
        yield {"Claim": claim, "Test, at every setting": test} | verdict


def main() -> None:
    options = parser(__doc__).parse_args()
    # Figures share some settings, which a folder lets them compute once.
    with timed(PAGE), TemporaryDirectory() as scratch:
        results = run(partial(final_regret, num_runs=RUNS, out=options.keep or scratch))
        plot(results)
        publish(PAGE, "claims", list(claims(results)))


if __name__ == "__main__":
    main()
