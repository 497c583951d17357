"""Whether a log's default model follows values that bend, and its cost where they are straight.

The worlds are drawn here in NumPy. The model's constants were chosen on seed 0, and the docs report
seed 1. Each log is also fitted with `curves=False`.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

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

PAGE = "results/intervals.md"
ROWS, ARMS, DOSES, CONTEXTS = 1000, 3, 12, 200
AGENT_ROWS, STEPS = 50, 200
Shape = Callable[[np.random.Generator, np.ndarray, np.ndarray], np.ndarray]


def line(rng: np.random.Generator, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return 0 * x


def peak(rng: np.random.Generator, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return rng.uniform(1, 3) * np.exp(-(((x - rng.uniform(-1, 1)) / rng.uniform(0.5, 1.2)) ** 2))


def u_shape(rng: np.random.Generator, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return rng.normal(0, 0.8) * ((x - rng.uniform(-0.5, 0.5)) ** 2 - 1)


def saturation(rng: np.random.Generator, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return rng.normal(0, 1.5) * np.tanh(rng.uniform(1, 3) * (x - rng.uniform(-1.5, 0.5)))


def interaction(rng: np.random.Generator, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return rng.normal(0, 0.8) * x * y


SHAPES: dict[str, Shape] = {
    "a line": line,
    "a peak": peak,
    "a U": u_shape,
    "saturation": saturation,
    "an interaction": interaction,
}


class World(NamedTuple):
    log: its.Log
    asked: pd.DataFrame | None  # new contexts
    truth: np.ndarray  # (contexts, arms)


def logged(rng: np.random.Generator, means: np.ndarray, believed: np.ndarray) -> dict:
    """A mildly deliberate expert's choices, and rewards with a noise sd of 1."""
    arms = (0.7 * believed + rng.gumbel(size=means.shape)).argmax(1)
    return {"arm": arms, "reward": rng.normal(means[range(len(arms)), arms])}


def with_a_context(rng: np.random.Generator, shape: Shape, rows: int = ROWS) -> World:
    x, y = rng.uniform(-1.7, 1.7, (2, rows + CONTEXTS))

    def values() -> np.ndarray:
        lines = np.c_[np.ones(len(x)), x, y] @ rng.normal(0, 0.5, (3, ARMS))
        return lines + np.stack([shape(rng, x, y) for _ in range(ARMS)], 1)

    means = values()
    believed = means + 0.7 * values()
    contexts = pd.DataFrame({"x": x, "y": y})
    table = contexts[:rows].assign(**logged(rng, means[:rows], believed[:rows]))
    log = its.read_log(table, context=["x", "y"], arms=range(ARMS))
    return World(log, contexts[rows:], means[rows:])


def with_doses(rng: np.random.Generator, shape: Shape, rows: int = ROWS) -> World:
    x = np.linspace(-1.7, 1.7, DOSES)
    y = np.resize([-1.0, 1.0], DOSES)

    def values() -> np.ndarray:
        return np.c_[x, y] @ rng.normal(0, 0.4, 2) + shape(rng, x, y)

    means = values()
    believed = means + 0.7 * values()
    table = pd.DataFrame(logged(rng, np.tile(means, (rows, 1)), believed))
    arms = pd.DataFrame({"arm": range(DOSES), "dose": x, "coated": y})
    return World(its.read_log(table, arms=arms), None, means[None])


KINDS = {"a context": with_a_context, "doses": with_doses}


def judged(world: World, curves: bool, seed: int) -> dict[str, float]:
    bandit = world.log.bandit(curves=curves)
    theta = np.concatenate(converged(bandit, world.log.demos(), seed=seed).theta)
    if world.asked is None:
        values = bandit.actions[None] @ theta.T
    else:
        values = bandit.encoding.encode(world.asked).features @ theta.T
    low, high = np.quantile(values, [0.05, 0.95], axis=-1)
    truth = world.truth
    picked = np.take_along_axis(truth, values.mean(-1).argmax(1)[:, None], 1)[:, 0]
    return {
        "cover": np.mean((low <= truth) & (truth <= high)),
        "width": np.mean(high - low),
        "regret": np.mean(truth.max(1) - picked),
    }


def regret(world: World, curves: bool, seed: int) -> float:
    """Of an agent that starts from the log. Each arm's nth pull has the same noise in both."""
    bandit = world.log.bandit(curves=curves)
    agent = its.Agent(bandit, world.log.demos(), seed=seed)
    features = [None] * STEPS
    if world.asked is not None:
        features = bandit.encoding.encode(world.asked).features
    noise = np.random.default_rng(seed).normal(size=(world.truth.shape[1], STEPS))
    pulls, total = np.zeros(len(noise), int), 0.0
    for step in range(STEPS):
        means = world.truth[step % len(world.truth)]
        name = agent.select(features=features[step])
        arm = int(name)
        agent.update(name, means[arm] + noise[arm, pulls[arm]], features=features[step])
        pulls[arm] += 1
        total += means.max() - means[arm]
    return total


def agents(given: argparse.Namespace) -> None:
    rows = []
    for kind, draw in KINDS.items():
        rngs = (np.random.default_rng([given.seed, n]) for n in range(given.agents))
        worlds = [draw(rng, line, AGENT_ROWS) for rng in rngs]
        lines, curves = (
            [regret(world, bends, n) for n, world in enumerate(worlds)] for bends in (False, True)
        )
        rows.append(
            {
                "log": kind,
                "worlds": given.agents,
                "regret, lines": plus_minus(*mean_and_error(lines)),
                "regret": plus_minus(*mean_and_error(curves)),
                "ratio": plus_minus(*ratio_and_error(curves, lines), 2),
            }
        )
        print(rows[-1], flush=True)
    publish(PAGE, "agents on a line", rows)


def fits(given: argparse.Namespace) -> None:
    rows = []
    with measured(PAGE, "curves run"):
        for kind, draw in KINDS.items():
            for name, shape in SHAPES.items():
                rngs = (np.random.default_rng([given.seed, n]) for n in range(given.logs))
                worlds = [draw(rng, shape) for rng in rngs]
                lines, curves = (
                    pd.DataFrame(
                        kept(given.keep, f"{kind, name, bends, n}", partial(judged, x, bends, n))
                        for n, x in enumerate(worlds)
                    )
                    for bends in (False, True)
                )
                rows.append(
                    {
                        "log": kind,
                        "truth": name,
                        "logs": given.logs,
                        "cover, lines": plus_minus(*mean_and_error(lines.cover), 2),
                        "cover": plus_minus(*mean_and_error(curves.cover), 2),
                        "width over the lines'": f"{curves.width.mean() / lines.width.mean():.2f}",
                        "regret, lines": plus_minus(*mean_and_error(lines.regret), 3),
                        "regret": plus_minus(*mean_and_error(curves.regret), 3),
                    }
                )
                print(*rows[-1].values(), sep=" | ", flush=True)
        publish(PAGE, "curves", rows)


def main() -> None:
    studies = {study.__name__: study for study in (fits, agents)}
    options = parser(__doc__)
    options.add_argument("studies", nargs="+", choices=studies)
    for name, default in {"seed": 1, "logs": 6, "agents": 30}.items():
        options.add_argument(f"--{name}", type=int, default=default)
    given = options.parse_args()
    for name in given.studies:
        studies[name](given)


if __name__ == "__main__":
    main()
