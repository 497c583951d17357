"""Every example in the manual runs, and no page or name is left out. The site checks the links."""

import ast
import re
import shlex
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, chdir
from pathlib import Path

import pytest

import ppl_its as its
from ppl_its.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def examples(page):
    """Each block's language and text, and for a file the name that ends the line before it."""
    pattern = r"(?:`([\w.]+)`:\n\n)?^```(\w*)\n(.*?)^```"
    blocks = re.findall(pattern, page.read_text(encoding="utf-8"), re.S | re.M)
    # Equations, recipes for Docker and Slurm, and what CI itself runs.
    return [
        (name, kind, text)
        for name, kind, text in blocks
        if kind not in ("math", "dockerfile")
        and not text.startswith(("#!/bin/bash\n#SBATCH", "python3 -m venv"))
    ]


def run_commands(text):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        text = text.replace("8786", str(probe.getsockname()[1]))
    with ExitStack() as background:
        for line in text.replace("\\\n", "").splitlines():
            program, *arguments = shlex.split(line, comments=True)
            if arguments[-1] == "&":
                path = shutil.which(program, path=Path(sys.executable).parent)
                process = background.enter_context(subprocess.Popen([path, *arguments[:-1]]))
                background.callback(process.terminate)
            else:
                assert (program, main(arguments)) == ("ppl-its", 0), line


@pytest.fixture
def empty_folder(tmp_path):
    """Not by `monkeypatch`, with which every program would be traced again."""
    with chdir(tmp_path):
        yield


@pytest.mark.parametrize("page", [p for p in PAGES if examples(p)], ids=lambda page: page.name)
@pytest.mark.slow
@pytest.mark.usefixtures("empty_folder")
def test_examples_run(page, capsys):
    namespace = {"__name__": __name__}
    for number, (name, kind, text) in enumerate(examples(page), 1):
        if kind == "python":
            exec(compile(text, f"{page.name}, example {number}", "exec"), namespace)
        elif kind == "sh":
            run_commands(text)
        else:
            assert name, f"example {number} is neither code nor a named file"
            Path(name).write_text(text, encoding="utf-8")
    assert "warning:" not in capsys.readouterr().err


def test_no_table_of_results_is_empty():
    texts = {page: page.read_text(encoding="utf-8") for page in PAGES}
    assert [page for page in PAGES if re.search(r"<!-- [^/].* -->\n<!-- /", texts[page])] == []


def test_our_samplers_use_only_what_the_manual_offers_to_anyone():
    page = (ROOT / "docs" / "writing-a-sampler.md").read_text(encoding="utf-8")
    offered = set(re.findall(r"`(\w+)", page))
    given = {"evidence", "frame", "conditional", "choices", "rewards", "model", "family"}
    imported, read = set(), set()
    for path in (ROOT / "ppl_its" / "samplers").glob("*.py"):
        if path.stem in ("contract", "chains"):  # These run any sampler.
            continue
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("ppl_its.inference"):
                imported |= {alias.name for alias in node.names}
            if isinstance(node, ast.Attribute):
                owner = ast.unparse(node.value).removesuffix("()").rpartition(".")[2]
                read |= {node.attr} if owner in given else set()
    # The adapters refuse a mistyped `coordinates` at once, as `frame` would later.
    assert imported - set(its.__all__) == {"check_coordinates"}
    assert read - offered == set()


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [x for x in PAGES[1:] if f"({x.relative_to(ROOT).as_posix()})" not in readme] == []


def test_the_reference_has_a_page_for_every_public_name():
    pages = (x.read_text(encoding="utf-8") for x in (ROOT / "docs" / "reference").glob("*.rst"))
    listed = [x for page in pages for x in page.partition("public-names::")[2].split()]
    prefixes = tuple(f"ppl_its.{x}" for x in listed)
    assert [x for x in its.__all__ if not getattr(its, x).__module__.startswith(prefixes)] == []


def test_every_public_name_has_a_docstring():
    def is_written(name):
        text = getattr(its, name).__doc__
        # A dataclass or a named tuple without one gets its signature.
        return text and not text.startswith(f"{name}(")

    assert [name for name in its.__all__ if not is_written(name)] == []
