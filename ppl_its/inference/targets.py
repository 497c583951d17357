"""From a problem to its `Target`. Here alone it is decided whether sums and frames apply."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ppl_its.inference.estimates import (
    estimate_betas as estimate_betas,
    estimators_of as estimators_of,
    with_estimates as with_estimates,
)
from ppl_its.inference.fast import building, task_frame, task_frame_fit
from ppl_its.inference.fast.premise import model_is_as_derived
from ppl_its.inference.rewards import Pulls, Rewards
from ppl_its.inference.table_target import TableTarget, latent_sites
from ppl_its.inference.target import Target
from ppl_its.inference.whole import Model, Whole, WholeTarget
from ppl_its.model.layout import spec_of as spec_of
from ppl_its.model.spec import ModelSpec
from ppl_its.model.units import with_option_variances, with_variances
from ppl_its.problem import Bandit, Decisions, Demos, History, Problem, Rows, Table
from ppl_its.problem.table import Options
from ppl_its.runtime.compiling import float64


class Route(NamedTuple):
    """How the targets of one model are made."""

    sums_apply: bool  # whether the model is the one that `fast/` was derived for
    is_fast: bool  # whether the caller wants sums and frames where they apply
    whole: Whole | None

    def target(
        self,
        spec: ModelSpec,
        decisions: Decisions,
        pulls: Rows,
        actions: Options | None,
        room: int = 0,
    ) -> Target:
        """On other data, with `room` for so many more rewards. JAX may be tracing them.

        Its shapes depend only on the tables' shapes, and on who was offered what.
        """
        if not spec.num_tasks:
            spec = with_option_variances(spec, decisions)
        target = self._made(spec, Table(actions, decisions, pulls), room=room)
        if isinstance(target, WholeTarget):
            target.check_takes_logs()
        return target

    def _made(
        self, spec: ModelSpec, table: Table, *, room: int = 0, merges: bool = False
    ) -> Target:
        actions, decisions, pulls = table.actions, table.decisions, table.pulls
        assert decisions is not None and pulls is not None
        tallies = self.sums_apply and self.is_fast
        uses_sums = tallies and spec.is_linear
        if uses_sums and self.whole is None and not spec.num_tasks:
            return building.evidence_of(spec, table, room=room, merges=merges)

        rewards: Rewards | None = None
        if uses_sums:
            rewards = building.sums_of(spec, table, room=room, merges=merges)
        if rewards is None:
            # A changed model may have a site that only rewards reach, so it gets at least one row.
            rewards = Pulls.of(pulls, max(len(pulls.arms) + room, not self.sums_apply))
            table = table._replace(pulls=rewards.rows)
        if self.whole is not None:
            return WholeTarget(
                model=spec,
                rewards=rewards,
                actions=actions,
                decisions=decisions,
                choice_weight=np.ones(()),
                data={},
                settled=None,
                whole=self.whole,
                sums_apply=self.sums_apply,
            )

        latent = latent_sites(spec, table)
        has_frame = self.is_fast and task_frame.serves(spec, latent)
        decisions, counts = building.tallied(decisions) if tallies else (decisions, None)
        return TableTarget(
            model=spec,
            rewards=rewards,
            actions=actions,
            decisions=decisions,
            counts=counts,
            answers=table.answers,
            silences=table.silences,
            choice_weight=np.ones(()),
            settled=None,
            latent=latent,
            sums_apply=self.sums_apply,
            learn_frame=task_frame_fit.learn if has_frame else None,
            keeps_errors=True,
        )

    @float64
    def of(self, problem: Problem, choice_weights: Sequence[np.ndarray] | None = None) -> Target:
        """The target of the problem that the route was chosen for."""
        decisions = problem.tabulated()
        if choice_weights:
            weights = decisions.weights * np.concatenate(choice_weights)
            decisions = decisions._replace(weight=weights)
        spec = spec_of(problem, decisions) if self.whole is None else self.whole.spec
        table = problem.table(decisions)
        target = self._made(spec, table, merges=True)
        if isinstance(target, WholeTarget) and not choice_weights:
            # The model has the decisions itself, with a site for each expert.
            return replace(target, decisions=None)
        return target


def choose_route(
    problem: Problem | None = None, *, model: Model | None = None, fast: bool = True
) -> Route:
    """A whole `model` is run once on `problem`. Call this outside any compiled program."""
    whole = None
    if model is not None:
        assert problem is not None
        whole = Whole(model, problem)
    return Route(model_is_as_derived(), fast, whole)


def target_of(
    problem: Problem,
    *,
    model: Model | None = None,
    fast: bool = True,
    choice_weights: Sequence[Float[np.ndarray, " N"]] | None = None,
) -> Target:
    """In NumPy's arrays. Estimate β first, by `with_estimates`."""
    return choose_route(problem, model=model, fast=fast).of(problem, choice_weights)


def target_like(target: Target, problem: Problem) -> Target:
    """The same model on another problem, for predictions. The known experts come first there."""
    if isinstance(target, WholeTarget):
        target.whole.require_arguments()
    other = target_of(problem, model=target.user_model)
    # These set the unit of the known experts' parameters, which must mean what they did.
    known = target.model.option_variances
    variances = np.concatenate([known, other.model.option_variances[len(known) :]])
    return replace(other, model=with_variances(other.model, variances))  # type: ignore[type-var]


def evidence(
    bandit: Bandit,
    demos: Demos = None,
    history: History | None = None,
    *,
    model: Model | None = None,
) -> Target:
    """The `Target` that `fit` gives a sampler, for a sampler that runs by itself.

    Call its methods with JAX's 64-bit numbers on, as inside `jax.enable_x64(True)`.
    """
    return target_of(with_estimates(Problem.of(bandit, demos, history)), model=model)
