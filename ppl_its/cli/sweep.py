"""`ppl-its sweep`, and the results that `simulate` prints and writes too."""

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit

from ppl_its.cli import output
from ppl_its.cli.folder import check_folder, output_folder, write_netcdf
from ppl_its.cli.options import Json, flag
from ppl_its.runtime.text import counted

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

FILES = ("result.nc", "regret.csv", "regret.png")


def command(
    study: Annotated[
        Path,
        Argument(
            metavar="STUDY.toml",
            help="With methods, num_runs, seed, record_steps, [scenario], [assume] and [over].",
        ),
    ],
    out: Path | None = flag("DIR", "Keep the results here; a rerun plays only what is missing."),
    scheduler: str | None = flag("ADDRESS", "Play on the workers of this Dask scheduler."),
    as_json: Json = False,
) -> None:
    """Simulate a grid of scenarios and methods."""
    from ppl_its.simulation.study_file import read_study
    from ppl_its.simulation.sweeps import sweep

    arguments, baseline = read_study(study)
    check_folder(out, FILES, keep=[study])
    counts: list[tuple[int, int]] = []
    try:
        with output.progress_bar("Sweeping") as bar:

            def progress(done: int, total: int) -> None:
                counts.append((done, total))
                bar(done, total)

            result = sweep(**arguments, out=out, executor=scheduler, progress=progress)
    except KeyboardInterrupt:
        kept = f"The finished runs are kept in {out}: run the same command to go on."
        output.tell(f"Stopped. {kept if out else 'With --out, finished runs would be kept.'}")
        raise Exit(130) from None
    with output_folder(out, FILES, keep=[study]) as folder:
        table, baseline = summarise(result, baseline, folder)
    show(result, table, baseline, as_json=as_json)
    if out is not None:
        found, total = counts[0]
        output.tell(f"Played {total - found:,} runs and reused {found:,}.")
        output.tell(f"Wrote {', '.join(FILES)} to {out}.")


def summarise(
    result: "xr.Dataset", baseline: str | None, folder: Path | None
) -> "tuple[pd.DataFrame, str | None]":
    """The table of final regrets and its baseline, once any files are written to `folder`."""
    from ppl_its.simulation.regret import regret_table

    methods = result["method"].to_numpy().tolist()
    if baseline is None and len(methods) > 1:
        baseline = "partial" if "partial" in methods else methods[0]
    table = regret_table(result, baseline=baseline)
    if folder is not None:
        _write(result, table, folder)
    return table, baseline


def show(
    result: "xr.Dataset", table: "pd.DataFrame", baseline: str | None, *, as_json: bool
) -> None:
    step = result["step"][-1].item()
    if as_json:
        stored = {name: json.loads(result.attrs[name]) for name in ("settings", "versions")}
        about = {"step": step, "baseline": baseline, "seed": int(result.attrs["seed"])}
        output.print_json({"regret": output.records(table)} | about | stored)
        return
    shown = table.drop(columns="runs")
    if not table["failed_runs"].any():
        shown = shown.drop(columns="failed_runs")
    output.print_table(
        shown, f"Regret at step {step:,}, over {counted(result.sizes['run'], 'run')}"
    )
    output.say()
    output.say("se is the mean's standard error, and p95 the 95th percentile of the runs.")
    if baseline is not None:
        output.say(f"The difference and the ratio are to {baseline}, which met the same worlds.")


def _write(result: "xr.Dataset", table: "pd.DataFrame", folder: Path) -> None:
    from ppl_its.io import write_csv
    from ppl_its.report.regret_plot import MAX_PANELS, plot_regret

    write_netcdf(result, folder / "result.nc")
    write_csv(table, folder / "regret.csv")
    swept = {str(dim): result.sizes[dim] for dim in result["regret"].dims[1:-2]}
    x = max(swept, key=swept.__getitem__, default=None)
    others = [name for name in swept if name != x]
    while math.prod(swept[name] for name in others) > MAX_PANELS:
        name = others.pop()
        result = result.isel({name: [0]})
        output.tell(f"regret.png shows only {name} = {result[name].item()}, for lack of room.")
    plot_regret(result, x=x).savefig(folder / "regret.png", dpi=150)
