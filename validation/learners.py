"""People who learn as they go: studies of docs/results/people.md."""

import argparse
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from real_logs import FACTORS

import ppl_its as its

from common import (
    checks_of,
    converged,
    final_regret,
    if_converged,
    kept,
    mean_and_error,
    measured,
    parser,
    plus_minus,
    publish,
    ratio_and_error,
)

PAGE = "results/people.md"
SEED = 5  # The model was chosen on the worlds of the seed 0.
ARMS, ROWS, PEOPLE = 3, 8, 5
ERROR = 0.5
SHARES = {"all": 1.0, "a tenth": 0.1}  # of a real log's rewards that are kept


class Mind:
    """What one person has seen in one task. They start from a belief with an `error` of that sd."""

    def __init__(self, rng: np.random.Generator, theta: np.ndarray, error: float) -> None:
        self.rng = rng
        self.belief = theta + error * rng.normal(size=len(theta))
        self.pulls, self.total, self.recent = np.zeros((3, len(theta)))
        self.last, self.won = int(rng.integers(len(theta))), True

    def see(self, arm: int, reward: float) -> None:
        self.pulls[arm] += 1
        self.total[arm] += reward
        self.recent[arm] += 0.5 * (reward - self.recent[arm])
        self.last, self.won = arm, reward > 0

    def updated(self, pulls: float) -> np.ndarray:
        """Their belief now, if what they knew is worth so many pulls to them."""
        return (pulls * self.belief + self.total) / (pulls + self.pulls)

    def softly(self, values: np.ndarray) -> np.ndarray:
        return 3 * values + self.rng.gumbel(size=len(values))


def greedy(mind: Mind) -> np.ndarray:
    """Tries each arm once, and then takes the best average."""
    untried = 1e6 * (1 + mind.rng.random(len(mind.pulls)))
    return np.where(mind.pulls == 0, untried, mind.total / mind.pulls.clip(1))


def thompson(mind: Mind) -> np.ndarray:
    return mind.rng.normal(mind.total / (1 + mind.pulls), (1 + mind.pulls) ** -0.5)


def win_stay(mind: Mind) -> np.ndarray:
    is_last = np.arange(len(mind.pulls)) == mind.last
    return mind.rng.random(len(is_last)) + (2 if mind.won else -2) * is_last


RULES: dict[str, Callable[[Mind], np.ndarray]] = {
    "greedy": greedy,
    "delta rule": lambda mind: mind.softly(mind.recent),
    "Thompson": thompson,
    "win-stay": win_stay,
    "only know": lambda mind: mind.softly(mind.belief),
    "know, and learn slowly": lambda mind: mind.softly(mind.updated(4)),
    "know, and learn fast": lambda mind: mind.softly(mind.updated(1)),
}
CHANGES: dict[str, Callable[[pd.DataFrame], pd.DataFrame]] = {
    "": lambda table: table,
    "a tenth logged": lambda x: x.assign(reward=x.reward.where(x.luck < 0.1)),
    "shuffled": lambda table: table.sort_values("luck"),
    "sorted by arm": lambda table: table.sort_values("arm", kind="stable"),
}


class Case(NamedTuple):
    rule: str
    change: str = ""
    error: float = ERROR

    @property
    def name(self) -> str:
        error = "" if self.error == ERROR else f"an error of {self.error:g}"
        return ", ".join(filter(None, [self.rule, error, self.change]))


CASES = [Case(rule) for rule in RULES]
CASES += [Case("know, and learn fast", error=1.0)]
CASES += [Case("delta rule", change) for change in CHANGES if change]
CASES += [Case("greedy", "shuffled"), Case("know, and learn fast", "shuffled")]
CASES += [Case("only know", "sorted by arm")]


def played(
    rng: np.random.Generator, rule: str, tasks: int, rows: int = ROWS, error: float = ERROR
) -> tuple[pd.DataFrame, np.ndarray]:
    """A log in which one person decides in each task, and the arms' true means."""
    thetas, table = rng.normal(size=(tasks, ARMS)), []
    for task, theta in enumerate(thetas):
        mind = Mind(rng, theta, error)
        for _ in range(rows):
            arm = int(RULES[rule](mind).argmax())
            mind.see(arm, reward := rng.normal(theta[arm]))
            table.append((task, task % PEOPLE, arm, reward, rng.random()))
    return pd.DataFrame(table, columns=["task", "expert", "arm", "reward", "luck"]), thetas


def scores(post: its.Posterior, thetas: np.ndarray) -> np.ndarray:
    """For each task, the log loss of its best arm and the cover of its 90% intervals."""
    thetas = thetas.reshape(-1, thetas.shape[-1])
    chances = post.prob_best.reshape(thetas.shape)[range(len(thetas)), thetas.argmax(1)]
    low, high = (post.summary()[end].to_numpy().reshape(thetas.shape) for end in ("low", "high"))
    return np.stack([-np.log(chances.clip(1e-3)), ((low < thetas) & (thetas < high)).mean(1)])


def compared(log: its.Log, thetas: np.ndarray) -> dict[str, str]:
    """A row of the three models' figures. The differences are paired by task."""
    fixed = {name: replace(x, learning=0.0) for name, x in log.default_experts.items()}
    data = {"alone": (None, log.history()), "fixed": (log.demos(fixed),), "default": (log.demos(),)}
    fits = {name: its.fit(log.bandit(), *x, progress=False) for name, x in data.items()}
    found = {name: scores(post, thetas) for name, post in fits.items()}
    row = {
        heading: if_converged(fits[name], "{:.2f}, {:.2f}".format(*found[name].mean(1)))
        for name, heading in zip(data, ["Rewards alone", "Fixed belief", "Default"], strict=True)
    }
    for name, heading in {"alone": "Less rewards alone", "fixed": "Less fixed"}.items():
        gap = plus_minus(*mean_and_error(found["default"][0] - found[name][0]), 3)
        row[heading] = if_converged(fits[name], if_converged(fits["default"], gap))
    worst = max(fits.values(), key=lambda x: (bool(x.diagnostics.doubts), x.diagnostics.max_rhat))
    return row | {"R-hat, ESS": checks_of(worst)}


def rules(options: argparse.Namespace) -> None:
    rows = []
    for case in CASES:
        # How shuffled rows are allowed for was chosen on the worlds of the seeds up to SEED + 1.
        rng = np.random.default_rng(options.seed + 2)
        table, thetas = played(rng, case.rule, options.tasks, error=case.error)
        log = its.read_log(CHANGES[case.change](table).drop(columns="luck"), task_column="task")
        row = kept(options.keep, case.name, partial(compared, log, thetas))
        rows.append({"People": case.name} | row)
    publish(PAGE, "rules", rows)


@measured(PAGE, "one task run")
def one_task(options: argparse.Namespace) -> None:
    """Each log is one person's in one task, so nothing but its own rows shows what they are."""
    rows = []
    bandit = its.Bandit.independent(ARMS)
    usual = its.Expert(bias=None, lapse=None)
    experts = [its.Expert(lam=0, beta=0), usual, replace(usual, learning=None)]
    for rule in RULES:
        table, thetas = played(np.random.default_rng(options.seed), rule, options.tasks, 12)
        found = np.empty((len(experts), 2, len(thetas)))
        for task, own in table.groupby("task"):
            for at, expert in enumerate(experts):
                demos = its.Demonstrations(own.arm, own.reward, expert=expert)
                found[at, :, task] = scores(converged(bandit, demos), thetas[task])[:, 0]
        cells = ["{:.2f}, {:.2f}".format(*x) for x in found.mean(2)]
        cells += [plus_minus(*mean_and_error(found[2, 0] - x), 3) for x in found[:2, 0]]
        headings = ["Rewards alone", "Fixed belief", "Default", "Less rewards alone", "Less fixed"]
        rows.append({"People": rule} | dict(zip(headings, cells, strict=True)))
        print(rows[-1], file=sys.stderr, flush=True)
    publish(PAGE, "one task", rows)


def _buttons(options: argparse.Namespace, share: float) -> dict[str, str]:
    table, truth = (pd.read_csv(options.data / f"buttons_{x}.csv") for x in ("choices", "truth"))
    table = table[table.person % 6 == options.seed % 6]
    truth.index = truth.person.astype(str) + "/" + truth.task.astype(str)
    luck = np.random.default_rng(options.seed).random(len(table))
    table = table.assign(reward=table.reward.where(luck < share))
    log = its.read_log(table, task_column=["person", "task"], expert_column="person")
    chances = truth.loc[list(log.tasks), list(log.arms)].to_numpy()
    alone = its.fit(log.bandit(), history=log.history(), progress=False)
    post = its.fit(log.bandit(), log.demos(), progress=False)
    before, after = scores(alone, chances), scores(post, chances)
    return {
        "Rewards alone": "{:.2f}, {:.2f}".format(*before.mean(1)),
        "Default": "{:.2f}, {:.2f}".format(*after.mean(1)),
        "Less rewards alone": plus_minus(*mean_and_error(after[0] - before[0]), 3),
        "R-hat, ESS": f"{checks_of(alone)}; {checks_of(post)}",
    }


def buttons(options: argparse.Namespace) -> None:
    """A sixth of the people. The model was chosen on even-numbered ones."""
    rows = []
    for name, share in SHARES.items():
        row = kept(options.keep, f"buttons, {name}", partial(_buttons, options, share))
        rows.append({"Rewards logged": name} | row)
    publish(PAGE, "buttons", rows)


def _chemists(options: argparse.Namespace, share: float) -> its.Log:
    """With that `share` of their rewards."""
    table = pd.read_csv(options.data / "reactions_choices.csv")
    luck = np.random.default_rng(options.seed).random(len(table))
    table["reward"] = table.reward.where(luck < share)
    arms = pd.read_csv(options.data / "reactions_arms.csv")
    return its.read_log(table, arms=arms, features=FACTORS, order_column="step")


def _yields(post: its.Posterior, data: Path) -> str:
    """The means' RMSE, the true yield of a Thompson draw's pick, and the intervals' cover."""
    found = post.summary().join(pd.read_csv(data / "reactions_truth.csv", index_col="arm"))
    truth = found["yield"]
    error = np.sqrt(np.mean((found["mean"] - truth) ** 2))
    cover = truth.between(found.low, found.high).mean()
    return f"{error:.1f}, {found.prob_best @ truth:.1f}, {cover:.2f}"


def _all_chemists(options: argparse.Namespace, share: float) -> dict[str, str]:
    log = _chemists(options, share)
    alone = its.fit(log.bandit(), history=log.history(), progress=False)
    start = time.process_time()
    post = its.fit(log.bandit(), log.demos(), num_draws=options.draws, num_chains=2)
    print(post.diagnostics.verdict, _yields(post, options.data), file=sys.stderr)
    return {
        "Rewards alone": if_converged(alone, _yields(alone, options.data)),
        "Default": if_converged(post, _yields(post, options.data)),
        "R-hat, ESS": f"{checks_of(alone)}; {checks_of(post)}",
        "CPU minutes": f"{(time.process_time() - start) / 60:.0f}",
    }


def chemists(options: argparse.Namespace) -> None:
    """All fifty. The default's four chains would take hours, so two short ones stand in."""
    rows = []
    for name, share in SHARES.items():
        row = kept(options.keep, f"chemists, {name}", partial(_all_chemists, options, share))
        rows.append({"Rewards logged": name} | row)
    publish(PAGE, "chemists", rows)


def regret(options: argparse.Namespace) -> None:
    """What allowing for learning costs Thompson sampling under the paper's expert."""
    world = its.Scenario(num_arms=5, beta=5, lam=10, num_demos=10, horizon=200)
    usual = its.Expert(bias=None, lapse=None)
    runs = {"num_runs": options.runs, "seed": options.seed, "methods": ["nuts"]}
    fixed, default = (
        final_regret(world, assume=x, **runs).to_numpy().ravel()
        for x in (usual, replace(usual, learning=None))
    )
    ratio = plus_minus(*ratio_and_error(default, fixed), 2)
    publish(PAGE, "regret", f"Over {options.runs} paired runs, the ratio is **{ratio}**.")


def main() -> None:
    studies = {x.__name__: x for x in (rules, one_task, buttons, chemists, regret)}
    options = parser(__doc__)
    options.add_argument("studies", nargs="+", choices=studies)
    options.add_argument("--data", type=Path, help="the folder of the real logs")
    defaults = {"seed": SEED, "tasks": 100, "draws": 250, "runs": 200}
    for name, default in defaults.items():
        options.add_argument(f"--{name}", type=int, default=default)
    given = options.parse_args()
    warnings.simplefilter("ignore", its.InferenceWarning)  # The tables give the checks.
    for name in given.studies:
        studies[name](given)


if __name__ == "__main__":
    main()
