"""The rewards of several tasks with fixed arms, as sums for each task and arm."""

from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ppl_its.inference.rewards import Pulls
from ppl_its.model.model import value
from ppl_its.model.parameters import Parameters
from ppl_its.model.rewards.family import Family
from ppl_its.model.spec import ModelSpec
from ppl_its.problem.table import Options, Rows
from ppl_its.runtime.arrays import AnyArray
from ppl_its.runtime.pytrees import pytree, static


@pytree
class TaskSums(Pulls):
    """Its `rows` are the T × K cells, each with its pulls as its weight and with their mean."""

    actions: Options
    sums: dict[str, Float[AnyArray, " cells"]]  # the family's; for Gaussian rewards that mean
    scatter: Float[AnyArray, ""] | None  # of Gaussian rewards about the means: Σ squares / ratio²
    family: Family = static()
    is_summed: ClassVar[bool] = True

    @classmethod
    def of_tasks(cls, spec: ModelSpec, pulls: Rows, actions: Options | None) -> "TaskSums | None":
        """None where the features change, or the family's sums do not add up."""
        family = spec.family
        adds_up = family.reduces or family.is_conjugate
        if actions is None or pulls.features is not None or not (adds_up and len(pulls.arms)):
            return None
        assert pulls.tasks is not None
        size = spec.num_tasks * len(actions)
        cell = np.asarray(pulls.tasks * len(actions) + pulls.arms)
        weights = np.ones(len(cell)) if pulls.weights is None else pulls.weights

        def total(each: AnyArray | float) -> np.ndarray:
            return np.bincount(cell, weights * each, size)

        trials = total(1.0)
        means = total(pulls.rewards) / trials.clip(1e-300)
        ratios = np.ones(size)
        if pulls.noise_ratios is not None:
            ratios[cell] = pulls.noise_ratios
        if family.is_conjugate:
            sums = {"reward": means}
            scatter = total(((pulls.rewards - means[cell]) / ratios[cell]) ** 2).sum()
        else:
            sums = {name: total(x) for name, x in family.sums(pulls.rewards, np).items()}
            scatter = None
        tasks, arms = np.divmod(np.arange(size), len(actions))
        cells = Rows(arms, means, None, trials, ratios, tasks)
        return cls(cells, actions, sums, scatter, family)

    def log_likelihood(self, theta: Float[Array, "T d"], parameters: Parameters) -> Array:
        values = value(theta, self.actions).ravel()
        own = parameters.of_pulls(self.rows.noise_ratios)
        total = self.family.log_likelihood(values, jnp.asarray(self.weights), self.sums, own).sum()
        return total if self.scatter is None else total - self.scatter / 2 / parameters.noise_sd**2
