"""The claims of the paper's Section 6, each as ratios of mean regrets that must lie in a range."""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

import ppl_its as its

from common import plus_minus, ratio_and_error

BANDITS = {"5 arms": its.Scenario(num_arms=5), "linear": its.Scenario(num_arms=20, dim=5)}
LINEAR, PLANE = BANDITS["linear"], its.Scenario(num_arms=10, dim=2)
BETAS, PLANE_BETAS = [1, 2, 5, 10, 20], [1, 5]
ERRORS = [0, 0.1, 0.25, 0.5, 1]  # 1/λ
LAMS = [1 / error if error else math.inf for error in ERRORS]
EPSILONS = [0.8, 0.5, 0.2, 0.0]
# The softmax nearest an ε-greedy expert is not given, so its β is Figure 2's 5, or else this.
FITTED = its.Expert(beta="mle", lam=LINEAR.lam)
DELIBERATE, PERFECT = LINEAR.replace(beta=10), LINEAR.replace(lam=math.inf)
ESTIMATED = {how: its.Expert(beta=how, lam=PERFECT.lam) for how in ("mle", "entropy")}
RUNS, PLANE_RUNS = 100, 200
# A ratio that the paper's 100 runs cannot decide gets the next number of runs.
LADDER = (RUNS, 300, 1000, 3000)


class Learner(NamedTuple):
    world: its.Scenario
    method: str = "bootstrap"
    assume: its.Expert | None = None


class Ratio(NamedTuple):
    """Of the mean regret of the learners `above` to that of those `below`."""

    above: Sequence[Learner]
    below: Sequence[Learner]


class Claim(NamedTuple):
    text: str
    test: str
    ratios: list[Ratio]
    low: float = -math.inf
    high: float = math.inf
    ladder: tuple[int, ...] = LADDER


def against(baseline: str, learners: Sequence[Learner]) -> list[Ratio]:
    return [Ratio([learner], [Learner(learner.world, baseline)]) for learner in learners]


def wins(text: str, learners: Sequence[Learner], baseline: str = "partial") -> Claim:
    return Claim(text, f"informed / {baseline} < 1", against(baseline, learners), high=1)


def section_6_1() -> list[Claim]:
    def ends(worlds: Any, method: str, name: str, values: Sequence[float]) -> list[Ratio]:
        return [
            Ratio(*([Learner(world.replace(**{name: values[at]}), method)] for at in (-1, 0)))
            for world in worlds
        ]

    panels = [world.replace(lam=lam) for world, lam in product(BANDITS.values(), LAMS[:2])]
    worlds = [panel.replace(beta=beta) for panel, beta in product(panels, BETAS)]
    return [
        Claim(
            "6.1: partially informed TS gains only marginally",
            "partial / uninformed > 0.75",
            against("uninformed", [Learner(world, "partial") for world in worlds]),
            low=0.75,
        ),
        Claim(
            "6.1: and nearly regardless of the log's quality",
            "partial at β = 20 / at β = 1 within 0.8–1.25",
            ends(panels, "partial", "beta", BETAS),
            low=0.8,
            high=1.25,
        ),
        wins("6.1: informed TS gains significantly", list(map(Learner, worlds))),
        Claim(
            "6.1: and more as β grows",
            "informed at β = 20 / at β = 1 < 1",
            ends(panels, "bootstrap", "beta", BETAS),
            high=1,
        ),
        Claim(
            "6.1: and less as λ falls",
            "informed at 1/λ = 1 / at 0 > 1",
            ends(BANDITS.values(), "bootstrap", "lam", LAMS),
            low=1,
        ),
    ]


def section_6_2() -> list[Claim]:
    greedy = [LINEAR.replace(epsilon=x) for x in EPSILONS]
    return [
        wins("6.2: it wins under an ε-greedy expert (β = 5 assumed)", list(map(Learner, greedy))),
        wins("6.2: the same, with β by MLE", [Learner(world, assume=FITTED) for world in greedy]),
        wins(
            "6.2: it wins with a wrong λ",
            [Learner(DELIBERATE, assume=its.Expert(beta=DELIBERATE.beta, lam=x)) for x in LAMS],
        ),
        wins(
            "6.2: it wins with a wrong β",
            [Learner(DELIBERATE, assume=its.Expert(beta=x, lam=DELIBERATE.lam)) for x in BETAS],
        ),
    ]


def section_6_3() -> list[Claim]:
    worlds = [PERFECT.replace(beta=beta) for beta in BETAS]
    estimated = {
        name: [Learner(world, assume=ESTIMATED[how]) for world in worlds]
        for name, how in (("MLE", "mle"), ("entropy", "entropy"))
    }
    return [
        *(
            wins(f"6.3: with β by {name} it beats uninformed TS", learners, "uninformed")
            for name, learners in estimated.items()
        ),
        *(
            Claim(
                f"6.3: β by {name} is worse than the true β",
                "estimated / true, over all β, > 1",
                [Ratio(learners, list(map(Learner, worlds)))],
                low=1,
            )
            for name, learners in estimated.items()
        ),
        Claim(
            "6.3: the MLE does poorly at large β",
            "MLE / entropy at β = 20 > 1",
            [Ratio(estimated["MLE"][-1:], estimated["entropy"][-1:])],
            low=1,
        ),
    ]


def section_6_4() -> list[Claim]:
    texts = {
        "bootstrap": "6.4: the bootstrap's regret is very close to the grid's",
        "nuts": "Not in the paper: so is NUTS's",
    }
    return [
        Claim(
            text,
            f"{method} / grid within 0.8–1.25",
            against("grid", [Learner(PLANE.replace(beta=beta), method) for beta in PLANE_BETAS]),
            low=0.8,
            high=1.25,
            ladder=(PLANE_RUNS,),  # The grid is too slow for more.
        )
        for method, text in texts.items()
    ]


class Finding(NamedTuple):
    ratio: float
    error: float
    runs: int
    verdict: str


def measure(sweep: Any, claim: Claim, pair: Ratio) -> Finding:
    """Play more runs until the ratio lies two standard errors inside the range, or outside it."""

    def regret(learners: Sequence[Learner], runs: int) -> np.ndarray:
        each = [
            sweep(x.world, methods=[x.method], assume=x.assume, num_runs=runs) for x in learners
        ]
        return np.mean(each, axis=(0, 1))

    for runs in claim.ladder:
        ratio, error = ratio_and_error(*(regret(learners, runs) for learners in pair))
        least, most = ratio - 2 * error, ratio + 2 * error
        if claim.low < least and most < claim.high:
            return Finding(ratio, error, runs, "holds")
        if most < claim.low or claim.high < least:
            return Finding(ratio, error, runs, "fails")
    return Finding(ratio, error, runs, "unclear")


def verdicts(sweep: Any) -> list[dict[str, Any]]:
    """A row for each claim. `sweep` gives final regrets as (method, run)."""
    rows = []
    for claim in section_6_1() + section_6_2() + section_6_3() + section_6_4():
        found = [measure(sweep, claim, pair) for pair in claim.ratios]
        words = [finding.verdict for finding in found]
        word = min(words, key=["fails", "unclear", "holds"].index)
        some = f" at {words.count(word)} of {len(words)}" * (words.count(word) < len(words))
        ends = dict.fromkeys(plus_minus(x.ratio, x.error, 2) for x in (min(found), max(found)))
        rows.append(
            {
                "Claim": claim.text,
                "Test, at every setting": claim.test,
                "Measured": " to ".join(ends),
                "Most runs": max(finding.runs for finding in found),
                "Verdict": f"**{word}**{some}",
            }
        )
    return rows
