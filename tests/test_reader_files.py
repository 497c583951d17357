"""An untidy file gives what the clean one gives, or one line that says what is wrong."""

import csv
import io
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st

from ppl_its.errors import InferenceWarning, InputError
from ppl_its.io import example_log, read_log, write_csv
from ppl_its.problem import limits
from ppl_its.runtime.text import printable

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=60)
CLEAN = "expert,arm,reward\nZoë,NA,1234.5\nZoë,007,\nBo,None,-0.25\nBo,007,3\n"
ROWS = [("Bo", "None", -0.25), ("Bo", "007", 3.0), ("Zoë", "NA", 1234.5), ("Zoë", "007", None)]


def rows(log):
    return [
        (demos.name, arm, None if np.isnan(reward) else reward)
        for demos in log.demos()
        for arm, reward in zip(demos.arms, demos.rewards, strict=True)
    ]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("logs") / "log.csv"

    def read(content, **options):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_log(path, **options)

    return read


def workbook(**sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for title, lines in sheets.items():
        sheet = book.create_sheet(title)
        for line in lines:
            sheet.append(line)
    book.save(file)
    return file.getvalue()


FRAME = pd.DataFrame(ROWS, columns=["expert", "arm", "reward"])
SHEET = [["Report"], [], [None, "Expert", "Arm", "Reward"], *([None, *row] for row in ROWS)]
UNTIDY = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "old mac": CLEAN.replace("\n", "\r"),
    "european": CLEAN.replace(",", ";").replace(".", ",").replace("1234", "1.234"),
    "thousands": CLEAN.replace("1234.5", '"1,234.50"'),
    "dollars": CLEAN.replace("1234", "$1234").replace("-0", "-$0").replace(",3", ",$3"),
    "title": '"Q3" log, by expert\n\n' + CLEAN,
    "empty rows": CLEAN.replace("\nBo", "\n\n,,\n  \nBo") + "\n\n",
    "headers": CLEAN.replace("expert,arm,reward", " Expert ,ARM, reward\xa0"),
    "spaces": CLEAN.replace(",", " , "),
    "decomposed": CLEAN.replace("ë", "e\u0308", 1),
    "index": FRAME.to_csv(na_rep="NA"),
    "joined": CLEAN.replace("\nBo", "\nexpert,arm,reward\nBo", 1),
    "short row": CLEAN.replace("007,\n", "007\n"),
    "json lines": FRAME.to_json(orient="records", lines=True),
    "json": FRAME.to_json(orient="records", indent=2),
    "parquet": FRAME.set_index("expert").to_parquet(),
    "excel": workbook(notes=[["Made in May"]], arms=[["arm"], ["a"]], data=SHEET),
}


@pytest.mark.parametrize("kind", UNTIDY)
def test_an_untidy_file_reads_as_the_clean_one(read, kind):
    assert rows(read(UNTIDY[kind])) == ROWS


@pytest.mark.parametrize(
    "convert", [lambda f: f, pd.DataFrame.convert_dtypes, lambda f: f.astype("category")]
)
def test_a_dataframe_reads_as_the_file_and_is_left_alone(convert):
    frame = convert(FRAME)
    before = frame.copy()
    assert rows(read_log(frame)) == ROWS
    pd.testing.assert_frame_equal(frame, before)


@pytest.mark.parametrize(
    ("kind", "note"),
    [
        ("windows", "Windows-1252"),
        ("european", "decimal commas"),
        ("dollars", "$ sign"),
        ("title", "is row 3"),
        ("empty rows", "8 empty rows"),
        ("index", "1 unnamed column"),
        ("joined", "1 repeated header"),
        ("short row", "first row 3"),
        ("decomposed", "Unicode form"),
        ("excel", "only 'data'"),
        ("clean", "1 of the 4 decisions"),
        ("clean", "nobody chose"),
    ],
)
def test_nothing_is_skipped_or_retyped_in_silence(read, kind, note):
    assert note in " ".join(read(UNTIDY[kind]).notes)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "is empty"),
        ("arm,reward\n", {}, "no rows"),
        ("mode;pay\na;1\n", {}, "the columns are 'mode', 'pay'.*`arm_column`"),
        ("arm\na\n", {"reward_column": "pay"}, "no column 'pay' for `reward_column`"),
        ("title\n\narm,reward\na,1\n\nb,oops\n", {}, "row 6: 'reward' is 'oops'"),
        ("arm,reward\na,2\nb,-inf\n", {}, "row 3: .*finite"),
        ("arm,reward\na,1e999\n", {}, "row 2: .*finite"),
        ("arm,reward\na,2\n,3\n", {}, "row 3: 'arm' is empty"),
        ("arm,reward\na,2\nb,1,5\n", {}, "row 3: 3 cells"),
        ('arm,reward\na,2\n"b,1\nc,2\n', {}, "row 3: a quoted cell"),
        ('arm,reward\na,2\nb,"1,234"\n', {}, "row 3: .*`decimal="),
        ("arm;reward\na;1.234\n", {}, "row 2: .*`decimal="),
        ("arm;reward\na;1.5\nb;2.5\nb;1,5\n", {}, "row 4: .*one mark"),
        ("arm\treward\tx\na\t1.234\t0,5\n", {"context": "x"}, "row 2: .*`decimal="),
        ("arm,reward\na,$2\nb,€3\n", {}, "not a number"),
        ("arm\nRed\nblue\nred\n", {}, "row 4: 'Red', 'red'.*`case="),
        ("arm\nred\n", {"arms": ["Red"]}, "row 2: .*`case='merge'`"),
        ("arm\na\n\x1b[31m\n", {"arms": ["a"]}, r"row 3: unknown arm '\\x1b"),
        ("arm,reward,Reward\na,1,2\n", {}, "`reward_column`"),
        ("arm,reward\na,2\nTotal,2\n", {}, "row 3: 'Total'.*`arms`"),
        ("arm,reward\na,2\nExported in May\n", {}, "row 3: .*remark"),
        ("arm,reward\na,1\na,2\n", {"reward": "bernoulli"}, "row 3: a click"),
        ('{"arm": "a"}\n\n{"arm": \n', {}, "row 3: not valid JSON"),
        ('{"arm": "a"}\n{"arm": ["a", "b"]}\n', {}, "row 2: 'arm' holds several"),
        (b"arm\n\x81\x8d\n", {}, "`encoding`"),
        (b"PK\x03\x04cut", {}, "workbook"),
        (UNTIDY["parquet"][:-9], {}, "Parquet"),
        (workbook(a=SHEET, b=SHEET), {}, "`sheet`"),
        (workbook(a=[*SHEET, [], [None, "Bo", "x", "#DIV/0!"]]), {}, "row 9: .*#DIV/0!"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_is_one_line_with_the_file_row_and_cause(read, content, options, message):
    with pytest.raises(InputError, match=message) as caught:
        read(content, **options)
    assert "log.csv" in str(caught.value) and str(caught.value).isprintable()


def test_names_that_look_the_same_are_the_same(read):
    assert read("arm\ngreen tea\ngreen\xa0tea\n\u200bgreen tea\n").arms == ("green tea",)


def test_names_that_nearly_match_are_pointed_out(read):
    with pytest.warns(InferenceWarning, match="look alike"):
        log = read("arm\ncar\ncar.\nbus\n1\n1.0\n")
    assert "kept apart: '1', '1.0', 'car', 'car.'." in " ".join(log.notes)


def test_neither_a_title_nor_data_is_taken_for_the_header(read):
    assert read("Expert,Bo\narm,how\naction,click\n").arms == ("action",)


def test_a_remark_beside_a_sheet_is_ignored(read):
    log = read(workbook(a=[["arm"], ["x", None, "check this"]]))
    assert log.arms == ("x",) and "right of the header" in " ".join(log.notes)


def test_flags_settle_what_is_ambiguous(read):
    for decimal, value in ((".", 1234), (",", 1.234)):
        assert rows(read("arm;reward\na;1,234\n", decimal=decimal))[0][2] == value
    assert read("arm\nred\nRed\n", case="merge").arms == ("Red",)
    assert read("arm\nred\nRed\n", case="keep").arms == ("Red", "red")
    assert rows(read("arm\nRED\n", case="merge", arms=["red", "b"]))[0][1] == "red"
    assert read("arm\nЖ\n".encode("cp1251"), encoding="cp1251").arms == ("Ж",)
    assert read("arm\na,b\n", delimiter="tab").arms == ("a,b",)
    assert read("arm,reward\narm\na\n", header_row=2).arms == ("a",)
    assert rows(read(workbook(a=[["arm"], ["x"]], b=SHEET), sheet=2)) == ROWS
    assert read(CLEAN, expert_column="").experts == ("expert",)


@pytest.mark.parametrize("pair", [("1", "0"), ("TRUE", "false"), ("yes", "No"), ("1.0", "0.0")])
def test_clicks_are_recognised(read, pair):
    content = "arm,reward\na,{}\nb,{}\nb,\n".format(*pair)
    log = read(content)
    assert [row[2] for row in rows(log)] == [1, 0, None]
    assert log.reward == "bernoulli" and "clicks" in " ".join(log.notes)
    assert read(content, reward="gaussian").reward == "gaussian"


def test_a_missing_file_or_a_folder_is_bad_input(tmp_path):
    for path in (tmp_path / "absent.csv", tmp_path):
        with pytest.raises(InputError, match="cannot be read"):
            read_log(path)


def test_rows_are_numbered_across_chunks(read):
    with pytest.raises(InputError, match="row 60003: 'reward'"):
        read("arm,reward\n\n" + "a,2\n" * 60_000 + "a,?\n")


@pytest.mark.parametrize("kind", ["clean", "parquet", "json lines", "excel"])
def test_too_large_a_file_is_refused(read, monkeypatch, kind):
    monkeypatch.setattr(limits, "MAX_CELLS", 11)
    with pytest.raises(InputError, match="past the limit"):
        read(UNTIDY[kind])


NAMES = st.text("abé07 ,;|.'\"=<$\t\n", min_size=1, max_size=5).filter(lambda s: s == s.strip())
REWARDS = st.none() | st.floats(-1e100, 1e100)


@SEEDED
@given(
    st.lists(st.tuples(NAMES | st.sampled_from(["NA", "null"]), REWARDS), min_size=1, max_size=6),
    st.sampled_from(",;\t"),
    st.sampled_from(".,"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_any_names_and_numbers_come_back_exactly(read, data, delimiter, decimal, encoding, end):
    file = io.StringIO()
    writer = csv.writer(file, delimiter=delimiter, lineterminator=end, quoting=csv.QUOTE_ALL)
    writer.writerow(["arm", "reward"])
    writer.writerows((a, "" if r is None else repr(r).replace(".", decimal)) for a, r in data)
    log = read(
        file.getvalue().encode(encoding),
        decimal=decimal,
        arms=sorted(dict(data)),
        missing_reward="unrecorded",
    )
    assert [row[1:] for row in rows(log)] == data


@pytest.mark.filterwarnings("ignore::ppl_its.InferenceWarning")
@settings(SEEDED, max_examples=200)
@given(st.sampled_from(list(UNTIDY)), st.floats(0, 1), st.integers(0, 9), st.binary(max_size=4))
def test_a_damaged_file_is_read_or_refused_in_one_line(read, kind, place, cut, patch):
    content = UNTIDY[kind].encode() if isinstance(UNTIDY[kind], str) else UNTIDY[kind]
    at = int(place * len(content))
    try:
        assert len(read(content[:at] + patch + content[at + cut :])) > 0
    except InputError as error:
        assert len(str(error).splitlines()) == 1


def test_written_text_cannot_become_a_formula(tmp_path):
    frame = pd.DataFrame(
        {
            "=h": ["=1+1", " @a", "a;=b", "x\r-y"],
            "n": [-1.5, 2, np.nan, 0],
            "m": [-3, "+x", None, "ok"],
        },
        index=pd.CategoricalIndex(["-a", "\tb", "c", "d"], name="+i"),
    )
    write_csv(frame, tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(newline="") as file:
        assert list(csv.reader(file)) == [
            ["'+i", "'=h", "n", "m"],
            ["'-a", "'=1+1", "-1.5", "-3"],
            ["'\tb", "' @a", "2.0", "'+x"],
            ["c", "a;'=b", "", ""],
            ["d", "x\r'-y", "0.0", "ok"],
        ]
    assert frame.iloc[0, 0] == "=1+1" and [path.name for path in tmp_path.iterdir()] == ["out.csv"]


def test_only_an_index_of_row_numbers_is_left_out(tmp_path):
    frame, path = pd.DataFrame({"a": ["=x"], "b": [-1], "c": [2]}), tmp_path / "out.csv"
    for table in (frame, frame.set_index(["a", "b"])):
        write_csv(table, path)
        assert path.read_text() == "a,b,c\n'=x,-1,2\n"


def test_printable_spells_out_control_characters():
    assert printable("é\x1b[0m\n\u202e<b>") == r"é\x1b[0m\n\u202e<b>"


def test_the_example_is_what_its_generator_makes():
    script = runpy.run_path(str(Path(__file__).parents[1] / "validation" / "make_example.py"))
    assert example_log().read_text() == script["example_text"]()
    assert repr(read_log(example_log())) == "Log(340 decisions, 5 arms, 3 experts)"


def test_reading_does_not_import_jax():
    code = (
        "import sys, ppl_its.io as io; io.read_log(io.example_log()).demos(); print(*sys.modules)"
    )
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert not {"jax", "numpyro"} & set(result.stdout.split())
