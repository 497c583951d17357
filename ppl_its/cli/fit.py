"""`ppl-its fit`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ppl_its.cli import output
from ppl_its.cli.folder import output_folder, write_netcdf
from ppl_its.cli.naming import with_flags
from ppl_its.cli.options import Chains, Draws, Json, LogFlags, Seed, flag
from ppl_its.errors import InputError

if TYPE_CHECKING:
    from ppl_its.report.findings import Findings

FILES = ("posterior.nc", "arms.csv", "experts.csv", "coefficients.csv", "report.html")
_OF_TASKS = ("habits.csv",)
_MAX_ROWS = 100


def command(
    sampler: str = flag(
        "S", "nuts, bootstrap, grid, exact, laplace, variational or elliptical.", "nuts"
    ),
    out: Path | None = flag("DIR", "Write the posterior, tables and a report here."),
    json: Json = False,
    seed: Seed = 0,
    draws: Draws = 1000,
    chains: Chains = 4,
    target_accept: float | None = flag("P", "For NUTS: higher gives fewer divergences."),
    max_tree_depth: int | None = flag("N", "For NUTS: paths take at most 2^N steps."),
    *,
    flags: LogFlags,
) -> None:
    """Find the best arm in a log, and how good each expert is.

    Whatever the flags leave out is inferred, and the output says what was assumed.
    """
    with output_folder(
        out, FILES + _OF_TASKS * bool(flags.reader.task_column), keep=flags.files
    ) as folder:
        log, bandit, demos, notes = flags.load()

        from ppl_its.posterior.fitting import fit_quietly, warned
        from ppl_its.posterior.medians import fix_at_medians, needs_fixed
        from ppl_its.report.writing import findings_of

        chosen = _sampler(sampler, target_accept=target_accept, max_tree_depth=max_tree_depth)
        if len(log.tasks) < 2 and needs_fixed(chosen, bandit, demos):
            with output.progress_bar(f"Finding the NUTS medians for {sampler}") as progress:
                bandit, demos, fixed = fix_at_medians(bandit, demos, seed=seed, progress=progress)
            notes.append(f"The sampler '{sampler}' infers only the arms' values and the beliefs.")
            notes += map(with_flags, fixed)
        settings = {"sampler": chosen, "num_draws": draws, "num_chains": chains, "seed": seed}
        with output.progress_bar("Sampling") as progress:
            findings = findings_of(log, fit_quietly(bandit, demos, progress=progress, **settings))
        if folder is not None:
            findings = _write(folder, flags.title, findings, notes, settings)
        warned(findings.posterior)  # Only now, so that a warning has the report's figures.
    if json:
        output.notes(notes, as_json=True)
        output.print_json(_as_json(findings, notes))
    else:
        _show(flags.title, findings, notes)
    if out is not None:
        output.tell(f"Wrote {out / 'report.html'}, with the posterior and the tables beside it.")


def _sampler(name: str, **options: Any) -> Any:
    from ppl_its.samplers.registry import built_in, resolve

    given = {key: value for key, value in options.items() if value is not None}
    if given and name != "nuts":
        raise InputError(f"--{next(iter(given)).replace('_', '-')} is only for --sampler nuts")
    return resolve(built_in(name)(**given) if given else name)


def _write(
    folder: Path, title: str, findings: "Findings", notes: list[str], settings: dict[str, Any]
) -> "Findings":
    from ppl_its.io import write_csv
    from ppl_its.report.writing import write_page

    with output.progress_bar("Sampling without the choices") as progress:
        settings = settings | {"progress": progress}
        findings, doubts = write_page(
            folder / "report.html", title, findings, notes, settings, with_flags, files=True
        )
    post = findings.posterior
    for doubt in doubts:
        output.tell(f"warning: in the report's fit without the choices: {doubt}")
    write_csv(findings.ranked, folder / "arms.csv")
    write_csv(findings.experts, folder / "experts.csv")
    write_csv(post.coefficients(), folder / "coefficients.csv")
    if (habits := getattr(findings, "habits", None)) is not None:
        write_csv(habits, folder / "habits.csv")
    tree = post.to_tree()
    write_netcdf(tree, folder / "posterior.nc")
    if "notes" in tree.attrs:
        output.tell(f"note: in posterior.nc, {tree.attrs['notes']}")
    return findings


def _show(title: str, findings: "Findings", notes: list[str]) -> None:
    output.say(f"Fit of {title}: {findings.about_fit()}")
    output.notes(notes)
    sections = _of_tasks(findings) if len(findings.log.tasks) > 1 else _of_one_task(findings)
    for heading, table, sentences in sections:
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


def _of_tasks(findings: Any) -> list[tuple[str, Any, list[str]]]:
    from ppl_its.report.words import in_words

    records = findings.records_in_words().drop(columns="picks best")
    return [
        ("Inferred", in_words(findings.parameters), []),
        ("Tasks, with the least sure first", findings.tasks_in_words(), [findings.about_arms()]),
        ("Experts: medians, with 90% intervals", records, findings.about_experts()),
    ]


def _of_one_task(findings: "Findings") -> list[tuple[str, Any, list[str]]]:
    from ppl_its.report.words import experts_in_words, in_words, segments_in_words

    experts = experts_in_words(findings.experts)
    for name in experts.columns.intersection(["bias", "lapse"]):  # A terminal has no room for more.
        experts[name] = [text.partition(" ")[0] for text in experts[name]]
    sections = [
        ("Inferred", in_words(findings.parameters), []),
        (
            f"Arms: {findings.quantity}",
            in_words(findings.ranked, alike=True),
            [findings.about_arms(), *findings.about_preferences(), *findings.about_lift()],
        ),
        ("Experts: medians, with 90% intervals", experts, findings.about_experts()),
    ]
    if findings.segments is not None and len(findings.segments.by_context):
        table = segments_in_words(findings.segments.by_context, findings.unit)
        table = table.drop(columns=["its value", "how often", "value as chosen"], errors="ignore")
        sections.insert(2, ("Segments: the best arm on average", table, []))
    if findings.coefficients is not None:
        sections.insert(1, ("Coefficients", in_words(findings.coefficients), []))
    return sections


def _as_json(findings: "Findings", notes: list[str]) -> dict[str, Any]:
    checks = findings.posterior.diagnostics
    frames = {k: getattr(findings, k) for k in ("arms", "experts", "coefficients", "parameters")}
    frames["segments"], lift = None, None
    frames |= {"habits": findings.habits} if hasattr(findings, "habits") else {}
    if (segments := findings.segments) is not None and len(segments.by_context):
        frames["segments"] = segments.by_context.rename_axis(["column", "level"])
    if segments is not None and findings.rewarded:
        lift = segments.overall[["logged", "mean", "sd", "low", "high"]].to_dict()
    tables: dict[str, Any]
    tables = {k: [] if x is None else x.reset_index().to_dict("records") for k, x in frames.items()}
    words = {
        "ok": checks.ok,
        "problems": list(map(with_flags, checks.problems)),
        "misfits": list(map(with_flags, checks.misfits)),
        "verdict": with_flags(findings.worded(checks.verdict)),
    }
    return tables | {
        "lift": lift,
        "diagnostics": asdict(checks) | words,
        "sampler": findings.posterior.sampler,
        "reward": findings.family.name,
        "costs": findings.family.sign < 0,
        "notes": notes,
    }
