"""Compiling and playing the runs of one experiment."""

from collections.abc import Generator, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import Int

from ppl_its.errors import InputError, SamplerError
from ppl_its.inference.targets import choose_route, estimators_of
from ppl_its.learner import Learner
from ppl_its.model.assembly import build_model
from ppl_its.model.rewards.family import Family
from ppl_its.problem import Demonstrations, Problem
from ppl_its.problem.bandit import arm_labels
from ppl_its.runtime import keys
from ppl_its.runtime.compiling import Effort, compiled, float64, result_shapes, to_numpy, tracing
from ppl_its.runtime.cores import in_threads
from ppl_its.runtime.executables import Program
from ppl_its.runtime.seeds import seed_words
from ppl_its.samplers.conjugate import Conjugate
from ppl_its.samplers.registry import resolve
from ppl_its.simulation import records
from ppl_its.simulation.playing import Player, Setting, Variables, dims_of, play, set_up
from ppl_its.simulation.records import Priors
from ppl_its.simulation.replay import Replay
from ppl_its.simulation.settings import Experiment, log_lengths
from ppl_its.simulation.worlds import as_world, ratios_of

Batch = dict[str, np.ndarray]  # each variable, with a first axis for some runs

# Shorter runs gain less from XLA's full optimisation than it takes. The number of runs has no say,
# since a run's result must not depend on it.
_LONG_HORIZON = 500


class Start(NamedTuple):
    """All that a run needs but its number."""

    player: Player
    setting: Setting


class Runner:
    """One compiled program and its arguments. Run i depends only on the experiment and on i.

    On a CPU each core plays one run at a time in fused kernels, which is several times faster than
    `vmap`, where every loop lasts as long as the slowest run's. An accelerator gets `vmap`.
    """

    @float64
    def __init__(
        self,
        experiment: Experiment,
        *,
        batch_size: int | None = None,
        vectorised: bool | None = None,
    ) -> None:
        self.experiment = experiment
        self.name = experiment.name
        self._world = as_world(experiment.world)
        self.vectorised = jax.default_backend() != "cpu" if vectorised is None else vectorised
        self.player, self.setting = self._start(Priors(experiment.bandit(), experiment.experts()))
        self._has_record = records.has_record(experiment, self.setting)
        self._identities: keys.Identities = {}
        self._with_record = lru_cache(records.MOST_FOLDS)(self._start_with_record)
        if self._has_record:  # The learner's model then differs between runs.
            self.vectorised = False
            self.player, self.setting = self.start_of(0)
        self.batch_size = batch_size or (512 if self.vectorised else 5)

    def start_of(self, run: int | np.integer) -> Start:
        if not self._has_record:
            return Start(self.player, self.setting)
        return self._with_record(records.record_number(self.experiment, int(run)))

    def compile(self) -> Program:
        """The program of the first run."""
        return self._program(Start(self.player, self.setting))

    @float64
    def constants(self) -> str:
        """A digest of the numbers in a run's program, which shows what a user's code has read."""
        with tracing:
            return keys.of_constants(jax.make_jaxpr(partial(play, self.player))(self.setting, 0))

    def play(
        self, runs: Sequence[int], steps: Int[np.ndarray, " S"], threads: int | None = None
    ) -> Generator[Batch, None, None]:
        """The results of `runs` in batches, at each of `steps`."""
        program = self.compile()
        if self._has_record and isinstance(self.experiment.world, Replay):
            for run in runs:  # Runs share their records, which each thread would fit for itself.
                self._program(self.start_of(run))

        @float64
        def one(number: np.int64) -> Batch:
            start = self.start_of(number)
            # A contrary expert's β has a prior of another form, and so another program.
            own_program = self._program(start) if self._has_record else program
            return to_numpy(own_program(start.setting, number))

        def batch(first: int) -> Batch:
            numbers = np.array(runs[first : first + self.batch_size], np.int64)
            if self.vectorised:
                padded = to_numpy(program(self.setting, np.resize(numbers, self.batch_size)))
                result = {name: x[: len(numbers)] for name, x in padded.items()}
            else:
                result = jax.tree.map(lambda *xs: np.stack(xs), *map(one, numbers))
            return {k: x[:, steps - 1] if "step" in dims_of(k) else x for k, x in result.items()}

        firsts = range(0, len(runs), self.batch_size)
        yield from in_threads(batch, firsts, 1 if self.vectorised else threads)

    @float64
    def _program(self, start: Start) -> Program:
        numbers = np.zeros(self.batch_size if self.vectorised else (), np.int64)
        is_long = self._world.horizon >= _LONG_HORIZON
        effort = Effort.LONG if is_long else Effort.USUAL
        return compiled(_play_many, start.player, start.setting, numbers, effort=effort)

    @float64
    def _start_with_record(self, number: int) -> Start:
        with keys.within_one_call(self._identities):
            return self._start(records.carried_over(self.experiment, self.setting, number))

    def _start(self, priors: Priors) -> Start:
        experiment, world = self.experiment, self._world
        lengths = log_lengths(experiment.world)[: len(priors.experts)]
        model = build_model(priors.bandit, priors.experts, lengths, world.num_arms)
        _require_readable(world.model.family, model.family)
        estimates_beta = any(isinstance(expert.beta, str) for expert in priors.experts)
        if estimates_beta and not model.is_linear:
            raise InputError("beta's estimates need choices that follow a·θ; assume another beta")
        half_life = experiment.half_life
        setting = Setting(
            world=world,
            key=seed_words(experiment.seed),
            model=model,
            noise_ratios=ratios_of(priors.bandit),
            estimators=estimators_of(priors.experts) if estimates_beta else None,
            log_weight=np.array(0.0 if experiment.method == "uninformed" else 1.0),
            kept=None if half_life is None else np.array(0.5 ** (1 / half_life)),
            horizon=np.array(experiment.assume_horizon or world.horizon, np.int64),
        )
        setting = jax.device_put(setting)

        stand_in = None if experiment.model is None else _stand_in(priors, lengths, world.num_arms)
        route = choose_route(stand_in, model=experiment.model)
        sampler = resolve(Conjugate() if experiment.is_baseline else experiment.method).online()
        learner = Learner(sampler, experiment.rule)
        player = Player(learner, route, experiment.recorded, self.vectorised)
        target = result_shapes(set_up, player, setting, 0).knowledge.target
        try:
            sampler.check(target)
        except SamplerError:
            if not experiment.is_baseline:
                raise
            player = player._replace(learner=Learner(resolve("nuts").online(), experiment.rule))
        return Start(player, setting)


def _stand_in(priors: Priors, lengths: Sequence[int], width: int) -> Problem:
    """What a whole model is called with. Each run's own data reach it through `likelihood`."""
    bandit = priors.bandit
    arm = arm_labels(bandit, width)[0]
    features = np.zeros((1, width, bandit.num_features)) if bandit.actions is None else None
    logs = []
    for expert, length in zip(priors.experts, lengths, strict=True):
        if isinstance(expert.beta, str):  # It is estimated in each run.
            expert = replace(expert, beta=1.0)
        logs.append(Demonstrations([arm], expert=expert, features=features, counts=[length or 1]))
    return Problem.of(bandit, logs)


def _require_readable(truth: Family, learner: Family) -> None:
    """Refuse a learner to whom some of the world's rewards would be impossible."""
    examples = np.array([-1.5, 0.0, 0.5, 1.0, 2.0, 2.5])
    if (learner.refuses(examples) & ~truth.refuses(examples)).any():
        raise InputError(f"assume_bandit cannot learn from {truth}, since {learner.requirement}")


def concatenated(batches: Iterable[Batch]) -> Batch:
    return jax.tree.map(lambda *xs: np.concatenate(xs), *batches)


def _play_many(player: Player, setting: Setting, runs: Array) -> Variables:
    one = partial(play, player, setting)
    return jax.vmap(one)(runs) if player.vectorised else one(runs)
