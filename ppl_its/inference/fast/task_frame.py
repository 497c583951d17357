"""The frame for several tasks, whose settings are learned (docs/frames.md).

Each site is drawn given those above it, as if all data below it were one Gaussian observation: its
`Message`. So a site is centred as far as the data hold it, at whatever parameters the chain is.
"""

import math
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.stats import norm

from ppl_its.inference.fast.task_maps import Affine, Message, ParameterMap
from ppl_its.inference.fast.task_statistics import Held
from ppl_its.inference.target import Jumps
from ppl_its.model import records, running, tasks
from ppl_its.model.model import people
from ppl_its.model.parameters import Parameters
from ppl_its.model.spec import Sample
from ppl_its.runtime.linalg import apply, apply_transposed, pytree, static

if TYPE_CHECKING:
    from ppl_its.inference.fast.task_evidence import TaskEvidence, Unfolded

_PACE = 3.0


@pytree
class TaskFrame:
    """z holds the parameters, and then each of the evidence's `shapes` in turn."""

    parameters: ParameterMap
    # By site and source: the place and the precision of an observation. Choices observe logits, and
    # rewards θ's entries in units of `typical.prior_scale`. None in the model's own coordinates.
    observations: dict[tuple[str, str], tuple[Array, Array]] | None
    # (P,) logits: how far each belief's choices show only the order of its values, and not gaps
    firmness: Array
    typical: Parameters
    per_expert: Array  # (J,): how many beliefs each has
    lone_share: Array  # (J,): of those
    size: int = static()
    is_log_concave: ClassVar[bool] = False
    jumps: ClassVar[Jumps] = ()

    @classmethod
    def plain(cls, evidence: "TaskEvidence") -> "TaskFrame":
        model = evidence.model
        size = len(model.places()) + sum(map(math.prod, evidence.shapes.values()))
        typical = running.constrain(model, jnp.zeros(len(model.places())))[0]
        lone, repeated = (
            jnp.zeros(model.num_experts) if x is None else x.expert.add(jnp.ones(len(x)))
            for x in (evidence.lone, evidence.repeated)
        )
        firmness = jnp.zeros(len(evidence.repeated or ()))
        counts = lone + repeated, lone / (lone + repeated).clip(1)
        return cls(ParameterMap.zeros(model), None, firmness, typical, *counts, size)

    @property
    def coordinates(self) -> str:
        return "model" if self.observations is None else "whitened"

    @property
    def is_learned(self) -> bool:
        """Whether a draw of N(0, I) is near one of the posterior, so a chain may start there."""
        return self.observations is not None

    def pace(self, evidence: "TaskEvidence") -> np.ndarray:
        """(size,): factors on a chain's inverse mass.

        The tasks' many entries set the step size and the length of a path. So what they all share
        can move faster at little cost, and it must, since they hold it back together.
        """
        sizes = {name: math.prod(shape) for name, shape in evidence.shapes.items()}
        shared = np.repeat([name in ("common", "lean") for name in sizes], list(sizes.values()))
        return np.where(np.r_[np.ones(len(self.parameters.offset)), shared], _PACE, 1.0)

    @property
    def fingerprint(self) -> Array:
        return jnp.zeros(2)

    def log_density(self, z: Array, evidence: "TaskEvidence") -> Array:
        found, parameters, density = self._constrain(z, evidence)
        return density + evidence.log_likelihood_at(found, parameters)

    def log_prior(self, z: Array, evidence: "TaskEvidence") -> Array:
        return self._constrain(z, evidence)[2]

    def log_likelihood(self, z: Array, evidence: "TaskEvidence") -> Array:
        return evidence.log_likelihood_at(*self._constrain(z, evidence)[:2])

    def sample(self, z: Array, evidence: "TaskEvidence") -> Sample:
        return evidence.sample(*self._constrain(z, evidence)[:2])

    def position(self, sample: Sample, evidence: "TaskEvidence", key: Array | None = None) -> Array:
        found, parameters, _ = evidence.at_sample(sample)
        conditional, parts, widths = _Conditionals(self, evidence, parameters), {}, {}

        def note(name: str, mean: Array, sd: Array) -> Array:
            affine = conditional(name, mean, sd)
            parts[name], widths[name] = affine.inverse(found.standard[name]), sd * affine.scale
            return conditional.noted(name, sd, found.standard[name])

        evidence.unfold(parameters, note)
        parts |= conditional.turned(parts, widths["theta"], -1)
        first = self.parameters.inverse(running.standardise(evidence.model, sample))
        return jnp.concatenate([first, *(parts[name].ravel() for name in evidence.shapes)])

    def _constrain(
        self, z: Array, evidence: "TaskEvidence"
    ) -> tuple["Unfolded", Parameters, Array]:
        start, parts = len(self.parameters.offset), {}
        standard = self.parameters(z[:start])
        parameters, density = running.constrain(evidence.model, standard)
        for name, shape in evidence.shapes.items():
            end = start + math.prod(shape)
            parts[name], start = z[start:end].reshape(shape), end
        conditional, terms = (
            _Conditionals(self, evidence, parameters),
            [self.parameters.log_width.sum()],
        )

        def place(name: str, mean: Array, sd: Array) -> Array:
            affine = conditional(name, mean, sd)
            if name == "theta":
                parts.update(conditional.turned(parts, sd * affine.scale, 1))
            value, volume = affine(parts[name])
            terms.append(volume + norm.logpdf(value).sum())
            return conditional.noted(name, sd, value)

        found = evidence.unfold(parameters, place)
        return found, parameters, density + sum(terms)


class _Conditionals:
    """Each site's `Affine` at one value of the parameters, asked for from the top down."""

    def __init__(self, frame: TaskFrame, evidence: "TaskEvidence", parameters: Parameters) -> None:
        self.frame, self.evidence, self.parameters = frame, evidence, parameters
        model, self.person = evidence.model, people(evidence.model, parameters)
        # How far an expert's logits follow θ.
        self.spread = spread = self.person.beta * self.person.error_scale
        self.slope = self.person.beta * records.attenuation(spread, frame.lone_share)
        squares = (frame.per_expert * self.slope**2).sum() / frame.per_expert.sum().clip(1)
        self.usual_slope, self.held = jnp.sqrt(squares + 1e-300), evidence.held
        self.level = apply(model.prior_whitener, evidence.level)
        self.origin = frame.typical.prior_mean * apply(model.prior_whitener, jnp.ones(model.dim))
        self.leans: Array | None = None

    def noted(self, name: str, sd: Array, value: Array) -> Array:
        """The choices show θ plus the choosers' leans, so later messages allow for those."""
        if name == "lean":
            self.leans = sd * value
        return value

    def __call__(self, name: str, mean: Array, sd: Array) -> Affine:
        evidence, level, typical = self.evidence, self.level, self.frame.typical
        if self.frame.observations is None:
            return Affine(0.0, 1.0, None, None)
        rewards = choices = None
        if (name, "rewards") in self.frame.observations:
            rewards = self._message(name, "rewards", 1 / typical.prior_scale)
            origin = typical.prior_mean if name == "task_level" else self.origin
            weight = (typical.noise_sd / self.parameters.noise_sd) ** 2 if name == "theta" else 1.0
            gradient = rewards.gradient + rewards.precision * origin
            rewards = Message(weight * gradient, weight * rewards.precision)
        if name == "common" and self.held:
            choices = self._message(name, "choices", self.usual_slope)
        elif name == "lean":
            choices = self._message(name, "choices", self.slope[:, None])
        elif name == "theta" and self.held:
            sds = evidence.cell_group.take(
                tasks.scales_of(evidence.model, self.parameters).shared_error
            )
            sds = jnp.pad(sds, (0, len(evidence.cell_task.at) - len(sds)))
            choices = Message(*map(evidence.cell_task.add, self._of_cells.through(sds[:, None])))
        elif name == "shared_error" and self.held:
            choices = Message(*(x[: len(mean)] for x in self._of_cells))
        elif name == "error" and evidence.repeated is not None:
            choices = self._of_beliefs
            level = apply(evidence.error_roots[1], evidence.level)
        return Affine.given(mean, sd, rewards, choices, level)

    def turned(self, z: Sample, theta_sd: Array, sign: int) -> Sample:
        """θ's and the shared error's coordinates, rotated so that only the first moves their sum.

        The choices see nothing else, and so do not hold `bias` wherever those coordinates are.
        """
        evidence = self.evidence
        is_one_group = evidence.model.num_groups == 1 and "shared_error" in z
        if not (self.frame.is_learned and self.held and is_one_group):
            return {}
        first, second = z["theta"], z["shared_error"]
        if first.shape != second.shape:  # Nobody chose in some task.
            return {}
        sd = tasks.scales_of(evidence.model, self.parameters).shared_error
        cosine = theta_sd * lax.rsqrt(1 + self._of_cells.precision[: len(first)] * sd**2)
        length = lax.rsqrt(cosine**2 + sd**2)
        cosine, sine = cosine * length, sign * sd * length
        return {
            "theta": cosine * first - sine * second,
            "shared_error": sine * first + cosine * second,
        }

    @cached_property
    def _of_beliefs(self) -> Message:
        held = self.evidence.repeated
        assert held is not None
        # A large error makes the softmax a wall, which holds a belief no tighter as β grows.
        damping = held.expert.take(jnp.log(records.attenuation(self.spread)))
        damping = jnp.exp(damping * jax.nn.sigmoid(self.frame.firmness))
        slope = held.expert.take(self.person.beta) * damping
        return self._message("error", "choices", slope[:, None])

    @cached_property
    def _of_cells(self) -> Message:
        """Beliefs pass their own messages on if they can. All others share one for each cell."""
        evidence, parts = self.evidence, []
        if without_messages(evidence):
            parts.append(self._message("cells", "choices", self.usual_slope))
            if self.leans is not None:
                weights = self.frame.per_expert * self.slope**2
                weights /= jnp.where(weights.any(), weights.sum(), 1.0)
                parts[-1] = parts[-1].less(apply_transposed(self.leans, weights))
        if (held := evidence.repeated) is not None and evidence.errors_follow_prior:
            own = self._of_beliefs.through(held.expert.take(self.person.error_scale)[:, None])
            own = own if self.leans is None else own.less(held.expert.take(self.leans))
            parts.append(Message(*map(held.cell.add, own)))
        return Message(*map(sum, zip(*parts, strict=True)))

    def _message(self, name: str, source: str, slope: Array) -> Message:
        """Of x, where `slope` x is observed."""
        assert self.frame.observations is not None
        place, precision = self.frame.observations[name, source]
        return Message(precision * slope * place, precision * slope**2)


def without_messages(evidence: "TaskEvidence") -> list[Held]:
    """The beliefs that have no message of their own in the coordinates of θ."""
    return [x for x in evidence.held if x is evidence.lone or not evidence.errors_follow_prior]
