"""The numbers and the parts that the model runs on, in a form that `jit` accepts."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import field, replace
from typing import TYPE_CHECKING, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from ppl_its.model.parameters import SITES, Parameters
from ppl_its.model.parts import Part
from ppl_its.runtime.arrays import AnyArray
from ppl_its.runtime.diagonal import Diagonal
from ppl_its.runtime.pytrees import Ordered, pytree, static

if TYPE_CHECKING:
    from ppl_its.model.rewards.family import Family

T = TypeVar("T")
Sample: TypeAlias = dict[str, Array]
NOISE_SITES = ("noise_sd", "noise_spread", "arm_noise")
Matrices: TypeAlias = Float[Array, "*stack d d"] | Diagonal[Array]


@pytree
class Cohort:
    """Experts, or groups, whose sites have one form. Each array has a row for each member.

    The sites that belong to the whole problem form a cohort with no members, and have no rows.
    """

    priors: dict[str, Ordered]  # those that the user gave; other sites have their default
    # For every parameter: its prior's middle and rough sd, in the coordinates of `from_free`.
    centres: dict[str, Array]
    spreads: dict[str, Array]
    kind: str = static()  # "problem", "group", "expert" or "belief"
    members: tuple[int, ...] = static()
    choice: Part | None = field(default=None, metadata={"static": True})
    belief: Part | None = field(default=None, metadata={"static": True})
    lapses: bool = field(default=False, metadata={"static": True})
    pooled: bool = field(default=False, metadata={"static": True})
    # Whether any member may be a logger who never looks.
    has_long_logs: bool = field(default=False, metadata={"static": True})
    has_hindsight: bool = field(default=False, metadata={"static": True})

    @property
    def key(self) -> tuple[str, tuple[int, ...]]:
        return self.kind, self.members

    @property
    def sites(self) -> tuple[str, ...]:
        return ("belief",) if self.kind == "belief" else tuple(self.centres)

    def rows(self, tree: T) -> T:
        """The members' rows of each array. A slice where one will do, since that can be fused."""
        first, last = self.members[0], self.members[-1]
        adjacent = last - first + 1 == len(self.members)
        at = slice(first, last + 1) if adjacent else np.array(self.members)
        return jax.tree.map(lambda x: x[at], tree)


def joined(cohorts: Sequence[Cohort], parts: Sequence[Array | None]) -> Array:
    """One array from the cohorts' rows. A cohort whose part is None gets NaN."""
    shape = next(x for x in parts if x is not None).shape[1:]
    filled = [
        jnp.full((len(cohort.members), *shape), jnp.nan) if x is None else x
        for cohort, x in zip(cohorts, parts, strict=True)
    ]
    whole = jnp.concatenate(filled)
    members = [member for cohort in cohorts for member in cohort.members]
    return whole if members == sorted(members) else whole[np.argsort(members)]


def belief_cohorts(experts: Sequence[Cohort], holder: Int[np.ndarray, " B"]) -> tuple[Cohort, ...]:
    """The beliefs that follow each of the experts' parts. None if they are all Gaussian."""
    if all(cohort.belief is None for cohort in experts):
        return ()
    members: dict[Part | None, list[int]] = {}
    for cohort in experts:
        members.setdefault(cohort.belief, []).extend(cohort.members)
    rows = {part: np.flatnonzero(np.isin(holder, own)) for part, own in members.items()}
    return tuple(
        Cohort({}, {}, {}, kind="belief", members=tuple(at.tolist()), belief=part)
        for part, at in rows.items()
        if len(at)
    )


@pytree
class Beliefs:
    """The B pairs of an expert and a task that occur, each of which has a belief.

    The first R have an error that is drawn, and the others serve a lone choice. A *cell* is a pair
    of a group and a task. Those that have a shared error come first, and then those of no group.
    """

    expert: Int[AnyArray, " B"]
    task: Int[AnyArray, " B"]
    cell: Int[AnyArray, " B"]
    share: Float[AnyArray, " B"]  # that its expert has of the cell's shared error
    cell_task: Int[AnyArray, " C"]
    cell_group: Int[AnyArray, " shared"]
    root: Matrices  # of each drawn error's covariance at λ = 1; only one if they are all the same
    whitener: Matrices  # its inverse
    # Of the error in an option's value, at λ = 1 and a prior scale of 1.
    lone_variance: Float[AnyArray, " B-R"]
    # A change of θ that adds 1 to every option's value, which no choice can show; 0 if none does.
    level: Float[Array, " d"]
    cohorts: tuple[Cohort, ...]  # see `belief_cohorts`
    follow_prior: bool = static()  # whether `root` is the prior's

    @property
    def num_drawn(self) -> int:
        """R."""
        return len(self.expert) - len(self.lone_variance)


@pytree
class ModelSpec:
    """A bandit and its J experts in G groups, without any data."""

    # Where a part has taken their place, the next five describe a Gaussian of about its size.
    # Its four matrices are each a `Diagonal` if they all can be.
    prior_mean: Float[Array, " d"]  # without the common mean where that is inferred
    prior_root: Matrices  # the Cholesky factor of prior_cov
    prior_whitener: Matrices  # its inverse
    belief_root: Matrices  # (J, d, d): the Cholesky factor of each belief_cov
    belief_whitener: Matrices  # their inverses
    follows_prior: Bool[Array, " J"]  # whether the belief's error scales with the prior
    trust: Float[Array, " J"]
    has_long_log: Bool[Array, " J"]  # see `priors.lapse_prior`
    loading: Float[Array, "G J"]  # the share of each group's bias that each expert has
    option_variances: Float[Array, "J 1+blocks 3"]  # see `variances_at`
    fixed: Parameters  # Entries that are inferred hold a placeholder.
    shared: Cohort
    groups: tuple[Cohort, ...]
    experts: tuple[Cohort, ...]
    prior: Part | None = static()
    family: "Family" = static()
    width: int = static()  # K, the options in each decision of a log
    value: Part | None = field(default=None, metadata={"static": True})  # None for a·θ
    lean: Float[Array, "J d"] | None = None  # the leans that are known, if any is
    blocks: Float[Array, "d blocks"] | None = None  # 1 where an entry of θ is in a block
    missed_squares: Float[Array, " K"] | None = None  # None unless each arm's noise is inferred
    has_fixed_arms: bool = field(default=False, metadata={"static": True})  # Only with blocks.
    # Whether `prior_root` serves for every `belief_root`, which is much faster where it is large.
    shares_prior_root: bool = field(default=False, metadata={"static": True})
    # T, or 0 for a log of one task, whose θ has no axis over them.
    num_tasks: int = field(default=0, metadata={"static": True})
    has_habits: bool = field(default=False, metadata={"static": True})  # only across tasks
    # Across tasks, whether any reward or known answer tells of θ itself.
    is_checked: bool = field(default=True, metadata={"static": True})
    visits: Beliefs | None = None  # None for one task; see `beliefs`

    @property
    def dim(self) -> int:
        return self.prior_mean.shape[-1]

    @property
    def theta_shape(self) -> tuple[int, ...]:
        return (self.num_tasks, self.dim) if self.num_tasks else (self.dim,)

    @property
    def num_experts(self) -> int:
        return self.loading.shape[-1]

    @property
    def num_groups(self) -> int:
        return self.loading.shape[-2]

    @property
    def beliefs(self) -> Beliefs:
        """In one task, belief j is expert j's, and cell g is group g's."""
        if self.visits is not None:
            return self.visits
        experts, groups = np.arange(self.num_experts), np.arange(self.num_groups)
        return Beliefs(
            expert=experts,
            task=0 * experts,
            cell=self.loading.argmax(0) if self.num_groups else 0 * experts,
            share=self.loading.sum(0),
            cell_task=0 * groups,
            cell_group=groups,
            root=self.prior_root if self.shares_prior_root else self.belief_root,
            whitener=self.prior_whitener if self.shares_prior_root else self.belief_whitener,
            lone_variance=np.zeros(0),
            level=0 * self.prior_mean,
            cohorts=belief_cohorts(self.experts, experts),
            follow_prior=False,
        )

    @property
    def has_task_means(self) -> bool:
        """Whether tasks share a mean. Under a user's prior they share its parameters instead."""
        return bool(self.num_tasks) and self.prior is None

    @property
    def has_task_scales(self) -> bool:
        return "task_spread" in self.fixed.own

    @property
    def has_learning(self) -> bool:
        return "learning" in self.fixed.personal

    @property
    def has_fashion(self) -> bool:
        """Whether the pooled experts' habits have a part in common."""
        return self.has_habits and "population" in self.shared.centres

    @property
    def is_pooled(self) -> Bool[np.ndarray, " J"]:
        members = [member for cohort in self.experts if cohort.pooled for member in cohort.members]
        return np.isin(np.arange(self.num_experts), members)

    def every_visit(self, experts: Int[AnyArray, " S"]) -> Beliefs:
        """A lone belief of each of these experts in every task, whether or not they chose there."""
        beliefs = self.beliefs
        expert = jnp.repeat(experts, self.num_tasks)
        task = np.tile(np.arange(self.num_tasks), len(experts))
        # A group makes no mistake in a task where none of it chose.
        shared = jnp.arange(len(beliefs.cell_group))
        cells = jnp.full((max(1, self.num_groups), self.num_tasks), -1)
        cells = cells.at[beliefs.cell_group, beliefs.cell_task[: len(shared)]].set(shared)
        loading = jnp.asarray(self.loading)[:, expert]
        cell = cells[loading.argmax(0) if self.num_groups else 0, task]
        return replace(
            beliefs,
            expert=expert,
            task=task,
            cell=cell.clip(0),
            share=loading.sum(0) * (cell >= 0),
            lone_variance=jnp.asarray(self.option_variances)[expert, 0, 2] / (1 - 1 / self.width),
        )

    @property
    def has_lapses(self) -> bool:
        return any(cohort.lapses for cohort in self.experts)

    @property
    def has_parts(self) -> bool:
        """Whether any of it is a user's code."""
        personal = (part for cohort in self.experts for part in (cohort.choice, cohort.belief))
        return any((self.prior, self.family.part, self.value, *personal))

    @property
    def is_linear(self) -> bool:
        """Whether the rewards and the experts' logits both follow a·θ."""
        return self.value is None and self.family.rises

    @property
    def has_gaussian_belief(self) -> Bool[np.ndarray, " J"]:
        found = np.ones(self.num_experts, bool)
        for cohort in self.experts:
            found[list(cohort.members)] = cohort.belief is None
        return found

    @property
    def membership(self) -> Float[Array, "G J"]:
        """1 where an expert has any share of a group's error, and else 0."""
        return 1.0 * (self.loading > 0)

    @property
    def cohorts(self) -> tuple[Cohort, ...]:
        return *self.experts, *self.groups, self.shared

    @property
    def parameter_sites(self) -> tuple[str, ...]:
        """The parameters that are inferred."""
        names = {name for cohort in self.cohorts for name in cohort.centres}
        known = [name for name in SITES if name in names]
        return *known, *sorted(names - {*known})

    @property
    def inferred(self) -> tuple[str, ...]:
        """The sites of one task, beside `theta` and `belief`."""
        return (*self.parameter_sites, "shared_error") if self.num_groups else self.parameter_sites

    @property
    def reward_sites(self) -> tuple[str, ...]:
        """Those of them that belong to the rewards."""
        own = self.family.sites if self.family.part is None else self.family.part.names
        return tuple(name for name in (*NOISE_SITES, *own) if name in self.shared.centres)

    @property
    def extras(self) -> tuple[str, ...]:
        """In words, whatever takes the model beyond a Gaussian times a log-concave likelihood."""
        found: list[object] = [self.prior, self.value]
        if not self.family.log_concave:
            found.append(self.family)
        for cohort in self.experts:
            found += [cohort.choice, cohort.belief, "lapses" if cohort.lapses else None]
        if self.num_groups:
            found.append("a shared error")
        if self.blocks is not None:
            found.append("blocks whose scales are inferred")
        if self.missed_squares is not None:
            found.append("a noise for each arm")
        if self.lean is not None:
            found.append("a lean")
        if self.has_learning:
            found.append("experts who learn")
        if self.num_tasks:
            found.append("several tasks")
        return tuple(dict.fromkeys(str(x) for x in found if x is not None))

    def variances_at(self, parameters: Parameters) -> Float[Array, "J 3"]:
        """Those of `priors.believed_sd`: what lies in no block, plus each block at its scale."""
        variances = self.option_variances[:, 0]
        if self.blocks is None:
            return variances
        squares = parameters.own["block_scale"][:, None] ** 2
        return variances + (squares * self.option_variances[:, 1:]).sum(1)

    def without_experts(self) -> "ModelSpec":
        """For running only what θ and the rewards need."""
        return replace(self, experts=(), groups=(), visits=None)

    def with_beta(self, beta: Float[Array, " J"]) -> "ModelSpec":
        return replace(self, fixed=self.fixed._replace(beta=beta))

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

    def has(self, name: str) -> Bool[np.ndarray, " members"]:
        """Whether each expert, or for `bias` each group, has the parameter `name` to infer."""
        cohorts = self.groups if name == "bias" else self.experts
        found = np.zeros(sum(len(cohort.members) for cohort in cohorts), bool)
        for cohort in cohorts:
            found[list(cohort.members)] = name in cohort.centres
        return found
