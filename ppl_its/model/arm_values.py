"""What draws say an option is worth: the mean of its reward."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_its.errors import InputError
from ppl_its.model import shapes
from ppl_its.model.parts import Part
from ppl_its.model.rewards.family import Family
from ppl_its.runtime.compiling import compiled, float64
from ppl_its.runtime.diagonal import Diagonal
from ppl_its.runtime.linalg import apply


def mean_of(fn: Any, value: Array) -> Array:
    """A reward's mean. One that has none, as a Cauchy has not, is valued at its a·θ."""
    mean = jnp.broadcast_to(fn.mean, jnp.shape(value))
    return jnp.where(jnp.isfinite(mean), mean, value)


def linear_values(theta: Any, options: Any) -> Any:
    """(n, K): a·θ. Equal options get exactly equal values from a single draw."""
    if isinstance(options, Diagonal):
        return theta
    if len(theta) == 1:
        return (options * theta).sum(-1)[None]
    return apply(options[None], theta) if isinstance(theta, Array) else theta @ options.T


def mean_rewards(family: Family, linear: Array, samples: Mapping[str, Any]) -> Array:
    """(n, K), in JAX. `samples` has the n draws of the parameters of a user's reward."""
    if (part := family.part) is None:
        return family.mean(linear, jnp)
    own = {name: samples[name] for name in part.names}
    return jax.vmap(lambda own, x: mean_of(part.given(own, x), x))(own, linear)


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
        return replace(
            self, theta=self.theta[draws], own={k: x[draws] for k, x in self.own.items()}
        )

    def linear(self, options: Any) -> np.ndarray:
        """(n, ...): a·θ for options of shape (..., d)."""
        if isinstance(options, Diagonal):
            return self.theta @ options
        return np.tensordot(self.theta, options, (1, -1))

    def means(self, linear: np.ndarray) -> np.ndarray:
        """(n, ...): the mean rewards at those a·θ."""
        if self.family.part is None:
            return self.family.mean(linear)
        return _own_moments(self.family.part, self.own, linear)[0]

    def moments(self, linear: np.ndarray, sites: Mapping[str, Any]) -> tuple[Any, Any, Any]:
        """For one draw: the mean reward at each a·θ, its slope in a·θ, and the reward's spread."""
        if self.family.part is None:
            return self.family.moments(linear, sites)
        mean, slope, spread = _own_moments(self.family.part, self.own, linear[None])[:, 0]
        return mean, slope, spread

    def earnings(self, linear: np.ndarray) -> np.ndarray:
        """The mean rewards, or minus the mean costs."""
        return self.family.sign * self.means(linear)

    def scores(self, linear: np.ndarray) -> np.ndarray:
        """Numbers that are highest for the best. Unlike click rates, they never round to a tie."""
        if self.family.part is not None:
            return self.earnings(linear)
        return linear if self.family.sign > 0 else -linear


@dataclass(frozen=True)
class OwnArmMeans(Values):
    """Draws of a whole model's site `arm_mean`, which `theta` holds here. They need no link."""

    actions: Any  # the arms' features, by which an option is known

    def linear(self, options: Any) -> np.ndarray:
        if isinstance(options, Diagonal) or np.array_equal(options, self.actions):
            return self.theta
        is_arm = (np.asarray(options)[..., None, :] == np.asarray(self.actions)).all(-1)
        if (is_arm.sum(-1) != 1).any():
            raise InputError(
                "this model has its own arm_mean, which says nothing of other features"
            )
        return self.theta[:, is_arm.argmax(-1)]

    def means(self, linear: np.ndarray) -> np.ndarray:
        return linear

    def moments(self, linear: np.ndarray, sites: Mapping[str, Any]) -> tuple[Any, Any, Any]:
        return linear, np.ones_like(linear), super().moments(linear, sites)[2]


def values_of(family: Family, samples: Mapping[str, np.ndarray], actions: Any) -> Values:
    """By the model's own `arm_mean` if the draws have one, and else by a·θ."""
    values = Values.of(family, samples)
    if "arm_mean" not in samples or actions is None:
        return values
    if (shape := samples["arm_mean"].shape[1:]) != (len(actions),):
        raise InputError(f"the site arm_mean has shape {shape}, and there are {len(actions)} arms")
    return OwnArmMeans(family, samples["arm_mean"], values.own, actions)


@float64
def _own_moments(part: Part, own: dict[str, np.ndarray], linear: np.ndarray) -> np.ndarray:
    flat = linear.reshape(len(linear), -1)
    if not flat.size:
        return np.stack([linear] * 3)
    # Sizes are rounded up to a power of 4, so that few programs serve every question.
    rows, columns = (
        np.arange(4 ** -(-(n - 1).bit_length() // 2)).clip(0, n - 1) for n in flat.shape
    )
    arguments = ({name: x[rows] for name, x in own.items()}, flat[np.ix_(rows, columns)])
    moments = np.asarray(compiled(_moments, part, *arguments)(*arguments))
    return moments[:, : len(flat), : flat.shape[1]].reshape(3, *linear.shape)


def _moments(part: Part, own: dict[str, Array], linear: Array) -> Array:
    def one(own: dict[str, Array], value: Array) -> Array:
        mean = jax.jvp(lambda x: mean_of(part.given(own, x), x), (value,), (jnp.ones_like(value),))
        return jnp.stack([*mean, shapes.spread(part.given(own, value))])

    return jax.vmap(one, out_axes=1)(own, linear)
