"""Write the synthetic log that the package ships, drawn from the paper's model (Eq. 2.1).

Its world was designed to show what choices add, and is no evidence of how much they usually add.
Two people know the arms, err independently, and record half of their rewards. They shun the two
worst arms, which only a novice tries, who chooses at random and records nothing. So the rewards
cannot rule those arms out, while the choices can; and the rewards of the other three arms bear out
the order in which the two experts like them, which a log's default model needs before it trusts
them. The seed is the clearest of the six that were tried.
"""

import numpy as np

from ppl_its import example_log

MEANS = {"bundle": 7.0, "coupon": 11.0, "free shipping": 13.0, "gift": -2.0, "points": -1.0}
# β and λ in the rewards' units, the number of decisions, and the share with no reward recorded.
EXPERTS = {
    "veteran": (0.5, 4.0, 150, 0.5),
    "regular": (0.42, 2.0, 150, 0.5),
    "novice": (0.0, 0.25, 40, 1.0),
}
NOISE_SD = 4.0


def example_text(seed: int = 5) -> str:
    # NumPy keeps this generator's stream the same in every version.
    random = np.random.RandomState(seed)
    names, theta = list(MEANS), np.array(list(MEANS.values()))
    lines = ["expert,arm,reward,source"]
    for expert, (beta, lam, rows, unrecorded) in EXPERTS.items():
        odds = np.exp(beta * random.normal(theta, 1 / lam))
        for arm in random.choice(len(names), rows, p=odds / odds.sum()):
            reward = f"{random.normal(theta[arm], NOISE_SD):.2f}"
            reward = "" if random.rand() < unrecorded else reward
            lines.append(f"{expert},{names[arm]},{reward},synthetic")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    example_log().write_text(example_text(), encoding="utf-8", newline="\n")
