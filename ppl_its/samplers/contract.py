"""The contract between a sampler and `fit`, `Agent` and `simulate`."""

from collections.abc import Mapping
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any, Protocol, TypeVar, runtime_checkable

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_its.errors import SamplerError
from ppl_its.inference.fast.evidence import Evidence
from ppl_its.inference.fast.padding import padded
from ppl_its.inference.target import Frame, Target
from ppl_its.model.spec import Sample
from ppl_its.runtime import keys
from ppl_its.runtime.metering import metering
from ppl_its.samplers.pareto import judge_weights, pareto_k
from ppl_its.samplers.weighted import LOG_WEIGHT, one_of_many

T = TypeVar("T", bound=Target)
Info = dict[str, Array]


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
    """

    def init(self, key: Array, evidence: Target) -> Any:
        """The state before the first draw: any pytree of arrays."""

    def draw(self, key: Array, state: Any, evidence: Target) -> tuple[Sample, Any, Any]:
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
        self.sampler, self._is_online, self._is_metered = sampler, is_online, is_metered
        self.name = str(getattr(sampler, "name", type(sampler).__name__))
        self.approximate = bool(getattr(sampler, "approximate", True))
        self.has_frame = hasattr(sampler, "frame_position")
        self._key = keys.identity(sampler), is_online, is_metered
        carried = None if is_online else getattr(sampler, "online", lambda: sampler)()
        self._online = None if carried is None else Adapter(carried, is_online=True)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Adapter) and self._key == other._key

    def init(self, key: Array, evidence: Target) -> Any:
        with metering() if self._is_metered else nullcontext():
            return self.sampler.init(key, evidence)

    def draw(self, key: Array, state: Any, evidence: Target) -> tuple[Sample, Any, Info]:
        """Online, a weighted draw is no answer, so one is picked from many."""
        with metering() if self._is_metered else nullcontext():
            found = self._checked_draw(key, state, evidence)
            if not (self._is_online and LOG_WEIGHT in found[2]):
                return found
            return one_of_many(partial(self._checked_draw, evidence=evidence), key, found)

    def draw_many(self, key: Array, state: Any, evidence: Target, count: int) -> Any:
        """The sampler's own way to many draws of equal weight. None if it has none."""
        if not hasattr(self.sampler, "draw_many"):
            return None
        with metering() if self._is_metered else nullcontext():
            state, (samples, info) = self.sampler.draw_many(key, state, evidence, count)
        return None if LOG_WEIGHT in info else (state, (samples, info))

    @cached_property
    def metered(self) -> "Adapter":
        """The same, with its evaluations counted. See `runtime/metering.py`."""
        return Adapter(self.sampler, is_online=self._is_online, is_metered=True)

    def _checked_draw(self, key: Array, state: Any, evidence: Target) -> tuple[Sample, Any, Info]:
        sample, state, info = self.sampler.draw(key, state, evidence)
        shape = (
            jnp.shape(sample["theta"])
            if isinstance(sample, Mapping) and "theta" in sample
            else None
        )
        if shape != (wanted := getattr(evidence, "theta_shape", (evidence.dim,))):
            raise SamplerError(
                f"{self.name}.draw must return a dict with 'theta' of shape {wanted} first"
            )
        if missing := [name for name in evidence.inferred if name not in sample]:
            raise SamplerError(
                f"{self.name} does not infer {', '.join(missing)}; give numbers, or use 'nuts'"
            )
        return dict(sample), state, scalars(info)

    def position(self, state: Any) -> tuple[Frame, Array]:
        """For a sampler that `has_frame`: that frame, and the chain's z in it."""
        return self.sampler.frame_position(state)  # type: ignore[attr-defined]

    def check(self, evidence: Target) -> None:
        if hasattr(self.sampler, "check"):
            self.sampler.check(evidence)

    def sized(self, evidence: T, *, spare_arms: int = 0) -> T:
        """The evidence as the sampler is given it. `padding.trimmed` undoes that in its draws."""
        takes_padding = getattr(self.sampler, "takes_padding", False)
        return padded(evidence, spare_arms=spare_arms) if takes_padding else evidence

    def online(self) -> "Adapter":
        return self._online or self

    def diagnose(self, stats: Mapping[str, np.ndarray]) -> list[str]:
        own = list(self.sampler.diagnose(stats)) if hasattr(self.sampler, "diagnose") else []
        return own + (judge_weights(stats[LOG_WEIGHT]) if LOG_WEIGHT in stats else [])

    def summarise(self, stats: Mapping[str, np.ndarray]) -> dict[str, float]:
        own = dict(self.sampler.summarise(stats)) if hasattr(self.sampler, "summarise") else {}
        return ({"pareto_k": pareto_k(stats[LOG_WEIGHT])} if LOG_WEIGHT in stats else {}) | own


def scalars(info: Any) -> Info:
    """Those among a dict or a named tuple of statistics."""
    fields = info._asdict() if hasattr(info, "_asdict") else info or {}
    return {
        name: jnp.asarray(value)
        for name, value in fields.items()
        if isinstance(value, Array | np.ndarray | np.generic | int | float) and not jnp.shape(value)
    }


def require_conditional(name: str, evidence: Target) -> Evidence:
    """Refuse a problem whose posterior is more than its `conditional()`."""
    if evidence.extras or not isinstance(evidence, Evidence):
        other = "elliptical" if isinstance(evidence, Evidence) else "laplace"
        raise SamplerError(
            f"'{name}' is built on the Gaussian prior and a log-concave likelihood, so it cannot "
            f"serve {' or '.join(evidence.extras)}; use 'nuts', '{other}' or 'variational'"
        )
    if evidence.inferred:
        raise SamplerError(
            f"'{name}' cannot infer {', '.join(evidence.inferred)}; give numbers instead, "
            "or use 'nuts'"
        )
    return evidence
