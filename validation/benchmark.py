"""Measure speed and memory, as ratios within one run. Use an idle machine."""

import math
import time
import warnings
from typing import Any

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.diagnostics import effective_sample_size

import ppl_its as its

import against_nutpie
import baselines
import serving
import waits
from common import COMPILATIONS, alone, count_compilations, machine, parser, peak_megabytes, publish

PAGE = "results/performance.md"
WORLD = its.Scenario(num_arms=20, dim=5, beta=5, lam=10, num_demos=10, horizon=1000)


def speed() -> None:
    rivals = {
        "partial": ("", math.nan),
        "bootstrap": ("CVXPY", baselines.seconds_per_decision(baselines.cvxpy_bootstrap)),
        "nuts": ("NumPyro refitted", baselines.seconds_per_decision(baselines.numpyro_refit)),
    }
    rows = []
    for method, (rival, theirs) in rivals.items():
        compile_seconds = its.simulate(WORLD, method=method, num_runs=2).compile_seconds
        cpu = time.process_time()
        walls = [its.simulate(WORLD, method=method, seed=seed).run_seconds for seed in range(3)]
        ours, cpu = np.median(walls) / 1e5, (time.process_time() - cpu) / 3e5
        rows.append(
            {
                "Method": method.replace("partial", "conjugate TS (the floor)"),
                "Per decision": f"{ours * 1e6:.1f} µs",
                "CPU time": f"{cpu * 1e6:.1f} µs",
                "Compiling": f"{compile_seconds:.1f} s",
                "Beside": rival and f"{rival}, {theirs * 1e3:.1f} ms",
                "Ratio": rival and f"**{theirs / ours:.0f}×**",
            }
        )
    publish(PAGE, "speed", rows)


def efficiency() -> None:
    def per_1000(theta: Any, gradients: Any) -> float:
        return 1000 * effective_sample_size(np.array(theta)).min() / np.sum(np.array(gradients))

    rows, later = [], 0
    for lam in (1.0, 10.0, 100.0, math.inf):
        rng, ours, plain = np.random.default_rng(0), [], []
        for index in range(20):
            _, actions, arms, rewards = baselines.draw_problem(rng, lam)
            demos = its.Demonstrations(arms, rewards, expert=its.Expert(beta=5, lam=lam))
            before = len(COMPILATIONS)
            post = its.fit(its.Bandit(actions), demos, num_draws=2000)
            later += (len(COMPILATIONS) - before) * bool(rows or index)
            ours.append(per_1000(post.theta, post.stats["n_steps"]))
            if index < 5:
                precision = np.eye(5) + actions[arms].T @ actions[arms]
                mean = np.linalg.solve(precision, rewards @ actions[arms])
                data = (actions, 1.0 * np.bincount(arms, minlength=20), mean, precision)
                with jax.enable_x64(True):
                    theta, gradients = baselines.compiled_chain(
                        jax.random.key(0), data, lam, 500, 2000
                    )
                    plain.append(per_1000(theta[None], gradients))
        rows.append(
            {
                "λ": f"{lam:g}",
                "Ours, median of 20 logs": f"{np.median(ours):.0f}",
                "Ours, worst": f"{min(ours):.0f}",
                "Plain centred model, median of 5": f"{np.median(plain):.1f}",
            }
        )
    publish(PAGE, "efficiency", rows)
    publish(PAGE, "recompiles", f"The 79 fits after the first compiled {later} programs.")


def _simulated(changes: dict[str, int], num_runs: int) -> tuple[np.ndarray, float]:
    """The seconds of a decision with the bootstrap and with NUTS, and the peak memory."""
    world, sizes = WORLD.replace(**changes), {"num_runs": num_runs, "record_steps": 100}
    seconds = [
        [its.simulate(world, method=method, seed=seed, **sizes).run_seconds for seed in range(3)]
        for method in ("bootstrap", "nuts")
    ]
    return np.median(seconds, axis=1) / num_runs / world.horizon, peak_megabytes()


def scaling() -> None:
    settings = {
        "K = 200": ({"num_arms": 200}, 20),
        "d = 50": ({"dim": 50}, 4),
        "N = 100": ({"num_demos": 100}, 100),
        "T = 10,000": ({"horizon": 10_000}, 20),
        "1000 runs": ({}, 1000),
    }
    columns = ("Setting", "bootstrap", "nuts", "Peak memory")
    unit, rows = alone(_simulated, {}, 100)[0], []
    for name, setting in settings.items():
        seconds, peak = alone(_simulated, *setting)
        rows.append((name, *(f"{x:.1f}×" for x in seconds / unit), f"{peak:.0f} MB"))
    publish(PAGE, "scaling", [dict(zip(columns, row, strict=True)) for row in rows])


def _fitted(rows: int, arms: int, experts: int) -> list[str]:
    import pandas as pd

    rng, parts = np.random.default_rng(0), []
    theta = rng.normal(size=arms)
    for expert in range(experts):
        odds = np.exp(rng.uniform(1, 3) * (theta + rng.uniform(0.1, 1) * rng.normal(size=arms)))
        chosen = rng.choice(arms, rows // experts, p=odds / odds.sum())
        rewards = rng.normal(theta[chosen])
        parts.append(pd.DataFrame({"expert": expert, "arm": chosen, "reward": rewards}))
    started = time.perf_counter()
    log = its.read_log(pd.concat(parts, ignore_index=True), arms=range(arms))
    post = its.fit(log.bandit(), log.demos())
    post.summary(), post.experts(), post.to_arviz()
    checks = post.diagnostics
    return [
        f"{time.perf_counter() - started:.0f} s",
        f"{post.stats['n_steps'].mean():.0f}",
        f"{peak_megabytes():.0f} MB",
        f"{checks.max_rhat:.3f}, {checks.min_ess:.0f}, {checks.divergences}",
    ]


def size() -> None:
    sizes = [
        (1000, 10, 3),
        (10_000, 10, 3),
        (1000, 100, 3),
        (1000, 10, 30),
        (10_000, 100, 10),
        (10**6, 100, 10),
    ]
    columns = (
        "Rows, arms, experts",
        "Time",
        "Gradients a draw",
        "Peak memory",
        "R-hat, ESS, divergences",
    )
    rows = [(" / ".join(f"{n:,}" for n in size), *alone(_fitted, *size)) for size in sizes]
    publish(PAGE, "size", [dict(zip(columns, row, strict=True)) for row in rows])


def _careless(logits: Any, offered: Any) -> Any:
    slip, anything = (
        numpyro.sample("slip", dist.Beta(1.0, 9.0)),
        offered / offered.sum(-1, keepdims=True),
    )
    return dist.Categorical(
        probs=(1 - slip) * jax.nn.softmax(logits, where=offered) + slip * anything
    )


def _heavy(value: Any) -> Any:
    return dist.StudentT(3.0, value, numpyro.sample("spread", dist.HalfNormal(1.0)))


def _sparse(dim: int) -> Any:
    return (
        dist.Laplace(0.0, numpyro.sample("scale", dist.HalfCauchy(1.0))).expand([dim]).to_event(1)
    )


def _hazy(theta: Any) -> Any:
    return dist.StudentT(4.0, theta, 0.3).to_event(1)


def _per_decision(world: its.Scenario, **options: Any) -> float:
    runs = (its.simulate(world, num_runs=60, seed=seed, **options) for seed in range(3))
    return float(np.median([result.run_seconds for result in runs])) / 60 / world.horizon


def parts() -> None:
    paper = its.Scenario(num_arms=5, horizon=200)
    own = {"choice": _careless, "belief": _hazy, "prior": _sparse, "reward": _heavy}
    cases = {"the paper's": {}} | {f"`{k}`": {k: x} for k, x in own.items()} | {"all four": own}
    rows, collapsed = [], _per_decision(paper)
    for name, changes in cases.items():
        ours = _per_decision(paper.replace(**changes)) if changes else collapsed
        refit = baselines.seconds_per_refit(paper.horizon, **changes)
        rows.append(
            {
                "Model": name,
                "Per decision": f"{ours * 1e6:.0f} µs",
                "Over the collapsed route": f"{ours / collapsed:.1f}×",
                "NumPyro refitted": f"{refit * 1e3:.0f} ms",
                "Ratio": f"**{refit / ours:.0f}×**",
            }
        )
    publish(PAGE, "parts", rows)


def rules() -> None:
    world, rows = its.Scenario(num_arms=5), []
    learners = {"inferred": {"assume": its.Expert()}, "known": {}, "unused": {"method": "partial"}}
    for name, learner in learners.items():
        thompson, index = (
            _per_decision(world, policy=x, **learner) for x in ("thompson", "gittins")
        )
        times = {"`thompson`": f"{thompson * 1e6:.1f} µs", "`gittins`": f"{index * 1e6:.1f} µs"}
        rows.append(
            {"The expert's competence": name} | times | {"Ratio": f"**{index / thompson:.1f}**"}
        )
    publish(PAGE, "rules", rows)


def cluster() -> None:
    from distributed import Client, LocalCluster

    seconds = []
    for workers in (1, 2):
        layout = {"n_workers": workers, "threads_per_worker": 1, "dashboard_address": None}
        with LocalCluster(host="127.0.0.1", **layout) as local, Client(local) as client:
            study = {"over": {"beta": [2, 5]}, "methods": ["nuts"], "executor": client}
            its.sweep(WORLD, num_runs=100, record_steps=10, **study)  # Each worker compiles.
            started = time.perf_counter()
            its.sweep(WORLD, num_runs=400, record_steps=10, seed=1, **study)
            seconds.append(time.perf_counter() - started)
    one, two = seconds
    text = f"800 NUTS runs took {one:.1f} s on one worker and {two:.1f} s on two: {one / two:.2f}×."
    publish(PAGE, "cluster", text)


def main() -> None:
    every = [waits.waits, waits.real_sizes, speed, parts, rules, efficiency, scaling, size, cluster]
    every += [serving.agent, serving.propensities, serving.batches, serving.long_life]
    every += [serving.a_million, waits.caches, against_nutpie.nutpie, against_nutpie.crowds]
    named = {part.__name__: part for part in every}
    options = parser(__doc__)
    options.add_argument("--only", action="append", choices=list(named))
    chosen = options.parse_args().only or named
    count_compilations()
    warnings.simplefilter("always", its.InferenceWarning)
    for name in chosen:
        named[name]()
    publish(PAGE, "machine", f"Measured on {machine()}.")


if __name__ == "__main__":
    main()
