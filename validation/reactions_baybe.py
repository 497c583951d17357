"""BayBE, under its defaults, on the reactions of `reactions.py`, which runs this and reads its CSV.

It imports nothing of ours, so that BayBE and PyTorch can have an environment of their own.
"""

import sys
import time
from pathlib import Path

import pandas as pd
from baybe import Campaign, __version__
from baybe.parameters import CategoricalParameter, NumericalDiscreteParameter
from baybe.searchspace import SearchSpace
from baybe.settings import Settings
from baybe.targets import NumericalTarget


def search(reactions: pd.DataFrame, batches: int, size: int) -> pd.DataFrame:
    factors = reactions.drop(columns="yield")
    parameters = [
        NumericalDiscreteParameter(name, sorted(set(values)))
        if pd.api.types.is_numeric_dtype(values)
        else CategoricalParameter(name, sorted(set(values)))
        for name, values in factors.items()
    ]
    campaign = Campaign(SearchSpace.from_product(parameters), NumericalTarget("yield"))
    trials = []
    for batch in range(batches):
        start = time.process_time()
        tried = campaign.recommend(size).merge(reactions.reset_index())
        campaign.add_measurements(tried.drop(columns="arm"))
        seconds = time.process_time() - start
        trials.append(tried[["arm", "yield"]].assign(batch=batch, seconds=seconds))
    return pd.concat(trials)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    runs, batches, size = map(int, sys.argv[2:])
    arms = pd.read_csv(folder / "reactions_arms.csv", index_col="arm")
    reactions = arms.join(pd.read_csv(folder / "reactions_truth.csv", index_col="arm"))
    found = []
    for run in range(runs):
        with Settings(random_seed=run):
            found.append(search(reactions, batches, size).assign(run=run, version=__version__))
    pd.concat(found).to_csv(sys.stdout, index=False)
