"""Check the benchmark's reference draws against nutpie, or store those of a new problem."""

import argparse
import itertools
import zlib
from dataclasses import replace
from typing import Any

import numpy as np
from numpyro import handlers
from scipy.special import ndtri

import ppl_its as its
from ppl_its.posterior.convergence import convergence, standard_errors

from common import publish

PAGE = "results/leaderboard.md"
DRAWS = 5000
SETTLED = 0.8  # an arm's chance of being best
BETWEEN_MODES = 3.0  # of the default prior on λ


def freeze(problem: its.FrozenProblem) -> None:
    """Store the first log that leaves the best arm in doubt. On others, regret is all but 0."""
    for seed in itertools.count(zlib.crc32(problem.name.encode()) >> 1):
        demos = drawn_logs(problem, seed)
        reference = truth = problem.draws_given(demos)
        if problem.is_misjudged:
            truth = problem.draws_given([replace(log, expert=problem.actual) for log in demos])
        best = (truth.theta @ problem.bandit.actions.T).argmax(-1)
        if np.bincount(best.ravel()).max() < SETTLED * best.size:
            break
    # Other sites are judged by their quantiles alone, for which three digits are enough.
    arrays: dict[str, Any] = {
        name: x.astype(np.float32 if name == "theta" else np.float16)
        for name, x in reference.samples.items()
    }
    arrays |= {"true_theta": truth.theta.astype(np.float32)} if problem.is_misjudged else {}
    arrays |= {name: [getattr(log, name) for log in demos] for name in ("arms", "rewards")}
    np.savez_compressed(problem.path, **arrays)


def drawn_logs(problem: its.FrozenProblem, seed: int) -> list[its.Demonstrations]:
    actual, shape = problem.actual or problem.expert, (problem.num_experts, problem.num_demos)
    blank = its.Demonstrations(np.zeros(shape[1], int), np.zeros(shape[1]), expert=actual)
    model = handlers.trace(handlers.seed(its.numpyro_model, seed))
    sites = model.get_trace(problem.bandit, [blank] * shape[0], observed=False)
    rewards = np.array(sites["rewards"]["value"], float).reshape(shape).round(3)
    return [
        its.Demonstrations(np.array(sites[f"choices_{j}"]["value"]), own, expert=problem.expert)
        for j, own in enumerate(rewards)
    ]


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
    publish("benchmark.md", "problems", listed)
    rows, modes = zip(*map(checked, problems), strict=True)
    publish(PAGE, "references", list(rows))
    publish(PAGE, "modes", [row for row in modes if row])


if __name__ == "__main__":
    main()
