"""From the arguments of `sweep` to its distinct jobs, all checked before any of them starts."""

import itertools
import json
import math
import numbers
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from jaxtyping import Int

from ppl_its.errors import InputError, SamplerError
from ppl_its.model.parts import name_of
from ppl_its.policies import registry as policies
from ppl_its.policies.registry import Policy
from ppl_its.problem import Expert, limits
from ppl_its.problem.checks import is_prior
from ppl_its.problem.serialising import describe, describe_expert
from ppl_its.runtime.fingerprint import fingerprint
from ppl_its.samplers import registry as samplers
from ppl_its.samplers.contract import Sampler
from ppl_its.simulation.runs import Runner
from ppl_its.simulation.scenario import Scenario
from ppl_its.simulation.settings import (
    ASSUMED,
    SCENARIO_FIELDS,
    SWEPT,
    Experiment,
    Method,
    as_method,
    changed_experts,
    describe_method,
    describe_worlds,
    name_of_method,
    require_recorded,
)
from ppl_its.simulation.simulation import recorded_steps

Over = Mapping[str, Iterable[object]] | None
Methods = Method | Iterable[Method] | Mapping[str, Method]
Axes = dict[str, dict[Hashable, object]]  # for each swept name, its values by their labels

_MAX_SETTINGS = 1_000_000
_LABELLED = {"assume": "an Expert or None", "assume_bandit": "a dict or None"}


@dataclass(eq=False)
class Job:
    """One method in one setting."""

    experiment: Experiment
    steps: Int[np.ndarray, " S"]
    identity: str  # all that the runs depend on, as JSON
    place: str  # for messages
    cells: list[tuple[int, ...]] = field(default_factory=list)  # where it goes in the result
    constants: str | None = None  # see `Runner.constants`; None where all the code is ours


@dataclass
class Plan:
    coords: dict[str, np.ndarray]  # method, then each swept name
    steps: Int[np.ndarray, " S"]
    jobs: list[Job]  # those of one shape are neighbours, since old programs are forgotten
    settings: dict[str, object]


def make_plan(
    base: Experiment,
    over: Over,
    methods: Methods,
    num_runs: int,
    record_steps: int | Iterable[int] | None,
    *,
    stored: bool,
) -> Plan:
    """With `stored`, a user's sampler is known by its code and settings, as in a later process."""
    axes = _axes(over, SCENARIO_FIELDS if isinstance(base.world, Scenario) else ())
    named = _methods(methods)
    described = {name: _describe(method, stored) for name, method in named.items()}
    count = len(named) * math.prod(map(len, axes.values()))
    limits.within(count, _MAX_SETTINGS, "settings", "sweep fewer values")
    if isinstance(record_steps, Iterable):
        record_steps = list(record_steps)

    jobs: dict[str, Job] = {}
    steps = None
    for cell, place, setting in _settings(base, axes):
        own_steps = recorded_steps(record_steps, setting.world.horizon)
        steps = own_steps if steps is None else steps
        if not np.array_equal(steps, own_steps):
            raise InputError(
                "to sweep the horizon, give record_steps a list of steps that every horizon has; "
                "or, unless a rule plans for it, play the longest and give record_steps the rest"
            )
        regrets = count * num_runs * len(steps)
        limits.within(regrets, 2 * limits.MAX_CELLS, "regrets", "give record_steps")
        for row, (name, method) in enumerate(named.items()):
            experiment = replace(setting, method=method)
            identity = _identity(experiment, described[name], steps, stored)
            job = jobs.setdefault(identity, Job(experiment, steps, identity, name + place))
            job.cells.append((row, *cell))
    assert steps is not None

    shapes: dict[Hashable, list[Job]] = {}
    for job in jobs.values():
        shapes.setdefault(_shape(job.experiment), []).append(job)
    recorded = [name for alike in shapes.values() for name in _try_out(alike, stored)]
    require_recorded(base.recorded_info, recorded)

    summary = {
        "scenario": describe_worlds(base.world),
        "over": {
            name: _plain(axis if name in _LABELLED else [*axis.values()])
            for name, axis in axes.items()
        },
        "methods": {name: _without_token(text) for name, text in described.items()},
        "assume": _plain(base.assume),
    }
    coords = {"method": np.array(list(named))}
    coords |= {name: np.array(list(axis)) for name, axis in axes.items()}
    ordered = [job for alike in shapes.values() for job in alike]
    return Plan(coords, steps, ordered, summary | base.describe_options())


def _settings(base: Experiment, axes: Axes) -> Iterator[tuple[tuple[int, ...], str, Experiment]]:
    """Each combination of the swept values: its cell, its place in words, and its experiment."""
    cells = np.ndindex(*map(len, axes.values()))
    for cell, combination in zip(cells, itertools.product(*axes.values()), strict=True):
        labels = dict(zip(axes, combination, strict=True))
        words = ", ".join(f"{name}={label}" for name, label in labels.items())
        try:
            setting = _changed(base, {name: axes[name][label] for name, label in labels.items()})
        except InputError as error:
            raise InputError(f"{error} (over, at {words})" if axes else str(error)) from None
        yield cell, f" at {words}" if axes else "", setting


def _changed(base: Experiment, values: Mapping[str, Any]) -> Experiment:
    world = base.world
    if changes := {name: x for name, x in values.items() if name in SCENARIO_FIELDS}:
        world = world.replace(**changes)
    experts = changed_experts(world, values.get("assume", base.assume), values)
    options = {name: x for name, x in values.items() if name in (*SWEPT, "assume_bandit")}
    changed = replace(base, world=world, assume=experts, **options)
    changed.bandit()  # This checks `assume_bandit`.
    return changed


def _identity(
    experiment: Experiment, method: Mapping[str, object], steps: Int[np.ndarray, " S"], stored: bool
) -> str:
    are_all_kept = len(steps) == steps[-1]
    identity = experiment.describe() | {
        "method": method,
        "seed": experiment.seed,
        "steps": {"all": len(steps)} if are_all_kept else steps.tolist(),
    }
    text = json.dumps(identity, sort_keys=True)
    if stored and '"token"' in text:
        raise InputError(
            "out= cannot tell whether a part or a rule has changed between two runs; let "
            "it name only numbers, arrays and functions, or leave out= out"
        )
    return text


def _try_out(alike: list[Job], stored: bool) -> Iterable[str]:
    """Check jobs of one shape, and note their `constants`. Any variables that this shows."""
    first = alike[0]
    experiment = first.experiment
    try:
        runner = Runner(experiment)
        if stored and '"code"' in first.identity:
            constants = runner.constants()
            for job in alike:
                job.constants = constants
        # Only tracing shows whether a user's code keeps its contract, and what info there is.
        has_own_sampler = "class" in describe_method(experiment.method)
        if has_own_sampler or not experiment.rule.is_built_in or experiment.recorded_info:
            return runner.compile().out_info
    except (InputError, SamplerError) as error:
        raise type(error)(f"{first.place}: {error}") from None
    return ()


def _shape(experiment: Experiment) -> tuple:
    """Equal for experiments that share a compiled program."""
    settings = [vars(expert) for expert in experiment.experts()]
    settings.append(dict(experiment.assume_bandit or {}))
    if isinstance(experiment.world, Scenario):
        settings.append(vars(experiment.world))
    forms = tuple(tuple((k, _form(k, x)) for k, x in each.items()) for each in settings)
    return experiment.method, experiment.rule, experiment.half_life is None, forms


def _form(name: str, value: object) -> object:
    """What is compiled in. A float is an argument, but a term whose size is 0 is left out."""
    if isinstance(value, tuple):
        return tuple(_form(name, each) for each in value)
    if isinstance(value, float):
        return name in ("bias", "lapse", "learning", "drift") and value == 0
    if isinstance(value, int | str):
        return value
    return id(value) if callable(value) and not is_prior(value) else type(value)


def _axes(over: Over, fields: tuple[str, ...]) -> Axes:
    """`fields` are those of the world that may be swept."""
    if not isinstance(over, Mapping | None):
        raise InputError(f"over must be a dict such as {{'beta': [1, 5]}}, not {over!r}")
    known = (*fields, *_LABELLED, *ASSUMED, *SWEPT)
    axes = {}
    for name, given in (over or {}).items():
        if name not in known:
            raise InputError(f"over cannot sweep {name!r}; choose from {', '.join(known)}")
        labels, values = _policies(given) if name == "policy" else _axis(name, given)
        if not values:
            raise InputError(f"over[{name!r}] is empty; give at least one value")
        advice = "give each once, or a dict" if name == "policy" else "give each once"
        _require_distinct(labels, f"over[{name!r}]", advice)
        axes[name] = dict(zip(labels, values, strict=True))
    return axes


def _policies(given: Iterable[object]) -> tuple[Sequence[Hashable], Sequence[object]]:
    if isinstance(given, str) or not np.iterable(given):
        raise InputError(f"over['policy'] must be a list or a dict of rules, not {given!r}")
    if isinstance(given, Mapping):
        return list(map(str, given)), list(map(policies.resolve, given.values()))
    rules = list(map(policies.resolve, given))
    return [rule.name for rule in rules], rules


def _axis(name: str, given: Iterable[object]) -> tuple[Sequence[Hashable], Sequence[object]]:
    """Numbers are their own labels. Any other axis has text, since NetCDF holds no mixed types."""
    if name in _LABELLED:
        if not isinstance(given, Mapping):
            raise InputError(f"over[{name!r}] must be a dict from labels to {_LABELLED[name]}")
        return list(map(str, given)), list(given.values())
    if isinstance(given, str | Mapping | set) or not np.iterable(given):
        raise InputError(f"over[{name!r}] must be a list of values, not {given!r}")
    values = [x.tolist() if hasattr(x, "tolist") else x for x in given]
    if all(isinstance(value, int | float) for value in values):
        return values, values
    return [_label(name, value) for value in values], values


def _label(name: str, value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(_label(name, each) for each in value)}]"
    if callable(value) and not is_prior(value):
        return name_of(value)
    if not (value is None or isinstance(value, str | numbers.Real)):
        raise InputError(
            f"over[{name!r}] cannot label a {type(value).__name__}; "
            "to sweep priors use over={'assume': {label: Expert(...)}}"
        )
    return str(value).removesuffix(".0")


def _require_distinct(labels: Sequence[Hashable], name: str, advice: str) -> None:
    seen = set()
    for label in labels:
        if label in seen:
            raise InputError(f"{name} has {label!r} twice; {advice}")
        seen.add(label)


def _methods(methods: Methods) -> dict[str, Method]:
    if isinstance(methods, str | Sampler) or not isinstance(methods, Iterable):
        methods = [methods]
    given = methods.values() if isinstance(methods, Mapping) else methods
    resolved = [as_method(method, "methods has the unknown") for method in given]
    if isinstance(methods, Mapping):
        labels = list(map(str, methods))
    else:
        labels = list(map(name_of_method, resolved))
    if not labels:
        raise InputError("methods is empty; give at least one, such as 'nuts'")
    _require_distinct(labels, "methods", "give a dict from distinct labels to methods")
    return dict(zip(labels, resolved, strict=True))


def _describe(method: Method, stored: bool) -> dict[str, object]:
    description = describe_method(method)
    if "class" not in description:
        return description
    if stored:
        return description | {"code": fingerprint(samplers.resolve(method).sampler)}
    return description | {"token": id(method)}


def _without_token(description: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in description.items() if name != "token"}


def _plain(value: object) -> object:
    if isinstance(value, Policy):
        return _without_token(value.describe())
    if isinstance(value, Expert):
        return describe_expert(value)
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return describe(value)
