"""An agent's file: data only, versioned and checksummed.

ppl-its agent
format 4
<the SHA-256 of all that follows, in hex>
<a NumPy .npz archive, whose entry `header` is JSON>
"""

import hashlib
import io
import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from ppl_its.agent.arms import AddedArm, Arms
from ppl_its.agent.book import DECISION_COLUMNS, OUTCOME_COLUMNS, Book, objects
from ppl_its.agent.deciding import Record, SavedChain
from ppl_its.agent.experience import Archive, Experience
from ppl_its.agent.expert_logs import LogBatch
from ppl_its.agent.memory import Logged, Snapshot
from ppl_its.agent.units import Tally
from ppl_its.agent.upgrading import Header, upgraded
from ppl_its.errors import InputError
from ppl_its.inference.pool import Pool
from ppl_its.inference.rewards import Arrays, Folding, under
from ppl_its.io.encoding import Encoding, LogBandit
from ppl_its.model.parts import name_of
from ppl_its.problem import Bandit, Demonstrations, Problem, serialising
from ppl_its.problem.names import Name, as_text
from ppl_its.runtime.diagonal import Diagonal, compact
from ppl_its.runtime.files import atomic
from ppl_its.runtime.process import library_versions

FORMAT_VERSION = 4
_MAGIC = b"ppl-its agent\n"
# One function for all who had one, or one for each expert by name.
Parts = Callable[..., object] | Mapping[Name, Callable[..., object]] | None


class Code(NamedTuple):
    """The user's functions, which a file knows only by their names."""

    model: Callable[..., None] | None
    value: Parts
    prior: Parts
    reward: Parts
    choice: Parts
    belief: Parts


def write(path: str | os.PathLike[str], record: Record) -> None:
    arrays: Arrays = {}
    header: Header = {"versions": library_versions()}
    header |= _arms_data(record.experience.arms, arrays)
    header |= _logs_data(record.experience, arrays)
    header |= _experience_data(record.experience, arrays)
    header |= _state_data(record, arrays)
    arrays["header"] = np.frombuffer(json.dumps(header, default=_plain).encode(), np.uint8)
    archive = io.BytesIO()
    np.savez_compressed(archive, **arrays)
    payload = archive.getvalue()
    with atomic(path) as temporary:
        lines = f"format {FORMAT_VERSION}\n{hashlib.sha256(payload).hexdigest()}\n"
        temporary.write_bytes(_MAGIC + lines.encode() + payload)


def read(path: str | os.PathLike[str], code: Code) -> tuple[Record, Logged | None]:
    """The record, and what its logs give if that had to be worked out."""
    payload = _verified(Path(path))
    try:
        with np.load(io.BytesIO(payload), allow_pickle=False) as archive:
            arrays = dict(archive)
        header = json.loads(arrays["header"].tobytes())
        _put_code(header, code)
        arms = _arms(header, arrays)
        demos = [
            _log(arms.bandit, entry, under(arrays, f"demos/{j}/"))
            for j, entry in enumerate(header["demos"])
        ]
        chain = _chain(header, arrays)
        if "log_batches" not in header:
            digest = hashlib.sha256(payload).hexdigest()
            return upgraded(header, arrays, arms, demos, chain, digest), None
        logs = _batches(header, arrays, demos)
    except _WrongCode as error:
        raise InputError(f"{path} {error}") from None
    except _DAMAGE as error:
        raise InputError(f"{path} does not hold a whole agent: {error}") from error
    logged = Logged.of(arms, logs, header["half_life"], code.model)
    try:
        return _record(header, arrays, arms, logs, chain, logged, code), logged
    except _DAMAGE as error:
        raise InputError(
            f"{path} does not hold its rewards as this model keeps them: {error!r}"
        ) from error


_DAMAGE = (KeyError, TypeError, ValueError, IndexError)


class _WrongCode(Exception):
    """The file is sound, and the call to `load` is not."""


# Each of these gives some entries of the header, and adds to `arrays`.


def _arms_data(arms: Arms, arrays: Arrays) -> Header:
    """The first bandit, and the arms added since."""
    bandit = arms.first_bandit
    cov = bandit.prior_cov if bandit.actions is None else compact(bandit.prior_cov)
    arrays["prior_cov"] = cov.entries if isinstance(cov, Diagonal) else cov
    by_arm = {"noise_ratios": bandit.noise_ratios, "missed_rewards": bandit.missed_rewards}
    arrays |= {name: x for name, x in by_arm.items() if x is not None}
    if bandit.actions is not None and not bandit.is_independent:
        arrays["actions"] = np.asarray(bandit.actions)
    fields = {
        "names": bandit.names,
        "feature_names": bandit.feature_names,
        "reward": {"part": name_of(bandit.reward)} if callable(bandit.reward) else bandit.reward,
        "costs": bandit.costs,
        "prior_mean": serialising.encode(bandit.prior_mean),
        "prior_scale": serialising.encode(bandit.prior_scale),
        "noise_sd": serialising.encode(bandit.noise_sd),
        "noise_spread": serialising.encode(bandit.noise_spread),
        "blocks": bandit.blocks,
    }
    if bandit.prior is not None:
        fields["prior"] = {"part": name_of(bandit.prior)}
    if bandit.value is not None:
        fields["value"] = {"part": name_of(bandit.value)}
        fields["num_features"] = bandit.num_features
    return {
        "bandit": fields,
        "independent": bandit.is_independent,
        "encoding": arms.first_encoding and arms.first_encoding.to_data(),
        "added_arms": arms.added,
        "turns": list(arms.turns.items()),
    }


def _logs_data(experience: Experience, arrays: Arrays) -> Header:
    demos: list[Header] = []
    for batch in experience.logs:
        chosen = Problem.of(experience.arms.bandit, batch.demos).chosen
        for j, log in enumerate(batch.demos):
            columns = {
                "arms": chosen[j],
                "rewards": log.rewards,
                "available": log.available,
                "features": log.features,
                "counts": log.counts,
                "belief_cov": log.expert.belief_cov,
            }
            prefix = f"demos/{len(demos)}"
            arrays |= {f"{prefix}/{k}": np.asarray(x) for k, x in columns.items() if x is not None}
            if batch.ages is not None:
                arrays[f"ages/{len(demos)}"] = batch.ages[j]
            expert = serialising.encode_expert(replace(log.expert, belief_cov=None))
            demos.append({"name": log.name, "expert": expert, "ids": batch.ids and batch.ids[j]})
    records = experience.logs[0].records or {}
    return {
        "demos": demos,
        "task": experience.logs[0].task,
        "log_batches": [(x.name, x.time, x.tick, len(x.demos)) for x in experience.logs],
        "records": [(name, serialising.encode_expert(x)) for name, x in records.items()],
    }


def _experience_data(experience: Experience, arrays: Arrays) -> Header:
    archive = experience.archive
    arrays |= archive.rewards.as_arrays("archive")
    if archive.tally is not None:
        arrays["tally"] = np.array(archive.tally)
    return {
        "archive": (archive.tick, archive.size, archive.told),
        "half_life": experience.half_life,
        "limit": experience.limit,
        "model": experience.model and {"part": name_of(experience.model)},
        "origin": experience.origin,
        "decisions": _book_data("decisions", experience.decisions, arrays),
        "decided": experience.decisions.written,
        "updates": _book_data("updates", experience.updates, arrays),
        "updated": experience.updates.written,
        "told": experience.told,
        "silence": experience.silence,
        "expiry": experience.expiry,
        "wait": experience.wait,
        "heard": experience.heard,
        "guessed": sorted(experience.guessed),
    }


def _book_data(name: str, book: Book, arrays: Arrays) -> Header:
    """Its columns of text and raw cells go in the header."""
    data = {}
    for column, values in book.rows().items():
        if column in ("writer", "teller", "headers"):  # These repeat.
            arrays[f"{name}/{column}"], values = pd.factorize(values)
        if values.dtype == object:
            data[column] = values.tolist()
        else:
            arrays[f"{name}/{column}"] = values
    return data


def _state_data(record: Record, arrays: Arrays) -> Header:
    snapshot, chain = record.snapshot, record.chain
    assert snapshot is not None and chain is not None
    arrays |= snapshot.rewards.as_arrays("rewards")
    places = {"centre": snapshot.folding.centre, "settled": snapshot.folding.settled}
    arrays |= {name: x for name, x in places.items() if x is not None}
    arrays["last_theta"] = chain.last_theta
    arrays |= {f"chain/{i}": leaf for i, leaf in enumerate(chain.leaves)}
    if chain.pool is not None:
        arrays |= {f"pool/{name}": np.asarray(x) for name, x in chain.pool._asdict().items()}
    return {
        "now": snapshot.now,
        "added": snapshot.folding.added,
        "chain_layout": chain.layout,
        "pool_is_current": chain.pool_is_current,
        "counters": record.counters,
        "sampler": record.sampler,
        "policy": record.policy,
        "seed": record.seed,
        "horizon": record.horizon,
    }


def _plain(value: object) -> object:
    """A cell of a raw row, or a NumPy number, as JSON data."""
    if pd.isna(value) is True:
        return None
    if isinstance(value, set | frozenset):
        return list(value)
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else as_text(value)


# Reading.


def _verified(path: Path) -> bytes:
    with path.open("rb") as file:
        start = file.read(len(_MAGIC))
        if not _MAGIC.startswith(start):
            raise InputError(f"{path} is not a saved agent")
        version = re.fullmatch(rb"format ([1-9]\d*)\n", file.readline(32))
        if version and int(version[1]) > FORMAT_VERSION:
            raise InputError(
                f"{path} has format {int(version[1])}, from a newer ppl_its; this version reads "
                f"formats up to {FORMAT_VERSION}, so upgrade it"
            )
        digest = file.readline(80)
        payload = file.read()
    if not version or digest != hashlib.sha256(payload).hexdigest().encode() + b"\n":
        raise InputError(f"{path} is damaged: it was cut short or altered after it was saved")
    return payload


def _put_code(header: Header, code: Code) -> None:
    """Put each of the user's functions where the header has its name."""
    owners: list[tuple[Name | None, Header]] = [(None, header), (None, header["bandit"])]
    for j, entry in enumerate(header["demos"]):
        owners.append((f"expert {j}" if entry["name"] is None else entry["name"], entry["expert"]))
    owners += header.get("records", ())
    for role, given in code._asdict().items():
        wanted = [(name, x) for name, x in owners if isinstance(x.get(role), dict)]
        names = sorted({fields[role]["part"] for _, fields in wanted})
        if given is not None and not wanted:
            raise _WrongCode(f"was saved with no {role} function; leave {role}= out")
        if len(names) > 1 and not isinstance(given, Mapping):
            raise _WrongCode(
                f"has experts with different {role} functions ({', '.join(names)}); pass them "
                f"again as load(path, {role}={{expert's name: function}})"
            )
        for name, fields in wanted:
            function = given.get(name) if isinstance(given, Mapping) else given
            if function is None:
                whose = "" if name is None else f" for {name!r}"
                raise _WrongCode(
                    f"was saved with your own {role}{whose}, {fields[role]['part']}, and holds no "
                    f"code; pass it again as load(path, {role}=...)"
                )
            fields[role] = function


def _arms(header: Header, arrays: Arrays) -> Arms:
    options = {name: serialising.decode(value) for name, value in header["bandit"].items()}
    options |= {name: arrays.get(name) for name in ("noise_ratios", "missed_rewards", "prior_cov")}
    actions: np.ndarray | Diagonal | None = arrays.get("actions")
    if header.get("independent"):
        actions = Diagonal(np.ones(len(arrays["prior_cov"])))
    encoding = Encoding.from_data(header["encoding"]) if header.get("encoding") else None
    if encoding is None:
        first = Arms.of(Bandit(actions, **options), encoding)
    else:
        first = Arms.of(LogBandit(actions, encoding=encoding, **options), encoding)
    arms = reduce(Arms.with_arm, (AddedArm(*x) for x in header.get("added_arms", ())), first)
    return replace(arms, turns=dict(header.get("turns", ())))


def _log(bandit: Bandit, entry: Header, columns: Arrays) -> Demonstrations:
    fields = entry["expert"] | {"belief_cov": columns.pop("belief_cov", None)}
    if bandit.names is not None:
        columns["arms"] = objects(bandit.names)[columns["arms"]]
    return Demonstrations(**columns, expert=serialising.decode_expert(fields), name=entry["name"])


def _batches(header: Header, arrays: Arrays, demos: list[Demonstrations]) -> tuple[LogBatch, ...]:
    batches = []
    first = 0
    for name, time, tick, count in header["log_batches"]:
        own = range(first, first + count)
        ages = tuple(arrays[f"ages/{j}"] for j in own if f"ages/{j}" in arrays)
        ids = tuple(objects(x["ids"]) for j in own if (x := header["demos"][j]).get("ids"))
        logs = tuple(demos[j] for j in own)
        batches.append(LogBatch(name, time, tick, logs, ages or None, ids or None))
        first += count
    records = {name: serialising.decode_expert(x) for name, x in header.get("records", ())}
    return batches[0]._replace(task=header.get("task"), records=records or None), *batches[1:]


def _chain(header: Header, arrays: Arrays) -> SavedChain:
    leaves = under(arrays, "chain/")
    pool = under(arrays, "pool/")
    return SavedChain(
        header["chain_layout"],
        [leaves[str(i)] for i in range(len(leaves))],
        arrays["last_theta"],
        Pool(**pool) if pool else None,
        header.get("pool_is_current", False),
    )


def _record(
    header: Header,
    arrays: Arrays,
    arms: Arms,
    logs: tuple[LogBatch, ...],
    chain: SavedChain,
    logged: Logged,
    code: Code,
) -> Record:
    store = logged.target.rewards
    decisions = _columns("decisions", header["decisions"], arrays)
    updates = _columns("updates", header["updates"], arrays)
    tally = Tally(*arrays["tally"]) if "tally" in arrays else None
    experience = Experience(
        arms,
        logs,
        Archive._make([store.restored(arrays, "archive", arms.bandit), *header["archive"], tally]),
        half_life=header["half_life"],
        limit=header["limit"],
        model=code.model,
        origin=header["origin"],
        decisions=Book(DECISION_COLUMNS, decisions, header["decided"]),
        updates=Book(OUTCOME_COLUMNS, updates, header["updated"]),
        told=header["told"],
        silence=header["silence"],
        # Format 3 had none of these.
        expiry=header.get("expiry", None if header["silence"] is None else 0.0),
        wait=header.get("wait"),
        heard=header.get("heard", decisions["time"].max(initial=0.0)),
        guessed=frozenset(header.get("guessed", ())),
    )
    folding = Folding(arrays.get("centre"), arrays.get("settled"), header["added"])
    snapshot = Snapshot(store.restored(arrays, "rewards", arms.bandit), header["now"], folding)
    settings = (header[name] for name in ("counters", "sampler", "policy", "seed", "horizon"))
    return Record(experience, snapshot, chain, *settings)


def _columns(name: str, data: Header, arrays: Arrays) -> Arrays:
    """Of a book."""
    columns = under(arrays, f"{name}/")
    for column, values in data.items():
        if column == "headers":
            values = list(map(tuple, values))
        if column in columns:  # It repeats, and so has codes, of which −1 stands for None.
            columns[column] = objects([*values, None])[columns[column]]
        else:
            columns[column] = objects(values)
    return columns
