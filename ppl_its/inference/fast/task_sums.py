"""The rewards of several tasks with fixed arms, as sums for each task and arm."""

from dataclasses import replace
from typing import ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ppl_its.inference.rewards import Pulls
from ppl_its.model.parameters import Parameters
from ppl_its.model.rewards.family import Family
from ppl_its.model.spec import ModelSpec
from ppl_its.problem.table import Options, Rows
from ppl_its.runtime.arrays import AnyArray, namespace, sum_by, with_rows_at
from ppl_its.runtime.linalg import apply
from ppl_its.runtime.pytrees import pytree, static


@pytree
class TaskSums(Pulls):
    """Its `rows` are the T × K cells, each with its pulls as its weight and with their mean."""

    actions: Options
    sums: dict[str, Float[AnyArray, " cells"]]  # the family's, unless it is Gaussian
    scatter: Float[AnyArray, " cells"]  # the squares of Gaussian rewards about the means
    family: Family = static()
    is_summed: ClassVar[bool] = True

    @classmethod
    def of_tasks(cls, spec: ModelSpec, pulls: Rows, actions: Options | None) -> "TaskSums | None":
        """None where the features change, or the family's sums do not add up."""
        family = spec.family
        adds_up = family.reduces or family.is_conjugate
        if actions is None or pulls.features is not None or not (adds_up and len(pulls.arms)):
            return None
        zeros = np.zeros(spec.num_tasks * len(actions))
        tasks, arms = np.divmod(np.arange(len(zeros)), len(actions))
        cells = Rows(arms, zeros, None, zeros, np.ones(len(zeros)), tasks)
        return cls(cells, actions, {}, zeros, family).add(pulls, actions)

    def add(self, rows: Rows, actions: Options | None) -> Self:
        assert rows.tasks is not None and self.rows.noise_ratios is not None
        cell = rows.tasks * len(self.actions) + rows.arms
        xp = namespace(rows.rewards)
        weights = xp.ones(len(cell)) if rows.weights is None else rows.weights

        def total(each: AnyArray | float) -> AnyArray:
            return sum_by(cell, weights * each, self.num_rows)

        trials = self.weights + total(1.0)
        means = (self.weights * self.rows.rewards + total(rows.rewards)) / trials.clip(1e-300)
        ratios = self.rows.noise_ratios
        if rows.noise_ratios is not None:
            ratios = with_rows_at(ratios, cell, rows.noise_ratios)
        cells = self.rows._replace(rewards=means, weights=trials, noise_ratios=ratios)
        if self.family.is_conjugate:
            # The old rewards lie further from the new means than from their own.
            old = self.weights * (self.rows.rewards - means) ** 2
            new = total((rows.rewards - means[cell]) ** 2)
            return replace(self, rows=cells, scatter=self.scatter + old + new)
        each = self.family.sums(rows.rewards, xp)
        sums = {name: self.sums.get(name, 0.0) + total(x) for name, x in each.items()}
        return replace(self, rows=cells, sums=sums)

    def discounted(self, factor: AnyArray) -> Self:
        sums = {name: factor * x for name, x in self.sums.items()}
        return replace(super().discounted(factor), sums=sums, scatter=factor * self.scatter)

    def log_likelihood(self, theta: Float[Array, "T d"], parameters: Parameters) -> Array:
        values = apply(self.actions, theta).ravel()
        own = parameters.of_pulls(self.rows)
        weights = jnp.asarray(self.weights)
        if not self.family.is_conjugate:
            return self.family.log_likelihood(values, weights, self.sums, own).sum()
        of_means = self.family.log_likelihood(values, weights, {"reward": self.rows.rewards}, own)
        return (of_means - self.scatter / 2 / own.noise_sd**2).sum()
