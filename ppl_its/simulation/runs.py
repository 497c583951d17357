"""Compiling and playing the runs of one method in one scenario."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from ppl_its.errors import InputError
from ppl_its.inference.fast.building import estimator_masks
from ppl_its.learner import Learner
from ppl_its.model.assembly import build_model
from ppl_its.model.spec import ModelSpec
from ppl_its.problem import checks
from ppl_its.runtime import keys
from ppl_its.runtime.compiling import compiled, float64, result_shapes, to_numpy, tracing
from ppl_its.runtime.cores import in_threads
from ppl_its.runtime.seeds import seed_words
from ppl_its.samplers.conjugate import Conjugate
from ppl_its.samplers.registry import CLASSES, resolve
from ppl_its.simulation.past_tasks import learner_after
from ppl_its.simulation.playing import PER_EXPERT, PER_RUN, Player, Setting, play, set_up
from ppl_its.simulation.run_options import RunOptions
from ppl_its.simulation.scenario import Scenario
from ppl_its.simulation.settings import (
    BASELINES,
    Assume,
    AssumeBandit,
    Worlds,
    assumed_experts,
    log_lengths,
    prior_of,
)
from ppl_its.simulation.worlds import as_world


class Runner:
    """One compiled program and its arguments. Run i depends only on the seed and on i.

    On a CPU each core plays one run at a time in fused kernels, which is several times faster than
    `vmap`, where every loop lasts as long as the slowest run's. An accelerator gets `vmap`.
    """

    @float64
    def __init__(
        self,
        scenario: Worlds,
        method: Any,
        assume: Assume,
        seed: int,
        assume_bandit: AssumeBandit = None,
        run_options: RunOptions | None = None,
        *,
        batch_size: int | None = None,
        vectorised: bool | None = None,
    ) -> None:
        run_options = run_options or RunOptions.of()
        experts, world = assumed_experts(scenario, assume), as_world(scenario)
        if isinstance(method, str) and method not in (*BASELINES, *CLASSES):
            known = ", ".join((*BASELINES, *CLASSES))
            raise InputError(f"unknown method {method!r}; choose from {known}")
        baseline = method in BASELINES
        experts = [] if baseline else experts
        bandit = prior_of(scenario, assume_bandit)
        model = build_model(bandit, experts, log_lengths(scenario)[: len(experts)], world.num_arms)
        _require_readable(world.model.family, model.family)
        gaussian = model.family.is_conjugate and not (model.inferred or model.extras)
        sampler = resolve((Conjugate() if gaussian else "nuts") if baseline else method)
        self.name = method if baseline else sampler.name
        self.vectorised = jax.default_backend() != "cpu" if vectorised is None else vectorised
        self.batch_size = batch_size or (512 if self.vectorised else 5)
        estimates = any(isinstance(expert.beta, str) for expert in experts)
        self.player = Player(
            learner=Learner(sampler.online(), run_options.policy),
            record=run_options.record,
            uses_rewards=method != "uninformed",
            estimates_beta=estimates,
            forgets=run_options.half_life is not None,
            vectorised=self.vectorised,
        )
        kept: Any = np.float64(0.5 ** (1 / (run_options.half_life or np.inf)))
        told: Any = np.int64(run_options.assume_horizon or scenario.horizon)
        words = seed_words(checks.integer(seed, "seed", 0))
        setting = Setting(world, model, estimator_masks(experts), kept, told, words)
        self._learned: Callable[[int], ModelSpec] | None = None
        if isinstance(scenario, Scenario) and scenario.past_tasks and _can_learn(scenario, model):
            self._learned = partial(learner_after, scenario, world, bandit, experts, words)
            # Each run then has a model of its own.
            self.vectorised, self.batch_size = False, batch_size or 5
            self.player = self.player._replace(vectorised=False)
            setting = setting._replace(model=self._learned(0))
        self.setting = jax.device_put(setting)
        start = result_shapes(set_up, self.player, self.setting, 0)
        sampler.online().check(start.knowledge.evidence)

    @float64
    def compile(self) -> Any:
        first = np.zeros(self.batch_size if self.vectorised else (), np.int64)
        return compiled(_play_many, self.player, self.setting, first, long_running=True)

    @float64
    def constants(self) -> str:
        """A digest of the numbers in a run's program, which shows what a user's code has read."""
        with tracing:
            return keys.of_constants(jax.make_jaxpr(partial(play, self.player))(self.setting, 0))

    def play(
        self, runs: Sequence[int], steps: np.ndarray, threads: int | None = None
    ) -> Iterator[dict[str, np.ndarray]]:
        """The results of `runs` in batches, at each of `steps`."""
        program = self.compile()

        @float64
        def one(number: np.int64) -> Any:
            if self._learned is None:
                return program(self.setting, number)
            # A contrary expert's β has a prior of another form, and so another program.
            own = self.setting._replace(model=self._learned(int(number))), number
            return compiled(_play_many, self.player, *own, long_running=True)(*own)

        def batch(start: int) -> dict[str, np.ndarray]:
            numbers = np.array(runs[start : start + self.batch_size], np.int64)
            if self.vectorised:
                padded = to_numpy(program(self.setting, np.resize(numbers, self.batch_size)))
                result = {name: x[: len(numbers)] for name, x in padded.items()}
            else:
                each = [to_numpy(one(number)) for number in numbers]
                result = jax.tree.map(lambda *xs: np.stack(xs), *each)
            return {k: x[:, steps - 1] if "step" in dims_of(k) else x for k, x in result.items()}

        starts = range(0, len(runs), self.batch_size)
        return in_threads(batch, starts, 1 if self.vectorised else threads)


def _can_learn(scenario: Scenario, model: ModelSpec) -> bool:
    return any(log_lengths(scenario)) and bool(model.experts and model.inferred)


def _require_readable(truth: Any, learner: Any) -> None:
    """Refuse a learner to whom some of the world's rewards would be impossible."""
    examples = np.array([-1.5, 0.0, 0.5, 1.0, 2.0, 2.5])
    if (learner.refuses(examples) & ~truth.refuses(examples)).any():
        raise InputError(f"assume_bandit cannot learn from {truth}, since {learner.requirement}")


def concatenated(batches: Iterable[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    return jax.tree.map(lambda *xs: np.concatenate(xs), *batches)


def dims_of(name: str) -> tuple[str, ...]:
    """Of a variable of the result."""
    if name in PER_RUN:
        return ("run",)
    known = {"theta": ("entry",), "theta_path": ("step", "entry")}
    return "run", *known.get(name, ("expert" if name in PER_EXPERT else "step",))


def _play_many(player: Player, setting: Setting, runs: Array) -> Any:
    one = partial(play, player, setting)
    return jax.vmap(one)(runs) if player.vectorised else one(runs)
