"""The result of a fit."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ppl_its.errors import InputError
from ppl_its.inference.fast.evidence import Evidence
from ppl_its.inference.model_target import ModelEvidence
from ppl_its.model.arm_values import Values, values_of
from ppl_its.model.rewards import family_of
from ppl_its.posterior import tables
from ppl_its.posterior.diagnostics import Diagnostics
from ppl_its.posterior.experts import expert_table, has_rewards
from ppl_its.posterior.held_out import log_predictive
from ppl_its.posterior.mode import mode
from ppl_its.posterior.preferences import Crowd, preference_table
from ppl_its.problem import Bandit, Expert, Problem
from ppl_its.problem.bandit import theta_labels
from ppl_its.problem.options import decision

if TYPE_CHECKING:
    import xarray as xr


@dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """Draws from a posterior, and what they say. `fit` makes it.

    Attributes:
        samples: NumPy arrays of shape (chain, draw, ...) by site: `theta`, `belief` (NaN for an
            expert with λ = 0), and whichever parameters were inferred, those of the parts too.
        stats: the sampler's own statistics, each (chain, draw).
        sampler: the sampler's name.
        diagnostics: whether the draws can be trusted.
    """

    samples: dict[str, np.ndarray]
    stats: dict[str, np.ndarray]
    sampler: str
    diagnostics: Diagnostics
    problem: Problem
    target: Evidence | ModelEvidence
    seed: int

    @property
    def theta(self) -> np.ndarray:
        """(chain, draw, d): the draws of θ."""
        return self.samples["theta"]

    @property
    def approximate(self) -> bool:
        """Whether the draws follow an approximation and not the posterior itself."""
        return self.diagnostics.approximate

    @property
    def prob_best(self) -> np.ndarray:
        """(K,): each arm's chance of being the best. For a context, see `predict`."""
        if self.problem.bandit.actions is None:
            raise InputError("the best arm depends on the context; use predict(features)")
        return self.predict()

    @cached_property
    def mode(self) -> np.ndarray:
        """(d,): θ at the posterior's mode (Lemma 5.1).

        Inferred competence, noise and prior are held at their posterior medians, since the joint
        mode of a hierarchical model is degenerate.
        """
        return mode(self.target, self.draws)

    def predict(self, features: Any = None, *, available: Any = None) -> np.ndarray:
        """Each option's chance of being the best of those `available`.

        Features of shape (K, d) give (K,), and (N, K, d) give (N, K).
        """
        if features is not None and np.ndim(features) == 3:
            offers = [None] * len(features) if available is None else available
            if len(offers) != len(features):
                raise InputError(f"available needs one row for each of {len(features)} decisions")
            rows = [self.predict(f, available=a) for f, a in zip(features, offers, strict=True)]
            return np.reshape(rows, np.shape(features)[:2])
        options, offered = decision(self.problem.bandit, features, available)
        return tables.prob_best(self.values, options, offered)

    def summary(
        self, features: Any = None, *, available: Any = None, interval: float = 0.9
    ) -> pd.DataFrame:
        """One row for each arm: `mean`, `sd`, `low` and `high` of its mean reward, and `prob_best`.

        For costs these describe the mean cost, and the best arm is the cheapest.

        A log without rewards adds `prob_preferred`, the chance that its experts on average like the
        arm most, and `rank_low` and `rank_high`, an interval for its place in their order. Those
        describe these people; `prob_best` also allows that they are all mistaken.

        A contextual bandit has arms only given `features`; without them this is `coefficients()`.
        """
        bandit = self.problem.bandit
        if bandit.actions is None and features is None:
            return self.coefficients(interval=interval)
        options, offered = decision(bandit, features, available)
        table = tables.arm_table(bandit, self.values, options, offered, interval)
        if self.crowd is None:
            return table
        return table.assign(**preference_table(self.crowd, options, offered, interval))

    def coefficients(self, *, interval: float = 0.9) -> pd.DataFrame:
        """One row for each entry of θ: `mean`, `sd`, `low` and `high`."""
        index = pd.Index(theta_labels(self.problem.bandit), name="feature")
        return tables.describe(self.draws["theta"], interval).set_axis(index)

    def experts(self, *, interval: float = 0.9) -> pd.DataFrame:
        """One row for each expert: `beta`, `lam` and `gain`, as medians with `_low` and `_high`.

        `gain` is 0 if their choices pay like random ones, and 1 if like the best arm on offer.
        `guide` is "good", "fair" or "poor" where it is 80% sure to lie above a half, between 0 and
        a half, or under a quarter; and else "unclear". `prob_picks_best` is their chance of taking
        the very best arm on offer. `bias` and `lapse` follow if any expert has them.

        Without rewards, `gain` and `guide` measure an expert by what the others prefer.
        """
        return expert_table(self.problem, self.target, self.draws, self.values, interval)

    def log_predictive(
        self, log: Any, *, expert: Expert | Mapping[str, Expert] | None = None
    ) -> pd.DataFrame:
        """The log probability of each `choice` and `reward` in a log that the fit has not seen.

        Each is predicted from the fitted data alone. An expert whom the fit knows by name keeps
        what was learned about them, and any other is a new member of their group. A reward that
        was not recorded and a policy's choice give NaN. A row that stands for several decisions
        has the sum of theirs, and their `count`.

        Args:
            log: a `Log`, a table laid out as the fitted one was, or `Demonstrations`.
            expert: the competence of new experts in a `Log` or a table, as for `Log.demos`. By
                default that of the fitted experts if they all have the same, and else inferred.
        """
        if not isinstance(self.target, Evidence):
            raise InputError("log_predictive cannot run a whole model of your own on other data")
        return log_predictive(self.problem, self.target.model, self.draws, self.seed, log, expert)

    def carry_over(self) -> tuple[Bandit, dict[Any, Expert]]:
        """Of a fit to several tasks: the prior for a new one, and each `Expert` by name."""
        raise InputError("carry_over needs a fit to two tasks or more; see read_log's task_column")

    def to_arviz(self, *, pointwise: bool | None = None) -> Any:
        """An `InferenceData` on ArviZ 0.x, a `DataTree` on 1.x.

        Args:
            pointwise: whether to make the groups with a value for each draw and row
                (`log_likelihood` and the predictive groups). By default, unless they would be huge.
        """
        from ppl_its.posterior import export  # It imports xarray, which a service can do without.

        return export.to_arviz(self.to_tree(pointwise))

    def __repr__(self) -> str:
        chains, draws, *_, dim = self.theta.shape
        kind = "approximate, " * self.approximate + (
            "no problems found" if self.diagnostics.ok else "has problems"
        )
        return f"Posterior({self.sampler}: {chains} chains of {draws} draws, d={dim}, {kind})"

    def to_tree(self, pointwise: bool | None = None) -> "xr.DataTree":
        from ppl_its.posterior import export

        return export.to_tree(
            self.problem,
            self.target,
            self.samples,
            self.stats,
            family=self.values.family,
            sampler=self.sampler,
            diagnostics=self.diagnostics,
            seed=self.seed,
            pointwise=pointwise,
        )

    @cached_property
    def values(self) -> Values:
        if isinstance(self.target, Evidence):
            return Values.of(self.target.model.family, self.draws)
        # A whole model that does not use the bandit's reward function lacks its parameters.
        bandit = self.problem.bandit
        family = bandit.family
        used = family.part is None or set(family.part.names) <= self.draws.keys()
        family = family if used else family_of("gaussian", costs=bandit.costs)
        return values_of(family, self.draws, bandit.options)

    @cached_property
    def crowd(self) -> Crowd | None:
        rewarded = has_rewards(self.problem, self.target)
        return None if rewarded else Crowd.of(self.problem, self.draws)

    @cached_property
    def draws(self) -> dict[str, np.ndarray]:
        count = self.theta.shape[0] * self.theta.shape[1]
        return {name: x.reshape(count, *x.shape[2:]) for name, x in self.samples.items()}
