"""Write the synthetic log that the package ships, drawn from the paper's model (Eq. 2.1)."""

import numpy as np

from ppl_its.io import example_log

MEANS = {"bundle": 11.0, "coupon": 10.0, "free shipping": 13.0, "gift": 8.0, "points": 9.0}
# β and λ, in the rewards' units.
EXPERTS = {"veteran": (1.0, 4.0), "regular": (0.5, 1.0), "novice": (0.1, 0.25)}
NOISE_SD, ROWS, UNRECORDED = 4.0, 40, 0.25


def example_text(seed: int = 0) -> str:
    # NumPy keeps this generator's stream the same in every version.
    random = np.random.RandomState(seed)
    names, theta = list(MEANS), np.array(list(MEANS.values()))
    lines = ["expert,arm,reward,source"]
    for expert, (beta, lam) in EXPERTS.items():
        odds = np.exp(beta * random.normal(theta, 1 / lam))
        for arm in random.choice(len(names), ROWS, p=odds / odds.sum()):
            reward = f"{random.normal(theta[arm], NOISE_SD):.2f}"
            reward = "" if random.rand() < UNRECORDED else reward
            lines.append(f"{expert},{names[arm]},{reward},synthetic")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    example_log().write_text(example_text(), encoding="utf-8", newline="\n")
