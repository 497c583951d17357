"""Default fits of real logs: whether they converge, and how fast. See docs/results/people.md."""

import argparse
import time
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from importlib.metadata import version
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import ppl_its as its
from ppl_its.posterior.diagnostics import Mixing

from common import kept, parser, publish

PAGE = "results/people.md"
FACTORS = ["base", "ligand", "solvent", "concentration", "temperature"]
KNOWN = 40  # answers
RACE = {"chains": 2, "draws": 2000}


def travellers(data: Path) -> its.Log:
    columns = {"decision_column": "individual", "arm_column": "mode", "chosen_column": "choice"}
    return its.read_log(data / "modechoice.csv", features=["gc", "ttme"], **columns)


def search(data: Path) -> its.Log:
    return its.read_log(data / "search_log.csv", arms=data / "search_arms.csv")


def judges(data: Path) -> its.Log:
    table = pd.read_csv(data / "judges.csv")
    known = np.random.default_rng(10).choice(table["item"].unique(), KNOWN, replace=False)
    table["gold"] = table.truth.where(table["item"].isin(known))
    return its.read_log(table, task_column="item", answer_column="gold")


def light_fields(data: Path) -> its.Log:
    return its.read_log(data / "lightfield_pairs.csv", task_column="scene")


def trees(data: Path) -> its.Log:
    columns = {"task_column": "tree", "expert_column": "person", "arm_column": "leaf"}
    return its.read_log(data / "trees_choices.csv", **columns)


def buttons(data: Path, one_in: int = 1) -> its.Log:
    table = pd.read_csv(data / "buttons_choices.csv")
    table = table[(table.person + 1) % one_in == 0]
    return its.read_log(table, task_column=["person", "task"], expert_column="person")


def chemists(data: Path) -> its.Log:
    arms = data / "reactions_arms.csv"
    choices = data / "reactions_choices.csv"
    return its.read_log(choices, arms=arms, features=FACTORS, order_column="step")


LOGS = {x.__name__: x for x in (travellers, search, judges, light_fields, trees, buttons, chemists)}


def checks(options: argparse.Namespace) -> None:
    rows = [kept(options.keep, x, partial(_checked, x, options.data)) for x in options.logs]
    publish(PAGE, "checks", rows)


def _checked(name: str, data: Path) -> dict[str, str]:
    log = LOGS[name](data)
    start = time.process_time()
    post = its.fit(log.bandit(), log.demos())
    found = post.diagnostics
    print(name, found.verdict, flush=True)
    return {
        "Log": name.replace("_", " "),
        "Draws a chain": f"{post.theta.shape[1]:,}",
        "R-hat": f"{found.max_rhat:.3f}",
        "ESS": f"{found.min_ess:,.0f}",
        "Divergences": str(found.divergences),
        "Passes": "no" if found.doubts else "yes",
        "CPU minutes": f"{(time.process_time() - start) / 60:.1f}",
    }


def _ours(log: its.Log) -> Callable[[int], Mapping[str, np.ndarray]]:
    def sample(draws: int) -> Mapping[str, np.ndarray]:
        sizes = {"num_draws": draws, "num_chains": RACE["chains"]}
        return its.fit(log.bandit(), log.demos(), **sizes, progress=False).samples

    sample(1)  # It compiles here.
    return sample


def _theirs(log: its.Log) -> Callable[[int], Mapping[str, np.ndarray]]:
    """On the package's own density, with the same sums, and with every site non-centred."""
    import nutpie
    from nutpie.compiled_pyfunc import from_pyfunc

    jax.config.update("jax_enable_x64", True)  # nutpie calls from threads of its own.
    target = jax.device_put(its.evidence(log.bandit(), log.demos()))
    start = np.asarray(target.start())

    def log_density(z: jax.Array, target: its.Target) -> jax.Array:
        found = target.evaluate(z)
        return found.log_prior + found.log_likelihood

    # The package compiles its own programs without this library too, which is slow on short axes.
    options = {"xla_cpu_experimental_ynn_fusion_type": ""}
    gradient = jax.jit(jax.value_and_grad(log_density), compiler_options=options)
    gradient(start, target)
    sites = jax.jit(jax.vmap(jax.vmap(lambda z: target.evaluate(z).sample)))

    def density(z: np.ndarray) -> tuple[float, np.ndarray]:
        value, slope = gradient(z, target)
        return float(value), np.array(slope)

    model = from_pyfunc(
        ndim=len(start),
        make_logp_fn=lambda: density,
        make_expand_fn=lambda *_: lambda z: {"z": z},
        expanded_dtypes=[start.dtype],
        expanded_shapes=[start.shape],
        expanded_names=["z"],
        make_initial_point_fn=lambda seed: np.random.default_rng(seed).normal(start, 0.5),
    )

    def sample(draws: int) -> Mapping[str, np.ndarray]:
        run = nutpie.sample(model, draws=draws, chains=RACE["chains"], seed=0, progress_bar=False)
        return jax.tree.map(np.asarray, sites(np.asarray(run.posterior["z"])))

    return sample


def nutpie(options: argparse.Namespace) -> None:
    logs = {"judges": judges(options.data), "a sixth of the buttons": buttons(options.data, 6)}
    rows = []
    for name, log in logs.items():
        row, rates = {"Log": name}, []
        for sampler, prepare in {"Ours": _ours, f"nutpie {version('nutpie')}": _theirs}.items():
            sample = prepare(log)
            start = time.perf_counter()
            draws = sample(RACE["draws"])
            seconds = time.perf_counter() - start
            ess = Mixing.of(draws).ess
            rates.append(ess / seconds)
            row[sampler] = f"{ess:,.0f} in {seconds:.0f} s"
        rows.append(row | {"Ratio": f"**{rates[0] / rates[1]:.1f}**"})
        print(rows[-1], flush=True)
    publish(PAGE, "nutpie", rows)


def main() -> None:
    studies = {study.__name__: study for study in (checks, nutpie)}
    options = parser(__doc__)
    options.add_argument("study", choices=studies)
    options.add_argument("data", type=Path, help="the folder of the logs")
    usual = [name for name in LOGS if name != "chemists"]  # They take hours.
    options.add_argument("--logs", nargs="+", choices=LOGS, default=usual)
    given = options.parse_args()
    warnings.simplefilter("ignore", its.InferenceWarning)  # The tables give the checks.
    studies[given.study](given)


if __name__ == "__main__":
    main()
