"""Check the benchmark's reference draws against nutpie, or store those of a new problem."""

import argparse
import itertools
import warnings
import zlib
from dataclasses import replace
from typing import Any

import numpy as np
from numpyro import handlers
from scipy.special import ndtri

import ppl_its as its
from ppl_its.posterior.convergence import convergence, standard_errors

import learners
from common import publish

PAGE = "results/samplers.md"
DRAWS = 5000
SETTLED = 0.8  # an arm's chance of being best
WIDE = 50  # entries of θ, from which it too is stored in half precision
BETWEEN_MODES = 3.0  # of the default prior on λ


def freeze(problem: its.FrozenProblem) -> None:
    """Store the first log that leaves the best arm in doubt. On others, regret is all but 0."""
    seeds = itertools.count(zlib.crc32(problem.name.encode()) >> 1)
    logs = (drawn_logs(problem, seed) for seed in seeds)
    demos = next(x for x in logs if is_worth_sampling(problem, x))
    reference = problem.draws_given(demos)
    # Other sites are judged by their quantiles alone, for which three digits are enough.
    arrays: dict[str, Any] = {
        name: x.astype(np.float32 if name == "theta" and x[0, 0].size < WIDE else np.float16)
        for name, x in reference.samples.items()
    }
    if problem.is_misjudged:
        truth = problem.draws_given([replace(log, expert=problem.actual) for log in demos])
        arrays["true_theta"] = truth.theta.astype(np.float32)
    columns = ["arms", "rewards"] + ["tasks"] * (problem.num_tasks > 1)
    arrays |= {name: [getattr(log, name).tolist() for log in demos] for name in columns}
    np.savez_compressed(problem.path, **arrays)


def is_worth_sampling(problem: its.FrozenProblem, demos: list[its.Demonstrations]) -> bool:
    if problem.is_misjudged:
        demos = [replace(log, expert=problem.actual) for log in demos]
    with warnings.catch_warnings(action="ignore", category=its.InferenceWarning):
        rough = its.fit(problem.bandit, demos, sampler=problem.sampler, num_draws=2000)
    if problem.name == "peak":  # The reference must cross between its modes often enough.
        mixes = rough.diagnostics.min_ess * problem.thin > rough.theta[..., 0].size
        if not (mixes and has_two_modes(rough.theta[..., 1])):
            return False
    return rough.prob_best.max(-1).mean() < SETTLED


def has_two_modes(draws: np.ndarray) -> bool:
    """Whether the density, somewhere in the middle half, falls to a fifth of that on each side."""
    counts, edges = np.histogram(draws, 20)
    low, high = np.quantile(draws, [0.25, 0.75])
    middle = np.flatnonzero((edges[:-1] > low) & (edges[1:] < high))
    return any(5 * counts[at] < min(counts[:at].max(), counts[at:].max()) for at in middle)


def drawn_logs(problem: its.FrozenProblem, seed: int) -> list[its.Demonstrations]:
    if problem.num_tasks > 1:
        rule = "know, and learn fast"
        table, _ = learners.played(np.random.default_rng(seed), rule, problem.num_tasks)
        return [
            its.Demonstrations(x.arm, x.reward.round(3), tasks=x.task, expert=problem.expert)
            for _, x in table.groupby("expert")
        ]
    actual, shape = problem.actual or problem.expert, (problem.num_experts, problem.num_demos)

    def sites_given(arms: np.ndarray) -> dict[str, np.ndarray]:
        logs = [its.Demonstrations(own, np.zeros(len(own)), expert=actual) for own in arms]
        model = handlers.trace(handlers.seed(its.numpyro_model, seed))
        trace = model.get_trace(problem.bandit, logs, observed=False)
        return {name: np.array(site["value"]) for name, site in trace.items()}

    # The model draws rewards for the arms that it is given, so it runs again with its own choices.
    sites = sites_given(np.zeros(shape, int))
    choices = np.stack([sites[f"choices_{j}"] for j in range(problem.num_experts)])
    rewards = sites_given(choices)["rewards"].astype(float).reshape(shape).round(3)
    logs = zip(choices, rewards, strict=True)
    return [its.Demonstrations(*log, expert=problem.expert) for log in logs]


def statistics(draws: its.Draws, reference: its.Draws) -> np.ndarray:
    """(chain, draw, n): θ, its centred squares, and whether each site is under its quartiles."""
    lead = draws.theta.shape[:2]
    found = [draws.theta, (draws.theta - reference.theta.mean((0, 1))) ** 2]
    for name, site in reference.samples.items():
        cuts = np.quantile(site, [0.25, 0.5, 0.75], axis=(0, 1))
        found += [draws.samples[name] <= cut for cut in cuts]
    return np.concatenate([1.0 * x.reshape(*lead, -1) for x in found], axis=2)


def checked(problem: its.FrozenProblem) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """The problem's row, and where λ has two modes, a row on how each side weighs them."""
    import pymc_models

    ours = problem.reference
    theirs, diverged = pymc_models.sample(problem, 0, draws=DRAWS, tune=1000, target_accept=0.99)
    first, second = (statistics(x, ours) for x in (ours, theirs))
    gaps = first.mean((0, 1)) - second.mean((0, 1))
    scores = np.abs(gaps) / np.hypot(standard_errors(first), standard_errors(second))
    sites = np.concatenate([x.reshape(*x.shape[:2], -1) for x in ours.samples.values()], axis=2)
    row = {
        "Problem": f"`{problem.name}`",
        "Made by": problem.sampler + f", 1 in {problem.thin}" * (problem.thin > 1),
        "Least bulk ESS": f"{convergence(sites)[1].min():.0f}",
        "Statistics": len(scores),
        "Largest z": f"{scores.max():.1f}",
        "1% limit": f"{-ndtri(0.005 / len(scores)):.1f}",
        "nutpie's divergences": diverged,
    }
    print(row, flush=True)
    if problem.expert.lam is not None or problem.expert.bias is None:
        return row, None
    informed = [1.0 * (x.samples["lam"][..., 0] > BETWEEN_MODES) for x in (ours, theirs)]
    shares = [f"{x.mean():.3f} ± {standard_errors(x):.3f}" if x.any() else "0" for x in informed]
    return row, {
        "Problem": row["Problem"],
        "P(λ > 3), reference": shares[0],
        "P(λ > 3), nutpie": shares[1],
        "Fewest crossings in one of nutpie's chains": (np.diff(informed[1]) != 0).sum(1).min(),
    }


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--freeze", action="store_true", help="only store problems with no file")
    problems = its.problems().values()
    if options.parse_args().freeze:
        for problem in problems:
            if not problem.path.exists():
                freeze(problem)
                print(f"Stored {problem.name}.", flush=True)
        return
    listed = [{"Problem": f"`{x.name}`", "What it is": x.description} for x in problems]
    publish("comparing.md", "problems", listed)
    rows, modes = zip(*map(checked, problems), strict=True)
    publish(PAGE, "references", list(rows))
    publish(PAGE, "modes", [row for row in modes if row])


if __name__ == "__main__":
    main()
