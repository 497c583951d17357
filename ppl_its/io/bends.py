"""The terms that let a log's values bend: curves, pairs of columns, and each arm's remainder.

They follow from the features that `coding.py` gives, and their entries of θ come after those. Each
block of them has a scale of its own, which stays small where the values are straight.
"""

from dataclasses import dataclass, replace
from itertools import combinations
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from ppl_its.io.coding import SHARED_VARIANCE, Coding, Number
from ppl_its.io.curves import MOST_TERMS, Curve
from ppl_its.io.layouts import LoggedChoices
from ppl_its.io.offers import Options
from ppl_its.problem import limits
from ppl_its.problem.sparse_features import SparseFeatures
from ppl_its.runtime.text import counted, listed

REMAINDER = "remainder"
_ROUNDING = 1e-12  # of the bends' columns, which have no units
_SAMPLE = 5000  # options, by which a curve is laid out
# With more arms than the first, those with under two rewards share so many remainders.
_FEW_ARMS, _SHARED_REMAINDERS = 128, 64
# A fit's time grows with θ, so the bends take about this many entries, or as many as the lines do.
_OF_FIXED_ARMS, _WITH_A_CONTEXT = 256, 96
# Below these sizes the bends cost little, however much they add.
_FEATURE_VALUES, _EXPERTS_MATRICES, _BELIEFS_ENTRIES = 20_000_000, 1_000_000, 10_000


class Block(NamedTuple):
    name: str
    size: int  # of its columns
    is_by_arm: bool  # whether each arm has coefficients of its own for them


@dataclass(frozen=True)
class Bends:
    """A column is known by its place among the coding's features and context."""

    curves: tuple[Curve, ...] = ()
    pairs: tuple[tuple[int, int], ...] = ()
    remainders: tuple[int, ...] = ()  # which one each arm has; empty if none has any

    def __bool__(self) -> bool:
        return bool(self.curves or self.pairs or self.remainders)

    @property
    def shares_remainders(self) -> bool:
        return len(set(self.remainders)) < len(self.remainders)

    def blocks(self, coding: Coding) -> list[Block]:
        """The curves' and the pairs'."""
        terms = coding.terms
        found = []
        for curve in self.curves:
            name = f"curve({terms[curve.column].name})"
            found.append(Block(name, len(curve.terms), curve.column >= len(coding.features)))
        for first, second in self.pairs:
            size = terms[first].contrasts.shape[1] * terms[second].contrasts.shape[1]
            name = f"{terms[first].name} × {terms[second].name}"
            found.append(Block(name, size, first >= len(coding.features)))
        return found

    def entries(self, coding: Coding) -> list[tuple[str, str]]:
        """The name and the block of each of their entries of θ."""
        found = []
        for name, size, is_by_arm in self.blocks(coding):
            labels = [name] if size == 1 else [f"{name} #{number + 1}" for number in range(size)]
            if is_by_arm:
                labels = [f"{label}[{arm}]" for label in labels for arm in coding.arms]
            found += [(label, name) for label in labels]
        # A remainder that several arms share is named after the first.
        firsts = np.unique(self.remainders, return_index=True)[1]
        return found + [(f"{REMAINDER}[{coding.arms[arm]}]", REMAINDER) for arm in firsts]

    def dim(self, coding: Coding) -> int:
        sizes = (x.size * (len(coding.arms) if x.is_by_arm else 1) for x in self.blocks(coding))
        return sum(sizes) + len(set(self.remainders))

    def covariances(self, coding: Coding) -> list[Float[np.ndarray, "size size"]]:
        """At a scale of 1, a curve or a pair adds as much to the values as a column's line does."""
        of_arms = np.eye(len(coding.arms) if coding.context else 0) + SHARED_VARIANCE
        found = [
            np.kron(np.eye(size), of_arms if is_by_arm else 1.0) / coding.num_parts
            for _, size, is_by_arm in self.blocks(coding)
        ]
        return [*found, np.eye(len(set(self.remainders)))]

    def with_arm(self) -> "Bends":
        if not self.remainders:
            return self
        return replace(self, remainders=(*self.remainders, max(self.remainders) + 1))

    def sparse(self, coding: Coding, lines: SparseFeatures) -> SparseFeatures:
        """The features of the `lines`, followed by those of the bends."""
        bends = self._columns(coding, lines.values, np.arange(len(coding.arms)))
        values = np.concatenate([lines.values, bends], -1)
        columns = np.hstack([lines.columns, coding.dim + self._places(coding)])
        return SparseFeatures(values, columns, coding.dim + self.dim(coding))

    def dense(
        self, coding: Coding, lines: Float[np.ndarray, "... d"], arms: Int[np.ndarray, "..."]
    ) -> Float[np.ndarray, "... more"]:
        """The same for features that are written out, where each row is of one of the `arms`."""
        lead = (1,) * (lines.ndim - 1 - arms.ndim)
        own = np.take_along_axis(lines, coding.entries[arms].reshape(*lead, *arms.shape, -1), -1)
        features = np.zeros((*lines.shape[:-1], coding.dim + self.dim(coding)))
        features[..., : coding.dim] = lines
        places = coding.dim + self._places(coding)[arms].reshape(*lead, *arms.shape, -1)
        np.put_along_axis(features, places, self._columns(coding, own, arms), -1)
        return features

    def _columns(
        self, coding: Coding, own: Float[np.ndarray, "... m"], arms: Int[np.ndarray, "..."]
    ) -> Float[np.ndarray, "... n"]:
        """From the features that each option's own arm uses, those that it uses of the bends."""
        slots = coding.slots

        def contrasts(column: int) -> np.ndarray:
            return own[..., slots[column]] @ coding.terms[column].contrasts

        parts = [curve.encode(own[..., slots[curve.column].start]) for curve in self.curves]
        for first, second in self.pairs:
            products = contrasts(first)[..., :, None] * contrasts(second)[..., None, :]
            parts.append(products.reshape(*own.shape[:-1], np.prod(products.shape[-2:])))
        # A column that held only rounding error in the first rewards would be scaled up as if real.
        parts = [np.where(np.abs(part) > _ROUNDING, part, 0.0) for part in parts]
        has_features = coding.is_described[arms, None]
        blocks = zip(parts, self.blocks(coding), strict=True)
        parts = [part if block.is_by_arm else part * has_features for part, block in blocks]
        return np.concatenate([*parts, np.ones((*own.shape[:-1], len(self.remainders[:1])))], -1)

    def _places(self, coding: Coding) -> Int[np.ndarray, "K n"]:
        """Where each arm's `_columns` lie among the bends' entries."""
        count = len(coding.arms)
        parts, start = [], 0
        for _, size, is_by_arm in self.blocks(coding):
            if is_by_arm:
                parts.append(start + np.arange(size * count).reshape(size, count).T)
            else:
                parts.append(start + np.tile(np.arange(size), (count, 1)))
            start = parts[-1].max() + 1
        remainders = np.array(self.remainders, int).reshape(count, len(self.remainders[:1]))
        return np.hstack([*parts, start + remainders])


def bends_of(coding: Coding, data: LoggedChoices, words: list[str]) -> Bends:
    """As many as the log has room for. The pairs go first, and then the curves' finer terms."""
    if not coding.terms or _lines_reach_every_arm(coding):
        return Bends()
    most = _most_entries(coding, data)
    wanted = _curves(coding, data.options)
    pairs = list(combinations(range(len(coding.terms)), 2))
    in_full = Bends(wanted, tuple(pairs))
    remainders = _remainders(coding, data, most, in_full.dim(coding))
    # The arms that the rewards tell apart keep theirs.
    own = max(0, len(set(remainders)) - _FEW_ARMS)
    usual = _WITH_A_CONTEXT if coding.is_contextual else _OF_FIXED_ARMS
    room = min(most, max(usual, coding.dim) + own)

    candidates = (
        Bends(tuple(curve.smoother(terms) for curve in wanted), (), remainders)
        for terms in range(MOST_TERMS, 0, -1)
    )
    bends = next((x for x in candidates if x.dim(coding) <= room), Bends((), (), remainders))

    sizes = np.array([Bends(pairs=(pair,)).dim(coding) for pair in pairs], int)
    order = np.argsort(sizes, kind="stable")
    fit = order[np.cumsum(sizes[order]) <= room - bends.dim(coding)]
    if bends.curves == wanted:
        bends = replace(bends, pairs=tuple(pairs[at] for at in sorted(fit)))
    words += _described(coding, bends, in_full)
    return bends


def _lines_reach_every_arm(coding: Coding) -> bool:
    actions = coding.actions()
    if actions is None or len(actions) > coding.dim + 1:
        return False
    features = actions[:, coding.levels :]
    features = features / np.abs(features).max(0).clip(1e-300)
    return bool(np.linalg.matrix_rank(features - features.mean(0)) == len(actions) - 1)


def _most_entries(coding: Coding, data: LoggedChoices) -> int:
    """That can be added within the limits, and without a large log's costing far more."""
    dim, decisions = coding.dim, len(data.chosen)
    options = len(coding.arms) * (decisions if coding.is_contextual or coding.periods else 1)
    experts = len(data.experts)
    bounds = [
        limits.MAX_DIM,
        limits.MAX_CELLS / options,
        np.sqrt(limits.MAX_CELLS / 4 / experts),
        max(2.5 * dim, _FEATURE_VALUES / options),
        max(2 * dim, np.sqrt(_EXPERTS_MATRICES / experts)),
    ]
    if data.tasks is not None:
        beliefs = min(decisions, len(set(data.tasks)) * experts)
        bounds += [_BELIEFS_ENTRIES / beliefs, limits.MAX_CELLS / 4 / decisions]
    return max(0, int(min(bounds)) - dim)


def _remainders(coding: Coding, data: LoggedChoices, most: int, wanted: int) -> tuple[int, ...]:
    """Arms with constants need none. Where features change, only the user takes those away.

    Of the `most` entries, all the curves and pairs together would take those that are `wanted`.
    """
    count = len(coding.arms)
    if coding.constants or coding.is_contextual or most < 2:
        return ()
    if count <= min(_FEW_ARMS, most // 2):
        return tuple(range(count))
    shared = min(_SHARED_REMAINDERS, most // 2)
    reserved = _SHARED_REMAINDERS
    if wanted < most:  # Among many arms a pair tells of all, and a remainder of one at best.
        shared = min(shared, most - wanted)
        reserved = max(reserved, wanted)
    rewards = np.bincount(data.chosen, data.counts * ~np.isnan(data.rewards), count)
    own = min(int((rewards > 1).sum()), max(0, most - shared - reserved))
    # In a table's own order, the arms that share one could all have the same level of a factor.
    shuffled = np.random.default_rng(0).permutation(count)
    ranked = shuffled[np.argsort(-rewards[shuffled], kind="stable")]
    remainders = np.empty(count, int)
    remainders[ranked] = np.r_[np.arange(own), own + np.arange(count - own) % shared]
    return tuple(remainders.tolist())


def _curves(coding: Coding, options: Options) -> tuple[Curve, ...]:
    found = []
    for column, term in enumerate(coding.terms):
        if isinstance(term, Number):
            values = coding.centred(column, options)
            if len(values) > _SAMPLE:  # Its quantiles stand for it.
                values = np.quantile(values, np.linspace(0, 1, _SAMPLE), method="nearest")
            found.append(Curve.of(column, values))
    return tuple(filter(None, found))


def _described(coding: Coding, bends: Bends, wanted: Bends) -> list[str]:
    kinds = []
    if bends.curves:
        kinds.append(
            f"a smooth curve in {listed([coding.terms[x.column].name for x in bends.curves])}"
        )
    if bends.pairs:
        kinds.append(f"{counted(len(bends.pairs), 'pair')} of columns")
    if bends.remainders:
        kinds.append("a remainder for each arm")
    sentences = []
    if kinds:
        sentences.append(
            f"The values may bend, by {' and by '.join(kinds)}. Each has a scale that is inferred, "
            "and stays small where the data are straight (`curves`)."
        )
    kept = {block.name for block in bends.blocks(coding)}
    if dropped := [block.name for block in wanted.blocks(coding) if block.name not in kept]:
        sentences.append(
            f"To limit the number of coefficients, these pairs or curves are left out: "
            f"{listed(dropped)}. Read fewer columns to make room for them."
        )
    if bends.shares_remainders:
        sentences.append("The arms are many, so those with the fewest rewards share remainders.")
    return sentences
