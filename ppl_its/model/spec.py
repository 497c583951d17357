"""The numbers and the parts that the model runs on, in a form that `jit` accepts."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import field
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_its.model.parameters import SITES, Parameters
from ppl_its.model.parts import Part
from ppl_its.runtime.linalg import pytree, static
from ppl_its.runtime.ordering import Ordered

if TYPE_CHECKING:
    from ppl_its.model.rewards.family import Family

Sample = dict[str, Array]


@pytree
class Cohort:
    """Experts, or groups, whose sites have one form. Each array has a row for each member.

    The sites that belong to the whole problem form a cohort with no members, and have no rows.
    """

    priors: dict[str, Ordered]  # those that the user gave; other sites have their default
    # For every parameter: its prior's middle and rough sd, in the coordinates of `from_free`.
    centres: dict[str, Array]
    spreads: dict[str, Array]
    kind: str = static()  # "problem", "group" or "expert"
    members: tuple[int, ...] = static()
    choice: Part | None = static()
    belief: Part | None = static()
    lapses: bool = static()
    pooled: bool = static()
    has_long_logs: bool = static()  # whether any member may be a logger who never looks

    @property
    def key(self) -> tuple[str, tuple[int, ...]]:
        return self.kind, self.members

    @property
    def sites(self) -> tuple[str, ...]:
        return (*self.centres, *("error", "belief", "choices") * (self.kind == "expert"))

    def rows(self, tree: Any) -> Any:
        """The members' rows of each array. A slice where one will do, since that can be fused."""
        first, last = self.members[0], self.members[-1]
        adjacent = last - first + 1 == len(self.members)
        at = slice(first, last + 1) if adjacent else np.array(self.members)
        return jax.tree.map(lambda x: x[at], tree)


def joined(cohorts: Sequence[Cohort], parts: Sequence[Any]) -> Array:
    """One array from the cohorts' rows. A cohort whose part is None gets NaN."""
    like = next(x for x in parts if x is not None)
    whole = jnp.concatenate(
        [
            jnp.full((len(cohort.members), *like.shape[1:]), jnp.nan) if x is None else x
            for cohort, x in zip(cohorts, parts, strict=True)
        ]
    )
    members = [member for cohort in cohorts for member in cohort.members]
    return whole if members == sorted(members) else whole[np.argsort(members)]


@pytree
class ModelSpec:
    """A bandit and its J experts in G groups, without any data."""

    # Where a part has taken their place, the next five describe a Gaussian of about its size.
    # Its four matrices are each a `Diagonal` if they all can be.
    prior_mean: Array  # (d,), without the common mean where that is inferred
    prior_root: Any  # (d, d): the Cholesky factor of prior_cov
    prior_whitener: Any  # (d, d): its inverse
    belief_root: Any  # (J, d, d): the Cholesky factor of each belief_cov
    belief_whitener: Any  # (J, d, d): their inverses
    follows_prior: Array  # (J,): whether the belief's error scales with the prior
    trust: Array  # (J,)
    has_long_log: Array  # (J,): see `priors.lapse_prior`
    loading: Array  # (G, J): the share of each group's bias that each expert has
    option_variances: Array  # (J, 3): see `priors.believed_sd`
    fixed: Parameters  # Entries that are inferred hold a placeholder.
    shared: Cohort
    groups: tuple[Cohort, ...]
    experts: tuple[Cohort, ...]
    prior: Part | None = static()
    family: "Family" = static()
    width: int = static()  # K, the options in each decision of a log
    lean: Any = None  # (J, d): the leans that are known, if any is
    # T, or 0 for a log of one task, which has no plate over them. See `tasks.py`.
    num_tasks: int = field(default=0, metadata={"static": True})
    has_habits: bool = field(default=False, metadata={"static": True})  # only across tasks

    @property
    def dim(self) -> int:
        return self.prior_mean.shape[-1]

    @property
    def num_experts(self) -> int:
        return self.loading.shape[-1]

    @property
    def has_parts(self) -> bool:
        """Whether any of it is a user's code."""
        personal = (part for cohort in self.experts for part in (cohort.choice, cohort.belief))
        return any((self.prior, self.family.part, *personal))

    @property
    def num_groups(self) -> int:
        return self.loading.shape[-2]

    @property
    def membership(self) -> Array:
        """(G, J): 1 where an expert has any share of a group's error, and else 0."""
        return 1.0 * (self.loading > 0)

    @property
    def cohorts(self) -> tuple[Cohort, ...]:
        return *self.experts, *self.groups, self.shared

    @property
    def inferred(self) -> tuple[str, ...]:
        """The sites beside `theta` and `belief`."""
        names = {name for cohort in self.cohorts for name in cohort.centres}
        known = [name for name in SITES if name in names]
        return *known, *sorted(names - {*known}), *["shared_error"] * bool(self.num_groups)

    @property
    def reward_sites(self) -> tuple[str, ...]:
        """Those of them that belong to the rewards."""
        own = self.family.sites if self.family.part is None else self.family.part.names
        return tuple(name for name in ("noise_sd", *own) if name in self.shared.centres)

    @property
    def extras(self) -> tuple[str, ...]:
        """In words, whatever takes the model beyond a Gaussian times a log-concave likelihood."""
        found = [self.prior, None if self.family.log_concave else self.family]
        for cohort in self.experts:
            found += [cohort.choice, cohort.belief, "lapses" * cohort.lapses]  # type: ignore[list-item]
        found.append("a shared error" * bool(self.num_groups))  # type: ignore[arg-type]
        found.append("a lean" * (self.lean is not None))  # type: ignore[arg-type]
        return tuple(dict.fromkeys(str(x) for x in found if x))

    def coordinates(self) -> Iterator[tuple[Cohort, str, slice]]:
        """Where each parameter lies in a vector of them all."""
        start = 0
        for cohort in self.cohorts:
            for name in sorted(cohort.centres):
                size = math.prod(cohort.centres[name].shape)
                yield cohort, name, slice(start, start + size)
                start += size

    def places(self, *names: str) -> tuple[int, ...]:
        """The entries of that vector that belong to the sites `names`; with none, all entries."""
        spans = [at for _, name, at in self.coordinates() if name in names or not names]
        return tuple(entry for at in spans for entry in range(at.start, at.stop))

    def has(self, name: str) -> np.ndarray:
        """Whether each expert, or for `bias` each group, has the parameter `name` to infer."""
        cohorts = self.groups if name == "bias" else self.experts
        found = np.zeros(sum(len(cohort.members) for cohort in cohorts), bool)
        for cohort in cohorts:
            found[list(cohort.members)] = name in cohort.centres
        return found
