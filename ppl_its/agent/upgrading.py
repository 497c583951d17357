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
    objects,
)
from ppl_its.agent.deciding import SavedChain
from ppl_its.agent.experience import MAX_DECISIONS, Archive, Experience
from ppl_its.agent.expert_logs import LogBatch
from ppl_its.agent.folding import Folder, can_fold
from ppl_its.agent.memory import MOST_ROWS, Memory, Snapshot, rows_of
from ppl_its.agent.record import Record
from ppl_its.agent.stored_rewards import Arrays, read_rewards, under
from ppl_its.errors import InferenceWarning
from ppl_its.inference.fast.reward_statistics import statistics_of
from ppl_its.io.encoding import Encoding
from ppl_its.problem import Demonstrations, Problem

# It stands for the replica that was told whatever the file does not hold row by row.
_EARLIER = "earlier format"
_MISFOLDED = 6.0  # posterior sds between the stored belief and that of the rows that are kept


def upgraded(
    header: dict[str, Any],
    arrays: Arrays,
    arms: Arms,
    demos: list[Demonstrations],
    chain: SavedChain,
    digest: str,
) -> Record:
    bandit, half_life = arms.bandit, header.get("half_life")
    # Every agent from one file of format 1 is its replica.
    ledger = header.get("ledger", {"limit": MAX_DECISIONS, "origin": digest})
    books: dict[str, Any] = {}
    for name, counts in (("decisions", "decided"), ("updates", "updated")):
        data = ledger.get(name, {"counts": {}, "batches": []})
        books[counts] = data["counts"]
        books[name] = _book(name, data["batches"], under(arrays, f"{name}/"), arms)
    decisions, updates = books["decisions"], books["updates"]
    now = sum([*books["decided"].values(), *books["updated"].values()])
    ticks = np.arange(now - len(decisions) - len(updates), now) + 1.0
    decisions["tick"][:], updates["tick"][:] = np.split(ticks, [len(decisions)])

    ages = None
    if half_life:
        weights = (header["fade"] * arrays[f"weights/{j}"] for j in range(len(demos)))
        ages = tuple(-half_life * np.log2(x) for x in weights)
    stored, logged = read_rewards(bandit, arrays, "rewards"), Problem.of(bandit, demos).rows
    observed = header.get("observed") or round(float(stored.count))
    known = int(decisions["learned"].sum()) + len(updates)
    missing = observed - known - len(logged.arms)
    if ages:
        rewarded = [x[~np.isnan(log.rewards)] for x, log in zip(ages, demos, strict=True)]
        logged = logged._replace(weights=0.5 ** (np.concatenate(rewarded) / half_life))
    experience = Experience(
        replace(arms, turns={arms.labels[arm]: 1 for arm in header["retired"]}),
        (LogBatch("first", 0.0, now, tuple(demos), ages),),
        Archive(statistics_of(bandit, bandit.family, logged), now, len(logged.arms), {}),
        half_life,
        ledger["limit"],
        ledger["origin"],
        **books,
    )

    is_folded = can_fold(stored) and bool(stored.folded and stored.folded.in_theta.count)
    if missing > 0 and is_folded and known > missing and _is_misfolded(experience, stored):
        warnings.warn(
            f"This agent's older rewards were folded wrongly. The {observed - missing:,} that its "
            f"file keeps row by row were folded again, and the other {missing:,} are left out.",
            InferenceWarning,
            stacklevel=5,
        )
    elif missing > 0:
        rewards, size = stored, observed
        if can_fold(stored) or half_life:
            for book in (decisions, updates):
                book["archived"][:] = book["learned"]
        else:  # Sums can be taken apart, so that the journal's outcomes can still be corrected.
            for book in (x for x in (decisions, updates) if x["learned"].any()):
                rows = rows_of(book, book["learned"])
                rewards = rewards.add(
                    rows._replace(weights=-np.ones(len(rows.arms))), bandit.options
                )
            size -= known
        experience.archive = Archive(rewards, now, size, {_EARLIER: missing})
        experience.told[_EARLIER] = missing

    # Rows that were folded are folded again.
    is_sound = not can_fold(stored) or not (is_folded or stored.num_rows > MOST_ROWS)
    counters = {"decisions": header["counters"]["draws"]} | header["counters"]
    return Record(
        experience,
        Snapshot(stored, now) if is_sound else None,
        chain._replace(pool_is_current=counters.pop("pool_seen", None) == observed),
        counters,
        header["sampler"],
        header.get("policy", {"name": "thompson", "settings": {}}),
        header["seed"],
        header.get("horizon"),
    )


def _is_misfolded(experience: Experience, stored: Any) -> bool:
    evidence = Memory(experience.replica()).knowledge.evidence
    ours, theirs = Folder(evidence.model, None), Folder(evidence.model, None)
    ours.locate(evidence.rewards.merged())  # type: ignore[union-attr]
    theirs.locate(stored.merged())
    return ours.distance(theirs.theta) > _MISFOLDED


def _book(name: str, batches: list[dict[str, Any]], arrays: Arrays, arms: Arms) -> Book:
    defaults = DECISION_COLUMNS if name == "decisions" else OUTCOME_COLUMNS
    if not batches:
        return Book(defaults)
    sizes = [batch["size"] for batch in batches]
    arm, propensity, reward = arrays["numbers"].T
    columns = {
        key: np.repeat(objects(batch[key] for batch in batches), sizes)
        for key in ("time", "writer", "num_arms", "has_features")
    }
    # The file does not say which zeros `expire` wrote, so a late outcome may replace any.
    standing = np.where(np.isnan(reward), PENDING, np.where(reward == 0, PRESUMED, REPORTED))
    number = np.concatenate([batch["first"] + np.arange(batch["size"]) for batch in batches])
    columns |= {"number": number, "played": arm.astype(int), "reward": reward}
    columns |= {"standing": standing, "learned": standing != PENDING}
    columns["teller"] = np.full(len(arm), _EARLIER, object)
    if (described := columns.pop("has_features").astype(bool)).any():
        columns["features"] = features = np.zeros((len(arm), arms.bandit.dim))
        features[described] = arrays["features"]
        if not described.all():
            features[~described] = arms.bandit.options[columns["played"][~described]]
    if name == "decisions":
        raw = [_raw(batch, arms.encoding) for batch in batches]
        columns["headers"] = np.repeat(objects(headers for headers, _ in raw), sizes)
        columns["cells"] = np.concatenate([cells for _, cells in raw])
        columns["id"] = objects(map("{}-{}".format, columns["writer"], number))
        columns |= {"arm": columns["played"], "propensity": propensity}
    else:
        del columns["num_arms"]
    order = np.argsort(columns["time"].astype(float), kind="stable")
    return Book(defaults, {key: x[order] for key, x in columns.items()})


def _raw(batch: dict[str, Any], encoding: Encoding | None) -> tuple[tuple[str, ...], np.ndarray]:
    """A batch's raw rows, as `tables.asked` keeps them."""
    if batch["cells"] is None or encoding is None:
        return (), np.full(batch["size"], None)
    if encoding.schema.layout == "wide":
        return tuple(batch["columns"]), objects([row] for row in batch["cells"])
    read = encoding.encode(pd.DataFrame(batch["cells"], columns=batch["columns"]))
    return read.headers, tables.by_decision(read.cells, read.group)
