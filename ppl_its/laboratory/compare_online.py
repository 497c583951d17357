"""Samplers against a reference along the same runs."""

import warnings
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array, lax, random

from ppl_its.errors import InferenceWarning, InputError
from ppl_its.inference.fast.evidence import Evidence
from ppl_its.laboratory.costs import Cost, coordinates_of
from ppl_its.laboratory.distances import MEASURES, Yardstick
from ppl_its.learner import Knowledge, Learner
from ppl_its.model.arm_values import Values
from ppl_its.posterior.diagnostics import diagnose
from ppl_its.runtime.compiling import compiled, float64, result_shapes, to_numpy
from ppl_its.runtime.cores import in_threads
from ppl_its.runtime.diagonal import dense
from ppl_its.runtime.loops import traced_once
from ppl_its.runtime.metering import reading
from ppl_its.runtime.progress import Report
from ppl_its.samplers.chains import remembers, run_chains
from ppl_its.samplers.contract import Adapter
from ppl_its.simulation.playing import Player, Setting, set_up
from ppl_its.simulation.regret import mean_and_se
from ppl_its.simulation.run_options import RunOptions
from ppl_its.simulation.runs import Runner, concatenated
from ppl_its.simulation.settings import Worlds, check_runs
from ppl_its.simulation.simulation import recorded_steps

_FIGURES = (*MEASURES, "sd_ratio", "regret")
_METERED_STEPS = 100


@float64
def compare_along(
    world: Worlds,
    samplers: dict[str, Adapter],
    reference: Adapter,
    *,
    steps: Any,
    num_runs: int,
    assume: Any,
    seed: int,
    num_draws: int,
    num_chains: int,
    tick: Report,
) -> pd.DataFrame:
    """See `compare`. The histories are those that the reference plays by Thompson sampling."""
    num_runs, first = check_runs(world, num_runs), np.geomspace(1, world.horizon, 4).round()
    steps = recorded_steps(first.astype(int) if steps is None else steps, world.horizon)
    leader = Runner(world, reference, assume, seed, None, RunOptions.of(record=("arm", "reward")))
    runners = {name: Runner(world, sampler, assume, seed) for name, sampler in samplers.items()}
    histories = _played(leader, num_runs, np.arange(1, world.horizon + 1))
    first_history = (np.int64(0), histories["arm"][0], histories["reward"][0])
    about = {name: _about(runner, first_history, steps[-1]) for name, runner in runners.items()}
    chains = [name for name, runner in runners.items() if _remembers(runner)]
    rows, doubted = [], 0
    fit = partial(run_chains, num_draws=num_draws, num_chains=num_chains)
    for run in range(num_runs):
        history = (np.int64(run), histories["arm"][run], histories["reward"][run])
        seeds = np.random.SeedSequence((seed, run)).generate_state(1 + len(samplers)).tolist()
        carried = {name: _carried(runners[name], history, steps, num_draws) for name in chains}
        for at, step in enumerate(steps):
            arguments = (leader.setting, *history, step - 1)
            evidence, options, offered = to_numpy(
                compiled(_after, leader.player, *arguments)(*arguments)
            )
            truth, stats = fit(reference, evidence, seed=seeds[0])
            doubted += not diagnose(reference, truth, stats).ok
            decisions = [x for x in [np.unique(options[offered], axis=0)] if len(x) > 1]
            yardstick = Yardstick(truth, decisions, _values(evidence, truth))
            for (name, sampler), own in zip(samplers.items(), seeds[1:], strict=True):
                if name in carried:
                    draws = {site: x[None, :, at] for site, x in carried[name].items()}
                else:
                    draws = fit(sampler.online(), evidence, seed=own)[0]
                found = yardstick.measure(draws, _values(evidence, draws))
                rows.append({"sampler": name, "step": step} | found.columns())
        tick(run + 1, num_runs)

    groups = pd.DataFrame(rows).groupby(["sampler", "step"], sort=False)
    table = groups.mean().join(groups.sem().add_suffix("_se")).sort_index(sort_remaining=True)
    table = table.reindex(pd.MultiIndex.from_product([samplers, steps], names=["sampler", "step"]))
    regrets = [_played(runner, num_runs, steps)["regret"].T for runner in runners.values()]
    table["regret"], table["regret_se"] = mean_and_se(np.concatenate(regrets))
    ends = ("", "_se", "_floor")
    table = table[[name + end for name in _FIGURES for end in ends if name + end in table]]
    table = table.join(pd.DataFrame.from_dict(about, "index").rename_axis("sampler"))
    table.attrs["notes"] = [
        f"The reference, {reference.name}, had not converged in {doubted} of its "
        f"{num_runs * len(steps)} fits, so the distances are in doubt. Take more draws."
    ] * bool(doubted)
    for note in table.attrs["notes"]:
        warnings.warn(note, InferenceWarning, stacklevel=4)
    return table


def _played(runner: Runner, num_runs: int, steps: np.ndarray) -> dict[str, np.ndarray]:
    found = concatenated(runner.play(range(num_runs), steps))
    if runner.player.record and np.isnan(found["regret"]).any():
        raise InputError(f"the reference, {runner.name}, had no draw to give; use 'nuts'")
    return found


def _values(evidence: Evidence, samples: dict[str, np.ndarray]) -> Values:
    flat = {name: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]) for name, x in samples.items()}
    return Values.of(evidence.model.family, flat)


def _first_evidence(runner: Runner) -> Evidence:
    return result_shapes(set_up, runner.player, runner.setting, 0).knowledge.evidence


def _remembers(runner: Runner) -> bool:
    sampler = runner.player.learner.sampler
    return remembers(sampler, result_shapes(_state, sampler, _first_evidence(runner)))


def _state(sampler: Adapter, evidence: Evidence) -> Any:
    return sampler.init(random.key(0), evidence)


def _about(runner: Runner, history: tuple, last_step: int) -> dict[str, Any]:
    """The coordinates, and the cost of a decision over the first steps of one run."""
    learner, count = runner.player.learner, min(last_step, _METERED_STEPS)
    player = runner.player._replace(learner=Learner(learner.sampler.metered, learner.policy))
    arguments = (runner.setting, *history, np.array([count - 1]), np.int64(0))
    program = compiled(_follow, player, *arguments)
    with reading() as counts:
        jax.block_until_ready(program(*arguments))
        jax.effects_barrier()
        cost = Cost.of(counts, count)
    return {
        "coordinates": coordinates_of(learner.sampler, _first_evidence(runner))
    } | cost._asdict()


def _carried(runner: Runner, history: tuple, steps: np.ndarray, count: int) -> Any:
    """Samples (chains, steps, ...). Each chain meets the history pull by pull, as in a run."""
    arguments = (runner.setting, *history, steps - 1)
    program = compiled(_follow, runner.player, *arguments, np.int64(0))
    found = in_threads(lambda chain: to_numpy(program(*arguments, np.int64(chain))), range(count))
    return jax.tree.map(lambda *xs: np.stack(xs), *found)


def _after(
    player: Player, setting: Setting, number: Array, arms: Array, rewards: Array, count: Array
) -> tuple[Evidence, Array, Array]:
    """The evidence after `count` pulls, and the next decision."""
    run = set_up(player, setting, number)

    def learn(t: Array, knowledge: Knowledge) -> Knowledge:
        return run.learn(knowledge, run.offer(t), arms[t], rewards[t])

    options, offered, *_ = run.offer(count)
    return lax.fori_loop(0, count, learn, run.knowledge).evidence, dense(options), offered


def _follow(
    player: Player,
    setting: Setting,
    number: Array,
    arms: Array,
    rewards: Array,
    counts: Array,
    replica: Array,
) -> dict[str, Array]:
    run, learner = set_up(player, setting, number), player.learner
    init_key, key = random.split(random.fold_in(run.keys["init"], replica))
    first = (learner.init(init_key, run.knowledge), run.knowledge)
    believe, (_, example) = traced_once(partial(learner.believe, key, count=1), *first)

    def step(t: Array, carry: tuple) -> tuple:
        chain, knowledge, found = carry
        chain, belief = believe(chain, knowledge)
        found = {k: x.at[(counts < t).sum()].set(belief.samples[k][0]) for k, x in found.items()}
        return chain, run.learn(knowledge, run.offer(t), arms[t], rewards[t]), found

    blank = {name: jnp.repeat(x, len(counts), axis=0) for name, x in example.samples.items()}
    return lax.fori_loop(0, counts[-1] + 1, step, (*first, blank))[2]
