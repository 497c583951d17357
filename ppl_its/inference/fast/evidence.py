"""The fast route's `Target` for one task: its statistics, and the frames that suit them."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_its.inference.fast import padding
from ppl_its.inference.fast.armwise_frame import ArmwiseFrame
from ppl_its.inference.fast.hierarchical_frame import HierarchicalFrame
from ppl_its.inference.fast.mode_frame import ModeFrame
from ppl_its.inference.fast.model_coordinates import ModelCoordinates
from ppl_its.inference.fast.noncentred import NonCentredFrame
from ppl_its.inference.fast.statistics import Statistics
from ppl_its.inference.newton import Solution, climb, find_mode
from ppl_its.inference.target import Frame, S, Sites, requested
from ppl_its.model.spec import Sample
from ppl_its.runtime.compiling import compiled, float64
from ppl_its.runtime.diagonal import MAX_DENSE
from ppl_its.runtime.fusing import fused
from ppl_its.runtime.mapping import computed
from ppl_its.runtime.metering import note_coordinates
from ppl_its.runtime.pytrees import pytree


@pytree
class Evidence(Statistics):
    """A `Target` that also has the model's structure, and its data as sufficient statistics.

    A sampler that needs only a density works in `frame()`. One that needs the model's structure
    works on `conditional()`, or on the statistics themselves. See docs/writing-a-sampler.md.
    """

    def frame(self, previous: Frame | None = None, *, coordinates: str | None = None) -> Frame:
        """Coordinates in which the posterior is close to a standard normal, or the model's own.

        Given the frame of earlier evidence this costs less, and nothing if the data are the same.
        """
        coordinates, previous = requested(coordinates, previous)
        if previous is not None and self.is_final:
            return previous
        if coordinates == "model":
            return ModelCoordinates.of(self)
        fit = self._way_to_fit()
        if previous is None:
            return fit(self, None)
        same = jnp.all(self.fingerprint() == previous.fingerprint)
        return jax.lax.cond(same, lambda: previous, lambda: fit(self, previous))

    def _way_to_fit(self) -> Callable[..., Frame]:
        if self.is_armwise:
            return fused(ArmwiseFrame.fit, self.is_light)
        if self.inferred or self.extras:
            return HierarchicalFrame.fit
        return fused(ModeFrame.fit, self.is_small)

    def mode_frame(self, previous: Frame | None = None) -> ModeFrame:
        assert isinstance(previous, ModeFrame | None)
        note_coordinates("whitened")
        return fused(ModeFrame.fit, self.is_small)(self, previous, laplace=True)

    def padded(self, *, spare_arms: int = 0) -> "Evidence":
        """In NumPy arrays of its class of size, unless a user's code would see the difference."""
        if self.model.has_parts:
            return self
        model, choices, rewards = jax.tree.map(np.asarray, (self.model, self.choices, self.rewards))
        sizes = padding.sizes_for(model, choices, spare_arms, is_final=self.is_final)
        return replace(
            self,
            model=padding.padded_model(model, sizes),
            choices=padding.padded_choices(choices, sizes),
            rewards=rewards.widened(sizes.arms, sizes.dim),
            actions=None,
        )

    def narrowed(self, width: int) -> "Evidence":
        if self.model.has_parts:  # A user's code would see the difference.
            return self
        model = replace(self.model, width=width)
        return replace(self, model=model, choices=self.choices.of_first(width))

    def trimmed(self, samples: Mapping[str, S]) -> dict[str, S]:
        experts, dim = slice(self.model.num_experts), slice(self.dim)
        found = dict(samples)
        for name in found.keys() & {"theta", "shared_error"}:
            found[name] = found[name][..., dim]
        for name in found.keys() & padding.PER_EXPERT:
            found[name] = found[name][..., experts]
        if "arm_noise" in found:
            found["arm_noise"] = found["arm_noise"][..., : self.model.width]
        if "belief" in found:
            found["belief"] = found["belief"][..., experts, dim]
        return found

    @float64
    def peak(self, sample: Sites) -> tuple[np.ndarray, bool]:
        """Without log-concavity it is the peak nearest the frame's centre."""
        sample = {name: sample[name] for name in self.model.parameter_sites}
        if not self.extras and self.dim <= MAX_DENSE:
            found = computed(_newton, None, self, sample)
            return found.point.theta, bool(found.converged)
        frame = compiled(_frame, None, self.final())(self.final())
        start = np.zeros(frame.size - frame.offset.size)
        return climb(_given_parameters, start, frame, self, sample)


def _newton(_: None, evidence: Evidence, sample: Sample) -> Solution:
    return find_mode(evidence.conditional(evidence.parameters(sample)))


def _frame(_: None, evidence: Evidence) -> Frame:
    return evidence.frame()


def _given_parameters(
    z: Array, frame: NonCentredFrame, evidence: Evidence, sample: Sample
) -> tuple[Array, Array]:
    parameters = evidence.parameters(sample)
    point = frame.place(z, parameters, evidence)[0]
    return evidence.log_joint(point, parameters), evidence.sample(point, parameters)["theta"]
