"""What `simulate` and `sweep` print and write."""

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING

from ppl_its.cli import output
from ppl_its.cli.folder import write_netcdf
from ppl_its.runtime.text import counted

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

FILES = ("result.nc", "regret.csv", "regret.png")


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
