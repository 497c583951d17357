"""How the columns of a log become the entries of θ, the same way for every decision."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ppl_its.io.offers import Options
from ppl_its.io.schema import Schema
from ppl_its.io.terms import Term, term_of
from ppl_its.problem import limits
from ppl_its.problem.logs import written_out
from ppl_its.problem.sparse_features import SparseFeatures
from ppl_its.runtime.text import quoted

# The variance of the level that all arms share, in units of the prior's scale squared.
LEVEL_VARIANCE = 25.0
# The variance of what a context does to all arms alike, over that of what it does to one alone.
# Wider is not safer: the rewards measure these effects well, so they would pull the prior's scale
# down, and with it the differences between the arms.
SHARED_VARIANCE = 1.0


@dataclass(frozen=True, eq=False)
class Coding:
    """θ is the arms' constants or one intercept, the features, then each context column by arm."""

    arms: tuple[str, ...]
    constants: bool
    intercept: bool
    fixed: dict[str, np.ndarray]  # (K,) each: the features in the table of arms
    features: tuple[Term, ...]  # fixed or not
    context: tuple[Term, ...]
    none: str | None  # the arm that has no features, and so always has a constant

    @classmethod
    def of(
        cls,
        schema: Schema,
        fixed: dict[str, np.ndarray],
        options: Options,
        counts: np.ndarray,
        constants: bool | None,
        rewarded: bool,
        notes: list[str],
    ) -> "Coding":
        arms, size = schema.arms or (), options.decisions
        if (counts > 1).any():  # Each row weighs in the columns' centres as its decisions do.
            width = len(arms) * len(options.features) + 1
            at = written_out(counts, min(limits.MAX_WRITTEN_OUT, limits.MAX_CELLS // (10 * width)))
            options = options.take(np.append(at, np.setdiff1d(np.arange(size), at)))
        described = np.array([arm != schema.none for arm in arms])
        offered = _described(options, described)
        columns = {name: values[described] for name, values in fixed.items()}
        columns |= {name: values[offered] for name, values in options.features.items()}
        features, context = (
            tuple(filter(None, (term_of(name, x, schema.case, notes) for name, x in part.items())))
            for part in (columns, options.context)
        )
        changing = [term.name for term in features if term.name not in fixed]
        for name in changing:
            values = options.features[name]
            first = np.take_along_axis(values, offered.argmax(1)[:, None], axis=1)
            if (values == first)[offered].all():
                notes.append(
                    f"{quoted(name)} is the same for all options of a decision, so it cannot "
                    "explain a choice; `context` would give it a coefficient for each arm."
                )
        if constants is None or not (features or context):
            constants = bool(context or changing) or not features
        intercept = rewarded and not constants
        coding = cls(arms, constants, intercept, fixed, features, context, schema.none)
        coding.check_size(size)
        return coding

    def check_size(self, decisions: int) -> None:
        if self.is_independent:
            limits.within(self.dim, limits.MAX_ARMS, "arms", "leave out arms that cannot win")
            return
        advice = "describe the arms by `features`, with `constants=False` and few `context` columns"
        limits.within(self.dim, limits.MAX_DIM, "arms' constants and coefficients", advice)
        count = (decisions if self.is_contextual else 1) * len(self.arms) * self.dim
        what = "feature values (decisions × arms × coefficients)"
        limits.within(count, limits.MAX_CELLS, what, "take a sample of the rows, or fewer features")

    @property
    def is_independent(self) -> bool:
        return not (self.features or self.context)

    @property
    def is_contextual(self) -> bool:
        return bool(self.context) or any(term.name not in self.fixed for term in self.features)

    @property
    def levels(self) -> int:
        """How many entries of θ, at its start, carry the rewards' level."""
        return len(self.arms) if self.constants else int(self.intercept)

    @cached_property
    def dim(self) -> int:
        shared, own = (sum(len(x.labels()) for x in part) for part in (self.features, self.context))
        return self.levels + self._lone_constant + shared + own * len(self.arms)

    @property
    def _lone_constant(self) -> bool:
        return self.none is not None and not self.constants

    def names(self) -> list[str]:
        names = [f"constant[{arm}]" for arm in self.arms] * self.constants
        names += ["(intercept)"] * self.intercept + [f"constant[{self.none}]"] * self._lone_constant
        names += [label for term in self.features for label in term.labels()]
        labels = [label for term in self.context for label in term.labels()]
        return names + [f"{label}[{arm}]" for label in labels for arm in self.arms]

    def prior(
        self, centre: float, variances: np.ndarray | float = 1.0, *, known: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """θ's mean and covariance, where the arms' level is near `centre`, or `known` to be it.

        Each column adds as much to the variance of the arms' values, and all add up to 1.
        `variances` (K,) are factors on the part that is each arm's own.
        """
        from scipy.linalg import block_diag  # SciPy is slow to import.

        own = np.eye(len(self.arms)) * variances
        cov = block_diag(
            own if self.constants else np.eye(self.levels + self._lone_constant),
            *(term.covariance() for term in self.features),
            *(np.kron(term.covariance(), own + SHARED_VARIANCE) for term in self.context),
        ) / (self.constants + len(self.features) + len(self.context))
        mean = np.zeros(self.dim)
        mean[: self.levels] = centre
        if not known:
            cov[: self.levels, : self.levels] += LEVEL_VARIANCE
        return mean, cov

    def encode(self, options: Options) -> np.ndarray:
        """(N, K, d): the centred features of each option."""
        return self.sparse(options).dense()

    def sparse(self, options: Options) -> SparseFeatures:
        """The same, with only each arm's own among the constants and the context's coefficients."""
        arms, described = np.arange(len(self.arms)), np.array([x != self.none for x in self.arms])
        shared = self.levels + self._lone_constant + sum(len(x.labels()) for x in self.features)
        columns = np.hstack(
            [
                np.repeat(arms[:, None] * self.constants, bool(self.levels), axis=1),
                np.tile(np.arange(self.levels, shared), (len(arms), 1)),
                np.arange(shared, self.dim).reshape(-1, len(arms)).T,
            ]
        )
        values, at = np.zeros((options.decisions, *columns.shape)), int(self.levels > 0)
        values[..., :at] = 1
        if self._lone_constant:
            values[:, ~described, at] = 1
            at += 1
        offered = _described(options, described)
        for term in self.features:
            end = at + len(term.labels())
            if term.name in self.fixed:
                values[:, described, at:end] = term.encode(self.fixed[term.name][described])
            else:
                values[offered, at:end] = term.encode(options.features[term.name][offered])
            at = end
        if self.context:
            context = [term.encode(options.context[term.name]) for term in self.context]
            values[..., at:] = np.hstack(context)[:, None]
        if self.is_contextual and options.available is not None:
            values[~options.available] = 0
        return SparseFeatures(values, columns, self.dim)

    def actions(self) -> np.ndarray:
        """(K, d): the arms' features, where they are the same at every decision."""
        return self.encode(Options(1, None, {}, {}))[0]


def _described(options: Options, described: np.ndarray) -> np.ndarray:
    """(N, K): the options that are on offer and have features."""
    everywhere = np.broadcast_to(described, (options.decisions, len(described)))
    return everywhere if options.available is None else everywhere & options.available
