"""An agent's file: data only, versioned and checksummed.

ppl-its agent
format 1
<the SHA-256 of all that follows, in hex>
<a NumPy .npz archive, whose entry `header` is JSON>
"""

import hashlib
import io
import json
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ppl_its.errors import InputError
from ppl_its.inference.rewards import ClickRewards, GaussianRewards, Rewards
from ppl_its.problem import Bandit, Demonstrations, Problem, encoding
from ppl_its.runtime.files import atomic
from ppl_its.runtime.versions import library_versions

FORMAT_VERSION = 1
_MAGIC = b"ppl-its agent\n"
_BANDIT_NUMBERS = ("prior_mean", "prior_scale", "noise_sd")


@dataclass(frozen=True)
class Record:
    """Everything that an agent's future decisions depend on."""

    problem: Problem
    rewards: Rewards
    retired: tuple[int, ...]
    sampler: dict[str, Any]  # See `describe_sampler`.
    seed: int
    counters: dict[str, int]
    chain: list[np.ndarray]  # The leaves of the sampler's state.
    chain_layout: str
    last_theta: np.ndarray


def write(path: str | os.PathLike[str], record: Record) -> None:
    bandit, rewards = record.problem.bandit, record.rewards
    arrays = {"prior_cov": bandit.prior_cov, "last_theta": record.last_theta}
    if bandit.actions is not None:
        arrays["actions"] = bandit.actions
    arrays |= {f"rewards/{name}": x for name, x in vars(rewards).items()}
    arrays |= {f"chain/{i}": leaf for i, leaf in enumerate(record.chain)}
    for j, log in enumerate(record.problem.demos):
        columns = {name: getattr(log, name) for name in ("rewards", "available", "features")}
        columns |= {"arms": record.problem.chosen[j], "belief_cov": log.expert.belief_cov}
        arrays |= {f"demos/{j}/{name}": x for name, x in columns.items() if x is not None}
    header = {
        "versions": library_versions(),
        "bandit": {name: getattr(bandit, name) for name in ("names", "feature_names", "reward")}
        | {name: encoding.encode(getattr(bandit, name)) for name in _BANDIT_NUMBERS},
        "demos": [
            {
                "name": log.name,
                "expert": encoding.encode_expert(replace(log.expert, belief_cov=None)),
            }
            for log in record.problem.demos
        ],
        "chain_length": len(record.chain),
    } | {
        name: getattr(record, name)
        for name in ("retired", "sampler", "seed", "counters", "chain_layout")
    }
    archive = io.BytesIO()
    arrays["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    np.savez_compressed(archive, **arrays)
    payload = archive.getvalue()
    with atomic(path) as temporary:
        lines = f"format {FORMAT_VERSION}\n{hashlib.sha256(payload).hexdigest()}\n"
        temporary.write_bytes(_MAGIC + lines.encode() + payload)


def read(path: str | os.PathLike[str]) -> Record:
    payload = _verified(Path(path))
    try:
        with np.load(io.BytesIO(payload), allow_pickle=False) as archive:
            return _record(dict(archive))
    except (KeyError, TypeError, ValueError, IndexError) as error:
        raise InputError(f"{path} does not hold a whole agent: {error}") from error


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


def _record(arrays: dict[str, Any]) -> Record:
    def under(prefix: str) -> dict[str, Any]:
        return {key.removeprefix(prefix): x for key, x in arrays.items() if key.startswith(prefix)}

    header = json.loads(arrays["header"].tobytes())
    options = {name: encoding.decode(value) for name, value in header["bandit"].items()}
    bandit = Bandit(arrays.get("actions"), prior_cov=arrays["prior_cov"], **options)
    demos = []
    for j, entry in enumerate(header["demos"]):
        columns = under(f"demos/{j}/")
        expert = encoding.decode_expert(
            entry["expert"] | {"belief_cov": columns.pop("belief_cov", None)}
        )
        if bandit.names is not None:
            columns["arms"] = np.array(bandit.names, dtype=object)[columns["arms"]]
        demos.append(Demonstrations(**columns, expert=expert, name=entry["name"]))
    sums = under("rewards/")
    per_arm = bool(sums.pop("per_arm", False))
    rewards: Rewards = (
        GaussianRewards(**sums)
        if bandit.reward == "gaussian"
        else ClickRewards(**sums, per_arm=per_arm)
    )
    return Record(
        problem=Problem.of(bandit, demos),
        rewards=rewards,
        retired=tuple(header["retired"]),
        chain=[arrays[f"chain/{i}"] for i in range(header["chain_length"])],
        last_theta=arrays["last_theta"],
        **{name: header[name] for name in ("sampler", "seed", "counters", "chain_layout")},
    )
