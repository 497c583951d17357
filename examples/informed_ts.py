"""Informed Thompson sampling in one file, with plain NumPyro and NumPy.

Hao, Jain, Lattimore, Van Roy and Wen, "Leveraging Demonstrations to Improve Online Learning:
Quality Matters", ICML 2023. The numbers of equations and sections are the paper's.

An expert who half knows a bandit has left a short log of choices and rewards. A learner who reads
only the rewards gains little from it. One who also asks why the expert chose so gains a lot.

    python examples/informed_ts.py

prints each learner's regret and draws regret.png, in a few minutes. Nothing here imports ppl_its.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS
from scipy.optimize import minimize
from scipy.special import softmax

ACTIONS = np.eye(5)  # (K, d): five independent arms. Any other matrix makes a linear bandit.
BETA = 5.0  # β, deliberateness: how firmly the expert follows their belief
LAM = 10.0  # λ, knowledgeability: that belief is off by about 1/λ
NUM_DEMOS = 10  # N
HORIZON = 200  # T, which is 1000 in the paper
NUM_RUNS = 30  # and 100 there


class Data(NamedTuple):
    """What a learner knows.

    The rewards have a row for every demonstration and every step from the start. So the shapes
    never change, and JAX compiles each function once. A row of zeros says nothing about θ.
    """

    actions: np.ndarray  # (K, d)
    beta: float
    lam: float
    choices: np.ndarray  # (N,): the index of each arm that the expert chose
    pulled: np.ndarray  # (N + T, d): the action behind each reward, the expert's first
    rewards: np.ndarray  # (N + T,)


# The world (Sections 2 and 6)


def draw_world(rng: np.random.Generator) -> tuple[np.ndarray, Data]:
    """A true θ, and the log of an expert who has a noisy belief ϑ about it."""
    num_arms, dim = ACTIONS.shape
    theta = rng.normal(size=dim)
    belief = rng.normal(theta, 1 / LAM)
    choices = rng.choice(num_arms, NUM_DEMOS, p=softmax(BETA * ACTIONS @ belief))  # Eq. 2.1
    pulled, rewards = np.zeros((NUM_DEMOS + HORIZON, dim)), np.zeros(NUM_DEMOS + HORIZON)
    pulled[:NUM_DEMOS] = ACTIONS[choices]
    rewards[:NUM_DEMOS] = rng.normal(ACTIONS[choices] @ theta)
    return theta, Data(ACTIONS, BETA, LAM, choices, pulled, rewards)


# The exact posterior (Section 3), by NUTS


def model(data: Data) -> None:
    """Eq. 3.1. The choices depend on θ only through the expert's belief, so we sample that too."""
    standard_normal = dist.Normal(jnp.zeros(data.actions.shape[1]), 1.0).to_event(1)
    theta = numpyro.sample("theta", standard_normal)
    # This is ϑ ~ N(θ, I/λ²). Sampling ϑ itself would give NUTS a narrow ridge when λ is large.
    belief = theta + numpyro.sample("error", standard_normal) / data.lam
    with numpyro.plate("demonstrations", len(data.choices)):
        logits = data.beta * data.actions @ belief  # Eq. 2.1
        numpyro.sample("choices", dist.Categorical(logits=logits), obs=data.choices)
    with numpyro.plate("pulls", len(data.rewards)):
        numpyro.sample("rewards", dist.Normal(data.pulled @ theta, 1.0), obs=data.rewards)


@partial(jax.jit, static_argnames="num_draws")
def run_nuts(seed: int, data: Data, num_draws: int) -> jax.Array:
    """(num_draws, d): θ along a new chain."""
    mcmc = MCMC(NUTS(model), num_warmup=100, num_samples=num_draws, progress_bar=False)
    mcmc.run(jax.random.key(seed), data)
    return mcmc.get_samples()["theta"]


def nuts(rng: np.random.Generator, data: Data) -> np.ndarray:
    """One draw of θ. A new chain for each is wasteful, and simple."""
    return np.asarray(run_nuts(rng.integers(2**31), data, num_draws=1))[0]


# The paper's approximation (Section 5.1): the Bayesian bootstrap


class Perturbation(NamedTuple):
    weights: np.ndarray  # (N,): w, for the choices
    noise: np.ndarray  # (N + T,): ξ, for the rewards
    theta: np.ndarray  # (d,): a draw from θ's prior
    error: np.ndarray  # (d,): a draw from the prior of ϑ − θ


@jax.jit
@jax.value_and_grad
def loss_and_gradient(point: jax.Array, data: Data, shake: Perturbation) -> jax.Array:
    """Eq. 5.1. With weights of 1 and no noise, its minimum is the posterior's mode (Lemma 5.1)."""
    theta, belief = jnp.split(point, 2)
    log_chances = jax.nn.log_softmax(data.beta * data.actions @ belief)
    of_choices = -2 * shake.weights @ log_chances[data.choices]  # L₁
    of_rewards = jnp.sum((data.rewards + shake.noise - data.pulled @ theta) ** 2)  # L₂
    of_belief = data.lam**2 * jnp.sum((belief - theta - shake.error) ** 2)  # L₃, with the next
    of_theta = jnp.sum((theta - shake.theta) ** 2)
    return of_choices + of_rewards + of_belief + of_theta


def bootstrap(rng: np.random.Generator, data: Data) -> np.ndarray:
    """A stand-in for a draw of θ: the minimum of a randomly perturbed loss, which is convex."""
    dim = data.actions.shape[1]
    shake = Perturbation(
        weights=rng.exponential(size=len(data.choices)),
        noise=rng.normal(size=len(data.rewards)),
        theta=rng.normal(size=dim),
        # The paper prints the covariance I/λ. Only I/λ² gives back the prior when there is no data.
        error=rng.normal(size=dim) / data.lam,
    )
    start = np.zeros(2 * dim)
    found = minimize(loss_and_gradient, start, (data, shake), method="L-BFGS-B", jac=True)
    if not found.success:
        raise RuntimeError(f"Eq. 5.1 was not solved: {found.message}")
    return found.x[:dim]


# The baselines (Section 6), whose posteriors are Gaussian


def partially_informed(rng: np.random.Generator, data: Data) -> np.ndarray:
    """A draw of θ given all the rewards, as if the expert had chosen at random."""
    cov = np.linalg.inv(np.eye(data.actions.shape[1]) + data.pulled.T @ data.pulled)
    return rng.multivariate_normal(cov @ data.pulled.T @ data.rewards, cov)


def uninformed(rng: np.random.Generator, data: Data) -> np.ndarray:
    """A draw of θ given only the learner's own rewards."""
    own = slice(len(data.choices), None)
    return partially_informed(
        rng, data._replace(pulled=data.pulled[own], rewards=data.rewards[own])
    )


# Algorithm 1

Sampler = Callable[[np.random.Generator, Data], np.ndarray]


def play(sampler: Sampler, seed: int) -> np.ndarray:
    """(T,): the cumulative regret of Thompson sampling in one world.

    As in Figures 1 and 2, the learner is told the true β and λ, so line 2 has nothing to estimate.
    """
    # With a generator of its own for the world, every learner meets the same θ, log and noise.
    world, rng = np.random.default_rng(seed).spawn(2)
    theta, data = draw_world(world)
    means, regret = ACTIONS @ theta, np.zeros(HORIZON)
    for t in range(HORIZON):  # line 3
        guess = sampler(rng, data)  # lines 4 and 5
        arm = np.argmax(ACTIONS @ guess)  # line 6
        data.pulled[NUM_DEMOS + t] = ACTIONS[arm]
        data.rewards[NUM_DEMOS + t] = world.normal(means[arm])
        regret[t] = means.max() - means[arm]
    return regret.cumsum()


def main() -> None:
    numpyro.enable_x64()
    learners = {
        "uninformed": uninformed,
        "partially informed": partially_informed,
        "informed, by the bootstrap": bootstrap,
        "informed, by NUTS": nuts,
    }
    figure, axes = plt.subplots(layout="constrained")
    steps = np.arange(1, HORIZON + 1)
    for name, sampler in learners.items():
        regret = np.array([play(sampler, seed) for seed in range(NUM_RUNS)])
        mean, error = regret.mean(0), regret.std(0, ddof=1) / np.sqrt(NUM_RUNS)
        print(f"{name:>26}: regret {mean[-1]:4.1f} ± {error[-1]:.1f}", flush=True)
        axes.plot(steps, mean, label=name)
        axes.fill_between(steps, mean - error, mean + error, alpha=0.2)
    axes.set_title(
        f"Thompson sampling after {NUM_DEMOS} demonstrations (β = {BETA:g}, λ = {LAM:g})"
    )
    axes.set(xlabel="step", ylabel=f"cumulative regret (mean of {NUM_RUNS} runs ± 1 se)")
    axes.legend(frameon=False)
    figure.savefig("regret.png", dpi=150)
    print("Wrote regret.png.")


if __name__ == "__main__":
    main()
