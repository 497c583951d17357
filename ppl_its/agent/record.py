"""An agent as plain values, for a file, a pickle or a merge."""

from dataclasses import dataclass
from typing import Any

from ppl_its.agent.deciding import SavedChain
from ppl_its.agent.experience import Experience
from ppl_its.agent.memory import Snapshot


@dataclass(frozen=True)
class Record:
    """Everything that an agent's future decisions depend on, less any code."""

    experience: Experience
    snapshot: Snapshot | None  # None to work the belief out from the experience
    chain: SavedChain | None
    counters: dict[str, int]
    sampler: dict[str, Any]  # See `describe_sampler`.
    policy: dict[str, Any]  # See `Policy.describe`.
    seed: int
    horizon: int | None
