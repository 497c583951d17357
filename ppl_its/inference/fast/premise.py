"""Whether `model/model.py` still says what the sums and the closed forms were derived from.

The model is run on a small problem that has each of its terms, and set against their density as
this folder has it. If someone has changed a term, the general route serves in its place. To bring
the fast route back, teach it the new term, and then write that term here.
"""

import functools

import jax
import numpy as np
from jax import Array, random
from jaxtyping import Float
from scipy.special import log_softmax

from ppl_its.model import running
from ppl_its.model.layout import spec_of
from ppl_its.model.spec import ModelSpec, Sample
from ppl_its.model.supply import Supply
from ppl_its.problem import Bandit, Decisions, Demonstrations, Expert, History, Problem, Table
from ppl_its.problem.experience import PRIOR_PULLS
from ppl_its.runtime.compiling import compiled, float64

_ACTIONS = np.array([[1.0, 0.2], [-0.4, 0.9], [0.3, -1.1]])
_OFFERED = np.array([[True, True, False], [True, True, True]])
_CHOICES, _COUNTS = np.array([1, 2]), np.array([1, 3])
_REWARDS, _NOISE_SD = np.array([0.4, -1.3]), 0.7
_BETA, _LAM = np.array([1.5, -0.6]), np.array([2.0, 0.8])
_BIAS, _LAPSE, _LEAN = np.array([0.0, 0.4]), np.array([0.0, 0.1]), np.array([0.3, -0.2])
_LEARNING = 0.8
# Of θ at the points that are tried, since a change may show only where values are large or small.
_SIZES = np.array([0.01, 1.0, 30.0, 1e4])


@functools.cache
@float64
def model_is_as_derived() -> bool:
    problem = _small_problem()
    rng = np.random.default_rng(0)
    points = {
        "theta": _SIZES[:, None] * rng.normal(size=(len(_SIZES), 2)),
        "shared_error": rng.normal(size=(len(_SIZES), 1, 2)),
        "error": rng.normal(size=(len(_SIZES), 2, 2)),
    }
    table = Table(_ACTIONS, problem.decisions, problem.rows)
    arguments = (spec_of(problem), table, points)
    found = np.array(compiled(_of_the_model, None, *arguments)(*arguments))
    response = _response(arguments[0], problem.decisions)
    derived = [
        _as_derived(*point, response=response) for point in zip(*points.values(), strict=True)
    ]
    return bool(np.allclose(found, derived, rtol=1e-9, atol=0))


def _small_problem() -> Problem:
    experts = [
        Expert(beta=_BETA[0], lam=_LAM[0]),
        Expert(
            beta=_BETA[1],
            lam=_LAM[1],
            bias=_BIAS[1],
            lapse=_LAPSE[1],
            lean=_LEAN,
            learning=_LEARNING,
        ),
    ]
    demos = [
        Demonstrations(_CHOICES, expert=expert, available=_OFFERED, counts=_COUNTS)
        for expert in experts
    ]
    return Problem.of(Bandit(_ACTIONS, noise_sd=_NOISE_SD), demos, History(_CHOICES, _REWARDS))


def _response(spec: ModelSpec, decisions: Decisions) -> Float[np.ndarray, "N K"]:
    """Of the learner's logits to the true values, through the rewards that their log lacks."""
    seen = decisions.take(decisions.spans(2)[1]).with_rows_of_experience().experience
    assert seen is not None
    variance = np.asarray(spec.option_variances)[1, 0, 1] + _NOISE_SD**2 / PRIOR_PULLS
    return _LEARNING / np.sqrt(variance) * np.asarray(seen.unlogged)


def _of_the_model(_: None, spec: ModelSpec, table: Table, points: Sample) -> Array:
    def densities(point: Sample) -> list[Array]:
        supply = Supply(given=point, key=random.key(0))
        running.run(spec, table, supply)
        choices = supply.observations["choices"]
        terms = choices.fn.log_prob(choices.value).sum()  # The others could drown these.
        return [supply.log_density, supply.log_likelihood, terms]

    return jax.numpy.stack(jax.vmap(densities)(points), axis=1)


def _as_derived(
    theta: Float[np.ndarray, " d"],
    shared: Float[np.ndarray, "1 d"],
    error: Float[np.ndarray, "J d"],
    *,
    response: Float[np.ndarray, "N K"],
) -> list[float]:
    beliefs = theta + _BIAS[:, None] * shared + error / _LAM[:, None] + [0 * _LEAN, _LEAN]
    logits = np.repeat((_BETA[:, None] * beliefs @ _ACTIONS.T)[:, None], len(_CHOICES), 1)
    grounds = _ACTIONS @ (theta + _BIAS[1] * shared[0])
    logits[1] += response * (grounds - (_OFFERED @ grounds / _OFFERED.sum(1))[:, None])
    softmax = log_softmax(np.where(_OFFERED, logits, -np.inf), axis=-1)[:, [0, 1], _CHOICES]
    lapse = _LAPSE[1]
    lapsing = np.log((1 - lapse) * np.exp(softmax[1]) + lapse / _OFFERED.sum(1))
    choices = np.stack([softmax[0], lapsing])
    residuals = (_REWARDS - _ACTIONS[_CHOICES] @ theta) / _NOISE_SD
    rewards = _log_normal(residuals) - len(residuals) * np.log(_NOISE_SD)
    prior = _log_normal(theta) + _log_normal(shared) + _log_normal(error)
    return [prior, (choices @ _COUNTS).sum() + rewards, choices.sum()]


def _log_normal(standard: np.ndarray) -> float:
    return -0.5 * ((standard**2).sum() + standard.size * np.log(2 * np.pi))
