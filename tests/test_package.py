import ast
import graphlib
import subprocess
import sys
import time
import types
from collections import Counter
from pathlib import Path

import jax
from numpyro.infer import Predictive
from threadpoolctl import threadpool_info, threadpool_limits

import ppl_its as its
from ppl_its.runtime import progress
from ppl_its.runtime.cores import in_threads

PACKAGE = Path(its.__file__).parent
# A problem is checked against its family of rewards, so those come before the rest of the model.
LAYERS = ["runtime", "model.parameters", "model.shapes", "model.parts", "model.rewards", "problem"]
LAYERS += ["model", "inference", "samplers", "posterior", "policies", "learner", "simulation"]
LAYERS += ["laboratory", "io", "agent", "evaluation", "report", "cli"]


def imports():
    """Each module of the package, with those of the package that it imports when it runs."""
    graph = {}
    for path in PACKAGE.rglob("*.py"):
        name = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
        statements = ast.parse(path.read_text(encoding="utf-8")).body
        run = [x for x in statements if not ast.unparse(x).startswith("if TYPE_CHECKING")]
        nodes = (node for statement in run for node in ast.walk(statement))
        graph[name.removesuffix(".__init__")] = {
            f"{node.module}.{alias.name}"
            for node in nodes
            if isinstance(node, ast.ImportFrom) and node.module.startswith("ppl_its")
            for alias in node.names
        }
    del graph["ppl_its"]
    return {
        name: {x if x in graph else x.rpartition(".")[0] for x in imported}
        for name, imported in graph.items()
    }


def test_imports_point_backwards_and_have_no_cycle():
    def layer(module):
        names = [".".join(module.split(".")[1:end]) for end in (3, 2)]
        found = [LAYERS.index(name) for name in names if name in LAYERS]
        return found[0] if found else len(LAYERS) if "__main__" in names else -1

    graph = imports()
    assert [(a, b) for a in graph for b in graph[a] if layer(b) > layer(a)] == []
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) >= len(graph)


def test_only_the_routes_and_some_samplers_know_the_fast_route():
    inside = "ppl_its.inference.fast"
    users = {
        name.removeprefix("ppl_its.")
        for name, imported in imports().items()
        if not name.startswith(inside) and any(x.startswith(inside) for x in imported)
    }
    others = {name for name in users if not name.startswith("samplers.")}
    assert others == {"inference.targets", "inference.estimates"}


def test_no_class_name_stands_twice():
    trees = (ast.parse(path.read_text(encoding="utf-8")) for path in PACKAGE.rglob("*.py"))
    names = Counter(x.name for tree in trees for x in tree.body if isinstance(x, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_blas_is_serial_while_any_work_runs_and_restored_after_the_last():
    def blas_threads(_=None):
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    with threadpool_limits(2, "blas"):
        before = blas_threads()
        first, second = (in_threads(blas_threads, range(2)) for _ in range(2))
        assert next(first) == next(second) <= {1}
        first.close()
        assert blas_threads() <= {1}
        second.close()
        assert blas_threads() == before


def test_importing_every_public_name_changes_no_global_setting():
    script = """
import sys, warnings, jax, matplotlib, numpyro, pandas, scipy.stats, scipy.optimize, xarray
def settings():
    return dict(jax.config.values), repr(dict.items(matplotlib.rcParams)), list(warnings.filters)
before = settings()
from ppl_its import *
assert settings() == before
assert "matplotlib.pyplot" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_a_users_strict_jax_settings_are_no_obstacle_and_stay_as_they_are():
    bandit, demos = its.Bandit.independent(3), its.Demonstrations([0, 0, 1], [1.0, 0.2, -0.4])
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        agent = its.Agent(bandit, demos, seed=0)
        agent.update(agent.select(), 0.5)
        assert agent.experts().decisions.tolist() == [3]
        sites = Predictive(its.numpyro_model, num_samples=2)(jax.random.key(0), bandit, demos)
        assert sites["belief"].shape == (2, 1, 3)
        assert jax.config.jax_numpy_rank_promotion == "raise"


def test_a_long_wait_off_a_terminal_says_how_long_is_left(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_QUIET", 0.0)
    ticks = iter([10.0, 14.0])
    monkeypatch.setattr(progress, "time", types.SimpleNamespace(monotonic=lambda: next(ticks)))
    with progress.reporting(None, "Sampling") as report:
        while not (line := capsys.readouterr().err):
            time.sleep(0.01)
        report(1, 10), report(3, 10)
        assert (line[:28], report._news()) == (
            "ppl_its: Sampling: compiling",
            "30% done, about 14 s left",
        )
