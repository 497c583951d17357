"""`ppl-its simulate`."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ppl_its.cli import output
from ppl_its.cli.folder import output_folder
from ppl_its.cli.naming import as_flags
from ppl_its.cli.options import Json, Seed, flag, number_or_word
from ppl_its.cli.sweep import FILES, show, summarise
from ppl_its.errors import InputError
from ppl_its.model.rewards import NAMES

if TYPE_CHECKING:
    from ppl_its.problem import Expert
    from ppl_its.simulation.scenario import Scenario

_MAX_RECORDED = 1000
_ADVICE = {"methods has the unknown": "unknown --method", "give record_steps": "lower --runs"}

_EXTRAS = ("bias", "lapse", "learning")  # of an expert, beyond the paper


@dataclass(frozen=True, kw_only=True)
class ScenarioFlags:
    """The fields of `Scenario`."""

    num_arms: int = flag("K", "Arms.", 5, names="--num-arms --arms")
    dim: int | None = flag("D", "Features of an arm; without it, independent arms.")
    beta: str = flag("B", "The expert's deliberateness; a list for several: 5,-1.", "5")
    lam: str = flag("L", "Their knowledgeability, from 0 to inf.", "10")
    num_demos: str = flag("N", "The length of each one's log.", "10", names="--num-demos --demos")
    epsilon: str | None = flag("E", "Make them greedy, but random with this chance.")
    horizon: int = flag("T", "Decisions in a run.", 1000)
    contextual: bool = flag(None, "Fresh arms each step; needs --dim.", False, names="--contextual")
    reward: str = flag("FAMILY", f"The rewards: {', '.join(NAMES)}.", "gaussian")
    noise_sd: float = flag("S", "The sd of a Gaussian reward.", 1.0)
    noise_ratios: str | None = flag("A,B", "For each arm, a factor on that sd.")
    costs: bool = flag(None, "The outcomes are costs: lower is better.", False, names="--costs")
    prior_mean: float = flag("M", "The mean of each parameter.", 0.0)
    bias: str = flag("B", "The size of an error that the experts share.", "0")
    lapse: str = flag("P", "Their chance of choosing at random.", "0")
    learning: str = flag("G", "How far their rewards move their choices.", "0")
    drift: float = flag("D", "How far the truth moves at each step, in prior sds.", 0.0)
    jump: int | None = flag("T", "A step at which the truth is drawn afresh.")
    past_tasks: int = flag("N", "Earlier logs of the same experts, for a learner who infers.", 0)

    def scenario(self) -> "Scenario":
        from ppl_its.simulation.scenario import Scenario

        fields = asdict(self)
        for name in ("beta", "lam", "num_demos", "epsilon", "noise_ratios", *_EXTRAS):
            fields[name] = _values(fields[name])
        with as_flags(*fields):
            return Scenario(**fields)


@dataclass(frozen=True, kw_only=True)
class AssumeFlags:
    """What the learner believes of the experts. The rest is the truth, or with --infer inferred."""

    assume_beta: str | None = flag("B", "The learner's beta, or mle or entropy; else the truth.")
    assume_lam: str | None = flag("L", "The learner's lam; else the truth.")
    assume_bias: str | None = flag("B", "The learner's bias, or infer; else the truth.")
    assume_lapse: str | None = flag("P", "The learner's lapse rate, or infer; else the truth.")
    assume_learning: str | None = flag("G", "Their learning, or infer; else the truth.")
    assume_reward: str | None = flag("FAMILY", "The learner's rewards; else the truth.")
    infer: bool = flag(None, "Infer beta and lam, unless assumed.", False, names="--infer")
    trust: float | None = flag("P", "Infer, with this prior chance that an expert knows the arms.")

    def assume(self, world: "Scenario") -> "Sequence[Expert]":
        from ppl_its.problem import Expert
        from ppl_its.simulation.settings import changed_experts

        if self.assume_lam is not None and self.trust is not None:
            raise InputError(
                "--trust sets the prior for lam; give --trust or --assume-lam, not both"
            )
        given = {
            "assume.beta": _values(self.assume_beta),
            "assume.lam": _values(self.assume_lam),
            "assume.trust": self.trust,
        }
        changes = {name: value for name, value in given.items() if value is not None}
        for name, text, truth in (
            ("assume.bias", self.assume_bias, world.bias),
            ("assume.lapse", self.assume_lapse, world.lapse),
            ("assume.learning", self.assume_learning, world.learning),
        ):
            value = truth if text is None else _values(text)
            changes[name] = None if value == "infer" else value
        flags = {name: f"--assume-{name}" for name in ("beta", "lam", *_EXTRAS)}
        flags["trust"] = "--trust"
        with as_flags(**{f"assume.{name}": flag for name, flag in flags.items()} | flags):
            return changed_experts(world, Expert() if self.infer else None, changes)


@dataclass(frozen=True, kw_only=True)
class ConductFlags:
    """How the learner decides, and what is kept."""

    policy: str = flag(
        "RULE,...",
        "thompson, greedy, epsilon_greedy, ucb, ids, gittins, top_two or improvement.",
        "thompson",
    )
    floor: float = flag("P", "The rule's chance of a random arm.", 0.0)
    half_life: float | None = flag("N", "Rewards after which evidence counts half.")
    assume_horizon: int | None = flag("T", "The horizon that the rule is told; else the truth.")
    record: str | None = flag("NAMES", "More to keep in result.nc, such as arm,simple_regret.")

    def arguments(self) -> dict[str, Any]:
        from ppl_its.policies.registry import built_in

        names = dict.fromkeys(name.strip() for name in self.policy.split(","))
        if self.floor and "epsilon_greedy" in names:
            raise InputError("epsilon_greedy has a floor of its own; give --floor with greedy")
        settings: dict[str, Any] = {"floor": self.floor} if self.floor else {}
        with as_flags("floor", "policy"):
            rules = [built_in(name)(**settings) for name in names]
        record = self.record.split(",") if self.record else None
        found = {
            "half_life": self.half_life,
            "assume_horizon": self.assume_horizon,
            "record": record and [name.strip() for name in record],
        }
        if len(rules) > 1:
            return found | {"over": {"policy": rules}}
        return found | {"policy": rules[0]}


def command(
    scenario: ScenarioFlags,
    learner: AssumeFlags,
    conduct: ConductFlags,
    method: list[str] | None = flag("A,B", "uninformed, partial and nuts, or other samplers."),
    runs: int = flag("N", "Random worlds.", 100, names="--runs --num-runs", least=1),
    seed: Seed = 0,
    out: Path | None = flag("DIR", "Write result.nc, regret.csv and regret.png here."),
    as_json: Json = False,
) -> None:
    """Compare the regret of methods in simulated worlds."""
    from ppl_its.simulation.sweeps import sweep

    world = scenario.scenario()
    assume = learner.assume(world)
    names = [name.strip() for each in method or () for name in each.split(",")]
    with output_folder(out, FILES) as folder:
        with output.progress_bar("Simulating") as progress, as_flags(**_ADVICE):
            result = sweep(
                world,
                methods=list(dict.fromkeys(names)) or ["uninformed", "partial", "nuts"],
                assume=assume,
                assume_bandit={"reward": learner.assume_reward} if learner.assume_reward else None,
                num_runs=runs,
                seed=seed,
                record_steps=_MAX_RECORDED if out else 1,
                progress=progress,
                **conduct.arguments(),
            )
        table, baseline = summarise(result, None, folder)
    if not as_json:
        output.say(_about_world(world))
        for line in _about_experts(world, assume):
            output.say(line)
        given = asdict(conduct) | {"record": None, "assumed reward": learner.assume_reward}
        output.say(f"Learner: {', '.join(f'{k} {x}' for k, x in given.items() if x)}.")
        output.say()
    show(result, table, baseline, as_json=as_json)
    if out is not None:
        output.tell(f"Wrote {', '.join(FILES)} to {out}.")


def _about_world(world: "Scenario") -> str:
    arms = "independent arms" if world.dim is None else f"arms with {world.dim} features"
    if world.contextual:
        arms += ", fresh at each step"
    outcomes = f"{world.reward} {'costs' if world.costs else 'rewards'}"
    if world.reward in ("gaussian", "student_t"):
        outcomes += f" with a noise sd of {world.noise_sd:g}"
    if world.noise_ratios is not None:
        outcomes += f" times {', '.join(f'{ratio:g}' for ratio in world.noise_ratios)}"
    further = {"prior mean": world.prior_mean, "drift": world.drift, "jump": world.jump}
    facts = [f"{world.num_arms} {arms}", outcomes]
    facts += [f"{name} {value:g}" for name, value in further.items() if value]
    return f"World: {'; '.join(facts)}; {world.horizon:,} steps."


def _about_experts(world: "Scenario", assume: "Sequence[Expert]") -> list[str]:
    from ppl_its.simulation.scenario import per_expert, true_experts

    logs = zip(
        true_experts(world),
        assume,
        per_expert(world, "num_demos"),
        per_expert(world, "epsilon"),
        strict=True,
    )
    lines = []
    for number, (truth, assumed, count, epsilon) in enumerate(logs, 1):
        rule = "" if epsilon is None else f", greedy with epsilon {epsilon:g}"
        lines.append(
            f"Expert {number}: {count} decisions; {_competence(truth)}{rule}. "
            f"The learner assumes {_competence(assumed)}."
        )
    return lines


def _competence(expert: "Expert") -> str:
    values = {"beta": expert.beta, "lam": expert.lam}
    values |= {name: vars(expert)[name] for name in _EXTRAS if vars(expert)[name] != 0}
    if expert.lam is None:
        values["trust"] = expert.trust
    return ", ".join(
        f"{name} {value:g}" if isinstance(value, float) else f"{name} {value or 'inferred'}"
        for name, value in values.items()
    )


def _values(text: str | None) -> object:
    """One value, or with commas one for each expert."""
    if text is None or text.strip().lower() == "none":
        return None
    if "," in text:
        return [_values(part) for part in text.split(",")]
    return number_or_word(text)
