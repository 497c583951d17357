"""A crowd sampled in two blocks: what the experts have in common, and each expert's own."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats
from scipy.special import log_expit, softmax

import ppl_its as its
from ppl_its.runtime.compiling import compiled, float64

pytestmark = pytest.mark.slow


def on_log_scale(prior):
    """Nodes and weights of the trapezoid rule, which reach far into both of the prior's tails."""
    nodes = np.geomspace(*prior.ppf([1e-6, 1 - 1e-6]), 60)
    masses = nodes * prior.pdf(nodes)
    return nodes, masses / masses.sum()


def by_quadrature(chosen, gaps, beta, lam):
    """For each gap θ₁ − θ₀: the likelihood of the choices, and the means of log β and log λ."""
    (betas, beta_weights), (lams, lam_weights) = beta, lam
    # The errors crowd about 0, where a small λ makes the choices' chances steep.
    steps = np.linspace(-12, 12, 200)
    errors = 1e-4 * np.sinh(steps)
    error_weights = softmax(np.log(np.cosh(steps)) - errors**2 / 4)
    logits = betas[:, None, None] * (gaps[:, None, None, None] + errors / lams[:, None])
    chances = np.exp(sum(chosen) * log_expit(logits) + sum(1 - chosen) * log_expit(-logits))
    chances = chances @ error_weights * np.outer(beta_weights, lam_weights)
    total = chances.sum((1, 2))
    return total, chances.sum(2) @ np.log(betas) / total, chances.sum(1) @ np.log(lams) / total


def test_a_crowd_of_two_kinds_matches_quadrature():
    # The second kind has no β to infer, and a prior on λ that calls for jumps.
    kinds = [
        its.Expert(beta=dist.LogNormal(0.5, 0.7), lam=dist.LogNormal(1.0, 1.0)),
        its.Expert(beta=2.0, lam=dist.HalfCauchy(2.0)),
    ]
    nodes = [
        (
            on_log_scale(stats.lognorm(0.7, scale=np.e**0.5)),
            on_log_scale(stats.lognorm(1, scale=np.e)),
        ),
        ((np.array([2.0]), np.ones(1)), on_log_scale(stats.halfcauchy(scale=2))),
    ]
    logs = np.array([[1, 1, 1], [1, 1, 1], [1, 0, 1], [0, 0, 0]])
    demos = [its.Demonstrations(logs[j // 8], expert=kinds[j % 2]) for j in range(32)]
    bandit = its.Bandit.independent(2)
    evidence = its.evidence(bandit, demos).final()
    assert (
        float64(jax.eval_shape)(lambda: its.CrowdFrame.of(evidence.frame(), evidence)) is not None
    )
    post = its.fit(bandit, demos, num_draws=2000)
    assert post.diagnostics.extra["expert_divergences"] == post.stats["expert_divergences"].sum()
    samples = post.samples

    gaps = np.linspace(-1, 2.5, 36)
    found = {
        (log, kind): by_quadrature(logs[log], gaps, *nodes[kind])
        for log in range(4)
        for kind in range(2)
    }
    weights = softmax(sum(4 * np.log(x[0]) for x in found.values()) - gaps**2 / 4)
    gap = samples["theta"][..., 1] - samples["theta"][..., 0]
    pairs = [(gap, weights @ gaps), (gap**2, weights @ gaps**2)]
    for (log, kind), (_, *means) in found.items():
        for site, mean in zip(("beta", "lam"), means, strict=True):
            alike = np.log(samples[site][..., 8 * log + kind : 8 * log + 8 : 2]).mean(-1)
            pairs += [(alike, weights @ mean)] * (site == "lam" or not kind)
    for draws, expected in pairs:
        batches = draws.reshape(40, -1).mean(1)
        assert abs(batches.mean() - expected) < 4 * stats.sem(batches)


def densities(_, evidence, z, rows, moved):
    whole = evidence.frame()
    frame = replace(its.CrowdFrame.of(whole, evidence), rows=rows, typical_rows=rows)
    z, count = z[: frame.size], len(frame.traits)
    traits = rows[:, :count].T.ravel()
    shared = len(whole.offset) - len(traits) + evidence.dim
    joined = jnp.concatenate([traits, z[:shared], rows[:, count:].ravel(), z[shared:]])
    both = jnp.stack([rows, moved])
    return (
        jax.lax.map(frame.row_densities(z, evidence), both),
        jax.lax.map(lambda x: replace(frame, rows=x).log_density(z, evidence), both),
        whole.log_density(joined, evidence) - jnp.log(whole.width).sum(),
    )


@float64
def test_one_experts_move_changes_only_their_own_term_of_the_default_models_density():
    rng = np.random.default_rng(0)
    arms, rewards = rng.integers(3, size=32 * 30), rng.normal(size=32 * 30)
    log = its.read_log(
        pd.DataFrame({"expert": np.arange(32 * 30) % 32, "arm": arms, "reward": rewards})
    )
    rows = rng.normal(size=(32, 11))  # eight traits, and an error for each arm
    moved = rows + (np.arange(32) == 5)[:, None] * rng.normal(size=11)
    arguments = its.evidence(log.bandit(), log.demos()).final(), rng.normal(size=55), rows, moved
    by_expert, joint, whole = map(np.asarray, compiled(densities, None, *arguments)(*arguments))
    change = by_expert[1] - by_expert[0]
    assert np.flatnonzero(change).tolist() == [5]
    assert change[5] == pytest.approx(joint[1] - joint[0])
    assert joint[0] == pytest.approx(whole)
