"""Final regret with its standard error, and paired comparisons between methods."""

import json
import warnings
from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float

from ppl_its.errors import InferenceWarning, InputError

Results = xr.Dataset | Sequence[xr.Dataset] | Mapping[str, xr.Dataset]


def regret_table(result: Results, *, baseline: str | None = None) -> pd.DataFrame:
    """The regret at the last recorded step, with a row for each method and setting.

    Args:
        result: from `sweep` or `simulate`; or a list of them, or a dict of them by label.
        baseline: the method to compare each with, run by run, in the same setting.

    Returns:
        `mean`, its standard error `se`, the 95th percentile `p95`, `runs` and `failed_runs`. With a
        baseline also `difference`, `ratio` (of the means), `difference_se` and `ratio_se`. A row
        with a failed run is NaN, since the runs that are left are a biased sample.
    """
    final = regret_of(result, paired=baseline is not None).isel(step=-1, drop=True)
    runs = final.to_numpy()
    mean, se = mean_and_se(runs)
    columns = {"mean": mean, "se": se, "p95": np.quantile(runs, 0.95, axis=-1)}
    if baseline is not None:
        methods = final["method"].to_numpy().tolist()
        if baseline not in methods:
            known = ", ".join(map(repr, methods))
            raise InputError(f"baseline {baseline!r} is not among the methods: {known}")
        base = runs[methods.index(baseline)]
        columns["difference"], columns["difference_se"] = mean_and_se(runs - base)
        scale = np.where(base.mean(-1) > 0, base.mean(-1), np.nan)
        columns["ratio"] = ratio = mean / scale
        # The delta method for a ratio of paired means.
        columns["ratio_se"] = mean_and_se(runs - ratio[..., None] * base)[1] / scale
    columns |= {"runs": np.full(mean.shape, runs.shape[-1]), "failed_runs": np.isnan(runs).sum(-1)}
    dims = final.dims[:-1]
    table = xr.Dataset({name: (dims, x) for name, x in columns.items()})
    return table.assign_coords({dim: final[dim] for dim in dims}).to_dataframe(dims)


def mean_and_se(
    runs: Float[np.ndarray, "*lead R"],
) -> tuple[Float[np.ndarray, " *lead"], Float[np.ndarray, " *lead"]]:
    """Over the last axis. One run has no standard error."""
    mean = runs.mean(-1)
    count = runs.shape[-1]
    if count == 1:
        return mean, np.nan * mean
    return mean, runs.std(-1, ddof=1) / np.sqrt(count)


def regret_of(result: Results, *, paired: bool = False) -> xr.DataArray:
    """The regrets as (method, swept names..., step, run). Warns of failed runs."""
    labelled: list[tuple[str | None, xr.Dataset]]
    if isinstance(result, Mapping) and not isinstance(result, xr.Dataset):
        labelled = list(result.items())
    elif isinstance(result, Sequence):
        labelled = [(None, each) for each in result]
    else:
        labelled = [(None, result)]
    if not labelled:
        raise InputError("there is no result; give one from simulate or sweep")
    parts = [_with_method(each, label) for label, each in labelled]
    if len(parts) > 1 and paired and len({_worlds(each) for _, each in labelled}) > 1:
        raise InputError(
            "the results differ in their seed or scenario, so their runs do not pair; "
            "play them alike, or leave baseline out"
        )
    regret = parts[0]
    if len(parts) > 1:
        if any(_axes(part) != _axes(regret) for part in parts):
            raise InputError("the results must have the same runs, steps and swept values")
        regret = xr.concat(parts, "method", join="exact")
    methods = regret.indexes["method"]
    if methods.has_duplicates:
        raise InputError(
            f"two results are called {methods[methods.duplicated()][0]!r}; "
            "give a dict from distinct labels to results"
        )
    regret = regret.transpose("method", ..., "step", "run")
    failed = regret.isel(step=-1).isnull()
    if count := int(failed.sum()):
        names = ", ".join(str(name) for name in methods if failed.sel({"method": name}).any())
        warnings.warn(
            f"{count:,} runs of {names} failed. Where one did, no mean regret is given, since a "
            "mean of the others would be biased.",
            InferenceWarning,
            stacklevel=3,
        )
    return regret


def _with_method(result: object, label: str | None) -> xr.DataArray:
    if not (isinstance(result, xr.Dataset) and "regret" in result and result.sizes.get("run")):
        raise InputError(
            "a result is a Dataset from simulate or sweep, with regret by run; "
            f"this {type(result).__name__} is not one"
        )
    regret = result["regret"]
    if not regret.size:
        raise InputError("the result is empty; select at least one method, setting and step")
    if "step" not in regret.dims:
        regret = regret.expand_dims("step")
    if "method" not in regret.dims:
        name = regret["method"].item() if "method" in regret.coords else result.attrs.get("method")
        regret = regret.drop_vars("method", errors="ignore").expand_dims(method=[name or "method"])
    if label is not None:
        names = regret["method"].to_numpy()
        labels = [f"{label}: {name}" for name in names] if len(names) > 1 else [str(label)]
        regret = regret.assign_coords(method=labels)
    return regret.reset_coords(drop=True)


def _axes(regret: xr.DataArray) -> dict[Hashable, object]:
    return {dim: regret[dim].to_numpy().tolist() for dim in regret.dims if dim != "method"}


def _worlds(result: xr.Dataset) -> str:
    """Equal for results whose runs met the same worlds."""
    scenario = json.loads(result.attrs.get("settings", "{}")).get("scenario", {})
    for name in scenario.keys() & result.coords.keys():
        scenario[name] = result[name].to_numpy().tolist()
    plain = {k: float(v) if isinstance(v, int) else v for k, v in scenario.items()}
    return json.dumps([str(result.attrs.get("seed")), plain], sort_keys=True)
