"""The paper's rewards: N(a·θ, noise_sd²)."""

from typing import Any

import numpyro.distributions as dist
from jax import Array

from ppl_its.model.parameters import Parameters
from ppl_its.model.rewards.family import Family


class Rewards(Family):
    name = "gaussian"
    about = "Rewards are Gaussian, with the same noise for every arm (--reward)."
    has_noise = log_concave = is_conjugate = True

    def distribution(self, value: Array, parameters: Parameters) -> Any:
        return dist.Normal(value, parameters.noise_sd)
