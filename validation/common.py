"""What the validation scripts share: their options, and writing figures and tables into docs/.

A script replaces the text between `<!-- name -->` and `<!-- /name -->` in a docs page, so every
table there is a script's own output.
"""

import argparse
import json
import multiprocessing
import os
import platform
import re
import resource
import sys
import textwrap
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import ppl_its as its

DOCS = Path(__file__).parents[1] / "docs"
COLOURS = {
    "uninformed": "#999999",
    "partial": "#000000",
    "nuts": "#0072B2",
    "bootstrap": "#D55E00",
    "as printed": "#E69F00",
    "exact": "#009E73",
    "grid": "#56B4E9",
    "laplace": "#CC79A7",
    "variational": "#7B3294",
    "elliptical": "#8C6D31",
}


def parser(description: str | None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--keep", type=Path, help="a folder for finished runs, to resume from")
    return options


def machine() -> str:
    """The hardware and libraries, for the line under a table."""
    cpuinfo = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return (
        f"{os.cpu_count()} cores ({found[1] if found else platform.machine()}), with `ppl_its` "
        f"{its.__version__}, Python {platform.python_version()}, JAX {version('jax')}, "
        f"NumPyro {version('numpyro')}"
    )


def markdown(table: pd.DataFrame) -> str:
    rows = [table.columns, ["---"] * table.shape[1], *table.to_numpy()]
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in rows)


def publish(page: str, name: str, content: Any) -> None:
    """Print a table or a text, and put it in its place on a docs page."""
    text = markdown(pd.DataFrame(content)) if isinstance(content, list | pd.DataFrame) else content
    print(f"\n{text}\n", flush=True)
    path = DOCS / page
    before, found, rest = path.read_text(encoding="utf-8").partition(f"<!-- {name} -->")
    _, closed, after = rest.partition(f"<!-- /{name} -->")
    if not closed:
        raise LookupError(f"{path} has no place marked {name!r}")
    path.write_text(f"{before}{found}\n{text}\n{closed}{after}", encoding="utf-8")


def figure(rows: int, columns: int, width: float = 4.2, height: float = 3.2) -> tuple[Figure, Any]:
    result = Figure(figsize=(width * columns, height * rows), layout="constrained")
    axes = result.subplots(rows, columns, squeeze=False)
    for ax in axes.flat:
        ax.spines[["top", "right"]].set_visible(False)
    return result, axes


def save(picture: Figure, name: str) -> str:
    """Write a picture into the docs, and return the Markdown for a page of docs/results."""
    (DOCS / "images").mkdir(exist_ok=True)
    picture.savefig(DOCS / "images" / f"{name}.png", dpi=100)
    return f"![{name}](../images/{name}.png)"


def mean_and_error(values: Any) -> tuple[Any, Any]:
    """Over the last axis, which is the runs'. A run without a result makes both NaN."""
    values = np.asarray(values, dtype=float)
    return values.mean(-1), values.std(-1, ddof=1) / np.sqrt(values.shape[-1])


def ratio_and_error(values: Any, baseline: Any) -> tuple[Any, Any]:
    """The ratio of two means over paired runs, with its standard error by the delta method."""
    values, baseline = np.asarray(values), np.asarray(baseline)
    ratio = values.mean(-1) / baseline.mean(-1)
    return ratio, mean_and_error(values - ratio[..., None] * baseline)[1] / baseline.mean(-1)


def plus_minus(value: Any, error: Any, digits: int = 1) -> str:
    return f"{value:.{digits}f} ± {error:.{digits}f}"


def checks_of(post: its.Posterior) -> str:
    """A cell of a table: the largest R-hat and the least ESS, and whether the fit failed."""
    found = post.diagnostics
    return f"{found.max_rhat:.3f}, {found.min_ess:.0f}" + (" (fails)" if found.doubts else "")


def if_converged(post: its.Posterior, cell: str) -> str:
    return "not converged" if post.diagnostics.doubts else cell


# The settings that `converged` tries in turn. They follow the advice of the sampler's warnings.
ATTEMPTS: list[dict[str, Any]] = [
    {"num_chains": 2},
    {"sampler": its.NUTS(num_warmup=500, target_accept=0.99)},
    {
        "sampler": its.NUTS(num_warmup=1000, target_accept=0.999, max_tree_depth=13),
        "num_draws": 16_000,
    },
]
FITS: Counter[str] = Counter()


def converged(bandit: its.Bandit, *data: Any, seed: int = 0) -> its.Posterior:
    """A fit for a study of many logs. `measured` reports any that fails its checks even so."""
    for number, settings in enumerate(ATTEMPTS):
        with warnings.catch_warnings(action="ignore", category=its.InferenceWarning):
            post = its.fit(bandit, *data, seed=seed, progress=False, **settings)
        if not post.diagnostics.doubts:
            FITS["later" if number else "at once"] += 1
            return post
        print(f"attempt {number}:", *post.diagnostics.doubts, file=sys.stderr, flush=True)
    FITS["never"] += 1
    return post


def _fits_said() -> str:
    if not FITS:
        return ""
    said = f" Of {FITS.total():,} fits, {FITS['at once']:,} passed the sampler's checks at once"
    if FITS["later"]:
        said += f", and {FITS['later']} with more chains and shorter steps"
    return said + (f". **{FITS['never']} failed.**" if FITS["never"] else ".")


def kept(folder: Path | None, name: str, measure: Callable[[], Any]) -> Any:
    """A result, from the `--keep` folder if it has been measured before. Its fits still count."""
    path = folder and folder / f"{name}.json"
    if path and path.exists():
        stored = json.loads(path.read_text(encoding="utf-8"))
        FITS.update(stored["fits"])
        return stored["result"]
    before = FITS.copy()
    result = measure()
    print(name, textwrap.shorten(str(result), 300), file=sys.stderr, flush=True)
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        text = json.dumps({"result": result, "fits": FITS - before}, default=np.generic.item)
        path.write_text(text, encoding="utf-8")
    return result


def kept_table(folder: Path | None, name: str, measure: Callable[[], pd.DataFrame]) -> pd.DataFrame:
    """`kept` for a table whose columns are named by text. Its index is lost."""
    return pd.DataFrame(kept(folder, name, lambda: measure().to_dict("list")))


def final_regret(world: its.Scenario | its.Replay, **options: Any) -> Any:
    """The regret at the horizon from a sweep, with the runs on the last axis."""
    result = its.sweep(world, record_steps=[world.horizon], **options)
    return result["regret"].isel(step=0, drop=True).transpose(..., "run")


@contextmanager
def measured(page: str, name: str = "run") -> Iterator[None]:
    """Publish what a study was measured on, and count any warnings that it raised."""
    FITS.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", its.InferenceWarning)
        yield
    doubts = [str(w.message) for w in caught if w.category is its.InferenceWarning]
    for doubt, count in Counter(re.sub(r"\d[\d.]*", "#", x) for x in doubts).items():
        print(f"{count} × warning: {doubt}")
    raised = f" Warnings raised: {len(doubts)}." if doubts else ""
    publish(page, name, f"Measured on {machine()}.{_fits_said()}{raised}")


COMPILATIONS: list[str] = []


def count_compilations() -> None:
    import jax

    def listen(event: str, *_: Any, **__: Any) -> None:
        if event.endswith("backend_compile_duration"):
            COMPILATIONS.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)


def peak_megabytes() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (1e6 if sys.platform == "darwin" else 1e3)


def alone(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` in a new process, so that its peak memory is its own."""
    # A spawned process inherits its parent's peak; one forked from a small server does not.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(function, *arguments).result()
