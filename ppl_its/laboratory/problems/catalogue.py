"""The benchmark's problems. After adding one, run `python validation/references.py --freeze`."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ppl_its.laboratory.problems.frozen import FrozenProblem
from ppl_its.problem import Bandit, Expert


def problems() -> dict[str, FrozenProblem]:
    """The frozen problems of `benchmark`, by name. docs/comparing.md describes them."""
    # Problems of one shape share their compiled programs, so most have five arms and ten choices.
    five = Bandit.independent(5)
    good = Expert(beta=5.0, lam=10.0)
    found = [
        FrozenProblem("paper", "The paper's five arms, with β = 5 and 1/λ = 0.1.", five, good),
        FrozenProblem(
            "paper_careless",
            "The paper's five arms, with β = 1 and 1/λ = 0.1.",
            five,
            Expert(beta=1.0, lam=10.0),
        ),
        FrozenProblem(
            "paper_noisy",
            "The paper's five arms, with β = 5 and 1/λ = 1.",
            five,
            Expert(beta=5.0, lam=1.0),
        ),
        FrozenProblem(
            "sharp",
            "Five arms and β = 50, so that the softmax is nearly an argmax.",
            five,
            Expert(beta=50.0, lam=10.0),
        ),
        FrozenProblem(
            "misjudged",
            "Five arms. The learner assumes 1/λ = 0.1, and the expert's is 2.",
            five,
            good,
            actual=Expert(beta=5.0, lam=0.5),
        ),
        FrozenProblem(
            "paper_linear",
            "The paper's 20 arms with five features, β = 5 and 1/λ = 0.1.",
            _linear(correlation=0.0),
            good,
        ),
        FrozenProblem(
            "correlated",
            "20 arms whose five features have correlations of about 0.9, with β = 5 and 1/λ = 0.1.",
            _linear(correlation=0.95),
            good,
        ),
        FrozenProblem(
            "many_arms",
            "40 arms and 40 choices, with β = 2 and 1/λ = 0.5.",
            Bandit.independent(40),
            Expert(beta=2.0, lam=2.0),
            num_demos=40,
            sampler="nuts",
            thin=10,
        ),
        FrozenProblem(
            "clicks",
            "Five arms that are clicked about one time in seven, and 30 choices.",
            Bandit.independent(5, reward="bernoulli", prior_mean=-2.0),
            Expert(beta=2.0, lam=3.0),
            num_demos=30,
            sampler="nuts",
            thin=10,
        ),
        FrozenProblem(
            "trust_good",
            "Five arms, with β and λ inferred. The expert is good, but got poor rewards.",
            five,
            Expert(),
            actual=good,
            sampler="nuts",
            thin=20,
        ),
        FrozenProblem(
            "trust_poor",
            "Five arms, with β and λ inferred. The expert is guessing.",
            five,
            Expert(),
            actual=Expert(beta=1.0, lam=0.3),
            sampler="nuts",
            thin=20,
        ),
        FrozenProblem(
            "crowd",
            "20 experts with three choices each. Their shared error, β, λ and lapses are inferred.",
            five,
            Expert(bias=None, lapse=None),
            actual=Expert(beta=2.0, lam=2.0, bias=0.7, lapse=0.05),
            num_experts=20,
            num_demos=3,
            sampler="nuts",
            thin=10,
        ),
        FrozenProblem(
            "peak",
            "21 doses whose value has a peak, on either side of the doses that were tried.",
            Bandit(_doses(21), value=_peak, dim=3, prior_mean=[3, 0, 0], prior_cov=[0.1, 1, 0.04]),
            Expert(beta=5.0, lam=1.0),
            sampler="nuts",
            thin=40,
        ),
        FrozenProblem(
            "curves",
            "16 doses with a line, a curve and remainders. The last two have scales to infer.",
            _curved(16),
            Expert(beta=2.0, lam=2.0),
            num_demos=40,
            sampler="nuts",
            thin=20,
        ),
        FrozenProblem(
            "learners",
            "Five people in 20 tasks of three arms. How each learns from rewards is inferred.",
            Bandit.independent(3),
            Expert(beta=3.0, lam=2.0, learning=None),
            num_experts=5,
            num_demos=32,
            num_tasks=20,
            sampler="nuts",
            thin=10,
        ),
        FrozenProblem(
            "wide",
            "200 arms and 50 choices, with β = 5 and 1/λ = 0.2. The posterior has 400 dimensions.",
            Bandit.independent(200),
            Expert(beta=5.0, lam=5.0),
            num_demos=50,
            sampler="nuts",
            thin=10,
        ),
    ]
    return {problem.name: problem for problem in found}


def _doses(count: int) -> Float[np.ndarray, "count 1"]:
    return np.linspace(-2, 2, count)[:, None]


def _peak(theta: Float[Array, " 3"], doses: Float[Array, "... K 1"]) -> Float[Array, "... K"]:
    height, place, log_width = theta
    distance = (doses[..., 0] - place) / jnp.exp(log_width)
    return height * jnp.exp(-(distance**2))


def _curved(count: int) -> Bandit:
    """A level and a slope, four waves along the doses, and a remainder for each dose."""
    doses = _doses(count)
    waves = 2 * np.cos(np.pi * (doses + 2) / 4 * np.arange(2, 6))
    actions = np.hstack([np.ones((count, 1)), doses / 2, waves, 2 * np.eye(count)])
    return Bandit(actions.round(4), blocks=[None] * 2 + ["curve"] * 4 + ["remainder"] * count)


def _linear(correlation: float) -> Bandit:
    """20 arms on the unit sphere in five dimensions."""
    rng = np.random.RandomState(0)  # NumPy promises that this generator's stream never changes.
    own = rng.standard_normal((20, 5))
    common = rng.standard_normal((20, 1))
    actions = np.sqrt(1 - correlation) * own + np.sqrt(correlation) * common
    return Bandit((actions / np.linalg.norm(actions, axis=1, keepdims=True)).round(4))
