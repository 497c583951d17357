"""The frame for several tasks, whose settings are learned (docs/frames.md).

Each site is drawn given those above it, as if all data below it were one Gaussian observation: its
`Message`. So a site is centred as far as the data hold it, at whatever parameters the chain is.
The frame only places the sites. Their density is the model's own.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import ClassVar, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from ppl_its.inference.fast.scales import LogPrecisions
from ppl_its.inference.fast.task_maps import Affine, Message, ParameterMap
from ppl_its.inference.general import Densities
from ppl_its.inference.table_target import Latent, TableTarget
from ppl_its.inference.target import Jumps
from ppl_its.model import handlers, learning, priors, running, tasks
from ppl_its.model.hyperpriors import decisiveness, people
from ppl_its.model.parameters import Parameters
from ppl_its.model.spec import ModelSpec, Sample
from ppl_its.model.supply import Supply
from ppl_its.runtime.index import take_rows
from ppl_its.runtime.linalg import apply, apply_transposed, log_determinant
from ppl_its.runtime.metering import uncounted
from ppl_its.runtime.pytrees import pytree, static

_SITES = ("task_scale", "common", "fashion", "lean", "task_level", "theta", "shared_error", "error")
_PACE = 3.0


def serves(spec: ModelSpec, latent: tuple[Latent, ...]) -> bool:
    """Whether the model has a hierarchy over tasks, and no site that the frame cannot place."""
    return spec.has_task_means and spec.is_linear and all(site.name in _SITES for site in latent)


class StandIn(NamedTuple):
    """A Gaussian observation in the place of data.

    Choices observe logits, answers θ's entries in units of `prior_scale`, and rewards those in
    units of the typical one.
    """

    place: Array
    precision: Array


class TaskUnits(NamedTuple):
    """Each task's, as its own rewards show them. Stand-ins for rewards are in these."""

    level: Float[Array, " T"]  # the rewards' mean, less the prior's typical one
    sd: Float[Array, " T"]


class Unlogged(NamedTuple):
    """What is usual in each belief's decisions, of rewards that the log lacks."""

    weight: Float[Array, "R 1"]
    novelty: Float[Array, "R 1"]  # of the options that have such rewards


@pytree
class TaskFrame:
    """z holds the parameters, and then each of the target's latent sites in turn."""

    parameters: ParameterMap
    stand_ins: dict[tuple[str, str], StandIn]  # by site, and by "choices", "answers" or "rewards"
    # In logits, how far each belief's choices show only the order of its values, and not gaps.
    firmness: Float[Array, " R"]
    unlogged: Unlogged | None  # None if the log has every reward
    typical: Parameters
    per_expert: Float[Array, " J"]  # how many beliefs each has
    lone_share: Float[Array, " J"]  # of those
    arm_shares: Float[Array, "K d"] | None  # in what rewards tell of an entry, if noises differ
    units: TaskUnits | None  # None unless the tasks differ in scale
    fingerprint: Array
    size: int = static()
    coordinates: ClassVar[str] = "whitened"
    is_log_concave: ClassVar[bool] = False
    is_structured: ClassVar[bool] = False
    is_learned: ClassVar[bool] = True
    jumps: ClassVar[Jumps] = ()

    def pace(self, evidence: TableTarget) -> np.ndarray:
        """The tasks' many entries set the step size and the length of a path.

        So what they all share can move faster at little cost, and it must, since they hold it back.
        """
        parts = [np.full(len(self.parameters.offset), _PACE)]
        for name, shape in evidence.shapes.items():
            is_shared = name in ("common", "fashion", "lean")
            parts.append(np.full(math.prod(shape), _PACE if is_shared else 1.0))
        return np.concatenate(parts)

    def log_density(self, z: Array, evidence: TableTarget) -> Array:
        found = self._evaluate(z, evidence)
        return found.log_prior + found.log_likelihood

    @uncounted()
    def log_prior(self, z: Array, evidence: TableTarget) -> Array:
        return self._evaluate(z, evidence).log_prior

    def log_likelihood(self, z: Array, evidence: TableTarget) -> Array:
        return self._evaluate(z, evidence).log_likelihood

    @uncounted()
    def sample(self, z: Array, evidence: TableTarget) -> Sample:
        return self._evaluate(z, evidence).sample

    def position(self, sample: Sample, evidence: TableTarget, key: Array | None = None) -> Array:
        evidence.require_every_site(sample)
        model = evidence.model
        parameters = evidence.parameters(sample)
        parts: Sample = {}

        def inverted(name: str, mean: Array, affine: _Map) -> tuple[Array, Array]:
            standard = sample[name]
            if name == "task_scale":
                standard = -2 * jnp.log(standard / placer.usual_scale)
            if name == "theta":
                standard = tasks.in_usual_scale(
                    model, parameters.with_task_scales(sample), standard
                )
                gap = apply(model.prior_whitener, standard - model.prior_mean)
                standard = (gap - mean) / parameters.stretched(parameters.prior_scale)
            parts[name] = affine.inverse(standard)
            return standard, jnp.zeros(())

        placer = _Placer(self, evidence, parameters, inverted)
        evidence.run(parameters, placer.supply())
        parts |= placer.turned(parts, -1)
        first = self.parameters.inverse(running.standardise(model, sample))
        return jnp.concatenate([first, *(parts[name].ravel() for name in evidence.shapes)])

    def _evaluate(self, z: Array, evidence: TableTarget) -> Densities:
        start, parts = len(self.parameters.offset), {}
        parameters, log_prior = running.constrain(evidence.model, self.parameters(z[:start]))
        for name, shape in evidence.shapes.items():
            parts[name] = z[start : start + math.prod(shape)].reshape(shape)
            start += math.prod(shape)

        def placed(name: str, mean: Array, affine: _Map) -> tuple[Array, Array]:
            if name == "theta":
                parts.update(placer.turned(parts, 1))
            return affine(parts[name])

        placer = _Placer(self, evidence, parameters, placed)
        found = evidence.run(parameters, placer.supply())
        log_prior += found.log_prior + self.parameters.log_width.sum()
        return found._replace(log_prior=log_prior)


# From a site's name, its prior mean and its map, its standardised value and the log Jacobian.
_Map: TypeAlias = Affine | LogPrecisions
_Move = Callable[[str, Array, _Map], tuple[Array, Array]]


class _Holders(NamedTuple):
    """Of each drawn belief's expert, as columns."""

    beta: Array
    slope: Array  # of their logits in θ: β, and what they learn from rewards that the log lacks
    log_attenuation: Array
    spread: Array  # of their error, in logits


class _Placer:
    """Each site at one value of the parameters, from the top down.

    Means are whitened gaps from `prior_mean`, in which the entries are independent a priori.
    """

    def __init__(
        self, frame: TaskFrame, target: TableTarget, parameters: Parameters, move: _Move
    ) -> None:
        self.frame, self.parameters, self.move = frame, parameters, move
        self.model, self.shapes = target.model, target.shapes
        self.beliefs = self.model.beliefs
        self.person = people(self.model, parameters)
        self.spread = self.person.beta * self.person.error_scale  # of an error, in logits
        # How far an expert's logits follow θ.
        self.slope = self.person.beta * tasks.attenuation(self.spread, frame.lone_share)
        # How each one's choices count in what all of them show. Where the softmax is a wall, a
        # steeper one holds θ no tighter.
        variances = self.model.variances_at(parameters)
        self.sd = priors.believed_sd(variances, parameters.prior_scale, 0.0)  # of the true values
        weights = frame.per_expert * (self.slope * tasks.attenuation(self.slope * self.sd)) ** 2
        self.weights = weights / jnp.where(weights.any(), weights.sum(), 1.0)
        squares = weights.sum() / frame.per_expert.sum().clip(1)
        self.usual_slope = jnp.sqrt(squares + 1e-30)  # At 0, gradients would be NaN.
        self.ones = apply(self.model.prior_whitener, jnp.ones(self.model.dim))
        self.level = apply(self.model.prior_whitener, self.beliefs.level)
        self.leans: Array | None = None
        self.placed: dict[str, tuple[Array, Array]] = {}

    def supply(self) -> Supply:
        if self.model.has_task_scales:
            self._place_scales()
        self._place_what_tasks_share()

        def known(site: handlers.Message) -> tuple[Array, Array]:
            standard, volume = self.placed[site["name"]]
            return standard, site["fn"].log_prob(standard).sum() + volume

        own = {"theta": self._theta, "shared_error": self._shared_error, "error": self._error}
        return Supply(placed=dict.fromkeys(self.placed, known) | own)

    @cached_property
    def usual_scale(self) -> Array:
        """That of a task whose precision is 1."""
        freedom = priors.noise_freedom(self.parameters.own["task_spread"])
        return jnp.sqrt(1 + tasks.missed_square(self.model, self.parameters) / freedom)

    def _place_scales(self) -> None:
        assert self.frame.units is not None
        parameters = self.parameters
        place, freedom = self.frame.stand_ins["task_scale", "rewards"]
        noise = jnp.exp(jnp.log(parameters.noise_sds).mean())
        squares = freedom * (self.frame.units.sd * jnp.exp(place) / noise) ** 2
        missed = tasks.missed_square(self.model, parameters)
        precisions = LogPrecisions.given(freedom, parameters.own["task_spread"], missed, squares)
        logs, volume = self.move("task_scale", jnp.zeros(()), precisions)
        scales = self.usual_scale * jnp.exp(-logs / 2)
        self.placed["task_scale"] = scales, volume + jnp.log(scales / 2).sum()

    def _place_what_tasks_share(self) -> None:
        scales, typical = tasks.scales_of(self.parameters), self.frame.typical
        stretched = self.parameters.stretched

        def place(
            name: str,
            mean: Array,
            sd: Array,
            origin: Array,
            slope: Array,
            beside: Array | None = None,
        ) -> Array:
            """The choices see the site plus whatever is `beside` it."""
            rewards, choices = self._of_rewards(name, origin), self._of_choices(name, slope)
            if choices is not None and beside is not None:
                choices = choices.less(beside)
            choices = self._with_answers(name, choices)
            affine = Affine.given(mean, sd, rewards, choices, self.level)
            self.placed[name] = self.move(name, mean, affine)
            return sd * self.placed[name][0]

        mean, origin = self.parameters.prior_mean * self.ones, typical.prior_mean * self.ones
        lean_sds = stretched(scales.lean[:, None])
        fashions, usual = 0.0 * lean_sds, None
        if "fashion" in self.shapes:
            sds = self.model.is_pooled[:, None] * lean_sds
            usual_sd = apply_transposed(sds, self.weights)
            usual = place("fashion", 0 * mean, usual_sd, origin, self.usual_slope)
            fashions = sds * self.placed["fashion"][0]
        mean += place("common", mean, stretched(scales.common), origin, self.usual_slope, usual)
        if "lean" in self.shapes:
            own = place("lean", mean + fashions, lean_sds, origin, self.slope[:, None])
            self.leans = fashions + own
        if "task_level" in self.shapes:
            level = (mean * self.ones).sum() / (self.ones**2).sum()
            if self.model.has_task_scales:
                gap = level - self.parameters.prior_mean
                level = self.parameters.prior_mean + gap / self.placed["task_scale"][0]
            place("task_level", level, scales.task_level, typical.prior_mean, self.usual_slope)

    def _theta(self, site: handlers.Message) -> tuple[Array, Array]:
        model, typical, fn = self.model, self.frame.typical, site["fn"]
        sd = self.parameters.stretched(self.parameters.prior_scale)
        centre = model.prior_mean + self.parameters.prior_mean
        scales = self.placed["task_scale"][0][:, None] if model.has_task_scales else 1.0
        mean = self.parameters.prior_mean * self.ones
        mean += apply(model.prior_whitener, (fn.loc - centre) / scales)
        weight = (typical.noise_sds / self.parameters.noise_sds) ** 2
        if self.frame.arm_shares is not None:
            weight = apply_transposed(self.frame.arm_shares, weight)
        rewards = self._of_rewards("theta", typical.prior_mean * self.ones, weight)
        choices = None
        if self._has_choices:
            sds = jnp.pad(
                self._shared_sds, (0, len(self.beliefs.cell_task) - len(self._shared_sds))
            )
            of_cells = self._of_cells.through(self.parameters.stretched(sds[:, None]))
            choices = of_cells.summed(self.beliefs.cell_task, model.num_tasks)
        affine = Affine.given(mean, sd, rewards, self._with_answers("theta", choices), self.level)
        self.theta_sd = sd * affine.scale
        standard, volume = self.move("theta", mean, affine)
        self.gap = mean + sd * standard
        theta = fn.loc + scales * apply(model.prior_root, sd * standard)
        volume += jnp.log(jnp.broadcast_to(scales * sd, theta.shape)).sum()
        volume += model.num_tasks * log_determinant(model.prior_root)
        return theta, fn.log_prob(theta).sum() + volume

    def _shared_error(self, site: handlers.Message) -> tuple[Array, Array]:
        count = len(self._shared_sds)
        mean = take_rows(self.gap, self.beliefs.cell_task[:count])
        choices = None
        if self._has_choices:
            choices = Message(*(x[:count] for x in self._of_cells))
        sds = self.parameters.stretched(self._shared_sds[:, None])
        affine = Affine.given(mean, sds, None, choices, self.level)
        standard, volume = self.move("shared_error", mean, affine)
        return standard, site["fn"].log_prob(standard).sum() + volume

    def _error(self, site: handlers.Message) -> tuple[Array, Array]:
        whitener = self.beliefs.whitener
        mean = apply(whitener, site["infer"]["centre"] - self.model.prior_mean)
        level = apply(whitener, self.beliefs.level)
        beta, slope, _, _ = self._of_holders
        logits = slope * mean
        if self.frame.unlogged is not None and self.beliefs.follow_prior:
            logits += (beta - slope) * self._leans_of_holders
        affine = Affine.given(logits, beta * site["infer"]["scale"], None, self._of_beliefs, level)
        standard, volume = self.move("error", mean, affine)
        return standard, site["fn"].log_prob(standard).sum() + volume

    def turned(self, z: Sample, sign: int) -> Sample:
        """θ's and the shared error's coordinates, rotated so that only the first moves their sum.

        The choices see nothing else, and so do not hold `bias` wherever those coordinates are.
        """
        # That needs one group, which chose in every task.
        if self.model.num_groups != 1 or self.shapes.get("shared_error") != self.shapes["theta"]:
            return {}
        first, second = z["theta"], z["shared_error"]
        sd = self.parameters.stretched(self._usual_bias)
        cosine = self.theta_sd * lax.rsqrt(1 + self._of_cells.precision[: len(first)] * sd**2)
        length = lax.rsqrt(cosine**2 + sd**2)
        cosine, sine = cosine * length, sign * sd * length
        return {
            "theta": cosine * first - sine * second,
            "shared_error": sine * first + cosine * second,
        }

    @property
    def _has_choices(self) -> bool:
        return bool(len(self.beliefs.expert))

    @cached_property
    def _shared_sds(self) -> Float[Array, " shared"]:
        return take_rows(self._usual_bias, self.beliefs.cell_group)

    @cached_property
    def _usual_bias(self) -> Float[Array, " G"]:
        """The sd of a group's error, as a usual expert shares it."""
        sds = self.parameters.prior_scale * self.parameters.bias
        if "conformity" not in self.parameters.personal:
            return sds
        return sds * jnp.exp(
            (self.weights * jnp.log(self.parameters.personal["conformity"] + 1e-3)).sum()
        )

    @cached_property
    def _of_holders(self) -> "_Holders":
        model, parameters = self.model, self.parameters
        attenuation = tasks.attenuation(decisiveness(model, parameters))
        columns = [self.person.beta, jnp.log(attenuation), self.spread]
        if self.frame.unlogged is not None:
            shown = learning.responses(model, parameters).shown
            columns += [shown, parameters.personal["haste"], self.sd * attenuation]
        holder = self.beliefs.expert[: self.beliefs.num_drawn]
        table = take_rows(jnp.stack(columns, 1), holder)
        beta, log_attenuation, spread, *of_learning = table.T[..., None]
        if self.frame.unlogged is None:
            return _Holders(beta, beta, log_attenuation, spread)
        weight, novelty = self.frame.unlogged
        shown, haste, attenuated_sd = of_learning
        learned = shown * weight * learning.hastening(novelty, haste)
        # What they learn makes their softmax a wall, as β does.
        log_attenuation += jnp.log(tasks.attenuation(learned * attenuated_sd))
        return _Holders(beta, beta + learned, log_attenuation, spread)

    @cached_property
    def _leans_of_holders(self) -> Array:
        if self.leans is None:
            return jnp.zeros(())
        return take_rows(self.leans, self.beliefs.expert[: self.beliefs.num_drawn])

    @cached_property
    def _of_beliefs(self) -> Message:
        """Of their logits."""
        # A decisive expert's softmax is a wall, which holds a belief no tighter as β grows.
        firmness = jax.nn.sigmoid(self.frame.firmness)[:, None]
        slope = jnp.exp(self._of_holders.log_attenuation * firmness)
        return _message(self.frame.stand_ins["error", "choices"], slope)

    @cached_property
    def _of_cells(self) -> Message:
        """Beliefs pass their own messages on if they can. All others share one for each cell.

        The choices show θ plus the choosers' leans, so the messages allow for those.
        """
        beliefs, parts = self.beliefs, []
        if (pooled := self._of_choices("cells", self.usual_slope)) is not None:
            if self.leans is not None:
                pooled = pooled.less(apply_transposed(self.leans, self.weights))
            parts.append(pooled)
        if beliefs.num_drawn and beliefs.follow_prior:
            drawn = slice(beliefs.num_drawn)
            beta, slope, _, spread = self._of_holders
            own = self._of_beliefs.through(self.parameters.stretched(spread))
            own = own.less(beta * self._leans_of_holders)
            own = Message(own.gradient * slope, own.precision * slope**2)
            parts.append(own.summed(beliefs.cell[drawn], len(beliefs.cell_task)))
        return jax.tree.map(lambda *xs: sum(xs), *parts)

    def _of_rewards(self, name: str, origin: Array, weight: Array | float = 1.0) -> Message | None:
        if (stand_in := self.frame.stand_ins.get((name, "rewards"))) is None:
            return None
        unit = self.frame.typical.prior_scale
        precision = weight * stand_in.precision / unit**2
        if self.frame.units is None:
            return Message(precision * (origin + unit * stand_in.place), precision)
        levels, sds = self.frame.units
        if name == "common":
            return Message(precision * (origin + _usual(sds) * stand_in.place), precision)
        mean, scales = self.parameters.prior_mean, self.placed["task_scale"][0]
        if name == "theta":
            mean, levels = mean * self.ones, levels[:, None] * self.level
            sds, scales = sds[:, None], scales[:, None]
        place = origin + levels + sds * stand_in.place
        return Message(precision * (mean + (place - mean) / scales), precision)

    def _with_answers(self, name: str, choices: Message | None) -> Message | None:
        """Known answers, like choices, cannot see a level that all arms share."""
        if (stand_in := self.frame.stand_ins.get((name, "answers"))) is None:
            return choices
        answers = _message(stand_in, 1 / self.parameters.prior_scale)
        return answers if choices is None else jax.tree.map(jnp.add, choices, answers)

    def _of_choices(self, name: str, slope: Array) -> Message | None:
        stand_in = self.frame.stand_ins.get((name, "choices"))
        return None if stand_in is None else _message(stand_in, slope)


def _usual(sds: Float[Array, " T"]) -> Array:
    return lax.rsqrt((sds**-2).mean())


def _message(stand_in: StandIn, slope: Array) -> Message:
    """Of x, where `slope` x is observed."""
    return Message(stand_in.precision * slope * stand_in.place, stand_in.precision * slope**2)
