"""What learning to trust an expert gains, and what it risks."""

import math
from functools import partial
from typing import Any

import numpy as np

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
    ratio_and_error,
    save,
)

PAGE = "results/trust.md"
EXPERTS = {
    "good": {"beta": 5, "lam": 10},
    "half informed": {"beta": 5, "lam": 1},
    "confident and ignorant": {"beta": 5, "lam": 1 / 3},
    "random": {"beta": 0, "lam": math.inf},
    "contrary": {"beta": -5, "lam": math.inf},
}
FIVE, LINEAR = its.Scenario(num_arms=5), its.Scenario(num_arms=20, dim=5)
DEFAULT = its.Expert().trust
OF_A_LOG = its.Expert(bias=None, lapse=None, learning=None)  # what `log.demos()` gives
TRUSTS = sorted({0.4, DEFAULT, 0.95})
ON_FAITH = {
    "fixed β = 5, λ = 10": its.Expert(beta=5, lam=10),
    "MLE, λ = 10": its.Expert(beta="mle", lam=10),
    "entropy, λ = 10": its.Expert(beta="entropy", lam=10),
}
# Not the seed on which the default priors were tuned.
SEED = 1


def defaults(sweep: Any) -> None:
    rows = []
    for bandit, world, runs in (("5 arms", FIVE, 800), ("linear", LINEAR, 200)):
        for name, truth in EXPERTS.items():
            played = partial(sweep, world.replace(**truth), num_runs=runs)
            (baseline,) = played(methods=["partial"]).values
            row = {
                "Bandit": bandit,
                "Expert (β, 1/λ)": f"{name} ({truth['beta']}, {1 / truth['lam']:g})",
                "Partial": plus_minus(*mean_and_error(baseline)),
            }
            for label, expert in {"A log's default": OF_A_LOG, "`Expert()`": its.Expert()}.items():
                (learned,) = played(methods=["nuts"], assume=expert).values
                ratio = plus_minus(*ratio_and_error(learned, baseline), 2)
                tail = np.quantile(learned, 0.95) / np.quantile(baseline, 0.95)
                row[label] = f"{ratio} ({tail:.2f})"
            rows.append(row)
            print(row, flush=True)
    publish(PAGE, "defaults", rows)


def trade_off(sweep: Any, runs: int = 200) -> None:
    def ratios(method: str, assume: its.Expert) -> np.ndarray:
        """(expert, 2): the ratio to partially informed TS, and its error."""
        options = {"methods": ["partial", method], "assume": assume, "num_runs": runs}
        pairs = (sweep(FIVE.replace(**truth), **options).values for truth in EXPERTS.values())
        return np.array([ratio_and_error(informed, baseline) for baseline, informed in pairs])

    points = {f"trust = {trust}": ratios("nuts", its.Expert(trust=trust)) for trust in TRUSTS}
    points |= {name: ratios("bootstrap", expert) for name, expert in ON_FAITH.items()}
    picture, ((ax,),) = figure(1, 1, 7, 4.5)
    curve = []
    for name, table in points.items():
        (gain, gain_error), (harm, harm_error) = table[0], table[1 + table[1:, 0].argmax()]
        colour = COLOURS["bootstrap" if name in ON_FAITH else "nuts"]
        ax.errorbar(gain, harm, 2 * harm_error, 2 * gain_error, "o", color=colour, ms=4, lw=1)
        offset, side = ((5, 5), "left") if name in ON_FAITH else ((-5, -13), "right")
        ax.annotate(name, (gain, harm), offset, textcoords="offset points", fontsize=9, ha=side)
        curve += [] if name in ON_FAITH else [(gain, harm)]
    ax.plot(*zip(*curve, strict=True), color=COLOURS["nuts"], label="inferred (NUTS)")
    ax.plot([], [], "o", color=COLOURS["bootstrap"], label="taken on faith (bootstrap)")
    ax.plot(1, 1, "s", color=COLOURS["partial"], label="choices ignored")
    ax.set(
        yscale="log",
        xlabel="regret with the good expert / partial",
        ylabel="regret with the worst expert / partial",
    )
    ax.set_yticks([1, 2, 5, 10, 20, 40], ["1", "2", "5", "10", "20", "40"])
    ax.legend(frameon=False)
    publish(PAGE, "curve", save(picture, "trust"))
    rows = [
        {"Learner": name}
        | {who: plus_minus(*cell, 2) for who, cell in zip(EXPERTS, table, strict=True)}
        for name, table in points.items()
        if name != f"trust = {DEFAULT}"  # `defaults` gives that figure, from more runs.
    ]
    publish(PAGE, "trade-off", rows)


def crowd(keep: Any, runs: int = 100) -> None:
    world = FIVE.replace(
        **{key: [truth[key] for truth in EXPERTS.values()] for key in ("beta", "lam")}
    )
    result = its.sweep(
        world, assume=its.Expert(), num_runs=runs, record_steps=1, seed=SEED, out=keep
    )
    baseline, learned = result["regret"].squeeze("step").values
    trust = result["well_informed"].sel({"method": "nuts"}).mean("run").values
    shares = ", ".join(f"{share:.2f} ({name})" for name, share in zip(EXPERTS, trust, strict=True))
    ratio = plus_minus(*ratio_and_error(learned, baseline), 2)
    text = (
        f"Over {runs} runs with all five experts at once, regret is {ratio} of partially informed "
        f"TS's. At the end, the mean posterior chance that λ > 3 is {shares}."
    )
    publish(PAGE, "crowd", text)


def main() -> None:
    keep = parser(__doc__).parse_args().keep
    sweep = partial(final_regret, seed=SEED, out=keep)
    with measured(PAGE):
        defaults(sweep)
        trade_off(sweep)
        crowd(keep)


if __name__ == "__main__":
    main()
