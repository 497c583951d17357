"""All that the package asks about a kind of reward."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any, ClassVar, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jaxtyping import Bool, Float, Int

from ppl_its.model.parameters import Parameters
from ppl_its.model.parts import Part
from ppl_its.runtime.arrays import AnyArray

A = TypeVar("A", bound=AnyArray)
Sums = dict[str, Any]  # by name, arrays of NumPy or of JAX
Sites = Mapping[str, float | AnyArray]  # one draw of the model's parameters, by name


class Defaults(NamedTuple):
    """What a log's rewards suggest for the priors, on the scale of a·θ."""

    centre: float  # of the arms' values
    width: float  # the doubt about that centre
    scale: float  # a typical sd of the arms' values; 0 if the rewards never vary


class Fitted(NamedTuple):
    """The recorded rewards, beside the fit that they give without the choices."""

    rewards: Float[np.ndarray, " n"]
    value: Float[np.ndarray, " n"]  # each one's a·θ
    variance: Float[np.ndarray, " n"]  # of that estimate
    parameters: Parameters
    arms: Int[np.ndarray, " n"]
    noise_ratios: Float[np.ndarray, " n"] | None  # those that were given, times any inferred
    tasks: Int[np.ndarray, " n"] | None = None  # None unless each task has its own scale

    @property
    def noise_sd(self) -> Float[np.ndarray, "*n"]:
        ratios = 1.0 if self.noise_ratios is None else self.noise_ratios
        return np.asarray(self.parameters.noise_sd) * ratios


class Moments(NamedTuple):
    """Of a reward, at each of some values of a·θ. A single number holds for all of them."""

    mean: np.ndarray
    slope: np.ndarray  # of the mean, in a·θ
    sd: np.ndarray


class Misfit(NamedTuple):
    sentence: str
    row: int | None = None  # the reward that it names as {row}, or whose arm it names as {arm}


# Each test of fit raises a false alarm this often, at most.
FALSE_ALARMS = 0.003


def outlier(rewards: Float[np.ndarray, " n"], row: int | np.integer) -> Misfit:
    """No family that discounts it is advised, since such a one would not estimate the mean."""
    sentence = (
        f"The reward {rewards[row]:.6g} in {{row}} is an outlier, and can distort every arm's "
        "estimate. Correct it if it is a mistake. If it is real, it belongs in its arm's mean, "
        "which stays in doubt until more such rewards have been seen."
    )
    return Misfit(sentence, int(row))


@dataclass(frozen=True)
class Family(ABC):
    """A reward's distribution given the a·θ of its option, which is called its `value`."""

    part: Part | None = None  # the function, if the family is a user's own
    sign: float = 1.0  # −1 for costs: what makes a higher number the better one
    rises: bool = True  # whether the mean reward never falls as the value rises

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

    def coordinates(self, parameters: Parameters) -> Float[AnyArray, " p"]:
        """All its parameters, on a scale where their log-likelihood is nearly quadratic."""
        values = [parameters.noise_sd] if self.has_noise else []
        values += [parameters.own[name] for name in self.sites]
        return jnp.log(jnp.stack(values)) if values else np.zeros(0)

    @property
    def num_coordinates(self) -> int:
        return self.has_noise + len(self.sites)

    @abstractmethod
    def distribution(self, value: Array, parameters: Parameters) -> dist.Distribution: ...

    def mean(self, value: A, xp: ModuleType = np) -> A:
        """The mean reward, which rises with `value`. `xp` is NumPy, or JAX's NumPy."""
        return value

    def appeal(self, value: Array, parameters: Parameters) -> Array:
        """What an expert's logits follow. It orders the options as their mean rewards do."""
        if self.rises:
            return value
        return jnp.broadcast_to(self.distribution(value, parameters).mean, value.shape)

    def moments(self, value: np.ndarray, sites: Sites) -> Moments:
        return Moments(value, np.ones(()), np.asarray(sites["noise_sd"]))

    def misfits(self, fitted: Fitted) -> list[Misfit] | None:
        """The ways in which the rewards are not of this family; None if it has no tests."""
        return None

    def often_pays_nothing(self, rewards: Float[np.ndarray, " n"]) -> bool:
        """Whether 0 is a usual reward, given some that were reported."""
        return self.is_rate

    def refuses(self, rewards: Float[np.ndarray, " n"]) -> Bool[np.ndarray, " n"]:
        """Which of these finite numbers cannot be a reward."""
        return np.zeros(rewards.shape, bool)

    def defaults(self, rewards: Float[np.ndarray, " n"]) -> Defaults:
        """From one or more recorded rewards."""
        scale = float(rewards.std(ddof=1)) if np.ptp(rewards) > 0 else 0.0
        return Defaults(float(rewards.mean()), 2 * scale, scale)

    def sums(self, reward: AnyArray, xp: ModuleType) -> Sums:
        """What is kept of each reward. `xp` is NumPy, or JAX's NumPy."""
        return {"reward": reward}

    def log_likelihood(
        self, value: Array, trials: Array, sums: Sums, parameters: Parameters
    ) -> Array:
        """Of rows that stand for `trials` pulls each. A row with none must give 0, and no NaN."""
        fn = self.distribution(value, parameters)
        reward = jnp.where(trials > 0, sums["reward"], fn.support.feasible_like(value))
        return trials * jnp.where(trials > 0, fn.log_prob(reward), 0.0)

    def __str__(self) -> str:
        return f"{self.name} rewards"


class LogLink(Family):
    """A family whose mean is exp(a·θ), so that a change of unit only shifts θ."""

    unit = "logs of the mean reward"

    def mean(self, value: A, xp: ModuleType = np) -> A:
        with np.errstate(over="ignore"):
            return xp.exp(value)

    def defaults(self, rewards: Float[np.ndarray, " n"]) -> Defaults:
        mean = rewards.mean() if rewards.any() else 0.5 / len(rewards)
        return Defaults(math.log(mean), 2.0, 0.5)
