"""A log that a fit has not seen, in the terms of that fit: its arms, and its coding of columns."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from ppl_its.errors import InputError
from ppl_its.io.encoding import Encoding, LogBandit
from ppl_its.io.offers import Options
from ppl_its.io.table import header_key
from ppl_its.problem import Bandit, Demonstrations, Expert, Problem
from ppl_its.problem.bandit import arm_labels
from ppl_its.problem.names import POLICY, as_name
from ppl_its.runtime.text import listed

if TYPE_CHECKING:
    from ppl_its.io.log import Competence, Log


def as_demos(
    log: "Log", problem: Problem, expert: "Competence"
) -> tuple[list[Demonstrations], Int[np.ndarray, " N"]]:
    """The log as decisions on the problem's bandit, and each one's place in the log."""
    bandit = problem.bandit
    data = log.decisions
    if log.costs != bandit.costs and not np.isnan(data.rewards).all():
        raise InputError(
            "read both logs with `cost_column`, or neither: only one of them has costs"
        )
    labels = arm_labels(bandit, bandit.num_arms or len(log.arms))
    names = [as_name(label) for label in labels]
    if unknown := [name for name in log.arms if name not in names]:
        raise InputError(
            f"the fit has no arm {listed(unknown)}; read the log that it is fitted to with `arms`, "
            "and list every arm there"
        )
    places = pd.Index(log.arms).get_indexer(names)
    offered = _offered(log, places)
    features = _features(bandit, data.options, places, offered)
    in_the_fit = pd.Index(names).get_indexer(log.arms)
    arms = np.array(labels, object)[in_the_fit[data.chosen]]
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


def _offered(log: "Log", places: Int[np.ndarray, " K"]) -> Bool[np.ndarray, "N K"]:
    """Which of the fit's arms were on offer. `places` are theirs in the log, or −1."""
    options = log.decisions.options
    if options.available is not None:
        return options.available[:, places] & (places >= 0)
    # A log that says nothing of what was on offer names only the arms that somebody chose.
    is_silent = log.decisions.schema.layout == "wide" and not options.features
    return np.tile((places >= 0) | is_silent, (len(log), 1))


def _features(
    bandit: Bandit,
    options: Options,
    places: Int[np.ndarray, " K"],
    offered: Bool[np.ndarray, "N K"],
) -> Float[np.ndarray, "N K d"] | None:
    encoding = bandit.encoding if isinstance(bandit, LogBandit) else None
    has_periods = encoding is not None and encoding.coding.periods and options.periods is not None
    if bandit.actions is not None and not has_periods:
        return None
    if encoding is None:
        raise InputError(
            "the fit's bandit does not come from a log's bandit(), so how it turns columns "
            "into features is unknown; give Demonstrations with their features"
        )
    return recoded(encoding, options, places, offered, "the fit")


def _usual(problem: Problem) -> Expert | None:
    """What the fit assumed of each of its people, if that was the same for all."""
    from ppl_its.problem.serialising import describe_expert  # Reading must not wait for JAX.

    people = [
        replace(x.expert, group=None, one_sided=False) for x in problem.demos if x.name != POLICY
    ]
    return people[0] if len({repr(describe_expert(x)) for x in people}) == 1 else None


def recoded(
    encoding: Encoding,
    options: Options,
    places: Int[np.ndarray, " K"],
    offered: Bool[np.ndarray, "N K"],
    whose: str,
) -> Float[np.ndarray, "N K d"]:
    """A log's raw columns with the centring, levels and arms of the log that a fit came from."""

    def matched(
        names: Sequence[str], columns: Mapping[str, np.ndarray], option: str
    ) -> dict[str, np.ndarray]:
        keyed = {header_key(name): values for name, values in columns.items()}
        if absent := [name for name in names if header_key(name) not in keyed]:
            raise InputError(f"{whose} needs {listed(absent)}; name it in the log's `{option}`")
        return {name: keyed[header_key(name)] for name in names}

    coding = encoding.coding
    changing = [term.name for term in coding.features if term.name not in coding.fixed]
    features = matched(changing, options.features, "features")
    features = {name: values[:, places] for name, values in features.items()}
    context = matched([term.name for term in coding.context], options.context, "context")
    coding.check_size(options.decisions)
    options = Options(options.decisions, offered, features, context, options.periods)
    return encoding.expanded(coding.encode(options))
