"""Agents, a study and a posterior as commit 01ba503 stored them in fixtures/released_2/.

`python tests/released_2.py FOLDER`, run with that commit installed, writes them.
"""

import json
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import ppl_its as its

FOLDER = Path(__file__).parent / "fixtures" / "released_2"
EXPERT = its.Expert(beta=1.0, lam=3.0)
RATES = {("home", "a"): 0.2, ("home", "b"): 0.17, ("office", "a"): 0.1, ("office", "b"): 0.12}


def study():
    return {
        "world": its.Scenario(horizon=12, lapse=0.1, drift=0.1),
        "over": {"policy": ["thompson", "gittins"]},
        "methods": ["partial", "nuts"],
        "record": ["arm"],
        "half_life": 20,
        "num_runs": 4,
        "seed": 5,
    }


def customers(rng, count):
    return pd.DataFrame({"segment": rng.choice(["home", "office"], count)})


def bought(rng, rows, arms):
    return rng.random(len(rows)) < [RATES[cell] for cell in zip(rows.segment, arms, strict=True)]


def sales_log():
    rng = np.random.default_rng(1)
    rows = customers(rng, 60).assign(expert="ana", arm=rng.choice(["a", "b"], 60))
    return its.read_log(rows.assign(reward=bought(rng, rows, rows.arm)), context="segment")


def small_problem():
    demos = its.Demonstrations(["a", "a", "b"], [1.4, None, 0.1], expert=EXPERT, name="ana")
    return its.Bandit.independent(["a", "b", "c"]), demos


def agents():
    rng = np.random.default_rng(2)
    # Sales came before the zeros, so that commit folded them about the wrong mode.
    misfolded = its.Agent.from_log(sales_log(), expert=EXPERT, prior_sd=1.0, seed=1)
    rows = customers(rng, 3000)
    made = misfolded.decide(rows)
    misfolded.observe(made.decision_id[bought(rng, rows, made.arm)], 1)
    misfolded.expire(0)
    misfolded.decide(customers(rng, 5))

    forgetful = its.Agent(*small_problem(), sampler="bootstrap", half_life=10, seed=2)
    forgetful.observe(forgetful.decide(6).decision_id[:4], [0.5, -0.2, 1.0, 0.3])
    forgetful.update(["c", "b"], [0.9, -1.1])
    forgetful.add_arm("d")
    forgetful.retire_arm("b")

    counts = its.Agent(its.Bandit.independent(2, reward="student_t"), policy="ucb", seed=3)
    for _ in range(20):
        arms = rng.integers(2, size=30)
        counts.update(arms, 0.5 * arms + rng.standard_t(4, 30))
    return {"misfolded": misfolded, "forgetful": forgetful, "updated": counts}


def write(folder):
    expected = {"study": its.sweep(**study(), out=folder)["regret"].values.tolist()}
    for name, agent in agents().items():
        agent.save(folder / f"{name}.its")
        expected[name] = {"journal": agent.journal().to_csv(index=False), "health": agent.health}
        if name != "misfolded":
            expected[name]["summary"] = agent.summary(num_draws=20_000).to_dict("list")
            expected[name]["selections"] = [agent.select() for _ in range(40)]
    posterior = its.fit(*small_problem(), num_draws=20, num_chains=2)
    posterior.to_tree().to_netcdf(folder / "posterior.nc", engine="h5netcdf")
    (folder / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    write(Path(sys.argv[1]))
