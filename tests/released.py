"""Studies and agents as a release stored them in fixtures/released/.

`python tests/released.py FOLDER`, run with that release installed, writes them.
"""

import json
import math
import sys
from pathlib import Path

import numpy as np
import numpyro.distributions as dist

import ppl_its as its

FOLDER = Path(__file__).parent / "fixtures" / "released"
FEATURES = np.array([[1.0, 0.5], [-0.3, 0.8], [0.2, -1.0]])


def studies():
    """The arguments of `sweep`, by name."""
    logs = [its.Demonstrations(["a", "a", "b"], [1.4, None, 0.1]), its.Demonstrations(["c", "c"])]
    bandit = its.Bandit.independent(["a", "b", "c"], noise_sd=2.0)
    clicks = {"num_arms": 3, "dim": 2, "reward": "bernoulli", "contextual": True}
    crowd = {"beta": [3, -1, 2], "lam": [math.inf, 2, 0], "epsilon": [None, 0.3, None]}
    assumed = {"default": its.Expert(), "prior": its.Expert(beta=dist.LogNormal(1.0, 0.5), lam=2)}
    common = {"num_runs": 4, "seed": 5}
    return {
        name: common | arguments
        for name, arguments in {
            "crowd": {"world": its.Scenario(horizon=12, **crowd), "methods": ["partial"]},
            "clicks": {"world": its.Scenario(horizon=12, **clicks), "methods": ["bootstrap"]},
            "assumed": {"world": its.Scenario(horizon=12), "over": {"assume": assumed}},
            "replay": {
                "world": its.Replay(bandit, [[1.0, 0.2, -0.5], [0.0, 0.3, 1.5]], logs, horizon=12),
                "methods": ["partial", "nuts"],
            },
        }.items()
    }


def agents():
    """Each agent, with the arguments of its next decisions."""
    expert = its.Expert(beta=2.0, lam=3.0)
    demos = its.Demonstrations([0, 0, 2], [1, 0, None], expert=expert)
    fixed = its.Agent(its.Bandit.independent(3, reward="bernoulli"), demos, seed=1)
    fixed.update([1, 2, 0], [1, 0, 1])
    demos = its.Demonstrations([0, 1], [1, 0], expert=expert, features=[FEATURES, -FEATURES])
    bandit = its.Bandit.contextual(2, reward="bernoulli")
    contextual = its.Agent(bandit, demos, sampler="bootstrap", seed=2)
    contextual.update(2, 1, features=FEATURES)
    return {"clicks": (fixed, {}), "contexts": (contextual, {"features": FEATURES})}


def write(folder):
    expected = {}
    for name, arguments in studies().items():
        expected[name] = its.sweep(**arguments, out=folder)["regret"].values.tolist()
    for name, (agent, offer) in agents().items():
        agent.save(folder / f"{name}.its")
        expected[f"{name}.its"] = [agent.select(**offer) for _ in range(40)]
    (folder / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
