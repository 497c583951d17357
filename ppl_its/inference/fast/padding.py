"""Padding evidence to a few classes of size, so that one compiled program serves many logs.

The extra arms are never on offer and the extra experts never choose. Whatever belongs to them has
its prior and touches no data, so the posterior of all the rest is exactly what it was.
"""

from dataclasses import replace
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from ppl_its.inference.fast.choice_counts import Choices
from ppl_its.model.priors import RESPONSES
from ppl_its.model.spec import Matrices, ModelSpec
from ppl_its.runtime.arrays import size_class, widened
from ppl_its.runtime.diagonal import Diagonal

T = TypeVar("T")
PER_EXPERT = ("beta", "lam", "lapse", "conformity", *RESPONSES)
# Past this many numbers in a density, padding would slow a fit by more than it is likely to save.
_LONG_FIT = 500
_LEARNERS_SETS = 20  # Their decisions are merged to 16 sets on average, so few have more.


class Sizes(NamedTuple):
    experts: int
    arms: int
    dim: int
    is_tight: bool  # Only the rows are padded, and by little.


def sizes_for(model: ModelSpec, choices: Choices, spare_arms: int, *, is_final: bool) -> Sizes:
    experts, arms = model.num_experts, model.width
    offers = len(choices.counts) * arms if choices.has_one_offer else choices.counts.size
    numbers = offers + model.dim * (1 + experts)
    is_long_fit = is_final and numbers > _LONG_FIT
    if not is_long_fit and not choices.features_change:
        arms = size_class(arms + spare_arms)
    if not is_long_fit and experts > 1:
        experts = size_class(experts)
    dim = arms if choices.features is None else model.dim
    return Sizes(experts, arms, dim, is_long_fit)


def padded_model(model: ModelSpec, sizes: Sizes) -> ModelSpec:
    """The extra experts are copies of the last, with empty logs."""
    count = model.num_experts

    def more(tree: T) -> T:
        extra = sizes.experts - count
        return jax.tree.map(lambda x: widened(x, len(x) + extra, mode="edge"), tree)

    cohorts = list(model.experts)
    for at, cohort in enumerate(cohorts):
        if count - 1 in cohort.members:
            members = (*cohort.members, *range(count, sizes.experts))
            cohorts[at] = replace(more(cohort), members=members)
    shared = model.shared
    missed_squares = model.missed_squares
    if missed_squares is not None:
        missed_squares = widened(missed_squares, sizes.arms)
        centres = shared.centres | {"arm_noise": np.zeros(sizes.arms)}
        spreads = shared.spreads | {"arm_noise": np.ones(sizes.arms)}
        shared = replace(shared, centres=centres, spreads=spreads)  # type: ignore[arg-type]
    fixed = model.fixed._replace(personal=more(model.fixed.personal))
    return replace(
        model,
        prior_mean=widened(model.prior_mean, sizes.dim, mode="edge"),
        prior_root=_square(model.prior_root, sizes.dim),
        prior_whitener=_square(model.prior_whitener, sizes.dim),
        belief_root=more(_square(model.belief_root, sizes.dim)),
        belief_whitener=more(_square(model.belief_whitener, sizes.dim)),
        follows_prior=more(model.follows_prior),
        trust=more(model.trust),
        has_long_log=widened(model.has_long_log, sizes.experts),
        loading=widened(model.loading, None, sizes.experts),
        option_variances=more(model.option_variances),
        fixed=fixed._replace(beta=more(fixed.beta), lam=more(fixed.lam), lapse=more(fixed.lapse)),
        experts=tuple(cohorts),
        shared=shared,
        missed_squares=missed_squares,
        blocks=None if model.blocks is None else widened(model.blocks, sizes.dim),
        width=sizes.arms,
        lean=None if model.lean is None else widened(model.lean, sizes.experts, sizes.dim),
    )


def _square(matrix: Matrices, dim: int) -> Matrices:
    """Triangular matrices whose diagonals go on with their last entry, so inverses stay so."""
    lead = [None] * (matrix.ndim - 2)
    if isinstance(matrix, Diagonal):
        return Diagonal(widened(matrix.entries, *lead, dim, mode="edge"))
    new = np.diag(np.arange(dim) >= matrix.shape[-1])
    return widened(matrix, *lead, dim, dim) + new * matrix[..., -1:, -1:]


def padded_choices(choices: Choices, sizes: Sizes) -> Choices:
    blocks, sets, _ = choices.counts.shape
    blocks = sizes.experts if choices.owner is None else size_class(blocks)
    experience = choices.experience
    if experience is not None and not sizes.is_tight:
        sets = _LEARNERS_SETS if sets <= _LEARNERS_SETS else size_class(sets, per_doubling=2)
        if experience.unlogged is None:
            experience = experience._replace(unlogged=0 * experience.logged)
    elif sets > 1:
        sets = size_class(sets, per_doubling=8 if sizes.is_tight else 2)
    features = choices.features
    if features is not None:
        lead = (blocks, sets) if choices.features_change else (sizes.arms,)
        features = widened(features, *lead)
    counts = widened(choices.counts, blocks, sets, sizes.arms)
    if not sizes.experts:
        return replace(choices, counts=counts, features=features)

    available = choices.available
    keeps_its_arms = choices.features_change or sizes.is_tight
    if available is None and not keeps_its_arms:
        available = np.ones(choices.counts.shape, bool)
    if available is not None:
        available = widened(widened(available, blocks, sets, mode="edge"), None, None, sizes.arms)
    factors = choices.factors
    if factors is not None:
        factors = factors._replace(basis=widened(factors.basis, blocks, sets))
    max_rows = choices.max_rows if sizes.is_tight else size_class(choices.max_rows, per_doubling=1)
    return replace(
        choices,
        counts=counts,
        available=available,
        features=features,
        factors=factors,
        experience=jax.tree.map(lambda x: widened(x, *counts.shape), experience),
        owner=None if choices.owner is None else widened(choices.owner, blocks),
        num_experts=sizes.experts,
        max_rows=min(sizes.dim, max_rows),
    )
