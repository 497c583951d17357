"""What the package is timed against: two obvious implementations, each at its best."""

import time
from collections.abc import Callable
from typing import Any

import cvxpy as cp
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import NUTS

NUM_ARMS, DIM, NUM_DEMOS, BETA, LAM = 20, 5, 10, 5.0, 10.0


def draw_problem(rng: np.random.Generator, lam: float = LAM) -> tuple[np.ndarray, ...]:
    """θ, actions, and an expert's arms and rewards."""
    actions = rng.normal(size=(NUM_ARMS, DIM))
    actions /= np.linalg.norm(actions, axis=1, keepdims=True)
    theta = rng.normal(size=DIM)
    logits = BETA * actions @ (theta + rng.normal(size=DIM) / lam)
    arms = (logits + rng.gumbel(size=(NUM_DEMOS, NUM_ARMS))).argmax(1)
    return theta, actions, arms, actions[arms] @ theta + rng.normal(size=NUM_DEMOS)


def seconds_per_decision(
    make: Callable[..., Any], runs: int = 5, horizon: int = 1000, every: int = 20
) -> float:
    """The mean time of `make(actions)(rng, counts, mean, precision) -> θ`, less each first call.

    It is timed at steps spread through whole runs. Conjugate Thompson sampling plays those between.
    """
    rng, seconds = np.random.default_rng(0), []
    for _ in range(runs):
        theta, actions, arms, rewards = draw_problem(rng)
        counts, sample = 1.0 * np.bincount(arms, minlength=NUM_ARMS), make(actions)
        precision, moment = np.eye(DIM) + actions[arms].T @ actions[arms], rewards @ actions[arms]
        sample(rng, counts, np.linalg.solve(precision, moment), precision)
        for step in range(horizon):
            mean = np.linalg.solve(precision, moment)
            if step % every == every // 2:
                started = time.perf_counter()
                sample(rng, counts, mean, precision)
                seconds.append(time.perf_counter() - started)
            draw = rng.multivariate_normal(mean, np.linalg.inv(precision))
            action = actions[(actions @ draw).argmax()]
            precision = precision + np.outer(action, action)
            moment = moment + action * (action @ theta + rng.normal())
    return float(np.mean(seconds))


def cvxpy_bootstrap(actions: np.ndarray) -> Callable[..., np.ndarray]:
    """Eq. 5.1, parametrised so that CVXPY compiles it once."""
    theta, belief = cp.Variable(DIM), cp.Variable(DIM)
    factor, total = cp.Parameter((DIM, DIM)), cp.Parameter(nonneg=True)
    target, shift, chosen = (cp.Parameter(DIM) for _ in range(3))
    loss = cp.sum_squares(factor @ theta - target) + LAM**2 * cp.sum_squares(belief - theta - shift)
    loss += 2 * (total * cp.log_sum_exp(BETA * actions @ belief) - BETA * chosen @ belief)
    problem = cp.Problem(cp.Minimize(loss))

    def sample(rng: Any, counts: np.ndarray, mean: np.ndarray, precision: np.ndarray) -> np.ndarray:
        weights = rng.gamma(counts)
        factor.value = np.linalg.cholesky(precision).T
        target.value = factor.value @ mean + rng.normal(size=DIM)
        shift.value = rng.normal(size=DIM) / LAM
        total.value, chosen.value = weights.sum(), weights @ actions
        problem.solve(cp.CLARABEL, enforce_dpp=True)
        return theta.value

    return sample


def centred_model(actions: Any, counts: Any, mean: Any, precision: Any, lam: float = LAM) -> None:
    """Eqs. 2.1 and 3.1 as one would first write them, with the rewards already absorbed."""
    belief = theta = numpyro.sample("theta", dist.Normal().expand([DIM]).to_event(1).mask(False))
    # Written out, since a MultivariateNormal would factorise the precision at every gradient.
    numpyro.factor("prior_and_rewards", -0.5 * (theta - mean) @ precision @ (theta - mean))
    if np.isfinite(lam):
        belief = numpyro.sample("belief", dist.Normal(theta, 1 / lam).to_event(1))
    numpyro.factor("choices", counts @ jax.nn.log_softmax(BETA * actions @ belief))


def plain_chain(key: Any, data: tuple, lam: float, num_warmup: int, num_draws: int) -> tuple:
    """θ and the gradients spent, for each draw of NumPyro's NUTS with its defaults."""
    kernel, arguments = NUTS(lambda *data: centred_model(*data, lam)), data
    state = kernel.init(key, num_warmup, model_args=arguments, model_kwargs={})

    def step(state: Any, _: None) -> tuple:
        state = kernel.sample(state, arguments, {})
        return state, (state.z["theta"], state.num_steps)

    theta, gradients = jax.lax.scan(step, state, length=num_warmup + num_draws)[1]
    return theta[num_warmup:], gradients[num_warmup:]


compiled_chain = jax.jit(plain_chain, static_argnums=(2, 3, 4))


def numpyro_refit(actions: np.ndarray) -> Callable[..., np.ndarray]:
    """A new fit for every decision, with 200 warm-up steps, all under one `jit`."""

    def sample(rng: Any, *statistics: np.ndarray) -> np.ndarray:
        with jax.enable_x64(True):
            key = jax.random.key(rng.integers(2**31))
            return np.array(compiled_chain(key, (actions, *statistics), LAM, 200, 1)[0][0])

    return sample


def seconds_per_refit(horizon: int, **parts: Any) -> float:
    """The same for five independent arms and a user's parts, with a row for each reward."""

    def model(counts: Any, arms: Any, rewards: Any, seen: Any) -> None:
        prior = parts["prior"](5) if "prior" in parts else dist.Normal().expand([5]).to_event(1)
        theta = numpyro.sample("theta", prior)
        held = parts.get("belief", lambda theta: dist.Normal(theta, 1 / LAM).to_event(1))
        logits, offered = BETA * numpyro.sample("belief", held(theta)), np.ones(5, bool)
        rule = parts.get("choice", lambda logits, _: dist.Categorical(logits=logits))
        numpyro.factor("choices", counts @ rule(logits, offered).log_prob(np.arange(5)))
        pay = parts.get("reward", dist.Normal)(theta[arms])
        numpyro.sample("rewards", pay.mask(seen), obs=rewards)

    @jax.jit
    def refit(key: Any, *data: Any) -> Any:
        kernel = NUTS(model)
        state = kernel.init(key, 200, model_args=data, model_kwargs={})
        return jax.lax.fori_loop(0, 201, lambda _, x: kernel.sample(x, data, {}), state).z["theta"]

    rng, seconds = np.random.default_rng(0), []
    for _ in range(5):
        theta = rng.normal(size=5)
        shown = (BETA * theta + rng.gumbel(size=(NUM_DEMOS, 5))).argmax(1)
        # A learner's pulls go mostly to the best arms.
        arms = np.append(shown, (2 * theta + rng.gumbel(size=(horizon, 5))).argmax(1))
        data = (1.0 * np.bincount(shown, minlength=5), arms, rng.normal(theta[arms]))
        for step in range(horizon // 10, horizon, horizon // 5):
            with jax.enable_x64(True):
                started = time.perf_counter()
                np.array(
                    refit(jax.random.key(step), *data, np.arange(len(arms)) < NUM_DEMOS + step)
                )
            seconds.append(time.perf_counter() - started)
    return float(np.mean(seconds[1:]))
