"""Any sampler's draw, followed by a few moves that leave the posterior as it is."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from jax import Array, random

from ppl_its.inference.target import Target
from ppl_its.model.spec import Sample
from ppl_its.problem import checks
from ppl_its.runtime.fusing import fused
from ppl_its.samplers.contract import Info, Sampler
from ppl_its.samplers.moves import slice_steps
from ppl_its.samplers.registry import resolve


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
    def name(self) -> str:
        return f"{resolve(self.sampler).name} + {self.steps} move{'s' * (self.steps > 1)}"

    @property
    def approximate(self) -> bool:
        return resolve(self.sampler).approximate

    @property
    def independent(self) -> bool:
        return getattr(self.sampler, "independent", False)

    def check(self, evidence: Target) -> None:
        resolve(self.sampler).check(evidence)

    def online(self) -> "Polished":
        return Polished(resolve(self.sampler).online().sampler, steps=self.steps)

    def init(self, key: Array, evidence: Target) -> tuple:
        return resolve(self.sampler).init(key, evidence), evidence.frame()

    def draw(self, key: Array, state: tuple, evidence: Target) -> tuple[Sample, Any, Info]:
        keys, frame = random.split(key, 3), evidence.frame(state[1])
        start, own, info = resolve(self.sampler).draw(keys[0], state[0], evidence)

        def polish() -> Sample:
            z = frame.position(start, evidence, keys[1])
            return frame.sample(slice_steps(keys[2], z, frame, evidence, self.steps)[0], evidence)

        return fused(polish, evidence.is_small)(), (own, frame), info
