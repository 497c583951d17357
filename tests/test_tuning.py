"""What NUTS learns in its warm-up, and what it says of its own work."""

import types
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy.signal import lfilter
from scipy.stats import halfcauchy, norm, sem

import ppl_its as its
from ppl_its.posterior.diagnostics import diagnose
from ppl_its.runtime.compiling import float64
from ppl_its.runtime.metering import reading
from ppl_its.runtime.seeds import seed_words
from ppl_its.samplers.chains import MAX_RESTARTS, PIECE, CompiledChain, run_chains
from ppl_its.samplers.moves import Jumper
from ppl_its.samplers.registry import resolve
from ppl_its.samplers.tuning import Tuning

from cases import MAX_Z

SDS = np.array([0.05, 1.0, 20.0])


@float64
def tuned(memory, count=20_000):
    """On an AR(1) chain whose target is N(0, SDS²)."""
    noise = np.random.default_rng(0).standard_normal((count, 3))
    z = SDS * lfilter([(1 - memory**2) ** 0.5], [1, -memory], noise, axis=0)
    seen = np.stack([z, z / SDS**2, np.diff(z, axis=0, prepend=0)], axis=1)

    def step(tuning, now):
        return tuning.after(now[0], count, 0.0, now[1]), None

    start = Tuning.start(jnp.array(0.5), jnp.ones(3))
    tuning = jax.lax.scan(step, start, (np.arange(1, count + 1), seen))[0]
    return np.array(tuning.inverse_mass), int(tuning.transitions_for(0.5))


@pytest.mark.parametrize(("memory", "transitions"), [(0.0, 1), (0.75, 3)])
def test_the_metric_is_the_variance_and_a_slow_chain_takes_more_transitions(memory, transitions):
    metric, found = tuned(memory)
    # Some 2000 effective draws give a variance a standard error of 3%.
    np.testing.assert_allclose(metric, SDS**2, rtol=4 * 0.03)
    assert found == transitions  # 0.75² is above a half, and 0.75³ under it.


def test_only_the_wanted_jumps_are_proposed():
    frame = types.SimpleNamespace(jumps=((0, None), (2, 7.0), (3, None)))

    @jax.jit
    def proposals():
        jumper = Jumper(jax.random.key(0), frame, 2, jnp.array([False, True, True]))
        return jumper.count, jax.vmap(jumper.propose, (0, None))(jnp.arange(4), jnp.ones(4))[0]

    count, moves = jax.tree.map(np.array, proposals())
    assert count == 4
    assert [np.flatnonzero(z != 1).tolist() for z in moves] == [[2], [3], [2], [3]]
    assert moves[0][2] == 6  # the mirror image in the other mode


@pytest.mark.slow
@float64
def test_n_steps_counts_every_gradient_of_a_draw_with_jumps():
    evidence = its.evidence(
        its.Bandit.independent(3), its.Demonstrations([0, 0, 1], [1, 0.2, -0.4])
    )
    sampler = resolve(its.NUTS(num_warmup=20, target_accept=0.8))
    program = CompiledChain(sampler.metered, evidence)
    totals = []
    with reading() as counts:

        def goes_on(_):
            jax.effects_barrier()
            totals.append(counts["gradients"])
            return True

        stats = program.run(seed_words(0), 0, program.prepared(evidence), 2 * PIECE, goes_on)[1]
    assert stats["n_steps"][PIECE:].sum() == totals[1] - totals[0]


@pytest.mark.slow
def test_the_default_fit_of_a_hundred_arms_with_ten_rows_each_converges():
    rng = np.random.default_rng(0)
    theta, expert = rng.normal(size=100), np.arange(1000) % 3
    arm = rng.gumbel(1.5 * rng.normal(theta, 0.5, (3, 100))[expert]).argmax(1)
    arm[:100] = range(100)
    table = pd.DataFrame(
        {"expert": expert, "arm": arm, "reward": rng.normal(10 + 2 * theta[arm], 3)}
    )
    log = its.read_log(table)
    checks = its.fit(log.bandit(), log.demos()).diagnostics
    assert checks.max_rhat <= 1.01
    assert checks.min_ess >= 400


@dataclass(frozen=True)
class Clumsy:
    """Its state counts its starts and its draws. Until start `sound`, every 70th draw diverges."""

    sound: int

    def init(self, key, evidence):
        return jnp.array([0, 0])

    def draw(self, key, state, evidence):
        start, number = state
        info = {"diverging": (start < self.sound) & (number % 70 == 69), "start": start}
        return {"theta": jax.random.normal(key, (3,))}, state + jnp.array([0, 1]), info

    def restart(self, state, stats, evidence):
        return np.array([np.asarray(state)[0] + 1, 0]) if stats["diverging"].any() else None


def test_a_chain_that_starts_again_keeps_no_earlier_draw_and_says_so():
    reports = []
    post = its.fit(
        its.Bandit.independent(3),
        sampler=Clumsy(sound=2),
        num_chains=2,
        progress=lambda done, total: reports.append((done, total)),
    )
    assert post.stats["start"].tolist() == [[2] * 1000] * 2
    assert len(np.unique(post.theta)) == post.theta.size
    checks = post.diagnostics
    assert checks.extra == {"restarts": 4, "discarded_divergences": 4}
    assert checks.ok
    assert "started again 4 times" in checks.verdict
    assert max(reports) == (2 * (20 + 4), 2 * (20 + 4))


def test_restarts_are_bounded_and_every_later_divergence_counts():
    with pytest.warns(its.InferenceWarning, match="diverg"):
        post = its.fit(its.Bandit.independent(3), sampler=Clumsy(sound=99), num_chains=1)
    assert (post.stats["start"] == MAX_RESTARTS).all()
    assert post.diagnostics.divergences == post.stats["diverging"].sum() == 1000 // 70


def fits_of(model, dim, seeds):
    """The samples, statistics and checks of a default fit with each seed, from one program."""
    target = its.evidence(its.Bandit.independent(dim), model=model)
    sampler = resolve("nuts")
    for seed in range(seeds):
        samples, stats = run_chains(sampler, target, num_draws=1000, num_chains=4, seed=seed)
        yield samples, stats, diagnose(sampler, samples, stats)


def quantiles(nodes, masses, levels):
    return np.interp(levels, (masses.cumsum() - masses / 2) / masses.sum(), nodes)


TAILS = np.array([0.01, 0.05])
SCALES = np.exp(np.linspace(-10, 6, 1600))


@pytest.mark.slow
def test_fits_of_a_funnel_that_pass_their_checks_have_its_neck():
    y = np.array([0.3, -0.2, 0.1])

    def funnel():
        tau = numpyro.sample("tau", dist.LogNormal())
        theta = numpyro.sample("theta", dist.Normal(0.0, tau).expand([3]).to_event(1))
        numpyro.sample("y", dist.Normal(theta).to_event(1), obs=y)

    likelihood = norm.pdf(y, 0, np.hypot(SCALES, 1)[:, None]).prod(1)
    edges = quantiles(SCALES, norm.pdf(np.log(SCALES)) * likelihood, TAILS)
    shares = [
        (samples["tau"][..., None] < edges).mean((0, 1))
        for samples, _, checks in fits_of(funnel, 3, seeds=24)
        if checks.ok
    ]
    assert len(shares) >= 6
    assert (abs(np.mean(shares, 0) - TAILS) < MAX_Z * sem(shares)).all()


@pytest.mark.slow
def test_the_centred_eight_schools_miss_their_neck_and_never_pass():
    y = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
    sd = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])

    def schools():
        mu = numpyro.sample("mu", dist.Normal(0.0, 5.0))
        tau = numpyro.sample("tau", dist.HalfCauchy(5.0))
        theta = numpyro.sample("theta", dist.Normal(mu, tau).expand([8]).to_event(1))
        numpyro.sample("y", dist.Normal(theta, sd).to_event(1), obs=y)

    mus = np.linspace(-25, 30, 111)
    given_both = norm.pdf(y, mus[:, None], np.hypot(SCALES[:, None, None], sd)).prod(-1)
    masses = SCALES * halfcauchy.pdf(SCALES, scale=5) * (given_both @ norm.pdf(mus, 0, 5))
    edge = quantiles(SCALES, masses, 0.01)
    shares = []
    twice = 0
    for samples, stats, checks in fits_of(schools, 8, seeds=6):
        assert checks.divergences == np.count_nonzero(stats["divergences"]) > 0
        assert checks.extra["divergent_transitions"] == stats["divergences"].sum()
        assert not checks.ok
        shares.append((samples["tau"] < edge).mean())
        twice += np.count_nonzero(stats["divergences"] > 1)
    assert np.mean(shares) < 0.01 - MAX_Z * sem(shares)
    assert twice
