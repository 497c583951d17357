"""Any sampler's draw, followed by a few moves that leave the posterior as it is."""

from dataclasses import KW_ONLY, dataclass
from typing import TypeAlias

import numpy as np
from jax import Array, random
from jaxtyping import PyTree

from ppl_its.inference.target import Frame, Target
from ppl_its.model.spec import Sample
from ppl_its.problem import checks
from ppl_its.runtime.fusing import fused
from ppl_its.samplers.contract import Adapter, Info, Sampler, Stats
from ppl_its.samplers.moves import slice_steps
from ppl_its.samplers.registry import resolve
from ppl_its.samplers.weighted import LOG_WEIGHT

# The other sampler's state, and the frame of the moves. Saved agents have it as a plain tuple.
_State: TypeAlias = tuple[PyTree, Frame]


@dataclass(frozen=True)
class Polished:
    """Follows each of another sampler's draws with moves that leave the posterior as it is.

    A move is an elliptical slice step in the whitened frame, which needs no step size. Each one
    brings the draws nearer to the posterior, and independent draws stay independent.

    Args:
        sampler: a name or an object, which gives each draw's start.
        steps: the moves after each draw. With the default, the bootstrap passes calibration on the
            paper's problems.
    """

    sampler: str | Sampler = "bootstrap"
    _: KW_ONLY
    steps: int = 12

    def __post_init__(self) -> None:
        checks.integer(self.steps, "steps")
        object.__setattr__(self, "sampler", resolve(self.sampler).sampler)

    @property
    def _first(self) -> Adapter:
        return resolve(self.sampler)

    @property
    def name(self) -> str:
        moves = "1 move" if self.steps == 1 else f"{self.steps} moves"
        return f"{self._first.name} + {moves}"

    @property
    def approximate(self) -> bool:
        return self._first.approximate

    @property
    def independent(self) -> bool:
        return self._first.independent

    def check(self, evidence: Target) -> None:
        self._first.check(evidence)

    def online(self) -> "Polished":
        return Polished(self._first.online().sampler, steps=self.steps)

    def init(self, key: Array, evidence: Target) -> _State:
        return self._first.init(key, evidence), evidence.frame()

    def draw(self, key: Array, state: _State, evidence: Target) -> tuple[Sample, _State, Info]:
        own, previous = state
        start_key, position_key, move_key = random.split(key, 3)
        frame = evidence.frame(previous)
        start, own, info = self._first.draw(start_key, own, evidence)

        def polish() -> Sample:
            z = frame.position(start, evidence, position_key)
            z, _ = slice_steps(move_key, z, frame, evidence, self.steps)
            return frame.sample(z, evidence)

        return fused(polish, evidence.is_small)(), (own, frame), info

    def summarise(self, stats: Stats) -> dict[str, float]:
        """The other sampler's figures, which are of the draws before the moves."""
        return self._first.summarise(stats)

    def diagnose(self, stats: Stats) -> list[str]:
        """The other sampler's doubts, but for the error of an approximation, which moves mend."""
        if self.approximate and not np.any(stats.get("failed", False)):
            return []
        return self._first.diagnose({name: x for name, x in stats.items() if name != LOG_WEIGHT})
