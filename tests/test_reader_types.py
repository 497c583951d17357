"""The same cell means the same in a CSV, a workbook, a frame and a live row."""

import json
import subprocess
import sys
from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from ppl_its.errors import InferenceWarning, InputError
from ppl_its.io import Encoding, read_log

TABLES = Path(__file__).parent / "fixtures" / "tables"
FRAME = pd.DataFrame({"arm": list("abab"), "reward": [1.5, 2.0, 3.0, 4.0]})


def restored(log):
    return Encoding.from_data(json.loads(json.dumps(log.encoding.to_data(), allow_nan=False)))


def live(log, **cells):
    """The features of one new row, which are the same after the encoding has been stored."""
    found = log.options(cells)["features"]
    np.testing.assert_array_equal(restored(log).encode(pd.DataFrame([cells])).features[0], found)
    return found.tolist()


def context(log, name):
    return log.decisions.options.context[name].tolist()


def outcomes(log):
    return [pair for x in log.demos() for pair in zip(x.arms, x.rewards, strict=True)]


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "log.csv").write_text(text, encoding="utf-8")
        return read_log(tmp_path / "log.csv", **options)

    return read


def test_a_live_number_has_the_logs_decimal_mark(read):
    commas = read_log(TABLES / "decimal_comma_log.csv", context="spend")
    for text, value in {"1.250": 1250, "1,250": 1.25, "1.250,5": 1250.5, "12.5": 12.5}.items():
        assert live(commas, spend=text) == live(commas, spend=value)
    with pytest.raises(InputError, match=r"row 1: .* by the log the decimal mark is ','"):
        commas.encoding.encode(pd.DataFrame({"spend": ["1.250", "12.5"]}))
    points = read("arm,spend\na,12.5\nb,980\n", context="spend")
    for text, value in {"1.250": 1.25, "1,250": 1250}.items():
        assert live(points, spend=text) == live(points, spend=value)


def test_a_journal_holds_the_number_that_was_read():
    log = read_log(TABLES / "decimal_comma_log.csv", context="spend")
    rows = pd.DataFrame({"spend": ["1.250", "2.400"]})
    journal = log.encoding.journal(rows, [1, 2], ["a", "b"], [0.5, 0.5], [1, 0])
    assert context(read_log(journal, context="spend"), "spend") == [1250, 2400]


def test_a_percentage_is_a_hundredth_everywhere(read):
    text = read("arm,reward,discount\na,1,5%\nb,0,10%\na,0,20 %\n", context="discount")
    for log in (text, read_log(TABLES / "percent_context.xlsx", context="discount")):
        assert context(log, "discount")[:3] == [0.05, 0.1, 0.2]
        assert live(log, discount="10%") == live(log, discount=0.1)
    log = read_log(TABLES / "percent_propensity_small.csv", propensity_column="p")
    assert log.decisions.propensities.tolist() == [0.005, 0.0025, 0.01]


def test_an_encoding_stored_by_an_earlier_release_reads_rows_as_its_log_was_read():
    stored = json.loads((TABLES / "stored_encoding.json").read_text())
    encoding = Encoding.from_data(stored["encoding"])
    for store in (["1.0", "2.0", None, "1.0"], [1, 2, None, 1]):
        rows = pd.DataFrame({"discount": ["5%", "10%", "20%", "5%"], "store": store})
        for found in (encoding, Encoding.from_data(encoding.to_data())):
            assert found.encode(rows).features.tolist() == stored["features"]


def test_a_code_is_one_level_however_it_is_typed():
    path, options = TABLES / "codes_with_gap.csv", {"context": "store", "categories": "store"}
    log, typed = read_log(path, **options), read_log(pd.read_csv(path), **options)
    assert log.bandit().feature_names == typed.bandit().feature_names
    for cell in (1, 1.0, "1", "1.0", np.float32(1)):
        assert live(log, store=cell) == log.demos()[0].features[0].tolist()


def test_a_level_survives_being_read_as_a_number(read):
    log = read("arm,zip\na,007\nb,9.90\na,x\n", context="zip", categories="zip")
    assert live(log, zip=7) == live(log, zip="007") != live(log, zip="9.90") == live(log, zip=9.9)
    with pytest.warns(InferenceWarning, match="never showed '07'"):
        log.options({"zip": "07"})


@pytest.mark.parametrize("dtype", ["float64", "float32", "Float32", "float32[pyarrow]"])
def test_arms_that_are_numbers_have_the_same_names_in_every_format(read, dtype):
    frame = pd.DataFrame({"arm": [9.99, 10.0, 14.5]})
    assert read_log(frame.astype(dtype)).arms == ("9.99", "10", "14.5")
    assert read(frame.to_csv()).arms == ("9.99", "10", "14.5")
    assert read(frame.to_csv(), arms=[14.5, 10, 9.99]).arms == ("14.5", "10", "9.99")
    assert read_log(TABLES / "float32_arms.dta").arms == ("9.99", "14.99", "19.99")


@pytest.mark.parametrize("name", ["dates.csv", "dates.xlsx"])
def test_dates_are_refused_unless_they_are_named_as_a_category(name):
    with pytest.raises(InputError, match="'date' holds dates"):
        read_log(TABLES / name, context="date")
    log = read_log(TABLES / name, context="date", categories="date")
    assert context(log, "date")[0] == "2024-03-01"
    for cell in (date(2024, 3, 1), pd.Timestamp("2024-03-01")):
        assert live(log, date=cell) == live(log, date="2024-03-01")


@pytest.mark.parametrize(
    "cell",
    ["3/1/24", "01.03.2024", "1-Mar-24", "March 1, 2024", "2024-03-01T10:00Z", date(2024, 3, 1)],
)
def test_dates_are_known_in_their_usual_spellings(cell):
    with pytest.raises(InputError, match="'when' holds dates"):
        read_log(FRAME.assign(when=cell), context="when")


def test_accountants_negative_numbers(read):
    assert read_log(TABLES / "accounting.csv").demos()[0].rewards.tolist() == [30, -12.5, 4.1, -9.5]
    log = read_log(TABLES / "accounting_context.csv", context="balance")
    assert context(log, "balance") == [-120, -30, 45, -8, -16, 7]
    assert live(log, balance="(30)") == live(log, balance=-30)
    for cell in ("$(1,200.50)", "($ 1,200.50)", "(1.200,50 €)", "1.200,50- €", "1,200.50-"):
        assert outcomes(read(f"arm\treward\na\t{cell}\n")) == [("a", -1200.5)]
    for cell in ("(-5)", "-5-", "(5", "-"):
        with pytest.raises(InputError, match="not a number"):
            read(f"arm,reward\na,{cell}\n")


@pytest.mark.parametrize(
    ("cell", "arms"),
    [
        ("[1 2 3]", ("1", "2", "3")),
        ("(1, 2)", ("1", "2")),
        ("{1,b c}", ("1", "b c")),
        ("""['1', "it's", 'x, y']""", ("1", "it's", "x, y")),
        ("['1' 'b c']", ("1", "b c")),
        ('["1","caf\\u00e9"]', ("1", "café")),
        ("[x]|1|[y]", ("1", "[x]", "[y]")),
    ],
)
def test_a_printed_list_is_a_list(cell, arms):
    assert read_log(pd.DataFrame({"arm": [1], "available": [cell]})).arms == arms


def test_lists_of_numbers():
    log = read_log(TABLES / "list_cells_numbers.csv")
    assert log.arms == ("1", "2", "3", "4")
    assert log.demos()[0].available[1].tolist() == [True, True, False, True]


def test_a_spreadsheets_errors_are_no_names(read):
    with pytest.raises(InputError, match="row 2: '#REF!' is a spreadsheet's error"):
        read_log(TABLES / "error_cells.xlsx")
    with pytest.raises(InputError, match="row 3: '#VALUE!' is a spreadsheet's error"):
        read("arm,kind\na,x\nb,#VALUE!\n", context="kind")


@pytest.mark.parametrize("name", ["escaped_return.xlsx", "hidden_sheet.xlsx", "repeated_label.dta"])
def test_what_nobody_sees_or_reads_does_no_harm(name):
    assert read_log(TABLES / name).arms == ("a", "b", "c")


def test_a_hidden_sheet_may_be_asked_for_and_a_repeated_label_is_refused_if_read():
    assert read_log(TABLES / "hidden_sheet.xlsx", sheet="old").arms == ("x", "y")
    with pytest.raises(InputError, match="several codes of 'q' share a label"):
        read_log(TABLES / "repeated_label.dta", context="q")


def test_nested_fields_are_named_with_dots():
    path = TABLES / "dsjson_nested.jsonl"
    records = [json.loads(line) for line in path.read_text().splitlines()]
    for source in (path, pd.DataFrame(records), pa.Table.from_pylist(records)):
        log = read_log(source, arm_column="_label_Action", cost_column="", context="c.User.tier")
        assert context(log, "c.User.tier") == [record["c"]["User"]["tier"] for record in records]
        gold = log.demos()[0].features[1].tolist()
        assert (
            live(log, c={"User": {"tier": "gold"}}) == live(log, **{"c.User.tier": "gold"}) == gold
        )
    with pytest.raises(InputError, match=r"no column 'c\.User\.age'.*'c\.User\.tier'"):
        read_log(path, arm_column="_label_Action", context="c.User.age")


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.Table.from_pandas])
@pytest.mark.parametrize("kind", [object, "category"])
def test_polars_and_arrow_serve_wherever_a_dataframe_does(convert, kind):
    frame = FRAME.assign(plan=["x", "y", None, "x"]).astype({"plan": kind})
    arms = convert(pd.DataFrame({"arm": ["b", "a", "c"]}))
    log = read_log(convert(frame), context="plan", arms=arms)
    assert (log.arms, outcomes(log)) == (("b", "a", "c"), outcomes(read_log(frame)))
    assert context(log, "plan") == ["x", "y", "(missing)", "x"]
    np.testing.assert_array_equal(
        log.encoding.encode(convert(frame)).features, log.demos()[0].features
    )


def test_a_folder_of_parquet_files_is_one_table(tmp_path):
    for arm, part in (("007", FRAME[:2].drop(columns="reward")), ("1", FRAME[2:])):
        (tmp_path / f"arm={arm}").mkdir()
        part.drop(columns="arm").assign(n=1).to_parquet(tmp_path / f"arm={arm}" / "0.parquet")
    (tmp_path / "_SUCCESS").touch()
    (demos,) = read_log(tmp_path).demos()
    assert demos.arms.tolist() == ["007", "007", "1", "1"]
    np.testing.assert_array_equal(demos.rewards, [np.nan, np.nan, 3, 4])
    (tmp_path / "notes.csv").write_text("arm\na\n")
    with pytest.raises(InputError, match=r"as a folder of Parquet files.*notes\.csv"):
        read_log(tmp_path)


def test_reading_changes_no_setting_of_the_process(tmp_path):
    FRAME.assign(page="x" * 200_000).to_csv(tmp_path / "log.csv")
    script = """
import codecs, csv, signal, sys, warnings
import chardet, openpyxl, pandas, pyarrow
def refuse(function):
    def guarded(*arguments, **options):
        assert not sys._getframe(1).f_globals["__name__"].startswith("ppl_its"), function
        return function(*arguments, **options)
    return guarded
for module, name in [(csv, "field_size_limit"), (warnings, "catch_warnings"),
                     (codecs, "register_error"), (signal, "signal")]:
    setattr(module, name, refuse(getattr(module, name)))
from ppl_its.io import read_log
print(*(len(read_log(path)) for path in sys.argv[1:]))
"""
    paths = [tmp_path / "log.csv", TABLES / "dates.xlsx"]
    done = subprocess.run([sys.executable, "-c", script, *paths], capture_output=True, text=True)
    assert done.stdout.split() == ["4", "60"], done.stderr
