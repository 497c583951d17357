"""Priors and experts as plain data, for files that hold no code."""

import hashlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist

from ppl_its.errors import InputError
from ppl_its.model.parts import digest_of, name_of
from ppl_its.problem.checks import is_prior
from ppl_its.problem.expert import Expert, is_default
from ppl_its.runtime.pytrees import ordered

# Each family that can be stored, with its parameters. Only these are ever built from a file.
FAMILIES = {
    **dict.fromkeys(
        ("Normal", "LogNormal", "Cauchy", "Laplace", "Logistic", "Gumbel"), ("loc", "scale")
    ),
    **dict.fromkeys(("HalfNormal", "HalfCauchy"), ("scale",)),
    **dict.fromkeys(("Gamma", "InverseGamma"), ("concentration", "rate")),
    **dict.fromkeys(("Uniform", "LogUniform"), ("low", "high")),
    "Exponential": ("rate",),
    "Beta": ("concentration1", "concentration0"),
    "StudentT": ("df", "loc", "scale"),
    "Weibull": ("scale", "concentration"),
    "Pareto": ("scale", "alpha"),
    "Chi2": ("df",),
    "LeftTruncatedDistribution": ("base_dist", "low"),
    "RightTruncatedDistribution": ("base_dist", "high"),
    "TwoSidedTruncatedDistribution": ("base_dist", "low", "high"),
}
# An expert's fields that are left out at their defaults. Stored studies are found by a digest of
# the rest, so a new field belongs here.
_OPTIONAL: tuple[str, ...] = ("bias", "group", "lapse", "habit", "lean", "choice", "belief")
_OPTIONAL += ("learning", "conformity", "one_sided", "maybe_shuffled")


def encode(value: object) -> Any:
    """A number, word, array or prior as JSON data."""
    if isinstance(value, str | None):
        return value
    if not is_prior(value):
        return np.asarray(value).tolist()
    family = type(value).__name__
    if family not in FAMILIES or type(value) is not getattr(dist, family):
        raise InputError(
            f"a {family} prior cannot be saved; these can, truncated or not: "
            + ", ".join(name for name in FAMILIES if "Truncated" not in name)
        )
    return {"family": family} | {name: encode(getattr(value, name)) for name in FAMILIES[family]}


def decode(data: object) -> Any:
    """The inverse of `encode`."""
    if not isinstance(data, dict):
        return data
    family = data.get("family")
    if family not in FAMILIES or set(data) != {"family", *FAMILIES[family]}:
        raise InputError(f"{data!r} is not a known family of priors with its parameters")
    return getattr(dist, family)(**{name: decode(data[name]) for name in FAMILIES[family]})


def encode_expert(expert: Expert) -> dict[str, Any]:
    """A part is given by its name alone, since a file holds no code."""
    return {
        name: {"part": name_of(value)} if name in ("choice", "belief") else encode(value)
        for name, value in _stated(expert).items()
    }


def _stated(expert: Expert) -> dict[str, object]:
    off = {name for name in _OPTIONAL if is_default(expert, name)}
    return {name: value for name, value in vars(expert).items() if name not in off}


def decode_expert(data: Mapping[str, object]) -> Expert:
    return Expert(**{name: decode(value) for name, value in data.items()})


def settings_of(built_in: object) -> dict[str, object]:
    """The fields of a sampler or a rule of ours, with any NumPy numbers as Python's."""
    return {k: x.item() if hasattr(x, "item") else x for k, x in vars(built_in).items()}


def describe(value: object) -> Any:
    """Like `encode`, but a part or any other prior is told apart by a digest of its contents."""
    if callable(value) and not is_prior(value):
        digest = digest_of(value)
        return {"part": name_of(value)} | ({"code": digest} if digest else {"token": id(value)})
    try:
        return encode(value)
    except InputError:
        leaves, structure = jax.tree.flatten(ordered(value))
        text = repr([str(structure), *(np.asarray(leaf).tolist() for leaf in leaves)])
        return {"family": type(value).__name__, "digest": hashlib.sha256(text.encode()).hexdigest()}


def describe_expert(expert: Expert) -> dict[str, Any]:
    return {name: describe(value) for name, value in _stated(expert).items()}
