"""`ppl-its evaluate`."""

import warnings
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ppl_its.cli import output
from ppl_its.cli.naming import with_flags
from ppl_its.cli.options import Chains, EnoughDraws, Json, LogFlags, Seed, flag
from ppl_its.errors import InferenceWarning, InputError

if TYPE_CHECKING:
    from ppl_its.evaluation.offpolicy import Evaluation


def command(
    policy: str | None = flag("P", "An arm's name; by default informed, what the log teaches."),
    agent: Path | None = flag("FILE", "A saved agent, in place of --policy."),
    folds: int = flag("N", "For informed: the parts that are left out in turn.", 5, least=2),
    json: Json = False,
    seed: Seed = 0,
    draws: EnoughDraws = None,
    chains: Chains = 4,
    *,
    flags: LogFlags,
) -> None:
    """Estimate what a policy would have earned on a log's decisions.

    Where the log has no propensities, the model of its experts supplies them.
    """
    if policy is not None and agent is not None:
        raise InputError("give --policy or --agent, not both")
    log, bandit, demos, notes = flags.load()

    from ppl_its.agent.agent import Agent
    from ppl_its.evaluation.offpolicy import evaluation
    from ppl_its.posterior.fitting import fit_quietly

    name = "informed" if policy is None else policy
    target = name if agent is None else Agent.load(agent, resume=True)
    with output.progress_bar("Sampling") as progress:
        fit = partial(fit_quietly, num_draws=draws, num_chains=chains, seed=seed, progress=progress)
        found = evaluation(log, target, bandit, demos, fit, seed, folds=folds)
    for doubt in found.doubts:
        warnings.warn(doubt, InferenceWarning, stacklevel=1)
    if agent is not None:
        name = agent.name
    notes += map(with_flags, found.notes)
    if not json:
        _show(f"The policy '{name}' on {flags.title}", found, notes, costs=log.costs)
        return
    output.notes(notes, as_json=True)
    output.print_json(
        {
            "estimates": output.records(found.values),
            "lifts": output.records(found.lifts.drop("logged")),
            "policy": name,
            "costs": log.costs,
            "ok": not found.doubts,
            "warnings": list(map(with_flags, found.doubts)),
            "notes": notes,
        }
    )


def _show(title: str, found: "Evaluation", notes: list[str], *, costs: bool) -> None:
    import pandas as pd

    from ppl_its.report.words import between, rounded

    noun, verb = ("cost", "costs") if costs else ("reward", "earns")
    output.say(title)
    output.notes(notes)
    step = (found.values.high - found.values.low).min() / 4
    rows = []
    for value, lift in zip(found.values.itertuples(), found.lifts.itertuples(), strict=True):
        own = [rounded(value.value, step), between(value.low, value.high, step)]
        change = [rounded(lift.value, step), between(lift.low, lift.high, step)]
        if value.Index == "logged":
            change = ["", ""]
        rows.append([*own, *change, f"{value.ess:,.0f}"])
    headers = [f"mean {noun}", "90% interval", "lift", "90% interval", "effective rows"]
    output.say()
    output.print_table(pd.DataFrame(rows, found.values.index, headers))
    output.say()
    lift = found.lifts.loc["dr"]
    if found.doubts:
        output.say("Do not rely on these estimates without reading the warnings.")
    elif lift.low > 0 or lift.high < 0:
        more = "more" if lift.low > 0 else "less"
        output.say(f"By the doubly robust estimate, the policy {verb} {more} than the log did.")
    else:
        output.say(
            f"By the doubly robust estimate, the log does not show which of the two {verb} more."
        )
