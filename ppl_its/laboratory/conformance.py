"""The checks that every built-in sampler passes, for a sampler of your own."""

from collections.abc import Iterator
from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random
from jax.extend.core import ClosedJaxpr
from jaxtyping import Float
from numpyro.diagnostics import effective_sample_size
from scipy.special import log_softmax, softmax

from ppl_its.inference.rewards import Rewards
from ppl_its.inference.target import Target
from ppl_its.inference.targets import target_of
from ppl_its.problem import Bandit, Demonstrations, Expert, Problem, Rows, checks
from ppl_its.runtime.compiling import compiled, float64, to_numpy, tracing
from ppl_its.runtime.keys import of_constants
from ppl_its.runtime.seeds import as_key, seed_words
from ppl_its.samplers.chains import run_chains
from ppl_its.samplers.contract import Adapter, Sampler
from ppl_its.samplers.registry import resolve

# Ten arms on a circle. The expert favours the first, and the rewards that follow favour the third.
_ANGLES = 2 * np.pi * np.arange(10) / 10
_ACTIONS = np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], axis=1)
_BETA = 2.0
_LAM = 3.0
_CHOSEN = np.array([0, 0, 1, 0, 9, 0, 1, 0, 9, 8])
_PULLED = np.arange(200) % 10
_REWARDS = _ACTIONS[_PULLED] @ np.array([0.4, 1.2]) + np.sin(np.arange(200))

_CHAINS = 4
_MAX_Z = 4.5
_MIN_ESS = 100

Failure = tuple[str, str]  # the check's name, and the reason
Chains = Float[np.ndarray, "chain draw d"]


class Answer(NamedTuple):
    """A posterior of θ, as weighted draws."""

    theta: Float[np.ndarray, "n d"]
    weights: Float[np.ndarray, " n"]

    @property
    def mean(self) -> Float[np.ndarray, " d"]:
        return self.weights @ self.theta

    @property
    def sd(self) -> Float[np.ndarray, " d"]:
        return np.sqrt(self.weights @ (self.theta - self.mean) ** 2)


@float64
def check_sampler(sampler: str | Sampler, *, num_draws: int = 1000, seed: int = 0) -> None:
    """Raise an `AssertionError` that names each way in which `sampler` breaks the contract.

    The problem has d = 2, Gaussian rewards and one expert of known competence. The sampler runs on
    it as `fit` would run it, and then, through `online()` if it has that, while rewards arrive.
    Unless it is `approximate`, its draws must agree with an answer found without this package's
    model, to within Monte Carlo error.

    Args:
        sampler: a name, or an object with `init` and `draw`.
        num_draws: draws in each of four chains. More find smaller errors.
        seed: the same seed gives the same verdict.
    """
    adapter = resolve(sampler)
    key = as_key(seed_words(checks.integer(seed, "seed", 0)))
    num_draws = checks.integer(num_draws, "num_draws", 100)
    demos = Demonstrations(_CHOSEN, expert=Expert(beta=_BETA, lam=_LAM))
    target = target_of(Problem.of(Bandit(_ACTIONS), demos))
    adapter.check(target)
    online = adapter.online()

    failures = []
    for variant in dict.fromkeys([adapter, online]):
        failures += _attempt("works under jit and vmap", _check_trace(variant, key, target))
    # Draws from a sampler of the wrong form would only repeat those failures in worse words.
    if not failures:
        failures += _attempt("works under scan", _check_fit(adapter, target, num_draws, seed))
        failures += _attempt("works online", _check_online(online, target, num_draws, key))
    if failures:
        lines = [f"- {name}: {reason}" for name, reason in dict(failures).items()]
        raise AssertionError("\n".join([f"{adapter.name} failed these checks:", *lines]))


def _attempt(name: str, check: Iterator[Failure]) -> list[Failure]:
    try:
        return list(check)
    except Exception as error:  # A user's code can raise anything.
        return [(name, f"{type(error).__name__}: " + str(error).strip().partition("\n")[0])]


def _check_trace(adapter: Adapter, key: Array, target: Target) -> Iterator[Failure]:
    """What can be seen without running anything."""

    def first_draw(key: Array, target: Target) -> tuple[object, object, object]:
        before = adapter.sampler.init(key, target)
        sample, after, _ = adapter.sampler.draw(key, before, target)
        return before, sample, after

    batch = jax.tree.map(lambda x: jnp.stack([x, x]), (key, target))
    with tracing:
        one, shapes = jax.make_jaxpr(jax.vmap(first_draw), return_shape=True)(*batch)
        other = jax.make_jaxpr(jax.vmap(first_draw))(*batch)
    if _contents(one) != _contents(other):
        yield "is pure", "two calls differ; take all randomness from the key, and change no object"

    before, sample, after = shapes
    expected = {"theta": (target.dim,), "belief": (1, target.dim)}
    if not isinstance(sample, dict):
        yield "site names and shapes", f"the sample must be a dict of the sites {expected}"
        return
    found = {name: x.shape[1:] for name, x in sample.items()}
    if "theta" not in found or not found.items() <= expected.items():
        yield "site names and shapes", f"found {found}, where the model has {expected}"
    if narrow := [name for name, x in sample.items() if x.dtype != np.float64]:
        yield "float64", f"{', '.join(narrow)} has another type"
    if _structure(before) != _structure(after):
        advice = "draw must return a state of the structure, shapes and types of init's"
        yield "stable state", advice


def _check_fit(adapter: Adapter, target: Target, count: int, seed: int) -> Iterator[Failure]:
    run = partial(run_chains, adapter, target, num_chains=_CHAINS, seed=seed)
    first = run(num_draws=count)[0]["theta"]
    again = run(num_draws=50)[0]["theta"]
    if not np.array_equal(first[:, :50], again):
        yield "is deterministic", "the same keys gave different draws"
    if np.array_equal(first[0], first[1]):
        yield "different keys differ", "two chains gave the same draws"
    answer = _answer(with_rewards=False)
    # Without the choices, the mean would be the prior's, which is zero.
    if np.linalg.norm(first.mean((0, 1)) - answer.mean) > 0.5 * np.linalg.norm(answer.mean):
        yield "uses the choices", _contrast(first, answer)
    if not adapter.approximate:
        yield from _check_agreement("agrees with the posterior", first, answer)


def _check_online(adapter: Adapter, target: Target, count: int, key: Array) -> Iterator[Failure]:
    arguments = (target, np.arange(len(_PULLED) + count))
    program = compiled(_stream, adapter, key, *arguments)
    theta = np.stack([to_numpy(program(k, *arguments)) for k in random.split(key, _CHAINS)])
    during, after = np.split(theta, [len(_PULLED)], axis=1)
    if not np.isfinite(theta).all():
        yield "follows new rewards", "some draws were not finite"
        return
    if (still := (during[:, 1:] == during[:, :-1]).all(-1).mean()) > 0.25:
        advice = "recompute any stored density, and take enough steps for a fresh draw"
        yield "does not freeze", f"{still:.0%} of draws repeated the last one; {advice}"
    answer = _answer(with_rewards=True)
    gap = (after.mean((0, 1)) - answer.mean) / answer.sd
    ratio = after.std((0, 1)) / answer.sd
    if np.abs(gap).max() > 1 or ratio.max() > 2:
        yield "follows new rewards", _contrast(after, answer)
    elif not adapter.approximate:
        yield from _check_agreement("agrees with the posterior online", after, answer)


def _stream(adapter: Adapter, key: Array, target: Target, times: Array) -> Array:
    """θ at each time. One reward arrives after each draw, for as long as there are any."""

    def step(carry: tuple[object, Rewards], time: Array) -> tuple[tuple[object, Rewards], Array]:
        state, rewards = carry
        now = target.with_rewards(rewards)
        sample, state, _ = adapter.draw(random.fold_in(draw_key, time), state, now)
        arm = jnp.asarray(_PULLED)[time]
        pull = Rows(arm[None], jnp.asarray(_REWARDS)[time][None], None)
        more = rewards.add(pull, jnp.asarray(_ACTIONS))
        rewards = jax.tree.map(lambda a, b: jnp.where(time < len(_PULLED), a, b), more, rewards)
        return (state, rewards), sample["theta"]

    init_key, draw_key = random.split(key)
    return lax.scan(step, (adapter.init(init_key, target), target.rewards), times)[1]


def _check_agreement(name: str, theta: Chains, answer: Answer) -> Iterator[Failure]:
    def moments(theta: np.ndarray) -> np.ndarray:
        gap = theta - answer.mean
        return np.concatenate([gap, gap**2, gap.prod(-1, keepdims=True)], axis=-1)

    found = moments(theta)
    expected = moments(answer.theta)
    with np.errstate(invalid="ignore", divide="ignore"):
        ess = np.nan_to_num(effective_sample_size(found))
    ess = np.where(ess < 0, theta[..., 0].size, ess)
    if ess.min() < _MIN_ESS:
        yield name, f"{ess.min():.0f} effective draws are too few to tell; raise num_draws"
        return
    truth = answer.weights @ expected
    variance = found.var((0, 1)) / ess + answer.weights**2 @ (expected - truth) ** 2
    if (z := np.abs((found.mean((0, 1)) - truth) / np.sqrt(variance)).max()) > _MAX_Z:
        yield name, f"a moment is {z:.1f} standard errors off: {_contrast(theta, answer)}"


@cache
def _answer(*, with_rewards: bool) -> Answer:
    """By importance sampling from the posterior without the choices."""
    used = len(_PULLED) if with_rewards else 0
    design = _ACTIONS[_PULLED[:used]]
    covariance = np.linalg.inv(np.eye(2) + design.T @ design)
    rng = np.random.default_rng(0)
    theta = rng.multivariate_normal(covariance @ design.T @ _REWARDS[:used], covariance, 400_000)
    belief = theta + rng.standard_normal(theta.shape) / _LAM
    log_chances = log_softmax(_BETA * belief @ _ACTIONS.T, axis=1)
    return Answer(theta, softmax(log_chances[:, _CHOSEN].sum(1)))


def _contrast(theta: Chains, answer: Answer) -> str:
    return (
        f"theta has mean {theta.mean((0, 1)).round(3)} and sd {theta.std((0, 1)).round(3)}, "
        f"where the posterior has {answer.mean.round(3)} and {answer.sd.round(3)}"
    )


def _structure(tree: object) -> object:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [(x.shape, x.dtype) for x in leaves]


def _contents(traced: ClosedJaxpr) -> object:
    """A traced program's operations, and all the numbers that it holds."""
    return [step.primitive.name for step in traced.eqns], of_constants(traced)
