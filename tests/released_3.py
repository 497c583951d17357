"""Agents, posteriors, a study and a benchmark as 5ecefbe stored them in fixtures/released_3/.

`python tests/released_3.py FOLDER`, run with that commit installed, writes them.
"""

import json
import sys
import warnings
from pathlib import Path

import numpy as np

import ppl_its as its
from ppl_its.runtime.process import library_versions

import released_2
import shapes

FOLDER = Path(__file__).parent / "fixtures" / "released_3"
HOME = {"segment": "home"}
BENCHMARK = {
    "samplers": ["bootstrap", "partial"],
    "problems": "paper",
    "num_draws": 250,
    "num_repeats": 1,
    "num_runs": 2,
    "horizon": 5,
}


def study():
    return {
        "world": its.Scenario(num_arms=3, horizon=12),
        "over": {"beta": [1.0, 3.0]},
        "methods": ["partial", "bootstrap"],
        "num_runs": 4,
        "seed": 5,
    }


def stores():
    return its.read_log(shapes.stores(), task_column="store")


def agents():
    rng = np.random.default_rng(3)
    of_a_task = its.Agent.from_log(stores(), task="store 0", seed=1)
    of_a_task.observe(of_a_task.decide(5).decision_id, rng.normal(10, 1, 5))

    # Its first 30 decisions are settled. Of the next 20, only the sales have been reported.
    log = released_2.sales_log()
    pending = its.Agent.from_log(log, expert=released_2.EXPERT, prior_sd=1.0, seed=2)
    for count in (30, 20):
        pending.expire(0)
        rows = released_2.customers(rng, count)
        made = pending.decide(rows.assign(shop="Leeds"), keep="shop")
        pending.observe(made.decision_id[released_2.bought(rng, rows, made.arm)], 1)

    # Most of its rewards have left its journal, and it has an arm that came later.
    changed = its.Agent(*released_2.small_problem(), half_life=50, max_decisions=4, seed=3)
    for _ in range(5):
        changed.observe(changed.decide(3).decision_id, rng.normal(size=3))
    changed.add_arm("d")
    changed.update(["d", "c"], [0.9, -1.1])
    changed.retire_arm("b")
    return {"of_a_task": of_a_task, "pending": pending, "changed": changed}


def offer(name):
    """The arguments of an agent's next decisions."""
    return released_2.sales_log().options(HOME) if name == "pending" else {}


def posteriors():
    log, sizes = stores(), {"num_draws": 20, "num_chains": 2}
    default_of_then = its.Expert(bias=None, lapse=None, habit=None)
    return {
        "one_task": its.fit(*released_2.small_problem(), **sizes),
        "tasks": its.fit(log.bandit(), log.demos(default_of_then), **sizes),
    }


def write(folder):
    expected = {"versions": library_versions()}
    for name, agent in agents().items():
        agent.save(folder / f"{name}.its")
        expected[name] = {
            "journal": agent.journal().to_csv(index=False),
            "health": agent.health,
            "repr": repr(agent),
            "summary": agent.summary(**offer(name), num_draws=20_000).to_dict("list"),
            "selections": [agent.select(**offer(name)) for _ in range(40)],
        }
    for name, posterior in posteriors().items():
        posterior.to_arviz().to_netcdf(str(folder / f"{name}.nc"), engine="h5netcdf")
        expected[name] = posterior.theta.tolist()
    expected["study"] = its.sweep(**study(), out=folder / "study")["regret"].values.tolist()
    expected["benchmark"] = its.benchmark(**BENCHMARK, out=folder / "benchmark").to_csv()
    (folder / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    write(Path(sys.argv[1]))
