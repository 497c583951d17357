"""Keeping a bounded number of rows, where rewards do not reduce to sums.

When the rows are full, the oldest are replaced by the parabola of their log-likelihood in θ at the
posterior's centre. The family's own parameters are held at their medians for that, and go on being
learned from the rows that remain.
"""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from ppl_its.inference.fast.evidence import Evidence
from ppl_its.inference.fast.reward_statistics import (
    GaussianRewards,
    RewardRows,
    Rewards,
    added,
    least_squares,
)
from ppl_its.runtime.compiling import compiled, float64, to_numpy
from ppl_its.runtime.diagonal import Diagonal
from ppl_its.runtime.size_classes import widened

_KEPT = 0.75  # of the rows, after folding


def with_room(rewards: Rewards) -> Rewards:
    """In the shape that an agent's rewards keep for good."""
    if not isinstance(rewards, RewardRows) or rewards.per_arm:
        return rewards
    past = rewards.past or GaussianRewards.empty(_dim(rewards), separable=rewards.is_separable)
    return replace(rewards, past=past)


@float64
def folded(evidence: Evidence, room: int, known: int, sample: dict[str, np.ndarray]) -> RewardRows:
    """The evidence's rewards in `room` rows.

    `sample` is the centre of the posterior that the first `known` rows gave.
    """
    rewards, model = evidence.rewards, evidence.model
    assert isinstance(rewards, RewardRows)
    assert rewards.past is not None
    used = int((rewards.trials > 0).sum())
    cut, centre = used - int(_KEPT * room), sample["theta"]
    sites = {name: x for name, x in sample.items() if name in model.shared.centres}
    shared = replace(model, experts=(), groups=())

    def parabola(first: int, last: int, theta: np.ndarray) -> tuple:
        """The log-likelihood of some rows, its slope and its curvature; then the prior's scale."""
        total: Any = None
        for start in range(first, max(last, first + 1), room):
            rows = _rows(rewards, slice(start, min(start + room, last)), room)
            arguments = (replace(evidence, rewards=rows, model=shared), sites, theta)
            *part, scale = to_numpy(compiled(_parabola, None, *arguments)(*arguments))
            total = part if total is None else jax.tree.map(np.add, total, part)
        return *total, scale

    # A large batch moves the posterior. Damped Newton steps follow it, with the rest as a Gaussian.
    *_, gram, scale = parabola(0, known, centre)
    whitener = jax.tree.map(lambda x: x / scale, model.prior_whitener)
    before = added(added(whitener.T @ whitener, gram), rewards.past.products)
    theta, best, step = centre, -np.inf, np.zeros_like(centre)
    for _ in range(100):
        value, slope, gram, _ = parabola(known, used, theta + step)
        gap = theta + step - centre
        if not (value := value - 0.5 * gap @ before @ gap) > best:
            step = step / 2
            continue
        theta, best, slope = theta + step, value, slope - before @ gap
        step = least_squares(added(before, gram), slope)
        if step @ slope < 0.01:
            break

    _, slope, gram, _ = parabola(0, cut, theta)
    past = GaussianRewards(
        origin=theta,
        products=added(rewards.past.products, gram),
        moment=rewards.past.moment - rewards.past.products @ (theta - rewards.past.origin) + slope,
        sum_squares=np.zeros(()),
        count=rewards.past.count + rewards.trials[:cut].sum(),
    )
    return replace(_rows(rewards, slice(cut, used), room), past=past)


def _parabola(_: None, evidence: Evidence, sites: Any, theta: Any) -> tuple:
    rewards, parameters = evidence.rewards, evidence.parameters(sites)
    if rewards.is_separable:
        slope, bends = rewards.expand_armwise(theta, parameters)
        gram: Any = Diagonal(bends)
    else:
        slope, gram = rewards.expand(theta, parameters)
    return rewards.log_likelihood(theta, parameters), slope, gram, parameters.prior_scale


def _rows(rewards: RewardRows, at: slice, room: int) -> RewardRows:
    return jax.tree.map(lambda x: widened(x[at], room), replace(rewards, past=None))


def _dim(rewards: RewardRows) -> int:
    return rewards.design.dim if rewards.is_separable else rewards.design.shape[1]
