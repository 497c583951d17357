"""The benchmark's whole processes, imports included, beside a plain NumPyro script."""

import compileall
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

import ppl_its as its

from common import publish

PAGE = "results/performance.md"
PLAIN = Path(__file__).with_name("plain_fit.py")
FIT = """
import sys, pandas, ppl_its as its
from numpyro.diagnostics import effective_sample_size
table = pandas.read_csv(sys.argv[1])
log = its.read_log(table, context=[name for name in table if name.startswith("x")])
post = its.fit(log.bandit(), log.demos(), progress=False)
post.summary()
checks = post.diagnostics
print(effective_sample_size(post.theta).min(), checks.max_rhat, checks.min_ess, checks.divergences)
"""
AGENT = """
import sys, ppl_its as its
if sys.argv[1].endswith(".csv"):
    agent = its.Agent.from_log(its.read_log(sys.argv[1]))
    agent.save(sys.argv[1] + ".its")
else:
    agent = its.Agent.load(sys.argv[1])
agent.update(agent.select(), 10.0)
agent.probabilities()
agent.add_arm("new")
agent.select()
"""


def synthetic_log(
    rows: int, arms: int, experts: int, columns: int = 0, seed: int = 0
) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    context, expert = rng.normal(size=(rows, columns)), np.arange(rows) % experts
    design = np.column_stack([np.ones(rows), context]) / np.sqrt(1 + columns)
    theta = rng.normal(size=(1 + columns, arms))
    beliefs = theta + 0.5 * rng.normal(size=(experts, *theta.shape))
    logits = 1.5 * np.einsum("nc,nck->nk", design, beliefs[expert])
    arm = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    arm[:arms] = range(arms)
    reward = rng.normal(10 + 2 * (design @ theta)[np.arange(rows), arm], 3)
    table = pd.DataFrame(context, columns=[f"x{n}" for n in range(columns)])
    return table.assign(expert=expert, arm=arm, reward=reward)


def process(
    folder: Path, script: str | Path, argument: Path, **variables: str
) -> tuple[float, list[float]]:
    """The seconds that a new process takes with the cache in `folder`, and what it prints."""
    command = [
        sys.executable,
        *([script] if isinstance(script, Path) else ["-c", script]),
        argument,
    ]
    environment = os.environ | {"PPL_ITS_CACHE": str(folder / "cache")} | variables
    compileall.compile_dir(Path(its.__file__).parent, quiet=1)  # As `pip install` does.
    started = time.perf_counter()
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    return time.perf_counter() - started, list(map(float, output.split()))


def written(folder: Path, name: str, *sizes: int) -> Path:
    synthetic_log(*sizes).to_csv(path := folder / f"{name}.csv", index=False)
    return path


def _round() -> dict[str, float]:
    """The seconds of each process, from an empty cache, with the baseline's first."""
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        first, other = (
            written(folder, "first", 120, 6, 3),
            written(folder, "other", 150, 7, 4, 0, 1),
        )
        before = process(folder, PLAIN, first)[0]
        seconds = {
            "First `fit` and its summary": process(folder, FIT, first)[0],
            "A later process, with 150 rows, 7 arms and 4 experts": process(folder, FIT, other)[0],
            "First agent": process(folder, AGENT, first)[0],
            "The same in a later process": process(folder, AGENT, first)[0],
            "The same from a saved agent": process(folder, AGENT, folder / "first.csv.its")[0],
        }
        after = process(folder, PLAIN, first)[0]
    return {"Plain NumPyro, before and after": (before + after) / 2} | seconds


def waits() -> None:
    seconds = pd.DataFrame([_round() for _ in range(5)])
    ratios = seconds.iloc[:, 1:].div(seconds.iloc[:, 0], axis=0)
    cells = {k: f"**{x.median():.2f}** ({x.min():.2f} to {x.max():.2f})" for k, x in ratios.items()}
    rows = [
        {"Process": name, "Time": f"{x.median():.1f} s", "Ratio": cells.get(name, "")}
        for name, x in seconds.items()
    ]
    publish(PAGE, "waits", rows)


def plain_seconds(folder: Path) -> float:
    """The baseline on 120 rows: the median of three processes, since the first may read a disk."""
    path = written(folder, "small", 120, 6, 3)
    return float(np.median([process(folder, PLAIN, path)[0] for _ in range(3)]))


def real_sizes() -> None:
    sizes = {
        "2,000 rows, 12 experts, 8 arms, 11 columns": (2000, 8, 12, 11),
        "200 experts, two rows each": (400, 3, 200),
    }
    rows = []
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        unit = plain_seconds(folder)
        for name, size in sizes.items():
            path = written(folder, "log", *size)
            ours, (ess, rhat, least, divergences) = process(folder, FIT, path)
            theirs, (their_ess,) = process(folder, PLAIN, path)
            rows.append(
                {
                    "Log": name,
                    "Time": f"{ours:.0f} s",
                    "Over plain NumPyro's on 120 rows": f"**{ours / unit:.1f}**",
                    "R-hat, ESS, divergences": f"{rhat:.3f}, {least:.0f}, {divergences:.0f}",
                    "Effective draws of θ a second": f"{ess / ours:.0f}",
                    "Plain NumPyro's, on this log": f"{their_ess / theirs:.0f} in {theirs:.0f} s",
                }
            )
    publish(PAGE, "real sizes", rows)


def caches() -> None:
    """Our cache of compiled programs beside JAX's own, which still has to trace them."""
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        log = written(folder, "log", 120, 6, 3)
        jaxs = {"PPL_ITS_CACHE": "off", "JAX_COMPILATION_CACHE_DIR": str(folder / "jax")}
        jaxs |= {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
        ratios = []
        for script in (FIT, AGENT):
            rounds = [[process(folder, script, log, **x)[0] for x in (jaxs, {})] for _ in range(4)]
            ratios.append(np.median([theirs / ours for theirs, ours in rounds[1:]]))
    text = "With JAX's own persistent cache in place of ours, a later process takes **{:.2f}** "
    publish(
        PAGE,
        "caches",
        (text + "times as long to fit, and **{:.2f}** to start an agent.").format(*ratios),
    )
