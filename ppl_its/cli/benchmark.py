"""`ppl-its benchmark`."""

import pkgutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit

from ppl_its.cli import output
from ppl_its.cli.folder import check_folder, output_folder
from ppl_its.cli.options import Json, Seed, flag, split_names
from ppl_its.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

    from ppl_its.samplers.contract import Sampler

_FILES = ("benchmark.csv", "error-against-cost.png", "regret-against-error.png")
_SHOWN = ("energy_distance", "gradients", "densities", "seconds", "regret")
_LEGEND = (
    "energy_distance: from the reference draws. A correct sampler stays under its floor 95% of the "
    "time. gradients and densities are for each draw, and seconds for a fit. ± is a standard error."
)


def command(
    samplers: Annotated[
        list[str] | None,
        Argument(
            metavar="SAMPLER...",
            help="A built-in name, partial, epsilon_greedy, or module:attribute for your own.",
        ),
    ] = None,
    problems: list[str] | None = flag("A,B", "By default, all."),
    listing: bool = flag(None, "Only list the problems.", False, names="--list"),
    quick: bool = flag(None, "Fewer draws, repeats and runs.", False, names="--quick"),
    out: Path | None = flag("DIR", "Write a CSV and plots; a rerun computes only what is missing."),
    json: Json = False,
    seed: Seed = 0,
) -> None:
    """Measure samplers' error, cost and regret on the frozen problems."""
    if listing:
        return _list(json)
    if not samplers:
        raise InputError("name at least one sampler, as in: ppl-its benchmark nuts bootstrap")
    from ppl_its.laboratory.benchmarking import benchmark

    named = {name: _imported(name) if ":" in name else name for name in split_names(samplers)}
    chosen = None if problems is None else split_names(problems)
    check_folder(out, _FILES)
    try:
        with output.progress_bar("Benchmarking") as bar:
            table = benchmark(named, chosen, quick=quick, out=out, seed=seed, progress=bar)
    except KeyboardInterrupt:
        kept = f"The finished rows are kept in {out}: run the same command to go on."
        output.tell(f"Stopped. {kept if out else 'With --out, finished rows would be kept.'}")
        raise Exit(130) from None
    with output_folder(out, _FILES) as folder:
        if folder is not None:
            _write(folder, table)
    if json:
        output.print_json({"rows": output.records(table)})
    else:
        _show(table)
    if out is not None:
        output.tell(f"Wrote {', '.join(_FILES)} to {out}.")


def _imported(name: str) -> "Sampler":
    """The module may be a file in the working directory, as under `python -m`."""
    here = str(Path.cwd())
    sys.path.insert(0, here)
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"the sampler {name!r} cannot be imported: {error}") from None
    finally:
        sys.path.remove(here)


def _list(as_json: bool) -> None:
    from ppl_its.laboratory.problems.catalogue import problems

    described = {name: problem.description for name, problem in problems().items()}
    if as_json:
        return output.print_json({"problems": described})
    for name, description in described.items():
        output.say(f"{name}: {description}", bullet=True)


def _write(folder: Path, table: "pd.DataFrame") -> None:
    from ppl_its.io import write_csv
    from ppl_its.report.benchmark_plots import plot_error_against_cost, plot_regret_against_error

    write_csv(table, folder / "benchmark.csv")
    plot_error_against_cost(table).savefig(folder / "error-against-cost.png", dpi=150)
    plot_regret_against_error(table).savefig(folder / "regret-against-error.png", dpi=150)


def _show(table: "pd.DataFrame") -> None:
    cells = table[[]].copy()
    for name in _SHOWN:
        errors = table[f"{name}_se"].map(" ± {:.2g}".format).where(table[f"{name}_se"].notna(), "")
        cells[name] = (table[name].map("{:.3g}".format) + errors).where(table[name].notna())
    cells.insert(1, "floor", table["energy_distance_floor"].round(3))
    output.print_table(cells)
    output.say()
    for (sampler, problem), row in table.iterrows():
        said = f"{row['verdict'].rstrip('.')}. {row['notes']}".strip()
        output.say(f"{sampler} on {problem}: {said}", bullet=True)
    output.say()
    output.say(_LEGEND)
