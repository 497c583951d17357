"""`ppl-its sweep`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit

from ppl_its.cli import output, results
from ppl_its.cli.folder import check_folder, output_folder
from ppl_its.cli.options import Json, flag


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
    check_folder(out, results.FILES, keep=[study])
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
    with output_folder(out, results.FILES, keep=[study]) as folder:
        table, baseline = results.summarise(result, baseline, folder)
    results.show(result, table, baseline, as_json=as_json)
    if out is not None:
        found, total = counts[0]
        output.tell(f"Played {total - found:,} runs and reused {found:,}.")
        output.tell(f"Wrote {', '.join(results.FILES)} to {out}.")
