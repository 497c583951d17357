"""What draws say an option is worth: the mean of its reward."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from ppl_its.inference import moments
from ppl_its.inference.target import Target
from ppl_its.model.rewards.family import Family
from ppl_its.problem.table import Options


@dataclass(frozen=True, eq=False)
class Values:
    """n draws from a target. Options pair with θ's axes as in `Target.values`."""

    target: Target
    samples: Mapping[str, np.ndarray]

    @property
    def theta(self) -> Float[np.ndarray, "n *tasks d"]:
        return self.samples["theta"]

    @property
    def family(self) -> Family:
        return self.target.model.family

    def __len__(self) -> int:
        return len(self.theta)

    def __getitem__(self, draws: np.ndarray | slice) -> "Values":
        return Values(self.target, {name: x[draws] for name, x in self._needed.items()})

    def of_tasks(self, tasks: int | np.ndarray | slice) -> "Values":
        """With the θ of one task, or with an axis over some. One task is task 0 of one."""
        found = dict(self._needed)
        for name in found.keys() & {"theta", "arm_mean"}:
            by_task = found[name].reshape(len(self), -1, found[name].shape[-1])
            found[name] = by_task[:, tasks]
        return Values(self.target, found)

    def means(self, options: Options) -> Float[np.ndarray, "n ... K"]:
        """The mean rewards, or the mean costs."""
        return np.asarray(self.target.values(self.samples, options))

    def earnings(self, options: Options) -> Float[np.ndarray, "n ... K"]:
        """The mean rewards, or minus the mean costs."""
        return self.family.sign * self.means(options)

    def scores(self, options: Options) -> Float[np.ndarray, "n ... K"]:
        """Numbers that are highest for the best, and exactly equal for equal options."""
        if self.target.is_linear and isinstance(options, np.ndarray) and options.ndim == 2:
            distinct, copy_of = np.unique(options, axis=0, return_inverse=True)
            found = self.target.values(self.samples, distinct, only_order=True)[..., copy_of]
        else:
            found = self.target.values(self.samples, options, only_order=True)
        return np.asarray(found if self.family.sign > 0 else -found)

    def spreads(self, options: Options) -> Float[np.ndarray, "n ... K"]:
        """The scale of one reward's distribution, or else its sd, at a noise ratio of 1."""
        return np.asarray(moments.of_rewards(self.target.model, self._needed, options).spread)

    @property
    def _needed(self) -> dict[str, np.ndarray]:
        names = {*self.target.value_sites, *self.target.model.reward_sites}
        return {name: x for name, x in self.samples.items() if name in names}
