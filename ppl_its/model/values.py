"""What draws say an option is worth: the mean of its reward."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_its.model.parts import Part
from ppl_its.model.rewards.family import Family
from ppl_its.runtime.compiling import compiled, float64


def mean_of(fn: Any, value: Array) -> Array:
    """A reward's mean. One that has none, as a Cauchy has not, is valued at its a·θ."""
    mean = jnp.broadcast_to(fn.mean, jnp.shape(value))
    return jnp.where(jnp.isfinite(mean), mean, value)


@dataclass(frozen=True)
class Values:
    """n draws of θ and of the parameters of a user's reward."""

    family: Family
    theta: np.ndarray  # (n, d)
    own: dict[str, np.ndarray]

    @classmethod
    def of(cls, family: Family, samples: Mapping[str, np.ndarray]) -> "Values":
        names = () if family.part is None else family.part.names
        return cls(family, samples["theta"], {name: samples[name] for name in names})

    def __len__(self) -> int:
        return len(self.theta)

    def __getitem__(self, draws: Any) -> "Values":
        return Values(self.family, self.theta[draws], {k: x[draws] for k, x in self.own.items()})

    def linear(self, options: np.ndarray) -> np.ndarray:
        """(n, ...): a·θ for options of shape (..., d)."""
        return np.tensordot(self.theta, options, (1, -1))

    def means(self, linear: np.ndarray) -> np.ndarray:
        """(n, ...): the mean rewards at those a·θ."""
        if self.family.part is None:
            return self.family.mean(linear)
        return _own_means(self.family.part, self.own, linear)

    def scores(self, linear: np.ndarray) -> np.ndarray:
        """Numbers in the order of the means. Unlike click rates, they never round to a tie."""
        return linear if self.family.part is None else self.means(linear)


@float64
def _own_means(part: Part, own: dict[str, np.ndarray], linear: np.ndarray) -> np.ndarray:
    flat = linear.reshape(len(linear), -1)
    if not flat.size:
        return linear
    # Sizes are rounded up to a power of 4, so that few programs serve every question.
    rows, columns = (
        np.arange(4 ** -(-(n - 1).bit_length() // 2)).clip(0, n - 1) for n in flat.shape
    )
    arguments = ({name: x[rows] for name, x in own.items()}, flat[np.ix_(rows, columns)])
    means = np.asarray(compiled(_means, part, *arguments)(*arguments))
    return means[: len(flat), : flat.shape[1]].reshape(linear.shape)


def _means(part: Part, own: dict[str, Array], linear: Array) -> Array:
    return jax.vmap(lambda own, value: mean_of(part.given(own, value), value))(own, linear)
