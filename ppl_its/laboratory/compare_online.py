"""Samplers against a reference along the same runs."""

import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array, lax, random
from jaxtyping import Bool, Float, Int

from ppl_its.errors import InferenceWarning, InputError
from ppl_its.inference.target import Target
from ppl_its.inference.values import Values
from ppl_its.laboratory.distances import MEASURES, Sites, Yardstick, win_shares
from ppl_its.laboratory.judging import Cost, Row, coordinates_of
from ppl_its.learner import Chain, Knowledge, Learner
from ppl_its.model.spec import Sample
from ppl_its.posterior.diagnostics import diagnose
from ppl_its.runtime.arrays import AnyArray
from ppl_its.runtime.compiling import compiled, float64, result_shapes, to_numpy
from ppl_its.runtime.cores import in_threads
from ppl_its.runtime.diagonal import dense
from ppl_its.runtime.loops import traced_once
from ppl_its.runtime.mapping import computed
from ppl_its.runtime.metering import reading
from ppl_its.runtime.progress import Report
from ppl_its.samplers.chains import remembers, run_chains
from ppl_its.samplers.contract import Adapter
from ppl_its.simulation.playing import Player, Setting, set_up
from ppl_its.simulation.regret import mean_and_se
from ppl_its.simulation.runs import Runner, concatenated
from ppl_its.simulation.settings import Assume, Experiment, Worlds, check_runs
from ppl_its.simulation.simulation import recorded_steps

_FIGURES = (*MEASURES, "sd_ratio", "regret")
_METERED_STEPS = 100


class Along(NamedTuple):
    """The arguments of `compare`."""

    world: Worlds
    assume: Assume
    model: Callable[..., None] | None
    steps: int | Iterable[int] | None
    num_runs: int
    num_draws: int
    num_chains: int
    seed: int

    def runner(self, sampler: Adapter, record: tuple[str, ...] = ()) -> Runner:
        experiment = Experiment(
            self.world, sampler, seed=self.seed, assume=self.assume, model=self.model, record=record
        )
        return Runner(experiment)

    def fit(self, sampler: Adapter, target: Target, seed: int) -> tuple[Sites, Sites]:
        return run_chains(
            sampler, target, num_draws=self.num_draws, num_chains=self.num_chains, seed=seed
        )


class _Played(NamedTuple):
    """One run of the reference, which every sampler then meets pull by pull."""

    number: np.int64
    arms: Int[AnyArray, " steps"]
    rewards: Float[AnyArray, " steps"]


class _Moment(NamedTuple):
    """What is known before one decision of a run, and what is on offer in it."""

    target: Target
    options: Float[AnyArray, "K d"]
    offered: Bool[AnyArray, " K"]

    def wins(self, samples: Sites) -> list[Float[np.ndarray, "B K"]]:
        options = np.asarray(self.options[self.offered])
        if len(np.unique(options, axis=0)) < 2:
            return []
        draws = {name: np.concatenate(x) for name, x in samples.items()}
        return [win_shares(Values(self.target, draws).scores(options))]


@float64
def compare_along(
    along: Along, samplers: dict[str, Adapter], reference: Adapter, tick: Report
) -> pd.DataFrame:
    """See `compare`. The histories are those that the reference plays by Thompson sampling."""
    num_runs = check_runs(along.world, along.num_runs)
    horizon = along.world.horizon
    usual = np.geomspace(1, horizon, 4).round().astype(int)
    steps = recorded_steps(usual if along.steps is None else along.steps, horizon)
    leader = along.runner(reference, record=("arm", "reward"))
    runners = {name: along.runner(sampler) for name, sampler in samplers.items()}
    runs = _runs_of(leader, num_runs, horizon)
    about = {name: _about(runner, runs[0], steps[-1]) for name, runner in runners.items()}

    rows: list[Row] = []
    doubted = 0
    for played in runs:
        sequence = np.random.SeedSequence((along.seed, int(played.number)))
        first_seed, *seeds = sequence.generate_state(1 + len(samplers)).tolist()
        carried = {
            name: _carried(runner, played, steps, along.num_draws)
            for name, runner in runners.items()
            if _remembers(runner)
        }
        for at, step in enumerate(steps):
            player, setting = leader.start_of(played.number)
            moment = computed(_after, player, setting, played, step - 1)
            truth, stats = along.fit(reference, moment.target, first_seed)
            doubted += not diagnose(reference, truth, stats).ok
            yardstick = Yardstick(truth, moment.wins(truth))
            for (name, sampler), seed in zip(samplers.items(), seeds, strict=True):
                draws: Sites
                if name in carried:
                    draws = {site: x[None, :, at] for site, x in carried[name].items()}
                else:
                    draws, _ = along.fit(sampler.online(), moment.target, seed)
                found = yardstick.measure(draws, moment.wins(draws))
                rows.append({"sampler": name, "step": step, **found.columns()})
        tick(int(played.number) + 1, num_runs)

    table = _averaged(rows, runners, num_runs, steps)
    table = table.join(pd.DataFrame.from_dict(about, "index").rename_axis("sampler"))
    table.attrs["notes"] = []
    if doubted:
        note = (
            f"The reference, {reference.name}, had not converged in {doubted} of its "
            f"{num_runs * len(steps)} fits, so the distances are in doubt. Take more draws."
        )
        table.attrs["notes"].append(note)
        warnings.warn(note, InferenceWarning, stacklevel=4)
    return table


def _runs_of(leader: Runner, num_runs: int, horizon: int) -> list[_Played]:
    found = concatenated(leader.play(range(num_runs), np.arange(1, horizon + 1)))
    if np.isnan(found["regret"]).any():
        raise InputError(f"the reference, {leader.name}, had no draw to give; use 'nuts'")
    return list(map(_Played, np.arange(num_runs), found["arm"], found["reward"]))


def _averaged(
    rows: list[Row], runners: dict[str, Runner], num_runs: int, steps: Int[np.ndarray, " steps"]
) -> pd.DataFrame:
    """The means over the runs, and the regret of each sampler's own runs in the same worlds."""
    groups = pd.DataFrame(rows).groupby(["sampler", "step"])
    index = pd.MultiIndex.from_product([runners, steps], names=["sampler", "step"])
    table = groups.mean().join(groups.sem().add_suffix("_se")).reindex(index)
    results = [concatenated(runner.play(range(num_runs), steps)) for runner in runners.values()]
    table["regret"], table["regret_se"] = mean_and_se(np.vstack([x["regret"].T for x in results]))
    columns = [name + end for name in _FIGURES for end in ("", "_se", "_floor")]
    return table[[name for name in columns if name in table]]


def _first_target(runner: Runner) -> Target:
    return result_shapes(set_up, runner.player, runner.setting, 0).knowledge.target


def _remembers(runner: Runner) -> bool:
    sampler = runner.player.learner.sampler
    key = random.key(0)
    return remembers(sampler, result_shapes(Adapter.init, sampler, key, _first_target(runner)))


def _about(runner: Runner, played: _Played, last_step: int) -> Row:
    """The coordinates, and the cost of a decision over the first steps of one run."""
    learner = runner.player.learner
    count = min(last_step, _METERED_STEPS)
    metered = runner.player._replace(learner=Learner(learner.sampler.metered, learner.policy))
    arguments = (runner.setting, played, np.array([count - 1]), np.int64(0))
    program = compiled(_follow, metered, *arguments)
    with reading() as counts:
        jax.block_until_ready(program(*arguments))
        jax.effects_barrier()
        cost = {kind: counts[kind] / count for kind in Cost._fields}
    return {"coordinates": coordinates_of(learner.sampler, _first_target(runner)), **cost}


def _carried(
    runner: Runner, played: _Played, steps: Int[np.ndarray, " steps"], num_chains: int
) -> dict[str, Float[np.ndarray, "chains steps ..."]]:
    """One draw at each of the steps, from each of many chains that were carried through a run."""
    player, setting = runner.start_of(played.number)
    arguments = (setting, played, steps - 1)
    program = compiled(_follow, player, *arguments, np.int64(0))
    found = in_threads(lambda chain: to_numpy(program(*arguments, chain)), np.arange(num_chains))
    return jax.tree.map(lambda *xs: np.stack(xs), *found)


def _after(player: Player, setting: Setting, played: _Played, num_pulls: Array) -> _Moment:
    run = set_up(player, setting, jnp.asarray(played.number))

    def learn(t: Array, knowledge: Knowledge) -> Knowledge:
        return run.learn(knowledge, run.offer(t), played.arms[t], played.rewards[t])

    knowledge = lax.fori_loop(0, num_pulls, learn, run.knowledge)
    offer = run.offer(num_pulls)
    return _Moment(knowledge.target, dense(offer.options), offer.offered)


class _Following(NamedTuple):
    chain: Chain
    knowledge: Knowledge
    kept: Sample  # a row for each of the steps


def _follow(
    player: Player,
    setting: Setting,
    played: _Played,
    num_pulls: Int[Array, " steps"],
    chain_number: Array,
) -> Sample:
    """One chain's draw after each of these numbers of pulls."""
    run = set_up(player, setting, jnp.asarray(played.number))
    init_key, key = random.split(random.fold_in(run.keys.init, chain_number))
    first = player.learner.init(init_key, run.knowledge)
    one_draw = partial(player.learner.believe, key, count=1)
    believe, (_, example) = traced_once(one_draw, first, run.knowledge)

    def step(t: Array, now: _Following) -> _Following:
        chain, belief = believe(now.chain, now.knowledge)
        # Each draw overwrites the row of the next wanted step, until that step is reached.
        row = (num_pulls < t).sum()
        kept = {name: x.at[row].set(belief.samples[name][0]) for name, x in now.kept.items()}
        knowledge = run.learn(now.knowledge, run.offer(t), played.arms[t], played.rewards[t])
        return _Following(chain, knowledge, kept)

    blank = {name: jnp.repeat(x, len(num_pulls), axis=0) for name, x in example.samples.items()}
    return lax.fori_loop(0, num_pulls[-1] + 1, step, _Following(first, run.knowledge, blank)).kept
