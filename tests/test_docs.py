"""Every example in the manual runs, and every link leads somewhere."""

import ast
import re
import shlex
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import jax
import numpy as np
import pytest
from numpyro.diagnostics import effective_sample_size

import ppl_its as its
from ppl_its.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    """Each block's language and text, and for a file the name that ends the line before it."""
    pattern = r"(?:`([\w.]+)`:\n\n)?^```(\w*)\n(.*?)^```"
    blocks = re.findall(pattern, page.read_text(encoding="utf-8"), re.S | re.M)
    # A picture, recipes for Slurm and Docker, and the commands that CI itself runs.
    left_out = ("flowchart", "#!/bin/bash\n#SBATCH", "USER app", "python3 -m venv")
    return [block for block in blocks if not block[2].startswith(left_out)]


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


@pytest.mark.parametrize("page", [p for p in PAGES if examples(p)], ids=lambda page: page.name)
@pytest.mark.slow
def test_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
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
    if page.name == "model.md":
        assert_plain_numpyro_agrees(**namespace)


def assert_plain_numpyro_agrees(ours, posterior, **_):
    """On the log and the three pulls that the page's Algorithm 1 has made."""
    plain = np.array(posterior(jax.random.key(4), 8000))[None]
    for moment in (1, 2):
        both = [theta**moment for theta in (ours.theta, plain)]
        variance = sum(x.var((0, 1)) / effective_sample_size(x) for x in both)
        assert (np.abs(np.subtract(*(x.mean((0, 1)) for x in both))) < 4 * variance**0.5).all()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_no_table_is_empty(page):
    text = page.read_text(encoding="utf-8")
    assert not re.search(r"<!-- [^/].* -->\n<!-- /", text)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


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


def test_the_readme_lists_every_page_and_the_api_page_every_name():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
    api = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert [name for name in its.__all__ if not re.search(rf"`{name}[`(]", api)] == []
