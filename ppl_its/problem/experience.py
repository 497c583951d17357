"""What an expert had seen of each option when they chose: their earlier pulls, and the rewards.

After n pulls of an arm, each of its rewards has the weight 1 / (κ + n). Where options have
features, that holds for each feature's coefficient, so a reward also tells of the options like it.

A belief's first decisions each have their own experience. Later ones share that at the start of
their *stretch*. Stretches grow geometrically, so a long log still reduces to a few counts.
"""

import math
from types import ModuleType
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from ppl_its.problem.table import AnyArray, Decisions, Experience
from ppl_its.runtime.diagonal import Diagonal

PRIOR_PULLS = 2.0  # κ
# The stretches are as short as this many pairs of a stretch and an option allow.
_MOST_CELLS = 25_000
# At a detail of n, a stretch is 1 / n as long as all before it, or else a single decision.
_DETAILS = (32, 16, 8, 4, 2, 1)


class _Stretches(NamedTuple):
    """S of them, each belief's together and in their order."""

    of_row: Int[np.ndarray, " N"]
    first: Int[np.ndarray, " S"]  # the first stretch of the same belief

    @classmethod
    def of(cls, belief: Int[np.ndarray, " N"], width: int) -> "_Stretches":
        order = np.argsort(belief, kind="stable")
        lengths = np.bincount(belief)
        position = np.empty(len(belief), np.int64)
        position[order] = np.arange(len(belief)) - np.repeat(lengths.cumsum() - lengths, lengths)
        for detail in _DETAILS:
            starts = _starts(detail, int(lengths.max()))
            counts = starts.searchsorted(lengths)
            if counts.sum() * width <= _MOST_CELLS:
                break
        first = counts.cumsum() - counts
        number = starts.searchsorted(position, side="right") - 1
        return cls(first[belief] + number, np.repeat(first, counts))

    def by_column(
        self, values: Float[AnyArray, " N"], column: AnyArray | int, width: int, xp: ModuleType
    ) -> Float[AnyArray, "S width"]:
        """The sum of the `values` in each stretch, by the `column` of their row."""
        size = len(self.first) * width
        cell = self.of_row * width + column
        if xp is np:
            return np.bincount(cell, values, size).reshape(-1, width)
        return xp.zeros(size).at[cell].add(values).reshape(-1, width)

    def before(self, sums: Float[AnyArray, "S n"]) -> Float[AnyArray, "S n"]:
        """The total over the same belief's earlier stretches."""
        earlier = sums.cumsum(0) - sums
        return earlier - earlier[self.first]

    def previous(self, sums: Float[AnyArray, "S n"]) -> Float[AnyArray, "S n"]:
        """Those of the same belief's last stretch, or 0."""
        own = np.arange(len(self.first))
        return sums[own - 1] * (own > self.first)[:, None]


def _starts(detail: int, length: int) -> Int[np.ndarray, " n"]:
    starts = [0]
    while starts[-1] < length:
        starts.append(starts[-1] + max(1, starts[-1] // detail))
    return np.array(starts)


def most_stretches(length: int) -> int:
    """That so many decisions of one belief can have."""
    return int(_starts(max(_DETAILS), length).searchsorted(length))


def with_experience(
    decisions: Decisions,
    rewards: Float[AnyArray, " N"],
    sds: Float[AnyArray, " f"] | None,
    xp: ModuleType = np,
) -> Decisions:
    """From each decision's reward, or NaN. `sds` are the prior's, of the features' coefficients.

    The decisions that one row stands for are made at once. With JAX as `xp`, it may be tracing.
    """
    if not decisions.num_rows:
        return decisions
    assert decisions.choice is not None
    stretches = _Stretches.of(np.asarray(decisions.belief), decisions.width)
    is_logged = ~xp.isnan(rewards)
    pulls = xp.asarray(decisions.weights)
    # Each of these is summed over the rows.
    amounts = {
        "pulls": pulls,
        "logged": pulls * is_logged,
        "paid": pulls * xp.where(is_logged, rewards, 0.0),
    }
    by_arm = {
        name: stretches.by_column(x, decisions.choice, decisions.width, xp)
        for name, x in amounts.items()
    }
    size = by_arm["pulls"].sum(1, keepdims=True).clip(1e-300)
    last = {name: stretches.previous(x / size) for name, x in by_arm.items()}
    if decisions.options_change:
        last = {name: x[stretches.of_row] for name, x in last.items()}

    if isinstance(decisions.options, Diagonal):
        seen = _of_arms({name: stretches.before(x) for name, x in by_arm.items()})
    else:
        seen = _of_features(decisions, stretches, amounts, by_arm, sds, xp)
    lacks_none = xp is np and is_logged.all()
    experience = Experience(
        novelty=seen.novelty,
        paid=seen.paid,
        logged=seen.logged,
        unlogged=None if lacks_none else seen.unlogged,
        last=last["pulls"],
        last_paid=last["paid"],
        last_logged=last["logged"],
    )
    stretch = None if decisions.options_change else stretches.of_row
    return decisions._replace(experience=experience, stretch=stretch)


class _Seen(NamedTuple):
    """See `Experience`."""

    novelty: AnyArray
    paid: AnyArray
    logged: AnyArray
    unlogged: AnyArray


def _of_arms(earlier: dict[str, AnyArray]) -> _Seen:
    weight = 1 / (PRIOR_PULLS + earlier["pulls"])
    return _Seen(
        novelty=weight * PRIOR_PULLS,
        paid=weight * earlier["paid"],
        logged=weight * earlier["logged"],
        unlogged=weight * (earlier["pulls"] - earlier["logged"]),
    )


def _of_features(
    decisions: Decisions,
    stretches: _Stretches,
    amounts: dict[str, AnyArray],
    by_arm: dict[str, AnyArray],
    sds: AnyArray | None,
    xp: ModuleType,
) -> _Seen:
    """Each coefficient is learned by itself, as if the other features were noise."""
    options = xp.asarray(decisions.options)
    units = _units(options, sds, xp)

    def earlier(name: str, power: int) -> Float[AnyArray, "S f"]:
        """The sum of an amount times that power of the chosen option's features."""
        if not decisions.options_change:
            return stretches.before(by_arm[name] @ (options * units) ** power)
        chosen = options[np.arange(decisions.num_rows), decisions.choice] * units
        terms = (amounts[name] * column**power for column in chosen.T)
        return stretches.before(xp.hstack([stretches.by_column(x, 0, 1, xp) for x in terms]))

    def of_options(entries: Float[AnyArray, "S f"], power: int) -> Float[AnyArray, "rows K"]:
        entries = entries * units**power
        if not decisions.options_change:
            return entries @ (options**power).T
        factors = [options] * power + [entries[stretches.of_row]]
        return xp.einsum("nkf," * power + "nf->nk", *factors)

    squares = earlier("pulls", 2)
    weight = 1 / (PRIOR_PULLS + squares)
    length = of_options(xp.ones_like(weight), 2).clip(1e-300)
    return _Seen(
        novelty=of_options(weight * PRIOR_PULLS, 2) / length,
        paid=of_options(weight * earlier("paid", 1), 1),
        logged=of_options(weight * earlier("logged", 1), 1),
        unlogged=of_options(weight * (squares - earlier("logged", 2)), 2) / length,
    )


def _units(options: AnyArray, sds: AnyArray | None, xp: ModuleType) -> Float[AnyArray, " f"]:
    """Factors on the features, under which the options' values spread by 1 a priori."""
    if options.ndim == 3:  # Some of the decisions are enough.
        options = options[:: math.ceil(len(options) / 1000)]
    variances = options.var(-2).reshape(-1, options.shape[-1]).mean(0)
    if sds is None:
        sds = 1 / xp.sqrt(xp.where(variances > 0, variances, 1.0))
    total = (variances * sds**2).sum()
    return sds / xp.sqrt(xp.where(total > 0, total, 1.0))
