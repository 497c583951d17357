"""`ppl-its fit`, as a user runs it: what it prints, what it writes, and how it refuses."""

import ast
import dataclasses
import errno
import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import ppl_its as its
from ppl_its.cli import main, naming
from ppl_its.cli.options import ReaderFlags
from ppl_its.report.words import rounded

from cases import MAX_Z, shared
from segmented import Page

KNOWN = ["--beta", "1", "--lam", "2", "--noise-sd", "1", "--prior-mean", "0", "--prior-sd", "2"]
QUICK = [*KNOWN, "--sampler", "bootstrap"]
ODD = {"<b>": 3.0, "[red]": 2.0, "$5 off $20": 1.0, "=送料無料": 0.0, "bell\x07": -1.0}


@pytest.fixture
def run(capsys):
    def run(*args, status=0):
        assert main(["fit", *map(str, args)]) == status
        return capsys.readouterr()

    return run


def strict(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


@pytest.fixture
def odd_log(tmp_path):
    rng, names = np.random.default_rng(0), list(ODD)
    picks = {"<script>": [0] * 14 + [1] * 6, "[/bold]": [1, 2, 3, 4] * 5}
    rows = [
        (expert, names[arm], rng.normal(ODD[names[arm]]))
        for expert, arms in picks.items()
        for arm in arms
    ]
    frame = pd.DataFrame(rows, columns=["expert", "arm", "reward"])
    frame.to_csv(tmp_path / "log.csv", index=False)
    return tmp_path / "log.csv"


def test_help_imports_no_jax():
    code = (
        "import sys; from ppl_its.cli import main; "
        "assert main(['--help']) == main(['fit', '--help']) == 0; "
        "assert not {'jax', 'numpyro', 'arviz', 'pandas'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "--noise-sd" in done.stdout


def test_the_exit_status_reaches_the_shell():
    command = [sys.executable, "-m", "ppl_its", "fit", "--nonsense"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)


def test_every_keyword_of_the_reader_is_a_flag():
    keywords = set(inspect.signature(its.read_log).parameters) - {"source"}
    assert {field.name for field in dataclasses.fields(ReaderFlags)} == keywords


def test_the_example_with_no_flags_in_any_units(run, tmp_path):
    out, err = run("--example", "--json")
    found = strict(out)
    assert "synthetic" in err
    assert found["diagnostics"]["ok"]
    assert {"max_rhat", "min_ess", "divergences"} <= set(found["diagnostics"])
    arms = pd.DataFrame(found["arms"]).set_index("arm")
    experts = pd.DataFrame(found["experts"]).set_index("expert")
    # The truth is in validation/make_example.py.
    assert arms.prob_best["free shipping"] > 0.9
    assert (experts.guide["veteran"], experts.guide["novice"]) == ("good", "poor")
    assert experts.prob_picks_best["veteran"] > experts.prob_picks_best["regular"]
    assert experts.lapse_low["novice"] > 0.9 and experts.lapse_high["veteran"] < 0.1

    log = pd.read_csv(its.example_log())
    log.assign(reward=100 * log.reward + 1e6).to_csv(tmp_path / "cents.csv", index=False)
    other = strict(run(tmp_path / "cents.csv", "--json").out)
    cents = pd.DataFrame(other["arms"]).set_index("arm")
    error = arms.sd * np.sqrt(sum(1 / x["diagnostics"]["min_ess"] for x in (found, other)))
    assert (abs((cents["mean"] - 1e6) / 100 - arms["mean"]) / error).max() < MAX_Z


@pytest.mark.slow
def test_a_sampler_that_cannot_infer_gets_the_medians(run):
    out, _ = run("--example", "--sampler", "bootstrap")
    assert "NUTS medians" in out
    assert "These draws are approximate" in out


def test_names_stay_text_everywhere(run, odd_log, tmp_path):
    out, _ = run(odd_log, *QUICK, "--out", tmp_path / "new" / "out")
    folder, shown = tmp_path / "new" / "out", [*list(ODD)[:4], r"bell\x07"]
    assert "\x07" not in out
    for name in (*shown, "<script>", "[/bold]"):
        assert any(line.startswith(name) for line in out.splitlines())
    assert "'[/bold]' is a poor guide" in out
    assert "'<script>' is a good guide" in out

    files = {"posterior.nc", "arms.csv", "experts.csv", "coefficients.csv", "report.html"}
    assert {file.name for file in folder.iterdir()} == files
    arms = pd.read_csv(folder / "arms.csv", index_col="arm")
    assert "'=送料無料" in arms.index
    data = az.from_netcdf(folder / "posterior.nc")
    assert sorted(data.posterior["arm"].values) == sorted(ODD)
    assert data.posterior["theta"].sel(arm="<b>").mean() == pytest.approx(arms["mean"]["<b>"])
    assert data.log_likelihood["choices"].shape == (4, 1000, 40)

    page = Page(folder / "report.html")
    assert not page.tags & {"b", "script", "link"}
    assert page.links
    assert all(link.startswith("data:image/png") for link in page.links)
    assert {*shown, "<script>", "Arms", "Experts", "Diagnostics"} <= set(page.texts)
    # Without the choices the posterior is conjugate, and the bootstrap draws it exactly.
    rewards = pd.read_csv(odd_log).query("arm == '$5 off $20'").reward
    precision = len(rewards) + 1 / 4
    _, with_choices, _, _, without, _, _ = page.row("$5 off $20")
    error = 1 / np.sqrt(precision * 4000)
    assert abs(float(without) - rewards.sum() / precision) < MAX_Z * error + 0.005
    assert float(with_choices) == pytest.approx(arms["mean"]["$5 off $20"], abs=0.005)


@pytest.mark.parametrize(("lead", "warns"), [(0.3, False), (-1.2, True)])
def test_one_quantity_has_one_value_in_the_terminal_and_on_the_page(run, tmp_path, lead, warns):
    rewards = {"a": lead, "b": 0.0, "c": -2.0, "d": -2.0, "e": -2.0}
    rows = [
        (who, arm, mean + x) for who, x in (("p", 1), ("q", -1)) for arm, mean in rewards.items()
    ]
    rows += [(who, "a", np.nan) for who in "pq" * (40 if warns else 1)]
    log = tmp_path / "log.csv"
    pd.DataFrame(rows, columns=["expert", "arm", "reward"]).to_csv(log, index=False)
    pattern = r"'a' is best with a chance of (\S+), and about (\S+)"
    for flags in ([], ["--out", tmp_path / "out"]):
        out, err = run(log, *QUICK, *flags)
        _, mean, *_, chance = next(x for x in out.splitlines() if x.startswith("a ")).split()
        assert f"is 'a' ({chance})" in out and f"choices to {mean}:" in out
        (said,) = re.findall(pattern, out)
        assert said[0] == chance and re.findall(pattern, err) == [said] * warns
    page = Page(tmp_path / "out" / "report.html")
    _, shown, _, with_choices, _, _, without = page.row("a")
    assert (shown, with_choices, without) == (mean, *said)
    assert re.findall(pattern, " ".join(page.texts)) == [said, said]


def test_the_report_shows_a_model_that_does_not_fit(run, odd_log, tmp_path):
    flags = [*QUICK, "--beta", "3", "--lam", "inf", "--json", "--out", tmp_path]
    experts = strict(run(odd_log, *flags).out)["experts"]
    assert [(expert["beta"], expert["lam"]) for expert in experts] == [(3, "inf")] * 2
    # One expert never takes the arm that the other prefers, so they cannot both know the truth.
    rows = [row for row in Page(tmp_path / "report.html").rows if row[:1] == ["[/bold]"]]
    assert not rows[1][1].startswith("0 of")


def test_warnings_name_flags(run, odd_log):
    out, err = run(odd_log, *QUICK, "--noise-sd", "0.05", "--prior-mean", "500", "--draws", "20")
    warnings = [line for line in err.splitlines() if line.startswith("warning: ")]
    for flag in ("--draws", "--noise-sd", "--prior-sd"):
        assert any(flag in line for line in warnings)
    assert "prior_cov" not in err
    assert "Do not rely on this fit" in out
    advice = "Try sampler=NUTS(target_accept=0.99), or sampler='elliptical'."
    assert naming.with_flags(advice) == "Try --target-accept 0.99, or --sampler elliptical."


def test_every_phrase_that_becomes_a_flag_is_still_said_by_the_library():
    def text(node):
        if isinstance(node, ast.JoinedStr):
            return "".join(x.value if isinstance(x, ast.Constant) else "1" for x in node.values)
        return str(node.value) if isinstance(node, ast.Constant) else ""

    sources = [x for x in Path(its.__file__).parent.rglob("*.py") if x.parent.name != "cli"]
    trees = [ast.parse(path.read_text(encoding="utf-8")) for path in sources]
    said = "\n".join(text(node) for tree in trees for node in ast.walk(tree))
    assert [phrase for phrase in naming._FLAGS if not re.search(phrase, said)] == []


@pytest.mark.slow
def test_contextual_clicks_with_changing_options(run, tmp_path):
    rng = np.random.default_rng(1)
    price, offered = rng.normal(size=(60, 3)), rng.random((60, 3)) < [1, 1, 0.5]
    chosen = np.where(offered, rng.gumbel(size=(60, 3)) - price, -np.inf).argmax(1)
    columns = {
        "visit": np.repeat(range(60), 3),
        "arm": ["a", "b", "c"] * 60,
        "price": price.ravel(),
        "took": (chosen[:, None] == range(3)).ravel(),
        "reward": np.repeat(1 * (rng.random(60) < expit(-price[range(60), chosen])), 3),
    }
    pd.DataFrame(columns)[offered.ravel()].to_csv(tmp_path / "log.csv", index=False)
    flags = ["--decision-column", "visit", "--chosen-column", "took", "--features", "price"]
    truth = ["--beta", "1", "--lam", "inf"]  # As the choices above were drawn.
    flags += [*truth, *KNOWN[6:], "--sampler", "bootstrap", "--json", "--out", tmp_path]
    out, err = run(tmp_path / "log.csv", *flags)
    assert "read as clicks" in err
    found = strict(out)
    assert found["coefficients"][3]["feature"] == "price"
    assert found["coefficients"][3]["high"] < 0

    theta = az.from_netcdf(tmp_path / "posterior.nc").posterior["theta"].values.reshape(-1, 4)
    rates = expit(theta[:, None, :3] + theta[:, 3, None, None] * (price - price[offered].mean()))
    rates, arms = np.where(offered, rates, np.nan), pd.DataFrame(found["arms"])
    np.testing.assert_allclose(arms["mean"], np.nanmean(rates, (0, 1)))
    best = np.bincount(np.nanargmax(rates, 2).ravel()) / (len(theta) * 60)
    np.testing.assert_allclose(arms.prob_best, best)
    assert "Coefficients" in Page(tmp_path / "report.html").texts


@pytest.mark.slow
def test_travellers_as_the_file_stands(run):
    flags = ["--decision-column", "individual", "--arm-column", "mode", "--chosen-column", "choice"]
    flags += ["--features", "gc,ttme", "--beta", "1", "--lam", "inf", "--prior-sd", "10", "--json"]
    found = strict(run(shared("modechoice.csv"), *flags).out)
    assert found["diagnostics"]["ok"]
    assert found["experts"][0]["gain"] is None
    # Greene's model also has income, which moves these two by far less than their errors.
    coefficients = {row["feature"]: row["mean"] for row in found["coefficients"]}
    assert coefficients["gc"] == pytest.approx(-0.015501, abs=0.004408)
    assert coefficients["ttme"] == pytest.approx(-0.096125, abs=0.010440)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--beta", "fast"], "--beta must be"),
        (["--beta", "nan"], "--beta"),
        (["--lam", "-1"], "--lam"),
        (["--lam", "1", "--trust", "0.5"], "not both"),
        (["--trust", "1"], "--trust"),
        (["--noise-sd", "0"], "--noise-sd"),
        (["--draws", "0"], "--draws"),
        (["--seed", "x"], "--seed"),
        (["--sampler", "magic"], "unknown sampler"),
        (["--sampler", "bootstrap", "--target-accept", "0.9"], "only for --sampler nuts"),
        (["--arms", "absent.csv"], "absent.csv"),
        (["--reward", "bernoulli"], "log.csv, row 2"),
        (["--example"], "either"),
        (["--out", "log.csv"], "is a file"),
        (["--out", "log.csv/below"], "cannot be written"),
        (["--arms", "arms.csv", "--out", "."], "your input"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(run, odd_log, monkeypatch, flags, words):
    monkeypatch.chdir(odd_log.parent)
    pd.DataFrame({"arm": list(ODD)}).to_csv("arms.csv", index=False)
    out, err = run("log.csv", "--out", "a/b", *flags, status=2)
    assert out == ""
    assert err.count("\n") == 1
    assert words in err
    assert {file.name for file in odd_log.parent.iterdir()} == {"log.csv", "arms.csv"}


def test_a_full_disk_keeps_the_old_output(run, odd_log, tmp_path, monkeypatch):
    def full(frame, path):
        raise OSError(errno.ENOSPC, "No space left on device", str(path))

    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "report.html").write_text("old")
    monkeypatch.setattr("ppl_its.io.write_csv", full)
    out, err = run(odd_log, *QUICK, "--out", tmp_path / "out", status=2)
    assert out == ""
    assert err.endswith("No space left on device\n")
    assert [file.read_text() for file in (tmp_path / "out").iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("value", "sd", "text"),
    [
        (1e9 + 0.25, 0.5, "1,000,000,000.25"),
        (-0.0001, 0.5, "0.00"),
        (12345.0, 2000.0, "12,300"),
        (1.234e-12, 5e-14, "1.234e-12"),
        (np.inf, np.nan, "inf"),
    ],
)
def test_numbers_keep_the_digits_that_their_sd_supports(value, sd, text):
    assert rounded(value, sd) == text
