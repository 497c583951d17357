"""A crowd's frame, in two blocks: what the experts have in common, and a row for each expert.

Given the first block the experts are independent, so a sampler can move them all at once and accept
each move by itself. `HierarchicalFrame` hides that, as it places θ by every expert's β and λ. Here
θ is placed by rows that stay as they are. With many experts, any typical rows give nearly the same.
"""

from collections.abc import Callable
from typing import ClassVar, cast

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from ppl_its.inference.fast.conditional import Point
from ppl_its.inference.fast.hierarchical_frame import Common, HierarchicalFrame
from ppl_its.inference.fast.statistics import Statistics
from ppl_its.inference.target import Frame, Jumps, Target
from ppl_its.model import running
from ppl_its.model.parameters import Parameters
from ppl_its.model.spec import Sample
from ppl_its.runtime.pytrees import pytree, static

_CROWD = 32  # With fewer experts, two blocks save less time than they take to compile.


@pytree
class CrowdFrame:
    """A frame for what a crowd has in common, given a row of coordinates for each expert.

    z holds the parameters that are no expert's own, then θ, then each group's error.
    """

    whole: HierarchicalFrame
    rows: Float[Array, "J m+d"]  # each expert's `traits`, then their error
    typical_rows: Float[Array, "J m+d"]  # by which θ and the groups' errors are placed
    traits: tuple[str, ...] = static()
    first: int = static()  # the count of the experts' own parameters, which `whole` has first
    is_log_concave: ClassVar[bool] = False

    @classmethod
    def of(cls, whole: Frame, evidence: Target) -> "CrowdFrame | None":
        """The frame `whole` in two blocks, if that is the faster way to sample it."""
        if not (isinstance(whole, HierarchicalFrame) and cast(Statistics, evidence).is_final):
            return None
        model = evidence.model
        own = [name for cohort in model.experts for name in cohort.centres for _ in cohort.members]
        # A population moves slowly while its members are held, which only their jumps make up for.
        has_jumps = any(at < len(own) for at, _ in whole.jumps)
        is_tied = "population" in model.inferred and not has_jumps
        if model.num_experts < _CROWD or model.has_parts or is_tied or not own:
            return None
        traits = tuple(sorted(set(own)))
        rows = jnp.zeros((model.num_experts, len(traits) + model.dim))
        return cls(whole, rows, rows, traits, len(own))

    @property
    def size(self) -> int:
        return self.whole.size - self.first - self.whole.anchor.size * len(self.rows)

    @property
    def jumps(self) -> Jumps:
        return tuple((at - self.first, gap) for at, gap in self.whole.jumps if at >= self.first)

    def row_jumps(
        self, evidence: Statistics
    ) -> tuple[Bool[np.ndarray, "n J m+d"], Float[np.ndarray, " n"]]:
        """Masks of the entries of `rows` that can have two modes, and each mask's gap between them.

        A mask has at most one entry in a row. A gap that is not known is 0.
        """
        jumps = dict(self.whole.jumps)
        masks, gaps = [], []
        for cohort, name, at in evidence.model.coordinates():
            if at.start < self.first and at.start in jumps:
                mask = np.zeros(self.rows.shape, bool)
                mask[list(cohort.members), self.traits.index(name)] = True
                masks.append(mask)
                gaps.append(jumps[at.start] or 0.0)
        return np.array(masks, bool).reshape(len(gaps), *self.rows.shape), np.array(gaps)

    def log_density(self, z: Array, evidence: Statistics) -> Array:
        """The joint log density at z and `rows`, up to a constant."""
        point, parameters, rest = self._constrain(z, evidence)
        return evidence.log_joint(point, parameters) + rest

    def sample(self, z: Array, evidence: Statistics) -> Sample:
        point, parameters, _ = self._constrain(z, evidence)
        return evidence.sample(point, parameters)

    def row_densities(self, z: Array, evidence: Statistics) -> Callable[[Array], Array]:
        """From any `rows`, each expert's log density given z, (J,), up to a constant."""
        model = evidence.model
        common = self._common(z, evidence)
        count = len(self.traits)
        # A trait that an expert lacks has a standard normal in its place.
        is_spare = ~np.stack([model.has(name) for name in self.traits], -1)

        def densities(rows: Array) -> Array:
            standard, _ = self._standard(z, rows, evidence)
            parameters, prior = running.constrain_by_expert(model, standard)
            own, volume = self.whole.place_own(rows[:, count:], common, parameters, evidence)
            point = Point(common.theta, jnp.concatenate([own, common.shared]))
            sites = evidence.sample(point, parameters)
            choices = evidence.choices
            if choices.is_softmax:
                beta = evidence.effective_beta(parameters)
                fit = choices.log_likelihoods(beta[:, None] * sites["belief"])
            else:
                by_block = evidence.choice_log_likelihoods(parameters, sites)
                fit = choices.per_expert(by_block)
            squares = (own**2).sum(-1) + (is_spare * rows[:, :count] ** 2).sum(-1)
            return prior + volume + fit - 0.5 * squares

        return densities

    def _constrain(self, z: Array, evidence: Statistics) -> tuple[Point, Parameters, Array]:
        common = self._common(z, evidence)
        errors = self.rows[:, len(self.traits) :]
        standard, of_shared = self._standard(z, self.rows, evidence)
        parameters, log_prior = running.constrain(evidence.model, standard)
        own, volumes = self.whole.place_own(errors, common, parameters, evidence)
        point = Point(common.theta, jnp.concatenate([own, common.shared]))
        return point, parameters, log_prior + of_shared + common.log_volume + volumes.sum()

    def _common(self, z: Array, evidence: Statistics) -> Common:
        standard, _ = self._standard(z, self.typical_rows, evidence)
        noise = Point.split(z[len(standard) - self.first :], evidence.dim)
        parameters, _ = running.constrain(evidence.model, standard)
        return self.whole.place_common(noise.theta, noise.error, parameters, evidence)

    def _standard(self, z: Array, rows: Array, evidence: Statistics) -> tuple[Array, Array | float]:
        """All the parameters, as `running.constrain` takes them, and the log Jacobian."""
        own = [
            cohort.rows(rows[:, self.traits.index(name)])
            for cohort, name, at in evidence.model.coordinates()
            if at.start < self.first
        ]
        offset = self.whole.offset[self.first :]
        width = self.whole.width[self.first :]
        scores = jnp.concatenate([*own, offset + width * z[: len(offset)]])
        return self.whole.place_parameters(scores, evidence)
