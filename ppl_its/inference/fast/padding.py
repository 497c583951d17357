"""Padding evidence to a few classes of size, so that one compiled program serves many logs.

The extra arms are never on offer and the extra experts never choose. Whatever belongs to them has
its prior and touches no data, so the posterior of all the rest is exactly what it was.
"""

from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from ppl_its.inference.fast.choice_counts import Choices
from ppl_its.inference.fast.evidence import Evidence
from ppl_its.inference.target import Target
from ppl_its.model.spec import ModelSpec
from ppl_its.runtime.diagonal import Diagonal
from ppl_its.runtime.size_classes import size_class, widened

T = TypeVar("T", bound=Target)
_PER_EXPERT = ("beta", "lam", "lapse")
# Past this many numbers in a density, padding would slow a fit by more than it is likely to save.
_LONG_FIT = 500


class Sizes(NamedTuple):
    experts: int
    arms: int
    dim: int
    is_tight: bool  # Only the rows are padded, and by little.


def padded(evidence: T, *, spare_arms: int = 0) -> T:
    """`evidence` in NumPy arrays of its class, unless a user's code would see the difference."""
    if not isinstance(evidence, Evidence) or evidence.model.has_parts:
        return evidence
    model, choices, rewards = jax.tree.map(
        np.asarray, (evidence.model, evidence.choices, evidence.rewards)
    )
    experts, arms, cells = model.num_experts, model.width, choices.counts.size
    is_long_fit = evidence.is_final and (cells + model.dim * (1 + experts)) > _LONG_FIT
    if not is_long_fit:
        arms = arms if choices.features_change else size_class(arms + spare_arms)
        experts = size_class(experts) if experts > 1 else experts
    sizes = Sizes(experts, arms, arms if choices.features is None else model.dim, is_long_fit)
    return replace(
        evidence,
        model=_model(model, sizes),
        choices=_choices(choices, sizes),
        rewards=rewards.widened(sizes.arms, sizes.dim),
    )


def trimmed(samples: dict[str, Any], evidence: Target) -> dict[str, Any]:
    """Draws from the padded `evidence`, with any leading axes, less what the padding added."""
    if not isinstance(evidence, Evidence):
        return samples
    experts, dim = slice(evidence.model.num_experts), slice(evidence.dim)
    axes = {"theta": (dim,), "belief": (experts, dim), "shared_error": (dim,)}
    axes |= dict.fromkeys(_PER_EXPERT, (experts,))
    return {name: x[(..., *axes.get(name, ()))] for name, x in samples.items()}


def more_experts(values: Any, count: int) -> Any:
    """Every array (J, ...) of a pytree with `count` more rows, each a copy of its last."""
    return jax.tree.map(lambda x: widened(x, len(x) + count, mode="edge"), values)


def _model(model: ModelSpec, sizes: Sizes) -> ModelSpec:
    last, count = model.num_experts - 1, sizes.experts - model.num_experts
    cohorts = tuple(
        replace(more_experts(x, count), members=(*x.members, *range(last + 1, sizes.experts)))
        if last in x.members
        else x
        for x in model.experts
    )
    names = ("prior_root", "prior_whitener", "belief_root", "belief_whitener")
    fields = {name: _square(getattr(model, name), sizes.dim) for name in names}
    personal = ("follows_prior", "trust", "has_long_log", "option_variances")
    fields |= more_experts({name: getattr(model, name) for name in personal}, count)
    fields |= more_experts({name: fields[name] for name in names[2:]}, count)
    fixed = more_experts({name: getattr(model.fixed, name) for name in _PER_EXPERT}, count)
    if model.lean is not None:
        fields["lean"] = widened(model.lean, sizes.experts, sizes.dim)
    fields["has_long_log"][last + 1 :] = False
    return replace(
        model,
        **fields,
        prior_mean=widened(model.prior_mean, sizes.dim, mode="edge"),
        loading=widened(model.loading, None, sizes.experts),
        fixed=model.fixed._replace(**fixed),
        experts=cohorts,
        width=sizes.arms,
    )


def _square(matrix: Any, dim: int) -> Any:
    """Triangular matrices whose diagonals go on with their last entry, so inverses stay so."""
    lead = [None] * (matrix.ndim - 2)
    if isinstance(matrix, Diagonal):
        return Diagonal(widened(matrix.entries, *lead, dim, mode="edge"))
    new = np.diag(np.arange(dim) >= matrix.shape[-1])
    return widened(matrix, *lead, dim, dim) + new * matrix[..., -1:, -1:]


def _choices(choices: Choices, sizes: Sizes) -> Choices:
    if not sizes.experts:
        counts: Any = np.zeros((0, 1, sizes.arms))
        nothing = _features(choices, (0, 1), sizes.arms)
        return replace(choices, counts=counts, features=nothing)
    blocks, sets, _ = choices.counts.shape
    blocks = sizes.experts if choices.owner is None else size_class(blocks)
    shape = (
        blocks,
        sets if sets == 1 else size_class(sets, per_doubling=8 if sizes.is_tight else 2),
    )
    available = (
        np.ones(choices.counts.shape, bool) if choices.available is None else choices.available
    )
    available = widened(widened(available, *shape, mode="edge"), *shape, sizes.arms)
    is_whole = choices.features_change or sizes.is_tight
    factors = choices.factors and choices.factors._replace(
        basis=widened(choices.factors.basis, *shape)
    )
    return replace(
        choices,
        counts=widened(choices.counts, *shape, sizes.arms),
        available=None if is_whole and choices.available is None else available,
        features=_features(choices, shape, sizes.arms),
        factors=factors,
        owner=None if choices.owner is None else widened(choices.owner, blocks),
        num_experts=sizes.experts,
        max_rows=min(
            sizes.dim,
            choices.max_rows if sizes.is_tight else size_class(choices.max_rows, per_doubling=1),
        ),
    )


def _features(choices: Choices, shape: tuple[int, int], arms: int) -> Any:
    if choices.features is None:
        return None
    return widened(choices.features, *(shape if choices.features_change else [arms]))
