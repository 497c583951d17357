"""The contract between a sampler and `fit`, `Agent` and `simulate`."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import Any, Protocol, TypeAlias, runtime_checkable

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PyTree, Shaped

from ppl_its.errors import SamplerError
from ppl_its.inference.target import Frame, Target
from ppl_its.model.spec import Sample
from ppl_its.runtime import keys
from ppl_its.runtime.metering import metering
from ppl_its.samplers.pareto import judge_weights, pareto_k
from ppl_its.samplers.weighted import LOG_WEIGHT, one_of_many

# One draw's statistics, and those of many draws once they have left JAX.
Info: TypeAlias = dict[str, Array]
Stats: TypeAlias = Mapping[str, Shaped[np.ndarray, "*chain draw"]]


@runtime_checkable
class Sampler(Protocol):
    """The contract of a sampler: a pair of pure methods, which `jit`, `vmap` and `scan` accept.

    The evidence may gain rewards between two calls of `draw`, but keeps its shapes. A sampler may
    also have any of these:

    - `name`: for tables and messages.
    - `approximate`: False if its draws follow the posterior itself. The default is True.
    - `check(evidence)`: raises `SamplerError` if it cannot serve these shapes. Not under `jit`.
    - `online()`: the sampler to use when every decision takes one draw, which must then be fresh.
    - `diagnose(stats)`: sentences of warning, from every draw's `info` stacked as (chain, draw).
    - `summarise(stats)`: a dict of figures from the same, for `Diagnostics.extra`.
    - `frame_position(state)`: the chain's frame and its z there. A pool of its draws then follows
      new rewards by importance weights, and need not be drawn afresh.
    - `draw_many(key, state, evidence, count)`: `(state, (samples, info))`, if that beats a loop.
    - `independent`: True if its state only saves work, so that no draw depends on an earlier one.
    - `takes_padding`: True to get evidence padded to a class of size, which then share programs.
    - `starts_quickly`: True if `init` does so little that optimising its code would not pay.
    """

    def init(self, key: Array, evidence: Target) -> PyTree:
        """The state before the first draw: any pytree of arrays."""

    def draw(self, key: Array, state: PyTree, evidence: Target) -> tuple[Sample, PyTree, object]:
        """One sample by the model's site names, the next state, and a dict or tuple of statistics.

        The statistics `diverging`, `stuck` and `failed` (a solve that did not converge) are counted
        and reported. With a `log_weight`, the draws are resampled by it. A sampler that has no
        draw to give returns NaN.
        """


class Adapter:
    """Any sampler, with the optional parts filled in, and hashable so that it compiles once."""

    def __init__(
        self, sampler: Sampler, *, is_online: bool = False, is_metered: bool = False
    ) -> None:
        self.sampler = sampler
        self.name = str(getattr(sampler, "name", type(sampler).__name__))
        self.approximate = bool(getattr(sampler, "approximate", True))
        self.independent = bool(getattr(sampler, "independent", False))
        self._takes_padding = bool(getattr(sampler, "takes_padding", False))
        self.starts_quickly = bool(getattr(sampler, "starts_quickly", False))
        self.has_frame = hasattr(sampler, "frame_position")
        self._is_online = is_online
        self._is_metered = is_metered
        self._key = (keys.identity(sampler), is_online, is_metered)
        self._online = None
        if not is_online:
            carried = self._ask("online")
            self._online = Adapter(sampler if carried is None else carried, is_online=True)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Adapter) and self._key == other._key

    def online(self) -> "Adapter":
        return self._online or self

    @cached_property
    def metered(self) -> "Adapter":
        """The same, with its evaluations counted. See `runtime/metering.py`."""
        return Adapter(self.sampler, is_online=self._is_online, is_metered=True)

    def check(self, evidence: Target) -> None:
        self._ask("check", evidence)

    def sized(self, evidence: Target, *, spare_arms: int = 0) -> Target:
        """The evidence as the sampler is given it. `evidence.trimmed` undoes that in its draws."""
        return evidence.padded(spare_arms=spare_arms) if self._takes_padding else evidence

    def init(self, key: Array, evidence: Target) -> PyTree:
        with self._metering():
            return self.sampler.init(key, evidence)

    def draw(self, key: Array, state: PyTree, evidence: Target) -> tuple[Sample, PyTree, Info]:
        """Online, a weighted draw is no answer, so one is picked from many."""
        draw = partial(self._checked_draw, evidence=evidence)
        with self._metering():
            sample, state, info = draw(key, state)
            if self._is_online and LOG_WEIGHT in info:
                return one_of_many(draw, key, sample, state, info)
        return sample, state, info

    def draw_many(
        self, key: Array, state: PyTree, evidence: Target, count: int
    ) -> tuple[PyTree, Sample, Info] | None:
        """The sampler's own way to many draws of equal weight. None if it has none."""
        with self._metering():
            drawn = self._ask("draw_many", key, state, evidence, count)
        if drawn is None:
            return None
        state, (samples, info) = drawn
        return None if LOG_WEIGHT in info else (state, samples, info)

    def position(self, state: PyTree) -> tuple[Frame, Float[Array, " size"]]:
        """For a sampler that `has_frame`: that frame, and the chain's z in it."""
        return self._ask("frame_position", state)

    def diagnose(self, stats: Stats) -> list[str]:
        """Reasons to doubt the draws."""
        doubts = list(self._ask("diagnose", stats) or ())
        if LOG_WEIGHT in stats:
            doubts += judge_weights(stats[LOG_WEIGHT])
        return doubts

    def summarise(self, stats: Stats) -> dict[str, float]:
        figures = _counts(stats)
        if LOG_WEIGHT in stats:
            figures["pareto_k"] = pareto_k(stats[LOG_WEIGHT])
        return figures | dict(self._ask("summarise", stats) or {})

    def remarks(self, stats: Stats) -> list[str]:
        """What a count of the draws that diverged leaves out. They are no reasons for doubt."""
        counts = _counts(stats)
        remarks = []
        transitions = counts.get("divergent_transitions", 0)
        if transitions > np.sum(stats.get("diverging", 0)):
            remarks.append(f"A draw takes several transitions, and {transitions:.0f} diverged.")
        if paths := counts.get("expert_divergences"):
            remarks.append(
                f"Each expert also takes a path in every transition, and {paths:.0f} of those "
                "diverged. They were refused, and the next path has steps of another length."
            )
        return remarks

    def _ask(self, method: str, *arguments: object) -> Any:
        """The result of one of the sampler's optional methods, or None if it lacks that one."""
        own = getattr(self.sampler, method, None)
        return None if own is None else own(*arguments)

    def _metering(self) -> AbstractContextManager[object]:
        return metering() if self._is_metered else nullcontext()

    def _checked_draw(
        self, key: Array, state: PyTree, evidence: Target
    ) -> tuple[Sample, PyTree, Info]:
        sample, state, info = self.sampler.draw(key, state, evidence)
        has_theta = isinstance(sample, Mapping) and "theta" in sample
        if not has_theta or jnp.shape(sample["theta"]) != evidence.theta_shape:
            raise SamplerError(
                f"{self.name}.draw must return a dict with 'theta' of shape "
                f"{evidence.theta_shape} first"
            )
        if missing := [name for name in evidence.inferred if name not in sample]:
            raise SamplerError(
                f"{self.name} does not infer {', '.join(missing)}; give numbers, or use 'nuts'"
            )
        return dict(sample), state, scalars(info)


def _counts(stats: Stats) -> dict[str, float]:
    """Totals over all chains."""
    counts = {}
    if "divergences" in stats:
        counts["divergent_transitions"] = float(np.sum(stats["divergences"]))
    if "expert_divergences" in stats:
        counts["expert_divergences"] = float(np.sum(stats["expert_divergences"]))
    return counts


def scalars(info: PyTree) -> Info:
    """Those among a dict or a named tuple of statistics."""
    fields = info._asdict() if hasattr(info, "_asdict") else info or {}
    return {
        name: jnp.asarray(value)
        for name, value in fields.items()
        if isinstance(value, Array | np.ndarray | np.generic | int | float) and not jnp.shape(value)
    }
