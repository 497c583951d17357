"""The linear maps that the frame for several tasks is made of (docs/frames.md, 19 and 20)."""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl_its.model.spec import ModelSpec
from ppl_its.runtime.arrays import AnyArray
from ppl_its.runtime.index import add_rows
from ppl_its.runtime.linalg import apply


class Message(NamedTuple):
    """The log-likelihood `gradient` x − `precision` x² / 2, entry by entry."""

    gradient: Array
    precision: Array

    def through(self, sd: Array) -> "Message":
        """What it says of the mean of x, whose sd about that is `sd`."""
        damping = 1 / (1 + self.precision * sd**2)
        return Message(self.gradient * damping, self.precision * damping)

    def less(self, part: Array) -> "Message":
        """What it says of x less a known `part`."""
        return Message(self.gradient - self.precision * part, self.precision)

    def summed(self, at: AnyArray, size: int) -> "Message":
        """What all its rows that point to one of `size` places say together."""
        return Message(add_rows(self.gradient, at, size), add_rows(self.precision, at, size))


class Affine(NamedTuple):
    """shift + scale (z + gain y yᵀ z) along the last axis: a site, given its messages."""

    shift: Array
    scale: Array
    axis: Array | None  # y
    gain: Array

    @classmethod
    def given(
        cls, mean: Array, sd: Array, rewards: Message | None, choices: Message | None, level: Array
    ) -> "Affine":
        """The choices cannot see a change along `level`, so that direction keeps its prior."""
        shift, scale = jnp.zeros(()), jnp.ones(())
        axis, gain = None, jnp.zeros(())
        if rewards is not None:
            scale = lax.rsqrt(1 + rewards.precision * sd**2)
            shift = sd * scale**2 * (rewards.gradient - rewards.precision * mean)
            mean = mean + sd * shift
            sd = sd * scale
        if choices is not None:
            root = lax.rsqrt(1 + choices.precision * sd**2)
            gradient = root**2 * (choices.gradient - choices.precision * mean)
            weights = choices.precision * level
            before = _total(weights * level)
            nothing = before <= 0  # There is no such direction, or no choice was made.
            before += nothing
            after = _total(root**2 * weights * level) + nothing
            gradient -= root**2 * weights * _total(gradient * level) / after
            axis = root * sd * weights
            gain = 1 / (after + jnp.sqrt(before) * jnp.sqrt(after))
            shift += scale * sd * gradient
            scale *= root
        return cls(shift, scale, axis, gain)

    def __call__(self, z: Array) -> tuple[Array, Array]:
        """With the log Jacobian."""
        volume = jnp.log(jnp.broadcast_to(self.scale, z.shape)).sum()
        if self.axis is not None:
            volume += jnp.log1p(self.gain * _total(self.axis**2)).sum()
            z = z + self.axis * (self.gain * _total(self.axis * z))
        return self.shift + self.scale * z, volume

    def inverse(self, value: Array) -> Array:
        z = (value - self.shift) / self.scale
        if self.axis is None:
            return z
        gain = self.gain / (1 + self.gain * _total(self.axis**2))
        return z - self.axis * gain * _total(self.axis * z)


def _total(x: Array) -> Array:
    return x.sum(-1, keepdims=True)


class ParameterMap(NamedTuple):
    """From z to the n standardised parameters, of which the last m belong to no expert.

    It is triangular, so its log Jacobian is the sum of `log_width`.
    """

    offset: Array  # (n,)
    log_width: Array  # (n,)
    shear: Array  # (n, m): how each moves with the last m
    # For each cohort, (p, p, members): how an expert's parameters move with one another.
    within: tuple[Array, ...]

    @classmethod
    def of_width(cls, model: ModelSpec, width: float) -> "ParameterMap":
        count = len(model.places())
        shared = len(replace(model, experts=()).places())
        within = []
        for cohort in model.experts:
            sizes = [x.size for x in cohort.centres.values()]
            # A part's parameters may be vectors, and then each moves alone.
            traits = len(sizes) if set(sizes) == {len(cohort.members)} else 1
            within.append(jnp.zeros((traits, traits, sum(sizes) // traits)))
        log_width = jnp.full(count, np.log(width))
        return cls(jnp.zeros(count), log_width, jnp.zeros((count, shared)), tuple(within))

    def __call__(self, z: Array) -> Array:
        return self.offset + jnp.exp(self.log_width) * (z + self._sheared(z))

    def inverse(self, standard: Array) -> Array:
        """Each step settles one more shared parameter, and then one more of each expert's."""
        gap = (standard - self.offset) * jnp.exp(-self.log_width)
        steps = self.shear.shape[1] + max(map(len, self.within), default=0)
        return lax.fori_loop(0, steps, lambda _, z: gap - self._sheared(z), gap)

    def _sheared(self, z: Array) -> Array:
        count, shared = self.shear.shape
        # An expert's parameter moves with all the shared ones, and those with their forerunners.
        place = np.arange(count)[:, None] - (count - shared)
        moves = (place < 0) | (place > np.arange(shared))
        parts, start = [], 0
        for shear in self.within:
            traits, _, members = shear.shape
            own = z[start : start + traits * members].reshape(traits, members)
            parts.append((np.tri(traits, k=-1)[..., None] * shear * own).sum(1).ravel())
            start += traits * members
        of_own = jnp.concatenate([*parts, jnp.zeros(shared)])
        return of_own + apply(self.shear * moves, z[count - shared :])
