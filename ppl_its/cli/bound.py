"""`ppl-its bound`."""

from dataclasses import asdict
from typing import TYPE_CHECKING

from ppl_its.cli import output
from ppl_its.cli.naming import as_flags
from ppl_its.cli.options import Json, flag
from ppl_its.errors import InputError

if TYPE_CHECKING:
    from ppl_its.evaluation.bound import Bound

_ROWS = {
    "f1": "f1: the chance that the log lacks the best arm",
    "f2": "f2: the expected number of arms in the log",
    "main": "main term",
    "remainder": "remainder",
    "regret": "Bayesian regret (Theorem 4.7)",
}


def command(
    num_arms: int = flag("K", "Independent Gaussian arms.", 5, names="--num-arms --arms"),
    horizon: int = flag("T", "Decisions.", 1000),
    num_demos: int = flag("N", "The length of the expert's log.", 10, names="--num-demos --demos"),
    beta: float = flag("B", "Deliberateness, from 0 to inf.", 5.0),
    lam: float = flag("L", "Knowledgeability, from 0 to inf.", 10.0),
    size: float | None = flag("S", "For Theorem 4.4: a set of arms' expected size."),
    epsilon: float | None = flag("E", "For Theorem 4.4: the chance that it lacks the best arm."),
    as_json: Json = False,
) -> None:
    """Evaluate the paper's regret bounds, and say whether they apply."""
    from ppl_its.evaluation.bound import informative_set_bound, regret_bound

    if (size is None) != (epsilon is None):
        raise InputError("Theorem 4.4 needs both --size and --epsilon")
    settings = {
        "num_arms": num_arms,
        "horizon": horizon,
        "num_demos": num_demos,
        "beta": beta,
        "lam": lam,
    }
    given_set = None
    with as_flags(*settings, "size", "epsilon"):
        bound = regret_bound(num_arms, horizon, num_demos, beta, lam)
        if size is not None and epsilon is not None:
            regret = informative_set_bound(num_arms, horizon, size, epsilon)
            given_set = {"size": size, "epsilon": epsilon, "regret": regret}
            given_set["vacuous"] = regret >= bound.trivial
    if as_json:
        about = {"settings": settings, "applies": bound.applies}
        output.print_json(about | asdict(bound) | {"informative_set": given_set})
        return
    output.say(f"K = {num_arms:,}, T = {horizon:,}, N = {num_demos:,}, β = {beta:g}, λ = {lam:g}")
    _show(bound)
    if given_set:
        verdict = ", which is vacuous" if given_set["vacuous"] else ""
        output.say(
            f"Theorem 4.4, for a set of {size:g} arms that lacks the best with chance "
            f"{epsilon:g}: {given_set['regret']:.4g}{verdict}."
        )


def _show(bound: "Bound") -> None:
    import pandas as pd

    if bound.applies:
        output.say("The conditions of Lemma 4.6 hold, so Theorem 4.7 applies.")
    else:
        output.say("Theorem 4.7 does not apply here, so the table guarantees nothing:")
    output.notes(bound.failed)
    readings = {"as printed": asdict(bound.printed), "with α₂²": asdict(bound.squared)}
    table = pd.DataFrame(readings).loc[list(_ROWS)].astype(float).rename(index=_ROWS)
    output.say()
    output.print_table(table.rename_axis("upper bound on"))
    output.say()
    output.say("The proof of Lemma 4.6 supports only the reading with α₂².")
    for sentence in bound.notes:
        output.say(sentence)
    output.say(f"Remark 4.5, without an expert, √(T K log K): {bound.prior_free:.4g}.")
