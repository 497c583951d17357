"""Opening an agent's file of format 1 or 2, which kept a belief and only part of its causes."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ppl_its.agent import tables
from ppl_its.agent.arms import Arms
from ppl_its.agent.book import (
    DECISION_COLUMNS,
    OUTCOME_COLUMNS,
    PENDING,
    PRESUMED,
    REPORTED,
    Book,
    Columns,
    objects,
)
from ppl_its.agent.deciding import Record, SavedChain
from ppl_its.agent.experience import MAX_DECISIONS, Archive, Experience
from ppl_its.agent.expert_logs import LogBatch
from ppl_its.agent.memory import Memory, Snapshot, kept_after
from ppl_its.errors import InferenceWarning
from ppl_its.inference.rewards import NOT_FOLDED, Arrays, Rewards, under
from ppl_its.inference.targets import target_of
from ppl_its.io.encoding import Encoding
from ppl_its.problem import Demonstrations, Problem

Header = dict[str, Any]  # JSON

# It stands for the replica that was told whatever the file does not hold row by row.
_EARLIER = "earlier format"
_MISFOLDED = 6.0  # posterior sds between the stored belief and that of the rows that are kept


def upgraded(
    header: Header,
    arrays: Arrays,
    arms: Arms,
    demos: list[Demonstrations],
    chain: SavedChain,
    digest: str,
) -> Record:
    experience = _experience(header, arrays, arms, demos, digest)
    stored = experience.archive.rewards.restored(arrays, "rewards", arms.bandit)
    observed = header.get("observed") or round(float(stored.count))
    known = sum(int(book["learned"].sum()) for book in experience.books)
    missing = observed - known - experience.archive.size
    is_folded = bool(arrays.get("past/count"))

    if is_folded and known > missing > 0 and _is_misfolded(experience, stored):
        warnings.warn(
            f"This agent's older rewards were folded wrongly. The {observed - missing:,} that its "
            f"file keeps row by row were folded again, and the other {missing:,} are left out.",
            InferenceWarning,
            stacklevel=4,
        )
    elif missing > 0:
        has_sums = arrays.get("rewards/per_arm", True)  # Gaussian sums have no such entry.
        if has_sums and not experience.half_life:
            rewards = _without_books(stored, experience)
            size = observed - known
        else:
            for book in experience.books:
                book["archived"][:] = book["learned"]
            rewards = stored
            size = observed
        experience.archive = Archive(rewards, experience.clock, size, {_EARLIER: missing})
        experience.told[_EARLIER] = missing

    counters = {"decisions": header["counters"]["draws"]} | header["counters"]
    return Record(
        experience,
        None if is_folded else Snapshot(stored, experience.clock),  # Such rows are folded again.
        chain._replace(pool_is_current=counters.pop("pool_seen", None) == observed),
        counters,
        header["sampler"],
        header.get("policy", {"name": "thompson", "settings": {}}),
        header["seed"],
        header.get("horizon"),
    )


def _experience(
    header: Header, arrays: Arrays, arms: Arms, demos: list[Demonstrations], digest: str
) -> Experience:
    """With only the logs' rewards in its archive."""
    # Every agent from one file of format 1 is its replica.
    ledger = header.get("ledger", {"limit": MAX_DECISIONS, "origin": digest})
    decisions = _book("decisions", ledger, arrays, arms)
    updates = _book("updates", ledger, arrays, arms)
    now = decisions.total + updates.total
    ticks = np.arange(now - len(decisions) - len(updates), now) + 1.0
    decisions["tick"][:] = ticks[: len(decisions)]
    updates["tick"][:] = ticks[len(decisions) :]

    bandit = arms.bandit
    half_life = header.get("half_life")
    logged = Problem.of(bandit, demos).rows
    ages = None
    if half_life and demos:
        weights = (header["fade"] * arrays[f"weights/{j}"] for j in range(len(demos)))
        ages = tuple(-half_life * np.log2(x) for x in weights)
        rewarded = [x[~np.isnan(log.rewards)] for x, log in zip(ages, demos, strict=True)]
        logged = logged._replace(weights=kept_after(np.concatenate(rewarded), half_life))
    rewards = target_of(replace(Problem.of(bandit), rows=logged)).rewards
    return Experience(
        replace(arms, turns={arms.labels[arm]: 1 for arm in header["retired"]}),
        (LogBatch("first", 0.0, now, tuple(demos), ages),),
        Archive(rewards, now, len(logged.arms), {}),
        half_life=half_life,
        limit=ledger["limit"],
        origin=ledger["origin"],
        decisions=decisions,
        updates=updates,
        heard=decisions["time"].max(initial=0.0),
    )


def _without_books(sums: Rewards, experience: Experience) -> Rewards:
    """Sums can be taken apart, so that the journal's outcomes can still be corrected."""
    for book in experience.books:
        rows = book.pulls(book["learned"])
        if len(rows.arms):
            negated = rows._replace(weights=-np.ones(len(rows.arms)))
            sums = sums.add(negated, experience.arms.bandit.options)
    return sums


def _is_misfolded(experience: Experience, stored: Rewards) -> bool:
    target = Memory(experience.replica()).knowledge.target
    return stored.keeper(target.model, NOT_FOLDED).gap(target.rewards, stored) > _MISFOLDED


def _book(name: str, ledger: Header, arrays: Arrays, arms: Arms) -> Book:
    defaults = DECISION_COLUMNS if name == "decisions" else OUTCOME_COLUMNS
    data = ledger.get(name, {"counts": {}, "batches": []})
    if not data["batches"]:
        return Book(defaults, None, data["counts"])
    columns = _columns(data["batches"], under(arrays, f"{name}/"), arms)
    if name == "decisions":
        columns |= _raw_columns(data["batches"], arms.encoding)
        columns["id"] = objects(map("{}-{}".format, columns["writer"], columns["number"]))
    order = np.argsort(columns["time"].astype(float), kind="stable")
    wanted = {*defaults, "features"}
    return Book(defaults, {k: x[order] for k, x in columns.items() if k in wanted}, data["counts"])


def _columns(batches: list[Header], arrays: Arrays, arms: Arms) -> Columns:
    def of_batches(key: str) -> np.ndarray:
        return np.repeat(objects(x[key] for x in batches), [x["size"] for x in batches])

    arm, propensity, reward = arrays["numbers"].T
    played = arm.astype(int)
    # The file does not say which zeros `expire` wrote, so a late outcome may replace any.
    standing = np.select([np.isnan(reward), reward == 0], [PENDING, PRESUMED], REPORTED)
    columns = {key: of_batches(key) for key in ("time", "writer", "num_arms")}
    columns |= {
        "number": np.concatenate([x["first"] + np.arange(x["size"]) for x in batches]),
        "arm": played,
        "played": played,
        "propensity": propensity,
        "reward": reward,
        "standing": standing,
        "learned": standing != PENDING,
        "teller": np.full(len(arm), _EARLIER, object),
    }
    has_features = of_batches("has_features").astype(bool)
    if has_features.any():
        columns["features"] = np.zeros((len(arm), arms.bandit.dim))
        columns["features"][has_features] = arrays["features"]
        columns["features"][~has_features] = arms.features_of(played[~has_features])
    return columns


def _raw_columns(batches: list[Header], encoding: Encoding | None) -> Columns:
    headers, cells = zip(*(_raw(batch, encoding) for batch in batches), strict=True)
    sizes = [batch["size"] for batch in batches]
    return {"headers": np.repeat(objects(headers), sizes), "cells": np.concatenate(cells)}


def _raw(batch: Header, encoding: Encoding | None) -> tuple[tuple[str, ...], np.ndarray]:
    """A batch's raw rows, as `tables.asked` keeps them."""
    if batch["cells"] is None or encoding is None:
        return (), np.full(batch["size"], None)
    if encoding.schema.layout == "wide":
        return tuple(batch["columns"]), objects([row] for row in batch["cells"])
    read = encoding.encode(pd.DataFrame(batch["cells"], columns=batch["columns"]))
    return read.headers, tables.by_decision(read.cells, read.group)
