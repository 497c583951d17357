"""The general route: a target that has only the model's own density, and the frame for that."""

from abc import abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from ppl_its.inference.newton import Concave, find_mode
from ppl_its.inference.target import Frame, Jumps, Target, fingerprint_of, requested
from ppl_its.model.spec import Sample
from ppl_its.runtime.arrays import AnyArray
from ppl_its.runtime.compiling import float64
from ppl_its.runtime.mapping import computed
from ppl_its.runtime.metering import note_coordinates, uncounted
from ppl_its.runtime.pytrees import pytree, static

# With more coordinates than this, a frame is not whitened: its Hessian would take too long.
_MOST_TO_WHITEN = 1000
_STEPS_AFTER_NEWS = 5


class Densities(NamedTuple):
    sample: Sample
    log_prior: Array  # with the Jacobian
    log_likelihood: Array


class TwoModes(NamedTuple):
    """The coordinates of the default lapse rates that have a second mode, far from the first."""

    entries: tuple[int, ...]
    low: float
    high: float


class GeneralTarget(Target):
    """Its sites are one unconstrained vector, which is called `free`."""

    choice_weight: AnyArray  # a factor on every choice
    settled: Frame | None  # the whitened frame, once the target is `final`

    @abstractmethod
    def evaluate(self, free: Float[Array, " size"]) -> Densities: ...

    def log_density_at(self, free: Float[Array, " size"]) -> Array:
        found = self.evaluate(free)
        return found.log_prior + found.log_likelihood

    @abstractmethod
    def unconstrained(self, sample: Sample) -> Float[Array, " size"]:
        """The inverse of `evaluate`."""

    @abstractmethod
    def start(self) -> Float[Array, " size"]:
        """A point in the middle of the prior."""

    @property
    @abstractmethod
    def two_modes(self) -> TwoModes: ...

    def funnels(self) -> tuple[int, ...]:
        """The coordinates that scale others' priors, whose mode would lie in a funnel's neck."""
        return ()

    def fit_frame(self, previous: Frame | None) -> Frame:
        return ModelFrame.fit(self, previous, held=self.funnels())

    def frame(self, previous: Frame | None = None, *, coordinates: str | None = None) -> Frame:
        coordinates, previous = requested(coordinates, previous)
        if previous is not None and self.settled is not None:
            return previous
        if coordinates == "model":
            return ModelFrame.plain(self)
        if self.settled is not None:
            return self.settled
        if previous is None:
            return self.fit_frame(None)
        same = jnp.all(self.fingerprint() == previous.fingerprint)
        return lax.cond(same, lambda: previous, lambda: self.fit_frame(previous))

    def mode_frame(self, previous: Frame | None = None) -> Frame:
        note_coordinates("whitened")
        if isinstance(self.settled, ModelFrame) and not self.funnels():
            return self.settled
        return ModelFrame.fit(self, previous, held=())

    def fingerprint(self) -> Array:
        return jnp.stack([fingerprint_of(*self.rewards.marks), self.choice_weight])

    def final(self) -> Self:
        return self if self.settled is not None else self._with_frame

    @cached_property
    @float64
    def _with_frame(self) -> Self:
        """All the chains of a fit share the frame, so it is found once, before they start."""
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(self)):
            frame = self.fit_frame(None)
        else:
            frame = computed(_first_frame, None, self)
        return replace(self, settled=frame)  # type: ignore[type-var]

    def _with_choices_discounted(self, factor: AnyArray) -> Self:
        return replace(self, choice_weight=factor * self.choice_weight)  # type: ignore[type-var]


def _first_frame(_: None, target: GeneralTarget) -> Frame:
    return target.fit_frame(None)


@pytree
class ModelFrame:
    """The unconstrained coordinates as they are, or centred on the mode and whitened there."""

    mode: Float[Array, " size"]
    root: Float[Array, "size size"] | None  # None where they are not scaled
    log_volume: Float[Array, ""]
    fingerprint: Float[Array, " 2"]
    is_peak: Bool[Array, ""]  # whether `mode` is a true maximum, as Laplace's method needs
    gaps: Float[Array, " split"]  # for each entry of `split`, where in z its other mode lies
    split: tuple[int, ...] = static()
    coordinates: str = static()
    is_log_concave: ClassVar[bool] = False
    is_structured: ClassVar[bool] = False
    is_learned: ClassVar[bool] = False

    @classmethod
    def plain(cls, target: GeneralTarget) -> "ModelFrame":
        return cls(
            mode=jnp.zeros_like(target.start()),
            root=None,
            log_volume=jnp.zeros(()),
            fingerprint=target.fingerprint(),
            is_peak=jnp.array(False),
            gaps=jnp.zeros(0),
            split=(),
            coordinates="model",
        )

    @classmethod
    def fit(
        cls, target: GeneralTarget, previous: Frame | None, *, held: tuple[int, ...]
    ) -> "ModelFrame":
        """The coordinates that are `held` stay where they start, and keep their prior's scale."""
        start = target.start()
        two_modes = target.two_modes
        if len(start) > _MOST_TO_WHITEN:
            return replace(
                cls.plain(target),
                mode=start,
                gaps=jnp.full(len(two_modes.entries), two_modes.high - two_modes.low),
                split=two_modes.entries,
                coordinates="whitened",
            )
        moves = ~np.isin(np.arange(len(start)), held)

        def newton_step(free: Array) -> tuple[Array, Array]:
            slope, curvature = _expanded(target, free, moves)
            root = _whitening(curvature)[0]
            return slope, root @ (slope @ root)

        density = Concave(start, target.log_density_at, newton_step)
        if isinstance(previous, ModelFrame):
            found = find_mode(density, previous.mode, tolerance=1e-4, max_steps=_STEPS_AFTER_NEWS)
        else:
            found = find_mode(density)
        slope, curvature = _expanded(target, found.point, moves)
        root, is_concave = _whitening(curvature)
        is_peak = is_concave & (jnp.linalg.norm(slope @ root) < 1e-2)

        if isinstance(previous, ModelFrame):  # A search that has not ended goes on next time.
            assert previous.root is not None
            is_usable, fallback, fallback_root = is_concave, previous.mode, previous.root
        else:  # A funnel has no mode, and its neck would be the worst place to whiten at.
            is_usable, fallback, fallback_root = is_peak, start, jnp.eye(len(start))
        mode = jnp.where(is_usable, found.point, fallback)
        root = _aligned(mode, jnp.where(is_usable, root, fallback_root), two_modes)
        split = np.array(two_modes.entries, int)
        return cls(
            mode=mode,
            root=root,
            log_volume=jnp.linalg.slogdet(root)[1],
            fingerprint=target.fingerprint(),
            is_peak=is_peak,
            gaps=(two_modes.high - two_modes.low) / jnp.abs(root[split, split]),
            split=two_modes.entries,
            coordinates="whitened",
        )

    @property
    def size(self) -> int:
        return self.mode.shape[-1]

    @property
    def jumps(self) -> Jumps:
        return tuple(zip(self.split, self.gaps, strict=True))

    def pace(self, evidence: GeneralTarget) -> float:
        return 1.0

    def log_density(self, z: Array, evidence: GeneralTarget) -> Array:
        return self.log_volume + evidence.log_density_at(self._free(z))

    @uncounted()
    def log_prior(self, z: Array, evidence: GeneralTarget) -> Array:
        return self.log_volume + evidence.evaluate(self._free(z)).log_prior

    def log_likelihood(self, z: Array, evidence: GeneralTarget) -> Array:
        return evidence.evaluate(self._free(z)).log_likelihood

    @uncounted()
    def sample(self, z: Array, evidence: GeneralTarget) -> Sample:
        return evidence.evaluate(self._free(z)).sample

    def position(self, sample: Sample, evidence: GeneralTarget, key: Array | None = None) -> Array:
        gap = evidence.unconstrained(sample) - self.mode
        return gap if self.root is None else jnp.linalg.solve(self.root, gap)

    def _free(self, z: Array) -> Array:
        return self.mode + (z if self.root is None else self.root @ z)


def _expanded(
    target: GeneralTarget, free: Array, moves: np.ndarray
) -> tuple[Float[Array, " size"], Float[Array, "size size"]]:
    """The slope and the negative Hessian. Entries that do not move get those of N(0, 1)."""
    slope, hessian_times = jax.linearize(jax.grad(target.log_density_at), free)
    identity = jnp.eye(len(free))
    # Far down a funnel the curvature overflows, which must not pass for a sharp peak.
    curvature = -jnp.nan_to_num(jax.vmap(hessian_times)(identity), posinf=0.0, neginf=0.0)
    return slope * moves, jnp.where(np.outer(moves, moves), curvature, identity)


def _whitening(curvature: Float[Array, "size size"]) -> tuple[Array, Bool[Array, ""]]:
    """A root of the inverse, with convex directions taken as concave; and whether all were."""
    # Scaling first keeps the small eigenvalues accurate when the sites' units differ widely.
    diagonal = jnp.abs(jnp.diag(curvature))
    units = jnp.sqrt(jnp.where(diagonal > 0, diagonal, 1.0))
    values, vectors = jnp.linalg.eigh(curvature / jnp.outer(units, units))
    root = (vectors * lax.rsqrt(jnp.abs(values).clip(1e-12))) @ vectors.T
    return root / units[:, None], values.min() > 1e-12


def _aligned(mode: Array, root: Array, two_modes: TwoModes) -> Array:
    """A root of the same covariance, in which each of `two_modes` moves alone to its other mode."""
    if not two_modes.entries:
        return root
    is_split = np.isin(np.arange(len(mode)), two_modes.entries)
    order = np.argsort(is_split, kind="stable")
    back = np.argsort(order)
    lower = jnp.linalg.cholesky(root[order] @ root[order].T)
    is_high = mode > (two_modes.low + two_modes.high) / 2
    return lower[np.ix_(back, back)] * jnp.where(is_split & is_high, -1.0, 1.0)
