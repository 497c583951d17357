"""`ppl-its compare`."""

from pathlib import Path
from typing import TYPE_CHECKING

from ppl_its.cli import output
from ppl_its.cli.folder import output_folder, write_netcdf
from ppl_its.cli.naming import with_flags
from ppl_its.cli.options import Chains, Draws, Json, LogFlags, Seed, flag, split_names
from ppl_its.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

_FILES = ("comparison.csv", "marginals.png", "contours.png")
_LEGEND = (
    "mean_error: the largest error of a mean, in posterior sds.",
    "sd_error: the largest relative error of an sd.",
    "energy_distance: between the joint distributions, whitened by the reference.",
    "prob_best_tv: the total variation between the arms' chances of being best.",
    "under_exploration: the share of their pulls that rarely-best arms lose (negative: gain).",
    "site_error: the largest gap between distribution functions of a belief, beta or other site.",
    "In brackets, the noise floor: a correct sampler stays under it 95% of the time.",
    "coordinates: the model's own, or whitened by our frame, which makes the problem easier.",
    "gradients, densities: those evaluated for each draw, with the warm-up.",
)


def command(
    samplers: list[str] | None = flag("A,B", "By default, all that can serve the log."),
    reference: str = flag("S", "The sampler taken as the truth.", "nuts"),
    out: Path | None = flag("DIR", "Write the table, plots and posteriors here."),
    json: Json = False,
    seed: Seed = 0,
    draws: Draws = 1000,
    chains: Chains = 4,
    *,
    flags: LogFlags,
) -> None:
    """Measure how far each sampler lies from a reference on a log.

    If a sampler cannot infer what the flags leave out, that is fixed at its NUTS median for all.
    """
    from ppl_its.laboratory.comparison import REFERENCE, compare
    from ppl_its.samplers.registry import CLASSES

    names = None if samplers is None else split_names(samplers)
    if names and len(set(names)) < len(names):
        raise InputError("--samplers names a sampler twice; give each once")
    saved = [f"{name}.nc" for name in (REFERENCE, *CLASSES)]
    with output_folder(out, (*_FILES, *saved), keep=flags.files) as folder:
        _, bandit, demos, notes = flags.load()
        with output.progress_bar("Comparing the samplers") as progress:
            table = compare(
                bandit,
                demos,
                samplers=names,
                reference=reference,
                seed=seed,
                num_draws=draws,
                num_chains=chains,
                progress=progress,
            )
        table["verdict"] = table["verdict"].map(with_flags)
        notes += map(with_flags, table.attrs["notes"])
        if folder is not None:
            _write(folder, table)
    if json:
        output.notes(notes, as_json=True)
        checks = table.attrs["posteriors"][REFERENCE].diagnostics
        about = {
            "max_rhat": checks.max_rhat,
            "min_ess": checks.min_ess,
            "divergences": checks.divergences,
            "sampler": reference,
            "converged": table["reference_converged"].iloc[0],
        }
        output.print_json({"samplers": output.records(table), "reference": about, "notes": notes})
    else:
        output.say(
            f"Samplers against {reference} on {flags.title}: {chains} chains of {draws} draws"
        )
        _show(table, notes)
    if out is not None:
        output.tell(f"Wrote {out / 'comparison.csv'}, with the plots and the posteriors beside it.")


def _write(folder: Path, table: "pd.DataFrame") -> None:
    from ppl_its.io import write_csv
    from ppl_its.report.comparison_plots import plot_contours, plot_marginals

    write_csv(table, folder / "comparison.csv")
    plot_marginals(table).savefig(folder / "marginals.png", dpi=150)
    for name, post in table.attrs["posteriors"].items():
        # Pointwise groups for eight posteriors would be large, and say nothing about the samplers.
        write_netcdf(post.to_tree(pointwise=False), folder / f"{name}.nc")
    if post.theta[0, 0].size == 2:
        plot_contours(table).savefig(folder / "contours.png", dpi=150)


def _show(table: "pd.DataFrame", notes: list[str]) -> None:
    from ppl_its.laboratory.distances import MEASURES

    output.notes(notes)
    served = table.dropna(subset="mean_error")
    cells = served[[]].copy()
    for name in MEASURES:
        pairs = zip(served[name], served[f"{name}_floor"], strict=True)
        text = [f"{value:.3f} ({floor:.3f})" for value, floor in pairs]
        cells[name] = served[name].where(served[name].isna(), text)
    costs = served[["gradients", "densities"]].map("{:,.1f}".format)
    costs["ess_per_second"] = served["ess_per_second"].map("{:,.0f}".format)
    for part in (cells, served[["coordinates"]].join(costs)):
        output.say()
        output.print_table(part)
    output.say()
    for name, verdict in table["verdict"].items():
        output.say(f"{name}: {verdict}", bullet=True)
    output.say()
    for line in _LEGEND:
        output.say(line)
