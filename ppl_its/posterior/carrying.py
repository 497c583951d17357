"""From a fit of several tasks to the experts' habits, and to the priors of one more task.

Each posterior is passed on apart from the others, as a storable distribution like it.
"""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jaxtyping import Float, PyTree
from scipy.special import ndtri

from ppl_its.errors import InputError
from ppl_its.inference.target import Target
from ppl_its.model import running, tasks
from ppl_its.model.assembly import build_model, follows_prior
from ppl_its.model.hyperpriors import draw_parameters, people
from ppl_its.model.parameters import Parameters
from ppl_its.model.spec import ModelSpec, Sample
from ppl_its.model.supply import Supply
from ppl_its.problem import Bandit, Expert, Problem, checks
from ppl_its.problem.expert import DEFAULT_TRUST, groups_of
from ppl_its.problem.names import POLICY
from ppl_its.problem.serialising import describe_expert
from ppl_its.runtime.arrays import AnyArray
from ppl_its.runtime.diagonal import MAX_DENSE, Diagonal
from ppl_its.runtime.mapping import gathered, over_draws
from ppl_its.runtime.seeds import as_key, key_words
from ppl_its.runtime.text import listed

# A record bounds an error only from above, so its posterior is skewed. That side is the one kept.
_WORST = 0.1


class Lasting(NamedTuple):
    """What holds in every task, at each of n draws."""

    parameters: Parameters
    mean: Float[AnyArray, "n d"]  # of the tasks' θ
    level_sd: Float[AnyArray, " n"]  # of a task's level
    leans: Float[AnyArray, "n J d"]  # what each expert adds to θ
    slopes: Float[AnyArray, "n J"]  # how far a lone choice's logits follow what they believe

    @classmethod
    def of(cls, target: Target, draws: Mapping[str, np.ndarray]) -> "Lasting":
        if target.is_whole:
            raise InputError(
                "only a whole model's own sites say what its tasks share; read them in `samples`"
            )
        model = replace(target.model, visits=None)
        names = draws.keys() & {*model.parameter_sites, "common", "fashion", "lean"}
        needed = {name: draws[name] for name in names} | {"theta": draws["theta"][:, 0]}
        cells = model.dim * (1 + model.num_experts)
        return gathered(over_draws(_lasting, None, needed, model, cells=cells))


def _lasting(_: None, sample: Sample, model: ModelSpec) -> Lasting:
    parameters = running.parameters_of(model, sample)[0]
    mean = model.prior_mean + parameters.prior_mean
    if model.has_task_means:
        mean = model.prior_mean + tasks.common_mean(model, parameters, sample["common"])
    leans = jnp.zeros((model.num_experts, model.dim)) if model.lean is None else model.lean
    if model.has_habits:
        leans += tasks.leans(model, parameters, sample["lean"], sample.get("fashion"))
    experts = people(model, parameters)
    blur = tasks.attenuation(
        experts.beta * experts.error_scale, model.variances_at(parameters)[:, 2]
    )
    slopes = jnp.where(experts.lam > 0, experts.beta * blur, 0.0)
    return Lasting(parameters, mean, tasks.scales_of(parameters).task_level, leans, slopes)


class Experts(dict[Hashable, Expert]):
    """By name. A log's names are text, so 7 also names the expert "7"."""

    def __missing__(self, name: Hashable) -> Expert:
        if str(name) in self:
            return self[str(name)]
        known = listed(x for x in self if x is not None)
        raise KeyError(f"no expert {name!r}; they are {known}, and None is a newcomer")


class _Traits(NamedTuple):
    """Draws of what one expert is like."""

    beta: Float[AnyArray, " n"]
    lam: Float[AnyArray, " n"]
    lapse: Float[AnyArray, " n"]
    bias: Float[AnyArray, " n"]
    doubt: Float[AnyArray, " n"]  # about their lean, as a variance. It counts as error.
    personal: Mapping[str, AnyArray]  # each (n,), such as their learning


class CarryOver:
    """The prior of a new task, and what is known of those who may choose in it."""

    def __init__(self, problem: Problem, target: Target, draws: Mapping[str, np.ndarray]) -> None:
        self.problem = problem
        self.model = target.model
        self.draws = draws
        self.lasting = Lasting.of(target, draws)
        self.scale = np.asarray(self.lasting.parameters.prior_scale)
        # For each draw, the scale of a new task: that of one of these.
        scales = draws.get("task_scale", np.ones((len(self.scale), 1)))
        every = np.arange(len(scales))
        self.size = scales[every, every % scales.shape[1]]
        stretch = self.lasting.parameters.stretch
        self.stretch = 1.0 if stretch is None else np.median(stretch, 0)
        level = self.model.beliefs.level @ self.model.prior_whitener.T
        self.level = level / (np.linalg.norm(level) or 1.0)
        # An inferred λ and a bias are relative to the prior's sd, which is this in the new task.
        common = self.lasting.mean - self.lasting.parameters.prior_mean[:, None]
        self.unit = np.sqrt(np.mean(self.scale**2) + self._seen(common - common.mean(0)).mean())

    def bandit(self) -> Bandit:
        """A prior that is a user's function stays, and its parameters start afresh."""
        old = self.problem.bandit
        medians = {name: np.median(self.draws[name], 0) for name in self.model.shared.centres}
        noise = self.draws.get("noise_sd")
        if noise is not None and "arm_noise" in self.draws:
            noise = np.exp(np.log(self.draws["arm_noise"]).mean(1))
            medians["noise_sd"] = np.median(noise)
        # The arms' noise goes on being learned, about what these tasks have shown.
        old = with_scales_fixed(old, medians).replace(noise_spread=old.noise_spread)
        if noise is not None:
            old = old.replace(noise_sd=_log_normal(noise * self.size))
        if old.prior is not None:
            return old
        means = np.asarray(self.lasting.mean)
        gaps = means - means.mean(0)
        if old.dim > MAX_DENSE:
            cov = np.mean(self.scale**2) * old.prior_cov.diagonal() + gaps.var(0)
        else:
            cov = np.mean(self.scale**2) * old.prior_cov + gaps.T @ gaps / len(gaps)
        cov = cov + np.mean(self.lasting.level_sd**2)
        scale: float | dist.Distribution = float(self.unit)
        if checks.is_prior(old.prior_scale):
            doubt = np.log(self.scale).std()
            sizes = np.log(self.size)
            centre = np.log(self.unit) - doubt**2 + sizes.mean()
            scale = dist.LogNormal(float(centre), float(np.hypot(doubt, sizes.std())))
        return old.replace(
            prior_mean=means.mean(0), prior_cov=cov / self.unit**2, prior_scale=scale
        )

    def experts(self) -> dict[Hashable, Expert]:
        parameters = self.lasting.parameters
        found: dict[Hashable, Expert] = {}
        for j, name in enumerate(self.problem.expert_names):
            expert = self.problem.demos[j].expert
            beta = parameters.beta[:, j]
            leans = self.lasting.leans[:, j]
            # Choices show β times the lean, so a draw tells of the lean as far as its β is large.
            lean = np.average(leans, 0, beta**2 + 1e-300)
            if lean.any():
                expert = replace(expert, lean=lean)
            bias = self._bias(expert)
            traits = _Traits(
                beta=beta,
                lam=parameters.lam[:, j],
                lapse=parameters.lapse[:, j],
                bias=np.zeros_like(beta) if bias is None else bias,
                doubt=self._seen(leans - lean),
                personal={name: x[:, j] for name, x in parameters.personal.items()},
            )
            found[name] = self._carried(expert, traits)
        found.pop(POLICY, None)
        return found

    def newcomer(self, seed: int) -> Expert:
        """Like the fitted experts if they were all given alike, and else like a log's default."""
        problem, model = self.problem, self.model
        known = [log.expert for log in problem.demos if log.name != POLICY]
        kinds = {repr(describe_expert(replace(x, group=None, one_sided=False))) for x in known}
        groups = {x.group for x in known}
        learning = None if any(x.learns for x in known) else 0.0
        usual = Expert(bias=None, habit=None, learning=learning)
        expert = replace(known[0], one_sided=False) if len(kinds) == 1 else usual
        expert = replace(expert, group=groups.pop() if len(groups) == 1 else None)

        # Two of them, since a lone expert has no population.
        pair = build_model(
            problem.bandit, [expert] * 2, [0, 0], model.width, num_tasks=model.num_tasks
        )
        variances = np.asarray(model.option_variances).max(0, initial=0.0)
        twice: PyTree = np.stack([variances, variances])
        pair = replace(pair, option_variances=twice)
        given = {name: self.draws[name] for name in pair.shared.centres if name in self.draws}
        if (bias := self._bias(expert)) is not None and pair.num_groups:
            given["bias"] = np.asarray(bias)[:, None]
        words = key_words(np.random.default_rng(seed), len(self.scale))
        traits = gathered(over_draws(_from_the_population, None, (words, given), pair))
        return self._carried(expert, traits)

    def _bias(self, expert: Expert) -> Float[AnyArray, " n"] | None:
        """The draws of their group's, if the fit has that group."""
        groups = list(groups_of(self.problem.experts))
        if expert.group not in groups:
            return None
        return self.lasting.parameters.bias[:, groups.index(expert.group)]

    def _carried(self, expert: Expert, traits: _Traits) -> Expert:
        changes: dict[str, Any] = {"habit": 0.0, "trust": DEFAULT_TRUST, "maybe_shuffled": False}
        if not isinstance(expert.learning, float):
            changes["learning"] = _log_normal(traits.personal["learning"])
        if not isinstance(expert.conformity, float):
            changes["conformity"] = float(np.median(traits.personal["conformity"]))
        sureness = 1.0  # of β's sign. Doubt about it also counts as error.
        if not isinstance(expert.beta, float):
            changes["beta"] = _one_sign(traits.beta / self.size)
            sureness = max(abs(np.sign(traits.beta).mean()), 0.05)
        if follows_prior(expert):
            error = np.sqrt((self.scale / traits.lam) ** 2 + traits.doubt)
            changes["lam"] = _log_normal(sureness * self.unit / error, _WORST)
        elif expert.belief is None and not isinstance(expert.lam, float):
            changes["lam"] = _log_normal(sureness * traits.lam, _WORST)
        if isinstance(expert.bias, float):
            changes["bias"] = float(expert.bias * np.median(self.scale) / self.unit)
        else:
            changes["bias"] = _log_normal(traits.bias * self.scale / self.unit, 1 - _WORST)
        if not isinstance(expert.lapse, float):
            changes["lapse"] = _beta(traits.lapse)
        return replace(expert, **changes)

    def _seen(self, gaps: Float[AnyArray, "n d"]) -> Float[np.ndarray, " n"]:
        """The mean square of the gaps in the prior's sds, less the level that no choice shows."""
        whitened = np.asarray(gaps / self.stretch @ self.model.prior_whitener.T)
        squares = (whitened**2).sum(1) - (whitened @ self.level) ** 2
        return squares.clip(0) / max(1.0, self.model.dim - self.level @ self.level)


def with_scales_fixed(bandit: Bandit, medians: Mapping[str, np.ndarray]) -> Bandit:
    """With the blocks' scales in its `prior_cov`, and the arms' noise in its `noise_ratios`."""
    if bandit.blocks and bandit.block_names:
        scales = dict(zip(bandit.block_names, medians["block_scale"], strict=True))
        stretch = Diagonal(np.array([1.0 if x is None else scales[x] for x in bandit.blocks]))
        bandit = bandit.replace(blocks=None, prior_cov=stretch @ bandit.prior_cov @ stretch)
    if bandit.has_arm_noise:
        ratios = medians["arm_noise"] / medians.get("noise_sd", bandit.noise_sd)
        given = 1.0 if bandit.noise_ratios is None else bandit.noise_ratios
        missed = None if bandit.missed_rewards is None else bandit.missed_rewards / ratios
        bandit = bandit.replace(
            noise_spread=0.0, noise_ratios=given * ratios, missed_rewards=missed
        )
    return bandit


def _from_the_population(_: None, draw: tuple[Array, Sample], pair: ModelSpec) -> _Traits:
    words, given = draw
    with Supply(given=given, key=as_key(words)):
        drawn = draw_parameters(pair)
    doubt = tasks.scales_of(drawn).lean[0] ** 2
    personal = {name: x[0] for name, x in drawn.personal.items()}
    return _Traits(drawn.beta[0], drawn.lam[0], drawn.lapse[0], drawn.bias.sum(), doubt, personal)


def _log_normal(draws: Float[AnyArray, " n"], tail: float | None = None) -> dist.LogNormal:
    """With the draws' median, and their spread or else their quantile `tail`."""
    logs = np.log(draws)
    centre = np.median(logs)
    sd = logs.std() if tail is None else (np.quantile(logs, tail) - centre) / ndtri(tail)
    return dist.LogNormal(float(centre), max(float(sd), 1e-3))


def _one_sign(draws: Float[AnyArray, " n"]) -> dist.Distribution:
    """β with its likelier sign. A chain could not cross between the two."""
    negative = draws[draws < 0]
    if len(negative) <= len(draws) / 2:
        return _log_normal(draws[draws > 0])
    size = float(-np.median(negative))
    return dist.Normal(-size, float(np.clip(negative.std(), size / 1000, size / 4)))


def _beta(draws: Float[AnyArray, " n"]) -> dist.Beta:
    """Neither of its parameters is under 1, where its density would have no bound."""
    mean = float(draws.mean())
    size = max(mean * (1 - mean) / max(float(draws.var()), 1e-12) - 1, 1 / min(mean, 1 - mean))
    return dist.Beta(mean * size, (1 - mean) * size)
