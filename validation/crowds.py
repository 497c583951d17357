"""How sure the default model is about crowds that share a mistake, and how right.

The crowds are drawn here in NumPy, and not by the package. The priors were chosen on seed 0, and
the docs report seed 1.
"""

from functools import partial
from itertools import combinations, product

import numpy as np
import pandas as pd

import ppl_its as its

from common import (
    converged,
    kept,
    mean_and_error,
    measured,
    parser,
    plus_minus,
    publish,
    ratio_and_error,
)

PAGE = "results/trust.md"
SHAPES = ((3, 3), (12, 5), (30, 10), (6, 20))  # experts and arms
SHARED_ERRORS = (0.0, 0.5, 1.0, 2.0)
DECISIONS, NOISE_SD = 20, 2.0
OTHER_NOISE = (1.0, 4.0)  # tried on the second shape
MODELS = {"default": None, "independent": its.Expert()}


def draw_crowd(
    rng: np.random.Generator, experts: int, arms: int, shared: float, noise_sd: float
) -> tuple:
    """The arms' means, and the rows. Crowds differ in how keen and how well informed they are."""
    theta = rng.normal(size=arms)
    common = theta + shared * rng.normal(size=arms)
    keenness, ignorance = np.exp(rng.uniform(0, np.log(4))), rng.uniform(0.1, 0.7)
    parts = []
    for expert in range(experts):
        belief = common + ignorance * rng.lognormal(0, 0.3) * rng.normal(size=arms)
        logits = keenness * rng.lognormal(0, 0.3) * belief
        chosen = (logits + rng.gumbel(size=(DECISIONS, arms))).argmax(1)
        rewards = rng.normal(theta[chosen], noise_sd)
        parts.append(pd.DataFrame({"expert": expert, "arm": chosen, "reward": rewards}))
    return theta, pd.concat(parts, ignore_index=True)


def scores(post: its.Posterior, theta: np.ndarray, chosen: np.ndarray) -> dict[str, float]:
    """Of the gaps between arms. `chosen` lists the arms that someone chose."""
    pairs = np.array(list(combinations(range(len(theta)), 2)))
    first, second = pairs.T
    draws = np.concatenate(post.theta)
    gaps, true = draws[:, first] - draws[:, second], theta[first] - theta[second]
    low, high = np.quantile(gaps, [0.05, 0.95], axis=0)
    errors = (gaps.mean(0) - true) ** 2
    return {
        "covered": ((low <= true) & (true <= high)).mean(),
        "missed": float(post.prob_best[theta.argmax()] < 0.02),
        "shortfall": theta.max() - post.prob_best @ theta,
        "error": errors.mean(),
        "error if chosen": (errors * np.isin(pairs, chosen).all(1)).mean(),
        "alarm": float(bool(post.diagnostics.misfits) or post.diagnostics.rewards_disagree),
    }


def judge(seed: int, shape: tuple[int, int], shared: float, noise: float, number: int) -> list:
    rng = np.random.default_rng([seed, *shape, int(10 * shared), number])
    theta, rows = draw_crowd(rng, *shape, shared, noise)
    log, chosen = its.read_log(rows, arms=range(len(theta))), rows.arm.unique()
    alone = scores(converged(log.bandit(), None, log.history(), seed=number), theta, chosen)
    about = {"experts": shape[0], "arms": shape[1], "shared": shared, "noise": noise}
    about |= {"unchosen": len(chosen) < len(theta)}
    about |= {f"{name}, alone": value for name, value in alone.items()}
    fits = {name: converged(log.bandit(), log.demos(x), seed=number) for name, x in MODELS.items()}
    return [about | {"model": name} | scores(post, theta, chosen) for name, post in fits.items()]


def over_alone(rows: pd.DataFrame, name: str) -> str:
    return plus_minus(*ratio_and_error(rows[name], rows[f"{name}, alone"]), 2)


def summary(rows: pd.DataFrame) -> dict[str, str]:
    return {
        "90% intervals cover": plus_minus(*mean_and_error(rows.covered), 2),
        "Best arm given under 2%": f"{rows.missed.mean():.2f}",
        "Squared error": over_alone(rows, "error if chosen"),
        "Regret of a draw": over_alone(rows, "shortfall"),
        "Alarms": f"{rows.alarm.mean():.2f}",
    }


def unchosen_arms(table: pd.DataFrame) -> list[dict]:
    """The default's results, by whether the crowd left an arm out."""
    return [
        {"An arm that nobody chose": "yes" if unchosen else "no", "Crowds": len(group)}
        | summary(group)
        | {"Squared error, all arms": over_alone(group, "error")}
        for unchosen, group in table[table.model == "default"].groupby("unchosen")
    ]


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--seed", type=int, default=1)
    options.add_argument("--crowds", type=int, default=6, help="for each size and shared error")
    given = options.parse_args()
    cases = list(product(SHAPES, SHARED_ERRORS, [NOISE_SD], range(given.crowds)))
    cases += product(SHAPES[1:2], (0.0, 1.0), OTHER_NOISE, range(3 * given.crowds))
    with measured(PAGE, "crowds run"):
        cases = [(given.seed, *case) for case in cases]
        found = [kept(given.keep, f"crowd {case}", partial(judge, *case)) for case in cases]
    table = pd.DataFrame([row for rows in found for row in rows])
    publish(PAGE, "unchosen", unchosen_arms(table))
    others, table = table[table.noise != NOISE_SD], table[table.noise == NOISE_SD]
    rows = [
        {"Noise sd": f"{noise:g}", "Shared error": f"{shared:g} sd", "Model": model} | summary(part)
        for (noise, shared, model), part in others.groupby(["noise", "shared", "model"])
    ]
    publish(PAGE, "noise", rows)
    rows = [
        {"Shared error": f"{shared:g} sd", "Model": model} | summary(group)
        for (shared, model), group in table.groupby(["shared", "model"])
    ]
    publish(PAGE, "crowds", rows)
    default = table[table.model == "default"]
    rows = [
        {"Experts, arms": f"{experts}, {arms}"} | summary(group)
        for (experts, arms), group in default.groupby(["experts", "arms"])
    ]
    publish(PAGE, "sizes", rows)


if __name__ == "__main__":
    main()
