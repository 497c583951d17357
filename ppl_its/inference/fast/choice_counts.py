"""The choices as counts for each distinct choice set, and the softmax's derivatives on them."""

from dataclasses import field, replace
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from ppl_its.errors import SamplerError
from ppl_its.model.spec import ModelSpec
from ppl_its.problem import Decisions, limits
from ppl_its.problem.table import Exposure
from ppl_its.runtime.arrays import AnyArray, namespace, size_class, sum_by, widened
from ppl_its.runtime.diagonal import Diagonal
from ppl_its.runtime.linalg import LIGHT, apply, apply_transposed, product, transpose
from ppl_its.runtime.metering import counted
from ppl_its.runtime.pytrees import pytree, static

T = TypeVar("T")


class Factors(NamedTuple):
    """Changing features as `basis @ mixing`, where a few columns of a log fill many entries of θ.

    With a context, each option's features are the same few numbers in its own arm's entries.
    """

    basis: Float[AnyArray, "B S C"]  # the distinct columns
    mixing: Float[AnyArray, "C K d"]  # 1 where a column goes

    def apply(self, weights: Array) -> Array:
        """(..., S, K): the logits, from `weights` (..., d)."""
        columns, count, dim = self.mixing.shape
        # As one matrix it is read in place, and not transposed at every step.
        mixed = weights @ self.mixing.reshape(-1, dim).T
        return self.basis @ mixed.reshape(*weights.shape[:-1], columns, count)


@pytree
class Choices:
    """How often each of J experts chose each of K options, in each set of options offered.

    The sets lie in B blocks of S. A block belongs to one expert, and a long log takes several, so
    that one busy expert does not pad all the others. Padding has no counts. Every method takes
    `weights` of shape (J, d): each expert's β ϑ.
    """

    counts: Float[Array, "B S K"]
    available: Bool[AnyArray, "B S K"] | None  # None if everything always was
    # (B, S, K, d), or (K, d) if shared, or None for independent arms. For the softmax they are
    # centred, which leaves it as it is.
    features: Float[AnyArray, "*sets K d"] | None
    owner: Int[AnyArray, " B"] | None  # each block's expert; None if block j is expert j's
    num_experts: int = static()
    max_rows: int = static()  # The longest log, or d if less: bounds `empirical_fisher`'s rank.
    is_softmax: bool = static()  # If not, the derivatives below only guide a frame.
    factors: Factors | None = None  # `features` again, not centred, where that is much cheaper
    experience: Exposure | None = None  # each (B, S, K); None if nobody learns
    # Whether an expert has several sets only because they learn.
    has_one_offer: bool = field(default=False, metadata={"static": True})

    @property
    def features_change(self) -> bool:
        return self.features is not None and self.features.ndim == 4

    def as_softmax(self) -> "Choices":
        return replace(self, is_softmax=True)

    def of_first(self, count: int) -> "Choices":
        """Without the later options, where features change and those were never on offer."""
        counts = self.counts[..., :count]
        available = None if self.available is None else self.available[..., :count]
        factors = self.factors and self.factors._replace(mixing=self.factors.mixing[:, :count])
        features = None if self.features is None else self.features[:, :, :count]
        experience = jax.tree.map(lambda x: x[..., :count], self.experience)
        narrowed = replace(self, counts=counts, available=available, experience=experience)
        return replace(narrowed, features=features, factors=factors)

    def totals(self) -> Array:
        """(J, K): how often each expert chose each option."""
        return self.per_expert(self.counts.sum(1))

    def expected(self, weights: Array) -> Array:
        """(J, K): how often they would on average, in the same decisions."""
        return self.per_expert((self._chances(weights) * self.counts.sum(-1, keepdims=True)).sum(1))

    def covariances(self, weights: Array, cue: Float[Array, "B S K"]) -> Float[Array, "J d"]:
        """Of the options' features with a `cue`, under each decision's chances, and summed."""
        chances = self._chances(weights)
        gaps = cue - (chances * cue).sum(-1, keepdims=True)
        expected = chances * self.counts.sum(-1, keepdims=True)
        return self.per_expert(self._weighted_sum(expected * gaps).sum(1))

    def log_likelihood(self, weights: Array) -> Array:
        if not self.is_softmax:
            raise SamplerError(
                "choices.log_likelihood is the softmax's, and these experts lapse, learn or have a "
                "choice rule of their own; use the evidence's frame or log_density"
            )
        logits, odds = self._logits(counted(weights))
        return (self.counts * logits).sum() - (self.counts.sum(-1) * jnp.log(odds.sum(-1))).sum()

    def log_likelihoods(self, weights: Array) -> Array:
        """(J,): each expert's part of the softmax's `log_likelihood`."""
        logits, odds = self._logits(counted(weights))
        log_chances = logits - jnp.log(odds.sum(-1, keepdims=True))
        return self.per_expert((self.counts * log_chances).sum((1, 2)))

    def expand(self, weights: Array) -> tuple[Array, Array]:
        """The log-likelihood's gradient (J, d) and negative Hessian (J, d, d)."""
        chances = self._chances(counted(weights, gradients=weights.shape[-1]))
        expected = chances * self.counts.sum(-1, keepdims=True)
        gradient = self.per_expert(self._weighted_sum(self.counts - expected).sum(1))
        return gradient, self._scatter(expected, chances)

    def empirical_fisher(self, weights: Array) -> Array:
        """(J, d, d): a stand-in for the negative Hessian that also suits a greedy expert.

        At the foot of a steep softmax the Hessian grows with β, though the posterior is cut off
        there and not narrowed. The sum of the rows' squared scores equals the Hessian on average
        where choices pin the belief down, and does not grow where they cut it off.
        """
        chances = self._chances(weights)
        scores = self._scatter(self.counts, chances)
        # Where the choices are unlikely, the scores are large but the likelihood is flat.
        offered = self.counts.sum(-1)
        miss = 1 - (chances**2).sum(-1)
        expected = self.per_expert((offered * miss).sum(1))
        seen = self.per_expert((offered * (2 - miss) - 2 * (self.counts * chances).sum(-1)).sum(1))
        return scores * jnp.where(seen > expected, expected / seen, 1.0).clip(0, 1)[:, None, None]

    def logits(self, weights: Float[Array, "J d"]) -> Float[Array, "B S K"]:
        """β a·ϑ, for each option of each set. Sets whose features are the same share a row."""
        own = self.per_block(weights)
        if self.factors:
            return self.factors.apply(own)
        return own[:, None, :] if self.features is None else apply(self.features, own[:, None, :])

    def _logits(self, weights: Array) -> tuple[Array, Array]:
        """Less their largest, and the odds of what is on offer."""
        logits = self.logits(weights)
        masked = logits if self.available is None else jnp.where(self.available, logits, -jnp.inf)
        top = lax.stop_gradient(masked.max(-1, keepdims=True))
        return logits - top, jnp.exp(masked - top)

    def _chances(self, weights: Array) -> Array:
        odds = self._logits(weights)[1]
        return jnp.broadcast_to(odds / odds.sum(-1, keepdims=True), self.counts.shape)

    def _weighted_sum(self, shares: Array) -> Array:
        """(B, S, d): Σₖ share aₖ."""
        return shares if self.features is None else apply_transposed(self.features, shares)

    def _scatter(self, shares: Array, chances: Array) -> Array:
        """(J, d, d): Σ share (a − ā)(a − ā)ᵀ, with ā each set's mean under `chances`."""
        means = self._weighted_sum(chances)
        if self.features is not None and (self.features_change or shares.shape[1] == 1):
            gaps = self.features - means[:, :, None, :]
            shape = (len(gaps), shares.shape[1] * shares.shape[2], gaps.shape[-1])
            weighted = (gaps * shares[..., None]).reshape(shape)
            return self.per_expert(product(transpose(weighted), gaps.reshape(shape)))
        # Expanding the square spares a (B, S, K, d) array.
        totals = shares.sum(1)
        if self.features is None:
            squares = totals[:, None, :] * jnp.eye(totals.shape[-1])
        else:
            squares = product(self.features.T * totals[:, None, :], jnp.asarray(self.features))
        half = self._weighted_sum(shares) - 0.5 * shares.sum(-1, keepdims=True) * means
        cross = product(transpose(half), means)
        return self.per_expert(squares - cross - transpose(cross))

    def per_block(self, experts: T) -> T:
        """(B, ...): each block's own row of every array (J, ...) in a pytree."""
        return experts if self.owner is None else jax.tree.map(lambda x: x[self.owner], experts)

    def per_expert(self, blocks: Array) -> Array:
        """(J, ...): the sum of `blocks` (B, ...) over each expert's own."""
        if self.owner is None:
            return blocks
        return jnp.zeros((self.num_experts, *blocks.shape[1:])).at[self.owner].add(blocks)


class _Blocks(NamedTuple):
    """Where each set of options lies among the B × S places."""

    shape: tuple[int, int]
    place: Int[np.ndarray, " sets"]
    owner: Int[np.ndarray, " B"] | None

    @classmethod
    def of(cls, expert: Int[np.ndarray, " sets"], num_experts: int) -> "_Blocks":
        sizes = np.bincount(expert, minlength=num_experts)
        size = int(sizes.max(initial=1))
        if size * num_experts > 2 * sizes.sum() + 64:
            size = -(-int(sizes.sum()) // num_experts) + 1
        blocks = np.maximum(1, -(-sizes // size))
        first_place = (np.cumsum(blocks) - blocks) * size
        first_set = np.cumsum(sizes) - sizes
        place = np.arange(len(expert)) + (first_place - first_set)[expert]
        owner = None if (blocks == 1).all() else np.repeat(np.arange(num_experts), blocks)
        return cls((int(blocks.sum()), size), place, owner)

    def laid_out(self, rows: AnyArray, fill: float | bool) -> AnyArray:
        """(B, S, ...), from a row for each set."""
        count = self.shape[0] * self.shape[1]
        if len(rows) < count:
            table = np.full((count, *rows.shape[1:]), fill)
            table[self.place] = rows
            rows = table
        return rows.reshape(*self.shape, *rows.shape[1:])


def count_choices(spec: ModelSpec, decisions: Decisions) -> Choices:
    """In NumPy for a user's log, and while JAX traces for a simulated one, which has no gaps."""
    assert decisions.choice is not None
    first, set_of = decisions.sets()
    blocks = _Blocks.of(np.asarray(decisions.expert)[first], spec.num_experts)
    cells = blocks.shape[0] * blocks.shape[1] * decisions.width
    numbers = cells * (spec.dim if decisions.options_change else 1)
    limits.within(
        numbers, limits.MAX_CELLS, "numbers in the choice sets", "fit a sample of the log"
    )

    places = blocks.place[set_of] * decisions.width + decisions.choice
    counts = 1.0 * sum_by(places, decisions.weights, cells).reshape(*blocks.shape, decisions.width)
    available = None
    if decisions.offered is not None:
        available = blocks.laid_out(decisions.offered[first], True)

    # A rule of the user's may see a level that all options share, and so does a belief that fades.
    is_centred = all(cohort.choice is None for cohort in spec.experts) and not spec.has_learning
    features = None if isinstance(decisions.options, Diagonal) else decisions.options
    factors = None
    if features is not None and decisions.options_change:
        features = blocks.laid_out(features, 0.0)
        factors = _factored(features) if isinstance(features, np.ndarray) else None
    if features is not None:
        features = _on_offer(features, available, is_centred=is_centred)
    experience = decisions.experience if spec.has_learning else None
    if experience is not None:
        if decisions.stretch is not None:
            experience = experience.take(decisions.stretch[first])
        experience = jax.tree.map(lambda x: blocks.laid_out(x, 0.0), experience)
    return Choices(
        counts=counts,
        available=available,
        features=features,
        owner=blocks.owner,
        num_experts=spec.num_experts,
        max_rows=min(spec.dim, _longest_log(decisions)),
        is_softmax=is_centred and not spec.has_lapses,
        factors=factors,
        experience=experience,
        has_one_offer=experience is not None and _has_one_offer(decisions),
    )


def _has_one_offer(decisions: Decisions) -> bool:
    first, _ = decisions._replace(experience=None, stretch=None).sets()
    return len(first) == len(np.unique(decisions.belief))


def _on_offer(features: AnyArray, available: AnyArray | None, *, is_centred: bool) -> AnyArray:
    """The features as `Choices` keeps them. Changing ones are 0 for what is not on offer."""
    if features.ndim == 2 or available is None:
        return features - features.mean(-2, keepdims=True) if is_centred else features
    if is_centred:
        shares = available / available.sum(-1, keepdims=True)
        features = features - shares[..., None, :] @ features
    return namespace(features).where(available[..., None], features, 0.0)


def _longest_log(decisions: Decisions) -> int:
    weights = decisions.weight
    repeats = weights.clip(1) if isinstance(weights, np.ndarray) else None
    return int(np.bincount(np.asarray(decisions.expert), repeats).max(initial=0))


def _factored(features: np.ndarray) -> Factors | None:
    """Of features (B, S, K, d), if they are many and have few distinct columns."""
    if features.size <= LIGHT:
        return None
    table = features.reshape(-1, features[0, 0].size)
    marks = (np.random.default_rng(0).random((len(table), 1)) * table).sum(0)
    _, first, column = np.unique(marks, return_index=True, return_inverse=True)
    count = size_class(len(first))
    if 8 * count > table.shape[1] or not np.array_equal(table[:, first[column]], table):
        return None
    basis = widened(table[:, first], None, count).reshape(*features.shape[:2], count)
    mixing = 1.0 * (np.arange(count)[:, None] == column)
    return Factors(basis, mixing.reshape(count, *features.shape[2:]))
