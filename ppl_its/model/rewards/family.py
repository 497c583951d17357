"""All that the package asks about a kind of reward."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_its.model.parameters import Parameters
from ppl_its.model.parts import Part

Sums = dict[str, Any]


class Defaults(NamedTuple):
    """What a log's rewards suggest for the priors, on the scale of a·θ."""

    centre: float  # of the arms' values
    width: float  # the doubt about that centre
    scale: float  # a typical sd of the arms' values; 0 if the rewards never vary


class Fitted(NamedTuple):
    """The recorded rewards, beside the fit that they give without the choices."""

    rewards: np.ndarray
    value: np.ndarray  # each one's a·θ
    variance: np.ndarray  # of that estimate
    parameters: Parameters
    arms: np.ndarray
    noise_ratios: np.ndarray | None


# A sentence, and the reward that it names as {row}, or whose arm it names as {arm}.
Misfit = tuple[str, int | None]
# Each test of fit raises a false alarm this often, at most.
FALSE_ALARMS = 0.003


def outlier(rewards: np.ndarray, row: Any) -> Misfit:
    """No family that discounts it is advised, since such a one would not estimate the mean."""
    return (
        f"The reward {rewards[row]:.6g} in {{row}} is an outlier, and can distort every arm's "
        "estimate. Correct it if it is a mistake. If it is real, it belongs in its arm's mean, "
        "which stays in doubt until more such rewards have been seen."
    ), int(row)


@dataclass(frozen=True)
class Family(ABC):
    """A reward's distribution given the a·θ of its option, which is called its `value`."""

    part: Part | None = None  # the function, if the family is a user's own
    sign: float = 1.0  # −1 for costs: what makes a higher number the better one

    name: ClassVar[str]
    noun: ClassVar[str] = "mean reward"
    unit: ClassVar[str] = "the rewards' units"  # of a·θ
    about: ClassVar[str] = ""  # a sentence for the assumptions of a fit
    requirement: ClassVar[str] = ""  # what `refuses` enforces
    has_noise: ClassVar[bool] = False  # whether `noise_sd` applies
    sites: ClassVar[tuple[str, ...]] = ()  # its other parameters, each normal on some scale
    # Whether it has no such parameters and a concave log-likelihood, as the mode and `exact` need.
    log_concave: ClassVar[bool] = False
    is_conjugate: ClassVar[bool] = False  # whether it is Gaussian, and reduces to a Gram matrix
    reduces: ClassVar[bool] = False  # whether `sums` add up over the pulls of one arm
    is_rate: ClassVar[bool] = False  # whether it is 0 or 1, so that its mean is a percentage
    is_whole: ClassVar[bool] = False
    has_heavy_tails: ClassVar[bool] = False  # whether its variance may be infinite
    discounts_outliers: ClassVar[bool] = False  # whether it follows the bulk, and not the average

    def draw(self, parameters: Parameters) -> Parameters:
        """Sample its `sites` into `parameters.own`."""
        return parameters

    def coordinates(self, parameters: Parameters) -> Any:
        """(p,): all its parameters, on a scale where their log-likelihood is nearly quadratic."""
        values = [parameters.noise_sd] if self.has_noise else []
        values += [parameters.own[name] for name in self.sites]
        return jnp.log(jnp.stack(values)) if values else np.zeros(0)

    @property
    def num_coordinates(self) -> int:
        return self.has_noise + len(self.sites)

    @abstractmethod
    def distribution(self, value: Array, parameters: Parameters) -> Any: ...

    def mean(self, value: Any, xp: Any = np) -> Any:
        """The mean reward, which rises with `value`. `xp` is NumPy, or JAX's NumPy."""
        return value

    def moments(self, value: np.ndarray, sites: Mapping[str, Any]) -> tuple[Any, Any, Any]:
        """The mean, its slope in `value`, and the sd, at one draw of the `sites`."""
        return value, 1.0, sites["noise_sd"]

    def misfits(self, fitted: Fitted) -> list[Misfit] | None:
        """The ways in which the rewards are not of this family; None if it has no tests."""
        return None

    def often_pays_nothing(self, rewards: np.ndarray) -> bool:
        """Whether 0 is a usual reward, given some that were reported."""
        return self.is_rate

    def refuses(self, rewards: np.ndarray) -> np.ndarray:
        """Which of these finite numbers cannot be a reward."""
        return np.zeros(rewards.shape, bool)

    def defaults(self, rewards: np.ndarray) -> Defaults:
        """From one or more recorded rewards."""
        scale = float(rewards.std(ddof=1)) if np.ptp(rewards) > 0 else 0.0
        return Defaults(float(rewards.mean()), 2 * scale, scale)

    def sums(self, reward: Any, xp: Any) -> Sums:
        """What is kept of each reward. `xp` is NumPy, or JAX's NumPy."""
        return {"reward": reward}

    def log_likelihood(self, value: Array, trials: Array, sums: Sums, parameters: Any) -> Array:
        """Of rows that stand for `trials` pulls each. A row with none must give 0, and no NaN."""
        fn = self.distribution(value, parameters)
        reward = jnp.where(trials > 0, sums["reward"], fn.support.feasible_like(value))
        return trials * jnp.where(trials > 0, fn.log_prob(reward), 0.0)

    def __str__(self) -> str:
        return f"{self.name} rewards"


class LogLink(Family):
    """A family whose mean is exp(a·θ), so that a change of unit only shifts θ."""

    unit = "logs of the mean reward"

    def mean(self, value: Any, xp: Any = np) -> Any:
        with np.errstate(over="ignore"):
            return xp.exp(value)

    def defaults(self, rewards: np.ndarray) -> Defaults:
        mean = rewards.mean() if rewards.any() else 0.5 / len(rewards)
        return Defaults(math.log(mean), 2.0, 0.5)
