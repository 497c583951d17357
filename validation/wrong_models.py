"""What a Gaussian learner loses to heavy tails, and a softmax learner to an expert who lapses."""

from functools import partial
from typing import Any

import numpyro.distributions as dist

import ppl_its as its

from common import (
    final_regret,
    mean_and_error,
    measured,
    parser,
    plus_minus,
    publish,
    ratio_and_error,
)

PAGE = "results/wrong-models.md"
WORLD = its.Scenario(num_arms=5, beta=5.0, lam=10.0, num_demos=10, horizon=200)
RUNS = 400


def student(df: float, value: Any) -> Any:
    return dist.StudentT(df, value, 1.0)


def beside(wrong: Any, right: Any) -> str:
    ratio = plus_minus(*ratio_and_error(wrong, right), 2)
    return f"{plus_minus(*mean_and_error(wrong))} (× {ratio})"


def tails(out: Any) -> None:
    learners = {
        "right": None,
        "inferred": {"reward": "gaussian", "noise_sd": dist.LogNormal(0.0, 1.0)},
        "told": {"reward": "gaussian"},
    }
    rows = []
    for df in (1.5, 3.0):
        world, over = WORLD.replace(reward=partial(student, df)), {"assume_bandit": learners}
        right, inferred, told = final_regret(
            world, over=over, methods=["nuts"], num_runs=RUNS, out=out
        )[0]
        rows.append(
            {
                "Degrees of freedom": f"{df:g}",
                "Student-t learner": plus_minus(*mean_and_error(right)),
                "Gaussian, noise inferred": beside(inferred, right),
                "Gaussian, noise sd 1": beside(told, right),
            }
        )
    publish(PAGE, "tails", rows)


def lapses(out: Any) -> None:
    over = {"lapse": [0.1, 0.3], "assume": {"right": None, "softmax": its.Expert(beta=5, lam=10)}}
    regret = final_regret(WORLD, over=over, methods=["partial", "nuts"], num_runs=RUNS, out=out)
    rows = [
        {
            "Chance of a lapse": f"{lapse:g}",
            "Learner who allows for it": plus_minus(*mean_and_error(right)),
            "Softmax learner": beside(softmax, right),
            "Rewards alone": beside(alone, right),
        }
        for lapse, ((alone, _), (right, softmax)) in zip(
            over["lapse"], regret.transpose("lapse", ...), strict=True
        )
    ]
    publish(PAGE, "lapses", rows)


def main() -> None:
    out = parser(__doc__).parse_args().keep
    with measured(PAGE):
        tails(out)
        lapses(out)


if __name__ == "__main__":
    main()
