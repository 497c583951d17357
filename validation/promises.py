"""An agent's belief beside a fit to every row, at full size. It writes into docs/results/agent.md.

Each agent starts from a log of 90 rows and makes 140,000 decisions, of which it keeps 100,000, in
batches from 1 to 100,000. Each batch's outcomes come in two parts, the larger rewards first. With
so many rows the posterior is Gaussian, so the reference is the mode and curvature of
`numpyro_model` on all of them, each weighted by its age.
"""

import itertools
import warnings
from typing import Any

import jax
import numpy as np
import pandas as pd
from jax.flatten_util import ravel_pytree
from numpyro.infer import init_to_median
from numpyro.infer.util import initialize_model
from numpyro.primitives import Messenger
from scipy.optimize import minimize
from scipy.special import expit

import ppl_its as its

from common import parser, publish

BATCHES = [1] * 100 + [10] * 40 + [500] * 19 + [100_000] + [10_000] * 3
ARMS, EXPERT = ["a", "b", "c"], its.Expert(beta=0.5, lam=1.0)
REWARDS = {
    "gaussian": lambda rng, x: 10 + x + rng.normal(size=len(x)),
    "student_t": lambda rng, x: 10 + x + rng.standard_t(4, len(x)),
    "bernoulli": lambda rng, x: 1.0 * (rng.random(len(x)) < expit(x - 2)),
    "poisson": lambda rng, x: 1.0 * rng.poisson(np.exp(x)),
    "negative_binomial": lambda rng, x: 1.0 * rng.negative_binomial(2, 2 / (2 + np.exp(x + 2))),
    "revenue": lambda rng, x: rng.gamma(3, 5, len(x)) * (rng.random(len(x)) < expit(x - 2)),
}


class Weighted(Messenger):
    def __init__(self, rewards: np.ndarray, choices: float) -> None:
        super().__init__()
        self.weights = {"rewards": rewards, "choices_0": choices}

    def process_message(self, message: dict[str, Any]) -> None:
        if message["type"] == "sample" and message["name"] in self.weights:
            message["scale"] = self.weights[message["name"]]


def reference(arguments: tuple, weights: Weighted) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the covariance of θ."""

    def model() -> None:
        with weights:
            its.numpyro_model(*arguments)

    with jax.enable_x64(True):
        info = initialize_model(jax.random.key(0), model, init_strategy=init_to_median)
        start, unravel = ravel_pytree(info.param_info.z)
        slope = jax.jit(jax.value_and_grad(lambda x: info.potential_fn(unravel(x))))

        def hessian(x: np.ndarray) -> np.ndarray:
            steps = 1e-5 * np.eye(len(x))
            rows = np.array([slope(x + step)[1] - slope(x - step)[1] for step in steps]) / 2e-5
            return (rows + rows.T) / 2

        found = minimize(
            lambda x: tuple(map(np.array, slope(x))),
            np.array(start),
            jac=True,
            hess=hessian,
            method="trust-exact",
            options={"gtol": 1e-3},
        )
        at = np.array(unravel(np.arange(len(start), dtype=float))["theta"], int)
        return found.x[at], np.linalg.inv(hessian(found.x))[np.ix_(at, at)]


def errors(family: str, has_context: bool, half_life: float | None) -> tuple[float, float]:
    """The worst gap in a mean, in posterior sds, and in an sd, over three customers' options."""
    rng = np.random.default_rng(0)
    effects = pd.DataFrame(0.15 * rng.normal(size=(3, 2)), ARMS) * np.array([1.0, has_context])

    def customers(count: int) -> pd.DataFrame:
        return pd.DataFrame({"x": rng.normal(size=count)})

    def paid(rows: pd.DataFrame, arms: Any) -> np.ndarray:
        level, slope = effects.loc[arms].to_numpy().T
        return REWARDS[family](rng, level + slope * rows.x.to_numpy())

    table = customers(90).assign(arm=ARMS * 30)
    table["reward"] = paid(table, table.arm)
    log = its.read_log(table, context="x" if has_context else None, reward=family)
    options = {"policy": its.Thompson(floor=0.3), "half_life": half_life, "seed": 0}
    agent = its.Agent.from_log(log, expert=EXPERT, prior_sd=1.0, **options)
    happened = []
    for size in BATCHES:
        rows = customers(size)
        made = agent.decide(rows)
        happened.append(rows.assign(arm=made.arm, reward=(rewards := paid(rows, made.arm))))
        for part in np.array_split(np.argsort(-rewards), 2):
            agent.observe(made.decision_id.to_numpy()[part], rewards[part])

    def features(x: Any) -> np.ndarray:
        """(N, K, d). They are linear in x."""
        if not has_context:
            return np.broadcast_to(np.eye(3), (len(x), 3, 3))
        zero, one = (log.options({"x": value})["features"] for value in (0.0, 1.0))
        return zero + np.asarray(x)[:, None, None] * (one - zero)

    rows = pd.concat(happened)
    played = features(rows.x)[np.arange(len(rows)), pd.Index(ARMS).get_indexer(rows.arm)]
    history = its.History(
        rows.arm.tolist(), rows.reward.to_numpy(), features=played if has_context else None
    )
    ages = np.concatenate([np.full(len(table), len(rows)), np.arange(len(rows))[::-1]])
    weights = 0.5 ** (ages / (half_life or np.inf))
    mean, cov = reference(
        (log.bandit(prior_sd=1.0), log.demos(EXPERT), history), Weighted(weights, weights[0])
    )
    design = features([-1.5, 0.0, 1.5]).reshape(9, -1)
    draws = agent.posterior(progress=False).theta.reshape(-1, len(mean)) @ design.T
    sd = np.sqrt(((design @ cov) * design).sum(1))
    return np.abs((draws.mean(0) - design @ mean) / sd).max(), np.abs(draws.std(0) / sd - 1).max()


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--family", action="append", choices=list(REWARDS), help="only print")
    chosen = options.parse_args().family
    warnings.simplefilter("always", its.InferenceWarning)
    warnings.filterwarnings("ignore", "The latest rewards")  # Sorted ones do look like a change.
    rows = []
    for family in chosen or REWARDS:
        rows.append({"Reward": f"`{family}`"})
        for has_context, half_life in itertools.product((False, True), (None, 20_000)):
            name = ("Context" if has_context else "No context") + ", half-life" * bool(half_life)
            rows[-1][name] = "{:.2f}, {:.0%}".format(*errors(family, has_context, half_life))
        print(rows[-1], flush=True)
    if not chosen:
        publish("results/agent.md", "full fit", rows)


if __name__ == "__main__":
    main()
