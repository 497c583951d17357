import json
import re

import pandas as pd
import pytest
import xarray as xr

from ppl_its.cli import main

from shapes import stores

pytestmark = pytest.mark.slow

KNOWN = ["--beta", "1.5", "--lam", "2", "--noise-sd", "1", "--prior-mean", "0", "--prior-sd", "1"]


@pytest.fixture
def log(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text("arm,reward\na,1.2\na,0.4\nb,-0.3\na,1.9\nb,0.5\na,\na,0.8\n")
    return str(path)


def test_with_no_flags_the_problem_is_fixed_at_its_medians(log, tmp_path, capsys, monkeypatch):
    # Each further built-in sampler would add only its time to compile.
    monkeypatch.setattr("ppl_its.laboratory.comparison.CLASSES", ["bootstrap", "exact"])
    out = tmp_path / "out"
    assert main(["compare", log, "--out", str(out)]) == 0
    text = capsys.readouterr().out
    assert "Fixed at their NUTS medians" in text
    table = pd.read_csv(out / "comparison.csv", index_col="sampler", float_precision="round_trip")
    assert list(table.index) == ["bootstrap", "exact"]
    for name, row in table.iterrows():
        assert f"{row.mean_error:.3f} ({row.mean_error_floor:.3f})" in text
        assert f"{row.site_error:.3f} ({row.site_error_floor:.3f})" in text
        costs = (re.escape(f"{x:,.1f}") for x in (row.gradients, row.densities))
        assert re.search(r"\W+".join([name, row.coordinates, *costs]), text)
        assert f"{name}: {row.verdict}" in text
    assert not table.verdict["exact"].startswith("differs")
    for name in ("marginals.png", "contours.png"):
        assert (out / name).read_bytes().startswith(b"\x89PNG")

    with xr.open_datatree(out / "reference.nc") as truth, xr.open_datatree(out / "exact.nc") as own:
        assert not {"beta", "lam", "noise_sd"} & set(truth["posterior"].data_vars)
        x, y = (tree["posterior"]["theta"].values.reshape(-1, 2) for tree in (truth, own))
    assert table.mean_error["exact"] == pytest.approx((abs(x.mean(0) - y.mean(0)) / x.std(0)).max())


def test_json_with_chosen_samplers_and_reference(log, capsys):
    flags = ["--samplers", "bootstrap, nuts", "--reference", "exact", "--json"]
    assert main(["compare", log, *KNOWN, *flags]) == 0
    result = json.loads(capsys.readouterr().out)
    assert [row["sampler"] for row in result["samplers"]] == ["bootstrap", "nuts"]
    assert [row["coordinates"] for row in result["samplers"]] == ["model", "whitened"]
    assert all(row["gradients"] > 1 and row["densities"] >= 0 for row in result["samplers"])
    assert all(row["prob_best_tv_floor"] > 0 for row in result["samplers"])
    assert (result["reference"]["sampler"], result["reference"]["converged"]) == ("exact", True)
    assert "medians" not in " ".join(result["notes"])


def test_a_log_of_several_tasks(tmp_path):
    stores().to_csv(tmp_path / "stores.csv", index=False)
    flags = ["--task-column", "store", "--samplers", "nuts", "--out", str(tmp_path)]
    assert main(["compare", str(tmp_path / "stores.csv"), *flags]) == 0
    row = pd.read_csv(tmp_path / "comparison.csv", index_col="sampler").loc["nuts"]
    x, y = (
        xr.load_dataset(tmp_path / name, group="posterior")["theta"].values.reshape(-1, 6 * 3)
        for name in ("reference.nc", "nuts.nc")
    )
    assert row.mean_error == pytest.approx((abs(x.mean(0) - y.mean(0)) / x.std(0)).max())
    assert 0 < row.mean_error < 2 * row.mean_error_floor
    assert (tmp_path / "marginals.png").exists()


def test_a_short_reference_is_flagged(log, capsys):
    assert main(["compare", log, *KNOWN, "--samplers", "exact", "--draws", "25"]) == 0
    captured = capsys.readouterr()
    assert "exact: reference not converged" in captured.out
    assert "warning: The reference, nuts, has not converged" in captured.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--samplers", "nut"], "unknown sampler 'nut'"),
        (["--samplers", ","], "samplers is empty"),
        (["--samplers", "grid", "--samplers", "grid"], "twice"),
        (["--reference", "truth"], "unknown sampler 'truth'"),
        (["--draws", "3"], "at least 80 draws"),
    ],
)
def test_bad_input_exits_with_one_line_and_writes_nothing(log, tmp_path, capsys, flags, message):
    assert main(["compare", log, "--out", str(tmp_path / "out"), *flags]) == 2
    captured = capsys.readouterr()
    assert (captured.out, len(captured.err.splitlines())) == ("", 1)
    assert message in captured.err
    assert not (tmp_path / "out").exists()
