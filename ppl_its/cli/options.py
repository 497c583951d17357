"""The flags that several commands share, and the way from them to a problem."""

import functools
import inspect
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import Field, asdict, dataclass, field, fields, is_dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, get_type_hints

from typer import Argument, Option

from ppl_its.cli.naming import in_terminal
from ppl_its.errors import InputError
from ppl_its.model.rewards import NAMES

if TYPE_CHECKING:
    from ppl_its.io import Log
    from ppl_its.problem import Bandit, Demonstrations, Expert

Seed = Annotated[int, Option(min=0, metavar="N", help="The same seed gives the same answer.")]
Draws = Annotated[int, Option(min=1, metavar="N", help="Draws in each chain.")]
EnoughDraws = Annotated[
    int | None,
    Option(min=1, metavar="N", help="Draws in each chain; by default 1000, or up to 8000."),
]
Chains = Annotated[int, Option(min=1, metavar="N", help="Chains, which run in parallel.")]
Json = Annotated[bool, Option("--json", help="Print only JSON on standard output.")]


def flag(
    metavar: str | None,
    help: str,
    default: object = None,
    *,
    names: str = "",
    least: int | None = None,
) -> Any:
    """The default of a dataclass's field or a command's argument, for `with_groups` to read."""
    option = Option(*names.split(), metavar=metavar, help=help, min=least)
    return field(default=default, metadata={"option": option})


def number_or_word(text: str) -> float | str:
    """The library refuses a word that it does not know, in the terms of that argument."""
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return text.strip()


def split_names(values: Iterable[str]) -> list[str]:
    """Of a flag that may be repeated, and may list several names each time."""
    return " ".join(values).replace(",", " ").split()


@dataclass(frozen=True, kw_only=True)
class ModelFlags:
    """What is known beforehand. The rest is inferred."""

    beta: str | None = flag("B", "The experts' deliberateness: a number, mle or entropy.")
    lam: float | None = flag("L", "Their knowledgeability, from 0 to inf.")
    trust: float | None = flag("P", "Without --lam: the chance that an expert knows the arms.")
    bias: float | None = flag("B", "The size of the experts' shared error, in sds of the arms.")
    lapse: float | None = flag("P", "Their chance of choosing at random.")
    habit: float | None = flag("H", "With tasks: the size of their leans, in sds of the arms.")
    learning: float | None = flag(
        "G", "How far their rewards move their choices; 0 for not at all."
    )
    noise_sd: float | None = flag("S", "The sd of a reward about its arm's mean.")
    prior_mean: float | None = flag("M", "The prior mean of the arms' values.")
    prior_sd: float | None = flag("S", "The prior sd of the arms' values.")
    curves: bool | None = flag(None, "Whether values may bend in the features and the context.")

    def traits(self, *, across_tasks: bool) -> dict[str, Any]:
        """The keywords of `Expert` that were given, checked."""
        from ppl_its.problem import Expert

        if self.lam is not None and self.trust is not None:
            raise InputError("--trust sets the prior for lam; give --trust or --lam, not both")
        if self.habit is not None and not across_tasks:
            raise InputError("--habit is a lean that lasts across tasks, so give --task-column")
        names = ("lam", "trust", "bias", "lapse", "habit", "learning")
        given = {name: vars(self)[name] for name in names if vars(self)[name] is not None}
        if self.beta is not None:
            given["beta"] = number_or_word(self.beta)
        try:
            Expert(**given)
        except InputError as error:  # Each message starts with its argument's name.
            raise InputError(f"--{error}") from None
        return given


@dataclass(frozen=True, kw_only=True)
class ReaderFlags:
    """The keywords of `read_log`."""

    arms: Path | None = flag("FILE", "Every arm, under 'arm'; further columns are features.")
    arm_column: str | None = flag("NAME", "The column of arms.")
    reward_column: str | None = flag("NAME", "The outcomes; '' for none.")
    cost_column: str | None = flag("NAME", "The outcomes, if lower is better.")
    count_column: str | None = flag("NAME", "How many decisions a row stands for.")
    trials_column: str | None = flag("NAME", "The views that a total is out of.")
    sd_column: str | None = flag("NAME", "With --count-column: the sd behind a row's average.")
    sem_column: str | None = flag("NAME", "In its place, the standard error of that average.")
    period_column: str | None = flag("NAME", "A period, whose level all arms share; '' for none.")
    expert_column: str | None = flag("NAME", "Who decided; '' for one expert.")
    group_column: str | None = flag("NAME", "Each expert's group, which may share a mistake.")
    task_column: str | None = flag("A,B", "The task, such as a store, with a best arm of its own.")
    order_column: str | None = flag(
        "NAME", "The order of decisions, if not the rows'; '' for none."
    )
    answer_column: str | None = flag("NAME", "With tasks: the best arm, where it is known.")
    decision_column: str | None = flag("NAME", "With one row per option: its decision.")
    chosen_column: str | None = flag("NAME", "With one row per option: what marks the chosen one.")
    available_column: str | None = flag("NAME", "What was on offer: a flag, or a list a|b|c.")
    rank_column: str | None = flag("NAME", "With one row per option: its rank, lowest first.")
    zero_rank: str | None = flag("first|unranked", "What a rank of 0 means.")
    best_worst_column: str | None = flag("NAME", "In place of a rank: 1 for best, -1 for worst.")
    side_columns: str | None = flag("A,B", "The two sides of a pair.")
    propensity_column: str | None = flag("NAME", "The logged chance that the chosen arm had.")
    features: str | None = flag("A,B", "Columns that describe an option.")
    context: str | None = flag("A,B", "Columns that describe a decision.")
    categories: str | None = flag("A,B", "Features or context whose numbers are codes.")
    none_option: str | None = flag("NAME", "The name for choosing none of the options.")
    constants: bool | None = flag(None, "Whether each arm has a constant beside the features.")
    layout: str | None = flag("wide|long|pairs", "One row per decision, per option, or per pair.")
    reward: str | None = flag(
        "FAMILY", f"{', '.join(NAMES)}. By default, rewards of 0 and 1 are clicks."
    )
    missing: str | None = flag("A,B", "Codes for no answer, such as -99; '' for none.")
    missing_reward: str | None = flag("zero|unrecorded", "What an empty or NA reward means.")
    repeats: str | None = flag("keep|drop", "Rows that repeat an earlier one exactly.")
    case: str | None = flag("merge|keep", "Names that differ only in case.")
    decimal: str | None = flag(".|,", "The decimal mark.")
    delimiter: str | None = flag("CHAR", "One character, or tab.")
    encoding: str | None = flag("NAME", "The text's encoding, such as cp1252.")
    sheet: str | None = flag("NAME", "A workbook's sheet, by name or number.")
    header_row: int | None = flag("N", "The header's row, counting from 1.")


class Loaded(NamedTuple):
    log: "Log"
    bandit: "Bandit"
    demos: "list[Demonstrations]"
    notes: list[str]  # what was recognised and what is assumed, in sentences


@dataclass(frozen=True, kw_only=True)
class LogFlags:
    """A log and everything about it. A command takes them all as one argument of this type."""

    log: Annotated[
        Path | None,
        Argument(metavar="LOG", help="A table with the columns arm, reward and expert."),
    ] = None
    example: bool = flag(None, "A synthetic log in place of LOG.", False, names="--example")
    model: ModelFlags
    reader: ReaderFlags

    @property
    def files(self) -> list[Path]:
        """The user's own files, which no output may replace."""
        return [path for path in (self.log, self.reader.arms) if path is not None]

    @property
    def title(self) -> str:
        return "the synthetic example log" if self.log is None else self.log.name

    def load(self) -> Loaded:
        from ppl_its.io import example_log, read_log
        from ppl_its.problem import Expert

        if self.example == (self.log is not None):
            raise InputError("give either a LOG file or --example")
        traits = self.model.traits(across_tasks=bool(self.reader.task_column))
        log = read_log(self.log or example_log(), **asdict(self.reader))
        beta = Expert(**traits).beta
        known = {
            "noise_sd": self.model.noise_sd,
            "prior_mean": self.model.prior_mean,
            "prior_sd": self.model.prior_sd,
            "beta": beta if isinstance(beta, float) else None,
        }
        notes = []
        if self.example:
            notes.append("This example log is synthetic: its experts are simulated.")
        # The example's place in the package is of no interest, and would be on the report.
        notes += [x.replace(str(example_log()), example_log().name) for x in log.notes]
        notes += log.assumptions(curves=self.model.curves, **known)
        # With λ given, the experts are the paper's, and else the log's own.
        experts = {
            name: Expert(**traits) if "lam" in traits else replace(default, **traits)
            for name, default in log.default_experts.items()
        }
        if experts:
            notes += _competence(next(iter(experts.values())))
        bandit = log.bandit(curves=self.model.curves, **known)
        return Loaded(log, bandit, log.demos(experts), list(map(in_terminal, notes)))


_BIAS: dict[object, str] = {
    None: "The experts may share a mistake, whose size is inferred (--bias); without a "
    "--group-column they all share the same one.",
    0: "The experts err independently, so their agreement counts as proof (--bias).",
}
_LAPSE: dict[object, str] = {
    None: "Each expert's chance of choosing at random is inferred (--lapse).",
    0: "No expert ever chooses at random (--lapse).",
}


def _competence(expert: "Expert") -> list[str]:
    estimates = {"mle": "estimated by maximum likelihood", "entropy": "estimated from the entropy"}
    beta = "inferred" if expert.beta is None else estimates.get(str(expert.beta))
    if expert.lam is None:
        lam = f"inferred, with a prior chance of {expert.trust:g} (--trust) that it is large"
    elif math.isinf(expert.lam):
        lam = "fixed at inf, so they know the true values"
    else:
        lam = f"fixed at {expert.lam:g}"
    sentences = [
        f"Each expert's deliberateness beta is {beta or f'fixed at {expert.beta:g}'} (--beta).",
        f"Each expert's knowledgeability lam is {lam} (--lam).",
        _BIAS.get(expert.bias)
        or f"The experts of a group share an error of {expert.bias:g} sds of the arms (--bias).",
        _LAPSE.get(expert.lapse)
        or f"Each choice is random with a chance of {expert.lapse:g} (--lapse).",
    ]
    if expert.habit != 0:
        sentences.append("Each expert may lean towards some arms in every task (--habit).")
    if expert.conformity != 1 and expert.bias != 0:
        sentences.append("Each expert may share their group's mistake more or less.")
    if expert.learns:
        sentences.append("The rewards that an expert has seen may move their choices (--learning).")
    else:
        sentences.append("An expert holds one belief throughout a task (--learning).")
    sentences.append("The arms do not change over time.")
    return sentences


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """`command` for Typer: each argument that is a dataclass becomes one flag for each field."""

    @functools.wraps(command)
    def flat(**values: object) -> None:
        _call(command, values)

    parameters = _parameters(command)
    flat.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    flat.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return flat


def _parameters(target: Callable[..., object]) -> list[inspect.Parameter]:
    """Of a command or a dataclass, with each `flag` as Typer's annotation and a plain default."""
    hints = get_type_hints(target, include_extras=True)
    declared = {x.name: x for x in fields(target)} if is_dataclass(target) else {}
    found = []
    for name, parameter in inspect.signature(target).parameters.items():
        hint = hints[name]
        if isinstance(hint, type) and is_dataclass(hint):
            found += _parameters(hint)
            continue
        default = parameter.default
        described = declared.get(name, default)
        if isinstance(described, Field) and described.metadata:
            hint = Annotated[hint, described.metadata["option"]]
            default = described.default
        found.append(
            parameter.replace(kind=parameter.KEYWORD_ONLY, annotation=hint, default=default)
        )
    return found


def _call(target: Callable[..., object], values: dict[str, object]) -> object:
    hints = get_type_hints(target)
    arguments = {
        name: _call(hints[name], values) if is_dataclass(hints[name]) else values[name]
        for name in inspect.signature(target).parameters
    }
    return target(**arguments)
