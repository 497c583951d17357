"""An agent as plain values, for a file, a pickle or a merge."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl_its.agent.chain import Saved
from ppl_its.agent.ledger import Ledger
from ppl_its.inference.fast.reward_statistics import Rewards
from ppl_its.io.encoding import Encoding
from ppl_its.problem import Problem


@dataclass(frozen=True)
class Record:
    """Everything that an agent's future decisions depend on, less any code."""

    problem: Problem
    rewards: Rewards
    weights: tuple[np.ndarray, ...] | None  # These three are as in `Knowledge`.
    fade: float
    observed: int | None
    retired: tuple[int, ...]
    sampler: dict[str, Any]  # See `describe_sampler`.
    policy: dict[str, Any]  # See `Policy.describe`.
    seed: int
    horizon: int | None
    half_life: float | None
    counters: dict[str, int]
    chain: Saved
    ledger: Ledger
    encoding: Encoding | None
