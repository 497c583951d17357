"""Crowd labels and language models as judges: the studies of docs/results/people.md."""

import argparse
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.infer import MCMC, NUTS
from scipy.special import softmax

import ppl_its as its

from common import checks_of, mean_and_error, parser, plus_minus, publish

PAGE = "results/people.md"
SEED = 5  # The model was chosen on the crowds of the seeds 0 and 1.
FIRST_ANSWERS = 10  # It was chosen on the answers of the seeds below this.
KNOWN = 40


class Kind(NamedTuple):
    items: int
    workers: int
    votes: int  # for each item
    labels: int
    is_graded: bool = True  # Otherwise all items are equally hard, as in Dawid and Skene's model.
    skill: float = 1.6  # the mean, in logits
    fashion: float = 0.0  # a lean towards the first label that all workers share, in logits
    rarity: float = 0.0  # how far the first label is behind in every item
    mistake: float = 0.0  # the sd of an error in each item that all workers share


WORLDS = {
    "a shared habit": Kind(108, 39, 39, 2, skill=0.9, fashion=1.0, mistake=0.4),
    "a shared mistake": Kind(200, 30, 6, 4, mistake=0.7),
    "a rare label": Kind(400, 40, 3, 2, rarity=1.7, mistake=0.3),
    "equally hard items": Kind(200, 20, 7, 2, is_graded=False),
}


def crowd(rng: np.random.Generator, kind: Kind) -> pd.DataFrame:
    is_first = np.arange(kind.labels) == 0
    values = rng.normal(size=(kind.items, kind.labels)) - kind.rarity * is_first
    truth = values.argmax(1)
    if not kind.is_graded:
        values = np.eye(kind.labels)[truth]
    values = values + kind.mistake * rng.normal(size=values.shape)
    skill = rng.gamma(2.0, kind.skill / 2, kind.workers)
    habit = rng.normal(0, 0.8, (kind.workers, kind.labels)) + kind.fashion * is_first
    item = np.repeat(np.arange(kind.items), kind.votes)
    worker = np.concatenate([rng.permutation(kind.workers)[: kind.votes] for _ in truth])
    logits = skill[worker, None] * values[item] + habit[worker]
    arm = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    return pd.DataFrame({"item": item, "expert": worker, "arm": arm, "truth": truth[item]})


def vote(table: pd.DataFrame) -> np.ndarray:
    """(items, labels), with half a vote more for each label."""
    counts = pd.crosstab(table["item"], table.arm).to_numpy() + 0.5
    return counts / counts.sum(1, keepdims=True)


def dawid_skene(table: pd.DataFrame) -> np.ndarray:
    """By expectation maximisation from the vote, with half a count more in each cell."""
    item, worker, label = table[["item", "expert", "arm"]].to_numpy().T
    chances = vote(table)
    width = chances.shape[1]
    for _ in range(50):
        confusion = np.full((worker.max() + 1, width, width), 0.5)  # said, then true
        np.add.at(confusion, (worker, label), chances[item])
        logits = np.tile(np.log(chances.mean(0)), (len(chances), 1))
        np.add.at(logits, item, np.log(confusion / confusion.sum(1, keepdims=True))[worker, label])
        chances = softmax(logits, axis=1)
    return chances


def plain_logit(table: pd.DataFrame) -> np.ndarray:
    """A hierarchical logit with a skill and a habit for each worker, in plain NumPyro."""
    item, worker, label = table[["item", "expert", "arm"]].to_numpy().T
    items, workers, width = item.max() + 1, worker.max() + 1, label.max() + 1

    def normal(name: str, *shape: int) -> jax.Array:
        return numpyro.sample(name, dist.Normal(), sample_shape=shape)

    def model() -> None:
        values = 0.4 * normal("common", width) + normal("own", items, width)
        numpyro.deterministic("values", values)
        spreads = numpyro.sample("spreads", dist.HalfNormal(), sample_shape=(2,))
        skill = jnp.exp(0.5 + normal("usual") + spreads[0] * normal("skill", workers, 1))
        habit = normal("fashion", width) + spreads[1] * normal("habit", workers, width)
        logits = skill[worker] * values[item] + habit[worker]
        numpyro.sample("labels", dist.Categorical(logits=logits), obs=label)

    mcmc = MCMC(NUTS(model), num_warmup=300, num_samples=1000, progress_bar=False)
    mcmc.run(jax.random.key(0))
    values = np.asarray(mcmc.get_samples()["values"])
    # No vote can show a mistake that all share, so one of sd 0.5 is added afterwards.
    best = np.random.default_rng(0).normal(values, 0.5).argmax(-1)
    return np.eye(width)[best].mean(0)


BASELINES = {"Vote": vote, "Dawid–Skene": dawid_skene, "Plain logit": plain_logit}


def score(chances: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """The share of the items that are right, and the log loss."""
    loss = -np.log(chances[np.arange(len(truth)), truth].clip(1e-3))
    return np.array([np.mean(chances.argmax(1) == truth), loss.mean()])


def labels(options: argparse.Namespace) -> None:
    rng, rows = np.random.default_rng(options.seed), []
    for name, kind in WORLDS.items():
        scores, checks = [], []
        for _ in range(options.crowds):
            table = crowd(rng, kind)
            log = its.read_log(table, task_column="item", arms=range(kind.labels))
            post = its.fit(log.bandit(), log.demos(), progress=False)
            checks.append(checks_of(post))
            found = [*(method(table) for method in BASELINES.values()), post.prob_best]
            truth = table.groupby("item").truth.first().to_numpy()
            scores.append([score(chances, truth) for chances in found])
        means = np.mean(scores, 0)
        row = {"Crowd": name, "Items, workers, votes an item, labels": str(kind[:4])[1:-1]}
        for method, figures in zip([*BASELINES, "`ppl_its`"], means, strict=True):
            row[method] = "{:.3f}, {:.2f}".format(*figures)
        rivals = [means[:2, 0].argmax(), means[:3, 1].argmin()]
        each = np.array(scores)
        gaps = (each[:, -1, at] - each[:, rival, at] for at, rival in enumerate(rivals))
        row["Less the best"] = ", ".join(plus_minus(*mean_and_error(x), 3) for x in gaps)
        row["R-hat, ESS"] = "; ".join(checks)
        rows.append(row)
        print(row, file=sys.stderr, flush=True)
    publish(PAGE, "labels", rows)


def judges(options: argparse.Namespace) -> None:
    table, rows = pd.read_csv(options.data / "judges.csv"), []
    truth = table.groupby("item").truth.first()
    for seed in range(FIRST_ANSWERS, FIRST_ANSWERS + options.answers):
        known = np.random.default_rng(seed).choice(truth.index, KNOWN, replace=False)
        is_known = table["item"].isin(known)
        given = table.assign(gold=table.truth.where(is_known))
        log = its.read_log(given, task_column="item", answer_column="gold")
        post = its.fit(log.bandit(), log.demos(), progress=False)
        others = ~np.isin(log.tasks, known)
        answers = pd.Index(log.arms).get_indexer(truth[list(log.tasks)])
        right, loss = score(post.prob_best[others], answers[others])
        each = (table.arm == table.truth)[~is_known].groupby(table.expert).mean()
        rows.append(
            {
                "Best judge": f"{each.max():.3f}",
                "`ppl_its`": f"{right:.3f}",
                "Its log loss": f"{loss:.2f}",
                "R-hat, ESS": checks_of(post),
            }
        )
    publish(PAGE, "judges", rows)


def main() -> None:
    studies = {study.__name__: study for study in (labels, judges)}
    options = parser(__doc__)
    options.add_argument("studies", nargs="+", choices=studies)
    options.add_argument("--data", type=Path, help="the folder of judges.csv")
    for name, default in {"seed": SEED, "crowds": 2, "answers": 3}.items():
        options.add_argument(f"--{name}", type=int, default=default)
    given = options.parse_args()
    warnings.simplefilter("ignore", its.InferenceWarning)  # The tables give the checks.
    for name in given.studies:
        studies[name](given)


if __name__ == "__main__":
    main()
