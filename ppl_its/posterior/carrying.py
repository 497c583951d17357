"""From a fit of several tasks to the priors of one more.

Each posterior is passed on apart from the others, as a storable distribution like it.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import numpyro.distributions as dist
from jax import Array
from scipy.special import ndtri

from ppl_its.inference.fast.task_evidence import TaskEvidence
from ppl_its.model.assembly import build_model, follows_prior
from ppl_its.model.handlers import Supply
from ppl_its.model.hyperpriors import draw_parameters
from ppl_its.model.spec import ModelSpec, Sample
from ppl_its.posterior import task_tables
from ppl_its.posterior.predictive import gathered, over_draws
from ppl_its.posterior.task_tables import parameter
from ppl_its.problem import Bandit, Expert, Problem, checks
from ppl_its.problem.expert import DEFAULT_TRUST, groups_of
from ppl_its.problem.names import POLICY
from ppl_its.problem.serialising import describe_expert
from ppl_its.runtime.diagonal import MAX_DENSE
from ppl_its.runtime.seeds import as_key, key_words

Arrays = Mapping[str, np.ndarray]
# A record bounds an error only from above, so its posterior is skewed. That side is the one kept.
_WORST = 0.1


class CarryOver:
    """The prior of a new task, and what is known of those who may choose in it."""

    def __init__(self, problem: Problem, evidence: TaskEvidence, samples: Arrays) -> None:
        self.problem, self.model, self.samples = problem, evidence.model, samples
        model, self.scale = self.model, parameter(evidence.model, samples, "prior_scale")
        share = parameter(model, samples, "common_share")
        common = (self.scale * np.sqrt(share / (1 - share)))[:, None] * samples["common"]
        self.shifts = parameter(model, samples, "prior_mean")[:, None] + common @ model.prior_root.T
        level = evidence.level @ model.prior_whitener.T
        self.level = level / (np.linalg.norm(level) or 1.0)
        # An inferred λ and a bias are relative to the prior's sd, which is this in the new task.
        self.unit = np.sqrt(np.mean(self.scale**2) + self._seen(common - common.mean(0)).mean())

    def bandit(self) -> Bandit:
        old, samples, changes = self.problem.bandit, self.samples, dict[str, Any]()
        cov, level = np.mean(self.scale**2), self.scale * samples.get("level_spread", 0.0)
        if old.dim > MAX_DENSE:
            cov = cov * old.prior_cov.diagonal() + self.shifts.var(0) + np.mean(level**2)
        else:
            gaps = self.shifts - self.shifts.mean(0)
            cov = cov * old.prior_cov + gaps.T @ gaps / len(gaps) + np.mean(level**2)
        changes["prior_scale"] = float(self.unit)
        if checks.is_prior(old.prior_scale):
            doubt = np.log(self.scale).std()
            changes["prior_scale"] = dist.LogNormal(
                float(np.log(self.unit) - doubt**2), float(doubt)
            )
        if "noise_sd" in samples:
            changes["noise_sd"] = _log_normal(samples["noise_sd"])
        mean = self.model.prior_mean + self.shifts.mean(0)
        return old.replace(prior_mean=mean, prior_cov=cov / self.unit**2, **changes)

    def experts(self) -> dict[Any, Expert]:
        model, samples, problem = self.model, self.samples, self.problem
        leans, found = task_tables.leans(model, samples), {}
        traits = {name: parameter(model, samples, name) for name in ("beta", "lam", "lapse")}
        for j, (name, expert) in enumerate(zip(problem.expert_names, problem.experts, strict=True)):
            own = {trait: x[:, j] for trait, x in traits.items()}
            # Choices show β times the lean, so a draw tells of the lean as far as its β is large.
            weights = own["beta"] ** 2 + 1e-300
            lean = np.average(leans[:, j], 0, weights)
            gaps = (leans[:, j] - lean) @ model.prior_whitener.T
            expert = replace(expert, lean=lean) if lean.any() else expert
            found[name] = self._carried(expert, own, self._seen(gaps), self._bias(expert))
        found.pop(POLICY, None)
        return found

    def newcomer(self, seed: int) -> Expert:
        """Like the fitted experts if they were all given alike, and else like a log's default."""
        problem, model = self.problem, self.model
        people = [
            x
            for x, name in zip(problem.experts, problem.expert_names, strict=True)
            if name != POLICY
        ]
        alike = len({repr(describe_expert(replace(x, group=None))) for x in people}) == 1
        expert = people[0] if alike else Expert(bias=None, lapse=None, habit=None)
        expert = replace(
            expert, group=people[0].group if len({x.group for x in people}) == 1 else None
        )
        # Two of them, since a lone expert has no population.
        pair = build_model(
            problem.bandit, [expert] * 2, [0, 0], model.width, num_tasks=model.num_tasks
        )
        variances = np.asarray(model.option_variances).max(0, initial=0.0)
        twice: Any = np.tile(variances, (2, 1))
        pair = replace(pair, option_variances=twice)
        sizes = {name: x.shape for name, x in pair.shared.centres.items()}
        given = {k: x for k, x in self.samples.items() if sizes.get(k) == x.shape[1:]}
        if (bias := self._bias(expert)) is not None and pair.num_groups:
            given["bias"] = bias[:, None]
        words = key_words(np.random.default_rng(seed), len(self.scale))
        own = gathered(over_draws(_drawn_from_population, None, (words, given), pair))
        habits = (self.scale * own["habit"]) ** 2
        return self._carried(expert, own, habits, own["bias"] if bias is None else bias)

    def _bias(self, expert: Expert) -> np.ndarray | None:
        """The draws of their group's, if the fit has that group."""
        groups = list(groups_of(self.problem.experts))
        if expert.group not in groups:
            return None
        return parameter(self.model, self.samples, "bias")[:, groups.index(expert.group)]

    def _carried(self, expert: Expert, own: Arrays, doubt: np.ndarray, bias: Any) -> Expert:
        """The `doubt` about their lean, as a variance in each draw, counts as error."""
        changes: dict[str, Any] = {"habit": 0.0, "trust": DEFAULT_TRUST}
        sureness = 1.0  # of β's sign. Doubt about it also counts as error.
        if not isinstance(expert.beta, float):
            changes["beta"] = _one_sign(own["beta"])
            sureness = max(abs(np.sign(own["beta"]).mean()), 0.05)
        if follows_prior(expert):
            error = np.sqrt((self.scale / own["lam"]) ** 2 + doubt)
            changes["lam"] = _log_normal(sureness * self.unit / error, _WORST)
        elif not isinstance(expert.lam, float):
            changes["lam"] = _log_normal(sureness * own["lam"], _WORST)
        if isinstance(expert.bias, float):
            changes["bias"] = float(expert.bias * np.median(self.scale) / self.unit)
        else:
            changes["bias"] = _log_normal(bias * self.scale / self.unit, 1 - _WORST)
        if not isinstance(expert.lapse, float):
            changes["lapse"] = _beta(own["lapse"])
        return replace(expert, **changes)

    def _seen(self, gaps: np.ndarray) -> np.ndarray:
        """(n,): the mean square of whitened gaps (n, d), without the level that no choice shows."""
        squares = (gaps**2).sum(1) - (gaps @ self.level) ** 2
        return squares.clip(0) / max(1.0, self.model.dim - self.level @ self.level)


def _drawn_from_population(_: None, draw: tuple[Array, Sample], pair: ModelSpec) -> Sample:
    with Supply(given=draw[1], key=as_key(draw[0])):
        found = draw_parameters(pair)
    own = {name: getattr(found, name)[0] for name in ("beta", "lam", "lapse")}
    return own | {"bias": found.bias.sum(), "habit": found.personal.get("habit", 0 * found.beta)[0]}


def _log_normal(draws: np.ndarray, tail: float | None = None) -> Any:
    """With the draws' median, and their spread or else their quantile `tail`."""
    logs = np.log(draws)
    centre = np.median(logs)
    sd = logs.std() if tail is None else (np.quantile(logs, tail) - centre) / ndtri(tail)
    return dist.LogNormal(float(centre), max(float(sd), 1e-3))


def _one_sign(draws: np.ndarray) -> Any:
    """β with its likelier sign. A chain could not cross between the two."""
    if (draws < 0).mean() <= 0.5:
        return _log_normal(draws[draws > 0])
    size = float(-np.median(own := draws[draws < 0]))
    return dist.Normal(-size, float(np.clip(own.std(), size / 1000, size / 4)))


def _beta(draws: np.ndarray) -> Any:
    """Neither of its parameters is under 1, where its density would have no bound."""
    mean = float(draws.mean())
    size = max(mean * (1 - mean) / max(float(draws.var()), 1e-12) - 1, 1 / min(mean, 1 - mean))
    return dist.Beta(mean * size, (1 - mean) * size)
