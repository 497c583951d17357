"""What an expert's own pulls make of their logits (docs/crowds.md).

    logit = β a·ϑ + learning × shown + novelty × unfamiliar + stay × last + win_stay × last's reward

So ϑ is what they knew beforehand, and choices that only follow the log's rewards tell nothing new.
In a keen learner the first term fades as the rewards come. An expert's `haste` sets how soon an
option stops being unfamiliar, and its rewards are believed.

If rows are shuffled, the cause of a choice can stand in a later row, and the choice would pass for
knowledge. So the logits may also gain `hindsight` × what all the expert's other rows in the task
show. That is a pseudo-likelihood (Besag, 1975), since each row is conditioned on the others. It is
a share of the expert's signal, and so has β's sign: with opposite signs, the two terms would read
the rewards' luck and count it again.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from ppl_its.model import priors
from ppl_its.model.hyperpriors import decisiveness
from ppl_its.model.parameters import Parameters
from ppl_its.model.spec import ModelSpec
from ppl_its.problem.experience import PRIOR_PULLS, with_experience
from ppl_its.problem.table import Decisions, Exposure
from ppl_its.runtime.arrays import AnyArray
from ppl_its.runtime.index import take_rows
from ppl_its.runtime.linalg import row_squares

# In the values' units, about the noise of a reward that has no noise sd, such as a click.
_USUAL_NOISE = 2.0


def with_their_experience(
    spec: ModelSpec, decisions: Decisions, rewards: Float[Array, " N"]
) -> Decisions:
    """`with_experience` if the model has any use for it, while JAX may be tracing."""
    if not spec.has_learning:
        return decisions
    sds = jnp.sqrt(row_squares(spec.prior_root)) if spec.value is None else None
    return with_experience(decisions, rewards, sds, jnp)


class Cues(NamedTuple):
    """What an expert may respond to in each option; or how strongly they do, in logits."""

    shown: Array  # by the logged rewards: its value, less the task's level
    unfamiliar: Array
    last: Array
    last_reward: Array  # from −1 for a poor one to 1 for a good one


def responses(spec: ModelSpec, parameters: Parameters) -> Cues:
    """Each is (J,). Of costs, an expert learns to prefer the low ones."""
    own, sign = parameters.personal, spec.family.sign
    shown = sign * own["learning"] / _early_sd(spec, parameters)
    # Hope for an untried option must be able to outweigh the rewards, however keenly those count.
    unfamiliar = own["novelty"] * jnp.hypot(1.0, own["learning"])
    return Cues(shown, unfamiliar, own["stay"], sign * own["win_stay"])


def fading(spec: ModelSpec, parameters: Parameters) -> Float[Array, " J"]:
    """How far rewards take the place of what an expert knew, and do not just add to it.

    It is 0 for the paper's expert, and about 0.8 for one who weighs both by Bayes' rule.
    """
    squared = parameters.personal["learning"] ** 2
    return squared / (squared + (decisiveness(spec, parameters) / 2) ** 2 + 1e-30)


def _early_sd(spec: ModelSpec, parameters: Parameters) -> Float[Array, " J"]:
    """How far the values that the first few rewards show differ among an expert's options."""
    of_values = priors.believed_sd(spec.variances_at(parameters), parameters.prior_scale, 0.0)
    return jnp.sqrt(of_values**2 + _noise(spec, parameters) ** 2 / PRIOR_PULLS)


def _noise(spec: ModelSpec, parameters: Parameters) -> Array | float:
    return parameters.noise_sd if spec.family.has_noise else _USUAL_NOISE


def cues(
    spec: ModelSpec,
    parameters: Parameters,
    seen: Exposure,
    task: Int[AnyArray, " N"] | None = None,
    offered: Bool[AnyArray, "N ... K"] | None = None,
) -> tuple[Cues, Float[Array, "N ... 1"] | float]:
    """With how far above the prior's level the expert takes their task to lie.

    A reward is good or poor by that level. It follows from the rewards that they have seen, and
    never from the task's true level, which would bend to each whim of theirs.
    """
    own = parameters.own
    shown = _excess(spec, parameters, task, seen.paid, seen.logged)
    surprise = _excess(spec, parameters, task, seen.last_paid, seen.last_logged)

    level: Array | float = 0.0
    if "level_spread" in own:
        total = partial(jnp.sum, axis=-1, where=offered, keepdims=True)
        level = total(shown) / (total(replaced(seen)) + own["level_spread"] ** -2)
        shown -= level * seen.logged
        surprise -= level * seen.last_logged
    found = Cues(
        shown=shown,
        unfamiliar=jnp.asarray(seen.novelty),
        last=jnp.asarray(seen.last),
        last_reward=surprise / (jnp.abs(surprise) + _noise(spec, parameters) / 4),
    )
    return found, level


def _excess(
    spec: ModelSpec,
    parameters: Parameters,
    task: Int[AnyArray, " N"] | None,
    paid: AnyArray,
    logged: AnyArray,
) -> Float[Array, "N ... K"]:
    """How far rewards of the weight `logged` exceed the prior's level, in the values' units."""
    own = parameters.own
    scale = take_rows(own["task_scale"], task)[:, None] if "task_scale" in own else 1.0
    mean = partial(spec.family.mean, xp=jnp)
    usual = mean(jnp.asarray(parameters.level))
    unit = scale * jax.grad(mean)(jnp.asarray(parameters.level))
    return (paid - usual * logged) / unit


def logits(
    spec: ModelSpec,
    parameters: Parameters,
    seen: Exposure,
    expert: Int[AnyArray, " N"] | None,
    task: Int[AnyArray, " N"] | None,
    first: Float[Array, "N ... K"],
    values: Float[Array, "N ... K"] | None,
    offered: Bool[AnyArray, "N ... K"] | None,
) -> Float[Array, "N ... K"]:
    """From the `first` ones, β a·ϑ. Rewards that the log lacks have shown the options' `values`."""
    traits = [parameters.beta, parameters.personal["haste"], fading(spec, parameters)]
    table = take_rows(jnp.stack([*traits, *responses(spec, parameters)], 1), expert)
    beta, haste, fades, *own = jnp.expand_dims(table.T, range(2, 1 + seen.novelty.ndim))
    response = Cues(*own)
    seen = _hastened(seen, haste)
    cue, level = cues(spec, parameters, seen, task, offered)
    shown = cue.shown
    if seen.unlogged is not None and values is not None:
        average = jnp.broadcast_to(values, shown.shape).mean(-1, where=offered, keepdims=True)
        shown += seen.unlogged * (values - average)
    usual = spec.family.sign * beta * spec.family.appeal(parameters.level + level, parameters)
    found = (
        first
        - fades * replaced(seen) * (first - usual)
        + response.shown * shown
        + response.unfamiliar * cue.unfamiliar
        + response.last * cue.last
        + response.last_reward * cue.last_reward
    )
    if "hindsight" not in parameters.personal:
        return found
    in_hindsight = cue.shown  # A forecast has only the earlier rows.
    if seen.hindsight_paid is not None and seen.hindsight_logged is not None:
        in_hindsight = _excess(spec, parameters, task, seen.hindsight_paid, seen.hindsight_logged)
        in_hindsight -= level * seen.hindsight_logged
    keenness = spec.family.sign * parameters.personal["hindsight"] / _early_sd(spec, parameters)
    return found + take_rows(keenness, expert)[:, None] * in_hindsight


def replaced(seen: Exposure) -> Float[AnyArray, "N ... K"]:
    """A belief gives way only to logged rewards. Its error stays, to stand for the others' luck."""
    return 1 - seen.novelty - (0.0 if seen.unlogged is None else seen.unlogged)


def hastening(novelty: AnyArray, haste: Array) -> Array:
    """The factor on a reward's weight, if what they knew is worth only κ exp(−haste) pulls."""
    return 1 / (1 - (1 - jnp.exp(-haste)) * novelty)


def _hastened(seen: Exposure, haste: Float[Array, "N ... 1"]) -> Exposure:
    factor = hastening(seen.novelty, haste)
    return seen._replace(
        novelty=jnp.exp(-haste) * factor * seen.novelty,
        logged=factor * seen.logged,
        unlogged=None if seen.unlogged is None else factor * seen.unlogged,
        paid=factor * seen.paid,
    )
