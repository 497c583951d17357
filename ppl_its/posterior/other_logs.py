"""A log that a fit has not seen, in the terms of that fit: its arms, and its coding of columns."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ppl_its.errors import InputError
from ppl_its.io import Log, read_log, read_with
from ppl_its.io.coding import Coding
from ppl_its.io.offers import Options
from ppl_its.io.table import header_key
from ppl_its.problem import Demonstrations, Expert, Problem
from ppl_its.problem.bandit import arm_labels
from ppl_its.problem.names import POLICY, as_name
from ppl_its.runtime.text import listed


def as_demos(
    problem: Problem, source: Any, expert: Expert | Mapping[str, Expert] | None
) -> tuple[list[Demonstrations], np.ndarray]:
    """A `Log` or a table as decisions on the problem's bandit, and each one's place in the log."""
    bandit, encoding = problem.bandit, getattr(problem.bandit, "encoding", None)
    if isinstance(source, Log):
        log = source
    else:
        log = read_log(source) if encoding is None else read_with(encoding, source)
    if log.costs != bandit.costs and not np.isnan(log.decisions.rewards).all():
        raise InputError(
            "read both logs with `cost_column`, or neither: only one of them has costs"
        )
    data, labels = log.decisions, arm_labels(bandit, bandit.num_arms or len(log.arms))
    names = list(map(as_name, labels))
    if unknown := [name for name in log.arms if name not in names]:
        raise InputError(
            f"the fit has no arm {listed(unknown)}; read the log that it is fitted to with `arms`, "
            "and list every arm there"
        )
    places, available = pd.Index(log.arms).get_indexer(names), data.options.available
    # A log that says nothing of what was on offer names only the arms that somebody chose.
    silent = available is None and data.schema.layout == "wide" and not data.options.features
    offered = np.ones((len(log), len(log.arms)), bool) if available is None else available
    offered = offered[:, places] & ((places >= 0) | silent)
    features = None
    if bandit.actions is None:
        if encoding is None:
            raise InputError(
                "the fit's bandit does not come from a log's bandit(), so how it turns columns "
                "into features is unknown; give Demonstrations with their features"
            )
        features = recoded(encoding.coding, data.options, places, offered, "the fit")
    arms = np.array(labels, object)[pd.Index(names).get_indexer(log.arms)[data.chosen]]
    demos = [
        replace(
            one,
            arms=arms[rows],
            available=None if offered.all() else offered[rows],
            features=None if features is None else features[rows],
        )
        for one, rows in zip(log.demos(expert or _usual(problem)), data.by_expert(), strict=True)
    ]
    return demos, np.concatenate(data.by_expert())


def _usual(problem: Problem) -> Expert | None:
    """What the fit assumed of each of its people, if that was the same for all."""
    people = [replace(x.expert, group=None) for x in problem.demos if x.name != POLICY]
    return people[0] if len(set(map(repr, people))) == 1 else None


def recoded(
    coding: Coding, options: Options, places: np.ndarray, offered: np.ndarray, whose: str
) -> np.ndarray:
    """A log's raw columns with the centring, levels and arms of the log that a fit came from."""
    found = []
    for terms, columns, option in (
        ([x for x in coding.features if x.name not in coding.fixed], options.features, "features"),
        (coding.context, options.context, "context"),
    ):
        keyed = {header_key(name): values for name, values in columns.items()}
        if absent := [term.name for term in terms if header_key(term.name) not in keyed]:
            raise InputError(f"{whose} needs {listed(absent)}; name it in the log's `{option}`")
        found.append({term.name: keyed[header_key(term.name)] for term in terms})
    features = {name: values[:, places] for name, values in found[0].items()}
    coding.check_size(options.decisions)
    return coding.encode(Options(options.decisions, offered, features, found[1]))
