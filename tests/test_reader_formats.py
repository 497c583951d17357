"""Packed and typed files give the same log as a CSV, and other formats are refused by name."""

import bz2
import csv
import gzip
import io
import json
import lzma
import pickle
import tarfile
import zipfile
from decimal import Decimal

import openpyxl
import pandas as pd
import pyarrow as pa
import pytest

from ppl_its.errors import InferenceWarning, InputError
from ppl_its.io import read_log, table

FRAME = pd.DataFrame({"arm": list("abab"), "reward": [1.0, 2.0, 3.0, 4.0]})
CSV = FRAME.to_csv(index=False).encode()
RIGHT = [("a", 1), ("b", 2), ("a", 3), ("b", 4)]


@pytest.fixture
def read(tmp_path):
    def read(content, name="log", **options):
        (tmp_path / name).write_bytes(content)
        (demos,) = read_log(tmp_path / name, **options).demos()
        return list(zip(demos.arms, demos.rewards, strict=True))

    return read


def written(write, **options):
    file = io.BytesIO()
    write(file, **options)
    return file.getvalue()


def zipped(files):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return file.getvalue()


def tarred(content):
    file, member = io.BytesIO(), tarfile.TarInfo("log.csv")
    member.size = len(content)
    with tarfile.open(fileobj=file, mode="w:gz") as archive:
        archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def streamed(frame):
    file, table = io.BytesIO(), pa.Table.from_pandas(frame)
    with pa.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table)
    return file.getvalue()


def workbook(*rows, percents=(), patch=()):
    """`patch` replaces pieces of the XML, to store what other programs would."""
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cell in percents:
        book.active[cell].number_format = "0%"
    archive = zipfile.ZipFile(io.BytesIO(written(book.save)))
    files = {name: archive.read(name).replace(b"<v></v>", b"<v />") for name in archive.namelist()}
    for old, new in patch:
        assert any(old in content for content in files.values())
        files = {name: content.replace(old, new) for name, content in files.items()}
    return zipped(files)


FILES = {
    "log.csv.gz": gzip.compress(CSV),
    "gzip by content.csv": gzip.compress(CSV),
    "log.csv.GZ": gzip.compress(CSV.decode().encode("utf-16")),
    "log.csv.bz2": bz2.compress(CSV),
    "log.csv.xz": lzma.compress(CSV),
    "log.csv.zst": pa.compress(CSV, "zstd", asbytes=True),
    "log.csv.lz4": pa.compress(CSV, "lz4", asbytes=True),
    "log.csv.zip": zipped({"log.csv": CSV}),
    "mac.zip": zipped({"__MACOSX/._log.csv": b"\0\5", "in/": b"", "in/log.csv": CSV}),
    "book.zip": zipped({"log.xlsx": written(FRAME.to_excel)}),
    "log.tar.gz": tarred(CSV),
    "log.parquet.gz": gzip.compress(FRAME.to_parquet()),
    "log.feather": written(FRAME.to_feather),
    "log.arrows": streamed(FRAME),
    "log.orc": FRAME.to_orc(),
    "old.dta": written(FRAME.to_stata, version=114),
    "labelled.dta": written(FRAME.astype({"arm": "category"}).to_stata, version=118),
    "binary id.parquet": FRAME.assign(id=[b"\xc8" * 16] * 4).iloc[:, ::-1].to_parquet(),
    "binary unnamed.parquet": FRAME.assign(**{"": b"\xc8"}).to_parquet(),
    "binary names.parquet": FRAME.assign(arm=[b"a", b"b"] * 2).to_parquet(),
    "surrogate.jsonl": "".join(
        json.dumps({"note": "\ud83d", "\udc00": 1, "arm": arm, "reward": reward}) + "\n"
        for arm, reward in RIGHT
    ).encode(),
    "long cell.csv": FRAME.assign(page="x\n" * 70_000).to_csv().encode(),
    "ORCID.csv": FRAME.rename_axis("ORCID").to_csv().encode(),
}


@pytest.mark.parametrize("name", FILES)
def test_each_file_reads_as_the_csv(read, name):
    limit = csv.field_size_limit()
    assert read(FILES[name], name) == RIGHT
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize(
    ("encoding", "junk"), [("utf-8", b"\x81\0\xc8"), ("utf-16-le", b"\x3d\xd8")]
)
def test_bytes_that_are_not_text_may_stand_in_a_column_that_is_ignored(read, encoding, junk):
    content = FRAME.assign(id="@").to_csv().encode(encoding).replace("@".encode(encoding), junk)
    assert read(content, encoding=encoding) == RIGHT


def test_a_dataframe_may_hold_anything_in_a_column_that_is_ignored():
    odd = pd.Series([b"\xc8", "\ud83d", [1, 2], None], dtype=object)
    log = read_log(pd.concat([odd.rename("id"), FRAME], axis=1))
    assert log.demos()[0].rewards.tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("rows", [0, 60_000])
def test_one_accent_at_the_end_tells_the_encoding(read, encoding, rows):
    content = "arm,reward\n" + "a,2\n" * rows + "£,3\n"
    assert read(content.encode(encoding))[-1] == ("£", 3)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("name", ["a", "é"])
def test_utf_8_gets_no_note_on_its_encoding(tmp_path, name, ending):
    path = tmp_path / "log.csv"
    path.write_bytes(ending.join(["arm,reward", *["b,2"] * 30, f"{name},3"]).encode())
    assert "`encoding`" not in " ".join(read_log(path).notes)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("log.rds", gzip.compress(b"X\n\0\0\0\3"), "R data.*write.csv"),
        ("log", b"RDX3\nX\n\0\0\0\3", "R data"),
        ("log.sav", b"$FL2@(#) SPSS DATA FILE", "SPSS"),
        ("log.xpt", b"HEADER RECORD*******LIBRARY", "SAS"),
        ("log.db", b"SQLite format 3\0", "SQLite"),
        ("log.pkl", pickle.dumps(RIGHT), "pickle"),
        ("log.ods", zipped({"mimetype": "application/vnd.oasis", "content.xml": ""}), "OpenDoc"),
        ("log.xlsb", zipped({"xl/workbook.bin": b""}), "xlsb"),
        ("log.xls", b"<html><table>", "HTML"),
        ("log.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0", "nor of a known format"),
        ("log.gz", gzip.compress(CSV)[:-9], "cannot be read as gzip"),
        ("log.zip", zipped({"a.csv": CSV, "b.csv": CSV}), "'a.csv', 'b.csv'; unpack"),
        ("log.zip", zipped({"a.zip": zipped({"a.csv": CSV})}), "another archive"),
        ("log.feather", FILES["log.feather"][:-9], "as Feather"),
        ("log.dta", FILES["labelled.dta"][:200], "as Stata"),
        ("log.jsonl", b'{"arm": "a"}\n{"arm": "b\\ud83d"}\n', "row 2: .*not text"),
        ("log.jsonl", b'{"arm": "a", "reward": "\\ud83d"}\n', "row 1: .*not text"),
        ("log.jsonl", b'# exported\n{"arm": "a"}\n', "row 1: not valid JSON.*no comments"),
        ("log.parquet", FRAME.assign(arm=b"\xc8").to_parquet(), "row 1: .*not text"),
        ("log.csv", b"arm,offered\na,a|\x81\x8d\n", "row 2: .*not text.*`encoding`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_named(read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(content, name)


LARGE = FRAME.assign(page="x" * 10_000)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("log.gz", gzip.compress(LARGE.to_csv().encode())),
        ("log.zip", zipped({"log.csv": LARGE.to_csv()})),
        ("log.xlsx", written(FRAME.assign(page="x" * 30_000).to_excel)),
        ("log.parquet", LARGE.to_parquet()),
        ("log.feather", written(LARGE.to_feather)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_limit_is_on_the_unpacked_size(read, monkeypatch, name, content):
    monkeypatch.setattr(table, "MAX_BYTES", 30_000)
    assert len(content) < 30_000
    with pytest.raises(InputError, match=r"unpacked bytes.*past the limit"):
        read(content, name)


@pytest.mark.parametrize("decimal", [None, ".", ","])
def test_a_typed_decimal_is_not_read_as_text(read, decimal):
    frame = FRAME.assign(reward=list(map(Decimal, ["1.250", "2.500", "3.125", "4.000"])))
    assert [row[1] for row in read(frame.to_parquet(), decimal=decimal)] == [1.25, 2.5, 3.125, 4]


def test_a_workbooks_percentages_are_on_one_scale(read):
    def content(second, percents=("B2",)):
        return workbook(["arm", "reward"], ["a", 0.05], ["b", second], percents=percents)

    assert read(content(1.5, ("B2", "B3"))) == [("a", 0.05), ("b", 1.5)]
    assert read(content(0.07)) == [("a", 0.05), ("b", 0.07)]
    with pytest.raises(InputError, match=r"row 2: .*% sign in row 3"):
        read(content("7%"))
    with pytest.warns(InferenceWarning, match="row 3 holds a plain '7'"):
        read(content(7))


FORMULAS = ["arm", "gain", "reward"], ["a", 5, "=B2-5"], ["b", 7, "=B3-5"]
ZEROS = (b"<v />", b"<v>0</v>")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (workbook(*FORMULAS), "row 2: 'reward'"),
        (workbook(*FORMULAS, patch=[ZEROS]), "row 2: 'reward'"),
        (workbook(["arm", "reward"], ["a", 1], ["b", "=1+1"]), "row 3: 'reward'"),
        (workbook(["arm"], ["=A1"]), "row 2: 'arm'"),
        (workbook(["decision", "arm", "chosen"], [1, "a", 1], [1, "b", "=1"]), "row 3: 'chosen'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_formulas_that_were_never_computed_are_refused(read, content, message):
    with pytest.raises(InputError, match=f"{message} is a formula with no stored value"):
        read(content)


def test_computed_and_ignored_formulas_are_no_obstacle(read):
    assert read(workbook(*FORMULAS), reward_column="gain") == [("a", 5), ("b", 7)]
    computed = [ZEROS, (b' fullCalcOnLoad="1"', b"")]
    assert read(workbook(*FORMULAS, patch=computed)) == [("a", 0), ("b", 0)]
    two = (b"B3-5</f><v />", b"B3-5</f><v>2</v>")
    assert read(workbook(*FORMULAS, patch=[two, ZEROS])) == [("a", 0), ("b", 2)]
    blank = (b'<c r="C2">', b'<c r="C2" t="str">')
    first, second = read(workbook(*FORMULAS, patch=[two, blank]))
    assert pd.isna(first[1]) and second == ("b", 2)
