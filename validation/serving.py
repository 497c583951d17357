"""The benchmark's agents, beside those of the `bayesianbandits` package."""

import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.special import expit

import ppl_its as its

from common import COMPILATIONS, alone, count_compilations, peak_megabytes, publish
from waits import synthetic_log

PAGE = "results/performance.md"
Step = Callable[[], Any]


def latencies(step: Step, count: int) -> list[float]:
    found = []
    for _ in range(count):
        started = time.perf_counter()
        step()
        found.append(time.perf_counter() - started)
    return found


def in_turns(rounds: int, *steps: tuple[Step, int]) -> list[np.ndarray]:
    """In turns, so that a slow spell of the machine meets them all. Each first call is left out."""
    for step, _ in steps:
        step()
    found = [[latencies(*step) for step in steps] for _ in range(rounds)]
    return [np.concatenate(each) for each in zip(*found, strict=True)]


def said(seconds: np.ndarray) -> str:
    mean, tail = (float(f"{1e3 * x:.3g}") for x in (seconds.mean(), np.quantile(seconds, 0.99)))
    return f"{mean:,g} ({tail:,g})"


def ours(arms: int, *, asks: bool = False) -> Step:
    rng = np.random.default_rng(0)
    theta = rng.normal(size=arms)
    chosen = (5 * theta + rng.gumbel(size=(10, arms))).argmax(1)
    demos = its.Demonstrations(chosen, rng.normal(theta[chosen]))
    agent = its.Agent(its.Bandit.independent(arms), demos, seed=0)

    def step() -> None:
        arm = agent.select()
        if asks:
            agent.probabilities()
        agent.update(arm, rng.normal(theta[arm]))

    return step


def peer(arms: int, kind: str = "Agent") -> Any:
    import bayesianbandits as bb

    each = [bb.Arm(arm, learner=bb.NormalRegressor(alpha=1.0, beta=1.0)) for arm in range(arms)]
    return getattr(bb, kind)(each, bb.ThompsonSampling(), random_seed=0)


def theirs(arms: int) -> Step:
    rng, rival = np.random.default_rng(0), peer(arms)
    theta = rng.normal(size=arms)

    def step() -> None:
        (arm,) = rival.pull()
        rival.update(np.array([rng.normal(theta[arm])]))

    return step


def agent() -> None:
    rows = []
    for arms, count, their_count in (
        (5, 200, 100),
        (100, 100, 10),
        (1000, 40, 2),
        (10_000, 10, 1),
        (100_000, 2, 0),
    ):
        rival = theirs(arms) if their_count else lambda: None
        own, other = in_turns(5, (ours(arms), count), (rival, their_count))
        row = {"Arms": f"{arms:,}", "Ours": said(own), "`bayesianbandits`": "", "Ratio": ""}
        if their_count:
            row |= {
                "`bayesianbandits`": said(other),
                "Ratio": f"**{own.mean() / other.mean():.2f}**",
            }
        rows.append(row)
    publish(PAGE, "agent", rows)


def from_table(rows: int, arms: int, columns: int) -> tuple[its.Agent, its.Log, Any]:
    table = synthetic_log(rows, arms, 3, columns)
    log = its.read_log(table, context=[name for name in table if name.startswith("x")])
    return its.Agent.from_log(log, seed=0), log, table


def with_context(*, asks: bool) -> Step:
    (live, log, table), rng = from_table(300, 8, 4), np.random.default_rng(0)
    offers = [log.options(table.iloc[row]) for row in range(50)]

    def step() -> None:
        now = offers[rng.integers(len(offers))]
        arm = live.select(**now)
        if asks:
            live.probabilities(**now)
        live.update(arm, rng.normal(11, 3), **now)

    return step


def propensities() -> None:
    makers = {
        "5 arms": lambda asks: ours(5, asks=asks),
        "d = 40": lambda asks: with_context(asks=asks),
    }
    rows = []
    for (name, make), count in zip(makers.items(), (200, 60), strict=True):
        plain, started = make(False), time.perf_counter()  # The first one compiles.
        asking, start = make(True), time.perf_counter() - started
        first = latencies(asking, 1)[0]
        without, asked = in_turns(5, (plain, count), (asking, count))
        mean, tail = asked.mean(), np.quantile(asked, 0.99)
        rows.append(
            {
                "Bandit": name,
                "Without": said(without),
                "With `probabilities`": said(asked),
                "Ratio": f"**{mean / without.mean():.1f}**",
                "99th percentile over the mean": f"**{tail / mean:.1f}**",
                "First call over the mean": f"**{first / mean:.1f}**",
                "Making the agent": f"{start:.2f} s",
            }
        )
    publish(PAGE, "propensities", rows)


def batches() -> None:
    live, _, table = from_table(1000, 10, 9)
    rows, rival = table.filter(like="x"), peer(10, "ContextualAgent")
    matrix = rows.assign(one=1.0).to_numpy()
    for arm, part in table.groupby("arm"):
        rival.select_for_update(arm).update(matrix[part.index], part.reward.to_numpy())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", its.InferenceWarning)  # No outcome ever comes.
        steps = (
            lambda: live.decide(rows),
            lambda: live.decide(rows[:1]),
            lambda: rival.pull(matrix),
        )
        many, one, other = in_turns(5, *((step, 10) for step in steps))
    publish(
        PAGE,
        "batches",
        f"At d = 100, `decide` takes {said(many)} ms for 1,000 raw rows with their propensities, "
        f"which is **{many.mean() / one.mean():.1f}** times the {said(one)} ms for one. The peer's "
        f"contextual agent takes {said(other)} ms for the same rows as a matrix, with no "
        f"propensities, so the ratio is **{many.mean() / other.mean():.1f}**.",
    )


def _long_life() -> str:
    count_compilations()
    rng, total = np.random.default_rng(0), 100_000
    theta = np.array([-2.5, 0.6, -0.4, 0.3, 0.0])
    live = its.Agent(its.Bandit.contextual(5, reward="bernoulli"), seed=0)
    features, clicks, seconds = np.ones((total, 5)), np.zeros(total), np.zeros(total)
    for t in range(total):
        if t == total // 10:
            features[t:], clicks[t:], seconds[t:] = 1.0, 0.0, 0.0  # Count these pages now.
            memory, compiled = peak_megabytes(), len(COMPILATIONS)
        options = np.column_stack([np.ones(4), rng.normal(size=(4, 4))])
        started = time.perf_counter()
        features[t] = options[arm := live.select(features=options)]
        clicks[t] = features[t] @ theta > rng.logistic()
        live.update(arm, clicks[t], features=features[t])
        seconds[t] = time.perf_counter() - started
    growth = f"{memory:.0f} to {peak_megabytes():.0f} MB, and {len(COMPILATIONS) - compiled}"

    def loss(x: np.ndarray) -> float:
        return np.logaddexp(0, features @ x).sum() - clicks @ features @ x + x @ x / 2

    mode = minimize(loss, theta).x
    weights = expit(features @ mode) * expit(-features @ mode)
    sd = np.sqrt(np.diag(np.linalg.inv((features.T * weights) @ features + np.eye(5))))
    table = live.posterior().coefficients()
    return (
        f"With clicks and changing features (d = 5), a decision took {said(seconds[:10_000])} ms "
        f"in the first 10,000 and {said(seconds[-10_000:])} ms in the last 10,000 of 100,000; the "
        f"longest took {seconds.max():.2f} s. After the first 10,000, peak memory went from "
        f"{growth} programs were compiled. Against all the rows, its posterior means were off by "
        f"at most {(abs(table['mean'] - mode) / sd).max():.2f} sds, and its sds by "
        f"{abs(table['sd'] / sd - 1).max():.0%}."
    )


def long_life() -> None:
    publish(PAGE, "long life", alone(_long_life))


def _a_million() -> str:
    count_compilations()
    rng, batch = np.random.default_rng(0), 250

    def customers(count: int) -> pd.DataFrame:
        return pd.DataFrame({"x": rng.normal(size=count)})

    def bought(rows: pd.DataFrame, arms: Any) -> np.ndarray:
        return rng.random(len(rows)) < expit(np.where(arms == "a", 0.3, -0.3) * rows.x - 2)

    table = customers(200).assign(arm=["a", "b"] * 100)
    log = its.read_log(table.assign(reward=bought(table, table.arm)), context="x")
    live = its.Agent.from_log(log, expert=its.Expert(beta=1.0, lam=1.0), prior_sd=1.0, seed=0)

    def step() -> None:
        made = live.decide(rows := customers(batch))
        live.observe(made.decision_id, bought(rows, made.arm))

    tenths, memory = [], []
    for _ in range(10):
        tenths.append(np.array(latencies(step, 100_000 // batch)))
        memory.append(peak_megabytes())
    return (
        f"Over a million decisions on raw rows with clicks, a `decide` of {batch} and its "
        f"`observe` took {said(tenths[1])} ms in the second tenth, when the journal had filled, "
        f"and {said(tenths[-1])} ms in the last: a ratio of "
        f"**{tenths[-1].mean() / tenths[1].mean():.2f}**. Peak memory went from {memory[1]:.0f} to "
        f"{memory[-1]:.0f} MB."
    )


def a_million() -> None:
    publish(PAGE, "a million", alone(_a_million))
