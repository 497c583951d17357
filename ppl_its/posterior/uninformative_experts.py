"""The beliefs of experts whose λ is 0, for the checks that predict their choices.

Such a belief says nothing about θ, so a fit leaves it out. The expert still holds it and chooses by
it, which is what makes λ = 0 a sound null model: it is sampled here, given those choices alone.
"""

from dataclasses import replace

import numpy as np

from ppl_its.inference.fast.building import build_evidence
from ppl_its.model import priors
from ppl_its.model.spec import ModelSpec
from ppl_its.posterior.diagnostics import diagnose
from ppl_its.problem import Expert, Problem
from ppl_its.runtime.compiling import float64
from ppl_its.samplers.chains import run_chains
from ppl_its.samplers.registry import resolve

Arrays = dict[str, np.ndarray]
_CHAINS = 4


@float64
def with_blind_beliefs(
    problem: Problem, model: ModelSpec, samples: Arrays, seed: int
) -> tuple[Arrays, list[str]]:
    """Draws (n, ...) with those beliefs filled in, and any doubts about them."""
    (blind,) = np.nonzero(np.asarray(model.fixed.lam) == 0)
    if not len(blind) or "belief" not in samples:
        return samples, []
    if all(
        (x.beta, x.lapse, x.choice) == (0, 0, None) for x in map(problem.experts.__getitem__, blind)
    ):
        return samples | {"belief": np.nan_to_num(samples["belief"])}, []  # No choice reads them.
    # With β = 1, an error of this size makes each belief the β ϑ of the model itself.
    sizes = np.array(priors.blind_scale(np.ones(len(blind)), model.option_variances[blind]))
    demos = []
    for j, size in zip(blind, sizes, strict=True):
        log, root = problem.demos[j], size * np.asarray(model.belief_root[j])
        rule = {"lapse": log.expert.lapse, "choice": log.expert.choice}
        expert = Expert(beta=float(log.expert.beta != 0), lam=1, belief_cov=root @ root.T, **rule)
        demos.append(replace(log, rewards=None, expert=expert))
    neutral = {"prior": None, "prior_mean": 0.0, "prior_scale": 1e-4, "noise_sd": 1.0}
    bandit = problem.bandit.replace(**neutral, prior_cov=root @ root.T, reward="gaussian")
    count, nuts = len(samples["theta"]), resolve("nuts")
    draws, stats = run_chains(
        nuts,
        build_evidence(Problem.of(bandit, demos)),
        num_draws=max(1000, -(-count // _CHAINS)),
        num_chains=_CHAINS,
        seed=seed,
    )
    doubts = [f"In the beliefs at lam = 0: {x}" for x in diagnose(nuts, draws, stats).problems]
    filled = {name: x.copy() for name, x in samples.items()}
    for name in draws.keys() & samples.keys() - {"theta"}:
        filled[name][:, blind] = draws[name].reshape(-1, *draws[name].shape[2:])[:count]
    beta = np.where(model.has("beta"), samples.get("beta", 1.0), model.fixed.beta)[..., blind]
    filled["belief"][:, blind] /= np.where(beta == 0, 1.0, beta)[..., None]
    return filled, doubts
