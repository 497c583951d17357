"""The fast route against `model/model.py` itself, for every family and kind of log."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.infer.util import log_density

import ppl_its as its
from ppl_its.model.rewards import NAMES
from ppl_its.model.running import parameters_of

import cases

KINDS = ["independent", "features", "contexts", "offers", "crowd", "no rewards", "counted"]
REWARDS = {
    "gaussian": lambda rng, n: rng.normal(size=n),
    "student_t": lambda rng, n: rng.standard_t(5, n),
    "bernoulli": lambda rng, n: rng.random(n) < 0.4,
    "negated_bernoulli": lambda rng, n: 0 - (rng.random(n) < 0.4),
    "poisson": lambda rng, n: rng.poisson(1.5, n),
    "negative_binomial": lambda rng, n: rng.negative_binomial(2, 0.5, n),
    "revenue": lambda rng, n: rng.gamma(2.0, 1.0, n) * (rng.random(n) < 0.4),
}


def problem(family, kind):
    rng, options = np.random.default_rng(0), {"reward": family}
    options["costs"] = family == "negated_bernoulli"
    if family in ("gaussian", "student_t"):
        options["noise_sd"] = dist.LogNormal(0.0, 0.5)
    if family == "gaussian" and kind in ("offers", "features"):
        options["noise_ratios"] = [1.0, 3.0, 0.5]
    if family == "gaussian" and kind in ("features", "contexts", "counted"):
        options |= {"noise_spread": dist.LogUniform(0.1, 0.7), "missed_rewards": [0.1, 2.0, 0.5]}
    if kind == "contexts":
        options |= {"blocks": [None, "bend"], "names": range(3)}
    if kind == "features":
        bandit = its.Bandit(rng.normal(size=(3, 2)), **options)
    elif kind == "contexts":
        bandit = its.Bandit.contextual(2, **options)
    else:
        bandit = its.Bandit.independent(3, **options)
    experts = [its.Expert(beta=1.0, lam=2.0), its.Expert(beta=dist.LogNormal(0.0, 0.3), lam=1.0)]
    if kind == "crowd":
        experts = [its.Expert(bias=None, lapse=None)] * 3

    if kind in ("offers", "features", "contexts", "crowd"):
        experts = [replace(experts[0], learning=None), *experts[1:]]

    def log(count, expert):
        arms, rewards = rng.integers(3, size=count), 1.0 * REWARDS[family](rng, count)
        rewards[:: 1 if kind == "no rewards" else 4] = np.nan
        offers = (rng.random((count, 3)) < 0.6) | (arms[:, None] == np.arange(3))
        return its.Demonstrations(
            arms,
            rewards,
            expert=expert,
            counts=rng.integers(1, 4, count) if kind == "counted" else None,
            available=offers if kind in ("offers", "contexts") else None,
            features=rng.normal(size=(count, 3, 2)) if kind == "contexts" else None,
        )

    return bandit, [log(12, expert) for expert in experts]


def test_every_family_is_tried():
    assert set(REWARDS) == set(NAMES)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("family", REWARDS)
@pytest.mark.slow
def test_both_routes_have_one_density(family, kind):
    arguments = problem(family, kind)
    with jax.enable_x64(True):
        evidence = its.evidence(*arguments)
        trace = handlers.trace(handlers.seed(its.numpyro_model, 0)).get_trace(*arguments)
        sites = {k: x["value"] for k, x in trace.items() if x["type"] != "plate"}
        errors = [sites[f"error_{j}"] for j in range(len(arguments[1]))]
        point = its.Point(sites["theta"], jnp.stack([*errors, *sites.get("shared_error", ())]))
        parameters, prior = parameters_of(evidence.model, sites)
        fast = prior + evidence.log_joint(point, parameters)
        if (ratios := arguments[0].noise_ratios) is not None:  # The sums leave out this constant.
            fast -= sum(np.log(ratios[x.arms[~np.isnan(x.rewards)]]).sum() for x in arguments[1])
        general = log_density(its.numpyro_model, arguments, {}, sites)[0]
        # NumPyro's negative binomial calls JAX's betaln, which is good to about seven digits.
        digits = 7 if family == "negative_binomial" else 9
        assert float(fast) == pytest.approx(float(general), rel=10**-digits)


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("gaussian", "offers"),
        ("student_t", "features"),
        ("bernoulli", "contexts"),
        ("poisson", "crowd"),
        ("negative_binomial", "no rewards"),
        ("revenue", "independent"),
        ("negated_bernoulli", "counted"),
    ],
)
@pytest.mark.filterwarnings("ignore::ppl_its.InferenceWarning")
@pytest.mark.slow
def test_both_routes_give_one_posterior(family, kind):
    fast = its.fit(*problem(family, kind))
    # The general route keeps the funnels. A short run can miss the rare draws in which a block's
    # scale is large, and then its standard errors are too small as well.
    general = its.fit(*problem(family, kind), fast=False, num_draws=10_000)
    assert fast.samples.keys() == general.samples.keys()
    assert max(fast.diagnostics.max_rhat, general.diagnostics.max_rhat) < 1.02

    def columns(post):
        shape = *post.theta.shape[:2], -1
        parts = [np.arcsinh(post.samples[k]).reshape(shape) for k in sorted(post.samples)]
        table = np.concatenate(parts, -1)
        return table[..., table.std((0, 1)) > 1e-9]

    cases.assert_same_distribution(columns(fast), columns(general))
