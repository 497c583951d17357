"""What a sampler evaluates, and in which coordinates, found by watching it work."""

from collections import Counter
from typing import Any, NamedTuple

import jax
import numpy as np

from ppl_its.inference.target import Target
from ppl_its.runtime.compiling import float64, result_shapes
from ppl_its.runtime.metering import metering, reading
from ppl_its.runtime.seeds import as_key, seed_words
from ppl_its.samplers.chains import PIECE, CompiledChain
from ppl_its.samplers.contract import Adapter

# Each report is a call into Python. After this many, the rest of the chain is extrapolated.
_MOST_REPORTS = 3000


class Cost(NamedTuple):
    """For each draw, with an equal share of the start and the warm-up."""

    gradients: float
    densities: float

    @classmethod
    def of(cls, counts: Counter[str], draws: int) -> "Cost":
        return cls(counts["gradients"] / draws, counts["densities"] / draws)


@float64
def cost_of(metered: Adapter, evidence: Target, num_draws: int, seed: int) -> Cost:
    """Of the first chain that `run_chains` would run. `metered` is from `Adapter.metered`."""
    program, totals = CompiledChain(metered, evidence), list[Counter[str]]()
    with reading() as counts:

        def goes_on(_: Any) -> bool:
            jax.effects_barrier()
            totals.append(counts.copy())
            return counts["reports"] - totals[0]["reports"] < _MOST_REPORTS

        # The first piece includes the warm-up, so it takes a second to tell a draw's own cost.
        count = max(num_draws, 2 * PIECE)
        program.run(seed_words(seed), 0, program.prepared(evidence), count, goes_on)
    first, last = (np.array(Cost.of(x, 1)) for x in (totals[0], totals[-1]))
    each = (last - first) / (PIECE * (len(totals) - 1))
    return Cost(*((first + each * (num_draws - PIECE)) / num_draws).tolist())


@float64
def coordinates_of(sampler: Adapter, evidence: Target) -> str:
    """Whitened if the sampler ever asks for such a frame, and else the model's own."""
    asked = result_shapes(_frames_asked_for, sampler, seed_words(0), evidence)
    return "whitened" if "whitened" in asked else "model"


def _frames_asked_for(sampler: Adapter, words: Any, evidence: Target) -> dict[str, None]:
    with metering() as asked:
        sampler.draw(as_key(words), sampler.init(as_key(words), evidence), evidence)
    return dict.fromkeys(asked)
