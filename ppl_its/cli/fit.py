"""`ppl-its fit`."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ppl_its.cli import output
from ppl_its.cli.folder import output_folder, write_netcdf
from ppl_its.cli.naming import with_flags
from ppl_its.cli.options import Chains, EnoughDraws, Json, LogFlags, Seed, flag
from ppl_its.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

    from ppl_its.evaluation.fits import Fit
    from ppl_its.report.findings import Findings
    from ppl_its.samplers.contract import Sampler

FILES = ("posterior.nc", "arms.csv", "experts.csv", "coefficients.csv", "report.html")
_MAX_ROWS = 100
_BRIEF = ["bias", "lapse", "learning"]  # A terminal has no room for their intervals.


def command(
    sampler: str = flag(
        "S", "nuts, bootstrap, grid, exact, laplace, variational or elliptical.", "nuts"
    ),
    out: Path | None = flag("DIR", "Write the posterior, tables and a report here."),
    json: Json = False,
    seed: Seed = 0,
    draws: EnoughDraws = None,
    chains: Chains = 4,
    target_accept: float | None = flag("P", "For NUTS: higher gives fewer divergences."),
    max_tree_depth: int | None = flag("N", "For NUTS: paths take at most 2^N steps."),
    *,
    flags: LogFlags,
) -> None:
    """Find the best arm in a log, and how good each expert is.

    Whatever the flags leave out is inferred, and the output says what was assumed.
    """
    names = (*FILES, "habits.csv") if flags.reader.task_column else FILES
    with output_folder(out, names, keep=flags.files) as folder:
        log, bandit, demos, notes = flags.load()

        from ppl_its.posterior.fitting import fit_quietly, warned
        from ppl_its.posterior.medians import fix_at_medians, needs_fixed
        from ppl_its.report.findings import Findings

        chosen = _sampler(sampler, target_accept=target_accept, max_tree_depth=max_tree_depth)
        if needs_fixed(chosen, bandit, demos):
            with output.progress_bar(f"Finding the NUTS medians for {sampler}") as progress:
                bandit, demos, fixed = fix_at_medians(bandit, demos, seed=seed, progress=progress)
            notes.append(f"The sampler '{sampler}' infers only the arms' values and the beliefs.")
            notes += map(with_flags, fixed)
        fit = partial(fit_quietly, sampler=chosen, num_draws=draws, num_chains=chains, seed=seed)
        with output.progress_bar("Sampling") as progress:
            findings = Findings.of(log, fit(bandit, demos, progress=progress))
        if folder is not None:
            findings = _write(folder, flags.title, findings, notes, fit)
        warned(findings.posterior)  # Only now, so that a warning has the report's figures.
    if json:
        output.notes(notes, as_json=True)
        output.print_json(_as_json(findings, notes))
    else:
        _show(flags.title, findings, notes)
    if out is not None:
        output.tell(f"Wrote {out / 'report.html'}, with the posterior and the tables beside it.")


def _sampler(name: str, **options: float | None) -> "Sampler":
    from ppl_its.samplers.registry import built_in, resolve

    given = {key: value for key, value in options.items() if value is not None}
    if given and name != "nuts":
        raise InputError(f"--{next(iter(given)).replace('_', '-')} is only for --sampler nuts")
    return resolve(built_in(name)(**given) if given else name)


def _write(
    folder: Path, title: str, findings: "Findings", notes: list[str], fit: "Fit"
) -> "Findings":
    from ppl_its.io import write_csv
    from ppl_its.report.writing import write_page

    with output.progress_bar("Sampling without the choices") as progress:
        fit = partial(fit, progress=progress)
        findings, doubts = write_page(
            folder / "report.html", title, findings, notes, fit, with_flags, has_files=True
        )
    post = findings.posterior
    for doubt in doubts:
        output.tell(f"warning: in the report's fit without the choices: {doubt}")
    write_csv(findings.ranked, folder / "arms.csv")
    write_csv(findings.experts, folder / "experts.csv")
    write_csv(post.coefficients(), folder / "coefficients.csv")
    if findings.habits is not None:
        write_csv(findings.habits, folder / "habits.csv")
    tree = post.to_tree()
    write_netcdf(tree, folder / "posterior.nc")
    if "notes" in tree.attrs:
        output.tell(f"note: in posterior.nc, {tree.attrs['notes']}")
    return findings


def _show(title: str, findings: "Findings", notes: list[str]) -> None:
    output.say(f"Fit of {title}: {findings.about_fit()}")
    output.notes(notes)
    for heading, table, sentences in _sections(findings):
        if len(table):
            output.say()
            output.print_table(table.head(_MAX_ROWS), heading)
        if len(table) > _MAX_ROWS:
            output.say(f"... and {len(table) - _MAX_ROWS:,} more; --json and --out have them all.")
        if sentences:
            output.say()
        for sentence in sentences:
            output.say(sentence)
    output.say()
    output.say(with_flags(findings.worded(findings.posterior.diagnostics.verdict)))


def _sections(findings: "Findings") -> "list[tuple[str, pd.DataFrame, list[str]]]":
    """Each has a heading, a table and sentences."""
    from ppl_its.report.words import in_words, segments_in_words, tasks_in_words

    sections = [("Inferred", in_words(findings.parameters), list[str]())]
    if findings.tasks is None:
        if findings.coefficients is not None:
            sections.append(("Coefficients", in_words(findings.coefficients), []))
        arms = in_words(findings.ranked, alike=True)
        about = [findings.about_arms(), *findings.about_preferences(), *findings.about_lift()]
        sections.append((f"Arms: {findings.quantity}", arms, about))
    else:  # A row for each arm of each task would fill the terminal.
        tasks = tasks_in_words(findings.tasks)
        about = [findings.about_arms(), *findings.about_lift()]
        sections.append(("Tasks, with the least sure first", tasks, about))
    if findings.segments is not None and len(findings.segments.by_context):
        table = segments_in_words(findings.segments.by_context, findings.unit)
        table = table.drop(columns=["its value", "how often", "value as chosen"], errors="ignore")
        sections.append(("Segments: the best arm on average", table, []))
    experts = findings.experts_in_words()
    for name in experts.columns.intersection(_BRIEF):
        experts[name] = [text.partition(" ")[0] for text in experts[name]]
    heading = "Experts: medians, with 90% intervals"
    return [*sections, (heading, experts, findings.about_experts())]


def _as_json(findings: "Findings", notes: list[str]) -> dict[str, object]:
    found: dict[str, object] = {
        "arms": output.records(findings.arms),
        "experts": output.records(findings.experts),
        "coefficients": [],
        "parameters": output.records(findings.parameters),
        "segments": [],
        "lift": None,
    }
    if findings.coefficients is not None:
        found["coefficients"] = output.records(findings.coefficients)
    if findings.habits is not None:
        found["habits"] = output.records(findings.habits)
    segments = findings.segments
    if segments is not None and len(segments.by_context):
        found["segments"] = output.records(segments.by_context.rename_axis(["column", "level"]))
    if segments is not None and findings.rewarded:
        found["lift"] = segments.overall[["logged", "mean", "sd", "low", "high"]].to_dict()
    checks = findings.posterior.diagnostics
    words = {
        "ok": checks.ok,
        "problems": list(map(with_flags, checks.problems)),
        "misfits": list(map(with_flags, checks.misfits)),
        "verdict": with_flags(findings.worded(checks.verdict)),
    }
    return found | {
        "diagnostics": asdict(checks) | words,
        "sampler": findings.posterior.sampler,
        "reward": findings.family.name,
        "costs": findings.family.sign < 0,
        "notes": notes,
    }
