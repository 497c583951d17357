"""This tree's time over an earlier release's, in processes that take turns. Use an idle machine.

Unpack the release first, as by `mkdir old && git archive COMMIT | tar -x -C old`.
"""

import argparse
import compileall
import multiprocessing
import os
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import pandas as pd

HERE = Path(__file__).resolve().parents[1]
ROUNDS = 4


class Timing(NamedTuple):
    seconds: float
    cpu_seconds: float = np.nan  # of all threads, which other work on the machine changes less
    effective_draws: float = np.nan  # the least of any entry of θ
    megabytes: float = np.nan  # at the process's peak

    def so_far(self) -> "Timing":
        """The time since this reading of the `clocks`."""
        now = clocks()
        return Timing(now.seconds - self.seconds, now.cpu_seconds - self.cpu_seconds)


def clocks() -> Timing:
    return Timing(time.perf_counter(), time.process_time())


# Each function below imports the package itself, since its process must choose a tree first.


def _fitted(seed: int, table: pd.DataFrame | None = None, task_column: str | None = None) -> Timing:
    from numpyro.diagnostics import effective_sample_size

    import ppl_its as its

    log = its.read_log(its.example_log() if table is None else table, task_column=task_column)
    start = clocks()
    posterior = its.fit(log.bandit(), log.demos(), seed=seed, progress=False)
    timing = start.so_far()
    return timing._replace(effective_draws=effective_sample_size(posterior.theta).min())


def first_fit(seed: int) -> Timing:
    """With the imports."""
    start = clocks()
    _fitted(seed)
    return start.so_far()


def example(seed: int) -> Timing:
    return _fitted(seed)


def crowd(seed: int) -> Timing:
    """200 experts with two rows each."""
    from waits import synthetic_log

    return _fitted(seed, synthetic_log(400, 3, 200))


def tasks(seed: int) -> Timing:
    """100 tasks, in each of which three experts choose four times."""
    from waits import synthetic_log

    logs = [synthetic_log(12, 3, 3, seed=task).assign(task=task) for task in range(100)]
    return _fitted(seed, pd.concat(logs, ignore_index=True), "task")


def million(seed: int) -> Timing:
    """A million rows of five experts on five arms, with reading and compiling."""
    from common import peak_megabytes
    from waits import synthetic_log

    table = synthetic_log(10**6, 5, 5)
    start = clocks()
    draws = _fitted(seed, table).effective_draws
    return start.so_far()._replace(effective_draws=draws, megabytes=peak_megabytes())


def simulated_decision(seed: int) -> Timing:
    import ppl_its as its

    world = its.Scenario(num_arms=20, dim=5, beta=5, lam=10, num_demos=10, horizon=1000)
    result = its.simulate(world, method="nuts", num_runs=50, seed=seed, progress=False)
    return Timing(result.run_seconds / (50 * world.horizon))


def live_decision(seed: int) -> Timing:
    """`select` and `update`, with five arms."""
    from serving import latencies, ours

    step = ours(5)
    step()
    return Timing(float(np.mean(latencies(step, 2000))))


PARTS = {
    part.__name__: part
    for part in (first_fit, example, crowd, tasks, million, simulated_decision, live_decision)
}


def _enter(tree: Path, cache: str) -> None:
    sys.path.insert(0, str(tree))
    os.environ["PPL_ITS_CACHE"] = cache
    warnings.simplefilter("ignore")  # The effective draws show how well each side converged.


def _process(tree: Path, cache: str) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _enter, (tree, cache))


def _cold(part: Callable[[int], Timing], release: Path) -> list[list[Timing]]:
    """A new process with an empty cache for each timing."""

    def once(tree: Path, seed: int) -> Timing:
        with TemporaryDirectory() as cache, _process(tree, cache) as process:
            return process.submit(part, seed).result()

    return [[once(HERE, seed), once(release, seed)] for seed in range(ROUNDS // 2)]


def _warm(part: Callable[[int], Timing], release: Path) -> list[list[Timing]]:
    """One process for each tree. They compile side by side, and are then timed in turns."""
    with (
        TemporaryDirectory() as caches,
        _process(HERE, f"{caches}/here") as new,
        _process(release, f"{caches}/release") as old,
    ):
        for compiling in [new.submit(part, ROUNDS), old.submit(part, ROUNDS)]:
            compiling.result()
        return [[side.submit(part, seed).result() for side in (new, old)] for seed in range(ROUNDS)]


def _said(pairs: np.ndarray) -> str:
    """From a row of this tree's figure and the release's for each round."""
    ratios = pairs[:, 0] / pairs[:, 1]
    new, old = np.median(pairs, axis=0)
    spread = f"{ratios.min():.2f} to {ratios.max():.2f}"
    return f"{np.median(ratios):.2f} ({spread}), which is {new:.3g} over {old:.3g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", type=Path, help="a folder that holds that release's ppl_its/")
    parser.add_argument("--only", action="append", choices=list(PARTS))
    options = parser.parse_args()
    release = options.release.resolve()
    if not (release / "ppl_its" / "__init__.py").exists():
        parser.error(f"{release} has no package ppl_its; give the folder above it")
    for tree in (HERE, release):
        compileall.compile_dir(tree / "ppl_its", quiet=1)  # As `pip install` does.
    for name in options.only or PARTS:
        measure = _cold if PARTS[name] in (first_fit, million) else _warm
        *times, draws, memory = np.moveaxis(np.array(measure(PARTS[name], release)), -1, 0)
        if np.isfinite(memory).all():
            print(f"{name}: megabytes {_said(memory)}")
        for unit, seconds in zip(("second", "CPU second"), times, strict=True):
            figures = {f"{unit}s": seconds, f"effective draws a {unit}": draws / seconds}
            for label, pairs in figures.items():
                if np.isfinite(pairs).all():
                    print(f"{name}: {label} {_said(pairs)}", flush=True)


if __name__ == "__main__":
    main()
