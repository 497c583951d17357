"""How soon an agent notices a change in its rewards, and how often it warns of none."""

import warnings
from typing import Any

import numpy as np

import ppl_its as its

from common import parser, publish

SEEDS, CALM, LONGEST = 10, 2000, 1000
CHANGES = {
    "100 times larger": lambda reward, sd: 100 * reward,
    "2 noise sds lower": lambda reward, sd: reward - 2 * sd,
}


def until_warned(agent: its.Agent, pay: Any, steps: int) -> list[int]:
    """The steps at which the agent warned."""
    found = []
    for step in range(1, steps + 1):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", its.InferenceWarning)
            arm = agent.select()
            agent.update(arm, pay(arm))
        found += [step] * bool(caught)
    return found


def main() -> None:
    parser(__doc__).parse_args()
    log = its.read_log(its.example_log())
    post = its.fit(log.bandit(), log.demos())
    false_alarms = divergences = 0
    delays: dict[str, list[int]] = {name: [] for name in CHANGES}
    for seed in range(SEEDS):  # The truth is a draw from the log's posterior.
        rng = np.random.default_rng(seed)
        means = dict(zip(log.arms, post.theta[0, 50 * seed], strict=True))
        sd = post.samples["noise_sd"][0, 50 * seed]

        def pay(arm: str, rng: Any = rng, means: Any = means, sd: float = sd) -> float:
            return rng.normal(means[arm], sd)

        agent = its.Agent(log.bandit(), log.demos(), seed=seed)
        false_alarms += len(until_warned(agent, pay, CALM))
        divergences += agent.health["divergences"]
        for name, change in CHANGES.items():
            agent = its.Agent(log.bandit(), log.demos(), seed=seed)
            until_warned(agent, pay, 100)
            found = until_warned(agent, lambda arm, f=change, sd=sd: f(pay(arm), sd), LONGEST)
            delays[name].append(found[0] if found else LONGEST)
    soon = " and ".join(f"{max(steps)} once they were {name}" for name, steps in delays.items())
    publish(
        "results/agent.md",
        "alarms",
        f"Over {SEEDS} agents started from the example log, the warning came by reward {soon}. In "
        f"{SEEDS * CALM:,} decisions with no change there were {false_alarms} warnings, and "
        f"{divergences / (SEEDS * CALM):.2%} of the draws diverged.",
    )


if __name__ == "__main__":
    main()
