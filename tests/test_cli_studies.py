import json
import math

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import ppl_its as its
from ppl_its.cli import main
from ppl_its.cli.simulate import ConductFlags
from ppl_its.policies.registry import CLASSES
from ppl_its.simulation.pieces import Store
from ppl_its.simulation.study_file import read_study

STUDY = """
num_runs = 6
record_steps = 2
[methods]
partial = "partial"
"=b [red]" = {sampler = "bootstrap"}
[scenario]
horizon = 20
[over]
beta = [1, 5]
assume.lam = [1, inf]
"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(capsys):
    def run(line, status=0):
        assert main(line.split()) == status
        out, err = capsys.readouterr()
        if status == 2:
            assert not out
            assert err.count("\n") == 1
        return out, err

    return run


def test_simulate_gives_the_librarys_numbers(run, tmp_path):
    out, _ = run(
        "simulate --horizon 20 --beta 2 --method bootstrap --method partial --assume-lam 1 "
        "--runs 6 --seed 2 --out here --json"
    )
    world, assume = its.Scenario(horizon=20, beta=2), its.Expert(beta=2, lam=1)
    expected = its.simulate(world, method="bootstrap", assume=assume, num_runs=6, seed=2)["regret"]
    printed = json.loads(out)
    assert printed["baseline"] == "partial"
    assert printed["regret"][0]["mean"] == pytest.approx(float(expected[:, -1].mean()))
    np.testing.assert_array_equal(xr.load_dataset("here/result.nc")["regret"][0], expected)
    assert pd.read_csv("here/regret.csv")["mean"][0] == pytest.approx(printed["regret"][0]["mean"])
    assert (tmp_path / "here/regret.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_costs_and_ratios_of_noise_come_from_flags(run):
    flags = "--costs --noise-ratios 1,2,1,1,0.5 --method partial --out here"
    assert "gaussian costs" in run(f"simulate --horizon 20 --runs 6 {flags}")[0]
    world = its.Scenario(horizon=20, costs=True, noise_ratios=[1, 2, 1, 1, 0.5])
    expected = its.simulate(world, method="partial", num_runs=6)["regret"]
    np.testing.assert_array_equal(xr.load_dataset("here/result.nc")["regret"][0], expected)


def test_sweep_stops_resumes_and_keeps_labels_as_text(run, tmp_path, monkeypatch):
    (tmp_path / "study.toml").write_text(STUDY)
    write = Store.write

    def interrupted(*arguments):
        write(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Store, "write", interrupted)
        assert "are kept in here" in run("sweep study.toml --out here", 130)[1]
    out, err = run("sweep study.toml --out here")
    assert "Played 30 runs and reused 6." in err
    assert "=b [red]" in out
    assert "'=b [red]" in (tmp_path / "here/regret.csv").read_text()
    rows = json.loads(run("sweep study.toml --out here --json")[0])["regret"]
    world, assume = its.Scenario(horizon=20), its.Expert(beta=5, lam=math.inf)
    expected = its.simulate(world, method="bootstrap", assume=assume, num_runs=6)["regret"][:, -1]
    assert (rows[-1]["beta"], rows[-1]["assume.lam"]) == (5, "inf")
    assert rows[-1]["mean"] == pytest.approx(float(expected.mean()))


def test_a_study_file_spells_none_experts_and_sampler_settings(tmp_path):
    (path := tmp_path / "study.toml").write_text(
        'methods = [{sampler = "bootstrap", as_printed = true}]\n'
        '[over]\ndim = ["none", 2]\nassume.right = "truth"\nassume.wary = {beta = 1, lam = 2}'
    )
    arguments, _ = read_study(path)
    assert arguments["methods"] == [its.Bootstrap(as_printed=True)]
    assert arguments["over"]["dim"] == [None, 2]
    right, wary = arguments["over"]["assume"].values()
    assert (right, wary.beta, wary.lam) == (None, 1, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("runs = 5", "unknown key 'runs'"),
        ("num_runs = 1.5", "num_runs must be a whole number"),
        ("num_runs =", "not valid TOML"),
        ("scenario = 3", "[scenario]: must be a table"),
        ("scenario.arms = 3", "[scenario]: unknown key 'arms'"),
        ("scenario.lam = -1", "[scenario]: lam must be at least 0"),
        ("scenario.beta = [[1], 2]", "[scenario]: beta must be a number"),
        ("assume.beta = 'big'", "[assume]: beta must be"),
        ("over.beta = 5", "over['beta'] must be a list"),
        ("over.beta = [2024-01-01]", "over['beta']"),
        ("over.assume.bta = [1]", "[over]: assume.bta"),
        ("methods = [3]", "methods: a method is a name"),
        ("methods.a = {sampler = 'bootstrap', steps = 1}", "methods.a: unknown key 'steps'"),
        ("methods.a = {sampler = 'bootstrap', as_printed = 'no'}", "true or false"),
        ("methods = ['partial']\nbaseline = 'nuts'", "baseline must be one of"),
        ("record_steps = [2000]", "record_steps must name steps"),
    ],
)
def test_a_bad_study_gets_one_line_with_the_file_and_the_key(run, tmp_path, text, message):
    (tmp_path / "study.toml").write_text(text)
    _, err = run("sweep study.toml --out here", 2)
    assert err.startswith("error: study.toml: ")
    assert message in err
    assert not (tmp_path / "here").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("simulate --beta big", "--beta must be a number"),
        ("simulate --beta 1,2 --lam 1,2,3", "one entry for each expert"),
        ("simulate --contextual", "needs --dim"),
        ("simulate --method nut", "unknown --method 'nut'"),
        ("simulate --assume-lam -1", "--assume-lam must be at least 0"),
        ("simulate --assume-lam 1 --trust 0.5", "not both"),
        ("simulate --method bootstrap --infer --assume-beta 1", "cannot infer lam"),
        ("simulate --policy epsilon_greedy --floor 0.1", "has a floor of its own"),
        ("sweep absent.toml", "absent.toml: No such file"),
        ("bound --arms 1", "--num-arms must be"),
        ("bound --size 2", "both --size and --epsilon"),
        ("bound --size 9 --epsilon 0", "--size must be at most"),
    ],
)
def test_bad_flags_get_one_line(run, line, message):
    assert message in run(line, 2)[1]


def test_bound_gives_the_librarys_numbers_and_says_when_they_mean_nothing(run):
    line = "bound --arms 20 --beta 1000 --lam 5000 --demos 50 --size 2 --epsilon 0.01"
    printed, bound = json.loads(run(f"{line} --json")[0]), its.regret_bound(20, 1000, 50, 1e3, 5e3)
    assert printed["applies"]
    assert printed["printed"]["regret"] == bound.printed.regret < printed["squared"]["regret"]
    assert printed["informative_set"]["regret"] == its.informative_set_bound(20, 1000, 2, 0.01)
    assert f"{bound.squared.regret:.4g}" in run(line)[0]
    assert "does not apply" in run("bound")[0]
    assert json.loads(run("bound --json")[0])["printed"]["regret"] is None
    assert "vacuous" in run("bound --arms 20 --beta 1000 --lam 1")[0]


@pytest.mark.parametrize("rule", CLASSES)
def test_every_rule_can_be_named(rule):
    assert ConductFlags(policy=rule).arguments()["policy"] == CLASSES[rule]()


@pytest.mark.slow
def test_rules_and_records_come_from_flags_and_from_a_study_file(run, tmp_path):
    out, _ = run(
        "simulate --horizon 20 --runs 6 --method partial --policy thompson,greedy --floor 0.1 "
        "--record arm --infer --out here"
    )
    assert "World: 5 independent arms" in out
    assert "beta 5, lam 10. The learner assumes beta inferred" in " ".join(out.split())
    options = {"method": "partial", "num_runs": 6, "record": ["arm"]}
    expected = its.simulate(its.Scenario(horizon=20), policy=its.Greedy(floor=0.1), **options)
    found = xr.load_dataset("here/result.nc").sel(policy="greedy").isel(method=0)
    np.testing.assert_array_equal(found["arm"], expected["arm"])
    (tmp_path / "study.toml").write_text(
        'methods = ["partial"]\nnum_runs = 6\nrecord = ["arm"]\n[scenario]\nhorizon = 20\n'
        '[over.policy]\nwary = {rule = "greedy", floor = 0.1}\n'
    )
    study = its.sweep(**read_study(tmp_path / "study.toml")[0])
    np.testing.assert_array_equal(study["arm"].sel(policy="wary")[0], expected["arm"])
