"""A search among 1,728 real reactions, with and without advice: docs/results/reactions.md.

The advice is ten chemists' first five picks, without their yields. Everything is at its default.
The chemists with odd numbers served for choices of design, and the report is on the others.
"""

import io
import os
import subprocess
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import ppl_its as its

from common import kept_table, markdown, mean_and_error, measured, parser, plus_minus, publish

PAGE = "results/reactions.md"
FACTORS = ["base", "ligand", "solvent", "concentration", "temperature"]
ADVISERS = 10
BATCHES, SIZE = 6, 5
SHOWN = (5, 10, 20, 30)


def search(agent: its.Agent, yields: pd.Series, batches: range) -> pd.DataFrame:
    """Each experiment's arm and yield, and the CPU seconds that its batch took."""
    trials = []
    for batch in batches:
        start = time.process_time()
        made = agent.decide(1, k=SIZE)
        found = yields[made.arm].reset_index()
        agent.observe(made.decision_id, found["yield"].to_numpy())
        trials.append(found.assign(batch=batch, seconds=time.process_time() - start))
    return pd.concat(trials)


def our_run(folder: Path, chemists: pd.DataFrame, run: int, *, advised: bool) -> pd.DataFrame:
    yields = pd.read_csv(folder / "reactions_truth.csv", index_col="arm")["yield"]
    read = partial(its.read_log, arms=folder / "reactions_arms.csv", features=FACTORS)
    rng = np.random.default_rng(run)
    if advised:
        names = rng.choice(chemists.expert.unique(), ADVISERS, replace=False)
        advice = chemists[(chemists.step <= SIZE) & chemists.expert.isin(names)]
        log = read(advice[["expert", "arm"]])
        agent = its.Agent.from_log(log, policy="improvement", seed=run)
        return search(agent, yields, range(BATCHES)).assign(run=run)

    # The first batch is random, as BayBE's is, and so its choices are no evidence.
    first = yields.sample(SIZE, random_state=rng).reset_index()
    bandit = read(first, reward_column="yield").bandit()
    history = its.History(first.arm, first["yield"])
    agent = its.Agent(bandit, history=history, policy="improvement", seed=run)
    later = search(agent, yields, range(1, BATCHES))
    return pd.concat([first.assign(batch=0), later]).assign(run=run)


def baybe(python: Path, folder: Path, runs: int) -> pd.DataFrame:
    script = Path(__file__).with_name("reactions_baybe.py")
    command = [python, script, folder, *map(str, (runs, BATCHES, SIZE))]
    # Threads that wait for each other would count against its CPU time.
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, env=environment)
    return pd.read_csv(io.StringIO(done.stdout), dtype={"version": str})


def described(trials: pd.DataFrame) -> dict[str, object]:
    """A row of the table. One who stopped early keeps their best."""
    runs = trials.groupby("run")
    row: dict[str, object] = {"Runs": runs.ngroups}
    for count in SHOWN:
        best = runs.head(count).groupby("run")["yield"].max()
        row[f"After {count}"] = plus_minus(*mean_and_error(best))
    repeats = runs.head(SHOWN[-1]).duplicated(["run", "arm"]).sum() / runs.ngroups
    row["Repeats"] = f"{repeats:.1f}"
    row["CPU seconds a batch"] = ""
    if "seconds" in trials:  # The first run compiles, and a first batch has no yields to fit.
        later = trials[(trials.run > 0) & (trials.batch > 0)]
        row["CPU seconds a batch"] = f"{later.seconds.mean():.1f}"
    return row


def main() -> None:
    options = parser(__doc__)
    options.add_argument("folder", type=Path, help="holds reactions_{arms,truth,choices}.csv")
    options.add_argument("--runs", type=int, default=40, help="with advice")
    options.add_argument("--runs-alone", type=int, default=40, help="without it")
    options.add_argument("--baybe", type=Path, help="the Python of an environment that has BayBE")
    options.add_argument("--baybe-runs", type=int, default=12)
    options.add_argument("--tuning", action="store_true", help="the odd chemists; only printed")
    given = options.parse_args()
    chemists = pd.read_csv(given.folder / "reactions_choices.csv").sort_values(
        "step", kind="stable"
    )
    is_odd = chemists.expert.str.removeprefix("c").astype(int) % 2 == 1
    chemists = chemists[is_odd == given.tuning]

    def ours(name: str, runs: int, *, advised: bool) -> pd.DataFrame:
        one = partial(our_run, given.folder, chemists, advised=advised)
        name += "_tuning" if given.tuning else ""
        return pd.concat(
            kept_table(given.keep, f"{name}_{n}", partial(one, n)) for n in range(runs)
        )

    def table() -> list[dict[str, object]]:
        found = {
            "With advice": ours("advised", given.runs, advised=True),
            "Without advice": ours("alone", given.runs_alone, advised=False),
            "The chemists": chemists.rename(columns={"expert": "run", "reward": "yield"}),
        }
        if given.baybe:
            work = partial(baybe, given.baybe, given.folder, given.baybe_runs)
            trials = kept_table(given.keep, "baybe", work)
            found[f"BayBE {trials.version.iloc[0]}"] = trials
        return [{"Search": name} | described(trials) for name, trials in found.items()]

    if given.tuning:
        print(markdown(pd.DataFrame(table())))
        return
    with measured(PAGE, "reactions run"):
        publish(PAGE, "reactions", table())


if __name__ == "__main__":
    main()
