"""Rewards with heavy tails: Student's t about a·θ, with `noise_sd` as its scale."""

import math

import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from jaxtyping import Float
from numpyro.distributions import constraints, transforms

from ppl_its.model.parameters import Parameters
from ppl_its.model.rewards.family import Defaults, Family, Moments, Sites

_MAD_TO_SD = 1.4826


class StudentTFamily(Family):
    name = "student_t"
    about = (
        "Rewards follow Student's t about each arm's value, with its degrees of freedom df "
        "inferred; the noise sd is its scale. That is the mean only if the rewards are symmetric, "
        "since rare, large ones are discounted (`reward`)."
    )
    has_noise = has_heavy_tails = discounts_outliers = True
    sites = ("df",)

    def draw(self, parameters: Parameters) -> Parameters:
        # Above 1, so that the mean exists.
        shift = transforms.AffineTransform(1.0, 1.0, constraints.positive)
        prior = dist.TransformedDistribution(dist.LogNormal(math.log(4.0), 1.0), shift)
        return parameters._replace(own=parameters.own | {"df": numpyro.sample("df", prior)})

    def distribution(self, value: Array, parameters: Parameters) -> dist.Distribution:
        return dist.StudentT(parameters.own["df"], value, parameters.noise_sd)

    def moments(self, value: np.ndarray, sites: Sites) -> Moments:
        df = max(float(sites["df"]), 2.2)  # Below 2 there is no sd.
        of_scale = super().moments(value, sites)
        return of_scale._replace(sd=of_scale.sd * math.sqrt(df / (df - 2)))

    def defaults(self, rewards: Float[np.ndarray, " n"]) -> Defaults:
        """By medians, so that an outlier does not set the priors."""
        centre = float(np.median(rewards))
        gaps = np.abs(rewards - centre)
        scale = _MAD_TO_SD * float(np.median(gaps[gaps > 0])) if gaps.any() else 0.0
        return Defaults(centre, 2 * scale, scale)
