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


def seconds_per_decision(make: Callable[..., Any], runs: int = 5, steps: int = 60) -> float:
    """Play with `make(actions)(rng, counts, mean, precision) -> θ`, leaving out each first call.

    Both baselines work on sufficient statistics, so later steps cost the same as these.
    """
    rng, spent = np.random.default_rng(0), 0.0
    for _ in range(runs):
        theta, actions, arms, rewards = draw_problem(rng)
        counts, sample = 1.0 * np.bincount(arms, minlength=NUM_ARMS), make(actions)
        precision, moment = np.eye(DIM) + actions[arms].T @ actions[arms], rewards @ actions[arms]
        for step in range(steps + 1):
            started = time.perf_counter()
            draw = sample(rng, counts, np.linalg.solve(precision, moment), precision)
            spent += (step > 0) * (time.perf_counter() - started)
            action = actions[(actions @ draw).argmax()]
            precision = precision + np.outer(action, action)
            moment = moment + action * (action @ theta + rng.normal())
    return spent / (runs * steps)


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
