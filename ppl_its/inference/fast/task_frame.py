"""The frame for several tasks, whose settings are learned (docs/frames.md).

Each site is drawn given those above it, as if all data below it were one Gaussian observation: its
`Message`. So a site is centred as far as the data hold it, at whatever parameters the chain is.
The frame only places the sites. Their density is the model's own.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import ClassVar, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random
from jax.flatten_util import ravel_pytree
from jaxtyping import Float
from numpyro.optim import Adam

from ppl_its.inference.fast.scales import LogPrecisions
from ppl_its.inference.fast.task_maps import Affine, Message, ParameterMap
from ppl_its.inference.fast.task_sums import TaskSums
from ppl_its.inference.general import Densities
from ppl_its.inference.table_target import Latent, TableTarget
from ppl_its.inference.target import Jumps
from ppl_its.model import handlers, learning, priors, running, tasks
from ppl_its.model.hyperpriors import people
from ppl_its.model.parameters import Parameters
from ppl_its.model.spec import ModelSpec, Sample
from ppl_its.model.supply import Supply
from ppl_its.runtime.diagonal import Diagonal, dense
from ppl_its.runtime.fusing import fused
from ppl_its.runtime.index import add_rows, take_rows
from ppl_its.runtime.linalg import apply, apply_transposed, log_determinant
from ppl_its.runtime.metering import uncounted
from ppl_its.runtime.pytrees import pytree, static

_SITES = ("task_scale", "common", "fashion", "lean", "task_level", "theta", "shared_error", "error")
_PACE = 3.0
_STEPS, _AVERAGED, _FIRST_RATE, _LAST_RATE = 1500, 600, 0.08, 0.015
_FIRST_WIDTH = 0.1
# An expert's share of right answers is shrunk by so many, and differs plainly by so much.
_FEW_ANSWERS, _PLAIN_LEAD = 5.0, 0.1
_LARGE_BIAS = 2.0  # as a score
_HELD = 500  # steps for which a parameter stays at a start that the data gave
_PER_CHOICE = 0.1  # about the Fisher information of one choice in one logit


def serves(spec: ModelSpec, latent: tuple[Latent, ...]) -> bool:
    """Whether the model has a hierarchy over tasks, and no site that the frame cannot place."""
    return spec.has_task_means and spec.is_linear and all(site.name in _SITES for site in latent)


class StandIn(NamedTuple):
    """A Gaussian observation in the place of data.

    Choices observe logits, and rewards θ's entries in units of the typical `prior_scale`.
    """

    place: Array
    precision: Array


class _Learned(NamedTuple):
    """What learning adds to each drawn belief's logits, on average over its decisions."""

    cues: Float[Array, "4 R d"] | None  # at a response of 1, whitened; None if there are features
    unlogged: Float[Array, "R 1"]  # the weight of the rewards that the log lacks


class TaskUnits(NamedTuple):
    """Each task's, as its own rewards show them. Stand-ins for rewards are in these."""

    level: Float[Array, " T"]  # the rewards' mean, less the prior's typical one
    sd: Float[Array, " T"]


@pytree
class TaskFrame:
    """z holds the parameters, and then each of the target's latent sites in turn."""

    parameters: ParameterMap
    stand_ins: dict[tuple[str, str], StandIn]  # by site, and by "choices" or "rewards"
    # In logits, how far each belief's choices show only the order of its values, and not gaps.
    firmness: Float[Array, " R"]
    learned: "_Learned | None"  # None if nobody learns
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
    shift: Array  # what else they have learned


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
        # How each one's choices count in what all of them show.
        weights = frame.per_expert * self.slope**2
        self.weights = weights / jnp.where(weights.any(), weights.sum(), 1.0)
        squares = (frame.per_expert * self.slope**2).sum() / frame.per_expert.sum().clip(1)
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
        affine = Affine.given(mean, sd, rewards, choices, self.level)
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
        beta, slope, _, _, shift = self._of_holders
        logits = slope * mean + shift
        if self.frame.learned is not None and self.beliefs.follow_prior:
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
        columns = [self.person.beta, jnp.log(tasks.attenuation(self.spread)), self.spread]
        learned = self.frame.learned
        if learned is not None:
            columns += learning.responses(self.model, self.parameters)
        holder = self.beliefs.expert[: self.beliefs.num_drawn]
        table = take_rows(jnp.stack(columns, 1), holder).T[..., None]
        (beta, log_attenuation, spread), responses = table[:3], table[3:]
        slope, shift = beta, jnp.zeros(())
        if learned is not None:
            slope += learning.Cues(*responses).shown * learned.unlogged
            if learned.cues is not None:
                shift = (responses * learned.cues).sum(0)
        return _Holders(beta, slope, log_attenuation, spread, shift)

    @cached_property
    def _leans_of_holders(self) -> Array:
        if self.leans is None:
            return jnp.zeros(())
        return take_rows(self.leans, self.beliefs.expert[: self.beliefs.num_drawn])

    @cached_property
    def _of_beliefs(self) -> Message:
        """Of their logits."""
        # A large error makes the softmax a wall, which holds a belief no tighter as β grows.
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
            beta, slope, _, spread, shift = self._of_holders
            own = self._of_beliefs.through(self.parameters.stretched(spread))
            own = own.less(beta * self._leans_of_holders + shift)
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

    def _of_choices(self, name: str, slope: Array) -> Message | None:
        stand_in = self.frame.stand_ins.get((name, "choices"))
        return None if stand_in is None else _message(stand_in, slope)


def _message(stand_in: StandIn, slope: Array) -> Message:
    """Of x, where `slope` x is observed."""
    return Message(stand_in.precision * slope * stand_in.place, stand_in.precision * slope**2)


def learn(target: TableTarget) -> TaskFrame:
    """Maximise the evidence's lower bound for z ~ N(0, I), with one draw at each step."""
    guess = _first_guess(target)
    zeros = {key: StandIn(0 * x.place, 0 * x.place) for key, x in guess.stand_ins.items()}
    start, unravel = ravel_pytree((guess.parameters, guess.firmness, zeros))
    offsets = jax.tree.map(jnp.zeros_like, guess.parameters)._replace(
        offset=guess.parameters.offset
    )
    is_held = ravel_pytree((offsets, 0 * guess.firmness, zeros))[0] != 0

    def frame_at(free: Array) -> TaskFrame:
        parameters, firmness, changes = unravel(free)
        stand_ins = {
            key: StandIn(change.place, guess.stand_ins[key].precision * jnp.exp(change.precision))
            for key, change in changes.items()
        }
        return replace(guess, parameters=parameters, stand_ins=stand_ins, firmness=firmness)

    def loss(free: Array, number: Array) -> Array:
        # Steps come in pairs with opposite draws, which cancels most of their noise.
        z = random.normal(random.fold_in(random.key(0), number // 2), (guess.size,))
        return -frame_at(free).log_density(jnp.where(number % 2, -z, z), target)

    def step(number: Array, carry: tuple[object, Array]) -> tuple[object, Array]:
        state, total = carry
        free = optimiser.get_params(state)
        gradient = jax.grad(loss)(free, number)
        gradient = jnp.where(is_held & (number < _HELD), 0.0, gradient)
        state = optimiser.update(jnp.where(jnp.isfinite(gradient), gradient, 0.0), state)
        return state, total + free * (number >= _STEPS - _AVERAGED)

    optimiser = Adam(lambda at: _FIRST_RATE * (_LAST_RATE / _FIRST_RATE) ** (at / _STEPS), b2=0.99)
    loop = fused(lax.fori_loop, target.is_light)
    _, total = loop(0, _STEPS, step, (optimiser.init(start), 0 * start))
    return frame_at(total / _AVERAGED)


def _first_guess(target: TableTarget) -> TaskFrame:
    """Each stand-in's precision follows from the amount of data behind it."""
    model, beliefs, decisions = target.model, target.model.beliefs, target.decisions
    count = len(beliefs.expert)
    sizes = target.heard_weights() * (1.0 if target.counts is None else target.counts.sum(-1))
    if decisions.belief is not None:
        sizes = add_rows(sizes, decisions.belief, count)
    is_heard, is_lone = 1.0 * (sizes > 0), np.arange(count) >= beliefs.num_drawn
    per_expert = add_rows(is_heard, beliefs.expert, model.num_experts)
    lone = add_rows(is_heard * is_lone, beliefs.expert, model.num_experts)

    precisions = _of_the_rewards(target) if target.rewards.num_rows else {}
    units = None
    if model.has_task_scales:
        units, precisions["task_scale", "rewards"] = _units(target)
    ones = jnp.full(model.dim, _PER_CHOICE)
    # These beliefs have no message of their own in the coordinates of θ.
    if (is_pooled := is_lone | (not beliefs.follow_prior)).any():
        of_cells = add_rows(jnp.sqrt(sizes) * is_pooled, beliefs.cell, len(beliefs.cell_task))
        precisions["cells", "choices"] = of_cells[:, None] * ones
    if count:
        precisions["common", "choices"] = model.num_tasks * ones
    if (answers := target.answers) is not None:  # They tell of θ itself, as rewards do.
        known = add_rows(jnp.ones(len(answers.task)), answers.task, model.num_tasks)
        of_rewards = precisions.get(("theta", "rewards"), 0.0)
        precisions["theta", "rewards"] = of_rewards + ones + known[:, None]
        precisions.setdefault(("common", "rewards"), known.sum() * ones)
    if "fashion" in target.shapes:
        precisions["fashion", "choices"] = ones
    if "lean" in target.shapes:
        precisions["lean", "choices"] = per_expert[:, None] * ones
    if beliefs.num_drawn:
        precisions["error", "choices"] = sizes[: beliefs.num_drawn, None] * ones
    return TaskFrame(
        parameters=ParameterMap.of_width(model, _FIRST_WIDTH)._replace(
            offset=_first_offset(target)
        ),
        stand_ins={key: StandIn(jnp.zeros_like(x), x) for key, x in precisions.items()},
        firmness=jnp.zeros(beliefs.num_drawn),
        learned=_learned(target),
        typical=target.typical,
        per_expert=per_expert,
        lone_share=lone / per_expert.clip(1),
        arm_shares=_arm_shares(target),
        units=units,
        fingerprint=target.fingerprint(),
        size=len(model.places()) + sum(map(math.prod, target.shapes.values())),
    )


def _first_offset(target: TableTarget) -> Float[Array, " n"]:
    """Those who miss the known answers start as the ones who share their group's mistake.

    Votes alone fit as well with θ and the mistake in each other's place. Answers rule that out, but
    it stays a mode, which neither the frame nor a chain could leave.
    """
    model, answers, decisions = target.model, target.answers, target.decisions
    if answers is None or "conformity" not in model.parameter_sites:
        return jnp.zeros(len(model.places()))
    is_answer = add_rows(
        jax.nn.one_hot(answers.arm, decisions.width), answers.task, model.num_tasks
    )
    is_answer = take_rows(is_answer, decisions.task)
    counts = _counts(target)
    right, tried = (
        add_rows((counts * x).sum(1), decisions.expert, model.num_experts)
        for x in (is_answer, is_answer.sum(1, keepdims=True))
    )
    usual = right.sum() / tried.sum().clip(1)
    lead = (right - usual * tried) / (tried + _FEW_ANSWERS)
    scores = -lead / lead.std().clip(_PLAIN_LEAD)
    parts = []
    for cohort, name, at in model.coordinates():
        start = jnp.full(at.stop - at.start, _LARGE_BIAS if name == "bias" else 0.0)
        parts.append(cohort.rows(scores) if name == "conformity" else start)
    return jnp.concatenate(parts)


def _counts(target: TableTarget) -> Float[Array, "N K"]:
    """How often each option was chosen in each row."""
    decisions = target.decisions
    if target.counts is not None:
        return jnp.asarray(target.counts)
    return decisions.weights[:, None] * jax.nn.one_hot(decisions.choice, decisions.width)


def _learned(target: TableTarget) -> _Learned | None:
    model, decisions = target.model, target.decisions
    beliefs, seen = model.beliefs, decisions.experience
    if seen is None:
        return None
    counts = _counts(target)

    def totals(rows: Float[Array, "N n"]) -> Float[Array, "R n"]:
        if decisions.belief is not None:
            rows = add_rows(rows, decisions.belief, len(beliefs.expert))
        return rows[: beliefs.num_drawn]

    sizes = counts.sum(1, keepdims=True)
    size = totals(sizes).clip(1e-300)
    unlogged = counts * (0.0 if seen.unlogged is None else seen.unlogged)
    cues = None
    if isinstance(decisions.options, Diagonal):
        each = learning.cues(model, target.typical, seen, None)
        if model.has_task_scales:  # These are then far from what they are at a scale of 1.
            each = each._replace(shown=0 * each.shown)
        cues = jnp.stack([apply(beliefs.whitener, totals(sizes * x) / size) for x in each])
    return _Learned(cues, totals(unlogged.sum(1, keepdims=True)) / size)


def _units(target: TableTarget) -> tuple[TaskUnits, Float[Array, " T"]]:
    """With the degrees of freedom behind each sd."""
    rows, typical = target.pulls.table(), target.typical
    assert rows.tasks is not None
    total = partial(add_rows, at=rows.tasks, size=target.model.num_tasks)
    weights = target.pulls.weights
    counts = total(weights)
    gaps = rows.rewards - typical.level
    levels = total(weights * gaps) / counts.clip(1e-300)
    squares = weights * (gaps - take_rows(levels, rows.tasks)) ** 2
    if isinstance(target.rewards, TaskSums):
        squares += target.rewards.scatter
    freedom = (counts - 1).clip(0)
    sds = jnp.sqrt((total(squares) + typical.noise_sd**2) / (freedom + 1))
    return TaskUnits(levels, sds), freedom


def _usual(sds: Float[Array, " T"]) -> Array:
    return lax.rsqrt((sds**-2).mean())


def _arm_shares(target: TableTarget) -> Float[Array, "K d"] | None:
    model = target.model
    if model.missed_squares is None:
        return None
    rows, arms = target.pulls.table(), len(model.missed_squares)
    if rows.features is None:
        assert target.actions is not None
        squares = dense(target.actions @ model.prior_root) ** 2
    else:
        squares = add_rows((rows.features @ model.prior_root) ** 2, rows.arms, arms)
    return (squares + 1e-30) / (squares + 1e-30).sum(0)


def _of_the_rewards(target: TableTarget) -> dict[tuple[str, str], Array]:
    """From Σ (a·column)² over each task's pulls, for each column of the prior's root."""
    model, typical, rows = target.model, target.typical, target.pulls.table()
    assert rows.tasks is not None
    weights = target.pulls.weights
    if rows.noise_ratios is not None:
        weights = weights / rows.noise_ratios**2
    if rows.features is None:
        assert target.actions is not None
        width, columns = len(target.actions), target.actions @ model.prior_root
        trials = add_rows(weights, rows.tasks * width + rows.arms, model.num_tasks * width)
        squares = Diagonal(columns.entries**2) if isinstance(columns, Diagonal) else columns**2
        information = trials.reshape(-1, width) @ squares
    else:
        squares = (rows.features @ model.prior_root) ** 2
        information = add_rows(weights[:, None] * squares, rows.tasks, model.num_tasks)
    unit = typical.prior_scale / (typical.noise_sd if model.family.has_noise else 2.0)
    own = information * unit**2
    found = {("theta", "rewards"): own, ("common", "rewards"): (own / (1 + own)).sum(0)}
    if "task_level" in target.shapes:
        found["task_level", "rewards"] = (own / (1 + own)).sum(1)
    return found
