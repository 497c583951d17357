"""A study in TOML: the arguments of `sweep`, as data that holds no code."""

import dataclasses
import tomllib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from ppl_its.errors import InputError, SamplerError
from ppl_its.policies import registry as policies
from ppl_its.problem import Expert, checks
from ppl_its.samplers import registry as samplers
from ppl_its.simulation.plan import Methods, Over, make_plan
from ppl_its.simulation.scenario import Scenario
from ppl_its.simulation.settings import ASSUMED, SCENARIO_FIELDS, SWEPT, Assume, Experiment

_DEFAULTS: dict[str, object] = {
    "scenario": {},
    "over": {},
    "methods": ["partial", "nuts"],
    "assume": "truth",
    "assume_bandit": None,
    "num_runs": 100,
    "seed": 0,
    "record_steps": None,
    "baseline": None,
    "policy": "thompson",
    "record": None,
    "half_life": None,
    "assume_horizon": None,
}


def read_study(path: Path) -> tuple[dict[str, Any], str | None]:
    """The arguments of `sweep`, checked, and the method to compare the others with, if named."""
    with _within(str(path)):
        try:
            data = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except UnicodeDecodeError:
            raise InputError("a study is a TOML file in UTF-8, and this is not") from None
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise InputError(f"not valid TOML: {error}") from None
        study = _table(_DEFAULTS | data, _DEFAULTS)
        with _within("[scenario]"):
            world = Scenario(**_with_none(_table(study["scenario"], SCENARIO_FIELDS)))
        with _within("[over]"):
            over = _over(study["over"])
        with _within("[assume]"):
            assume = _assume(study["assume"])
        arguments = {
            "world": world,
            "over": over,
            "methods": _several(study["methods"], "methods", samplers),
            "assume": assume,
            "assume_bandit": study["assume_bandit"],
            "num_runs": checks.integer(study["num_runs"], "num_runs"),
            "seed": checks.integer(study["seed"], "seed", 0),
            "policy": _built(study["policy"], "policy", policies),
        }
        plain = ("record_steps", "record", "half_life", "assume_horizon")
        arguments |= {name: study[name] for name in plain}
        methods = _checked_methods(**arguments)
        if study["baseline"] not in (None, *methods):
            raise InputError(f"baseline must be one of the methods: {', '.join(methods)}")
    return arguments, study["baseline"]


def _checked_methods(
    over: Over, methods: Methods, num_runs: int, record_steps: int | None, **others: Any
) -> list[str]:
    """The methods' labels, once the sweep is known to be sound."""
    plan = make_plan(Experiment(**others), over, methods, num_runs, record_steps, stored=False)
    return plan.coords["method"].tolist()


@contextmanager
def _within(place: str) -> Iterator[None]:
    try:
        yield
    except (InputError, SamplerError) as error:
        raise InputError(f"{place}: {error}") from None


def _table(value: object, keys: Collection[str]) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"must be a table with keys among {', '.join(keys)}, not {value!r}")
    for key in value:
        if key not in keys:
            raise InputError(f"unknown key {key!r}; choose from {', '.join(keys)}")
    return value


def _with_none(value: Any) -> Any:
    """TOML has no null, so the word "none" stands for it."""
    if isinstance(value, dict):
        return {key: _with_none(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_none(item) for item in value]
    return None if isinstance(value, str) and value.lower() == "none" else value


def _over(table: dict[str, object]) -> dict[str, Any]:
    over: dict[str, Any] = {}
    keys = (*SCENARIO_FIELDS, "assume", "assume_bandit", *ASSUMED, *SWEPT)
    for name, values in _table(table, keys).items():
        if name == "policy":
            over[name] = _several(values, name, policies)
            continue
        if name != "assume" or not isinstance(values, dict):
            over[name] = _with_none(values)
            continue
        # Unquoted, assume.beta is a key of the table assume, beside any labelled experts.
        for key, value in values.items():
            if f"assume.{key}" in table:
                raise InputError(f"assume.{key} is given twice")
            if f"assume.{key}" in ASSUMED:
                over[f"assume.{key}"] = _with_none(value)
            else:
                with _within(f"assume.{key}"):
                    over.setdefault("assume", {})[key] = _assume(value)
    return over


def _assume(value: object) -> Assume:
    if value == "truth":
        return None
    keys = [entry.name for entry in dataclasses.fields(Expert)]
    if isinstance(value, list):
        return [Expert(**_with_none(_table(each, keys))) for each in value]
    return Expert(**_with_none(_table(value, keys)))


def _several(value: object, place: str, kinds: ModuleType) -> object:
    if isinstance(value, dict):
        return {label: _built(each, f"{place}.{label}", kinds) for label, each in value.items()}
    return [_built(each, place, kinds) for each in (value if isinstance(value, list) else [value])]


def _built(value: object, place: str, kinds: ModuleType) -> object:
    """A sampler or a rule, as `kinds` is the registry of the one or the other."""
    if isinstance(value, str):
        return value
    noun, tag = ("method", "sampler") if kinds is samplers else ("policy", "rule")
    with _within(place):
        name = value.get(tag) if isinstance(value, dict) else None
        if not isinstance(name, str) or name not in kinds.CLASSES:
            raise InputError(
                f"a {noun} is a name, or a table of settings whose key {tag} is one of "
                + ", ".join(kinds.CLASSES)
            )
        defaults = {entry.name: entry.default for entry in dataclasses.fields(kinds.built_in(name))}
        given = _with_none(_table(value, [tag, *defaults]))
        del given[tag]
        for key, setting in given.items():
            if isinstance(defaults[key], bool) and not isinstance(setting, bool):
                raise InputError(f"{key} must be true or false, not {setting!r}")
        return kinds.built_in(name)(**given)
