"""Track records across tasks: the studies of docs/results/tasks.md. Name one or more of them."""

import argparse
import sys
import warnings
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from numpyro.infer import Predictive
from scipy.special import softmax
from scipy.stats import chisquare

import ppl_its as its

from common import (
    checks_of,
    converged,
    final_regret,
    kept,
    machine,
    mean_and_error,
    measured,
    parser,
    plus_minus,
    publish,
    ratio_and_error,
)
from waits import plain_seconds, process

PAGE = "results/tasks.md"
# The model was chosen on the worlds of the seeds 0 to 3, and on the even-numbered people.
SEED = 5
DEFAULT = its.Expert(bias=None, lapse=None, habit=None)  # pooled, and of fixed beliefs
KINDS = {
    "good": (5, 10),
    "half informed": (5, 1),
    "confident and ignorant": (5, 1 / 3),
    "random": (0, 10),
    "contrary": (-5, np.inf),
}
FIT = """
import resource, sys, ppl_its as its
log = its.read_log(sys.argv[1], task_column="task")
post = its.fit(log.bandit(), log.demos(), progress=False)
post.summary(), post.experts()
checks = post.diagnostics
print(checks.max_rhat, checks.min_ess, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6)
"""


def regret(options: argparse.Namespace) -> None:
    lengths, rows = options.lengths, []
    for label, expert in {"Expert()": its.Expert(), "pooled": DEFAULT}.items():
        for kind, (beta, lam) in KINDS.items():
            world = its.Scenario(beta=beta, lam=lam)
            shared = {
                "num_runs": options.runs,
                "seed": options.seed,
                "out": options.keep,
                "progress": False,
            }
            alone = final_regret(world, methods=["partial"], **shared)[0]
            ours = final_regret(
                world, over={"past_tasks": lengths}, methods=["nuts"], assume=expert, **shared
            )[0]
            ratios, errors = ratio_and_error(ours, alone)
            cells = {
                f"{n} logs": plus_minus(x, e, 2)
                for n, x, e in zip(lengths, ratios, errors, strict=True)
            }
            rows.append({"Prior": label, "Expert": kind} | cells)
            print(rows[-1], flush=True)
    publish(PAGE, "regret", rows)


@measured(PAGE, "calibration run")
def calibration(options: argparse.Namespace) -> None:
    """Each replicate is drawn from `numpyro_model` under NumPyro's own handlers."""
    bandit = its.Bandit.independent(
        3,
        prior_mean=dist.Normal(),
        prior_scale=dist.LogNormal(0, 0.3),
        noise_sd=dist.LogNormal(0, 0.3),
    )
    visits = [np.repeat(np.arange(8), np.roll([1, 4, 0, 3], j).tolist() * 2) for j in range(3)]

    def logs(arms: list[Any], rewards: np.ndarray) -> list[its.Demonstrations]:
        each = zip(arms, np.split(rewards, 3), visits, strict=True)
        return [its.Demonstrations(a, r, expert=DEFAULT, tasks=tasks) for a, r, tasks in each]

    design = logs([np.zeros(16, int)] * 3, np.zeros(48))
    with jax.enable_x64(True):
        drawn = Predictive(its.numpyro_model, num_samples=options.runs)(
            jax.random.key(SEED), bandit, design, observed=False
        )
        drawn = jax.tree.map(np.array, drawn)
    drawn["bias"] = drawn["bias_0"][:, None]
    names = (
        "theta",
        "beta",
        "lam",
        "habit",
        "lapse",
        "bias",
        "common_share",
        "prior_scale",
        "noise_sd",
    )

    def replicate(run: int) -> dict[str, Any] | None:
        """None if the fit fails its checks."""
        truth = {name: x[run] for name, x in drawn.items()}
        arms = [truth[f"choices_{j}"] for j in range(3)]
        means = truth["theta"][np.concatenate(visits), np.concatenate(arms)]
        rewards = np.random.default_rng([SEED, run]).normal(means, truth["noise_sd"])
        post = converged(bandit, logs(arms, rewards), seed=run)
        if post.diagnostics.doubts:
            return None
        draws = {name: np.concatenate(post.samples[name]) for name in names}
        spaced = np.linspace(0, len(draws["theta"]) - 1, 99).astype(int)
        low, high = np.quantile(draws["lam"], [0.05, 0.95], axis=0)
        ranks = {k: (draws[k][spaced] < truth[k]).sum(0).ravel()[0] for k in names}
        return ranks | {"covered": ((low < truth["lam"]) & (truth["lam"] < high)).mean()}

    each = (kept(options.keep, f"run {n}", partial(replicate, n)) for n in range(options.runs))
    found = pd.DataFrame(filter(None, each))
    chances = {k: chisquare(np.bincount(found[k] // 20, minlength=5)).pvalue for k in names}
    print(chances)
    worst = min(chances, key=chances.__getitem__)
    publish(
        PAGE,
        "calibration",
        f"Over {len(found)} replicates, the smallest p-value of {len(names)} sites' ranks is "
        f"{chances[worst]:.2g} (`{worst}`), and 90% intervals for λ cover "
        f"{plus_minus(*mean_and_error(found.covered), 2)}.",
    )


def _draw(prior: Any, rng: np.random.Generator, count: int) -> np.ndarray:
    values = rng.normal(prior.loc, prior.scale, (count, 1))
    return np.exp(values) if isinstance(prior, dist.LogNormal) else values


def trees(options: argparse.Namespace) -> None:
    """Records from the even trees. On the odd ones, posteriors are by importance sampling."""
    table, nodes = (pd.read_csv(options.data / f"trees_{x}.csv") for x in ("choices", "truth"))
    paths = {
        3: (1, 2, 3),
        4: (1, 2, 4),
        7: (5, 6, 7),
        8: (5, 6, 8),
        11: (9, 10, 11),
        12: (9, 10, 12),
    }
    truth = pd.DataFrame(
        {k: sum(nodes[f"node{n}"] for n in path) for k, path in paths.items()}
    ).set_axis(nodes.tree)
    even = table.loc[table.tree % 2 == 0, ["person", "tree", "leaf", "reward"]]
    log = its.read_log(even, task_column="tree", expert_column="person", arm_column="leaf")
    post = its.fit(log.bandit(), log.demos(), progress=False)
    (bandit, experts), rng, count = post.carry_over(), np.random.default_rng(SEED), 20_000
    scale, root = _draw(bandit.prior_scale, rng, count), np.linalg.cholesky(bandit.prior_cov)

    def gap() -> np.ndarray:
        return scale * rng.normal(size=(count, 6)) @ root.T

    theta = bandit.prior_mean + gap()
    mistake = _draw(experts[None].bias, rng, count) * gap()

    def chances(expert: its.Expert) -> np.ndarray:
        beta, lam = (_draw(x, rng, count) for x in (expert.beta, expert.lam))
        lean = 0 if expert.lean is None else expert.lean
        belief = theta + expert.conformity * mistake + lean + gap() / lam
        return softmax(beta * belief, axis=1).T

    own, alike = (
        {k: chances(x) for k, x in experts.items()},
        [chances(experts[None]) for _ in range(3)],
    )
    regrets = []
    for tree, rows in table[table.tree % 2 == 1].groupby("tree"):
        values, found = truth.loc[tree].to_numpy(), []
        rows = rows.drop_duplicates("person")
        for three in (rows.sample(3, random_state=rng) for _ in range(40)):
            arms = [log.arms.index(str(leaf)) for leaf in three.leaf]
            views = [own.get(str(person), own[None]) for person in three.person], alike
            weights = (
                np.prod([x[arm] for x, arm in zip(view, arms, strict=True)], 0) for view in views
            )
            found.append([values.max() - values[(each @ theta).argmax()] for each in weights])
        regrets.append(np.mean(found, 0))
    by_record, as_alike = np.transpose(regrets)
    ratio = plus_minus(*ratio_and_error(by_record, as_alike), 2)
    publish(
        PAGE,
        "trees",
        f"The regret is {by_record.mean():.1f} by their own records and {as_alike.mean():.1f} with "
        f"all taken as newcomers: a ratio of {ratio}. "
        f"The fit's R-hat and ESS are {checks_of(post)}.",
    )


def stores(tasks: int, each: int) -> pd.DataFrame:
    """Five arms and 100 experts, with ten rows in each task from `each` of them."""
    rng = np.random.default_rng(SEED)
    theta, habit = (
        0.4 * rng.normal(size=5) + rng.normal(size=(tasks, 5)),
        0.3 * rng.normal(size=(100, 5)),
    )
    beta, lam = rng.lognormal(0.7, [[0.5], [0.9]], (2, 100))[..., None]
    task = np.repeat(np.arange(tasks), each)
    expert = np.concatenate([rng.choice(100, each, replace=False) for _ in range(tasks)])
    belief = theta[task] + habit[expert] + rng.normal(size=(len(task), 5)) / lam[expert]
    task, expert, logits = (x.repeat(10 // each, 0) for x in (task, expert, beta[expert] * belief))
    arm = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    return pd.DataFrame(
        {"task": task, "expert": expert, "arm": arm, "reward": rng.normal(theta[task, arm])}
    )


def scale(options: argparse.Namespace) -> None:
    rows = []
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        plain = plain_seconds(folder)
        for each, tasks in product(options.each, (100, 1000)):
            stores(tasks, each).to_csv(path := folder / "stores.csv", index=False)
            seconds, (rhat, ess, peak) = process(folder, FIT, path)
            row = {
                "Tasks": tasks,
                "Experts in each": each,
                "Time over plain NumPyro's": f"{seconds / plain:.1f}",
            }
            rows.append(
                row | {"R-hat": f"{rhat:.3f}", "Effective draws": f"{ess:.0f}", "GB": f"{peak:.1f}"}
            )
    publish(PAGE, "scale", rows)


if __name__ == "__main__":
    studies = {x.__name__: x for x in (regret, calibration, trees, scale)}
    flags = parser(__doc__)
    flags.add_argument("studies", nargs="+", choices=studies)
    flags.add_argument("--data", type=Path, help="the folder of the trees' files")
    flags.add_argument("--runs", type=int, default=120, help="for regret and calibration")
    flags.add_argument("--lengths", type=int, nargs="+", default=[5, 20], help="of a record")
    flags.add_argument("--each", type=int, nargs="+", default=[10], help="experts in a task")
    flags.add_argument("--seed", type=int, default=SEED, help="0 for the half to make choices on")
    chosen = flags.parse_args()
    if chosen.data is None and "trees" in chosen.studies:
        sys.exit("give --data")
    warnings.simplefilter("ignore", its.InferenceWarning)  # The tables have R-hat.
    for study in chosen.studies:
        studies[study](chosen)
    publish(PAGE, "run", f"Measured on {machine()}.")
