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
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ppl_its.errors import InputError
from ppl_its.inference.rewards import GaussianRewards, RewardRows, Rewards
from ppl_its.model.parts import name_of
from ppl_its.model.rewards import family_of
from ppl_its.problem import Bandit, Demonstrations, Problem, encoding
from ppl_its.runtime.files import atomic
from ppl_its.runtime.versions import library_versions

FORMAT_VERSION = 1
_MAGIC = b"ppl-its agent\n"
_BANDIT_NUMBERS = ("prior_mean", "prior_scale", "noise_sd")
Parts = Callable[..., Any] | Mapping[Any, Callable[..., Any]] | None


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
    sums = {name: x for name, x in vars(rewards).items() if name != "family"}
    sums |= sums.pop("sums", {})
    arrays |= {f"rewards/{name}": x for name, x in sums.items()}
    arrays |= {f"chain/{i}": leaf for i, leaf in enumerate(record.chain)}
    for j, log in enumerate(record.problem.demos):
        columns = {name: getattr(log, name) for name in ("rewards", "available", "features")}
        columns |= {"arms": record.problem.chosen[j], "belief_cov": log.expert.belief_cov}
        arrays |= {f"demos/{j}/{name}": x for name, x in columns.items() if x is not None}
    header = {
        "versions": library_versions(),
        "bandit": {name: getattr(bandit, name) for name in ("names", "feature_names", "reward")}
        | {
            name: {"part": name_of(x)}
            for name in ("prior", "reward")
            if callable(x := getattr(bandit, name))
        }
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


def read(path: str | os.PathLike[str], **parts: Parts) -> Record:
    payload = _verified(Path(path))
    try:
        with np.load(io.BytesIO(payload), allow_pickle=False) as archive:
            return _record(dict(archive), parts)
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


def _record(arrays: dict[str, Any], parts: Mapping[str, Parts]) -> Record:
    def under(prefix: str) -> dict[str, Any]:
        return {key.removeprefix(prefix): x for key, x in arrays.items() if key.startswith(prefix)}

    header = json.loads(arrays["header"].tobytes())
    _with_parts(header, parts)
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
    family = family_of(bandit.reward)
    if family.is_conjugate:
        rewards: Rewards = GaussianRewards(**sums)
    else:
        features, trials, per_arm = map(sums.pop, ("features", "trials", "per_arm"))
        rewards = RewardRows(features, trials, sums, bool(per_arm), family)
    return Record(
        problem=Problem.of(bandit, demos),
        rewards=rewards,
        retired=tuple(header["retired"]),
        chain=[arrays[f"chain/{i}"] for i in range(header["chain_length"])],
        last_theta=arrays["last_theta"],
        **{name: header[name] for name in ("sampler", "seed", "counters", "chain_layout")},
    )
