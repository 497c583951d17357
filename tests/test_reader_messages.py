"""A message names Python's argument in Python, and the flag in the terminal."""

import ast
import re
from dataclasses import fields
from pathlib import Path

import pytest

import ppl_its.io
from ppl_its.cli import main
from ppl_its.cli.naming import in_terminal
from ppl_its.cli.options import LogFlags, ModelFlags, ReaderFlags
from ppl_its.errors import InputError
from ppl_its.io import read_log

SOURCES = [x for x in Path(ppl_its.io.__file__).parent.glob("*.py") if x.name != "defaults.py"]


@pytest.mark.parametrize(
    ("python", "terminal"),
    [
        ("`noise_sd` must be above 0", "--noise-sd must be above 0"),
        ("give `decimal='.'` or `decimal=','`", "give --decimal . or --decimal ,"),
        (
            "the arms' `group_column=''`, or `header_row=3`",
            "the arms' --group-column '', or --header-row 3",
        ),
        ("`constants=False`, not `constants=True`", "--no-constants, not --constants"),
        ("unknown arm 'a `b` c'; add it to `arms`", "unknown arm 'a `b` c'; add it to --arms"),
    ],
)
def test_arguments_become_flags_and_users_text_stays(python, terminal):
    assert in_terminal(python) == terminal


def test_an_error_and_a_note_in_both_places(tmp_path, capsys):
    (path := tmp_path / "log.csv").write_text("arm\nred\nRed\n")
    with pytest.raises(InputError, match="use `case='merge'` if"):
        read_log(path)
    assert main(["fit", str(path)]) == 2
    assert "use --case merge if" in capsys.readouterr().err
    assert "list every arm with `arms`." in " ".join(read_log(path, case="keep").notes)
    flags = LogFlags(log=path, model=ModelFlags(), reader=ReaderFlags(case="keep"))
    assert "list every arm with --arms." in " ".join(flags.load().notes)


def test_the_readers_messages_hold_no_flag_and_name_only_real_arguments():
    known, named = {field.name for x in (ModelFlags, ReaderFlags) for field in fields(x)}, set()
    for path in SOURCES:
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        docstrings = {id(node.value) for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.Constant) and id(node) not in docstrings:
                assert not re.search(r"--[a-z]", str(node.value)), path.name
                named |= set(re.findall(r"`([a-z_]+)[`=]", str(node.value)))
    assert {"decimal", "arms"} <= named <= known
