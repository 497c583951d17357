"""Problems that many tests share, so that each program is compiled once for the whole suite."""

import numpy as np
import pandas as pd

FRUIT = ["fig", "kiwi", "lime"]


def stores(seed=0):
    """A table of six stores, in each of which Ann, who knows, and Bob, who guesses, choose 4 times.

    The seed changes no shape. `attrs["truth"]` has the mean rewards, by store and then by arm.
    """
    rng = np.random.default_rng(seed)
    truth = 10 + rng.normal(size=(6, 3))
    rows = []
    for store, means in enumerate(truth):
        for buyer, error in [("ann", 0.1), ("bob", 3.0)]:
            belief = means + error * rng.normal(size=3)
            logits = 2 * belief / np.hypot(1, error)
            for arm in (logits + rng.gumbel(size=(4, 3))).argmax(1):
                rows.append((f"store {store}", buyer, FRUIT[arm], means[arm] + rng.normal()))
    table = pd.DataFrame(rows, columns=["store", "expert", "arm", "reward"])
    table.attrs["truth"] = truth.tolist()
    return table
