"""What an expert had seen of each option when they chose: their earlier pulls, and the rewards.

After n pulls of an arm, each of its rewards has the weight 1 / (κ + n). Where options have
features, that holds for each feature's coefficient, so a reward also tells of the options like it.

In a long log, the decisions of one *stretch* share their experience. Stretches grow geometrically,
so such a log still reduces to a few counts.
"""

import math
from types import ModuleType
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from ppl_its.problem.table import AnyArray, Decisions, Exposure
from ppl_its.runtime.diagonal import Diagonal

PRIOR_PULLS = 2.0  # κ
# A belief's decisions are merged into sets. It may have so many of those, or so many sets times
# options, whichever is less. A log of few beliefs may have the second pair of numbers in all.
_EACH, _IN_ALL = (16, 256), (32, 2048)
# From fine to coarse: a stretch's length over that of all before it, and the least length.
_SPACINGS = ((0, 1), (1 / 8, 1), (1 / 4, 1), (1 / 2, 1), (1, 1), (3, 1), (3, 4), (7, 8))


class _Stretches(NamedTuple):
    """S of them, each belief's together and in their order."""

    of_row: Int[np.ndarray, " N"]
    first: Int[np.ndarray, " S"]  # the first stretch of the same belief

    @classmethod
    def of(
        cls, belief: np.ndarray, position: np.ndarray, growth: float, least: int
    ) -> "_Stretches":
        """`position` counts each decision's forerunners in its belief."""
        lengths = np.bincount(belief)
        starts, longest = [0], int(lengths.max())
        while starts[-1] < longest:
            starts.append(starts[-1] + max(least, int(growth * starts[-1])))
        counts = np.searchsorted(starts, lengths)
        first = counts.cumsum() - counts
        number = np.searchsorted(starts, position, side="right") - 1
        return cls(first[belief] + number, np.repeat(first, counts))

    @property
    def sizes(self) -> Int[np.ndarray, " S"]:
        return np.bincount(self.of_row)

    def before(self, sums: Float[AnyArray, "S n"]) -> Float[AnyArray, "S n"]:
        """The total over the same belief's earlier stretches."""
        # Shifted, not less its own row, so that what has never been added to stays exactly 0.
        earlier = sums.cumsum(0)[np.arange(len(sums)) - 1] * (np.arange(len(sums)) > 0)[:, None]
        return earlier - earlier[self.first]

    def others(self, sums: Float[AnyArray, "S n"]) -> Float[AnyArray, "S n"]:
        """The total over the same belief's other stretches, earlier or later."""
        last = np.searchsorted(self.first, self.first, side="right") - 1
        before = self.before(sums)
        return (before + sums)[last] - sums

    def by_midway(self, sums: Float[AnyArray, "S n"]) -> Float[AnyArray, "S n"]:
        """With the part of its own that an average decision in it has behind it."""
        return self.before(sums) + (0.5 - 0.5 / self.sizes[:, None]) * sums


class _Sets(NamedTuple):
    """The decisions that share a row of `Exposure`."""

    stretches: _Stretches
    of_row: Int[np.ndarray, " N"]
    knows_last: Bool[np.ndarray, " N"]  # whether all in its set followed the same choice


def with_experience(
    decisions: Decisions,
    rewards: Float[AnyArray, " N"],
    sds: Float[AnyArray, " f"] | None,
    xp: ModuleType = np,
    *,
    merges: bool = False,
    hindsight: bool = False,
) -> Decisions:
    """From each decision's reward, or NaN. `sds` are the prior's, of the features' coefficients.

    The decisions that one row stands for are made at once. If it `merges` decisions, its shapes
    depend on the choices. Otherwise JAX may be tracing, with its NumPy as `xp`.
    """
    if not decisions.num_rows:
        return decisions
    assert decisions.choice is not None
    belief = pd.Series(np.asarray(decisions.belief))
    position = belief.groupby(belief).cumcount().to_numpy()
    previous = belief.index.to_series().groupby(belief).shift(fill_value=0).to_numpy()
    if merges and not decisions.options_change:
        sets = _merged(decisions, np.asarray(rewards), position, previous)
    else:
        stretches = _Stretches.of(belief.to_numpy(), position, 0, 1)
        sets = _Sets(stretches, stretches.of_row, position > 0)

    is_logged = ~xp.isnan(rewards)
    amounts = _Amounts(xp.ones(len(rewards)), 1.0 * is_logged, xp.where(is_logged, rewards, 0.0))
    weighted = _Amounts(*(decisions.weights * x for x in amounts))
    seen = _seen(decisions, sets.stretches, weighted, sds, xp, hindsight)
    share = sets.knows_last / np.bincount(sets.of_row)[sets.of_row]
    last_arm = decisions.choice[previous]
    last = _Amounts(
        *(_sums(share * x[previous], sets.of_row, last_arm, decisions.width, xp) for x in amounts)
    )

    stretch: np.ndarray | None = sets.of_row
    if decisions.options_change:  # What they have seen then has a row for each decision already.
        last = _Amounts(*(x[sets.of_row] for x in last))
        stretch = None
    else:
        of_set = sets.stretches.of_row[np.unique(sets.of_row, return_index=True)[1]]
        seen = _Seen._make(None if x is None else x[of_set] for x in seen)
    experience = Exposure(
        novelty=seen.novelty,
        logged=seen.logged,
        unlogged=None if xp is np and is_logged.all() else seen.unlogged,
        paid=seen.paid,
        last=last.pulls,
        last_logged=last.logged,
        last_paid=last.paid,
        hindsight_logged=seen.hindsight_logged,
        hindsight_paid=seen.hindsight_paid,
    )
    return decisions._replace(experience=experience, stretch=stretch)


def _merged(
    decisions: Decisions, rewards: np.ndarray, position: np.ndarray, previous: np.ndarray
) -> _Sets:
    """The shortest stretches that are affordable, each split by what had just happened.

    Where even the longest are not, no decision knows the choice before it.
    """
    belief = np.asarray(decisions.belief)
    each, in_all = (min(sets, cells / decisions.width) for sets, cells in (_EACH, _IN_ALL))
    most = max(each * len(np.unique(belief)), in_all)
    usual = pd.Series(rewards).groupby(belief).transform("mean").to_numpy()
    outcome = np.where(np.isnan(rewards), 2, rewards > usual)  # poor, good or not logged
    happened = (position > 0) * (1 + 3 * np.asarray(decisions.choice) + outcome)[previous]
    spacings = _SPACINGS if decisions.num_rows <= most else _SPACINGS[1:]
    each_spacing = [_Stretches.of(belief, position, *spacing) for spacing in spacings]
    affordable = [x for x in each_spacing if len(x.first) <= most] or each_spacing[-1:]
    for stretches in affordable:
        keys = stretches.of_row * (3 * decisions.width + 1) + happened
        of_row, distinct = pd.factorize(keys, sort=True)
        if len(distinct) <= most:
            return _Sets(stretches, of_row, position > 0)
    return _Sets(affordable[0], affordable[0].of_row, np.zeros(len(belief), bool))


class _Amounts(NamedTuple):
    """What is summed over decisions."""

    pulls: AnyArray
    logged: AnyArray  # those whose reward the log has
    paid: AnyArray  # those rewards


class _Seen(NamedTuple):
    """See `Exposure`."""

    novelty: AnyArray
    logged: AnyArray
    unlogged: AnyArray
    paid: AnyArray
    hindsight_logged: AnyArray | None = None
    hindsight_paid: AnyArray | None = None


def _sums(
    values: Float[AnyArray, " N"],
    row: np.ndarray,
    column: AnyArray | int,
    width: int,
    xp: ModuleType,
) -> Float[AnyArray, "rows width"]:
    size = (row.max() + 1) * width
    if xp is np:
        return np.bincount(row * width + column, values, size).reshape(-1, width)
    return xp.zeros(size).at[row * width + column].add(values).reshape(-1, width)


def _seen(
    decisions: Decisions,
    stretches: _Stretches,
    amounts: _Amounts,
    sds: AnyArray | None,
    xp: ModuleType,
    hindsight: bool,
) -> _Seen:
    """Each coefficient is learned by itself, as if the other features were noise."""
    options, choice = decisions.options, decisions.choice
    assert choice is not None
    units = 1.0 if isinstance(options, Diagonal) else _units(options, sds, xp)

    def summed(amount: AnyArray, power: int) -> Float[AnyArray, "S f"]:
        """An amount times that power of the chosen option's features."""
        if decisions.options_change:
            chosen = options[np.arange(decisions.num_rows), choice] * units
            return (amount[:, None] * chosen**power)[np.argsort(stretches.of_row)]
        by_arm = _sums(amount, stretches.of_row, choice, decisions.width, xp)
        return by_arm if isinstance(options, Diagonal) else by_arm @ (options * units) ** power

    def of_options(entries: Float[AnyArray, "S f"], power: int) -> Float[AnyArray, "rows K"]:
        if isinstance(options, Diagonal):
            return entries
        entries = entries * units**power
        if not decisions.options_change:
            return entries @ (options**power).T
        factors = [options] * power + [entries[stretches.of_row]]
        return xp.einsum("nkf," * power + "nf->nk", *factors)

    pulls = stretches.before(summed(amounts.pulls, 2))
    logged_in_each = summed(amounts.logged, 2)
    tried, paid = summed(amounts.logged, 1), summed(amounts.paid, 1)
    logged = stretches.before(logged_in_each)
    weight = 1 / (PRIOR_PULLS + pulls)
    # A stretch's own rewards improve the averages. Its own choices must not add to their weight.
    of_reward = weight * logged / stretches.by_midway(logged_in_each).clip(1e-300)
    length = of_options(xp.ones_like(weight), 2).clip(1e-300)
    seen = _Seen(
        novelty=of_options(weight * PRIOR_PULLS, 2) / length,
        logged=of_options(of_reward * stretches.by_midway(tried), 1),
        unlogged=of_options(weight * (pulls - logged), 2) / length,
        paid=of_options(of_reward * stretches.by_midway(paid), 1),
    )
    if not hindsight:
        return seen
    of_other = 1 / stretches.others(logged_in_each).clip(1.0)
    return seen._replace(
        hindsight_logged=of_options(of_other * stretches.others(tried), 1),
        hindsight_paid=of_options(of_other * stretches.others(paid), 1),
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
