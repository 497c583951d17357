"""An agent's file: data only, versioned and checksummed.

ppl-its agent
format 3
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
from typing import Any

import numpy as np
import pandas as pd

from ppl_its.agent.arms import AddedArm, Arms
from ppl_its.agent.book import DECISION_COLUMNS, OUTCOME_COLUMNS, Book, objects
from ppl_its.agent.deciding import SavedChain
from ppl_its.agent.experience import Archive, Experience
from ppl_its.agent.expert_logs import LogBatch
from ppl_its.agent.memory import Snapshot
from ppl_its.agent.record import Record
from ppl_its.agent.stored_rewards import Arrays, read_rewards, reward_arrays, under
from ppl_its.agent.upgrading import upgraded
from ppl_its.errors import InputError
from ppl_its.inference.pool import Pool
from ppl_its.io.encoding import Encoding, LogBandit
from ppl_its.model.parts import name_of
from ppl_its.policies import registry as policies
from ppl_its.problem import Bandit, Demonstrations, Problem, serialising
from ppl_its.problem.names import as_text
from ppl_its.runtime.diagonal import Diagonal, compact
from ppl_its.runtime.files import atomic
from ppl_its.runtime.versions import library_versions
from ppl_its.samplers.describing import described_sampler

FORMAT_VERSION = 3
_MAGIC = b"ppl-its agent\n"
Parts = Callable[..., Any] | Mapping[Any, Callable[..., Any]] | None
_OF_THE_RECORD = ("counters", "sampler", "policy", "seed", "horizon")
_OF_THE_EXPERIENCE = ("half_life", "limit", "origin", "decided", "updated", "told", "silence")
_BOOKS = {"decisions": DECISION_COLUMNS, "updates": OUTCOME_COLUMNS}


def write(path: str | os.PathLike[str], record: Record) -> None:
    experience, snapshot, chain = record.experience, record.snapshot, record.chain
    assert snapshot is not None and chain is not None
    arrays: Arrays = {"last_theta": chain.last_theta}
    header = {"versions": library_versions()} | _problem_data(experience, arrays)
    header |= {name: getattr(record, name) for name in _OF_THE_RECORD}
    header |= {name: getattr(experience, name) for name in _OF_THE_EXPERIENCE}
    header |= {name: _book_data(name, getattr(experience, name), arrays) for name in _BOOKS}
    header |= {"archive": experience.archive[1:], "now": snapshot.now, "added": snapshot.added}
    arrays |= reward_arrays("archive", experience.archive.rewards)
    arrays |= reward_arrays("rewards", snapshot.rewards)
    arrays |= {k: x for k in ("centre", "settled") if (x := getattr(snapshot, k)) is not None}
    header |= {"chain_layout": chain.layout, "pool_is_current": chain.pool_is_current}
    arrays |= {f"chain/{i}": leaf for i, leaf in enumerate(chain.leaves)}
    arrays |= {f"pool/{k}": x for k, x in chain.pool._asdict().items()} if chain.pool else {}

    archive = io.BytesIO()
    arrays["header"] = np.frombuffer(json.dumps(header, default=_plain).encode(), np.uint8)
    np.savez_compressed(archive, **arrays)
    payload = archive.getvalue()
    with atomic(path) as temporary:
        lines = f"format {FORMAT_VERSION}\n{hashlib.sha256(payload).hexdigest()}\n"
        temporary.write_bytes(_MAGIC + lines.encode() + payload)


def _problem_data(experience: Experience, arrays: Arrays) -> dict[str, Any]:
    """The first bandit, the arms added since, and the logs. This adds to `arrays`."""
    arms, demos = experience.arms, list[Any]()
    bandit, encoding = arms.first
    cov = compact(bandit.prior_cov)
    arrays["prior_cov"] = (
        bandit.prior_cov if bandit.actions is None else getattr(cov, "entries", cov)
    )
    if bandit.noise_ratios is not None:
        arrays["noise_ratios"] = bandit.noise_ratios
    if bandit.actions is not None and not bandit.is_independent:
        arrays["actions"] = bandit.actions
    fields = {name: getattr(bandit, name) for name in ("names", "feature_names", "reward", "costs")}
    parts = {name: x for name in ("prior", "reward") if callable(x := getattr(bandit, name))}
    fields |= {name: {"part": name_of(x)} for name, x in parts.items()}
    for name in ("prior_mean", "prior_scale", "noise_sd"):
        fields[name] = serialising.encode(getattr(bandit, name))
    for batch in experience.logs:
        chosen = Problem.of(arms.bandit, batch.demos).chosen
        for j, log in enumerate(batch.demos):
            columns = {
                name: getattr(log, name) for name in ("rewards", "available", "features", "counts")
            }
            columns |= {"arms": chosen[j], "belief_cov": log.expert.belief_cov}
            prefix = f"demos/{len(demos)}"
            arrays |= {f"{prefix}/{name}": x for name, x in columns.items() if x is not None}
            arrays |= {} if batch.ages is None else {f"ages/{len(demos)}": batch.ages[j]}
            expert = serialising.encode_expert(replace(log.expert, belief_cov=None))
            demos.append({"name": log.name, "expert": expert})
    return {
        "bandit": fields,
        "independent": bandit.is_independent,
        "encoding": encoding and encoding.to_data(),
        "added_arms": arms.added,
        "turns": list(arms.turns.items()),
        "demos": demos,
        "log_batches": [(*batch[:3], len(batch.demos)) for batch in experience.logs],
        "records": [
            (name, serialising.encode_expert(expert))
            for name, expert in (experience.logs[0].records or {}).items()
        ],
    }


def _book_data(name: str, book: Book, arrays: Arrays) -> dict[str, Any]:
    """Its columns of text and raw cells. This adds the others to `arrays`."""
    data = {}
    for column, values in book.rows().items():
        if column in ("writer", "teller", "headers"):  # These repeat.
            arrays[f"{name}/{column}"], values = pd.factorize(values)
        if values.dtype == object:
            data[column] = values.tolist()
        else:
            arrays[f"{name}/{column}"] = values
    return data


def _plain(value: Any) -> Any:
    """A cell of a raw row, or a NumPy number, as JSON data."""
    if pd.isna(value) is True:
        return None
    if isinstance(value, np.ndarray | np.generic | set | frozenset):
        return list(value) if isinstance(value, set | frozenset) else value.tolist()
    return as_text(value)


def code_of(path: Any, record: Record, sampler: Any, policy: Any) -> list[Any]:
    """The sampler and the rule: those given, or else the record's if they are built in."""
    found = []
    for role, given, make in (
        ("sampler", sampler, described_sampler),
        ("policy", policy, policies.described),
    ):
        saved = getattr(record, role)
        if given is None and "settings" not in saved:
            raise InputError(
                f"{path} was saved with your own {role}, {saved.get('class', saved['name'])}; "
                f"pass it again as load(path, {role}=...)"
            )
        found.append(make(saved) if given is None else given)
    return found


def read(path: str | os.PathLike[str], **parts: Parts) -> Record:
    payload = _verified(Path(path))
    try:
        with np.load(io.BytesIO(payload), allow_pickle=False) as archive:
            return _record(dict(archive), parts, hashlib.sha256(payload).hexdigest())
    except _WrongParts as error:
        raise InputError(f"{path} {error}") from None
    except (KeyError, TypeError, ValueError, IndexError) as error:
        raise InputError(f"{path} does not hold a whole agent: {error}") from error


class _WrongParts(Exception):
    """The file is sound, and the call to `load` is not."""


def _with_parts(header: dict[str, Any], parts: Mapping[str, Parts]) -> None:
    """Put each of the user's functions where the header has its name."""
    owners: list[tuple[Any, Any]] = [(None, header["bandit"])]
    for j, entry in enumerate(header["demos"]):
        owners.append((f"expert {j}" if entry["name"] is None else entry["name"], entry["expert"]))
    for role, given in parts.items():
        wanted = [(name, x) for name, x in owners if isinstance(x.get(role), dict)]
        names = sorted({fields[role]["part"] for _, fields in wanted})
        if given is not None and not wanted:
            raise _WrongParts(f"was saved with no {role} function; leave {role}= out")
        if len(names) > 1 and not isinstance(given, Mapping):
            raise _WrongParts(
                f"has experts with different {role} functions ({', '.join(names)}); pass them "
                f"again as load(path, {role}={{expert's name: function}})"
            )
        for name, fields in wanted:
            function = given.get(name) if isinstance(given, Mapping) else given
            if function is None:
                whose = "" if name is None else f" for {name!r}"
                raise _WrongParts(
                    f"was saved with your own {role}{whose}, {fields[role]['part']}, and holds no "
                    f"code; pass it again as load(path, {role}=...)"
                )
            fields[role] = function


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
        digest, payload = file.readline(80), file.read()
    if not version or digest != hashlib.sha256(payload).hexdigest().encode() + b"\n":
        raise InputError(f"{path} is damaged: it was cut short or altered after it was saved")
    return payload


def _record(arrays: Arrays, parts: Mapping[str, Parts], digest: str) -> Record:
    header = json.loads(arrays["header"].tobytes())
    _with_parts(header, parts)
    added = (AddedArm(*x) for x in header.get("added_arms", ()))
    arms = reduce(Arms.with_arm, added, _first_arms(header, arrays))
    demos = [
        _log(arms.bandit, x, under(arrays, f"demos/{j}/")) for j, x in enumerate(header["demos"])
    ]
    leaves, pool = under(arrays, "chain/"), under(arrays, "pool/")
    chain = SavedChain(
        header["chain_layout"],
        [leaves[str(i)] for i in range(len(leaves))],
        arrays["last_theta"],
        Pool(**pool) if pool else None,
        header.get("pool_is_current", False),
    )
    if "log_batches" not in header:
        return upgraded(header, arrays, arms, demos, chain, digest)
    batches, first = [], 0
    for name, time, tick, count in header["log_batches"]:
        ages = tuple(arrays[k] for j in range(first, first + count) if (k := f"ages/{j}") in arrays)
        batches.append(
            LogBatch(name, time, tick, tuple(demos[first : first + count]), ages or None)
        )
        first += count
    if records := {name: serialising.decode_expert(x) for name, x in header.get("records", ())}:
        batches[0] = batches[0]._replace(records=records)
    fields: dict[str, Any] = {name: header[name] for name in _OF_THE_EXPERIENCE}
    fields |= {name: _book(name, header[name], arrays) for name in _BOOKS}
    experience = Experience(
        replace(arms, turns=dict(header["turns"])),
        tuple(batches),
        Archive(read_rewards(arms.bandit, arrays, "archive"), *header["archive"]),
        **fields,
    )
    rewards = read_rewards(arms.bandit, arrays, "rewards")
    centres = arrays.get("centre"), arrays.get("settled")
    snapshot = Snapshot(rewards, header["now"], *centres, header["added"])
    return Record(experience, snapshot, chain, **{name: header[name] for name in _OF_THE_RECORD})


def _first_arms(header: dict[str, Any], arrays: Arrays) -> Arms:
    options = {name: serialising.decode(value) for name, value in header["bandit"].items()}
    options["noise_ratios"] = arrays.get("noise_ratios")
    cov, coded = arrays["prior_cov"], header.get("encoding")
    actions = Diagonal(np.ones(len(cov))) if header.get("independent") else arrays.get("actions")
    encoding = Encoding.from_data(coded) if coded else None
    if encoding is None or header["independent"]:
        return Arms.of(Bandit(actions, prior_cov=cov, **options), encoding)
    return Arms.of(LogBandit(actions, prior_cov=cov, encoding=encoding, **options), encoding)


def _log(bandit: Bandit, entry: dict[str, Any], columns: Arrays) -> Demonstrations:
    fields = entry["expert"] | {"belief_cov": columns.pop("belief_cov", None)}
    if bandit.names is not None:
        columns["arms"] = objects(bandit.names)[columns["arms"]]
    return Demonstrations(**columns, expert=serialising.decode_expert(fields), name=entry["name"])


def _book(name: str, data: dict[str, list[Any]], arrays: Arrays) -> Book:
    columns = under(arrays, f"{name}/")
    for column, values in data.items():
        values = list(map(tuple, values)) if column == "headers" else values
        # A code of −1 stands for None.
        repeated = column in columns
        columns[column] = objects([*values, None])[columns[column] if repeated else slice(-1)]
    return Book(_BOOKS[name], columns)
