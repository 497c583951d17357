"""`fit` against nutpie, on the same posterior written for PyMC. It needs Python 3.12 or later."""

import time
from collections.abc import Callable
from importlib.metadata import version
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import numpyro.distributions as dist
import xarray as xr

import ppl_its as its

from common import publish

SITES = ("theta", "beta", "lam")
LOG_BETA, LOG_LAM = (0.5, 0.7), (1.0, 1.0)  # each prior's mean and sd
PRIORS = {
    "`Expert()`": its.Expert(),
    "log-normal": its.Expert(beta=dist.LogNormal(*LOG_BETA), lam=dist.LogNormal(*LOG_LAM)),
}
SEEDS = range(3)


class Sizes(NamedTuple):
    arms: int
    experts: int
    decisions: int  # of each expert
    features: int | None = None  # that change at each decision


KINDS = {
    "a small log": Sizes(6, 3, 40),
    "many arms": Sizes(100, 3, 330),
    "a crowd": Sizes(5, 200, 2),
    "changing features": Sizes(8, 6, 200, 24),
}


class Logs(NamedTuple):
    options: np.ndarray  # (experts, decisions, arms, d)
    chosen: np.ndarray  # (experts, decisions)
    pulled: np.ndarray  # (experts, decisions, d)
    rewards: np.ndarray


def draw_logs(sizes: Sizes) -> Logs:
    rng, dim = np.random.default_rng(0), sizes.features or sizes.arms
    theta = rng.standard_normal(dim)
    beliefs = rng.normal(theta, 0.4, (sizes.experts, dim))
    shape = (sizes.experts, sizes.decisions, sizes.arms, dim)
    options = (
        rng.normal(0, dim**-0.5, shape) if sizes.features else np.broadcast_to(np.eye(dim), shape)
    )
    values = (options @ beliefs[:, None, :, None])[..., 0]
    chosen = rng.gumbel(1.5 * values).argmax(-1)
    pulled = options[*np.indices(chosen.shape), chosen]
    return Logs(options, chosen, pulled, rng.normal(pulled @ theta))


def ours(sizes: Sizes, logs: Logs, expert: its.Expert) -> Callable[[int], Any]:
    bandit = (
        its.Bandit.contextual(sizes.features)
        if sizes.features
        else its.Bandit.independent(sizes.arms)
    )
    demos = [
        its.Demonstrations(
            chosen, rewards, expert=expert, features=options if sizes.features else None
        )
        for options, chosen, _, rewards in zip(*logs, strict=True)
    ]
    return lambda seed: its.fit(bandit, demos, seed=seed, progress=False).samples


def theirs(sizes: Sizes, logs: Logs, expert: its.Expert) -> Callable[[int], Any]:
    """Non-centred, and on counts and sums wherever those are enough."""
    import nutpie
    import pymc as pm

    from pymc_models import default_competence

    dim = logs.options.shape[-1]
    design = logs.pulled.reshape(-1, dim)
    with pm.Model() as model:
        theta = pm.Normal("theta", shape=dim)
        if expert.lam is None:
            spread = np.sqrt(logs.options.var(2).sum(-1).mean(1))
            beta, lam = default_competence(spread, sizes.experts)
        else:
            beta = pm.LogNormal("beta", *LOG_BETA, shape=sizes.experts)
            lam = pm.LogNormal("lam", *LOG_LAM, shape=sizes.experts)
        error = pm.Normal("error", shape=(sizes.experts, dim))
        weights = beta[:, None] * (theta + error / lam[:, None])
        if sizes.features:
            logits = logs.options.reshape(sizes.experts, -1, dim) @ weights[:, :, None]
            normalisers = pm.math.logsumexp(logits.reshape(logs.options.shape[:3]), axis=-1).sum()
            squares = theta @ (design.T @ design) @ theta
        else:
            normalisers = sizes.decisions * pm.math.logsumexp(weights, axis=-1).sum()
            squares = design.sum(0) @ theta**2
        pm.Potential("choices", (logs.pulled.sum(1) * weights).sum() - normalisers)
        pm.Potential("rewards", (logs.rewards.ravel() @ design) @ theta - squares / 2)
    compiled = nutpie.compile_pymc_model(model)
    return lambda seed: nutpie.sample(compiled, chains=4, seed=seed, progress_bar=False).posterior


def _timed(sample: Callable[[int], Any], seed: int) -> tuple[float, float]:
    """The seconds, and the least bulk ESS."""
    import arviz

    start = time.perf_counter()
    found = sample(seed)
    seconds = time.perf_counter() - start
    draws = xr.Dataset({k: (("chain", "draw", f"{k}_entry"), np.asarray(found[k])) for k in SITES})
    return seconds, min(float(x.min()) for x in arviz.ess(draws).data_vars.values())


def nutpie() -> None:
    rows = []
    for (priors, expert), (kind, sizes) in product(PRIORS.items(), KINDS.items()):
        logs = draw_logs(sizes)
        samplers = ours(sizes, logs, expert), theirs(sizes, logs, expert)
        samplers[0](0)  # It compiles here.
        seconds, ess = np.array([[_timed(x, seed) for x in samplers] for seed in SEEDS]).T
        ratios = np.divide(*(ess / seconds))
        about = f"{sizes.arms} arms, {sizes.experts} experts × {sizes.decisions}"
        row = {"Log": f"{kind}: {about}" + f", d = {sizes.features}" * bool(sizes.features)}
        row["Priors"] = priors
        for name, own, took in zip(
            ("Ours", f"nutpie {version('nutpie')}"), ess, seconds, strict=True
        ):
            row[name] = f"{np.median(own):,.0f} in {np.median(took):.2f} s"
        rows.append(
            row
            | {"Ratio": f"**{np.median(ratios):.1f}** ({ratios.min():.1f} to {ratios.max():.1f})"}
        )
    publish("results/performance.md", "nutpie", rows)


def crowds() -> None:
    """Whether a crowd's cost grows faster than its number of experts."""
    found = {}
    for experts in (50, 200, 800):
        sizes = KINDS["a crowd"]._replace(experts=experts)
        sample = ours(sizes, draw_logs(sizes), PRIORS["log-normal"])
        sample(0)  # It compiles here.
        found[experts] = np.median([_timed(sample, seed) for seed in SEEDS], axis=0)
    unit_seconds, unit_ess = found[50]
    rows = [
        {
            "Experts": experts,
            "Time, over that with 50": f"{seconds / unit_seconds:.1f}",
            "Least ESS": f"{ess:,.0f}",
            "Their ratio, over that with 50": f"{seconds / unit_seconds * unit_ess / ess:.1f}",
        }
        for experts, (seconds, ess) in found.items()
    ]
    publish("results/performance.md", "crowds", rows)
