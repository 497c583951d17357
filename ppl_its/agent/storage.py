"""An agent's file: data only, versioned and checksummed.

ppl-its agent
format 2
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
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

from ppl_its.agent.chain import Saved
from ppl_its.agent.ledger import Ledger, book_from_data, book_to_data
from ppl_its.agent.record import Record
from ppl_its.errors import InputError
from ppl_its.inference.fast.reward_statistics import GaussianRewards, OneHot, RewardRows, Rewards
from ppl_its.inference.pool import Pool
from ppl_its.io.cells import as_text
from ppl_its.io.encoding import Encoding, LogBandit
from ppl_its.model.parts import name_of
from ppl_its.model.rewards import family_of
from ppl_its.policies import registry as policies
from ppl_its.problem import Bandit, Demonstrations, Problem, serialising
from ppl_its.runtime.diagonal import Diagonal, compact
from ppl_its.runtime.files import atomic
from ppl_its.runtime.versions import library_versions
from ppl_its.samplers import registry as samplers

FORMAT_VERSION = 2
_MAGIC = b"ppl-its agent\n"
_BANDIT_NUMBERS = ("prior_mean", "prior_scale", "noise_sd")
Parts = Callable[..., Any] | Mapping[Any, Callable[..., Any]] | None
_PLAIN = ("fade", "observed", "retired", "sampler", "policy", "seed", "horizon", "half_life")
# What format 1 lacks.
_DEFAULTS = {"fade": 1.0, "policy": {"name": "thompson", "settings": {}}}


def write(path: str | os.PathLike[str], record: Record) -> None:
    bandit, chain = record.problem.bandit, record.chain
    cov, is_square = compact(bandit.prior_cov), bandit.actions is None
    arrays = _reward_arrays("rewards", record.rewards)
    arrays["last_theta"] = chain.last_theta
    arrays["prior_cov"] = bandit.prior_cov if is_square else getattr(cov, "entries", cov)
    if bandit.actions is not None and not bandit.is_independent:
        arrays["actions"] = bandit.actions
    arrays |= {f"chain/{i}": leaf for i, leaf in enumerate(chain.leaves)}
    arrays |= {f"pool/{k}": x for k, x in chain.pool._asdict().items()} if chain.pool else {}
    books = {}
    for name in ("decisions", "updates"):
        books[name], found = book_to_data(getattr(record.ledger, name))
        arrays |= {f"{name}/{key}": x for key, x in found.items()}
    arrays |= {f"weights/{j}": x for j, x in enumerate(record.weights or ())}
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
        | {name: serialising.encode(getattr(bandit, name)) for name in _BANDIT_NUMBERS},
        "demos": [
            {
                "name": log.name,
                "expert": serialising.encode_expert(replace(log.expert, belief_cov=None)),
            }
            for log in record.problem.demos
        ],
        "independent": bandit.is_independent,
        "chain_length": len(chain.leaves),
        "chain_layout": chain.layout,
        "counters": record.counters,
        "ledger": {"limit": record.ledger.limit, "origin": record.ledger.origin} | books,
        "encoding": record.encoding and record.encoding.to_data(),
    } | {name: getattr(record, name) for name in _PLAIN}
    archive = io.BytesIO()
    arrays["header"] = np.frombuffer(json.dumps(header, default=_plain).encode(), np.uint8)
    np.savez_compressed(archive, **arrays)
    payload = archive.getvalue()
    with atomic(path) as temporary:
        lines = f"format {FORMAT_VERSION}\n{hashlib.sha256(payload).hexdigest()}\n"
        temporary.write_bytes(_MAGIC + lines.encode() + payload)


def _plain(value: Any) -> Any:
    """A cell of a raw row, or a NumPy number, as JSON data."""
    if pd.isna(value) is True:
        return None
    if isinstance(value, np.ndarray | np.generic | set | frozenset):
        return list(value) if isinstance(value, set | frozenset) else value.tolist()
    return as_text(value)


def _reward_arrays(prefix: str, rewards: Rewards) -> dict[str, Any]:
    """A matrix for independent arms is a vector: its diagonal, or the arm of each row."""
    if isinstance(rewards, GaussianRewards):
        arrays = {k: x for k, x in vars(rewards).items() if k != "products"}
        (arrays["gram"],) = jax.tree.leaves(rewards.products)
    else:
        arrays = {"trials": rewards.trials, "per_arm": rewards.per_arm} | rewards.sums
        (arrays["features"],) = jax.tree.leaves(rewards.design)
    past = _reward_arrays("past", rewards.past) if getattr(rewards, "past", None) else {}  # type: ignore[union-attr, arg-type]
    return {f"{prefix}/{name}": x for name, x in arrays.items()} | past


def code_of(path: Any, record: Record, sampler: Any, policy: Any) -> list[Any]:
    """The sampler and the rule: those given, or else the record's if they are built in."""
    found = []
    for role, given, classes in (("sampler", sampler, samplers), ("policy", policy, policies)):
        saved = getattr(record, role)
        if given is None and "settings" not in saved:
            raise InputError(
                f"{path} was saved with your own {role}, {saved.get('class', saved['name'])}; "
                f"pass it again as load(path, {role}=...)"
            )
        found.append(
            classes.built_in(saved["name"])(**saved["settings"]) if given is None else given
        )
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


def _record(arrays: dict[str, Any], parts: Mapping[str, Parts], digest: str) -> Record:
    def under(prefix: str) -> dict[str, Any]:
        return {key.removeprefix(prefix): x for key, x in arrays.items() if key.startswith(prefix)}

    header = json.loads(arrays["header"].tobytes())
    _with_parts(header, parts)
    options = {name: serialising.decode(value) for name, value in header["bandit"].items()}
    cov, coded = arrays["prior_cov"], header.get("encoding")
    actions = Diagonal(np.ones(len(cov))) if header.get("independent") else arrays.get("actions")
    columns_read = Encoding.from_data(coded) if coded else None
    if columns_read is None or header["independent"]:
        bandit = Bandit(actions, prior_cov=cov, **options)
    else:
        bandit = LogBandit(actions, prior_cov=cov, encoding=columns_read, **options)
    demos = []
    for j, entry in enumerate(header["demos"]):
        columns = under(f"demos/{j}/")
        expert = serialising.decode_expert(
            entry["expert"] | {"belief_cov": columns.pop("belief_cov", None)}
        )
        if bandit.names is not None:
            columns["arms"] = np.array(bandit.names, dtype=object)[columns["arms"]]
        demos.append(Demonstrations(**columns, expert=expert, name=entry["name"]))
    ledger = Ledger(origin=digest)  # Every agent from one file of format 1 is its replica.
    if "ledger" in header:
        about = header["ledger"]
        made, told = (book_from_data(about[k], under(f"{k}/")) for k in ("decisions", "updates"))
        ledger = Ledger(about["limit"], about["origin"], made, told)
    leaves, pool = [arrays[f"chain/{i}"] for i in range(header["chain_length"])], under("pool/")
    plain = {name: header.get(name, _DEFAULTS.get(name)) for name in _PLAIN}
    return Record(
        problem=Problem.of(bandit, demos),
        rewards=_rewards(bandit, under("rewards/"), under("past/")),
        weights=tuple(arrays[f"weights/{j}"] for j in range(len(demos)))
        if under("weights/")
        else None,
        counters={"decisions": header["counters"]["draws"]} | header["counters"],
        chain=Saved(
            header["chain_layout"], leaves, arrays["last_theta"], Pool(**pool) if pool else None
        ),
        ledger=ledger,
        encoding=columns_read,
        **plain,
    )


def _rewards(bandit: Bandit, sums: dict[str, Any], past: dict[str, Any]) -> Rewards:
    def gaussian(gram: Any, **sums: Any) -> GaussianRewards:
        if gram.ndim == 1:
            gram = Diagonal(gram)
        elif bandit.is_independent and family.is_conjugate:  # Format 1 wrote every matrix out.
            gram = compact(gram)
        return GaussianRewards(products=gram, **sums)

    family = family_of(bandit.reward)
    if family.is_conjugate:
        return gaussian(**sums)
    design, trials, per_arm = map(sums.pop, ("features", "trials", "per_arm"))
    if per_arm:
        design = bandit._options
    elif design.ndim == 1:
        design = OneHot(design, bandit.dim)
    return RewardRows(
        design, trials, sums, bool(per_arm), family, gaussian(**past) if past else None
    )
